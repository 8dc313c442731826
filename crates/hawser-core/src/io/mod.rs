//! MPI-IO: a file that several ranks have open, and the calls that change it as a whole.
//!
//! Each rank has its own descriptor, and the file holds nothing but the program's bytes. A collective call
//! has one outcome, which every rank learns. The engine is never locked while the file system works.

mod access;
mod collective;
mod local;
mod mapped;
mod opening;
mod pointer;
mod representation;
mod sieve;
#[cfg(test)]
mod simulated;
mod transfer;
mod view;
mod worker;

use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};

pub use access::{AccessKind, Positioning};
use hawser_proto::{Result, error};
pub use hawser_sys::lustre::Striping;
pub use local::{LocalFile, delete};
pub use opening::OpenFlags;
use pointer::SharedPointer;
pub use representation::{Conversion, Custom, Data, Representation};
use rustc_hash::FxHashSet;
pub use view::View;
use worker::Worker;

use crate::runtime::Thread::Application;
use crate::runtime::{Driver, host_mark, lock};
use crate::{CommId, RequestId};

/// How collective accesses are aggregated.
#[derive(Clone, Copy)]
pub struct Hints {
    /// What an aggregator takes in one round. At most [`Self::MAX_BLOCK_BYTES`], and not zero.
    pub block_bytes: usize,
    /// `None` is one for each host, or a few if there is only one.
    pub aggregators: Option<usize>,
    /// For reads and for writes. `None` leaves it to the shape of each access.
    pub aggregates: [Option<bool>; 2],
}

/// One would leave all of the job's other cores idle while it copies.
const AGGREGATORS_OF_LONE_HOST: usize = 4;
/// A smaller unit is a page or the like, which is not worth larger blocks than a hint asks for.
const SMALLEST_STRIPE_BYTES: u64 = 64 << 10;

impl Hints {
    pub const MAX_BLOCK_BYTES: usize = 1 << 30;
}

impl Default for Hints {
    fn default() -> Self {
        Self { block_bytes: 16 << 20, aggregators: None, aggregates: [None; 2] }
    }
}

#[derive(Clone, Copy)]
pub enum Whence {
    Start,
    Current,
    End,
}

pub struct File {
    pub local: LocalFile,
    /// Private duplicates: for the program's threads, and for nonblocking collectives.
    pub comm: CommId,
    background: CommId,
    rank: usize,
    size: usize,
    /// The first rank of each host.
    leaders: Vec<usize>,
    /// On Lustre, or else zero.
    pub stripe_count: u16,
    /// The unit of its stripes, or of the file system's blocks if those are large, or else 1.
    pub alignment: u64,
    sequential: bool,
    hints: Mutex<Hints>,
    view: Mutex<Arc<View>>,
    position: Mutex<usize>,
    shared: SharedPointer,
    atomic: AtomicBool,
    /// A split collective that has been begun, and whether it writes.
    split: Mutex<Option<(bool, RequestId)>>,
    /// For independent and for collective accesses.
    workers: [Worker; 2],
}

fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().expect("a panic ends the job")
}

/// Fails on every rank if any has failed, or if their values of the argument `name` differ.
fn same_everywhere(comm: CommId, value: Result<i64>, name: &str) -> Result<i64> {
    let own = *value.as_ref().unwrap_or(&0);
    match Application.greatest(comm, [value.is_err().into(), own, !own])? {
        [1, ..] => Err(Application.share_failure(comm, value.err())),
        [_, high, low] if high != !low => {
            Err(error!(NotSame, "{name} is {} on one rank and {high} on another", !low))
        }
        _ => value,
    }
}

impl File {
    /// `mode` is the number that all ranks must agree on, and what it means.
    ///
    /// The first rank creates the file, so that the others neither race for it nor trip over `exclusive`.
    pub fn open(
        parent: CommId,
        path: &Path,
        mode: Result<(i64, OpenFlags)>,
        appends: bool,
        sequential: bool,
    ) -> Result<Self> {
        let size = lock()?.comms.only_group(parent)?.size();
        let rank = lock()?.comms.rank(parent)?;
        same_everywhere(parent, mode.clone().map(|(number, _)| number), "amode")?;
        let (_, access) = mode?;
        let first = Application
            .agree(parent, (rank == 0).then(|| LocalFile::open(path, access, true)).transpose())?;
        let (stripe_count, unit) = first.as_ref().map_or((0, 0), LocalFile::stripes);
        let local = first.map_or_else(|| LocalFile::open(path, access, false), Ok);
        // Measured before any rank can write.
        let measured = local.and_then(|local| Ok((if appends { local.size()? as usize } else { 0 }, local)));
        let gap = measured.as_ref().map_or(0, |(_, local)| local.write_gap_bytes as i64);
        let lacks_locks = measured.as_ref().is_ok_and(|(_, local)| !local.shares_locks);
        let unit = if unit < SMALLEST_STRIPE_BYTES { 1 } else { unit.min(Hints::MAX_BLOCK_BYTES as u64) };
        let facts = [
            measured.is_err().into(),
            stripe_count.into(),
            unit as i64,
            gap,
            (gap == 0).into(),
            lacks_locks.into(),
        ];
        let [failed, stripe_count, unit, gap, any_forbids, any_lacks_locks] =
            Application.greatest(parent, facts)?;
        if failed == 1 {
            return Err(Application.share_failure(parent, measured.err()));
        }
        // The ranks can see one file differently, as an NFS server and its clients do.
        let (position, mut local) = measured?;
        local.shares_locks = any_lacks_locks == 0;
        local.write_gap_bytes = if any_forbids == 1 { 0 } else { gap as u64 };
        let shared = SharedPointer::new(parent, position)?;
        let (mut mpi, mut hosts) = (lock()?, FxHashSet::default());
        let marks = mpi.gather_from_everyone(parent, host_mark())?;
        Ok(Self {
            local,
            comm: mpi.duplicate_for_library(parent)?,
            background: mpi.duplicate_for_library(parent)?,
            rank,
            size,
            leaders: (0..size).filter(|&rank| hosts.insert(marks[rank])).collect(),
            stripe_count: stripe_count as u16,
            alignment: unit as u64,
            sequential,
            hints: Mutex::default(),
            view: Mutex::default(),
            position: position.into(),
            shared,
            atomic: false.into(),
            split: Mutex::default(),
            workers: Default::default(),
        })
    }

    /// Once this returns anywhere, every rank's writes are in the file, though not yet on the device. Then comes
    /// [`Self::release`].
    pub fn close(&self, and_delete: bool) -> Result<()> {
        self.workers.iter().for_each(Worker::finish);
        Application.agree(self.comm, if and_delete { Ok(()) } else { self.local.flush() })?;
        if and_delete { self.on_first_rank(|| delete(self.local.path())) } else { Ok(()) }
    }

    pub fn release(&self) -> Result<()> {
        self.shared.free()?;
        [self.comm, self.background].into_iter().try_for_each(|comm| lock()?.free_comm(comm))
    }

    /// Call it after an agreement, so that every rank's earlier accesses come first.
    fn on_first_rank(&self, action: impl FnOnce() -> Result<()>) -> Result<()> {
        Application.agree(self.comm, if self.rank == 0 { action() } else { Ok(()) })
    }

    /// Waits for the device, and for no other rank: programs count on that, although the standard does not promise it.
    pub fn sync(&self) -> Result<()> {
        self.local.sync()
    }

    /// Returns once every rank has synced.
    pub fn sync_together(&self) -> Result<()> {
        Application.agree(self.comm, self.local.sync())
    }

    pub fn set_size(&self, size: Result<i64>) -> Result<()> {
        let size = same_everywhere(self.comm, size, "size")?;
        self.on_first_rank(|| self.local.set_size(size as u64))
    }

    pub fn preallocate(&self, size: Result<i64>) -> Result<()> {
        let size = same_everywhere(self.comm, size, "size")?;
        self.on_first_rank(|| self.local.preallocate(size as u64))
    }

    pub fn set_atomic(&self, atomic: bool) -> Result<()> {
        same_everywhere(self.comm, Ok(atomic.into()), "flag")
            .map(|_| self.atomic.store(atomic, Ordering::Relaxed))
    }

    pub fn hints(&self) -> Hints {
        *locked(&self.hints)
    }

    pub fn set_hints(&self, hints: Hints) {
        *locked(&self.hints) = hints;
    }

    /// How many ranks aggregate.
    pub fn aggregators(&self, hints: Hints) -> usize {
        let usual = if self.leaders.len() == 1 { AGGREGATORS_OF_LONE_HOST } else { self.leaders.len() };
        hints.aggregators.unwrap_or(usual).min(self.size)
    }

    pub fn view(&self) -> Arc<View> {
        locked(&self.view).clone()
    }

    /// `make` is given the displacement that `MPI_DISPLACEMENT_CURRENT` stands for, if the file allows that.
    pub fn set_view(&self, make: impl FnOnce(Option<u64>) -> Result<View>) -> Result<()> {
        let current = self.sequential.then(|| {
            Application.agree(self.comm, Ok(()))?;
            self.view().byte_offset(self.shared.advance(0)?)
        });
        let view = Application.agree(self.comm, current.transpose().and_then(make))?;
        (*locked(&self.view), *locked(&self.position)) = (Arc::new(view), 0);
        self.on_first_rank(|| self.shared.set(0))
    }

    fn check_random_access(&self) -> Result<()> {
        if self.sequential {
            return Err(error!(
                UnsupportedOperation,
                "a file opened with MPI_MODE_SEQUENTIAL has only its shared pointer"
            ));
        }
        Ok(())
    }

    /// In etypes.
    pub fn position(&self) -> Result<i64> {
        self.check_random_access().map(|()| self.view().offset_at(*locked(&self.position)))
    }

    pub fn shared_position(&self) -> Result<i64> {
        Ok(self.view().offset_at(self.shared.advance(0)?))
    }

    fn sought(&self, offset: i64, whence: Whence, current: usize) -> Result<usize> {
        self.check_random_access()?;
        let view = self.view();
        let origin = match whence {
            Whence::Start => 0,
            Whence::Current => current,
            Whence::End => view.end(self.local.size()?),
        };
        view.position_of(view.offset_at(origin).saturating_add(offset))
    }

    pub fn seek(&self, offset: i64, whence: Whence) -> Result<()> {
        let mut position = locked(&self.position);
        self.sought(offset, whence, *position).map(|sought| *position = sought)
    }

    pub fn seek_shared(&self, offset: i64, whence: Result<Whence>) -> Result<()> {
        same_everywhere(self.comm, whence.clone().and(Ok(offset)), "offset")?;
        self.on_first_rank(|| self.shared.set(self.sought(offset, whence?, self.shared.advance(0)?)?))
    }
}
