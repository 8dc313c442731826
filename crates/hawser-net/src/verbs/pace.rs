//! How much one RDMA read or write moves.
//!
//! Longer ones mean fewer work requests and completions. But a lost packet repeats the rest of its read, and the
//! liveness check sees only what has completed. So a rail has at most one *long* transfer in flight, which it times,
//! and the length grows only while they finish quickly.

use std::time::{Duration, Instant};

/// The length of all other transfers.
pub(super) const SHORT_TRANSFER_BYTES: usize = 64 << 10;
const LONGEST_TRANSFER_BYTES: usize = 1 << 20;
/// Far below a stall, so that even a fabric that has just become congested finishes one in time.
const QUICK: Duration = Duration::from_micros(500);

pub(super) struct Pace {
    long_bytes: usize,
    /// The work id of the long transfer in flight, and when it was posted.
    timed: Option<(u64, Instant)>,
}

impl Pace {
    pub const NEW: Self = Self { long_bytes: SHORT_TRANSFER_BYTES, timed: None };

    /// How much of the bytes that are `left` the work request `id` is to take.
    #[inline]
    pub fn next_length(&mut self, id: u64, left: usize, now: impl FnOnce() -> Instant) -> usize {
        if left <= SHORT_TRANSFER_BYTES || self.timed.is_some() {
            return left.min(SHORT_TRANSFER_BYTES);
        }
        self.timed = Some((id, now()));
        left.min(self.long_bytes)
    }

    #[inline]
    pub fn finished(&mut self, id: u64, bytes: usize, now: impl FnOnce() -> Instant) {
        if let Some((_, posted)) = self.timed.take_if(|timed| timed.0 == id) {
            self.long_bytes = match now() - posted < QUICK {
                true => self.long_bytes.max(2 * bytes).min(LONGEST_TRANSFER_BYTES),
                false => (bytes / 4).max(SHORT_TRANSFER_BYTES),
            };
        }
    }

    /// For a path that is being closed.
    pub fn abandon(&mut self, is_its: impl Fn(u64) -> bool) {
        if self.timed.is_some_and(|(id, _)| is_its(id)) {
            *self = Self::NEW;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The lengths, in KiB, of so many transfers in a row on a link of that speed.
    fn lengths(pace: &mut Pace, bytes_per_microsecond: usize, count: u64) -> Vec<usize> {
        let start = Instant::now();
        let transfer = |id| {
            let bytes = pace.next_length(id, usize::MAX, || start);
            pace.finished(id, bytes, || {
                start + Duration::from_micros((bytes / bytes_per_microsecond) as u64)
            });
            bytes >> 10
        };
        (0..count).map(transfer).collect()
    }

    #[test]
    fn transfers_grow_on_a_fast_link_and_shrink_once_it_is_slow() {
        let mut pace = Pace::NEW;
        assert_eq!(lengths(&mut pace, 25_000, 6), [64, 128, 256, 512, 1024, 1024]);
        assert_eq!(lengths(&mut pace, 30, 4), [1024, 256, 64, 64]);
    }

    #[test]
    fn only_one_is_long_at_a_time_and_a_closed_path_frees_its_turn() {
        let mut pace = Pace::NEW;
        lengths(&mut pace, 25_000, 5);
        let mut start = |id| pace.next_length(id, usize::MAX, Instant::now) >> 10;
        assert_eq!([start(7), start(8)], [1024, 64]);
        pace.abandon(|id| id == 8);
        assert_eq!(lengths(&mut pace, 25_000, 2), [64, 64]);
        pace.abandon(|id| id == 7);
        assert_eq!(lengths(&mut pace, 25_000, 2), [64, 128]);
    }
}
