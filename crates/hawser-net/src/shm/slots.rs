//! Shared slots: a payload for several ranks is written once, and all of them read it where it lies.
//!
//! Each rank has a few slots of its own. A `Shared` frame names one, and travels like any other, so it keeps its place
//! among the pair's messages. A slot counts the readers that it still has, and is free when the last is done.

use std::cell::UnsafeCell;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use hawser_proto::envelope::{FrameKind, parse};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::ring::Frame;
// The test `ordering` supplies its own.
use super::{AtomicU32, CachePadded, EAGER_BYTES, Segment};

pub(super) const SLOTS_PER_RANK: usize = 16;

/// All zeroes at first.
#[repr(C)]
pub(super) struct SharedSlot {
    readers: CachePadded<AtomicU32>,
    payload: UnsafeCell<[u8; EAGER_BYTES]>,
}

/// The payload of a `Shared` frame. It stands for one reader's right to the slot.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Ticket {
    slot: u32,
    len: u32,
}

pub(super) struct Slots {
    /// They are used in turn, since the oldest is the likeliest to be free.
    next: usize,
    segment: Arc<Segment>,
}

impl Slots {
    /// # Safety
    /// The result is the only one that this rank makes.
    pub unsafe fn new(segment: Arc<Segment>) -> Self {
        Self { next: 0, segment }
    }

    /// Has `fill` write `len` bytes for so many readers. `None` if no slot is free.
    pub fn write(&mut self, readers: usize, len: usize, fill: impl FnOnce(&mut [u8])) -> Option<Ticket> {
        let slot = |index| self.segment.shared_slot(self.segment.me(), index);
        let mut in_turn = (self.next..SLOTS_PER_RANK).chain(0..self.next);
        // Acquire pairs with the release in `Self::release`.
        let index = in_turn.find(|&index| slot(index).readers.load(Ordering::Acquire) == 0)?;
        // SAFETY: the slot has no readers, and only its owner writes to it.
        fill(&mut unsafe { &mut *slot(index).payload.get() }[..len]);
        // The frames that carry the ticket publish this, and the payload.
        slot(index).readers.store(readers as u32, Ordering::Relaxed);
        self.next = index + 1;
        Some(Ticket { slot: index as u32, len: len as u32 })
    }

    /// The message that a `Shared` frame from `owner` stands for.
    ///
    /// # Safety
    /// The frame has come from `owner`, and the result is not used once its ticket has been released.
    pub unsafe fn read(&self, owner: usize, frame: &Frame<'_>) -> (Frame<'_>, Ticket) {
        let ticket: Ticket = parse(frame.payload).0;
        // SAFETY: the owner does not write while the slot counts us as a reader.
        let payload = unsafe { &*self.segment.shared_slot(owner, ticket.slot as usize).payload.get() };
        let (kind, payload) = (FrameKind::Eager as u8, &payload[..ticket.len as usize]);
        (Frame { kind, envelope: frame.envelope, payload }, ticket)
    }

    /// For so many readers, who are done or were never told.
    pub fn release(&self, owner: usize, ticket: Ticket, readers: usize) {
        let slot = self.segment.shared_slot(owner, ticket.slot as usize);
        slot.readers.fetch_sub(readers as u32, Ordering::Release);
    }
}
