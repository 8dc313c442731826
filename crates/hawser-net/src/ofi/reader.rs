//! RDMA reads and registrations.
//!
//! Only closing an endpoint stops its reads. So they have one of their own, which no peer knows by name, and which can
//! be closed and opened again while messages go on.
//!
//! Each transfer is registered by itself. Where the provider has no cache for that, only long ones are read.

use std::io;
use std::rc::Rc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use hawser_sys::gpu::{self, Gpu};
use hawser_sys::ofi::{Access, Completion, Context, Domain, Endpoint, Region};
use hawser_sys::verbs::Rights;
use rustc_hash::FxHashMap;

use super::OfiDevice;
use crate::datagram::{Destination, MOST_READS, Reader};
use crate::rail::{IoVec, Registration, RemoteMemory};

/// The numbers of registrations that have been dropped. That happens while the domain is in use, so it closes them later.
#[derive(Default)]
struct Dropped {
    numbers: Mutex<Vec<u64>>,
    /// Relaxed: the lock orders the numbers.
    has_any: AtomicBool,
}

struct Loan {
    number: u64,
    key: u64,
    /// The address that peers know as 0.
    origin: u64,
    dropped: Arc<Dropped>,
}

impl Registration for Loan {
    fn local_key(&self) -> u64 {
        self.number
    }

    fn remote(&self, byte: *mut u8) -> RemoteMemory {
        RemoteMemory { address: (byte.expose_provenance() as u64).wrapping_sub(self.origin), key: self.key }
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        self.dropped.numbers.lock().expect("no thread panics with the lock").push(self.number);
        self.dropped.has_any.store(true, Ordering::Relaxed);
    }
}

struct Registered {
    memory: *mut [u8],
    gpu: Option<&'static Gpu>,
    rights: Rights,
    /// The target of reads has none if the provider needs none, or if the endpoint has been closed since.
    region: Option<Region>,
}

pub(super) struct Reading {
    // The endpoint, which regions may keep open, is dropped before the contexts of its reads.
    endpoint: Option<Rc<Endpoint>>,
    registered: FxHashMap<u64, Registered>,
    contexts: FxHashMap<u64, Box<Context>>,
    last_number: u64,
    dropped: Arc<Dropped>,
    domain: Rc<Domain>,
}

impl Reading {
    pub fn new(domain: Rc<Domain>) -> Self {
        let (registered, contexts, dropped) = Default::default();
        Self { registered, endpoint: None, contexts, last_number: 0, dropped, domain }
    }

    pub fn is_being_read(&self) -> bool {
        self.registered.values().any(|registered| registered.rights == Rights::PeerReads)
    }

    #[inline]
    pub fn close_dropped_regions(&mut self) {
        if self.dropped.has_any.load(Ordering::Relaxed) {
            self.dropped.has_any.store(false, Ordering::Relaxed);
            let numbers =
                std::mem::take(&mut *self.dropped.numbers.lock().expect("no thread panics with the lock"));
            numbers.iter().for_each(|number| _ = self.registered.remove(number));
        }
    }

    fn endpoint(&mut self) -> io::Result<Rc<Endpoint>> {
        if self.endpoint.is_none() {
            self.endpoint = Some(Rc::new(Endpoint::open(&self.domain, MOST_READS)?));
        }
        Ok(Rc::clone(self.endpoint.as_ref().expect("it has been opened")))
    }
}

impl Registered {
    fn prepare_for_reads(&mut self, endpoint: &Rc<Endpoint>, is_needed: bool) -> io::Result<()> {
        if self.region.is_none() && (is_needed || self.gpu.is_some()) {
            // SAFETY: the memory is valid for as long as it is listed.
            self.region = Some(unsafe { Region::new(endpoint, self.memory, self.gpu, Access::Reads) }?);
        }
        Ok(())
    }
}

impl Reader for OfiDevice {
    unsafe fn register(&mut self, memory: IoVec, rights: Rights) -> Option<Box<dyn Registration>> {
        let gpu = gpu::is_loaded().then(|| Gpu::of(memory.start)).flatten();
        if gpu.is_some_and(|gpu| {
            !self.terms.takes_gpu_memory || gpu.registrable_allocation(memory.start).is_none()
        }) {
            return None;
        }
        let (reading, start) = (&mut self.reading, memory.start.addr() as u64);
        reading.close_dropped_regions();
        let memory = std::ptr::slice_from_raw_parts_mut(memory.start, memory.length);
        let mut registered = Registered { memory, gpu, rights, region: None };
        if rights == Rights::DeviceWrites {
            registered.prepare_for_reads(&reading.endpoint().ok()?, self.terms.needs_local_regions).ok()?;
        } else {
            // SAFETY: as the caller promises. Peers only ever read.
            registered.region =
                Some(unsafe { Region::new(&self.endpoint, memory, gpu, Access::PeerReads) }.ok()?);
        }
        reading.last_number += 1;
        let loan = Loan {
            number: reading.last_number,
            key: registered.region.as_ref().map_or(0, Region::key),
            origin: if self.terms.has_virtual_addresses { 0 } else { start },
            dropped: Arc::clone(&reading.dropped),
        };
        reading.registered.insert(loan.number, registered);
        Some(Box::new(loan))
    }

    fn registers_slowly(&self) -> bool {
        self.terms.registers_slowly
    }

    fn longest_read(&self) -> usize {
        self.terms.message_bytes
    }

    unsafe fn read(
        &mut self,
        id: u64,
        from: Destination,
        remote: RemoteMemory,
        local: IoVec,
        key: u64,
    ) -> io::Result<bool> {
        let (endpoint, far) = (self.reading.endpoint()?, &mut self.fars[from.index as usize]);
        let address = far.read_address.map_or_else(|| endpoint.insert(&far.name), Ok)?;
        far.read_address = Some(address);
        let target = self.reading.registered.get_mut(&key).expect("a registration outlives its reads");
        target.prepare_for_reads(&endpoint, self.terms.needs_local_regions)?;
        let (context, buffer) =
            (Context::new(id), std::ptr::slice_from_raw_parts_mut(local.start, local.length));
        // SAFETY: the caller vouches for the buffer, and the context is kept below.
        let is_posted = unsafe {
            endpoint.read(buffer, target.region.as_ref(), (address, remote.address, remote.key), &context)
        }?;
        self.reading.contexts.extend(is_posted.then_some((id, context)));
        Ok(is_posted)
    }

    fn poll_reads(&mut self, ended: &mut dyn FnMut(u64, io::Result<()>)) -> bool {
        self.reading.endpoint.iter().for_each(|endpoint| endpoint.poll(&mut self.completions));
        let happened = !self.completions.is_empty();
        for Completion { id, outcome } in self.completions.drain(..) {
            self.reading.contexts.remove(&id);
            ended(id, outcome.map(drop));
        }
        happened
    }

    fn abort_reads(&mut self) {
        self.reading.endpoint = None;
        let targets = self
            .reading
            .registered
            .values_mut()
            .filter(|registered| registered.rights == Rights::DeviceWrites);
        targets.for_each(|target| target.region = None);
        self.reading.contexts.clear();
        self.fars.iter_mut().for_each(|far| far.read_address = None);
    }
}
