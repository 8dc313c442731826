//! Waiting: poll, then yield between polls, then sleep.

use std::hint::spin_loop;
use std::time::{Duration, Instant};

use hawser_proto::Result;
use rustix::thread::{Pid, gettid};

use super::{Mpi, abort, service};
use crate::Subject;

/// Idle polls between two looks at the clock.
const POLLS_PER_LOOK: u32 = 64;
/// From here a waiter offers its CPU, in case something else needs it after all.
const YIELD_AFTER: Duration = Duration::from_micros(30);
/// From here a neighbour that owes us an answer is taken to be outside MPI.
const NUDGE_AFTER: Duration = Duration::from_micros(500);
/// How often neighbours are woken while traffic from others keeps a wait from ever being idle.
const NUDGE_WHEN_BUSY: Duration = Duration::from_millis(20);
/// A program that takes longer than this between two polls may be at work.
const LONGEST_SPIN: Duration = Duration::from_micros(20);
/// Waking takes about 50 µs, which is nothing beside a wait this long.
const SLEEP_AFTER: Duration = Duration::from_millis(20);
const SLEEP_AFTER_WHEN_CROWDED: Duration = Duration::from_millis(2);
/// Covers the frame that crosses with the announcement of a sleep.
const FIRST_SLEEP: Duration = Duration::from_micros(200);
const LONGEST_SLEEP: Duration = Duration::from_millis(100);

/// A stretch of polls in which nothing happened.
#[derive(Clone, Copy, Default)]
pub(super) struct Idleness {
    polls: u32,
    since: Option<Instant>,
    nudged_at: Duration,
    ticket: u32,
    /// When the poll before a look returned to the program.
    returned_at: Option<Instant>,
}

/// The polls in which something happened.
#[derive(Default)]
pub(super) struct Business {
    polls: u32,
    looked_at: Option<Instant>,
}

/// A thread that sleeps in a wait, as the watch sees it.
pub(crate) struct Sleeper {
    pub thread: Pid,
    pub subject: Subject,
    pub idle_since: Option<Instant>,
    pub looks: u32,
    /// No other thread of the program has ever called MPI.
    pub is_only_caller: bool,
}

impl Mpi {
    /// Polls once, and runs a user reduction if one is due.
    #[inline(always)]
    fn step(&mut self) -> bool {
        service::note_activity();
        let mut any = self.state().poll().unwrap_or_else(|failure| abort(1, &failure.to_string()));
        if let Some(reduction) = self.take_user_reduction() {
            let outcome = self.0.unlocked(|| reduction.run());
            self.finish_user_reduction(reduction, outcome);
            any = true;
        }
        if any {
            let business = &mut self.state().business;
            business.polls = business.polls.wrapping_add(1);
            if business.polls.is_multiple_of(4 * POLLS_PER_LOOK) {
                self.nudge_if_busy();
            }
            if !self.0.is_biased() {
                self.state().presence().wake();
            }
        }
        any
    }

    #[cold]
    fn nudge_if_busy(&mut self) {
        let (now, looked_at) = (Instant::now(), &mut self.state().business.looked_at);
        if looked_at.is_none_or(|then| now - then > NUDGE_WHEN_BUSY) {
            *looked_at = Some(now);
            self.nudge_absent_neighbours();
        }
    }

    /// Makes progress once, for tests and nonblocking probes.
    #[inline]
    pub fn progress(&mut self) {
        let (mut idleness, away) =
            (Idleness::default(), self.state().idleness.returned_at.take().map(|at| at.elapsed()));
        if !self.step() {
            idleness = self.state().idleness;
            idleness.polls = idleness.polls.wrapping_add(1);
            if self.crowded {
                self.0.unlocked(std::thread::yield_now);
            }
            if idleness.polls.is_multiple_of(POLLS_PER_LOOK) {
                self.nudge_if_stuck(
                    &mut idleness,
                    Subject::Unknown,
                    away.is_some_and(|away| away < LONGEST_SPIN),
                );
            } else if idleness.polls.wrapping_add(1).is_multiple_of(POLLS_PER_LOOK) {
                idleness.returned_at = Some(Instant::now());
            }
        }
        self.state().idleness = idleness;
    }

    /// Gives `outcome` a second try after making progress once.
    #[inline(always)]
    pub fn test_for<T>(
        &mut self,
        mut outcome: impl FnMut(&mut Self) -> Result<Option<T>>,
    ) -> Result<Option<T>> {
        if let Some(value) = outcome(self)? {
            return Ok(Some(value));
        }
        self.progress();
        outcome(self)
    }

    /// Makes progress until `outcome` gives a value or an error.
    #[inline(always)]
    pub fn wait_for<T>(&mut self, outcome: impl FnMut(&mut Self) -> Result<Option<T>>) -> Result<T> {
        self.wait_on(Subject::Unknown, outcome)
    }

    /// The same, for a wait that can say what it is for.
    #[inline(always)]
    pub fn wait_on<T>(
        &mut self,
        subject: Subject,
        mut outcome: impl FnMut(&mut Self) -> Result<Option<T>>,
    ) -> Result<T> {
        let mut idleness = Idleness::default();
        loop {
            if let Some(value) = outcome(self)? {
                return Ok(value);
            }
            self.wait_a_little(&mut idleness, subject);
        }
    }

    #[inline(never)]
    fn wait_a_little(&mut self, idleness: &mut Idleness, subject: Subject) {
        if self.step() {
            *idleness = Idleness::default();
            return;
        }
        if !self.0.is_biased() && idleness.polls == 0 {
            // Before it came to wait, this call may have completed what another thread sleeps on.
            self.state().presence().wake();
        }
        idleness.polls = idleness.polls.wrapping_add(1);
        if self.crowded || idleness.ticket != 0 || idleness.polls.is_multiple_of(POLLS_PER_LOOK) {
            self.give_way(idleness, subject);
        } else {
            self.0.unlocked(spin_loop);
        }
    }

    /// Returns how long nothing has happened.
    fn nudge_if_stuck(&mut self, idleness: &mut Idleness, subject: Subject, only_waits: bool) -> Duration {
        let now = Instant::now();
        let idle = now - *idleness.since.get_or_insert(now);
        if idle > NUDGE_AFTER + 4 * idleness.nudged_at {
            idleness.nudged_at = idle;
            self.nudge_neighbours();
        }
        if idle > NUDGE_AFTER {
            // Other threads may wait for other things, or be at work.
            let (subject, is_sure) =
                if self.0.has_one_user() { (subject, only_waits) } else { (Subject::Unknown, false) };
            if self.look_for_knots(subject, is_sure, now) {
                *idleness = Idleness::default();
                return Duration::ZERO;
            }
        }
        idle
    }

    #[inline(never)]
    fn give_way(&mut self, idleness: &mut Idleness, subject: Subject) {
        let (idle, crowded) = (self.nudge_if_stuck(idleness, subject, true), self.crowded);
        if idle >= if crowded { SLEEP_AFTER_WHEN_CROWDED } else { SLEEP_AFTER } {
            self.sleep(idleness, subject);
        } else if crowded || idle >= YIELD_AFTER || !self.0.is_biased() {
            self.0.unlocked(std::thread::yield_now);
        }
    }

    fn sleep(&mut self, idleness: &mut Idleness, subject: Subject) {
        let segment = self.state().segment.clone();
        let presence = segment.presence(segment.me());
        let ticket = presence.prepare_to_sleep();
        if self.step() {
            *idleness = Idleness::default();
            return;
        }
        if self.network().is_some() {
            // The service thread watches the network meanwhile, and wakes us.
            segment.ring_doorbell(segment.me());
        }
        let limit = if ticket == idleness.ticket { LONGEST_SLEEP } else { FIRST_SLEEP };
        idleness.ticket = ticket;
        let (thread, is_only_caller) = (gettid(), self.0.has_one_user());
        self.state().sleepers.push(Sleeper {
            thread,
            subject,
            idle_since: idleness.since,
            looks: idleness.polls,
            is_only_caller,
        });
        self.0.unlocked(|| presence.sleep(ticket, limit));
        self.state().sleepers.retain(|sleeper| sleeper.thread != thread);
    }
}
