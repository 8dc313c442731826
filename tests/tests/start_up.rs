//! What a large job costs its launcher, counted, and that the tree of daemons loses nothing.

use std::time::Duration;

use hawser_boot::Launcher;
use hawser_boot::wire::TICKET_VARIABLE;
use hawser_tests::{
    Abi, Cluster, Cut, Job, NETWORKS, Outcome, Scratch, Slurm, compile, compile_with, have, tool, wait_until,
};
use rustix::process::{Pid, Signal, kill_process};

const GROUP: &str = "start-up by host";

/// All the hosts are this machine.
fn across(scratch: &Scratch, hosts: usize, ranks_per_host: usize) -> Job {
    let hosts = Vec::from_iter((0..hosts).map(|host| format!("h{host}:{ranks_per_host}")));
    tool("mpirun").args(["--oversubscribe", "-H", &hosts.join(","), "--agent"]).arg(scratch.agent())
}

#[derive(Debug)]
struct Traffic {
    messages: usize,
    reports: usize,
    merged: usize,
    questions: usize,
}

/// Reads one line of `--display-traffic`.
#[track_caller]
fn traffic(outcome: &Outcome, part: &str) -> Traffic {
    let line = outcome.stderr.lines().find(|line| line.trim().starts_with(part)).expect(&outcome.transcript);
    println!("{line}");
    let numbers = Vec::from_iter(line.split([' ', '(']).filter_map(|word| word.parse().ok()));
    let [messages, _, reports, merged, questions] = numbers[..] else { panic!("{line}") };
    Traffic { messages, reports, merged, questions }
}

#[test]
fn what_mpirun_handles_at_start_up_on_64_hosts_does_not_grow_with_their_ranks() {
    const HOSTS: usize = 64;
    let scratch = Scratch::default();
    for ranks_per_host in [1, 4] {
        let job = across(&scratch, HOSTS, ranks_per_host).arg("--display-traffic");
        let outcome = job.arg(compile("launch/hello", Abi::Standard)).deadline(200).run();
        assert_eq!(outcome.succeeded().matches("on Hawser").count(), HOSTS * ranks_per_host);
        let counts = traffic(&outcome, "start-up");
        // A host greets mpirun with two messages. It reports once, or twice if its ranks come over a second apart.
        // A report that is late on a busy machine is sent again.
        assert!(counts.reports <= 3 * HOSTS && counts.questions == 0, "{counts:?}");
        assert!(counts.messages - 2 * HOSTS < HOSTS && counts.merged >= HOSTS / 2, "{counts:?}");
    }
}

#[test]
fn addresses_are_fetched_a_host_at_a_time_and_kept_on_the_way() {
    const HOSTS: usize = 12;
    if std::env::var_os(TICKET_VARIABLE).is_none() {
        let (scratch, thread) = (Scratch::default(), std::thread::current());
        let job = across(&scratch, HOSTS, 4).env("HAWSER_FAN_OUT", "2").arg("--display-traffic");
        let job = job.arg(std::env::current_exe().unwrap()).args(["--exact", thread.name().unwrap()]);
        let outcome = job.run();
        assert_eq!(outcome.succeeded().matches("1 passed").count(), HOSTS * 4);
        // Each of mpirun's two children asks for each host. Without the tree, each host would.
        let counts = traffic(&outcome, "whole job");
        return assert!(counts.questions <= HOSTS * (HOSTS - 1) / 2, "{counts:?}");
    }
    let launcher = Launcher::connect().unwrap();
    launcher.put("address", &launcher.rank().to_le_bytes()).unwrap();
    launcher.fence().unwrap();
    (0..launcher.size())
        .for_each(|rank| assert_eq!(launcher.get(rank, "address").unwrap(), rank.to_le_bytes()));
    launcher.finalize().unwrap();
}

#[test]
fn sessions_on_several_hosts_find_each_other_without_a_fence() {
    let run = |how| {
        let scratch = Scratch::default();
        let job =
            across(&scratch, 3, 1).env("HAWSER_FAN_OUT", "1").arg(compile("engine/latecomer", Abi::Standard));
        job.arg(scratch.path().join("result")).arg(how).run()
    };
    ["late", "never", "world"].into_iter().for_each(|how| assert_eq!(run(how).healthy(), "passed\n"));
    run("needed").failed(1, &["rank 0", "exited without calling MPI_Init"]);
}

#[test]
fn a_rank_that_exits_before_init_is_named_while_its_neighbours_are_still_outside_mpi() {
    let (scratch, script) =
        (Scratch::default(), r#"case $PMI_RANK in 2) exec "$0";; 4) exit;; *) exec sleep 100;; esac"#);
    let job = across(&scratch, 3, 2).env("HAWSER_FAN_OUT", "1").args(["sh", "-c", script]);
    let outcome = job.arg(compile("launch/hello", Abi::Standard)).run();
    outcome.failed(1, &["rank 4 on h2", "exited without calling MPI_Init"]);
}

/// The last host's rank prints numbers until the file `stop` exists, and then ends with `last_words`.
fn counting(job: Job, scratch: &Scratch, last_words: &str) -> Job {
    let script = format!(
        r#"echo "ready $PMI_RANK $PPID"; [ $((PMI_RANK + 1)) = $PMI_SIZE ] || exit 0
        until [ -e "$0/stop" ]; do seq $((n + 1)) $((n += 10)); sleep 0.02; done; echo $n >"$0/count"; {last_words}"#
    );
    job.env("HAWSER_FAN_OUT", "1").args(["--display-traffic", "bash", "-c", &script]).arg(scratch.path())
}

#[track_caller]
fn expect_more_numbers(job: &hawser_tests::Running) {
    let so_far = job.stdout().lines().count();
    assert!(
        wait_until(Duration::from_secs(30), || job.stdout().lines().count() > so_far + 100),
        "it is held up"
    );
}

#[track_caller]
fn expect_every_number(outcome: &Outcome, scratch: &Scratch) {
    let count = std::fs::read_to_string(scratch.path().join("count")).unwrap().trim().parse().unwrap();
    let numbers = outcome.stdout.lines().filter(|line| !line.starts_with("ready"));
    assert!(numbers.map(|line| line.parse().ok()).eq((1..=count).map(Some::<u32>)), "{}", outcome.transcript);
    assert!(traffic(outcome, "whole job").merged > 0, "{}", outcome.transcript);
}

#[test]
fn output_passes_a_daemon_in_the_tree_that_is_stopped() {
    let scratch = Scratch::default();
    let mut job = counting(across(&scratch, 4, 1), &scratch, "exit 3").start();
    job.expect("ready", 4);
    let daemon =
        job.stdout().lines().find_map(|line| Pid::from_raw(line.strip_prefix("ready 1 ")?.parse().ok()?));
    for signal in [Signal::STOP, Signal::CONT] {
        expect_more_numbers(&job);
        kill_process(daemon.unwrap(), signal).unwrap();
    }
    scratch.file("stop", "");
    let outcome = job.wait();
    assert!(outcome.status == 3 && outcome.stderr.contains("rank 3 on h3"), "{}", outcome.transcript);
    expect_every_number(&outcome, &scratch);
}

#[test]
fn output_passes_a_host_in_the_tree_that_is_cut_off() {
    let Some(cluster) = Cluster::new(GROUP, 3) else { return };
    let scratch = Scratch::default();
    let mut job = counting(cluster.mpirun(1), &scratch, "").start();
    job.expect("ready", 3);
    expect_more_numbers(&job);
    NETWORKS.iter().for_each(|network| cluster.cut(1, network, Cut::Silent));
    expect_more_numbers(&job);
    NETWORKS.iter().for_each(|network| cluster.heal(1, network));
    scratch.file("stop", "");
    let outcome = job.wait_for_all();
    outcome.succeeded();
    expect_every_number(&outcome, &scratch);
}

#[test]
fn under_pmix_a_rank_makes_the_same_calls_at_any_size_and_maps_its_segment_before_the_fence() {
    let Some(slurm) = Slurm::start(GROUP, 3) else { return };
    let counter =
        compile_with("launch/pmix_counter", Abi::Standard, &["-shared", "-fPIC", "-Wl,--as-needed"]);
    let counts = |job: Job| {
        let outcome = job
            .env("HAWSER_PMIX", &counter)
            .arg(compile("launch/hello", Abi::Standard))
            .start()
            .wait_for_all();
        let lines = outcome.sorted_lines().into_iter().filter(|line| line.contains("calls"));
        lines.map(String::from).collect::<Vec<_>>()
    };
    let usual = "9 calls, mapped";
    for (shape, ranks) in [("-N1", 2), ("-N2", 4), ("-N3", 8), ("-N3 -m cyclic", 7)] {
        let srun = slurm.on(0, "srun").args(["-Q", "--mpi=pmix", "-n", &ranks.to_string()]);
        assert_eq!(counts(srun.args(shape.split(' '))), vec![usual; ranks], "{shape}");
    }
    if have(GROUP, &["mpirun.openmpi"]) {
        // It passes the command as several words.
        let scratch = Scratch::default();
        let agent =
            scratch.script("rsh_agent", &format!("exec {:?} \"$1\" \"${{*:2}}\"", slurm.cluster.agent()));
        let job =
            slurm.cluster.on(0, "mpirun.openmpi").args(["--allow-run-as-root", "-q", "--bind-to", "none"]);
        let job =
            job.args(["-H", "node0:3,node1:3", "-x", "HAWSER_PMIX", "--mca", "plm_rsh_agent"]).arg(agent);
        // One rank on each host asks for the list of hosts, and for the ranks of each.
        assert_eq!(counts(job), [&["12 calls, mapped"; 2][..], &[usual; 4]].concat());
    }
}

#[test]
fn daemons_that_srun_starts_form_a_tree_too() {
    let Some(slurm) = Slurm::start(GROUP, 3) else { return };
    let job =
        slurm.shell(r#"exec salloc -Q -N3 -n6 mpirun --display-traffic "$1""#).env("HAWSER_FAN_OUT", "1");
    let outcome = job.arg(compile("launch/hello", Abi::Standard)).start().wait_for_all();
    assert_eq!(outcome.succeeded().matches(" of 6, sum 15, on Hawser").count(), 6);
    assert!(traffic(&outcome, "whole job").merged > 0, "{}", outcome.transcript);
}
