//! Nonblocking calls. A scope, not a request, answers for their buffers, because a request can be forgotten.

use std::cell::{Cell, RefCell};
use std::marker::PhantomData;
use std::ptr::NonNull;

use hawser_core::runtime::Mpi;
use hawser_core::{Completion, RequestId, Status};
use slab::Slab;

use crate::Result;
use crate::job::with_engine;

/// Runs `body`, which may start nonblocking calls, and returns once none of them uses its buffer any more.
///
/// What `body` has not waited for is waited for here, and its first failure is returned. If `body` fails or
/// panics, the sends and receives among those are cancelled first. Collectives cannot be.
///
/// ```
/// # hawser_mpi::run(|world| {
/// let (next, previous) = ((world.rank() + 1) % world.size(), (world.rank() + world.size() - 1) % world.size());
/// let (mine, mut theirs) = ([world.rank(); 100], [usize::MAX; 100]);
/// hawser_mpi::scope(|scope| {
///     world.start_receive(scope, &mut theirs, previous, 0)?;
///     world.start_send(scope, &mine, next, 0)?;
///     Ok(())
/// })?;
/// assert_eq!(theirs, [previous; 100]);
/// # hawser_mpi::Result::Ok(()) }).unwrap();
/// ```
///
/// A buffer stays borrowed until the scope ends, whatever becomes of its request:
///
/// ```compile_fail,E0506
/// # hawser_mpi::run(|world| {
/// let mut buffer = [0];
/// hawser_mpi::scope(|scope| {
///     std::mem::forget(world.start_receive(scope, &mut buffer, 0, 0)?);
///     buffer[0] = 1;
///     Ok(())
/// })
/// # }).unwrap();
/// ```
///
/// So it must outlive the scope:
///
/// ```compile_fail,E0597
/// # hawser_mpi::run(|world| {
/// hawser_mpi::scope(|scope| {
///     let short_lived = vec![0];
///     world.start_send(scope, &short_lived, 0, 0)?;
///     Ok(())
/// })
/// # }).unwrap();
/// ```
#[inline]
pub fn scope<'env, R>(body: impl for<'scope> FnOnce(&'scope Scope<'scope, 'env>) -> Result<R>) -> Result<R> {
    let scope = Scope { pending: Pending::default(), lifetimes: PhantomData };
    let value = body(&scope)?;
    scope.pending.finish(false).and(Ok(value))
}

/// What nonblocking calls are started in. See [`scope`].
pub struct Scope<'scope, 'env: 'scope> {
    pending: Pending,
    lifetimes: Invariant<'scope, 'env>,
}

/// Keeps the compiler from shortening `'scope` to fit a buffer that does not last.
pub(crate) type Invariant<'scope, 'env> = PhantomData<(&'scope mut &'scope (), &'env mut &'env ())>;

#[derive(Default)]
struct Pending {
    requests: RefCell<Slab<RequestId>>,
    /// A send was done at once, and may be held in a burst until something is waited for.
    has_sent: Cell<bool>,
}

impl Pending {
    #[inline]
    fn finish(&self, cancels: bool) -> Result<()> {
        let mut requests = self.requests.borrow_mut();
        if !self.has_sent.take() && requests.is_empty() {
            return Ok(());
        }
        with_engine(c"MPI_Waitall", |mpi| {
            for (_, &id) in requests.iter().filter(|_| cancels) {
                // A collective refuses, and is waited for like the rest.
                _ = mpi.p2p().cancel(id);
            }
            let mut outcome = mpi.wait_for_success(RequestId::COMPLETED);
            for id in requests.drain() {
                if mpi.p2p().try_finish(id).is_none() {
                    outcome = outcome.and(mpi.wait_for_success(id));
                }
            }
            outcome
        })
    }
}

impl Drop for Pending {
    /// Anything is left only after a failure or a panic, and that is what the caller should hear of.
    #[inline]
    fn drop(&mut self) {
        _ = self.finish(true);
    }
}

/// A buffer that is in flight, without its type. No reference to it may exist meanwhile.
pub(crate) struct Lent(NonNull<u8>, usize);

impl Lent {
    pub const NOTHING: Self = Self(NonNull::dangling(), 0);

    #[inline(always)]
    pub fn of<T>(items: NonNull<[T]>) -> Self {
        Self(items.cast(), items.len())
    }

    /// # Safety
    /// It was made of a `&'scope mut [T]`, which the engine is done with.
    #[inline(always)]
    pub unsafe fn take_back<'scope, T>(self) -> &'scope mut [T] {
        // SAFETY: the caller's promise.
        unsafe { NonNull::slice_from_raw_parts(self.0.cast(), self.1).as_mut() }
    }
}

impl<'scope> Scope<'scope, '_> {
    /// Takes on a request that has been started. `conclude` is called only once that is done.
    #[inline(always)]
    pub(crate) fn adopt<O>(
        &'scope self,
        id: RequestId,
        lent: Lent,
        conclude: fn(Lent, Status) -> Result<O>,
    ) -> Request<'scope, O> {
        let key = (id != RequestId::COMPLETED).then(|| self.pending.requests.borrow_mut().insert(id));
        self.pending.has_sent.set(self.pending.has_sent.get() || key.is_none());
        Request { pending: &self.pending, id, key, lent, conclude }
    }
}

/// A call under way, which will give an `O`. If it is dropped, its [`scope`] waits for it.
pub struct Request<'scope, O = ()> {
    pending: &'scope Pending,
    id: RequestId,
    /// `None` if it was done at once.
    key: Option<usize>,
    lent: Lent,
    conclude: fn(Lent, Status) -> Result<O>,
}

impl<O> Request<'_, O> {
    /// Waits until it is done. A buffer that it wrote to is handed back, for use within the scope.
    #[inline]
    pub fn wait(self) -> Result<O> {
        let status = with_engine(c"MPI_Wait", |mpi| self.complete(mpi))?;
        (self.conclude)(self.lent, status)
    }

    /// Makes progress, and says whether [`Self::wait`] would return at once.
    #[inline]
    pub fn is_done(&self) -> Result<bool> {
        if self.key.is_none() {
            return with_engine(c"MPI_Test", |mpi| mpi.wait_for_success(self.id)).map(|()| true);
        }
        let look = |mpi: &mut Mpi| Ok(mpi.requests().is_done(self.id)?.then_some(()));
        with_engine(c"MPI_Test", |mpi| Ok(mpi.test_for(look)?.is_some()))
    }

    /// Withdraws a send or a receive. If it is too late for that, this is [`Self::wait`].
    pub fn cancel(self) -> Result<Option<O>> {
        let status = with_engine(c"MPI_Cancel", |mpi| {
            mpi.p2p().cancel(self.id)?;
            self.complete(mpi)
        })?;
        (!status.cancelled).then(|| (self.conclude)(self.lent, status)).transpose()
    }

    #[inline(always)]
    fn complete(&self, mpi: &mut Mpi) -> Result<Status> {
        let Completion { status, error, .. } = mpi.wait(self.id)?;
        if let Some(key) = self.key {
            self.pending.requests.borrow_mut().remove(key);
        }
        error.map_or(Ok(status), Err)
    }
}

/// Waits until one of `requests` is done, and removes it. Gives its index and its result, or `None` if there are none.
pub fn wait_any<O>(requests: &mut Vec<Request<O>>) -> Result<Option<(usize, O)>> {
    if requests.is_empty() {
        return Ok(None);
    }
    // One that the engine objects to counts as done, so that waiting for it reports why.
    let find = |mpi: &mut Mpi| {
        Ok(requests.iter().position(|request| mpi.requests().is_done(request.id) != Ok(false)))
    };
    let index = with_engine(c"MPI_Waitany", |mpi| mpi.wait_for(find))?;
    Ok(Some((index, requests.remove(index).wait()?)))
}
