//! What a rank says about itself to its peers and to `hawser inspect`, and how that is put into words.
//!
//! Each rank listens on an abstract Unix socket, for its owner alone. A connection carries one question and its answer.

use std::collections::BTreeMap;
use std::fmt::Write as _;
use std::io::{self, Read, Write};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::wire;

/// The job and the rank follow. The number is raised with every change to the messages below.
pub const SOCKET_PREFIX: &str = "hawser-job5-";
/// Where Slurm, PBS and LSF give their job's number.
pub const BATCH_JOB_VARIABLES: [&str; 3] = ["SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID"];
/// How many ranks of a group are described one by one.
const RANKS_IN_DETAIL: usize = 4;
const MAX_RANGES: usize = 12;

#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Question {
    /// A liveness probe, with an empty answer.
    Alive,
    /// Asks for the right to report why the job ends. Only the first asker gets it.
    MayReport,
    /// Answered with a list of [`Status`]. Unless `is_thorough`, a busy rank's engine is not locked for details,
    /// and no [`Sample`] is begun.
    Status { scope: Scope, is_thorough: bool },
    /// Whether that rank's host answers the one that is asked.
    Reaches(u32),
    /// The rank is cut off from most of its job, which is about to go on without it. It ends, and gives no answer.
    DropOut,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Scope {
    Rank,
    /// The rank's node, and those below it in the tree of nodes that starts at `root`.
    Branch {
        root: u32,
    },
    Job,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Activity {
    #[default]
    NoAnswer,
    /// Outside MPI.
    Computing,
    InCall,
    /// It has made a call within the last second.
    Communicating,
    Finished,
}

/// A collective call that a rank is in, or for which it holds an unreceived message.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct CollectiveCall {
    /// The communicator's context, and the call's place among its collectives.
    pub turn: (u64, i32),
    pub name: String,
    pub rank: u32,
    pub communicator: String,
}

/// Reported by a quiescent rank: nothing can happen in it until another rank acts.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Quiescence {
    /// An activity counter. If it is the same in two surveys, nothing happened between them.
    pub mark: u64,
    /// The fewest polls that any waiting thread has made. `None` for a rank that has finalized.
    pub looks: Option<u32>,
    pub other_threads: Option<OtherThreads>,
}

/// A waiting rank's threads that are outside MPI.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum OtherThreads {
    /// The thread level forbids them to call MPI now, but programs break that promise.
    Barred,
    /// They may call MPI, and none is at work.
    Idle {
        /// Only another thread or a signal can wake any of them.
        are_parked: bool,
        /// Their processor time, in hundredths of a second.
        ticks: u64,
    },
}

/// Where a rank's time has gone since the last thorough question, as shares of that time.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Sample {
    pub in_mpi: f32,
    /// The ranks that it has waited for, the longest wait first.
    pub awaited: Vec<(u32, f32)>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Status {
    pub rank: u32,
    pub ranks: u32,
    pub host: String,
    pub pid: u32,
    pub activity: Activity,
    /// The call that it is in, or else its last.
    pub call: String,
    pub seconds: u64,
    pub waits: Vec<String>,
    pub notes: Vec<String>,
    pub collectives: Vec<CollectiveCall>,
    pub rest: Option<Quiescence>,
    pub paths: Vec<String>,
    pub events: Vec<String>,
    pub sample: Option<Sample>,
}

fn address(job: u64, rank: u32) -> io::Result<SocketAddr> {
    SocketAddr::from_abstract_name(format!("{SOCKET_PREFIX}{job:016x}-{rank}"))
}

pub fn listen(job: u64, rank: u32) -> io::Result<UnixListener> {
    UnixListener::bind_addr(&address(job, rank)?)
}

/// Checks that the other end belongs to our user, and sets the timeouts.
pub fn admit(stream: UnixStream, limit: Duration) -> io::Result<UnixStream> {
    if !hawser_sys::process::peer_of(&stream)?.is_our_users {
        return Err(io::Error::new(io::ErrorKind::PermissionDenied, "the job is another user's"));
    }
    stream.set_read_timeout(Some(limit))?;
    stream.set_write_timeout(Some(limit)).and(Ok(stream))
}

/// A stopped rank accepts nothing, so connecting must not wait for room in its queue.
pub fn call(job: u64, rank: u32, limit: Duration) -> io::Result<UnixStream> {
    use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let socket =
        UnixStream::from(rustix::net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?);
    rustix::net::connect(
        &socket,
        &SocketAddrUnix::new_abstract_name(address(job, rank)?.as_abstract_name().unwrap_or_default())?,
    )?;
    socket.set_nonblocking(false)?;
    admit(socket, limit)
}

pub fn send(mut stream: impl Write, message: &impl Serialize) -> io::Result<()> {
    stream.write_all(&wire::summed_frame(message))
}

pub fn ask<T: DeserializeOwned>(mut stream: impl Read + Write, question: Question) -> io::Result<T> {
    send(&mut stream, &question).and_then(|()| wire::read_summed(stream))
}

/// Ascending numbers, as in `ranks 0-3,8`.
pub fn name_ranks(ranks: &[u32]) -> String {
    let show = |run: &[u32]| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    };
    let ranges = Vec::from_iter(ranks.chunk_by(|a, b| a + 1 == *b).map(show));
    match ranges.len() {
        _ if ranks.len() == 1 => format!("rank {}", ranks[0]),
        ..=MAX_RANGES => format!("ranks {}", ranges.join(",")),
        _ => format!("{} ranks ({},...)", ranks.len(), ranges[..MAX_RANGES].join(",")),
    }
}

/// The ranks grouped by what they are doing. The smallest group comes first, since it usually holds up the rest.
pub fn describe(statuses: &[Status]) -> Vec<String> {
    let mut groups = BTreeMap::<_, Vec<&Status>>::new();
    for status in statuses {
        let call = if status.activity == Activity::Communicating { "" } else { &status.call };
        groups.entry((status.activity, call)).or_default().push(status);
    }
    let mut groups = Vec::from_iter(groups);
    groups.sort_by_key(|(_, members)| members.len());
    let mut lines = mismatches(statuses);
    for ((activity, call), members) in groups {
        let (least, most) = members
            .iter()
            .fold((u64::MAX, 0), |(least, most), one| (least.min(one.seconds), most.max(one.seconds)));
        let time = if least == most { format!("{most} s") } else { format!("{least}-{most} s") };
        let doing = match activity {
            Activity::NoAnswer => "no answer: stopped, gone or out of reach".into(),
            Activity::Computing => format!("outside MPI for {time}, since {call}"),
            Activity::InCall => format!("in {call} for {time}"),
            Activity::Communicating => "making MPI calls".into(),
            Activity::Finished => "finished with MPI".into(),
        };
        lines.push(format!("{}: {doing}", name_ranks(&Vec::from_iter(members.iter().map(|one| one.rank)))));
        for one in members
            .iter()
            .filter(|one| {
                !matches!(activity, Activity::Communicating | Activity::NoAnswer) && !one.host.is_empty()
            })
            .take(RANKS_IN_DETAIL)
        {
            let mut line = format!("  rank {} (process {} on {})", one.rank, one.pid, one.host);
            let details =
                one.waits.iter().map(|wait| format!("waits {wait}")).chain(one.notes.iter().cloned());
            details.enumerate().for_each(|(index, detail)| {
                _ = write!(line, "{} {detail}", if index > 0 { ";" } else { "" })
            });
            lines.push(line);
        }
    }
    lines
}

/// A line for each collective call that is not the same call on all ranks.
fn mismatches(statuses: &[Status]) -> Vec<String> {
    let mut calls = Vec::from_iter(statuses.iter().flat_map(|status| &status.collectives));
    calls.sort();
    calls.dedup_by_key(|call| (call.turn, call.name.clone(), call.rank));
    let differing =
        calls.chunk_by(|a, b| a.turn == b.turn).filter(|same| same[0].name != same[same.len() - 1].name);
    let line = |same: &[&CollectiveCall]| {
        let side = |calls: &[&CollectiveCall]| {
            format!(
                "{} on {}",
                calls[0].name,
                name_ranks(&Vec::from_iter(calls.iter().map(|call| call.rank)))
            )
        };
        let sides = Vec::from_iter(same.chunk_by(|a, b| a.name == b.name).map(side));
        format!(
            "mismatched collectives on {}: the same call is {}",
            same[0].communicator,
            sides.join(", but ")
        )
    };
    differing.map(line).collect()
}
