//! Gathers what a host's ranks have to tell `mpirun` into few reports. No I/O happens here.
//!
//! Values, arrivals at the fence and clean exits are held until every rank of the host is at the fence or has ended.
//! So the number of reports does not depend on the number of ranks. A failure is never held.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use crate::control::{Exit, Phase};
use crate::report::{Arrivals, Update};

/// The longest that something is held from which `mpirun` could tell that a rank waits in vain.
const LONGEST_HOLD: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Outbox {
    ranks: usize,
    ready: Vec<Update>,
    is_urgent: bool,
    held: Vec<Update>,
    has_news: bool,
    release_at: Option<Instant>,
    /// The ranks that are at the fence or have ended, and those that have ended.
    settled: HashSet<u32>,
    ended: HashSet<u32>,
    is_complete: bool,
    fences: u32,
    /// Its count is of the ranks that `mpirun` has not been told of.
    arrivals: Arrivals,
    expected: HashSet<u32>,
    has_unswapped: bool,
}

/// The makings of one report.
pub struct Parcel {
    pub updates: Vec<Update>,
    /// It must not wait for the tree.
    pub is_urgent: bool,
    /// Every rank is at the fence or has ended.
    pub is_complete: bool,
}

impl Outbox {
    pub fn set_ranks(&mut self, ranks: usize) {
        self.ranks = ranks;
    }

    pub fn send(&mut self, update: Update) {
        if let Update::Ended { rank, .. } = update
            && self.ended.insert(rank)
            && !self.settle(rank)
        {
            self.send(Update::Withdrawn { fences: self.fences });
        }
        match update {
            Update::Put { .. } => self.hold(update),
            Update::Expect { rank } if !self.expected.insert(rank) => {}
            Update::Unswapped if std::mem::replace(&mut self.has_unswapped, true) => {}
            Update::Expect { .. }
            | Update::Ended { exit: Exit::Status(0), phase: Phase::BeforeInit | Phase::Finalized, .. } => {
                self.has_news = true;
                self.hold(update);
            }
            Update::Output { .. } | Update::InputTaken { .. } | Update::Unswapped => self.ready.push(update),
            _ => {
                self.hurry();
                self.ready.push(update);
            }
        }
    }

    /// For an update that nobody waits for.
    pub fn hold(&mut self, update: Update) {
        self.held.push(update);
    }

    /// Has all that is held go with the next parcel, past the tree.
    pub fn hurry(&mut self) {
        self.release();
        self.is_urgent = true;
    }

    pub fn arrive(&mut self, rank: u32, needs_all: bool, is_unswapped: bool) {
        let (on_hawser, unswapped) = ((!is_unswapped).then_some(rank), is_unswapped.then_some(rank));
        let all = self.arrivals.and(Arrivals { ranks: 0, needs_all, on_hawser, unswapped });
        // That one more rank of the same kind waits is no news.
        self.has_news |= all != self.arrivals;
        self.arrivals = Arrivals { ranks: all.ranks + usize::from(self.settle(rank)), ..all };
    }

    fn settle(&mut self, rank: u32) -> bool {
        let is_new = self.settled.insert(rank);
        self.is_complete |= is_new && self.settled.len() == self.ranks;
        is_new
    }

    pub fn pass_fence(&mut self) {
        (self.settled, self.arrivals) = (self.ended.clone(), Arrivals::default());
        self.fences += 1;
        self.expected.clear();
        self.held.retain(|update| !matches!(update, Update::Expect { .. }));
    }

    fn release(&mut self) {
        self.ready.append(&mut self.held);
        if self.arrivals.ranks > 0 {
            self.ready.push(Update::Arrived(self.arrivals));
        }
        (self.arrivals.ranks, self.has_news, self.release_at) = (0, false, None);
    }

    /// When to call [`Outbox::take`] again.
    pub fn deadline(&self) -> Option<Instant> {
        self.release_at
    }

    pub fn take(&mut self, now: Instant) -> Parcel {
        let is_complete = std::mem::take(&mut self.is_complete);
        if is_complete || self.has_news && *self.release_at.get_or_insert(now + LONGEST_HOLD) <= now {
            self.release();
        }
        let (updates, is_urgent) = (std::mem::take(&mut self.ready), std::mem::take(&mut self.is_urgent));
        Parcel { updates, is_urgent, is_complete }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ended(rank: u32, status: i32) -> Update {
        Update::Ended { rank, exit: Exit::Status(status), phase: Phase::Finalized }
    }

    #[test]
    fn a_fence_takes_at_most_two_reports_however_many_ranks_come_and_however_slowly() {
        for (ranks, gap, expected) in [(1, 0, 1), (256, 0, 1), (256, 1, 2)] {
            let (mut outbox, start, mut reports) =
                (Outbox { ranks, ..Outbox::default() }, Instant::now(), vec![]);
            for rank in 0..ranks as u32 {
                outbox.send(Update::Put { rank, key: "address".into(), value: Default::default() });
                outbox.arrive(rank, true, false);
                let updates = outbox.take(start + LONGEST_HOLD * gap * rank).updates;
                reports.extend((!updates.is_empty()).then_some(updates));
            }
            let count = |update: &Update| if let Update::Arrived(some) = update { some.ranks } else { 0 };
            assert_eq!((reports.len(), reports.iter().flatten().map(count).sum()), (expected, ranks));
            assert_eq!(reports.iter().flatten().count(), ranks + expected, "every value is sent once");
        }
    }

    #[test]
    fn a_clean_exit_waits_a_while_for_the_others_and_a_failure_waits_for_nothing() {
        let (mut outbox, now) = (Outbox { ranks: 4, ..Outbox::default() }, Instant::now());
        outbox.send(ended(0, 0));
        assert_eq!(outbox.take(now).updates, []);
        assert_eq!(outbox.take(now + LONGEST_HOLD).updates, [ended(0, 0)]);
        outbox.send(ended(1, 0));
        outbox.send(ended(2, 7));
        let parcel = outbox.take(now + LONGEST_HOLD);
        assert_eq!((parcel.updates, parcel.is_urgent), (vec![ended(1, 0), ended(2, 7)], true));
        outbox.pass_fence();
        outbox.arrive(3, false, false);
        assert!(outbox.take(now + LONGEST_HOLD).is_complete, "ranks that have ended are not waited for");
    }
}
