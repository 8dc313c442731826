//! A checked rank that waits.
//!
//! Its standard sends are throttled, so flow control searches for a deadlock, and one that it proves is a mistake. For flow
//! control a wrong proof only costs memory. Here it would be a false alarm, so a rank says that it is sure of fewer waits.

use std::ffi::CString;
use std::time::{Duration, Instant};

use hawser_sys::tasks::{self, Occupation};

use super::{Check, Checker, Role};
use crate::Subject;
use crate::health::calls;
use crate::p2p::{Op, Phase, Request};
use crate::runtime::State;

/// A wait that has lasted this long may be part of a deadlock, whose report should have its source line.
const NAME_WAIT_AFTER: Duration = Duration::from_millis(300);
/// Asking the kernel about every thread is slow.
const BETWEEN_LOOKS_AT_THREADS: Duration = Duration::from_millis(100);

/// The calling thread is one of those that are not parked.
fn are_other_threads_awake() -> bool {
    tasks::of_program().iter().filter(|task| task.occupation() != Occupation::Parked).count() > 1
}

impl State {
    /// Whether this rank will do nothing until one of the ranks that it waits for has.
    #[cold]
    pub(crate) fn is_surely_blocked(&mut self, subject: Subject, now: Instant) -> bool {
        let Some(Checker { current: Some(call), .. }) = self.checker.as_deref_mut() else { return false };
        let is_plain = match subject {
            Subject::Request(_) | Subject::Probe(_) | Subject::Peer(_) | Subject::Post(..) => true,
            // A test may be given up, and other calls wait for more than their requests.
            Subject::Unknown => call.role == Role::Wait,
            Subject::Lock(..) | Subject::LockPermit { .. } => false,
        };
        let is_external =
            |request: &Request| request.phase == Phase::Active && matches!(request.op, Op::External { .. });
        if !is_plain || self.engine.p2p.state.requests.iter().any(is_external) {
            return false;
        }
        if !self.allows_threads && self.sessions == 0 {
            return true;
        }
        call.threads_awake
            .take_if(|(asked, were_awake)| *were_awake && now - *asked > BETWEEN_LOOKS_AT_THREADS);
        !call.threads_awake.get_or_insert_with(|| (now, are_other_threads_awake())).1
    }

    /// For a rank that serves others without pause, and so is never idle.
    #[cold]
    pub(crate) fn check_while_busy(&mut self) {
        self.check().iter_mut().for_each(Check::read_notes);
    }

    /// For a wait that is about to sleep.
    #[cold]
    pub(crate) fn check_while_idle(&mut self, idle: Duration) {
        let Some(mut check) = self.check() else { return };
        check.read_notes();
        let Checker { current: Some(current), names, depth: 1, .. } = check.own else { return };
        if idle >= NAME_WAIT_AFTER && !std::mem::replace(&mut current.is_named, true) {
            let name = || {
                let waits_for_all = current.waits_for_all;
                let remark = if waits_for_all { " (checked, so it waits for all ranks)" } else { "" };
                &*Box::leak(CString::new(current.site.name() + remark).unwrap_or_default().into_boxed_c_str())
            };
            calls::enter(names.entry(current.site.number).or_insert_with(name));
        }
    }
}
