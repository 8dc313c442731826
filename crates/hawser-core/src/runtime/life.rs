//! When the engine starts and stops, for the world model and for sessions (MPI 5.0, chapter 11).
//!
//! The first `MPI_Init` or `MPI_Session_init` starts it. Stopping takes every rank, so it stops at an
//! `MPI_Finalize` with no session open at any rank, or else when the process exits: ranks may close sessions as they please.

use std::sync::Once;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};

use hawser_proto::{Result, error};

use super::{Mpi, STAGE, STATE, Stage, abort, is_finalized, is_initialized, launcher, lock, spawn, startup};
use crate::{Collective, CommId};

/// The process that started the engine. A forked child has its parent's rings and sockets, and must leave them be.
static OWNER: AtomicU32 = AtomicU32::new(0);
/// Our exit handler has run, so one of the program's that ends MPI must do its work. Only that thread looks.
static IS_EXITING: AtomicBool = AtomicBool::new(false);

/// The calling thread gets the cheap way into the lock.
fn start_unless_running() -> Result<()> {
    static HOOKS: Once = Once::new();
    let mut state = STATE.lock().ok_or_else(super::reentered)?;
    if state.is_some() {
        return Ok(());
    }
    HOOKS.call_once(|| {
        state.bias_to_this_thread();
        std::panic::set_hook(Box::new(|panic| {
            abort(1, &format!("internal error; please report it: {panic}"))
        }));
        hawser_sys::process::at_exit(finish_at_exit);
        hawser_sys::tasks::exit_with_last_thread();
        hawser_sys::fork::in_each_child(super::child::part_from_parent);
    });
    *state = Some(startup::join_job().map_err(|failure| error!(Other, "{failure}"))?);
    // Relaxed: it only tells processes apart.
    let is_first_start = OWNER.swap(std::process::id(), Ordering::Relaxed) == 0;
    drop(state);
    if let Some(port) = launcher().parent_port().filter(|_| is_first_start) {
        await_all_ranks()?;
        let mut mpi = lock()?;
        mpi.state().parent = Some(mpi.connect(CommId::WORLD, 0, || Ok((port.into(), None)))?);
    }
    Ok(())
}

pub fn is_forked_child() -> bool {
    ![0, std::process::id()].contains(&OWNER.load(Ordering::Relaxed))
}

pub fn init() -> Result<()> {
    if is_initialized() {
        return Err(error!(Other, "MPI has been initialized already"));
    }
    start_unless_running()?;
    await_all_ranks()?;
    super::survival::prepare_watch()?;
    crate::profile::restart_clock();
    STAGE.store(Stage::Running as u8, Ordering::Release);
    Ok(())
}

fn await_all_ranks() -> Result<()> {
    launcher().fence().map_err(|failure| error!(Other, "{failure}"))
}

/// Returns once every rank has come this far. Messages that nobody received are listed, and dropped.
pub fn finalize() -> Result<()> {
    let mut mpi = lock()?;
    if !is_initialized() || is_finalized() {
        return Err(super::not_running());
    }
    crate::check::finalize(&mut mpi);
    // A rank with a session proposes before the barrier, and so before all that have none.
    let propose = |mpi: &mut Mpi, keeps: bool| {
        let first = mpi.unlocked(|| launcher().propose("keeps-engine", &[keeps.into()]));
        first
            .map(|first| first.map_or(keeps, |first| first == [1]))
            .map_err(|failure| error!(Other, "{failure}"))
    };
    let has_session = mpi.state().sessions > 0 && propose(&mut mpi, true)?;
    if mpi.tolerates_faults() {
        mpi.finalize_among_survivors()?;
    } else if let Err(failure) = mpi.collective(CommId::WORLD, Collective::Finalize)
        // On a world that has been revoked, the last fence must do.
        && !failure.is_fault()
    {
        return Err(failure);
    }
    let is_kept = has_session || propose(&mut mpi, false)?;
    let outcome = (!is_kept).then_some(mpi).map_or(Ok(()), startup::leave_job);
    STAGE.store(Stage::Finalized as u8, Ordering::Release);
    outcome.map(|()| finish_if_exiting())
}

pub fn open_session() -> Result<()> {
    start_unless_running()?;
    lock().map(|mut mpi| mpi.state().sessions += 1)
}

pub fn close_session() -> Result<()> {
    lock()?.state().sessions -= 1;
    finish_if_exiting();
    Ok(())
}

/// A process that fails, or has not finished with MPI, waits for nobody: its launcher ends the job.
fn finish_at_exit(status: i32) {
    if status != 0 && !is_forked_child() {
        crate::health::final_report::tell_failure_note();
    }
    IS_EXITING.store(status == 0 && !is_forked_child(), Ordering::Relaxed);
    finish_if_exiting();
}

fn finish_if_exiting() {
    if !IS_EXITING.load(Ordering::Relaxed) || is_initialized() && !is_finalized() {
        return;
    }
    if let Ok(mut mpi) = lock() {
        if mpi.state().sessions > 0 {
            return;
        }
        startup::leave_job(mpi).unwrap_or_else(|failure| abort(1, &failure.to_string()));
    }
    spawn::outlive_children();
}
