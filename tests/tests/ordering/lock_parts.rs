//! The lock's parts. The model takes `membarrier` at its word: both sides then have a full fence.

use std::sync::atomic::Ordering::SeqCst;

pub use loom::sync::MutexGuard;
use loom::sync::atomic::fence;
pub use loom::thread::yield_now;

pub use crate::zeroed::AtomicUsize;

pub type Mutex<T> = crate::zeroed::Zeroed<loom::sync::Mutex<T>>;

pub fn this_thread() -> usize {
    loom::thread_local!(static OWN: &'static u8 = Box::leak(Box::new(0)));
    OWN.with(|own| std::ptr::from_ref(*own).addr())
}

pub fn light_fence() {
    fence(SeqCst);
}

pub fn heavy_fence() {
    fence(SeqCst);
}

pub fn allow_heavy_fences() -> bool {
    true
}

pub mod sanitizer {
    pub fn is_present() -> bool {
        false
    }

    pub fn note_lock<T>(_: &T, _: bool) {}
}

/// Pauses order nothing.
pub struct Backoff;

impl Backoff {
    pub const fn new() -> Self {
        Self
    }

    pub fn note_entry(&self) {}

    pub fn invite(&self) {}

    pub fn await_end_of_burst(&self) {}
}
