//! A queue pair for unreliable datagrams (UD), as the device of a socket.
//!
//! The pair's key is random, so the adapter itself drops what other jobs send to a number that it has reused.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use hawser_boot::Fabric;
use hawser_sys::verbs::{
    AddressHandle, AddressVector, Completion, DatagramPair, GRH_BYTES, MAX_CHAIN, Queues, Recipient, Region,
    Rights, Sge,
};
use rustc_hash::{FxHashMap, FxHashSet};
use serde::{Deserialize, Serialize};

use super::registration::with_room;
use super::{Candidate, INLINE_BYTES, POLLED_AT_ONCE, Pairing, lockable_bytes};
use crate::datagram::{Destination, Device, Prepared, Report, Resolution, Sleep};
use crate::pages::Pages;

/// The fewest receive slots, which do for handshakes.
pub(crate) const FEWEST_RECEIVES: usize = 16;
const LEAST_MTU_BYTES: u16 = 256;
/// A socket takes at most this share of `memlock`.
const LIMIT_PER_BYTE: u64 = 16;
/// A send's id has this bit, and the count of sends up to it. A receive's is its slot.
const SEND: u64 = 1 << 63;
/// A pair that has failed is started again no sooner, since that takes firmware commands.
const RESTART_PAUSE: Duration = Duration::from_millis(20);

/// What a rank publishes about a pair.
#[derive(Clone, Copy, Serialize, Deserialize)]
struct Name {
    queue_pair: u32,
    key: u32,
    mtu_bytes: u16,
}

/// What [`Device::resolve`] takes: the way to a port, and the [`UdDevice::name`] of the pair there.
pub(crate) fn ud_address(pairing: Pairing, far_name: &[u8]) -> Vec<u8> {
    [&postcard::to_allocvec(&pairing).expect("a pairing can be encoded"), far_name].concat()
}

pub(crate) struct UdDevice {
    // First, so that it is destroyed before the handles and slots that it uses.
    pair: DatagramPair,
    queues: Arc<Queues>,
    /// One for each remote port, which all the ranks there share.
    handles: Vec<AddressHandle>,
    vectors: FxHashMap<AddressVector, u32>,
    /// Those to make anew for the next stream. On Ethernet a handle holds the next hop's MAC address, which can change.
    doubted: FxHashSet<u32>,
    /// Those that were replaced, each with the count of sends that may use it.
    retired: Vec<(u64, AddressHandle)>,
    region: Region,
    /// The receive slots, and then those of sends.
    slots: Pages,
    slot_bytes: usize,
    receives: usize,
    sends: u64,
    /// Sends complete in order, so their slots are a ring.
    posted: u64,
    completed: u64,
    completions: Vec<Completion>,
    /// Receive slots that wait to be posted together.
    spent: Vec<usize>,
    /// When it failed. Soft-RoCE stops a pair for good at a send that has no route.
    failed_at: Option<Instant>,
    port: Arc<Candidate>,
    fabric: Fabric,
    name: Name,
}

impl UdDevice {
    pub fn open(port: &Arc<Candidate>, fabric: &Fabric, most_receives: usize) -> io::Result<Self> {
        let Candidate { device, attributes, .. } = &**port;
        hawser_sys::limits::raise(rustix::process::Resource::Memlock, u64::MAX);
        let slot_bytes = (GRH_BYTES + usize::from(attributes.mtu_bytes)).next_multiple_of(64);
        let lockable =
            usize::try_from(lockable_bytes() / LIMIT_PER_BYTE / slot_bytes as u64).unwrap_or(usize::MAX);
        let receives = most_receives.min(lockable).max(FEWEST_RECEIVES);
        let sends = (receives / 4).clamp(8, 128);
        let partition_index = port.info(&[]).datagram_partition().ok_or(io::ErrorKind::Unsupported)?;
        let key = u32::from_ne_bytes(hawser_sys::random::random_bytes()?) >> 1;
        let slots = Pages::huge((receives + sends) * slot_bytes)?;
        let (region, queues, pair) = with_room(slots.length, || {
            // SAFETY: the pages outlive the region, which is declared before them.
            let region = unsafe { device.register(slots.start, slots.length, Rights::DeviceWrites) }?;
            let queues = Arc::new(Queues::new(Arc::clone(device), receives + sends, 0)?);
            let place = (attributes.number, partition_index, key);
            let pair = DatagramPair::new(Arc::clone(&queues), place, (sends, receives), INLINE_BYTES)?;
            Ok((region, queues, pair))
        })?;
        let mut opened = Self {
            name: Name { queue_pair: pair.number(), key, mtu_bytes: attributes.mtu_bytes },
            pair,
            queues,
            handles: Vec::new(),
            vectors: FxHashMap::default(),
            doubted: FxHashSet::default(),
            retired: Vec::new(),
            region,
            slots,
            slot_bytes,
            receives,
            sends: sends as u64,
            posted: 0,
            completed: 0,
            completions: Vec::with_capacity(POLLED_AT_ONCE),
            spent: Vec::new(),
            failed_at: None,
            port: Arc::clone(port),
            fabric: *fabric,
        };
        opened.start().and(Ok(opened))
    }

    pub fn name(&self) -> Vec<u8> {
        postcard::to_allocvec(&self.name).expect("a name can be encoded")
    }

    fn start(&mut self) -> io::Result<()> {
        self.pair.start()?;
        (self.posted, self.completed) = (0, 0);
        self.retired.clear();
        self.spent = (0..self.receives).collect();
        self.post_spent()
    }

    fn segment(&self, slot: usize) -> Sge {
        let start = self.slots.start.wrapping_add(slot * self.slot_bytes);
        Sge { start, length: self.slot_bytes as u32, key: self.region.local_key }
    }

    fn post_spent(&mut self) -> io::Result<()> {
        for slots in self.spent.chunks(MAX_CHAIN) {
            let receive = |slot| (slot as u64, self.segment(slot));
            let chain: [_; MAX_CHAIN] =
                std::array::from_fn(|index| receive(slots[index.min(slots.len() - 1)]));
            // SAFETY: a slot is not looked at again before its completion.
            unsafe { self.pair.post_receives(&chain[..slots.len()]) }?;
        }
        self.spent.clear();
        Ok(())
    }

    fn note(&mut self, outcome: io::Result<()>) {
        if outcome.is_err() {
            self.failed_at.get_or_insert_with(Instant::now);
        }
    }

    #[cold]
    fn restart_if_due(&mut self) {
        if self.failed_at.take_if(|time| time.elapsed() >= RESTART_PAUSE).is_some() {
            let outcome = self.pair.reset().and_then(|()| {
                self.completions.clear();
                while self.queues.poll(&mut self.completions).map(|()| !self.completions.is_empty())? {
                    self.completions.clear();
                }
                self.start()
            });
            self.note(outcome);
        }
    }
}

impl Device for UdDevice {
    fn is_reliable(&self) -> bool {
        false
    }

    fn resolve(&mut self, address: &[u8], prepared: Option<Prepared>) -> io::Result<Resolution> {
        let (pairing, far): (Pairing, Name) = postcard::from_bytes(address).map_err(io::Error::other)?;
        let Candidate { device, attributes, .. } = &*self.port;
        // A port's MTU may have grown since its pair got its slots.
        let packet_bytes =
            pairing.mtu_bytes.min(far.mtu_bytes).clamp(LEAST_MTU_BYTES, self.name.mtu_bytes).into();
        let vector = pairing.vector(attributes.number, attributes.traffic_class, &self.fabric);
        let known = self.vectors.get(&vector).copied();
        if known.is_none_or(|index| self.doubted.contains(&index)) {
            let handle = match prepared {
                Some(handle) => *handle.downcast().expect("it is what was asked for"),
                None if !attributes.ethernet => AddressHandle::new(device, &vector)?,
                None => {
                    let device = Arc::clone(device);
                    let make = move || Ok(Box::new(AddressHandle::new(&device, &vector)?) as Prepared);
                    return Ok(Resolution::Needs(pairing.far.gid.to_bits(), Box::new(make)));
                }
            };
            if let Some(index) = known {
                self.doubted.remove(&index);
                self.retired.retain(|(sends, _)| *sends > self.completed);
                self.retired
                    .push((self.posted, std::mem::replace(&mut self.handles[index as usize], handle)));
            } else {
                self.vectors.insert(vector, self.handles.len() as u32);
                self.handles.push(handle);
            }
        }
        let detail = u64::from(far.queue_pair) << 32 | u64::from(far.key);
        Ok(Resolution::Done(Destination { index: self.vectors[&vector], detail, packet_bytes }))
    }

    fn doubt(&mut self, destination: Destination) {
        self.doubted.extend(self.port.attributes.ethernet.then_some(destination.index));
    }

    fn send(&mut self, to: Destination, packet: &[u8]) -> bool {
        if self.posted - self.completed == self.sends || self.failed_at.is_some() {
            return false;
        }
        assert!(packet.len() <= self.slot_bytes);
        let is_inline = packet.len() <= self.pair.max_inline();
        let mut segment = Sge {
            length: packet.len() as u32,
            ..self.segment(self.receives + (self.posted % self.sends) as usize)
        };
        if is_inline {
            segment.start = packet.as_ptr().cast_mut();
        } else {
            // SAFETY: it fits, and the slot's last send has completed.
            unsafe { segment.start.copy_from_nonoverlapping(packet.as_ptr(), packet.len()) };
        }
        self.posted += 1;
        let id = self.posted.is_multiple_of(self.sends / 4).then_some(SEND | self.posted);
        let handle = &self.handles[to.index as usize];
        let recipient = Recipient { handle, queue_pair: (to.detail >> 32) as u32, key: to.detail as u32 };
        // SAFETY: a handle outlives its sends and the slots the pair, and this slot is not used again before a later completion.
        let outcome = unsafe { self.pair.send(recipient, segment, is_inline, id) };
        self.note(outcome);
        true
    }

    fn poll(&mut self, report: &mut dyn FnMut(Report<'_>)) -> bool {
        if self.failed_at.is_some() {
            self.restart_if_due();
            return false;
        }
        let polled = self.queues.poll(&mut self.completions);
        self.note(polled);
        let happened = !self.completions.is_empty();
        for index in 0..self.completions.len() {
            let completion = self.completions[index];
            if !completion.succeeded() {
                self.failed_at.get_or_insert_with(Instant::now);
            } else if completion.id() & SEND != 0 {
                self.completed = completion.id() & !SEND;
            } else {
                let (slot, length) =
                    (completion.id() as usize, completion.received_bytes().min(self.slot_bytes));
                // SAFETY: the device has filled that much, and gets the slot back only below.
                let bytes = unsafe { std::slice::from_raw_parts(self.segment(slot).start, length) };
                report(Report::Packet(bytes.get(GRH_BYTES..).unwrap_or_default()));
                self.spent.push(slot);
            }
        }
        self.completions.clear();
        if self.spent.len() >= (self.receives / 8).min(MAX_CHAIN) {
            let posted = self.post_spent();
            self.note(posted);
        }
        happened
    }

    fn check_port(&self) -> io::Result<()> {
        self.port.device.check_port(self.port.attributes.number)
    }

    fn arm(&mut self) -> Sleep {
        let armed = self.queues.arm().and_then(|()| self.queues.poll(&mut self.completions));
        self.note(armed);
        match self.failed_at {
            Some(_) => Sleep::AtMost(RESTART_PAUSE),
            None if self.completions.is_empty() => Sleep::UntilEvent,
            None => Sleep::No,
        }
    }

    fn wait_fd(&self) -> Option<BorrowedFd<'_>> {
        Some(self.queues.as_fd())
    }
}
