//! Reliable datagram endpoints, through a libfabric that is loaded at run time.
//!
//! Each object keeps alive what it was made from, so they are closed in a legal order. They are opened with
//! `FI_THREAD_DOMAIN`: whoever owns a [`Domain`] must let one thread at a time use it and all that comes from it.

mod endpoint;
mod ffi;
mod region;

use std::ffi::{CStr, c_char, c_int};
use std::net::IpAddr;
use std::ptr::{null, null_mut};
use std::rc::Rc;
use std::sync::OnceLock;
use std::{io, mem};

pub use self::endpoint::{Completion, Context, Endpoint};
use self::ffi::*;
pub use self::region::{Access, Region};
use crate::directory::entries;

/// The newest interface that this code knows. From it on, EFA reads by RDMA unasked.
const API_VERSION: u32 = 1 << 16 | 18;
/// Those that drive adapters which verbs cannot, or only at a fraction of their speed.
pub const HARDWARE_PROVIDERS: [&str; 4] = ["cxi", "efa", "opx", "psm2"];

struct Library {
    version: unsafe extern "C" fn() -> u32,
    getinfo: unsafe extern "C" fn(
        u32,
        *const c_char,
        *const c_char,
        u64,
        *const fi_info,
        *mut *mut fi_info,
    ) -> c_int,
    dupinfo: unsafe extern "C" fn(*const fi_info) -> *mut fi_info,
    freeinfo: unsafe extern "C" fn(*mut fi_info),
    fabric: unsafe extern "C" fn(*mut fi_fabric_attr, *mut *mut fid_fabric, Opaque) -> c_int,
    strerror: unsafe extern "C" fn(c_int) -> *const c_char,
}

impl Library {
    fn get() -> Result<&'static Self, &'static str> {
        static LIBRARY: OnceLock<Result<Library, String>> = OnceLock::new();
        let load = || Self::load().map_err(|error| format!("libfabric cannot be loaded ({error})"));
        LIBRARY.get_or_init(|| crate::signals::keeping_handlers(load)).as_ref().map_err(String::as_str)
    }

    fn load() -> Result<Self, libloading::Error> {
        // SAFETY: its initialisers have no requirements, it is never closed, and the symbols have these signatures.
        unsafe {
            let library = mem::ManuallyDrop::new(libloading::Library::new("libfabric.so.1")?);
            Ok(Self {
                version: *library.get(b"fi_version")?,
                getinfo: *library.get(b"fi_getinfo")?,
                dupinfo: *library.get(b"fi_dupinfo")?,
                freeinfo: *library.get(b"fi_freeinfo")?,
                fabric: *library.get(b"fi_fabric")?,
                strerror: *library.get(b"fi_strerror")?,
            })
        }
    }

    fn error(&self, code: c_int) -> io::Error {
        // SAFETY: the call returns a static string for any code.
        io::Error::other(unsafe { text((self.strerror)(code)) })
    }

    fn check(&self, status: c_int) -> io::Result<()> {
        if status < 0 { Err(self.error(-status)) } else { Ok(()) }
    }
}

/// # Safety
/// The string is null or terminated.
unsafe fn text(string: *const c_char) -> String {
    // SAFETY: as the caller promises.
    if string.is_null() { String::new() } else { unsafe { CStr::from_ptr(string) }.to_string_lossy().into() }
}

fn has(folder: &str, is_device: fn(&str) -> bool) -> bool {
    entries(folder.as_ref()).any(|name| is_device(&name))
}

pub fn has_slingshot() -> bool {
    has("/sys/class/cxi", |name| name.starts_with("cxi"))
}

/// Whether the host has a Slingshot, EFA or Omni-Path adapter. It loads nothing.
pub fn has_hardware() -> bool {
    has_slingshot()
        || has("/sys/bus/pci/drivers/efa", |name| name.contains(':'))
        || has("/sys/class/hfi1_user", |name| name.starts_with("hfi1"))
}

/// One way to open an adapter or an interface.
pub struct Offering {
    library: &'static Library,
    info: *mut fi_info,
    /// As in `cxi` or `tcp;ofi_rxm`.
    pub provider: String,
    /// As in `cxi0` or `eth0`.
    pub device: String,
    /// For a provider whose addresses are IP addresses.
    pub ip: Option<IpAddr>,
}

// SAFETY: the description is plain data of its own.
unsafe impl Send for Offering {}

/// What has reliable datagrams and RDMA reads, in libfabric's order of preference. That obeys `FI_PROVIDER`.
pub fn offerings() -> io::Result<Vec<Offering>> {
    let library = Library::get().map_err(io::Error::other)?;
    let list = |caps| crate::signals::keeping_handlers(|| Offering::list(library, caps));
    let mut all = list(0);
    if all.iter().any(Offering::is_hardware) {
        let with_gpus = Vec::from_iter(list(FI_HMEM).into_iter().filter(Offering::is_hardware));
        all.splice(..0, with_gpus);
    }
    Ok(all)
}

impl Offering {
    fn list(library: &'static Library, more_caps: u64) -> Vec<Self> {
        // SAFETY: the library allocates the hints with all their parts, and the list, and each is freed once.
        unsafe {
            let Some(hints) = (library.dupinfo)(null()).as_mut() else { return Vec::new() };
            hints.caps = FI_MSG | FI_RMA | FI_SEND | FI_RECV | FI_READ | FI_REMOTE_READ | more_caps;
            hints.mode = FI_CONTEXT | FI_CONTEXT2;
            (*hints.ep_attr).kind = FI_EP_RDM;
            let domain = &mut *hints.domain_attr;
            (domain.threading, domain.resource_mgmt) = (FI_THREAD_DOMAIN, FI_RM_ENABLED);
            // No thread of the provider's may then compete with a rank for its core.
            domain.data_progress = FI_PROGRESS_MANUAL;
            domain.mr_mode = FI_MR_LOCAL
                | FI_MR_VIRT_ADDR
                | FI_MR_ALLOCATED
                | FI_MR_PROV_KEY
                | FI_MR_ENDPOINT
                | FI_MR_HMEM;
            let (version, mut first) = ((library.version)().min(API_VERSION), null_mut());
            let is_found = (library.getinfo)(version, null(), null(), 0, hints, &mut first) == 0;
            (library.freeinfo)(hints);
            if !is_found {
                return Vec::new();
            }
            let all = std::iter::successors(first.as_ref(), |info| info.next.as_ref());
            // That one has only what the adapter does by itself, and so no long messages.
            let usable = all.filter(|info| text((*info.fabric_attr).name) != "efa-direct");
            // Shared memory is no network, but loopback is one. With this among the hints, the tcp provider of 2.6
            // would name no interface.
            let usable = usable.filter(|info| {
                uses_ip(info) || info.caps & (FI_LOCAL_COMM | FI_REMOTE_COMM) != FI_LOCAL_COMM
            });
            let found = usable.filter_map(|info| Self::copy(library, info)).collect();
            (library.freeinfo)(first);
            found
        }
    }

    /// # Safety
    /// `info` comes from `fi_getinfo`.
    unsafe fn copy(library: &'static Library, info: *const fi_info) -> Option<Self> {
        // SAFETY: as the caller promises, so it has all its parts, and an address of that length.
        unsafe {
            let info = (library.dupinfo)(info).as_mut()?;
            let is_ip = uses_ip(info) && !info.src_addr.is_null();
            let ip = is_ip.then(|| ip_of(std::slice::from_raw_parts(info.src_addr.cast(), info.src_addrlen)));
            let device = text((*info.domain_attr).name).trim_end_matches("-rdm").into();
            Some(Self {
                library,
                provider: text((*info.fabric_attr).prov_name),
                device,
                ip: ip.flatten(),
                info,
            })
        }
    }

    fn is_efa(&self) -> bool {
        self.provider == "efa"
    }

    pub fn is_hardware(&self) -> bool {
        HARDWARE_PROVIDERS.contains(&self.provider.as_str())
    }
}

fn uses_ip(info: &fi_info) -> bool {
    (FI_SOCKADDR..=FI_SOCKADDR_IN6).contains(&info.addr_format)
}

fn ip_of(socket_address: &[u8]) -> Option<IpAddr> {
    match c_int::from(u16::from_ne_bytes(*socket_address.first_chunk()?)) {
        libc::AF_INET => Some((*socket_address.get(4..)?.first_chunk::<4>()?).into()),
        libc::AF_INET6 => Some((*socket_address.get(8..)?.first_chunk::<16>()?).into()),
        _ => None,
    }
}

impl Drop for Offering {
    fn drop(&mut self) {
        // SAFETY: it is a copy of our own.
        unsafe { (self.library.freeinfo)(self.info) };
    }
}

/// An open object, which begins with a [`fid`].
struct Handle<T>(*mut T);

impl<T> Handle<T> {
    fn open(library: &Library, open: impl FnOnce(*mut *mut T) -> c_int) -> io::Result<Self> {
        let mut object = null_mut();
        library.check(open(&mut object)).map(|()| Self(object))
    }

    fn ops(&self) -> &fi_ops {
        // SAFETY: the object is open.
        unsafe { &*(*self.0.cast::<fid>()).ops }
    }

    fn bind<U>(&self, other: &Handle<U>, flags: u64) -> c_int {
        // SAFETY: both are open.
        unsafe { (self.ops().bind)(self.0.cast(), other.0.cast(), flags) }
    }

    fn enable(&self) -> c_int {
        // SAFETY: it is open, and the command has no argument.
        unsafe { (self.ops().control)(self.0.cast(), FI_ENABLE, null_mut()) }
    }
}

impl<T> Drop for Handle<T> {
    fn drop(&mut self) {
        // SAFETY: it is open, and whatever was made from it or bound to it is gone.
        unsafe { (self.ops().close)(self.0.cast()) };
    }
}

/// What a provider demands and allows.
#[derive(Clone, Copy)]
pub struct Terms {
    /// Local buffers must be registered too.
    pub needs_local_regions: bool,
    /// A peer names memory by its address. Otherwise it does by the offset in its region.
    pub has_virtual_addresses: bool,
    pub takes_gpu_memory: bool,
    /// Each registration pins its pages anew, since the provider caches only its own.
    pub registers_slowly: bool,
    pub inject_bytes: usize,
    pub message_bytes: usize,
    pub receives: usize,
}

pub struct Domain {
    domain: Handle<fid_domain>,
    fabric: Handle<fid_fabric>,
    offering: Offering,
}

impl Domain {
    pub fn open(offering: Offering) -> io::Result<Rc<Self>> {
        let Offering { library, info, .. } = offering;
        // SAFETY: the description has all its parts, and outlives both objects.
        let (fabric, domain) = unsafe {
            let fabric =
                Handle::open(library, |into| (library.fabric)((*info).fabric_attr, into, null_mut()))?;
            let domain =
                Handle::open(library, |into| ((*(*fabric.0).ops).domain)(fabric.0, info, into, null_mut()))?;
            (fabric, domain)
        };
        Ok(Rc::new(Self { domain, fabric, offering }))
    }

    fn attributes(&self) -> &fi_domain_attr {
        // SAFETY: the description has all its parts.
        unsafe { &*(*self.offering.info).domain_attr }
    }

    pub fn terms(&self) -> Terms {
        // SAFETY: as above.
        let (info, sends, receives, endpoint) = unsafe {
            let info = &*self.offering.info;
            (info, &*info.tx_attr, &*info.rx_attr, &*info.ep_attr)
        };
        Terms {
            needs_local_regions: self.attributes().mr_mode & FI_MR_LOCAL != 0,
            has_virtual_addresses: self.attributes().mr_mode & FI_MR_VIRT_ADDR != 0,
            takes_gpu_memory: info.caps & FI_HMEM != 0,
            registers_slowly: self.offering.is_efa(),
            inject_bytes: sends.inject_size,
            message_bytes: endpoint.max_msg_size,
            receives: receives.size,
        }
    }
}
