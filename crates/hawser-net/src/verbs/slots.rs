//! A rail's registered buffers for sends and receives.

use std::io;
use std::sync::Arc;

use hawser_proto::frame::{HEADER_BYTES, MAX_HEAD};
use hawser_sys::verbs::{Device, Region, Rights, Sge};
use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous, munmap};

/// A body of 16 KiB fits in one slot with all its headers. Longer frames span several.
pub(super) const SLOT_BYTES: usize = (16 << 10) + 192;
const _: () = assert!(super::SERIAL_BYTES + HEADER_BYTES + MAX_HEAD + (16 << 10) <= SLOT_BYTES);

/// Pages of their own, because on old kernels a forked child does not get registered pages.
struct Pages {
    start: *mut u8,
    length: usize,
}

// SAFETY: the mapping belongs to this value alone.
unsafe impl Send for Pages {}

impl Drop for Pages {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours, and the region over it was dropped first.
        unsafe { munmap(self.start.cast(), self.length) }.expect("a mapping can be unmapped");
    }
}

pub(super) struct Slots {
    region: Region,
    pages: Pages,
}

impl Slots {
    pub fn new(device: &Arc<Device>, count: usize, rights: Rights) -> io::Result<Self> {
        let (length, access) = (count * SLOT_BYTES, ProtFlags::READ | ProtFlags::WRITE);
        // SAFETY: a new anonymous mapping overlaps nothing.
        let start =
            unsafe { mmap_anonymous(std::ptr::null_mut(), length, access, MapFlags::PRIVATE) }?.cast();
        let pages = Pages { start, length };
        // SAFETY: the pages outlive the region, which is declared before them.
        let region = unsafe { device.register(start, length, rights) }?;
        Ok(Self { region, pages })
    }

    pub fn segment(&self, slot: u16) -> Sge {
        let offset = usize::from(slot) * SLOT_BYTES;
        assert!(offset < self.pages.length);
        Sge {
            start: self.pages.start.wrapping_add(offset),
            length: SLOT_BYTES as u32,
            key: self.region.local_key,
        }
    }
}

/// Memory that peers read and write to test a path, and the local buffer of our own such probes.
pub(super) struct ProbeMemory {
    source: Slots,
    local: Slots,
}

// SAFETY: only devices touch the memory, and the rest never changes.
unsafe impl Sync for ProbeMemory {}

impl ProbeMemory {
    /// The largest MTU, so that a probe finds a switch that drops long packets.
    pub const BYTES: u32 = 4096;

    pub fn new(device: &Arc<Device>) -> io::Result<Self> {
        let slot = |rights| Slots::new(device, 1, rights);
        Ok(Self { source: slot(Rights::PeerReadsAndWrites)?, local: slot(Rights::DeviceWrites)? })
    }

    pub fn address_and_key(&self) -> (u64, u32) {
        (self.source.pages.start.expose_provenance() as u64, self.source.region.remote_key)
    }

    pub fn local(&self, length: u32) -> Sge {
        Sge { length, ..self.local.segment(0) }
    }
}
