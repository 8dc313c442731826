//! Receive slots, and what happens to a message that lands in one.
//!
//! The paths of a port share one receive queue, which grows to hold their windows. On a device without such queues,
//! as on iWARP, each path has slots of its own.

use std::io;
use std::sync::Arc;

use hawser_sys::verbs::{Completion, Device, MAX_CHAIN, QueuePair, Queues, Rights, Sge};

use super::credits::{Credits, LEAST_WINDOW};
use super::slots::{SLOT_BYTES, Slots};
use super::{Header, RECEIVE, VerbsRail, work_id};
use crate::rail::Events;

/// The slots of a path that has its own.
pub(super) const OWN_RECEIVES: usize = 16;
/// The completion queue has room for the receives of this many such paths.
pub(super) const MAX_OWN_QUEUES: usize = 1024;
/// With more paths than this holds the windows of, a burst from nearly all at once makes some adapters retry.
pub(super) const MOST_SHARED_RECEIVES: usize = 1024;

const SLOT_BITS: u32 = u16::BITS;

/// The slot's bytes and their header.
///
/// # Safety
/// The device has finished with the slot, and gets it back only after the borrow has ended.
unsafe fn message<'a>(device: &Device, slot: Sge, completion: &Completion) -> (Header, &'a [u8]) {
    // SAFETY: as the caller promises.
    let bytes =
        unsafe { std::slice::from_raw_parts(slot.start, completion.received_bytes().min(SLOT_BYTES)) };
    if !device.is_iwarp() {
        return (Header(completion.immediate()), bytes);
    }
    let (header, bytes) = bytes.split_first_chunk().unwrap_or((&[0; 4], &[]));
    (Header(u32::from_ne_bytes(*header)), bytes)
}

#[derive(Default)]
pub(super) struct SharedReceives {
    /// A slot's number is that of its block, and then [`SLOT_BITS`] for its place there.
    blocks: Vec<Slots>,
    block_slots: usize,
    most_blocks: usize,
    /// Slots that wait to be posted together, and how many may.
    spent: Vec<usize>,
    batch: usize,
    /// The sum of the paths' windows.
    promised: usize,
}

impl SharedReceives {
    /// Starts with `first` slots, and never has over `most`.
    pub fn new(queues: &Queues, first: usize, most: usize) -> io::Result<Self> {
        let block_slots = first.min(most);
        let batch = (block_slots / 8).clamp(1, MAX_CHAIN);
        let mut receives = Self { block_slots, most_blocks: most / block_slots, batch, ..Self::default() };
        receives.grow(queues).map(|()| receives)
    }

    fn grow(&mut self, queues: &Queues) -> io::Result<()> {
        let first = self.blocks.len() << SLOT_BITS;
        self.blocks.push(Slots::new(queues.device(), self.block_slots, Rights::DeviceWrites)?);
        (first..first + self.block_slots).try_for_each(|slot| self.give_back(queues, slot))
    }

    fn segment(&self, slot: usize) -> Sge {
        self.blocks[slot >> SLOT_BITS].segment(slot as u16)
    }

    #[inline]
    fn give_back(&mut self, queues: &Queues, slot: usize) -> io::Result<()> {
        self.spent.push(slot);
        if self.spent.len() < self.batch {
            return Ok(());
        }
        self.post_spent(queues)
    }

    #[inline(never)]
    fn post_spent(&mut self, queues: &Queues) -> io::Result<()> {
        let receive = |slot| (work_id(RECEIVE, slot as u32), self.segment(slot));
        let chain: [_; MAX_CHAIN] =
            std::array::from_fn(|index| receive(self.spent[index.min(self.batch - 1)]));
        // SAFETY: a slot is not looked at again before its completion.
        let posted = unsafe { queues.post_receives(&chain[..self.batch]) };
        self.spent.clear();
        posted
    }

    /// Negative if more is promised than is always posted.
    fn spare(&self) -> isize {
        (self.blocks.len() * self.block_slots - (self.batch - 1)) as isize - self.promised as isize
    }

    pub fn add_path(&mut self, queues: &Queues) {
        self.promised += LEAST_WINDOW as usize;
        if self.spare() < 0 && self.blocks.len() < self.most_blocks && self.grow(queues).is_err() {
            self.most_blocks = 0;
        }
    }

    pub fn remove_path(&mut self, credits: &Credits) {
        self.promised -= credits.window() as usize;
    }

    /// For a busy path. It gets a part of what is spare, or gives some up if others need it.
    fn resize(&mut self, credits: &mut Credits) {
        let window = credits.window() as isize;
        let wanted = if self.spare() < 0 { window / 2 } else { window + window.min(self.spare() / 4) };
        credits.resize(wanted as u32);
        self.promised = self.promised + credits.window() as usize - window as usize;
    }
}

/// One connection's receive slots.
pub(super) struct OwnReceives {
    slots: Slots,
    /// Receives complete in order, so their id gives only the path's serial.
    next_slot: u16,
    id: u64,
}

impl OwnReceives {
    pub fn open(device: &Arc<Device>, port: u8, pair: &QueuePair, serial: u32) -> io::Result<Box<Self>> {
        let slots = Slots::new(device, OWN_RECEIVES, Rights::DeviceWrites)?;
        let receives = Self { slots, next_slot: 0, id: work_id(RECEIVE, serial) };
        pair.prepare_for_receives(port)?;
        (0..OWN_RECEIVES as u16).try_for_each(|slot| receives.post(pair, slot))?;
        Ok(Box::new(receives))
    }

    fn post(&self, pair: &QueuePair, slot: u16) -> io::Result<()> {
        // SAFETY: the slot is not looked at again before its completion, and is deregistered before it is unmapped.
        unsafe { pair.post_receives(&[(self.id, self.slots.segment(slot))]) }
    }

    /// Hands over the bytes of the next message, whose completion that is.
    pub fn take(
        &mut self,
        (device, pair): (&Device, &QueuePair),
        completion: &Completion,
        credits: &mut Credits,
        deliver: impl FnOnce(&[u8]),
    ) {
        let slot = self.next_slot;
        self.next_slot = (slot + 1) % OWN_RECEIVES as u16;
        // SAFETY: it has completed, and is posted again below.
        let (header, bytes) = unsafe { message(device, self.slots.segment(slot), completion) };
        let is_probe = header.serial() == RECEIVE;
        if !is_probe && !bytes.is_empty() {
            deliver(bytes);
        }
        // This fails on a pair that has stopped, as the next send or probe will tell.
        if self.post(pair, slot).is_ok() && !is_probe {
            credits.receive(header.credits());
        }
    }
}

impl VerbsRail {
    /// A failed receive stops its queue pair, so no bytes follow the hole, and whoever sends next finds out.
    #[inline]
    pub(super) fn received(&mut self, completion: &Completion, events: &mut dyn Events) -> io::Result<()> {
        let queues = &self.port.queues;
        let Some(shared) = &mut self.shared_receives else {
            self.received_in_own_slot(completion, events);
            return Ok(());
        };
        let slot = completion.id() as usize;
        if completion.succeeded() {
            // SAFETY: it has completed, and is given back below.
            let (header, bytes) = unsafe { message(queues.device(), shared.segment(slot), completion) };
            if let Some(path) = self.paths.get_mut(&header.serial()) {
                if let Some(peer) = path.peer {
                    if !bytes.is_empty() {
                        events.received(peer, bytes);
                    }
                    path.credits.receive(header.credits());
                    if path.begins_to_owe() {
                        shared.resize(&mut path.credits);
                        self.owing_credits.push(header.serial());
                    }
                }
            } else if let Some(early) = self.port.unadopted().early.get_mut(&header.serial()) {
                early.bytes.extend(bytes);
                early.credits.receive(header.credits());
            }
        }
        shared.give_back(queues, slot)
    }

    fn received_in_own_slot(&mut self, completion: &Completion, events: &mut dyn Events) {
        let serial = completion.id() as u32;
        if !completion.succeeded() {
            return;
        }
        if let Some(path) = self.paths.get_mut(&serial) {
            if let (Some(peer), Some(own)) = (path.peer, &mut path.own_receives) {
                let from = (&**self.port.queues.device(), &path.pair);
                own.take(from, completion, &mut path.credits, |bytes| events.received(peer, bytes));
                if path.begins_to_owe() {
                    path.credits.resize(OWN_RECEIVES as u32);
                    self.owing_credits.push(serial);
                }
            }
        } else if let Some(early) = self.port.unadopted().early.get_mut(&serial) {
            early.completions.push(*completion);
        }
    }

    /// Gives back the credits that no message has carried. A path that cannot send yet stays on the list.
    pub(super) fn return_credits(&mut self, events: &mut dyn Events) {
        let mut owing_credits = std::mem::take(&mut self.owing_credits);
        owing_credits.retain(|serial| {
            let Some(peer) = self.paths.get(serial).and_then(|path| path.peer) else { return false };
            // SAFETY: there are no buffers.
            let sent = unsafe { self.send(peer, &[], None) }.map_err(|cause| events.failed(peer, cause));
            let path = self.paths.get_mut(serial).expect("sending keeps the path");
            path.is_listed_as_owing = sent.is_ok() && path.credits.owes_many();
            path.is_listed_as_owing
        });
        self.owing_credits = owing_credits;
    }
}
