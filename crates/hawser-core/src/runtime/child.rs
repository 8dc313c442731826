//! A forked child of a rank. It may ask for its rank and the like, but the rings and sockets are its parent's.

use std::sync::atomic::{AtomicBool, Ordering};

use hawser_sys::process::{exit_at_once, tell_user};

use super::STATE;
use crate::health::calls;

/// Parts of the names of the calls that send or receive, in lower case.
const COMMUNICATING: [&str; 24] = [
    "send",
    "recv",
    "probe",
    "_wait",
    "_test",
    "_start",
    "barrier",
    "bcast",
    "reduce",
    "gather",
    "scatter",
    "alltoall",
    "scan",
    "_put",
    "accumulate",
    "_win_",
    "_file_",
    "_comm_dup",
    "_comm_idup",
    "_comm_split",
    "_comm_spawn",
    "connect",
    "_comm_accept",
    "intercomm",
];

/// Relaxed: it is set while the process has one thread.
static IS_CHILD: AtomicBool = AtomicBool::new(false);

/// Runs in the child, before `fork` returns.
pub(super) extern "C" fn part_from_parent() {
    hawser_sys::heap::abandon();
    // SAFETY: the child has only this thread.
    unsafe { STATE.reset() };
    let mut state = STATE.visit();
    if let Some(state) = &mut *state {
        IS_CHILD.store(true, Ordering::Relaxed);
        state.gpu_detection.divert_every_call();
    }
}

/// Ends a child that would take its parent's messages, or send some in its name. The job goes on.
pub(super) fn refuse_communication() {
    if !IS_CHILD.load(Ordering::Relaxed) {
        return;
    }
    let call = calls::latest();
    let contains =
        |part: &&str| call.as_bytes().windows(part.len()).any(|it| it.eq_ignore_ascii_case(part.as_bytes()));
    if COMMUNICATING.iter().any(contains) {
        tell_user(&format!(
            "hawser: a forked child of a rank has called {call}, which only the rank may do; the child ends\n"
        ));
        exit_at_once(1);
    }
}
