//! Flow control holds back a rank that runs ahead, and gives way where that would deadlock.

use hawser_tests::{Abi, Outcome, compile, mpirun};

const TRANSPORTS: [&str; 2] = ["shm", "tcp"];

fn run(transport: &str, (ranks, pattern, bytes, count): (u32, &str, u32, u32)) -> Outcome {
    let job = mpirun(ranks).env("HAWSER_TRANSPORTS", transport).arg(compile("engine/ahead", Abi::Standard));
    job.args([pattern, &bytes.to_string(), &count.to_string()]).deadline(180).run()
}

/// Each case sends what would cost over 40 MiB if it were all buffered.
fn stay_under_32_mib(cases: &[(u32, &str, u32, u32)]) {
    for (transport, &case) in
        TRANSPORTS.iter().flat_map(|transport| cases.iter().map(move |case| (transport, case)))
    {
        let outcome = run(transport, case);
        let growths = Vec::from_iter(outcome.healthy().lines().map(|mib| mib.parse::<u32>().unwrap()));
        assert!(
            growths.len() == case.0 as usize && growths.iter().all(|&mib| mib < 32),
            "{case:?} over {transport}: {growths:?}"
        );
    }
}

#[test]
fn a_sender_is_held_back_at_every_size() {
    stay_under_32_mib(&[
        (2, "send", 0, 400_000),
        (2, "send", 41, 300_000),
        (2, "send", 16_384, 8_000),
        (2, "send", 65_000, 2_000),
        (2, "test", 2_048, 30_000),
        (6, "send", 2_048, 8_000),
        (2, "partitions", 8, 300_000),
    ]);
}

#[test]
fn a_rank_is_held_back_in_collectives() {
    stay_under_32_mib(&[(2, "bcast", 8, 400_000), (3, "reduce", 2_048, 30_000)]);
}

#[test]
fn a_receiver_that_waits_for_a_slow_third_rank_is_no_deadlock() {
    stay_under_32_mib(&[
        (3, "pipeline", 8_000, 12_000),
        (3, "elsewhere", 8_000, 12_000),
        (3, "anywhere", 8_000, 12_000),
        (2, "probing", 8_000, 12_000),
    ]);
}

#[test]
fn ranks_that_all_send_first_finish() {
    let cases = [
        (1, "first", 4_000, 10_000),
        (2, "first", 8, 150_000),
        (5, "first", 4_000, 8_000),
        (2, "first-requests", 4_000, 8_000),
        (2, "first-requests", 16, 100_000),
        (4, "first-barrier", 4_000, 8_000),
        (3, "first-polls", 4_000, 8_000),
        (4, "first-unsure", 4_000, 3_600),
    ];
    for transport in TRANSPORTS {
        cases.into_iter().for_each(|case| assert_eq!(run(transport, case).healthy(), ""));
    }
    assert_eq!(run("tcp", (2, "first", 65_536, 300)).healthy(), "");
}

#[test]
fn a_receiver_that_polls_a_window_or_a_file_for_its_sender_finishes() {
    for pattern in ["first-own-window", "first-their-window", "first-file-size", "first-file-read"] {
        for transport in TRANSPORTS {
            assert_eq!(run(transport, (2, pattern, 4_000, 3_800)).healthy(), "");
        }
    }
}

#[test]
fn many_senders_together_cost_their_receiver_no_more_than_one() {
    stay_under_32_mib(&[(49, "send", 8, 12_000), (49, "send", 8_000, 300)]);
}
