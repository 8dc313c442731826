//! Writing many short runs of a local file through a shared mapping.
//!
//! It costs about as much as a [sieve](super::sieve), but stores only the runs' own bytes. So it needs no lock, and
//! cannot undo what anyone else writes into the gaps.

use std::ffi::c_void;
use std::ops::Range;
use std::os::fd::BorrowedFd;

use hawser_data::UserBuf;
use rustix::fs::{FallocateFlags, fallocate};
use rustix::io::{Errno, retry_on_intr};
use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap, munmap};

pub(super) struct MappedSpan {
    address: *mut c_void,
    bytes: usize,
    /// Where the span starts in its first page.
    skipped: usize,
}

impl MappedSpan {
    /// Extends the file to cover `span`. `None` on any failure, such as a full disk: ordinary writes will name it.
    pub fn new(file: BorrowedFd<'_>, span: &Range<u64>) -> Option<Self> {
        // A store that finds no space is a SIGBUS. And unlike `ftruncate`, this cannot cut off what another has added.
        retry_on_intr(|| fallocate(file, FallocateFlags::empty(), span.start, span.end - span.start)).ok()?;
        let skipped = span.start % rustix::param::page_size() as u64;
        let (offset, access) = (span.start - skipped, ProtFlags::READ | ProtFlags::WRITE);
        let bytes = (span.end - offset) as usize;
        // SAFETY: the kernel picks an address that is not in use.
        let address =
            unsafe { mmap(std::ptr::null_mut(), bytes, access, MapFlags::SHARED, file, offset) }.ok()?;
        let mapped = Self { address, bytes, skipped: skipped as usize };
        // A copy-on-write file system reserves its space only now. Kernels before 5.14 lack the call.
        // SAFETY: it only faults in the pages of our own mapping.
        let populated = unsafe { madvise(address, bytes, Advice::LinuxPopulateWrite) };
        matches!(populated, Ok(()) | Err(Errno::INVAL)).then_some(mapped)
    }

    /// # Safety
    /// The buffer is not used after `self` is dropped.
    pub unsafe fn lend(&self) -> UserBuf {
        // SAFETY: the range is mapped for writing, and the caller's promise keeps it so.
        unsafe { UserBuf::from_raw(self.address.cast::<u8>().add(self.skipped), self.bytes - self.skipped) }
    }
}

impl Drop for MappedSpan {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours, and nothing borrows it any more.
        _ = unsafe { munmap(self.address, self.bytes) };
    }
}
