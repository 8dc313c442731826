//! Notices a GPU's driver coming into the process, which may be long after `MPI_Init`.
//!
//! Taking the engine's lock tests one word. It is clear unless a library has been loaded since the last search.

use std::time::Duration;

use hawser_boot::Settings;
use hawser_sys::biased_lock::Locked;
use hawser_sys::gpu::{self, Policy};
use hawser_sys::loader::{self, LoadMarker};

use super::{Mpi, State, abort, lock};

pub(super) struct GpuDetection {
    marker: LoadMarker,
    /// The loader's count at the last search.
    loads: u64,
    /// A thread is moving the marker.
    is_moving: bool,
    /// `None` if GPU buffers are turned off.
    policy: Option<Policy>,
}

impl GpuDetection {
    pub fn new(settings: &Settings) -> Self {
        let policy =
            Policy { ipc: settings.gpu_ipc, rdma: settings.gpu_rdma, end_job: |cause| abort(1, cause) };
        Self {
            marker: LoadMarker::fixed(false),
            loads: 0,
            is_moving: false,
            policy: settings.gpu.then_some(policy),
        }
    }

    /// Sends every call through [`search_for_drivers`] for good, and keeps that away from the loader.
    pub fn divert_every_call(&mut self) {
        (self.marker, self.policy) = (LoadMarker::fixed(true), None);
    }

    #[inline(always)]
    pub fn is_due(&self) -> bool {
        self.marker.has_new_library()
    }

    #[inline(always)]
    pub fn has_obstacle(&self) -> bool {
        self.marker.has_obstacle()
    }
}

#[cold]
#[inline(never)]
pub(super) fn search_for_drivers(mut state: Locked<Option<State>>) -> Locked<Option<State>> {
    super::child::refuse_communication();
    let Some(State { gpu_detection, .. }) = &mut *state else { return state };
    let Some(policy) = gpu_detection.policy else { return state };
    gpu_detection.marker.catch_up(Duration::ZERO);
    let loads = loader::loads();
    if gpu_detection.loads == loads {
        return state;
    }
    let is_mover = !std::mem::replace(&mut gpu_detection.is_moving, true);
    let marker = is_mover.then(|| std::mem::replace(&mut gpu_detection.marker, LoadMarker::fixed(true)));
    // The loader runs constructors under its own lock, and those may call MPI.
    let marker = state.unlocked(|| {
        // It moves first, so that a driver which comes too late for the search passes it.
        let marker = marker.map(LoadMarker::renew);
        gpu::find_drivers(policy);
        marker
    });
    if let (Some(marker), Some(State { gpu_detection, .. })) = (marker, &mut *state) {
        (gpu_detection.loads, gpu_detection.is_moving) = (loads, false);
        gpu_detection.marker = marker;
    }
    state
}

impl Mpi {
    /// For an interface whose buffers may be anywhere. Call it once the engine has started.
    pub fn detect_gpus(&mut self) {
        let gpu_detection = &mut self.state().gpu_detection;
        if gpu_detection.policy.is_some() && gpu_detection.loads == 0 {
            gpu_detection.marker = LoadMarker::fixed(true);
        }
    }
}

/// Whether buffers may be in CUDA's or ROCm's memory, if the program should come to have any.
pub fn takes_gpu_buffers() -> bool {
    match lock() {
        Ok(mut mpi) => mpi.state().gpu_detection.policy.is_some(),
        Err(_) => Settings::from_env().is_ok_and(|settings| settings.gpu),
    }
}
