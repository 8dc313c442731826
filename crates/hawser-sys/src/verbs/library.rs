//! Loading libibverbs and librdmacm, once, without a word on stderr and without making `fork` unsafe.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::fs;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};

use super::created;
use super::ffi::*;

/// Set while the library loads, which the lock around that orders before any use.
pub(super) static PINS_SURVIVE_FORK: AtomicBool = AtomicBool::new(false);

/// The symbols after `[optional]` are missing from older releases.
macro_rules! library {
    (
        $library:ident: $($name:ident $version:literal: fn($($argument:ty),*) $(-> $result:ty)?;)*
        $([optional] $($newer:ident $newer_version:literal: fn($($newer_argument:ty),*) -> $newer_result:ty;)*)?
    ) => {
        pub struct $library {
            $(pub $name: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*
            $($(pub $newer: Option<unsafe extern "C" fn($($newer_argument),*) -> $newer_result>,)*)?
        }

        impl $library {
            fn resolve(handle: Opaque) -> Option<Self> {
                Some(Self {
                    $($name: function!(handle, $name, $version, fn($($argument),*) $(-> $result)?)?,)*
                    $($($newer: function!(handle, $newer, $newer_version, fn($($newer_argument),*) -> $newer_result),)*)?
                })
            }
        }
    };
}

macro_rules! function {
    ($handle:ident, $name:ident, $version:literal, $($signature:tt)*) => {
        symbol($handle, CStr::from_bytes_with_nul(concat!(stringify!($name), "\0").as_bytes()).ok()?, $version).map(|symbol| {
            // SAFETY: that version of the symbol has this signature.
            unsafe { std::mem::transmute::<Opaque, unsafe extern "C" $($signature)*>(symbol) }
        })
    };
}

library! {
    Library:
    ibv_fork_init c"IBVERBS_1.1": fn() -> c_int;
    ibv_get_device_list c"IBVERBS_1.1": fn(*mut c_int) -> *mut *mut ibv_device;
    ibv_free_device_list c"IBVERBS_1.1": fn(*mut *mut ibv_device);
    ibv_open_device c"IBVERBS_1.1": fn(*mut ibv_device) -> *mut ibv_context;
    ibv_close_device c"IBVERBS_1.1": fn(*mut ibv_context) -> c_int;
    ibv_query_device c"IBVERBS_1.1": fn(*mut ibv_context, *mut ibv_device_attr) -> c_int;
    ibv_query_port c"IBVERBS_1.1": fn(*mut ibv_context, u8, *mut ibv_port_attr) -> c_int;
    ibv_query_gid c"IBVERBS_1.1": fn(*mut ibv_context, u8, c_int, *mut [u64; 2]) -> c_int;
    ibv_query_pkey c"IBVERBS_1.1": fn(*mut ibv_context, u8, c_int, *mut u16) -> c_int;
    ibv_get_async_event c"IBVERBS_1.1": fn(*mut ibv_context, *mut ibv_async_event) -> c_int;
    ibv_ack_async_event c"IBVERBS_1.1": fn(*mut ibv_async_event);
    ibv_alloc_pd c"IBVERBS_1.1": fn(*mut ibv_context) -> Opaque;
    ibv_dealloc_pd c"IBVERBS_1.1": fn(Opaque) -> c_int;
    ibv_reg_mr c"IBVERBS_1.1": fn(Opaque, *mut c_void, usize, c_int) -> *mut ibv_mr;
    ibv_dereg_mr c"IBVERBS_1.1": fn(*mut ibv_mr) -> c_int;
    ibv_create_comp_channel c"IBVERBS_1.0": fn(*mut ibv_context) -> *mut ibv_comp_channel;
    ibv_destroy_comp_channel c"IBVERBS_1.0": fn(*mut ibv_comp_channel) -> c_int;
    ibv_create_cq c"IBVERBS_1.1": fn(*mut ibv_context, c_int, Opaque, *mut ibv_comp_channel, c_int) -> Opaque;
    ibv_destroy_cq c"IBVERBS_1.1": fn(Opaque) -> c_int;
    ibv_get_cq_event c"IBVERBS_1.1": fn(*mut ibv_comp_channel, *mut Opaque, *mut Opaque) -> c_int;
    ibv_ack_cq_events c"IBVERBS_1.1": fn(Opaque, c_uint);
    ibv_create_srq c"IBVERBS_1.1": fn(Opaque, *mut ibv_srq_init_attr) -> Opaque;
    ibv_destroy_srq c"IBVERBS_1.1": fn(Opaque) -> c_int;
    ibv_create_qp c"IBVERBS_1.1": fn(Opaque, *mut ibv_qp_init_attr) -> *mut ibv_qp;
    ibv_modify_qp c"IBVERBS_1.1": fn(*mut ibv_qp, *mut ibv_qp_attr, c_int) -> c_int;
    ibv_destroy_qp c"IBVERBS_1.1": fn(*mut ibv_qp) -> c_int;
    ibv_create_ah c"IBVERBS_1.1": fn(Opaque, *mut ibv_ah_attr) -> Opaque;
    ibv_destroy_ah c"IBVERBS_1.1": fn(Opaque) -> c_int;
    ibv_wc_status_str c"IBVERBS_1.1": fn(u32) -> *const c_char;
    [optional]
    ibv_reg_mr_iova2 c"IBVERBS_1.8": fn(Opaque, *mut c_void, usize, u64, c_int) -> *mut ibv_mr;
    ibv_query_ece c"IBVERBS_1.10": fn(*mut ibv_qp, *mut ibv_ece) -> c_int;
    ibv_set_ece c"IBVERBS_1.10": fn(*mut ibv_qp, *mut ibv_ece) -> c_int;
    ibv_reg_dmabuf_mr c"IBVERBS_1.12": fn(Opaque, u64, usize, u64, c_int, c_int) -> *mut ibv_mr;
}

library! {
    ManagerLibrary:
    rdma_create_event_channel c"RDMACM_1.0": fn() -> *mut rdma_event_channel;
    rdma_destroy_event_channel c"RDMACM_1.0": fn(*mut rdma_event_channel);
    rdma_create_id c"RDMACM_1.0": fn(*mut rdma_event_channel, *mut *mut rdma_cm_id, Opaque, c_int) -> c_int;
    rdma_destroy_id c"RDMACM_1.0": fn(*mut rdma_cm_id) -> c_int;
    rdma_bind_addr c"RDMACM_1.0": fn(*mut rdma_cm_id, *const c_void) -> c_int;
    rdma_get_src_port c"RDMACM_1.0": fn(*mut rdma_cm_id) -> u16;
    rdma_resolve_addr c"RDMACM_1.0": fn(*mut rdma_cm_id, *const c_void, *const c_void, c_int) -> c_int;
    rdma_resolve_route c"RDMACM_1.0": fn(*mut rdma_cm_id, c_int) -> c_int;
    rdma_listen c"RDMACM_1.0": fn(*mut rdma_cm_id, c_int) -> c_int;
    rdma_connect c"RDMACM_1.0": fn(*mut rdma_cm_id, *mut rdma_conn_param) -> c_int;
    rdma_accept c"RDMACM_1.0": fn(*mut rdma_cm_id, *mut rdma_conn_param) -> c_int;
    rdma_get_cm_event c"RDMACM_1.0": fn(*mut rdma_event_channel, *mut *mut rdma_cm_event) -> c_int;
    rdma_ack_cm_event c"RDMACM_1.0": fn(*mut rdma_cm_event) -> c_int;
}

impl ManagerLibrary {
    /// Only iWARP needs it.
    pub fn get() -> Option<&'static Self> {
        static LIBRARY: OnceLock<Option<ManagerLibrary>> = OnceLock::new();
        let load = || {
            // SAFETY: the library's initialisers have no requirements, and it is never closed.
            let handle =
                unsafe { libc::dlopen(c"librdmacm.so.1".as_ptr(), libc::RTLD_NOW | libc::RTLD_LOCAL) };
            Self::resolve(created(handle).ok()?)
        };
        LIBRARY.get_or_init(load).as_ref()
    }
}

fn symbol(handle: Opaque, name: &CStr, version: &CStr) -> Option<Opaque> {
    // SAFETY: the handle is open for good, and both strings are terminated.
    let symbol = unsafe { libc::dlvsym(handle, name.as_ptr(), version.as_ptr()) };
    (!symbol.is_null()).then_some(symbol)
}

impl Library {
    /// `None` on a host without an RDMA device or without the library.
    pub fn get() -> Option<&'static Self> {
        static LIBRARY: OnceLock<Option<Library>> = OnceLock::new();
        LIBRARY.get_or_init(Self::load).as_ref()
    }

    fn load() -> Option<Self> {
        fs::read_dir("/sys/class/infiniband").ok()?.next()?.ok()?;
        // SAFETY: the library's initialisers have no requirements, and it is never closed.
        let handle = unsafe { libc::dlopen(c"libibverbs.so.1".as_ptr(), libc::RTLD_NOW | libc::RTLD_LOCAL) };
        if handle.is_null() {
            return None;
        }
        let library = Self::resolve(handle)?;
        library.prepare_for_fork(handle);
        // The first listing loads the drivers, and complains of memlock and of devices that have none.
        without_stderr(|| {
            // SAFETY: the count is optional, and a list is freed once.
            unsafe {
                let list = (library.ibv_get_device_list)(std::ptr::null_mut());
                if !list.is_null() {
                    (library.ibv_free_device_list)(list);
                }
            }
        })?;
        Some(library)
    }

    /// Before Linux 5.12, a write after `fork` would move a registered page from under the device.
    /// The library's remedy hides such pages from the child, so it is used only where needed.
    fn prepare_for_fork(&self, handle: Opaque) {
        let unneeded = symbol(handle, c"ibv_is_fork_initialized", c"IBVERBS_1.13").is_some_and(|symbol| {
            // SAFETY: that version of the symbol has this signature.
            unsafe {
                std::mem::transmute::<Opaque, unsafe extern "C" fn() -> c_int>(symbol)() == IBV_FORK_UNNEEDED
            }
        });
        PINS_SURVIVE_FORK.store(unneeded, Ordering::Relaxed);
        if !unneeded {
            // SAFETY: no requirements. It fails only if the application has registered memory itself.
            unsafe { (self.ibv_fork_init)() };
        }
    }
}

/// Runs `opcode` in a thread that has its own descriptor table, so that other threads keep their stderr.
fn without_stderr(opcode: impl FnOnce() + Send) -> Option<()> {
    std::thread::scope(|scope| {
        let quiet = std::thread::Builder::new().spawn_scoped(scope, || {
            // SAFETY: `opcode` keeps no descriptor and uses none that is opened elsewhere meanwhile.
            if unsafe { libc::unshare(libc::CLONE_FILES) } == 0
                && let Ok(null) = fs::File::options().write(true).open("/dev/null")
            {
                // SAFETY: this replaces descriptor 2 in this thread's table only.
                unsafe { libc::dup2(std::os::fd::AsRawFd::as_raw_fd(&null), libc::STDERR_FILENO) };
            }
            opcode();
        });
        quiet.ok()?.join().ok()
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_symbol_exists_in_the_version_that_is_asked_for() {
        // SAFETY: as in `load`.
        let handle = unsafe { libc::dlopen(c"libibverbs.so.1".as_ptr(), libc::RTLD_NOW) };
        assert!(!handle.is_null(), "libibverbs is not installed");
        let library = Library::resolve(handle).unwrap();
        assert!(library.ibv_reg_mr_iova2.is_some() && library.ibv_reg_dmabuf_mr.is_some());
        assert!(library.ibv_query_ece.is_some() && library.ibv_set_ece.is_some());
        assert!(ManagerLibrary::get().is_some(), "librdmacm is not installed, or lacks a symbol");
    }
}
