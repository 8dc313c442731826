//! Decides whether a rank's exit or a host's loss fails the job, and words the message.

use std::time::Duration;

use hawser_sys::signals::describe;
use rustix::process::Signal;

use crate::control::{Exit, Phase};
use crate::control_link::Outage;

pub const UNSWAPPED: &str = "the ranks run as one job on their own MPI, which Hawser cannot replace: \
                             it is linked statically, or under another name";

#[derive(Debug, PartialEq)]
pub struct Failure {
    pub status: i32,
    pub cause: String,
    /// Whether the other ranks must be stopped.
    pub ends_job: bool,
}

/// `None` if the exit is no failure. `fails_fast` is `HAWSER_FAIL_FAST`.
pub fn judge(exit: Exit, phase: Phase, fails_fast: bool) -> Option<Failure> {
    let unfinalized = if phase == Phase::Initialized { " without calling MPI_Finalize" } else { "" };
    let (status, cause) = match exit {
        Exit::Status(0) if phase != Phase::Initialized => return None,
        Exit::Signal(signal) if signal == Signal::KILL.as_raw() => (
            128 + signal,
            format!("killed by {}; if nobody sent it, the host may be out of memory", describe(signal)),
        ),
        Exit::Signal(signal) => (128 + signal, format!("killed by {}", describe(signal))),
        Exit::Status(status @ 129..160) => (
            status,
            format!(
                "exited with status {status}{unfinalized}, as a script does after {}",
                describe(status - 128)
            ),
        ),
        Exit::Status(status) => (status.max(1), format!("exited with status {status}{unfinalized}")),
        Exit::Unseen => (1, format!("its MPI program ended{unfinalized}, while the script around it ran on")),
    };
    // Nobody waits for a rank that has finalized, and the others may be writing their results.
    let ends_job = match phase {
        _ if matches!(exit, Exit::Signal(_)) => true,
        Phase::BeforeInit => fails_fast,
        Phase::Initialized => true,
        Phase::Finalized => false,
    };
    Some(Failure { status, cause, ends_job })
}

pub fn unreachable(host: &str, Outage { length, is_refused, routes }: &Outage) -> String {
    let seconds = length.as_secs_f64();
    let cause = match is_refused {
        true => {
            "It refuses connections: its daemon is gone, as after a restart of the host, or a firewall is in the way"
        }
        false => "The host may be down, or cut off",
    };
    let mut message = format!(
        "mpirun could not reach {host} for {seconds} s, which ends the job; HAWSER_PATIENCE sets that time. {cause}. It tried"
    );
    routes.iter().for_each(|route| message.extend(["\n        ", route]));
    message
}

pub fn silent(host: &str, patience: Duration) -> String {
    format!(
        "{host} answers mpirun on no route: it may be down, or cut off. The job waits for up to {} s (HAWSER_PATIENCE).",
        patience.as_secs_f64()
    )
}
