//! What a rail does differently on iWARP, whose adapters seldom have a shared receive queue.
//!
//! Each path has receive slots of its own, guarded by a [`Credits`], and connects through the connection manager:
//! the end that answers a handshake listens for this one connection.

use std::io;
use std::sync::Arc;

use hawser_sys::verbs::{Completion, Device, QueuePair, Rights};

use super::credits::{Credits, RECEIVES};
use super::slots::{SLOT_BYTES, Slots};
use super::{RECEIVE, VerbsRail, work_id};
use crate::rail::{Events, Rail};

/// The completion queue has room for the receives of this many connections.
pub(super) const MAX_CONNECTIONS: usize = 1024;

/// One connection's receive slots and credits.
pub(super) struct ReceiveQueue {
    pub credits: Credits,
    slots: Slots,
    /// Receives complete in order, so their id gives only the path's serial.
    next_slot: u16,
    id: u64,
}

impl ReceiveQueue {
    pub fn open(device: &Arc<Device>, pair: &QueuePair, serial: u32) -> io::Result<Box<Self>> {
        let slots = Slots::new(device, RECEIVES as usize, Rights::DeviceWrites)?;
        let receive_queue =
            Self { credits: Credits::OPEN, slots, next_slot: 0, id: work_id(RECEIVE, serial) };
        pair.prepare_for_cm()?;
        (0..RECEIVES as u16).try_for_each(|slot| receive_queue.post(pair, slot))?;
        Ok(Box::new(receive_queue))
    }

    fn post(&self, pair: &QueuePair, slot: u16) -> io::Result<()> {
        // SAFETY: the slot is not looked at again before its completion, and is deregistered before it is unmapped.
        unsafe { pair.post_receive(self.id, self.slots.segment(slot)) }
    }

    /// Hands over the bytes of the next message, which has arrived with that length.
    pub fn take(&mut self, pair: &QueuePair, length: usize, deliver: impl FnOnce(&[u8])) {
        let slot = self.next_slot;
        self.next_slot = (slot + 1) % RECEIVES as u16;
        // SAFETY: the device has finished with the slot, and gets it back only after this borrow ends.
        let message =
            unsafe { std::slice::from_raw_parts(self.slots.segment(slot).start, length.min(SLOT_BYTES)) };
        let (header, bytes) = message.split_first_chunk().unwrap_or((&[0; 4], &[]));
        let header = u32::from_ne_bytes(*header);
        if !bytes.is_empty() {
            deliver(bytes);
        }
        // This fails on a pair that has stopped, as the next send or probe will tell.
        if self.post(pair, slot).is_ok() {
            self.credits.receive(header);
        }
    }
}

impl VerbsRail {
    pub(super) fn received_on_iwarp(&mut self, completion: &Completion, events: &mut dyn Events) {
        // A failed receive has stopped its queue pair, and whoever sends next finds out.
        if !completion.succeeded() {
            return;
        }
        let (serial, length) = (completion.id() as u32, completion.received_bytes());
        if let Some(path) = self.paths.get_mut(&serial) {
            if let (Some(peer), Some(receive_queue)) = (path.peer, &mut path.receive_queue) {
                receive_queue.take(&path.pair, length, |bytes| events.received(peer, bytes));
                if receive_queue.credits.owes_many() && !self.owing_credits.contains(&serial) {
                    self.owing_credits.push(serial);
                }
            }
        } else if let Some(early) = self.port.unadopted().early.get_mut(&serial) {
            early.lengths.push(length);
        }
    }

    /// Gives back the credits that no message has carried. A path that cannot send yet stays on the list.
    pub(super) fn return_credits(&mut self, events: &mut dyn Events) {
        let mut owing_credits = std::mem::take(&mut self.owing_credits);
        owing_credits.retain(|serial| {
            let Some(peer) = self.paths.get(serial).and_then(|path| path.peer) else { return false };
            // SAFETY: there are no buffers.
            let sent = unsafe { self.write(peer, &[]) }.map_err(|cause| events.failed(peer, cause));
            sent.is_ok()
                && self.paths[serial]
                    .receive_queue
                    .as_ref()
                    .is_some_and(|receive_queue| receive_queue.credits.owes_many())
        });
        self.owing_credits = owing_credits;
    }
}
