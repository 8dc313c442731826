//! What a site's tools get: the log of link events, `hawser events`, and the MPIR interface.

use std::os::unix::net::UnixDatagram;
use std::time::Duration;

use hawser_tests::{
    Abi, Cluster, Cut, Job, Running, Scratch, compile, have, mpirun, prefix, tool, wait_until,
};
use serde_json::Value;

const GROUP: &str = "the site's tools";

/// Runs a job of two ranks on each of two hosts, cuts its first link, and ends it once `is_logged`.
fn outlive_a_cut(cluster: &Cluster, log: &str, mut is_logged: impl FnMut(&Running) -> bool) -> String {
    let scratch = Scratch::default();
    let job = cluster.mpirun(2).env("HAWSER_EVENT_LOG", log).env("HAWSER_DEVICES", "data0,data1");
    let job = job.args(["sh", "-c", "exec \"$0\" 100 stop 0 2>&1"]).arg(compile("soak", Abi::Standard));
    let mut job = job.directory(scratch.path()).deadline(120).start();
    job.expect("connected", 1);
    cluster.cut(1, "data0", Cut::Down);
    job.expect("traffic moved to data1", 1);
    assert!(wait_until(Duration::from_secs(60), || is_logged(&job)), "{}", job.stdout());
    scratch.file("stop", "");
    job.wait().succeeded().into()
}

fn events() -> Job {
    tool("hawser").arg("events")
}

#[test]
fn a_cut_is_logged_to_a_folder_with_its_time_and_ranked() {
    let Some(cluster) = Cluster::new(GROUP, 2) else { return };
    let (folder, today) = (Scratch::default(), || Job::new("date").args(["-u", "+%FT"]).run().stdout);
    let (log, days) = (folder.path().to_str().unwrap(), today());
    let output = outlive_a_cut(&cluster, log, |_| events().arg(log).run().stdout.contains("data0"));
    let days = days + &today();
    assert!(days.lines().any(|day| output.contains(&format!("in the background. [{day}"))), "{output}");

    let ranked = events().env("HAWSER_EVENT_LOG", log).args(["--json", "--since", "1h"]).run();
    let ranked: Value = serde_json::from_str(ranked.healthy()).unwrap();
    let port = ranked["ports"].as_array().unwrap().iter().find(|port| port["port"] == "data0 (TCP)").unwrap();
    assert!(port["jobs"] == 1 && port["far_hosts"] == 1, "{ranked}");
    assert_eq!(ranked["hosts"].as_array().unwrap().len(), 2);
    let line = format!("hawser_port_fault_jobs{{host={},port=\"data0 (TCP)\"}} 1\n", port["host"]);
    assert!(events().args(["--prometheus", log]).run().healthy().contains(&line));
}

#[test]
fn a_cut_is_logged_to_a_syslog_socket() {
    let Some(cluster) = Cluster::new(GROUP, 2) else { return };
    // Not among the build's files, since a socket's path must be short.
    let folder = tempfile::tempdir().unwrap();
    let (path, mut line) = (folder.path().join("log"), vec![0; 4096]);
    let socket = UnixDatagram::bind(&path).unwrap();
    socket.set_nonblocking(true).unwrap();
    let log = format!("syslog:{}", path.display());
    outlive_a_cut(&cluster, &log, |_| socket.recv(&mut line).map(|length| line.truncate(length)).is_ok());
    assert!(line.starts_with(b"<12>hawser["));
    assert!(events().arg("-").input(line).run().healthy().contains(" data0 (TCP) "));
}

#[test]
fn a_log_that_cannot_be_written_is_named_and_the_job_goes_on() {
    let Some(cluster) = Cluster::new(GROUP, 2) else { return };
    outlive_a_cut(&cluster, "/absent", |job| job.stdout().contains("cannot log link events to \"/absent\""));
}

#[test]
fn a_healthy_job_logs_nothing_and_bad_input_is_named() {
    let folder = Scratch::default();
    let job = |log| mpirun(2).env("HAWSER_EVENT_LOG", log).arg(compile("launch/hello", Abi::Standard)).run();
    job(folder.path()).healthy();
    assert_eq!(folder.path().read_dir().unwrap().count(), 0);
    assert_eq!(events().arg(folder.path()).run().healthy(), "No link faults.\n");
    job("logs".as_ref()).failed(1, &["HAWSER_EVENT_LOG", "absolute path"]);
    events().run().failed(2, &["names no folder"]);
    events().arg("/absent").run().failed(2, &["/absent", "No such file"]);
    events().args(["--since", "lately", "-"]).run().failed(2, &["--since", "lately"]);
}

#[test]
fn a_debugger_gets_every_rank_from_mpir_while_they_wait_in_mpi_init() {
    if !have(GROUP, &["gdb"]) {
        return;
    }
    let (scratch, program) = (Scratch::default(), compile("launch/hello", Abi::Standard));
    let commands = r#"
        break MPIR_Breakpoint
        starti
        set language c
        set *(int *)&MPIR_being_debugged = 1
        continue
        set language c
        printf "state %d of %d\n", MPIR_debug_state, MPIR_proctable_size
        printf "runs %s\n", MPIR_proctable[2].executable_name
        eval "shell tr '\\0' '\\n' </proc/%d/environ | grep -x OMPI_COMM_WORLD_RANK=2", MPIR_proctable[2].pid
        eval "shell gdb -nx -batch -p %d -ex bt 2>&1", MPIR_proctable[2].pid
        continue
    "#;
    let gdb = Job::new("gdb").args(["-nx", "-batch", "-x"]).arg(scratch.file("commands", commands));
    let gdb = gdb.arg("--args").arg(prefix().join("bin/mpirun")).args(["--oversubscribe", "-n", "3"]);
    let outcome = gdb.arg(&program).deadline(180).run();
    let mut rest = outcome.succeeded();
    let runs = format!("runs {}", program.display());
    for words in
        ["state 1 of 3", &runs, "OMPI_COMM_WORLD_RANK=2", "MPI_Init", "2 of 3, sum 3", "exited normally"]
    {
        rest =
            rest.split_once(words).unwrap_or_else(|| panic!("{words:?} is not in {}", outcome.transcript)).1;
    }
}
