//! Registers the program's memory with a device, through the process's two caches: one for host memory, where the
//! kernel allows it, and one for GPU memory.
//!
//! A window's registration lasts as long as the window, so it is not cached, and takes none of the caches' room.

mod cache;
mod gpu;
mod host;
pub(super) mod memlock;

use std::io;
use std::ops::Range;
use std::os::fd::AsFd;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock, Mutex, MutexGuard, OnceLock};
use std::time::Duration;

use hawser_sys::gpu::Gpu;
use hawser_sys::unmap_monitor::UnmapMonitor;
use hawser_sys::verbs::{Device, Region, Rights};

use self::cache::is_out_of_memory;
use self::gpu::GpuCache;
use self::host::HostCache;
use self::memlock::Loss;
use crate::rail::{IoVec, Registration, RemoteMemory};

/// With more than this in the cache, memory that the program frees cannot wait for its next MPI call to be unpinned.
const MOST_UNSWEPT_BYTES: usize = 256 << 20;
const SWEEP_EVERY: Duration = Duration::from_millis(100);
/// What is evicted at first for a queue pair, so that the next few find room too.
const QUEUE_PAIR_ROOM: usize = 256 << 10;

/// The address of a [`Device`], which its regions keep from being reused.
type DeviceId = usize;

static HOST: OnceLock<Option<Mutex<HostCache<Region>>>> = OnceLock::new();
static GPUS: LazyLock<Mutex<GpuCache<Region>>> = LazyLock::new(|| Mutex::new(GpuCache::new()));

fn host() -> Option<MutexGuard<'static, HostCache<Region>>> {
    Some(HOST.get()?.as_ref()?.lock().expect("no thread panics with the lock"))
}

fn gpus() -> MutexGuard<'static, GpuCache<Region>> {
    GPUS.lock().expect("no thread panics with the lock")
}

/// Whether host memory's registrations are cached. The first call starts the cache.
pub fn caches_host_memory(device: &Device) -> bool {
    let start = || {
        // Where pinned pages are hidden from a forked child, they must not stay pinned.
        let monitor = device.pins_survive_fork().then(UnmapMonitor::start)??;
        let max_bytes = memlock::limit().map_or(usize::MAX, |limit| (limit / 2) as usize);
        Some(Mutex::new(HostCache::new(monitor, max_bytes)))
    };
    HOST.get_or_init(start).is_some()
}

/// Repeats an `attempt` that locks about so many `bytes`, for as long as it lacks memory that the cache can give up.
pub(super) fn with_room<T>(bytes: usize, mut attempt: impl FnMut() -> io::Result<T>) -> io::Result<T> {
    let mut step = bytes;
    loop {
        let error = match attempt() {
            Err(error) if is_out_of_memory(&error) => error,
            outcome => return outcome,
        };
        let could_fit = memlock::limit().is_none_or(|limit| (bytes as u64) < limit);
        if !(could_fit && host().is_some_and(|mut cache| cache.evict(step))) {
            return Err(error);
        }
        step = step.saturating_mul(2);
    }
}

/// For what a connection locks, which matters more than any kept registration.
pub(super) fn with_room_for_connection<T>(attempt: impl FnMut() -> io::Result<T>) -> io::Result<T> {
    with_room(QUEUE_PAIR_ROOM, attempt)
        .inspect_err(|error| memlock::note_failure(error, Loss::Connections, 0))
}

/// Has a thread give back what the program frees, for as long as the caches hold enough for that to matter.
fn keep_sweeping() {
    /// Relaxed: it is lowered under both caches' locks, and read after one of them was held.
    static IS_RUNNING: AtomicBool = AtomicBool::new(false);
    let sweep = || loop {
        std::thread::sleep(SWEEP_EVERY);
        let mut gpus = gpus();
        gpus.drop_freed();
        let mut host = host();
        host.iter_mut().for_each(|host| host.drop_unmapped());
        if gpus.is_empty() && host.as_ref().is_none_or(|host| host.bytes() <= MOST_UNSWEPT_BYTES) {
            return IS_RUNNING.store(false, Ordering::Relaxed);
        }
    };
    if !IS_RUNNING.load(Ordering::Relaxed) && !IS_RUNNING.swap(true, Ordering::Relaxed) {
        let started = hawser_sys::thread::spawn_without_signals("hawser-unpin", sweep);
        _ = started.inspect_err(|_| IS_RUNNING.store(false, Ordering::Relaxed));
    }
}

/// Registers memory with one rail's device.
pub(super) struct Registrar {
    device: Arc<Device>,
}

impl Registrar {
    pub fn new(device: &Arc<Device>) -> Self {
        Self { device: Arc::clone(device) }
    }

    /// Whether host memory's registrations are cached.
    pub fn caches(&self) -> bool {
        caches_host_memory(&self.device)
    }

    /// # Safety
    /// The memory must stay valid until the registration is dropped.
    pub unsafe fn register_any(&mut self, memory: IoVec, rights: Rights) -> Option<Box<dyn Registration>> {
        let bytes = memory.start.addr()..memory.start.addr() + memory.length;
        let register = |pages: &Range<usize>| {
            // SAFETY: the caller's memory is valid. Whatever becomes of the other pages, or of these later, the
            // kernel keeps them pinned, and no operation names them unless the cache knows them to be unchanged.
            unsafe { self.device.register_buffer(memory.start.with_addr(pages.start), pages.len(), rights) }
        };
        let loan = match hawser_sys::gpu::is_loaded().then(|| Gpu::of(memory.start)).flatten() {
            Some(gpu) => self.lend_gpu_memory(gpu, &bytes, rights, register).map(Loan::of),
            None if rights == Rights::PeerReadsAndWrites && self.hides_other_data(&bytes) => None,
            None => self.lend_host_memory(&bytes, rights, register),
        };
        Some(Box::new(loan?))
    }

    /// Whether registering this takes a forked child's stack or heap away with it.
    fn hides_other_data(&self, bytes: &Range<usize>) -> bool {
        !self.device.pins_survive_fork() && cache::pages_of(bytes) != *bytes
    }

    fn lend_host_memory(
        &self,
        bytes: &Range<usize>,
        rights: Rights,
        register: impl Fn(&Range<usize>) -> io::Result<Region>,
    ) -> Option<Loan<Region>> {
        let note = |error: &io::Error| memlock::note_failure(error, Loss::Copies, bytes.len());
        if rights != Rights::PeerReadsAndWrites
            && self.caches()
            && let Some(mut cache) = host()
        {
            let outcome = cache.lend((self.id(), rights), bytes, &register);
            if cache.is_thrashing() {
                memlock::note(Loss::Registrations, usize::MAX);
            }
            if cache.bytes() > MOST_UNSWEPT_BYTES {
                keep_sweeping();
            }
            if let Some(outcome) = outcome {
                return outcome.inspect_err(note).ok();
            }
        }
        with_room(bytes.len(), || register(bytes)).inspect_err(note).ok().map(Arc::new).map(Loan::of)
    }

    /// `by_address` works only with a peer-memory module, such as `nvidia-peermem`.
    fn lend_gpu_memory(
        &self,
        gpu: &'static Gpu,
        bytes: &Range<usize>,
        rights: Rights,
        by_address: impl Fn(&Range<usize>) -> io::Result<Region>,
    ) -> Option<Arc<Region>> {
        let register = |pages: &Range<usize>| {
            let export = self.device.may_take_dma_buf().then(|| gpu.export_dma_buf(pages)).flatten();
            let Some((file, offset)) = export else { return by_address(pages) };
            // SAFETY: the file holds the memory of these addresses, and keeps it for as long as the region lives.
            let outcome = unsafe { self.device.register_dma_buf(file.as_fd(), offset, pages, rights) };
            // Want of room is the more telling error, since evicting helps.
            outcome.or_else(|first| {
                by_address(pages).map_err(|second| if is_out_of_memory(&first) { first } else { second })
            })
        };
        let region = gpus().lend(gpu, (self.id(), rights), bytes, register);
        keep_sweeping();
        region
    }

    pub fn drop_unmapped(&self) {
        if let Some(mut cache) = host() {
            cache.drop_unmapped();
        }
    }

    fn id(&self) -> DeviceId {
        Arc::as_ptr(&self.device).addr()
    }
}

impl Drop for Registrar {
    fn drop(&mut self) {
        gpus().forget_device(self.id());
        if let Some(mut cache) = host() {
            cache.forget_device(self.id());
        }
    }
}

/// A transfer's share in a region.
struct Loan<R> {
    region: Arc<R>,
    /// Tells the host's cache that the buffer is still in use.
    _buffer: Option<Arc<()>>,
}

impl<R> Loan<R> {
    fn of(region: Arc<R>) -> Self {
        Self { region, _buffer: None }
    }
}

impl Registration for Loan<Region> {
    fn local_key(&self) -> u64 {
        self.region.local_key.into()
    }

    fn remote(&self, byte: *mut u8) -> RemoteMemory {
        RemoteMemory { address: byte.expose_provenance() as u64, key: self.region.remote_key.into() }
    }
}
