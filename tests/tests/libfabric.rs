//! Jobs over libfabric's software providers between network namespaces, and over a strict stand-in for `cxi` and `efa`.
//!
//! `make libfabric` runs all of this, on the system's library and on conda-forge's, and `make test` a sample.
//! `TEST_LIBFABRIC` names the folder of another library.

use std::path::PathBuf;
use std::thread::sleep;
use std::time::Duration;

use hawser_tests::workloads::{
    C_TESTS, MELT, ON_ONE_HOST, Traffic, check_c_tests, check_lammps_figures, printed_over, with_lammps,
};
use hawser_tests::{Abi, Cluster, Cut, Job, Scratch, compile, have, prefix, repository};

const GROUP: &str = "libfabric";
const SAMPLE: [(&str, u32); 3] = [("p2p", 4), ("datatypes", 3), ("one_sided", 5)];

fn cluster() -> Option<Cluster> {
    have(GROUP, &["/usr/include/rdma/fabric.h"]).then(|| Cluster::new(GROUP, 2))?
}

fn library_folder() -> PathBuf {
    let system = format!("/usr/lib/{}-linux-gnu", std::env::consts::ARCH);
    std::env::var_os("TEST_LIBFABRIC").map_or(system.into(), PathBuf::from)
}

fn with_library(job: Job) -> Job {
    match std::env::var_os("TEST_LIBFABRIC") {
        Some(folder) => job.env("LD_LIBRARY_PATH", folder).args(["-x", "LD_LIBRARY_PATH"]),
        None => job,
    }
}

/// `FI_PROVIDER` must reach the other host with no `-x`.
fn over(cluster: &Cluster, provider: &str, transports: &str, slots: u32) -> Job {
    let job = with_library(cluster.mpirun(slots)).env("HAWSER_DEVICES", "data0,data1");
    job.env("FI_PROVIDER", provider).env("HAWSER_TRANSPORTS", transports)
}

fn c_tests_pass(tests: &[(&str, u32)]) {
    let Some(cluster) = cluster() else { return };
    check_c_tests(&["ofi"], tests, |slots, within_host| {
        over(&cluster, "tcp", if within_host { "ofi" } else { "shm,ofi" }, slots)
    });
}

#[test]
fn a_sample_of_the_c_tests_passes() {
    c_tests_pass(&SAMPLE);
}

#[test]
#[ignore = "it takes a minute: make libfabric runs it"]
fn the_c_tests_pass() {
    c_tests_pass(&C_TESTS);
}

/// Cuts the two links in turn, each for long enough to be left, until `work` returns.
fn while_links_fail<T: Send>(cluster: &Cluster, work: impl FnOnce() -> T + Send) -> T {
    std::thread::scope(|scope| {
        let work = scope.spawn(work);
        for link in ["data0", "data1"].into_iter().cycle().take_while(|_| !work.is_finished()) {
            cluster.cut(1, link, Cut::Silent);
            sleep(Duration::from_millis(2500));
            cluster.heal(1, link);
            sleep(Duration::from_millis(700));
        }
        work.join().unwrap()
    })
}

#[test]
#[ignore = "it takes minutes: make libfabric runs it"]
fn the_c_tests_and_lammps_pass_while_links_are_cut() {
    let Some(cluster) = cluster() else { return };
    let Some(lammps) = with_lammps(GROUP, over(&cluster, "tcp", "shm,ofi", 2)) else { return };
    let programs = C_TESTS.iter().filter(|(name, _)| !ON_ONE_HOST.contains(name));
    let outcomes = while_links_fail(&cluster, || {
        // One run could be over between two cuts.
        let (scratch, repeats) = (Scratch::default(), 20);
        let input = format!(
            "variable i loop {repeats}\nlabel again\nclear\ninclude {MELT}\nnext i\njump SELF again\n"
        );
        let outcome = lammps.arg("-in").arg(scratch.file("in.repeated", input)).run();
        let runs = Vec::from_iter(outcome.succeeded().split("Per MPI rank memory").skip(1));
        assert_eq!(runs.len(), repeats);
        runs.into_iter().for_each(check_lammps_figures);
        assert!(outcome.stderr.contains("traffic moved to"), "no cut was met: {}", outcome.transcript);
        Vec::from_iter(programs.map(|&(name, ranks)| {
            let (scratch, flags) = (Scratch::default(), ["-Wno-deprecated-declarations", "-ldl"]);
            let job =
                over(&cluster, "tcp", "shm,ofi", 4).args(["--map-by", "node", "-n", &ranks.to_string()]);
            let job = job.arg(hawser_tests::compile_with(&format!("mpi/{name}"), Abi::Standard, &flags));
            job.args(name.starts_with("file").then_some(scratch.path()))
                .env("XDG_CACHE_HOME", scratch.path())
                .deadline(180)
                .run()
        }))
    });
    outcomes.iter().for_each(|outcome| assert_eq!(outcome.succeeded(), "passed\n"));
    assert!(outcomes.iter().any(|outcome| outcome.stderr.contains("traffic moved to")), "no cut was met");
}

#[test]
#[ignore = "make libfabric runs it"]
fn lammps_gives_its_usual_figures() {
    let Some(cluster) = cluster() else { return };
    let Some(job) = with_lammps(GROUP, over(&cluster, "tcp", "shm,ofi", 2)) else { return };
    check_lammps_figures(&printed_over(&["ofi"], job));
}

/// `devices` are what the two links are called.
fn fails_over_and_back(cluster: &Cluster, traffic: Traffic, [first, second]: [&str; 2]) {
    cluster.cut(1, "data0", Cut::Silent);
    traffic.job.expect(&format!("traffic moved to {second} (libfabric)"), 1);
    cluster.heal(1, "data0");
    traffic.job.expect(&format!("over {first} (libfabric) again"), 1);
    let output = traffic.finish();
    assert!(!output.contains("  tcp "), "{output}");
}

#[test]
fn checked_traffic_fails_over_to_another_endpoint_and_back() {
    let Some(cluster) = cluster() else { return };
    fails_over_and_back(
        &cluster,
        Traffic::start(over(&cluster, "tcp", "ofi,tcp", 1), ""),
        ["data0", "data1"],
    );
}

#[test]
fn checked_traffic_fails_over_to_tcp_and_back() {
    let Some(cluster) = cluster() else { return };
    let job = over(&cluster, "tcp", "ofi,tcp", 1).env("FI_TCP_IFACE", "data0");
    let traffic = Traffic::start(job, "");
    cluster.cut(1, "data0", Cut::Down);
    traffic.job.expect("traffic moved to data1 (TCP)", 1);
    cluster.heal(1, "data0");
    traffic.job.expect("over data0 (libfabric) again", 1);
    traffic.finish();
}

#[test]
fn checked_traffic_passes_on_reliable_datagrams_over_udp() {
    let Some(cluster) = cluster() else { return };
    let job = over(&cluster, "udp;ofi_rxd", "ofi", 1).arg(compile("soak", Abi::Standard)).arg("1");
    assert!(printed_over(&["ofi"], job).contains("checked"));
}

#[test]
fn a_stopped_rank_is_no_fault() {
    let Some(cluster) = cluster() else { return };
    let traffic = Traffic::start(over(&cluster, "tcp", "ofi,tcp", 1).env("HAWSER_PATIENCE", "2"), "");
    traffic.pause("node1", Duration::from_secs(4));
    let output = traffic.finish();
    assert!(!output.contains("reach") && !output.contains("  tcp "), "{output}");
}

#[test]
fn a_software_provider_is_used_only_when_named_and_one_that_is_missing_is_told_of() {
    let Some(cluster) = cluster() else { return };
    let ring = |provider, transports| {
        over(&cluster, provider, transports, 1).arg(compile("engine/ring", Abi::Standard))
    };
    printed_over(&["tcp"], ring("tcp", "shm,rdma,tcp"));
    let outcome = ring("nothing", "ofi,tcp").run();
    outcome.succeeded();
    assert!(
        outcome.stderr.contains("libfabric has no provider") && outcome.stderr.lines().count() == 1,
        "{}",
        outcome.transcript
    );
}

/// Nothing is set: each rank sees the adapter in a `/sys` of its own.
fn strict_provider_is_chosen_and_obeyed(provider: &str, mount_point: &str, adapter: &str) {
    let (Some(cluster), scratch) = (cluster(), Scratch::default()) else { return };
    let build = Job::new("cc")
        .args(["-Wall", "-Werror", "-O1", "-shared", "-fPIC", "-o"])
        .arg(scratch.path().join("libfabric.so.1"));
    build.arg(repository().join("tests/programs/ofi/strict.c")).arg("-ldl").run().healthy();
    let show =
        format!("mount -t tmpfs none {mount_point} && mkdir -p {mount_point}/{adapter} && exec \"$@\"");
    let job = cluster.mpirun(1).env("LD_LIBRARY_PATH", scratch.path()).env("STRICT_PROVIDER", provider);
    let job =
        job.env("STRICT_LIBRARY", library_folder().join("libfabric.so.1")).env("SLINGSHOT_VNIS", "1234");
    let job = job.args(["-x", "LD_LIBRARY_PATH", "-x", "STRICT_PROVIDER", "-x", "STRICT_LIBRARY"]);
    let traffic = Traffic::start(job.args(["unshare", "--mount", "sh", "-c", &show, "sh"]), "");
    fails_over_and_back(&cluster, traffic, [&format!("{provider}0"), &format!("{provider}1")]);
}

#[test]
fn what_slingshot_demands_is_met() {
    strict_provider_is_chosen_and_obeyed("cxi", "/sys/class", "cxi/cxi0");
}

#[test]
fn what_efa_demands_is_met() {
    strict_provider_is_chosen_and_obeyed("efa", "/sys/bus", "pci/drivers/efa/0000:00:06.0");
}

#[test]
fn the_tools_know_libfabric() {
    let Some(cluster) = cluster() else { return };
    let hawser = |words: &[&str]| {
        let job = cluster.on(0, prefix().join("bin/hawser")).env("HAWSER_AGENT", cluster.agent()).args(words);
        job.env("FI_PROVIDER", "tcp")
            .env("HAWSER_TRANSPORTS", "ofi,tcp")
            .env("HAWSER_DEVICES", "data0")
            .deadline(120)
            .run()
    };
    assert!(hawser(&["devices"]).healthy().contains("libfabric: data0 (tcp"));
    let perf = hawser(&["perf", "--seconds", "1", "node0", "node1"]);
    assert!(perf.stdout.contains("libfabric"), "{}", perf.transcript);
    let doctor = hawser(&["doctor", "node0", "node1"]);
    assert!(doctor.succeeded().contains("2 of 2"), "{}", doctor.transcript);
}
