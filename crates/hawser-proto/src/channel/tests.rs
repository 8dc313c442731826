use super::*;
use crate::frame::{Decoder, Item};

/// One side of a conversation in which each message is a number.
#[derive(Default)]
struct End {
    channel: Channel<()>,
    decoder: Decoder,
    delivered: Vec<u32>,
}

impl End {
    fn send(&mut self, number: u32) {
        let bytes = [&[0; HEADER_BYTES][..], &number.to_le_bytes()].concat();
        self.channel.push(Kind::Message, Frame { bytes, bulk: None });
    }

    fn write(&mut self, at_most: usize) -> Vec<u8> {
        let mut wire = Vec::new();
        for piece in self.channel.unwritten() {
            match piece {
                Piece::Bytes(bytes) => wire.extend(bytes),
                Piece::Bulk { skip, length, .. } => wire.extend((skip..skip + length).map(|at| at as u8)),
            }
        }
        wire.truncate(at_most);
        self.channel.wrote(wire.len());
        while self.channel.release().is_some() {}
        wire
    }

    fn write_all(&mut self) -> Vec<u8> {
        let mut wire = Vec::new();
        while self.channel.has_unwritten() {
            wire.extend(self.write(usize::MAX));
        }
        wire
    }

    fn read(&mut self, mut wire: &[u8]) -> Result<(), Violation> {
        while let Some(Item::Frame(header, inline)) = self.decoder.next(&mut wire)? {
            if self.channel.admit(&header)? == Admit::Deliver {
                self.delivered.push(u32::from_le_bytes(inline.try_into().unwrap()));
                self.channel.accept(&header);
            }
            while self.channel.release().is_some() {}
        }
        Ok(())
    }

    fn new_path(&mut self) {
        self.channel.restart();
        self.decoder = Decoder::default();
    }
}

const FRAME: usize = HEADER_BYTES + 4;

#[test]
fn acknowledgements_ride_on_replies_and_cost_no_frame() {
    let (mut a, mut b) = (End::default(), End::default());
    for round in 0..100_000 {
        a.send(round);
        let ping = a.write_all();
        b.read(&ping).unwrap();
        assert!(!b.channel.has_unwritten());
        b.send(round);
        let pong = b.write_all();
        a.read(&pong).unwrap();
        assert_eq!((ping.len(), pong.len(), a.channel.is_drained()), (FRAME, FRAME, true));
    }
}

#[test]
fn a_one_way_stream_asks_before_its_window_fills() {
    let (mut a, mut b) = (End::default(), End::default());
    let mut acks = 0;
    for number in 0..100_000 {
        assert!(a.channel.has_room());
        a.send(number);
        b.read(&a.write_all()).unwrap();
        let back = b.write_all();
        acks += back.len() / HEADER_BYTES;
        a.read(&back).unwrap();
    }
    assert_eq!(acks, 100_000 * FRAME / ASK_AFTER_BYTES);
}

#[test]
fn a_written_frame_is_kept_until_acknowledged_and_a_replay_is_dropped() {
    let (mut a, mut b) = (End::default(), End::default());
    (0..3).for_each(|number| a.send(number));
    b.read(&a.write_all()[..2 * FRAME - 1]).unwrap();
    assert_eq!(b.delivered, [0]);
    a.new_path();
    b.new_path();
    b.read(&a.write_all()).unwrap();
    assert_eq!((&b.delivered[..], a.channel.is_drained()), (&[0, 1, 2][..], false));
    a.read(&b.write_all()).unwrap();
    assert!(a.channel.is_drained());
}

#[test]
fn a_frame_acknowledged_while_half_replayed_is_finished_first() {
    let (mut a, mut b) = (End::default(), End::default());
    a.send(7);
    b.read(&a.write_all()).unwrap();
    a.new_path();
    b.new_path();
    b.read(&a.write(5)).unwrap();
    a.read(&b.write_all()).unwrap();
    assert!(!a.channel.is_drained());
    b.read(&a.write_all()).unwrap();
    assert_eq!((&b.delivered[..], a.channel.is_drained()), (&[7][..], true));
}

#[test]
fn bulk_resumes_where_the_path_stopped_taking_it() {
    let mut a = End::default();
    a.channel.push(Kind::Chunk, Frame { bytes: vec![0; HEADER_BYTES + 16], bulk: Some(((), 10)) });
    a.write(HEADER_BYTES + 16 + 6);
    assert_eq!(a.write_all(), [6, 7, 8, 9]);
}

#[test]
fn a_skipped_frame_and_an_impossible_acknowledgement_condemn_the_path() {
    let (mut a, mut b) = (End::default(), End::default());
    (0..2).for_each(|number| a.send(number));
    let wire = a.write_all();
    assert_eq!(b.read(&wire[FRAME..]), Err(Violation::Skipped { expected: Seq(0), got: Seq(1) }));
    b.read(&wire).unwrap();
    b.send(0);
    assert_eq!(End::default().read(&b.write_all()), Err(Violation::AcknowledgedUnsent(Seq(2))));
}

#[test]
fn a_request_for_acknowledgement_is_sent_once_and_again_on_a_new_path() {
    let (mut a, mut b) = (End::default(), End::default());
    a.send(1);
    a.channel.request_ack();
    assert_eq!(a.write_all().len(), FRAME + HEADER_BYTES);
    a.channel.request_ack();
    assert!(!a.channel.has_unwritten());
    a.new_path();
    b.read(&a.write_all()).unwrap();
    a.read(&b.write_all()).unwrap();
    assert!(a.channel.is_drained());
}

#[test]
fn delivery_is_in_order_and_exactly_once_under_random_cuts() {
    for seed in 0..300 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut ends = [End::default(), End::default()];
        let mut wires = [Vec::new(), Vec::new()];
        let mut sent = [0, 0];
        for _ in 0..500 {
            let side = rng.usize(..2);
            match rng.u8(..20) {
                0 => {
                    ends.iter_mut().for_each(End::new_path);
                    wires.iter_mut().for_each(Vec::clear);
                }
                1 => ends[side].channel.request_ack(),
                2..7 => {
                    ends[side].send(sent[side]);
                    sent[side] += 1;
                }
                7..14 => wires[side].extend(ends[side].write(rng.usize(..150))),
                _ => {
                    let length = rng.usize(..=wires[side].len());
                    ends[1 - side].read(wires[side].drain(..length).as_slice()).unwrap();
                }
            }
        }
        for side in [0, 1, 0, 1] {
            ends[side].channel.request_ack();
            wires[side].extend(ends[side].write_all());
            ends[1 - side].read(&std::mem::take(&mut wires[side])).unwrap();
        }
        for side in 0..2 {
            assert_eq!(ends[1 - side].delivered, Vec::from_iter(0..sent[side]), "seed {seed}");
            assert!(ends[side].channel.is_drained(), "seed {seed}");
        }
    }
}
