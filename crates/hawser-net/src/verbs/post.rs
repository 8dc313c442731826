//! Turns writes and transfers into work requests. Those of one call are chained, and so ring one doorbell.
//!
//! A message is inline if it is short. Otherwise it is sent from the arena of retained frames if it lies there, or else
//! from a copy in a slot. A slot is reused only after its completion, or after its queue pair is destroyed.

use std::io;
use std::mem::MaybeUninit;
use std::time::Instant;

use hawser_proto::Peer;
use hawser_sys::verbs::{MAX_CHAIN, Opcode, Sge, Work};

use super::budget::CompletionBudget;
use super::in_flight::Operation;
use super::slots::SLOT_BYTES;
use super::{HEADER_BYTES, Header, INLINE_BYTES, QUEUE_DEPTH, READS_PER_PATH, VerbsPath, VerbsRail, work_id};
use crate::pages::Pages;
use crate::rail::{Direction, IoVec, RemoteMemory};

/// Shorter frames in a row are cheaper to copy into one message than to send one by one.
const LEAST_UNCOPIED_BYTES: usize = 1024;

/// Work requests for one path that have yet to be posted.
struct Chain {
    works: [MaybeUninit<Work>; MAX_CHAIN],
    length: usize,
}

impl Chain {
    #[inline]
    fn new() -> Self {
        Self { works: [const { MaybeUninit::uninit() }; MAX_CHAIN], length: 0 }
    }

    /// The operation is recorded first, so that a sweep reclaims its slot even if the post fails.
    ///
    /// # Safety
    /// As for [`Self::post`], which this calls if the chain is full.
    #[inline]
    unsafe fn add(
        &mut self,
        (path, budget): (&mut VerbsPath, &mut CompletionBudget),
        operation: Operation,
        (opcode, segment, is_inline): (Opcode, Sge, bool),
    ) -> io::Result<()> {
        let (id, is_signalled) = (path.next_work_id(), operation.is_signalled());
        path.in_flight.push(operation);
        budget.take(operation);
        self.works[self.length].write(Work { id, opcode, segment, is_inline, is_signalled });
        self.length += 1;
        // SAFETY: as the caller promises.
        if self.length == MAX_CHAIN { unsafe { self.post(path) } } else { Ok(()) }
    }

    /// # Safety
    /// Each segment must be valid now and, unless it is inline, until its work completes.
    #[inline(always)]
    unsafe fn post(&mut self, path: &VerbsPath) -> io::Result<()> {
        match std::mem::take(&mut self.length) {
            0 => Ok(()),
            // SAFETY: it was set, and the caller vouches for its segment. A lone request needs no loop.
            1 => unsafe { path.pair.post(&[self.works[0].assume_init()]) },
            // SAFETY: as above.
            length => unsafe { self.post_several(path, length) },
        }
    }

    /// # Safety
    /// As for [`Self::post`], and that many are set.
    #[inline(never)]
    unsafe fn post_several(&self, path: &VerbsPath, length: usize) -> io::Result<()> {
        // SAFETY: as the caller promises.
        unsafe { path.pair.post(self.works[..length].assume_init_ref()) }
    }
}

/// What is left of a write.
struct Unsent<'a> {
    iovecs: &'a [IoVec],
    /// How much of the first has been taken.
    skip: usize,
}

impl Unsent<'_> {
    #[inline]
    fn first(&self) -> IoVec {
        let first = self.iovecs.first().unwrap_or(&IoVec::EMPTY);
        IoVec { start: first.start.wrapping_add(self.skip), length: first.length - self.skip }
    }

    #[inline]
    fn advance(&mut self, mut bytes: usize) {
        while !self.iovecs.is_empty() && bytes >= self.first().length {
            bytes -= self.first().length;
            (self.iovecs, self.skip) = (&self.iovecs[1..], 0);
        }
        self.skip += bytes;
    }

    /// # Safety
    /// The buffers must be readable and hold `length` bytes more, and `into` must have room for them.
    #[inline]
    unsafe fn copy_to(&mut self, mut into: *mut u8, mut length: usize) {
        while length > 0 {
            let piece = self.first().length.min(length);
            // SAFETY: as the caller promises.
            unsafe { into.copy_from_nonoverlapping(self.first().start, piece) };
            (into, length) = (into.wrapping_add(piece), length - piece);
            self.advance(piece);
        }
    }
}

impl VerbsPath {
    #[inline]
    pub(super) fn next_work_id(&self) -> u64 {
        work_id(self.serial, self.in_flight.next_number())
    }

    #[inline]
    fn has_room(&self, budget: &CompletionBudget) -> bool {
        self.in_flight.len() < QUEUE_DEPTH && budget.has_room()
    }

    /// One stalled peer must not hold all the slots.
    fn take_slot(&mut self, free_slots: &mut Vec<u16>, most: usize) -> Option<u16> {
        let slot = free_slots.pop_if(|_| self.slots_held < most)?;
        self.slots_held += 1;
        Some(slot)
    }

    /// A read of one byte needs neither the peer's CPU nor one of its receive slots.
    ///
    /// # Safety
    /// `into` must outlive the queue pair.
    pub(super) unsafe fn probe(&mut self, budget: &mut CompletionBudget, into: Sge) -> io::Result<()> {
        let (mut chain, work) = (Chain::new(), (self.far.probe(), into, false));
        // SAFETY: as the caller promises.
        unsafe {
            if self.has_room(budget) {
                chain.add((self, budget), Operation::Probe, work)?;
            }
            chain.post(self)
        }
    }
}

impl VerbsRail {
    /// Sends one whole frame with no copy, or returns false. The doorbell is rung before the books are kept.
    ///
    /// # Safety
    /// As for [`Rail::write_retained`](crate::rail::Rail::write_retained).
    #[inline]
    pub(super) unsafe fn send_in_place(
        &mut self,
        peer: Peer,
        frame: IoVec,
        arena: &Pages,
    ) -> io::Result<bool> {
        let path = self.paths.get_mut(&self.serials[&peer]).expect("an open path has a queue pair");
        let is_inline = frame.length <= path.pair.max_inline();
        let key = match &self.arena {
            _ if is_inline => 0,
            Some(Some(registered)) if frame.length <= SLOT_BYTES && arena.holds(frame) => {
                registered.region.local_key
            }
            _ => return Ok(false),
        };
        if !path.credits.allows(true) || !path.has_room(&self.budget) || self.port.queues.device().is_iwarp()
        {
            return Ok(false);
        }
        let operation = self.budget.unslotted_send(path.in_flight.next_number());
        let work = Work {
            id: path.next_work_id(),
            opcode: Opcode::SendWithImmediate(Header::new(path.far.serial, path.credits.send()).0),
            segment: Sge { start: frame.start, length: frame.length as u32, key },
            is_inline,
            is_signalled: operation.is_signalled(),
        };
        // SAFETY: the caller vouches for the frame.
        let posted = unsafe { path.pair.post(&[work]) };
        path.in_flight.push(operation);
        self.budget.take(operation);
        posted.map(|()| true)
    }

    /// Sends as much as there is room for, or with nothing to send, credits if many are owed.
    ///
    /// # Safety
    /// As for [`Rail::write_retained`](crate::rail::Rail::write_retained). The arena is registered with that key.
    #[inline(never)]
    pub(super) unsafe fn send(
        &mut self,
        peer: Peer,
        iovecs: &[IoVec],
        arena: Option<(&Pages, u32)>,
    ) -> io::Result<usize> {
        let path = self.paths.get_mut(&self.serials[&peer]).expect("an open path has a queue pair");
        let header_bytes = if self.port.queues.device().is_iwarp() { HEADER_BYTES } else { 0 };
        let key_of = |iovec: IoVec| arena.filter(|(pages, _)| pages.holds(iovec)).map(|(_, key)| key);
        let goes_alone = |iovec: IoVec| iovec.length >= LEAST_UNCOPIED_BYTES && key_of(iovec).is_some();
        let (mut unsent, mut chain, mut taken) = (Unsent { iovecs, skip: 0 }, Chain::new(), 0);
        let mut stack = MaybeUninit::<[u8; INLINE_BYTES]>::uninit();
        while path.credits.allows(!unsent.iovecs.is_empty()) && path.has_room(&self.budget) {
            let first = unsent.first();
            let along =
                unsent.iovecs.iter().skip(1).take_while(|next| !goes_alone(first) && !goes_alone(**next));
            let has_bytes = path.credits.allows(true);
            let length = first.length + along.map(|next| next.length).sum::<usize>();
            let length = if has_bytes { length.min(SLOT_BYTES - header_bytes) } else { 0 };
            let is_inline = header_bytes + length <= path.pair.max_inline();
            let is_whole = header_bytes == 0 && length <= first.length;
            let in_place = if is_inline { Some(0) } else { key_of(first) }.filter(|_| is_whole);
            let unslotted = self.budget.unslotted_send(path.in_flight.next_number());
            let (operation, mut segment) = match in_place {
                Some(key) => (unslotted, Sge { start: first.start, length: 0, key }),
                None if is_inline => (unslotted, Sge { start: stack.as_mut_ptr().cast(), length: 0, key: 0 }),
                None => match path.take_slot(&mut self.free_slots, self.slots_per_path) {
                    Some(slot) => (Operation::Send { slot }, self.slots.segment(slot)),
                    None => break,
                },
            };
            segment.length = (header_bytes + length) as u32;
            let header = Header::new(path.far.serial, path.credits.send());
            let opcode = if header_bytes == 0 { Opcode::SendWithImmediate(header.0) } else { Opcode::Send };
            // SAFETY: the caller vouches for the buffers. A copy fits its place. That is a slot which is ours until
            // the operation is retired, or the stack, which is posted before it is used again.
            unsafe {
                if in_place.is_some() {
                    unsent.advance(length);
                } else {
                    segment.start.copy_from_nonoverlapping(header.0.to_ne_bytes().as_ptr(), header_bytes);
                    unsent.copy_to(segment.start.add(header_bytes), length);
                }
                chain.add(
                    (path, &mut self.budget),
                    operation,
                    (opcode, segment, is_inline && segment.length > 0),
                )?;
                if is_inline && in_place.is_none() {
                    chain.post(path)?;
                }
            }
            taken += length;
        }
        // SAFETY: as above.
        unsafe { chain.post(path) }.map(|()| taken)
    }

    /// # Safety
    /// As for [`Rdma::start`](crate::rail::Rdma::start).
    pub(super) unsafe fn start_transfer(
        &mut self,
        peer: Peer,
        direction: Direction,
        remote: RemoteMemory,
        local: IoVec,
        key: Option<u32>,
    ) -> io::Result<usize> {
        let path = self.paths.get_mut(&self.serials[&peer]).expect("an open path has a queue pair");
        let (mut chain, mut started, is_read) = (Chain::new(), 0, direction == Direction::Read);
        // Short ones may fill half the queue. Long ones keep to what fills a wire, or frames would wait behind them.
        let most = if local.length > SLOT_BYTES { READS_PER_PATH } else { QUEUE_DEPTH / 2 };
        while started < local.length && path.transfers < most && path.has_room(&self.budget) {
            let (start, left) = (local.start.wrapping_add(started), local.length - started);
            let length = match key {
                Some(_) => self.pace.next_length(path.next_work_id(), left, Instant::now),
                None => left.min(SLOT_BYTES),
            };
            let is_inline = !is_read && key.is_none() && length <= path.pair.max_inline();
            let mut segment = Sge { start, length: length as u32, key: key.unwrap_or(0) };
            let mut slot = None;
            if key.is_none() && !is_inline {
                slot = path.take_slot(&mut self.free_slots, self.slots_per_path);
                let Some(slot) = slot else { break };
                segment = Sge { length: segment.length, ..self.slots.segment(slot) };
                if !is_read {
                    // SAFETY: the caller vouches for the source, and the slot is ours and long enough.
                    unsafe { segment.start.copy_from_nonoverlapping(start, length) };
                }
            }
            let (bytes, RemoteMemory { address, key }) = (segment.length, remote.plus(started));
            let key = key as u32;
            let (operation, opcode) = match direction {
                Direction::Read => (
                    Operation::Read { bytes, slot, into: start.expose_provenance() },
                    Opcode::Read { address, key },
                ),
                Direction::Write => (Operation::Write { bytes, slot }, Opcode::Write { address, key }),
            };
            path.transfers += 1;
            // SAFETY: the caller vouches for its memory, and a slot is ours until the operation is retired.
            unsafe { chain.add((path, &mut self.budget), operation, (opcode, segment, is_inline)) }?;
            started += length;
        }
        // SAFETY: as above.
        unsafe { chain.post(path) }.map(|()| started)
    }
}
