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
use std::sync::atomic::{AtomicU8, Ordering};

use hawser_boot::Settings;
pub use hawser_records::profile::Class;

pub use self::call::{Call, Procedure, Target, Traffic};
use self::output::Output;
pub(crate) use self::recorder::Recorder;
pub(crate) use self::sites::{CallingFrame, Sites, calling_frame};
use crate::runtime::{Mpi, launcher, lock};

/// Zero, or an [`Observer`]. Entry points read it in assembly. Relaxed: the engine's lock guards all that it leads to.
pub static OBSERVER: AtomicU8 = AtomicU8::new(0);

/// Whom the entry points' detour leads to.
#[derive(Clone, Copy)]
pub(crate) enum Observer {
    Profiler = 1,
    Checker = 2,
}

impl Observer {
    pub fn install(self) {
        hawser_sys::loader::order_detour();
        OBSERVER.store(self as u8, Ordering::Relaxed);
    }

    #[inline(always)]
    pub fn is_present(self) -> bool {
        OBSERVER.load(Ordering::Relaxed) == self as u8
    }
}

#[inline(always)]
pub fn is_on() -> bool {
    Observer::Profiler.is_present()
}

/// Begins a profile, if one is wanted. Call it before the engine's state is made.
pub(crate) fn start(settings: &Settings, job: u64) -> io::Result<Option<Box<Recorder>>> {
    if settings.profile.is_empty() || hawser_boot::is_off(&settings.profile) {
        return Ok(None);
    }
    let obstacle = match () {
        () if hawser_sys::process::is_part_of_program() => Some("the Rust API's calls are not profiled"),
        () if Observer::Checker.is_present() => Some("a job that is checked is not profiled"),
        () => None,
    };
    if let Some(reason) = obstacle {
        if launcher().rank() == 0 {
            hawser_sys::process::tell_user(&format!("hawser: ignored: HAWSER_PROFILE ({reason})\n"));
        }
        return Ok(None);
    }
    let output = Output::start(Path::new(&settings.profile), job).map_err(|error| {
        io::Error::other(format!(
            "cannot write a profile in {:?} (HAWSER_PROFILE): {error}",
            settings.profile
        ))
    })?;
    Observer::Profiler.install();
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
