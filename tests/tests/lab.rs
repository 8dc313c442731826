//! Real verbs code on two emulated nodes with Soft-RoCE or Soft-iWARP. The lab boots once for each, so each is one test.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::time::Duration;

use hawser_tests::{
    Abi, Job, Outcome, Running, TestDriver, cannot_run, check_stopped_rank_is_not_needed, compile,
    compile_with, have, prefix, repository, verbs_program, wait_until,
};
use tempfile::TempDir;

const GROUP: &str = "the RDMA lab";
const MELT: &str = "/usr/share/lammps/examples/melt/in.melt";
/// No send of ours is longer.
const SEND_BYTES: u64 = 17_000;

struct Lab {
    /// Holds the lab's state, and `share`, which the guests see.
    folder: TempDir,
    /// Dropping it would end the guests.
    boot: Option<Running>,
}

impl Lab {
    fn boot(options: &[&str]) -> Lab {
        let mut lab = Lab { folder: TempDir::new().unwrap(), boot: None };
        let share = lab.folder.path().join("share");
        fs::create_dir(&share).unwrap();
        fs::set_permissions(&share, Permissions::from_mode(0o755)).unwrap();
        fs::create_dir(share.join("files")).unwrap();
        fs::set_permissions(share.join("files"), Permissions::from_mode(0o777)).unwrap();
        let programs = [
            "soak",
            "engine/remap",
            "engine/rounds",
            "engine/counter",
            "engine/connected",
            "engine/journal",
            "engine/ring",
            "engine/stopped",
            "mpi/file_consistency",
        ]
        .map(|name| compile(name, Abi::Standard));
        Job::new("cp").arg("-R").arg(prefix()).args(programs).arg(&share).run().healthy();
        fs::copy(compile_with("gpu/traffic", Abi::Standard, &["-ldl"]), share.join("gpu-traffic")).unwrap();
        fs::copy(verbs_program("probes"), share.join("probes")).unwrap();
        TestDriver::Cuda.build(&share);
        // The first boot on a machine installs QEMU and fetches a kernel.
        let mut boot =
            lab.command(&["up", "--ttl", "1800", "--share"]).arg(&share).args(options).deadline(600).start();
        let booted = boot.wait();
        assert_eq!(booted.status, 0, "{}", booted.transcript);
        lab.boot = Some(boot);
        lab
    }

    fn command(&self, arguments: &[&str]) -> Job {
        let state = format!("RDMA_LAB_STATE={}/state", self.folder.path().display());
        as_root().arg(state).arg(repository().join("lab/rdma-lab")).args(arguments)
    }

    fn run(&self, arguments: &[&str]) -> String {
        self.command(arguments).run().healthy().into()
    }

    /// Starts a job on both nodes, as a user whose limits count.
    fn mpirun(&self, arguments: &str) -> Running {
        let share = self.folder.path().join("share");
        let line = format!("cd '{}' && prefix/bin/mpirun -x HAWSER_REPORT=1 {arguments}", share.display());
        self.command(&["exec", "lab@node0", &line]).deadline(600).start()
    }

    fn soak(&self, options: &str, before: &str) -> Outcome {
        self.mpirun(&format!("{options} sh -c '{before} exec ./soak 1'")).wait()
    }

    /// The sum over both nodes of `rxe0`'s `rcvd_pkts` or `rdma_sends`.
    fn counter(&self, name: &str) -> u64 {
        // Each login takes a second, so the far node's count is read as its mirror image on the near one.
        let mirror = if name == "rcvd_pkts" { "sent_pkts" } else { "rdma_recvs" };
        let read = format!("cd /sys/class/infiniband/rxe0/ports/1/hw_counters && cat {name} {mirror}");
        self.run(&["exec", "node0", &read]).lines().map(|count| count.parse::<u64>().unwrap()).sum()
    }

    /// Waits until each of the rails has carried a thousand packets more, which probes alone would not.
    fn expect_in_use(&self, rails: &[&str]) {
        for rail in rails {
            let packets = || self.run(&["packets", "node0", rail]).trim().parse::<u64>().unwrap();
            let before = packets();
            assert!(wait_until(Duration::from_secs(60), || packets() > before + 1000), "rail {rail} is idle");
        }
    }

    /// Traffic that lasts until [`Self::stop`].
    fn start_traffic(&self, redirection: &str) -> Running {
        let job = self.mpirun(&format!("{TWO_NODES} sh -c 'exec ./soak 1000 stop {redirection}'"));
        job.expect("connected", 1);
        job
    }

    fn stop(&self, mut traffic: Running) -> Outcome {
        let file = self.folder.path().join("share/stop");
        fs::write(&file, "").unwrap();
        let outcome = traffic.wait();
        fs::remove_file(file).unwrap();
        outcome
    }
}

impl Drop for Lab {
    fn drop(&mut self) {
        self.command(&["down"]).run();
        as_root().args(["rm", "-rf", "--one-file-system"]).arg(self.folder.path()).run();
    }
}

fn as_root() -> Job {
    if rustix::process::geteuid().is_root() { Job::new("env") } else { Job::new("sudo").args(["-n", "env"]) }
}

/// Asserts that the job said nothing but its report, and that exactly `paths` carried its bytes.
#[track_caller]
fn carried_by(outcome: &Outcome, paths: &[&str]) -> Vec<u64> {
    outcome.succeeded();
    let parse = |line: &'_ str| {
        let (path, rest) = line.strip_prefix("hawser:   ")?.split_once(": ")?;
        Some((path.to_owned(), rest.split_once(' ')?.0.parse::<u64>().ok()?))
    };
    let report: Option<(Vec<_>, Vec<_>)> = outcome.stderr.lines().skip(1).map(parse).collect();
    let (used, bytes) =
        report.unwrap_or_else(|| panic!("more than a report came from {}", outcome.transcript));
    assert_eq!(used, paths, "{}", outcome.transcript);
    bytes
}

const TWO_NODES: &str = "-H node0,node1";
/// How soon a second rail joins in is a matter of timing, so short jobs that count bytes have just one.
const ONE_RAIL: &str = "-H node0,node1 -x HAWSER_DEVICES=rxe0";
const FOUR_RANKS: &str = "--oversubscribe -H node0:2,node1:2 -x HAWSER_DEVICES=rxe0";

/// The group `model` holds every profile of the model fabric to the same answers.
fn soft_roce_answers_the_probes_as_the_model_does(lab: &Lab) {
    let expected = fs::read_to_string(repository().join("tests/programs/verbs/probes.txt")).unwrap();
    let probes = lab.folder.path().join("share/probes");
    assert_eq!(lab.run(&["exec", "lab@node0", probes.to_str().unwrap()]), expected);
}

fn rdma_is_chosen_and_long_messages_are_read_not_sent(lab: &Lab) {
    let bytes = carried_by(&lab.soak(ONE_RAIL, ""), &["rdma rxe0:1"])[0];
    assert!(lab.counter("rcvd_pkts") >= bytes / 4096);
    assert!(lab.counter("rdma_sends") * SEND_BYTES < bytes);
}

fn a_receive_a_put_and_a_get_finish_while_the_other_rank_is_stopped(lab: &Lab) {
    let (job, file) = (
        lab.mpirun(&format!("{TWO_NODES} ./stopped is-stopped")),
        lab.folder.path().join("share/is-stopped"),
    );
    check_stopped_rank_is_not_needed(
        job,
        |line| lab.run(&["exec", "node1", line]),
        || fs::write(file, "").unwrap(),
    );
}

fn lammps_gives_its_usual_figures_over_rdma(lab: &Lab) {
    let before = lab.counter("rcvd_pkts");
    let outcome = lab.mpirun(&format!("{ONE_RAIL} lmp -in {MELT} -log none")).wait();
    let bytes = carried_by(&outcome, &["rdma rxe0:1"])[0];
    let last_row = ["250", "1.6645597", "-4.7774327", "0", "-2.2812174", "5.7526089"];
    assert!(
        outcome.stdout.lines().any(|line| line.split_whitespace().eq(last_row)),
        "{}",
        outcome.transcript
    );
    assert!(bytes > 10_000_000 && lab.counter("rcvd_pkts") - before >= bytes / 4096);
}

fn the_choice_of_transports_is_obeyed(lab: &Lab) {
    carried_by(&lab.soak(FOUR_RANKS, ""), &["rdma rxe0:1", "shm"]);
    carried_by(&lab.soak(&format!("{FOUR_RANKS} -x HAWSER_TRANSPORTS=rdma"), ""), &["rdma rxe0:1"]);
    carried_by(&lab.soak(&format!("{TWO_NODES} -x HAWSER_TRANSPORTS=tcp"), ""), &["tcp mgmt"]);
}

/// Removes the job's one notice, which must hold `words`.
fn after_notice(mut outcome: Outcome, words: &str) -> Outcome {
    let (notice, rest) = outcome.stderr.split_once('\n').unwrap_or_default();
    assert!(notice.contains(words), "{}", outcome.transcript);
    outcome.stderr = rest.into();
    outcome
}

fn a_low_memlock_means_copies_and_then_tcp_with_one_notice(lab: &Lab) {
    let before = lab.counter("rdma_sends");
    let outcome = after_notice(lab.soak(ONE_RAIL, "ulimit -l 1024;"), "memlock limit of 1024 KiB");
    let bytes = carried_by(&outcome, &["rdma rxe0:1"])[0];
    assert!((lab.counter("rdma_sends") - before) * SEND_BYTES > bytes);
    carried_by(
        &after_notice(lab.soak(ONE_RAIL, "ulimit -l 16;"), "16 KiB (ulimit -l) is too low"),
        &["tcp mgmt"],
    );
}

fn lists_of_devices_are_obeyed(lab: &Lab) {
    carried_by(&lab.soak(&format!("{TWO_NODES} -x UCX_NET_DEVICES=rxe1:1"), ""), &["rdma rxe1:1"]);
    carried_by(&lab.soak(&format!("{TWO_NODES} -x HAWSER_DEVICES=rail1"), ""), &["tcp rail1"]);
}

fn kept_registrations_follow_the_pages(lab: &Lab) {
    let before = lab.counter("rdma_sends");
    let outcome = lab.mpirun(&format!("{ONE_RAIL} ./remap")).wait();
    let bytes = carried_by(&outcome, &["rdma rxe0:1"])[0];
    assert!((lab.counter("rdma_sends") - before) * SEND_BYTES < bytes);
    assert_eq!(outcome.stdout, "256 0\n256 0\n", "the buffer is registered once, and stays so");
}

/// Soft-RoCE can register the test driver's memory only while the CPU may touch that.
fn gpu_memory_is_read_directly_if_the_adapter_accepts_it_and_is_staged_if_not(lab: &Lab) {
    const BOTH_WAYS: u32 = 8 << 20;
    let accepted = "-x TEST_GPU_MAPPED=1";
    for (options, staged) in
        [(accepted, 0), ("", BOTH_WAYS), (&format!("{accepted} -x HAWSER_GPU_RDMA=0"), BOTH_WAYS)]
    {
        let outcome = lab.mpirun(&format!("{ONE_RAIL} {options} ./gpu-traffic ./libcuda.so.1 1")).wait();
        carried_by(&outcome, &["rdma rxe0:1"]);
        assert!(outcome.stdout.starts_with(&format!("staged {staged}\n")), "{}", outcome.transcript);
    }
}

fn registered_gpu_memory_outlives_a_cut_of_every_rail(lab: &Lab) {
    let traffic = "sh -c 'exec ./gpu-traffic ./libcuda.so.1 100000 stop 2>&1'";
    let job = lab.mpirun(&format!("{TWO_NODES} -x TEST_GPU_MAPPED=1 {traffic}"));
    let goes_on = || job.expect("checked a round", job.stdout().matches("checked a round").count() + 2);
    goes_on();
    for (rail, words) in [("0", "traffic moved to rxe1:1"), ("1", "traffic moved to mgmt (TCP)")] {
        lab.run(&["cut", "node1", rail]);
        job.expect(words, 1);
        goes_on();
    }
    lab.run(&["heal", "node1", "all"]);
    let outcome = lab.stop(job);
    assert!(outcome.succeeded().contains("passed"), "{}", outcome.transcript);
}

/// In the last, rank 0 sees the file on the server's own file system, and rank 1 through NFS.
fn files_are_consistent_on_nfs(lab: &Lab) {
    lab.run(&["nfs"]);
    lab.run(&["exec", "node0", "ln -s /export /mixed"]);
    lab.run(&["exec", "node1", "ln -s /nfs/4 /mixed"]);
    let outcome = lab.mpirun(&format!("{ONE_RAIL} ./file_consistency /nfs/4 /nfs/3 /mixed")).wait();
    assert_eq!(outcome.succeeded(), "passed\n", "{}", outcome.transcript);
}

fn a_rail_that_drops_full_packets_is_passed_over(lab: &Lab) {
    lab.run(&["mtu", "node1", "0", "2000"]);
    let outcome = lab.soak(TWO_NODES, "");
    assert!(
        outcome.succeeded().contains("checked") && !outcome.stderr.contains("rdma rxe0:1: "),
        "{}",
        outcome.transcript
    );
    lab.run(&["heal", "node1", "0"]);
}

fn idle_queue_pairs_are_closed_and_come_back(lab: &Lab) {
    let outcome = lab.mpirun(&format!("{FOUR_RANKS} -x HAWSER_CONNECTIONS=1 ./rounds")).wait();
    carried_by(&outcome, &["rdma rxe0:1", "shm"]);
    let few = outcome.stdout.lines().filter(|count| ["0", "1"].contains(count));
    assert_eq!(few.count(), 4, "each rank has two remote peers in {}", outcome.transcript);
}

fn ports_with_different_mtus_use_the_smaller(lab: &Lab) {
    lab.run(&["exec", "node1", "ip link set rail0 mtu 1500"]);
    let before = lab.counter("rcvd_pkts");
    let bytes = carried_by(&lab.soak(ONE_RAIL, ""), &["rdma rxe0:1"])[0];
    assert!(lab.counter("rcvd_pkts") - before >= bytes / 1024);
}

/// `make faults` has the full set of faults, and measures the stalls.
fn rails_share_the_load_give_way_when_cut_and_are_regained(lab: &Lab) {
    let job = lab.start_traffic("2>&1");
    lab.expect_in_use(&["0", "1"]);
    // One-sided updates, files and a spawned job cross the same faults, but run only while no packets are counted.
    let mut counter = lab.mpirun(&format!("{TWO_NODES} sh -c 'exec ./counter counted 2>&1'"));
    counter.expect("counting", 1);
    let mut connected = lab.mpirun(&format!("{TWO_NODES} sh -c 'exec ./connected node1 counted 2>&1'"));
    connected.expect("connected", 1);
    let mut journal = lab.mpirun(&format!("{TWO_NODES} sh -c 'exec ./journal counted 2>&1'"));
    journal.expect("writing", 1);
    let all_say = |words| [&job, &counter, &journal].map(|job| job.expect(words, 1));
    lab.run(&["cut", "node1", "0"]);
    all_say("traffic moved to rxe1:1. Nothing was lost");
    lab.run(&["cut", "node1", "1", "carrier"]);
    all_say("traffic moved to mgmt (TCP). Nothing was lost");
    lab.run(&["heal", "node1", "all"]);
    all_say("again; traffic moved back");
    fs::write(lab.folder.path().join("share/counted"), "").unwrap();
    let counted = counter.wait();
    assert!(counted.succeeded().contains("the counters are exact"), "{}", counted.transcript);
    let written = journal.wait();
    assert!(written.succeeded().contains("the files are exact"), "{}", written.transcript);
    let connected = connected.wait();
    assert!(
        connected.succeeded().contains("tools heard of a link that was left"),
        "{}",
        connected.transcript
    );
    lab.expect_in_use(&["0", "1"]);
    let outcome = lab.stop(job);
    assert!(outcome.succeeded().contains("hawser: the job outlived"), "{}", outcome.transcript);
}

fn a_rail_that_is_silent_from_the_start_is_passed_over_and_told_of(lab: &Lab) {
    lab.run(&["cut", "node1", "0"]);
    let job = lab.start_traffic("2>&1");
    job.expect("over rxe0:1 (", 1);
    let outcome = lab.stop(job);
    let said = outcome.succeeded();
    assert!(said.contains("outlived 1 link event,") && said.contains("rdma rxe1:1: "), "{said}");
    assert!(!said.contains("rdma rxe0:1: ") && !said.contains("tcp "), "{said}");
    lab.run(&["heal", "node1", "0"]);
}

fn ports_that_are_down_are_passed_over_in_silence_and_used_once_they_are_up(lab: &Lab) {
    lab.run(&["exec", "node1", "ip link set rail0 down"]);
    carried_by(&lab.soak(TWO_NODES, ""), &["rdma rxe1:1"]);
    lab.run(&["exec", "node1", "ip link set rail1 down"]);
    let only_rdma = lab.soak(&format!("{TWO_NODES} -x HAWSER_TRANSPORTS=rdma"), "");
    only_rdma.failed(1, &["no usable transport", "node1 has no usable RDMA port"]);
    let job = lab.start_traffic("");
    lab.run(&["exec", "node1", "ip link set rail1 up"]);
    lab.expect_in_use(&["1"]);
    carried_by(&lab.stop(job), &["rdma rxe1:1", "tcp mgmt"]);
}

/// Command lines from users' reports, on hosts whose only live port is called `mlx5_0:1`.
fn old_command_lines_do_what_their_users_meant(lab: &Lab) {
    let prepare =
        "ip link set rail1 up; rdma link delete rxe1; rdma dev set rxe0 name mlx5_0; ip link set rail0 up";
    ["node0", "node1"].iter().for_each(|node| drop(lab.run(&["exec", node, prepare])));
    let share = lab.folder.path().join("share");
    fs::write(share.join("hosts"), "node0 slots=2\nnode1 slots=2\n").unwrap();
    let run = |variables: &str, words: &str| {
        let start = "PBS_NODEFILE=hosts OMPI_MCA_rmaps_base_oversubscribe=1 prefix/bin/mpirun -np 4";
        let line = format!("cd '{}' && {variables} {start} {words}", share.display());
        lab.command(&["exec", "lab@node0", &line]).deadline(120).run()
    };
    // The report is all that each may print.
    const REPORT: &str = "HAWSER_REPORT=1";
    const PATHS: [&str; 2] = ["rdma mlx5_0:1", "shm"];
    for (variables, words) in [
        (
            "LD_LIBRARY_PATH=/usr/lib/x86_64-linux-gnu/openmpi/lib",
            "-x LD_LIBRARY_PATH -x UCX_NET_DEVICES=mlx5_0:1 -mca pml ucx -mca btl ^vader,tcp,openib,uct ./ring",
        ),
        ("", "--mca btl openib,self,vader --mca btl_openib_cpc_include rdmacm ring"),
        ("", "-mca btl ^openib -mca pml ucx -mca btl_openib_if_exclude mlx5_0 ./ring"),
        ("", "-mca btl_openib_warn_default_gid_prefix 4 -mca btl_openib_if_include mlx5_0:1 ./ring"),
        (
            "",
            "--mca opal_common_ucx_opal_mem_hooks 1 --mca osc_ucx_priority 100 --mca btl_openib_allow_ib true ./ring",
        ),
        ("UCX_TLS=^dc UCX_IB_GID_INDEX=1 UCX_IB_SL=1 UCX_IB_TRAFFIC_CLASS=106", "./ring"),
        ("LD_PRELOAD=:libucp.so:libuct.so:libucs.so:libucm.so", "./ring"),
    ] {
        carried_by(&run(&format!("{REPORT} {variables}"), words), &PATHS);
    }
    for talkative in ["OMPI_MCA_pml_ucx_verbose=100", "UCX_LOG_LEVEL=debug"] {
        carried_by(&run(talkative, "./ring"), &PATHS);
    }
    let late = run(REPORT, "./ring --mca btl_openib_if_exclude mlx5_0");
    carried_by(&after_notice(late, "--mca comes after \"./ring\", so it goes to that program"), &PATHS);
    run("", "--mca orte_base_help_aggregate 0").failed(1, &["no program"]);
    carried_by(
        &after_notice(run(REPORT, "-x UCX_NET_DEVICES=mlx4_0:1 ./ring"), "names no device that is up"),
        &PATHS,
    );
    lab.run(&["cut", "node1", "0"]);
    let cut = run(REPORT, "--mca btl openib,self,vader -x UCX_NET_DEVICES=mlx5_0:1 ./ring");
    assert!(cut.succeeded().is_empty() && cut.stderr.contains("hawser:   tcp "), "{}", cut.transcript);
}

fn can_boot() -> bool {
    if !cfg!(target_arch = "x86_64") || !Path::new("/etc/debian_version").exists() {
        cannot_run(GROUP, "it needs Debian on x86-64");
        return false;
    }
    let may_use_sudo = rustix::process::geteuid().is_root() || have(GROUP, &["sudo"]);
    if !may_use_sudo || !have(GROUP, &["lmp", MELT, "unshare", "/dev/net/tun"]) {
        return false;
    }
    let may_unshare = as_root().args(["unshare", "--net", "--mount", "true"]).run().status == 0;
    if !may_unshare {
        cannot_run(GROUP, "it needs root, with the right to make namespaces");
    }
    may_unshare
}

#[test]
#[ignore = "it builds a kernel module: make iwarp runs it"]
fn checked_traffic_outlives_a_rail_cut_over_soft_iwarp() {
    if !can_boot() {
        return;
    }
    let lab = Lab::boot(&["--iwarp"]);
    let one_rail = format!("{TWO_NODES} -x HAWSER_DEVICES=siw0");
    carried_by(&lab.soak(&one_rail, ""), &["rdma siw0:1"]);
    let job = lab.start_traffic("2>&1");
    lab.expect_in_use(&["0", "1"]);
    lab.run(&["cut", "node1", "0"]);
    job.expect("traffic moved to siw1:1. Nothing was lost", 1);
    lab.expect_in_use(&["1"]);
    lab.run(&["cut", "node1", "1", "carrier"]);
    job.expect("traffic moved to mgmt (TCP). Nothing was lost", 1);
    lab.run(&["heal", "node1", "all"]);
    job.expect("again; traffic moved back", 1);
    lab.expect_in_use(&["0", "1"]);
    let outcome = lab.stop(job);
    assert!(outcome.succeeded().contains("hawser: the job outlived"), "{}", outcome.transcript);
}

#[test]
fn jobs_run_over_soft_roce() {
    if !can_boot() {
        return;
    }
    let lab = Lab::boot(&[]);
    rdma_is_chosen_and_long_messages_are_read_not_sent(&lab);
    lammps_gives_its_usual_figures_over_rdma(&lab);
    soft_roce_answers_the_probes_as_the_model_does(&lab);
    a_receive_a_put_and_a_get_finish_while_the_other_rank_is_stopped(&lab);
    the_choice_of_transports_is_obeyed(&lab);
    a_low_memlock_means_copies_and_then_tcp_with_one_notice(&lab);
    lists_of_devices_are_obeyed(&lab);
    kept_registrations_follow_the_pages(&lab);
    gpu_memory_is_read_directly_if_the_adapter_accepts_it_and_is_staged_if_not(&lab);
    registered_gpu_memory_outlives_a_cut_of_every_rail(&lab);
    files_are_consistent_on_nfs(&lab);
    a_rail_that_drops_full_packets_is_passed_over(&lab);
    idle_queue_pairs_are_closed_and_come_back(&lab);
    ports_with_different_mtus_use_the_smaller(&lab);
    rails_share_the_load_give_way_when_cut_and_are_regained(&lab);
    a_rail_that_is_silent_from_the_start_is_passed_over_and_told_of(&lab);
    ports_that_are_down_are_passed_over_in_silence_and_used_once_they_are_up(&lab);
    old_command_lines_do_what_their_users_meant(&lab);
}
