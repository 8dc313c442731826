//! Each mishap ends the whole job within five seconds, with the usual status, one message and nothing left.

use std::time::{Duration, Instant};

use hawser_tests::{Abi, Job, Outcome, Running, Scratch, compile, compile_with, mpirun, wait_until};
use rustix::process::{Pid, Signal, kill_process};

const PROMISED: Duration = Duration::from_secs(5);

fn program() -> std::path::PathBuf {
    compile("launch/mishap", Abi::Standard)
}

fn rank_1() -> String {
    format!("rank 1 on {}:", Job::new("hostname").run().healthy().trim())
}

/// Times a job from when its ranks are about to have the mishap.
#[track_caller]
fn in_time(job: Job) -> Outcome {
    let mut job = job.start();
    job.expect("ready", 1);
    let since = Instant::now();
    let outcome = job.wait();
    assert!(since.elapsed() < PROMISED, "it took {:?} to end {}", since.elapsed(), outcome.transcript);
    outcome
}

#[track_caller]
fn check(mishap: &str, status: i32, words: &[&str]) {
    check_by_abi(mishap, |_| status, words);
}

#[track_caller]
fn check_by_abi(mishap: &str, status: impl Fn(Abi) -> i32, words: &[&str]) {
    for (abi, transports) in Abi::available().into_iter().flat_map(|abi| [(abi, "shm"), (abi, "tcp")]) {
        let outcome = in_time(
            mpirun(3).arg(compile("launch/mishap", abi)).arg(mishap).env("HAWSER_TRANSPORTS", transports),
        );
        outcome.failed(status(abi), &[words, &[&rank_1()]].concat());
        assert_eq!(outcome.stdout.matches("ready\n").count(), 3, "output was lost by {}", outcome.transcript);
    }
}

#[test]
fn a_crash_gives_139() {
    check("crash", 139, &["SIGSEGV"]);
}

#[test]
fn a_count_beyond_its_buffer_is_a_crash_and_not_a_link_fault() {
    check("overrun-send", 139, &["SIGSEGV"]);
    check("overrun-receive", 139, &["SIGSEGV"]);
}

#[test]
fn a_killed_rank_gives_137() {
    check("kill", 137, &["SIGKILL"]);
}

#[test]
fn an_abort_gives_its_code() {
    check("abort", 7, &["MPI_Abort", "7"]);
}

#[test]
fn an_exit_without_finalize_is_a_failure_whatever_its_status() {
    check("exit-0", 1, &["without calling MPI_Finalize"]);
    check("exit-5", 5, &["status 5", "without calling MPI_Finalize"]);
}

#[test]
fn a_bad_argument_names_the_procedure_and_the_value() {
    const MPI_ERR_RANK: i32 = 6;
    check("bad-rank", MPI_ERR_RANK, &["MPI_Send", "4321"]);
}

#[test]
fn a_truncated_message_names_both_ranks_both_sizes_and_the_tag() {
    let mpi_err_truncate = |abi| if abi == Abi::Mpich { 14 } else { 15 };
    check_by_abi("truncate", mpi_err_truncate, &["rank 0", "40 bytes", "12 bytes", "77"]);
}

#[test]
fn a_truncation_ends_the_job_even_if_its_request_was_freed() {
    check("truncate-freed", 1, &["freed", "rank 0", "40 bytes", "12 bytes", "77"]);
}

#[test]
fn an_abort_or_a_fatal_error_does_not_wait_for_a_thread_that_reads() {
    for job in [mpirun(2).arg(program()), Job::new(program())] {
        let outcome = in_time(job.arg("abort-beside-reader"));
        outcome.failed(7, &["MPI_Abort"]);
        assert!(outcome.stdout.contains("last words"), "{}", outcome.transcript);
    }
    in_time(mpirun(2).arg(program()).arg("bad-rank-beside-reader")).failed(6, &["MPI_Send"]);
}

#[test]
fn a_crash_under_the_lock_of_the_heap_or_the_loader_has_its_backtrace() {
    let plugin = compile_with("launch/faulty_plugin", Abi::Standard, &["-shared", "-fPIC"]);
    for (mishap, status, frame) in [
        ("wrecked-heap", 134, " wreck_heap at "),
        ("crash-in-constructor", 139, " set_up_plugin at "),
        ("crash-in-listing", 139, " crash_in_listing at "),
    ] {
        for job in [mpirun(2).arg(program()), Job::new(program())] {
            // With one arena, no thread can allocate.
            let job = job.arg(mishap).arg(&plugin).env("MALLOC_ARENA_MAX", "1");
            in_time(job).failed(status, &["in the application", frame]);
        }
    }
}

#[test]
fn an_abort_from_the_programs_own_handler_ends_the_job_in_a_wrecked_heap() {
    in_time(mpirun(2).arg(program()).arg("abort-in-wrecked-heap")).failed(6, &[&rank_1()]);
}

#[test]
fn a_rank_ends_with_its_last_thread() {
    for mishap in ["main-thread-exits", "other-thread-exits-last"] {
        in_time(mpirun(2).arg(program()).arg(mishap)).failed(1, &[&rank_1(), "without calling MPI_Finalize"]);
    }
}

#[test]
fn many_aborts_give_one_message() {
    in_time(mpirun(4).arg(program()).arg("all-abort")).failed(9, &["MPI_Abort"]);
}

#[test]
fn an_abort_keeps_the_ranks_unflushed_output_with_or_without_a_launcher() {
    for job in [mpirun(2).arg(program()), Job::new(program())] {
        let outcome = in_time(job.arg("abort"));
        outcome.failed(7, &["MPI_Abort"]);
        assert!(outcome.stdout.contains("last words"), "{}", outcome.transcript);
    }
}

#[test]
fn a_rank_that_never_calls_init_does_not_leave_the_others_waiting() {
    for delays in [["0", "0.3"], ["0.3", "0"]] {
        let script =
            r#"echo ready; [ $OMPI_COMM_WORLD_RANK = 1 ] && exec sleep $1; sleep $2; exec "$0" none"#;
        in_time(mpirun(3).args(["sh", "-c", script]).arg(program()).args(delays))
            .failed(1, &[&rank_1(), "MPI_Init"]);
    }
}

#[test]
fn a_crash_behind_a_script_ends_the_job_whatever_the_script_does_next() {
    for (next, status_if_killed) in [("exit $?", 137), ("exit 0", 1), ("sleep 60", 1)] {
        let job = |mishap| mpirun(3).args(["sh", "-c", &format!("\"$0\" {mishap}; {next}")]).arg(program());
        in_time(job("crash")).failed(139, &[&rank_1(), "SIGSEGV"]);
        // A killed program cannot report itself, and only its script sees the signal.
        in_time(job("kill")).failed(status_if_killed, &[&rank_1(), "MPI_Finalize"]);
    }
}

#[test]
fn a_time_limit_can_show_what_the_ranks_were_doing() {
    // The watch takes up to 2 s to find that a call lasts.
    let job = |flag| mpirun(2).args(["--timeout", "6", flag]);
    let mut without_mpi = job("--get-stack-traces").args(["sleep", "60"]).start();
    let outcome = job("--report-state-on-timeout").arg(program()).arg("hang").run();
    outcome.failed(110, &["time limit of 6 s", "rank 0", "MPI_Barrier"]);
    without_mpi.wait().failed(110, &["time limit of 6 s", "state is not known"]);
}

#[test]
fn a_failure_after_finalize_lets_the_other_ranks_finish() {
    let outcome = mpirun(3).arg(program()).arg("late-failure").run();
    outcome.failed(4, &[&rank_1(), "status 4"]);
    assert_eq!(outcome.stdout.matches("results written").count(), 2);
}

/// A job on this host and another, whose ranks each have a detached grandchild that ignores `SIGTERM`.
fn stubborn_job(scratch: &Scratch) -> Running {
    let script = r#"trap '' TERM; (setsid sleep 600 &); echo "daemon $PPID"; "$0" hang; true"#;
    let job = mpirun(2).args(["-H", "localhost,a", "--agent"]).arg(scratch.agent());
    let job = job.args(["bash", "-c", script]).arg(program()).start();
    job.expect("ready", 2);
    job
}

fn daemons(job: &Running) -> Vec<Pid> {
    job.stdout()
        .lines()
        .filter_map(|line| Pid::from_raw(line.strip_prefix("daemon ")?.parse().ok()?))
        .collect()
}

fn parent(pid: Pid) -> Pid {
    let status = std::fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    let parent = status.lines().find_map(|line| line.strip_prefix("PPid:")).unwrap();
    Pid::from_raw(parent.trim().parse().unwrap()).unwrap()
}

#[test]
fn nothing_outlives_a_killed_mpirun() {
    let scratch = Scratch::default();
    let job = stubborn_job(&scratch);
    job.signal(Signal::KILL);
    assert!(wait_until(PROMISED, || job.processes().is_empty()), "{:?} are left", job.processes());
}

#[test]
fn nothing_outlives_a_killed_daemon_or_its_keeper() {
    let scratch = Scratch::default();
    for (node, kill_keeper) in [(0, false), (1, false), (0, true), (1, true)] {
        let mut job = stubborn_job(&scratch);
        let daemon = daemons(&job)[node];
        kill_process(if kill_keeper { parent(daemon) } else { daemon }, Signal::KILL).unwrap();
        assert!(wait_until(PROMISED, || job.processes().is_empty()), "{:?} are left", job.processes());
        job.wait().failed(1, &["lost the daemon on"]);
    }
}
