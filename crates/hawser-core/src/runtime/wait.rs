//! Waiting: poll, then yield between polls, then sleep.
//!
//! One thread's polls serve them all. So while another polls, a waiter *stands aside*, and leaves it the lock.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::os::fd::BorrowedFd;
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use hawser_net::transport::Linger;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::thread::{Pid, gettid};

use super::{Guard, abort, launcher, progress};
use crate::Subject;
use crate::blocking::Waiter;

/// Idle polls between two readings of the clock.
const POLLS_PER_CHECK: u32 = 64;
/// The same for polls that find something.
const BUSY_POLLS_PER_CHECK: u32 = 256;
/// From here a waiter offers its CPU, in case something else needs it after all.
const YIELD_AFTER: Duration = Duration::from_micros(30);
/// From here a wait looks for reasons: a peer outside MPI, a deadlock of throttled sends, a mismatched collective.
const STUCK_AFTER: Duration = Duration::from_micros(500);
/// A program that takes longer than this between two polls may be at work.
const LONGEST_SPIN: Duration = Duration::from_micros(20);
/// Waking takes about 50 µs, which is nothing beside a wait this long.
const SLEEP_AFTER: Duration = Duration::from_millis(20);
const SLEEP_AFTER_IF_OVERSUBSCRIBED: Duration = Duration::from_millis(2);
/// Covers the frame that crosses with the announcement of a sleep.
const FIRST_SLEEP: Duration = Duration::from_micros(200);
const LONGEST_SLEEP: Duration = Duration::from_millis(100);
/// A thread stands aside for this part of the time that it has waited, so its wait grows by that part at most.
const ASIDE_SHARE: u32 = 32;
const LONGEST_ASIDE: Duration = Duration::from_millis(1);
/// The kernel's timers are late by about half of this.
const SHORTEST_NAP: Duration = Duration::from_micros(100);

#[derive(Default)]
pub struct Wait {
    idleness: Idleness,
    /// The polls since the last look at other threads.
    polls: u32,
    company: Option<Company>,
    has_been_busy: bool,
}

/// What a waiter found at its last look at other threads.
#[derive(Clone, Copy)]
struct Company {
    first_look: Instant,
    busy_polls: u32,
}

/// A stretch of polls in which nothing happened.
#[derive(Clone, Copy, Default)]
pub struct Idleness {
    polls: u32,
    since: Option<Instant>,
    /// How long it had lasted at the last check for a mismatch.
    checked_at: Duration,
    ticket: u32,
    /// When the poll before a check returned to the program.
    returned_at: Option<Instant>,
}

/// A thread that sleeps in a wait, as the monitor sees it.
pub(crate) struct Sleeper {
    pub thread: Pid,
    pub subject: Subject,
    pub idle_since: Option<Instant>,
    pub looks: u32,
    /// No other thread of the program has ever called MPI.
    pub is_only_caller: bool,
}

/// Equal for the processes of one host, whichever jobs they belong to.
pub(crate) fn host_mark() -> u64 {
    BuildHasherDefault::<DefaultHasher>::default().hash_one(launcher().host_name())
}

/// The time since the first call.
pub(super) fn clock() -> Duration {
    static START: LazyLock<Instant> = LazyLock::new(Instant::now);
    START.elapsed()
}

impl Waiter for Guard {
    type Idleness = Wait;

    #[inline(never)]
    fn wait_a_little(&mut self, wait: &mut Wait, subject: Subject) {
        let any = self.step();
        if any {
            wait.idleness = Idleness::default();
        }
        if !self.0.is_biased() && self.mind_other_threads(wait, any, subject) {
            return;
        }
        if any {
            // A long transfer keeps a wait busy, and must not keep other threads out. A short wait ends with its first find.
            if std::mem::replace(&mut wait.has_been_busy, true) {
                self.0.let_others_in();
            }
            return;
        }
        let idleness = &mut wait.idleness;
        idleness.polls = idleness.polls.wrapping_add(1);
        if self.state().is_oversubscribed
            || idleness.ticket != 0
            || idleness.polls.is_multiple_of(POLLS_PER_CHECK)
        {
            self.give_way(idleness, subject);
        } else if self.transports().network().is_some() {
            // Polling a device is pause enough, and in a virtual machine each pause can cost an exit.
            self.0.unlocked(|| ());
        } else {
            let linger = if self.0.is_biased() { Linger::BETWEEN_POLLS } else { Linger::NO };
            self.transports().await_any_frame(linger);
            self.0.unlocked(|| ());
        }
    }

    /// It copies no struct: a load that spans two recent stores waits for all the program's stores before them.
    #[inline]
    fn progress(&mut self) -> bool {
        let polls = self.state().idleness.polls.wrapping_add(1);
        if polls.wrapping_add(1) % POLLS_PER_CHECK <= 1 {
            self.progress_with_clock();
            return true;
        }
        if self.step() {
            self.state().idleness = Idleness::default();
            return true;
        }
        self.state().idleness.polls = polls;
        self.yield_if_oversubscribed()
    }

    /// Spinning is only worth it with a CPU and the lock to ourselves.
    #[inline(always)]
    fn linger(&self) -> Linger {
        if self.0.is_biased() && !self.shared_state().is_oversubscribed {
            Linger::BRIEFLY
        } else {
            Linger::NO
        }
    }

    #[inline]
    fn yield_if_oversubscribed(&mut self) -> bool {
        self.state().is_oversubscribed.then(|| self.0.unlocked(std::thread::yield_now)).is_some()
    }

    fn unlocked<T>(&mut self, work: impl FnOnce() -> T) -> T {
        self.0.unlocked(work)
    }

    fn await_readable(&mut self, socket: BorrowedFd<'_>) {
        // After a failure, the read that follows waits or says what is wrong.
        let _ = self.0.unlocked(|| poll(&mut [PollFd::from_borrowed_fd(socket, PollFlags::IN)], None));
    }

    fn now(&self) -> Duration {
        clock()
    }

    fn host(&self) -> u64 {
        host_mark()
    }
}

impl Guard {
    /// Polls once, and runs a user reduction if one is due.
    #[inline(always)]
    fn step(&mut self) -> bool {
        progress::note_activity();
        let mut any = self.state().poll().unwrap_or_else(|failure| abort(1, &failure.to_string()));
        if let Some(reduction) = self.coll().take_user_reduction() {
            let outcome = self.0.unlocked(|| reduction.run());
            self.coll().finish_user_reduction(reduction, outcome);
            any = true;
        }
        if any {
            let state = self.state();
            state.busy_polls = state.busy_polls.wrapping_add(1);
            if state.busy_polls.is_multiple_of(BUSY_POLLS_PER_CHECK) {
                self.p2p().suspect_deadlock(clock());
                self.review_faults(clock);
                self.state().check_while_busy();
            }
            if !self.0.is_biased() {
                self.state().presence().wake();
            }
        }
        any
    }

    /// A poll that checks whether the program is stuck, or the one before it.
    #[cold]
    fn progress_with_clock(&mut self) {
        let away = self.state().idleness.returned_at.take().map(|at| at.elapsed());
        if self.step() {
            return self.state().idleness = Idleness::default();
        }
        let mut idleness = self.state().idleness;
        idleness.polls = idleness.polls.wrapping_add(1);
        self.yield_if_oversubscribed();
        if idleness.polls.is_multiple_of(POLLS_PER_CHECK) {
            self.check_if_stuck(
                &mut idleness,
                Subject::Unknown,
                away.is_some_and(|away| away < LONGEST_SPIN),
            );
            if self.state().waits.is_some() {
                self.state().note_tests(idleness.since, away);
            }
        } else {
            idleness.returned_at = Some(Instant::now());
        }
        self.state().idleness = idleness;
    }

    /// Returns how long nothing has happened. `only_waits` is false if the program may get on meanwhile.
    fn check_if_stuck(&mut self, idleness: &mut Idleness, subject: Subject, only_waits: bool) -> Duration {
        let now = Instant::now();
        let idle = now - *idleness.since.get_or_insert(now);
        if idle <= STUCK_AFTER {
            return idle;
        }
        self.transports().wake_silent_peers();
        let has_failed = match subject {
            Subject::Request(request) if idle > 4 * idleness.checked_at => {
                idleness.checked_at = idle;
                self.coll().fail_if_passed_over(request)
            }
            _ => false,
        };
        // Other threads may wait for other things, or be at work.
        let (subject, is_sure) =
            if self.0.has_one_user() { (subject, only_waits) } else { (Subject::Unknown, false) };
        let is_sure = is_sure && (!crate::check::is_on() || self.state().is_surely_blocked(subject, now));
        if has_failed
            || self.review_faults(clock)
            || self.p2p().search_for_deadlock(subject, is_sure, clock())
        {
            *idleness = Idleness::default();
            return Duration::ZERO;
        }
        idle
    }

    #[inline(never)]
    fn give_way(&mut self, idleness: &mut Idleness, subject: Subject) {
        let (idle, since) = (self.check_if_stuck(idleness, subject, true), idleness.since);
        if idle >= self.sleep_after() {
            if crate::check::is_on() {
                self.state().check_while_idle(idle);
            }
            self.sleep(idleness, subject);
        } else if self.state().is_oversubscribed || idle >= YIELD_AFTER {
            self.0.unlocked(std::thread::yield_now);
        }
        if self.state().waits.is_some() {
            self.state().note_wait(subject, since);
        }
    }

    fn sleep_after(&mut self) -> Duration {
        if self.state().is_oversubscribed { SLEEP_AFTER_IF_OVERSUBSCRIBED } else { SLEEP_AFTER }
    }

    /// Follows a poll, which may have found something. Returns whether this thread has stood aside.
    #[inline(never)]
    fn mind_other_threads(&mut self, wait: &mut Wait, any: bool, subject: Subject) -> bool {
        if !any && wait.idleness.polls == 0 {
            // Before it came to wait, this call may have completed what another thread sleeps on.
            self.state().presence().wake();
        }
        wait.polls += u32::from(!self.0.has_one_user());
        if wait.polls < POLLS_PER_CHECK && (wait.idleness.ticket == 0 || self.0.has_one_user()) {
            return false;
        }
        let (idleness, busy_polls) = (&mut wait.idleness, self.state().busy_polls);
        let idle = self.check_if_stuck(idleness, subject, true);
        let last = *wait.company.get_or_insert_with(|| Company { first_look: Instant::now(), busy_polls });
        wait.company = Some(Company { busy_polls, ..last });
        // Asleep on the futex, this thread would be woken by each of the others' messages.
        let would_be_woken = idle >= self.sleep_after() && busy_polls != last.busy_polls;
        let pause = LONGEST_ASIDE.min(last.first_look.elapsed() / ASIDE_SHARE);
        let seen = progress::activity();
        let stand_aside = || {
            let began = Instant::now();
            std::thread::yield_now();
            // Only a poll that began after ours counts, so two threads never both leave it to the other.
            let has_company = would_be_woken || progress::activity() != seen;
            while let Some(left) = pause.checked_sub(began.elapsed()).filter(|_| has_company) {
                if left < SHORTEST_NAP { std::thread::yield_now() } else { std::thread::sleep(left) }
            }
            has_company
        };
        let has_company = match idle > STUCK_AFTER {
            true => self.as_sleeper(idleness, subject, stand_aside),
            false => self.0.unlocked(stand_aside),
        };
        wait.polls = if has_company { POLLS_PER_CHECK } else { 0 };
        if has_company {
            idleness.polls = idleness.polls.wrapping_add(1);
            if self.state().waits.is_some() {
                self.state().note_wait(subject, idleness.since);
            }
        }
        has_company
    }

    fn sleep(&mut self, idleness: &mut Idleness, subject: Subject) {
        let segment = self.state().segment.clone();
        let presence = segment.own_presence();
        let ticket = presence.prepare_to_sleep();
        if self.step() {
            *idleness = Idleness::default();
            return;
        }
        if self.transports().network().is_some() {
            // The progress thread watches the network meanwhile, and wakes us.
            segment.ring_doorbell(segment.me());
        }
        let limit = if ticket == idleness.ticket { LONGEST_SLEEP } else { FIRST_SLEEP };
        idleness.ticket = ticket;
        self.as_sleeper(idleness, subject, || presence.sleep(ticket, limit));
    }

    /// Runs `pause` without the lock, and shows the monitor meanwhile what this thread waits for.
    fn as_sleeper<T>(&mut self, idleness: &Idleness, subject: Subject, pause: impl FnOnce() -> T) -> T {
        let (thread, is_only_caller) = (gettid(), self.0.has_one_user());
        self.state().sleepers.push(Sleeper {
            thread,
            subject,
            idle_since: idleness.since,
            looks: idleness.polls,
            is_only_caller,
        });
        let outcome = self.0.unlocked(pause);
        self.state().sleepers.retain(|sleeper| sleeper.thread != thread);
        outcome
    }
}
