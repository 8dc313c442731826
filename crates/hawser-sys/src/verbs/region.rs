//! Memory regions: host or GPU memory that a device may use.

use std::ffi::c_int;
use std::io;
use std::ops::Range;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use super::ffi::*;
use super::{Device, created};

/// What may be done to registered memory, beyond the device reading it for a send.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Rights {
    DeviceWrites,
    PeerReads,
    PeerReadsAndWrites,
}

pub struct Region {
    device: Arc<Device>,
    region: *mut ibv_mr,
    pub local_key: u32,
    pub remote_key: u32,
}

// SAFETY: libibverbs objects may be used from any thread.
unsafe impl Send for Region {}
// SAFETY: a shared region gives only its keys.
unsafe impl Sync for Region {}

/// What a device has turned out not to know. Relaxed: a late answer only costs another attempt.
#[derive(Default)]
pub(super) struct Unsupported {
    relaxed_ordering: AtomicBool,
    dma_buf: AtomicBool,
}

fn is_unsupported(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::EOPNOTSUPP | libc::EPROTONOSUPPORT | libc::ENOSYS))
}

impl Device {
    /// Pins memory and lets the device use it. The device's writes reach it in order.
    ///
    /// # Safety
    /// The memory must stay valid for as long as operations name the region.
    pub unsafe fn register(
        self: &Arc<Self>,
        start: *mut u8,
        length: usize,
        rights: Rights,
    ) -> io::Result<Region> {
        // SAFETY: as the caller promises.
        self.own(unsafe { (self.library.ibv_reg_mr)(self.domain, start.cast(), length, self.access(rights)) })
    }

    /// The same, for the program's buffers. PCIe may then reorder the accesses of a transfer, without which some
    /// processors lose much of their bandwidth: only its completion says that the data is there. A peer's writes to
    /// a window have no completion here, so those stay in order.
    ///
    /// # Safety
    /// As for [`Self::register`].
    pub unsafe fn register_buffer(
        self: &Arc<Self>,
        start: *mut u8,
        length: usize,
        rights: Rights,
    ) -> io::Result<Region> {
        let Some(register) = self.library.ibv_reg_mr_iova2 else {
            // SAFETY: as the caller promises.
            return unsafe { self.register(start, length, rights) };
        };
        self.relaxing(rights, |access| {
            // SAFETY: as above.
            unsafe { register(self.domain, start.cast(), length, start.addr() as u64, access) }
        })
    }

    /// False once the device, or the library, is known not to.
    pub fn may_take_dma_buf(&self) -> bool {
        self.library.ibv_reg_dmabuf_mr.is_some() && !self.unsupported.dma_buf.load(Ordering::Relaxed)
    }

    /// As [`Self::register_buffer`], for a dma-buf from `offset` on, which operations then name by `addresses`.
    ///
    /// # Safety
    /// That part of the file must be the memory at those addresses.
    pub unsafe fn register_dma_buf(
        self: &Arc<Self>,
        file: BorrowedFd,
        offset: u64,
        addresses: &Range<usize>,
        rights: Rights,
    ) -> io::Result<Region> {
        let register = self.library.ibv_reg_dmabuf_mr.ok_or(io::ErrorKind::Unsupported)?;
        let outcome = self.relaxing(rights, |access| {
            // SAFETY: as the caller promises. The region keeps its own hold on the file.
            unsafe {
                register(
                    self.domain,
                    offset,
                    addresses.len(),
                    addresses.start as u64,
                    file.as_raw_fd(),
                    access,
                )
            }
        });
        if outcome.as_ref().is_err_and(is_unsupported) {
            self.unsupported.dma_buf.store(true, Ordering::Relaxed);
        }
        outcome
    }

    /// Asks for relaxed ordering where the rights allow it. Drivers should ignore what they lack, but some refuse.
    fn relaxing(
        self: &Arc<Self>,
        rights: Rights,
        register: impl Fn(c_int) -> *mut ibv_mr,
    ) -> io::Result<Region> {
        let (access, is_refused) = (self.access(rights), &self.unsupported.relaxed_ordering);
        if rights == Rights::PeerReadsAndWrites || is_refused.load(Ordering::Relaxed) {
            return self.own(register(access));
        }
        match self.own(register(access | IBV_ACCESS_RELAXED_ORDERING)) {
            Err(error) if is_unsupported(&error) || error.kind() == io::ErrorKind::InvalidInput => {
                self.own(register(access)).inspect(|_| is_refused.store(true, Ordering::Relaxed))
            }
            outcome => outcome,
        }
    }

    fn access(&self, rights: Rights) -> c_int {
        match rights {
            // On iWARP the answer to a read arrives as the peer's write.
            Rights::DeviceWrites if self.is_iwarp => IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE,
            Rights::DeviceWrites => IBV_ACCESS_LOCAL_WRITE,
            Rights::PeerReads => IBV_ACCESS_REMOTE_READ,
            Rights::PeerReadsAndWrites => {
                IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE
            }
        }
    }

    /// Takes what a registering call has just returned.
    fn own(self: &Arc<Self>, region: *mut ibv_mr) -> io::Result<Region> {
        // SAFETY: the region has just been made.
        let ibv_mr { lkey, rkey, .. } = unsafe { *created(region)? };
        Ok(Region { device: Arc::clone(self), region, local_key: lkey, remote_key: rkey })
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        // SAFETY: the region is live, and is not used again.
        unsafe { (self.device.library.ibv_dereg_mr)(self.region) };
    }
}
