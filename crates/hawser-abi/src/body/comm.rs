//! Communicators: making and freeing them, and what this crate keeps with each.

use std::ffi::c_int;
use std::sync::Arc;

use hawser_core::runtime::{lock, rank_and_size};
use hawser_core::topology::Topology;
use hawser_core::{CommId, GroupId, RequestId};
use hawser_proto::{Result, error};

use crate::abi::Abi;
use crate::body::errhandler::{self, ErrhandlerId, Owner};
use crate::body::info::{Info, InfoId};
use crate::body::name::{Labels, Object};
use crate::body::{attribute, group};
use crate::failure::Outcome;
use crate::handle::Handle;

/// The standard's hints for communicators. They permit shortcuts, and so can be accepted without taking any.
const ASSERTIONS: [&str; 4] = [
    "mpi_assert_no_any_tag",
    "mpi_assert_no_any_source",
    "mpi_assert_exact_length",
    "mpi_assert_allow_overtaking",
];

/// It lives in the engine's communicator, and goes with it.
#[derive(Default)]
pub struct CommData {
    pub labels: Labels,
    pub topology: Option<Arc<Topology>>,
    asserted: [bool; ASSERTIONS.len()],
    /// Set once the program has freed it. Handlers have a table of their own, because errors are also raised when
    /// the engine cannot be locked.
    releases_handler_of: Option<CommId>,
}

impl Drop for CommData {
    fn drop(&mut self) {
        self.releases_handler_of.into_iter().for_each(|comm| errhandler::forget(Owner::Comm(Some(comm))));
    }
}

/// `work` runs under the engine's lock.
pub fn with_data<R>(comm: CommId, work: impl FnOnce(&mut CommData) -> R) -> Result<R> {
    lock()?.comms.with_interface_data(comm, work)
}

pub fn accept_hints(comm: CommId, hints: &Info) -> Result<()> {
    for (index, key) in ASSERTIONS.iter().enumerate() {
        if let Some(value) = hints.get(key.as_bytes()) {
            with_data(comm, |data| data.asserted[index] = value.trim_ascii().eq_ignore_ascii_case(b"true"))?;
        }
    }
    Ok(())
}

/// Finishes a communicator that the engine has made from `parent`.
pub fn adopt(parent: CommId, child: Option<CommId>) -> Option<CommId> {
    child.inspect(|_| errhandler::inherit(Owner::Comm(Some(parent)), Owner::Comm(child)))
}

pub fn adopt_one(parent: CommId, child: CommId) -> CommId {
    adopt(parent, Some(child));
    child
}

fn release(comm: CommId) -> Result<()> {
    let mut mpi = lock()?;
    mpi.parent().take_if(|parent| *parent == comm);
    mpi.comms.with_interface_data(comm, |data: &mut CommData| data.releases_handler_of = Some(comm))?;
    mpi.free_comm(comm)
}

#[inline(always)]
pub fn comm_size(comm: CommId) -> Result<usize> {
    rank_and_size(comm).map_or_else(|| lock()?.comms.size(comm), |(_, size)| Ok(size))
}

#[inline(always)]
pub fn comm_rank(comm: CommId) -> Result<usize> {
    rank_and_size(comm).map_or_else(|| lock()?.comms.rank(comm), |(rank, _)| Ok(rank))
}

pub fn comm_group(comm: CommId) -> Result<GroupId> {
    let mut mpi = lock()?;
    let group = mpi.comms.group(comm)?.clone();
    Ok(mpi.groups.add(group))
}

pub fn comm_compare<A: Abi>(first: CommId, second: CommId) -> Result<c_int> {
    lock()?.comms.compare(first, second).map(group::comparison_code::<A>)
}

pub fn comm_dup<A: Abi>(comm: CommId) -> Outcome<CommId> {
    comm_dup_with_info::<A>(comm, None)
}

pub fn comm_dup_with_info<A: Abi>(comm: CommId, info: Option<InfoId>) -> Outcome<CommId> {
    let hints = Info::of(info)?;
    let copy = lock()?.duplicate_comm(comm)?;
    if let Err(failure) = furnish::<A>(comm, copy, &hints) {
        release(copy)?;
        return Err(failure);
    }
    Ok(copy)
}

pub fn comm_idup<A: Abi>(comm: CommId) -> Outcome<(CommId, RequestId)> {
    comm_idup_with_info::<A>(comm, None)
}

/// The duplicate gets what `comm` has at the call, not at its completion (MPI 5.0, section 7.4.2).
pub fn comm_idup_with_info<A: Abi>(comm: CommId, info: Option<InfoId>) -> Outcome<(CommId, RequestId)> {
    let hints = Info::of(info)?;
    let (copy, request) = lock()?.coll().start_duplicate(comm)?;
    if let Err(failure) = furnish::<A>(comm, copy, &hints) {
        // The other ranks count on our part, which writes to the duplicate when it ends.
        lock()?.wait(request)?;
        release(copy)?;
        return Err(failure);
    }
    Ok((copy, request))
}

/// Gives a duplicate the handler, topology and attributes of its original.
fn furnish<A: Abi>(comm: CommId, copy: CommId, hints: &Info) -> Outcome<()> {
    adopt(comm, Some(copy));
    accept_hints(copy, hints)?;
    if let Some(topology) = with_data(comm, |data| data.topology.clone())? {
        with_data(copy, |data| data.topology = Some(topology))?;
    }
    attribute::copy_all::<A, _>(comm, copy)
}

pub fn comm_split<A: Abi>(comm: CommId, color: c_int, key: c_int) -> Result<Option<CommId>> {
    let child = lock()?.split_comm(comm, (color != A::UNDEFINED).then_some(color), key)?;
    Ok(adopt(comm, child))
}

fn create(comm: CommId, members: GroupId, tag: Option<c_int>) -> Result<Option<CommId>> {
    let members = group::find(members)?;
    let child = lock()?.create_comm(comm, members, tag)?;
    Ok(adopt(comm, child))
}

pub fn comm_create(comm: CommId, members: GroupId) -> Result<Option<CommId>> {
    create(comm, members, None)
}

pub fn comm_create_group(comm: CommId, members: GroupId, tag: c_int) -> Result<Option<CommId>> {
    create(comm, members, Some(tag))
}

pub fn check_string_tag<A: Abi>(tag: &[u8]) -> Result<()> {
    match tag.len() {
        length if length > A::MAX_STRINGTAG_LEN as usize => {
            Err(error!(Arg, "stringtag has {length} bytes, and the limit is {}", A::MAX_STRINGTAG_LEN))
        }
        _ => Ok(()),
    }
}

/// Finishes a communicator that `make` gives with its hints, and that has no parent to inherit from.
pub fn furnish_from_group(
    handler: Option<ErrhandlerId>,
    make: impl FnOnce() -> Result<Option<(CommId, Info)>>,
) -> Outcome<Option<CommId>> {
    errhandler::check(Owner::Comm(None), handler)?;
    let Some((comm, hints)) = make()? else { return Ok(None) };
    errhandler::comm_set_errhandler(comm, handler.unwrap_or(ErrhandlerId::FATAL))?;
    accept_hints(comm, &hints)?;
    Ok(Some(comm))
}

pub fn comm_create_from_group<A: Abi>(
    members: GroupId,
    tag: &[u8],
    info: Option<InfoId>,
    handler: Option<ErrhandlerId>,
) -> Outcome<Option<CommId>> {
    furnish_from_group(handler, || {
        let (hints, members) = (Info::of(info)?, group::find(members)?);
        check_string_tag::<A>(tag)?;
        if members.size() == 0 {
            return Ok(None);
        }
        Ok(Some((lock()?.create_comm_from_group(members, tag)?, hints)))
    })
}

pub fn comm_set_info(comm: CommId, info: Option<InfoId>) -> Result<()> {
    comm.check()?;
    accept_hints(comm, &Info::of(info)?)
}

pub fn comm_get_info(comm: CommId) -> Result<InfoId> {
    let (mut hints, asserted) = (Info::default(), with_data(comm, |data| data.asserted)?);
    for (key, value) in ASSERTIONS.into_iter().zip(asserted) {
        hints.set(key, value.to_string());
    }
    hints.set_memory_kinds();
    Ok(hints.publish())
}

pub fn comm_free<A: Abi>(handle: &mut Handle<A, CommId>) -> Outcome<()> {
    let comm = handle.get("comm")?;
    if matches!(comm, CommId::WORLD | CommId::SELF) {
        // The engine refuses, and they must then keep their attributes and handlers.
        return Ok(lock()?.free_comm(comm)?);
    }
    attribute::delete_all::<A, _>(comm)?;
    release(comm)?;
    handle.clear();
    Ok(())
}
