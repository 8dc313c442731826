//! Threads straight from the C library.
//!
//! Those of Rust's standard library call `malloc` as they start, which costs the program an arena (see
//! [`crate::heap`]). So can any thread-local variable, such as that of a blocking `mpsc` receiver, so our threads use none.

use std::ffi::{CString, c_void};
use std::io;
use std::mem::MaybeUninit;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, LazyLock, Mutex, MutexGuard, PoisonError};

type Work = Box<dyn FnOnce() + Send>;

struct Outcome<T>(Mutex<Option<std::thread::Result<T>>>);

impl<T> Outcome<T> {
    fn lock(&self) -> MutexGuard<'_, Option<std::thread::Result<T>>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Dropping it lets the thread run on.
pub struct JoinHandle<T> {
    thread: Option<libc::pthread_t>,
    outcome: Arc<Outcome<T>>,
}

impl<T> JoinHandle<T> {
    pub fn is_finished(&self) -> bool {
        self.outcome.lock().is_some()
    }

    /// Fails if the thread has panicked.
    pub fn join(mut self) -> std::thread::Result<T> {
        if let Some(thread) = self.thread.take() {
            // SAFETY: the thread has been neither joined nor detached.
            unsafe { libc::pthread_join(thread, std::ptr::null_mut()) };
        }
        self.outcome.lock().take().unwrap_or_else(|| Err(Box::new("the thread did not finish")))
    }
}

impl<T> Drop for JoinHandle<T> {
    fn drop(&mut self) {
        // SAFETY: the thread has been neither joined nor detached.
        self.thread.take().into_iter().for_each(|thread| _ = unsafe { libc::pthread_detach(thread) });
    }
}

/// What glibc takes from each stack, above all for the program's thread-local data, which can be very large.
static RESERVED_BYTES: LazyLock<usize> = LazyLock::new(|| {
    type Minimum = unsafe extern "C" fn(*const libc::pthread_attr_t) -> usize;
    let mut attributes = MaybeUninit::uninit();
    // SAFETY: glibc's function has this signature, and only reads the attributes.
    unsafe {
        let found = libc::dlsym(libc::RTLD_DEFAULT, c"__pthread_get_minstack".as_ptr());
        libc::pthread_attr_init(attributes.as_mut_ptr());
        std::mem::transmute::<*mut c_void, Option<Minimum>>(found)
            .map_or(0, |minimum| minimum(attributes.as_ptr()))
    }
});

pub(crate) fn reserved_bytes() -> usize {
    *RESERVED_BYTES
}

extern "C" fn begin(work: *mut c_void) -> *mut c_void {
    crate::heap::keep_apart();
    // SAFETY: `spawn` has handed the box to this thread.
    let work = unsafe { Box::from_raw(work.cast::<Work>()) };
    work();
    std::ptr::null_mut()
}

/// `work` has all of `stack_bytes` to itself.
pub(crate) fn spawn<T: Send + 'static>(
    name: &str,
    stack_bytes: usize,
    work: impl FnOnce() -> T + Send + 'static,
) -> io::Result<JoinHandle<T>> {
    let (name, outcome) = (CString::new(name)?, Arc::new(Outcome(Mutex::new(None))));
    let (own, own_name) = (Arc::clone(&outcome), name.clone());
    let work: *mut Work = Box::into_raw(Box::new(Box::new(move || {
        _ = rustix::thread::set_name(&own_name);
        let result = catch_unwind(AssertUnwindSafe(work));
        *own.lock() = Some(result);
    })));
    let (mut attributes, mut thread) = (MaybeUninit::uninit(), 0);
    // SAFETY: the attributes are initialised first, and the box has one owner whether or not the thread starts.
    unsafe {
        libc::pthread_attr_init(attributes.as_mut_ptr());
        libc::pthread_attr_setstacksize(attributes.as_mut_ptr(), stack_bytes + *RESERVED_BYTES);
        let error = libc::pthread_create(&mut thread, attributes.as_ptr(), begin, work.cast());
        libc::pthread_attr_destroy(attributes.as_mut_ptr());
        if error != 0 {
            drop(Box::from_raw(work));
            return Err(io::Error::from_raw_os_error(error));
        }
        // It may not run for a while, and under the name that it has inherited it would count as the program's.
        libc::pthread_setname_np(thread, name.as_ptr());
    }
    Ok(JoinHandle { thread: Some(thread), outcome })
}
