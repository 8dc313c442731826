//! Unreliable datagrams on the model fabric. `make model` runs all of this, and `make test` a sample.

use std::time::Duration;

use hawser_tests::workloads::{
    C_TESTS, Traffic, check_c_tests, check_lammps_figures, printed_over, with_lammps,
};
use hawser_tests::{Abi, Job, Model, PROFILES, compile, prefix, wait_until};

const GROUP: &str = "datagrams on the model fabric";

fn model(profile: &str) -> Option<Model> {
    Model::new(GROUP, 2, profile, &[])
}

fn over(transports: &str, model: &Model, slots: u32) -> Job {
    model.mpirun(slots).env("HAWSER_TRANSPORTS", transports)
}

fn c_tests_pass(profile: &str, tests: &[(&str, u32)]) {
    let Some(model) = model(profile) else { return };
    check_c_tests(&["ud"], tests, |slots, within_host| {
        over(if within_host { "ud" } else { "shm,ud" }, &model, slots)
    });
    let counts = model.counts();
    assert_eq!(["overruns", "reads", "writes"].map(|name| counts.total(name)), [0; 3], "{profile}");
}

#[test]
fn messages_pass_on_every_profile() {
    PROFILES.into_iter().for_each(|profile| c_tests_pass(profile, &[("p2p", 4)]));
}

#[test]
#[ignore = "it takes a minute: make model runs it"]
fn the_c_tests_and_lammps_pass() {
    for profile in ["mlx5-ib", "irdma-roce"] {
        c_tests_pass(profile, &C_TESTS);
        let Some(model) = model(profile) else { return };
        let Some(job) = with_lammps(GROUP, over("shm,ud", &model, 2)) else { return };
        check_lammps_figures(&printed_over(&["ud"], job));
    }
}

/// The model's InfiniBand has no IP, so with `mgmt` cut only datagrams can carry the handshake.
fn rail_fails_over_and_back_without_ip(transports: &str, fault: &str) {
    let Some(model) = model("mlx5-ib") else { return };
    let traffic = Traffic::start(over(transports, &model, 1), "");
    let sent = |port| model.counts().of_port(0, port, "bytes_sent");
    let expect_traffic = |port| {
        let before = sent(port);
        assert!(
            wait_until(Duration::from_secs(60), || sent(port) > before + (8 << 20)),
            "{port}: {}",
            traffic.job.stdout()
        );
    };
    expect_traffic("mlx5_0:1");
    model.fault("cut node1 mgmt");
    model.fault(&format!("{fault} node1 0"));
    expect_traffic("mlx5_1:1");
    model.fault("heal node1 0");
    // A card that comes back has new numbers, which the peer then has to learn.
    expect_traffic("mlx5_0:1");
    model.fault("heal node1 mgmt");
    let output = traffic.finish();
    assert!(output.contains("traffic moved to mlx5_1:1") && !output.contains("TCP"), "{output}");
}

#[test]
fn a_connection_fails_over_and_back_with_no_ip_network() {
    rail_fails_over_and_back_without_ip("rdma,tcp", "cut");
}

#[test]
fn datagrams_fail_over_and_back_with_no_ip_network() {
    rail_fails_over_and_back_without_ip("ud", "cut");
}

#[test]
#[ignore = "make model runs it"]
fn datagrams_outlive_the_loss_of_every_port_and_come_back() {
    for (profile, fault) in [("mlx5-ib", "cut"), ("mlx5-roce", "down"), ("mlx5-ib", "remove")] {
        let Some(model) = model(profile) else { return };
        let traffic = Traffic::start(over("ud,tcp", &model, 1), "");
        model.fault(&format!("{fault} node1 all"));
        traffic.job.expect("(TCP). Nothing was lost", 1);
        model.fault("heal node1 all");
        traffic.job.expect("(datagrams) again", 1);
        traffic.finish();
    }
}

#[test]
fn a_stopped_rank_is_no_fault_although_no_adapter_answers_for_it() {
    let Some(model) = model("mlx5-ib") else { return };
    let traffic = Traffic::start(over("ud,tcp", &model, 1).env("HAWSER_PATIENCE", "2"), "");
    traffic.pause("node1", Duration::from_secs(5));
    let output = traffic.finish();
    assert!(!output.contains("reach") && !output.contains("tcp"), "{output}");
}

#[test]
fn a_busy_peer_gets_a_connection_in_silence() {
    let Some(model) = model("mlx5-ib") else { return };
    let traffic = Traffic::start(over("ud,rdma,tcp", &model, 1), "");
    assert!(wait_until(Duration::from_secs(60), || model.counts().total("reads") > 200));
    let output = traffic.finish();
    assert!(
        output.contains("ud mlx5_0:1") && output.contains("rdma mlx5_0:1") && !output.contains("reach"),
        "{output}"
    );
}

#[test]
fn the_tools_know_datagrams() {
    let Some(model) = model("mlx5-ib") else { return };
    let hawser = || model.on(0, prefix().join("bin/hawser")).deadline(120);
    assert!(
        hawser().arg("devices").run().healthy().contains("Datagrams, for large jobs: mlx5_0:1, mlx5_1:1")
    );
    let perf =
        hawser().env("HAWSER_TRANSPORTS", "ud").args(["perf", "--seconds", "1", "node0", "node1"]).run();
    assert!(perf.stdout.contains("RDMA datagrams"), "{}", perf.transcript);
    let before = model.counts();
    hawser().env("HAWSER_TRANSPORTS", "ud").args(["doctor", "node0", "node1"]).run().succeeded();
    let during = model.counts() - &before;
    assert!(during.of_port(0, "mlx5_1:1", "sends") > 100 && during.total("reads") == 0);
}

/// Nothing is set: 392 remote peers make the job large.
#[test]
#[ignore = "it takes minutes: make model runs it"]
fn eight_hosts_of_56_all_talk_over_one_queue_pair_a_port() {
    let Some(model) = Model::new(GROUP, 8, "mlx5-ib", &[]) else { return };
    let job = model.mpirun(56).arg(compile("engine/all_pairs", Abi::Standard)).args(["1024", "redials"]);
    assert_eq!(printed_over(&["ud", "rdma"], job.deadline(900)), "0 redials\npassed\n");
    let counts = model.counts();
    println!(
        "{} queue pairs, {} sends, {} dropped",
        counts.total("pairs_created"),
        counts.total("sends"),
        counts.total("datagrams_dropped")
    );
    // A connection for each peer would make 392 a rank. The few that there may be are for the collectives' partners.
    assert!(counts.total("pairs_created") <= 8 * 56 * 3 && counts.total("overruns") == 0);
}
