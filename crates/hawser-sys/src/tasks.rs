//! The program's own threads, as `/proc/self/task` shows them.

use std::ffi::c_void;
use std::fs;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use crate::directory::numbered_entries;
use crate::proc_stat::Stat;

/// Starts the name of each thread of ours.
const OUR_PREFIX: &str = "hawser-";
const LOOK_GAP: Duration = Duration::from_millis(500);

/// A thread of this process.
pub type Task = Stat;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Occupation {
    /// Only another thread or a signal can wake it.
    Parked,
    /// It waits for a time to pass, or for input.
    Dozing,
    /// It computes, or waits for a disk or a child process.
    Busy,
}

impl Task {
    /// For a thread of this process.
    pub fn occupation(&self) -> Occupation {
        let call = fs::read_to_string(format!("/proc/self/task/{}/syscall", self.id)).unwrap_or_default();
        let words = Vec::from_iter(call.split(' '));
        let number = |index: usize| i32::from_str_radix(words.get(index)?.trim_start_matches("0x"), 16).ok();
        match words[0].parse() {
            _ if self.state != 'S' => Occupation::Busy,
            Ok(libc::SYS_wait4 | libc::SYS_waitid) => Occupation::Busy,
            // The operation is the second argument, and the time limit the fourth.
            Ok(libc::SYS_futex)
                if number(2).is_some_and(|operation| operation & libc::FUTEX_PRIVATE_FLAG != 0)
                    && number(4) == Some(0) =>
            {
                Occupation::Parked
            }
            _ => Occupation::Dozing,
        }
    }
}

/// The program's live threads, and how many others there are.
fn census() -> (Vec<Task>, usize) {
    let main = Task::read("self").map(|main| main.name);
    // The program's threads start with its own name, whatever that is.
    let is_ours = |task: &Task| task.name.starts_with(OUR_PREFIX) && Some(&task.name) != main.as_ref();
    let all = numbered_entries("/proc/self/task").filter_map(|id| Task::read(format_args!("self/task/{id}")));
    let (others, programs): (Vec<_>, _) = all.partition(|task| is_ours(task) || task.state == 'Z');
    (programs, others.len())
}

/// Goes by the calling thread's name, and allocates nothing.
pub fn is_this_one_ours() -> bool {
    let mut name = [0u8; 16];
    // SAFETY: the call writes at most 16 bytes.
    unsafe { libc::prctl(libc::PR_GET_NAME, name.as_mut_ptr()) };
    name.starts_with(OUR_PREFIX.as_bytes())
}

pub fn of_program() -> Vec<Task> {
    census().0
}

/// Makes the process exit once the program's last thread has, as after `pthread_exit` in `main`. Our threads would
/// otherwise keep it alive. This costs nothing until the calling thread ends.
pub fn exit_with_last_thread() {
    static PROCESS: AtomicU32 = AtomicU32::new(0);
    extern "C" fn on_thread_end(_: *mut c_void) {
        // Relaxed: it only tells a forked child, which has no thread of ours, from its parent.
        if PROCESS.load(Ordering::Relaxed) == std::process::id() {
            _ = crate::thread::spawn_without_signals("hawser-last", await_last_thread);
        }
    }
    PROCESS.store(std::process::id(), Ordering::Relaxed);
    let mut key = 0;
    // SAFETY: the key is used only if it was made, its value is never read, and our libraries are never unloaded.
    unsafe {
        if libc::pthread_key_create(&mut key, Some(on_thread_end)) == 0 {
            libc::pthread_setspecific(key, std::ptr::dangling());
        }
    }
}

fn await_last_thread() {
    let main = || Task::read("self").filter(|main| main.state == 'Z');
    // A listing can miss threads that come and go, but the kernel's count cannot.
    let is_over = || {
        let (programs, others) = census();
        programs.is_empty() && main().is_some_and(|main| main.threads_in_process == others)
    };
    while !(main().is_some() && is_over() && is_over()) {
        std::thread::sleep(LOOK_GAP);
    }
    // SAFETY: it is what the C library does for the last thread, and no thread of the program is left to race with it.
    unsafe { libc::exit(0) }
}
