//! A rank's client for whatever launcher started it.
//!
//! Each kind of launcher is a [`Backend`]. A task that is one of several never becomes a singleton by accident.

mod daemon_client;
mod external;
mod missing_tasks;
mod node_share;
mod pmi;
mod pmix;
mod shared_socket;
mod siblings;
mod singleton;
mod unsupported;

use std::fmt::{self, Display};
use std::io::{self, Cursor, IoSlice, Write};
use std::os::fd::BorrowedFd;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::time::Duration;

use hawser_sys::{process, streams};

use self::daemon_client::DaemonClient;
use self::external::External;
use self::singleton::Singleton;
use crate::BootError;
use crate::wire::RankInfo;

pub const MAX_KEY_BYTES: usize = 256;
pub const MAX_VALUE_BYTES: usize = 64 << 10;

/// An aborting rank waits this long to be killed. Were it to exit first, its peers might report that instead.
const ABORT_TIMEOUT: Duration = Duration::from_secs(3);
const LONGEST_ABORT_SECONDS: u32 = 4;

/// What ranks prove to each other that they know.
pub type Secret = [u8; 32];

/// All that a rank may ask of a launcher.
trait Backend: Send + Sync {
    fn put(&self, key: &str, value: &[u8]) -> io::Result<()>;
    fn fence(&self) -> io::Result<()>;
    fn get(&self, rank: u32, key: &str) -> io::Result<Option<Vec<u8>>>;
    /// Asks the launcher to abort the job, and returns whether it will. Calls `tell_user` unless the launcher prints
    /// the cause itself.
    fn abort(&self, status: i32, cause: &str, tell_user: &dyn Fn()) -> bool;
    fn finalize(&self) -> io::Result<()>;
    fn hangup_fd(&self) -> Option<BorrowedFd<'_>>;

    fn secret(&self) -> io::Result<Secret> {
        hawser_sys::random::random_bytes()
    }

    fn job_id(&self) -> Option<u64> {
        None
    }

    fn commit(&self) -> io::Result<()> {
        Ok(())
    }

    fn is_starting(&self) -> bool {
        false
    }

    fn last_fence(&self) -> io::Result<()> {
        self.fence()
    }

    /// Returns the first value proposed for `key`, or `None` if the launcher cannot agree on one without a fence.
    fn propose(&self, _key: &str, _value: &[u8]) -> io::Result<Option<Vec<u8>>> {
        Ok(None)
    }

    fn expect(&self, _rank: u32) -> io::Result<()> {
        Ok(())
    }

    fn await_deaths(&self) -> Option<Vec<u32>> {
        None
    }

    /// A name that tells this job from the others on its host.
    fn job(&self) -> Option<&str> {
        None
    }

    /// Returns whether the launcher will tell the user.
    fn hand_over_crash(&self, _signal: i32, _report: &str) -> bool {
        false
    }

    /// Returns whether the launcher will tell the user, should the job fail.
    fn hand_over_failure_note(&self, _text: &str) -> bool {
        false
    }
}

/// Calls block. Any of them may be made while another thread is inside one.
pub struct Launcher {
    info: RankInfo,
    nodes: Vec<u32>,
    local_ranks: Vec<u32>,
    has_daemon: bool,
    /// A socket name that the first failing rank on this host binds, so that only one reports.
    claim: Option<SocketAddr>,
    backend: Box<dyn Backend>,
}

impl Launcher {
    /// Joins the job that this process is a rank of. With no launcher, and in a process that a rank
    /// started after joining, that is a new job of one rank.
    pub fn connect() -> Result<Launcher, BootError> {
        streams::reserve_closed();
        // Our daemon removes other launchers' variables. If some are set, that launcher is nested inside our job, and
        // is the one to join.
        match External::join()? {
            external::Joined::Rank(info, external) => return Ok(Launcher::new(info, *external)),
            external::Joined::ChildOfRank => {}
            external::Joined::NoOffer => match DaemonClient::join()? {
                daemon_client::Joined::Rank(info, daemon_client) => {
                    return Ok(Launcher { has_daemon: true, ..Launcher::new(info, daemon_client) });
                }
                daemon_client::Joined::ChildOfRank => {}
                daemon_client::Joined::NoDaemon => {
                    unsupported::refuse_task_of_many(|name| std::env::var(name).ok())?
                }
            },
        }
        Ok(Launcher::new(Singleton::info(), Singleton::default()))
    }

    fn new(info: RankInfo, backend: impl Backend + 'static) -> Launcher {
        let nodes = info.nodes.nodes();
        let here = nodes[info.rank as usize];
        let local_ranks =
            (0..).zip(&nodes).filter(|(_, node)| **node == here).map(|(rank, _)| rank).collect();
        let claim = backend.job().map(external::name_of);
        Launcher { local_ranks, nodes, info, has_daemon: false, claim, backend: Box::new(backend) }
    }

    /// Whether our `mpirun` watches over the job. If not, the ranks must notice and report failures themselves.
    pub fn has_daemon(&self) -> bool {
        self.has_daemon
    }

    pub fn rank(&self) -> u32 {
        self.info.rank
    }

    pub fn size(&self) -> u32 {
        self.nodes.len() as u32
    }

    pub fn universe_size(&self) -> u32 {
        self.info.universe_size
    }

    pub fn app_number(&self) -> u32 {
        self.info.app_number
    }

    /// Nodes are numbered from 0 without gaps, in the order of their lowest ranks.
    pub fn node_of(&self, rank: u32) -> u32 {
        self.nodes[rank as usize]
    }

    /// The ranks on this node in ascending order, this one included.
    pub fn local_ranks(&self) -> &[u32] {
        &self.local_ranks
    }

    pub fn host_name(&self) -> &str {
        &self.info.host_name
    }

    /// Whether the ranks on this node outnumber the CPUs that they may use.
    pub fn is_oversubscribed(&self) -> bool {
        self.info.is_oversubscribed
    }

    /// The port of the job that spawned this one.
    pub fn parent_port(&self) -> Option<&str> {
        self.info.parent.as_deref()
    }

    /// The secret for one start of MPI. It waits for no other rank. All ranks get the same one, unless there is a
    /// [`Self::job_id`]: then each node has its own.
    pub fn secret(&self) -> Result<Secret, BootError> {
        Ok(self.backend.secret()?)
    }

    /// What tells this job from others, where no job-wide secret does.
    pub fn job_id(&self) -> Option<u64> {
        self.backend.job_id()
    }

    /// Starts to publish what has been put, and waits for no other rank.
    pub fn commit(&self) -> Result<(), BootError> {
        Ok(self.backend.commit()?)
    }

    /// Whether some rank may have yet to commit. Our daemon does not tell: see [`Self::expect`].
    pub fn is_starting(&self) -> bool {
        self.backend.is_starting()
    }

    /// Sets a value for every rank to read, after the next fence at the latest.
    pub fn put(&self, key: &str, value: &[u8]) -> Result<(), BootError> {
        within("key", key.len(), MAX_KEY_BYTES)?;
        within("value", value.len(), MAX_VALUE_BYTES)?;
        Ok(self.backend.put(key, value)?)
    }

    /// Returns once every rank has called it.
    pub fn fence(&self) -> Result<(), BootError> {
        Ok(self.backend.fence()?)
    }

    /// The fence of `MPI_Finalize`. It does not wait for ranks that have exited, if the launcher can tell which have.
    pub fn last_fence(&self) -> Result<(), BootError> {
        Ok(self.backend.last_fence()?)
    }

    /// The first value that any rank has proposed for `key` since the last fence. Only our daemon can tell, and
    /// it also shows what ranks put without a fence.
    pub fn propose(&self, key: &str, value: &[u8]) -> Result<Option<Vec<u8>>, BootError> {
        Ok(self.backend.propose(key, value)?)
    }

    /// Makes it an error for `rank` to end without having started MPI.
    pub fn expect(&self, rank: u32) -> Result<(), BootError> {
        Ok(self.backend.expect(rank)?)
    }

    /// Waits for news of ranks that have died. `None` if there will be none, as from any launcher but our own.
    pub fn await_deaths(&self) -> Option<Vec<u32>> {
        self.backend.await_deaths()
    }

    /// What `rank` has put under `key`.
    pub fn get(&self, rank: u32, key: &str) -> Result<Vec<u8>, BootError> {
        within("key", key.len(), MAX_KEY_BYTES)?;
        let is_starting = self.is_starting();
        self.backend.get(rank, key)?.ok_or_else(|| match is_starting {
            true => BootError::NotStarted(rank),
            false => BootError::NoSuchKey { rank, key: key.into() },
        })
    }

    /// Whether no other rank on this host has yet had a failure to report.
    pub fn is_first_to_fail(&self) -> bool {
        let claim = self.claim.as_ref().map(UnixDatagram::bind_addr);
        // The claim lasts as long as this process.
        !claim.is_some_and(|claim| {
            claim.map(std::mem::forget).is_err_and(|error| error.kind() == io::ErrorKind::AddrInUse)
        })
    }

    /// Ends the job with `status`. However many ranks call it, the user sees one cause: our `mpirun` picks it, and
    /// without that, the first rank on each host asks whether it `may_report`.
    pub fn abort(&self, status: i32, cause: &str, may_report: fn() -> bool) -> ! {
        begin_abort(status);
        streams::flush_all();
        let tell_user = || match self.is_first_to_fail() {
            true if may_report() => self.tell_user(cause),
            true => {}
            false => std::thread::sleep(ABORT_TIMEOUT),
        };
        if self.backend.abort(status, cause, &tell_user) {
            std::thread::sleep(ABORT_TIMEOUT);
        }
        process::exit_at_once(exit_status(status))
    }

    /// For a rank that is about to die of `signal`. It allocates nothing, and nor does [`Self::is_first_to_fail`].
    pub fn report_crash(&self, signal: i32, report: &str) {
        if !self.backend.hand_over_crash(signal, report) {
            let mut head = Cursor::new([0; 512]);
            _ = write!(
                head,
                "hawser: {}",
                abort_message(self.rank(), self.host_name(), crash_message(signal, ""))
            );
            let parts = [&head.get_ref()[..head.position() as usize], report.as_bytes(), b"\n"];
            _ = rustix::io::writev(io::stderr(), &parts.map(IoSlice::new));
        }
    }

    /// Returns whether the launcher has taken `text`, to add to its message should the job fail.
    pub fn hand_over_failure_note(&self, text: &str) -> bool {
        self.backend.hand_over_failure_note(text)
    }

    fn tell_user(&self, cause: &str) {
        process::tell_user(&format!("hawser: {}\n", abort_message(self.rank(), self.host_name(), cause)));
    }

    /// Tells the launcher that this rank may now exit.
    pub fn finalize(&self) -> Result<(), BootError> {
        Ok(self.backend.finalize()?)
    }

    /// Reports `HUP` or `RDHUP` once the launcher is gone. Replies arrive on it too: do not poll for `IN`.
    pub fn hangup_fd(&self) -> Option<BorrowedFd<'_>> {
        self.backend.hangup_fd()
    }
}

/// Call it before anything that allocates: a program may abort from its own handler of a crash inside `malloc`.
pub fn begin_abort(status: i32) {
    process::exit_within(LONGEST_ABORT_SECONDS, exit_status(status));
}

/// How a rank's failure is worded, whether by the rank or by `mpirun`.
pub fn abort_message(rank: u32, host_name: &str, cause: impl Display) -> impl Display {
    fmt::from_fn(move |out| write!(out, "rank {rank} on {host_name}: {cause}"))
}

pub fn crash_message(signal: i32, report: &str) -> impl Display {
    fmt::from_fn(move |out| {
        write!(out, "killed by {}\n        {report}", hawser_sys::signals::describe(signal))
    })
}

/// An abort code as an exit status. Only eight bits survive, and a code of 256 must not read as success.
pub fn exit_status(code: i32) -> u8 {
    match code as u8 {
        0 if code != 0 => 1,
        low_bits => low_bits,
    }
}

fn within(what: &'static str, bytes: usize, limit: usize) -> Result<(), BootError> {
    if bytes > limit { Err(BootError::TooLarge { what, bytes, limit }) } else { Ok(()) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_job_of_one_reads_back_what_it_put() {
        let launcher = Launcher::new(Singleton::info(), Singleton::default());
        assert_eq!((launcher.rank(), launcher.size(), launcher.local_ranks()), (0, 1, &[0][..]));
        launcher.put("address", b"here").unwrap();
        launcher.fence().unwrap();
        assert_eq!(launcher.get(0, "address").unwrap(), b"here");
        assert!(matches!(launcher.get(0, "other"), Err(BootError::NoSuchKey { .. })));
        assert!(matches!(launcher.put("big", &[0; MAX_VALUE_BYTES + 1]), Err(BootError::TooLarge { .. })));
    }

    #[test]
    fn a_nonzero_abort_code_never_becomes_success() {
        assert_eq!([0, 7, -1, 256, 300].map(exit_status), [0, 7, 255, 1, 44]);
    }
}
