//! Keeps checking tools from false reports. ThreadSanitizer sees our calls of `memcpy` and `free`, but not how our threads take turns.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::sync::LazyLock;

type OnAddress = unsafe extern "C" fn(*const c_void);
type OnThread = unsafe extern "C" fn(*const c_char, c_int);

struct Hooks {
    acquire: OnAddress,
    release: OnAddress,
    ignore: OnThread,
    heed: OnThread,
}

fn find(name: &CStr) -> Option<*mut c_void> {
    // SAFETY: the name is terminated.
    Some(unsafe { libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr()) }).filter(|found| !found.is_null())
}

static HOOKS: LazyLock<Option<Hooks>> = LazyLock::new(|| {
    // SAFETY: the sanitizer's interface gives these functions these signatures.
    unsafe {
        Some(Hooks {
            acquire: std::mem::transmute::<*mut c_void, OnAddress>(find(c"__tsan_acquire")?),
            release: std::mem::transmute::<*mut c_void, OnAddress>(find(c"__tsan_release")?),
            ignore: std::mem::transmute::<*mut c_void, OnThread>(find(c"AnnotateIgnoreWritesBegin")?),
            heed: std::mem::transmute::<*mut c_void, OnThread>(find(c"AnnotateIgnoreWritesEnd")?),
        })
    }
});

pub(crate) fn is_present() -> bool {
    HOOKS.is_some()
}

/// Valgrind takes memory that another process has written for unset.
pub fn is_under_valgrind() -> bool {
    std::env::var("LD_PRELOAD").is_ok_and(|libraries| libraries.contains("/vgpreload_"))
}

/// Whether a tool watches the blocks of `malloc`, and would miss any others.
pub fn watches_malloc() -> bool {
    is_under_valgrind() || find(c"__sanitizer_get_ownership").is_some()
}

/// Says that this thread has taken, or is about to give up, the lock at `address`.
pub fn note_lock<T>(address: &T, is_taken: bool) {
    if let Some(hooks) = &*HOOKS {
        // SAFETY: the address is only a name.
        unsafe { (if is_taken { hooks.acquire } else { hooks.release })(std::ptr::from_ref(address).cast()) };
    }
}

/// Runs the body of one of our own threads, with its memory accesses hidden from the sanitizer.
pub(crate) fn unobserved<T>(work: impl FnOnce() -> T) -> T {
    let Some(hooks) = &*HOOKS else { return work() };
    // SAFETY: the calls come in a pair, and only read the name.
    unsafe {
        (hooks.ignore)(c"".as_ptr(), 0);
        let outcome = work();
        (hooks.heed)(c"".as_ptr(), 0);
        outcome
    }
}
