//! Mistakes in a collective call that do no harm here, and that only programs built for MPICH are refused for.

use hawser_data::{BuiltinOp, Primitive, UserBuf};
use hawser_proto::{Result, error};

use crate::{Collective, OpId, Reduction, TypeId};

/// Where a buffer's data starts, if it is all in one place.
fn start(buffer: &UserBuf) -> Option<*mut u8> {
    buffer.contiguous().filter(|_| !buffer.is_empty())
}

impl Reduction {
    pub fn check_strictly(&self) -> Result<()> {
        let bitwise = [BuiltinOp::Band, BuiltinOp::Bor, BuiltinOp::Bxor].map(OpId::of);
        let is_builtin = (self.op.0 as usize) < BuiltinOp::ALL.len();
        if self.datatype == TypeId::of(Primitive::Byte) && is_builtin && !bitwise.contains(&self.op) {
            return Err(error!(
                Op,
                "of the predefined operations, only the bitwise ones are defined for MPI_BYTE"
            ));
        }
        apart(self.send.as_ref(), &self.receive)
    }
}

fn apart(send: Option<&UserBuf>, receive: &UserBuf) -> Result<()> {
    match send.and_then(start) {
        Some(send) if Some(send) == start(receive) => {
            Err(error!(Buffer, "the send and receive buffers are the same; use MPI_IN_PLACE"))
        }
        _ => Ok(()),
    }
}

impl Collective {
    /// For rank `rank` of an intracommunicator of `size`.
    pub fn check_strictly(&self, rank: usize, size: usize) -> Result<()> {
        let own = |all: &UserBuf| all.part(rank * (all.len() / size), all.len() / size);
        let listed = |one: &Option<UserBuf>, blocks: &[UserBuf]| {
            blocks.get(rank).map_or(Ok(()), |own| apart(one.as_ref(), own))
        };
        match self {
            Self::Gather { send: one, receive: all, .. }
            | Self::Allgather { send: one, receive: all }
            | Self::Scatter { send: all, receive: one, .. } => apart(one.as_ref(), &own(all)),
            Self::Gatherv { send: one, receive: blocks, .. }
            | Self::Allgatherv { send: one, receive: blocks }
            | Self::Scatterv { send: blocks, receive: one, .. } => listed(one, blocks),
            Self::Alltoall { send, receive } => apart(send.as_ref(), receive),
            Self::Alltoallv { send, receive } => apart(send.as_ref().map(|send| &send[rank]), &receive[rank]),
            Self::Reduce { reduction, .. }
            | Self::ReduceScatter { reduction, .. }
            | Self::Allreduce(reduction)
            | Self::Scan(reduction)
            | Self::Exscan(reduction) => reduction.check_strictly(),
            Self::Barrier | Self::Parting | Self::Broadcast { .. } | Self::Neighbours { .. } => Ok(()),
        }
    }
}
