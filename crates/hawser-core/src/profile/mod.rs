//! `HAWSER_PROFILE`: where a rank's time goes.
//!
//! | file | holds |
//! |---|---|
//! | `call` | What an entry point does around a call. |
//! | `sites` | Finding the place that a call comes from, mostly without unwinding. |
//! | `waits` | Whom the rank waits for. `hawser inspect` uses that too. |
//! | `recorder` | The counts, and the record that is made of them. |
//! | `output` | Writing it again and again, so that a job that is killed leaves one. |
//!
//! All of it is kept under the engine's lock, and nothing grows with the length of the run. While profiling is off, a
//! fast path has no instruction for it: it gives up at a test that it makes anyway, if there is a detour.

mod call;
mod output;
mod recorder;
mod sites;
pub(crate) mod waits;

use std::io;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};

use hawser_boot::Settings;
pub use hawser_records::profile::Class;

pub use self::call::{Call, Procedure, Target, Traffic};
use self::output::Output;
pub(crate) use self::recorder::Recorder;
use crate::runtime::{Mpi, launcher, lock};

/// Entry points read it in assembly. Relaxed: the engine's lock guards all that it leads to.
pub static IS_ON: AtomicBool = AtomicBool::new(false);

#[inline(always)]
pub fn is_on() -> bool {
    IS_ON.load(Ordering::Relaxed)
}

/// Begins a profile, if one is wanted. Call it before the engine's state is made.
pub(crate) fn start(settings: &Settings, job: u64) -> io::Result<Option<Box<Recorder>>> {
    if settings.profile.is_empty() || hawser_boot::is_off(&settings.profile) {
        return Ok(None);
    }
    if hawser_sys::process::is_part_of_program() {
        if launcher().rank() == 0 {
            hawser_sys::process::tell_user(
                "hawser: ignored: HAWSER_PROFILE (the Rust API's calls are not profiled)\n",
            );
        }
        return Ok(None);
    }
    let output = Output::start(Path::new(&settings.profile), job).map_err(|error| {
        io::Error::other(format!(
            "cannot write a profile in {:?} (HAWSER_PROFILE): {error}",
            settings.profile
        ))
    })?;
    hawser_sys::loader::order_detour();
    IS_ON.store(true, Ordering::Relaxed);
    Ok(Some(Box::new(Recorder::new(output, job, settings.profile_trace.0))))
}

/// For the end of `MPI_Init`, which all ranks leave together. A rank that came early has not been working.
pub(crate) fn restart_clock() {
    if is_on()
        && let Ok(mut mpi) = lock()
    {
        mpi.state().profile.iter_mut().for_each(|recorder| recorder.restart_if_unused());
    }
}

/// Writes the profile for the last time.
pub(crate) fn finish(mpi: &mut Mpi) {
    if let Some(mut profile) = mpi.state().snapshot()
        && let Some(recorder) = mpi.state().profile.take()
    {
        (profile.is_complete, profile.in_call) = (true, None);
        mpi.unlocked(|| recorder.output.write(&profile));
    }
}
