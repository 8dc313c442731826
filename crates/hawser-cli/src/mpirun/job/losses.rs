//! Hosts that are lost from a job which outlives them, by a restart or by fault tolerance.
//!
//! Nothing goes on without a host until its ranks are sure to have ended. The daemon of a host that is only cut off
//! kills them once it has been without us for `HAWSER_PATIENCE`, so we wait a little longer than that.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use rustix::process::Signal;

use super::{GRACE, Job};
use crate::control_link::{Loss, SILENT_LOGIN};
use crate::mpirun::daemon_handle::DaemonHandle;
use crate::poller::is_due;

/// For the kernel to end the processes of a daemon that has died.
const KILLING: Duration = Duration::from_millis(100);
/// The two ends of a control link notice an outage up to a keepalive, a timeout and a dial apart.
const MARGIN: Duration = Duration::from_secs(10);

/// A host whose ranks may still be running.
struct Fencing {
    host: usize,
    until: Instant,
    cause: String,
}

#[derive(Default)]
pub struct Losses {
    pub hosts: BTreeSet<usize>,
    fencing: Vec<Fencing>,
    /// The loss for which the job is being ended, to be started again.
    pub restart_cause: Option<String>,
    /// The first failure was a `SIGKILL` on this host. If its daemon follows, that was the host going down.
    pub killed_on: Option<usize>,
    /// The user or a limit has ended the job.
    pub is_final: bool,
}

impl Job {
    /// Whether the job is ending only to be started again.
    pub(super) fn is_restarting(&self) -> bool {
        self.losses.restart_cause.is_some() && !self.losses.is_final
    }

    /// When the next lost host is sure to run no rank, if that is waited for.
    pub(super) fn next_fencing(&self) -> Option<Instant> {
        let is_needed = self.is_restarting() || !self.is_aborting;
        self.losses.fencing.iter().map(|fencing| fencing.until).min().filter(|_| is_needed)
    }

    /// Takes the loss of a host in hand, or returns false if it ends the job for good.
    pub(super) fn outlive_host(&mut self, host: usize, reason: &str) -> bool {
        // We end the logins that are under way when a start is given up. One may have answered meanwhile.
        if self.ending.is_some() && (self.placements.is_empty() || self.nodes[host].machine.is_none()) {
            return false;
        }
        let name = &self.plan.map_request.names[host];
        let cause = format!("lost {name} ({})", reason.lines().next().unwrap_or_default());
        let (has_begun, has_ranks) =
            (!self.placements.is_empty(), self.placements.iter().any(|seat| seat.host == host));
        let is_cause = match self.failure {
            // A spare may turn out to be down too.
            None if !has_begun => self.plan.restarts_done > 0,
            None => self.kvs.ended() < self.placements.len(),
            Some(_) => self.losses.restart_cause.is_some() || self.losses.killed_on == Some(host),
        };
        let restarts = is_cause && self.plan.has_restart_left() && !self.losses.is_final;
        let goes_on = has_begun && self.may_survive();
        if !restarts && !goes_on {
            return false;
        }
        let until = Instant::now() + self.time_to_fence(host);
        self.nodes[host].link = None;
        self.losses.hosts.insert(host);
        self.input.taken(host, false);
        self.answer_questions_about(host);
        if has_ranks {
            self.losses.fencing.push(Fencing { host, until, cause: cause.clone() });
        }
        if restarts && (has_ranks || !has_begun) {
            self.fail(1, None);
            self.losses.restart_cause.get_or_insert(cause);
            self.end(Some(Signal::TERM), GRACE);
        }
        true
    }

    fn time_to_fence(&mut self, host: usize) -> Duration {
        let patience = self.plan.settings.patience;
        let session = self.nodes[host].link.as_mut().and_then(DaemonHandle::session);
        match session.filter(|_| self.plan.is_remote(host)).filter(|link| !link.has_died()) {
            None => KILLING,
            Some(link) if matches!(link.loss(), Some(Loss::Unreachable(_))) => MARGIN,
            Some(link) if link.has_only_login() => SILENT_LOGIN + patience + MARGIN,
            Some(_) => patience + MARGIN,
        }
    }

    pub(super) fn check_fencing(&mut self) {
        let fenced = self.losses.fencing.extract_if(.., |fencing| is_due(Some(fencing.until)));
        for Fencing { host, cause, .. } in Vec::from_iter(fenced) {
            if !self.is_aborting {
                self.survive_host(host, &cause);
            }
        }
    }

    /// For a job that has ended. If it is to start again, changes the plan and returns what to tell the user.
    pub(super) fn plan_restart(&mut self) -> Option<String> {
        let cause = self.losses.restart_cause.clone()?;
        self.failure = Some((self.failure.as_ref()?.0, Some(format!("{cause}, which ends the job"))));
        if self.losses.is_final {
            return None;
        }
        let machines = Vec::from_iter(self.nodes.iter().map(|node| node.machine.clone()));
        match self.plan.restart_without(&self.losses.hosts, &self.placements, &machines) {
            Ok(outlook) => Some(format!("{cause}; {outlook}")),
            Err(error) => {
                self.failure = Some((1, Some(format!("{cause}, and cannot start the job again: {error:#}"))));
                None
            }
        }
    }
}
