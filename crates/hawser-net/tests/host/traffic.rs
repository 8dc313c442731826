//! Messages through rings, inboxes and shared slots arrive whole, in order and once, and no sender is shut out.

use hawser_data::UserBuf;
use hawser_net::Notice;
use hawser_net::shm::Segment;
use hawser_net::transport::{Frame, Handler, Linger, More, Post, Transports};
use hawser_proto::envelope::{Envelope, FrameKind};
use hawser_proto::{Error, Peer};

const EAGER_BYTES: usize = 16 << 10;

/// What a rank has received. A message's tag is its number among all that its sender has sent.
struct Received {
    tags: Vec<Vec<i32>>,
    /// Where the latest payload lay.
    address: usize,
    rng: fastrand::Rng,
}

fn content(from: usize, tag: i32, len: usize) -> Vec<u8> {
    vec![(from as i32 * 31 + tag) as u8; len]
}

fn checked_tag(from: usize, Frame { kind, envelope, payload }: &Frame<'_>) -> i32 {
    assert_eq!((*kind, envelope.source), (FrameKind::Eager as u8, from as i32));
    assert!(*payload == content(from, envelope.tag, envelope.context as usize));
    envelope.tag
}

impl Handler for Received {
    fn frame(&mut self, from: Peer, frame: Frame<'_>) -> bool {
        self.tags[from.index()].push(checked_tag(from.index(), &frame));
        self.address = frame.payload.as_ptr().addr();
        self.rng.u8(..16) > 0
    }

    fn offer_done(&mut self, _: u64) {}
    fn pull_done(&mut self, _: u64) {}
    fn notice(&mut self, _: Notice) {}
    fn peer_failed(&mut self, _: Peer, _: Error) {}
}

struct Host {
    ranks: Vec<Transports>,
    received: Vec<Received>,
    /// By receiver and sender, as in `received`.
    expected: Vec<Vec<Vec<i32>>>,
    last_tag: i32,
}

impl Host {
    fn new(ranks: usize) -> Self {
        let nothing = vec![Vec::new(); ranks];
        let received =
            |rank| Received { tags: nothing.clone(), address: 0, rng: fastrand::Rng::with_seed(rank) };
        Self {
            ranks: crate::host(Segment::simulated(ranks).unwrap()),
            received: (0..ranks as u64).map(received).collect(),
            expected: vec![nothing.clone(); ranks],
            last_tag: 0,
        }
    }

    /// Returns to how many it went.
    fn send(&mut self, from: usize, to: &[usize], len: usize) -> usize {
        self.last_tag += 1;
        let (tag, bytes) = (self.last_tag, content(from, self.last_tag, len));
        // SAFETY: it is only read, and only during the calls below.
        let data = unsafe { UserBuf::from_slice(&bytes) };
        let (envelope, rank) =
            (Envelope { context: len as u64, source: from as i32, tag }, &mut self.ranks[from]);
        let sent = match Vec::from_iter(to.iter().map(|&to| Peer(to as u32)))[..] {
            [to] => usize::from(rank.try_eager(to, envelope, &data, More::No) == Post::Done),
            ref peers => rank.try_eager_to_many(peers, envelope, &data),
        };
        to[..sent].iter().for_each(|&to| self.expected[to][from].push(tag));
        sent
    }

    fn poll(&mut self, rank: usize) -> bool {
        self.ranks[rank].poll(&mut self.received[rank])
    }

    fn receive_directly(&mut self, rank: usize, from: usize) -> bool {
        let tag = self.ranks[rank]
            .try_receive(Peer(from as u32), Linger::NO, |frame| Some(checked_tag(from, &frame)));
        tag.map(|tag| self.received[rank].tags[from].push(tag)).is_ok()
    }

    fn settle(&mut self) {
        for rank in 0..self.ranks.len() {
            while self.poll(rank) {}
            assert!(self.received[rank].tags == self.expected[rank], "at rank {rank}");
        }
    }

    /// Whether the pair has a ring. There a payload lies beyond the one before it, while an inbox reuses its place.
    fn has_ring(&mut self, from: usize, to: usize) -> bool {
        self.settle();
        let places = [(); 2].map(|()| {
            self.send(from, &[to], 100);
            while self.poll(to) {}
            self.received[to].address
        });
        places[0] != places[1]
    }

    fn talk(&mut self, from: usize, to: usize, messages: usize) {
        for _ in 0..messages {
            assert_eq!(self.send(from, &[to], 8), 1);
            while self.poll(to) {}
        }
    }
}

#[test]
fn seeded_traffic_keeps_its_order_while_the_busy_pairs_change() {
    for (seed, ranks) in [(0, 5), (1, 17), (2, 40), (3, 70)] {
        let (mut host, mut rng) = (Host::new(ranks), fastrand::Rng::with_seed(seed));
        for _ in 0..40 {
            // Few senders, so that each goes through more busy peers than it has rings.
            let busy = Vec::from_iter((0..rng.usize(1..12)).map(|_| rng.usize(2..ranks)));
            for _ in 0..1500 {
                let (from, longest) = (rng.usize(..2), [0, 40, 200, 1500, EAGER_BYTES][rng.usize(..5)]);
                let to =
                    Vec::from_iter((0..[1, 1, 1, 3][rng.usize(..4)]).map(|_| busy[rng.usize(..busy.len())]));
                host.send(from, &to, rng.usize(longest / 2..=longest));
                host.send(rng.usize(1..ranks), &[0], rng.usize(..=longest));
                match rng.u8(..16) {
                    0 => _ = host.poll(to[0]),
                    1 => _ = host.poll(rng.usize(..ranks)),
                    2..6 => _ = host.receive_directly(to[0], from),
                    _ => {}
                }
            }
        }
        host.settle();
        for (rank, expected) in host.ranks.iter().zip(&host.expected) {
            assert_eq!(rank.arrivals() as usize, expected.iter().map(Vec::len).sum::<usize>());
        }
    }
}

#[test]
fn a_busy_pair_gets_a_ring_even_if_others_had_them_all_and_an_all_to_all_gets_none() {
    let mut host = Host::new(70);
    (0..30).for_each(|_| (1..70).for_each(|to| host.talk(0, to, 1)));
    assert!((1..70).all(|to| !host.has_ring(0, to)));
    (1..=16).for_each(|to| host.talk(0, to, 40));
    assert!((1..=16).all(|to| host.has_ring(0, to)));
    for _ in 0..1200 {
        [17, 1].into_iter().for_each(|to| host.talk(0, to, 1));
        (2..=16).for_each(|rank| _ = host.poll(rank));
    }
    assert!(host.has_ring(0, 17) && host.has_ring(0, 1));
    assert_eq!((1..=17).filter(|&to| host.has_ring(0, to)).count(), 16);
}

#[test]
fn no_more_than_32_rings_lead_to_one_rank() {
    let mut host = Host::new(70);
    (1..70).for_each(|from| host.talk(from, 0, 40));
    assert_eq!((1..70).filter(|&from| host.has_ring(from, 0)).count(), 32);
}

#[test]
fn senders_that_refill_an_inbox_at_once_keep_no_other_out() {
    for len in [8, 1024, EAGER_BYTES] {
        let mut host = Host::new(70);
        (1..=32).for_each(|from| host.talk(from, 0, 40));
        let mut round = |_: &u32| {
            while host.poll(0) {}
            (40..43).for_each(|from| while host.send(from, &[0], len) == 1 {});
            host.send(69, &[0], len) == 1
        };
        assert!((0..20).filter(&mut round).count() >= 4, "{len} bytes");
        host.settle();
    }
}

#[test]
fn a_payload_for_many_is_written_once_and_its_slot_comes_back() {
    for ranks in [4, 70] {
        let mut host = Host::new(ranks);
        for len in [41, 5000, EAGER_BYTES].repeat(20) {
            assert_eq!(host.send(0, &[1, 2, 3], len), 3);
            assert!(host.receive_directly(1, 0) || host.poll(1));
            host.settle();
        }
        // Copies of these would not fit in a ring or an inbox.
        (0..16).for_each(|_| assert_eq!(host.send(0, &[1, 2, 3], EAGER_BYTES), 3));
        // With no slot left, each gets a copy.
        assert_eq!(host.send(0, &[1, 2, 3], EAGER_BYTES), 3);
        host.settle();
    }
}

#[test]
fn a_send_to_many_stops_at_the_first_peer_that_cannot_have_it() {
    let mut host = Host::new(4);
    host.ranks[2].set_congested(true);
    while host.send(0, &[3], 0) == 1 {}
    // Rank 4 is on another host. Each of these would use up the slots, if it kept a reader that was never told.
    for (to, len, sent) in
        [([1, 2], 100, 1), ([1, 4], 100, 1), ([0, 1], 100, 0), ([1, 3], 100, 1), ([3, 1], 100, 0)]
    {
        for _ in 0..20 {
            assert_eq!(host.send(0, &to, len), sent, "{to:?}");
            while host.poll(1) {}
        }
    }
    host.settle();
    assert_eq!(host.send(0, &[1, 3], EAGER_BYTES + 1), 0);
    (0..30).for_each(|_| assert_eq!(host.send(0, &[1, 3], EAGER_BYTES), 2));
    host.settle();
}
