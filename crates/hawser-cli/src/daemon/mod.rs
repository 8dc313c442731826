//! The daemon on each node of a job: it starts the ranks, relays for them, and reports how they end.
//!
//! It decides nothing about the job; `mpirun` does. It outlives the login that started it. When it loses
//! `mpirun` for good, it kills every process below it.

mod callback;
mod door;
mod edits;
mod ending;
mod keeper;
mod pmi;
mod rank;
mod relay;
mod start;
mod strays;
mod streams;
pub mod swap;
mod tripwire;

use std::ffi::OsString;
use std::io::{Write, stdin, stdout};
use std::os::fd::AsFd;
use std::path::Path;
use std::process::ExitCode;
use std::time::Instant;

use anyhow::{Context, Result, bail, ensure};
use hawser_boot::wire::{self, Place, Reply, Request};
use hawser_sys::process::{expects_signal, lineage};
use hawser_sys::signals::Signals;
use rustix::process::{Pid, Signal, WaitOptions, getpid, getppid, wait};

use self::door::{Caller, Door};
use self::ending::Ending;
use self::rank::{Cache, Rank};
use self::start::Starter;
pub use self::start::find_program;
use self::streams::Inlet;
use self::swap::Swap;
use self::tripwire::Tripwire;
use crate::control::{self, Down, Exit, Launch, Slot, Up, WHOLE_JOB};
use crate::framed::Framed;
use crate::poller::{Poller, is_due, raise_descriptor_limit};
use crate::session::{Badge, Gate, Part, Role, Session, Welcome};
use crate::topology::Topology;
use crate::tree::Tree;

/// Batch systems send the user's signals to every process of a job. These would end the daemon.
const MEANT_FOR_RANKS: [Signal; 11] = {
    use Signal as S;
    [S::INT, S::QUIT, S::ABORT, S::USR1, S::USR2, S::ALARM, S::XCPU, S::VTALARM, S::PROF, S::IO, S::POWER]
};

pub fn main(arguments: &[OsString]) -> Result<ExitCode> {
    if arguments == ["relay"] {
        return relay::main();
    }
    let signals = Signals::catch(
        &[&[Signal::CHILD, Signal::TERM, keeper::KEEPER_DIED][..], &MEANT_FOR_RANKS].concat(),
    )?;
    let keeper = getpid();
    if let Some(daemon) = keeper::split().context("cannot start the daemon")? {
        return Ok(keeper::keep(daemon)?.into());
    }
    let outcome = Daemon::new(signals, keeper, arguments).and_then(|mut daemon| daemon.run());
    keeper::kill_and_reap_all();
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
    Link(Part),
    Gate,
    Door,
    Signal,
    Input,
    Tripwire,
    Request(usize),
    Output(usize, usize),
}

struct Daemon {
    link: Session,
    /// Only on a remote host.
    gate: Option<Gate>,
    keeper: Pid,
    signals: Signals,
    door: Door,
    starter: Starter,
    cpus: usize,
    launch: Option<Launch>,
    /// In ascending order, and so in the order of `launch.ranks`.
    ranks: Vec<Rank>,
    inlet: Inlet,
    cache: Cache,
    has_children: bool,
    started: Instant,
    next_inspection: Option<Instant>,
    tripwire: Option<Tripwire>,
    tripped_at: Option<Instant>,
    ending: Ending,
}

impl Daemon {
    fn new(signals: Signals, keeper: Pid, arguments: &[OsString]) -> Result<Daemon> {
        let open_files = raise_descriptor_limit();
        let starter =
            Starter { swap: Swap::new(&Tree::locate()?)?, open_files, is_in_step: arguments == ["call"] };
        let door = Door::open().context("cannot open a socket for ranks")?;
        // This heeds the affinity mask and the cgroup's quota.
        let cpus = std::thread::available_parallelism()?.get();

        let (login, name) = callback::reach_mpirun(arguments)?;
        let mut link = Session::new(login, name);
        link.send(&Up::Ready { topology: Topology::of_this_host(), cpus: cpus as u32 });
        Ok(Daemon {
            link,
            gate: None,
            keeper,
            signals,
            door,
            starter,
            cpus,
            launch: None,
            ranks: Vec::new(),
            inlet: Inlet::default(),
            cache: Cache::new(),
            has_children: false,
            started: Instant::now(),
            next_inspection: None,
            tripwire: None,
            tripped_at: None,
            ending: Ending::default(),
        })
    }

    fn run(&mut self) -> Result<()> {
        while !self.try_to_finish() {
            self.turn()?;
            ensure!(self.link.loss().is_none(), "the daemon lost mpirun, and killed its ranks");
        }
        self.link.send(&Up::Done);
        while !self.link.is_delivered() && self.link.loss().is_none() {
            self.turn()?;
        }
        Ok(())
    }

    fn turn(&mut self) -> Result<()> {
        self.link.flush();
        for event in self.wait()? {
            match event {
                Event::Link(part) => self.link.attend(part),
                Event::Gate => {
                    self.gate.iter_mut().flat_map(Gate::answer).for_each(|new| self.link.adopt(new))
                }
                Event::Door => self.answer_door(),
                Event::Signal => self.take_signals()?,
                Event::Tripwire => self.read_tripwire(),
                Event::Input => self.inlet.forward(&mut self.link),
                Event::Request(index) => self.serve(index),
                Event::Output(index, stream) => {
                    self.ranks[index].outlets[stream].forward(&mut self.link, false)
                }
            }
        }
        self.link.meet_deadlines();
        // It is for mpirun to tell the user.
        _ = self.link.take_move(false);
        self.obey_mpirun()?;
        self.meet_deadlines();
        Ok(())
    }

    fn wait(&self) -> std::io::Result<Vec<Event>> {
        let mut poller = Poller::new();
        self.link.watch(&mut poller, Event::Link);
        self.gate.iter().for_each(|gate| gate.watch(&mut poller, Event::Gate));
        self.door.watch(&mut poller, Event::Door);
        poller.readable(self.signals.as_fd(), Event::Signal);
        if let Some(tripwire) = self.tripwire.as_ref().filter(|_| self.next_inspection.is_some()) {
            poller.readable(tripwire.as_fd(), Event::Tripwire);
        }
        self.inlet.pending().for_each(|fd| poller.writable(fd, Event::Input));
        for (index, rank) in self.ranks.iter().enumerate() {
            for (stream, outlet) in rank.outlets.iter().enumerate() {
                if let Some(fd) = outlet.wanted(&self.link) {
                    poller.readable(fd, Event::Output(index, stream));
                }
            }
            if let Some(program) = &rank.program {
                program.socket.watch(&mut poller, Event::Request(index));
            }
            rank.pmi.socket().into_iter().for_each(|fd| poller.readable(fd, Event::Request(index)));
            poller.until(rank.deadline);
        }
        poller.until(self.next_inspection);
        poller.until(self.ending.deadline().filter(|_| self.has_children));
        poller.wait()
    }

    fn obey_mpirun(&mut self) -> Result<()> {
        while let Some(order) = self.link.take()? {
            match order {
                Down::Routes { secret, host, mpirun, patience, ports } => {
                    self.link.add_routes(Badge { secret, role: Role::Daemon, host }, &mpirun, patience);
                    // A host that lets us listen nowhere can still run the job.
                    self.gate = Gate::open(secret, Welcome::MpirunFor { host }, &ports).ok();
                    self.gate.iter().for_each(|gate| self.link.send(&Up::Routes(gate.whereabouts.clone())));
                }
                Down::Launch(launch) => self.start_ranks(launch)?,
                Down::Input(piece) => self.inlet.accept(piece),
                Down::Printed { source, bytes } => {
                    let index = self.index(source.rank)?;
                    self.ranks[index].outlets[source.stream as usize].printed(bytes, &mut self.link)
                }
                Down::Fenced => {
                    self.cache.clear();
                    for rank in &mut self.ranks {
                        rank.reply(&Reply::Fenced);
                        rank.pmi.pass_barrier();
                    }
                }
                Down::Value { asker, rank, key, value } => {
                    if value.is_some() {
                        self.cache.insert((rank, key.clone()), value.clone());
                    }
                    let index = self.index(asker)?;
                    match rank {
                        WHOLE_JOB => self.ranks[index].pmi.take_value(value.as_deref()),
                        _ => self.ranks[index].reply(&Reply::Value { rank, key, value }),
                    }
                }
                Down::SignalRanks(number) => {
                    let signal = Signal::from_named_raw(number).context("unknown signal")?;
                    let target = |rank: &Rank| rank.program.as_ref().map(|program| program.pid).or(rank.pid);
                    let expecting =
                        self.ranks.iter().filter_map(target).filter(|pid| expects_signal(*pid, signal));
                    expecting.for_each(|pid| keeper::signal(pid, signal));
                }
                Down::SignalAll(number) => {
                    keeper::signal_all(Signal::from_named_raw(number).context("unknown signal")?)
                }
                Down::End { grace } => self.ending.kill_within(grace),
                Down::Drain => {
                    self.inlet.accept(Vec::new());
                    self.ending.drain();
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
        if !Path::new(&launch.directory).is_dir() {
            launch.directory = std::env::current_dir()?.into();
            self.link.send(&Up::NoDirectory(launch.directory.clone()));
        }
        self.tripwire = Tripwire::set(&launch, self.starter.swap.folder());
        for (index, &Slot { rank, .. }) in launch.ranks.iter().enumerate() {
            match self.starter.start(&launch, index, &self.door.ticket(rank), &mut self.inlet) {
                Ok(started) => self.ranks.push(started),
                Err(error) => {
                    let status = start::failure_status(&error);
                    self.link.send(&Up::Abort { rank, status, cause: format!("{error:#}") });
                    break;
                }
            }
        }
        self.has_children = !self.ranks.is_empty();
        self.launch = Some(launch);
        self.next_inspection = Some(Instant::now() + strays::SHORTEST_INSPECTION_GAP);
        Ok(())
    }

    fn answer_door(&mut self) {
        for (caller, request) in self.door.answer(self.ranks.len()) {
            match request {
                Request::Hello { version: wire::VERSION, ticket } => {
                    let index = match ticket {
                        Some(ticket) => {
                            self.index(ticket.rank).ok().filter(|_| ticket == self.door.ticket(ticket.rank))
                        }
                        None => self.index_by_ancestry(caller.pid),
                    };
                    match index {
                        Some(index) => self.admit(index, caller),
                        None => refuse(caller, "it is not a rank of this job"),
                    }
                }
                Request::Hello { .. } => refuse(caller, "its library is from another version of Hawser"),
                Request::ForeignMpi => self.answer_guard(caller),
                _ => {}
            }
        }
    }

    fn admit(&mut self, index: usize, caller: Caller) {
        let launch = self.launch.as_ref().expect("ranks come from a launch");
        let Slot { rank, app: app_number, .. } = launch.ranks[index];
        let place = Place {
            rank,
            nodes: launch.nodes.clone(),
            universe_size: launch.universe_size,
            app_number,
            host_name: launch.host_name.clone(),
            // A spawned job shares its CPUs with its parents.
            crowded: launch.ranks.len() + usize::from(launch.parent.is_some()) > self.cpus,
            parent: launch.parent.clone(),
        };
        // The rank's previous program may have ended since we last looked.
        self.serve(index);
        self.ranks[index].admit(caller, place);
    }

    fn serve(&mut self, index: usize) {
        let launch = self.launch.as_ref().expect("ranks come from a launch");
        self.ranks[index].serve(&mut self.link, &self.cache, launch);
    }

    fn take_signals(&mut self) -> Result<()> {
        while let Some(signal) = self.signals.take() {
            match signal {
                Signal::CHILD => self.reap(),
                Signal::TERM => self.link.send(&Up::Terminated(None)),
                keeper::KEEPER_DIED if getppid() != Some(self.keeper) => {
                    bail!("the daemon's keeper was killed")
                }
                _ if self.starter.is_in_step && MEANT_FOR_RANKS.contains(&signal) => {
                    self.link.send(&Up::StepSignalled(signal.as_raw()))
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
                // Its last words decide what its exit means.
                self.serve(index);
                if status.exit_status() == Some(0) {
                    self.check_for_missed_stray(index);
                }
                let killed = status.terminating_signal().map(Exit::Signal);
                self.ranks[index].end(
                    killed.or(status.exit_status().map(Exit::Status)).unwrap_or(Exit::Unseen),
                    &mut self.link,
                );
            }
        }
    }

    fn meet_deadlines(&mut self) {
        for rank in self.ranks.iter_mut().filter(|rank| is_due(rank.deadline)) {
            rank.end(Exit::Unseen, &mut self.link);
        }
        if is_due(self.next_inspection) {
            self.inspect();
        }
        if self.has_children {
            self.advance_ending();
        }
    }
}

fn refuse(mut caller: Caller, reason: &str) {
    caller.socket.send(&Reply::Refused(reason.into()));
    caller.socket.flush();
}
