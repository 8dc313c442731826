//! One rank as its daemon sees it: the process that was started, which may be a wrapper script, and the
//! MPI program that joined. `mpirun` is told of its end exactly once.

use std::time::{Duration, Instant};

use hawser_boot::wire::{ALL_RANKS, RankInfo, Reply, Request};
use hawser_sys::process::lineage;
use rustix::process::Signal;

use super::outbox::Outbox;
use super::pmi::{self, PmiServer};
use super::rank_listener::Client;
use super::store::{Lookup, Store};
use super::streams::OutputPipe;
use crate::control::{Exit, Launch, Phase};
use crate::report::Update;

/// When a program vanishes, its wrapper script has this long to exit with a status that tells more.
const WRAPPER_TIMEOUT: Duration = Duration::from_secs(1);

pub struct Rank {
    pub number: u32,
    /// The process that was started, until its end is reported.
    pub pid: Option<u32>,
    pub outputs: [OutputPipe; 2],
    pub phase: Phase,
    pub program: Option<Client>,
    /// When to stop waiting for the wrapper of a program that has vanished.
    pub deadline: Option<Instant>,
    pub pmi: PmiServer,
    /// How the wrapper ended, if `SIGTERM` took it and its program runs on, perhaps to save its work.
    wrappers_exit: Option<Exit>,
}

impl Rank {
    pub fn new(number: u32, pid: u32, outputs: [OutputPipe; 2], pmi: PmiServer) -> Rank {
        let (pid, phase) = (Some(pid), Phase::BeforeInit);
        Rank { number, pid, outputs, phase, program: None, deadline: None, pmi, wrappers_exit: None }
    }

    /// Whether an MPI program has joined as this rank, on Hawser or through PMI.
    pub fn has_program(&self) -> bool {
        self.program.is_some() || self.pmi.is_in_use()
    }

    pub fn may_write(&self) -> bool {
        self.has_program() || self.outputs.iter().any(OutputPipe::has_writers)
    }

    /// Answers a process of this rank that calls `MPI_Init`.
    pub fn admit(&mut self, mut client: Client, place: RankInfo) {
        let still_under_wrapper = || lineage(client.pid).any(|process| Some(process.id) == self.pid);
        let reply = match self.phase {
            _ if self.has_program() => Reply::Taken,
            Phase::BeforeInit if self.pid.is_some() => Reply::Welcome(place),
            // A script may run one MPI program after another.
            Phase::Finalized if still_under_wrapper() => Reply::Welcome(place),
            Phase::Finalized => Reply::Taken,
            _ => Reply::Refused(format!("rank {} has already ended", self.number)),
        };
        client.socket.send(&reply);
        client.socket.flush();
        if let Reply::Welcome(_) = reply {
            (self.phase, self.program) = (Phase::Initialized, Some(client));
        }
    }

    pub fn reply(&mut self, reply: &Reply) {
        if let Some(program) = &mut self.program {
            program.socket.send(reply);
            program.socket.flush();
        }
    }

    /// Handles all that the program has sent.
    pub fn serve(&mut self, outbox: &mut Outbox, store: &mut Store, launch: &Launch) {
        self.serve_program(outbox, store);
        let is_taken = self.program.is_some();
        self.pmi.serve(pmi::ServerContext { outbox, store, launch, phase: &mut self.phase, is_taken });
        if !self.has_program()
            && let Some(exit) = self.wrappers_exit.take()
        {
            let exit = if self.phase == Phase::Finalized { Exit::Status(0) } else { exit };
            outbox.send(Update::Ended { rank: self.number, exit, phase: self.phase });
        }
    }

    fn serve_program(&mut self, outbox: &mut Outbox, store: &mut Store) {
        while let Some(program) = &mut self.program {
            program.socket.flush();
            match program.socket.take() {
                Ok(Some(request)) => self.handle(request, outbox, store),
                Ok(None) if program.socket.fill() => {}
                Ok(None) if program.socket.is_open() => return,
                Ok(None) | Err(_) => {
                    self.program = None;
                    self.deadline =
                        (self.phase == Phase::Initialized).then(|| Instant::now() + WRAPPER_TIMEOUT);
                }
            }
        }
    }

    fn handle(&mut self, request: Request, outbox: &mut Outbox, store: &mut Store) {
        let me = self.number;
        match request {
            Request::Put { key, value } => {
                store.put(me, key.clone(), value.clone());
                outbox.send(Update::Put { rank: me, key, value: value.into() });
            }
            Request::Fence => outbox.arrive(me, true, false),
            Request::LastFence => outbox.arrive(me, false, false),
            Request::Expect(rank) => outbox.send(Update::Expect { rank }),
            Request::Secret => {
                // A session may start MPI again after MPI_Finalize.
                self.phase = Phase::Initialized;
                self.reply(&Reply::Secret(store.secret()));
            }
            Request::Propose { key, value } => {
                if let Lookup::Known(value) = store.propose(me, &key, value) {
                    self.reply(&Reply::Value { rank: ALL_RANKS, key, value });
                }
            }
            Request::Get { rank, key } => {
                if let Lookup::Known(value) = store.get(me, rank, &key) {
                    self.reply(&Reply::Value { rank, key, value });
                }
            }
            Request::Abort { status, cause } => outbox.send(Update::Abort { rank: me, status, cause }),
            Request::Crash { signal, report } => outbox.send(Update::Crashed { rank: me, signal, report }),
            Request::FailureNote(text) => outbox.send(Update::FailureNote(text)),
            Request::Finalize => self.phase = Phase::Finalized,
            Request::Hello { .. } | Request::ForeignMpi => {}
        }
    }

    pub fn end(&mut self, exit: Exit, outbox: &mut Outbox) {
        self.deadline = None;
        let Some(pid) = self.pid.take() else { return };
        // A forked child of the program keeps its socket open too.
        let runs_on =
            self.program.as_ref().is_some_and(|program| program.pid != pid && is_running(program.pid));
        if exit == Exit::Signal(Signal::TERM.as_raw()) && (runs_on || self.pmi.is_in_use()) {
            self.wrappers_exit = Some(exit);
            outbox.send(Update::Terminated(Some(self.number)));
        } else {
            outbox.send(Update::Ended { rank: self.number, exit, phase: self.phase });
        }
    }
}

fn is_running(pid: u32) -> bool {
    lineage(pid).next().is_some_and(|process| !process.has_ended())
}
