//! Communicators: making and freeing them, with everything that this crate keeps under their ids.

use std::collections::BTreeMap;
use std::ffi::c_int;

use hawser_core::runtime::{lock, place_in_world};
use hawser_core::{CommId, GroupId, RequestId};
use hawser_proto::{Result, error};

use crate::abi::Abi;
use crate::body::errhandler::{self, ErrhandlerId, Owner};
use crate::body::info::{Info, InfoId};
use crate::body::name::{self, Object};
use crate::body::{attribute, group, topology};
use crate::failure::Outcome;
use crate::handle::Handle;
use crate::registry::Global;

/// The standard's hints for communicators. They permit shortcuts, and so can be accepted without taking any.
const ASSERTIONS: [&str; 4] = [
    "mpi_assert_no_any_tag",
    "mpi_assert_no_any_source",
    "mpi_assert_exact_length",
    "mpi_assert_allow_overtaking",
];

static ASSERTED: Global<BTreeMap<u32, [bool; ASSERTIONS.len()]>> = Global::new(BTreeMap::new());

pub fn accept_hints(comm: CommId, hints: &Info) {
    for (index, key) in ASSERTIONS.iter().enumerate() {
        if let Some(value) = hints.get(key.as_bytes()) {
            ASSERTED.lock().entry(comm.0).or_default()[index] =
                value.trim_ascii().eq_ignore_ascii_case(b"true");
        }
    }
}

/// Finishes a communicator that the engine has made from `parent`.
pub fn adopt(parent: CommId, child: Option<CommId>) -> Option<CommId> {
    child.inspect(|_| errhandler::inherit(Owner::Comm(Some(parent)), Owner::Comm(child)))
}

pub fn adopt_one(parent: CommId, child: CommId) -> CommId {
    adopt(parent, Some(child));
    child
}

/// Our tables are cleared under the engine's lock, since another thread may be given a free id at once.
fn release(comm: CommId) -> Result<()> {
    let mut mpi = lock()?;
    mpi.parent().take_if(|parent| *parent == comm);
    for gone in mpi.release_comm(comm)? {
        errhandler::forget(Owner::Comm(Some(gone)));
        name::forget(gone);
        topology::forget(gone);
        ASSERTED.lock().remove(&gone.0);
    }
    Ok(())
}

#[inline(always)]
pub fn comm_size(comm: CommId) -> Result<usize> {
    place_in_world()
        .filter(|_| comm == CommId::WORLD)
        .map_or_else(|| lock()?.comm_size(comm), |(_, size)| Ok(size))
}

#[inline(always)]
pub fn comm_rank(comm: CommId) -> Result<usize> {
    place_in_world()
        .filter(|_| comm == CommId::WORLD)
        .map_or_else(|| lock()?.comm_rank(comm), |(rank, _)| Ok(rank))
}

pub fn comm_group(comm: CommId) -> Result<GroupId> {
    let mut mpi = lock()?;
    let group = mpi.comm_group(comm)?.clone();
    Ok(mpi.add_group(group))
}

pub fn comm_compare<A: Abi>(first: CommId, second: CommId) -> Result<c_int> {
    lock()?.compare_comms(first, second).map(group::comparison_code::<A>)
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
    let (copy, request) = lock()?.start_duplicate(comm)?;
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
    accept_hints(copy, hints);
    topology::copy(comm, copy);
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
    accept_hints(comm, &hints);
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
    Info::of(info).map(|hints| accept_hints(comm, &hints))
}

pub fn comm_get_info(comm: CommId) -> Result<InfoId> {
    comm.check()?;
    let (mut hints, asserted) = (Info::default(), ASSERTED.lock().get(&comm.0).copied().unwrap_or_default());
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
