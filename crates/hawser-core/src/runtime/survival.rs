//! The runtime's part in fault tolerance: bringing the news of a death to the engine.

use std::collections::BTreeSet;
use std::io;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, MutexGuard, Once};
use std::time::Duration;

use hawser_proto::{Peer, Result};
use rustix::process::{Signal, getpid, kill_process};

use super::wait::clock;
use super::{Mpi, STATE, abort, launcher};
use crate::{Engine, Tidings};

/// How long a rank that leaves with no fence waits for the last acknowledgements. Their senders may have left.
const LAST_DRAIN: Duration = Duration::from_secs(1);

/// The runtime's own agreements on the world.
enum Meeting {
    Init,
    Finalize,
    Parting,
}

// Relaxed: these carry no data.
static TOLERATES_FAULTS: AtomicBool = AtomicBool::new(false);
static IS_LEAVING: AtomicBool = AtomicBool::new(false);
static DEAD: Mutex<BTreeSet<u32>> = Mutex::new(BTreeSet::new());

pub(crate) fn tolerates_faults() -> bool {
    TOLERATES_FAULTS.load(Ordering::Relaxed)
}

/// Whether other ranks may be gone only because they have finished.
pub(crate) fn is_leaving() -> bool {
    IS_LEAVING.load(Ordering::Relaxed)
}

/// The ranks of this job that are known to have died. Do not take the engine's lock while holding it.
pub(crate) fn dead_ranks() -> MutexGuard<'static, BTreeSet<u32>> {
    DEAD.lock().expect("a panic ends the job")
}

/// The network's patience in a job that outlives hosts. It must outlast the wait for a host that is cut off to end its
/// ranks, since a peer that the network gives up while it may be running ends the job.
pub(super) fn network_patience(patience: Duration) -> Duration {
    2 * patience + Duration::from_secs(60)
}

/// For an engine that is about to go into the process's state. `doorbell` is the number of this rank's.
pub(super) fn begin(engine: &mut Engine, doorbell: u64) -> io::Result<()> {
    static LISTENER: Once = Once::new();
    TOLERATES_FAULTS.store(true, Ordering::Relaxed);
    crate::rma::hold_locks_as(doorbell);
    engine.tolerate_faults(if launcher().has_daemon() { Tidings::FromLauncher } else { Tidings::FromRanks });
    // A session may start MPI again.
    let earlier = dead_ranks().clone();
    engine.declare_dead(earlier.into_iter().map(Peer));
    let mut started = Ok(());
    LISTENER.call_once(|| {
        let listen =
            || std::iter::from_fn(|| launcher().await_deaths()).for_each(|ranks| declare_dead(&ranks));
        started = hawser_sys::thread::spawn_without_signals("hawser-deaths", listen).map(drop);
    });
    started
}

/// Where the ranks watch each other, none may leave `MPI_Init` before all could tell its death.
pub(super) fn prepare_watch() -> Result<()> {
    if !tolerates_faults() || launcher().has_daemon() {
        return Ok(());
    }
    crate::health::get_to_know_next_hosts();
    super::lock()?.meet_survivors(Meeting::Init as u64)
}

/// Ends this process alone, and at once, because the job goes on without it.
pub(crate) fn drop_out() -> ! {
    _ = kill_process(getpid(), Signal::KILL);
    unreachable!("nothing outlives SIGKILL")
}

/// For our own threads, once the death of these ranks is certain.
pub(crate) fn declare_dead(ranks: &[u32]) {
    if ranks.contains(&launcher().rank()) {
        // The script around this program has died.
        drop_out();
    }
    dead_ranks().extend(ranks);
    let mut state = STATE.visit();
    let Some(state) = state.as_mut() else { return };
    state.engine.declare_dead(ranks.iter().copied().map(Peer));
    if let Err(failure) = state.poll_in_background()
        && state.progress_thread.is_some()
    {
        abort(1, &failure.to_string());
    }
    state.presence().wake();
    // The progress thread sees through what that has sent.
    state.segment.ring_doorbell(state.segment.me());
}

impl Mpi {
    /// Takes the place of the barrier of `MPI_Finalize`.
    pub(super) fn finalize_among_survivors(&mut self) -> Result<()> {
        IS_LEAVING.store(self.state().sessions == 0, Ordering::Relaxed);
        self.meet_survivors(Meeting::Finalize as u64)
    }

    /// Returns once no rank needs this one any more. It stands in for the last fence of a launcher whose fences wait
    /// for the dead.
    pub(super) fn part_from_survivors(&mut self) -> Result<()> {
        IS_LEAVING.store(true, Ordering::Relaxed);
        self.meet_survivors(Meeting::Parting as u64)?;
        self.wait_for(|mpi| Ok((!mpi.holds_decisions()).then_some(())))?;
        self.transports().request_acks();
        let end = clock() + LAST_DRAIN;
        self.wait_for(|mpi| {
            Ok((!mpi.p2p.has_unsent() && mpi.transports().is_idle() || clock() > end).then_some(()))
        })
    }
}
