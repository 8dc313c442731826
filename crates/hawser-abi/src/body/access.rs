//! Accesses to windows, and the calls that synchronise them.

use std::ffi::c_int;

use hawser_core::runtime::{Mpi, lock};
use hawser_core::{Access, Action, Engine, GroupId, LockKind, OpId, RequestId, TypeId, WinId};
use hawser_data::{BuiltinOp, Constructor, Datatype, UserBuf};
use hawser_proto::{Error, ErrorClass, Result, error};

use crate::abi::Abi;
use crate::arg::{self, Buffer, Lazy};
use crate::body::group;

/// Where an access goes: window, rank, displacement, count and datatype.
type Place = (WinId, Option<c_int>, isize, usize, TypeId);

#[inline(always)]
fn start(
    (window, rank, displacement, count, datatype): Place,
    wants_request: bool,
    action: impl FnOnce(&Engine) -> Result<Action>,
) -> Result<RequestId> {
    let mut mpi = lock()?;
    let Some(rank) = rank else { return mpi.rma().window_comm(window).and(Ok(RequestId::COMPLETED)) };
    let action = action(&mpi)?;
    mpi.access(&Access { window, rank, displacement, count, datatype, action, wants_request })
}

/// Defines a procedure and its request-based twin.
macro_rules! with_twin {
    ($plain:ident, $twin:ident, ($($parameter:ident: $type:ty),+), $place:expr, $action:expr) => {
        #[inline(always)]
        pub fn $plain($($parameter: $type),+) -> Result<()> {
            start($place, false, $action).map(drop)
        }

        pub fn $twin($($parameter: $type),+) -> Result<RequestId> {
            start($place, true, $action)
        }
    };
}

with_twin!(
    put,
    rput,
    (origin: Buffer, count: usize, datatype: TypeId,
     rank: Option<c_int>, displacement: isize, target_count: usize, target_type: TypeId, window: WinId),
    (window, rank, displacement, target_count, target_type),
    |engine| origin.data(count, engine.types.committed(datatype)?).map(Action::Put)
);

with_twin!(
    get,
    rget,
    (origin: Buffer, count: usize, datatype: TypeId,
     rank: Option<c_int>, displacement: isize, target_count: usize, target_type: TypeId, window: WinId),
    (window, rank, displacement, target_count, target_type),
    |engine| origin.data(count, engine.types.committed(datatype)?).map(Action::Get)
);

with_twin!(
    accumulate,
    raccumulate,
    (origin: Buffer, count: usize, datatype: TypeId,
     rank: Option<c_int>, displacement: isize, target_count: usize, target_type: TypeId, op: OpId, window: WinId),
    (window, rank, displacement, target_count, target_type),
    |engine| match builtin(op)? {
        BuiltinOp::NoOp => Err(error!(Op, "MPI_NO_OP is only for calls that fetch")),
        op => {
            let operand = operand(engine, origin, count, datatype, target_type)?;
            Ok(Action::Accumulate { op, operand, result: None })
        }
    }
);

with_twin!(
    get_accumulate,
    rget_accumulate,
    (origin: Buffer, count: Lazy<usize>, datatype: Lazy<TypeId>,
     result: Buffer, result_count: usize, result_type: TypeId,
     rank: Option<c_int>, displacement: isize, target_count: usize, target_type: TypeId, op: OpId, window: WinId),
    (window, rank, displacement, target_count, target_type),
    |engine| {
        let (op, result) = (builtin(op)?, Some(operand(engine, result, result_count, result_type, target_type)?));
        let operand = match op {
            BuiltinOp::NoOp => UserBuf::EMPTY,
            _ => operand(engine, origin, count()?, datatype()?, target_type)?,
        };
        Ok(Action::Accumulate { op, operand, result })
    }
);

#[inline(always)]
fn builtin(op: OpId) -> Result<BuiltinOp> {
    op.builtin().ok_or_else(|| error!(Op, "one-sided calls take only predefined operations"))
}

/// One side of an accumulate. Programs mix the names of one type, such as `MPI_LONG` and `MPI_AINT`, so
/// only the width of its elements must be the target's.
#[inline(always)]
fn operand(
    engine: &Engine,
    buffer: Buffer,
    count: usize,
    datatype: TypeId,
    target: TypeId,
) -> Result<UserBuf> {
    let mine = engine.types.committed(datatype)?;
    if datatype != target
        && count > 0
        && mine.size() > 0
        && let (Some(here), Some(there)) = (mine.sole_primitive(), engine.types.get(target)?.sole_primitive())
        && here.size() != there.size()
    {
        return Err(error!(Type, "the origin has {}, but the target has {}", here.name(), there.name()));
    }
    buffer.data(count, mine)
}

#[inline(always)]
fn predefined(engine: &Engine, datatype: TypeId) -> Result<&Datatype> {
    let compiled = engine.types.get(datatype)?;
    match compiled.constructor() {
        Constructor::Named(_) | Constructor::Selected { .. } => Ok(compiled),
        _ => Err(error!(Type, "the datatype must be a predefined one")),
    }
}

#[inline(always)]
pub fn fetch_and_op(
    origin: Buffer,
    result: Buffer,
    datatype: TypeId,
    rank: Option<c_int>,
    displacement: isize,
    op: OpId,
    window: WinId,
) -> Result<()> {
    let action = |engine: &Engine| {
        let (op, datatype) = (builtin(op)?, predefined(engine, datatype)?);
        let operand = if op == BuiltinOp::NoOp { UserBuf::EMPTY } else { origin.data(1, datatype)? };
        Ok(Action::Accumulate { op, operand, result: Some(result.data(1, datatype)?) })
    };
    start((window, rank, displacement, 1, datatype), false, action).map(drop)
}

#[inline(always)]
pub fn compare_and_swap(
    origin: Buffer,
    compare: Buffer,
    result: Buffer,
    datatype: TypeId,
    rank: Option<c_int>,
    displacement: isize,
    window: WinId,
) -> Result<()> {
    let action = |engine: &Engine| {
        let compiled = predefined(engine, datatype)?;
        if let Some(other) = compiled.sole_primitive().filter(|primitive| !primitive.is_integral()) {
            return Err(error!(Type, "{} is not an integer, logical or byte type", other.name()));
        }
        let one = |buffer: Buffer| buffer.data(1, compiled);
        Ok(Action::CompareAndSwap { new: one(origin)?, expected: one(compare)?, result: one(result)? })
    };
    start((window, rank, displacement, 1, datatype), false, action).map(drop)
}

/// Whether `flag` is absent. An assertion only permits shortcuts, so each call takes all five.
#[inline(always)]
fn lacks<A: Abi>(assertions: c_int, flag: c_int) -> Result<bool> {
    let known = A::MODE_NOCHECK | A::MODE_NOSTORE | A::MODE_NOPUT | A::MODE_NOPRECEDE | A::MODE_NOSUCCEED;
    if assertions & !known != 0 {
        return Err(error!(
            Assert,
            "assert is {assertions:#x}, which has bits that are no MPI_MODE_ assertion"
        ));
    }
    Ok(assertions & flag == 0)
}

pub fn win_fence<A: Abi>(assertions: c_int, window: WinId) -> Result<()> {
    lock()?.fence(window, lacks::<A>(assertions, A::MODE_NOSUCCEED)?)
}

pub fn win_post<A: Abi>(origins: GroupId, assertions: c_int, window: WinId) -> Result<()> {
    let origins = group::find(origins)?;
    lock()?.rma().expose(window, &origins, lacks::<A>(assertions, A::MODE_NOCHECK)?)
}

pub fn win_start<A: Abi>(targets: GroupId, assertions: c_int, window: WinId) -> Result<()> {
    let targets = group::find(targets)?;
    lock()?.start_epoch(window, &targets, lacks::<A>(assertions, A::MODE_NOCHECK)?)
}

pub fn win_complete(window: WinId) -> Result<()> {
    lock()?.complete_epoch(window)
}

pub fn win_wait(window: WinId) -> Result<()> {
    lock()?.await_exposure(window)
}

pub fn win_test(window: WinId) -> Result<bool> {
    lock()?.test_exposure(window)
}

/// Runs `call` unless the rank is `MPI_PROC_NULL`.
#[inline(always)]
fn on_rank(
    rank: Option<c_int>,
    window: WinId,
    call: impl FnOnce(&mut Mpi, c_int) -> Result<()>,
) -> Result<()> {
    let mut mpi = lock()?;
    match rank {
        Some(rank) => call(&mut mpi, rank),
        None => mpi.rma().window_comm(window).map(drop),
    }
}

pub fn win_lock<A: Abi>(kind: c_int, rank: Option<c_int>, assertions: c_int, window: WinId) -> Result<()> {
    let kinds = [(A::LOCK_SHARED, LockKind::Shared), (A::LOCK_EXCLUSIVE, LockKind::Exclusive)];
    let kind = arg::choice(kind, kinds, "lock_type", "an MPI_LOCK_ constant")
        .map_err(|failure| Error::new(ErrorClass::Locktype, failure))?;
    let checked = lacks::<A>(assertions, A::MODE_NOCHECK)?;
    on_rank(rank, window, |mpi, rank| mpi.lock_window(window, rank, kind, checked))
}

pub fn win_unlock(rank: Option<c_int>, window: WinId) -> Result<()> {
    on_rank(rank, window, |mpi, rank| mpi.unlock_window(window, Some(rank)))
}

pub fn win_lock_all<A: Abi>(assertions: c_int, window: WinId) -> Result<()> {
    lock()?.lock_whole_window(window, lacks::<A>(assertions, A::MODE_NOCHECK)?)
}

pub fn win_unlock_all(window: WinId) -> Result<()> {
    lock()?.unlock_window(window, None)
}

#[inline(always)]
pub fn win_flush(rank: Option<c_int>, window: WinId) -> Result<()> {
    on_rank(rank, window, |mpi, rank| mpi.flush_window(window, Some(rank), true))
}

pub fn win_flush_all(window: WinId) -> Result<()> {
    lock()?.flush_window(window, None, true)
}

pub fn win_flush_local(rank: Option<c_int>, window: WinId) -> Result<()> {
    on_rank(rank, window, |mpi, rank| mpi.flush_window(window, Some(rank), false))
}

pub fn win_flush_local_all(window: WinId) -> Result<()> {
    lock()?.flush_window(window, None, false)
}

pub fn win_sync(window: WinId) -> Result<()> {
    lock()?.order_memory(window)
}
