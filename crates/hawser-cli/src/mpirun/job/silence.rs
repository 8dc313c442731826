//! Limits the two waits that no spare connection watches over: for a login, and for a daemon that only its login
//! reaches.

use std::time::{Duration, Instant};

use super::{GRACE, Job, Node};
use crate::control::ToDaemon;
use crate::control_link::SILENT_LOGIN;
use crate::poller::is_due;

/// Time is counted in these steps, so that time in which we were stopped does not count.
const STEP: Duration = Duration::from_secs(5);

pub struct Silence {
    next_step: Instant,
    /// For how long no further daemon has answered.
    waited: Duration,
}

impl Silence {
    pub fn new() -> Silence {
        Silence { next_step: Instant::now() + STEP, waited: Duration::ZERO }
    }

    pub fn note_login(&mut self) {
        *self = Silence::new();
    }
}

impl Job {
    pub(super) fn next_silence_check(&self) -> Option<Instant> {
        (!self.is_aborting).then_some(self.silence.next_step)
    }

    pub(super) fn check_silence(&mut self) {
        if !is_due(self.next_silence_check()) {
            return;
        }
        self.silence.next_step = Instant::now() + STEP;
        for (host, node) in self.nodes.iter_mut().enumerate().filter(|(_, node)| !node.done) {
            if let Some(session) = node.session().filter(|link| link.has_only_login() && link.is_delivered())
                && self.plan.is_remote(host)
            {
                session.send(&ToDaemon::Heartbeat);
            }
        }
        if self.placements.is_empty() && self.ending.is_none() {
            self.silence.waited += STEP;
            self.check_logins();
        }
    }

    fn check_logins(&mut self) {
        let is_silent = |node: &Node| node.is_awaited || node.link.is_some() && node.machine.is_none();
        let (hosts, agent) = (self.name_hosts(is_silent), self.plan.launch_method.name());
        let (waited, patience) = (self.silence.waited, self.plan.settings.patience);
        if waited >= SILENT_LOGIN + patience {
            let message = format!(
                "cannot start the daemon on {hosts}: {agent} has given no answer for {} s; HAWSER_PATIENCE sets that time",
                waited.as_secs()
            );
            self.fail(1, Some(message));
            self.end(None, GRACE);
        } else if waited == SILENT_LOGIN {
            self.printer.say(format!(
                "{agent} has yet to start the daemon on {hosts}. The job waits for up to {} s more (HAWSER_PATIENCE).",
                patience.as_secs_f64()
            ));
        }
    }
}
