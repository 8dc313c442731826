//! The daemon on each node of a job: it starts the ranks, relays for them, and reports how they end.
//!
//! It decides nothing about the job; `mpirun` does. It outlives the login that started it. When it loses
//! `mpirun` for good, it kills every process below it.

mod callback;
mod edits;
mod exec_monitor;
mod outbox;
mod parent;
mod pmi;
mod rank;
mod rank_listener;
mod relay;
mod shutdown;
mod start;
mod store;
mod streams;
pub mod swap;
mod unswapped;
mod uplink;
mod watchdog;

use std::ffi::OsString;
use std::io::{Write, stdin, stdout};
use std::os::fd::AsFd;
use std::path::Path;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use hawser_boot::wire::{self, RankInfo, Reply, Request};
use hawser_sys::process::{expects_signal, lineage};
use hawser_sys::signals::Signals;
use rustix::process::{Pid, Signal, WaitOptions, getpid, getppid, wait};

use self::exec_monitor::ExecMonitor;
use self::outbox::Outbox;
use self::rank::Rank;
use self::rank_listener::{Client, RankListener};
use self::shutdown::Shutdown;
use self::start::RankSpawner;
pub use self::start::find_program;
use self::store::{Asker, Store};
use self::streams::InputPipes;
use self::swap::Swap;
use self::uplink::{ChildId, TreeEvent, Uplink};
use crate::control::{self, Exit, Launch, RankSpec, ToDaemon, ToMpirun, WHOLE_JOB};
use crate::control_link::{ControlLink, ControlListener, Credentials, ExpectedPeer, LinkEvent, Role};
use crate::framed::Framed;
use crate::poller::{Poller, is_due, raise_descriptor_limit};
use crate::report::{Answer, Batch, Update};
use crate::topology::Topology;
use crate::tree::Tree;

/// Batch systems send the user's signals to every process of a job. These would end the daemon.
const MEANT_FOR_RANKS: [Signal; 11] = {
    use Signal as S;
    [S::INT, S::QUIT, S::ABORT, S::USR1, S::USR2, S::ALARM, S::XCPU, S::VTALARM, S::PROF, S::IO, S::POWER]
};

/// Under a lease, how often a login that is the only path is tried. No keepalive would show its loss.
const HEARTBEAT: Duration = Duration::from_secs(2);

pub fn main(arguments: &[OsString]) -> Result<ExitCode> {
    if arguments == ["relay"] {
        return relay::main();
    }
    let signals = Signals::catch(
        &[&[Signal::CHILD, Signal::TERM, watchdog::WATCHDOG_DIED][..], &MEANT_FOR_RANKS].concat(),
    )?;
    let watchdog = getpid();
    if let Some(daemon) = watchdog::split().context("cannot start the daemon")? {
        return Ok(watchdog::supervise(daemon)?.into());
    }
    let outcome = Daemon::new(signals, watchdog, arguments).and_then(|mut daemon| daemon.run());
    watchdog::kill_and_reap_all();
    outcome.map(|()| ExitCode::SUCCESS)
}

fn greet_on_stdio() -> Result<Framed> {
    stdout().write_all(control::GREETING)?;
    let (input, output) = (stdin().as_fd().try_clone_to_owned()?, stdout().as_fd().try_clone_to_owned()?);
    let mut login = Framed::new(input, Some(output), control::MAX_MESSAGE_BYTES)?;
    login.send(&control::protocol_version());
    Ok(login)
}

#[derive(Clone, Copy, PartialEq)]
enum Event {
    Link(LinkEvent),
    Tree(TreeEvent),
    Listener,
    RankListener,
    Signal,
    Input,
    ExecMonitor,
    Request(usize),
    Output(usize, usize),
}

struct Daemon {
    link: ControlLink,
    outbox: Outbox,
    uplink: Uplink,
    /// `mpirun` has been sent our last message.
    is_done: bool,
    /// Only on a remote host.
    listener: Option<ControlListener>,
    watchdog: Pid,
    signals: Signals,
    rank_listener: RankListener,
    spawner: RankSpawner,
    cpus: usize,
    launch: Option<Launch>,
    /// In ascending order, and so in the order of `launch.ranks`.
    ranks: Vec<Rank>,
    input: InputPipes,
    store: Store,
    has_children: bool,
    started: Instant,
    next_scan: Option<Instant>,
    exec_monitor: Option<ExecMonitor>,
    exec_seen_at: Option<Instant>,
    next_heartbeat: Option<Instant>,
    /// The ranks that the job has outlived.
    dead: Vec<u32>,
    shutdown: Shutdown,
}

impl Daemon {
    fn new(signals: Signals, watchdog: Pid, arguments: &[OsString]) -> Result<Daemon> {
        let open_files = raise_descriptor_limit();
        let spawner =
            RankSpawner { swap: Swap::new(&Tree::locate()?)?, open_files, is_in_step: arguments == ["call"] };
        let rank_listener = RankListener::open().context("cannot open a socket for ranks")?;
        // This heeds the affinity mask and the cgroup's quota.
        let cpus = std::thread::available_parallelism()?.get();

        let (login, name) = callback::reach_mpirun(arguments)?;
        let mut link = ControlLink::new(login, name);
        link.send(&ToMpirun::Ready { topology: Topology::of_this_host(), cpus: cpus as u32 });
        Ok(Daemon {
            link,
            outbox: Outbox::default(),
            uplink: Uplink::default(),
            is_done: false,
            listener: None,
            watchdog,
            signals,
            rank_listener,
            spawner,
            cpus,
            launch: None,
            ranks: Vec::new(),
            input: InputPipes::default(),
            store: Store::default(),
            has_children: false,
            started: Instant::now(),
            next_scan: None,
            exec_monitor: None,
            exec_seen_at: None,
            next_heartbeat: None,
            dead: Vec::new(),
            shutdown: Shutdown::default(),
        })
    }

    fn run(&mut self) -> Result<()> {
        while !self.try_to_finish() {
            self.turn()?;
            ensure!(self.link.loss().is_none(), "the daemon lost mpirun, and killed its ranks");
        }
        self.outbox.hurry();
        self.report();
        self.link.send(&ToMpirun::Done);
        self.is_done = true;
        while !self.link.is_delivered() && self.link.loss().is_none() {
            self.turn()?;
        }
        Ok(())
    }

    fn report(&mut self) {
        let (own, questions) = (self.outbox.take(Instant::now()), self.store.take_questions());
        self.uplink.flush(own, self.store.fences(), questions, &mut self.link);
    }

    fn turn(&mut self) -> Result<()> {
        if !self.is_done {
            self.report();
        }
        self.link.flush();
        for event in self.wait()? {
            match event {
                Event::Link(part) => self.link.attend(part),
                Event::Tree(TreeEvent::Parent(route)) => {
                    let answers = self.uplink.attend_parent(route);
                    self.hand_out(answers)?;
                }
                Event::Tree(TreeEvent::Child(id)) => self.serve_child(id),
                Event::Listener => {
                    for new in self.listener.as_mut().map(ControlListener::answer).unwrap_or_default() {
                        match new.dialler {
                            // Its first batch may have been read together with the handshake.
                            Role::Child => {
                                let id = self.uplink.adopt(new);
                                self.serve_child(id);
                            }
                            _ => self.link.adopt(new),
                        }
                    }
                }
                Event::RankListener => self.accept_ranks(),
                Event::Signal => self.take_signals()?,
                Event::ExecMonitor => self.read_exec_monitor(),
                Event::Input => self.input.forward(&mut self.outbox),
                Event::Request(index) => self.serve(index),
                Event::Output(index, stream) => {
                    self.ranks[index].outputs[stream].forward(&self.link, &mut self.outbox, false)
                }
            }
        }
        self.link.meet_deadlines();
        // mpirun reports failovers, so ours are dropped.
        _ = self.link.take_failover(false);
        while let Some(path) = self.link.take_damage() {
            self.link.send(&ToMpirun::Damaged(path));
        }
        self.handle_mpirun()?;
        self.meet_deadlines();
        Ok(())
    }

    fn wait(&self) -> std::io::Result<Vec<Event>> {
        let mut poller = Poller::new();
        self.link.watch(&mut poller, Event::Link);
        if !self.is_done {
            self.uplink.watch(&mut poller, Event::Tree);
            poller.until(self.outbox.deadline());
        }
        self.listener.iter().for_each(|listener| listener.watch(&mut poller, Event::Listener));
        self.rank_listener.watch(&mut poller, Event::RankListener);
        poller.readable(self.signals.as_fd(), Event::Signal);
        if let Some(exec_monitor) = self.exec_monitor.as_ref().filter(|_| self.next_scan.is_some()) {
            poller.readable(exec_monitor.as_fd(), Event::ExecMonitor);
        }
        self.input.pending().for_each(|fd| poller.writable(fd, Event::Input));
        for (index, rank) in self.ranks.iter().enumerate() {
            for (stream, output) in rank.outputs.iter().enumerate() {
                if let Some(fd) = output.wanted(&self.link) {
                    poller.readable(fd, Event::Output(index, stream));
                }
            }
            if let Some(program) = &rank.program {
                program.socket.watch(&mut poller, Event::Request(index));
            }
            rank.pmi.socket().into_iter().for_each(|fd| poller.readable(fd, Event::Request(index)));
            poller.until(rank.deadline);
        }
        poller.until(self.next_scan);
        poller.until(self.next_heartbeat);
        poller.until(self.shutdown.deadline().filter(|_| self.has_children));
        poller.wait()
    }

    fn handle_mpirun(&mut self) -> Result<()> {
        while let Some(order) = self.link.take()? {
            match order {
                ToDaemon::Routes { secret, host, mpirun, patience, ports } => {
                    self.link.add_routes(Credentials { secret, role: Role::Daemon, host }, &mpirun, patience);
                    self.uplink.join(host, secret);
                    // A host that lets us listen nowhere can still run the job.
                    self.listener =
                        ControlListener::open(secret, ExpectedPeer::MpirunOrChildOf { host }, &ports).ok();
                    self.listener
                        .iter()
                        .for_each(|listener| self.link.send(&ToMpirun::Routes(listener.address.clone())));
                }
                ToDaemon::Parent { host, address } => self.uplink.set_parent(host, &address),
                ToDaemon::Launch(launch) => self.start_ranks(*launch)?,
                ToDaemon::Input(piece) => self.input.accept(piece),
                ToDaemon::Printed { source, bytes } => {
                    let index = self.index(source.rank)?;
                    self.ranks[index].outputs[source.stream as usize].printed(bytes, &mut self.outbox)
                }
                ToDaemon::Heartbeat => {}
                ToDaemon::Fenced => {
                    self.store.pass_fence();
                    self.outbox.pass_fence();
                    for rank in &mut self.ranks {
                        rank.reply(&Reply::Fenced);
                        rank.pmi.pass_barrier();
                    }
                }
                ToDaemon::Died(ranks) => {
                    self.dead.extend(&ranks);
                    let news = Reply::Died(ranks);
                    self.ranks.iter_mut().for_each(|rank| rank.reply(&news));
                }
                ToDaemon::Replies(replies) => {
                    let answers = self.uplink.accept(replies);
                    self.hand_out(answers)?;
                }
                ToDaemon::Publish => self.outbox.send(Update::Published),
                ToDaemon::Name { asker, port } => {
                    let index = self.index(asker)?;
                    self.ranks[index].pmi.take_value(port.as_ref().map(String::as_bytes));
                }
                ToDaemon::SignalRanks(number) => {
                    let signal = Signal::from_named_raw(number).context("unknown signal")?;
                    let target = |rank: &Rank| rank.program.as_ref().map(|program| program.pid).or(rank.pid);
                    let expecting =
                        self.ranks.iter().filter_map(target).filter(|pid| expects_signal(*pid, signal));
                    expecting.for_each(|pid| watchdog::signal(pid, signal));
                }
                ToDaemon::SignalAll(number) => {
                    watchdog::signal_all(Signal::from_named_raw(number).context("unknown signal")?)
                }
                ToDaemon::End { grace } => {
                    self.uplink.avoid_parent();
                    self.shutdown.kill_within(grace);
                }
                ToDaemon::Drain => {
                    self.input.accept(Vec::new());
                    self.shutdown.drain();
                }
            }
        }
        Ok(())
    }

    fn serve_child(&mut self, id: ChildId) {
        for question in self.uplink.attend_child(id) {
            let topic = question.topic.clone();
            if let Some(values) = self.store.ask(Asker::Child(id), question).cloned() {
                self.uplink.answer(id, Answer { topic, values });
            }
        }
    }

    fn hand_out(&mut self, answers: Vec<Answer>) -> Result<()> {
        for answer in answers {
            for asker in self.store.learn(&answer) {
                match asker {
                    Asker::Child(id) => self.uplink.answer(id, answer.clone()),
                    Asker::Rank { number, owner } => {
                        let (index, key) = (self.index(number)?, answer.topic.key.clone());
                        let value = answer.values.get(&owner).map(|value| value.to_vec());
                        match owner {
                            WHOLE_JOB => self.ranks[index].pmi.take_value(value.as_deref()),
                            rank => self.ranks[index].reply(&Reply::Value { rank, key, value }),
                        }
                    }
                }
            }
        }
        Ok(())
    }

    fn index(&self, number: u32) -> Result<usize> {
        let found = self.ranks.binary_search_by_key(&number, |rank| rank.number);
        found.ok().with_context(|| format!("rank {number} is not on this node"))
    }

    /// The index of the rank that started `pid`, directly or not.
    fn index_by_ancestry(&self, pid: u32) -> Option<usize> {
        lineage(pid).find_map(|process| self.ranks.iter().position(|rank| rank.pid == Some(process.id)))
    }

    fn start_ranks(&mut self, mut launch: Launch) -> Result<()> {
        self.store.start(&launch);
        self.outbox.set_ranks(launch.ranks.len());
        self.uplink.start(&launch);
        if let Some(lease) = launch.lease {
            self.link.limit_silence_of_login(lease);
            self.next_heartbeat = Some(Instant::now() + HEARTBEAT);
        }
        if !Path::new(&launch.directory).is_dir() {
            launch.directory = std::env::current_dir()?.into();
            self.outbox.send(Update::NoDirectory(launch.directory.clone()));
        }
        self.exec_monitor = ExecMonitor::set(&launch, self.spawner.swap.folder());
        for (index, &RankSpec { rank, .. }) in launch.ranks.iter().enumerate() {
            match self.spawner.start(&launch, index, &self.rank_listener.ticket(rank), &mut self.input) {
                Ok(started) => self.ranks.push(started),
                Err(error) => {
                    let status = start::failure_status(&error);
                    self.outbox.send(Update::Abort { rank, status, cause: format!("{error:#}") });
                    break;
                }
            }
        }
        let processes =
            launch.ranks.iter().zip(&self.ranks).filter_map(|(spec, rank)| Some((spec.rank, rank.pid?)));
        self.outbox.hold(Update::Started(processes.collect()));
        self.has_children = !self.ranks.is_empty();
        self.launch = Some(launch);
        self.next_scan = Some(Instant::now() + unswapped::SHORTEST_SCAN_GAP);
        Ok(())
    }

    fn accept_ranks(&mut self) {
        for (client, request) in self.rank_listener.answer(self.ranks.len()) {
            match request {
                Request::Hello { version: wire::VERSION, ticket } => {
                    let index = match ticket {
                        Some(ticket) => self
                            .index(ticket.rank)
                            .ok()
                            .filter(|_| ticket == self.rank_listener.ticket(ticket.rank)),
                        None => self.index_by_ancestry(client.pid),
                    };
                    match index {
                        Some(index) => self.admit(index, client),
                        None => refuse(client, "it is not a rank of this job"),
                    }
                }
                Request::Hello { .. } => refuse(client, "its library is from another version of Hawser"),
                Request::ForeignMpi => self.answer_guard(client),
                _ => {}
            }
        }
    }

    fn admit(&mut self, index: usize, client: Client) {
        let launch = self.launch.as_ref().expect("ranks come from a launch");
        let RankSpec { rank, app: app_number, .. } = launch.ranks[index];
        let place = RankInfo {
            rank,
            nodes: launch.nodes.clone(),
            universe_size: launch.universe_size,
            app_number,
            host_name: launch.host_name.clone(),
            // A spawned job shares its CPUs with its parents.
            is_oversubscribed: launch.ranks.len() + usize::from(launch.parent.is_some()) > self.cpus,
            parent: launch.parent.clone(),
        };
        // The rank's previous program may have ended since we last looked.
        self.serve(index);
        let had_program = self.ranks[index].has_program();
        self.ranks[index].admit(client, place);
        if !had_program && !self.dead.is_empty() {
            self.ranks[index].reply(&Reply::Died(self.dead.clone()));
        }
    }

    fn serve(&mut self, index: usize) {
        let launch = self.launch.as_ref().expect("ranks come from a launch");
        self.ranks[index].serve(&mut self.outbox, &mut self.store, launch);
    }

    fn take_signals(&mut self) -> Result<()> {
        while let Some(signal) = self.signals.take() {
            match signal {
                Signal::CHILD => self.reap(),
                Signal::TERM => self.outbox.send(Update::Terminated(None)),
                watchdog::WATCHDOG_DIED if getppid() != Some(self.watchdog) => {
                    bail!("the daemon's keeper was killed")
                }
                _ if self.spawner.is_in_step && MEANT_FOR_RANKS.contains(&signal) => {
                    self.outbox.send(Update::StepSignalled(signal.as_raw()))
                }
                _ => {}
            }
        }
        Ok(())
    }

    fn reap(&mut self) {
        loop {
            let reaped = wait(WaitOptions::NOHANG);
            self.has_children = reaped.is_ok();
            let Ok(Some((pid, status))) = reaped else { return };
            if let Some(index) = self.ranks.iter().position(|rank| rank.pid == Some(pid.as_raw_pid() as u32))
            {
                // Read its remaining requests first: a `Finalize` among them changes what its exit means.
                self.serve(index);
                if status.exit_status() == Some(0) {
                    self.check_for_missed_program(index);
                }
                let killed = status.terminating_signal().map(Exit::Signal);
                self.ranks[index].end(
                    killed.or(status.exit_status().map(Exit::Status)).unwrap_or(Exit::Unseen),
                    &mut self.outbox,
                );
            }
        }
    }

    fn meet_deadlines(&mut self) {
        for rank in self.ranks.iter_mut().filter(|rank| is_due(rank.deadline)) {
            rank.end(Exit::Unseen, &mut self.outbox);
        }
        if is_due(self.next_heartbeat) {
            self.next_heartbeat = self.link.has_only_login().then(|| Instant::now() + HEARTBEAT);
            if !self.is_done && self.link.has_only_login() && self.link.is_delivered() {
                self.link.send(&ToMpirun::Batch(Batch::default()));
            }
        }
        if is_due(self.next_scan) {
            self.scan();
        }
        if self.has_children {
            self.advance_shutdown();
        }
    }
}

fn refuse(mut client: Client, reason: &str) {
    client.socket.send(&Reply::Refused(reason.into()));
    client.socket.flush();
}
