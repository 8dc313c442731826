//! `mpirun` on one host, with programs that know nothing of MPI.

use std::io::Write;
use std::time::Duration;

use hawser_tests::{Job, Scratch, mpirun, prefix, tool, wait_until};
use rustix::process::Signal;

fn shell(ranks: u32, script: &str) -> Job {
    mpirun(ranks).args(["bash", "-c", script])
}

/// A command line as the user would type it, with our `mpirun` first on the path.
fn typed(line: &str) -> Job {
    Job::new("bash")
        .arg("-c")
        .arg(format!("PATH=$0:$PATH; set -o pipefail; {line}"))
        .arg(prefix().join("bin"))
}

fn cpus() -> usize {
    std::thread::available_parallelism().unwrap().get()
}

#[test]
fn hostname_just_works() {
    let name = Job::new("hostname").run().stdout;
    assert_eq!(tool("mpiexec").args(["-np", "1", "--allow-run-as-root", "hostname"]).run().healthy(), name);
    let filled = tool("mpirun").arg("hostname").run().sorted_lines().len();
    assert!((1..=cpus()).contains(&filled), "{filled} ranks on {} CPUs", cpus());
}

#[test]
fn ranks_get_their_place_variables_and_arguments_unchanged() {
    let script = r#"echo "$OMPI_COMM_WORLD_RANK/$OMPI_COMM_WORLD_SIZE $OMPI_COMM_WORLD_LOCAL_RANK [$A] [$OMPI_MCA_k] [$0] [$1]""#;
    let first = ["-x", "A=x y", "--mca", "k", "v", "bash", "-c", script, "-n", "$(true) '*'"];
    let outcome = mpirun(2).args(first).args([":", "-n", "1", "-x", "A=z", "bash", "-c", script, ""]).run();
    let lines =
        ["0/3 0 [x y] [v] [-n] [$(true) '*']", "1/3 1 [x y] [v] [-n] [$(true) '*']", "2/3 2 [z] [v] [] []"];
    assert_eq!(outcome.sorted_lines(), lines);
}

#[test]
fn ranks_get_hydras_variables_too() {
    let script = "echo $PMI_RANK/$PMI_SIZE $MPI_LOCALRANKID/$MPI_LOCALNRANKS $OMPI_MCA_orte_app_num";
    let scratch = Scratch::default();
    let job = mpirun(3).args(["-H", "a:2,b", "--agent"]).arg(scratch.agent()).env("PMI_RANK", "9");
    assert_eq!(job.args(["sh", "-c", script]).run().sorted_lines(), ["0/3 0/2 0", "1/3 1/2 0", "2/3 0/1 0"]);
}

#[test]
fn a_program_is_found_in_the_working_directory() {
    let scratch = Scratch::default();
    scratch.script("here", "pwd");
    let expected = format!("{}\n", scratch.path().display());
    assert_eq!(mpirun(1).arg("here").directory(scratch.path()).run().healthy(), expected);
    assert_eq!(mpirun(1).arg("-wdir").arg(scratch.path()).arg("./here").run().healthy(), expected);
}

#[test]
fn what_cannot_start_is_named_once() {
    let scratch = Scratch::default();
    mpirun(3).arg("no-such-program").run().failed(127, &["rank 0", "no-such-program", "No such file"]);
    mpirun(3).arg(scratch.file("data", "")).run().failed(126, &["data", "Permission denied"]);
    mpirun(3).args(["-wdir", "/no/such/folder", "true"]).run().failed(1, &["/no/such/folder"]);
    mpirun(3).args(["--hostfile", "/no/such/file", "true"]).run().failed(1, &["/no/such/file"]);
    mpirun(3).run().failed(1, &["no program"]);
}

#[test]
fn a_bad_setting_stops_the_job_before_any_rank_starts() {
    for job in [mpirun(2).env("HAWSER_TRANSPORTS", "ib"), mpirun(2).args(["-x", "HAWSER_TRANSPORTS=ib"])] {
        let outcome = job.args(["echo", "started"]).run();
        outcome.failed(1, &["HAWSER_TRANSPORTS", "\"ib\""]);
        assert_eq!(outcome.stdout, "");
    }
}

#[test]
fn more_ranks_than_cpus_cost_one_line_of_notice() {
    let ranks = cpus() + 1;
    let outcome = tool("mpirun").args(["-n", &ranks.to_string(), "echo"]).run();
    assert_eq!(outcome.succeeded().lines().count(), ranks);
    assert_eq!(outcome.stderr.lines().count(), 1, "{}", outcome.transcript);
    assert!(outcome.stderr.contains("--oversubscribe"), "{}", outcome.transcript);
}

#[test]
fn ranks_are_bound_apart_unless_told_otherwise() {
    let mask = ["grep", "Cpus_allowed_list", "/proc/self/status"];
    let ours = Job::new(mask[0]).args(&mask[1..]).run().stdout;
    let outcome = tool("mpirun").args(mask).run();
    assert!(outcome.sorted_lines().windows(2).all(|pair| pair[0] != pair[1]), "{}", outcome.transcript);
    assert_eq!(mpirun(1).args(mask).run().healthy(), ours, "one rank's share is everything");
    assert_eq!(mpirun(2).args(["--bind-to", "none"]).args(mask).run().healthy(), ours.repeat(2));
    assert_eq!(
        mpirun(1).args(["--bind-to", "hwthread", "nproc"]).env("OMP_NUM_THREADS", "").run().healthy(),
        "1\n"
    );
}

#[test]
fn lines_written_in_pieces_arrive_whole_and_in_order() {
    let script = r#"r=$OMPI_COMM_WORLD_RANK; for i in $(seq 300); do printf "$r "; printf "%0${i}d" 0; echo " $i"; done; echo "e$r" >&2"#;
    let outcome = shell(4, script).run();
    for rank in 0..4 {
        let lines: Vec<&str> =
            outcome.succeeded().lines().filter(|line| line.starts_with(&format!("{rank} "))).collect();
        assert_eq!(lines, (1..=300).map(|i| format!("{rank} {} {i}", "0".repeat(i))).collect::<Vec<_>>());
    }
    assert_eq!((outcome.stdout.lines().count(), outcome.stderr.len()), (1200, 12));
}

#[test]
fn every_byte_passes_from_input_to_a_slow_reader() {
    let scratch = Scratch::default();
    scratch.file(
        "data",
        (0..3_000_000u32).map(|i| (i.wrapping_mul(2654435761) >> 24) as u8).collect::<Vec<_>>(),
    );
    typed("mpirun --oversubscribe -n 3 cat <data | (sleep 0.5; cmp - data)")
        .directory(scratch.path())
        .run()
        .healthy();
}

#[test]
fn output_takes_tags_and_times_merges_and_goes_to_files() {
    const BOTH: [&str; 3] = ["sh", "-c", "echo out; echo err >&2"];
    let tagged = mpirun(2).arg("--tag-output").args(BOTH).run();
    assert!(
        tagged.succeeded().contains("[1,1]<stdout>:out\n") && tagged.stderr.contains("[1,0]<stderr>:err\n")
    );
    assert_eq!(
        mpirun(1).args(["-l", "--merge-stderr-to-stdout"]).args(BOTH).run().healthy(),
        "[0] out\n[0] err\n"
    );
    let timed = mpirun(1).args(["--timestamp-output", "date", "+%Y"]).run();
    let (time, year) = timed.healthy().trim().split_once("<stdout>:").unwrap();
    assert!(time.ends_with(year) && time.matches(':').count() == 2, "{time}");

    let scratch = Scratch::default();
    let stored = |file| std::fs::read_to_string(scratch.path().join(file)).unwrap();
    for _ in 0..2 {
        let outcome =
            mpirun(2).args(["--output-filename", "logs"]).args(BOTH).directory(scratch.path()).run();
        assert_eq!(
            [outcome.succeeded(), &stored("logs/1/rank.1/stdout"), &stored("logs/1/rank.0/stderr")],
            ["out\nout\n", "out\n", "err\n"]
        );
    }
    assert_eq!(
        mpirun(1).args(["--output", "file=log:nocopy"]).args(BOTH).directory(scratch.path()).run().healthy(),
        ""
    );
    assert_eq!(stored("log.0.err"), "err\n");
    mpirun(1)
        .args(["--output-filename", "/dev/null/logs"])
        .args(BOTH)
        .run()
        .failed(1, &["cannot write", "/dev/null/logs"]);
}

#[test]
fn input_goes_to_the_ranks_that_the_user_names() {
    let counts = |who| {
        let job = mpirun(2).args(["--stdin", who, "sh", "-c", "echo $OMPI_COMM_WORLD_RANK $(wc -c)"]);
        job.input(vec![b'x'; 300_000]).run().sorted_lines().join(",")
    };
    assert_eq!(["1", "all", "none"].map(counts), ["0 0,1 300000", "0 300000,1 300000", "0 0,1 0"]);
    mpirun(2).args(["--stdin", "2", "true"]).run().failed(1, &["--stdin names rank 2"]);
}

#[test]
fn the_bindings_that_are_reported_are_those_that_ranks_get() {
    let outcome = mpirun(1)
        .args(["--map-by", "core", "--report-bindings", "grep", "Cpus_allowed_list", "/proc/self/status"])
        .run();
    let cpus = outcome.succeeded().split_whitespace().last().unwrap();
    outcome.failed(0, &["rank 0 on ", &format!(" is bound to CPUs {cpus}\n")]);
}

#[test]
fn mpirun_reports_its_process_id_before_the_ranks_start() {
    let scratch = Scratch::default();
    for line in [&["--report-pid", "-", "true"][..], &["--report-pid", "id", "cat", "id"]] {
        let mut job = mpirun(1).args(line).directory(scratch.path()).start();
        assert_eq!(job.wait().healthy(), format!("{}\n", job.pid()));
    }
    mpirun(1)
        .args(["--report-pid", "/dev/null/id", "true"])
        .run()
        .failed(1, &["--report-pid", "/dev/null/id"]);
    mpirun(1).args(["--display-devel-map", "true"]).run().failed(0, &["rank 0 on "]);
}

#[test]
fn a_prompt_shows_before_its_answer_is_typed() {
    let (reader, mut writer) = std::io::pipe().unwrap();
    let mut job = shell(1, r#"printf 'name? '; read -r name; echo "hello $name""#).stdin(reader).start();
    job.expect("name? ", 1);
    writer.write_all(b"you\n").unwrap();
    assert_eq!(job.wait().healthy(), "name? hello you\n");
}

#[test]
fn a_reader_that_has_seen_enough_ends_the_job_quietly() {
    let outcome = typed("mpirun --oversubscribe -n 2 yes | head -n 2").run();
    assert_eq!(
        (outcome.status, outcome.survivors, &*outcome.stdout, &*outcome.stderr),
        (141, 0, "y\ny\n", "")
    );
}

#[test]
fn output_that_cannot_be_written_is_reported_and_the_job_runs_on() {
    let outcome = typed("mpirun -n 1 sh -c 'echo a; sleep 0.2; echo finished >&2' >/dev/full").run();
    outcome.failed(1, &["No space left"]);
    assert!(outcome.stderr.contains("finished"));
}

#[test]
fn a_stalled_reader_does_not_delay_the_end_of_the_ranks() {
    let scratch = Scratch::default();
    scratch
        .script("rank", "[ $OMPI_COMM_WORLD_RANK = 1 ] && sleep 0.3 && exit 3\ntrap 'touch ended' EXIT; yes");
    let line = "mpirun --oversubscribe -n 2 rank | (until [ -e ended ]; do sleep 0.05; done; cat >/dev/null)";
    typed(line).directory(scratch.path()).run().failed(3, &["rank 1"]);
}

#[test]
fn user_signals_reach_the_ranks_and_a_terminating_one_lets_them_finish() {
    let script = "trap 'echo usr1' USR1; trap 'echo alarm' ALRM; trap 'sleep 0.2; echo saved; exit' TERM; sleep 60 & echo ready; while :; do wait; done";
    let mut job = shell(2, script).start();
    job.expect("ready", 2);
    job.signal(Signal::USR1);
    job.expect("usr1", 2);
    job.signal(Signal::ALARM);
    job.expect("alarm", 2);
    job.signal(Signal::TERM);
    let outcome = job.wait();
    outcome.failed(143, &["SIGTERM"]);
    assert_eq!(outcome.stdout.matches("saved").count(), 2);
}

#[test]
fn an_interrupt_ends_even_ranks_that_ignore_it() {
    let mut job = shell(2, "trap '' INT TERM; echo ready; sleep 60").deadline(20).start();
    job.expect("ready", 2);
    job.signal(Signal::INT);
    job.wait().failed(130, &["SIGINT"]);
}

#[test]
fn suspending_mpirun_suspends_the_ranks() {
    let job = shell(1, "echo $$; exec sleep 60").start();
    job.expect("\n", 1);
    let is_stopped =
        |pid: &str| std::fs::read_to_string(format!("/proc/{pid}/stat")).unwrap().contains(") T ");
    let both = [job.stdout().trim().to_owned(), job.pid().to_string()];
    for (signal, stopped) in [(Signal::TSTP, true), (Signal::CONT, false)] {
        job.signal(signal);
        assert!(
            wait_until(Duration::from_secs(10), || both.iter().all(|pid| is_stopped(pid) == stopped)),
            "{signal:?}"
        );
    }
}

#[test]
fn the_commands_describe_themselves() {
    assert!(tool("mpirun").arg("--help").run().healthy().contains("--hostfile"));
    let version = tool("mpirun").arg("--version").run();
    assert!(
        version.healthy().starts_with("mpirun (Hawser) ") && version.stdout.contains("options of Open MPI")
    );
    assert!(tool("ompi_info").args(["--parsable", "--all"]).run().healthy().starts_with("package:Hawser "));
    assert!(tool("hawser").arg("--version").run().healthy().starts_with("Hawser "));
    assert!(
        tool("hawser").arg("info").env("HAWSER_REPORT", "on").run().healthy().contains("HAWSER_REPORT=on")
    );
    for command in ["devices", "doctor", "perf", "env", "explain", "inspect", "info", "setup"] {
        let help = tool("hawser").args([command, "--help"]).run();
        assert!(help.healthy().contains(&format!("hawser {command} ")), "{}", help.transcript);
    }
    tool("hawser").arg("dance").run().failed(1, &["dance", "--help"]);
}

#[test]
fn the_manual_lists_every_setting() {
    let manual = std::fs::read_to_string(hawser_tests::repository().join("docs/settings.md")).unwrap();
    let table = tool("hawser").args(["manual", "settings.md"]).run();
    assert_eq!(table.healthy().matches("| `HAWSER_").count(), hawser_boot::SETTINGS.len());
    assert!(manual.contains(&table.stdout), "docs/settings.md is stale: run make settings-page");
}
