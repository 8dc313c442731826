//! Leaves no process behind.
//!
//! A node runs a watchdog and its child, the daemon. Both adopt orphans, and whichever outlives the other
//! kills everything below it, so either can be sent `SIGKILL`.

use std::io;

use hawser_sys::process::descendants;
use rustix::io::Errno;
use rustix::process::{self, Pid, Signal, WaitOptions, getpid, wait};

/// The daemon gets this when its watchdog dies. Some remote shells also send it when their connection ends.
pub const WATCHDOG_DIED: Signal = Signal::HUP;

/// Returns the daemon's id in the watchdog and `None` in the daemon. [`WATCHDOG_DIED`] must be blocked.
pub fn split() -> io::Result<Option<Pid>> {
    // A signal to mpirun's process group must not take the watchdog and the daemon at one stroke. This
    // fails only for the leader of a group, which is then not in mpirun's.
    _ = process::setsid();
    process::set_child_subreaper(Some(getpid()))?;
    let daemon = hawser_sys::spawn::fork()?;
    if daemon.is_none() {
        process::set_child_subreaper(Some(getpid()))?;
        process::set_parent_process_death_signal(Some(WATCHDOG_DIED))?;
    }
    Ok(daemon)
}

/// The watchdog's main loop. Returns the daemon's exit status as a shell would give it.
pub fn supervise(daemon: Pid) -> io::Result<u8> {
    let (_, status) = process::waitpid(Some(daemon), WaitOptions::empty())?.ok_or(Errno::CHILD)?;
    kill_and_reap_all();
    Ok(status.exit_status().or(status.terminating_signal().map(|signal| 128 + signal)).unwrap_or(1) as u8)
}

pub fn signal(pid: u32, signal: Signal) {
    if let Some(pid) = Pid::from_raw(pid as i32) {
        // It may have ended meanwhile.
        _ = process::kill_process(pid, signal);
    }
}

pub fn signal_all(to_send: Signal) {
    for pid in descendants() {
        signal(pid, to_send);
    }
}

pub fn kill_and_reap_all() {
    loop {
        match wait(WaitOptions::NOHANG) {
            Ok(Some(_)) => {}
            // The children of those that we kill are reparented to us, and are killed in a later round.
            Ok(None) => {
                signal_all(Signal::KILL);
                _ = wait(WaitOptions::empty());
            }
            Err(_) => return,
        }
    }
}
