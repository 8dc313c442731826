//! Which ports a job takes, and when it leaves them for TCP, on the model fabric.

use std::fs;
use std::time::Duration;

use hawser_tests::{
    Abi, Job, Model, Outcome, Scratch, TestDriver, compile, compile_with, prefix, wait_until,
};

const GROUP: &str = "the choice of ports";

fn all_pairs(job: Job, bytes: u32) -> Outcome {
    job.arg(compile("engine/all_pairs", Abi::Standard))
        .arg(bytes.to_string())
        .env("HAWSER_REPORT", "1")
        .deadline(180)
        .run()
}

/// A shell runs `script` in each rank, with the rest of the command line as its arguments.
fn through_shell(job: Job, script: &str) -> Job {
    job.args(["sh", "-c", script, "sh"])
}

/// `socket` is an expression of the shell's, which each rank works out.
fn on_socket(mpirun: Job, socket: &str) -> Job {
    let script =
        format!(r#"exec taskset -c "$(cat /sys/devices/system/node/node$(({socket}))/cpulist)" "$@""#);
    through_shell(mpirun.args(["--bind-to", "none"]), &script)
}

/// The network paths of a job's report, and whatever else it said.
#[track_caller]
fn paths_and_notices(outcome: &Outcome) -> (Vec<&str>, Vec<&str>) {
    outcome.succeeded();
    let (before, report) = outcome.stderr.split_once(" used these paths:\n").expect(&outcome.transcript);
    let paths = report.lines().filter_map(|line| Some(line.strip_prefix("hawser:   ")?.split_once(": ")?.0));
    let said = before.rsplit_once('\n').map_or("", |(said, _)| said).lines();
    (
        paths.filter(|path| *path != "shm").collect(),
        said.take_while(|line| !line.contains("the job outlived")).collect(),
    )
}

#[track_caller]
fn silently_used(outcome: &Outcome) -> Vec<&str> {
    let (paths, notices) = paths_and_notices(outcome);
    assert!(notices.is_empty(), "{}", outcome.transcript);
    paths
}

#[track_caller]
fn assert_tcp_with_one_notice(outcome: &Outcome, words: &[&str]) {
    let (paths, notices) = paths_and_notices(outcome);
    let is_told = matches!(notices[..], [notice] if words.iter().all(|word| notice.contains(word)));
    assert!(is_told && paths.iter().all(|path| path.starts_with("tcp")), "{}", outcome.transcript);
}

#[test]
fn short_messages_load_all_eight_rails_and_never_the_management_port() {
    let Some(model) = Model::new(GROUP, 2, "eight-rails", &[]) else { return };
    let outcome = all_pairs(on_socket(model.mpirun(8), "OMPI_COMM_WORLD_LOCAL_RANK % 2"), 1024);
    assert_eq!(silently_used(&outcome), Vec::from_iter((1..=8).map(|rail| format!("rdma mlx5_{rail}:1"))));
}

#[test]
fn ranks_on_different_sockets_meet_on_one_rail_and_open_no_port_that_they_do_not_need() {
    let Some(model) = Model::new(GROUP, 2, "eight-rails", &[]) else { return };
    let outcome = all_pairs(on_socket(model.mpirun(1), "1 - OMPI_COMM_WORLD_RANK"), 1024);
    assert_eq!(silently_used(&outcome), ["rdma mlx5_5:1"]);
    let counts = model.counts();
    // Each InfiniBand port has a few slots in one region, for handshakes that IP cannot carry.
    let is_idle = |host, port: &str| {
        counts.of_port(host, port, "registrations") <= 1
            && counts.of_port(host, port, "registered_bytes") <= 128 << 10
    };
    let opened = |host| Vec::from_iter((0..=8).filter(|port| !is_idle(host, &format!("mlx5_{port}:1"))));
    assert_eq!([0, 1].map(opened), [vec![5], vec![1, 5]]);
}

#[test]
fn the_management_port_serves_before_tcp_when_every_rail_is_cut() {
    let Some(model) = Model::new(GROUP, 2, "eight-rails", &[]) else { return };
    model.fault("cut node1 all");
    assert_eq!(paths_and_notices(&all_pairs(model.mpirun(1), 1024)).0, ["rdma mlx5_0:1"]);
}

#[test]
fn ports_of_different_names_are_paired_when_no_twins_can_talk() {
    let Some(model) = Model::new(GROUP, 2, "mlx5-ib", &[]) else { return };
    ["cut node0 0", "cut node1 1"].into_iter().for_each(|fault| model.fault(fault));
    assert_eq!(paths_and_notices(&all_pairs(model.mpirun(1), 1024)).0, ["rdma mlx5_0:1", "rdma mlx5_1:1"]);
}

/// The set-ups of this job keep each adapter busy for several seconds.
fn slow_firmware_moves_nothing_to_tcp(profile: &str) {
    const RANKS: u64 = 10;
    let Some(model) = Model::new(GROUP, 2, profile, &["--firmware-us", "10000"]) else { return };
    let outcome = all_pairs(model.mpirun(RANKS as u32).env("HAWSER_DEVICES", "mlx5_0"), 1024);
    assert_eq!(silently_used(&outcome), ["rdma mlx5_0:1"]);
    let counts = model.counts();
    assert_eq!(counts.of_port(0, "mlx5_1:1", "opens"), 0, "a device that is left out was opened");
    // Of two dials that cross, the loser gets no further than its own queue pair.
    assert!(counts.total("pairs_created") < RANKS * RANKS * 7 / 2, "{}", counts.total("pairs_created"));
}

#[test]
fn slow_firmware_moves_nothing_to_tcp_on_infiniband() {
    slow_firmware_moves_nothing_to_tcp("mlx5-ib");
}

#[test]
fn slow_firmware_moves_nothing_to_tcp_on_roce() {
    slow_firmware_moves_nothing_to_tcp("mlx5-roce");
}

#[test]
fn settling_on_tcp_is_told_once_even_in_a_short_job_and_the_retry_settings_count() {
    let Some(model) = Model::new(GROUP, 2, "mlx5-ib", &[]) else { return };
    model.fault("cut node1 all");
    let job = model.mpirun(3).env("UCX_RC_TIMEOUT", "10ms").env("OMPI_MCA_btl_openib_ib_retry_count", "1");
    assert_tcp_with_one_notice(
        &all_pairs(job, 8),
        &["node0", "node1", "mlx5_0:1 (transport retry counter", "(TCP)"],
    );
}

#[test]
fn hosts_whose_ports_cannot_pair_or_cannot_be_opened_say_why_they_use_tcp() {
    let Some(model) = Model::new(GROUP, 2, "eight-rails", &[]) else { return };
    let one_port_each = r#"HAWSER_DEVICES=mlx5_$((OMPI_COMM_WORLD_RANK / 2)) exec "$@""#;
    let outcome = all_pairs(through_shell(model.mpirun(2), one_port_each), 8);
    assert_tcp_with_one_notice(&outcome, &["node0", "node1", "use TCP", "different link layers"]);

    let scratch = Scratch::default();
    fs::write(scratch.path().join("libibverbs.so.1"), "").unwrap();
    let broken = format!(r#"LD_LIBRARY_PATH={:?}:$LD_LIBRARY_PATH exec "$@""#, scratch.path());
    let outcome = all_pairs(through_shell(model.mpirun(2), &broken), 8);
    assert_tcp_with_one_notice(&outcome, &["mlx5_0:1 is up but cannot be used"]);
    let meant = through_shell(model.mpirun(2), &broken).env("HAWSER_TRANSPORTS", "shm,tcp");
    assert_eq!(silently_used(&all_pairs(meant, 8)), ["tcp mgmt"]);
}

#[test]
fn roce_has_the_users_traffic_class_or_the_ports_or_that_of_ucx() {
    for (options, setting, class) in
        [(&[][..], "", 106), (&["--traffic-class", "160"], "", 160), (&[], "8", 8)]
    {
        let Some(model) = Model::new(GROUP, 2, "mlx5-roce", options) else { return };
        silently_used(&all_pairs(model.mpirun(1).env("UCX_IB_TRAFFIC_CLASS", setting), 8));
        let counts = model.counts();
        assert_eq!([0, 1].map(|host| counts.of_port(host, "mlx5_0:1", "traffic_class")), [class; 2]);
        let devices = model
            .on(0, prefix().join("bin/hawser"))
            .arg("devices")
            .env("UCX_IB_TRAFFIC_CLASS", setting)
            .run();
        assert!(devices.healthy().contains(&format!("RoCE, class {class} ")), "{}", devices.transcript);
    }
}

#[test]
fn connections_use_the_ece_options_that_both_ends_have() {
    for (profile, has_options) in [("mlx5-roce", true), ("mlx4-ib", false)] {
        let Some(model) = Model::new(GROUP, 2, profile, &[]) else { return };
        silently_used(&all_pairs(model.mpirun(1), 8));
        let counts = model.counts();
        assert_eq!(
            [0, 1].map(|host| counts.of_host(host, "pairs_with_ece") > 0),
            [has_options; 2],
            "{profile}"
        );
    }
}

#[test]
fn a_completion_queue_interrupts_the_cpu_of_its_rank() {
    let cpus = rustix::thread::sched_getaffinity(None).unwrap();
    for cpu in (0..rustix::thread::CpuSet::MAX_CPU).filter(|&cpu| cpus.is_set(cpu)).take(2) {
        let Some(model) = Model::new(GROUP, 2, "mlx5-ib", &[]) else { return };
        let job = model.mpirun(1).args(["--bind-to", "none", "taskset", "-c", &cpu.to_string()]);
        silently_used(&all_pairs(job, 8));
        assert_eq!(model.counts().of_port(0, "mlx5_0:1", "completion_vector"), cpu as u64);
    }
}

#[test]
fn a_sites_gid_index_for_roce_costs_nothing_on_infiniband() {
    let Some(model) = Model::new(GROUP, 2, "mlx5-ib", &[]) else { return };
    assert_eq!(silently_used(&all_pairs(model.mpirun(1).env("UCX_IB_GID_INDEX", "3"), 8)), ["rdma mlx5_0:1"]);
    assert_eq!(model.counts().total("traffic_class"), 0);
}

#[test]
fn a_port_that_comes_up_or_is_plugged_in_is_taken_and_no_other_device_is_asked() {
    for fault in ["down", "remove"] {
        let Some(model) = Model::new(GROUP, 2, "mlx5-ib", &[]) else { return };
        let scratch = Scratch::default();
        let stop = scratch.path().join("stop");
        model.fault(&format!("{fault} node1 mlx5_1"));
        let mut job = model.mpirun(1).arg(compile("soak", Abi::Standard)).arg("1000").arg(&stop).start();
        job.expect("connected", 1);
        let before = model.counts();
        model.fault("heal node1 mlx5_1");
        let is_used = || model.counts().of_port(1, "mlx5_1:1", "bytes_received") > 1 << 20;
        assert!(wait_until(Duration::from_secs(60), is_used), "{}", job.stderr());
        fs::write(stop, "").unwrap();
        job.wait().healthy();
        let since = model.counts() - &before;
        assert_eq!(since.of_host(0, "port_queries") + since.of_port(1, "mlx5_0:1", "port_queries"), 0);
    }
}

#[test]
fn gpu_memory_is_read_through_the_adapter_on_its_switch() {
    let scratch = Scratch::default();
    // Messages of 4 MiB, which could be striped, and of 128 KiB and 32 KiB, which could not.
    for (driver, shrink) in
        [(TestDriver::Cuda, 1), (TestDriver::Rocm6, 1), (TestDriver::Cuda, 32), (TestDriver::Cuda, 128)]
    {
        let Some(model) = Model::new(GROUP, 2, "eight-rails", &["--gpu-memory", "peermem"]) else { return };
        let (program, stop) = (
            compile_with("gpu/traffic", Abi::Standard, &["-ldl", &format!("-DSHRINK={shrink}")]),
            scratch.path().join(format!("{driver:?}-{shrink}")),
        );
        let job = model
            .mpirun(1)
            .env("TEST_GPU_BUS", "0000:74:00.0")
            .arg(program)
            .arg(driver.build(scratch.path()));
        let mut job = job.arg("10000000").arg(&stop).start();
        let is_used = || model.counts().of_port(0, "mlx5_7:1", "bytes_received") > (16 << 20) / shrink;
        assert!(wait_until(Duration::from_secs(60), is_used), "{}", job.stderr());
        let before = model.counts();
        job.expect("checked a round", job.stdout().matches("checked a round").count() + 3);
        let since = model.counts() - &before;
        fs::write(stop, "").unwrap();
        job.wait().healthy();
        let (near, all) =
            (since.of_port(0, "mlx5_7:1", "bytes_received"), since.of_host(0, "bytes_received"));
        assert!(near > all / 4 * 3, "{near} of {all} bytes");
    }
}
