//! Joining a job that another launcher has started.
//!
//! At each fence a rank publishes all its values as one record under a new key, so that a launcher is asked as
//! little as possible, and never sees a key twice.

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io;
use std::os::fd::BorrowedFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram, UnixStream};
use std::sync::{Arc, Mutex};

use hawser_sys::pmix::Pmix;
use hawser_sys::process::{self, lineage};

use super::Service;
use super::pmi::Pmi;
use super::roll_call::RollCall;
use crate::wire::{OWN_PMI_VARIABLE, PMI_KEY_PREFIX, Place};
use crate::{BootError, NodeMap, Settings};

/// The launcher stops passing on output when it ends the job.
const LAST_OUTPUT: std::time::Duration = std::time::Duration::from_millis(200);

pub(super) struct Facts {
    /// The same at every rank.
    pub job: String,
    pub rank: u32,
    pub nodes: NodeMap,
    pub universe_size: Option<u32>,
    pub app_number: Option<u32>,
}

pub(super) trait Protocol: Send + Sync {
    fn facts(&self) -> io::Result<Facts>;
    /// Publishes `bytes`, and returns once every rank has.
    fn exchange(&self, key: &str, bytes: &[u8]) -> io::Result<()>;
    fn fetch(&self, rank: u32, key: &str) -> io::Result<Vec<u8>>;
    fn abort(&self, status: i32) -> io::Result<()>;
    fn finalize(&self) -> io::Result<()>;

    fn hangup_fd(&self) -> Option<BorrowedFd<'_>> {
        None
    }
}

pub(super) enum Joined {
    Rank(Place, Foreign),
    ChildOfRank,
    NoOffer,
}

type Record = BTreeMap<String, Vec<u8>>;

pub(super) struct Foreign {
    protocol: Arc<dyn Protocol>,
    /// Until the first fence.
    roll_call: Mutex<Option<Box<RollCall>>>,
    job: String,
    /// This rank's values, and how many fences it has passed.
    published: Mutex<(Record, u32)>,
    _mark: Option<UnixDatagram>,
}

/// A name that processes on this host can hold and see, and that goes with its holder.
pub(super) fn name_of(what: impl Hash) -> SocketAddr {
    let mut hasher = DefaultHasher::new();
    what.hash(&mut hasher);
    SocketAddr::from_abstract_name(format!("hawser-mark-{:x}", hasher.finish())).expect("the name is short")
}

fn is_held(name: &SocketAddr) -> bool {
    UnixDatagram::unbound().and_then(|socket| socket.connect_addr(name)).is_ok()
}

impl Foreign {
    pub fn join() -> Result<Joined, BootError> {
        let number = |name| std::env::var(name).ok()?.parse::<u32>().ok();
        let pmi = number("PMI_FD").zip(number("PMI_RANK").zip(number("PMI_SIZE")));
        // Our daemon offers PMI for the sake of other MPIs. Our library goes by its ticket.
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
        let mut ancestors = lineage(me).take_while(|ancestor| Some(ancestor.pid) != server);
        if ancestors.any(|ancestor| is_held(&mark_of(ancestor.pid))) {
            return Ok(Joined::ChildOfRank);
        }
        let mark = UnixDatagram::bind_addr(&mark_of(me)).ok();
        // An outer launcher's PMI_FD stays in the environment when a PMIx launcher has closed the socket.
        let socket = socket.filter(|socket| socket.is_ok() || pmix.is_none());
        let (protocol, facts) = match pmi.zip(socket) {
            Some(((fd, (rank, size)), socket)) => {
                let socket = socket.map_err(|cause| BootError::ClosedPmi { fd, cause })?;
                introduce(Pmi::connect(socket, rank, size)).map_err(BootError::Pmi)?
            }
            None => introduce(Pmix::connect(Settings::from_env()?.pmix.as_ref())).map_err(BootError::Pmix)?,
        };
        let nodes = facts.nodes.nodes();
        let here = nodes.iter().filter(|node| Some(*node) == nodes.get(facts.rank as usize)).count();
        let roll_call = Mutex::new(RollCall::new(facts.rank, facts.nodes.ranks()).map(Box::new));
        let place = Place {
            rank: facts.rank,
            universe_size: facts.universe_size.unwrap_or(0).max(facts.nodes.ranks()),
            nodes: facts.nodes,
            app_number: facts.app_number.unwrap_or(0),
            host_name: process::host_name(),
            crowded: here > hawser_sys::thread::cpus_of_group(),
            parent: None,
        };
        Ok(Joined::Rank(
            place,
            Foreign { protocol, roll_call, job: facts.job, published: Mutex::default(), _mark: mark },
        ))
    }

    /// Until the result is dropped, ends the job if a task turns out to have exited.
    fn watch_for_absentees(&self) -> Option<UnixStream> {
        let (roll_call, protocol) = (self.roll_call.lock().unwrap().take()?, self.protocol.clone());
        let (leash, waiting) = UnixStream::pair().ok()?;
        let watch = move || {
            if let Some(task) = roll_call.find_absentee(&waiting) {
                super::begin_abort(1);
                process::tell_user(&format!(
                    "hawser: rank {task} exited without calling MPI_Init, while other ranks wait for it there\n"
                ));
                std::thread::sleep(LAST_OUTPUT);
                _ = protocol.abort(1);
            }
        };
        hawser_sys::thread::spawn_small("hawser-roll", watch).ok().and(Some(leash))
    }
}

fn introduce(protocol: io::Result<impl Protocol + 'static>) -> io::Result<(Arc<dyn Protocol>, Facts)> {
    let protocol = protocol?;
    protocol.facts().map(|facts| (Arc::new(protocol) as Arc<dyn Protocol>, facts))
}

fn key_of_record(fence: u32) -> String {
    format!("{PMI_KEY_PREFIX}{fence}")
}

impl Service for Foreign {
    fn put(&self, key: &str, value: &[u8]) -> io::Result<()> {
        self.published.lock().unwrap().0.insert(key.into(), value.into());
        Ok(())
    }

    fn fence(&self) -> io::Result<()> {
        let (record, passed) = self.published.lock().unwrap().clone();
        let bytes = postcard::to_allocvec(&record).expect("a record can be encoded");
        let _waiting = self.watch_for_absentees();
        self.protocol.exchange(&key_of_record(passed + 1), &bytes)?;
        self.published.lock().unwrap().1 += 1;
        Ok(())
    }

    fn get(&self, rank: u32, key: &str) -> io::Result<Option<Vec<u8>>> {
        let passed = self.published.lock().unwrap().1;
        Ok(crate::wire::decode::<Record>(&self.protocol.fetch(rank, &key_of_record(passed))?)?.remove(key))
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
