//! Notices a GPU's driver coming into the process, which may be long after `MPI_Init`.
//!
//! Taking the engine's lock tests one word. It is clear while no driver is there and no library has come since
//! the last look, and only then do calls go the express way, which takes all memory for the host's.

use hawser_boot::Settings;
use hawser_sys::biased_lock::Locked;
use hawser_sys::gpu::{self, Policy};
use hawser_sys::loader::{self, LoadMarker};

use super::{Mpi, State, abort, lock};

pub(super) struct Lookout {
    bookmark: LoadMarker,
    /// The loader's count at the last look.
    loads: u64,
    /// A thread is moving the bookmark.
    is_moving: bool,
    /// `None` if GPU buffers are turned off.
    policy: Option<Policy>,
}

impl Lookout {
    pub fn new(settings: &Settings) -> Self {
        let policy =
            Policy { ipc: settings.gpu_ipc, rdma: settings.gpu_rdma, end_job: |cause| abort(1, cause) };
        Self {
            bookmark: LoadMarker::fixed(false),
            loads: 0,
            is_moving: false,
            policy: settings.gpu.then_some(policy),
        }
    }

    /// Sends every call through [`look`] for good, and keeps that away from the loader.
    pub fn divert_every_call(&mut self) {
        (self.bookmark, self.policy) = (LoadMarker::fixed(true), None);
    }

    #[inline(always)]
    pub fn is_due(&self) -> bool {
        self.bookmark.has_new_library()
    }
}

#[cold]
#[inline(never)]
pub(super) fn look(mut state: Locked<Option<State>>) -> Locked<Option<State>> {
    super::child::refuse_communication();
    let Some(State { lookout, .. }) = &mut *state else { return state };
    let Some(policy) = lookout.policy else { return state };
    let loads = loader::loads();
    if lookout.loads == loads {
        return state;
    }
    let is_mover = !std::mem::replace(&mut lookout.is_moving, true);
    let bookmark = is_mover.then(|| std::mem::replace(&mut lookout.bookmark, LoadMarker::fixed(true)));
    // The loader runs constructors under its own lock, and those may call MPI.
    let bookmark = state.unlocked(|| {
        // It moves first, so that a driver which comes too late for the search passes it.
        let bookmark = bookmark.map(|bookmark| if gpu::is_loaded() { bookmark } else { bookmark.renew() });
        gpu::find_drivers(policy);
        bookmark
    });
    if let (Some(bookmark), Some(State { lookout, .. })) = (bookmark, &mut *state) {
        (lookout.loads, lookout.is_moving) = (loads, false);
        if !gpu::is_loaded() {
            lookout.bookmark = bookmark;
        }
    }
    state
}

impl Mpi {
    /// For an interface whose buffers may be anywhere. Call it once the engine has started.
    pub fn look_out_for_gpus(&mut self) {
        let lookout = &mut self.state().lookout;
        if lookout.policy.is_some() && lookout.loads == 0 {
            lookout.bookmark = LoadMarker::fixed(true);
        }
    }
}

/// Whether buffers may be in CUDA's or ROCm's memory, if the program should come to have any.
pub fn takes_gpu_buffers() -> bool {
    match lock() {
        Ok(mut mpi) => mpi.state().lookout.policy.is_some(),
        Err(_) => Settings::from_env().is_ok_and(|settings| settings.gpu),
    }
}
