//! GPU memory, through the CUDA or ROCm driver that the program has loaded. Nothing here loads one.

mod cuda;
mod driver;
mod ipc;
mod rocm;
mod stage;

use std::ffi::c_int;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, OnceLock};

use libloading::os::unix::{Library, RTLD_LAZY};

pub use self::driver::Rows;
use self::driver::{Driver, Home, Outcome};
pub use self::ipc::{Export, Imports};
pub use self::stage::Stage;
use crate::loader::libraries_named;

#[derive(Clone, Copy)]
pub struct Policy {
    /// Whether neighbours may map each other's memory.
    pub ipc: bool,
    /// Whether adapters are asked to register it.
    pub rdma: bool,
    /// A copy that the driver refuses leaves a message half delivered, so it can only end the job.
    pub end_job: fn(&str) -> !,
}

struct Vendor {
    name: &'static str,
    file_stem: &'static str,
    bind: fn(&Library) -> Option<Box<dyn Driver>>,
    driver: OnceLock<Box<dyn Driver>>,
}

static VENDORS: [Vendor; 2] = [
    Vendor { name: "CUDA", file_stem: "libcuda.so", bind: cuda::bind, driver: OnceLock::new() },
    Vendor { name: "ROCm", file_stem: "libamdhip64", bind: rocm::bind, driver: OnceLock::new() },
];
static POLICY: OnceLock<Policy> = OnceLock::new();
static IS_LOADED: AtomicBool = AtomicBool::new(false);

/// Whether [`find_drivers`] has found any. Until then, all memory is the host's.
#[inline(always)]
pub fn is_loaded() -> bool {
    // Relaxed: the drivers are published by their own cells.
    IS_LOADED.load(Ordering::Relaxed)
}

/// Finds the drivers that the process has loaded by now, and keeps them loaded. The first call's policy stays in
/// force.
pub fn find_drivers(policy: Policy) {
    POLICY.get_or_init(|| policy);
    for vendor in VENDORS.iter().filter(|vendor| vendor.driver.get().is_none()) {
        let found = libraries_named(vendor.file_stem).into_iter().find_map(|path| {
            // SAFETY: RTLD_NOLOAD runs no code.
            let library = unsafe { Library::open(Some(path), RTLD_LAZY | libc::RTLD_NOLOAD) }.ok()?;
            (vendor.bind)(&library).inspect(|_| std::mem::forget(library))
        });
        if let Some(driver) = found {
            vendor.driver.get_or_init(|| driver);
            IS_LOADED.store(true, Ordering::Relaxed);
        }
    }
}

fn policy() -> &'static Policy {
    POLICY.get().expect("it is set before any driver is found")
}

/// A CUDA context or a ROCm device, which any thread may use.
pub struct Gpu {
    /// An index into [`VENDORS`].
    vendor: usize,
    driver: &'static dyn Driver,
    home: Home,
    context: usize,
    spare_stages: Mutex<Vec<stage::Pinned>>,
}

impl std::fmt::Debug for Gpu {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(out, "{} device {}", VENDORS[self.vendor].name, self.home.ordinal)
    }
}

impl Gpu {
    /// The owner of device or managed memory. `None` for the host's, pinned or not.
    pub fn of(address: *const u8) -> Option<&'static Self> {
        static KNOWN: Mutex<Vec<&'static Gpu>> = Mutex::new(Vec::new());
        let (vendor, driver, home) = VENDORS.iter().enumerate().find_map(|(index, vendor)| {
            let driver = &**vendor.driver.get()?;
            Some((index, driver, driver.describe(address.addr())?.home))
        })?;
        let mut known = KNOWN.lock().expect("a panic ends the job");
        let found = known.iter().copied().find(|gpu| (gpu.vendor, gpu.home) == (vendor, home));
        Some(found.unwrap_or_else(|| {
            let gpu = Box::leak(Box::new(Self {
                vendor,
                driver,
                home,
                context: 0,
                spare_stages: Mutex::default(),
            }));
            gpu.context = driver.context_of(home).unwrap_or_else(|code| gpu.fail("get a context", code));
            known.push(gpu);
            gpu
        }))
    }

    /// If an adapter may be asked to register this memory: the number of its allocation, which no other ever gets.
    pub fn registrable_allocation(&self, address: *const u8) -> Option<u64> {
        policy().rdma.then(|| self.resident_allocation(address.addr()))?
    }

    pub fn is_cuda(&self) -> bool {
        VENDORS[self.vendor].name == "CUDA"
    }

    /// Its number among the devices that its driver shows.
    pub fn ordinal(&self) -> i32 {
        self.home.ordinal
    }

    /// As sysfs writes it: `0000:1b:00.0`.
    pub fn pci_address(&self) -> Option<String> {
        let text = driver::stored(|text| self.driver.pci_address(self.home.ordinal, text)).ok()?;
        Some(std::ffi::CStr::from_bytes_until_nul(&text).ok()?.to_str().ok()?.to_lowercase())
    }

    /// Whether `address` lies in the allocation of that number, which it no longer does once that is freed.
    pub fn holds(&self, allocation: u64, address: usize) -> bool {
        self.driver.allocation_id(address) == Some(allocation)
    }

    /// The addresses of the allocation that holds this one.
    pub fn allocation_around(&self, address: usize) -> Option<Range<usize>> {
        let (start, bytes) = self.current(|driver| driver.allocation_range(address)).ok()?;
        Some(start..start + bytes)
    }

    /// A dma-buf that holds these whole pages, and where in it they start. `None` if the driver makes none.
    pub fn export_dma_buf(&self, pages: &Range<usize>) -> Option<(OwnedFd, u64)> {
        self.current(|driver| Ok(driver.export_dma_buf(pages.start, pages.len()))).ok()?
    }

    /// Managed memory moves, and so cannot be lent.
    fn resident_allocation(&self, address: usize) -> Option<u64> {
        self.driver.describe(address).filter(|memory| !memory.is_managed)?;
        self.driver.allocation_id(address)
    }

    /// Runs `work` with this GPU current, and leaves the thread as it was.
    fn current<T>(&self, work: impl FnOnce(&dyn Driver) -> Outcome<T>) -> Outcome<T> {
        let before = self.driver.enter(self.context)?;
        let outcome = work(self.driver);
        self.driver.leave(before);
        outcome
    }

    /// The same, for work that must not fail.
    fn insist<T>(&self, purpose: &str, work: impl FnOnce(&dyn Driver) -> Outcome<T>) -> T {
        self.current(work).unwrap_or_else(|code| self.fail(purpose, code))
    }

    fn fail(&self, purpose: &str, code: c_int) -> ! {
        let name = self.driver.error_name(code).map_or("error".into(), |name| name.to_string_lossy());
        (policy().end_job)(&format!("cannot {purpose} on {self:?}: {name} ({code})"))
    }
}
