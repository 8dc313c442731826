//! What climbs the tree of daemons to `mpirun`, and what comes back down.
//!
//! The tree may lose or repeat any of it. So a daemon numbers its reports and keeps them until it has a receipt, and
//! a question can be asked twice.

use std::collections::BTreeMap;
use std::ffi::OsString;

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use crate::control::{Exit, OutputSource, Phase};

/// One message upwards, for any number of hosts.
#[derive(Default, Serialize, Deserialize)]
pub struct Batch {
    pub reports: Vec<Report>,
    pub questions: Vec<Question>,
}

/// One message downwards.
#[derive(Default, Serialize, Deserialize)]
pub struct Replies {
    /// The host and the number of each report that has reached `mpirun` through another host.
    pub receipts: Vec<(usize, u64)>,
    pub answers: Vec<Answer>,
}

#[derive(Serialize, Deserialize)]
pub struct Report {
    /// A daemon that is in no tree may not know its number. Then it is the sender's.
    pub host: Option<usize>,
    pub number: u64,
    /// Present once all of the host's ranks are at the fence or have ended: how many fences it had passed by then.
    pub completes: Option<u32>,
    pub updates: Vec<Update>,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub enum Update {
    /// Empty at the stream's end.
    Output {
        source: OutputSource,
        #[serde(with = "serde_bytes")]
        bytes: Vec<u8>,
    },
    InputTaken {
        wants_more: bool,
    },
    Put {
        rank: u32,
        key: String,
        value: ByteBuf,
    },
    /// Each of the host's ranks, and its process.
    Started(Vec<(u32, u32)>),
    /// Answers [`crate::control::ToDaemon::Publish`].
    Published,
    Arrived(Arrivals),
    /// A rank has ended while it waited at the fence that follows so many others.
    Withdrawn {
        fences: u32,
    },
    Expect {
        rank: u32,
    },
    /// PMI's name service: sets the port if one is given, and asks for it.
    Name {
        asker: u32,
        service: String,
        port: Option<String>,
    },
    /// A rank runs on another MPI.
    Unswapped,
    Abort {
        rank: u32,
        status: i32,
        cause: String,
    },
    Crashed {
        rank: u32,
        signal: i32,
        report: String,
    },
    Ended {
        rank: u32,
        exit: Exit,
        phase: Phase,
    },
    NoDirectory(OsString),
    FailureNote(String),
    /// From outside the job, `SIGTERM` has reached the daemon, or the script around this rank's program.
    Terminated(Option<u32>),
    /// The names of the processes that a long [`crate::control::ToDaemon::Drain`] is waiting for.
    Lingering(String),
    /// The names of the processes that were sent `SIGKILL`.
    Killed(String),
    /// Slurm has sent this signal to every process of the daemon's step.
    StepSignalled(i32),
}

/// Some ranks at the fence.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Arrivals {
    pub ranks: usize,
    /// One of them requires every rank, so ranks that have exited are not excused.
    pub needs_all: bool,
    /// One of them that runs on Hawser, and one that runs on another MPI.
    pub on_hawser: Option<u32>,
    pub unswapped: Option<u32>,
}

impl Arrivals {
    pub fn and(self, more: Arrivals) -> Arrivals {
        Arrivals {
            ranks: self.ranks + more.ranks,
            needs_all: self.needs_all || more.needs_all,
            on_hawser: self.on_hawser.or(more.on_hawser),
            unswapped: self.unswapped.or(more.unswapped),
        }
    }
}

/// What a node's ranks have put under one key.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Topic {
    /// How many fences the asker has passed. An answer holds until the next.
    pub fences: u32,
    /// For a value that belongs to no rank, this is the same as [`Question::rank`].
    pub node: u32,
    pub key: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Question {
    pub topic: Topic,
    /// Whose value is needed: a rank's, `WHOLE_JOB`'s or `ALL_RANKS`'s.
    pub rank: u32,
    /// For `ALL_RANKS`, the value to agree on if there is none yet.
    pub proposal: Option<Vec<u8>>,
}

/// By rank.
pub type Values = BTreeMap<u32, ByteBuf>;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Answer {
    pub topic: Topic,
    pub values: Values,
}
