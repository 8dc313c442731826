//! One rank as its daemon sees it: the process that was started, which may be a wrapper script, and the
//! MPI program that joined. `mpirun` is told of its end exactly once.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use hawser_boot::wire::{ALL_RANKS, Place, Reply, Request};
use hawser_sys::process::lineage;
use rustix::process::Signal;

use super::door::Caller;
use super::pmi::{self, Pmi};
use super::streams::Outlet;
use crate::control::{Exit, Launch, Phase, Up};
use crate::session::Session;

/// When a program vanishes, its wrapper script has this long to exit with a status that tells more.
const WRAPPER_PATIENCE: Duration = Duration::from_secs(1);

/// The values that this node has fetched since the last fence, by owner and key.
pub type Cache = HashMap<(u32, String), Option<Vec<u8>>>;

pub struct Rank {
    pub number: u32,
    /// The process that was started, until its end is reported.
    pub pid: Option<u32>,
    pub outlets: [Outlet; 2],
    pub phase: Phase,
    pub program: Option<Caller>,
    /// When to stop waiting for the wrapper of a program that has vanished.
    pub deadline: Option<Instant>,
    pub pmi: Pmi,
    /// How the wrapper ended, if `SIGTERM` took it and its program runs on, perhaps to save its work.
    wrappers_exit: Option<Exit>,
}

impl Rank {
    pub fn new(number: u32, pid: u32, outlets: [Outlet; 2], pmi: Pmi) -> Rank {
        let (pid, phase) = (Some(pid), Phase::BeforeInit);
        Rank { number, pid, outlets, phase, program: None, deadline: None, pmi, wrappers_exit: None }
    }

    /// Whether an MPI program holds the rank's place, be it on Hawser or not.
    pub fn has_program(&self) -> bool {
        self.program.is_some() || self.pmi.is_in_use()
    }

    pub fn may_write(&self) -> bool {
        self.has_program() || self.outlets.iter().any(Outlet::has_writers)
    }

    /// Answers a process of this rank that calls `MPI_Init`.
    pub fn admit(&mut self, mut caller: Caller, place: Place) {
        let still_under_wrapper = || lineage(caller.pid).any(|process| Some(process.id) == self.pid);
        let reply = match self.phase {
            _ if self.has_program() => Reply::Taken,
            Phase::BeforeInit if self.pid.is_some() => Reply::Welcome(place),
            // A script may run one MPI program after another.
            Phase::Finalized if still_under_wrapper() => Reply::Welcome(place),
            Phase::Finalized => Reply::Taken,
            _ => Reply::Refused(format!("rank {} has already ended", self.number)),
        };
        caller.socket.send(&reply);
        caller.socket.flush();
        if let Reply::Welcome(_) = reply {
            (self.phase, self.program) = (Phase::Initialized, Some(caller));
        }
    }

    pub fn reply(&mut self, reply: &Reply) {
        if let Some(program) = &mut self.program {
            program.socket.send(reply);
            program.socket.flush();
        }
    }

    /// Handles all that the program has sent.
    pub fn serve(&mut self, link: &mut Session, cache: &Cache, launch: &Launch) {
        self.serve_program(link, cache);
        let is_taken = self.program.is_some();
        self.pmi.serve(pmi::Context { link, cache, launch, phase: &mut self.phase, is_taken });
        if !self.has_program()
            && let Some(exit) = self.wrappers_exit.take()
        {
            let exit = if self.phase == Phase::Finalized { Exit::Status(0) } else { exit };
            link.send(&Up::Ended { rank: self.number, exit, phase: self.phase });
        }
    }

    fn serve_program(&mut self, link: &mut Session, cache: &Cache) {
        while let Some(program) = &mut self.program {
            program.socket.flush();
            match program.socket.take() {
                Ok(Some(request)) => self.handle(request, link, cache),
                Ok(None) if program.socket.fill() => {}
                Ok(None) if program.socket.is_open() => return,
                Ok(None) | Err(_) => {
                    self.program = None;
                    self.deadline =
                        (self.phase == Phase::Initialized).then(|| Instant::now() + WRAPPER_PATIENCE);
                }
            }
        }
    }

    fn handle(&mut self, request: Request, link: &mut Session, cache: &Cache) {
        let me = self.number;
        match request {
            Request::Put { key, value } => link.send(&Up::Put { rank: me, key, value }),
            Request::Fence => link.send(&Up::Fence { rank: me }),
            Request::LastFence => link.send(&Up::LastFence { rank: me }),
            Request::Expect(rank) => link.send(&Up::Expect { rank }),
            Request::Propose { key, value } => {
                // A session may start MPI again after MPI_Finalize.
                self.phase = Phase::Initialized;
                match cache.get(&(ALL_RANKS, key.clone())) {
                    Some(value) => self.reply(&Reply::Value { rank: ALL_RANKS, key, value: value.clone() }),
                    None => link.send(&Up::Propose { asker: me, key, value }),
                }
            }
            Request::Get { rank, key } => match cache.get(&(rank, key.clone())) {
                Some(value) => self.reply(&Reply::Value { rank, key, value: value.clone() }),
                None => link.send(&Up::Get { asker: me, rank, key }),
            },
            Request::Abort { status, cause } => link.send(&Up::Abort { rank: me, status, cause }),
            Request::Crash { signal, report } => link.send(&Up::Crashed { rank: me, signal, report }),
            Request::Postscript(text) => link.send(&Up::Postscript(text)),
            Request::Finalize => self.phase = Phase::Finalized,
            Request::Hello { .. } | Request::ForeignMpi => {}
        }
    }

    pub fn end(&mut self, exit: Exit, link: &mut Session) {
        self.deadline = None;
        let Some(pid) = self.pid.take() else { return };
        // A forked child of the program keeps its socket open too.
        let runs_on =
            self.program.as_ref().is_some_and(|program| program.pid != pid && is_running(program.pid));
        if exit == Exit::Signal(Signal::TERM.as_raw()) && (runs_on || self.pmi.is_in_use()) {
            self.wrappers_exit = Some(exit);
            link.send(&Up::Terminated(Some(self.number)));
        } else {
            link.send(&Up::Ended { rank: self.number, exit, phase: self.phase });
        }
    }
}

fn is_running(pid: u32) -> bool {
    lineage(pid).next().is_some_and(|process| !process.has_ended())
}
