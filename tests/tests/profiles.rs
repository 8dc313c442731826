//! Hawser's C tests, LAMMPS and link faults on every profile of the model fabric, and a congested all-to-all.
//! `make model` runs them all, and `make test` a sample.

use std::time::Duration;

use hawser_tests::workloads::{C_TESTS, check_c_tests, check_lammps_figures, printed_over, with_lammps};
use hawser_tests::{Abi, Model, PROFILES, Running, Scratch, compile, wait_until};

const GROUP: &str = "jobs on the model fabric";

fn c_tests_pass(profile: &str, options: &[&str], tests: &[(&str, u32)]) {
    let Some(model) = Model::new(GROUP, 2, profile, options) else { return };
    check_c_tests(&["rdma"], tests, |slots, within_host| {
        model.mpirun(slots).env("HAWSER_TRANSPORTS", if within_host { "rdma" } else { "" })
    });
    assert_eq!(["overruns", "unmapped_accesses"].map(|name| model.counts().total(name)), [0, 0]);
}

fn lammps_gives_its_usual_figures(profile: &str) {
    let Some(model) = Model::new(GROUP, 2, profile, &[]) else { return };
    let Some(job) = with_lammps(GROUP, model.mpirun(2)) else { return };
    check_lammps_figures(&printed_over(&["rdma"], job));
}

/// Waits until the rails have carried more than probes would. On `eight-rails`, the management port is none of them.
#[track_caller]
fn expect_traffic(model: &Model, profile: &str, job: &Running) {
    let bytes = || {
        let counts = model.counts();
        let slow = if profile == "eight-rails" { counts.of_port(0, "mlx5_0:1", "bytes_sent") } else { 0 };
        counts.of_host(0, "bytes_sent") - slow
    };
    let before = bytes();
    let is_used = wait_until(Duration::from_secs(60), || bytes() > before + (16 << 20));
    assert!(is_used, "the rails are idle: {}", job.stdout());
}

#[derive(Clone, Copy, PartialEq)]
enum Rails {
    /// The one that carries the checked messages.
    Busiest,
    All,
}

/// Checked messages and one-sided updates go through a fault of `node1`, and come back to RDMA after it.
fn fault_is_outlived(profile: &str, kind: &str, rails: Rails, direction: &str) {
    let Some(model) = Model::new(GROUP, 2, profile, &[]) else { return };
    let scratch = Scratch::default();
    let start = |name, arguments, first_words| {
        let job = model.mpirun(1).args(["sh", "-c", &format!("exec \"$0\" {arguments} 2>&1")]);
        let job = job.arg(compile(name, Abi::Standard)).directory(scratch.path()).deadline(120).start();
        job.expect(first_words, 1);
        job
    };
    let mut soak = start("soak", "1000 stop", "connected");
    expect_traffic(&model, profile, &soak);
    let counts = model.counts();
    let port = if rails == Rails::All { "all" } else { counts.busiest_port(1, "sends") };
    let mut counter = start("engine/counter", "stop", "counting");
    let fault = format!("{kind} node1 {port} {direction}").trim().to_owned();
    print!("{profile}: {fault}: ");
    model.fault(&fault);
    soak.expect("traffic moved to", 1);
    match rails {
        Rails::Busiest => expect_traffic(&model, profile, &soak),
        Rails::All => counter.expect("traffic moved to", 1),
    }
    model.fault("heal node1 all");
    expect_traffic(&model, profile, &soak);
    scratch.file("stop", "");
    let (soaked, counted) = (soak.wait(), counter.wait());
    assert!(counted.succeeded().contains("the counters are exact"), "{}", counted.transcript);
    println!("{}", soaked.succeeded().lines().find(|line| line.starts_with("checked")).unwrap());
    assert!(rails == Rails::All || !soaked.stdout.contains("TCP"), "{}", soaked.transcript);
}

fn link_faults_are_outlived(profile: &str) {
    for (kind, rails, direction) in [
        ("cut", Rails::Busiest, ""),
        ("down", Rails::Busiest, ""),
        ("cut", Rails::All, ""),
        ("cut", Rails::All, "tx"),
        ("cut", Rails::All, "rx"),
        ("down", Rails::All, ""),
        ("remove", Rails::All, ""),
    ] {
        fault_is_outlived(profile, kind, rails, direction);
    }
}

fn congested_all_to_all_is_silent_and_keeps_to_rdma(hosts: usize, ranks_per_host: u32, options: &[&str]) {
    let Some(model) = Model::new(GROUP, hosts, "mlx5-ib", options) else { return };
    let job = model.mpirun(ranks_per_host).arg(compile("engine/all_pairs", Abi::Standard)).arg("65536");
    assert_eq!(printed_over(&["rdma"], job.deadline(600)), "passed\n");
    let counts = model.counts();
    let blocks = (hosts * (hosts - 1)) as u64 * u64::from(ranks_per_host).pow(2);
    assert!(counts.total("bytes_sent") >= 2 * blocks * 65536);
    assert_eq!(counts.total("overruns"), 0);
}

macro_rules! on_profiles {
    ($($module:ident $profile:literal)*) => {$(
        mod $module {
            #[test]
            #[ignore = "it takes a minute: make model runs it"]
            fn the_c_tests_pass() {
                super::c_tests_pass($profile, &[], &super::C_TESTS);
            }

            #[test]
            #[ignore = "make model runs it"]
            fn lammps_gives_its_usual_figures() {
                super::lammps_gives_its_usual_figures($profile);
            }

            #[test]
            #[ignore = "it takes a minute: make model runs it"]
            fn link_faults_are_outlived() {
                super::link_faults_are_outlived($profile);
            }
        }
    )*};
}

on_profiles! {
    mlx4_ib "mlx4-ib"
    mlx5_ib "mlx5-ib"
    mlx5_roce "mlx5-roce"
    irdma_roce "irdma-roce"
    hfi1 "hfi1"
    eight_rails "eight-rails"
}

#[test]
fn a_sample_of_the_c_tests_passes() {
    for profile in PROFILES {
        c_tests_pass(profile, &[], &[("p2p", 4), ("absent_target", 2)]);
    }
}

/// Without a limit on its rate, the model has carried a request out by the time that it is posted.
#[test]
#[ignore = "it takes a minute: make model runs it"]
fn the_c_tests_pass_when_transfers_take_time() {
    for profile in ["mlx5-ib", "irdma-roce"] {
        c_tests_pass(profile, &["--gigabits", "2"], &C_TESTS);
    }
}

#[test]
fn requests_whose_acknowledgements_are_lost_take_effect_once() {
    fault_is_outlived("mlx5-ib", "cut", Rails::All, "tx");
}

/// A pair waits seconds for its block, and connecting them all takes seconds too.
#[test]
#[ignore = "it takes a minute: make model runs it"]
fn eight_hosts_of_sixteen_keep_to_rdma_when_it_is_congested_and_slow_to_connect() {
    congested_all_to_all_is_silent_and_keeps_to_rdma(8, 16, &["--gigabits", "0.25", "--firmware-us", "500"]);
}
