//! NVIDIA's driver, `libcuda.so.1`, as `cuda.h` declares it.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::os::fd::{FromRawFd, OwnedFd};

use libloading::os::unix::Library;

use super::driver::{
    Driver, Home, IpcHandle, Memory, Outcome, Rows, checked, functions, lasting_name, stored,
};

const ATTRIBUTE_CONTEXT: c_int = 1;
const ATTRIBUTE_MEMORY_TYPE: c_int = 2;
const ATTRIBUTE_SYNC_MEMOPS: c_int = 6;
const ATTRIBUTE_BUFFER_ID: c_int = 7;
const ATTRIBUTE_IS_MANAGED: c_int = 8;
const ATTRIBUTE_DEVICE_ORDINAL: c_int = 9;
const MEMORY_TYPE_DEVICE: u64 = 2;
const MEMORY_TYPE_UNIFIED: c_int = 4;
const RANGE_HANDLE_DMA_BUF: c_int = 1;
const HOST_ALLOC_PORTABLE: c_uint = 1;
const STREAM_NON_BLOCKING: c_uint = 1;
const IPC_LAZY_ENABLE_PEER_ACCESS: c_uint = 1;

/// The source or the destination in a `CUDA_MEMCPY2D`.
#[repr(C)]
struct Side {
    x_and_y: [usize; 2],
    memory_type: c_int,
    host: usize,
    device: usize,
    array: usize,
    pitch: usize,
}

#[repr(C)]
struct Memcpy2D {
    from: Side,
    to: Side,
    width: usize,
    height: usize,
}

functions! {
    Cuda:
    cuPointerGetAttributes(c_uint, *mut c_int, *mut *mut c_void, usize) -> c_int;
    cuPointerSetAttribute(*const c_uint, c_int, usize) -> c_int;
    cuGetErrorName(c_int, *mut *const c_char) -> c_int;
    cuDeviceGet(*mut c_int, c_int) -> c_int;
    cuDeviceGetPCIBusId(*mut [u8; 32], c_int, c_int) -> c_int;
    cuDevicePrimaryCtxRetain(*mut usize, c_int) -> c_int;
    cuCtxPushCurrent_v2(usize) -> c_int;
    cuCtxPopCurrent_v2(*mut usize) -> c_int;
    cuMemHostAlloc(*mut usize, usize, c_uint) -> c_int;
    cuStreamCreate(*mut usize, c_uint) -> c_int;
    cuMemcpyAsync(usize, usize, usize, usize) -> c_int;
    cuMemcpy2DAsync_v2(*const Memcpy2D, usize) -> c_int;
    cuStreamSynchronize(usize) -> c_int;
    cuMemGetAddressRange_v2(*mut usize, *mut usize, usize) -> c_int;
    cuIpcGetMemHandle(*mut IpcHandle, usize) -> c_int;
    cuIpcOpenMemHandle_v2 or cuIpcOpenMemHandle(*mut usize, IpcHandle, c_uint) -> c_int;
    cuIpcCloseMemHandle(usize) -> c_int;
    [optional]
    cuMemGetHandleForAddressRange(*mut c_int, usize, usize, c_int, u64) -> c_int;
}

pub(super) fn bind(library: &Library) -> Option<Box<dyn Driver>> {
    Some(Box::new(Cuda::resolve(library)?))
}

impl Cuda {
    /// The type is zero for memory that the driver does not know.
    /// Both targets are little-endian, so a word holds any.
    fn attributes<const N: usize>(&self, mut wanted: [c_int; N], address: usize) -> Option<[u64; N]> {
        let mut values = [0; N];
        let mut places = values.each_mut().map(|value| std::ptr::from_mut(value).cast());
        // SAFETY: each attribute has a place, and none of ours is longer than a word.
        let code = unsafe {
            (self.cuPointerGetAttributes)(N as c_uint, wanted.as_mut_ptr(), places.as_mut_ptr(), address)
        };
        checked(code).ok().map(|()| values)
    }

    /// Without this, the program's `cudaMemcpy` may return before its data is there for our streams or an adapter.
    /// It waits for those that have returned. Some kinds of memory refuse it.
    fn make_synchronous(&self, address: usize, context: usize) {
        let entered = (context != 0).then(|| self.enter(context));
        // SAFETY: the attribute is an unsigned int.
        unsafe { (self.cuPointerSetAttribute)(&1, ATTRIBUTE_SYNC_MEMOPS, address) };
        if let Some(Ok(before)) = entered {
            self.leave(before);
        }
    }
}

impl Driver for Cuda {
    fn describe(&self, address: usize) -> Option<Memory> {
        let wanted = [
            ATTRIBUTE_MEMORY_TYPE,
            ATTRIBUTE_IS_MANAGED,
            ATTRIBUTE_CONTEXT,
            ATTRIBUTE_DEVICE_ORDINAL,
            ATTRIBUTE_SYNC_MEMOPS,
        ];
        let [memory_type, is_managed, context, ordinal, is_synchronous] = self.attributes(wanted, address)?;
        if memory_type != MEMORY_TYPE_DEVICE && is_managed == 0 {
            return None;
        }
        if is_synchronous == 0 {
            self.make_synchronous(address, context as usize);
        }
        let home = Home { ordinal: ordinal as c_int, context: context as usize };
        Some(Memory { home, is_managed: is_managed != 0 })
    }

    fn allocation_id(&self, address: usize) -> Option<u64> {
        let [memory_type, id] = self.attributes([ATTRIBUTE_MEMORY_TYPE, ATTRIBUTE_BUFFER_ID], address)?;
        (memory_type != 0).then_some(id)
    }

    fn error_name(&self, code: c_int) -> Option<&'static CStr> {
        let mut name = std::ptr::null();
        // SAFETY: it stores null or a static string.
        unsafe {
            (self.cuGetErrorName)(code, &mut name);
            lasting_name(name)
        }
    }

    fn pci_address(&self, ordinal: c_int, into: &mut [u8; 32]) -> Outcome<()> {
        // SAFETY: the first call stores one device, and the second no more than the length that it is given.
        unsafe {
            let device = stored(|device| checked((self.cuDeviceGet)(device, ordinal)))?;
            checked((self.cuDeviceGetPCIBusId)(into, size_of_val(into) as c_int, device))
        }
    }

    /// Memory from a pool or from `cuMemMap` has no context of its own.
    fn context_of(&self, home: Home) -> Outcome<usize> {
        if home.context != 0 {
            return Ok(home.context);
        }
        // SAFETY: each call stores one result of that type.
        unsafe {
            let device = stored(|device| checked((self.cuDeviceGet)(device, home.ordinal)))?;
            stored(|context| checked((self.cuDevicePrimaryCtxRetain)(context, device)))
        }
    }

    fn enter(&self, context: usize) -> Outcome<usize> {
        // SAFETY: the context lasts while the program has memory in it.
        checked(unsafe { (self.cuCtxPushCurrent_v2)(context) }).map(|()| 0)
    }

    fn leave(&self, _before: usize) {
        // SAFETY: it stores one context.
        unsafe { (self.cuCtxPopCurrent_v2)(&mut 0) };
    }

    fn allocate_pinned(&self, bytes: usize) -> Outcome<usize> {
        // SAFETY: it stores one address.
        stored(|start| checked(unsafe { (self.cuMemHostAlloc)(start, bytes, HOST_ALLOC_PORTABLE) }))
    }

    fn reset_witness(&self, pinned: usize) -> usize {
        pinned
    }

    fn create_stream(&self) -> Outcome<usize> {
        // SAFETY: it stores one stream.
        stored(|stream| checked(unsafe { (self.cuStreamCreate)(stream, STREAM_NON_BLOCKING) }))
    }

    unsafe fn start_copy(&self, to: usize, from: usize, bytes: usize, stream: usize) -> Outcome<()> {
        // SAFETY: the caller's promise.
        checked(unsafe { (self.cuMemcpyAsync)(to, from, bytes, stream) })
    }

    unsafe fn start_row_copy(&self, to: Rows, from: Rows, stream: usize) -> Outcome<()> {
        let side = |Rows { start, pitch, .. }| Side {
            x_and_y: [0; 2],
            memory_type: MEMORY_TYPE_UNIFIED,
            host: 0,
            device: start,
            array: 0,
            pitch,
        };
        let copy = Memcpy2D { from: side(from), to: side(to), width: from.width, height: from.count };
        // SAFETY: the caller's promise; the description is read at once.
        checked(unsafe { (self.cuMemcpy2DAsync_v2)(&copy, stream) })
    }

    unsafe fn wait(&self, stream: usize) -> Outcome<()> {
        // SAFETY: the caller's promise.
        checked(unsafe { (self.cuStreamSynchronize)(stream) })
    }

    fn allocation_range(&self, address: usize) -> Outcome<(usize, usize)> {
        stored(|[start, bytes]: &mut [usize; 2]| {
            // SAFETY: it stores an address and a size.
            checked(unsafe { (self.cuMemGetAddressRange_v2)(start, bytes, address) })
        })
        .map(Into::into)
    }

    fn export_dma_buf(&self, start: usize, bytes: usize) -> Option<(OwnedFd, u64)> {
        let export = self.cuMemGetHandleForAddressRange?;
        // SAFETY: it stores a new descriptor, which nothing else owns.
        unsafe {
            let file = stored(|file| checked(export(file, start, bytes, RANGE_HANDLE_DMA_BUF, 0))).ok()?;
            Some((OwnedFd::from_raw_fd(file), 0))
        }
    }

    fn export(&self, start: usize) -> Outcome<IpcHandle> {
        // SAFETY: it stores one handle.
        stored(|handle| checked(unsafe { (self.cuIpcGetMemHandle)(handle, start) }))
    }

    fn open(&self, handle: IpcHandle) -> Outcome<usize> {
        stored(|start| {
            // SAFETY: it stores one address.
            checked(unsafe { (self.cuIpcOpenMemHandle_v2)(start, handle, IPC_LAZY_ENABLE_PEER_ACCESS) })
        })
    }

    unsafe fn close(&self, mapping: usize) -> Outcome<()> {
        // SAFETY: the caller's promise.
        checked(unsafe { (self.cuIpcCloseMemHandle)(mapping) })
    }
}
