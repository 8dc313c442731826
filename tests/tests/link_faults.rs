//! Jobs between two network namespaces whose TCP links fail. Stalls are printed, for `make faults`.

use std::thread::sleep;
use std::time::Duration;

use hawser_tests::{Abi, Cluster, Cut, NETWORKS, Running, Scratch, compile, have, wait_until};
use rustix::process::{Pid, Signal, kill_process};

const GROUP: &str = "link faults between namespaces";
const OUTAGE: Duration = Duration::from_secs(4);
const LINKS: [&str; 2] = ["data0", "data1"];

/// Checked traffic over both data links, with the ranks' messages on standard output.
struct Soak {
    job: Running,
    scratch: Scratch,
}

impl Soak {
    fn start(cluster: &Cluster, ranks_per_host: u32, patience: &str, seconds_away: u32) -> Soak {
        let scratch = Scratch::default();
        let line = format!("echo $$ >$(hostname); exec \"$0\" 100 stop {seconds_away} 2>&1");
        let job = cluster.mpirun(ranks_per_host).args(["--mca", "btl_tcp_if_include", &LINKS.join(",")]);
        let job = job.args([
            "-x",
            "HAWSER_REPORT=1",
            "-x",
            &format!("HAWSER_PATIENCE={patience}"),
            "sh",
            "-c",
            &line,
        ]);
        let job = job.arg(compile("soak", Abi::Standard)).directory(scratch.path()).deadline(120).start();
        job.expect("connected", 1);
        Soak { job, scratch }
    }

    fn signal_far_rank(&self, signal: Signal) {
        let pid = std::fs::read_to_string(self.scratch.path().join("node1")).unwrap();
        kill_process(Pid::from_raw(pid.trim().parse().unwrap()).unwrap(), signal).unwrap();
    }

    fn finish(mut self) -> String {
        self.scratch.file("stop", "");
        self.job.wait().succeeded().into()
    }
}

fn outage_of_each_link(how: Cut) {
    let Some(cluster) = Cluster::new(GROUP, 2).map(Cluster::with_docker0) else { return };
    let soak = Soak::start(&cluster, 1, "60", 0);
    for link in LINKS {
        cluster.cut(1, link, how);
        sleep(OUTAGE);
        cluster.heal(1, link);
        // A bridge takes a moment to use a port again.
        sleep(Duration::from_millis(100));
    }
    let output = soak.finish();
    for words in ["over data0 (TCP) (", "traffic moved to data1 (TCP). Nothing was lost", "the job outlived"]
    {
        assert!(output.contains(words), "{words:?} is not in {output}");
    }
    println!("{how:?}: {}", output.lines().find(|line| line.starts_with("checked")).unwrap());
}

#[test]
fn an_outage_of_each_link_in_turn_is_outlived_when_they_go_down() {
    outage_of_each_link(Cut::Down);
}

#[test]
fn an_outage_of_each_link_in_turn_is_outlived_when_they_drop_packets_silently() {
    outage_of_each_link(Cut::Silent);
}

#[test]
fn links_of_one_speed_share_the_large_messages() {
    let Some(cluster) = Cluster::new(GROUP, 2) else { return };
    let soak = Soak::start(&cluster, 1, "60", 0);
    sleep(Duration::from_secs(2));
    let output = soak.finish();
    let bytes = LINKS.map(|link| {
        let (_, rest) = output.split_once(&format!("tcp {link}: ")).unwrap_or_else(|| panic!("{output}"));
        rest.split_once(' ').unwrap().0.parse::<u64>().unwrap()
    });
    assert!(bytes[1] > bytes[0] / 4, "{output}");
}

#[test]
fn every_listener_keeps_to_the_range_of_ports() {
    let Some(cluster) = Cluster::new(GROUP, 2) else { return };
    let job =
        |ports| cluster.mpirun(2).env("HAWSER_TCP_PORTS", ports).arg(compile("launch/hello", Abi::Standard));
    let outcome = job("5000-5002").arg("ss -Hltn").run();
    let ports = outcome
        .healthy()
        .lines()
        .filter(|line| line.starts_with("LISTEN"))
        .map(|line| line.split_whitespace().nth(3).unwrap());
    assert_eq!(std::collections::BTreeSet::from_iter(ports), ["*:5000", "*:5001", "*:5002"].into());
    job("5000").run().failed(16, &["HAWSER_TCP_PORTS"]);
}

#[test]
fn a_cut_and_the_return_are_each_told_once_while_all_ranks_compute() {
    let Some(cluster) = Cluster::new(GROUP, 2) else { return };
    let soak = Soak::start(&cluster, 2, "60", 1);
    cluster.cut(1, "data0", Cut::Silent);
    soak.job.expect("traffic moved to data1", 1);
    cluster.heal(1, "data0");
    soak.job.expect("over data0 (TCP) again", 1);
    let output = soak.finish();
    assert!(output.contains("the job outlived 2 link events"), "{output}");
}

#[test]
fn a_rank_that_is_stopped_for_longer_than_the_patience_is_no_fault() {
    let Some(cluster) = Cluster::new(GROUP, 2) else { return };
    let soak = Soak::start(&cluster, 1, "2", 0);
    soak.signal_far_rank(Signal::STOP);
    sleep(OUTAGE);
    soak.signal_far_rank(Signal::CONT);
    let output = soak.finish();
    assert!(!output.contains("reach") && !output.contains("link event"), "{output}");
}

#[test]
fn a_rank_that_dies_is_not_taken_for_a_link_fault() {
    let Some(cluster) = Cluster::new(GROUP, 2) else { return };
    let mut soak = Soak::start(&cluster, 1, "60", 0);
    soak.signal_far_rank(Signal::KILL);
    let outcome = soak.job.wait();
    outcome.failed(137, &["rank 1 on node1", "SIGKILL"]);
    assert!(!outcome.stdout.contains("hawser:"), "{}", outcome.transcript);
}

#[test]
fn a_link_that_is_silent_from_the_start_is_told_of_and_used_once_it_heals() {
    let Some(cluster) = Cluster::new(GROUP, 2) else { return };
    cluster.cut(1, "data0", Cut::Silent);
    let soak = Soak::start(&cluster, 1, "60", 0);
    soak.job.expect("over data0 (TCP) (", 1);
    cluster.heal(1, "data0");
    soak.job.expect("over data0 (TCP) again", 1);
    let output = soak.finish();
    assert!(output.contains("tcp data1: ") && output.contains("outlived 2 link events"), "{output}");
}

#[test]
fn a_link_that_is_down_at_the_start_is_no_event_and_is_used_once_it_is_up() {
    for hosts in [&[1][..], &[0, 1]] {
        let Some(cluster) = Cluster::new(GROUP, 2) else { return };
        hosts.iter().for_each(|&host| cluster.cut(host, "data0", Cut::Down));
        let soak = Soak::start(&cluster, 1, "60", 0);
        hosts.iter().for_each(|&host| cluster.heal(host, "data0"));
        let received = || {
            let counter = cluster.on(0, "cat").arg("/sys/class/net/data0/statistics/rx_bytes").run();
            counter.healthy().trim().parse::<u64>().unwrap()
        };
        assert!(wait_until(Duration::from_secs(30), || received() > 1 << 20), "data0 stays idle");
        let output = soak.finish();
        assert!(!output.contains("link event"), "{output}");
    }
}

#[test]
fn a_job_ends_well_when_its_link_and_the_management_network_are_cut_during_finalize() {
    let Some(cluster) = Cluster::new(GROUP, 2) else { return };
    let scratch = Scratch::default();
    let job = cluster.mpirun(2).args(["--mca", "btl_tcp_if_include", &LINKS.join(",")]);
    let mut job = job.arg(compile("engine/parting", Abi::Standard)).arg(scratch.path().join("go")).start();
    job.expect("parting", 3);
    ["data0", "mgmt"].iter().for_each(|link| cluster.cut(1, link, Cut::Silent));
    scratch.file("go", "");
    let outcome = job.wait();
    assert!(outcome.status == 0 && outcome.stdout.contains("finalized"), "{}", outcome.transcript);
    for words in ["traffic moved to data1 (TCP). Nothing was lost", "outlived 1 link event,"] {
        assert!(outcome.stderr.contains(words), "{words:?} is not in {}", outcome.transcript);
    }
}

#[test]
fn with_no_link_left_the_job_waits_for_its_patience_and_then_names_each() {
    let Some(cluster) = Cluster::new(GROUP, 2) else { return };
    let mut soak = Soak::start(&cluster, 1, "6", 0);
    LINKS.iter().for_each(|link| cluster.cut(1, link, Cut::Silent));
    let outcome = soak.job.wait();
    assert!(outcome.status == 1 && outcome.elapsed > Duration::from_secs(6), "{}", outcome.transcript);
    let said = outcome.stdout + &outcome.stderr;
    for words in ["nor over any other path", "no path has worked for", "data0 (TCP): ", "data1 (TCP): "] {
        assert!(said.contains(words), "{words:?} is not in {}", outcome.transcript);
    }
    assert!(!said.contains("may be down"), "the management network works in {}", outcome.transcript);
}

#[test]
fn a_host_that_is_silent_on_every_network_may_be_down() {
    let Some(cluster) = Cluster::new(GROUP, 2) else { return };
    let soak = Soak::start(&cluster, 1, "60", 0);
    NETWORKS.iter().for_each(|network| cluster.cut(1, network, Cut::Silent));
    sleep(OUTAGE + OUTAGE / 2);
    NETWORKS.iter().for_each(|network| cluster.heal(1, network));
    soak.job.expect("nor over any other path. That host does not answer at all, and may be down.", 1);
    soak.finish();
}

fn with_firewall(hosts: usize) -> Option<Cluster> {
    Cluster::new(GROUP, hosts).filter(|_| have(GROUP, &["nft"]))
}

/// Waits until `link` has brought host 1 ten more mebibytes.
#[track_caller]
fn expect_traffic(cluster: &Cluster, link: &str) {
    let received = || {
        let counter = cluster.on(1, "cat").arg(format!("/sys/class/net/{link}/statistics/rx_bytes")).run();
        counter.healthy().trim().parse::<u64>().unwrap()
    };
    let before = received();
    assert!(wait_until(Duration::from_secs(30), || received() > before + (10 << 20)), "{link} stays idle");
}

#[test]
fn a_link_that_drops_full_packets_either_way_is_left_for_one_that_failed_earlier() {
    for host in [0, 1] {
        let Some(cluster) = with_firewall(2) else { return };
        let soak = Soak::start(&cluster, 1, "60", 0);
        for link in LINKS {
            cluster.cut(1, link, Cut::Silent);
            sleep(Duration::from_secs(1));
            cluster.heal(1, link);
        }
        expect_traffic(&cluster, "data0");
        cluster.filter(host, "iifname data0 meta length > 1000 drop");
        expect_traffic(&cluster, "data1");
        expect_traffic(&cluster, "data1");
        assert!(!soak.finish().contains("small packets"));
    }
}

#[test]
fn when_every_link_drops_full_packets_small_ones_are_used_until_one_heals() {
    let Some(cluster) = with_firewall(2) else { return };
    // Linux passes trains of packets between namespaces in one piece.
    for (host, link) in [0, 1].into_iter().flat_map(|host| LINKS.map(|link| (host, link))) {
        cluster.on(host, "ip").args(["link", "set", link, "gso_max_segs", "1"]).run().healthy();
    }
    let soak = Soak::start(&cluster, 1, "60", 0);
    cluster.filter(1, "iifname { data0, data1 } meta length > 1000 drop");
    soak.job.expect("(TCP in small packets)", 1);
    expect_traffic(&cluster, "data0");
    cluster.filter(1, "iifname data0 meta length > 1000 drop");
    expect_traffic(&cluster, "data1");
    assert!(soak.finish().contains("drops full-sized packets"));
}

const RESET: &str = "meta l4proto tcp reject with tcp reset";
/// Longer than it takes to give a rank up for dead.
const RESETS_LAST: Duration = Duration::from_secs(9);

#[test]
fn resets_on_every_network_are_no_death_while_the_ranks_daemon_has_reported_none() {
    let Some(cluster) = with_firewall(2) else { return };
    let soak = Soak::start(&cluster, 1, "60", 0);
    // The launcher's connections are spared.
    let ports = cluster.on(1, "ss").arg("-Htlnp").run();
    let listener = ports.healthy().lines().find(|line| line.contains("soak")).unwrap();
    let port = listener.split_whitespace().nth(3).unwrap().trim_start_matches("*:");
    cluster.filter(1, &format!("iifname {{ data0, data1 }} {RESET}\ntcp dport {port} {RESET}"));
    sleep(RESETS_LAST);
    cluster.filter(1, "");
    expect_traffic(&cluster, "data0");
    assert!(!soak.finish().contains("may be down"));
}

#[test]
fn a_link_that_resets_is_left_and_regained() {
    let Some(cluster) = with_firewall(2) else { return };
    let soak = Soak::start(&cluster, 1, "60", 0);
    cluster.filter(1, &format!("iifname data0 {RESET}"));
    soak.job.expect("traffic moved to data1 (TCP)", 1);
    cluster.filter(1, "");
    soak.job.expect("over data0 (TCP) again", 1);
    soak.finish();
}

/// Under hydra there is no daemon of ours, so the word comes over another network, or else from a third host.
#[test]
fn resets_are_no_death_under_another_launcher_while_anyone_reaches_the_rank() {
    let from_node0 = "ip saddr { 10.77.1.10, 10.77.2.10 }";
    let walls = [
        (2, from_node0.to_owned()),
        (3, format!("{from_node0} {RESET}\nip saddr 10.77.0.10 tcp dport 5000")),
    ];
    let jobs = walls.into_iter().filter(|_| have(GROUP, &["mpirun.mpich"])).filter_map(|(hosts, wall)| {
        let (cluster, scratch) = (with_firewall(hosts)?, Scratch::default());
        let skip_options = "while [ \"${1#-}\" != \"$1\" ]; do shift; done; host=$1; shift";
        let agent =
            scratch.script("ssh", &format!("{skip_options}; exec {:?} \"$host\" \"$*\"", cluster.agent()));
        let job = cluster.on(0, "mpirun.mpich").args(["-launcher", "rsh", "-launcher-exec"]).arg(agent);
        let names = Vec::from_iter((0..hosts).map(Cluster::name)).join(",");
        let job = job.args([
            "-localhost",
            &Cluster::address(0, "mgmt"),
            "-hosts",
            &names,
            "-n",
            &hosts.to_string(),
        ]);
        let job = job.env("HAWSER_DEVICES", LINKS.join(",")).env("HAWSER_TCP_PORTS", "5000");
        let job = job.arg(compile("soak", Abi::Standard)).args(["100", "stop"]);
        let job = job.directory(scratch.path()).deadline(120).start();
        job.expect("connected", 1);
        cluster.filter(1, &format!("{wall} {RESET}"));
        Some((cluster, scratch, job))
    });
    let jobs = Vec::from_iter(jobs);
    sleep(RESETS_LAST);
    for (cluster, scratch, mut job) in jobs {
        cluster.filter(1, "");
        scratch.file("stop", "");
        assert!(job.wait_for_all().succeeded().contains("checked"));
    }
}

#[test]
fn a_spawned_job_and_its_parent_outlive_a_cut_and_tools_hear_of_it() {
    let Some(cluster) = Cluster::new(GROUP, 2) else { return };
    let scratch = Scratch::default();
    let job = cluster.mpirun(1).args(["--mca", "btl_tcp_if_include", &LINKS.join(",")]);
    let job =
        job.args(["sh", "-c", "exec \"$0\" node1 stop 2>&1"]).arg(compile("engine/connected", Abi::Standard));
    let mut job = job.directory(scratch.path()).start();
    job.expect("connected", 1);
    cluster.cut(1, "data0", Cut::Silent);
    assert!(wait_until(Duration::from_secs(30), || job.stdout().contains("traffic moved to data1")));
    scratch.file("stop", "");
    let outcome = job.wait();
    assert!(outcome.succeeded().contains("tools heard of a link that was left"), "{}", outcome.transcript);
}
