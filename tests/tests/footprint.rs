//! Our threads are few, and leave the program's heap and address space alone. Shared memory stays small.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;

use hawser_tests::{Abi, Cluster, Job, Outcome, cannot_run, compile, compile_with, have, mpirun, prefix};
use tempfile::TempDir;

const GROUP: &str = "a rank's footprint";
/// The program's own, and those for service, the watch, connecting, the launcher's answers and the hotline.
const THREADS: u32 = 6;

#[track_caller]
fn expect_small(outcome: Outcome) {
    let figures = outcome.healthy().split_whitespace().map(|figure| figure.parse().unwrap());
    let [threads, arenas, mebibytes] = figures.collect::<Vec<u32>>()[..] else {
        panic!("{}", outcome.transcript)
    };
    // The watch starts up to two more for a moment, to look at other ranks and to answer them.
    assert!((THREADS..=THREADS + 2).contains(&threads), "{threads} threads");
    assert_eq!(arenas, 1, "arenas");
    assert!(mebibytes < 40, "{mebibytes} MiB of address space");
}

/// The limit does not bind root, and counts all of a user's threads, so the job runs as a user that has no others.
#[test]
fn sixty_five_ranks_all_talk_to_all_over_tcp_within_limits_on_threads_and_address_space() {
    if !rustix::process::geteuid().is_root() {
        return cannot_run(GROUP, "becoming another user needs root");
    }
    if !have(GROUP, &["setpriv", "prlimit"]) {
        return;
    }
    let folder = TempDir::new().unwrap();
    fs::set_permissions(&folder, Permissions::from_mode(0o755)).unwrap();
    let program = compile("engine/footprint", Abi::Standard);
    Job::new("cp").arg("-R").args([prefix(), program]).arg(folder.path()).run().healthy();
    let user = ["--reuid=61234", "--regid=61234", "--clear-groups"];
    let job = Job::new("setpriv").args(user).args(["prlimit", "--nproc=1024", "--as=500000000"]);
    let job = job.arg(folder.path().join(prefix().file_name().unwrap()).join("bin/mpirun"));
    let job = job.args(["--oversubscribe", "-n", "65", "./footprint", "0"]).env("HAWSER_TRANSPORTS", "tcp");
    expect_small(job.directory(&folder).deadline(240).run());
}

/// It lasts long enough for the ranks to look at their hosts' devices, and for rank 0 to ask them all
/// whether the job is stuck.
#[test]
fn a_job_of_several_hosts_takes_no_more() {
    let Some(cluster) = Cluster::new(GROUP, 3) else { return };
    expect_small(cluster.mpirun(2).arg(compile("engine/footprint", Abi::Standard)).arg("6").run());
}

/// As Python loads it.
#[test]
fn a_library_that_is_loaded_late_takes_no_more() {
    let program = compile_with("engine/footprint", Abi::Standard, &["-shared", "-fPIC"]);
    let job = mpirun(3).env("HAWSER_TRANSPORTS", "tcp").arg(compile_with(
        "engine/late_main",
        Abi::Standard,
        &["-Wl,--as-needed", "-ldl"],
    ));
    expect_small(job.arg(program).arg("6").run());
}

/// With no daemon of ours, each rank keeps checking on the next.
#[test]
fn a_job_under_another_launcher_takes_no_more() {
    let Some(cluster) = Cluster::new(GROUP, 1).filter(|_| have(GROUP, &["mpirun.mpich"])) else { return };
    let job = cluster.on(0, "mpirun.mpich").args(["-n", "3"]).env("HAWSER_TRANSPORTS", "tcp");
    expect_small(job.arg(compile("engine/footprint", Abi::Standard)).arg("6").start().wait_for_all());
}

/// With a ring for each pair, a rank would grow by over 3 MiB here.
#[test]
fn a_rank_of_a_full_host_takes_little_shared_memory_whomever_it_talks_to() {
    let outcome = mpirun(96).arg(compile("engine/full_host", Abi::Standard)).deadline(240).run();
    let grown = Vec::from_iter(outcome.healthy().split_whitespace().map(|kib| kib.parse::<i32>().unwrap()));
    assert!(matches!(grown[..], [all, few] if all < 768 && (all..1280).contains(&few)), "{grown:?} KiB");
}
