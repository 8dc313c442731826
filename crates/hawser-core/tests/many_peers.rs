//! One real engine in a job of up to 100,001 ranks, whose other ranks are played by a script.
//!
//! This file holds one test, because it counts the whole process's allocations.

use std::alloc::System;
use std::time::Duration;

use cap::Cap;
use hawser_core::{CommId, Engine, Mode, Pattern, Source};
use hawser_data::UserBuf;
use hawser_net::sim::Script;
use hawser_net::transport::Transports;
use hawser_proto::Peer;
use hawser_proto::frame::{Decoder, Header, Item, Kind, Seq};
use zerocopy::IntoBytes;

#[global_allocator]
static HEAP: Cap<System> = Cap::new(System, usize::MAX);

const BYTES: usize = 200;
/// What real rails take outside the heap, for their pools.
const POOL_BYTES: usize = 6 << 20;
/// The driver's memory for a queue pair.
const CONNECTION_BYTES: usize = 20 << 10;
/// A stream, and the address that the connecting thread keeps for it.
const STREAM_BYTES: usize = 1 << 10;

/// Each peer acknowledges what it hears, and sends every message back as it came.
fn echo(script: &Script, heard: &mut [Seq]) {
    while let Some((peer, bytes)) = script.hear() {
        let (mut decoder, mut rest, next) = (Decoder::default(), &bytes[..], &mut heard[peer.index()]);
        while let Some(Item::Frame(header, message)) = decoder.next(&mut rest).unwrap() {
            if header.kind == Kind::Message {
                assert_eq!(header.seq, *next);
                *next = next.plus(1);
                script
                    .say(peer, [Header { ack: *next, ack_now: true, ..header }.as_bytes(), message].concat());
            }
        }
    }
}

/// Exchanges a message with every other rank twice, with so many `at_once`. Returns the most heap and the most paths.
fn exchange_with_all(script: Script, ranks: u32, at_once: usize) -> (usize, usize) {
    let mut heard = vec![Seq(0); ranks as usize];
    let mut memory = vec![0u8; 2 * ranks as usize * BYTES];
    // SAFETY: the memory outlives the engine, and is reached only through this buffer.
    let memory = unsafe { UserBuf::from_raw(memory.as_mut_ptr(), memory.len()) };
    let [outgoing, incoming] =
        [0, ranks].map(|first| memory.part(first as usize * BYTES, ranks as usize * BYTES));
    let block = |all: &UserBuf, rank: u32| all.part(rank as usize * BYTES, BYTES);
    let (peers, mut requests) = (Vec::from_iter(1..ranks), Vec::with_capacity(2 * at_once));
    let before = HEAP.allocated();

    let mut network = script.network();
    network.limit_connections(384.try_into().unwrap());
    let mut engine = Engine::new(Transports::new(Peer(0), ranks, None, Some(network)), 1);
    let (mut most_bytes, mut most_paths) = (0, 0);
    // The second round finds most paths closed, and the channels where they were.
    for round in 0..2 {
        for some in peers.chunks(at_once) {
            for &rank in some {
                block(&outgoing, rank).write_at(0, [rank, round].as_bytes());
                let pattern = Pattern { comm: CommId::WORLD, source: Source::Any, tag: Some(rank as i32) };
                requests.push(engine.p2p().start_receive(pattern, block(&incoming, rank)).unwrap());
                let (to, data) = (Some(rank as i32), block(&outgoing, rank));
                requests.push(
                    engine.p2p().start_send(CommId::WORLD, to, rank as i32, data, Mode::Standard).unwrap(),
                );
            }
            for step in 0.. {
                assert!(step < 2000, "{} requests are stuck", requests.len());
                engine.poll();
                most_bytes = most_bytes.max(HEAP.allocated() - before);
                most_paths = most_paths.max(script.open_paths());
                echo(&script, &mut heard);
                script.advance(Duration::from_millis(10));
                requests.retain(|&request| engine.p2p().finish(request).unwrap().is_none());
                if requests.is_empty() {
                    break;
                }
            }
        }
        assert!(incoming.to_vec() == outgoing.to_vec());
    }
    (most_bytes, most_paths)
}

#[test]
fn talking_to_9999_peers_over_connections_or_100000_over_datagrams_takes_less_than_32_mib() {
    for (script, ranks, at_once, path_bytes, path_limit) in [
        (Script::default(), 10_000, 9999, CONNECTION_BYTES, 420),
        (Script::connectionless(), 100_001, 1000, STREAM_BYTES, 4096 + 420),
    ] {
        let (bytes, paths) = exchange_with_all(script, ranks, at_once);
        let total = bytes + POOL_BYTES + paths * path_bytes;
        println!("{ranks} ranks: heap {bytes}, paths {paths}, in all {total}");
        assert!(paths <= path_limit && total < 32 << 20);
    }
}
