//! The start and the end of a job, and the one way from this crate into the engine.

use std::ffi::CStr;
use std::panic;
use std::sync::atomic::{AtomicBool, Ordering};

use hawser_core::CommId;
use hawser_core::health::calls;
use hawser_core::runtime::{self, Mpi};
use hawser_proto::error;

use crate::{Comm, Error, Result};

/// Joins the job, runs `body` with the communicator of all ranks, and then waits for every rank to finish.
///
/// If `body` fails or panics, nobody is waited for. Let the process end with a failure then, as returning the
/// error from `main` does, and the launcher ends the other ranks. A process can run once.
///
/// Nothing that can call MPI outlives `body`:
///
/// ```compile_fail
/// let late = hawser_mpi::run(|world| world.duplicate());
/// ```
pub fn run<T, E: From<Error>>(
    body: impl FnOnce(&Comm) -> std::result::Result<T, E>,
) -> std::result::Result<T, E> {
    static HAS_RUN: AtomicBool = AtomicBool::new(false);
    // Relaxed: it only has to let one caller through.
    if HAS_RUN.swap(true, Ordering::Relaxed) {
        return Err(error!(Other, "a process can run MPI only once").into());
    }
    start()?;
    let value = body(&with_engine(c"MPI_Init", |mpi| Comm::new(mpi, CommId::WORLD))?)?;
    call(c"MPI_Finalize", runtime::finalize)?;
    Ok(value)
}

/// The runtime takes every panic for its own fault, and ends the job. Here that holds only on its threads.
fn start() -> Result<()> {
    let programs_hook = panic::take_hook();
    let outcome = call(c"MPI_Init", runtime::init);
    let runtimes_hook = panic::take_hook();
    panic::set_hook(Box::new(move |panic| {
        let is_ours = hawser_sys::tasks::is_this_one_ours();
        if is_ours { runtimes_hook(panic) } else { programs_hook(panic) }
    }));
    outcome
}

/// Ends every rank of the job with `status`, and prints `cause` once.
pub fn abort(status: i32, cause: &str) -> ! {
    runtime::abort(status, cause)
}

/// Unwinding out of a call would free buffers that are still in flight.
struct EndJobOnUnwind;

impl Drop for EndJobOnUnwind {
    #[cold]
    fn drop(&mut self) {
        abort(1, "a panic inside an MPI call, or in its reduction, cannot be recovered from")
    }
}

/// Runs `work` as the MPI procedure `name`, which is what reports of a deadlock will show.
#[inline(always)]
pub(crate) fn call<T>(name: &'static CStr, work: impl FnOnce() -> T) -> T {
    let guard = EndJobOnUnwind;
    calls::enter(name);
    let outcome = work();
    calls::leave();
    std::mem::forget(guard);
    outcome
}

/// The same, with the engine locked. `work` must not run any of the program's code, which could lock it again.
#[inline(always)]
pub(crate) fn with_engine<T>(name: &'static CStr, work: impl FnOnce(&mut Mpi) -> Result<T>) -> Result<T> {
    call(
        name,
        #[inline(always)]
        || work(&mut runtime::lock()?),
    )
}

/// Tries one of the engine's fast paths. After `None` the general call must follow, with the same arguments.
#[inline(always)]
pub(crate) fn try_fast<T>(name: &'static CStr, work: impl FnOnce(&mut Mpi) -> Option<T>) -> Option<T> {
    call(
        name,
        #[inline(always)]
        || work(&mut runtime::lock_quickly()?),
    )
}
