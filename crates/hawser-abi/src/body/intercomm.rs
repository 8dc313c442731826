//! Intercommunicators within the processes that a program knows already.

use std::ffi::c_int;

use hawser_core::runtime::{Mpi, lock};
use hawser_core::{CommId, Engine, Group, GroupId};
use hawser_proto::{Result, error};

use crate::abi::Abi;
use crate::arg::Lazy;
use crate::body::comm::{adopt_one, check_string_tag, furnish_from_group};
use crate::body::errhandler::ErrhandlerId;
use crate::body::group;
use crate::body::info::{Info, InfoId};
use crate::failure::Outcome;

fn remote_group(engine: &Engine, comm: CommId) -> Result<Group> {
    let remote = engine.comms.remote_group(comm)?.cloned();
    remote.ok_or_else(|| error!(Comm, "the communicator is not an intercommunicator"))
}

pub fn comm_test_inter(comm: CommId) -> Result<bool> {
    Ok(lock()?.comms.remote_group(comm)?.is_some())
}

pub fn comm_remote_size(comm: CommId) -> Result<usize> {
    Ok(remote_group(&*lock()?, comm)?.size())
}

pub fn comm_remote_group(comm: CommId) -> Result<GroupId> {
    let mut mpi = lock()?;
    let group = remote_group(&mpi, comm)?;
    Ok(mpi.groups.add(group))
}

pub fn intercomm_create(
    local: CommId,
    leader: c_int,
    link: Lazy<CommId>,
    remote_leader: c_int,
    tag: c_int,
) -> Result<CommId> {
    let comm = lock()?.create_intercomm(local, leader, link, remote_leader, tag)?;
    Ok(adopt_one(local, comm))
}

pub fn intercomm_create_from_groups<A: Abi>(
    local: GroupId,
    leader: c_int,
    remote: Lazy<GroupId>,
    remote_leader: c_int,
    tag: &[u8],
    info: Option<InfoId>,
    handler: Option<ErrhandlerId>,
) -> Outcome<Option<CommId>> {
    furnish_from_group(handler, || {
        let (hints, local) = (Info::of(info)?, group::find(local)?);
        check_string_tag::<A>(tag)?;
        if local.size() == 0 || remote().is_ok_and(|remote| remote == GroupId::EMPTY) {
            return Ok(None);
        }
        let far_side = |mpi: &Mpi| Ok((mpi.groups.get(remote()?)?.clone(), remote_leader));
        Ok(Some((lock()?.create_intercomm_from_groups(local, leader, &far_side, tag)?, hints)))
    })
}

pub fn intercomm_merge(comm: CommId, high: bool) -> Result<CommId> {
    let merged = lock()?.merge_comm(comm, high)?;
    Ok(adopt_one(comm, merged))
}
