//! The rail over one RDMA port: reliable connections (RC) that share one completion queue and one receive queue.
//!
//! - Each message's header has the serial number that its receiver gave the connection. A queue pair's own number
//!   would not do, because the device soon reuses it.
//! - A closed queue pair is moved to the error state and destroyed later. Destroying it at once would discard the
//!   completions that return our slots.
//!
//! `opening` opens a port, `pairing` decides which two can talk, `sharing` spreads traffic over them, and `port`
//! connects queue pairs. `post` sends, `receive` receives, and `credits` keeps the one in step with the other.
//! `pace` sizes reads and writes. `registration` registers user memory, and caches that. `ud` is the device
//! of a rail that has no connections.

mod budget;
mod credits;
mod in_flight;
mod opening;
mod pace;
mod pairing;
mod port;
mod post;
mod receive;
mod registration;
mod sharing;
mod slots;
mod ud;

use std::any::Any;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use hawser_proto::Peer;
use hawser_sys::verbs::{Completion, QueuePair, Queues, Rights, Work};
use rustc_hash::FxHashMap;

use self::budget::CompletionBudget;
use self::credits::Credits;
use self::in_flight::{InFlight, Operation};
pub(crate) use self::opening::{Candidate, open_rail};
use self::pace::Pace;
pub use self::pairing::Mismatch;
pub(crate) use self::pairing::{Pairing, PortInfo, PortPair, mismatch, pairings};
use self::port::FarPort;
pub(crate) use self::port::{CONGESTED_PROBE_TIMEOUT, Connection, PROBES_TO_FIND_LOSS, Port, QueuePairInfo};
use self::receive::{MAX_OWN_QUEUES, MOST_SHARED_RECEIVES, OWN_RECEIVES, OwnReceives, SharedReceives};
pub use self::registration::caches_host_memory;
pub use self::registration::memlock::AMPLE_MEMLOCK;
pub(crate) use self::registration::memlock::notice_at_start as memlock_notice;
use self::registration::{Registrar, memlock};
pub(crate) use self::sharing::{set_preferences, stripes, turn};
use self::slots::{ProbeMemory, RegisteredArena, Slots};
pub(crate) use self::ud::{FEWEST_RECEIVES, UdDevice, ud_address};
use crate::pages::Pages;
use crate::rail::{
    Direction, Events, Fence, IoVec, LEAST_READ_BYTES, PathStatus, Rail, Rdma, Registration, RemoteMemory,
    device_removed,
};

/// The work in flight on a queue pair. Its send queue has room for a fence besides, and is then a power of two.
const QUEUE_DEPTH: usize = 63;
const READS_PER_PATH: usize = 16;
const INLINE_BYTES: usize = 188;
const HEADER_BYTES: usize = size_of::<Header>();
const POLLED_AT_ONCE: usize = 32;
/// How long a stopped queue pair is kept, at least.
const LINGER: Duration = Duration::from_millis(500);
/// A queue pair that has not flushed its work by then is destroyed, which is a fence too.
const FENCE_TIMEOUT: Duration = Duration::from_millis(100);
pub(crate) const STALL_TIMEOUT: Duration = Duration::from_millis(500);
/// Without a cache, each end registers for each transfer, at some 16 µs and 0.06 ns a byte.
pub(crate) const UNCACHED_ZERO_COPY_BYTES: usize = 256 << 10;
/// Under a lower `memlock` the pools keep their first size, and frames are sent from copies.
const ROOMY_MEMLOCK: u64 = 64 << 20;
/// A work request's id holds a serial and the operation's number. A receive has this serial, and its slot's index.
/// So has the header of a dial's probe.
const RECEIVE: u32 = 0;

fn work_id(serial: u32, number: u32) -> u64 {
    u64::from(serial) << 32 | u64::from(number)
}

fn serial_of(work_id: u64) -> u32 {
    (work_id >> 32) as u32
}

fn lockable_bytes() -> u64 {
    hawser_sys::limits::memlock_bytes().unwrap_or(u64::MAX)
}

/// A message's serial, and the credits that it returns. It is immediate data, or on iWARP the first bytes.
#[derive(Clone, Copy)]
struct Header(u32);

impl Header {
    const LAST_SERIAL: u32 = u32::MAX >> 8;

    fn new(serial: u32, credits: u8) -> Self {
        Self(serial << 8 | u32::from(credits))
    }

    fn serial(self) -> u32 {
        self.0 >> 8
    }

    fn credits(self) -> u8 {
        self.0 as u8
    }
}

struct VerbsPath {
    pair: QueuePair,
    /// Only on a device with no shared receive queue.
    own_receives: Option<Box<OwnReceives>>,
    serial: u32,
    far: QueuePairInfo,
    /// Its place in [`VerbsRail::completed_by_far_port`].
    far_port: usize,
    /// `None` once closed.
    peer: Option<Peer>,
    credits: Credits,
    is_listed_as_owing: bool,
    in_flight: InFlight,
    /// At the last check: its own count of finished work, and that of its far port.
    finished_at_check: (u32, u32),
    slots_held: usize,
    transfers: usize,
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
    /// The paths that owe their peers credits.
    owing_credits: Vec<u32>,
    completions: Vec<Completion>,
    far_ports: FxHashMap<FarPort, usize>,
    /// How much work has succeeded towards each. It wraps.
    completed_by_far_port: Vec<u32>,
    shared_receives: Option<SharedReceives>,
    slots: Slots,
    free_slots: Vec<u16>,
    slots_per_path: usize,
    /// Set by the first write that could use it. It holds nothing if that has failed.
    arena: Option<Option<RegisteredArena>>,
    budget: CompletionBudget,
    pace: Pace,
    registrar: Registrar,
    port: Arc<Port>,
}

impl VerbsRail {
    /// `receives` is the first size of the shared receive queue.
    fn open(candidate: &Candidate, receives: usize) -> io::Result<Self> {
        let Candidate { device, attributes, .. } = candidate;
        let (sends, (budget, entries)) = ((receives / 2).min(64), CompletionBudget::new(receives));
        let is_roomy = lockable_bytes() >= ROOMY_MEMLOCK;
        let shared = if is_roomy { MOST_SHARED_RECEIVES } else { receives }.min(device.max_shared_receives());
        let all_receives = if shared > 0 { shared } else { MAX_OWN_QUEUES * OWN_RECEIVES };
        let slots = Slots::new(device, sends, Rights::DeviceWrites)?;
        let queues = Arc::new(Queues::new(Arc::clone(device), all_receives + entries, shared)?);
        Ok(Self {
            paths: FxHashMap::default(),
            abandoned: Vec::new(),
            serials: FxHashMap::default(),
            closed: Default::default(),
            next_sweep: Duration::ZERO,
            early_bytes: Vec::new(),
            owing_credits: Vec::new(),
            completions: Vec::with_capacity(POLLED_AT_ONCE),
            far_ports: FxHashMap::default(),
            completed_by_far_port: Vec::new(),
            shared_receives: (shared > 0)
                .then(|| SharedReceives::new(&queues, receives, shared))
                .transpose()?,
            slots,
            free_slots: (0..sends as u16).collect(),
            slots_per_path: sends / 2,
            arena: (!is_roomy || device.is_iwarp()).then_some(None),
            budget,
            pace: Pace::NEW,
            registrar: Registrar::new(device),
            port: Arc::new(Port::new(attributes, queues, ProbeMemory::new(device)?)?),
        })
    }

    pub fn port(&self) -> Arc<Port> {
        Arc::clone(&self.port)
    }

    fn completed(&mut self, completion: &Completion, events: &mut dyn Events) {
        let (serial, number) = (serial_of(completion.id()), completion.id() as u32);
        let Some(path) = self.paths.get_mut(&serial) else { return self.port.probed(serial, completion) };
        let Some((operation, count)) = path.in_flight.complete(number) else { return };
        let completed = &mut self.completed_by_far_port[path.far_port];
        *completed = completed.wrapping_add(completion.succeeded().into());
        match (path.peer, operation) {
            (Some(peer), _) if !completion.succeeded() => {
                events.failed(peer, self.port.queues.explain(completion))
            }
            (Some(peer), Operation::Read { bytes, .. } | Operation::Write { bytes, .. }) => {
                if let Operation::Read { slot: Some(slot), into, .. } = operation {
                    let into = std::ptr::with_exposed_provenance_mut::<u8>(into);
                    // SAFETY: the device has filled the slot, and the target is valid while the path is open.
                    unsafe { into.copy_from_nonoverlapping(self.slots.segment(slot).start, bytes as usize) };
                }
                self.pace.finished(completion.id(), bytes as usize, Instant::now);
                events.transferred(peer, bytes as usize)
            }
            _ => {}
        }
        path.retire(count, &mut self.free_slots, &mut self.budget);
    }

    /// Disposes of queue pairs that were stopped at least [`LINGER`] ago, once the completion queue is empty.
    #[cold]
    fn sweep(&mut self, now: Duration, events: &mut dyn Events) {
        if self.port.queues.poll(&mut self.completions).is_ok() && !self.completions.is_empty() {
            return;
        }
        self.next_sweep = now + LINGER;
        self.registrar.drop_unmapped();
        // Each takes the port along, whose probe memory must outlive it.
        self.abandoned.drain(..).for_each(|pair| events.dispose(Box::new((pair, Arc::clone(&self.port)))));
        self.abandoned = std::mem::take(&mut self.port.unadopted().abandoned);
        self.closed.swap(0, 1);
        for serial in std::mem::take(&mut self.closed[0]) {
            let holds_slots = self.paths[&serial].slots_held > 0;
            let path = self.forget(serial);
            // Slots that the device never gave back are free only once the pair is destroyed, so that cannot wait.
            if !holds_slots {
                events.dispose(Box::new((path, self.port())));
            }
        }
    }

    fn forget(&mut self, serial: u32) -> VerbsPath {
        let mut path = self.paths.remove(&serial).expect("a closed path is forgotten once");
        self.port.unadopted().serials.give_back(serial);
        path.retire(path.in_flight.len(), &mut self.free_slots, &mut self.budget);
        path
    }

    /// Whether a stopped pair has flushed all its work in time. The completions are kept for the next poll.
    fn await_flush(&mut self, serial: u32) -> io::Result<bool> {
        let (path, deadline) = (&self.paths[&serial], Instant::now() + FENCE_TIMEOUT);
        let (id, segment) = (path.next_work_id(), self.port.probe_memory.local(1));
        let marker = Work { id, opcode: path.far.probe(), segment, is_inline: false, is_signalled: true };
        // SAFETY: the probe memory outlives every queue pair of its port.
        unsafe { path.pair.post(&[marker]) }?;
        while Instant::now() < deadline && !self.port.queues.device().is_removed() {
            let seen = self.completions.len();
            self.completions.reserve(POLLED_AT_ONCE);
            self.port.queues.poll(&mut self.completions)?;
            if self.completions[seen..].iter().any(|completion| completion.id() == id) {
                return Ok(true);
            }
            std::thread::yield_now();
        }
        Ok(false)
    }

    #[inline]
    fn drain(&mut self, events: &mut dyn Events) -> io::Result<bool> {
        self.port.queues.poll(&mut self.completions)?;
        let mut outcome = Ok(!self.completions.is_empty());
        for index in 0..self.completions.len() {
            let completion = self.completions[index];
            if serial_of(completion.id()) != RECEIVE {
                self.completed(&completion, events);
            } else if let Err(error) = self.received(&completion, events) {
                outcome = Err(error);
            }
        }
        self.completions.clear();
        self.completions.shrink_to(POLLED_AT_ONCE);
        if !self.owing_credits.is_empty() {
            self.return_credits(events);
        }
        outcome
    }
}

impl VerbsPath {
    /// Whether it must now be put on the list of those that owe credits.
    #[inline]
    fn begins_to_owe(&mut self) -> bool {
        self.credits.owes_many() && !std::mem::replace(&mut self.is_listed_as_owing, true)
    }

    /// Forgets the oldest operations, and gives back what they held.
    #[inline]
    fn retire(&mut self, count: usize, free_slots: &mut Vec<u16>, budget: &mut CompletionBudget) {
        for _ in 0..count {
            let operation = self.in_flight.retire_oldest();
            budget.give_back(operation);
            let slot = match operation {
                Operation::Unslotted { .. } | Operation::Probe => None,
                Operation::Send { slot } => Some(slot),
                Operation::Read { slot, .. } | Operation::Write { slot, .. } => {
                    self.transfers -= 1;
                    slot
                }
            };
            self.slots_held -= usize::from(slot.is_some());
            free_slots.extend(slot);
        }
    }
}

impl Rail for VerbsRail {
    fn adopt(&mut self, peer: Peer, connection: Box<dyn Any + Send>) -> io::Result<()> {
        let connection: Box<Connection> = connection.downcast().expect("a verbs rail is given queue pairs");
        if !connection.is_on(&self.port) {
            return Err(device_removed());
        }
        let port::Adopted { pair, own_receives, serial, far, far_port, early } = connection.adopt();
        let far_port = *self.far_ports.entry(far_port).or_insert(self.completed_by_far_port.len());
        self.completed_by_far_port.resize(self.far_ports.len(), 0);
        self.shared_receives.iter_mut().for_each(|shared| shared.add_path(&self.port.queues));
        self.owing_credits.push(serial);
        let path = VerbsPath {
            pair,
            own_receives,
            serial,
            far,
            far_port,
            peer: Some(peer),
            credits: early.credits,
            is_listed_as_owing: true,
            in_flight: InFlight::default(),
            finished_at_check: (0, self.completed_by_far_port[far_port]),
            slots_held: 0,
            transfers: 0,
        };
        self.paths.insert(serial, path);
        self.serials.insert(peer, serial);
        self.early_bytes.push((peer, early.bytes));
        Ok(())
    }

    fn close(&mut self, peer: Peer) {
        let serial = self.serials.remove(&peer).expect("only open paths are closed");
        let path = self.paths.get_mut(&serial).expect("an open path has a queue pair");
        path.peer = None;
        path.pair.stop();
        self.pace.abandon(|id| serial_of(id) == serial);
        self.shared_receives.iter_mut().for_each(|shared| shared.remove_path(&path.credits));
        self.closed[0].push(serial);
        self.early_bytes.retain(|early| early.0 != peer);
    }

    unsafe fn write(&mut self, peer: Peer, iovecs: &[IoVec]) -> io::Result<usize> {
        // SAFETY: as the caller promises.
        unsafe { self.send(peer, iovecs, None) }
    }

    unsafe fn write_retained(
        &mut self,
        peer: Peer,
        iovecs: &[IoVec],
        arena: &Arc<Pages>,
    ) -> io::Result<usize> {
        if let &[frame] = iovecs
            // SAFETY: as the caller promises.
            && unsafe { self.send_in_place(peer, frame, arena) }?
        {
            return Ok(frame.length);
        }
        // A rank that only ever sends short messages need not pin it.
        if self.arena.is_none()
            && iovecs.iter().any(|iovec| iovec.length > INLINE_BYTES && arena.holds(*iovec))
        {
            self.arena = Some(RegisteredArena::new(self.port.queues.device(), arena).ok());
        }
        let registered = self.arena.as_ref().and_then(Option::as_ref);
        // SAFETY: as the caller promises.
        unsafe { self.send(peer, iovecs, registered.map(|it| (&**arena, it.region.local_key))) }
    }

    fn poll(&mut self, events: &mut dyn Events) -> bool {
        let adopted = !self.early_bytes.is_empty();
        if adopted {
            self.early_bytes.drain(..).for_each(|(peer, bytes)| events.received(peer, &bytes));
        }
        let drained = self.drain(events).unwrap_or_else(|error| {
            self.serials.keys().for_each(|&peer| events.failed(peer, io::Error::other(error.to_string())));
            !self.serials.is_empty()
        });
        adopted || drained
    }

    fn tend(&mut self, now: Duration, events: &mut dyn Events) {
        if now >= self.next_sweep {
            self.sweep(now, events);
        }
        if let Some(notice) = memlock::take_notice() {
            events.met_limit(notice);
        }
    }

    fn check_path(&mut self, peer: Peer) -> io::Result<PathStatus> {
        let path = self.paths.get_mut(&self.serials[&peer]).expect("an open path has a queue pair");
        let finished = (path.in_flight.retired(), self.completed_by_far_port[path.far_port]);
        let before = std::mem::replace(&mut path.finished_at_check, finished);
        if !path.in_flight.awaits_completion() {
            // SAFETY: the probe memory outlives every queue pair of its port.
            unsafe { path.probe(&mut self.budget, self.port.probe_memory.local(1)) }?;
        } else if before.0 == finished.0 {
            self.port.queues.device().check_port(self.port.number)?;
            return Ok(if before.1 == finished.1 { PathStatus::Stuck } else { PathStatus::Congested });
        }
        Ok(PathStatus::Moving)
    }

    fn stall_timeout(&self) -> Duration {
        STALL_TIMEOUT
    }

    fn arm(&mut self, _: Duration) -> Option<Duration> {
        let queues = &self.port.queues;
        let armed = queues.arm().and_then(|()| queues.poll(&mut self.completions));
        // A failed completion queue counts as work only while a path has yet to be failed for it.
        let is_idle = (armed.is_ok() || self.serials.is_empty())
            && self.completions.is_empty()
            && self.early_bytes.is_empty();
        (!is_idle).then_some(Duration::ZERO)
    }

    fn wait_fd(&self) -> Option<BorrowedFd<'_>> {
        Some(self.port.queues.as_fd())
    }

    fn rdma(&mut self) -> Option<&mut dyn Rdma> {
        Some(self)
    }
}

impl Rdma for VerbsRail {
    fn zero_copy_bytes(&self) -> usize {
        if self.registrar.caches() { LEAST_READ_BYTES } else { UNCACHED_ZERO_COPY_BYTES }
    }

    fn confirms_writes(&self) -> bool {
        !self.port.queues.device().is_iwarp()
    }

    unsafe fn register(&mut self, memory: IoVec, rights: Rights) -> Option<Box<dyn Registration>> {
        // A window stays registered, and must leave room for queue pairs and messages.
        if rights == Rights::PeerReadsAndWrites && memory.length as u64 > lockable_bytes() / 8 {
            return None;
        }
        // SAFETY: as the caller promises.
        unsafe { self.registrar.register_any(memory, rights) }
    }

    unsafe fn start(
        &mut self,
        peer: Peer,
        direction: Direction,
        remote: RemoteMemory,
        local: IoVec,
        key: Option<u64>,
    ) -> io::Result<usize> {
        // SAFETY: as the caller promises.
        unsafe { self.start_transfer(peer, direction, remote, local, key.map(|key| key as u32)) }
    }

    #[cold]
    fn close_and_fence(&mut self, peer: Peer) -> Fence {
        let serial = self.serials[&peer];
        self.close(peer);
        if !self.await_flush(serial).unwrap_or(false) {
            self.closed[0].pop();
            drop(self.forget(serial));
        }
        Fence::Finished
    }
}
