//! Ranks that exchange checked traffic over the simulator.

use std::ops::Range;
use std::time::Duration;

use hawser_net::PathEvent;
use hawser_net::sim::{Fault, Simulator};
use hawser_proto::{Error, Peer};

use crate::traffic::{Plan, Rank};

pub const NOTHING: [&str; 0] = [];

pub struct Job {
    pub sim: Simulator,
    rng: fastrand::Rng,
    pub ranks: Vec<Rank>,
    /// A rank sleeps as soon as it is idle, so that a missed wake-up or timer hangs the job.
    pub asleep_until: Vec<Duration>,
    /// A rank that computes does not even wake.
    absent_until: Vec<Duration>,
    /// How many messages a rank sends each time that it works, at most.
    burst: usize,
}

impl Job {
    pub fn new(plan: Plan, rdma_rails: usize) -> Self {
        Self::on(plan, Simulator::new(plan.seed, plan.ranks, rdma_rails))
    }

    pub fn on(plan: Plan, sim: Simulator) -> Self {
        let ranks =
            (0..plan.ranks as u32).map(|rank| Rank::new(Peer(rank), plan, sim.network(Peer(rank)))).collect();
        let never = vec![Duration::ZERO; plan.ranks];
        Self {
            sim,
            rng: fastrand::Rng::with_seed(!plan.seed),
            ranks,
            asleep_until: never.clone(),
            absent_until: never,
            burst: 3,
        }
    }

    pub fn step(&mut self) -> Result<(), (Peer, Error)> {
        self.sim.step();
        let now = self.sim.now();
        for (index, rank) in self.ranks.iter_mut().enumerate() {
            if self.rng.u32(..400) == 0 {
                self.absent_until[index] = now + Duration::from_millis(self.rng.u64(..300));
            }
            let awake = now >= self.asleep_until[index] || self.sim.is_woken(Peer(index as u32));
            if awake && self.sim.is_running(Peer(index as u32)) && now >= self.absent_until[index] {
                // A rank that has heard of a failure goes on at once.
                self.asleep_until[index] = now;
                let sleep = if rank.work(self.rng.usize(1..4).min(self.burst))? {
                    Some(Duration::ZERO)
                } else {
                    rank.network.arm()
                };
                self.asleep_until[index] = sleep.map_or(Duration::MAX, |sleep| now + sleep);
            }
        }
        Ok(())
    }

    pub fn run_for(&mut self, time: Duration) -> Result<(), (Peer, Error)> {
        let end = self.sim.now() + time;
        while self.sim.now() < end && !self.ranks.iter().all(Rank::is_finished) {
            self.step()?;
        }
        Ok(())
    }

    /// Sends a little every tenth of a second, and returns the longest time for which rank 0 got nothing.
    pub fn trickle_for(&mut self, seconds: u64) -> Duration {
        let (end, mut longest) = (self.sim.now() + Duration::from_secs(seconds), Duration::ZERO);
        let mut last = (self.ranks[0].progress(), self.sim.now());
        while self.sim.now() < end {
            self.asleep_until.fill(Duration::ZERO);
            self.burst = 1;
            self.step().unwrap();
            self.burst = 0;
            self.run_for(Duration::from_millis(100)).unwrap();
            longest = longest.max(self.sim.now() - last.1);
            if self.ranks[0].progress() != last.0 {
                last = (self.ranks[0].progress(), self.sim.now());
            }
        }
        self.burst = 3;
        self.asleep_until.fill(Duration::ZERO);
        longest
    }

    pub fn set_faults(&self, rails: Range<usize>, fault: Option<Fault>) {
        rails.for_each(|rail| self.sim.set_rail_fault(rail, fault));
    }

    /// What any rank has told since the last call, without causes and repeats.
    pub fn told(&mut self) -> Vec<String> {
        let mut told =
            Vec::from_iter(self.ranks.iter_mut().flat_map(Rank::take_changes).map(|change| match change {
                PathEvent::FailedOver { from, to, .. } => format!("{from} to {to}"),
                PathEvent::FailedBack { to } => format!("back to {to}"),
                PathEvent::Unreachable { from, .. } => format!("{from} to nowhere"),
                PathEvent::Damaged { over } => format!("damage on {over}"),
            }));
        told.dedup();
        told
    }

    /// The devices that carry traffic during the next two seconds.
    pub fn in_use(&mut self) -> Vec<String> {
        let before = self.ranks[0].network.usage();
        self.trickle_for(2);
        let after = self.ranks[0].network.usage().into_iter();
        after.filter(|usage| !before.contains(usage)).map(|usage| usage.device).collect()
    }

    pub fn finish(&mut self) {
        self.run_for(Duration::from_secs(60)).unwrap();
        assert!(self.ranks.iter().all(Rank::is_finished), "the job hangs on a healthy network");
        (0..100).for_each(|_| self.step().unwrap());
        self.ranks.iter().for_each(Rank::check_nothing_was_written_late);
    }
}
