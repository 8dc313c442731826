//! The contract over simulated rails. `SEEDS=7..8` replays one schedule, and `SEEDS=0..100000` runs many.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use hawser_data::UserBuf;
use hawser_net::sim::{Fault, Simulator, for_each_seed};
use hawser_net::{Full, Network, PathEvent};
use hawser_proto::Peer;

use crate::job::{Job, NOTHING};
use crate::traffic::Plan;

fn run_with_faults(seed: u64) -> Job {
    let plan =
        Plan { seed, ranks: 2 + seed as usize % 2, messages: 30, size_bits: 18 + seed as u32 / 10 % 5 };
    let mut job = Job::new(plan, seed as usize % 5);
    job.sim.set_faults(true);
    job.run_for(Duration::from_secs(5)).unwrap();
    job.sim.set_faults(false);
    job.finish();
    job
}

fn pair(messages: usize) -> Job {
    Job::new(Plan { seed: 1, ranks: 2, messages, size_bits: 20 }, 2)
}

/// A pair that is connected, and has more to say than any test waits for.
fn talking(seed: u64, rdma_rails: usize) -> Job {
    let mut job = Job::new(Plan { seed, ranks: 2, messages: 100_000, size_bits: 17 }, rdma_rails);
    job.trickle_for(1);
    job
}

#[test]
fn the_contract_holds_under_seeded_faults_and_all_finishes_once_they_end() {
    for_each_seed(300, |seed| run_with_faults(seed).sim);
}

#[test]
fn so_it_does_with_more_peers_than_connections_and_evictions_blame_no_route() {
    for_each_seed(24, |seed| {
        let mut job = Job::new(Plan { seed, ranks: 8, messages: 5, size_bits: 19 }, seed as usize % 3);
        let (limit, has_faults) = (1 + seed as usize / 3 % 2, seed / 6 % 2 == 0);
        job.ranks.iter_mut().for_each(|rank| rank.network.limit_connections(limit.try_into().unwrap()));
        job.sim.set_faults(has_faults);
        job.run_for(Duration::from_secs(3)).unwrap();
        job.sim.set_faults(false);
        job.finish();
        assert!(has_faults || job.told().is_empty());
        job.sim
    });
}

/// Dials that cross may end in any order, and one side must still know that there is a better route.
#[test]
fn traffic_is_back_on_the_best_rail_fifteen_seconds_after_seeded_faults_end() {
    let schedule = |seed| {
        let mut job = Job::new(Plan { seed, ranks: 2, messages: 100_000, size_bits: 17 }, 2);
        job.sim.set_faults(true);
        job.run_for(Duration::from_secs(3)).unwrap();
        job.sim.set_faults(false);
        job.trickle_for(15);
        assert_eq!(job.in_use(), ["sim0"]);
        job.sim
    };
    // Here a return ends after a later dial has settled for TCP.
    schedule(396);
    for_each_seed(20, schedule);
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
        assert_eq!(job.told(), NOTHING);
    }
}

#[test]
fn a_faulty_rail_is_left_within_three_seconds_and_regained_within_fifteen() {
    for (seed, fault) in
        (0..12).zip([Fault::Silent, Fault::OneWay { from: Peer(1) }, Fault::Crawl].into_iter().cycle())
    {
        let mut job = talking(seed, 2);
        job.set_faults(0..1, Some(fault));
        assert!(job.trickle_for(10) < Duration::from_secs(3), "{fault:?}");
        assert_eq!(job.told()[0], "sim0 to sim1", "{fault:?}");
        job.set_faults(0..1, None);
        job.trickle_for(15);
        assert_eq!(job.in_use(), ["sim0"], "{fault:?}");
    }
}

#[test]
fn a_congested_rail_is_kept_in_silence() {
    for (seed, rdma_rails) in (0..6).zip([1, 2].into_iter().cycle()) {
        let mut job = talking(seed, rdma_rails);
        job.set_faults(0..rdma_rails, Some(Fault::Congested));
        let dials = job.sim.dials();
        job.trickle_for(30);
        assert!(job.sim.dials() > dials, "it never counted as slow");
        assert_eq!((job.ranks[0].devices(), job.told()), (vec!["rdma sim0".into()], vec![]));
    }
}

#[test]
fn losing_all_rdma_rails_is_one_move_and_each_is_told_of_and_regained() {
    for seed in 0..10 {
        let mut job = talking(seed, 2);
        job.set_faults(0..2, Some(Fault::Silent));
        job.trickle_for(40);
        let mut told = job.told();
        told.sort();
        told.dedup();
        assert_eq!(told, ["sim0 to sim2 (TCP)", "sim1 to sim2 (TCP)"]);
        assert_eq!(job.in_use(), ["sim2"]);
        for rail in [1, 0] {
            job.sim.set_rail_fault(rail, None);
            job.trickle_for(15);
            assert_eq!(job.in_use(), [format!("sim{rail}")]);
            assert_eq!(job.told(), [format!("back to sim{rail}")]);
        }
    }
}

#[test]
fn a_rail_that_is_dead_from_the_start_is_told_of_and_is_used_once_it_heals() {
    let mut job = Job::new(Plan { seed: 1, ranks: 2, messages: 100_000, size_bits: 17 }, 2);
    job.set_faults(0..1, Some(Fault::Silent));
    assert_eq!(job.in_use(), ["sim1"]);
    job.trickle_for(30);
    assert_eq!(job.told(), ["sim0 to sim1"]);
    job.set_faults(0..1, None);
    job.trickle_for(15);
    assert_eq!((job.in_use(), job.told()), (vec!["sim0".into()], vec!["back to sim0".into()]));
}

#[test]
fn large_transfers_are_shared_among_the_rdma_rails_that_work() {
    let mut job = Job::new(Plan { seed: 2, ranks: 2, messages: 100_000, size_bits: 21 }, 3);
    let carriers = |job: &mut Job| {
        job.trickle_for(15);
        let before = job.ranks[0].network.usage();
        job.trickle_for(10);
        let earlier =
            |device: &str| before.iter().find(|usage| usage.device == device).map_or(0, |usage| usage.bytes);
        let after = job.ranks[0].network.usage().into_iter();
        let busy = after.filter(|usage| usage.bytes - earlier(&usage.device) > 100_000);
        let mut devices = Vec::from_iter(busy.map(|usage| usage.device));
        devices.sort();
        devices
    };
    assert_eq!(carriers(&mut job), ["sim0", "sim1", "sim2"]);
    job.sim.set_rail_fault(1, Some(Fault::Silent));
    assert_eq!(carriers(&mut job), ["sim0", "sim2"]);
    job.sim.set_rail_fault(1, None);
    assert_eq!(carriers(&mut job), ["sim0", "sim1", "sim2"]);
    assert_eq!(job.told(), ["sim1 to sim0", "back to sim1"].repeat(2), "once by each rank");
}

#[test]
fn a_return_is_told_whichever_lane_makes_it() {
    for seed in 0..4 {
        let mut job = Job::new(Plan { seed, ranks: 2, messages: 100_000, size_bits: 20 }, 2);
        job.trickle_for(5);
        for rail in [0, 1, 0] {
            job.set_faults(rail..rail + 1, Some(Fault::Silent));
            job.trickle_for(5);
        }
        job.set_faults(0..2, None);
        job.trickle_for(20);
        for rank in &mut job.ranks {
            let mut down = std::collections::BTreeSet::new();
            for change in rank.take_changes() {
                match change {
                    PathEvent::FailedOver { from, .. } => down.insert(from),
                    PathEvent::FailedBack { to } => down.remove(&to),
                    PathEvent::Unreachable { .. } => panic!("TCP works throughout"),
                    PathEvent::Damaged { .. } => panic!("no byte is changed"),
                };
            }
            assert!(down.is_empty(), "seed {seed}: the user still believes {down:?} to be down");
        }
    }
}

#[test]
fn a_rail_that_is_held_down_is_used_at_once_when_nothing_else_works() {
    let mut job = talking(0, 1);
    job.set_faults(0..1, Some(Fault::Silent));
    job.trickle_for(30);
    job.set_faults(0..1, None);
    job.set_faults(1..2, Some(Fault::Silent));
    assert!(job.trickle_for(3) < Duration::from_secs(1));
}

#[test]
fn a_stopped_peer_is_no_fault_however_long() {
    for rdma_rails in [0, 2] {
        let mut job = talking(0, rdma_rails);
        let dials = job.sim.dials();
        job.sim.stop(Peer(1), 2 * Simulator::PATIENCE);
        job.run_for(2 * Simulator::PATIENCE).unwrap();
        assert_eq!((job.in_use(), job.told(), job.sim.dials()), (vec!["sim0".into()], vec![], dials));
    }
    let mut job = pair(10);
    job.sim.stop(Peer(1), 2 * Simulator::PATIENCE);
    job.run_for(2 * Simulator::PATIENCE).unwrap();
    job.finish();
    assert_eq!(job.told(), NOTHING);
}

#[test]
fn a_dead_rank_is_called_dead_and_no_link_is_blamed() {
    for rdma_rails in [0, 2] {
        let mut job = talking(0, rdma_rails);
        job.sim.kill(Peer(1));
        let error = job.run_for(Duration::from_secs(10)).unwrap_err().1.to_string();
        assert!(error.contains("rank 1 on host1: it has ended"), "{error}");
        assert_eq!(job.told(), NOTHING);
    }
}

/// Rank 1 lives on and keeps sending, reading and dialling, which is harder on rank 0's buffers than its death.
#[test]
fn a_peer_failed_in_mid_transfer_touches_no_buffer_again_and_other_traffic_finishes() {
    let dropped = AtomicUsize::new(0);
    for_each_seed(60, |seed| {
        let mut job = Job::new(Plan { seed, ranks: 3, messages: 30, size_bits: 21 }, seed as usize % 4);
        job.sim.set_faults(true);
        job.run_for(Duration::from_millis(100 + seed % 10 * 150)).unwrap();
        dropped.fetch_add(job.ranks[0].fail_peer(Peer(1)), Ordering::Relaxed);
        job.asleep_until[0] = Duration::ZERO;
        job.run_for(Duration::from_secs(2)).unwrap();
        job.sim.set_faults(false);
        job.run_for(Duration::from_secs(20)).unwrap();
        job.ranks[1].fail_peer(Peer(0));
        job.asleep_until[1] = Duration::ZERO;
        job.finish();
        job.sim
    });
    assert!(dropped.into_inner() > 0, "no transfer was ever open");
}

#[test]
fn a_rank_that_dies_in_mid_transfer_fails_once_at_each_survivor_and_they_finish() {
    for rdma_rails in [0, 1, 3] {
        let mut job = Job::new(Plan { seed: 3, ranks: 3, messages: 300, size_bits: 20 }, rdma_rails);
        job.run_for(Duration::from_millis(100)).unwrap();
        job.sim.kill(Peer(2));
        for _ in 0..2 {
            assert_eq!(job.run_for(Duration::from_secs(30)).unwrap_err().0, Peer(2));
        }
        let _dead = job.ranks.pop();
        job.finish();
    }
}

#[test]
fn an_idle_path_that_the_peer_closes_is_no_event_and_is_not_replaced() {
    let mut job = Job::new(Plan { seed: 0, ranks: 2, messages: 10, size_bits: 18 }, 0);
    job.finish();
    let dials = job.sim.dials();
    job.sim.kill(Peer(1));
    (0..2000).for_each(|_| job.step().unwrap());
    assert_eq!((job.told(), job.sim.dials()), (vec![], dials));
}

#[test]
fn an_outage_of_every_rail_for_fifteen_minutes_is_told_and_outlived() {
    assert!(hawser_boot::Settings::default().patience >= Simulator::PATIENCE);
    for (seed, fault) in (0..).zip([Fault::Silent, Fault::Refuses]) {
        let mut job = talking(seed, 2);
        job.set_faults(0..3, Some(fault));
        job.run_for(Duration::from_secs(15 * 60)).unwrap();
        assert_eq!(job.told(), ["sim0 to nowhere"]);
        job.set_faults(1..2, None);
        job.trickle_for(3);
        assert_eq!(job.in_use(), ["sim1"]);
    }
}

#[test]
fn with_no_path_left_the_error_names_the_peer_each_route_and_a_host_that_is_silent() {
    for fault in [Fault::Silent, Fault::Refuses] {
        let mut job = pair(1);
        job.set_faults(0..3, Some(fault));
        let (peer, error) = job.run_for(Simulator::PATIENCE + Duration::from_secs(10)).unwrap_err();
        assert!(job.sim.now() >= Simulator::PATIENCE);
        let (peer, error) = (format!("rank {0} on host{0}", peer.0), error.to_string());
        for words in [&peer, "sim0: no answer", "sim1: no answer", "sim2 (TCP): no answer"] {
            assert!(error.contains(words), "{words:?} is not in: {error}");
        }
        assert_eq!(error.contains("may be down"), fault == Fault::Silent, "{error}");
    }
}

#[test]
fn rails_that_only_pass_handshakes_give_way_to_one_that_failed_earlier() {
    for (seed, fault) in (0..90).zip([Fault::Hollow, Fault::Resets, Fault::Crawl].into_iter().cycle()) {
        let mut job = talking(seed, 2);
        // The last rail fails while it is in use, and nothing ever returns to it.
        job.set_faults(0..2, Some(Fault::Silent));
        job.trickle_for(3);
        job.set_faults(0..2, None);
        job.set_faults(2..3, Some(Fault::Silent));
        job.trickle_for(15);
        job.set_faults(2..3, None);
        job.set_faults(0..2, Some(fault));
        let before = job.ranks[0].network.usage();
        assert!(job.trickle_for(60) < Duration::from_secs(30), "{fault:?}, seed {seed}");
        let last = job.ranks[0].network.usage().into_iter().find(|usage| usage.device == "sim2").unwrap();
        assert!(!before.contains(&last), "{fault:?}, seed {seed}");
    }
}

#[test]
fn a_job_whose_paths_all_open_but_carry_nothing_ends_after_its_patience() {
    for fault in [Fault::Hollow, Fault::Resets] {
        let mut job = talking(0, 1);
        job.set_faults(0..2, Some(fault));
        let error = job.run_for(3 * Simulator::PATIENCE).unwrap_err().1.to_string();
        assert!(job.sim.now() >= Simulator::PATIENCE && error.contains("carry nothing"), "{error}");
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
