//! `mpirun`'s hold on one daemon: the command that started it, and the session that begins on its streams.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use super::agent::{Agent, Started};
use crate::control::{self, Up};
use crate::framed::Framed;
use crate::poller::Poller;
use crate::session::{Introduced, Loss, Part, Session};

/// How long a daemon has to call back, if its agent has left it in the background.
const LONGEST_WAIT: Duration = Duration::from_secs(30);

/// How far a daemon or a relay is with showing its version.
#[derive(Default)]
pub struct Login {
    greeted: bool,
    checked: bool,
}

impl Login {
    pub fn is_complete(&mut self, wire: &mut Framed, complaint: &mut Vec<u8>) -> Result<bool> {
        if !self.greeted && wire.skip_past(control::GREETING) {
            self.greeted = true;
            // What came so far was the login's chatter, and explains no later failure.
            complaint.clear();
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

pub struct Link {
    /// On this host, the daemon's keeper. A daemon in a step has none of its own.
    agent: Option<Agent>,
    /// One of these two is present, once there is a connection.
    login: Option<(Login, Framed)>,
    session: Option<Session>,
    is_agent_killed: bool,
    /// For a daemon that calls back, the agent's output, which is only drained.
    chatter: Option<Framed>,
    /// Present while such a daemon has yet to call.
    call_due: Option<Instant>,
}

impl Link {
    pub fn new((agent, talk): Started) -> Result<Link> {
        let wire = Framed::new(talk.into(), None, control::MAX_MESSAGE_BYTES)?;
        Ok(Link {
            agent: Some(agent),
            login: Some((Login::default(), wire)),
            session: None,
            is_agent_killed: false,
            chatter: None,
            call_due: None,
        })
    }

    pub fn awaiting_call(started: Started) -> Result<Link> {
        let mut link = Link::new(started)?;
        link.chatter = link.login.take().map(|(_, wire)| wire);
        Ok(Link { call_due: Some(Instant::now() + LONGEST_WAIT), ..link })
    }

    /// Takes a connection that the daemon has made.
    pub fn answer(&mut self, connection: Introduced) {
        match &mut self.session {
            Some(session) => session.adopt(connection),
            None if self.call_due.take().is_some() => {
                self.session = Some(Session::new(connection.wire, connection.name))
            }
            None => {}
        }
    }

    /// Whether the agent behaves as one that starts the daemon, but does not carry its input and output.
    pub fn is_unheard(&mut self) -> bool {
        let (is_open, is_greeted) = (self.is_open(), self.session.is_some());
        let Some(agent) = self.agent.as_mut().filter(|_| self.chatter.is_none()) else { return false };
        match agent.exit_status() {
            Some(status) => status.code() == Some(control::UNHEARD.into()) || status.success() && !is_greeted,
            None => !is_open,
        }
    }

    pub fn called_back(connection: Introduced) -> Link {
        Link {
            agent: None,
            login: None,
            session: Some(Session::new(connection.wire, connection.name)),
            is_agent_killed: false,
            chatter: None,
            call_due: None,
        }
    }

    /// The label is given `None` for what the agent itself has to say.
    pub fn watch<'fd, Label: Copy>(
        &'fd self,
        poller: &mut Poller<'fd, Label>,
        label: impl Fn(Option<Part>) -> Label,
    ) {
        self.login.iter().for_each(|(_, wire)| wire.watch(poller, label(None)));
        self.chatter.iter().for_each(|wire| wire.watch(poller, label(None)));
        poller.until(self.call_due.filter(|due| *due > Instant::now()));
        self.agent.iter().filter_map(Agent::errors).for_each(|errors| poller.readable(errors, label(None)));
        self.session.iter().for_each(|session| session.watch(poller, |part| label(Some(part))));
    }

    /// Present once the daemon has spoken.
    pub fn session(&mut self) -> Option<&mut Session> {
        self.session.as_mut()
    }

    pub fn attend(&mut self, part: Option<Part>) -> Result<()> {
        if let (Some(session), Some(part)) = (&mut self.session, part) {
            session.attend(part);
        } else if let Some(agent) = &mut self.agent {
            agent.listen();
            if let Some(chatter) = self.chatter.as_mut().filter(|wire| wire.is_open()) {
                chatter.fill();
                chatter.skip_past(control::GREETING);
            }
            let Some((login, wire)) = &mut self.login else { return Ok(()) };
            wire.fill();
            if login.is_complete(wire, &mut agent.complaint)? {
                wire.send(&());
                self.session = self.login.take().map(|(_, wire)| Session::new(wire, agent.name.clone()));
            }
        }
        Ok(())
    }

    /// Meets the session's deadlines, and returns the messages that have come since the last call.
    pub fn receive(&mut self) -> Result<Vec<Up>> {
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

    /// Whether nothing more is to be learned from the daemon or from the agent. `done` is the daemon's word.
    pub fn is_over(&mut self, done: bool) -> bool {
        let exited = self.has_exited();
        match &self.session {
            // A killed agent has not waited for its daemon, which is gone only once the login closes.
            Some(session) if done && self.is_agent_killed => exited && !session.has_login(),
            // The login has carried the daemon's last word, so the agent is about to exit, however slowly.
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
