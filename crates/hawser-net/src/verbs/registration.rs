//! Registers user memory for a transfer, through the process's registration cache where the kernel allows one.

use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};

use hawser_sys::gpu::{self, Gpu};
use hawser_sys::unmap_monitor::UnmapMonitor;
use hawser_sys::verbs::{Device, Region, Rights};

use super::cache::{Cache, Ticket};
use crate::rail::{IoVec, Registration};

const MAX_CACHED_BYTES: u64 = 4 << 30;

static CACHE: OnceLock<Option<Mutex<Cache<Region>>>> = OnceLock::new();

fn cache() -> Option<MutexGuard<'static, Cache<Region>>> {
    Some(CACHE.get()?.as_ref()?.lock().expect("no thread panics with the lock"))
}

fn start_cache(device: &Device) -> Option<Mutex<Cache<Region>>> {
    // Where pinned pages are hidden from a forked child, they must not stay pinned.
    let monitor = device.pins_survive_fork().then(UnmapMonitor::start)??;
    let lockable = hawser_sys::limits::memlock_bytes().unwrap_or(u64::MAX);
    Some(Mutex::new(Cache::new(monitor, MAX_CACHED_BYTES.min(lockable / 2) as usize)))
}

/// Registers memory with one rail's device.
pub(super) struct Registrar {
    device: Arc<Device>,
    /// The device has refused GPU memory. It is not asked again, because each refusal empties the cache.
    refuses_gpus: bool,
}

impl Registrar {
    pub fn new(device: &Arc<Device>) -> Self {
        Self { device: Arc::clone(device), refuses_gpus: false }
    }

    /// Whether registrations of host memory are kept for the next transfer.
    pub fn caches(&self) -> bool {
        CACHE.get_or_init(|| start_cache(&self.device)).is_some()
    }

    /// # Safety
    /// The memory must stay valid until the registration is dropped.
    pub unsafe fn register_any(&mut self, memory: IoVec, rights: Rights) -> Option<Box<dyn Registration>> {
        let Some(gpu) = gpu::is_loaded().then(|| Gpu::of(memory.start)).flatten() else {
            // SAFETY: the caller's promise.
            return unsafe { self.register(memory, rights, None) };
        };
        let allocation = gpu.registrable_allocation(memory.start).filter(|_| !self.refuses_gpus)?;
        // SAFETY: as above.
        let pinned = unsafe { self.register(memory, rights, Some(allocation)) };
        self.refuses_gpus = pinned.is_none();
        pinned
    }

    /// # Safety
    /// As for [`Self::register_any`].
    unsafe fn register(
        &self,
        memory: IoVec,
        rights: Rights,
        gpu_allocation: Option<u64>,
    ) -> Option<Box<dyn Registration>> {
        CACHE.get_or_init(|| start_cache(&self.device));
        let bytes = memory.start.addr()..memory.start.addr() + memory.length;
        let register = |range: &Range<usize>| {
            // SAFETY: the range adds at most the rest of the caller's pages. Once the caller is done, the
            // kernel keeps pinned pages whatever becomes of their addresses, and no operation names them.
            unsafe { self.device.register(memory.start.with_addr(range.start), range.len(), rights) }.ok()
        };
        let (region, ticket) = match cache() {
            Some(mut cache) => cache
                .lend((Arc::as_ptr(&self.device).addr(), rights, gpu_allocation), bytes, register)
                .map(|(region, ticket)| (region, Some(ticket)))?,
            None => (register(&bytes)?, None),
        };
        let keys = (region.local_key, region.remote_key);
        Some(Box::new(Registered { region: Some(region), keys, ticket }))
    }

    pub fn drop_unmapped(&self) {
        if let Some(mut cache) = cache() {
            cache.drop_unmapped();
        }
    }
}

impl Drop for Registrar {
    fn drop(&mut self) {
        if let Some(mut cache) = cache() {
            cache.forget_device(Arc::as_ptr(&self.device).addr());
        }
    }
}

struct Registered {
    region: Option<Region>,
    keys: (u32, u32),
    ticket: Option<Ticket>,
}

impl Registration for Registered {
    fn local_key(&self) -> u32 {
        self.keys.0
    }

    fn remote_key(&self) -> u32 {
        self.keys.1
    }
}

impl Drop for Registered {
    fn drop(&mut self) {
        if let (Some(ticket), Some(mut cache)) = (self.ticket, cache()) {
            cache.give_back(ticket, self.region.take());
        }
    }
}
