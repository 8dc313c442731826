//! The ranks of one host, polled in a seeded order.

use hawser_core::{Mode, Pattern, Source, Subject};
use hawser_net::transport::Linger;
use hawser_proto::ErrorClass;

use super::*;

const MAX_POLLS: usize = 3_000_000;

struct Node {
    engines: Vec<Engine>,
    memory: Vec<Vec<u8>>,
    rng: fastrand::Rng,
}

impl Node {
    fn new(ranks: u32, seed: u64) -> Self {
        let Cluster { engines, memory, timing, .. } = Cluster::of(&[ranks], seed, false);
        Self { engines, memory, rng: timing }
    }

    fn buffer(&mut self, mut bytes: Vec<u8>) -> UserBuf {
        // SAFETY: the node keeps the allocation, and only buffers read it from here on.
        let buffer = unsafe { UserBuf::from_raw(bytes.as_mut_ptr(), bytes.len()) };
        self.memory.push(bytes);
        buffer
    }

    fn send(&mut self, from: usize, to: usize, tag: i32, data: &UserBuf, mode: Mode) -> RequestId {
        self.engines[from].p2p().start_send(WORLD, Some(to as i32), tag, data.clone(), mode).unwrap()
    }

    fn receive(&mut self, at: usize, from: usize, tag: Option<i32>, len: usize) -> (RequestId, UserBuf) {
        let (pattern, into) =
            (Pattern { comm: WORLD, source: Source::Rank(from as i32), tag }, self.buffer(vec![0; len]));
        (self.engines[at].p2p().start_receive(pattern, into.clone()).unwrap(), into)
    }

    fn poll_someone(&mut self) {
        let rank = self.rng.usize(..self.engines.len());
        self.engines[rank].poll();
    }

    fn wait(&mut self, rank: usize, request: RequestId) -> Completion {
        for _ in 0..MAX_POLLS {
            if let Some(completion) = self.engines[rank].p2p().finish(request).unwrap() {
                return completion;
            }
            self.poll_someone();
        }
        panic!("rank {rank} is stuck");
    }

    fn settle(&mut self) {
        while self.engines.iter_mut().map(|engine| engine.poll()).filter(|&any| any).count() > 0 {}
    }
}

#[test]
fn messages_of_all_sizes_and_modes_arrive_whole_and_in_order() {
    // The largest node has more senders than may have a ring to one rank, and rings of less than the full size.
    for (seed, ranks) in [1, 2, 2, 3, 5, 17, 70].into_iter().enumerate() {
        let mut node = Node::new(ranks, seed as u64);
        let mut rng = fastrand::Rng::with_seed(seed as u64);
        let (mut sends, mut receives, mut unposted) = (Vec::new(), Vec::new(), Vec::new());
        for serial in 0..6000 {
            let (from, to) =
                (rng.usize(..ranks as usize), rng.usize(..ranks as usize) * usize::from(rng.u8(..8) == 0));
            let longest =
                if serial % 100 == 0 { 700_000 } else { [1, 41, 100, 3000, 20_000][rng.usize(..5)] };
            let mut bytes = vec![0; rng.usize(..longest)];
            rng.fill(&mut bytes);
            let (data, mode) =
                (node.buffer(bytes), if serial % 7 == 0 { Mode::Synchronous } else { Mode::Standard });
            unposted.push((from, to, serial, data.clone()));
            if rng.u16(..400) < [1, 300][serial as usize / 1000 % 2] || serial == 5999 {
                for (from, to, tag, data) in unposted.drain(..) {
                    receives.push((to, node.receive(to, from, None, data.len() + 3), tag, data));
                }
            }
            sends.push((from, node.send(from, to, serial, &data, mode)));
            if seed % 2 == 0 {
                node.poll_someone();
            }
        }
        for (rank, (request, into), tag, data) in receives {
            let status = node.wait(rank, request).status;
            assert_eq!((status.tag, status.bytes), (Some(tag), data.len()), "seed {seed}");
            assert!(into.to_vec() == [data.to_vec(), vec![0; 3]].concat(), "seed {seed}, message {tag}");
        }
        for (rank, request) in sends {
            assert!(node.wait(rank, request).error.is_none());
        }
    }
}

#[test]
fn a_send_that_fits_a_frame_needs_no_receive_until_the_unexpected_queue_is_full() {
    for (ranks, longest) in [(2, 64 << 10), (20, 32 << 10), (70, 16 << 10)] {
        let mut node = Node::new(ranks, 1);
        let data = node.buffer(vec![7; longest + 1]);
        let mut returns = |len, mode| {
            let request = node.send(0, 1, 0, &data.part(0, len), mode);
            node.settle();
            node.engines[0].requests().is_done(request).unwrap()
        };
        assert!(!returns(longest + 1, Mode::Standard) && !returns(longest, Mode::Synchronous));
        let buffered = (0..2000).take_while(|_| returns(longest, Mode::Standard)).count() * longest;
        assert!((11 << 20..17 << 20).contains(&buffered), "{buffered} bytes on {ranks} ranks");
    }
}

#[test]
fn a_message_that_was_probed_in_its_ring_comes_before_later_ones_of_any_rank() {
    let mut node = Node::new(4, 1);
    let (data, any) = (node.buffer(vec![7; 100]), Pattern { comm: WORLD, source: Source::Any, tag: None });
    let peek =
        |node: &mut Node, tag| node.engines[0].p2p().try_peek_arriving(Pattern { tag, ..any }, Linger::NO);
    for first in [3, 1, 2, 3] {
        node.send(first, 0, first as i32, &data, Mode::Standard);
        assert_eq!(peek(&mut node, Some(0)), None);
        let probed = peek(&mut node, None).unwrap();
        assert_eq!((probed.tag, probed.bytes), (Some(first as i32), 100));
        (1..4).for_each(|from| _ = node.send(from, 0, 0, &data, Mode::Standard));
        for turn in 0..4 {
            let into = node.buffer(vec![0; 100]);
            let request = node.engines[0].p2p().start_receive(any, into).unwrap();
            assert!(turn > 0 || peek(&mut node, None).is_none(), "the receive has the first right to it");
            assert_eq!(node.wait(0, request).status == probed, turn == 0);
        }
    }
}

#[test]
fn a_full_unexpected_queue_throttles_short_sends_until_the_receiver_waits_too() {
    let (mut node, mut holds) = (Node::new(2, 1), 0);
    let data = node.buffer(vec![0; 8192]);
    for serial in 0..4000u32 {
        data.write_at(8188, &serial.to_ne_bytes());
        let request = node.send(0, 1, 0, &data, Mode::Standard);
        node.settle();
        // The clock only spaces searches out.
        let later = Duration::from_secs(serial.into());
        for waiting in [1, 2]
            .into_iter()
            .filter(|_| !node.engines[0].requests().is_done(request).unwrap())
            .collect::<Vec<_>>()
        {
            for _ in 0..5 {
                node.engines[..waiting]
                    .iter_mut()
                    .for_each(|engine| _ = engine.p2p().search_for_deadlock(Subject::Unknown, true, later));
                node.settle();
            }
            assert_eq!(node.engines[0].requests().is_done(request).unwrap(), waiting == 2);
            holds += waiting - 1;
        }
        node.wait(0, request);
    }
    assert!((3..7).contains(&holds), "31 MiB were held {holds} times");
    for serial in 0..4000u32 {
        let (request, into) = node.receive(1, 0, Some(0), 8192);
        node.wait(1, request);
        assert_eq!(into.part(8188, 4).to_vec(), serial.to_ne_bytes());
    }
}

#[test]
fn a_synchronous_send_waits_for_its_receive_and_can_be_cancelled_until_then() {
    for to in [0, 1] {
        let mut node = Node::new(2, 1);
        let data = node.buffer(vec![7; 4]);
        let [first, second] = [1, 2].map(|tag| node.send(0, to, tag, &data, Mode::Synchronous));
        node.settle();
        assert!(!node.engines[0].requests().is_done(first).unwrap());
        node.engines[0].p2p().cancel(first).unwrap();
        assert!(node.wait(0, first).status.cancelled);

        let (receive, _) = node.receive(to, 0, None, 4);
        node.engines[0].p2p().cancel(second).unwrap();
        assert!(!node.wait(0, second).status.cancelled);
        assert_eq!(node.wait(to, receive).status.tag, Some(2));
    }
}

#[test]
fn a_truncated_message_fills_the_buffer_and_names_the_sender_the_tag_and_both_sizes() {
    for (sent, room) in [(8, 4), (1000, 0), (100_000, 0), (100_000, 70_000)] {
        let mut node = Node::new(2, 1);
        let data = node.buffer(vec![9; sent]);
        let send = node.send(0, 1, 5, &data, Mode::Standard);
        let (receive, into) = node.receive(1, 0, None, room);
        let error = node.wait(1, receive).error.unwrap();
        assert_eq!(error.class(), ErrorClass::Truncate);
        let expected = format!(
            "message truncated: rank 0 sent {sent} bytes with tag 5, but the receive buffer holds {room} bytes"
        );
        assert_eq!((error.to_string(), into.to_vec()), (expected, vec![9; room]));
        assert!(node.wait(0, send).error.is_none());
    }
}

#[test]
fn a_long_message_is_read_from_a_sender_that_computes() {
    let mut node = Node::new(2, 1);
    let data = node.buffer(Vec::from_iter((0..1 << 20).map(|at: u32| (at % 251) as u8)));
    let send = node.send(0, 1, 0, &data, Mode::Standard);
    let (receive, into) = node.receive(1, 0, None, data.len());
    node.engines[1].poll();
    assert!(node.engines[1].requests().is_done(receive).unwrap() && into.to_vec() == data.to_vec());
    node.wait(0, send);
    assert!(node.engines[0].transports().usage()[0].bytes >= 1 << 20);
}
