//! `hawser explain` as a command. The reading of logs is tested in its own crate.

use hawser_tests::{Abi, Job, Scratch, compile, mpirun, tool};

const TRUNCATED: &str = "step 1\n[node01:41] *** MPI_ERR_TRUNCATE: message truncated \x1b[2J\u{202e}\n";

fn explain() -> Job {
    tool("hawser").arg("explain")
}

#[test]
fn a_failure_is_explained_from_a_file_or_a_pipe_with_status_1() {
    let scratch = Scratch::default();
    let text = explain().arg(scratch.file("job.out", TRUNCATED)).run();
    assert!(
        text.stdout.starts_with("fatal: message-truncated at node01\n") && text.stdout.contains("line 2: ")
    );
    let json = explain().args(["-", "--json"]).input(TRUNCATED).run();
    assert_eq!((text.status, json.status, &text.stderr[..]), (1, 1, ""));
    assert!(json.stdout.contains(r#""id": "message-truncated""#));
    assert!(!(text.stdout + &json.stdout).contains(['\x1b', '\u{202e}']));
}

#[test]
fn our_own_messages_are_explained_as_they_are_worded_today() {
    let job = |program, how| mpirun(2).arg(compile(program, Abi::Standard)).arg(how).start();
    for (mut job, id) in [
        (job("launch/stuck", "tags"), "deadlock"),
        (job("launch/mishap", "null"), "app-crash"),
        (job("launch/mishap", "overrun-send"), "mpi-library-crash"),
        (job("launch/mishap", "kill"), "rank-killed"),
        (job("launch/mishap", "exit-5"), "rank-left-early"),
        (job("launch/mishap", "abort"), "rank-left-early"),
        (job("launch/mishap", "truncate"), "message-truncated"),
        (mpirun(1).arg("./absent").start(), "program-not-started"),
        (mpirun(1).args(["--wdir", "/absent", "true"]).start(), "program-not-started"),
        (mpirun(1).args(["--nonsense", "true"]).start(), "bad-option"),
        (mpirun(1).args(["--map-by", "nonsense", "true"]).start(), "bad-option"),
        (mpirun(1).env("HAWSER_PATIENCE", "soon").arg("true").start(), "bad-option"),
        (mpirun(1).env("HAWSER_REPROT", "1").arg("true").start(), "bad-option"),
        (mpirun(1).args(["--timeout", "1", "sleep", "60"]).start(), "rank-killed"),
        (mpirun(1).args(["sh", "-c", "kill -TERM $$"]).start(), "rank-killed"),
        (mpirun(1).args(["sh", "-c", "exit 3"]).start(), "unknown-failure"),
        (mpirun(1).args(["sh", "-c", "sleep 60 >/dev/null 2>&1 &"]).start(), "processes-left-behind"),
        (
            tool("mpirun").args(["--nooversubscribe", "-H", "localhost:1", "-n", "2", "true"]).start(),
            "not-enough-slots",
        ),
        (mpirun(1).args(["--agent", "false", "-H", "a", "true"]).start(), "daemon-launch-failed"),
    ] {
        let outcome = explain().args(["--json", "-"]).input(job.wait().stderr).run();
        let ids =
            Vec::from_iter(outcome.stdout.lines().filter_map(|line| line.trim().strip_prefix("\"id\": ")));
        assert_eq!(ids, [format!("{id:?},")], "{}", outcome.transcript);
    }
}

#[test]
fn a_healthy_log_has_status_0() {
    assert_eq!(explain().arg("-").input("Hello from rank 0 of 2\n").run().healthy(), "No findings.\n");
}

#[test]
fn what_cannot_be_read_is_named_with_status_2() {
    let scratch = Scratch::default();
    explain().arg("absent.log").run().failed(2, &["absent.log", "No such file"]);
    explain().arg(scratch.path()).run().failed(2, &["directory"]);
    explain().arg(scratch.file("job.gz", b"\x1f\x8b\x08")).run().failed(2, &["job.gz", "compressed"]);
    explain().arg("--yaml").run().failed(2, &["--yaml"]);
    explain().run().failed(2, &["needs a file"]);
}
