//! Tells a parallel debugger where the ranks are, through MPIR.
//!
//! A host's process ids come before its ranks' arrival at the first fence. So while a debugger holds `mpirun` at
//! `MPIR_Breakpoint`, every rank waits in `MPI_Init`.

use std::ffi::{CStr, CString};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use hawser_sys::mpir::{self, Process};

use super::Job;
use crate::control::App;
use crate::daemon::find_program;

fn for_good(text: &[u8]) -> &'static CStr {
    Box::leak(CString::new(text).unwrap_or_default().into_boxed_c_str())
}

impl Job {
    /// Takes the processes of one host, each with its rank.
    pub(super) fn note_processes(&mut self, processes: Vec<(u32, u32)>) {
        self.processes.extend(processes);
        if self.processes.len() != self.placements.len() {
            return;
        }
        let (plan, search_path) = (&self.plan, std::env::var_os("PATH").unwrap_or_default());
        let program = |app: &App| {
            let directory = Path::new(&plan.directory).join(app.directory.as_deref().unwrap_or_default());
            for_good(find_program(&app.program, &search_path, &directory).as_os_str().as_bytes())
        };
        let programs = Vec::from_iter(plan.options.parts.iter().map(|part| program(&part.app)));
        let hosts = Vec::from_iter(plan.map_request.names.iter().map(|name| for_good(name.as_bytes())));
        let mut processes = std::mem::take(&mut self.processes);
        processes.sort_unstable();
        let seats = self.placements.iter().zip(processes);
        mpir::publish(
            seats
                .map(|(seat, (_, pid))| Process::new(hosts[seat.host], programs[seat.app as usize], pid))
                .collect(),
        );
    }
}
