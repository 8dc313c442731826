//! The contract over the real datagram rail, on simulated devices. `SEEDS=0..100000` runs many schedules.

use std::time::Duration;

use hawser_net::sim::{Fault, Simulator, for_each_seed};
use hawser_proto::Peer;

use crate::job::{Job, NOTHING};
use crate::traffic::Plan;

/// Rail 0 has reliable connections, rail 1 is TCP, and the other two are of datagrams.
fn job(plan: Plan, reliable: bool) -> Job {
    Job::on(plan, Simulator::new(plan.seed, plan.ranks, 1).with_datagrams(2, reliable))
}

fn talking(seed: u64, reliable: bool) -> Job {
    let mut job = job(Plan { seed, ranks: 2, messages: 100_000, size_bits: 17 }, reliable);
    job.trickle_for(1);
    job
}

fn run_with_faults(mut job: Job) -> Simulator {
    job.sim.set_faults(true);
    job.run_for(Duration::from_secs(3)).unwrap();
    job.sim.set_faults(false);
    job.finish();
    job.sim
}

#[test]
fn the_contract_holds_with_datagrams_that_are_lost_doubled_and_reordered() {
    for_each_seed(300, |seed| {
        run_with_faults(job(Plan { seed, ranks: 2, messages: 12, size_bits: 17 }, false))
    });
}

#[test]
fn the_contract_holds_with_reads_that_finish_in_any_order_and_outlive_their_paths() {
    for_each_seed(100, |seed| {
        run_with_faults(job(Plan { seed, ranks: 3, messages: 15, size_bits: 19 }, true))
    });
}

#[test]
fn the_contract_holds_while_busy_peers_take_turns_at_one_connection() {
    for_each_seed(6, |seed| {
        let mut job = job(Plan { seed, ranks: 3, messages: 60, size_bits: 22 }, false);
        job.ranks.iter_mut().for_each(|rank| rank.network.promote_busiest(1));
        run_with_faults(job)
    });
}

#[test]
fn a_failed_peer_is_not_read_into_a_buffer_that_has_gone_back() {
    for_each_seed(30, |seed| {
        let mut job = job(Plan { seed, ranks: 2, messages: 30, size_bits: 20 }, true);
        job.sim.set_faults(true);
        job.run_for(Duration::from_millis(30 + seed % 10 * 20)).unwrap();
        [(0, 1), (1, 0)].into_iter().for_each(|(rank, peer)| _ = job.ranks[rank].fail_peer(Peer(peer)));
        job.asleep_until.fill(Duration::ZERO);
        run_with_faults(job)
    });
}

#[test]
fn datagrams_take_no_connection_and_are_never_dialled_again() {
    let mut job = job(Plan { seed: 1, ranks: 10, messages: 3, size_bits: 17 }, false);
    job.ranks.iter_mut().for_each(|rank| rank.network.limit_connections(2.try_into().unwrap()));
    job.finish();
    assert!(job.sim.dials() <= 10 * 9, "{} dials", job.sim.dials());
    job.ranks.iter().for_each(|rank| assert_eq!(rank.devices(), ["ud sim2"]));
    assert_eq!(job.told(), NOTHING);
}

#[test]
fn a_busy_peer_moves_to_a_connection_in_silence_and_only_if_both_ends_have_room() {
    for (rooms, device) in [([1, 1], "sim0"), ([1, 0], "sim2")] {
        let mut job = talking(0, false);
        job.ranks.iter_mut().zip(rooms).for_each(|(rank, most)| rank.network.promote_busiest(most));
        assert_eq!(job.in_use(), ["sim2"]);
        job.run_for(Duration::from_secs(10)).unwrap();
        assert_eq!((job.in_use(), job.told()), (vec![device.into()], vec![]));
        assert!(job.sim.dials() < 12, "{} dials", job.sim.dials());
    }
}

#[test]
fn a_dead_rail_is_left_within_three_seconds_and_regained_within_fifteen() {
    for (seed, fault) in (0..8).zip([Fault::Silent, Fault::OneWay { from: Peer(1) }].into_iter().cycle()) {
        let (mut job, kind) = (talking(seed, seed >= 4), if seed >= 4 { "libfabric" } else { "datagrams" });
        job.set_faults(2..3, Some(fault));
        assert!(job.trickle_for(10) < Duration::from_secs(3), "{fault:?}");
        assert_eq!(job.told()[0], format!("sim2 ({kind}) to sim3 ({kind})"));
        job.set_faults(2..3, None);
        job.trickle_for(15);
        assert_eq!(job.in_use(), ["sim2"], "{fault:?}");
    }
}

#[test]
fn a_stopped_peer_is_no_fault_although_nothing_answers_for_it() {
    for reliable in [false, true] {
        let mut job = talking(0, reliable);
        job.sim.stop(Peer(1), 2 * Simulator::PATIENCE);
        job.run_for(2 * Simulator::PATIENCE).unwrap();
        assert_eq!((job.in_use(), job.told()), (vec!["sim2".into()], vec![]));
    }
}
