//! No launcher reports the end of a job that was met through a port, so a rank that waits for one keeps knocking.
//!
//! A knock is an empty notice. The network ends the job if it cannot be delivered, as it does for any message.

use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};

use super::calls;
use super::heartbeat::while_running;
use crate::Subject;
use crate::runtime::abort;

/// In a row, so that the last messages of a job that has just finished can still come in.
const CHECKS_FOR_A_VERDICT: u32 = 3;

// Relaxed: these carry no data.
static HAS_OTHER_JOBS: AtomicBool = AtomicBool::new(false);
static HOPELESS_CHECKS: AtomicU32 = AtomicU32::new(0);

pub fn note_other_job() {
    HAS_OTHER_JOBS.store(true, Ordering::Relaxed);
}

pub(crate) fn has_other_jobs() -> bool {
    HAS_OTHER_JOBS.load(Ordering::Relaxed)
}

pub(crate) fn check_on_other_jobs() {
    let call = calls::latest();
    // Other calls that cannot name their subject do not wait for the program's requests.
    let awaits_requests = call.starts_with("MPI_Wait") || call == "MPI_Comm_disconnect";
    let is_hopeless = while_running(|state| {
        let subjects = state.sleepers.iter().map(|sleeper| sleeper.subject);
        let subjects = Vec::from_iter(
            subjects.filter(|subject| awaits_requests || !matches!(subject, Subject::Unknown)),
        );
        let is_at_rest = state.engine.is_at_rest();
        let is_hopeless =
            is_at_rest && subjects.iter().any(|subject| state.engine.waits_for_finished_job(*subject));
        for peer in state.engine.awaited_in_other_jobs(&subjects) {
            state.events.knock(peer, &mut state.engine);
        }
        is_hopeless
    });
    if is_hopeless != Some(true) {
        HOPELESS_CHECKS.store(0, Ordering::Relaxed);
    } else if HOPELESS_CHECKS.fetch_add(1, Ordering::Relaxed) + 1 == CHECKS_FOR_A_VERDICT {
        abort(1, &format!("{call} waits for a process of a connected job, which has called MPI_Finalize"));
    }
}
