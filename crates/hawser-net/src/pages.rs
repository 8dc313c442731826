//! Memory for a device to use. It has pages of its own, because on old kernels a forked child does not get registered
//! pages.

use std::io;

use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous, munmap};

use crate::rail::IoVec;

pub(crate) struct Pages {
    pub start: *mut u8,
    pub length: usize,
}

// SAFETY: the mapping belongs to this value alone, which never touches its bytes.
unsafe impl Send for Pages {}
// SAFETY: as above.
unsafe impl Sync for Pages {}

impl Pages {
    pub fn new(length: usize) -> io::Result<Self> {
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: a new anonymous mapping overlaps nothing.
        let start = unsafe { mmap_anonymous(std::ptr::null_mut(), length, access, MapFlags::PRIVATE) }?;
        Ok(Self { start: start.cast(), length })
    }

    /// For a buffer that lies either wholly inside or wholly outside.
    #[inline]
    pub fn holds(&self, buffer: IoVec) -> bool {
        buffer.start.addr().wrapping_sub(self.start.addr()) < self.length
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours, and whoever registers it keeps it for longer than the registration.
        unsafe { munmap(self.start.cast(), self.length) }.expect("a mapping can be unmapped");
    }
}
