//! Proving a deadlock, which rank 0 tries once it has waited for a while.
//!
//! The proof is two hang reports in a row, as in termination detection. In both, every rank must be at rest:
//! waiting, with all that it has sent delivered. Between them every waiting rank must have polled again, and found
//! nothing. Whatever was sent before the first would have been seen by then, and nothing was sent later.

use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use hawser_boot::OnDeadlock;
use hawser_boot::status::{self, OtherThreads, Quiescence, Scope, Status};

use super::calls;
use super::monitor::Shared;
use crate::runtime::{abort, launcher};

const SUSPECT_AFTER: Duration = Duration::from_secs(3);
pub(super) const CHECK_EVERY: Duration = Duration::from_secs(4);
/// Long enough for a sleeping waiter to poll several times.
const BETWEEN_REPORTS: Duration = Duration::from_millis(500);
/// A thread that waits for a timer or for input may be about to send. The user is warned only after this long.
const LONGEST_IDLE: Duration = Duration::from_secs(15);

// Relaxed: these carry no data.
static HAS_WARNED: AtomicBool = AtomicBool::new(false);
static HAS_WARNED_OF_THREADS: AtomicBool = AtomicBool::new(false);

impl Shared {
    pub(crate) fn suspects_deadlock(&self) -> bool {
        let waits = calls::is_inside() || self.is_finished.load(Ordering::Relaxed);
        let is_wanted = self.on_deadlock != OnDeadlock::Off && !HAS_WARNED.load(Ordering::Relaxed);
        launcher().rank() == 0 && is_wanted && waits && self.unchanged_for() >= Some(SUSPECT_AFTER)
    }

    pub(crate) fn look_for_deadlock(&self) {
        let hang_report = || {
            let statuses = self.hang_report(Scope::Job, false);
            let all_rest = statuses.len() == launcher().size() as usize
                && statuses.iter().all(|status| status.rest.is_some());
            (all_rest && !self.is_stopping.load(Ordering::Relaxed)).then_some(statuses)
        };
        let Some(first) = hang_report() else { return };
        std::thread::sleep(BETWEEN_REPORTS);
        let Some(second) = hang_report().filter(|second| is_proof(&first, second)) else { return };
        let lines = status::describe(&second).join("\n        ");
        let threaded = second.iter().filter(|status| other_threads(status).is_some());
        let threaded = Vec::from_iter(threaded.map(|status| status.rank));
        if !threaded.is_empty() {
            if have_stayed_idle(&first, &second) && !HAS_WARNED_OF_THREADS.swap(true, Ordering::Relaxed) {
                let doubt =
                    match second.iter().any(|status| other_threads(status) == Some(OtherThreads::Barred)) {
                        true => "although that needs MPI_THREAD_MULTIPLE",
                        false => "although they are idle",
                    };
                hawser_sys::process::tell_user(&format!(
                    "hawser: every rank waits, and no message is on its way.\n        {lines}\n        \
                     The job stays, because other threads of {} might still send, {doubt}. \
                     If none will, this is a deadlock.\n",
                    status::name_ranks(&threaded)
                ));
            }
            return;
        }
        let report =
            format!("deadlock: every rank waits, and no message is on its way.\n        {lines}\n        ");
        if self.on_deadlock == OnDeadlock::End {
            abort(1, &(report + "With HAWSER_DEADLOCK=warn the job would stay, for a debugger."));
        }
        HAS_WARNED.store(true, Ordering::Relaxed);
        hawser_sys::process::tell_user(&format!(
            "hawser: {report}The job stays, since HAWSER_DEADLOCK is warn.\n"
        ));
    }
}

fn other_threads(status: &Status) -> Option<OtherThreads> {
    status.rest?.other_threads
}

/// Whether the threads that may call MPI cannot wake by themselves, or have done next to nothing for a long time.
fn have_stayed_idle(first: &[Status], second: &[Status]) -> bool {
    static QUIET_SINCE: Mutex<Option<(Instant, Vec<Status>)>> = Mutex::new(None);
    let is_stuck = |(before, after): (&Status, &Status)| match other_threads(after) {
        now @ Some(OtherThreads::Idle { are_parked, .. }) => are_parked && now == other_threads(before),
        _ => true,
    };
    if first.iter().zip(second).all(is_stuck) {
        return true;
    }
    let ticks = |status: &Status| match other_threads(status) {
        Some(OtherThreads::Idle { ticks, .. }) => ticks,
        _ => 0,
    };
    let mut quiet = QUIET_SINCE.lock().expect("a panic ends the job");
    quiet.take_if(|(since, earlier)| {
        // One clock tick a second is 1 % of a processor.
        let has_worked = |(before, after)| ticks(after).abs_diff(ticks(before)) > since.elapsed().as_secs();
        !is_proof(earlier, second) || earlier.iter().zip(second).any(has_worked)
    });
    quiet.get_or_insert_with(|| (Instant::now(), second.to_vec())).0.elapsed() >= LONGEST_IDLE
}

fn is_proof(first: &[Status], second: &[Status]) -> bool {
    let is_still = |(before, after): (&Status, &Status)| match (before.rest, after.rest) {
        // Two more polls, because one may have begun before the first report had reached every rank.
        (Some(Quiescence { mark, looks, .. }), Some(later)) => {
            mark == later.mark && later.looks >= looks.map(|looks| looks.saturating_add(2))
        }
        _ => false,
    };
    first.iter().zip(second).all(is_still)
        && second.iter().any(|status| status.rest.is_some_and(|rest| rest.looks.is_some()))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn hang_report(rests: &[(u64, Option<u32>)]) -> Vec<Status> {
        rests
            .iter()
            .map(|&(mark, looks)| Status {
                rest: Some(Quiescence { mark, looks, other_threads: None }),
                ..Status::default()
            })
            .collect()
    }

    #[test]
    fn a_proof_needs_every_waiting_rank_to_have_looked_again_and_found_nothing() {
        let first = hang_report(&[(1, Some(5)), (2, None)]);
        assert!(is_proof(&first, &hang_report(&[(1, Some(7)), (2, None)])));
        assert!(!is_proof(&first, &hang_report(&[(1, Some(6)), (2, None)])));
        assert!(!is_proof(&first, &hang_report(&[(1, Some(7)), (3, None)])));
        assert!(!is_proof(&first[1..], &first[1..]), "ranks that have all finished wait for nothing");
    }
}
