//! A reliable datagram endpoint of libfabric, as the device of a socket.
//!
//! Packets are copied through `slots` of our own. `reader` has the RDMA reads and the registrations, and `choice`
//! decides which provider and adapters a rank opens.
//!
//! No provider's wait object is used: most have none, or poll more slowly with one. A rank that sleeps wakes by the
//! clock instead, ever less often while nothing comes.

mod choice;
mod reader;
mod slots;

use std::io;
use std::rc::Rc;
use std::time::{Duration, Instant};

use hawser_sys::ofi::{Completion, Domain, Endpoint, Offering, Terms};
use rustc_hash::FxHashMap;

pub(crate) use self::choice::{Discovery, discover};
use self::reader::Reading;
use self::slots::Slots;
use crate::datagram::{Destination, Device, Prepared, Reader, Report, Resolution, Sleep};

/// The most that providers send in one piece, with no rendezvous of their own.
const PACKET_BYTES: usize = 16 << 10;
const RECEIVES: usize = 64;
const MOST_SENDS: usize = 1024;
/// A stream's window, and some acknowledgements. A peer that is cut off may never give its slots back.
const SENDS_PER_PEER: u16 = 72;
const SHORTEST_SLEEP: Duration = Duration::from_micros(200);
const LONGEST_SLEEP: Duration = Duration::from_millis(10);
/// A sleep adds at most this share to a wait.
const WAIT_PER_SLEEP: u32 = 16;
/// An operation's id has this bit and a send slot's index, or is a receive slot's.
const SEND: u64 = 1 << 63;

struct Far {
    name: Box<[u8]>,
    address: u64,
    /// At the endpoint that reads, once there has been a read.
    read_address: Option<u64>,
    sends: u16,
}

pub(crate) struct OfiDevice {
    // The endpoints, with their operations, are dropped before the memory of those.
    reading: Reading,
    endpoint: Rc<Endpoint>,
    receives: Slots,
    sends: Slots,
    /// By send slot, whom it is in use for.
    recipients: Vec<u32>,
    unposted_receives: Vec<usize>,
    fars: Vec<Far>,
    indices: FxHashMap<Box<[u8]>, u32>,
    completions: Vec<Completion>,
    undeliverable: Vec<(u32, io::Error)>,
    terms: Terms,
    /// `None` if something has happened since the last sleep.
    idle_since: Option<Instant>,
}

// SAFETY: all that shares its domain belongs to it, and moves with it.
unsafe impl Send for OfiDevice {}

impl OfiDevice {
    pub fn open(offering: Offering) -> io::Result<Self> {
        let domain = Domain::open(offering)?;
        let (terms, endpoint) = (domain.terms(), Rc::new(Endpoint::open(&domain, RECEIVES + MOST_SENDS)?));
        let mut device = Self {
            reading: Reading::new(domain),
            endpoint,
            receives: Slots::new(0),
            sends: Slots::new(SEND),
            recipients: Vec::new(),
            unposted_receives: Vec::new(),
            fars: Vec::new(),
            indices: FxHashMap::default(),
            completions: Vec::new(),
            undeliverable: Vec::new(),
            terms,
            idle_since: None,
        };
        for _ in 0..RECEIVES.min(terms.receives) {
            device.unposted_receives.push(device.receives.take(&device.endpoint, &terms)?);
        }
        device.post_receives().and(Ok(device))
    }

    pub fn name(&self) -> Vec<u8> {
        self.endpoint.name().into()
    }

    fn post_receives(&mut self) -> io::Result<()> {
        while let Some(&slot) = self.unposted_receives.last() {
            let (buffer, region, context) = self.receives.get(slot, PACKET_BYTES);
            // SAFETY: the slot is not looked at before its completion, and outlives the endpoint.
            if !unsafe { self.endpoint.receive(buffer, region, context) }? {
                break;
            }
            self.unposted_receives.pop();
        }
        Ok(())
    }

    fn try_send(&mut self, index: u32, packet: &[u8]) -> io::Result<bool> {
        let far = &mut self.fars[index as usize];
        if packet.len() <= self.terms.inject_bytes {
            return self.endpoint.inject(packet, far.address);
        }
        assert!(packet.len() <= PACKET_BYTES);
        // Peers that are cut off must not take the last ones.
        let most = if self.sends.in_use() < MOST_SENDS / 2 { SENDS_PER_PEER } else { 1 };
        if far.sends >= most || self.sends.in_use() == MOST_SENDS {
            return Ok(false);
        }
        let Ok(slot) = self.sends.take(&self.endpoint, &self.terms) else { return Ok(false) };
        let (buffer, region, context) = self.sends.get(slot, packet.len());
        // SAFETY: the slot is long enough, is ours until its completion, and outlives the endpoint.
        let outcome = unsafe {
            buffer.cast::<u8>().copy_from_nonoverlapping(packet.as_ptr(), packet.len());
            self.endpoint.send(buffer, region, far.address, context)
        };
        if matches!(outcome, Ok(true)) {
            far.sends += 1;
            self.recipients.resize(self.recipients.len().max(slot + 1), 0);
            self.recipients[slot] = index;
        } else {
            self.sends.give_back(slot);
        }
        outcome
    }
}

impl Drop for OfiDevice {
    fn drop(&mut self) {
        self.receives.unbind();
        self.sends.unbind();
    }
}

impl Device for OfiDevice {
    fn is_reliable(&self) -> bool {
        true
    }

    fn resolve(&mut self, name: &[u8], _: Option<Prepared>) -> io::Result<Resolution> {
        if !self.indices.contains_key(name) {
            let address = self.endpoint.insert(name)?;
            self.indices.insert(name.into(), self.fars.len() as u32);
            self.fars.push(Far { name: name.into(), address, read_address: None, sends: 0 });
        }
        let packet_bytes = PACKET_BYTES.min(self.terms.message_bytes) as u32;
        Ok(Resolution::Done(Destination { index: self.indices[name], detail: 0, packet_bytes }))
    }

    fn send(&mut self, to: Destination, packet: &[u8]) -> bool {
        self.idle_since = None;
        self.try_send(to.index, packet).unwrap_or_else(|cause| {
            self.undeliverable.push((to.index, cause));
            true
        })
    }

    fn poll(&mut self, report: &mut dyn FnMut(Report<'_>)) -> bool {
        // What cannot be posted now is tried again. Meanwhile the provider keeps what comes.
        _ = self.post_receives();
        self.reading.close_dropped_regions();
        self.endpoint.poll(&mut self.completions);
        if self.completions.is_empty() && self.undeliverable.is_empty() {
            return false;
        }
        for Completion { id, outcome } in self.completions.drain(..) {
            let slot = (id & !SEND) as usize;
            if id & SEND != 0 {
                self.fars[self.recipients[slot] as usize].sends -= 1;
                self.sends.give_back(slot);
                self.undeliverable.extend(outcome.err().map(|cause| (self.recipients[slot], cause)));
                continue;
            }
            if let Ok(length) = outcome {
                // SAFETY: the provider has filled that much, and gets the slot back only at the next poll.
                report(Report::Packet(unsafe { &*self.receives.get(slot, length.min(PACKET_BYTES)).0 }));
            }
            self.unposted_receives.push(slot);
        }
        self.undeliverable.drain(..).for_each(|(index, cause)| report(Report::Undeliverable(index, cause)));
        self.idle_since = None;
        true
    }

    fn arm(&mut self) -> Sleep {
        // A provider may serve a peer's read only while it is polled, and says nothing of it.
        self.idle_since.take_if(|_| self.reading.is_being_read());
        let idle = self.idle_since.get_or_insert_with(Instant::now).elapsed();
        match self.undeliverable.is_empty() {
            true => Sleep::AtMost((idle / WAIT_PER_SLEEP).clamp(SHORTEST_SLEEP, LONGEST_SLEEP)),
            false => Sleep::No,
        }
    }

    fn reader(&mut self) -> Option<&mut dyn Reader> {
        Some(self)
    }
}
