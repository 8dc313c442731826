//! What people do to their ranks every day: debuggers, checkers, signals and containers.

use std::path::PathBuf;

use hawser_tests::{Abi, Job, Scratch, cannot_run, compile, compile_with, have, mpirun, prefix, tool};
use rustix::process::Signal;

const TWO_RANKS: [&str; 2] = ["0 of 2, sum 1, on Hawser", "1 of 2, sum 1, on Hawser"];

fn hello() -> PathBuf {
    compile("launch/hello", Abi::Standard)
}

#[test]
fn ranks_run_under_gdb_and_a_crash_stops_there() {
    if have("ranks under gdb", &["gdb"]) {
        let gdb = |job: Job| {
            job.args([
                "gdb",
                "-q",
                "-nx",
                "-batch",
                "-ex",
                "run",
                "-ex",
                "thread apply all backtrace",
                "--args",
            ])
        };
        let outcome = gdb(mpirun(2)).arg(compile("launch/hello", Abi::OpenMpi)).run();
        assert!(TWO_RANKS.iter().all(|line| outcome.stdout.contains(line)), "{}", outcome.transcript);
        assert!(
            !outcome.stdout.contains("received signal") && !outcome.stderr.contains("hawser"),
            "{}",
            outcome.transcript
        );
        let crash = gdb(mpirun(1)).arg(compile("launch/mishap", Abi::Standard)).arg("crash").run();
        assert!(
            crash.stdout.contains("received signal SIGSEGV") && crash.stdout.contains(" in main "),
            "{}",
            crash.transcript
        );
    }
}

#[test]
fn valgrind_has_nothing_to_report() {
    if have("ranks under valgrind", &["valgrind"]) {
        for (abi, transport) in [(Abi::Standard, "shm"), (Abi::OpenMpi, "tcp")] {
            let job = mpirun(2).args(["valgrind", "-q", "--leak-check=full", "--error-exitcode=9"]);
            let job = job.arg(compile("engine/ring", abi)).env("HAWSER_TRANSPORTS", transport);
            job.deadline(200).run().healthy();
        }
    }
}

#[test]
fn the_sanitizers_have_nothing_to_report() {
    for sanitizer in ["-fsanitize=address,undefined", "-fsanitize=thread"] {
        for transport in ["shm", "tcp"] {
            // Older thread sanitizers cannot cope with the kernel's newer address randomisation.
            let job =
                mpirun(2).args(["setarch", "-R"]).arg(compile_with("soak", Abi::Standard, &[sanitizer]));
            assert!(
                job.arg("0").env("HAWSER_TRANSPORTS", transport).run().healthy().contains("checked 2 rounds")
            );
        }
    }
}

#[test]
fn a_rank_that_crashes_dumps_core() {
    if std::fs::read_to_string("/proc/sys/kernel/core_pattern").unwrap().contains(['|', '/']) {
        return cannot_run("core files", "this kernel does not write them to the working directory");
    }
    let scratch = Scratch::default();
    let job = Job::new("prlimit").arg("--core=unlimited").arg(prefix().join("bin/mpirun")).args([
        "--oversubscribe",
        "-n",
        "2",
    ]);
    let outcome =
        job.arg(compile("launch/mishap", Abi::Standard)).arg("dump").directory(scratch.path()).run();
    outcome.failed(139, &["rank 1", "SIGSEGV"]);
    assert_eq!(std::fs::read_dir(scratch.path()).unwrap().count(), 1);
}

#[test]
fn user_signals_never_end_a_job_even_when_every_process_gets_them() {
    let scratch = Scratch::default();
    let mut plain = mpirun(1)
        .args(["perl", "-le", "$| = 1; print 'ready'; select undef, undef, undef, 0.02 until -e 'stop'"])
        .directory(scratch.path())
        .start();
    let mut job =
        mpirun(2).arg(compile("soak", Abi::Standard)).args(["50", "stop"]).directory(scratch.path()).start();
    plain.expect("ready", 1);
    job.expect("connected", 1);
    for signal in [Signal::USR1, Signal::USR2] {
        plain.signal(signal);
        job.processes().into_iter().for_each(|pid| _ = rustix::process::kill_process(pid, signal));
    }
    std::thread::sleep(std::time::Duration::from_millis(300));
    scratch.file("stop", "");
    plain.wait().healthy();
    job.wait().healthy();
}

#[test]
fn sigterm_leaves_as_long_for_a_checkpoint_as_the_user_sets() {
    let start = |grace| {
        let script = "trap 'sleep 3.5; echo saved; exit' TERM; sleep 60 & echo ready; wait";
        let job = mpirun(2).args(["bash", "-c", script]).env("HAWSER_GRACE", grace).start();
        job.expect("ready", 2);
        job.signal(Signal::TERM);
        job
    };
    for (mut job, saved) in [(start("1"), 0), (start("30"), 2)] {
        let outcome = job.wait();
        outcome.failed(143, &["SIGTERM"]);
        assert_eq!(outcome.stdout.matches("saved").count(), saved);
    }
}

#[test]
fn ranks_in_containers_need_only_the_tree_and_still_share_memory() {
    if Job::new("unshare").args(["--user", "--mount", "true"]).run().status != 0 {
        return cannot_run("ranks in containers", "they need user namespaces");
    }
    // The image has the host's system folders and nothing else: not its /dev/shm or /tmp.
    let scratch = Scratch::default();
    let container = scratch.script(
        "container",
        r#"set -e; mount -t tmpfs image image; cd image
        mkdir -p usr etc proc dev ".$1"; cp -P /bin /lib* .; cp "$2" program
        for folder in /usr /etc /proc /dev "$1"; do mount --rbind "$folder" ".$folder"; done
        mount -t tmpfs shm dev/shm; exec chroot . /program"#,
    );
    std::fs::create_dir(scratch.path().join("image")).unwrap();
    for abi in Abi::available() {
        let job = mpirun(2).args(["unshare", "--map-root-user", "--mount"]).arg(&container).arg(prefix());
        let outcome =
            job.arg(compile("launch/hello", abi)).env("HAWSER_REPORT", "1").directory(scratch.path()).run();
        assert!(TWO_RANKS.iter().all(|line| outcome.succeeded().contains(line)), "{}", outcome.transcript);
        assert!(
            outcome.stderr.contains("shm: ") && !outcome.stderr.contains("tcp"),
            "{}",
            outcome.transcript
        );
    }
}

#[test]
fn a_low_soft_limit_on_open_files_is_raised_as_needed() {
    let job = Job::new("prlimit").arg("--nofile=10:").arg(prefix().join("bin/mpirun")).args([
        "--oversubscribe",
        "-n",
        "24",
    ]);
    job.arg(hello()).env("HAWSER_TRANSPORTS", "tcp").run().healthy();
    let limit = Job::new("prlimit").arg("--nofile=10:").arg(prefix().join("bin/mpirun")).args([
        "-n",
        "1",
        "sh",
        "-c",
        "ulimit -n",
    ]);
    assert_eq!(limit.run().healthy(), "10\n");
}

#[test]
fn settings_show_their_source_and_a_misspelt_one_gets_a_suggestion() {
    let scratch = Scratch::default();
    let site = scratch.file("site.conf", "HAWSER_TCP_PORTS = 5000-5009\r\n");
    let outcome = tool("hawser").arg("info").env("HAWSER_SITE_FILE", &site).env("UCX_IB_SL", "3").run();
    for words in [
        &format!("HAWSER_TCP_PORTS=5000-5009 (from HAWSER_TCP_PORTS in {}", site.display()),
        "HAWSER_SERVICE_LEVEL=3 (from UCX_IB_SL in the environment",
        "HAWSER_GRACE=auto (the default)",
    ] {
        assert!(outcome.healthy().contains(words), "{}", outcome.transcript);
    }
    for job in [mpirun(2).arg(hello()), Job::new(hello())] {
        let outcome = job.env("HAWSER_REPROT", "1").run();
        outcome.failed(0, &["HAWSER_REPROT", "did you mean HAWSER_REPORT?"]);
    }
}
