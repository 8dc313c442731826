//! What the biased lock is made of. The test `ordering` builds the lock from a model checker's parts instead.

pub use std::sync::atomic::AtomicUsize;
use std::sync::atomic::{Ordering, compiler_fence};
pub use std::sync::{Mutex, MutexGuard};
pub use std::thread::yield_now;

use rustix::thread::{MembarrierCommand, membarrier};

pub(crate) use crate::backoff::Backoff;

/// Tells live threads apart without the call that a shared library's thread-local would cost.
#[inline(always)]
pub fn this_thread() -> usize {
    let pointer;
    // SAFETY: reads the thread pointer, which the platform's TLS ABI defines.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        std::arch::asm!("mov {}, fs:0", out(reg) pointer, options(nostack, preserves_flags, pure, readonly));
        #[cfg(target_arch = "aarch64")]
        std::arch::asm!("mrs {}, tpidr_el0", out(reg) pointer, options(nostack, preserves_flags, pure, nomem));
    }
    pointer
}

/// Counts as a full fence against a [`heavy_fence`] in another thread.
#[inline(always)]
pub fn light_fence() {
    compiler_fence(Ordering::SeqCst);
}

pub fn allow_heavy_fences() -> bool {
    membarrier(MembarrierCommand::RegisterPrivateExpedited).is_ok()
}

pub fn heavy_fence() {
    membarrier(MembarrierCommand::PrivateExpedited).expect("membarrier worked when the bias was set");
}
