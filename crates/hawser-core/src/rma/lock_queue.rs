//! The ranks that wait for a lock or for a permit.
//!
//! They are served in order, so that none starves. But a holder may be waiting for a rank that could join it, were
//! that rank not queued behind another. So a rank that has waited for a while *insists*: it asks to overtake the
//! queue. Each overtaking makes the next take longer, until the holders leave in time.

use std::collections::VecDeque;
use std::time::Duration;

use super::LockKind;

pub const FIRST_INSISTENCE: Duration = Duration::from_millis(2);

#[derive(Default)]
pub(super) struct LockQueue {
    waiting: VecDeque<(i32, LockKind)>,
    /// How often the first has been overtaken.
    overtakings: u32,
}

impl LockQueue {
    pub fn join(&mut self, rank: i32, kind: LockKind) {
        self.waiting.push_back((rank, kind));
    }

    pub fn first(&self) -> Option<(i32, LockKind)> {
        self.waiting.front().copied()
    }

    pub fn serve_first(&mut self) {
        self.waiting.pop_front();
        self.overtakings = 0;
    }

    /// Whether `rank`, which insists, could join holders of `kind` and has waited for long enough.
    pub fn may_overtake(&self, rank: i32, kind: LockKind, waited: Duration) -> bool {
        waited >= FIRST_INSISTENCE * (self.overtakings + 1) && self.waiting.contains(&(rank, kind))
    }

    /// Takes out the ranks that wait for `kind`, for as long as `admits` says.
    pub fn serve_all(&mut self, kind: LockKind, mut admits: impl FnMut() -> bool) -> Vec<i32> {
        let (mut served, first) = (Vec::new(), self.first());
        self.waiting.retain(|&(rank, wanted)| {
            let is_served = wanted == kind && admits();
            served.extend(is_served.then_some(rank));
            !is_served
        });
        self.overtakings =
            if self.first() == first { self.overtakings + u32::from(!served.is_empty()) } else { 0 };
        served
    }
}
