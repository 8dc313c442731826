//! This process, its host and its relatives.

use std::fs;

pub fn host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

/// Writes out what the application has buffered in C's `FILE` streams.
pub fn flush_c_streams() {
    // SAFETY: a null stream means all of them, and libc locks each.
    unsafe { libc::fflush(std::ptr::null_mut()) };
}

/// Exits without running exit handlers, which could call back into MPI.
pub fn exit_at_once(status: u8) -> ! {
    // SAFETY: `_exit` has no preconditions.
    unsafe { libc::_exit(status.into()) }
}

/// A process as `/proc` shows it.
pub struct Process {
    pub pid: u32,
    pub parent: u32,
    pub name: String,
}

impl Process {
    fn read(pid: u32) -> Option<Process> {
        let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
        let stat = String::from_utf8_lossy(&stat);
        // The name may itself hold spaces and brackets.
        let (name, rest) = stat.split_once('(')?.1.rsplit_once(')')?;
        Some(Process { pid, parent: rest.split_whitespace().nth(1)?.parse().ok()?, name: name.into() })
    }
}

/// The process `pid`, its parent, and so on upwards.
pub fn lineage(pid: u32) -> impl Iterator<Item = Process> {
    std::iter::successors(Process::read(pid), |process| Process::read(process.parent))
}
