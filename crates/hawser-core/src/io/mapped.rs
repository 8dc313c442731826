//! Writing many short runs of a local file through a shared mapping.
//!
//! It costs about as much as a [sieve](super::sieve), but stores only the runs' own bytes. So it needs no lock, and
//! cannot undo what anyone else writes into the gaps. The stores are guarded, so a file that is truncated
//! meanwhile, or a full disk, only makes them fail.

use std::ffi::c_void;
use std::ops::Range;
use std::os::fd::BorrowedFd;

use hawser_data::{UserBuf, copy_bytes};
use hawser_sys::bus_guard::guarded;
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
        // Unlike `ftruncate`, this cannot cut off what another has added.
        retry_on_intr(|| fallocate(file, FallocateFlags::empty(), span.start, span.end - span.start)).ok()?;
        let skipped = span.start % rustix::param::page_size() as u64;
        let (offset, access) = (span.start - skipped, ProtFlags::READ | ProtFlags::WRITE);
        let bytes = (span.end - offset) as usize;
        // SAFETY: the kernel picks an address that is not in use.
        let address =
            unsafe { mmap(std::ptr::null_mut(), bytes, access, MapFlags::SHARED, file, offset) }.ok()?;
        let mapped = Self { address, bytes, skipped: skipped as usize };
        // One call is cheaper than a fault for each page. Kernels before 5.14 lack the call.
        // SAFETY: it only faults in the pages of our own mapping.
        let populated = unsafe { madvise(address, bytes, Advice::LinuxPopulateWrite) };
        matches!(populated, Ok(()) | Err(Errno::INVAL)).then_some(mapped)
    }

    /// Each run is an offset in the span, one in `source`, which is contiguous, and a length. After `false` any of
    /// them may have been stored, and the span is of no more use.
    pub fn store(&self, source: &UserBuf, runs: impl Iterator<Item = (usize, usize, usize)>) -> bool {
        let (start, data) = (self.address.cast::<u8>(), source.contiguous().expect("the source is packed"));
        let store = |(at, place, len): (usize, usize, usize)| {
            assert!(
                self.skipped + at + len <= self.bytes && place + len <= source.len(),
                "a run leaves its buffer"
            );
            // SAFETY: it goes from within the source to within our own mapping.
            unsafe { copy_bytes(data.add(place), start.add(self.skipped + at), len) };
        };
        // SAFETY: the mapping is ours.
        unsafe { guarded(start, self.bytes, || runs.for_each(store)) }
    }
}

impl Drop for MappedSpan {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours, and nothing borrows it any more.
        _ = unsafe { munmap(self.address, self.bytes) };
    }
}

#[cfg(test)]
mod tests {
    use std::os::fd::AsFd;
    use std::os::unix::fs::FileExt;

    use super::*;

    #[test]
    fn runs_are_stored_around_the_gaps_and_a_truncation_only_fails_the_store() {
        let file = tempfile::tempfile().unwrap();
        file.write_all_at(&[7; 9000], 0).unwrap();
        let (mapped, data) = (MappedSpan::new(file.as_fd(), &(1..9000)).unwrap(), [1; 3000]);
        // SAFETY: it is only read.
        let source = unsafe { UserBuf::from_slice(&data) };
        let runs = (0..3000).map(|run| (3 * run, run, 1));
        assert!(mapped.store(&source, runs.clone()));
        let mut stored = [0; 9000];
        file.read_exact_at(&mut stored, 0).unwrap();
        assert!(stored.chunks(3).all(|three| three == [7, 1, 7]));
        file.set_len(0).unwrap();
        assert!(!mapped.store(&source, runs));
    }
}
