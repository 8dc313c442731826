//! The engine's limits, its progress behind the application's back, and the report of paths.

use hawser_tests::{Abi, Job, Scratch, compile, mpirun};

const TRANSPORTS: [&str; 2] = ["shm", "tcp"];

fn job(ranks: u32, program: &str, transport: &str) -> Job {
    mpirun(ranks).env("HAWSER_TRANSPORTS", transport).arg(compile(program, Abi::Standard))
}

#[test]
fn a_million_unreceived_sends_cost_the_receiver_at_most_256_bytes_each() {
    for transport in TRANSPORTS {
        for bytes in ["8", "300", "8000", "1000000"] {
            let flood = job(2, "engine/flood", transport).env("HAWSER_REPORT", "1");
            let outcome = flood.arg(bytes).deadline(180).run();
            assert!(outcome.stderr.contains("left 998999 messages unreceived"), "{}", outcome.transcript);
            let cost: u32 = outcome.succeeded().trim().parse().unwrap();
            assert!((1..=256).contains(&cost), "{cost} bytes for each send of {bytes} over {transport}");
        }
    }
}

#[test]
fn half_a_million_matched_sends_get_through_one_ring() {
    job(2, "engine/crowd", "shm").run().healthy();
}

#[test]
fn a_message_over_4_gib_arrives_whole() {
    for transport in TRANSPORTS {
        assert_eq!(job(2, "engine/huge", transport).deadline(240).run().healthy(), "4311744512\n");
    }
}

#[test]
fn transfers_finish_while_the_other_rank_is_outside_mpi() {
    for transport in TRANSPORTS {
        let scratch = Scratch::default();
        job(2, "engine/absent", transport).arg(scratch.path().join("come back")).run().healthy();
    }
}

#[test]
fn traffic_from_a_third_rank_does_not_keep_an_absent_one_from_being_woken() {
    let scratch = Scratch::default();
    assert_eq!(
        job(3, "engine/bystander", "shm").arg(scratch.path().join("sent")).run().healthy(),
        "passed\n"
    );
}

#[test]
fn a_call_from_a_signal_handler_within_another_is_refused_unless_it_asks_for_the_rank() {
    for transport in TRANSPORTS {
        assert_eq!(job(2, "engine/reenter", transport).run().healthy(), "passed\n");
    }
}

#[test]
fn a_session_waits_for_no_rank_that_it_does_not_use() {
    for transport in TRANSPORTS {
        let run = |how| {
            let scratch = Scratch::default();
            job(3, "engine/latecomer", transport).arg(scratch.path().join("result")).arg(how).run()
        };
        ["late", "never", "world"].into_iter().for_each(|how| assert_eq!(run(how).healthy(), "passed\n"));
        run("needed").failed(1, &["rank 0", "exited without calling MPI_Init"]);
    }
}

#[test]
fn a_forked_childs_exit_handler_does_not_finalize_its_parent() {
    for transport in TRANSPORTS {
        job(3, "engine/fork", transport).run().healthy();
    }
}

#[test]
fn ranks_of_one_host_that_disagree_on_shared_memory_end_the_job() {
    for [first, second] in [["shm", "tcp"], ["tcp", "shm"]] {
        let other_part = [":", "-n", "1", "-x", &format!("HAWSER_TRANSPORTS={second}")];
        let job = job(1, "engine/ring", first).args(other_part).arg(compile("engine/ring", Abi::Standard));
        job.run().failed(16, &["ranks 0 and 1", "HAWSER_TRANSPORTS", "must agree"]);
    }
}

#[test]
fn a_limit_on_file_size_that_forbids_the_segment_is_named() {
    let program = compile("engine/ring", Abi::Standard);
    let outcome = mpirun(2).args(["sh", "-c", "ulimit -f 100; exec \"$0\""]).arg(program).run();
    assert!(
        outcome.status != 0 && outcome.stderr.contains("ulimit -f allows 51200"),
        "{}",
        outcome.transcript
    );
}

#[test]
fn idle_connections_are_closed_and_come_back_without_a_word() {
    let outcome = job(8, "engine/rounds", "tcp").env("HAWSER_CONNECTIONS", "2").run();
    let counts = Vec::from_iter(outcome.healthy().lines().map(|line| line.parse::<u32>().unwrap()));
    assert!(counts.len() == 8 && counts.iter().all(|&sockets| sockets <= 2), "{counts:?}");
}

#[test]
fn connections_that_come_back_are_counted() {
    let job = job(8, "engine/all_pairs", "tcp").args(["8", "redials"]).env("HAWSER_CONNECTIONS", "2");
    let outcome = job.run();
    let (count, _) = outcome.healthy().split_once(" redials").unwrap();
    assert!(count.parse::<u32>().unwrap() > 0);
}

#[test]
fn the_report_names_each_path_once_with_its_bytes() {
    for (transports, path) in [("shm,rdma,tcp", "shm"), ("tcp", "tcp lo")] {
        let outcome = job(3, "engine/ring", transports).env("HAWSER_REPORT", "1").run();
        assert_eq!(outcome.succeeded(), "");
        let [head, line] = outcome.stderr.lines().collect::<Vec<_>>()[..] else {
            panic!("{}", outcome.stderr)
        };
        assert_eq!(head, "hawser: 3 ranks on 1 host used these paths:");
        let bytes = line
            .strip_prefix(&format!("hawser:   {path}: "))
            .and_then(|rest| rest.strip_suffix(" bytes from 3 ranks"));
        assert!((3_000_000..3_030_000).contains(&bytes.expect(line).parse::<u32>().unwrap()), "{line}");
    }
}
