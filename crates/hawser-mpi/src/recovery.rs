//! Going on after a death, in a job that `mpirun --with-ft ulfm` has started.

use hawser_core::runtime::Mpi;
use hawser_core::{CommId, Group};

use crate::job::with_engine;
use crate::{Comm, ErrorClass, Result};

/// What [`Comm::agree`] comes to. It is the same at every rank that lives.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Agreed {
    /// The bitwise and of the ranks' flags. That of a rank which has died may be left out.
    pub flag: i32,
    /// A rank has died, and not all have [acknowledged](Comm::acknowledge_failed) that.
    pub has_new_failure: bool,
}

fn ranks_in(mpi: &Mpi, comm: CommId, some: &Group) -> Result<Vec<usize>> {
    let all = mpi.comms.group(comm)?;
    Ok(some.peers().filter_map(|peer| all.rank_of(peer)).collect())
}

impl<'job> Comm<'job> {
    /// Makes all messages and collectives on it fail with [`ErrorClass::Revoked`], at every rank. Any rank may call
    /// it alone, to stop others that would wait for it. Agreeing and shrinking still work.
    pub fn revoke(&self) -> Result<()> {
        with_engine(c"MPIX_Comm_revoke", |mpi| mpi.revoke(self.id))
    }

    /// Whether this rank has heard that it is revoked.
    pub fn is_revoked(&self) -> Result<bool> {
        with_engine(c"MPIX_Comm_is_revoked", |mpi| mpi.is_revoked(self.id))
    }

    /// A collective that ends alike at every rank that lives, whoever dies meanwhile.
    pub fn agree(&self, mut flag: i32) -> Result<Agreed> {
        match with_engine(c"MPIX_Comm_agree", |mpi| mpi.agree_on_flag(self.id, &mut flag)) {
            Err(error) if error.class() != ErrorClass::ProcFailed => Err(error),
            outcome => Ok(Agreed { flag, has_new_failure: outcome.is_err() }),
        }
    }

    /// The ranks that live, in their order here. It is a collective of those.
    pub fn shrink(&self) -> Result<Comm<'job>> {
        with_engine(c"MPIX_Comm_shrink", |mpi| {
            let id = mpi.shrink_comm(self.id)?;
            Comm::new(mpi, id)
        })
    }

    /// The ranks that this one knows to have died, in the order in which it has heard of them.
    pub fn failed_ranks(&self) -> Result<Vec<usize>> {
        with_engine(c"MPIX_Comm_get_failed", |mpi| {
            mpi.progress();
            ranks_in(mpi, self.id, &mpi.dead_members(self.id)?)
        })
    }

    /// Acknowledges the first `most` of those, and returns how many are acknowledged in all. While one is not,
    /// a receive from any source fails.
    pub fn acknowledge_failed(&self, most: usize) -> Result<usize> {
        with_engine(c"MPIX_Comm_ack_failed", |mpi| mpi.acknowledge_deaths(self.id, most))
    }
}
