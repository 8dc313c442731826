//! A seeded sample of what the fuzz targets do.

use hawser_net::sim::fuzz;
use hawser_proto::frame::{HEADER_BYTES, Header, Kind, Lengths, Seq, Sums, seal};
use zerocopy::IntoBytes;

/// Mostly small numbers, which name real transfers and ranges, and sometimes extreme ones.
fn number(rng: &mut fastrand::Rng) -> u64 {
    [0, 1, 1, 1, 300, rng.u64(..302), u64::MAX - rng.u64(..2), 1 << rng.u32(..64)][rng.usize(..8)]
}

#[test]
fn well_formed_frames_that_make_no_sense_harm_nothing() {
    for seed in 0..20_000 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut input = vec![rng.u8(..)];
        for seq in 0..6 {
            let (kind, words) = [
                (Kind::Message, 1),
                (Kind::Request, 4),
                (Kind::Grant, 5),
                (Kind::Chunk, 3),
                (Kind::Done, 3),
                (Kind::Resend, 3),
                (Kind::Patch, 3),
            ][rng.usize(..7)];
            let fields = Vec::from_iter((0..words).map(|word| if word == 0 { 1 } else { number(&mut rng) }));
            let bulk = if kind == Kind::Chunk { rng.u32(1..=301) } else { 0 };
            let mut frame = frame(kind, seq, &fields, bulk);
            // The sum of a sealed chunk is wrong, so it opens a repair.
            if rng.bool() {
                seal(&mut frame[..HEADER_BYTES + 8 * words]);
            }
            input.extend(frame);
        }
        if seed % 4 == 0 {
            let at = rng.usize(..input.len());
            input[at] = rng.u8(..);
        }
        fuzz::frames(&input);
    }
}

#[test]
fn random_handshakes_and_addresses_harm_nothing() {
    for seed in 0..3000 {
        let mut rng = fastrand::Rng::with_seed(seed);
        fuzz::handshake(&Vec::from_iter((0..rng.usize(..300)).map(|_| number(&mut rng) as u8)));
    }
}

#[test]
fn random_datagrams_harm_nothing() {
    for seed in 0..2000 {
        let (mut rng, mut input) = (fastrand::Rng::with_seed(seed), Vec::new());
        for _ in 0..40 {
            let stream = if rng.u8(..4) == 0 { rng.u64(..) } else { fuzz::KNOWN_STREAM };
            let numbers = [(); 2].map(|()| if rng.bool() { rng.u32(..70) } else { number(&mut rng) as u32 });
            // Only some get a reset, which ends the stream.
            let kind = rng.u8(..if seed % 8 == 0 { 8 } else { 6 });
            let payload = vec![7; rng.usize(..2) * rng.usize(..100)];
            let packet = [
                stream.as_bytes(),
                numbers.as_bytes(),
                number(&mut rng).as_bytes(),
                &[kind, 0, 0, 0, 0],
                &payload,
            ]
            .concat();
            let length = if rng.u8(..16) == 0 { rng.usize(..packet.len()) } else { packet.len() };
            input.extend([&[length as u8], &packet[..length]].concat());
        }
        fuzz::datagrams(&input);
    }
}

fn frame(kind: Kind, seq: u64, fields: &[u64], bulk: u32) -> Vec<u8> {
    let header = Header {
        kind,
        ack_now: false,
        lengths: Lengths::new(8 * fields.len(), bulk as usize),
        seq: Seq(seq),
        ack: Seq(0),
        sums: Sums::NONE,
    };
    [header.as_bytes(), fields.as_bytes(), &vec![7; bulk as usize]].concat()
}

#[test]
fn ending_a_transfer_that_is_still_asked_for_is_an_error() {
    let input = [vec![255], frame(Kind::Request, 0, &[1, 0, 300, 0], 0), frame(Kind::Done, 1, &[1, 0, 1], 0)]
        .concat();
    assert!(fuzz::frames(&input).unwrap().ends_with("it ended a transfer that it was still asking for"));
}

#[test]
fn answering_one_request_with_both_a_grant_and_chunks_is_an_error() {
    let input = [
        vec![255],
        frame(Kind::Chunk, 0, &[1, 0, 0], 299),
        frame(Kind::Grant, 1, &[1, 0, 0, 0, 0], 0),
        frame(Kind::Chunk, 2, &[1, 299, 0], 1),
    ]
    .concat();
    assert!(fuzz::frames(&input).unwrap().ends_with("it sent a Chunk frame that fits no transfer"));
}
