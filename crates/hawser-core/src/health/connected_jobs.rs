//! Notices that a job connected through `MPI_Comm_connect` has ended, which no launcher reports.
//!
//! A rank that waits for a process of such a job sends it a keepalive each second. If that cannot be delivered, the
//! peer has failed, and so do the calls that wait for it.

use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};

use super::calls;
use super::heartbeat::while_running;
use crate::Subject;
use crate::runtime::abort;

/// How many checks in a row must find a wait on a finalized job, so that its last messages can still arrive.
const CHECKS_FOR_A_VERDICT: u32 = 3;

// Relaxed: these carry no data.
static HAS_OTHER_JOBS: AtomicBool = AtomicBool::new(false);
static CHECKS_IN_VAIN: AtomicU32 = AtomicU32::new(0);

pub fn note_other_job() {
    HAS_OTHER_JOBS.store(true, Ordering::Relaxed);
}

pub(crate) fn has_other_jobs() -> bool {
    HAS_OTHER_JOBS.load(Ordering::Relaxed)
}

pub(crate) fn check_on_other_jobs() {
    let call = calls::latest();
    // A wait with no subject concerns the program's requests only in these calls.
    let awaits_requests = call.starts_with("MPI_Wait") || call == "MPI_Comm_disconnect";
    let waits_in_vain = while_running(|state| {
        let subjects = state.sleepers.iter().map(|sleeper| sleeper.subject);
        let subjects = Vec::from_iter(
            subjects.filter(|subject| awaits_requests || !matches!(subject, Subject::Unknown)),
        );
        let is_at_rest = state.engine.p2p.is_at_rest();
        let waits_in_vain =
            is_at_rest && subjects.iter().any(|subject| state.engine.p2p().waits_for_finished_job(*subject));
        let awaited = state.engine.p2p().awaited_in_other_jobs(&subjects);
        for peer in awaited.into_iter().chain(state.engine.voters_in_other_jobs()) {
            state.events.send_keepalive(peer, &mut state.engine);
        }
        waits_in_vain
    });
    if waits_in_vain != Some(true) {
        CHECKS_IN_VAIN.store(0, Ordering::Relaxed);
    } else if CHECKS_IN_VAIN.fetch_add(1, Ordering::Relaxed) + 1 == CHECKS_FOR_A_VERDICT {
        abort(1, &format!("{call} waits for a process of a connected job, which has called MPI_Finalize"));
    }
}
