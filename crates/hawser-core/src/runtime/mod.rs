//! The process's one engine: its lock, its life from `MPI_Init` to `MPI_Finalize`, and ending the job.

mod child;
mod gpu_detection;
mod intercomm;
mod life;
mod locality;
mod names;
mod ports;
mod progress;
mod spawn;
mod startup;
pub(crate) mod survival;
mod trade;
mod wait;
mod worker;

use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;
use std::sync::atomic::{AtomicU8, Ordering};
use std::sync::{Arc, LazyLock, OnceLock};

pub use gpu_detection::takes_gpu_buffers;
use hawser_boot::Launcher;
use hawser_net::ProcessTable;
use hawser_net::shm::{Presence, Segment};
use hawser_proto::{Error, Result, error};
use hawser_sys::biased_lock::{BiasedLock, Locked};
pub use life::{close_session, finalize, init, is_forked_child, open_session};
pub use names::{lookup_name, publish_name, unpublish_name};
pub use ports::{close_port, open_port};
pub use spawn::Program;
pub(crate) use startup::DOORBELL_KEY;
pub(crate) use wait::host_mark;
use wait::{Idleness, Sleeper};
pub(crate) use worker::{Thread, complete_for_worker};

use crate::blocking::Blocking;
pub use crate::blocking::Origin;
pub(crate) use crate::blocking::{Driver, lend};
use crate::comm::RankDirectory;
use crate::health::{self, EventAggregator, Monitor};
use crate::{CommId, Engine, Event};

pub(crate) static STATE: BiasedLock<Option<State>> = BiasedLock::new(None);
static STAGE: AtomicU8 = AtomicU8::new(Stage::Fresh as u8);
static RANKS: RankDirectory = RankDirectory::new();
static LAUNCHER: OnceLock<Launcher> = OnceLock::new();

enum Stage {
    Fresh,
    Running,
    Finalized,
}

pub(crate) struct State {
    pub engine: Engine,
    gpu_detection: gpu_detection::GpuDetection,
    /// Also without shared memory: a segment of one holds the rank's doorbell and the word it sleeps on.
    segment: Arc<Segment>,
    /// How long tests and probes have found nothing.
    idleness: Idleness,
    /// Counts the polls of the program's threads that have found something.
    busy_polls: u32,
    /// The host has more ranks than CPUs.
    is_oversubscribed: bool,
    /// What must end the job. Every later poll returns it.
    fatal: Option<Error>,
    progress_thread: Option<progress::ProgressThread>,
    pub monitor: Option<Monitor>,
    /// The threads that sleep in a wait.
    pub sleepers: Vec<Sleeper>,
    /// Counts the polls in which a thread of ours found something.
    pub background_work: u64,
    /// Whether the program's threads may be in MPI at once.
    pub allows_threads: bool,
    report: bool,
    pub events: EventAggregator,
    pub profile: Option<Box<crate::profile::Recorder>>,
    pub checker: Option<Box<crate::check::Checker>>,
    /// Kept while the rank is profiled or inspected.
    pub waits: Option<Box<crate::profile::waits::Waits>>,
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
        let any = self.engine.poll();
        if let Some(events) = self.engine.take_events() {
            self.act_on(events);
        }
        self.fatal.clone().map_or(Ok(any), Err)
    }

    #[cold]
    fn act_on(&mut self, events: Vec<Event>) {
        let mut news = Vec::new();
        for event in events {
            match event {
                Event::News(item) => news.push(item),
                Event::PeerFailed { peer, error, .. } if error.is_fault() => {
                    let is_ours = !self.engine.transports().is_of_other_job(peer);
                    survival::dead_ranks().extend(is_ours.then_some(peer.0));
                }
                Event::Expelled => survival::drop_out(),
                Event::Recovery { .. } => unreachable!("the engine handles these"),
                // The end of another job is an error of the calls that wait for it, and their handlers decide.
                Event::PeerFailed { peer, is_heard: true, .. }
                    if self.engine.transports().is_of_other_job(peer) => {}
                Event::PeerFailed { error, .. } => _ = self.fatal.get_or_insert(error),
                Event::Unheard(failure) => {
                    self.fatal
                        .get_or_insert(error!(Truncate, "a request that was freed has failed: {failure}"));
                }
            }
        }
        self.events.pass_on(news, &mut self.engine);
    }

    /// For our own threads.
    fn poll_in_background(&mut self) -> Result<bool> {
        self.poll().inspect(|any| self.background_work += u64::from(*any))
    }

    fn presence(&self) -> &Presence {
        self.segment.own_presence()
    }
}

/// The locked engine, with the calls that wait. Those release the lock between polls.
pub type Mpi = Blocking<Guard>;

/// A thread's hold on the process's engine.
pub struct Guard(Locked<Option<State>>);

#[inline(always)]
pub fn lock() -> Result<Mpi> {
    let mut state = STATE.lock().ok_or_else(reentered)?;
    if state.as_ref().is_some_and(|state| state.gpu_detection.is_due()) {
        state = gpu_detection::search_for_drivers(state);
    }
    if state.is_some() { Ok(Blocking(Guard(state))) } else { Err(not_running()) }
}

/// The same, if that takes only plain stores and no library has been loaded lately. It builds no error.
#[inline(always)]
pub fn lock_quickly() -> Option<Mpi> {
    let state = STATE.lock_if_owner()?;
    state.as_ref().is_some_and(|state| !state.gpu_detection.is_due()).then(|| Blocking(Guard(state)))
}

/// The same at the same cost, but never while calls are profiled.
#[inline(always)]
pub fn lock_unless_profiled() -> Option<Mpi> {
    let state = STATE.lock_if_owner()?;
    state.as_ref().is_some_and(|state| !state.gpu_detection.has_obstacle()).then(|| Blocking(Guard(state)))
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

    #[inline(always)]
    pub(crate) fn state(&mut self) -> &mut State {
        self.0.state()
    }
}

impl Guard {
    #[inline(always)]
    fn state(&mut self) -> &mut State {
        self.0.as_mut().expect("no thread is inside MPI during MPI_Finalize")
    }

    #[inline(always)]
    fn shared_state(&self) -> &State {
        self.0.as_ref().expect("no thread is inside MPI during MPI_Finalize")
    }
}

impl Deref for Guard {
    type Target = Engine;

    #[inline(always)]
    fn deref(&self) -> &Engine {
        &self.shared_state().engine
    }
}

impl DerefMut for Guard {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut Engine {
        &mut self.state().engine
    }
}

impl Drop for Guard {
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

/// This process's rank in `comm`, and the size of its group. It takes no lock, so a signal handler may ask.
#[inline(always)]
pub fn rank_and_size(comm: CommId) -> Option<(usize, usize)> {
    RANKS.get(comm)
}

/// Memory that the host's other ranks can map, for [`hawser_sys::shared_heap::free`]. `None` if ordinary memory must do.
pub fn allocate_shared(bytes: usize, alignment: usize) -> Option<NonNull<u8>> {
    static IS_WATCHED: LazyLock<bool> = LazyLock::new(hawser_sys::sanitizer::watches_malloc);
    (bytes > 0 && alignment <= rustix::param::page_size() && !is_forked_child() && !*IS_WATCHED)
        .then_some(())?;
    // Nobody would free the blocks of a rank that has died.
    (!survival::tolerates_faults()).then_some(())?;
    let arena = lock().ok()?.transports().arena()?.clone();
    arena.allocate(bytes)
}

/// For a call that programs repeat while they wait for another rank. It may be waiting for a throttled sender.
pub fn note_polling() {
    lock().iter_mut().for_each(|mpi| mpi.p2p.note_polling());
}

/// Whether it is between `MPI_Init` and `MPI_Finalize`.
pub(crate) fn has_world() -> bool {
    STAGE.load(Ordering::Acquire) == Stage::Running as u8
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
