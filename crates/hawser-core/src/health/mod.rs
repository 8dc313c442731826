//! Telling the user what is wrong with a job. Nothing here moves the program's data.
//!
//! - `monitor` is a thread in each rank. It answers queries that come out of band, and runs the periodic checks:
//!   `heartbeat` finds a dead rank where the launcher does not, `connected_jobs` finds a connected job that has
//!   ended, and `deadlock` proves a deadlock from two hang reports.
//! - `death_watch` takes the place of `heartbeat` in a job with fault tolerance.
//! - `hang_report` collects what every rank is doing. [`calls`] records the current MPI call for it,
//!   and `waits` puts what a thread waits for into words. `sampler` adds where the rank's time goes.
//! - `crash` is the handler of fatal signals.
//! - `events` aggregates link faults, so that rank 0 prints each once. `link_changes` passes them to `MPI_T` tools,
//!   and `event_log` to the site.
//! - `final_report` is what `HAWSER_REPORT` prints at `MPI_Finalize`.

pub mod calls;
mod connected_jobs;
mod crash;
mod deadlock;
mod death_watch;
mod event_log;
mod events;
pub(crate) mod final_report;
mod hang_report;
mod heartbeat;
mod link_changes;
mod monitor;
mod sampler;
mod waits;

pub(crate) use connected_jobs::note_other_job;
pub(crate) use event_log::EventLog;
pub(crate) use events::EventAggregator;
pub use link_changes::{LinkChange, subscribe_to_link_changes};
pub(crate) use monitor::{Monitor, claim_error_report, get_to_know_next_hosts};
