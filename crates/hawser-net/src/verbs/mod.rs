//! The rail over one RDMA port: reliable connections (RC) that share one completion queue and one receive queue.
//!
//! - Each message starts with the serial number that its receiver gave the connection. A queue pair's own number
//!   would not do, because the device soon reuses it.
//! - Sends are copied, inline or into the rail's registered slots, so the device never holds a channel's frame. A
//!   slot is reused only after its completion, or after its queue pair is destroyed.
//! - A closed queue pair is moved to the error state and destroyed later. Destroying it at once would discard the
//!   completions that return our slots.
//! - [`iwarp`] has no shared receive queue, and its messages start with credits in place of the serial.
//!
//! `opening` opens a port, `pairing` decides which two can talk, `sharing` spreads traffic over them, and `port`
//! connects queue pairs. `registration` and `cache` register user memory.

mod budget;
mod cache;
mod credits;
mod in_flight;
mod iwarp;
mod opening;
mod pairing;
mod port;
mod registration;
mod sharing;
mod slots;

use std::any::Any;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Duration;

use hawser_proto::Peer;
use hawser_sys::verbs::{Completion, Opcode, QueuePair, Queues, Rights, Sge};
use rustc_hash::FxHashMap;

use self::budget::CompletionBudget;
use self::in_flight::{InFlight, Operation};
use self::iwarp::ReceiveQueue;
pub use self::opening::AMPLE_MEMLOCK;
pub(crate) use self::opening::{Candidate, memlock_notice, open_rail};
pub use self::pairing::Mismatch;
pub(crate) use self::pairing::{Pairing, PortInfo, PortPair, mismatch, pairings};
pub(crate) use self::port::{Connection, Port, QueuePairInfo};
use self::registration::Registrar;
pub(crate) use self::sharing::{set_preferences, stripes};
use self::slots::{ProbeMemory, SLOT_BYTES, Slots};
use crate::rail::{Events, IoVec, PathStatus, Rail, Rdma, Registration, RemoteMemory, device_removed};

const QUEUE_DEPTH: usize = 64;
const READS_PER_PATH: usize = 16;
const INLINE_BYTES: usize = 188;
const SERIAL_BYTES: usize = size_of::<u32>();
/// How long a stopped queue pair is kept, at least.
const LINGER: Duration = Duration::from_millis(500);
/// The device repeats a lost packet seven times within this.
pub(crate) const STALL_TIMEOUT: Duration = Duration::from_millis(500);
/// A work request's id holds a serial and the operation's number. A receive has this serial, and its slot's index.
const RECEIVE: u32 = 0;

fn work_id(serial: u32, number: u32) -> u64 {
    u64::from(serial) << 32 | u64::from(number)
}

struct VerbsPath {
    pair: QueuePair,
    /// Only on iWARP.
    receive_queue: Option<Box<ReceiveQueue>>,
    far: QueuePairInfo,
    /// `None` once closed.
    peer: Option<Peer>,
    in_flight: InFlight,
    retired_at_check: u32,
    slots_held: usize,
    reads: usize,
}

pub(crate) struct VerbsRail {
    // Queue pairs come first, to be destroyed before the slots that they use.
    paths: FxHashMap<u32, VerbsPath>,
    /// Stopped queue pairs of connections that never became paths. The next sweep disposes of them.
    abandoned: Vec<QueuePair>,
    serials: FxHashMap<Peer, u32>,
    /// Paths closed since the last sweep, and before it.
    closed: [Vec<u32>; 2],
    next_sweep: Duration,
    /// What new paths received before they were adopted, for the next poll to deliver.
    early_bytes: Vec<(Peer, Vec<u8>)>,
    /// The iWARP paths that owe their peers credits.
    owing_credits: Vec<u32>,
    completions: Vec<Completion>,
    slots: Slots,
    free_slots: Vec<u16>,
    /// One stalled peer must not hold all the send slots.
    slots_per_path: usize,
    budget: CompletionBudget,
    registrar: Registrar,
    port: Arc<Port>,
}

impl VerbsRail {
    fn open(candidate: &Candidate, receives: usize) -> io::Result<Self> {
        let Candidate { device, attributes, .. } = candidate;
        let (sends, (budget, entries)) = (receives / 2, CompletionBudget::new(receives));
        let (receives, unshared) = if attributes.iwarp {
            (0, iwarp::MAX_CONNECTIONS * credits::RECEIVES as usize)
        } else {
            (receives, 0)
        };
        let slots = Slots::new(device, receives + sends, Rights::DeviceWrites)?;
        let queues = Arc::new(Queues::new(Arc::clone(device), receives + unshared + entries, receives)?);
        let rail = Self {
            paths: FxHashMap::default(),
            abandoned: Vec::new(),
            serials: FxHashMap::default(),
            closed: Default::default(),
            next_sweep: Duration::ZERO,
            early_bytes: Vec::new(),
            owing_credits: Vec::new(),
            completions: Vec::with_capacity(32),
            slots,
            free_slots: (receives as u16..(receives + sends) as u16).collect(),
            slots_per_path: sends / 2,
            budget,
            registrar: Registrar::new(device),
            port: Arc::new(Port::new(attributes, queues, ProbeMemory::new(device)?)?),
        };
        (0..receives as u16).try_for_each(|slot| rail.post_receive(slot))?;
        Ok(rail)
    }

    pub fn port(&self) -> Arc<Port> {
        Arc::clone(&self.port)
    }

    fn post_receive(&self, slot: u16) -> io::Result<()> {
        // SAFETY: the slot is not looked at again before its completion.
        unsafe { self.port.queues.post_receive(work_id(RECEIVE, slot.into()), self.slots.segment(slot)) }
    }

    fn received(&mut self, completion: &Completion, events: &mut dyn Events) -> io::Result<()> {
        let slot = completion.id() as u16;
        // A failed receive stops its queue pair, so no bytes follow the hole, and the sender finds out.
        let length = if completion.succeeded() { completion.received_bytes().min(SLOT_BYTES) } else { 0 };
        // SAFETY: the device has finished with the slot, and gets it back only after this borrow ends.
        let message = unsafe { std::slice::from_raw_parts(self.slots.segment(slot).start, length) };
        if let Some((serial, bytes)) = message.split_first_chunk() {
            let serial = u32::from_ne_bytes(*serial);
            if let Some(path) = self.paths.get(&serial) {
                path.peer.inspect(|&peer| events.received(peer, bytes));
            } else if let Some(early) = self.port.unadopted().early.get_mut(&serial) {
                early.bytes.extend(bytes);
            }
        }
        self.post_receive(slot)
    }

    fn completed(&mut self, completion: &Completion, events: &mut dyn Events) {
        let (serial, number) = ((completion.id() >> 32) as u32, completion.id() as u32);
        let Some(path) = self.paths.get_mut(&serial) else { return self.port.probed(serial, completion) };
        let Some((operation, count)) = path.in_flight.complete(number) else { return };
        match (path.peer, operation) {
            (Some(peer), _) if !completion.succeeded() => {
                events.failed(peer, self.port.queues.explain(completion))
            }
            (Some(peer), Operation::Read { bytes }) => events.read_finished(peer, bytes as usize),
            _ => {}
        }
        path.retire(count, &mut self.free_slots, &mut self.budget);
    }

    /// Disposes of queue pairs that were stopped at least [`LINGER`] ago. The completion queue must be empty.
    #[cold]
    fn sweep(&mut self, now: Duration, events: &mut dyn Events) {
        self.next_sweep = now + LINGER;
        self.registrar.drop_unmapped();
        // Each takes the port along, whose probe memory must outlive it.
        self.abandoned.drain(..).for_each(|pair| events.dispose(Box::new((pair, Arc::clone(&self.port)))));
        self.abandoned = std::mem::take(&mut self.port.unadopted().abandoned);
        self.closed.swap(0, 1);
        for serial in std::mem::take(&mut self.closed[0]) {
            let mut path = self.paths.remove(&serial).expect("a closed path is swept once");
            self.port.unadopted().serials.give_back(serial);
            let holds_slots = path.slots_held > 0;
            path.retire(path.in_flight.len(), &mut self.free_slots, &mut self.budget);
            // Slots that the device never gave back are free only once the pair is destroyed, so that cannot wait.
            if !holds_slots {
                events.dispose(Box::new((path, self.port())));
            }
        }
    }

    fn drain(&mut self, events: &mut dyn Events) -> io::Result<bool> {
        self.port.queues.poll(&mut self.completions)?;
        let mut outcome = Ok(!self.completions.is_empty());
        for index in 0..self.completions.len() {
            let completion = self.completions[index];
            if (completion.id() >> 32) as u32 != RECEIVE {
                self.completed(&completion, events);
            } else if self.port.queues.device().is_iwarp() {
                self.received_on_iwarp(&completion, events);
            } else if let Err(error) = self.received(&completion, events) {
                outcome = Err(error);
            }
        }
        self.completions.clear();
        if !self.owing_credits.is_empty() {
            self.return_credits(events);
        }
        outcome
    }
}

impl VerbsPath {
    /// # Safety
    /// As for [`QueuePair::post`].
    unsafe fn post(
        &mut self,
        budget: &mut CompletionBudget,
        serial: u32,
        operation: Operation,
        work: Opcode,
        segment: Sge,
    ) -> io::Result<()> {
        let id = work_id(serial, self.in_flight.next_number());
        // Recorded first, so that a sweep reclaims the slot even if the post fails.
        self.in_flight.push(operation);
        budget.take(operation);
        // SAFETY: as the caller promises.
        unsafe { self.pair.post(id, work, segment) }
    }

    fn is_to_send(&self, has_bytes: bool) -> bool {
        self.receive_queue.as_ref().map_or(has_bytes, |receive_queue| receive_queue.credits.allows(has_bytes))
    }

    fn next_header(&mut self) -> u32 {
        self.receive_queue.as_mut().map_or(self.far.serial, |receive_queue| receive_queue.credits.send())
    }

    /// Forgets the oldest operations, and gives back what they held.
    fn retire(&mut self, count: usize, free_slots: &mut Vec<u16>, budget: &mut CompletionBudget) {
        for operation in self.in_flight.retire(count) {
            budget.give_back(operation);
            match operation {
                Operation::Inline { .. } | Operation::Probe => {}
                Operation::Send { slot } => {
                    free_slots.push(slot);
                    self.slots_held -= 1;
                }
                Operation::Read { .. } => self.reads -= 1,
            }
        }
    }
}

/// Fills `into` with `header` and then the bytes of `iovecs` from `skip` on.
///
/// # Safety
/// The buffers must be readable and long enough, and `into` writable and apart from them.
unsafe fn gather(header: u32, iovecs: &[IoVec], mut skip: usize, into: Sge) {
    let mut filled = SERIAL_BYTES;
    // SAFETY: no copy goes beyond its buffer or beyond `into`.
    unsafe {
        into.start.cast::<u32>().write_unaligned(header);
        for iovec in iovecs {
            let skipped = skip.min(iovec.length);
            let length = (iovec.length - skipped).min(into.length as usize - filled);
            into.start.add(filled).copy_from_nonoverlapping(iovec.start.add(skipped), length);
            skip -= skipped;
            filled += length;
        }
    }
}

impl Rail for VerbsRail {
    fn adopt(&mut self, peer: Peer, connection: Box<dyn Any + Send>) -> io::Result<()> {
        let connection: Box<Connection> = connection.downcast().expect("a verbs rail is given queue pairs");
        if !connection.is_on(&self.port) {
            return Err(device_removed());
        }
        let port::Adopted { pair, receive_queue, serial, far, early_bytes } = connection.adopt();
        self.owing_credits.extend(receive_queue.as_ref().map(|_| serial));
        let in_flight = InFlight::default();
        self.paths.insert(
            serial,
            VerbsPath {
                pair,
                receive_queue,
                far,
                peer: Some(peer),
                in_flight,
                retired_at_check: 0,
                slots_held: 0,
                reads: 0,
            },
        );
        self.serials.insert(peer, serial);
        self.early_bytes.push((peer, early_bytes));
        Ok(())
    }

    fn close(&mut self, peer: Peer) {
        let serial = self.serials.remove(&peer).expect("only open paths are closed");
        let path = self.paths.get_mut(&serial).expect("an open path has a queue pair");
        path.peer = None;
        path.pair.stop();
        self.closed[0].push(serial);
        self.early_bytes.retain(|early| early.0 != peer);
    }

    unsafe fn write(&mut self, peer: Peer, iovecs: &[IoVec]) -> io::Result<usize> {
        let serial = self.serials[&peer];
        let path = self.paths.get_mut(&serial).expect("an open path has a queue pair");
        let total: usize = iovecs.iter().map(|iovec| iovec.length).sum();
        let mut inline = [0; INLINE_BYTES];
        let mut taken = 0;
        while path.is_to_send(taken < total) && path.in_flight.len() < QUEUE_DEPTH && self.budget.has_room() {
            let length = (SERIAL_BYTES + total - taken).min(SLOT_BYTES);
            let (operation, work, mut segment) = if length <= path.pair.max_inline() {
                let operation = self.budget.inline_send(path.in_flight.next_number());
                let segment = Sge { start: inline.as_mut_ptr(), length: 0, key: 0 };
                (operation, Opcode::SendInline { signalled: operation.is_signalled() }, segment)
            } else if path.slots_held < self.slots_per_path
                && let Some(slot) = self.free_slots.pop()
            {
                path.slots_held += 1;
                (Operation::Send { slot }, Opcode::Send, self.slots.segment(slot))
            } else {
                break;
            };
            segment.length = length as u32;
            // SAFETY: the caller vouches for the buffers. The segment is on our stack and sent inline, or
            // is a slot that is ours until this operation is retired.
            unsafe {
                gather(path.next_header(), iovecs, taken, segment);
                path.post(&mut self.budget, serial, operation, work, segment)?;
            }
            taken += length - SERIAL_BYTES;
        }
        Ok(taken)
    }

    fn poll(&mut self, now: Duration, events: &mut dyn Events) -> bool {
        let adopted = !self.early_bytes.is_empty();
        for (peer, bytes) in self.early_bytes.drain(..) {
            events.received(peer, &bytes);
        }
        let drained = self.drain(events).unwrap_or_else(|error| {
            self.serials.keys().for_each(|&peer| events.failed(peer, io::Error::other(error.to_string())));
            !self.serials.is_empty()
        });
        if !drained && now >= self.next_sweep {
            self.sweep(now, events);
        }
        adopted || drained
    }

    fn check_path(&mut self, peer: Peer) -> io::Result<PathStatus> {
        let serial = self.serials[&peer];
        let path = self.paths.get_mut(&serial).expect("an open path has a queue pair");
        let (retired, awaited) = (path.in_flight.retired(), path.in_flight.awaits_completion());
        let moved = std::mem::replace(&mut path.retired_at_check, retired) != retired;
        if awaited && !moved {
            return self.port.queues.device().check_port(self.port.number).map(|()| PathStatus::Stuck);
        }
        // Probe with a read, which needs neither the peer's CPU nor one of its receive slots.
        if !awaited && self.budget.has_room() {
            // SAFETY: the probe memory outlives every queue pair of its port.
            unsafe {
                path.post(
                    &mut self.budget,
                    serial,
                    Operation::Probe,
                    path.far.probe(),
                    self.port.probe_memory.local(1),
                )
            }?;
        }
        Ok(PathStatus::Moving)
    }

    fn stall_timeout(&self) -> Duration {
        STALL_TIMEOUT
    }

    fn arm(&mut self) -> bool {
        let queues = &self.port.queues;
        let armed = queues.arm().and_then(|()| queues.poll(&mut self.completions));
        // A failed completion queue counts as work only while a path has yet to be failed for it.
        (armed.is_ok() || self.serials.is_empty())
            && self.completions.is_empty()
            && self.early_bytes.is_empty()
    }

    fn wait_fd(&self) -> Option<BorrowedFd<'_>> {
        Some(self.port.queues.as_fd())
    }

    fn rdma(&mut self) -> Option<&mut dyn Rdma> {
        Some(self)
    }
}

impl Rdma for VerbsRail {
    unsafe fn register(&mut self, memory: IoVec, rights: Rights) -> Option<Box<dyn Registration>> {
        // SAFETY: as the caller promises.
        unsafe { self.registrar.register_any(memory, rights) }
    }

    unsafe fn read(&mut self, peer: Peer, from: RemoteMemory, into: IoVec, key: u32) -> io::Result<bool> {
        let serial = self.serials[&peer];
        let path = self.paths.get_mut(&serial).expect("an open path has a queue pair");
        if path.reads == READS_PER_PATH || path.in_flight.len() == QUEUE_DEPTH || !self.budget.has_room() {
            return Ok(false);
        }
        path.reads += 1;
        let segment = Sge { start: into.start, length: into.length as u32, key };
        let work = Opcode::Read { address: from.address, key: from.key };
        // SAFETY: the caller keeps the memory registered, and ending the registration stops the device.
        unsafe {
            path.post(&mut self.budget, serial, Operation::Read { bytes: segment.length }, work, segment)
        }?;
        Ok(true)
    }
}
