//! The process's one engine: its lock, its life from `MPI_Init` to `MPI_Finalize`, and ending the job.

mod agreement;
mod blocking;
mod bridge;
mod child;
mod derive;
mod exchange;
mod life;
mod lookout;
mod names;
mod ports;
mod service;
mod spawn;
mod startup;
mod wait;
mod window;
mod window_memory;

use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;
use std::sync::atomic::{AtomicU8, Ordering};
use std::sync::{Arc, OnceLock};

pub(crate) use agreement::{Driver, Thread, complete_for_worker};
pub(crate) use exchange::lend;
use hawser_boot::Launcher;
use hawser_net::ProcessTable;
use hawser_net::shm::{Presence, Segment};
use hawser_proto::{Error, Result, error};
use hawser_sys::biased_lock::{BiasedLock, Entered, Locked};
pub use life::{close_session, finalize, init, is_forked_child, open_session};
pub use lookout::takes_gpu_buffers;
pub use names::{lookup_name, publish_name, unpublish_name};
pub use ports::{close_port, open_port};
pub use spawn::Program;
pub(crate) use startup::DOORBELL_KEY;
use wait::{Idleness, Sleeper};
pub use window_memory::Origin;
pub(crate) use window_memory::host_mark;

use crate::health::{self, EventAggregator, Monitor};
use crate::{CommId, Engine};

pub(crate) static STATE: BiasedLock<Option<State>> = BiasedLock::new(None);
static STAGE: AtomicU8 = AtomicU8::new(Stage::Fresh as u8);
static LAUNCHER: OnceLock<Launcher> = OnceLock::new();

enum Stage {
    Fresh,
    Running,
    Finalized,
}

pub(crate) struct State {
    pub engine: Engine,
    lookout: lookout::Lookout,
    /// Also without shared memory: a segment of one holds the rank's doorbell and the word it sleeps on.
    segment: Arc<Segment>,
    /// How long tests and probes have found nothing.
    idleness: Idleness,
    business: wait::Business,
    service: Option<service::Service>,
    pub monitor: Option<Monitor>,
    /// The threads that sleep in a wait.
    pub sleepers: Vec<Sleeper>,
    /// Counts the polls in which a thread of ours found something.
    pub background_work: u64,
    /// Whether the program's threads may be in MPI at once.
    pub allows_threads: bool,
    report: bool,
    pub events: EventAggregator,
    pub processes: Arc<ProcessTable>,
    /// That of this rank's endpoint, once it has one.
    address: Option<Vec<u8>>,
    /// How many are open.
    pub sessions: usize,
    parent: Option<CommId>,
}

impl State {
    /// Polls the engine, and passes on what the user should hear.
    #[inline(always)]
    fn poll(&mut self) -> Result<bool> {
        let outcome = self.engine.poll();
        if let Some(news) = self.engine.take_news() {
            self.events.pass_on(news, &mut self.engine);
        }
        outcome
    }

    /// For our own threads.
    fn poll_in_background(&mut self) -> Result<bool> {
        self.poll().inspect(|any| self.background_work += u64::from(*any))
    }

    fn presence(&self) -> &Presence {
        self.segment.presence(self.segment.me())
    }
}

/// The locked engine, with the calls that wait. Those release the lock between polls.
///
/// Never call user code while holding one.
pub struct Mpi(Locked<Option<State>>);

#[inline(always)]
pub fn lock() -> Result<Mpi> {
    let mut state = STATE.lock().ok_or_else(reentered)?;
    if state.as_ref().is_some_and(|state| state.lookout.is_due()) {
        state = lookout::look(state);
    }
    if state.is_some() { Ok(Mpi(state)) } else { Err(not_running()) }
}

/// The engine, if this thread can have it with plain stores and no buffer can be on a GPU. It is for the calls named `_express`.
#[inline(always)]
pub fn express() -> Option<impl DerefMut<Target = Engine>> {
    struct Express {
        _held: Entered<Option<State>>,
        engine: NonNull<Engine>,
    }
    impl Deref for Express {
        type Target = Engine;

        #[inline(always)]
        fn deref(&self) -> &Engine {
            // SAFETY: it lies in the state, which the guard beside it holds.
            unsafe { self.engine.as_ref() }
        }
    }
    impl DerefMut for Express {
        #[inline(always)]
        fn deref_mut(&mut self) -> &mut Engine {
            // SAFETY: as above.
            unsafe { self.engine.as_mut() }
        }
    }
    let mut state = STATE.enter_if_owner()?;
    let engine = NonNull::from(&mut state.value().as_mut().filter(|state| !state.lookout.is_due())?.engine);
    Some(Express { _held: state, engine })
}

#[cold]
#[inline(never)]
fn not_running() -> Error {
    error!(Other, "called {}", if is_finalized() { "after MPI_Finalize" } else { "before MPI_Init" })
}

#[cold]
#[inline(never)]
fn reentered() -> Error {
    error!(
        Other,
        "called within another MPI call on the same thread, as from a signal handler or a malloc hook"
    )
}

impl Mpi {
    /// The intercommunicator to the job that spawned this one, until the program takes it away.
    pub fn parent(&mut self) -> &mut Option<CommId> {
        &mut self.state().parent
    }

    /// For a program that has promised not to call MPI from two threads at once.
    pub fn rule_out_threads(&mut self) {
        self.state().allows_threads = false;
    }

    /// Runs user code, or a call that may block, without the lock.
    pub fn unlocked<T>(&mut self, work: impl FnOnce() -> T) -> T {
        self.0.unlocked(work)
    }

    #[inline(always)]
    pub(crate) fn state(&mut self) -> &mut State {
        self.0.as_mut().expect("no thread is inside MPI during MPI_Finalize")
    }
}

impl Deref for Mpi {
    type Target = Engine;

    #[inline(always)]
    fn deref(&self) -> &Engine {
        &self.0.as_ref().expect("no thread is inside MPI during MPI_Finalize").engine
    }
}

impl DerefMut for Mpi {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut Engine {
        &mut self.state().engine
    }
}

impl Drop for Mpi {
    #[inline(always)]
    fn drop(&mut self) {
        // This call may have completed what another thread sleeps on.
        if !self.0.is_biased()
            && let Some(state) = &*self.0
        {
            state.presence().wake();
        }
    }
}

/// This process's rank and the number of ranks, from `MPI_Init` to `MPI_Finalize`. A signal handler may ask.
#[inline]
pub fn place_in_world() -> Option<(usize, usize)> {
    let launcher = LAUNCHER.get().filter(|_| STAGE.load(Ordering::Acquire) == Stage::Running as u8)?;
    Some((launcher.rank() as usize, launcher.size() as usize))
}

/// Stays true after [`finalize`].
pub fn is_initialized() -> bool {
    // Acquire pairs with the releases in `init` and `finalize`.
    STAGE.load(Ordering::Acquire) != Stage::Fresh as u8
}

pub fn is_finalized() -> bool {
    STAGE.load(Ordering::Acquire) == Stage::Finalized as u8
}

/// The rank's launcher, connected on first use. Without one there is no job to be part of, so the process ends.
pub fn launcher() -> &'static Launcher {
    LAUNCHER.get_or_init(|| {
        Launcher::connect().unwrap_or_else(|failure| {
            eprintln!("hawser: {failure}");
            std::process::exit(1)
        })
    })
}

/// Ends the whole job with one message, which the launcher heads with this rank and its host.
/// It takes no lock, so it is safe to call from anywhere.
pub fn abort(status: i32, cause: &str) -> ! {
    launcher().abort(status, cause, health::claim_error_report)
}
