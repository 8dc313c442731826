//! MPICH's small extensions, and the error for a peer's feature that Hawser lacks.

use std::ffi::c_int;

use hawser_core::runtime::lock;
use hawser_core::{CommId, RequestId};
use hawser_proto::{Error, Result, error};

use crate::abi::Abi;
use crate::arg::{self, Buffer};
use crate::body::info::{InfoId, info_set};
use crate::body::name::Object;
use crate::handle::Handle;

/// `MPIX_STREAM_NULL`, which stands for all communication that has no stream.
const NO_STREAM: c_int = 0x3c00_0000;

pub fn absent(feature: &str) -> Error {
    error!(UnsupportedOperation, "Hawser has no {feature}")
}

pub fn comm_test_threadcomm(comm: CommId) -> Result<bool> {
    comm.check().map(|()| false)
}

pub fn info_set_hex<A: Abi>(info: InfoId, key: &[u8], value: Buffer, bytes: usize) -> Result<()> {
    // SAFETY: the program passes that many bytes.
    let value = unsafe { arg::slice(value.address(), bytes, "value")? };
    info_set::<A>(info, key, value.iter().map(|byte| format!("{byte:02x}")).collect::<String>().as_bytes())
}

/// A null request is complete. It polls, because a program may spin on the answer.
pub fn request_is_complete<A: Abi>(request: Handle<A, RequestId>) -> c_int {
    let is_done = |id| lock()?.test_for(|engine| Ok(engine.requests().is_done(id)?.then_some(())));
    request.id().is_none_or(|id| is_done(id).is_ok_and(|done| done.is_some())).into()
}

pub fn stream_progress(stream: c_int) -> Result<()> {
    progress_thread(stream)?;
    lock()?.progress();
    Ok(())
}

/// The progress thread always runs.
pub fn progress_thread(stream: c_int) -> Result<()> {
    if stream == NO_STREAM { Ok(()) } else { Err(absent("streams")) }
}
