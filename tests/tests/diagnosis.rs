//! Jobs that explain themselves, under our `mpirun` and under `srun`: crashes, deadlocks and `hawser inspect`.

use std::path::PathBuf;
use std::time::Duration;

use hawser_tests::{
    Abi, Job, NETWORKS, Outcome, Running, Scratch, Slurm, compile, have, mpirun, prefix, tool, wait_until,
};
use rustix::process::{Signal, kill_process};

const DEADLOCKS: [(&str, &[&str]); 4] = [
    (
        "tags",
        &[
            "ranks 0-1: in MPI_Recv for ",
            "waits for a message from rank 1 with tag 5 on MPI_COMM_WORLD; has not received 8 bytes from rank 1 with tag 6",
            "rank 2: in MPI_Finalize",
        ],
    ),
    ("sends", &["ranks 0-1: in MPI_Ssend", "waits for rank 0 to receive 12 bytes with tag 9"]),
    (
        "collectives",
        &[
            "mismatched collectives on MPI_COMM_WORLD: the same call is MPI_Allreduce on ranks 1-2, but MPI_Barrier on rank 0",
        ],
    ),
    (
        "locks",
        &[
            "in MPI_Win_lock",
            "waits for the lock on the window of rank 1; holds a lock on the window of rank 0",
        ],
    ),
];
const CRASHES: [(&str, &[&str]); 3] = [
    (
        "null",
        &[
            "in the application, outside MPI. Its last MPI call was MPI_Barrier",
            "null pointer",
            "#0 follow at ",
            "mishap.c:",
            " main at ",
        ],
    ),
    ("overflow", &["in the application", "Raise ulimit -s"]),
    ("overrun-send", &["It crashed inside ", "MPI_Send", "shorter than its count", " MPI_Send in lib"]),
];

fn stuck() -> PathBuf {
    compile("launch/stuck", Abi::Standard)
}

/// Other launchers have a status and words of their own for a job that fails.
#[track_caller]
fn explains(outcome: &Outcome, cause: &str, words: &[&str]) {
    assert_ne!(outcome.status, 0, "{}", outcome.transcript);
    outcome.failed(outcome.status, &[&[cause], words].concat());
}

/// The jobs mostly sleep, so they all run at once.
fn each_mishap_is_explained(three_ranks: impl Fn() -> Job) {
    let start = |how| three_ranks().arg(stuck()).arg(how).start();
    let (deadlocked, healthy) =
        (DEADLOCKS.map(|(how, words)| (start(how), words)), ["slow", "thread"].map(start));
    for (how, words) in CRASHES {
        let outcome =
            three_ranks().arg(compile("launch/mishap", Abi::Standard)).arg(how).start().wait_for_all();
        explains(&outcome, "killed by signal 11", words);
    }
    deadlocked.into_iter().for_each(|(mut job, words)| explains(&job.wait_for_all(), "deadlock", words));
    healthy.into_iter().for_each(|mut job| _ = job.wait_for_all().healthy());
}

#[test]
fn deadlocks_and_crashes_are_explained_and_slow_ranks_are_not_accused() {
    each_mishap_is_explained(|| mpirun(3));
}

#[test]
fn the_same_holds_across_hosts_under_srun() {
    let Some(slurm) = Slurm::start("diagnosis under Slurm", 2) else { return };
    each_mishap_is_explained(|| slurm.on(0, "srun").args(["-Q", "--mpi=pmi2", "-N2", "-n3", "-m", "cyclic"]));
    let wrecked = slurm.on(0, "srun").args(["-Q", "--mpi=pmi2", "-N2", "-n2"]).env("MALLOC_ARENA_MAX", "1");
    let outcome =
        wrecked.arg(compile("launch/mishap", Abi::Standard)).arg("wrecked-heap").start().wait_for_all();
    explains(&outcome, "killed by signal 6", &[" wreck_heap at "]);
    let job = slurm.on(0, "srun").args([
        "-Q",
        "--mpi=pmix",
        "-N2",
        "-n3",
        "sh",
        "-c",
        "echo $SLURM_JOB_ID; exec \"$0\" tags",
    ]);
    let job = job.arg(stuck()).env("HAWSER_DEADLOCK", "warn").start();
    job.expect("ready", 3);
    let number = job.stdout().lines().next().unwrap().to_owned();
    let inspect = || slurm.on(1, prefix().join("bin/hawser").to_str().unwrap()).args(["inspect", &number]);
    shows(inspect, &["ranks 0-1: in MPI_Recv", "on node0) waits", "path tcp "]);
}

#[test]
fn a_thread_that_sends_without_leave_costs_a_warning_unless_a_peers_variable_raises_the_level() {
    let job = || mpirun(2).arg(stuck()).arg("undeclared-thread");
    let raised = [("OMPI_MPI_THREAD_LEVEL", "3"), ("MPIR_CVAR_DEFAULT_THREAD_LEVEL", "MPI_THREAD_MULTIPLE")];
    let raised = raised.map(|(name, value)| job().env(name, value).start());
    job().run().failed(0, &["in MPI_Recv", "other threads of ranks 0-1 might still send"]);
    raised.into_iter().for_each(|mut job| _ = job.wait().healthy());
}

#[test]
fn under_srun_a_firewall_that_refuses_new_connections_is_not_taken_for_a_death() {
    outlive_a_firewall("0");
}

#[test]
fn nor_is_it_with_fault_tolerance() {
    outlive_a_firewall("1");
}

fn outlive_a_firewall(fault_tolerance: &str) {
    const GROUP: &str = "diagnosis under Slurm";
    let Some(slurm) = Slurm::start(GROUP, 2).filter(|_| have(GROUP, &["nft"])) else { return };
    let scratch = Scratch::default();
    let job = slurm.on(0, "srun").args(["-Q", "--mpi=pmi2", "-N2", "-n2"]).arg(stuck()).arg("until-stop");
    let job = job.env("HAWSER_FAULT_TOLERANCE", fault_tolerance);
    let mut job = job.env("HAWSER_TCP_PORTS", "30000-30009").directory(scratch.path()).start();
    job.expect("ready", 2);
    let nft = |rules: &str| slurm.on(1, "nft").args(["-f", "-"]).input(rules).run().healthy().to_owned();
    nft("table inet wall { chain input { type filter hook input priority 0; \
         tcp flags syn / syn,ack tcp dport 30000-30009 counter reject with tcp reset; }; }\n");
    let refusals = || {
        let listing = nft("list table inet wall\n");
        listing.split_once("packets ").unwrap().1.split(' ').next().unwrap().parse::<usize>().unwrap()
    };
    // Each check tries every address, and six outlast the wait for a pong.
    let has_lasted = wait_until(Duration::from_secs(30), || refusals() >= 6 * NETWORKS.len());
    nft("delete table inet wall\n");
    scratch.file("stop", "");
    job.wait_for_all().healthy();
    assert!(has_lasted);
}

#[test]
fn under_srun_a_forked_child_does_not_hide_its_parents_death() {
    let Some(slurm) = Slurm::start("diagnosis under Slurm", 2) else { return };
    for nodes in ["-N1", "-N2"] {
        let job = slurm.on(0, "srun").args([nodes, "-n2", "--mpi=pmi2"]);
        let job = job.arg(compile("launch/mishap", Abi::Standard)).arg("kill-leaving-a-child");
        explains(&job.start().wait_for_all(), "rank 1 was killed", &[]);
    }
}

#[test]
fn a_function_with_no_symbol_does_not_get_its_neighbours_name() {
    let scratch = Scratch::default();
    let (program, stripped) = (compile("launch/mishap", Abi::Standard), scratch.path().join("stripped"));
    Job::new("objcopy")
        .args(["--strip-debug", "--strip-symbol=follow"])
        .args([&program, &stripped])
        .run()
        .healthy();
    mpirun(2).arg(stripped).arg("null").run().failed(139, &["#0 0x", "#1 main in stripped"]);
}

#[track_caller]
fn shows(inspect: impl Fn() -> Job, words: &[&str]) {
    let has_all = || {
        let text = inspect().run().stdout;
        words.iter().all(|words| text.contains(words))
    };
    assert!(
        wait_until(Duration::from_secs(30), has_all),
        "{words:?} are not all in {}",
        inspect().run().transcript
    );
}

fn inspect(job: &Running) -> Job {
    tool("hawser").args(["inspect", &job.pid().to_string()])
}

#[test]
fn a_deadlock_can_be_left_for_inspection_by_its_owner_alone() {
    let job = mpirun(3).arg(stuck()).arg("tags").env("HAWSER_DEADLOCK", "warn").start();
    assert!(
        wait_until(Duration::from_secs(30), || job.stderr().contains("The job stays")),
        "{}",
        job.stderr()
    );
    shows(
        || inspect(&job),
        &["ranks 0-2 of stuck", DEADLOCKS[0].1[0], DEADLOCKS[0].1[1], "path shm: used by ranks 0-1"],
    );
    shows(|| inspect(&job).arg("--json"), &["\"activity\": \"in_call\"", "\"call\": \"MPI_Finalize\""]);
    if rustix::process::geteuid().is_root() {
        // By its descriptor, since another user may not be able to reach the tree.
        let stranger = Job::new("setpriv").args(["--reuid=65534", "/proc/self/fd/0", "inspect"]);
        stranger
            .stdin(std::fs::File::open(prefix().join("bin/hawser")).unwrap())
            .run()
            .failed(2, &["another user's"]);
    }
    tool("hawser").args(["inspect", "no-such-job"]).run().failed(2, &["no-such-job"]);
}

#[test]
fn inspection_shows_a_rank_that_computes_or_is_stopped_and_disturbs_no_job() {
    let job = mpirun(3).arg(compile("launch/mishap", Abi::Standard)).arg("hang").start();
    job.expect("ready", 3);
    shows(|| inspect(&job), &["rank 1: outside MPI for ", "since MPI_Barrier", "ranks 0,2: in MPI_Barrier"]);
    let listing = inspect(&job).run().stdout;
    let pid = listing.split_once("rank 1 (process ").unwrap().1.split(' ').next().unwrap();
    kill_process(rustix::process::Pid::from_raw(pid.parse().unwrap()).unwrap(), Signal::STOP).unwrap();
    shows(|| inspect(&job), &["rank 1: no answer"]);

    let scratch = Scratch::default();
    let mut busy =
        mpirun(2).arg(compile("soak", Abi::Standard)).args(["50", "stop"]).directory(scratch.path()).start();
    shows(|| inspect(&busy), &["ranks 0-1: making MPI calls"]);
    scratch.file("stop", "");
    busy.wait().healthy();
}

#[test]
fn messages_that_nobody_receives_are_listed_only_on_request_or_with_a_failure() {
    let list = [
        "left 2 messages unreceived",
        "at rank 1, 8 bytes from rank 0 with tag 6 on MPI_COMM_WORLD",
        "4 bytes from rank 0 in MPI_Bcast",
    ];
    for transport in ["shm", "tcp"] {
        let job = || mpirun(2).arg(stuck()).arg("unreceived").env("HAWSER_TRANSPORTS", transport);
        job().run().healthy();
        job().arg("1").run().failed(3, &[&list[..], &["exited with status 3"]].concat());
        let asked = job().env("HAWSER_REPORT", "1").run();
        assert!(
            asked.status == 0 && list.iter().all(|line| asked.stderr.contains(line)),
            "{}",
            asked.transcript
        );
    }
}

#[test]
fn a_stuck_job_with_idle_threads_is_reported_and_stays() {
    const PYTHON: &str = "import numpy, threading; from mpi4py import MPI
threading.Thread(target=threading.Event().wait, daemon=True).start()
assert MPI.COMM_WORLD.rank == 0; MPI.COMM_WORLD.Allreduce(MPI.IN_PLACE, numpy.ones(4))";
    let mut jobs = Vec::from(["parked-thread", "dozing-thread"].map(|how| mpirun(2).arg(stuck()).arg(how)));
    if have(
        "Python with NumPy",
        &["/usr/lib/python3/dist-packages/numpy", "/usr/lib/python3/dist-packages/mpi4py"],
    ) {
        jobs.push(mpirun(2).args(["/usr/bin/python3", "-c", PYTHON]));
    }
    for job in Vec::from_iter(jobs.into_iter().map(Job::start)) {
        let words = ["rank 0: in MPI_Allreduce", "rank 1: in MPI_Finalize", "The job stays", "they are idle"];
        let is_reported = || words.iter().all(|words| job.stderr().contains(words));
        assert!(wait_until(Duration::from_secs(60), is_reported), "{}", job.stderr());
    }
}

#[test]
fn ranks_that_crash_together_are_reported_once() {
    mpirun(4)
        .arg(compile("launch/mishap", Abi::Standard))
        .arg("all-assert")
        .run()
        .failed(134, &["SIGABRT", " main at "]);
}
