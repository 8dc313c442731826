//! Asking a batch system's own command.

use std::process::{Command, Stdio};

/// What it prints, whatever its exit status. `None` if it cannot be run.
pub fn output_of(program: &str, arguments: &[&str]) -> Option<Vec<u8>> {
    let mut command = Command::new(program);
    command.args(arguments).stdin(Stdio::null());
    hawser_sys::spawn::reset_signals(&mut command, &[]);
    Some(command.output().ok()?.stdout)
}
