//! The MPIR interface, through which a parallel debugger asks a launcher for its job's processes.

use std::ffi::{CStr, c_char, c_int};

/// `MPIR_PROCDESC`.
#[repr(C)]
pub struct Process {
    host_name: *const c_char,
    executable_name: *const c_char,
    pid: c_int,
}

impl Process {
    pub fn new(host: &'static CStr, program: &'static CStr, pid: u32) -> Self {
        Self { host_name: host.as_ptr(), executable_name: program.as_ptr(), pid: pid as c_int }
    }
}

unsafe extern "C" {
    fn hawser_mpir_publish(table: *const Process, size: c_int);
}

/// Takes the processes in the order of their ranks. If a debugger has started us, it returns when that lets it.
pub fn publish(processes: Vec<Process>) {
    let table = processes.leak();
    // SAFETY: the table and its strings last for good, and only a debugger reads them.
    unsafe { hawser_mpir_publish(table.as_ptr(), table.len() as c_int) }
}
