//! A running job: `mpirun`'s event loop.
//!
//! The first failure decides the exit status and is the only one that the user hears of. It is printed
//! last, after all that the ranks wrote.

mod debugger;
mod ending;
mod losses;
mod reports;
mod silence;
mod start;
mod survival;
mod time_limit;

use std::collections::HashMap;
use std::os::fd::AsFd;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use anyhow::Result;
use hawser_boot::abort_message;
use hawser_sys::signals::{Signals, is_ignored};
use rustix::process::{Signal, getpid, kill_process};

use super::agent::Agent;
use super::daemon_handle::DaemonHandle;
use super::fan_out::Relays;
use super::input::Input;
use super::kvs::KeyValueStore;
use super::placement::{Machine, Placement};
use super::plan::LaunchPlan;
use super::printer::{Printer, Progress};
use super::traffic::Traffic;
use super::verdict;
use crate::control::{OUTPUT_WINDOW_BYTES, OutputSource, ToDaemon, ToMpirun};
use crate::control_link::{
    ControlLink, ControlListener, Credentials, Failover, LinkEvent, ListenAddress, Loss, Role,
};
use crate::poller::{Poller, is_due};

/// How long processes may outlast a failure before they are killed.
const GRACE: Duration = Duration::from_secs(1);
/// How much longer we wait for a daemon that says nothing, or for the exit of an agent that has hung up.
const PATIENCE: Duration = Duration::from_millis(1500);

#[derive(Clone, Copy, PartialEq)]
enum Event {
    Node(usize, Option<LinkEvent>),
    Listener,
    Step,
    Signal,
    Printer,
    Input,
}

#[derive(Default)]
struct Node {
    /// Absent for a host that is not needed, and once its daemon is gone.
    link: Option<DaemonHandle>,
    /// Known once its daemon has answered.
    machine: Option<Machine>,
    /// Its daemon has yet to call back.
    is_awaited: bool,
    /// The host that it reports through.
    parent: Option<usize>,
    /// Where its daemon listens.
    address: Option<ListenAddress>,
    inbox: reports::Inbox,
    done: bool,
    /// When to stop waiting for it.
    deadline: Option<Instant>,
}

impl Node {
    fn session(&mut self) -> Option<&mut ControlLink> {
        self.link.as_mut()?.session()
    }
}

struct Job {
    plan: LaunchPlan,
    nodes: Vec<Node>,
    /// Only in a job with a remote host.
    listener: Option<ControlListener>,
    /// The `srun`s that start the daemons.
    steps: Vec<Agent>,
    start: start::Start,
    silence: silence::Silence,
    losses: losses::Losses,
    deaths: survival::Deaths,
    /// Declared after `nodes`, and so dropped after them: the relays run until the nodes' links close.
    relays: Relays,
    /// By rank. Empty until every daemon has answered.
    placements: Vec<Placement>,
    /// Ranks and their processes, until all are known.
    processes: Vec<(u32, u32)>,
    kvs: KeyValueStore,
    signals: Signals,
    printer: Printer,
    unprinted_bytes: usize,
    /// What has been printed of each stream since its daemon was last told.
    printed_bytes: HashMap<OutputSource, usize>,
    traffic: Option<Traffic>,
    input: Input,
    /// The exit status and the message.
    failure: Option<(i32, Option<String>)>,
    /// Once the job is ending, how long a daemon may stay silent.
    ending: Option<Duration>,
    /// Whether the job is being aborted. One that ends normally waits for all of its output.
    is_aborting: bool,
    /// `SIGTERM` has come from outside, and the ranks may be writing a checkpoint.
    is_saving: bool,
    /// When the daemons kill what is left.
    kill_at: Option<Instant>,
    /// What they have killed, by host.
    killed: Vec<(usize, String)>,
    /// What to add to the message of a failure.
    failure_notes: Vec<String>,
    has_unswapped: bool,
    may_tell_of_unswapped: bool,
    /// Once the user has asked us to stop, when we leave even if nobody reads our output.
    leave_at: Option<Instant>,
    /// From this time on, another Ctrl-C kills the job at once.
    impatient_from: Option<Instant>,
    out_of_time_at: Option<Instant>,
    /// Asks the ranks what they are doing, before the time limit ends them.
    survey: Option<JoinHandle<Result<String>>>,
    output_lost: bool,
    printed_all: bool,
}

pub enum Ending {
    Status(i32),
    /// No rank runs any more, and this is the plan of the next start.
    Restart(Box<LaunchPlan>),
}

pub fn run(mut plan: LaunchPlan) -> Result<Ending> {
    if !plan.settings.swap {
        // The daemons and the guard read no file of settings.
        plan.options.environment.push((crate::daemon::swap::SWITCH.into(), "0".into()));
    }
    use Signal as S;
    let mut caught = vec![S::CHILD, S::INT, S::TERM, S::QUIT, S::USR1, S::USR2, S::ALARM, S::TSTP, S::CONT];
    // Under nohup the job outlives its terminal.
    caught.extend((!is_ignored(S::HUP)).then_some(S::HUP));
    let signals = Signals::catch(&caught)?;
    let mut job = Job {
        listener: None,
        steps: Vec::new(),
        start: start::Start::default(),
        silence: silence::Silence::new(),
        losses: losses::Losses::default(),
        deaths: survival::Deaths::default(),
        relays: Relays::default(),
        nodes: plan.map_request.names.iter().map(|_| Node::default()).collect(),
        out_of_time_at: plan.ends_at,
        survey: None,
        traffic: plan.options.shows_traffic.then(Traffic::default),
        may_tell_of_unswapped: plan.settings.swap && !plan.options.is_quiet,
        plan,
        placements: Vec::new(),
        processes: Vec::new(),
        kvs: KeyValueStore::default(),
        signals,
        printer: Printer::start()?,
        unprinted_bytes: 0,
        printed_bytes: HashMap::new(),
        input: Input::default(),
        failure: None,
        ending: None,
        is_aborting: false,
        is_saving: false,
        kill_at: None,
        killed: Vec::new(),
        failure_notes: Vec::new(),
        has_unswapped: false,
        leave_at: None,
        impatient_from: None,
        output_lost: false,
        printed_all: false,
    };
    job.start_daemons()?;
    while job.may_have_processes() && !is_due(job.leave_at) {
        job.turn()?;
    }
    job.steps.iter_mut().for_each(|srun| _ = srun.await_exit(PATIENCE));
    job.traffic.iter().for_each(|traffic| job.printer.say(traffic.to_string()));
    job.judge_deaths();
    let restart = job.plan_restart();
    let restarts = restart.is_some();
    let final_message = restart.or_else(|| job.final_message());
    job.printer.finish(final_message);
    job.leave_at = (job.leave_at.is_some() || job.is_saving).then(|| Instant::now() + GRACE / 4);
    job.is_saving = false;
    while !job.printed_all && !is_due(job.leave_at) {
        job.turn()?;
    }
    if restarts && job.is_restarting() {
        return Ok(Ending::Restart(Box::new(job.plan)));
    }
    Ok(Ending::Status(job.failure.map_or(job.output_lost.into(), |(status, _)| status)))
}

impl Job {
    fn may_have_processes(&self) -> bool {
        self.nodes.iter().any(|node| node.link.is_some() || node.is_awaited) || self.next_fencing().is_some()
    }

    fn turn(&mut self) -> Result<()> {
        self.flush();
        let mut poller = Poller::new();
        // A signal to the whole process tree also kills ranks, and is then the cause to report.
        poller.readable(self.signals.as_fd(), Event::Signal);
        poller.readable(self.printer.bell(), Event::Printer);
        for (host, node) in self.nodes.iter().enumerate() {
            if let Some(link) = &node.link {
                link.watch(&mut poller, |part| Event::Node(host, part));
                poller.until(node.deadline);
            }
        }
        self.listener.iter().for_each(|listener| listener.watch(&mut poller, Event::Listener));
        self.steps.iter().filter_map(Agent::errors).for_each(|errors| poller.readable(errors, Event::Step));
        if self.ending.is_none() {
            self.input.watch(&mut poller, Event::Input);
        }
        poller.until(self.out_of_time_at.filter(|_| self.kill_at.is_none()));
        poller.until(self.leave_at);
        poller.until(self.next_silence_check());
        poller.until(self.next_fencing());
        for event in poller.wait()? {
            match event {
                Event::Node(host, part) => self.attend(host, part),
                Event::Listener => self.accept_daemons(),
                Event::Step => self.steps.iter_mut().for_each(Agent::listen),
                Event::Signal => self.take_signals()?,
                Event::Printer => self.follow_printer(),
                Event::Input => {
                    if let Some(piece) = self.input.read() {
                        let piece = ToDaemon::Input(piece);
                        self.input.hosts.clone().into_iter().for_each(|host| self.send(host, &piece));
                    }
                }
            }
        }
        self.check_time_limit();
        self.check_step();
        self.check_reader();
        for host in 0..self.nodes.len() {
            self.listen(host);
            self.report_move(host);
            while let Some(path) = self.nodes[host].session().and_then(ControlLink::take_damage) {
                self.report_damage(host, &path, false);
            }
            self.report_outage(host);
            self.retire_if_gone(host);
        }
        self.check_fencing();
        self.check_silence();
        Ok(())
    }

    fn flush(&mut self) {
        self.nodes.iter_mut().filter_map(Node::session).for_each(ControlLink::flush);
    }

    fn broadcast(&mut self, message: &ToDaemon) {
        let ready = self.nodes.iter_mut().filter(|node| node.machine.is_some());
        ready.filter_map(Node::session).for_each(|session| session.send(message));
    }

    fn send(&mut self, host: usize, message: &ToDaemon) {
        if let Some(session) = self.nodes[host].session() {
            session.send(message);
        }
    }

    fn attend(&mut self, host: usize, part: Option<LinkEvent>) {
        if let Some(Err(error)) = self.nodes[host].link.as_mut().map(|link| link.attend(part)) {
            self.lose(host, &format!("{error:#}"));
        }
    }

    fn report_move(&mut self, host: usize) {
        let done = self.nodes[host].done;
        if let Some(Failover { from, cause, to }) =
            self.nodes[host].session().and_then(|session| session.take_failover(done))
        {
            let (here, there) = (&self.plan.this_host, &self.plan.map_request.names[host]);
            self.printer.say(format!(
                "control traffic between {here} and {there} moved from {from}, which {cause}, to {to}. Nothing was lost."
            ));
        }
    }

    fn report_damage(&mut self, host: usize, path: &str, is_at_daemon: bool) {
        let (here, there) = (&self.plan.this_host, &self.plan.map_request.names[host]);
        let (near, far) = if is_at_daemon { (there, here) } else { (here, there) };
        self.printer.say(format!(
            "{near} received damaged control traffic from {far} over {path}. A checksum caught it, and it is sent again. \
             To check it: hawser doctor {near} {far}."
        ));
    }

    fn report_outage(&mut self, host: usize) {
        if let Some(is_silent) = self.nodes[host].session().and_then(ControlLink::take_outage_news) {
            let name = &self.plan.map_request.names[host];
            self.printer.say(match is_silent {
                true => verdict::silent(name, self.plan.settings.patience),
                false => format!("{name} answers mpirun again. Nothing was lost."),
            });
        }
    }

    fn listen(&mut self, host: usize) {
        let Some(link) = &mut self.nodes[host].link else { return };
        match link.receive() {
            Ok(messages) => messages.into_iter().for_each(|message| self.handle(host, message)),
            Err(error) => self.lose(host, &format!("{error:#}")),
        }
    }

    fn handle(&mut self, host: usize, message: ToMpirun) {
        if let Some(silence) = self.ending {
            self.nodes[host].deadline = Some(Instant::now() + silence);
        }
        self.traffic.iter_mut().for_each(|traffic| traffic.count(host, &message));
        match message {
            ToMpirun::Ready { topology, cpus } => self.welcome(host, Machine { topology, cpus }),
            ToMpirun::Routes(daemon) => {
                if let (Some(listener), Some(session)) = (&self.listener, self.nodes[host].session()) {
                    let credentials = Credentials { secret: listener.secret, role: Role::Mpirun, host };
                    session.add_routes(credentials, &daemon, self.plan.settings.patience);
                }
                self.nodes[host].address = Some(daemon);
                let children = (0..self.nodes.len()).filter(|child| self.nodes[*child].parent == Some(host));
                Vec::from_iter(children).into_iter().for_each(|child| self.introduce_parent(child));
            }
            ToMpirun::Batch(batch) => self.take_batch(host, batch),
            ToMpirun::Damaged(path) => self.report_damage(host, &path, true),
            ToMpirun::Done => self.nodes[host].done = true,
        }
    }

    fn blame(&mut self, rank: u32, status: i32, cause: &str) {
        let host = &self.plan.map_request.names[self.placements[rank as usize].host];
        let message = abort_message(rank, host, cause).to_string();
        self.fail(status, Some(message));
    }

    fn fail(&mut self, status: i32, message: Option<String>) {
        self.failure.get_or_insert((status, message));
    }

    fn retire_if_gone(&mut self, host: usize) {
        let (is_restarting, node) = (self.is_restarting(), &mut self.nodes[host]);
        let Some(link) = &mut node.link else { return };
        if let Some(Loss::Unreachable(outage)) = link.loss().filter(|_| !node.done) {
            let message = verdict::unreachable(&self.plan.map_request.names[host], outage);
            let reason = format!("out of reach for {} s", outage.length.as_secs_f64());
            return self.give_up(host, &reason, message);
        }
        let hung_up = node.done || !link.is_open();
        // What a login leaves in the background can hold the link open when the agent is long gone.
        let exited = (hung_up || node.machine.is_none()) && link.has_exited();
        if hung_up || exited {
            node.deadline.get_or_insert(Instant::now() + PATIENCE);
        }
        if !(hung_up && link.is_over(node.done) || is_due(node.deadline)) {
            return;
        }
        if node.done {
            // The daemon stays until its last message is acknowledged, and its agent may have left before it.
            link.session().into_iter().for_each(ControlLink::flush);
            node.link = None;
        } else if hung_up || exited {
            let explanation = link.explain();
            self.lose(host, &explanation);
        } else if self.kill_at.is_none()
            && self.is_aborting
            && link.session().is_some_and(|link| !link.is_probing())
        {
            // Its ranks are still saving their work.
            node.deadline = self.ending.map(|silence| Instant::now() + silence);
        } else if !self.is_aborting || self.unprinted_bytes > 0 || is_restarting && node.machine.is_some() {
            // It may be stopped, or out of reach for a while, or silent only because our reader is. A restart must
            // know that its ranks have ended.
            node.deadline = Some(Instant::now() + PATIENCE);
        } else {
            self.lose(host, "it does not answer");
        }
    }

    fn lose(&mut self, host: usize, reason: &str) {
        if self.awaits_again(host) {
            return;
        }
        let what = match self.nodes[host].machine {
            None => self.plan.cannot_start(host),
            Some(_) => {
                format!("lost the daemon on {}, which ends the job", self.plan.map_request.names[host])
            }
        };
        self.give_up(host, reason, format!("{what}: {reason}"));
    }

    fn give_up(&mut self, host: usize, reason: &str, message: String) {
        if self.outlive_host(host, reason) {
            return;
        }
        self.nodes[host].link = None;
        self.fail(1, Some(message));
        self.end(Some(Signal::TERM), self.grace_after_loss());
    }

    fn take_signals(&mut self) -> Result<()> {
        while let Some(signal) = self.signals.take() {
            let number = signal.as_raw();
            match signal {
                // Nothing to do: the agents are checked after every event.
                Signal::CHILD => {}
                Signal::USR1 | Signal::USR2 | Signal::ALARM => self.broadcast(&ToDaemon::SignalRanks(number)),
                Signal::CONT => self.broadcast(&ToDaemon::SignalAll(number)),
                Signal::TSTP => {
                    self.broadcast(&ToDaemon::SignalAll(Signal::STOP.as_raw()));
                    self.flush();
                    kill_process(getpid(), Signal::STOP)?;
                }
                _ => self.interrupt(signal),
            }
        }
        Ok(())
    }

    fn follow_printer(&mut self) {
        for progress in self.printer.progress() {
            match progress {
                Progress::Printed(source, bytes) => {
                    self.unprinted_bytes -= bytes;
                    self.leave_at.take_if(|_| self.is_saving);
                    let host = self.placements[source.rank as usize].host;
                    let printed = self.printed_bytes.entry(source).or_default();
                    *printed += bytes;
                    // A rank that prints little costs no message.
                    if *printed >= OUTPUT_WINDOW_BYTES / 4 {
                        let bytes = std::mem::take(printed);
                        self.send(host, &ToDaemon::Printed { source, bytes });
                    }
                    self.nodes[host].deadline = self.ending.map(|silence| Instant::now() + silence);
                }
                // As for any program in a pipeline whose reader has seen enough.
                Progress::ReaderGone => {
                    self.losses.is_final = true;
                    self.fail(128 + Signal::PIPE.as_raw(), None);
                    self.end(Some(Signal::TERM), GRACE);
                }
                // A full disk under the log is no reason to lose the run.
                Progress::OutputLost => self.output_lost = true,
                Progress::Finished => self.printed_all = true,
            }
        }
    }
}
