//! Waking the progress thread of a rank that this one waits for, in case its program is outside MPI.
//!
//! A rank is woken once no frame has passed between the two for a while, and then ever more seldom. Each is judged by
//! its own silence, because traffic with others must not put that off.

use std::time::Duration;

use super::Segment;
use crate::transport::Urgency;

/// A rank inside MPI answers well within this.
const FIRST_IF_URGENT: Duration = Duration::from_micros(20);
const LONGEST_IF_URGENT: Duration = Duration::from_millis(50);
const FIRST: Duration = Duration::from_micros(500);
const POLLS_PER_CHECK_IF_URGENT: u32 = 8;
const POLLS_PER_CHECK: u32 = 64;

#[derive(Clone, Copy, Default)]
struct Awaited {
    /// By [`Urgency`].
    waits: [u32; 2],
    is_listed: bool,
    /// The frames in both directions at the last check.
    frames: u32,
    silent_since: Option<Duration>,
    wakings: u32,
}

pub(crate) struct Wakeups {
    ranks: Box<[Awaited]>,
    /// The ranks that may be awaited. A check drops those that are not.
    listed: Vec<usize>,
    polls_to_check: u32,
    next_backlog_scan: Duration,
}

impl Wakeups {
    pub(super) fn new(ranks: usize) -> Self {
        let ranks = vec![Awaited::default(); ranks].into();
        Self { ranks, listed: Vec::new(), polls_to_check: POLLS_PER_CHECK, next_backlog_scan: Duration::ZERO }
    }

    pub fn begin(&mut self, rank: usize, urgency: Urgency) {
        self.list(rank).waits[urgency as usize] += 1;
        if urgency == Urgency::High {
            self.polls_to_check = self.polls_to_check.min(POLLS_PER_CHECK_IF_URGENT);
        }
    }

    pub fn end(&mut self, rank: usize, urgency: Urgency) {
        self.ranks[rank].waits[urgency as usize] -= 1;
    }

    pub(super) fn forget(&mut self, rank: usize) {
        self.ranks[rank].waits = [0; 2];
    }

    fn list(&mut self, rank: usize) -> &mut Awaited {
        let awaited = &mut self.ranks[rank];
        if !std::mem::replace(&mut awaited.is_listed, true) {
            (awaited.silent_since, awaited.wakings) = (None, 0);
            self.listed.push(rank);
        }
        awaited
    }

    #[inline(always)]
    pub(super) fn is_check_due(&mut self) -> bool {
        self.polls_to_check -= 1;
        self.polls_to_check == 0
    }

    /// `frames` counts those that have passed between this rank and another, in both directions.
    pub(super) fn check(&mut self, segment: &Segment, frames: impl Fn(usize) -> u32, now: Duration) {
        let backlogged = &segment.own_presence().backlogged;
        // A rank whose frames for us wait for room needs a poll to send them, whether or not we know of them.
        if now >= self.next_backlog_scan {
            self.next_backlog_scan = now + FIRST;
            backlogged.iter(segment.ranks()).for_each(|rank| _ = self.list(rank));
        }
        self.polls_to_check = POLLS_PER_CHECK;
        self.listed.retain(|&rank| {
            let awaited = &mut self.ranks[rank];
            awaited.is_listed = awaited.waits != [0; 2] || backlogged.contains(rank);
            let is_urgent = awaited.waits[Urgency::High as usize] > 0;
            if is_urgent {
                self.polls_to_check = POLLS_PER_CHECK_IF_URGENT;
            }
            if awaited.is_listed && awaited.is_overdue(frames(rank), is_urgent, now) {
                segment.ring_doorbell(rank);
            }
            awaited.is_listed
        });
    }
}

impl Awaited {
    fn is_overdue(&mut self, frames: u32, is_urgent: bool, now: Duration) -> bool {
        if std::mem::replace(&mut self.frames, frames) != frames {
            (self.silent_since, self.wakings) = (None, 0);
        }
        let factor = 4u32.saturating_pow(self.wakings);
        let patience =
            if is_urgent { LONGEST_IF_URGENT.min(FIRST_IF_URGENT * factor) } else { FIRST * factor };
        let is_overdue = now - *self.silent_since.get_or_insert(now) > patience;
        if is_overdue {
            (self.silent_since, self.wakings) = (Some(now), self.wakings + 1);
        }
        is_overdue
    }
}
