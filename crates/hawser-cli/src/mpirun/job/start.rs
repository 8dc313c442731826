//! A job's start: a daemon on each host, and once all have answered, the ranks.

use anyhow::{Context, Result, ensure};
use hawser_sys::random::random_bytes;
use rustix::process::{Rlimit, Signal};

use super::{GRACE, Job, Node};
use crate::contact_info::ContactInfo;
use crate::control::{Launch, Readers, ToDaemon};
use crate::control_link::{ControlListener, ExpectedPeer};
use crate::mpirun::branches::parents;
use crate::mpirun::callback::CallbackLauncher;
use crate::mpirun::daemon_handle::DaemonHandle;
use crate::mpirun::fan_out::FanOut;
use crate::mpirun::launch_method::Startup;
use crate::mpirun::output_format::OutputFormatter;
use crate::mpirun::placement::{Machine, Placement};
use crate::mpirun::slot_server::{self, SlotServer};
use crate::mpirun::slurm_signals::{self, SignalListener};
use crate::mpirun::step;
use crate::poller::raise_descriptor_limit;
use crate::topology::show_list;

/// A message names this many hosts at most.
const MOST_NAMES: usize = 8;

/// State that is needed only while the job starts, or for the jobs that it spawns.
#[derive(Default)]
pub struct Start {
    /// The user's limit, from before we raised our own.
    open_files: Option<Rlimit>,
    /// Present until all daemons have answered.
    caller: Option<CallbackLauncher>,
    slot_server: Option<SlotServer>,
    /// Under Slurm, for a job that has no step.
    slurm_signals: Option<SignalListener>,
}

impl Job {
    pub(super) fn start_daemons(&mut self) -> Result<()> {
        std::mem::take(&mut self.plan.notices).into_iter().for_each(|notice| self.notify(notice));
        let (plan, open_files) = (&self.plan, raise_descriptor_limit());
        let hosts = Vec::from_iter(
            plan.map_request
                .needed_hosts()
                .into_iter()
                .enumerate()
                .filter_map(|(host, needed)| needed.then_some(host)),
        );
        ensure!(!hosts.is_empty(), "no host has a slot for the job");
        self.start.open_files = Some(open_files);
        let remote = Vec::from_iter(hosts.iter().copied().filter(|host| plan.is_remote(*host)));
        for (child, parent) in parents(&remote, plan.settings.fan_out.get()) {
            self.nodes[child].parent = Some(parent);
        }
        let (in_step, others): (Vec<usize>, Vec<usize>) =
            hosts.iter().partition(|host| plan.is_in_step(**host));
        let (calling, logins): (Vec<usize>, Vec<usize>) =
            others.iter().partition(|host| plan.launch_method.way == Startup::Call && plan.is_remote(**host));
        let open_listener =
            || ControlListener::open(random_bytes()?, ExpectedPeer::AnyDaemon, &plan.settings.tcp_ports);
        if !in_step.is_empty() || !calling.is_empty() {
            let listener = self.listener.insert(open_listener().context("cannot listen for the daemons")?);
            if !in_step.is_empty() {
                self.steps = step::start(plan, &in_step, listener, open_files)?;
            }
            in_step.iter().for_each(|host| self.nodes[*host].is_awaited = true);
        }
        if plan.launch_method.way == Startup::Step
            && in_step.is_empty()
            && slurm_signals::is_in_no_step()
            && !plan.options.is_dry
        {
            self.start.slurm_signals = step::listen(plan, open_files).ok();
        }
        for (host, started) in (FanOut { plan, open_files, relays: &mut self.relays }).reach(&logins)? {
            self.nodes[host].link = Some(DaemonHandle::new(started)?);
        }
        // Spawned jobs call too. A host that lets us listen nowhere can still run the job.
        if self.listener.is_none() && (plan.map_request.names.len() > 1 || plan.is_remote(hosts[0])) {
            self.listener = open_listener().ok();
        }
        calling.into_iter().try_for_each(|host| self.start_calling(host))
    }

    fn start_calling(&mut self, host: usize) -> Result<()> {
        let (listener, open_files) =
            self.listener.as_ref().zip(self.start.open_files).context("mpirun can listen on no port")?;
        let caller = self.start.caller.get_or_insert_with(|| CallbackLauncher::new(listener, &self.plan));
        self.nodes[host].link = Some(caller.start(&self.plan, host, open_files)?);
        self.nodes[host].deadline = None;
        Ok(())
    }

    /// For a daemon that is lost before launch: returns whether it is being waited for again.
    pub(super) fn awaits_again(&mut self, host: usize) -> bool {
        if !self.placements.is_empty() || self.ending.is_some() {
            return false;
        }
        let node = &mut self.nodes[host];
        // One daemon's failure to start ends the others, and only srun can say whose it was.
        if self.plan.is_in_step(host) {
            (node.link, node.is_awaited) = (None, true);
            return true;
        }
        let is_unheard = node.machine.is_none() && node.link.as_mut().is_some_and(DaemonHandle::is_unheard);
        is_unheard && self.plan.is_remote(host) && self.start_calling(host).is_ok()
    }

    /// Slurm signals only steps, and our own host's daemon is in none. Forwards what the first host in a step has
    /// received.
    pub(super) fn pass_on_signal(&mut self, from: usize, signal: i32) {
        let running = (0..self.nodes.len()).filter(|host| self.nodes[*host].link.is_some());
        let (in_step, others): (Vec<usize>, Vec<usize>) =
            running.partition(|host| self.plan.is_in_step(*host));
        if in_step.first() == Some(&from) && !self.placements.is_empty() {
            others.into_iter().for_each(|host| self.send(host, &ToDaemon::SignalRanks(signal)));
        }
    }

    fn forward_slurm_signals(&mut self) {
        while let Some(signal) =
            self.start.slurm_signals.as_ref().and_then(|listener| listener.heard.try_recv().ok())
        {
            match self.placements.first().map(|seat| seat.host) {
                Some(host) if signal == Signal::TERM => self.hear_of_term(host, None),
                Some(_) => self.broadcast(&ToDaemon::SignalRanks(signal.as_raw())),
                None => {}
            }
        }
    }

    fn notify(&self, notice: String) {
        if !self.plan.options.is_quiet {
            self.printer.say(notice);
        }
    }

    pub(super) fn accept_daemons(&mut self) {
        for connection in self.listener.iter_mut().flat_map(ControlListener::answer) {
            if let (slot_server::CALLER, Some(slot_server)) = (connection.host, &self.start.slot_server) {
                slot_server.serve(connection.wire);
                continue;
            }
            let Some(node) = self.nodes.get_mut(connection.host) else { continue };
            if std::mem::take(&mut node.is_awaited) {
                node.link = Some(DaemonHandle::called_back(connection));
            } else if let Some(link) = &mut node.link {
                link.answer(connection);
            }
        }
    }

    /// Once the ranks run, the daemons' own control links tell more than `srun` does.
    pub(super) fn check_step(&mut self) {
        self.forward_slurm_signals();
        let is_starting = self.placements.is_empty() && self.ending.is_none();
        let ended =
            self.steps.iter_mut().filter(|_| is_starting).find_map(|srun| srun.exit_status().and(Some(srun)));
        if let Some(srun) = ended {
            let cause = srun.explain();
            let message = format!(
                "cannot start the daemon on {}: {cause}",
                self.name_hosts(|node| node.is_awaited && node.machine.is_none())
            );
            self.fail(1, Some(message));
            self.end(None, GRACE);
        }
    }

    pub(super) fn name_hosts(&self, is_meant: impl Fn(&Node) -> bool) -> String {
        let meant = self.nodes.iter().zip(&self.plan.map_request.names).filter(|(node, _)| is_meant(node));
        let names = Vec::from_iter(meant.map(|(_, name)| name.as_str()));
        names[..names.len().min(MOST_NAMES)].join(", ")
            + if names.len() > MOST_NAMES { " and more" } else { "" }
    }

    /// Does nothing until both daemons have answered.
    pub(super) fn introduce_parent(&mut self, child: usize) {
        if let Some(host) = self.nodes[child].parent.filter(|_| self.nodes[child].machine.is_some())
            && let Some(address) = self.nodes[host].address.clone()
        {
            self.send(child, &ToDaemon::Parent { host, address });
        }
    }

    pub(super) fn welcome(&mut self, host: usize, machine: Machine) {
        self.nodes[host].machine = Some(self.plan.granted(host, machine));
        self.nodes[host].inbox = Default::default();
        self.silence.note_login();
        if let Some(session) = self.nodes[host].session().filter(|_| self.plan.is_remote(host)) {
            session.limit_silence_of_login(self.plan.settings.patience);
        }
        if let Some(listener) = self.listener.as_ref().filter(|_| self.plan.is_remote(host)) {
            let (secret, mpirun, settings) = (listener.secret, listener.address.clone(), &self.plan.settings);
            let (patience, ports) = (settings.patience, settings.tcp_ports.clone());
            self.send(host, &ToDaemon::Routes { secret, host, mpirun, patience, ports });
            self.introduce_parent(host);
        }
        if self.ending.is_some() {
            self.send(host, &ToDaemon::End { grace: std::time::Duration::ZERO });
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

    /// Returns what tells the ranks where the jobs that they spawn will find free slots.
    fn share_slots(&mut self, placements: &[Placement], slots: &[u32]) -> Result<Option<Vec<u8>>> {
        let (map_request, parent) = (&self.plan.map_request, &mut self.plan.parent);
        if let Some(lease) = &mut parent.lease {
            lease.note(placements.iter().map(|seat| map_request.names[seat.host].clone()).collect());
        }
        let text = match (&parent.slot_server, &self.listener) {
            (Some(slot_server), _) => serde_json::to_vec(slot_server)?,
            (None, Some(listener)) if map_request.names.len() > 1 => {
                let hosts = placements.iter().map(|seat| seat.host);
                self.start.slot_server =
                    Some(SlotServer::new(map_request.hosts.clone(), slots.into(), hosts));
                serde_json::to_vec(&ContactInfo::new(listener, Vec::new()))?
            }
            _ => return Ok(None),
        };
        Ok(Some(text))
    }

    pub(super) fn free_slot(&self, host: usize) {
        self.start.slot_server.iter().for_each(|server| server.free_one(host));
    }

    pub(super) fn withdraw_slots(&self, host: usize) {
        self.start.slot_server.iter().for_each(|server| server.withdraw(host));
    }

    fn launch(&mut self) -> Result<()> {
        self.start.caller = None;
        let map_request = &self.plan.map_request;
        let machines = Vec::from_iter(self.nodes.iter().map(|node| node.machine.as_ref()));
        let (placements, slots) = (map_request.place(&machines)?, map_request.slots(&machines)?);
        let free_slots = self.share_slots(&placements, &slots)?;
        let (map_request, options) = (&self.plan.map_request, &self.plan.options);
        for (name, slots) in map_request.names.iter().zip(&slots).filter(|_| options.shows_hosts) {
            self.printer.say(format!("{name} has {slots} slot{}", if *slots == 1 { "" } else { "s" }));
        }
        for (rank, seat) in placements.iter().enumerate().filter(|_| options.shows_map) {
            let bond = if seat.cpus.is_empty() {
                "not bound".into()
            } else {
                format!("bound to CPUs {}", show_list(&seat.cpus))
            };
            self.printer.say(format!("rank {rank} on {} is {bond}", map_request.names[seat.host]));
        }
        if options.is_dry {
            self.end(None, GRACE);
            return Ok(());
        }
        if let Readers::One(rank) = options.readers {
            ensure!(
                (rank as usize) < placements.len(),
                "--stdin names rank {rank}, but the job has {}",
                placements.len()
            );
        }
        let hosts = placements.iter().map(|seat| seat.host).collect();
        self.printer.decorate(OutputFormatter::new(
            options.output_format.clone(),
            hosts,
            map_request.names.clone(),
        )?);
        let mut has_warned = map_request.policy.oversubscribe == Some(true);
        let launches = Vec::from_iter(self.plan.launches(&placements, &slots, random_bytes()?));
        let mut hosts_in_branch = vec![0; self.nodes.len()];
        for (host, _) in &launches {
            let way_up = std::iter::successors(Some(*host), |host| self.nodes[*host].parent);
            way_up.for_each(|host| hosts_in_branch[host] += 1);
        }
        for (host, launch) in launches {
            let (hosts_in_branch, has_parent) = (hosts_in_branch[host], self.nodes[host].parent.is_some());
            let launch = Launch { slots: free_slots.clone(), hosts_in_branch, has_parent, ..launch };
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
            self.nodes[host]
                .session()
                .expect("a lost daemon ends the job")
                .send(&ToDaemon::Launch(Box::new(launch)));
        }
        self.placements = placements;
        Ok(())
    }
}
