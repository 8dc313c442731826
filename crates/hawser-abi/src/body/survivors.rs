//! Fault tolerance: the procedures of the User Level Failure Mitigation proposal.

use std::ffi::c_int;
use std::ptr::NonNull;

use hawser_core::runtime::lock;
use hawser_core::{CommId, GroupId, RequestId};
use hawser_data::UserBuf;
use hawser_proto::Result;

use crate::body::comm::adopt_one;

pub fn comm_revoke(comm: CommId) -> Result<()> {
    lock()?.revoke(comm)
}

pub fn comm_is_revoked(comm: CommId) -> Result<bool> {
    lock()?.is_revoked(comm)
}

/// It writes the flag itself, because that counts after an error too.
pub fn comm_agree(comm: CommId, mut flag: NonNull<c_int>) -> Result<()> {
    // SAFETY: the program passes an int.
    lock()?.agree_on_flag(comm, unsafe { flag.as_mut() })
}

pub fn comm_iagree(comm: CommId, flag: NonNull<c_int>) -> Result<RequestId> {
    // SAFETY: the program keeps its flag until the request is complete.
    lock()?.start_agreement(comm, unsafe { UserBuf::from_raw(flag.as_ptr().cast(), size_of::<c_int>()) })
}

/// Unlike a duplicate, it has none of the old communicator's attributes, and no topology.
pub fn comm_shrink(comm: CommId) -> Result<CommId> {
    let rest = lock()?.shrink_comm(comm)?;
    Ok(adopt_one(comm, rest))
}

pub fn comm_ishrink(comm: CommId) -> Result<(CommId, RequestId)> {
    let (rest, request) = lock()?.start_shrink(comm)?;
    Ok((adopt_one(comm, rest), request))
}

pub fn comm_get_failed(comm: CommId) -> Result<GroupId> {
    let mut mpi = lock()?;
    // A program may spin on the answer.
    mpi.progress();
    let dead = mpi.dead_members(comm)?;
    Ok(mpi.groups.add(dead))
}

pub fn comm_ack_failed(comm: CommId, most: usize) -> Result<usize> {
    lock()?.acknowledge_deaths(comm, most)
}

pub fn comm_failure_ack(comm: CommId) -> Result<()> {
    comm_ack_failed(comm, usize::MAX).map(drop)
}

pub fn comm_failure_get_acked(comm: CommId) -> Result<GroupId> {
    let mut mpi = lock()?;
    let acknowledged = mpi.acknowledged_members(comm)?;
    Ok(mpi.groups.add(acknowledged))
}
