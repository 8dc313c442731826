//! A rail's registered buffers for sends and receives.

use std::io;
use std::sync::Arc;

use hawser_proto::frame::{HEADER_BYTES, MAX_HEAD};
use hawser_sys::verbs::{Device, Region, Rights, Sge};

use super::HEADER_BYTES as MESSAGE_HEADER_BYTES;
use crate::pages::Pages;

/// A body of 16 KiB fits in one slot with all its headers. Longer frames span several.
pub(super) const SLOT_BYTES: usize = (16 << 10) + 192;
const _: () = assert!(MESSAGE_HEADER_BYTES + HEADER_BYTES + MAX_HEAD + (16 << 10) <= SLOT_BYTES);

pub(super) struct Slots {
    region: Region,
    pages: Pages,
}

impl Slots {
    pub fn new(device: &Arc<Device>, count: usize, rights: Rights) -> io::Result<Self> {
        let pages = Pages::huge(count * SLOT_BYTES)?;
        // SAFETY: the pages outlive the region, which is declared before them.
        let region = unsafe { device.register(pages.start, pages.length, rights) }?;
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

/// The arena of retained frames, registered so that they can be sent from where they lie.
pub(super) struct RegisteredArena {
    pub region: Region,
    _pages: Arc<Pages>,
}

impl RegisteredArena {
    pub fn new(device: &Arc<Device>, pages: &Arc<Pages>) -> io::Result<Self> {
        // SAFETY: the pages outlive the region, which is declared before them.
        let region = unsafe { device.register(pages.start, pages.length, Rights::DeviceWrites) }?;
        Ok(Self { region, _pages: Arc::clone(pages) })
    }
}

/// Memory that peers read and write to test a path, and the local buffer of our own such probes. It holds only zeroes.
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
