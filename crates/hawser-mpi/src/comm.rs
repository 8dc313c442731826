//! Communicators: making and freeing them.

use std::ffi::CStr;
use std::marker::PhantomData;

use hawser_core::runtime::Mpi;
use hawser_core::{CommId, Engine};
use hawser_proto::error;

use crate::job::with_engine;
use crate::{Error, Result};

/// A group of ranks, with messages and collectives of its own. Threads may share one.
///
/// Every rank must call a collective, and all in the same order. The methods that make a communicator are
/// collectives too. `'job` is the call of [`run`](crate::run).
#[derive(Debug)]
pub struct Comm<'job> {
    pub(crate) id: CommId,
    rank: usize,
    size: usize,
    job: PhantomData<&'job ()>,
}

impl<'job> Comm<'job> {
    pub(crate) fn new(engine: &Engine, id: CommId) -> Result<Self> {
        Ok(Self { id, rank: engine.comms.rank(id)?, size: engine.comms.size(id)?, job: PhantomData })
    }

    /// This process's number, from 0.
    #[inline]
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// How many ranks there are.
    #[inline]
    pub fn size(&self) -> usize {
        self.size
    }

    /// The same ranks, with traffic that never meets this one's.
    pub fn duplicate(&self) -> Result<Comm<'job>> {
        self.derive(c"MPI_Comm_dup", |mpi| mpi.duplicate_comm(self.id).map(Some))
    }

    /// The ranks that pass the same `color`, from 0, ordered by `key` and then as they are here.
    pub fn split(&self, color: i32, key: i32) -> Result<Comm<'job>> {
        self.derive(c"MPI_Comm_split", |mpi| mpi.split_comm(self.id, Some(color), key))
    }

    /// The ranks on this one's host.
    pub fn split_by_host(&self) -> Result<Comm<'job>> {
        self.derive(c"MPI_Comm_split_type", |mpi| mpi.split_comm_on_host(self.id, Some(&[]), 0))
    }

    fn derive(
        &self,
        name: &'static CStr,
        make: impl FnOnce(&mut Mpi) -> Result<Option<CommId>>,
    ) -> Result<Comm<'job>> {
        with_engine(name, |mpi| {
            let id = make(mpi)?.expect("a rank with a color is a member");
            Comm::new(mpi, id)
        })
    }
}

impl Drop for Comm<'_> {
    fn drop(&mut self) {
        if self.id != CommId::WORLD {
            with_engine(c"MPI_Comm_free", |mpi| mpi.free_comm(self.id))
                .expect("it has been freed nowhere else");
        }
    }
}

/// A rank as the engine takes it, which checks the rest.
#[inline(always)]
pub(crate) fn rank_number(rank: usize) -> Result<i32> {
    #[cold]
    fn too_large(rank: usize) -> Error {
        error!(Rank, "invalid rank {rank}: no communicator has that many processes")
    }
    i32::try_from(rank).map_err(|_| too_large(rank))
}
