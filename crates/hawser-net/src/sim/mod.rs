//! A seeded network and clock for tests: real [`Network`]s over fake rails, in one thread.
//!
//! Nothing moves except in [`Simulator::step`], and everything random comes from the seed, so a
//! failure replays exactly. While faults are on, a step may:
//!
//! - cut a connection one way or both, losing bytes that were reported as sent, or delivering bytes
//!   whose sender sees an error; an end learns of it late, and often only if it writes again;
//! - cut it with no error at all, or only delay it, which is a false alarm;
//! - give one rail or all RDMA rails a [`Fault`] that heals, or stop a rank for a while;
//! - fail a dial, or complete it at one end only;
//! - leave a read or write half done, and land its data long after its path has closed, unless it is fenced;
//! - refuse a registration;
//! - lose or double a datagram;
//! - change a byte, after [`Simulator::with_corruption`].
//!
//! Queues are short and deliveries come in arbitrary pieces at all times.

mod corruption;
mod datagrams;
mod fake;
pub mod fuzz;
mod script;
mod world;

use std::panic::{RefUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use hawser_proto::Peer;

use self::datagrams::FakeDevice;
use self::fake::{FakeConnector, FakeRail};
pub use self::script::Script;
use self::world::World;
use crate::Network;
use crate::datagram::{DatagramRail, Socket};
use crate::rail::Rail;

/// Runs `schedule` for the first `usual` seeds, or for the range in the variable `SEEDS`, like `7..8`.
/// A failure names its seed.
pub fn for_each_seed(usual: u64, schedule: impl Fn(u64) -> Simulator + RefUnwindSafe) {
    let range = |text: String| {
        let (first, end) = text.split_once("..")?;
        Some(first.parse().ok()?..end.parse().ok()?)
    };
    let seeds = std::env::var("SEEDS").map_or(Some(0..usual), range).expect("SEEDS is a range, like 7..8");
    let mut cuts = 0;
    for seed in seeds {
        let run = catch_unwind(|| schedule(seed).cuts());
        cuts += run.unwrap_or_else(|_| panic!("to replay this failure, set SEEDS={seed}..{}", seed + 1));
    }
    assert!(cuts > 0, "no connection was ever cut");
}

/// What can be wrong with a whole rail. Connections outlive it, unless their retries run out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    Silent,
    OneWay {
        from: Peer,
    },
    /// Dials succeed, but data moves only now and then.
    Crawl,
    /// The same, but no packet is lost.
    Congested,
    /// Dials succeed, but no data moves at all.
    Hollow,
    /// Dials succeed, but a connection that is written to is reset.
    Resets,
    /// As a firewall does: connections are reset, and dials refused.
    Refuses,
    /// One packet in a hundred has a byte changed.
    Corrupts,
}

#[derive(Clone)]
pub struct Simulator(Arc<Mutex<World>>);

impl Simulator {
    pub const PATIENCE: Duration = Duration::from_secs(15 * 60);

    /// Each rank gets `rdma_rails` rails that can read, and then one that behaves like TCP.
    pub fn new(seed: u64, ranks: usize, rdma_rails: usize) -> Self {
        Self(Arc::new(Mutex::new(World::new(seed, ranks, rdma_rails))))
    }

    /// Adds rails without connections after the others, which a dial prefers. If they are `reliable`, they can read.
    pub fn with_datagrams(self, rails: usize, reliable: bool) -> Self {
        self.world().add_datagram_rails(rails, reliable);
        self
    }

    /// Lets the seeded faults change bytes on every rail. The ranks act as with `HAWSER_CHECKSUMS=all`.
    pub fn with_corruption(self) -> Self {
        self.world().corrupts = true;
        self
    }

    /// How many bytes faults have changed so far.
    pub fn changed_bytes(&self) -> usize {
        self.world().changed_bytes
    }

    /// Call it once for each rank.
    pub fn network(&self, me: Peer) -> Network {
        let (tcp, all, is_reliable) = {
            let world = self.world();
            (world.rdma_rails, world.rail_faults.len(), world.has_reliable_datagrams)
        };
        let socket = |rail| {
            Socket::new(Box::new(FakeDevice { sim: self.clone(), me, rail, is_reliable })).map(Arc::new)
        };
        let sockets: Vec<_> =
            (tcp + 1..all).map(|rail| socket(rail).expect("it has no descriptor")).collect();
        let connected =
            (0..=tcp).map(|index| Box::new(FakeRail::new(self.clone(), me, index)) as Box<dyn Rail>);
        let rails = connected
            .chain(sockets.iter().map(|socket| Box::new(DatagramRail::new(Arc::clone(socket), None)) as _))
            .collect();
        let (connector, clock) = (Box::new(FakeConnector { sim: self.clone(), me, sockets }), self.clone());
        Network::new(me, rails, connector, Self::PATIENCE, Box::new(move || clock.now()), None)
    }

    /// Lets about a millisecond pass, or twenty if nothing has moved for a while.
    pub fn step(&self) {
        self.world().step();
    }

    pub fn now(&self) -> Duration {
        self.world().now
    }

    /// Faults are off at first. Turning them off again brings back every rail, but no connection.
    pub fn set_faults(&self, on: bool) {
        self.world().faulty = on;
    }

    /// How many connections faults have cut so far.
    pub fn cuts(&self) -> usize {
        self.world().cuts
    }

    /// How many dials have been answered or have failed so far.
    pub fn dials(&self) -> usize {
        self.world().dials_made
    }

    /// The far end of each connection that the rank has open, also of those that it has yet to hear of.
    pub fn connections_of(&self, rank: Peer) -> Vec<Peer> {
        self.world().connections_of(rank)
    }

    /// Gives a rail a lasting fault, or heals it. The TCP-like rail follows those of RDMA.
    pub fn set_rail_fault(&self, rail: usize, fault: Option<Fault>) {
        self.world().rail_faults[rail] = fault;
    }

    /// The rank's kernel and adapters go on answering, but it answers no dial.
    pub fn stop(&self, rank: Peer, time: Duration) {
        let mut world = self.world();
        world.stopped_until[rank.index()] = world.now + time;
    }

    /// The rank's connections close, and its host refuses new ones.
    pub fn kill(&self, rank: Peer) {
        self.world().kill(rank);
    }

    /// A rank that is stopped or dead must not be polled.
    pub fn is_running(&self, rank: Peer) -> bool {
        self.world().is_running(rank)
    }

    /// Whether the rank's [`Network::wait_fd`] would be readable, had it one.
    pub fn is_woken(&self, rank: Peer) -> bool {
        self.world().is_woken(rank)
    }

    fn world(&self) -> MutexGuard<'_, World> {
        // A test that has failed still drops its networks.
        self.0.lock().unwrap_or_else(|poisoned| poisoned.into_inner())
    }
}
