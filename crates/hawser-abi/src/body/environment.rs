//! Start-up and shutdown, and what a program can ask about the library and the machine.

use std::ffi::{c_int, c_void};
use std::sync::{LazyLock, OnceLock};
use std::time::Instant;

use hawser_core::{CommId, runtime};
use hawser_proto::{Result, error};
use rustix::thread::{Pid, gettid};

use crate::abi::{Abi, end_job, rival};
use crate::arg::{self, Text};
use crate::body::info::{Info, InfoId};
use crate::body::{attribute, process, user_state};
use crate::failure::Outcome;
use crate::handle::Handle;

/// The thread that called `MPI_Init`, and the level that it was given.
static STARTED: OnceLock<(Pid, c_int)> = OnceLock::new();

pub fn require_running() -> Result<()> {
    runtime::lock().map(drop)
}

pub fn init<A: Abi>() -> Result<()> {
    init_thread::<A>(level_from_environment::<A>().unwrap_or(A::THREAD_SINGLE)).map(drop)
}

/// The peers' ways to raise the level of a program that calls `MPI_Init`: by number or by name.
fn level_from_environment<A: Abi>() -> Option<c_int> {
    let variables = ["OMPI_MPI_THREAD_LEVEL", "MPIR_CVAR_DEFAULT_THREAD_LEVEL"];
    variables.into_iter().find_map(|variable| {
        let value = std::env::var(variable).ok()?.trim().to_ascii_lowercase();
        match value.trim_start_matches("mpi_").trim_start_matches("thread_") {
            "0" | "single" => Some(A::THREAD_SINGLE),
            "1" | "funneled" => Some(A::THREAD_FUNNELED),
            "2" | "serialized" => Some(A::THREAD_SERIALIZED),
            "3" | "multiple" => Some(A::THREAD_MULTIPLE),
            _ => None,
        }
    })
}

/// Starts MPI by either model, unless Hawser's library for another ABI has.
pub fn start<A: Abi>(model: fn() -> Result<()>) -> Result<()> {
    if let Some(rival) = rival::<A>().filter(|rival| rival.initialized) {
        return Err(error!(Other, "{}", rival.explain::<A>()));
    }
    let was_running = require_running().is_ok();
    model()?;
    runtime::lock()?.detect_gpus();
    if was_running { Ok(()) } else { process::furnish_parent::<A>() }
}

/// Hawser is always thread-safe, so the level changes only what is reported.
pub fn init_thread<A: Abi>(required: c_int) -> Result<c_int> {
    start::<A>(runtime::init)?;
    let lower_levels = [A::THREAD_SINGLE, A::THREAD_FUNNELED, A::THREAD_SERIALIZED];
    let provided = lower_levels.into_iter().find(|&level| level >= required).unwrap_or(A::THREAD_MULTIPLE);
    if provided != A::THREAD_MULTIPLE {
        runtime::lock()?.rule_out_threads();
    }
    Ok(STARTED.get_or_init(|| (gettid(), provided)).1)
}

/// Libraries clean up through attributes, so those go while all of MPI still works (MPI 5.0, section 11.2.4).
pub fn finalize<A: Abi>() -> Outcome<()> {
    // A forked child comes here through exit handlers. The rings and sockets are still its parent's.
    if runtime::is_forked_child() {
        return Ok(());
    }
    require_running()?;
    attribute::delete_all::<A, _>(CommId::SELF)?;
    attribute::delete_all::<A, _>(CommId::WORLD)?;
    user_state::destroy_unused();
    Ok(runtime::finalize()?)
}

pub fn initialized() -> Result<bool> {
    Ok(runtime::is_initialized())
}

pub fn finalized() -> Result<bool> {
    Ok(runtime::is_finalized())
}

/// The whole job ends, whichever communicator is named.
pub fn abort<A: Abi>(_comm: Handle<A, CommId>, code: c_int) -> Result<()> {
    hawser_boot::begin_abort(code);
    end_job::<A>(code, &format!("MPI_Abort was called with error code {code}"))
}

pub fn query_thread<A: Abi>() -> Result<c_int> {
    Ok(STARTED.get().map_or(A::THREAD_MULTIPLE, |(_, level)| *level))
}

pub fn is_thread_main() -> Result<bool> {
    Ok(STARTED.get().is_some_and(|(main, _)| *main == gettid()))
}

pub fn get_version<A: Abi>() -> Result<(c_int, c_int)> {
    Ok((A::VERSION, A::SUBVERSION))
}

pub fn get_library_version<A: Abi>(out: Text) -> Result<usize> {
    let version = format!("Hawser {}, through {}", env!("CARGO_PKG_VERSION"), A::LIBRARY.description);
    out.write(version.as_bytes(), A::MAX_LIBRARY_VERSION_STRING as usize)
}

pub fn abi_get_version<A: Abi>() -> Result<(c_int, c_int)> {
    Ok(A::ABI_VERSION)
}

pub fn abi_get_info() -> Result<InfoId> {
    let mut info = Info::default();
    for (key, bytes) in [
        ("mpi_aint_size", size_of::<isize>()),
        ("mpi_count_size", size_of::<i64>()),
        ("mpi_offset_size", size_of::<i64>()),
    ] {
        info.set(key, bytes.to_string());
    }
    Ok(info.publish())
}

pub fn get_processor_name<A: Abi>(out: Text) -> Result<usize> {
    out.write(hawser_sys::process::host_name().as_bytes(), A::MAX_PROCESSOR_NAME as usize)
}

/// Counts from the first call, so that a double keeps every nanosecond for months.
pub fn wtime() -> f64 {
    static ORIGIN: LazyLock<Instant> = LazyLock::new(Instant::now);
    ORIGIN.elapsed().as_secs_f64()
}

pub fn wtick() -> f64 {
    let tick = rustix::time::clock_getres(rustix::time::ClockId::Monotonic);
    tick.tv_sec as f64 + tick.tv_nsec as f64 * 1e-9
}

pub fn alloc_mem(size: isize, info: Option<InfoId>) -> Result<*mut c_void> {
    const CACHE_LINE_BYTES: usize = 64;
    let size = arg::length(size as i64, "size")?;
    let hint = |text: &[u8]| {
        str::from_utf8(text).ok()?.trim().parse().ok().filter(|bytes: &usize| bytes.is_power_of_two())
    };
    let alignment = Info::of(info)?.get(b"mpi_minimum_memory_alignment").and_then(hint).unwrap_or(0);
    if let Some(shared) = hawser_core::runtime::allocate_shared(size, alignment) {
        return Ok(shared.as_ptr().cast());
    }
    let mut memory = std::ptr::null_mut();
    // SAFETY: `memory` is a place for the result.
    match unsafe { libc::posix_memalign(&mut memory, alignment.max(CACHE_LINE_BYTES), size.max(1)) } {
        0 => Ok(memory),
        _ => Err(error!(NoMem, "cannot allocate {size} bytes")),
    }
}

pub fn free_mem(memory: *mut c_void) -> Result<()> {
    // SAFETY: the standard requires an address that `alloc_mem` gave.
    unsafe {
        if !hawser_sys::shared_heap::free(memory.cast()) {
            libc::free(memory);
        }
    }
    Ok(())
}

/// The standard gives this no effect: it is there for profiling tools to intercept.
pub fn pcontrol() -> Result<()> {
    Ok(())
}
