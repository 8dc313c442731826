//! Mistakes in a collective call that do no harm here, and that only programs built for MPICH are refused for.

use hawser_core::{Collective, OpId, Reduction, TypeId};
use hawser_data::{BuiltinOp, Primitive, UserBuf};
use hawser_proto::{Result, error};

/// Where a buffer's data starts, if it is all in one place.
fn start(buffer: &UserBuf) -> Option<*mut u8> {
    buffer.contiguous().filter(|_| !buffer.is_empty())
}

pub fn check_reduction(reduction: &Reduction) -> Result<()> {
    let bitwise = [BuiltinOp::Band, BuiltinOp::Bor, BuiltinOp::Bxor].map(OpId::of);
    let is_builtin = (reduction.op.0 as usize) < BuiltinOp::ALL.len();
    if reduction.datatype == TypeId::of(Primitive::Byte) && is_builtin && !bitwise.contains(&reduction.op) {
        return Err(error!(
            Op,
            "of the predefined operations, only the bitwise ones are defined for MPI_BYTE"
        ));
    }
    apart(reduction.send.as_ref(), &reduction.receive)
}

fn apart(send: Option<&UserBuf>, receive: &UserBuf) -> Result<()> {
    match send.and_then(start) {
        Some(send) if Some(send) == start(receive) => {
            Err(error!(Buffer, "the send and receive buffers are the same; use MPI_IN_PLACE"))
        }
        _ => Ok(()),
    }
}

/// For rank `rank` of an intracommunicator of `size`.
pub fn check(call: &Collective, rank: usize, size: usize) -> Result<()> {
    let own = |all: &UserBuf| all.part(rank * (all.len() / size), all.len() / size);
    let listed = |one: &Option<UserBuf>, blocks: &[UserBuf]| {
        blocks.get(rank).map_or(Ok(()), |own| apart(one.as_ref(), own))
    };
    match call {
        Collective::Gather { send: one, receive: all, .. }
        | Collective::Allgather { send: one, receive: all }
        | Collective::Scatter { send: all, receive: one, .. } => apart(one.as_ref(), &own(all)),
        Collective::Gatherv { send: one, receive: blocks, .. }
        | Collective::Allgatherv { send: one, receive: blocks }
        | Collective::Scatterv { send: blocks, receive: one, .. } => listed(one, blocks),
        Collective::Alltoall { send, receive } => apart(send.as_ref(), receive),
        Collective::Alltoallv { send, receive } => {
            apart(send.as_ref().map(|send| &send[rank]), &receive[rank])
        }
        Collective::Reduce { reduction, .. }
        | Collective::ReduceScatter { reduction, .. }
        | Collective::Allreduce(reduction)
        | Collective::Scan(reduction)
        | Collective::Exscan(reduction) => check_reduction(reduction),
        Collective::Barrier
        | Collective::Finalize
        | Collective::Broadcast { .. }
        | Collective::Neighbours { .. } => Ok(()),
    }
}
