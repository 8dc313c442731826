//! What a job's end waits for, and what it kills: late output, checkpoints, and jobs that are connected.

use std::path::PathBuf;
use std::thread::sleep;
use std::time::Duration;

use hawser_tests::{Abi, Job, Running, Scratch, Slurm, compile, mpirun, prefix};
use rustix::process::{Signal, kill_process};

/// Longer than anything is given once it is not waited for.
const BEYOND_GRACE: Duration = Duration::from_secs(5);

fn shell(ranks: u32, script: &str, scratch: &Scratch) -> Job {
    mpirun(ranks).args(["bash", "-c", script]).directory(scratch.path())
}

#[test]
fn output_that_is_still_being_written_is_waited_for() {
    let scratch = Scratch::default();
    let filters = [
        ("holds", "seq 1000 > >(sleep 3; cat >holds)"),
        ("lets-go", "seq 1000 > >(exec &>/dev/null; sleep 3; cat >lets-go)"),
    ];
    let jobs = filters.map(|(file, script)| (file, shell(1, script, &scratch).start()));
    assert_eq!(shell(2, "(sleep 3; cat; echo late) &", &scratch).run().healthy(), "late\nlate\n");
    for (file, mut job) in jobs {
        job.wait().healthy();
        assert_eq!(std::fs::read_to_string(scratch.path().join(file)).unwrap().lines().count(), 1000);
    }
}

#[test]
fn a_monitor_whose_input_is_an_empty_pipe_does_not_keep_the_job() {
    let scratch = Scratch::default();
    let script = ": > >(exec &>/dev/null; while sleep 2; do echo alive >>log; done)";
    shell(1, script, &scratch).run().failed(0, &["killed what the ranks left running"]);
}

#[test]
fn whatever_is_killed_is_named() {
    let scratch = Scratch::default();
    let mut stubborn = shell(1, "trap '' TERM; sleep 600 & exit 3", &scratch).start();
    let outcome = shell(2, "setsid sleep 600 <&0 &>/dev/null & (sleep 0.1; echo late) &", &scratch).run();
    outcome.failed(0, &["killed what the ranks left running", "sleep (process "]);
    assert_eq!(outcome.stdout, "late\nlate\n");
    stubborn.wait().failed(3, &["status 3", "Still running, and so killed", "sleep (process "]);
}

#[test]
fn the_wait_for_output_ends_with_a_signal_or_the_time_limit() {
    let scratch = Scratch::default();
    let script = "(while kill -0 $$; do sleep 0.05; done 2>/dev/null; echo alone; exec sleep 600) &";
    let mut limited = mpirun(1).args(["--timeout", "2", "bash", "-c", script]).start();
    let mut job = shell(1, script, &scratch).start();
    job.expect("alone", 1);
    job.signal(Signal::TERM);
    job.wait().failed(143, &["SIGTERM"]);
    limited.wait().failed(110, &["time limit"]);
}

fn checkpoint() -> PathBuf {
    compile("launch/checkpoint", Abi::Standard)
}

#[test]
fn after_sigterm_the_checkpoint_is_waited_for_unless_the_user_sets_a_limit() {
    let scratch = Scratch::default();
    let start = |job: Job| {
        let job = job.arg(checkpoint()).directory(scratch.path()).start();
        job.expect("ready", 2);
        job
    };
    let behind_script = || mpirun(2).args(["sh", "-c", "\"$0\"; exit"]);
    let [direct, wrapped, everyone] = [mpirun(2), behind_script(), behind_script()].map(start);
    let [mut limited, mut interrupted] = [mpirun(2).env("HAWSER_GRACE", "1"), mpirun(2)].map(start);
    // As a batch system does, and the newest first, so that a script dies before its daemon has heard.
    everyone.processes().into_iter().rev().for_each(|pid| _ = kill_process(pid, Signal::TERM));
    [&direct, &wrapped, &limited, &interrupted].iter().for_each(|job| job.signal(Signal::TERM));
    sleep(BEYOND_GRACE);
    limited.wait().failed(143, &["SIGTERM", "Still running, and so killed", "checkpoint (process "]);
    interrupted.signal(Signal::INT);
    interrupted.wait().failed(143, &["Still running, and so killed"]);
    scratch.file("go", "");
    for mut job in [direct, wrapped, everyone] {
        let outcome = job.wait();
        outcome.failed(143, &["SIGTERM"]);
        assert_eq!(outcome.stdout.matches("saved").count(), 2, "{}", outcome.transcript);
    }
}

#[test]
fn the_checkpoint_is_waited_for_when_slurm_cancels_a_batch_job() {
    let Some(slurm) = Slurm::start("checkpoints under Slurm", 2) else { return };
    let scratch = Scratch::default();
    let script = scratch.script("job", &format!("trap : TERM; mpirun {:?} >log 2>&1", checkpoint()));
    let submit = slurm.shell("sbatch --parsable -N2 -n2 \"$1\"").arg(script).directory(scratch.path()).run();
    let log = Job::new("tail").args(["-F", "log"]).directory(scratch.path()).start();
    log.expect("ready", 2);
    slurm.on(0, "scancel").arg(submit.stdout.trim()).run().healthy();
    log.expect("saving", 2);
    sleep(BEYOND_GRACE);
    scratch.file("go", "");
    log.expect("saved", 2);
}

#[test]
fn a_failure_outside_mpi_can_be_kept_from_ending_the_others() {
    let job = |options: &[&str]| {
        let parts = ["-n", "1", "false", ":", "-n", "1", "sh", "-c", "sleep 2; echo finished"];
        hawser_tests::tool("mpirun").arg("--oversubscribe").args(options).args(parts).start()
    };
    let options: [&[&str]; 3] =
        [&["--mca", "orte_abort_on_non_zero_status", "0"], &["-x", "HAWSER_FAIL_FAST=0"], &[]];
    for (mut job, output) in options.map(job).into_iter().zip(["finished\n", "finished\n", ""]) {
        let outcome = job.wait();
        outcome.failed(1, &["rank 0", "status 1"]);
        assert_eq!(outcome.stdout, output);
    }
}

fn two_jobs() -> PathBuf {
    compile("launch/two_jobs", Abi::Standard)
}

#[test]
fn a_wait_for_a_connected_job_that_has_ended_fails() {
    let start = |wait, end| -> (Scratch, [Running; 2]) {
        let scratch = Scratch::default();
        let jobs = [["server", wait], ["client", end]]
            .map(|words| mpirun(1).arg(two_jobs()).args(words).directory(scratch.path()).start());
        (scratch, jobs)
    };
    // A death is an error of the call, and a fatal handler exits with its class.
    const ERR_OTHER: i32 = 16;
    let cases = [
        ("receive", "dies", ERR_OTHER),
        ("probe", "dies", ERR_OTHER),
        ("barrier", "dies", ERR_OTHER),
        ("test", "dies", ERR_OTHER),
        ("receive", "finalizes", 1),
    ];
    let (doomed, (_scratch, cancelling)) =
        (cases.map(|(wait, end, status)| (start(wait, end), status)), start("cancel", "finalizes"));
    let (_scratch, [mut survivor, _client]) = start("survive", "dies");
    assert_eq!(survivor.wait().succeeded(), "1 1\n");
    for ((_scratch, [mut server, _client]), status) in doomed {
        server.wait().failed(status, &["a connected job"]);
    }
    cancelling.into_iter().for_each(|mut job| _ = job.wait().healthy());
}

#[test]
fn a_parent_that_ignores_sigchld_learns_of_its_childs_failure() {
    let outcome = mpirun(1).arg(two_jobs()).arg("parent").run();
    assert!(outcome.status == 23 && outcome.stderr.contains("spawned has failed"), "{}", outcome.transcript);
    let ignoring =
        Job::new("perl").args(["-e", "$SIG{CHLD} = 'IGNORE'; exec @ARGV"]).arg(prefix().join("bin/mpirun"));
    ignoring.args(["-n", "1", "sh", "-c", "exit 5"]).run().failed(5, &["status 5"]);
}
