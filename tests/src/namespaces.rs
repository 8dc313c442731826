//! A small cluster on this machine: each host is a network namespace, and one more holds the switches.
//! No route leads out, and all of it is removed when the [`Cluster`] is dropped.
//!
//! Host `i` is called `node<i>`, and has the address `10.77.<n>.<10 + i>` on the `n`th of [`NETWORKS`].

use std::ffi::OsStr;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::process::Command;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process};

use crate::{Abi, Job, Running, Scratch, cannot_run, compile, have, prefix, wait_until};

/// The interfaces of every host. The agent's connections run over the first.
pub const NETWORKS: [&str; 3] = ["mgmt", "data0", "data1"];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Cut {
    /// The host's interface goes down.
    Down,
    /// The switch drops the host's packets both ways, and the interface stays up.
    Silent,
}

pub struct Cluster {
    /// Starts the name of each namespace.
    stem: String,
    hosts: usize,
    scratch: Scratch,
}

impl Cluster {
    /// Where namespaces cannot be made, `group` [`cannot_run`].
    pub fn new(group: &str, hosts: usize) -> Option<Cluster> {
        static CLUSTERS: AtomicU32 = AtomicU32::new(0);
        if !rustix::process::geteuid().is_root() {
            cannot_run(group, "network namespaces need root");
            return None;
        }
        have(group, &["ip", "unshare"]).then_some(())?;
        // Relaxed: the number only has to be unique.
        let stem = format!("hawser-{}-{}", std::process::id(), CLUSTERS.fetch_add(1, Ordering::Relaxed));
        let cluster = Cluster { stem, hosts, scratch: Scratch::default() };
        let made = Job::new("ip").args(["netns", "add", &cluster.switch()]).run();
        if made.status != 0 {
            cannot_run(group, made.stderr.trim());
            return None;
        }
        cluster.wire();
        cluster.write_scripts();
        Some(cluster)
    }

    fn wire(&self) {
        let mut switch = String::new();
        for network in NETWORKS {
            switch += &format!("link add {network} up type bridge\n");
        }
        for host in 0..self.hosts {
            let namespace = self.namespace(host);
            Job::new("ip").args(["netns", "add", &namespace]).run().healthy();
            for network in NETWORKS {
                let peer = format!("peer name {network} netns {namespace}");
                switch += &format!("link add {network}-{host} up master {network} type veth {peer}\n");
            }
        }
        ip(&self.switch(), &switch);
        for host in 0..self.hosts {
            let mut commands = String::from("link set lo up\n");
            for network in NETWORKS {
                let address = Cluster::address(host, network);
                commands += &format!("address add {address}/24 dev {network}\nlink set {network} up\n");
            }
            ip(&self.namespace(host), &commands);
        }
        // The kernel reports a carrier up to a second late.
        for namespace in self.namespaces() {
            let all_up = || ip(&namespace, "link show type veth").lines().all(is_up);
            assert!(wait_until(Duration::from_secs(10), all_up), "links stay down in {namespace}");
        }
    }

    fn write_scripts(&self) {
        let (stem, folder) = (&self.stem, self.scratch.path());
        let named = r#"unshare --uts sh -c 'hostname "$0" && exec "$@"' "$@""#;
        let enter = self.scratch.script("enter", &format!("exec ip netns exec \"{stem}-$1\" {named}"));
        let rsh = compile("launch/rsh", Abi::Standard);
        let login = r#"env -i HOME=/ PATH=/usr/sbin:/usr/bin:/sbin:/bin TEST_JOB_MARK="$TEST_JOB_MARK""#;
        let far_end = format!("\"/run/netns/{stem}-$1\" \"10.77.0.$((10 + ${{1#node}}))\"");
        let run = format!("exec {rsh:?} {far_end} {login} {enter:?} \"$1\" sh -c \"$command\"");
        // As ssh does, it joins the words after the host into one command.
        let join = r#"host=$1; shift; command="$*"; set -- "$host""#;
        self.scratch.script("agent", &format!("{join}\necho $$ >{folder:?}/\"$1.pid\"; cd /\n{run}"));
    }

    /// Gives every host a `docker0` that leads nowhere, with the same address everywhere.
    pub fn with_docker0(self) -> Cluster {
        let commands = "link add docker0 up type bridge\naddress add 172.17.0.1/16 dev docker0\n\
                        link add container up master docker0 type veth peer name inside\nlink set inside up";
        (0..self.hosts).for_each(|host| drop(ip(&self.namespace(host), commands)));
        self
    }

    pub fn name(host: usize) -> String {
        format!("node{host}")
    }

    pub fn address(host: usize, network: &str) -> String {
        let number = NETWORKS.iter().position(|name| *name == network).expect("one of NETWORKS");
        format!("10.77.{number}.{}", 10 + host)
    }

    /// `program`, to run on `host`.
    pub fn on(&self, host: usize, program: impl AsRef<OsStr>) -> Job {
        Job::new(self.scratch.path().join("enter")).arg(Cluster::name(host)).arg(program)
    }

    /// Stands in for ssh, with a real TCP connection over `mgmt`.
    pub fn agent(&self) -> PathBuf {
        self.scratch.path().join("agent")
    }

    /// The agent that was last started for `host`.
    pub fn agent_pid(&self, host: usize) -> Pid {
        let text = fs::read_to_string(self.scratch.path().join(Cluster::name(host) + ".pid")).unwrap();
        Pid::from_raw(text.trim().parse().unwrap()).unwrap()
    }

    /// Our `mpirun` on host 0, for that many ranks on every host. Add the program with [`Job::arg`].
    pub fn mpirun(&self, ranks_per_host: u32) -> Job {
        let hosts = Vec::from_iter((0..self.hosts).map(|host| format!("node{host}:{ranks_per_host}")));
        let job = self.on(0, prefix().join("bin/mpirun")).args(["--oversubscribe", "-H", &hosts.join(",")]);
        job.args(["--mca", "plm_rsh_agent"]).arg(self.agent())
    }

    pub fn cut(&self, host: usize, network: &str, how: Cut) {
        match how {
            Cut::Down => ip(&self.namespace(host), &format!("link set {network} down")),
            Cut::Silent => ip(&self.switch(), &format!("link set {network}-{host} nomaster")),
        };
    }

    /// The live processes of `job` that run on `host`.
    pub fn processes_on(&self, host: usize, job: &Running) -> Vec<Pid> {
        let number = |path: String| fs::metadata(path).ok().map(|namespace| namespace.ino());
        let wanted = number(format!("/run/netns/{}", self.namespace(host)));
        let is_there = |pid: &Pid| number(format!("/proc/{}/ns/net", pid.as_raw_pid())) == wanted;
        job.processes().into_iter().filter(is_there).collect()
    }

    /// Ends them at one stroke, so that none can report the end of another.
    pub fn crash(&self, host: usize, job: &Running) {
        let victims = self.processes_on(host, job);
        assert!(!victims.is_empty(), "the job has no process on host {host}");
        for signal in [Signal::STOP, Signal::KILL] {
            victims.iter().for_each(|pid| _ = kill_process(*pid, signal));
        }
    }

    /// Cuts `host` off from every network in silence.
    pub fn isolate(&self, host: usize) {
        NETWORKS.iter().for_each(|network| self.cut(host, network, Cut::Silent));
    }

    /// Limits what each host sends and receives on `network`. The queues are long enough to drop nothing.
    pub fn limit_rate(&self, network: &str, megabits: u32) {
        for host in 0..self.hosts {
            let ends = [(self.namespace(host), network.into()), (self.switch(), format!("{network}-{host}"))];
            for (namespace, link) in ends {
                let queue =
                    format!("qdisc add dev {link} root tbf rate {megabits}mbit burst 16kb limit 64mb");
                Job::new("tc").args(["-n", &namespace]).args(queue.split(' ')).run().healthy();
            }
        }
    }

    /// Applies these rules of `nft` to what `host` receives, in place of any earlier ones.
    pub fn filter(&self, host: usize, rules: &str) {
        let chain = format!("chain input {{ type filter hook input priority 0\n{rules}\n}}");
        let table =
            format!("table inet filter\ndelete table inet filter\ntable inet filter {{\n{chain}\n}}\n");
        self.on(host, "nft").args(["-f", "-"]).input(table).run().healthy();
    }

    /// Changes a byte in one of every hundred TCP packets that `host` receives on `network`, in place of any
    /// [filter](Self::filter). It is at each of `offsets` in the payload in turn. A virtual link checks no TCP checksum.
    pub fn corrupt(&self, host: usize, network: &str, offsets: &[usize]) {
        // Otherwise a packet is up to 64 KiB.
        for sender in 0..self.hosts {
            ip(&self.namespace(sender), &format!("link set {network} gso_max_segs 1"));
        }
        let mut rules = format!("iifname != {network} accept\nmeta l4proto != tcp accept\n");
        // Short packets are counted apart, or those of long messages would take nearly every turn. Bare acknowledgements
        // have 52 bytes.
        for (lengths, most) in [("53-199", 147), ("200-65535", usize::MAX)] {
            let offsets = Vec::from_iter(offsets.iter().filter(|&&offset| offset < most));
            let period = 100 * offsets.len().max(1);
            rules += &format!("meta length {lengths} meta mark set numgen inc mod {period} offset 1\n");
            for (turn, offset) in offsets.into_iter().enumerate() {
                let (mark, byte) = (100 * (turn + 1), format!("@ih,{},8", 8 * offset));
                rules += &format!("meta length {lengths} meta mark {mark} {byte} set 0xa5\n");
            }
        }
        self.filter(host, &rules);
    }

    /// Ends either kind of cut.
    pub fn heal(&self, host: usize, network: &str) {
        ip(&self.switch(), &format!("link set {network}-{host} master {network}"));
        ip(&self.namespace(host), &format!("link set {network} up"));
    }

    fn namespace(&self, host: usize) -> String {
        format!("{}-{}", self.stem, Cluster::name(host))
    }

    fn switch(&self) -> String {
        format!("{}-switch", self.stem)
    }

    fn namespaces(&self) -> impl Iterator<Item = String> {
        (0..self.hosts).map(|host| self.namespace(host)).chain([self.switch()])
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        for namespace in self.namespaces() {
            // After a failed start, some were never made.
            _ = Command::new("ip").args(["netns", "delete", &namespace]).output();
        }
    }
}

fn is_up(link: &str) -> bool {
    link.split_whitespace().nth(1) == Some("UP")
}

/// Runs `ip` commands, one a line, and returns what they print. Long output would look up the name of every
/// namespace, and complain about one that another test is just making.
#[track_caller]
fn ip(namespace: &str, commands: &str) -> String {
    Job::new("ip")
        .args(["-brief", "-n", namespace, "-batch", "-"])
        .input(format!("{commands}\n"))
        .run()
        .healthy()
        .into()
}
