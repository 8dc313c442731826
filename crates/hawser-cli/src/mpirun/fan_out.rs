//! Logging in to the job's hosts. Beyond `HAWSER_FAN_OUT` of them, relays on some log in to the others, as a tree.
//!
//! A relay only carries bytes, so each daemon still has a control link of its own with `mpirun`, which outlives the
//! relay.

use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::sync::{Arc, OnceLock};
use std::thread::JoinHandle;
use std::time::Duration;

use anyhow::{Context, Result};
use rustix::process::Rlimit;

use super::agent::{Agent, Process, Started};
use super::branches::branches;
use super::daemon_handle::Login;
use super::plan::LaunchPlan;
use crate::control::MAX_MESSAGE_BYTES;
use crate::framed::Framed;
use crate::tunnel::{AgentCommand, ERRORS, Message, Tunnel};

/// How long a relay has to exit once its connection has closed.
const PATIENCE: Duration = Duration::from_millis(500);

/// The threads that carry the relays' streams. Each ends when those are no longer used, and is then waited for.
#[derive(Default)]
pub struct Relays(Vec<JoinHandle<()>>);

impl Drop for Relays {
    fn drop(&mut self) {
        self.0.drain(..).for_each(|thread| _ = thread.join());
    }
}

pub struct FanOut<'a> {
    pub plan: &'a LaunchPlan,
    /// The user's limit, which the daemons pass on to their ranks.
    pub open_files: Rlimit,
    pub relays: &'a mut Relays,
}

impl FanOut<'_> {
    /// The command of each host's daemon.
    pub fn reach(&mut self, hosts: &[usize]) -> Result<Vec<(usize, Started)>> {
        let (remote, local): (Vec<usize>, Vec<usize>) =
            hosts.iter().partition(|host| self.plan.is_remote(**host));
        self.branch(&local, &remote, None)
    }

    /// Has `relay`, or else this process, start the daemons of its `own` host and of the `others`.
    fn branch(
        &mut self,
        own: &[usize],
        others: &[usize],
        relay: Option<Started>,
    ) -> Result<Vec<(usize, Started)>> {
        let (plan, most) = (self.plan, self.plan.settings.fan_out.get());
        let agent = plan.launch_method.name().to_owned();
        let (own_name, agent) = match &relay {
            Some((relay, _)) => {
                (relay.name.clone(), format!("{agent} from {}", plan.map_request.names[own[0]]))
            }
            None => ("hawserd".into(), agent),
        };
        let directly = |_| {
            Ok((AgentCommand { words: vec![plan.daemon.clone().into()], is_agent: false }, own_name.clone()))
        };
        let logins = branches(others, most).map(|group| Ok((self.login(group)?, agent.clone())));
        let orders = own.iter().map(directly).chain(logins).collect::<Result<Vec<_>>>()?;
        let groups = own.chunks(1).chain(branches(others, most));
        let started = match relay {
            Some(relay) => self.start_through(relay, orders)?,
            None => {
                let start = |((order, name), group): ((AgentCommand, String), &[usize])| {
                    Agent::start(order.command(self.open_files), name)
                        .with_context(|| plan.cannot_start(group[0]))
                };
                orders.into_iter().zip(groups.clone()).map(start).collect::<Result<_>>()?
            }
        };
        let mut daemons = Vec::new();
        for (group, started) in groups.zip(started) {
            match group {
                [host] => daemons.push((*host, started)),
                _ => daemons.extend(self.branch(&group[..1], &group[1..], Some(started))?),
            }
        }
        Ok(daemons)
    }

    fn login(&self, group: &[usize]) -> Result<AgentCommand> {
        let mut words = self.plan.login(group[0])?;
        words.last_mut().into_iter().filter(|_| group.len() > 1).for_each(|command| command.push(" relay"));
        Ok(AgentCommand { words, is_agent: true })
    }

    fn start_through(
        &mut self,
        (relay, talk): Started,
        orders: Vec<(AgentCommand, String)>,
    ) -> Result<Vec<Started>> {
        let mut tunnel = Tunnel::new(Framed::new(talk.into(), None, MAX_MESSAGE_BYTES)?);
        let (orders, names): (Vec<_>, Vec<_>) = orders.into_iter().unzip();
        let statuses = Vec::from_iter(names.iter().map(|_| Arc::new(OnceLock::new())));
        let mut started = Vec::new();
        for (index, name) in names.into_iter().enumerate() {
            let (talk, errors) = (UnixStream::pair()?, UnixStream::pair()?);
            tunnel.add(index, [talk.0, errors.0])?;
            started.push(Agent::new(Process::Relayed(statuses[index].clone()), [talk.1, errors.1], name)?);
        }
        tunnel.wire.send(&Message::Start(orders));
        self.relays
            .0
            .push(std::thread::Builder::new().spawn(move || Carrier { relay, tunnel, statuses }.run())?);
        Ok(started)
    }
}

struct Carrier {
    relay: Agent,
    tunnel: Tunnel,
    statuses: Vec<Arc<OnceLock<ExitStatus>>>,
}

impl Carrier {
    /// When a relay is lost, its commands seem to end as it did. The first of them is its own host's.
    fn run(mut self) {
        let failure = self.carry().err().map(|error| format!("{error:#}"));
        self.tunnel.wire.hang_up();
        let status = self.relay.await_exit(PATIENCE).filter(|_| failure.is_none());
        self.relay.listen();
        let stderr_tail = failure.map_or(self.relay.stderr_tail.clone(), String::into_bytes);
        for index in 0..self.statuses.len() {
            self.tunnel.deliver((index, ERRORS), &[&stderr_tail[..], b"\n"].concat());
            self.end(index, status.unwrap_or(ExitStatus::from_raw(1 << 8)));
            self.tunnel.deliver((index, 0), b"");
        }
    }

    fn carry(&mut self) -> Result<()> {
        let mut login = Login::default();
        while self.tunnel.wire.is_open() && self.tunnel.is_in_use() {
            self.tunnel.turn(self.relay.errors())?;
            self.relay.listen();
            while login.is_complete(&mut self.tunnel.wire, &mut self.relay.stderr_tail)?
                && let Some(message) = self.tunnel.wire.take()?
            {
                match message {
                    Message::Data((_, ERRORS), bytes) if bytes.is_empty() => {}
                    Message::Data(pipe, bytes) => self.tunnel.deliver(pipe, &bytes),
                    Message::Exited(index, status) => self.end(index, ExitStatus::from_raw(status)),
                    Message::Start(_) => {}
                }
            }
        }
        Ok(())
    }

    fn end(&mut self, index: usize, status: ExitStatus) {
        self.statuses.get(index).into_iter().for_each(|cell| _ = cell.set(status));
        self.tunnel.deliver((index, ERRORS), b"");
    }
}
