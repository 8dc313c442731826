//! Joining a job that another launcher has started.
//!
//! At each fence a rank publishes all its values as one record under a new key, so that a launcher is asked as
//! little as possible, and never sees a key twice. The first fence runs on a thread of its own, since
//! `MPI_Session_init` is local. Until it is over, PMIx gives the records of the ranks that have started, and PMI-1
//! gives none: its servers hold values back until the barrier.

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io;
use std::os::fd::BorrowedFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram, UnixStream};
use std::sync::mpsc::{Receiver, RecvTimeoutError, channel};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use hawser_sys::pmix::Pmix;
use hawser_sys::process::{self, lineage};

use super::missing_tasks::{MissingTask, MissingTaskCheck, has_blind_spot};
use super::pmi::Pmi1Client;
use super::{Backend, Secret, node_share};
use crate::wire::{OWN_PMI_VARIABLE, PMI_KEY_PREFIX, RankInfo};
use crate::{BootError, NodeMap, Settings};

/// Time for our message to get out: the launcher stops forwarding output once it aborts the job.
const LAST_OUTPUT: Duration = Duration::from_millis(200);
/// The first fence is timed in these steps, so that time in which we were stopped does not count.
const WAIT_STEP: Duration = Duration::from_secs(1);
const NOTABLE_WAIT: Duration = Duration::from_secs(60);
const MAY_HAVE_EXITED: &str =
    "a task may have exited without calling MPI_Init, which this launcher does not tell";

pub(super) struct JobInfo {
    /// The same at every rank.
    pub job: String,
    pub rank: u32,
    pub nodes: NodeMap,
    pub universe_size: Option<u32>,
    pub app_number: Option<u32>,
}

pub(super) trait PmiClient: Send + Sync {
    fn job_info(&self) -> io::Result<JobInfo>;
    /// Publishes `bytes`, and returns once every rank has.
    fn publish_and_fence(&self, key: &str, bytes: &[u8]) -> io::Result<()>;
    fn fetch(&self, rank: u32, key: &str) -> io::Result<Vec<u8>>;
    fn abort(&self, status: i32) -> io::Result<()>;
    fn finalize(&self) -> io::Result<()>;

    /// Fetches before the fence is over, if `rank` has published and the protocol allows.
    fn fetch_early(&self, _rank: u32, _key: &str) -> Option<Vec<u8>> {
        None
    }

    fn hangup_fd(&self) -> Option<BorrowedFd<'_>> {
        None
    }
}

pub(super) enum Joined {
    Rank(RankInfo, Box<External>),
    ChildOfRank,
    NoOffer,
}

type Record = BTreeMap<String, Vec<u8>>;

pub(super) struct External {
    protocol: Arc<dyn PmiClient>,
    /// Taken when the first fence begins.
    missing_tasks: Mutex<Option<MissingTaskCheck>>,
    job: String,
    job_id: u64,
    /// This node's number, and how many ranks it has.
    node: (u32, usize),
    values: Mutex<Record>,
    /// How many records this rank has published.
    records: Mutex<u32>,
    /// Set when the first fence is over.
    first_fence: Arc<OnceLock<Result<(), String>>>,
    /// Disconnects at that time.
    first_fence_ends: Mutex<Option<Receiver<()>>>,
    /// `HAWSER_PATIENCE`, if nothing else would end the wait for a task that has exited.
    patience: Option<Duration>,
    _mark: Option<UnixDatagram>,
}

/// An abstract socket name made from `what`. Binding it is a host-wide lock that ends with its holder.
pub(super) fn name_of(what: impl Hash) -> SocketAddr {
    SocketAddr::from_abstract_name(format!("hawser-mark-{:x}", hash_of(what))).expect("the name is short")
}

fn hash_of(what: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    what.hash(&mut hasher);
    hasher.finish()
}

/// Slurm numbers jobs by cluster, and Open MPI 4 names a job with only 16 bits of its own.
pub(super) fn id_of(job: &str) -> u64 {
    hash_of((job, ["SLURM_CLUSTER_NAME", "OMPI_MCA_orte_precondition_transports"].map(std::env::var_os)))
}

/// The map that a launcher has given in PMI's form, unless it is one that Slurm gets wrong.
pub(super) fn described_nodes(mapping: Option<String>, size: u32) -> Option<NodeMap> {
    let is_arbitrary = std::env::var("SLURM_DISTRIBUTION").is_ok_and(|name| name.starts_with("arbitrary"));
    NodeMap::parse(&mapping.filter(|_| !is_arbitrary)?, size)
}

fn is_held(name: &SocketAddr) -> bool {
    UnixDatagram::unbound().and_then(|socket| socket.connect_addr(name)).is_ok()
}

impl External {
    pub fn join() -> Result<Joined, BootError> {
        let number = |name| std::env::var(name).ok()?.parse::<u32>().ok();
        let pmi = number("PMI_FD").zip(number("PMI_RANK").zip(number("PMI_SIZE")));
        // Our own daemon sets `PMI_FD` only for other MPIs. This library joins it by its ticket instead.
        let own = std::env::var(OWN_PMI_VARIABLE).ok();
        let pmi = pmi.filter(|(fd, (rank, size))| own != Some(format!("{fd} {rank} {size}")));
        let pmix = number("PMIX_RANK").zip(std::env::var("PMIX_NAMESPACE").ok());
        if pmi.is_none() && pmix.is_none() {
            return Ok(Joined::NoOffer);
        }
        let socket = pmi.map(|(fd, _)| process::inherit_socket(fd as i32));
        // Ranks in containers can all have the same process id.
        let namespace = std::fs::read_link("/proc/self/ns/pid").ok();
        let mark_of = |pid| name_of((pid, &namespace, pmi, &pmix));
        // A rank's children inherit its variables. One of them is a rank only if a launcher stands between the two.
        let server = socket.iter().flatten().find_map(|socket| process::peer_of(socket).ok()?.pid);
        let me = process::id_in_proc();
        let mut ancestors = lineage(me).take_while(|ancestor| Some(ancestor.id) != server);
        if ancestors.any(|ancestor| is_held(&mark_of(ancestor.id))) {
            return Ok(Joined::ChildOfRank);
        }
        let mark = UnixDatagram::bind_addr(&mark_of(me)).ok();
        // An outer launcher's PMI_FD stays in the environment when a PMIx launcher has closed the socket.
        let socket = socket.filter(|socket| socket.is_ok() || pmix.is_none());
        let (protocol, job_info) = match pmi.zip(socket) {
            Some(((fd, (rank, size)), socket)) => {
                let socket = socket.map_err(|cause| BootError::ClosedPmi { fd, cause })?;
                introduce(Pmi1Client::connect(socket, rank, size)).map_err(BootError::Pmi)?
            }
            None => introduce(Pmix::connect(Settings::from_env()?.pmix.as_ref())).map_err(BootError::Pmix)?,
        };
        let nodes = job_info.nodes.nodes();
        let node = nodes.get(job_info.rank as usize).copied().unwrap_or_default();
        let here = nodes.iter().filter(|other| **other == node).count();
        let missing_tasks = MissingTaskCheck::new(
            job_info.rank,
            job_info.nodes.ranks(),
            name_of(("roll call", &job_info.job, node)),
        );
        let patience = match has_blind_spot(missing_tasks.as_ref(), job_info.rank, here == nodes.len()) {
            true => Some(Settings::from_env()?.patience),
            false => None,
        };
        let info = RankInfo {
            rank: job_info.rank,
            universe_size: job_info.universe_size.unwrap_or(0).max(job_info.nodes.ranks()),
            nodes: job_info.nodes,
            app_number: job_info.app_number.unwrap_or(0),
            host_name: process::host_name(),
            is_oversubscribed: here > hawser_sys::thread::cpus_of_group(),
            parent: None,
        };
        let external = External {
            protocol,
            missing_tasks: Mutex::new(missing_tasks),
            first_fence_ends: Mutex::default(),
            patience,
            job_id: id_of(&job_info.job),
            job: job_info.job,
            node: (node, here),
            values: Mutex::default(),
            records: Mutex::default(),
            first_fence: Arc::default(),
            _mark: mark,
        };
        Ok(Joined::Rank(info, Box::new(external)))
    }

    /// Until the result is dropped, ends the job if a task turns out to have exited.
    fn watch_for_missing_tasks(&self) -> Option<UnixStream> {
        let (missing_tasks, protocol) = (self.missing_tasks.lock().unwrap().take()?, self.protocol.clone());
        let (stop, waiting) = UnixStream::pair().ok()?;
        let watch = move || {
            if let Some(missing) = missing_tasks.find_missing(&waiting) {
                let task = match missing {
                    MissingTask::Rank(rank) => format!("rank {rank}"),
                    MissingTask::Sibling { .. } => format!("a rank on {}", process::host_name()),
                };
                super::begin_abort(1);
                process::tell_user(&format!(
                    "hawser: {task} exited without calling MPI_Init or MPI_Finalize, and other ranks wait for it\n"
                ));
                std::thread::sleep(LAST_OUTPUT);
                _ = protocol.abort(1);
            }
        };
        hawser_sys::thread::spawn_small("hawser-roll", watch).ok().and(Some(stop))
    }

    fn await_first_fence_within(&self, patience: Duration) -> io::Result<()> {
        let (ends, mut waited) = (self.first_fence_ends.lock().unwrap(), Duration::ZERO);
        let mut _claim = None;
        while ends.as_ref().is_some_and(|ends| ends.recv_timeout(WAIT_STEP) == Err(RecvTimeoutError::Timeout))
        {
            waited += WAIT_STEP;
            if waited >= patience {
                return Err(io::Error::other(format!(
                    "some ranks have not started in {} s (HAWSER_PATIENCE); {MAY_HAVE_EXITED}",
                    waited.as_secs()
                )));
            }
            // One rank on each of two hosts speaks, since either host may be the one that is gone.
            if waited == NOTABLE_WAIT
                && self.node.0 < 2
                && let Ok(claim) = UnixDatagram::bind_addr(&name_of(("long wait", self.job_id)))
            {
                _claim = Some(claim);
                process::tell_user(&format!(
                    "hawser: some ranks have yet to start; {MAY_HAVE_EXITED}. The job waits for up to {} s \
                     (HAWSER_PATIENCE).\n",
                    patience.as_secs_f64()
                ));
            }
        }
        Ok(())
    }

    fn record(&self) -> Vec<u8> {
        postcard::to_allocvec(&*self.values.lock().unwrap()).expect("a record can be encoded")
    }
}

fn introduce(protocol: io::Result<impl PmiClient + 'static>) -> io::Result<(Arc<dyn PmiClient>, JobInfo)> {
    let protocol = protocol?;
    protocol.job_info().map(|job_info| (Arc::new(protocol) as Arc<dyn PmiClient>, job_info))
}

fn key_of_record(fence: u32) -> String {
    format!("{PMI_KEY_PREFIX}{fence}")
}

impl Backend for External {
    fn put(&self, key: &str, value: &[u8]) -> io::Result<()> {
        self.values.lock().unwrap().insert(key.into(), value.into());
        Ok(())
    }

    fn secret(&self) -> io::Result<Secret> {
        if *self.records.lock().unwrap() > 0 {
            return Err(io::Error::other("PMI and PMIx let MPI start only once in a process"));
        }
        let name = name_of(("secret", self.job_id, self.node.0));
        node_share::share(&name, self.node.1, hawser_sys::random::random_bytes)
    }

    fn job_id(&self) -> Option<u64> {
        Some(self.job_id)
    }

    fn commit(&self) -> io::Result<()> {
        let mut records = self.records.lock().unwrap();
        if *records == 0 {
            let (protocol, outcome, record) =
                (self.protocol.clone(), self.first_fence.clone(), self.record());
            let missing_tasks = self.watch_for_missing_tasks();
            let (running, ends) = channel();
            *self.first_fence_ends.lock().unwrap() = Some(ends);
            hawser_sys::thread::spawn_without_signals("hawser-fence", move || {
                let passed = protocol.publish_and_fence(&key_of_record(1), &record);
                drop(missing_tasks);
                _ = outcome.set(passed.map_err(|error| error.to_string()));
                drop(running);
            })?;
            *records = 1;
        }
        Ok(())
    }

    fn is_starting(&self) -> bool {
        self.first_fence.get().is_none()
    }

    /// Waits for the first fence, which `commit` has begun. Ranks that start by a session take part in the same one.
    fn fence(&self) -> io::Result<()> {
        self.commit()?;
        if let Some(patience) = self.patience.filter(|_| self.is_starting()) {
            self.await_first_fence_within(patience)?;
        }
        self.first_fence.wait().clone().map_err(io::Error::other)
    }

    fn last_fence(&self) -> io::Result<()> {
        self.fence()?;
        self.protocol.publish_and_fence(&key_of_record(2), &self.record())?;
        *self.records.lock().unwrap() = 2;
        Ok(())
    }

    fn get(&self, rank: u32, key: &str) -> io::Result<Option<Vec<u8>>> {
        let name = key_of_record(*self.records.lock().unwrap());
        let record = match self.is_starting() {
            true => self.protocol.fetch_early(rank, &name),
            false => Some(self.fence().and_then(|()| self.protocol.fetch(rank, &name))?),
        };
        record.map_or(Ok(None), |bytes| Ok(crate::wire::decode::<Record>(&bytes)?.remove(key)))
    }

    fn abort(&self, status: i32, _cause: &str, tell_user: &dyn Fn()) -> bool {
        tell_user();
        std::thread::sleep(LAST_OUTPUT);
        self.protocol.abort(super::exit_status(status).into()).is_ok()
    }

    fn job(&self) -> Option<&str> {
        Some(&self.job)
    }

    fn finalize(&self) -> io::Result<()> {
        self.protocol.finalize()
    }

    fn hangup_fd(&self) -> Option<BorrowedFd<'_>> {
        self.protocol.hangup_fd()
    }
}
