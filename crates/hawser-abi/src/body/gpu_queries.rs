//! The peers' extensions through which a program asks whether its buffers may be on a GPU.
//!
//! Programs ask before they load a driver, so the answers do not depend on one.

use std::ffi::c_int;

use hawser_core::runtime::takes_gpu_buffers;
use hawser_proto::Result;

use crate::arg;

pub fn query_gpu_support() -> c_int {
    takes_gpu_buffers().into()
}

/// Hawser cannot use Intel's GPUs.
pub fn query_ze_support() -> c_int {
    0
}

pub fn gpu_query_support(kind: c_int) -> Result<c_int> {
    let (cuda, ze, hip) = (query_gpu_support(), query_ze_support(), query_gpu_support());
    arg::choice(kind, [(0, cuda), (1, ze), (2, hip)], "gpu_type", "an MPIX_GPU_SUPPORT_ constant")
}
