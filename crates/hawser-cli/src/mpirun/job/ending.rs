//! Ending a job: who is signalled, how long the rest are waited for, and what the user is told.

use std::time::{Duration, Instant};

use hawser_sys::signals::describe;
use rustix::process::Signal;

use super::{GRACE, Job, PATIENCE};
use crate::control::{Exit, Phase, ToDaemon};
use crate::mpirun::daemon_handle::DaemonHandle;
use crate::mpirun::verdict;
use crate::poller::is_due;

/// After Ctrl-C or the time limit, unless the user has set another.
const USUAL_GRACE: Duration = Duration::from_secs(3);
/// Once `SIGTERM` has killed a rank, the others may wait for it for ever. They get as long as Slurm gives.
const SURVIVORS_GRACE: Duration = Duration::from_secs(30);
/// `timeout` sends its signal twice. A repeat within this time is not a second Ctrl-C.
const ECHO: Duration = Duration::from_millis(100);
const TERMINATED: i32 = 128 + Signal::TERM.as_raw();
const MOST_HOSTS: usize = 8;
const NEW_LINE: &str = "\n        ";

impl Job {
    /// Sends `signal` to every process of the job, and has the survivors killed after `grace` at the latest.
    /// With none, the job has run its course, and the daemons wait for the last of its output.
    pub(super) fn end(&mut self, signal: Option<Signal>, grace: Duration) {
        let Some(signal) = signal else {
            self.broadcast(&ToDaemon::Drain);
            if self.ending.is_none() {
                self.await_daemons(grace);
            }
            return;
        };
        self.signal_once(signal);
        let kill_at = Instant::now() + grace;
        if self.kill_at.is_none_or(|earlier| kill_at < earlier) {
            self.kill_at = Some(kill_at);
            self.broadcast(&ToDaemon::End { grace });
            self.await_daemons(grace);
        }
    }

    fn signal_once(&mut self, signal: Signal) {
        if !std::mem::replace(&mut self.is_aborting, true) {
            self.broadcast(&ToDaemon::SignalAll(signal.as_raw()));
        }
    }

    fn await_daemons(&mut self, grace: Duration) {
        self.ending = Some(grace + PATIENCE);
        for node in &mut self.nodes {
            (node.deadline, node.is_awaited) = (Some(Instant::now() + grace + PATIENCE), false);
            // A login can take minutes to give up by itself.
            node.link.iter_mut().filter(|_| node.machine.is_none()).for_each(DaemonHandle::kill_agent);
        }
    }

    pub(super) fn grace(&self) -> Duration {
        self.plan.settings.grace.unwrap_or(USUAL_GRACE)
    }

    /// For the rest of a job that has lost a rank or a host.
    pub(super) fn grace_after_loss(&self) -> Duration {
        if self.is_saving { self.plan.settings.grace.unwrap_or(SURVIVORS_GRACE) } else { GRACE }
    }

    /// Waits for the ranks' checkpoint without limit: whoever sent `SIGTERM` will send `SIGKILL` when time is up.
    fn let_ranks_save(&mut self) {
        if self.is_aborting {
            return;
        }
        self.is_saving = true;
        if self.plan.settings.grace.is_some() || self.placements.is_empty() {
            return self.end(Some(Signal::TERM), self.grace());
        }
        self.signal_once(Signal::TERM);
        self.await_daemons(SURVIVORS_GRACE);
    }

    /// For a signal to `mpirun` that ends the job.
    pub(super) fn interrupt(&mut self, signal: Signal) {
        self.losses.is_final = true;
        // A second Ctrl-C does not wait.
        if signal == Signal::INT && is_due(self.impatient_from) {
            self.leave_at.get_or_insert(Instant::now() + PATIENCE);
            self.is_saving = false;
            return self.end(Some(signal), Duration::ZERO);
        }
        self.impatient_from.get_or_insert(Instant::now() + ECHO);
        let message = format!("mpirun got {}, and ended the job", describe(signal.as_raw()));
        self.fail(128 + signal.as_raw(), Some(message));
        if signal == Signal::TERM && (self.is_saving || !self.is_aborting) {
            return self.let_ranks_save();
        }
        // A batch system follows its SIGTERM with SIGHUP when it revokes an allocation.
        if signal != Signal::HUP || !self.is_saving {
            self.end(Some(signal), self.grace());
            self.is_saving = false;
            self.leave_at.get_or_insert(Instant::now() + self.grace() + PATIENCE);
        }
    }

    /// After `SIGTERM` we wait for the ranks, but not for a reader that has stopped.
    pub(super) fn check_reader(&mut self) {
        if self.is_saving && self.unprinted_bytes > 0 && self.kvs.ended() == self.placements.len() {
            self.leave_at.get_or_insert(Instant::now() + USUAL_GRACE + PATIENCE);
        }
    }

    pub(super) fn hear_of_term(&mut self, host: usize, rank: Option<u32>) {
        let (name, hint) = (&self.plan.map_request.names[host], self.sender_of_term());
        self.losses.is_final |= rank.is_none();
        let who = rank.map_or("the daemon".into(), |rank| format!("the script of rank {rank}"));
        self.fail(TERMINATED, Some(format!("{who} on {name} got SIGTERM{hint}, which ends the job")));
        self.let_ranks_save();
    }

    fn sender_of_term(&self) -> &'static str {
        if self.plan.is_under_slurm { ", as Slurm sends for scancel or its time limit" } else { "" }
    }

    pub(super) fn judge(&mut self, rank: u32, exit: Exit, phase: Phase) {
        let mut failure = verdict::judge(exit, phase, self.plan.settings.fails_fast);
        let is_survived = phase != Phase::BeforeInit && self.may_survive();
        if let Some(death) = failure.take_if(|failure| failure.ends_job && is_survived) {
            self.tell_of_death(rank, death.status, &death.cause);
            self.announce_deaths(vec![rank]);
        }
        if let Some(failure) = failure {
            if self.failure.is_none() && exit == Exit::Signal(Signal::KILL.as_raw()) {
                self.losses.killed_on = Some(self.placements[rank as usize].host);
            }
            // A batch system may signal a rank before its daemon.
            let is_terminated = exit == Exit::Signal(Signal::TERM.as_raw());
            let hint = if failure.status == TERMINATED { self.sender_of_term() } else { "" };
            self.blame(rank, failure.status, &(failure.cause + hint));
            // No rank waits for one that is outside MPI.
            let is_harmless = self.is_saving && phase != Phase::Initialized;
            self.is_saving |= is_terminated && !self.is_aborting;
            if failure.ends_job && !is_harmless {
                self.end(Some(Signal::TERM), self.grace_after_loss());
            }
        }
        self.note_ended([rank]);
    }

    pub(super) fn note_ended(&mut self, ranks: impl IntoIterator<Item = u32>) {
        ranks.into_iter().for_each(|rank| self.kvs.end(rank));
        self.check_fence();
        if self.kvs.ended() == self.placements.len() {
            self.end(None, GRACE);
        }
    }

    /// The cause of a failure, and what had to be killed.
    pub(super) fn final_message(&mut self) -> Option<String> {
        self.killed.sort();
        let name =
            |(host, names): &(usize, String)| format!("on {}: {names}", self.plan.map_request.names[*host]);
        let mut killed = Vec::from_iter(self.killed.iter().take(MOST_HOSTS).map(name));
        killed.extend(
            (self.killed.len() > MOST_HOSTS)
                .then(|| format!("on {} more hosts", self.killed.len() - MOST_HOSTS)),
        );
        let Some((_, message)) = &mut self.failure else {
            let killed = (!killed.is_empty()).then(|| killed.join("; "))?;
            return Some(format!("killed what the ranks left running {killed}"));
        };
        let killed = killed.iter().map(|place| format!("Still running, and so killed, {place}."));
        let failure_notes = self.failure_notes.iter().map(|text| text.trim_end().to_owned());
        Some(Vec::from_iter([message.take()?].into_iter().chain(killed).chain(failure_notes)).join(NEW_LINE))
    }
}
