//! The contract over rails that change bytes. `SEEDS=0..100000` runs many schedules.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use hawser_data::UserBuf;
use hawser_net::sim::{Fault, Simulator, for_each_seed};
use hawser_net::{Notice, PathEvent, Sink};
use hawser_proto::{Error, Peer};

use crate::job::{Job, NOTHING};
use crate::traffic::Plan;

/// Each with the number and the name of the rail that it prefers: TCP, connections, datagrams and libfabric.
fn fabric(kind: u64, plan: Plan) -> (Job, usize, &'static str) {
    let sim = |rdma_rails| Simulator::new(plan.seed, plan.ranks, rdma_rails).with_corruption();
    let (sim, rail, name) = match kind % 4 {
        0 => (sim(0), 0, "sim0 (TCP)"),
        1 => (sim(2), 0, "sim0"),
        2 => (sim(0).with_datagrams(2, false), 1, "sim1 (datagrams)"),
        _ => (sim(0).with_datagrams(2, true), 1, "sim1 (libfabric)"),
    };
    (Job::on(plan, sim), rail, name)
}

fn damaged(job: &Job) -> usize {
    job.ranks.iter().flat_map(|rank| rank.network.usage()).map(|usage| usage.damaged as usize).sum()
}

#[test]
fn the_contract_holds_under_seeded_faults_that_change_bytes_on_every_kind_of_rail() {
    let caught = [const { AtomicUsize::new(0) }; 4];
    for_each_seed(200, |seed| {
        let (mut job, ..) = fabric(seed, Plan { seed, ranks: 2, messages: 15, size_bits: 19 });
        job.sim.set_faults(true);
        job.run_for(Duration::from_secs(4)).unwrap();
        job.sim.set_faults(false);
        job.finish();
        assert!(damaged(&job) <= job.sim.changed_bytes(), "a sound frame was counted");
        caught[seed as usize % 4].fetch_add(damaged(&job), Ordering::Relaxed);
        job.sim
    });
    assert!(std::env::var("SEEDS").is_ok() || caught.into_iter().all(|count| count.into_inner() > 0));
}

#[test]
fn a_job_finishes_though_every_rail_changes_a_byte_in_one_packet_of_a_hundred() {
    for seed in 0..8 {
        let (mut job, _, name) = fabric(seed, Plan { seed, ranks: 2, messages: 40, size_bits: 21 });
        job.set_faults(0..if seed % 4 == 0 { 1 } else { 3 }, Some(Fault::Corrupts));
        job.run_for(Duration::from_secs(600)).unwrap();
        job.finish();
        assert!(damaged(&job) > 2 && job.told().contains(&format!("damage on {name}")), "seed {seed}");
    }
}

#[test]
fn a_rail_that_keeps_changing_bytes_is_told_once_and_is_left_for_ten_minutes() {
    for seed in [1, 2, 3, 5, 6, 7] {
        let (mut job, rail, name) = fabric(seed, Plan { seed, ranks: 2, messages: 100_000, size_bits: 17 });
        job.trickle_for(1);
        assert_eq!(job.told(), NOTHING);
        job.set_faults(rail..rail + 1, Some(Fault::Corrupts));
        job.trickle_for(30);
        let changes = Vec::from_iter(job.ranks.iter_mut().map(|rank| rank.take_changes()));
        let first = PathEvent::Damaged { over: name.into() };
        assert!(changes.iter().all(|own| own.iter().filter(|it| **it == first).count() <= 1));
        let has_left = |it: &PathEvent| matches!(it, PathEvent::FailedOver { from, cause, .. } if from == name && cause == "it changes bytes");
        assert!(changes.concat().contains(&first) && changes.concat().iter().any(has_left), "{changes:?}");

        let before = job.sim.changed_bytes();
        job.trickle_for(30);
        assert_eq!((job.sim.changed_bytes(), job.told()), (before, vec![]), "seed {seed}");
        job.set_faults(rail..rail + 1, None);
        (0..2).for_each(|rank| job.sim.stop(Peer(rank), Duration::from_secs(600)));
        job.run_for(Duration::from_secs(600)).unwrap();
        job.trickle_for(15);
        assert_eq!(job.in_use(), [format!("sim{rail}")], "seed {seed}");
    }
}

/// Counts completions, and takes any notice for a failure.
#[derive(Default)]
struct Completions(usize);

impl Sink for Completions {
    fn frame(&mut self, _: Peer, _: &[u8]) {}

    fn offer_done(&mut self, _: u64) {
        self.0 += 1;
    }

    fn pull_done(&mut self, _: u64) {
        self.0 += 1;
    }

    fn notice(&mut self, notice: Notice) {
        panic!("{notice:?}");
    }

    fn peer_failed(&mut self, _: Peer, error: Error) {
        panic!("{error}");
    }
}

/// As when a get reads a window that is being written.
#[test]
fn data_that_keeps_changing_at_its_source_arrives_and_no_link_is_blamed() {
    const BYTES: usize = 4 << 20;
    for rdma_rails in [0, 1] {
        let mut memory = vec![0; 2 * BYTES];
        // SAFETY: the memory outlives the networks, and is touched only through this.
        let whole = unsafe { UserBuf::from_raw(memory.as_mut_ptr(), memory.len()) };
        let (source, sim) = (whole.part(0, BYTES), Simulator::new(1, 2, rdma_rails).with_corruption());
        let (mut networks, mut completions) =
            ([0, 1].map(|rank| sim.network(Peer(rank))), Completions::default());
        let offer = networks[0].offer(Peer(1), source.clone(), 0);
        networks[1].pull(Peer(0), &offer, whole.part(BYTES, BYTES), BYTES, 0);
        let mut steps = 0..100_000u32;
        while completions.0 < 2 {
            let step = steps.next().expect("the transfer never ends");
            (0..BYTES).step_by(4096).for_each(|at| source.write_at(at, &step.to_ne_bytes()));
            sim.step();
            networks.iter_mut().for_each(|network| _ = network.poll(&mut completions));
        }
        assert!(networks[0].usage()[0].bytes > BYTES as u64 + (128 << 10), "no sum was ever wrong");
        assert_eq!(networks[1].usage()[0].damaged, 0);
    }
}
