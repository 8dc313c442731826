//! Memory for a device to use. It has pages of its own, because on old kernels a forked child does not get registered
//! pages.

use std::io;

use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap_anonymous, munmap};

use crate::rail::IoVec;

const HUGE_PAGE_BYTES: usize = 2 << 20;

pub(crate) struct Pages {
    pub start: *mut u8,
    pub length: usize,
    /// How much of the mapping lies unused before and after them.
    margins: [usize; 2],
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
        Ok(Self { start: start.cast(), length, margins: [0; 2] })
    }

    /// For memory that is about to be pinned whole. Huge pages spare the adapter and the CPU most address translations.
    pub fn huge(length: usize) -> io::Result<Self> {
        if length < HUGE_PAGE_BYTES {
            return Self::new(length);
        }
        let mut pages = Self::new(length + HUGE_PAGE_BYTES)?;
        let before = pages.start.addr().wrapping_neg() % HUGE_PAGE_BYTES;
        pages.margins = [before, HUGE_PAGE_BYTES - before];
        (pages.start, pages.length) = (pages.start.wrapping_add(before), length);
        // SAFETY: the advice changes no contents. A kernel without huge pages refuses it, which does no harm.
        _ = unsafe { madvise(pages.start.cast(), length, Advice::LinuxHugepage) };
        Ok(pages)
    }

    /// For a buffer that lies either wholly inside or wholly outside.
    #[inline]
    pub fn holds(&self, buffer: IoVec) -> bool {
        buffer.start.addr().wrapping_sub(self.start.addr()) < self.length
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        let ([before, after], start) = (self.margins, self.start.wrapping_sub(self.margins[0]));
        // SAFETY: the mapping is ours, and whoever registers it keeps it for longer than the registration.
        unsafe { munmap(start.cast(), before + self.length + after) }.expect("a mapping can be unmapped");
    }
}
