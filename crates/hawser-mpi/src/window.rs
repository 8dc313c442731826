//! One-sided access. Other ranks may write to a window at any time, so no reference ever points into one.

use std::ffi::CStr;
use std::marker::PhantomData;
use std::slice;

use hawser_core::runtime::{Mpi, Origin};
use hawser_core::{Access, Action, Collective, Engine, LockKind, OpId, RequestId, Shape, WinId};
use hawser_data::{BuiltinOp, UserBuf};
use hawser_proto::error;

use crate::comm::rank_number;
use crate::job::{try_fast, with_engine};
use crate::op::WindowOp;
use crate::plain::{dense, lend, numbers, packed_bytes, type_id, zeroed};
use crate::request::Invariant;
use crate::{Comm, Integer, Number, Plain, Result};

/// An array of `T` on each rank, which all ranks can read and write without its help. Offsets count items.
///
/// ```
/// use hawser_mpi::{LockKind, Window, op::Sum};
///
/// # hawser_mpi::run(|world| {
/// let mut counter = Window::new(world, &[0])?;
/// let ticket = counter.lock(0, LockKind::Shared, |epoch| epoch.fetch_and_op(1, Sum, 0, 0))?;
/// assert!(ticket < world.size());
/// counter.free()
/// # }).unwrap();
/// ```
#[must_use = "a window that is not freed keeps its memory until the job ends"]
pub struct Window<'job, T> {
    id: WinId,
    rank: usize,
    items: PhantomData<&'job [T]>,
}

impl<'job, T: Plain> Window<'job, T> {
    /// A collective. This rank's part starts as a copy of `initial`, and may differ in length from the others.
    pub fn new(comm: &Comm<'job>, initial: &[T]) -> Result<Self> {
        let shape = Shape { bytes: size_of_val(initial), unit: size_of::<T>() };
        with_engine(c"MPI_Win_allocate", |mpi| {
            let id = mpi.create_window(comm.id, Ok(shape), Origin::Allocated)?;
            let window = Self { id, rank: comm.rank(), items: PhantomData };
            // SAFETY: the copy is done here.
            window.own_part(mpi, 0, initial.len())?.copy_from(&unsafe { lend(mpi, initial) }?);
            mpi.collective(comm.id, Collective::Barrier).and(Ok(window))
        })
    }

    /// A collective, which returns the memory. A window that is only dropped keeps it until the job ends.
    pub fn free(self) -> Result<()> {
        with_engine(c"MPI_Win_free", |mpi| {
            mpi.quiesce_window(self.id).and_then(|()| mpi.free_window(self.id))
        })
    }

    /// How many items the part of `rank` has.
    pub fn len_at(&self, rank: usize) -> Result<usize> {
        with_engine(c"MPI_Win_shared_query", |mpi| {
            Ok(mpi.rma().window_part(self.id, rank_number(rank)?)?.0.bytes / size_of::<T>())
        })
    }

    /// Copies from this rank's part. It needs no epoch, and takes no lock.
    pub fn load(&self, offset: usize, into: &mut [T]) -> Result<()> {
        with_engine(c"MPI_Win_sync", |mpi| {
            mpi.order_memory(self.id)?;
            let part = self.own_part(mpi, offset, into.len())?;
            // SAFETY: the copy is done here.
            unsafe { lend(mpi, into) }.map(|into| into.copy_from(&part))
        })
    }

    /// Copies to this rank's part. It needs no epoch, and takes no lock.
    pub fn store(&self, offset: usize, data: &[T]) -> Result<()> {
        with_engine(c"MPI_Win_sync", |mpi| {
            // SAFETY: the copy is done here.
            self.own_part(mpi, offset, data.len())?.copy_from(&unsafe { lend(mpi, data) }?);
            mpi.order_memory(self.id)
        })
    }

    fn own_part(&self, mpi: &mut Mpi, offset: usize, count: usize) -> Result<UserBuf> {
        let (shape, base) = mpi.rma().window_part(self.id, self.rank as i32)?;
        let (base, len) = (base.expect("a rank is near itself"), shape.bytes / size_of::<T>());
        if offset > len || count > len - offset {
            return Err(error!(RmaRange, "{count} items at offset {offset} lie outside this rank's {len}"));
        }
        let (datatype, each) = (type_id::<T>(mpi)?, packed_bytes::<T>());
        // SAFETY: this is the rank's part, which lasts until `free` has consumed the window.
        Ok(unsafe { mpi.types.buffer(base, len, datatype) }?.part(offset * each, count * each))
    }

    /// A collective. Runs `body` between two fences, so afterwards every rank's accesses have taken effect.
    ///
    /// ```
    /// # hawser_mpi::run(|world| {
    /// let mut window = hawser_mpi::Window::new(world, &[world.rank()])?;
    /// let (next, mut found) = ((world.rank() + 1) % world.size(), [usize::MAX]);
    /// window.fence(|epoch| epoch.get(&mut found, next, 0))?;
    /// assert_eq!(found, [next]);
    /// # window.free() }).unwrap();
    /// ```
    ///
    /// As in a [`scope`](crate::scope), a buffer must outlive the epoch:
    ///
    /// ```compile_fail,E0597
    /// # hawser_mpi::run(|world| {
    /// # let mut window = hawser_mpi::Window::new(world, &[0])?;
    /// window.fence(|epoch| {
    ///     let mut short_lived = vec![0];
    ///     epoch.get(&mut short_lived, 0, 0)?;
    ///     Ok(())
    /// })
    /// # }).unwrap();
    /// ```
    pub fn fence<'env, R>(
        &mut self,
        body: impl for<'epoch> FnOnce(&'epoch Epoch<'epoch, 'env, T>) -> Result<R>,
    ) -> Result<R> {
        with_engine(c"MPI_Win_fence", |mpi| mpi.fence(self.id, true))?;
        self.epoch(Ending::Fence, body)
    }

    /// Runs `body`, which may access `rank`, while holding that rank's lock.
    pub fn lock<'env, R>(
        &mut self,
        rank: usize,
        kind: LockKind,
        body: impl for<'epoch> FnOnce(&'epoch Epoch<'epoch, 'env, T>) -> Result<R>,
    ) -> Result<R> {
        let rank = rank_number(rank)?;
        with_engine(c"MPI_Win_lock", |mpi| mpi.lock_window(self.id, rank, kind, true))?;
        self.epoch(Ending::Unlock(Some(rank)), body)
    }

    /// Runs `body`, which may access any rank, while sharing every rank's lock.
    pub fn lock_all<'env, R>(
        &mut self,
        body: impl for<'epoch> FnOnce(&'epoch Epoch<'epoch, 'env, T>) -> Result<R>,
    ) -> Result<R> {
        with_engine(c"MPI_Win_lock_all", |mpi| mpi.lock_whole_window(self.id, true))?;
        self.epoch(Ending::Unlock(None), body)
    }

    fn epoch<'env, R>(
        &mut self,
        ending: Ending,
        body: impl for<'epoch> FnOnce(&'epoch Epoch<'epoch, 'env, T>) -> Result<R>,
    ) -> Result<R> {
        let unwinding = EndOnUnwind(self.id, ending);
        let outcome = body(&Epoch { window: self.id, lifetimes: PhantomData, stays_on_thread: PhantomData });
        std::mem::forget(unwinding);
        let ended = ending.apply(self.id);
        outcome.and_then(|value| ended.and(Ok(value)))
    }
}

#[derive(Clone, Copy)]
enum Ending {
    Fence,
    Unlock(Option<i32>),
    /// Only gets the buffers back.
    Abandon,
}

impl Ending {
    /// Whatever it returns, no access uses a buffer any more.
    fn apply(self, window: WinId) -> Result<()> {
        with_engine(if let Self::Fence = self { c"MPI_Win_fence" } else { c"MPI_Win_unlock" }, |mpi| {
            let outcome = match self {
                Self::Fence => mpi.fence(window, false),
                Self::Unlock(rank) => mpi.unlock_window(window, rank),
                Self::Abandon => Ok(()),
            };
            mpi.await_buffers(window).and(outcome)
        })
    }
}

struct EndOnUnwind(WinId, Ending);

impl Drop for EndOnUnwind {
    /// A rank that panics waits for no fence: the others may be waiting for something else of it.
    fn drop(&mut self) {
        _ = if let Ending::Fence = self.1 { Ending::Abandon } else { self.1 }.apply(self.0);
    }
}

/// The time in which a [`Window`] may be accessed. Accesses that do not wait keep their buffers until it ends.
pub struct Epoch<'epoch, 'env: 'epoch, T> {
    window: WinId,
    lifetimes: Invariant<'epoch, 'env>,
    stays_on_thread: PhantomData<*mut T>,
}

/// Where an access goes: rank, offset and count.
type Place = (usize, usize, usize);

impl<'epoch, T: Plain> Epoch<'epoch, '_, T> {
    /// Whether the fast path has done it all.
    #[inline(always)]
    fn is_done_by(
        &self,
        name: &'static CStr,
        (rank, offset): (usize, usize),
        access: impl FnOnce(&mut Engine, hawser_core::Location) -> Option<()>,
    ) -> bool {
        let (Ok(rank), Ok(displacement)) = (rank.try_into(), offset.try_into()) else { return false };
        try_fast(name, |engine| {
            access(engine, hawser_core::Location { window: self.window, rank, displacement })
        })
        .is_some()
    }

    #[inline(always)]
    fn access(
        &self,
        name: &'static CStr,
        (rank, offset, count): Place,
        waits: bool,
        action: impl FnOnce(&mut Mpi) -> Result<Action>,
    ) -> Result<()> {
        let (window, rank) = (self.window, rank_number(rank)?);
        let displacement = isize::try_from(offset).unwrap_or(isize::MAX);
        with_engine(name, |mpi| {
            let (datatype, action) = (type_id::<T>(mpi)?, action(mpi)?);
            let access = Access { window, rank, displacement, count, datatype, action, wants_request: waits };
            match mpi.access(&access)? {
                RequestId::COMPLETED => Ok(()),
                request => mpi.wait_for_success(request),
            }
        })
    }

    /// Starts copying `data` to the part of `rank`.
    #[inline]
    pub fn put(&self, data: &'epoch [T], rank: usize, offset: usize) -> Result<()> {
        if self.is_done_by(c"MPI_Put", (rank, offset), |engine, at| {
            // SAFETY: the copy is done in the call.
            engine.windows.try_put(at, unsafe { dense(data) }?)
        }) {
            return Ok(());
        }
        self.access(c"MPI_Put", (rank, offset, data.len()), false, |mpi| {
            // SAFETY: it is borrowed for the epoch, whose end waits for the access.
            unsafe { lend(mpi, data) }.map(Action::Put)
        })
    }

    /// Starts copying from the part of `rank`.
    #[inline]
    pub fn get(&self, into: &'epoch mut [T], rank: usize, offset: usize) -> Result<()> {
        if self.is_done_by(c"MPI_Get", (rank, offset), |engine, at| {
            // SAFETY: the copy is done in the call.
            engine.windows.try_get(at, unsafe { dense(&mut *into) }?)
        }) {
            return Ok(());
        }
        self.access(c"MPI_Get", (rank, offset, into.len()), false, |mpi| {
            // SAFETY: it is borrowed for the epoch, whose end waits for the access.
            unsafe { lend(mpi, into) }.map(Action::Get)
        })
    }

    /// A [`Self::put`] that waits until `data` may be changed.
    #[inline]
    pub fn write(&self, data: &[T], rank: usize, offset: usize) -> Result<()> {
        if self.is_done_by(c"MPI_Rput", (rank, offset), |engine, at| {
            // SAFETY: the copy is done in the call.
            engine.windows.try_put(at, unsafe { dense(data) }?)
        }) {
            return Ok(());
        }
        self.access(c"MPI_Rput", (rank, offset, data.len()), true, |mpi| {
            // SAFETY: the call blocks.
            unsafe { lend(mpi, data) }.map(Action::Put)
        })
    }

    /// A [`Self::get`] that waits for the data.
    #[inline]
    pub fn read(&self, into: &mut [T], rank: usize, offset: usize) -> Result<()> {
        if self.is_done_by(c"MPI_Rget", (rank, offset), |engine, at| {
            // SAFETY: the copy is done in the call.
            engine.windows.try_get(at, unsafe { dense(&mut *into) }?)
        }) {
            return Ok(());
        }
        self.access(c"MPI_Rget", (rank, offset, into.len()), true, |mpi| {
            // SAFETY: the call blocks.
            unsafe { lend(mpi, into) }.map(Action::Get)
        })
    }

    /// Under a lock, waits until this rank's accesses so far have taken effect.
    #[inline]
    pub fn flush(&self) -> Result<()> {
        with_engine(c"MPI_Win_flush_all", |mpi| mpi.flush_window(self.window, None, true))
    }
}

impl<'epoch, T: Number> Epoch<'epoch, '_, T> {
    /// Starts combining `data` into the part of `rank`. Each number is updated atomically.
    #[inline]
    pub fn accumulate<O: WindowOp<T>>(
        &self,
        data: &'epoch [T],
        _op: O,
        rank: usize,
        offset: usize,
    ) -> Result<()> {
        self.access(c"MPI_Accumulate", (rank, offset, data.len()), false, |mpi| {
            // SAFETY: it is borrowed for the epoch, whose end waits for the access.
            Ok(Action::Accumulate { op: O::BUILTIN, operand: unsafe { lend(mpi, data) }?, result: None })
        })
    }

    /// Combines `value` into an item atomically, and returns what that was before.
    #[inline]
    pub fn fetch_and_op<O: WindowOp<T>>(&self, value: T, _op: O, rank: usize, offset: usize) -> Result<T> {
        self.fetch_with(O::BUILTIN, &[value], rank, offset)
    }

    /// Reads an item atomically.
    #[inline]
    pub fn fetch(&self, rank: usize, offset: usize) -> Result<T> {
        self.fetch_with(BuiltinOp::NoOp, &[], rank, offset)
    }

    #[inline(always)]
    fn fetch_with(&self, op: BuiltinOp, operand: &[T], rank: usize, offset: usize) -> Result<T> {
        let mut old = [zeroed::<T>()];
        // SAFETY: the update is done in the call.
        let update = |engine: &mut Engine, at| unsafe {
            engine.windows.try_fetch_and_op(at, OpId::of(op), numbers(operand), numbers(&mut old[..])?)
        };
        if self.is_done_by(c"MPI_Fetch_and_op", (rank, offset), update) {
            return Ok(old[0]);
        }
        self.access(c"MPI_Fetch_and_op", (rank, offset, 1), true, |mpi| {
            // SAFETY: the call blocks.
            let (operand, result) = unsafe { (lend(mpi, operand)?, Some(lend(mpi, &mut old[..])?)) };
            Ok(Action::Accumulate { op, operand, result })
        })?;
        Ok(old[0])
    }

    /// Replaces an item by `new` if it is `expected`, atomically, and returns what it was before.
    #[inline]
    pub fn compare_and_swap(&self, expected: T, new: T, rank: usize, offset: usize) -> Result<T>
    where
        T: Integer,
    {
        let mut old = [zeroed::<T>()];
        // SAFETY: the call blocks.
        self.access(c"MPI_Compare_and_swap", (rank, offset, 1), true, |mpi| unsafe {
            let (expected, new) = (lend(mpi, slice::from_ref(&expected))?, lend(mpi, slice::from_ref(&new))?);
            Ok(Action::CompareAndSwap { new, expected, result: lend(mpi, &mut old[..])? })
        })?;
        Ok(old[0])
    }
}
