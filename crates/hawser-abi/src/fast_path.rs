//! What the entry points flagged `fast` try first: a predefined datatype and arguments that need no explaining.
//!
//! Each only decodes the C arguments more cheaply, and then makes the engine call that the general body makes.
//! After `None` nothing that the program can see has been done, and the general body takes over.
#![allow(
    unsafe_op_in_unsafe_fn,
    reason = "every pointer is the C caller's, and is used as the standard says"
)]
//!
//! Each is made twice. An entry point has the one without `ASKS_GPU`, which saves no registers for a call to a driver. The
//! general path tries the other first, once a driver is loaded or while calls are profiled.

use std::ffi::{c_int, c_void};

use hawser_core::runtime::{Mpi, lock_quickly, lock_unless_profiled};
use hawser_core::{CommId, Items, Location, More, OpId, Pattern, Regular, RequestId, Source, TypeId, WinId};
use hawser_data::{BuiltinOp, Primitive};
use hawser_proto::Result;
use hawser_sys::gpu;

use crate::abi::Abi;
use crate::handle::Handle;
use crate::status::{CStatus, report};

/// An `int`, or the `MPI_Count` of a `_c` form.
pub trait Count: Into<i64> + Copy {}

impl Count for c_int {}
impl Count for i64 {}

/// An entry point's own attempt fails while calls are profiled, and so leads to the twin that times the call.
#[inline(always)]
fn lock<const ASKS_GPU: bool>() -> Option<Mpi> {
    if ASKS_GPU { lock_quickly() } else { lock_unless_profiled() }
}

#[inline(always)]
fn pattern<A: Abi>(comm: Handle<A, CommId>, source: Source, tag: c_int) -> Option<Pattern> {
    Some(Pattern {
        comm: comm.likely(CommId::WORLD)?,
        source,
        tag: Some(tag).filter(|&tag| tag != A::ANY_TAG),
    })
}

#[inline(always)]
unsafe fn items<A: Abi, const ASKS_GPU: bool>(
    address: *mut c_void,
    count: impl Count,
    datatype: TypeId,
) -> Option<Items> {
    const { assert!(A::IN_PLACE == 1 || A::IN_PLACE == usize::MAX) };
    let is_special = address.addr().wrapping_add(1) <= 2;
    if is_special {
        std::hint::cold_path();
        (count.into() == 0).then_some(())?;
    }
    (ASKS_GPU || !gpu::is_loaded()).then_some(())?;
    let make = if ASKS_GPU { Items::new } else { Items::on_host };
    make(address.cast(), u32::try_from(count.into()).ok()?, datatype)
}

/// Every wildcard and `MPI_PROC_NULL` is negative, so the engine takes it for no rank.
#[inline(always)]
pub unsafe fn send<A: Abi, const ASKS_GPU: bool>(
    buffer: *mut c_void,
    count: impl Count,
    datatype: Handle<A, TypeId>,
    to: c_int,
    tag: c_int,
    comm: Handle<A, CommId>,
) -> Option<Result<()>> {
    let (data, comm) =
        (items::<A, ASKS_GPU>(buffer, count, datatype.recognised()?)?, comm.likely(CommId::WORLD)?);
    lock::<ASKS_GPU>()?.p2p().attempt(
        #[inline(always)]
        |p2p| p2p.try_send(comm, to, tag, &data.buffer(), More::No).then_some(Ok(())),
    )
}

#[inline(always)]
pub unsafe fn isend<A: Abi, const ASKS_GPU: bool>(
    buffer: *mut c_void,
    count: impl Count,
    datatype: Handle<A, TypeId>,
    to: c_int,
    tag: c_int,
    comm: Handle<A, CommId>,
    request: *mut Handle<A, RequestId>,
) -> Option<Result<()>> {
    let (data, comm, request) = (
        items::<A, ASKS_GPU>(buffer, count, datatype.recognised()?)?,
        comm.likely(CommId::WORLD)?,
        request.as_mut()?,
    );
    lock::<ASKS_GPU>()?.p2p().attempt(
        #[inline(always)]
        |p2p| p2p.try_send(comm, to, tag, &data.buffer(), More::Yes).then_some(()),
    )?;
    *request = Handle::new(RequestId::COMPLETED);
    Some(Ok(()))
}

#[inline(always)]
pub unsafe fn recv<A: Abi, const ASKS_GPU: bool>(
    buffer: *mut c_void,
    count: impl Count,
    datatype: Handle<A, TypeId>,
    from: c_int,
    tag: c_int,
    comm: Handle<A, CommId>,
    status: *mut CStatus<A>,
) -> Option<Result<()>> {
    let (into, pattern) = (
        items::<A, ASKS_GPU>(buffer, count, datatype.recognised()?)?,
        pattern(comm, Source::Rank(from), tag)?,
    );
    let received = lock::<ASKS_GPU>()?.try_receive(pattern, &into.buffer())?;
    report(CStatus::wanted(status), received);
    Some(Ok(()))
}

#[inline(always)]
pub unsafe fn irecv<A: Abi, const ASKS_GPU: bool>(
    buffer: *mut c_void,
    count: impl Count,
    datatype: Handle<A, TypeId>,
    from: c_int,
    tag: c_int,
    comm: Handle<A, CommId>,
    request: *mut Handle<A, RequestId>,
) -> Option<Result<()>> {
    let (into, request) = (items::<A, ASKS_GPU>(buffer, count, datatype.recognised()?)?, request.as_mut()?);
    let pattern = pattern(comm, if from == A::ANY_SOURCE { Source::Any } else { Source::Rank(from) }, tag)?;
    let id = lock::<ASKS_GPU>()?.p2p().attempt(
        #[inline(always)]
        |p2p| p2p.try_start_receive(pattern, into.buffer()),
    )?;
    *request = Handle::new(id);
    Some(Ok(()))
}

#[inline(always)]
pub unsafe fn wait<A: Abi, const ASKS_GPU: bool>(
    request: *mut Handle<A, RequestId>,
    status: *mut CStatus<A>,
) -> Option<Result<()>> {
    let request = request.as_mut()?;
    let finished = lock::<ASKS_GPU>()?.p2p().attempt(
        #[inline(always)]
        |p2p| p2p.try_finish(request.known()?),
    )?;
    request.clear();
    report(CStatus::wanted(status), finished);
    Some(Ok(()))
}

#[inline(always)]
pub unsafe fn barrier<A: Abi, const ASKS_GPU: bool>(comm: Handle<A, CommId>) -> Option<Result<()>> {
    let comm = comm.likely(CommId::WORLD)?;
    lock::<ASKS_GPU>()?.try_collective(comm, Regular::barrier())
}

#[inline(always)]
pub unsafe fn bcast<A: Abi, const ASKS_GPU: bool>(
    buffer: *mut c_void,
    count: impl Count,
    datatype: Handle<A, TypeId>,
    root: c_int,
    comm: Handle<A, CommId>,
) -> Option<Result<()>> {
    let data = items::<A, ASKS_GPU>(buffer, count, datatype.recognised()?)?;
    let comm = comm.likely(CommId::WORLD)?;
    lock::<ASKS_GPU>()?.try_collective(comm, Regular::broadcast(&data.buffer(), root))
}

#[inline(always)]
pub unsafe fn allreduce<A: Abi, const ASKS_GPU: bool>(
    send: *mut c_void,
    receive: *mut c_void,
    count: impl Count,
    datatype: Handle<A, TypeId>,
    op: Handle<A, OpId>,
    comm: Handle<A, CommId>,
) -> Option<Result<()>> {
    let datatype = datatype.recognised()?;
    let output = items::<A, ASKS_GPU>(receive, count, datatype)?;
    // MPICH's programs may be refused for either.
    if send == receive || datatype == TypeId::of(Primitive::Byte) {
        return None;
    }
    let input =
        if send.addr() == A::IN_PLACE { output } else { items::<A, ASKS_GPU>(send, count, datatype)? };
    let (comm, op) = (comm.likely(CommId::WORLD)?, op.likely(OpId::of(BuiltinOp::Sum))?);
    lock::<ASKS_GPU>()?
        .try_collective(comm, Regular::allreduce(&input.buffer(), &output.buffer(), op, datatype))
}

macro_rules! transfers {
    ($($name:ident $method:ident),+) => {$(
        #[inline(always)]
        #[allow(clippy::too_many_arguments, reason = "they are the standard's")]
        pub unsafe fn $name<A: Abi, const ASKS_GPU: bool>(
            origin: *mut c_void, count: impl Count, datatype: Handle<A, TypeId>,
            rank: c_int, displacement: isize, target_count: impl Count, target_type: Handle<A, TypeId>,
            window: Handle<A, WinId>,
        ) -> Option<Result<()>> {
            let origin = items::<A, ASKS_GPU>(origin, count, datatype.recognised()?).filter(|_| count.into() == target_count.into() && datatype.is(target_type))?;
            lock::<ASKS_GPU>()?.windows.$method(Location { window: window.known()?, rank, displacement }, origin).map(Ok)
        }
    )+};
}

transfers!(put try_put, get try_get);

#[inline(always)]
pub unsafe fn fetch_and_op<A: Abi, const ASKS_GPU: bool>(
    origin: *mut c_void,
    result: *mut c_void,
    datatype: Handle<A, TypeId>,
    rank: c_int,
    displacement: isize,
    op: Handle<A, OpId>,
    window: Handle<A, WinId>,
) -> Option<Result<()>> {
    let datatype = datatype.recognised()?;
    let (result, place) = (
        items::<A, ASKS_GPU>(result, 1, datatype)?,
        Location { window: window.known()?, rank, displacement },
    );
    lock::<ASKS_GPU>()?
        .windows
        .try_fetch_and_op(
            place,
            op.likely(OpId::of(BuiltinOp::Sum))?,
            items::<A, ASKS_GPU>(origin, 1, datatype),
            result,
        )
        .map(Ok)
}

#[inline(always)]
pub unsafe fn win_flush<A: Abi, const ASKS_GPU: bool>(
    rank: c_int,
    window: Handle<A, WinId>,
) -> Option<Result<()>> {
    lock::<ASKS_GPU>()?.windows.try_flush(window.known()?, rank).map(Ok)
}
