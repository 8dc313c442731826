//! Which MPI call the program is in, or made last. Keeping track costs each call three plain stores, and no clock.
//!
//! Every access is relaxed: these only describe a rank or give a hint, and prove nothing.

use std::ffi::{CStr, c_char};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicPtr, AtomicU8};

const INSIDE: u8 = 1;
/// Set by the monitor, and cleared by the next call or return.
const SEEN: u8 = 2;

static NAME: AtomicPtr<c_char> = AtomicPtr::new(c"MPI_Init".as_ptr().cast_mut());
static STATE: AtomicU8 = AtomicU8::new(0);

#[inline(always)]
pub fn enter(name: &'static CStr) {
    NAME.store(name.as_ptr().cast_mut(), Relaxed);
    STATE.store(INSIDE, Relaxed);
}

#[inline(always)]
pub fn leave() {
    STATE.store(0, Relaxed);
}

pub(crate) fn latest() -> &'static str {
    // SAFETY: only static strings are stored.
    unsafe { CStr::from_ptr(NAME.load(Relaxed)) }.to_str().unwrap_or_default()
}

pub(crate) fn is_inside() -> bool {
    STATE.load(Relaxed) & INSIDE != 0
}

/// Whether no call has begun or ended since the last [`mark`].
pub(crate) fn is_unchanged() -> bool {
    STATE.load(Relaxed) & SEEN != 0
}

pub(crate) fn mark() {
    STATE.fetch_or(SEEN, Relaxed);
}
