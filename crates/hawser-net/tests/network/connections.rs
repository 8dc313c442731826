//! The connection cache, judged by counts of dials and of open connections.

use std::collections::BTreeSet;
use std::time::Duration;

use hawser_net::sim::{Script, Simulator};
use hawser_net::{Network, Notice, Sink};
use hawser_proto::frame::{Decoder, Header, Item, Kind, Seq};
use hawser_proto::{Error, Peer};
use zerocopy::IntoBytes;

/// Counts frames. The network is healthy, so the user must hear of nothing.
#[derive(Default)]
struct Arrivals(usize);

impl Sink for Arrivals {
    fn frame(&mut self, _: Peer, _: &[u8]) {
        self.0 += 1;
    }

    fn offer_done(&mut self, _: u64) {}
    fn pull_done(&mut self, _: u64) {}

    fn notice(&mut self, notice: Notice) {
        panic!("{notice:?}");
    }

    fn peer_failed(&mut self, _: Peer, error: Error) {
        panic!("{error}");
    }
}

/// Only rank 0 has a limit that matters.
struct Job {
    sim: Simulator,
    ranks: Vec<Network>,
    sent: usize,
    arrivals: Arrivals,
    most_peers: usize,
}

impl Job {
    fn new(seed: u64, ranks: u32, rdma_rails: usize, limit: usize) -> Self {
        let sim = Simulator::new(seed, ranks as usize, rdma_rails);
        let mut ranks = Vec::from_iter((0..ranks).map(|rank| sim.network(Peer(rank))));
        ranks[0].limit_connections(limit.try_into().unwrap());
        Self { sim, ranks, sent: 0, arrivals: Arrivals::default(), most_peers: 0 }
    }

    fn send(&mut self, from: u32, to: u32) {
        self.ranks[from as usize].send(Peer(to), &[1], None).unwrap();
        self.sent += 1;
    }

    /// Those that rank 0 has a connection with.
    fn peers(&self) -> Vec<u32> {
        BTreeSet::from_iter(self.sim.connections_of(Peer(0)).iter().map(|peer| peer.0)).into_iter().collect()
    }

    fn run_until(&mut self, is_over: impl Fn(&mut Self) -> bool) {
        let deadline = self.sim.now() + Duration::from_secs(20);
        while !is_over(self) {
            assert!(self.sim.now() < deadline, "{} of {} frames have come", self.arrivals.0, self.sent);
            self.sim.step();
            self.most_peers = self.most_peers.max(self.peers().len());
            for (rank, network) in (0..).zip(&mut self.ranks) {
                if self.sim.is_running(Peer(rank)) {
                    network.poll(&mut self.arrivals);
                }
            }
        }
    }

    fn deliver(&mut self) {
        self.run_until(|job| job.arrivals.0 == job.sent);
    }

    /// Until no rank has work or a timer.
    fn settle(&mut self) {
        self.deliver();
        self.run_until(|job| job.ranks.iter_mut().all(|network| network.arm().is_none()));
    }
}

#[test]
fn two_thousand_peers_within_the_limit_are_dialled_once_and_then_need_no_timer() {
    let mut job = Job::new(0, 2001, 1, 2000);
    for _ in 0..2 {
        (1..=2000).for_each(|peer| job.send(0, peer));
        job.deliver();
        (1..=2000).for_each(|peer| job.send(peer, 0));
        job.settle();
    }
    assert_eq!((job.sim.dials(), job.peers().len()), (2000, 2000));
}

#[test]
fn the_path_that_was_used_least_recently_goes_first_whichever_side_dials() {
    for seed in 0..20 {
        let mut job = Job::new(seed, 8, seed as usize % 2, 4);
        let mut after = |pairs: &[(u32, u32)]| {
            for &(from, to) in pairs {
                job.send(from, to);
                job.settle();
            }
            job.peers()
        };
        assert_eq!(after(&[(0, 1), (2, 0), (0, 3), (0, 4)]), [1, 2, 3, 4]);
        assert_eq!(after(&[(1, 0), (0, 5)]), [1, 3, 4, 5]);
        assert_eq!(after(&[(0, 3), (6, 0)]), [1, 3, 5, 6]);
        assert_eq!(after(&[(0, 2), (7, 0)]), [2, 3, 6, 7]);
    }
}

#[test]
fn a_peer_in_steady_use_keeps_its_path_while_others_pass_through() {
    let mut job = Job::new(0, 100, 0, 4);
    for peer in 2..100 {
        job.send(0, 1);
        job.send(0, peer);
        job.deliver();
    }
    assert_eq!(job.sim.dials(), 99);
}

#[test]
fn the_limit_holds_when_all_send_to_one_at_once() {
    for seed in 0..6 {
        let mut job = Job::new(seed, 101, seed as usize % 2, 8);
        for _ in 0..3 {
            (1..=100).for_each(|peer| job.send(peer, 0));
            job.deliver();
        }
        job.settle();
        // Four are the room for those that arrive while others close.
        assert!(job.most_peers <= 8 + 4 && job.peers().len() <= 8, "{} at once", job.most_peers);
    }
}

#[test]
fn stopped_peers_that_hold_every_place_shut_out_neither_direction() {
    let mut job = Job::new(0, 30, 0, 4);
    for peer in 1..=10 {
        job.sim.stop(Peer(peer), Duration::from_secs(3600));
        job.ranks[0].send(Peer(peer), &[1], None).unwrap();
    }
    for peer in 11..30 {
        if peer % 2 == 0 {
            job.send(0, peer)
        } else {
            job.send(peer, 0)
        }
        job.deliver();
    }
}

/// The clock stands still, so no timer can be what closes a path.
#[test]
fn eviction_waits_for_nothing_but_the_peers_answer() {
    let (script, mut arrivals, mut reached) = (Script::default(), Arrivals::default(), BTreeSet::new());
    let mut network = script.network();
    network.limit_connections(8.try_into().unwrap());
    (1..=1000).for_each(|peer| network.send(Peer(peer), &[1], None).unwrap());
    for polls in 0.. {
        assert!(polls < 2000 && script.open_paths() <= 8 + 4, "{} paths", script.open_paths());
        network.poll(&mut arrivals);
        while let Some((peer, bytes)) = script.hear() {
            let (mut decoder, mut rest) = (Decoder::default(), &bytes[..]);
            while let Some(Item::Frame(header, _)) = decoder.next(&mut rest).unwrap() {
                if header.kind == Kind::Message {
                    assert!(reached.insert(peer), "{peer:?} was closed before it had answered");
                } else if header.ack_now || header.kind == Kind::Close {
                    script.say(peer, Header { ack_now: false, ack: Seq(1), ..header }.as_bytes().into());
                }
            }
        }
        if reached.len() == 1000 {
            break;
        }
    }
}
