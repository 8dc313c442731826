//! The contract over simulated rails. `SEEDS=7..8` replays one schedule, and `SEEDS=0..100000` runs many.

use std::time::Duration;

use hawser_data::UserBuf;
use hawser_net::sim::{Simulator, for_each_seed};
use hawser_net::{Full, NetError, Network};
use hawser_proto::Peer;

use crate::traffic::{Plan, Rank};

struct Job {
    sim: Simulator,
    rng: fastrand::Rng,
    ranks: Vec<Rank>,
    /// A rank sleeps as soon as it is idle, so that a missed wake-up or timer hangs the job.
    asleep_until: Vec<Duration>,
    /// A rank that computes does not even wake.
    absent_until: Vec<Duration>,
}

impl Job {
    fn new(plan: Plan, rdma_rails: usize) -> Self {
        let sim = Simulator::new(plan.seed, plan.ranks, rdma_rails);
        let ranks =
            (0..plan.ranks as u32).map(|rank| Rank::new(Peer(rank), plan, sim.network(Peer(rank)))).collect();
        let never = vec![Duration::ZERO; plan.ranks];
        Self {
            sim,
            rng: fastrand::Rng::with_seed(!plan.seed),
            ranks,
            asleep_until: never.clone(),
            absent_until: never,
        }
    }

    fn step(&mut self) -> Result<(), NetError> {
        self.sim.step();
        let now = self.sim.now();
        for (index, rank) in self.ranks.iter_mut().enumerate() {
            if self.rng.u32(..400) == 0 {
                self.absent_until[index] = now + Duration::from_millis(self.rng.u64(..300));
            }
            let awake = now >= self.asleep_until[index] || self.sim.is_woken(Peer(index as u32));
            if awake && now >= self.absent_until[index] {
                let sleep =
                    if rank.work(self.rng.usize(1..4))? { Some(Duration::ZERO) } else { rank.network.arm() };
                self.asleep_until[index] = sleep.map_or(Duration::MAX, |sleep| now + sleep);
            }
        }
        Ok(())
    }

    fn run_for(&mut self, time: Duration) -> Result<(), NetError> {
        let end = self.sim.now() + time;
        while self.sim.now() < end && !self.ranks.iter().all(Rank::is_finished) {
            self.step()?;
        }
        Ok(())
    }

    fn finish(&mut self) {
        self.run_for(Duration::from_secs(60)).unwrap();
        assert!(self.ranks.iter().all(Rank::is_finished), "the job hangs on a healthy network");
        (0..100).for_each(|_| self.step().unwrap());
        self.ranks.iter().for_each(Rank::check_nothing_was_written_late);
    }
}

fn run_with_faults(seed: u64) -> Job {
    let plan = Plan { seed, ranks: 2 + seed as usize % 2, messages: 30, size_bits: 18 + seed as u32 % 5 };
    let mut job = Job::new(plan, seed as usize % 3);
    job.sim.set_faults(true);
    job.run_for(Duration::from_secs(5)).unwrap();
    job.sim.set_faults(false);
    job.finish();
    job
}

fn pair(messages: usize) -> Job {
    Job::new(Plan { seed: 1, ranks: 2, messages, size_bits: 20 }, 2)
}

#[test]
fn the_contract_holds_under_seeded_faults_and_all_finishes_once_they_end() {
    for_each_seed(300, |seed| run_with_faults(seed).sim);
}

#[test]
fn a_seed_replays_exactly() {
    let trace = |job: Job| (job.sim.now(), job.sim.cuts(), job.ranks[0].network.usage());
    assert_eq!(trace(run_with_faults(5)), trace(run_with_faults(5)));
    assert_ne!(trace(run_with_faults(5)), trace(run_with_faults(35)));
}

#[test]
fn crossed_dials_on_a_healthy_network_settle_on_the_first_rail() {
    for seed in 0..50 {
        let mut job = Job::new(Plan { seed, ranks: 4, messages: 5, size_bits: 18 }, 2);
        job.finish();
        job.ranks.iter().for_each(|rank| assert_eq!(rank.devices(), ["rdma sim0"], "seed {seed}"));
    }
}

#[test]
fn a_failed_path_gives_way_to_the_other_rail_and_then_to_tcp() {
    let mut job = pair(2000);
    for (rail, used) in [&["rdma sim0"][..], &["rdma sim0", "rdma sim1"]].into_iter().enumerate() {
        job.run_for(Duration::from_millis(400)).unwrap();
        assert_eq!(job.ranks[0].devices(), used);
        job.sim.set_rail_down(rail, true);
    }
    job.finish();
    assert_eq!(job.ranks[0].devices(), ["rdma sim0", "rdma sim1", "tcp sim2"]);
}

#[test]
fn an_outage_of_every_rail_is_outlived_if_it_ends_in_time() {
    let mut job = pair(200);
    job.run_for(Duration::from_millis(50)).unwrap();
    (0..3).for_each(|rail| job.sim.set_rail_down(rail, true));
    job.run_for(Network::PATIENCE - Duration::from_secs(5)).unwrap();
    assert!(!job.ranks[0].is_finished());
    job.sim.set_rail_down(1, false);
    job.finish();
}

#[test]
fn with_no_path_left_the_error_names_the_peer_its_host_and_each_route() {
    let mut job = pair(1);
    (0..3).for_each(|rail| job.sim.set_rail_down(rail, true));
    let error = job.run_for(Network::PATIENCE + Duration::from_secs(5)).unwrap_err();
    assert!(job.sim.now() >= Network::PATIENCE);
    let peer = format!("rank {0} on host{0}", error.peer.0);
    for words in [&peer, "rdma from sim0: no answer", "rdma from sim1", "tcp from sim2"] {
        assert!(error.to_string().contains(words), "{words:?} is not in: {error}");
    }
}

#[test]
fn silent_peers_hold_bounded_memory_and_do_not_starve_a_fresh_one() {
    let mut network = Simulator::new(0, 1001, 0).network(Peer(0));
    let mut fill = |to| (0..).take_while(|_| network.send(Peer(to), &[0; 96], None) != Err(Full)).count();
    let accepted = Vec::from_iter((1..100).map(&mut fill));
    assert!(accepted[0] * 96 <= 1 << 20 && accepted.iter().sum::<usize>() * 96 <= 8 << 20, "{accepted:?}");
    assert!(accepted[0] > 1000 && accepted[98] == 1, "{accepted:?}");

    let mut body = vec![0; Network::MAX_BODY];
    // SAFETY: the body outlives the sends, which copy it.
    let body = unsafe { UserBuf::from_raw(body.as_mut_ptr(), body.len()) };
    let long = (100..1000).take_while(|&to| network.send(Peer(to), &[], Some(&body)).is_ok()).count();
    assert!(long > 0 && long * Network::MAX_BODY < 9 << 20, "{long}");
    assert_eq!(network.send(Peer(1000), &[0; 96], None), Ok(()));
}
