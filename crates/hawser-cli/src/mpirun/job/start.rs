//! A job's start: a daemon on each host, and once all have answered, the ranks.

use anyhow::{Context, Result, ensure};
use hawser_boot::wire::SLOTS_KEY;
use hawser_sys::random::random_bytes;
use rustix::process::{Rlimit, Signal};

use super::{GRACE, Job};
use crate::control::{Down, Readers};
use crate::invitation::Invitation;
use crate::mpirun::access::Way;
use crate::mpirun::caller::Caller;
use crate::mpirun::decor::Decorator;
use crate::mpirun::fan_out::FanOut;
use crate::mpirun::ledger::{self, Ledger};
use crate::mpirun::link::Link;
use crate::mpirun::placement::{Machine, Seat};
use crate::mpirun::slurm_signals::{self, Listener};
use crate::mpirun::step;
use crate::poller::raise_descriptor_limit;
use crate::session::{Gate, Welcome};
use crate::topology::show_list;

/// A message names this many hosts at most.
const MOST_NAMES: usize = 8;

/// What starting a job leaves behind.
#[derive(Default)]
pub struct Start {
    /// The user's limit, from before we raised our own.
    open_files: Option<Rlimit>,
    /// Present until all daemons have answered.
    caller: Option<Caller>,
    ledger: Option<Ledger>,
    /// Under Slurm, for a job that has no step.
    listener: Option<Listener>,
}

impl Job {
    pub(super) fn start_daemons(&mut self) -> Result<()> {
        std::mem::take(&mut self.plan.notices).into_iter().for_each(|notice| self.notify(notice));
        let (plan, open_files) = (&self.plan, raise_descriptor_limit());
        let hosts = Vec::from_iter(
            plan.demand
                .needed_hosts()
                .into_iter()
                .enumerate()
                .filter_map(|(host, needed)| needed.then_some(host)),
        );
        ensure!(!hosts.is_empty(), "no host has a slot for the job");
        self.start.open_files = Some(open_files);
        let (in_step, others): (Vec<usize>, Vec<usize>) =
            hosts.iter().partition(|host| plan.is_in_step(**host));
        let (calling, logins): (Vec<usize>, Vec<usize>) =
            others.iter().partition(|host| plan.access.way == Way::Call && plan.is_remote(**host));
        let open_gate = || Gate::open(random_bytes()?, Welcome::AnyDaemon, &plan.settings.tcp_ports);
        if !in_step.is_empty() || !calling.is_empty() {
            let gate = self.gate.insert(open_gate().context("cannot listen for the daemons")?);
            if !in_step.is_empty() {
                self.steps = step::start(plan, &in_step, gate, open_files)?;
            }
            in_step.iter().for_each(|host| self.nodes[*host].is_awaited = true);
        }
        if plan.access.way == Way::Step
            && in_step.is_empty()
            && slurm_signals::is_in_no_step()
            && !plan.options.is_dry
        {
            self.start.listener = step::listen(plan, open_files).ok();
        }
        for (host, started) in (FanOut { plan, open_files, relays: &mut self.relays }).reach(&logins)? {
            self.nodes[host].link = Some(Link::new(started)?);
        }
        // Spawned jobs call too. A host that lets us listen nowhere can still run the job.
        if self.gate.is_none() && (plan.demand.names.len() > 1 || plan.is_remote(hosts[0])) {
            self.gate = open_gate().ok();
        }
        calling.into_iter().try_for_each(|host| self.start_calling(host))
    }

    fn start_calling(&mut self, host: usize) -> Result<()> {
        let (gate, open_files) =
            self.gate.as_ref().zip(self.start.open_files).context("mpirun can listen on no port")?;
        let caller = self.start.caller.get_or_insert_with(|| Caller::new(gate, &self.plan));
        self.nodes[host].link = Some(caller.start(&self.plan, host, open_files)?);
        self.nodes[host].deadline = None;
        Ok(())
    }

    /// Whether a daemon that is lost before the job has begun is now awaited anew.
    pub(super) fn awaits_again(&mut self, host: usize) -> bool {
        if !self.seats.is_empty() || self.ending.is_some() {
            return false;
        }
        let node = &mut self.nodes[host];
        // One daemon's failure to start ends the others, and only srun can say whose it was.
        if self.plan.is_in_step(host) {
            (node.link, node.is_awaited) = (None, true);
            return true;
        }
        let is_unheard = node.machine.is_none() && node.link.as_mut().is_some_and(Link::is_unheard);
        is_unheard && self.plan.is_remote(host) && self.start_calling(host).is_ok()
    }

    /// Slurm signals only steps, and this host's daemon is in none. The first host that is in one speaks for all.
    pub(super) fn pass_on_signal(&mut self, from: usize, signal: i32) {
        let running = (0..self.nodes.len()).filter(|host| self.nodes[*host].link.is_some());
        let (in_step, others): (Vec<usize>, Vec<usize>) =
            running.partition(|host| self.plan.is_in_step(*host));
        if in_step.first() == Some(&from) && !self.seats.is_empty() {
            others.into_iter().for_each(|host| self.send(host, &Down::SignalRanks(signal)));
        }
    }

    fn follow_listener(&mut self) {
        while let Some(signal) =
            self.start.listener.as_ref().and_then(|listener| listener.heard.try_recv().ok())
        {
            match self.seats.first().map(|seat| seat.host) {
                Some(host) if signal == Signal::TERM => self.hear_of_term(host, None),
                Some(_) => self.broadcast(&Down::SignalRanks(signal.as_raw())),
                None => {}
            }
        }
    }

    fn notify(&self, notice: String) {
        if !self.plan.options.is_quiet {
            self.printer.say(notice);
        }
    }

    pub(super) fn answer_gate(&mut self) {
        for connection in self.gate.iter_mut().flat_map(Gate::answer) {
            if let (ledger::CALLER, Some(ledger)) = (connection.host, &self.start.ledger) {
                ledger.serve(connection.wire);
                continue;
            }
            let Some(node) = self.nodes.get_mut(connection.host) else { continue };
            if std::mem::take(&mut node.is_awaited) {
                node.link = Some(Link::called_back(connection));
            } else if let Some(link) = &mut node.link {
                link.answer(connection);
            }
        }
    }

    /// Once the ranks run, the daemons' own sessions tell more than `srun` does.
    pub(super) fn check_step(&mut self) {
        self.follow_listener();
        let is_starting = self.seats.is_empty() && self.ending.is_none();
        let ended =
            self.steps.iter_mut().filter(|_| is_starting).find_map(|srun| srun.exit_status().and(Some(srun)));
        if let Some(srun) = ended {
            let silent = self
                .nodes
                .iter()
                .zip(&self.plan.demand.names)
                .filter(|(node, _)| node.is_awaited && node.machine.is_none());
            let names = Vec::from_iter(silent.map(|(_, name)| name.as_str()));
            let more = if names.len() > MOST_NAMES { " and more" } else { "" };
            let message = format!(
                "cannot start the daemon on {}{more}: {}",
                names[..names.len().min(MOST_NAMES)].join(", "),
                srun.explain()
            );
            self.fail(1, Some(message));
            self.end(None, GRACE);
        }
    }

    pub(super) fn welcome(&mut self, host: usize, machine: Machine) {
        self.nodes[host].machine = Some(self.plan.granted(host, machine));
        if let Some(gate) = self.gate.as_ref().filter(|_| self.plan.is_remote(host)) {
            let (secret, mpirun, settings) = (gate.secret, gate.whereabouts.clone(), &self.plan.settings);
            let (patience, ports) = (settings.patience, settings.tcp_ports.clone());
            self.send(host, &Down::Routes { secret, host, mpirun, patience, ports });
        }
        if self.ending.is_some() {
            self.send(host, &Down::End { grace: std::time::Duration::ZERO });
        } else if self
            .nodes
            .iter()
            .all(|node| !node.is_awaited && (node.link.is_none() || node.machine.is_some()))
            && let Err(error) = self.launch()
        {
            self.fail(1, Some(format!("{error:#}")));
            self.end(None, GRACE);
        }
    }

    /// Tells the ranks where the jobs that they spawn will find free slots.
    fn share_slots(&mut self, seats: &[Seat], slots: &[u32]) -> Result<()> {
        let (demand, parent) = (&self.plan.demand, &mut self.plan.parent);
        if let Some(claim) = &mut parent.claim {
            claim.note(seats.iter().map(|seat| demand.names[seat.host].clone()).collect());
        }
        let text = match (&parent.ledger, &self.gate) {
            (Some(ledger), _) => serde_json::to_vec(ledger)?,
            (None, Some(gate)) if demand.names.len() > 1 => {
                let hosts = seats.iter().map(|seat| seat.host);
                self.start.ledger = Some(Ledger::new(demand.hosts.clone(), slots.into(), hosts));
                serde_json::to_vec(&Invitation::new(gate, Vec::new()))?
            }
            _ => return Ok(()),
        };
        self.exchange.put(0, SLOTS_KEY.into(), text);
        Ok(())
    }

    fn launch(&mut self) -> Result<()> {
        self.start.caller = None;
        let demand = &self.plan.demand;
        let machines = Vec::from_iter(self.nodes.iter().map(|node| node.machine.as_ref()));
        let (seats, slots) = (demand.place(&machines)?, demand.slots(&machines)?);
        self.share_slots(&seats, &slots)?;
        let (demand, options) = (&self.plan.demand, &self.plan.options);
        for (name, slots) in demand.names.iter().zip(&slots).filter(|_| options.shows_hosts) {
            self.printer.say(format!("{name} has {slots} slot{}", if *slots == 1 { "" } else { "s" }));
        }
        for (rank, seat) in seats.iter().enumerate().filter(|_| options.shows_map) {
            let bond = if seat.cpus.is_empty() {
                "not bound".into()
            } else {
                format!("bound to CPUs {}", show_list(&seat.cpus))
            };
            self.printer.say(format!("rank {rank} on {} is {bond}", demand.names[seat.host]));
        }
        if options.is_dry {
            self.end(None, GRACE);
            return Ok(());
        }
        if let Readers::One(rank) = options.readers {
            ensure!(
                (rank as usize) < seats.len(),
                "--stdin names rank {rank}, but the job has {}",
                seats.len()
            );
        }
        let hosts = seats.iter().map(|seat| seat.host).collect();
        self.printer.decorate(Decorator::new(options.decor.clone(), hosts, demand.names.clone())?);
        let mut has_warned = demand.policy.oversubscribe == Some(true);
        for (host, launch) in self.plan.launches(&seats, &slots) {
            let (ranks, cpus) =
                (launch.ranks.len(), self.nodes[host].machine.as_ref().map_or(0, |machine| machine.cpus));
            if ranks > cpus as usize && !std::mem::replace(&mut has_warned, true) {
                let (name, plural) = (&launch.host_name, if cpus == 1 { "" } else { "s" });
                self.notify(format!(
                    "{ranks} ranks share {cpus} CPU{plural} on {name}, and will take turns; --oversubscribe hides this notice"
                ));
            }
            self.input
                .hosts
                .extend(launch.ranks.iter().any(|slot| launch.readers.include(slot.rank)).then_some(host));
            self.nodes[host].session().expect("a lost daemon ends the job").send(&Down::Launch(launch));
        }
        self.seats = seats;
        Ok(())
    }
}
