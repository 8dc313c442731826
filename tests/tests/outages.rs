//! The launcher outlives its ssh connections and the network under them. Hosts are network namespaces.

use std::io::Write;
use std::thread::sleep;
use std::time::{Duration, Instant};

use hawser_tests::{
    Abi, Cluster, Cut, Job, NETWORKS, Outcome, Running, Scratch, compile, have, prefix, wait_until,
};
use rustix::process::{Pid, Signal, kill_process};

const GROUP: &str = "the launcher under network faults";
const PROMISED: Duration = Duration::from_secs(5);
/// What each end dials: a spare on each network, and a lifeline.
const DIALLED: usize = NETWORKS.len() + 1;
const DEADLINE: Duration = Duration::from_secs(30);
/// Longer than it takes to give up on a silent host, with `HAWSER_PATIENCE=1`.
const BEYOND_PATIENCE: Duration = Duration::from_secs(8);
const PRELUDE: &str =
    r#"go() { until [ -e "$0/go" ]; do sleep 0.02; done; }; echo "ready $(hostname) $PPID""#;

/// Runs `script` as one rank on each host. Its `go` waits for [`go`], and `$0` is a folder.
fn shell(cluster: &Cluster, scratch: &Scratch, script: &str) -> Job {
    cluster.mpirun(1).args(["bash", "-c", &format!("{PRELUDE}\n{script}")]).arg(scratch.path())
}

fn go(scratch: &Scratch) {
    scratch.file("go", "");
}

/// How many TCP connections `mpirun` has to other hosts.
fn spares(cluster: &Cluster) -> usize {
    let sockets = cluster.on(0, "ss").args(["-Htnp", "state", "established"]).run();
    sockets.healthy().lines().filter(|line| line.contains("\"mpirun\"") && line.contains("10.77.")).count()
}

/// How many of a program's connections on `host` hold bytes that it has not read.
fn with_unread_bytes(cluster: &Cluster, host: usize, program: &str) -> usize {
    let sockets = cluster.on(host, "ss").args(["-Htnp", "state", "established"]).run();
    let is_unread = |line: &&str| line.contains(&format!("\"{program}")) && !line.starts_with("0 ");
    sockets.healthy().lines().filter(is_unread).count()
}

/// Starts a job on two hosts, and waits until its ranks run and it has that many spare connections.
#[track_caller]
fn start_with(cluster: &Cluster, job: Job, connections: usize) -> Running {
    let job = job.start();
    job.expect("ready", 2);
    assert!(wait_until(DEADLINE, || spares(cluster) == connections), "{}", job.stderr());
    job
}

#[track_caller]
fn start(cluster: &Cluster, job: Job) -> Running {
    start_with(cluster, job, 2 * DIALLED)
}

fn remote_daemon(job: &Running) -> Pid {
    let pid = job.stdout().lines().find_map(|line| line.strip_prefix("ready node1 ")?.parse().ok());
    Pid::from_raw(pid.unwrap()).unwrap()
}

#[track_caller]
fn expect_nothing_left(job: &Running) {
    assert!(wait_until(PROMISED, || job.processes().is_empty()), "{:?} are left", job.processes());
}

/// Without its agent, `mpirun` cannot see the very last moment of a daemon.
#[track_caller]
fn finish(mut job: Running) -> Outcome {
    let outcome = job.wait();
    expect_nothing_left(&job);
    Outcome { survivors: 0, ..outcome }
}

/// Asserts that the user was told once that control traffic has left the agent, and takes that line out.
#[track_caller]
fn moved(mut outcome: Outcome, words: &str) -> Outcome {
    let (notices, rest): (Vec<_>, Vec<_>) =
        outcome.stderr.split_inclusive('\n').partition(|line| line.contains("control traffic"));
    let expected = format!("hawser: control traffic between node0 and node1 moved from agent, which {words}");
    assert!(notices.len() == 1 && notices[0].starts_with(&expected), "{}", outcome.transcript);
    outcome.stderr = rest.concat();
    outcome
}

#[track_caller]
fn expect_numbers(output: &str, count: usize) {
    let numbers = output.lines().filter(|line| !line.starts_with("ready"));
    assert!(numbers.map(|line| line.parse().ok()).eq((1..=count).map(Some)), "lines were lost or doubled");
}

/// Keeps new connections from `host`, but for the agent's, whose port is below the ephemeral ones.
fn firewall(cluster: &Cluster, host: usize, verdict: &str) {
    let rules = format!(
        "table inet wall {{ chain input {{ type filter hook input priority 0; \
         tcp flags syn / syn,ack tcp dport >= 32768 {verdict}; }}; }}\n"
    );
    cluster.on(host, "nft").args(["-f", "-"]).input(rules).run().healthy();
}

#[test]
fn a_healthy_job_is_silent_and_its_interface_options_reach_every_host() {
    let Some(cluster) = Cluster::new(GROUP, 3).map(Cluster::with_docker0) else { return };
    let outcome = cluster.mpirun(1).arg(compile("launch/hello", Abi::Standard)).run();
    assert_eq!(outcome.sorted_lines(), [0, 1, 2].map(|rank| format!("{rank} of 3, sum 3, on Hawser")));

    let options = ["--mca", "btl_tcp_if_include", "data0,10.77.2.0/24", "--mca", "btl_tcp_if_exclude", "lo"];
    let script = "echo $(hostname) $OMPI_MCA_btl_tcp_if_include $OMPI_MCA_btl_tcp_if_exclude";
    let outcome = cluster.mpirun(1).args(options).args(["sh", "-c", script]).run();
    assert_eq!(outcome.sorted_lines(), [0, 1, 2].map(|host| format!("node{host} data0,10.77.2.0/24 lo")));
}

#[test]
fn input_and_output_arrive_unchanged_over_a_network_that_changes_bytes() {
    for (receiver, sender) in [(0, 1), (1, 0)] {
        let Some(cluster) = have(GROUP, &["nft"]).then(|| Cluster::new(GROUP, 2)).flatten() else { return };
        let (scratch, (input, mut feed)) = (Scratch::default(), std::io::pipe().unwrap());
        let script = "go; if [ $(hostname) = node1 ]; then cat; fi";
        let job = cluster.mpirun(1).args(["--stdin", "1", "bash", "-c", &format!("{PRELUDE}\n{script}")]);
        let job = start(&cluster, job.arg(scratch.path()).stdin(input).deadline(120));
        cluster.corrupt(receiver, "mgmt", &[800]);
        go(&scratch);
        let lines = String::from_iter((1..=100_000).map(|line| format!("{line}\n")));
        let feeder = std::thread::spawn(move || feed.write_all(lines.as_bytes()));
        let outcome = finish(job);
        expect_numbers(outcome.succeeded(), 100_000);
        feeder.join().unwrap().unwrap();
        let told = format!("node{receiver} received damaged control traffic from node{sender} over ");
        assert!(outcome.stderr.contains(&told), "{}", outcome.stderr);
    }
}

#[test]
fn every_line_arrives_once_and_in_order_when_the_agent_is_killed() {
    let Some(cluster) = Cluster::new(GROUP, 2) else { return };
    let scratch = Scratch::default();
    let script = "[ $(hostname) = node0 ] && exit; go; seq 1000000";
    let job = start(&cluster, shell(&cluster, &scratch, script));
    go(&scratch);
    job.expect("\n1000\n", 1);
    kill_process(cluster.agent_pid(1), Signal::KILL).unwrap();
    expect_numbers(moved(finish(job), "has closed").healthy(), 1_000_000);
}

#[test]
fn input_and_signals_reach_a_rank_whose_management_link_is_cut() {
    for how in [Cut::Silent, Cut::Down] {
        let Some(cluster) = Cluster::new(GROUP, 2).map(Cluster::with_docker0) else { return };
        let (reader, mut writer) = std::io::pipe().unwrap();
        let remote = "trap 'echo ready for more' USR1; echo ready; cat; sleep 60 & wait; kill $!";
        let job = cluster.on(0, prefix().join("bin/mpirun")).arg("--agent").arg(cluster.agent());
        let job = job.args(["-H", "node1", "bash", "-c", &format!("echo ready; {remote}")]);
        let job = start(&cluster, job.stdin(reader));
        let mut lines = (1..=40_000).map(|number| format!("{number}\n"));
        writer.write_all(String::from_iter(lines.by_ref().take(20_000)).as_bytes()).unwrap();
        cluster.cut(1, "mgmt", how);
        let feeder = std::thread::spawn(move || writer.write_all(String::from_iter(lines).as_bytes()));
        job.expect("\n40000\n", 1);
        feeder.join().unwrap().unwrap();
        // The shell's wait is interrupted only by a signal that comes during it.
        assert!(wait_until(DEADLINE, || {
            job.signal(Signal::USR1);
            sleep(Duration::from_millis(100));
            job.stdout().contains("ready for more")
        }));
        expect_numbers(moved(finish(job), "does not answer, to data").healthy(), 40_000);
    }
}

#[test]
fn ranks_start_up_and_first_meet_while_the_management_link_is_cut() {
    for after_init in [&[][..], &["after MPI_Init"]] {
        let Some(cluster) = Cluster::new(GROUP, 2) else { return };
        let scratch = Scratch::default();
        let job = cluster.mpirun(1).arg(compile("launch/latecomer", Abi::Standard));
        let job = start(&cluster, job.arg(scratch.path().join("go")).args(after_init));
        cluster.cut(1, "mgmt", Cut::Silent);
        go(&scratch);
        // The ranks may have their own word to say on the cut.
        assert_eq!(moved(finish(job), "does not answer").succeeded().matches("sum 1\n").count(), 2);
    }
}

#[test]
fn a_crash_behind_a_cut_link_is_reported_as_a_crash() {
    let Some(cluster) = Cluster::new(GROUP, 2) else { return };
    let scratch = Scratch::default();
    let script = "[ $(hostname) = node0 ] && exec sleep 60; go; echo last words; ulimit -c 0; kill -SEGV $$";
    let job = start(&cluster, shell(&cluster, &scratch, script));
    cluster.cut(1, "mgmt", Cut::Silent);
    go(&scratch);
    let since = Instant::now();
    let outcome = moved(finish(job), "does not answer");
    assert!(since.elapsed() < PROMISED, "it took {:?} to end {}", since.elapsed(), outcome.transcript);
    outcome.failed(139, &["rank 1 on node1", "SIGSEGV"]);
    assert!(outcome.stdout.ends_with("last words\n"), "{}", outcome.transcript);
}

#[test]
fn control_traffic_moves_on_from_link_to_link_and_returns_to_the_agent() {
    let Some(cluster) = Cluster::new(GROUP, 2) else { return };
    let scratch = Scratch::default();
    let script = r#"[ $(hostname) = node0 ] && exit
        until [ -e "$0/go" ]; do echo $((++n)); sleep 0.02; done; echo $n >"$0/count""#;
    let job = start(&cluster, shell(&cluster, &scratch, script));
    let told = |words: &str| {
        assert!(wait_until(DEADLINE, || job.stderr().contains(words)), "no {words:?} in {}", job.stderr())
    };
    cluster.cut(1, "mgmt", Cut::Silent);
    cluster.cut(1, "data1", Cut::Silent);
    told("from agent, which does not answer, to data0 (10.77.1.11)");
    cluster.heal(1, "data1");
    cluster.cut(1, "data0", Cut::Down);
    told("from data0 (10.77.1.11), which does not answer, to data1 (10.77.2.11)");
    cluster.heal(1, "mgmt");
    // The agent's counters move once the stream is back on it.
    let counters = format!("/proc/{}/io", cluster.agent_pid(1));
    let traffic = || std::fs::read_to_string(&counters).unwrap();
    let mut changes = std::collections::HashSet::new();
    assert!(wait_until(DEADLINE, || changes.insert(traffic()) && changes.len() > 20));
    kill_process(cluster.agent_pid(1), Signal::KILL).unwrap();
    told("from agent, which has closed");
    go(&scratch);
    let outcome = finish(job);
    let count = std::fs::read_to_string(scratch.path().join("count")).unwrap();
    expect_numbers(outcome.succeeded(), count.trim().parse().unwrap());
}

#[test]
fn ranks_write_on_and_finish_while_no_route_is_left_and_nothing_is_lost() {
    let Some(cluster) = Cluster::new(GROUP, 2) else { return };
    let scratch = Scratch::default();
    let script = r#"[ $(hostname) = node0 ] && exit; go; seq 500000; touch "$0/written""#;
    let job = start(&cluster, shell(&cluster, &scratch, script));
    NETWORKS.iter().for_each(|network| cluster.cut(1, network, Cut::Silent));
    go(&scratch);
    assert!(wait_until(DEADLINE, || scratch.path().join("written").exists()), "the rank is held up");
    assert!(wait_until(DEADLINE, || spares(&cluster) == 0));
    cluster.heal(1, "data1");
    expect_numbers(moved(finish(job), "does not answer, to data1").healthy(), 500_000);
}

#[test]
fn with_no_route_for_good_the_job_ends_on_every_host_and_each_route_is_named() {
    let Some(cluster) = Cluster::new(GROUP, 2).map(Cluster::with_docker0) else { return };
    let scratch = Scratch::default();
    let job = start(&cluster, shell(&cluster, &scratch, "sleep 60").env("HAWSER_PATIENCE", "1.5"));
    NETWORKS.iter().for_each(|network| cluster.cut(1, network, Cut::Silent));
    let routes = ["agent: no answer", "mgmt (10.77.0.11)", "data0 (10.77.1.11)", "data1 (10.77.2.11)"];
    finish(job)
        .failed(1, &[&["reach node1 for 1.5 s", "may be down", "HAWSER_PATIENCE"], &routes[..]].concat());
}

#[test]
fn a_long_silence_is_said_to_be_a_host_that_may_be_down_and_is_outlived() {
    let Some(cluster) = Cluster::new(GROUP, 2) else { return };
    let scratch = Scratch::default();
    let job = start(&cluster, shell(&cluster, &scratch, "go; echo done"));
    NETWORKS.iter().for_each(|network| cluster.cut(1, network, Cut::Silent));
    let notice =
        "node1 answers mpirun on no route: it may be down, or cut off. The job waits for up to 1000 s";
    assert!(wait_until(DEADLINE, || job.stderr().contains(notice)), "{}", job.stderr());
    NETWORKS.iter().for_each(|network| cluster.heal(1, network));
    go(&scratch);
    let outcome = finish(job);
    assert_eq!(outcome.succeeded().matches("done").count(), 2);
    assert!(outcome.stderr.contains("node1 answers mpirun again"), "{}", outcome.transcript);
}

const RESETTING_WALL: &str = "table inet wall { chain input { type filter hook input priority 0; \
    tcp flags & rst == 0 reject with tcp reset; }; }\n";

fn nft(cluster: &Cluster, rules: &str) {
    (0..2).for_each(|host| _ = cluster.on(host, "nft").args(["-f", "-"]).input(rules).run().healthy())
}

#[test]
fn refusals_end_a_job_after_its_patience_and_are_named() {
    let Some(cluster) = Cluster::new(GROUP, 2).filter(|_| have(GROUP, &["nft"])) else { return };
    let scratch = Scratch::default();
    let job = start(&cluster, shell(&cluster, &scratch, "sleep 60").env("HAWSER_PATIENCE", "3"));
    nft(&cluster, RESETTING_WALL);
    finish(job).failed(1, &["reach node1 for 3 s", "HAWSER_PATIENCE", "refuses connections", "firewall"]);
}

#[test]
fn resets_and_refusals_on_every_route_are_not_taken_for_a_death() {
    let Some(cluster) = Cluster::new(GROUP, 2).filter(|_| have(GROUP, &["nft"])) else { return };
    let scratch = Scratch::default();
    let busy = r#"[ $(hostname) = node0 ] && exit
        until [ -e "$0/go" ]; do echo $((++n)); sleep 0.02; done; echo $n >"$0/count""#;
    let idle = start(&cluster, shell(&cluster, &scratch, "go"));
    let busy = start_with(&cluster, shell(&cluster, &scratch, busy), 4 * DIALLED);
    nft(&cluster, RESETTING_WALL);
    assert!(wait_until(DEADLINE, || spares(&cluster) == 0));
    sleep(Duration::from_secs(4));
    nft(&cluster, "delete table inet wall\n");
    go(&scratch);
    finish(idle).succeeded();
    let outcome = finish(busy);
    let count = std::fs::read_to_string(scratch.path().join("count")).unwrap();
    expect_numbers(outcome.succeeded(), count.trim().parse().unwrap());
}

const STUBBORN: &str = "trap '' TERM HUP; (setsid sleep 600 &); sleep 600";

#[test]
fn nothing_outlives_a_killed_mpirun_whether_or_not_a_link_is_cut() {
    for how in [None, Some(Cut::Silent), Some(Cut::Down)] {
        let Some(cluster) = Cluster::new(GROUP, 2) else { return };
        let scratch = Scratch::default();
        let job = start(&cluster, shell(&cluster, &scratch, STUBBORN));
        how.inspect(|how| cluster.cut(1, "mgmt", *how));
        job.signal(Signal::KILL);
        expect_nothing_left(&job);
    }
}

#[test]
fn a_daemon_that_is_killed_behind_a_cut_link_is_reported_as_lost() {
    let Some(cluster) = Cluster::new(GROUP, 2) else { return };
    let scratch = Scratch::default();
    let mut job = start(&cluster, shell(&cluster, &scratch, STUBBORN));
    cluster.cut(1, "mgmt", Cut::Silent);
    kill_process(remote_daemon(&job), Signal::KILL).unwrap();
    expect_nothing_left(&job);
    job.wait().failed(1, &["lost the daemon on node1", "its process has ended"]);
}

#[test]
fn a_stopped_mpirun_or_daemon_is_no_fault() {
    let Some(cluster) = Cluster::new(GROUP, 2) else { return };
    let scratch = Scratch::default();
    let job =
        || shell(&cluster, &scratch, "go; [ $(hostname) = node0 ] || seq 100000").env("HAWSER_PATIENCE", "1");
    let mut jobs = [start(&cluster, job()), start_with(&cluster, job(), 4 * DIALLED)];
    let stopped = [jobs[0].pid(), remote_daemon(&jobs[1])];
    stopped.iter().for_each(|pid| kill_process(*pid, Signal::STOP).unwrap());
    // This has the second mpirun talk to its stopped daemon, as the first daemon does to its mpirun.
    jobs[1].signal(Signal::CONT);
    go(&scratch);
    sleep(BEYOND_PATIENCE);
    stopped.iter().for_each(|pid| kill_process(*pid, Signal::CONT).unwrap());
    jobs.iter_mut().for_each(|job| expect_numbers(job.wait().healthy(), 100_000));
}

#[test]
fn firewalls_neither_disturb_a_job_nor_keep_it_alive() {
    const REJECT: &str = "reject with tcp reset";
    let walls: [&[(usize, &str)]; 3] =
        [&[(0, "drop"), (1, "drop")], &[(0, "drop")], &[(0, REJECT), (1, REJECT)]];
    for walls in walls.into_iter().filter(|_| have(GROUP, &["nft"])) {
        let Some(cluster) = Cluster::new(GROUP, 2) else { return };
        let scratch = Scratch::default();
        walls.iter().for_each(|(host, verdict)| firewall(&cluster, *host, verdict));
        let connections = (2 - walls.len()) * DIALLED;
        let mut job = start_with(&cluster, shell(&cluster, &scratch, "go; echo 1"), connections);
        job.signal(Signal::STOP);
        go(&scratch);
        sleep(Duration::from_secs(2));
        job.signal(Signal::CONT);
        assert_eq!(job.wait().healthy().matches("\n1").count(), 2);

        let job = start_with(&cluster, shell(&cluster, &scratch, STUBBORN), connections);
        job.signal(Signal::KILL);
        expect_nothing_left(&job);
    }
}

/// The two jobs wait side by side.
#[test]
fn a_silent_agent_is_named_and_given_up_before_the_launch_and_behind_a_firewall() {
    let Some(cluster) = Cluster::new(GROUP, 2).filter(|_| have(GROUP, &["nft"])) else { return };
    let scratch = Scratch::default();
    (0..2).for_each(|host| firewall(&cluster, host, "drop"));
    let mute = hawser_tests::tool("mpirun").arg("--agent").arg(scratch.script("mute", "exec sleep 200"));
    let mut starting = mute.args(["-H", "a", "true"]).env("HAWSER_PATIENCE", "1").deadline(90).start();
    let job = shell(&cluster, &scratch, "sleep 200").env("HAWSER_PATIENCE", "1").deadline(90);
    let mut running = start_with(&cluster, job, 0);
    cluster.cut(1, "mgmt", Cut::Silent);
    for (outcome, words) in [
        (starting.wait(), ["mute has yet to start the daemon on a", "cannot start the daemon on a"]),
        (running.wait(), ["node1 answers mpirun on no route", "could not reach node1"]),
    ] {
        let is_told = words.iter().all(|words| outcome.stderr.contains(words));
        assert!(outcome.status == 1 && is_told, "{}", outcome.transcript);
    }
}

/// A process that dies with unread bytes resets its connections, and the firewall hides its refusals.
#[test]
fn nothing_outlives_an_mpirun_that_is_killed_behind_a_firewall_before_it_has_read_everything() {
    let Some(cluster) = Cluster::new(GROUP, 2).filter(|_| have(GROUP, &["nft"])) else { return };
    let scratch = Scratch::default();
    firewall(&cluster, 0, "drop");
    let job = shell(&cluster, &scratch, &format!("go; echo unread; {STUBBORN}"));
    let job = start_with(&cluster, job, DIALLED);
    job.signal(Signal::STOP);
    go(&scratch);
    assert!(wait_until(DEADLINE, || with_unread_bytes(&cluster, 0, "mpirun") == NETWORKS.len()));
    // The first bytes may have been the end of a handshake, which the pings follow.
    sleep(Duration::from_secs(1));
    job.signal(Signal::KILL);
    expect_nothing_left(&job);
}

/// Every spare is then reset, and the daemon has no ping of its own to tell that from a firewall.
#[test]
fn nothing_outlives_an_mpirun_that_is_killed_before_it_has_read_the_answers_to_its_pings() {
    let Some(cluster) = Cluster::new(GROUP, 2) else { return };
    let scratch = Scratch::default();
    let job = start(&cluster, shell(&cluster, &scratch, STUBBORN));
    let daemon = remote_daemon(&job);
    assert!(wait_until(DEADLINE, || with_unread_bytes(&cluster, 1, "hawser") == 0));
    // The daemon's last output is acknowledged by then.
    sleep(Duration::from_secs(1));
    kill_process(daemon, Signal::STOP).unwrap();
    // mpirun passes this on, gets no acknowledgement, and pings.
    job.signal(Signal::CONT);
    assert!(wait_until(DEADLINE, || with_unread_bytes(&cluster, 1, "hawser") >= 2 * NETWORKS.len()));
    job.signal(Signal::STOP);
    kill_process(daemon, Signal::CONT).unwrap();
    assert!(wait_until(DEADLINE, || with_unread_bytes(&cluster, 0, "mpirun") == 2 * NETWORKS.len()));
    job.signal(Signal::KILL);
    expect_nothing_left(&job);
}

#[test]
fn strangers_at_the_listeners_harm_nothing() {
    let Some(cluster) = Cluster::new(GROUP, 2) else { return };
    let scratch = Scratch::default();
    let job = start(&cluster, shell(&cluster, &scratch, "go"));
    // Noise, a well-formed block with a wrong seal, and more silent callers than are let in.
    let stranger = r#"to=/dev/tcp/127.0.0.1/$(ss -Htln | sed -E 's/.*:([0-9]+) .*/\1/')
        head -c 1000 /dev/urandom >$to
        exec 3<>$to && { printf '\xc2\0\0\0\xc0\x01'; head -c 192 /dev/zero; } >&3 && cat <&3 || exit
        for _ in $(seq 300); do exec {fd}<>$to || exit; done; echo ready; sleep 60"#;
    let strangers = [0, 1].map(|host| cluster.on(host, "bash").args(["-c", stranger]).start());
    for stranger in &strangers {
        stranger.expect("ready", 1);
        assert_eq!(stranger.stdout(), "ready\n", "a stranger is told nothing");
    }
    // These connections time out, so the job has to get past the crowd with new ones.
    NETWORKS.iter().for_each(|network| cluster.cut(1, network, Cut::Silent));
    assert!(wait_until(DEADLINE, || spares(&cluster) == 0));
    cluster.heal(1, "data0");
    go(&scratch);
    moved(finish(job), "does not answer, to data0").healthy();
}
