//! What must run over every transport between hosts: the C tests, LAMMPS, and checked traffic through faults.
//!
//! Each takes the `transports` that are to carry it, as `HAWSER_REPORT` names them. No other may, but for shared memory.

use crate::{Abi, Job, Outcome, Running, Scratch, compile, compile_with, have};

pub const MELT: &str = "/usr/share/lammps/examples/melt/in.melt";

/// The programs of `tests/programs/mpi` in which ranks talk to each other, with how many to run.
pub const C_TESTS: [(&str, u32); 30] = [
    ("absent_target", 2),
    ("collectives", 7),
    ("communicators", 4),
    ("datatypes", 3),
    ("environment", 3),
    ("errors", 3),
    ("extents", 2),
    ("file_calls", 3),
    ("file_consistency", 4),
    ("file_errors", 3),
    ("file_stripes", 3),
    ("file_views", 4),
    ("files", 3),
    ("intercomm", 7),
    ("lasting_requests", 3),
    ("lifetimes", 3),
    ("mismatch", 4),
    ("neighbours", 5),
    ("one_sided", 5),
    ("p2p", 4),
    ("partitions", 2),
    ("reductions", 4),
    ("repeated", 4),
    ("requests", 4),
    ("rounding", 2),
    ("sessions", 3),
    ("spawn", 2),
    ("standard_abi", 3),
    ("threads", 3),
    ("window_locks", 4),
];

/// These expect all ranks on one host, where they then talk through its network.
pub const ON_ONE_HOST: [&str; 2] = ["one_sided", "communicators"];

/// What is wrong with a job that ran with `HAWSER_REPORT=1`. It must say nothing else.
fn complaint<'a>(outcome: &'a Outcome, transports: &[&str]) -> Option<&'a str> {
    let paths = Vec::from_iter(transports.iter().map(|transport| format!("hawser:   {transport} ")));
    let words = ["used these paths:", "hawser:   shm: ", "unreceived at MPI_Finalize"];
    let is_of_report = |line: &str| {
        line.starts_with(' ')
            || words.into_iter().chain(paths.iter().map(String::as_str)).any(|words| line.contains(words))
    };
    let is_fine = (outcome.status, outcome.survivors) == (0, 0)
        && outcome.stderr.lines().all(is_of_report)
        && outcome.stderr.contains(&paths[0]);
    (!is_fine).then_some(&outcome.transcript)
}

#[track_caller]
pub fn printed_over(transports: &[&str], job: Job) -> String {
    let outcome = job.env("HAWSER_REPORT", "1").run();
    if let Some(transcript) = complaint(&outcome, transports) {
        panic!("{transcript}");
    }
    outcome.stdout
}

/// `mpirun` starts a job on two hosts with so many slots each, whose ranks use the network within a host too if told so.
pub fn check_c_tests(transports: &[&str], tests: &[(&str, u32)], mpirun: impl Fn(u32, bool) -> Job) {
    let run = |&(name, ranks): &(&str, u32)| {
        let scratch = Scratch::default();
        let program =
            compile_with(&format!("mpi/{name}"), Abi::Standard, &["-Wno-deprecated-declarations", "-ldl"]);
        let job = if ON_ONE_HOST.contains(&name) {
            mpirun(ranks, true)
        } else {
            mpirun(4, false).args(["--map-by", "node"])
        };
        let job = job.env("XDG_CACHE_HOME", scratch.path()).args(["-n", &ranks.to_string()]).arg(program);
        let job = job.args(name.starts_with("file").then_some(scratch.path()));
        let outcome = job.env("HAWSER_REPORT", "1").deadline(120).run();
        let unfinished = (outcome.stdout != "passed\n").then_some(&*outcome.transcript);
        complaint(&outcome, transports).or(unfinished).map(String::from)
    };
    let failures = Vec::from_iter(tests.iter().filter_map(run));
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

/// Adds LAMMPS to the command line. `None` where it is missing, and `group` cannot run.
pub fn with_lammps(group: &str, mpirun: Job) -> Option<Job> {
    have(group, &["lmp", MELT]).then(|| mpirun.args(["lmp", "-in", MELT, "-log", "none"]).deadline(180))
}

#[track_caller]
pub fn check_lammps_figures(printed: &str) {
    let last_row = ["250", "1.6645597", "-4.7774327", "0", "-2.2812174", "5.7526089"];
    assert!(printed.lines().any(|line| line.split_whitespace().eq(last_row)), "{printed}");
}

/// Checked traffic that goes on until it is told to finish. The ranks' messages are on its standard output.
pub struct Traffic {
    pub job: Running,
    scratch: Scratch,
}

impl Traffic {
    /// Each rank runs the shell commands in `before`.
    pub fn start(mpirun: Job, before: &str) -> Self {
        let (scratch, line) =
            (Scratch::default(), format!("{before} echo $$ >$(hostname); exec \"$0\" 200 stop 2>&1"));
        let job =
            mpirun.env("HAWSER_REPORT", "1").args(["sh", "-c", &line]).arg(compile("soak", Abi::Standard));
        let mut job = job.directory(scratch.path()).deadline(90).start();
        job.expect_while_running("connected");
        Self { job, scratch }
    }

    /// Stops the rank of that host for a while.
    pub fn pause(&self, host: &str, time: std::time::Duration) {
        use rustix::process::{Pid, Signal, kill_process};
        let pid = std::fs::read_to_string(self.scratch.path().join(host)).unwrap();
        let pid = Pid::from_raw(pid.trim().parse().unwrap()).unwrap();
        kill_process(pid, Signal::STOP).unwrap();
        std::thread::sleep(time);
        kill_process(pid, Signal::CONT).unwrap();
    }

    /// Prints the longest stall, and returns all the output.
    #[track_caller]
    pub fn finish(mut self) -> String {
        self.scratch.file("stop", "");
        let output = String::from(self.job.wait().succeeded());
        println!("{}", output.lines().find(|line| line.starts_with("checked")).unwrap());
        output
    }
}
