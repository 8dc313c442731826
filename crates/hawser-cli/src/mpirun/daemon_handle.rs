//! `mpirun`'s handle on one daemon: the agent that started it, and the control link to it.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use super::agent::{Agent, Started};
use crate::control::{self, ToMpirun};
use crate::control_link::{Connection, ControlLink, LinkEvent, Loss};
use crate::framed::Framed;
use crate::poller::Poller;

/// How long a daemon has to call back, if its agent has left it in the background.
const LONGEST_WAIT: Duration = Duration::from_secs(30);

/// Progress in reading the greeting and the version of a daemon or a relay.
#[derive(Default)]
pub struct Login {
    greeted: bool,
    checked: bool,
}

impl Login {
    pub fn is_complete(&mut self, wire: &mut Framed, stderr_tail: &mut Vec<u8>) -> Result<bool> {
        if !self.greeted && wire.skip_past(control::GREETING) {
            self.greeted = true;
            // Anything so far was a login banner, which would not explain a later failure.
            stderr_tail.clear();
        }
        if self.greeted
            && !self.checked
            && let Some(theirs) = wire.take::<String>()?
        {
            let ours = control::protocol_version();
            ensure!(
                theirs == ours,
                "it has Hawser {theirs} and this host has {ours}; install the same on both"
            );
            self.checked = true;
        }
        Ok(self.checked)
    }
}

pub struct DaemonHandle {
    /// On this host, the daemon's watchdog. A daemon in a step has none of its own.
    agent: Option<Agent>,
    /// One of these two is present, once there is a connection.
    login: Option<(Login, Framed)>,
    session: Option<ControlLink>,
    is_agent_killed: bool,
    /// For a daemon that calls back, the agent's output, which is only drained.
    agent_output: Option<Framed>,
    /// Present while such a daemon has yet to call.
    call_due: Option<Instant>,
}

impl DaemonHandle {
    pub fn new((agent, talk): Started) -> Result<DaemonHandle> {
        let wire = Framed::new(talk.into(), None, control::MAX_MESSAGE_BYTES)?;
        Ok(DaemonHandle {
            agent: Some(agent),
            login: Some((Login::default(), wire)),
            session: None,
            is_agent_killed: false,
            agent_output: None,
            call_due: None,
        })
    }

    pub fn awaiting_call(started: Started) -> Result<DaemonHandle> {
        let mut link = DaemonHandle::new(started)?;
        link.agent_output = link.login.take().map(|(_, wire)| wire);
        Ok(DaemonHandle { call_due: Some(Instant::now() + LONGEST_WAIT), ..link })
    }

    /// Takes a connection that the daemon has made.
    pub fn answer(&mut self, connection: Connection) {
        match &mut self.session {
            Some(session) => session.adopt(connection),
            None if self.call_due.take().is_some() => {
                self.session = Some(ControlLink::new(connection.wire, connection.name))
            }
            None => {}
        }
    }

    /// Whether the agent behaves as one that starts the daemon, but does not carry its input and output.
    pub fn is_unheard(&mut self) -> bool {
        let (is_open, is_greeted) = (self.is_open(), self.session.is_some());
        let Some(agent) = self.agent.as_mut().filter(|_| self.agent_output.is_none()) else { return false };
        match agent.exit_status() {
            Some(status) => status.code() == Some(control::UNHEARD.into()) || status.success() && !is_greeted,
            None => !is_open,
        }
    }

    pub fn called_back(connection: Connection) -> DaemonHandle {
        DaemonHandle {
            agent: None,
            login: None,
            session: Some(ControlLink::new(connection.wire, connection.name)),
            is_agent_killed: false,
            agent_output: None,
            call_due: None,
        }
    }

    /// The label is given `None` for what the agent itself has to say.
    pub fn watch<'fd, Label: Copy>(
        &'fd self,
        poller: &mut Poller<'fd, Label>,
        label: impl Fn(Option<LinkEvent>) -> Label,
    ) {
        self.login.iter().for_each(|(_, wire)| wire.watch(poller, label(None)));
        self.agent_output.iter().for_each(|wire| wire.watch(poller, label(None)));
        poller.until(self.call_due.filter(|due| *due > Instant::now()));
        self.agent.iter().filter_map(Agent::errors).for_each(|errors| poller.readable(errors, label(None)));
        self.session.iter().for_each(|session| session.watch(poller, |part| label(Some(part))));
    }

    /// Present once the daemon has spoken.
    pub fn session(&mut self) -> Option<&mut ControlLink> {
        self.session.as_mut()
    }

    pub fn attend(&mut self, part: Option<LinkEvent>) -> Result<()> {
        if let (Some(session), Some(part)) = (&mut self.session, part) {
            session.attend(part);
        } else if let Some(agent) = &mut self.agent {
            agent.listen();
            if let Some(agent_output) = self.agent_output.as_mut().filter(|wire| wire.is_open()) {
                agent_output.fill();
                agent_output.skip_past(control::GREETING);
            }
            let Some((login, wire)) = &mut self.login else { return Ok(()) };
            wire.fill();
            if login.is_complete(wire, &mut agent.stderr_tail)? {
                wire.send(&());
                self.session = self.login.take().map(|(_, wire)| ControlLink::new(wire, agent.name.clone()));
            }
        }
        Ok(())
    }

    /// Meets the control link's deadlines, and returns the messages that have come since the last call.
    pub fn receive(&mut self) -> Result<Vec<ToMpirun>> {
        let Some(session) = &mut self.session else { return Ok(Vec::new()) };
        session.meet_deadlines();
        Ok(std::iter::from_fn(|| session.take().transpose()).collect::<Result<_, _>>()?)
    }

    pub fn is_open(&self) -> bool {
        self.login.as_ref().map_or(self.loss().is_none(), |(_, wire)| wire.is_open())
    }

    pub fn loss(&self) -> Option<&Loss> {
        self.session.as_ref()?.loss()
    }

    /// Whether the daemon and its agent have nothing more to tell. `done` is whether the daemon has sent `Done`.
    pub fn is_over(&mut self, done: bool) -> bool {
        let exited = self.has_exited();
        match &self.session {
            // A killed agent has not waited for its daemon, which is gone only once the login closes.
            Some(session) if done && self.is_agent_killed => exited && !session.has_login(),
            // The login has carried the daemon's last message, so the agent is about to exit, however slowly.
            Some(session) if done && session.is_on_login() => exited,
            // An agent that has missed the daemon's end is on a dead network.
            Some(session) => session.loss().is_some() && (exited || session.has_login()),
            None => exited && !self.is_open(),
        }
    }

    pub fn kill_agent(&mut self) {
        self.is_agent_killed = true;
        self.agent.iter_mut().for_each(Agent::kill);
    }

    pub fn has_exited(&mut self) -> bool {
        match &mut self.agent {
            Some(agent) => {
                let may_call = !self.is_agent_killed && self.call_due.is_some_and(|due| Instant::now() < due);
                agent.exit_status().is_some_and(|status| !(status.success() && may_call))
            }
            None => self.session.as_ref().is_none_or(|session| !session.has_login()),
        }
    }

    /// Why the link has closed, as far as the agent tells.
    pub fn explain(&mut self) -> String {
        let exited = self.has_exited();
        let agent_knows = self
            .session
            .as_ref()
            .is_none_or(|session| session.is_on_login() && (exited || !session.has_login()));
        self.agent.as_mut().filter(|_| agent_knows).map_or("its process has ended".into(), Agent::explain)
    }
}
