//! What messages and one-sided calls ask of an adapter, counted on the model fabric.

use std::fs;
use std::time::Duration;

use hawser_tests::{
    Abi, Counts, Model, PROFILES, Scratch, TestDriver, check_stopped_rank_is_not_needed, compile,
    compile_with, wait_until,
};

const GROUP: &str = "the costs of RDMA";
const TIMES: u64 = 200;
/// For starting and ending a job, and for the liveness checks of a few seconds.
const SLACK: u64 = TIMES / 2;

fn repeat(model: &Model, ranks: u32, device: &str, what: &str, bytes: usize, times: u64) -> Counts {
    let (before, job) = (model.counts(), model.mpirun(ranks).env("HAWSER_DEVICES", device));
    let words = [what.into(), bytes.to_string(), times.to_string()];
    let outcome =
        job.env("HAWSER_TRANSPORTS", "rdma").arg(compile("engine/repeat", Abi::Standard)).args(words).run();
    assert_eq!(outcome.healthy(), "passed\n");
    model.counts() - &before
}

#[test]
fn an_eager_message_rings_one_doorbell_and_a_rendezvous_three() {
    let Some(model) = Model::new(GROUP, 2, "mlx5-ib", &[]) else { return };
    // 1 MiB would take 16 reads if they never grew.
    let cases = [(8, 1, [0, 0]), (4096, 1, [0, 0]), (32 << 10, 3, [1, 1]), (1 << 20, 3, [1, 12])];
    for (bytes, doorbells, reads) in cases {
        let counts = repeat(&model, 1, "mlx5_0", "pingpong", bytes, TIMES / 2);
        assert!(counts.total("doorbells") <= doorbells * TIMES + SLACK, "{bytes}: {counts:?}");
        assert!(
            (reads[0] * TIMES * 3 / 4..reads[1] * TIMES + SLACK).contains(&counts.total("reads")),
            "{bytes}: {counts:?}"
        );
        assert!(counts.total("registrations") < 30, "{bytes}: {counts:?}");
    }
}

#[test]
fn a_message_just_above_the_eager_limit_is_read_and_not_copied() {
    let Some(model) = Model::new(GROUP, 2, "mlx5-ib", &[]) else { return };
    let counts = repeat(&model, 1, "mlx5_0", "pingpong", 62 << 10, TIMES / 2);
    assert!(counts.total("reads") >= TIMES * 3 / 4, "{counts:?}");
}

#[test]
fn reads_stay_short_on_a_link_that_is_slower_than_it_claims() {
    let Some(model) = Model::new(GROUP, 2, "mlx5-ib", &["--gigabits", "0.25"]) else { return };
    let counts = repeat(&model, 1, "mlx5_0", "pingpong", 1 << 20, 10);
    // Each rank's first message may come before its path has a key.
    assert!(counts.total("reads") >= 18 * 16, "{counts:?}");
}

#[test]
fn a_put_or_get_and_its_flush_ring_one_doorbell_and_none_at_the_target() {
    let Some(model) = Model::new(GROUP, 2, "mlx5-ib", &[]) else { return };
    for (what, requests) in [("put", "writes"), ("get", "reads")] {
        for bytes in [8, 4096, 1 << 20] {
            let counts = repeat(&model, 1, "mlx5_0", what, bytes, TIMES);
            let doorbells = [0, 1].map(|host| counts.of_host(host, "doorbells"));
            assert!(doorbells[0] <= TIMES + SLACK && doorbells[1] <= SLACK, "{what} {bytes}: {counts:?}");
            assert!(counts.of_host(0, requests) >= TIMES, "{what} {bytes}: {counts:?}");
        }
    }
}

#[test]
fn a_burst_at_a_busy_rank_always_finds_receives() {
    for (profile, device) in [("mlx5-ib", "mlx5_0"), ("irdma-roce", "irdma0"), ("hfi1", "hfi1_0")] {
        let Some(model) = Model::new(GROUP, 3, profile, &[]) else { return };
        let counts = repeat(&model, 3, device, "burst", 8, 2000);
        assert_eq!((counts.total("rnr_naks"), counts.total("overruns")), (0, 0), "{profile}");
    }
}

#[test]
fn under_the_usual_low_memlock_a_burst_from_six_peers_finds_receives() {
    let Some(model) = Model::new(GROUP, 7, "mlx5-ib", &["--memlock", "8192"]) else { return };
    assert_eq!(repeat(&model, 1, "mlx5_0,mlx5_1", "burst", 8, 500).total("rnr_naks"), 0);
}

#[test]
fn ranks_that_both_send_a_lent_message_first_go_on() {
    let Some(model) = Model::new(GROUP, 2, "mlx5-ib", &[]) else { return };
    assert!(repeat(&model, 1, "mlx5_0", "exchange", 40_000, 50).total("reads") >= 100);
}

#[test]
fn a_receive_a_put_and_a_get_finish_while_the_other_rank_is_stopped() {
    for profile in PROFILES {
        let Some(model) = Model::new(GROUP, 2, profile, &[]) else { return };
        let scratch = Scratch::default();
        let file = scratch.path().join("stopped");
        let job = model.mpirun(1).arg(compile("engine/stopped", Abi::Standard)).arg(&file).start();
        let on_node1 = |line: &str| model.on(1, "sh").args(["-c", line]).run().healthy().into();
        check_stopped_rank_is_not_needed(job, on_node1, || fs::write(&file, "").unwrap());
    }
}

#[test]
fn a_port_whose_completion_queue_has_failed_is_opened_anew() {
    let Some(model) = Model::new(GROUP, 2, "mlx5-ib", &["--rails", "1"]) else { return };
    let (scratch, soak) = (Scratch::default(), compile("soak", Abi::Standard));
    let stop = scratch.path().join("stop");
    let mut job = model.mpirun(1).arg(soak).arg("1000").arg(&stop).start();
    job.expect("connected", 1);
    model.fault("overrun node1 0");
    let before = model.counts();
    assert!(wait_until(Duration::from_secs(60), || (model.counts() - &before).of_host(1, "reads") > 500));
    fs::write(stop, "").unwrap();
    assert!(job.wait().succeeded().contains("checked"));
}

#[test]
fn a_path_that_fails_under_puts_alone_is_reported_with_its_error() {
    let Some(model) = Model::new(GROUP, 2, "mlx5-ib", &["--gigabits", "0.5"]) else { return };
    let job = model.mpirun(1).arg(compile("engine/repeat", Abi::Standard));
    let mut job = job.args(["put", "1048576", "600"]).start();
    assert!(wait_until(Duration::from_secs(60), || model.counts().of_host(0, "writes") > 100));
    model.fault("overrun node0 all");
    let outcome = job.wait();
    assert_eq!(outcome.succeeded(), "passed\n");
    assert!(
        outcome.stderr.contains("(the device has failed or was removed); traffic moved"),
        "{}",
        outcome.transcript
    );
}

#[test]
fn a_lack_of_lockable_memory_is_blamed_on_no_link() {
    let Some(model) = Model::new(GROUP, 2, "irdma-roce", &["--memlock", "8192"]) else { return };
    let outcome = model.mpirun(8).arg(compile("engine/all_pairs", Abi::Standard)).arg("262144").run();
    assert_eq!(outcome.succeeded(), "passed\n");
    assert!(
        outcome.stderr.contains("memlock limit") && !outcome.stderr.contains("moved to irdma"),
        "{}",
        outcome.transcript
    );
}

#[test]
fn short_gpu_messages_need_no_copy_by_the_driver_if_the_adapter_can_read_them() {
    for (way, is_copied) in [("peermem", false), ("none", true)] {
        let Some(model) = Model::new(GROUP, 2, "mlx5-ib", &["--gpu-memory", way]) else { return };
        let scratch = Scratch::default();
        let job = model.mpirun(1).arg(compile_with("gpu/short", Abi::Standard, &["-ldl"]));
        let outcome = job.arg(TestDriver::Cuda.build(scratch.path())).run();
        assert_eq!(outcome.healthy() != "copies 0\npassed\n", is_copied, "{}", outcome.transcript);
    }
}
