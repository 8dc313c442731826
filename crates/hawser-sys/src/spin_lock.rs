//! A lock for a few instructions' work in memory that processes share.

use std::sync::atomic::{AtomicBool, Ordering};

/// Spins after which the holder is taken to have lost its CPU.
const PATIENT_SPINS: u32 = 200;

/// It is free when zeroed.
#[derive(Default)]
#[repr(transparent)]
pub struct SpinLock(AtomicBool);

impl SpinLock {
    #[inline(always)]
    pub fn during<T>(&self, work: impl FnOnce() -> T) -> T {
        // Acquire pairs with the release below, in any process.
        while self.0.swap(true, Ordering::Acquire) {
            self.await_release();
        }
        let outcome = work();
        self.0.store(false, Ordering::Release);
        outcome
    }

    #[cold]
    fn await_release(&self) {
        let mut spins = 0;
        while self.0.load(Ordering::Relaxed) {
            spins += 1;
            if spins < PATIENT_SPINS { std::hint::spin_loop() } else { std::thread::yield_now() }
        }
    }
}
