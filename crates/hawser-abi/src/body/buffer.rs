//! Attaching buffers for buffered sends: to the process, to a communicator or to a session.

use std::ffi::c_void;

use hawser_core::runtime::lock;
use hawser_core::{Attachment, CommId, RequestId};
use hawser_proto::Result;

use crate::abi::Abi;
use crate::arg::Buffer;
use crate::body::name::Object;
use crate::body::session::SessionId;

/// The size of `MPI_BUFFER_AUTOMATIC`.
const UNLIMITED: usize = isize::MAX as usize;

/// What the first argument of these procedures names.
pub trait Holder {
    fn attachment(self) -> Result<Attachment>;
}

impl Holder for Attachment {
    fn attachment(self) -> Result<Attachment> {
        Ok(self)
    }
}

impl Holder for CommId {
    fn attachment(self) -> Result<Attachment> {
        self.check().and(Ok(Attachment::Comm(self)))
    }
}

impl Holder for SessionId {
    fn attachment(self) -> Result<Attachment> {
        Ok(Attachment::Session(self.check()?.0))
    }
}

pub fn attach<A: Abi>(holder: impl Holder, buffer: Buffer, size: usize) -> Result<()> {
    let (to, address) = (holder.attachment()?, buffer.address().expose_provenance());
    lock()?.p2p().attach_buffer(to, address, if address == A::BUFFER_AUTOMATIC { UNLIMITED } else { size })
}

/// With nothing attached this gives a null buffer, so that a library can detach whatever there is.
pub fn detach(holder: impl Holder) -> Result<(*mut c_void, usize)> {
    let from = holder.attachment()?;
    flush(from)?;
    let (address, size) = lock()?.p2p().detach_buffer(from).unwrap_or_default();
    Ok((std::ptr::with_exposed_provenance_mut(address), if size == UNLIMITED { 0 } else { size }))
}

pub fn iflush(holder: impl Holder) -> Result<RequestId> {
    let of = holder.attachment()?;
    Ok(lock()?.p2p().start_buffer_flush(of))
}

pub fn flush(holder: impl Holder) -> Result<()> {
    let request = iflush(holder)?;
    lock()?.wait_for_success(request)
}

pub fn buffer_attach<A: Abi>(buffer: Buffer, size: usize) -> Result<()> {
    attach::<A>(Attachment::Process, buffer, size)
}

pub fn buffer_detach() -> Result<(*mut c_void, usize)> {
    detach(Attachment::Process)
}

pub fn buffer_flush() -> Result<()> {
    flush(Attachment::Process)
}

pub fn buffer_iflush() -> Result<RequestId> {
    iflush(Attachment::Process)
}
