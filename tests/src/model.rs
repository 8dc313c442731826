//! A model fabric that lasts as long as one test: hosts `node0`, `node1`, ... with the adapters of a profile.
//! `lab/model-fabric.md` has the options, faults and counters.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::io::PipeWriter;
use std::ops::Sub;
use std::path::PathBuf;

use crate::{Abi, Job, Running, cannot_run, compile_with, have, prefix, repository};

pub const PROFILES: [&str; 6] = ["mlx4-ib", "mlx5-ib", "mlx5-roce", "irdma-roce", "hfi1", "eight-rails"];

pub struct Model {
    hosts: usize,
    fabric: Running,
    /// The fabric ends when this closes, even if the test is killed.
    _lifeline: PipeWriter,
}

impl Model {
    /// `options` are further ones of `lab/model-fabric`. Where it cannot work, `group` [`cannot_run`].
    pub fn new(group: &str, hosts: usize, profile: &str, options: &[&str]) -> Option<Model> {
        have(group, &["ip", "nsenter", "unshare", "/usr/include/infiniband/verbs.h"]).then_some(())?;
        if Job::new("unshare").args(["--net", "--mount", "true"]).run().status != 0 {
            cannot_run(group, "it needs root, with the right to make namespaces");
            return None;
        }
        let (input, _lifeline) = std::io::pipe().unwrap();
        let start = command().args(["--hosts", &hosts.to_string(), "--profile", profile]).args(options);
        let mut fabric = start.args(["--", "sh", "-c", "echo ready; exec cat"]).stdin(input).start();
        fabric.expect_while_running("ready");
        Some(Model { hosts, fabric, _lifeline })
    }

    fn join(&self) -> Job {
        command().args(["--join", &self.fabric.pid().as_raw_nonzero().to_string()])
    }

    /// `program`, to run on `host`, with `HAWSER_AGENT` set to reach the others.
    pub fn on(&self, host: usize, program: impl AsRef<OsStr>) -> Job {
        self.join().args(["on", &format!("node{host}")]).arg(program)
    }

    /// Our `mpirun` on host 0, for that many ranks on every host. Add the program with [`Job::arg`].
    pub fn mpirun(&self, ranks_per_host: u32) -> Job {
        let hosts = Vec::from_iter((0..self.hosts).map(|host| format!("node{host}:{ranks_per_host}")));
        self.on(0, prefix().join("bin/mpirun")).args(["--oversubscribe", "-H", &hosts.join(",")])
    }

    /// As in `cut node1 0`, `down node1 mlx5_0:1`, `remove node0 mlx5_1` or `heal node1 all`.
    #[track_caller]
    pub fn fault(&self, words: &str) {
        self.join().args(words.split(' ')).run().healthy();
    }

    /// Since the fabric started. Subtract one from another for what happened between.
    pub fn counts(&self) -> Counts {
        let parse = |line: &str| {
            let [host, port, name, value] = line.split(' ').collect::<Vec<_>>()[..] else { panic!("{line}") };
            ([host, port, name].map(String::from), value.parse().unwrap())
        };
        Counts(self.join().arg("counts").run().healthy().lines().map(parse).collect())
    }
}

/// Builds `tests/programs/verbs/<name>.c`, which uses libibverbs and no MPI.
pub fn verbs_program(name: &str) -> PathBuf {
    compile_with(&format!("verbs/{name}"), Abi::Standard, &["-Wl,--as-needed", "-libverbs"])
}

fn command() -> Job {
    Job::new(repository().join("lab/model-fabric"))
}

/// By host, port and name.
#[derive(Clone, Debug)]
pub struct Counts(BTreeMap<[String; 3], u64>);

impl Counts {
    /// The sum over the whole fabric.
    #[track_caller]
    pub fn total(&self, name: &str) -> u64 {
        self.sum(name, |_, _| true)
    }

    /// The sum over one host's ports.
    #[track_caller]
    pub fn of_host(&self, host: usize, name: &str) -> u64 {
        self.sum(name, |on, _| on == format!("node{host}"))
    }

    /// `port` is like `mlx5_0:1`.
    #[track_caller]
    pub fn of_port(&self, host: usize, port: &str, name: &str) -> u64 {
        self.sum(name, |on, at| on == format!("node{host}") && at == port)
    }

    /// The port of `host` at which this counter is highest.
    pub fn busiest_port(&self, host: usize, name: &str) -> &str {
        let own =
            self.0.iter().filter(|([on, _, counter], _)| *on == format!("node{host}") && counter == name);
        &own.max_by_key(|(_, value)| **value).expect("there is no such counter").0[1]
    }

    #[track_caller]
    fn sum(&self, name: &str, is_wanted: impl Fn(&str, &str) -> bool) -> u64 {
        let wanted =
            self.0.iter().filter(|([host, port, counter], _)| counter == name && is_wanted(host, port));
        wanted.map(|(_, value)| *value).reduce(|sum, value| sum + value).expect("there is no such counter")
    }
}

impl Sub<&Counts> for Counts {
    type Output = Counts;

    fn sub(mut self, earlier: &Counts) -> Counts {
        self.0.iter_mut().for_each(|(key, value)| *value = value.saturating_sub(earlier.0[key]));
        self
    }
}
