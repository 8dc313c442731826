//! Threads of our own inside the application's process.

use std::io;
use std::mem::MaybeUninit;

pub use crate::pthread::JoinHandle;
use crate::pthread::spawn;
use crate::sanitizer::unobserved;

/// Enough for the most deeply nested datatype.
const STACK_BYTES: usize = 3 << 20;
const SMALL_STACK_BYTES: usize = 256 << 10;

/// Starts a thread with every signal blocked, so that the application's signals go to its own threads.
pub fn spawn_without_signals(name: &str, work: impl FnOnce() + Send + 'static) -> io::Result<JoinHandle<()>> {
    without_signals(|| spawn(name, STACK_BYTES, || unobserved(work)))
}

/// The same, for work that touches no datatype and calls nothing of the program's.
pub fn spawn_small(name: &str, work: impl FnOnce() + Send + 'static) -> io::Result<JoinHandle<()>> {
    without_signals(|| spawn(name, SMALL_STACK_BYTES, || unobserved(work)))
}

/// Starting a thread calls `malloc`, unless glibc has the stack of one that has ended. This leaves it a few, for
/// those that our own threads start now and then.
pub fn keep_spare_stacks() {
    const SPARE_STACKS: usize = 5;
    // glibc keeps only 40 MiB of them.
    if crate::pthread::reserved_bytes() < STACK_BYTES {
        let threads = [(); SPARE_STACKS].map(|()| spawn_without_signals("hawser-spare", || ()));
        threads.into_iter().flatten().for_each(|thread| drop(thread.join()));
    }
}

/// Any thread that `work` starts inherits a mask that blocks every signal but its own faults.
fn without_signals<T>(work: impl FnOnce() -> T) -> T {
    let (mut all, mut before) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    // SAFETY: each set is filled by the call before the one that reads it.
    unsafe {
        libc::sigfillset(all.as_mut_ptr());
        for fault in crate::crash::FAULTS {
            libc::sigdelset(all.as_mut_ptr(), fault.as_raw());
        }
        libc::pthread_sigmask(libc::SIG_SETMASK, all.as_ptr(), before.as_mut_ptr());
        let outcome = work();
        libc::pthread_sigmask(libc::SIG_SETMASK, before.as_ptr(), std::ptr::null_mut());
        outcome
    }
}

/// Runs `work` on a thread of ours. Any thread that it starts inherits the name, and so counts as ours too.
pub(crate) fn run_aside<T: Send + 'static>(
    name: &str,
    work: impl FnOnce() -> T + Send + 'static,
) -> io::Result<T> {
    Ok(without_signals(|| spawn(name, STACK_BYTES, work))?.join().expect("a panic ends the job"))
}

/// How many CPUs this process's control group lets it use, whatever it is bound to.
pub fn cpus_of_group() -> usize {
    let count = || {
        _ = rustix::thread::sched_setaffinity(None, &crate::spawn::every_cpu());
        std::thread::available_parallelism()
    };
    run_aside("hawser-cpus", count).flatten().map_or(1, usize::from)
}

#[cfg(test)]
mod tests {
    use std::sync::{Arc, Barrier};

    #[test]
    fn a_thread_has_its_name_as_soon_as_it_has_been_started() {
        let name_of = |id| std::fs::read_to_string(format!("/proc/self/task/{id}/comm")).unwrap_or_default();
        for name in (0..100).map(|number| format!("hawser-t{number}")) {
            let barrier = Arc::new(Barrier::new(2));
            let theirs = Arc::clone(&barrier);
            let thread = super::spawn_small(&name, move || _ = theirs.wait()).unwrap();
            assert!(
                crate::directory::numbered_entries("/proc/self/task").any(|id| name_of(id).trim() == name)
            );
            barrier.wait();
            thread.join().unwrap();
        }
    }
}
