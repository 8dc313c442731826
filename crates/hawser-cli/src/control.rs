//! The messages between `mpirun` and a daemon.
//!
//! A daemon that talks over its agent first writes [`GREETING`] and [`protocol_version`], and gets an empty message
//! back. The rest travels on a [`crate::control_link`]:
//!
//! 1. The daemon sends [`ToMpirun::Ready`].
//! 2. `mpirun` sends [`ToDaemon::Routes`] if the host is remote, and [`ToDaemon::Launch`] if it has ranks.
//! 3. The daemon sends [batches](crate::report), here or by way of its [`ToDaemon::Parent`].
//! 4. `mpirun` ends with [`ToDaemon::End`] or [`ToDaemon::Drain`], and the daemon answers [`ToMpirun::Done`].

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::time::Duration;

use hawser_boot::{NodeMap, PortRange};
use hawser_net::wire_up::Secret;
use serde::{Deserialize, Serialize};

use crate::control_link::ListenAddress;
use crate::report::{Batch, Replies};
use crate::topology::Topology;

/// Ends whatever a remote login prints before the daemon starts.
pub const GREETING: &[u8] = b"\n\0hawser daemon\0\n";
pub const MAX_MESSAGE_BYTES: usize = 256 << 20;
/// A daemon stops sending a rank's stream while this much of it has yet to be printed.
pub const OUTPUT_WINDOW_BYTES: usize = 64 << 10;

/// The exit status of a daemon whose agent does not carry its input and output. It is started again, to call back.
pub const UNHEARD: u8 = 86;
/// The owner of PMI's values, whose keys are global to the job.
pub const WHOLE_JOB: u32 = u32::MAX;

/// Raised with every change to the messages below, or to how they travel.
const REVISION: u32 = 12;

pub fn protocol_version() -> String {
    format!("{} ({}.{REVISION})", crate::VERSION, hawser_boot::wire::VERSION)
}

#[derive(Serialize, Deserialize)]
pub enum ToDaemon {
    /// How to reach `mpirun` without the agent. The answer is [`ToMpirun::Routes`].
    Routes {
        secret: Secret,
        host: usize,
        mpirun: ListenAddress,
        patience: Duration,
        ports: PortRange,
    },
    /// The daemon to report through, in a job of more hosts than `HAWSER_FAN_OUT`.
    Parent {
        host: usize,
        address: ListenAddress,
    },
    Launch(Box<Launch>),
    /// A piece of standard input, for the [`Readers`]. An empty one is the end of input.
    Input(#[serde(with = "serde_bytes")] Vec<u8>),
    Printed {
        source: OutputSource,
        bytes: usize,
    },
    /// Only to be acknowledged.
    Heartbeat,
    Fenced,
    /// These ranks are gone, and the job goes on.
    Died(Vec<u32>),
    Replies(Replies),
    /// Report the values that have been put so far. Another host needs one before the fence.
    Publish,
    /// Answers [`crate::report::Update::Name`].
    Name {
        asker: u32,
        port: Option<String>,
    },
    /// Signal each rank's MPI program, but not its wrapper scripts, nor a program that does not handle the signal.
    SignalRanks(i32),
    SignalAll(i32),
    /// Kill whatever is left after `grace` at the latest, and send the last output.
    End {
        grace: Duration,
    },
    /// Every rank has ended. Wait for the output that is still being written, and then kill whatever is left.
    Drain,
}

#[derive(Serialize, Deserialize)]
pub enum ToMpirun {
    Ready {
        topology: Topology,
        cpus: u32,
    },
    Routes(ListenAddress),
    Batch(Batch),
    /// The path of that name has changed bytes on their way to the daemon.
    Damaged(String),
    Done,
}

/// One node's part of a job.
#[derive(Serialize, Deserialize)]
pub struct Launch {
    /// Tells this job from others.
    pub job_name: String,
    pub apps: Vec<App>,
    pub ranks: Vec<RankSpec>,
    pub nodes: NodeMap,
    pub universe_size: u32,
    pub host_name: String,
    pub directory: OsString,
    pub environment: Vec<(OsString, OsString)>,
    pub readers: Readers,
    pub merges_output: bool,
    /// The port of the job that spawned this one.
    pub parent: Option<String>,
    /// From which each daemon derives the ranks' secrets.
    pub seed: Secret,
    /// The value of [`hawser_boot::wire::SLOTS_KEY`].
    pub slots: Option<Vec<u8>>,
    /// How many hosts with ranks report through this one, itself included.
    pub hosts_in_branch: usize,
    /// [`ToDaemon::Parent`] has come, or will unless the parent cannot listen.
    pub has_parent: bool,
    /// Present if `mpirun` may go on without this host. Its ranks must then not outlast so long an outage.
    pub lease: Option<Duration>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct App {
    pub program: OsString,
    pub arguments: Vec<OsString>,
    /// These override [`Launch::environment`].
    pub environment: Vec<(OsString, OsString)>,
    /// Relative to [`Launch::directory`].
    pub directory: Option<OsString>,
    /// Where to look for the program first.
    pub search_path: Option<OsString>,
    /// Applied once all variables are set.
    pub edits: Vec<Edit>,
}

/// A change to a rank's start that depends on its host or on its number.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Edit {
    /// Removes the variables that this [`covers`].
    Unset(OsString),
    /// Sets a variable, unless the host has a value of its own.
    Default(OsString, OsString),
    Extend {
        name: OsString,
        separator: OsString,
        value: OsString,
        at_front: bool,
    },
    /// Gives each rank this many of the host's GPUs.
    Gpus(u32),
    /// Adds the rank's number to the name that its program is called by.
    IndexName,
}

/// Whether `pattern` matches `name`: exactly, or by a prefix and a trailing `*`.
pub fn covers(pattern: &OsStr, name: &OsStr) -> bool {
    pattern.as_bytes().strip_suffix(b"*").map_or(pattern == name, |start| name.as_bytes().starts_with(start))
}

pub fn is_among(name: &OsStr, patterns: &[&str]) -> bool {
    patterns.iter().any(|pattern| covers(pattern.as_ref(), name))
}

#[derive(Serialize, Deserialize)]
pub struct RankSpec {
    pub rank: u32,
    pub app: u32,
    /// With none, the rank is unbound.
    pub cpus: Vec<u32>,
}

/// The ranks that get `mpirun`'s standard input.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Readers {
    None,
    One(u32),
    All,
}

impl Default for Readers {
    fn default() -> Readers {
        Readers::One(0)
    }
}

impl Readers {
    pub fn include(self, rank: u32) -> bool {
        self == Readers::All || self == Readers::One(rank)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct OutputSource {
    pub rank: u32,
    pub stream: OutputStream,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum OutputStream {
    Stdout,
    Stderr,
}

impl OutputStream {
    pub fn name(self) -> &'static str {
        ["stdout", "stderr"][self as usize]
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Exit {
    Status(i32),
    Signal(i32),
    /// The MPI program is gone, while the script that started it runs on.
    Unseen,
}

/// How far a rank has come.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Phase {
    BeforeInit,
    Initialized,
    Finalized,
}
