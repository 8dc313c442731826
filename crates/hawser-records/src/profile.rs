//! One rank's profile. A job's is a folder with a file `RANK.json` for each rank.

use std::io::{self, Write};

use serde::{Deserialize, Serialize};

use crate::Unreadable;
use crate::event::LinkEvent;

pub const VERSION: u32 = 1;
/// A call that moves at most this much is counted as small.
pub const SMALL_BYTES: u64 = 256;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Format {
    #[default]
    #[serde(rename = "profile")]
    Profile,
}

/// What kind of work an MPI procedure does.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Class {
    Send,
    Receive,
    /// It waits for requests, or for a message to come.
    Wait,
    /// It asks the same, and does not wait.
    Test,
    Collective,
    OneSided,
    File,
    #[default]
    #[serde(other)]
    Other,
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

/// A program or library that has call sites.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(default)]
pub struct Object {
    pub path: String,
    /// These tell whether the file is still the one that ran.
    pub bytes: u64,
    pub modified: i64,
}

/// The calls of one procedure from one place.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Site {
    pub call: String,
    pub class: Class,
    /// An index into the objects, and the linker's address of a byte of the call there.
    #[serde(skip_serializing_if = "is_default")]
    pub at: Option<(u32, u64)>,
    pub calls: u64,
    pub ns: u64,
    /// The part of `ns` in which a partner was late.
    #[serde(skip_serializing_if = "is_default")]
    pub waiting_ns: u64,
    #[serde(skip_serializing_if = "is_default")]
    pub bytes: u64,
    /// The calls whose size is known, and those of them that were small.
    #[serde(skip_serializing_if = "is_default")]
    pub messages: u64,
    #[serde(skip_serializing_if = "is_default")]
    pub small_messages: u64,
}

/// What a rank has had to do with another.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Peer {
    /// `None` is all the rest: wildcards, other jobs, and peers beyond those that are listed.
    #[serde(skip_serializing_if = "is_default")]
    pub rank: Option<u32>,
    /// Sends and one-sided calls to it.
    #[serde(skip_serializing_if = "is_default")]
    pub messages: u64,
    #[serde(skip_serializing_if = "is_default")]
    pub bytes: u64,
    /// Idle time before a transfer with it had matched, or until it had taken a send.
    #[serde(skip_serializing_if = "is_default")]
    pub waiting_ns: u64,
    /// Idle time while a long message was on its way from it, and the size of all such messages.
    #[serde(skip_serializing_if = "is_default")]
    pub moving_ns: u64,
    #[serde(skip_serializing_if = "is_default")]
    pub pulled_bytes: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct RankProfile {
    pub hawser: Format,
    pub version: u32,
    pub job: String,
    #[serde(default)]
    pub is_spawned: bool,
    pub program: String,
    pub rank: u32,
    pub ranks: u32,
    pub host: String,
    /// The CPUs that it may use, as inclusive ranges.
    #[serde(default)]
    pub cpus: Vec<(u32, u32)>,
    /// When `MPI_Init` returned, since 1970. All other times count from there.
    pub start_ns: u64,
    pub elapsed_ns: u64,
    /// False unless the rank got through `MPI_Finalize`.
    pub is_complete: bool,
    /// The call that it was in, whose time so far is among the sites.
    #[serde(default)]
    pub in_call: Option<String>,
    /// How long its main thread ran, and how long that was ready to but had no CPU.
    #[serde(default)]
    pub cpu_ns: u64,
    #[serde(default)]
    pub run_queue_ns: u64,
    /// The waiting that was done in loops of tests, with the time between the tests.
    #[serde(default)]
    pub polling_ns: u64,
    #[serde(default)]
    pub objects: Vec<Object>,
    #[serde(default)]
    pub sites: Vec<Site>,
    #[serde(default)]
    pub peers: Vec<Peer>,
    /// Each transport and device, and the bytes that it has carried from this rank.
    #[serde(default)]
    pub paths: Vec<(String, u64)>,
    /// Only a host's first rank has them.
    #[serde(default)]
    pub events: Vec<LinkEvent>,
    /// The first calls, each as an index into the sites, its start and its length.
    #[serde(default)]
    pub trace: Vec<(u32, u64, u64)>,
}

impl RankProfile {
    pub fn parse(json: &[u8]) -> Result<Self, Unreadable> {
        crate::parse(json, VERSION, |profile: &Self| profile.version)
    }

    pub fn write(&self, out: &mut dyn Write) -> io::Result<()> {
        Ok(serde_json::to_writer(out, self)?)
    }
}
