//! What the diagnostic commands share.
//!
//! `hawser explain`, `doctor` and `perf` each produce a [`Report`]: a list of [`Finding`]s, printed as text or JSON,
//! which gives an exit [`Status`]. [`verdict`] puts measured bandwidth and latency into words, and [`printable`] makes
//! foreign text safe for a terminal. [`events`] ranks ports and hosts by their faults, and [`profile`] says why a
//! job was slow.
//!
//! [`LogReader`] finds failures in the output of any MPI, launcher or fabric tool. Its rules are the files in `table/`:
//!
//! | term | meaning |
//! |---|---|
//! | kind | A type of failure, with a stable id, causes and a next step |
//! | clue | A fact that is no failure by itself, such as a port's state |
//! | sign | A phrase that shows a kind or a clue |
//! | echo | A failure that follows from an earlier one, and is listed under it |

#![forbid(unsafe_code)]

pub mod events;
mod finding;
mod log;
pub mod profile;
mod table;
mod terminal;
pub mod verdict;

pub use finding::{Finding, Report, Severity, Status};
pub use log::{LogReader, kinds};
pub use terminal::printable;
