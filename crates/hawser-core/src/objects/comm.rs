//! Communicators: a group, and a context that keeps its messages apart from all others.

use hawser_proto::{Result, error};

use super::{CommId, Comparison, Group};
use crate::Engine;

/// One rank draws a new communicator's context at random, so creation needs no agreement loop and
/// contexts stay distinct across jobs. The low bits tell the kinds of traffic apart.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Context(pub u64);

impl Context {
    pub const WORLD: Self = Self(0);
    pub const SELF: Self = Self(4);

    pub fn random(rng: &mut fastrand::Rng) -> Self {
        Self(rng.u64(8..) & !3)
    }

    #[inline(always)]
    pub fn point_to_point(self) -> u64 {
        self.0
    }

    #[inline(always)]
    pub fn collective(self) -> u64 {
        self.0 + 1
    }

    /// For collectives that only some of the members call.
    pub fn subgroup(self) -> u64 {
        self.0 + 2
    }
}

pub(crate) struct Comm {
    pub group: Group,
    pub rank: usize,
    pub context: Context,
    /// Counts collectives. It is their tag, so that nonblocking ones stay apart.
    pub collectives: i32,
}

#[cold]
#[inline(never)]
fn no_such_comm(id: CommId) -> hawser_proto::Error {
    error!(Comm, "communicator {} was freed or never made", id.0)
}

impl Engine {
    #[inline(always)]
    pub(crate) fn comm(&self, id: CommId) -> Result<&Comm> {
        self.comms.get(id.0).ok_or_else(|| no_such_comm(id))
    }

    #[inline(always)]
    pub fn comm_rank(&self, id: CommId) -> Result<usize> {
        Ok(self.comm(id)?.rank)
    }

    #[inline(always)]
    pub fn comm_size(&self, id: CommId) -> Result<usize> {
        Ok(self.comm(id)?.group.size())
    }

    pub fn comm_group(&self, id: CommId) -> Result<&Group> {
        Ok(&self.comm(id)?.group)
    }

    pub fn compare_comms(&self, a: CommId, b: CommId) -> Result<Comparison> {
        Ok(match self.comm_group(a)?.compare(self.comm_group(b)?) {
            Comparison::Identical if a != b => Comparison::Congruent,
            other => other,
        })
    }

    /// `None` if this process is not a member.
    pub(crate) fn add_comm(&mut self, group: Group, context: Context) -> Option<CommId> {
        let rank = group.rank_of(self.me())?;
        Some(CommId(self.comms.insert(Comm { group, rank, context, collectives: 0 })))
    }

    /// Pending operations carry their own envelopes, and finish as usual.
    pub fn free_comm(&mut self, id: CommId) -> Result<()> {
        let context = self.comm(id)?.context;
        match id {
            CommId::WORLD => return Err(error!(Comm, "MPI_COMM_WORLD cannot be freed")),
            CommId::SELF => return Err(error!(Comm, "MPI_COMM_SELF cannot be freed")),
            _ => self.comms.remove(id.0),
        }
        for traffic in [context.point_to_point(), context.collective(), context.subgroup()] {
            self.inbox.matcher.close(traffic);
        }
        Ok(())
    }
}
