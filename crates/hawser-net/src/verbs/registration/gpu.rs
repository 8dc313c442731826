//! The cache for GPU memory. The driver never reuses the number of an allocation, so an entry cannot be mistaken for
//! later memory at its address, and nothing needs watching.

use std::collections::BTreeMap;
use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use hawser_sys::gpu::Gpu;
use hawser_sys::verbs::Rights;

use super::DeviceId;
use super::cache::{Cache, is_out_of_memory, pages_of};

/// After a refusal for want of room in the GPU's window on the bus, which other processes may give back.
const RETRY_AFTER: Duration = Duration::from_secs(1);
/// Registering GPU memory is slow whatever its length, so an allocation up to this size is registered whole. The
/// GPU's window on the bus may be as small as 256 MiB.
const MOST_WHOLE_BYTES: usize = 32 << 20;

/// The address of its [`Gpu`], and the driver's number for it.
type AllocationId = (usize, u64);

struct Allocation {
    gpu: &'static Gpu,
    /// Any within it.
    address: usize,
    /// The devices that have refused it, each until some time or for good.
    refusals: BTreeMap<DeviceId, Option<Instant>>,
}

pub(super) struct GpuCache<R> {
    cache: Cache<(AllocationId, DeviceId, Rights), R>,
    allocations: BTreeMap<AllocationId, Allocation>,
}

impl<R> GpuCache<R> {
    pub fn new() -> Self {
        // GPU memory does not count as locked.
        Self { cache: Cache::new(usize::MAX), allocations: BTreeMap::new() }
    }

    /// A region that covers `bytes`, which are `gpu`'s.
    pub fn lend(
        &mut self,
        gpu: &'static Gpu,
        (device, rights): (DeviceId, Rights),
        bytes: &Range<usize>,
        mut register: impl FnMut(&Range<usize>) -> io::Result<R>,
    ) -> Option<Arc<R>> {
        let number = gpu.registrable_allocation(std::ptr::without_provenance(bytes.start))?;
        let id = (std::ptr::from_ref(gpu).addr(), number);
        // A buffer can span several mappings, any of which may be replaced.
        let is_kept = rights != Rights::PeerReadsAndWrites && gpu.holds(number, bytes.end - 1);
        if is_kept && let Some(region) = self.cache.find((id, device, rights), bytes) {
            return Some(region);
        }
        let new = || Allocation { gpu, address: bytes.start, refusals: BTreeMap::new() };
        let refusals = &mut self.allocations.entry(id).or_insert_with(new).refusals;
        if refusals.get(&device).is_some_and(|until| until.is_none_or(|until| Instant::now() < until)) {
            return None;
        }
        let pages = pages_of(bytes);
        let outcome = match is_kept {
            true => {
                let is_one =
                    |whole: &Range<usize>| gpu.holds(number, whole.start) && gpu.holds(number, whole.end - 1);
                let whole = gpu
                    .allocation_around(bytes.start)
                    .filter(|whole| whole.len() <= MOST_WHOLE_BYTES && is_one(whole));
                let mut insert =
                    |pages: &Range<usize>| self.cache.insert((id, device, rights), pages, &mut register);
                let whole = whole.map(|whole| pages_of(&whole)).filter(|whole| *whole != pages);
                whole.and_then(|whole| insert(&whole).ok()).map_or_else(|| insert(&pages), Ok)
            }
            false => self.cache.evict_until(pages.len(), || register(&pages)).map(Arc::new),
        };
        self.cache.dropped.clear();
        let refuse =
            |error| refusals.insert(device, is_out_of_memory(&error).then(|| Instant::now() + RETRY_AFTER));
        outcome.map_err(refuse).ok()
    }

    pub fn is_empty(&self) -> bool {
        self.allocations.is_empty()
    }

    /// A region holds its place on the bus, and with dma-buf the memory itself, after the program has freed that.
    pub fn drop_freed(&mut self) {
        let before = self.allocations.len();
        self.allocations.retain(|id, allocation| allocation.gpu.holds(id.1, allocation.address));
        if self.allocations.len() < before {
            self.cache.remove_keys(|key| !self.allocations.contains_key(&key.0));
            self.cache.dropped.clear();
        }
    }

    /// A device cannot go away while it has regions.
    pub fn forget_device(&mut self, device: DeviceId) {
        self.cache.remove_keys(|key| key.1 == device);
        self.cache.dropped.clear();
        self.allocations.values_mut().for_each(|allocation| _ = allocation.refusals.remove(&device));
        // After the last device, the program may unload the driver.
        self.allocations.retain(|_, allocation| self.cache.bytes() > 0 || !allocation.refusals.is_empty());
    }
}
