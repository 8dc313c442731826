//! How a thread waits for a lock that another takes again and again.
//!
//! Each change of hands moves the guarded data between cores, which costs as much as tens of short calls. So the
//! newcomer lets a burst of calls run on, for pauses that double. It loses at most about as long as the burst had lasted.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::{Duration, Instant};

/// A burst has an entry this often.
const FIRST_PAUSE: Duration = Duration::from_nanos(500);
const PAUSES: u32 = 6;

/// It has its cache lines to itself, and orders nothing.
#[repr(align(128))]
struct Counter(AtomicU32);

impl Counter {
    fn get(&self) -> u32 {
        self.0.load(Relaxed)
    }

    /// Only the lock's holder counts.
    fn count(&self) {
        self.0.store(self.get().wrapping_add(1), Relaxed);
    }
}

pub struct Backoff {
    entries: Counter,
    invitations: Counter,
}

impl Backoff {
    pub const fn new() -> Self {
        Self { entries: Counter(AtomicU32::new(0)), invitations: Counter(AtomicU32::new(0)) }
    }

    pub fn note_entry(&self) {
        self.entries.count();
    }

    /// For a holder that has nothing to do, which is no burst however often it enters.
    pub fn invite(&self) {
        self.invitations.count();
    }

    pub fn await_end_of_burst(&self) {
        let (invitations, mut entries) = (self.invitations.get(), self.entries.get());
        for expected in (0..PAUSES).map(|doublings| 1 << doublings) {
            let end = Instant::now() + expected * FIRST_PAUSE;
            while Instant::now() < end {
                if self.invitations.get() != invitations {
                    return;
                }
                std::hint::spin_loop();
            }
            let before = std::mem::replace(&mut entries, self.entries.get());
            if entries.wrapping_sub(before) < expected {
                return;
            }
        }
    }
}
