//! AMD's runtime, `libamdhip64.so`, as `hip_runtime_api.h` of ROCm 5 and later declares it.

use std::ffi::{CStr, c_char, c_int, c_uint};
use std::os::fd::{FromRawFd, OwnedFd};
use std::sync::{LazyLock, OnceLock};

use libloading::os::unix::Library;
use zerocopy::FromBytes;

use super::driver::{
    Driver, Home, IpcHandle, Memory, Outcome, Rows, checked, functions, lasting_name, stored,
};

const ERROR_NOT_FOUND: c_int = 500;
const ATTRIBUTE_BUFFER_ID: c_int = 7;
const MEMCPY_DEFAULT: c_int = 4;
const HOST_MALLOC_PORTABLE: c_uint = 1;
const STREAM_NON_BLOCKING: c_uint = 1;
const ROCM_6: c_int = 60_000_000;

/// The constants that release 6 changed.
struct Numbering {
    memory_type_device: c_int,
    ipc_lazy_enable_peer_access: c_uint,
}

/// `hipPointerAttribute_t`.
#[derive(FromBytes)]
#[repr(C)]
struct Attributes {
    memory_type: c_int,
    device: c_int,
    _device_and_host_pointer: [usize; 2],
    is_managed: c_int,
    _allocation_flags: c_uint,
}

functions! {
    Hip:
    hipRuntimeGetVersion(*mut c_int) -> c_int;
    hipPointerGetAttributes(*mut Attributes, usize) -> c_int;
    hipPointerGetAttribute(*mut u64, c_int, usize) -> c_int;
    hipGetLastError() -> c_int;
    hipGetErrorName(c_int) -> *const c_char;
    hipGetDevice(*mut c_int) -> c_int;
    hipDeviceGetPCIBusId(*mut [u8; 32], c_int, c_int) -> c_int;
    hipSetDevice(c_int) -> c_int;
    hipMalloc(*mut usize, usize) -> c_int;
    hipHostMalloc(*mut usize, usize, c_uint) -> c_int;
    hipStreamCreateWithFlags(*mut usize, c_uint) -> c_int;
    hipMemcpyAsync(usize, usize, usize, c_int, usize) -> c_int;
    hipMemcpy2DAsync(usize, usize, usize, usize, usize, usize, c_int, usize) -> c_int;
    hipStreamSynchronize(usize) -> c_int;
    hipMemGetAddressRange(*mut usize, *mut usize, usize) -> c_int;
    hipIpcGetMemHandle(*mut IpcHandle, usize) -> c_int;
    hipIpcOpenMemHandle(*mut usize, IpcHandle, c_uint) -> c_int;
    hipIpcCloseMemHandle(usize) -> c_int;
    [optional]
    // Of the HSA runtime, which HIP links. HIP's own call does not say where in the file the memory starts.
    hsa_amd_portable_export_dmabuf(usize, usize, *mut c_int, *mut u64) -> c_int;
}

/// Without these options the kernel cannot let an adapter reach a dma-buf that stays on the GPU. Where its
/// configuration cannot be read, as in a container, the registration is left to tell.
static KERNEL_LENDS_DMA_BUFS: LazyLock<bool> = LazyLock::new(|| {
    let path = format!("/boot/config-{}", rustix::system::uname().release().to_string_lossy());
    std::fs::read_to_string(path).map_or(true, |config| {
        config.contains("\nCONFIG_PCI_P2PDMA=y") && !config.contains("# CONFIG_DMABUF_MOVE_NOTIFY is not set")
    })
});

struct Rocm {
    hip: Hip,
    /// The release is asked for late, because any call starts the runtime.
    numbering: OnceLock<Numbering>,
}

pub(super) fn bind(library: &Library) -> Option<Box<dyn Driver>> {
    Some(Box::new(Rocm { hip: Hip::resolve(library)?, numbering: OnceLock::new() }))
}

impl Rocm {
    /// The program must not find an error of ours as its thread's last one.
    fn checked(&self, code: c_int) -> Outcome<()> {
        // SAFETY: it takes no arguments.
        checked(code).inspect_err(|_| _ = unsafe { (self.hip.hipGetLastError)() })
    }

    fn numbering(&self) -> &Numbering {
        self.numbering.get_or_init(|| {
            // SAFETY: it stores one int.
            let version = stored(|version| self.checked(unsafe { (self.hip.hipRuntimeGetVersion)(version) }));
            if version.is_ok_and(|version: c_int| version < ROCM_6) {
                Numbering { memory_type_device: 1, ipc_lazy_enable_peer_access: 0 }
            } else {
                Numbering { memory_type_device: 2, ipc_lazy_enable_peer_access: 1 }
            }
        })
    }
}

impl Driver for Rocm {
    fn describe(&self, address: usize) -> Option<Memory> {
        // SAFETY: it stores one such struct.
        let found =
            stored(|found| self.checked(unsafe { (self.hip.hipPointerGetAttributes)(found, address) }));
        let Attributes { memory_type, device, is_managed, .. } = found.ok()?;
        (is_managed != 0 || memory_type == self.numbering().memory_type_device)
            .then_some(Memory { home: Home { ordinal: device, context: 0 }, is_managed: is_managed != 0 })
    }

    fn allocation_id(&self, address: usize) -> Option<u64> {
        self.allocation_range(address).ok()?;
        stored(|id| {
            // SAFETY: it stores 32 or 64 bits, and both targets are little-endian.
            self.checked(unsafe { (self.hip.hipPointerGetAttribute)(id, ATTRIBUTE_BUFFER_ID, address) })
        })
        .ok()
    }

    fn pci_address(&self, ordinal: c_int, into: &mut [u8; 32]) -> Outcome<()> {
        // SAFETY: it stores no more than the length that it is given.
        self.checked(unsafe { (self.hip.hipDeviceGetPCIBusId)(into, size_of_val(into) as c_int, ordinal) })
    }

    fn error_name(&self, code: c_int) -> Option<&'static CStr> {
        // SAFETY: it returns a static string.
        unsafe { lasting_name((self.hip.hipGetErrorName)(code)) }
    }

    fn context_of(&self, home: Home) -> Outcome<usize> {
        Ok(home.ordinal as usize)
    }

    fn enter(&self, context: usize) -> Outcome<usize> {
        // SAFETY: one stores an int, and the other checks its argument.
        unsafe {
            let before: c_int = stored(|device| self.checked((self.hip.hipGetDevice)(device)))?;
            self.checked((self.hip.hipSetDevice)(context as c_int)).map(|()| before as usize)
        }
    }

    fn leave(&self, before: usize) {
        // SAFETY: it checks its argument.
        _ = self.checked(unsafe { (self.hip.hipSetDevice)(before as c_int) });
    }

    fn allocate_pinned(&self, bytes: usize) -> Outcome<usize> {
        // SAFETY: it stores one address.
        stored(|start| self.checked(unsafe { (self.hip.hipHostMalloc)(start, bytes, HOST_MALLOC_PORTABLE) }))
    }

    /// Where there are several devices, pinned memory belongs to them all and outlives a reset.
    fn reset_witness(&self, pinned: usize) -> usize {
        // SAFETY: it stores one address.
        stored(|start| self.checked(unsafe { (self.hip.hipMalloc)(start, 1) })).unwrap_or(pinned)
    }

    fn create_stream(&self) -> Outcome<usize> {
        stored(|stream| {
            // SAFETY: it stores one stream.
            self.checked(unsafe { (self.hip.hipStreamCreateWithFlags)(stream, STREAM_NON_BLOCKING) })
        })
    }

    unsafe fn start_copy(&self, to: usize, from: usize, bytes: usize, stream: usize) -> Outcome<()> {
        // SAFETY: the caller's promise.
        self.checked(unsafe { (self.hip.hipMemcpyAsync)(to, from, bytes, MEMCPY_DEFAULT, stream) })
    }

    unsafe fn start_row_copy(&self, to: Rows, from: Rows, stream: usize) -> Outcome<()> {
        let (copy, Rows { start, width, pitch, count }) = (self.hip.hipMemcpy2DAsync, from);
        // SAFETY: the caller's promise.
        self.checked(unsafe { copy(to.start, to.pitch, start, pitch, width, count, MEMCPY_DEFAULT, stream) })
    }

    unsafe fn wait(&self, stream: usize) -> Outcome<()> {
        // SAFETY: the caller's promise.
        self.checked(unsafe { (self.hip.hipStreamSynchronize)(stream) })
    }

    /// HIP takes all that it can reach but did not allocate, such as OpenMP's memory, for one endless allocation.
    fn allocation_range(&self, address: usize) -> Outcome<(usize, usize)> {
        let [start, bytes] = stored(|[start, bytes]: &mut [usize; 2]| {
            // SAFETY: it stores an address and a size.
            self.checked(unsafe { (self.hip.hipMemGetAddressRange)(start, bytes, address) })
        })?;
        if bytes == usize::MAX { Err(ERROR_NOT_FOUND) } else { Ok((start, bytes)) }
    }

    fn export_dma_buf(&self, start: usize, bytes: usize) -> Option<(OwnedFd, u64)> {
        let export = self.hip.hsa_amd_portable_export_dmabuf.filter(|_| *KERNEL_LENDS_DMA_BUFS)?;
        let mut offset = 0;
        // SAFETY: it stores an offset and a new descriptor, which nothing else owns.
        unsafe {
            let file = stored(|file| checked(export(start, bytes, file, &mut offset))).ok()?;
            Some((OwnedFd::from_raw_fd(file), offset))
        }
    }

    fn export(&self, start: usize) -> Outcome<IpcHandle> {
        // SAFETY: it stores one handle.
        stored(|handle| self.checked(unsafe { (self.hip.hipIpcGetMemHandle)(handle, start) }))
    }

    fn open(&self, handle: IpcHandle) -> Outcome<usize> {
        let (open, flags) = (self.hip.hipIpcOpenMemHandle, self.numbering().ipc_lazy_enable_peer_access);
        // SAFETY: it stores one address.
        stored(|start| self.checked(unsafe { open(start, handle, flags) }))
    }

    unsafe fn close(&self, mapping: usize) -> Outcome<()> {
        // SAFETY: the caller's promise.
        self.checked(unsafe { (self.hip.hipIpcCloseMemHandle)(mapping) })
    }
}
