//! Stores into a mapped file that outlive its truncation or a full disk, either of which raises `SIGBUS`.
//!
//! While they run, the signal's handler is ours. It puts anonymous memory in the mapping's place, so the store goes on
//! and is lost. Any other `SIGBUS` goes to the program's own handler.

use std::cell::UnsafeCell;
use std::ffi::{c_int, c_void};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Mutex, PoisonError};
use std::{mem, ptr};

static TURN: Mutex<()> = Mutex::new(());
static START: AtomicUsize = AtomicUsize::new(0);
static LENGTH: AtomicUsize = AtomicUsize::new(0);
static HAS_FAULTED: AtomicBool = AtomicBool::new(false);

struct Earlier(UnsafeCell<libc::sigaction>);

// SAFETY: it is written only by whoever has the turn, before the handler that reads it is installed.
unsafe impl Sync for Earlier {}

// SAFETY: zeroes are a valid `sigaction`.
static EARLIER: Earlier = Earlier(UnsafeCell::new(unsafe { mem::zeroed() }));

extern "C" fn on_bus_error(signal: c_int, info: *mut libc::siginfo_t, _: *mut c_void) {
    let (start, length) = (START.load(SeqCst), LENGTH.load(SeqCst));
    // SAFETY: the kernel has filled `info`, the range is the guarded mapping, and each call is a plain system call.
    unsafe {
        let is_fault = (*info).si_code > 0;
        let (access, flags) =
            (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_FIXED | libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
        if is_fault
            && (*info).si_addr().addr().wrapping_sub(start) < length
            && libc::mmap(ptr::with_exposed_provenance_mut(start), length, access, flags, -1, 0)
                != libc::MAP_FAILED
        {
            return HAS_FAULTED.store(true, SeqCst);
        }
        // A fault comes again by itself.
        libc::sigaction(signal, EARLIER.0.get(), ptr::null_mut());
        if !is_fault {
            libc::raise(signal);
        }
    }
}

/// Runs `store`, and returns whether all that it stored has reached the file's pages.
///
/// # Safety
/// The range is a whole mapping that belongs to the caller, and that may be replaced.
pub unsafe fn guarded(start: *mut u8, length: usize, store: impl FnOnce()) -> bool {
    let _turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
    START.store(start.expose_provenance(), SeqCst);
    LENGTH.store(length, SeqCst);
    HAS_FAULTED.store(false, SeqCst);
    // SAFETY: zeroes are valid for these structures, and the handler suits `SA_SIGINFO`.
    unsafe {
        let (mut ours, mut only_bus, mut mask): (libc::sigaction, libc::sigset_t, libc::sigset_t) =
            mem::zeroed();
        (ours.sa_sigaction, ours.sa_flags) =
            (on_bus_error as *const () as usize, libc::SA_SIGINFO | libc::SA_ONSTACK);
        libc::sigaction(libc::SIGBUS, ptr::null(), EARLIER.0.get());
        libc::sigaction(libc::SIGBUS, &ours, ptr::null_mut());
        // Our own threads block every signal, and a blocked fault kills.
        libc::sigaddset(&mut only_bus, libc::SIGBUS);
        libc::pthread_sigmask(libc::SIG_UNBLOCK, &only_bus, &mut mask);
        store();
        libc::pthread_sigmask(libc::SIG_SETMASK, &mask, ptr::null_mut());
        let mut latest = mem::zeroed();
        libc::sigaction(libc::SIGBUS, EARLIER.0.get(), &mut latest);
        // Another thread of the program has set a handler meanwhile.
        if latest.sa_sigaction != ours.sa_sigaction {
            libc::sigaction(libc::SIGBUS, &latest, ptr::null_mut());
        }
    }
    LENGTH.store(0, SeqCst);
    !HAS_FAULTED.load(SeqCst)
}
