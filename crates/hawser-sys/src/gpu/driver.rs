//! What Hawser asks of either vendor's driver. Addresses are numbers here, since the CPU may not follow them.

use std::ffi::{CStr, c_char, c_int};
use std::os::fd::OwnedFd;

use zerocopy::{FromBytes, Immutable, IntoBytes};

/// The error is the driver's own code.
pub(super) type Outcome<T> = Result<T, c_int>;

pub(super) fn checked(code: c_int) -> Outcome<()> {
    if code == 0 { Ok(()) } else { Err(code) }
}

/// For a call that stores its result through a pointer.
pub(super) fn stored<T: FromBytes>(call: impl FnOnce(&mut T) -> Outcome<()>) -> Outcome<T> {
    let mut result = T::new_zeroed();
    call(&mut result).map(|()| result)
}

/// # Safety
/// `name` is null, or a string that is never freed.
pub(super) unsafe fn lasting_name(name: *const c_char) -> Option<&'static CStr> {
    // SAFETY: the caller's promise.
    (!name.is_null()).then(|| unsafe { CStr::from_ptr(name) })
}

#[derive(Clone, Copy, PartialEq)]
pub(super) struct Home {
    pub ordinal: c_int,
    /// Zero for memory that belongs to the device as a whole.
    pub context: usize,
}

pub(super) struct Memory {
    pub home: Home,
    pub is_managed: bool,
}

/// `CUipcMemHandle` or `hipIpcMemHandle_t`.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct IpcHandle([u8; 64]);

/// Pieces of equal length and spacing.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Rows {
    pub start: usize,
    pub width: usize,
    pub pitch: usize,
    pub count: usize,
}

impl Rows {
    pub fn one(start: usize, width: usize) -> Self {
        Self { start, width, pitch: width, count: 1 }
    }
}

/// The calls after [`Self::enter`] need a GPU to be current.
pub(super) trait Driver: Send + Sync {
    /// `None` for host memory, and while the program has not started CUDA. Asking starts ROCm.
    fn describe(&self, address: usize) -> Option<Memory>;

    /// Also for pinned memory. `None` once the allocation is gone, or if the driver cannot tell it from others.
    fn allocation_id(&self, address: usize) -> Option<u64>;

    fn error_name(&self, code: c_int) -> Option<&'static CStr>;

    /// Stores the device's address on the PCI bus, as terminated text.
    fn pci_address(&self, ordinal: c_int, into: &mut [u8; 32]) -> Outcome<()>;

    fn context_of(&self, home: Home) -> Outcome<usize>;

    /// Returns what [`Self::leave`] needs.
    fn enter(&self, context: usize) -> Outcome<usize>;

    fn leave(&self, before: usize);

    fn allocate_pinned(&self, bytes: usize) -> Outcome<usize>;

    /// The address of an allocation that a reset of the device takes away, as it does the streams.
    fn reset_witness(&self, pinned: usize) -> usize;

    /// It does not wait for the program's streams.
    fn create_stream(&self) -> Outcome<usize>;

    /// # Safety
    /// The stream is this GPU's, and both ranges stay valid until it has been waited for.
    unsafe fn start_copy(&self, to: usize, from: usize, bytes: usize, stream: usize) -> Outcome<()>;

    /// # Safety
    /// As for [`Self::start_copy`]. The two sides agree in width and count.
    unsafe fn start_row_copy(&self, to: Rows, from: Rows, stream: usize) -> Outcome<()>;

    /// # Safety
    /// The stream is this GPU's.
    unsafe fn wait(&self, stream: usize) -> Outcome<()>;

    /// The start and the length of the allocation that holds `address`.
    fn allocation_range(&self, address: usize) -> Outcome<(usize, usize)>;

    /// A dma-buf that holds these whole pages, and where in it they start.
    fn export_dma_buf(&self, start: usize, bytes: usize) -> Option<(OwnedFd, u64)>;

    fn export(&self, start: usize) -> Outcome<IpcHandle>;

    fn open(&self, handle: IpcHandle) -> Outcome<usize>;

    /// # Safety
    /// `mapping` is from [`Self::open`], and nothing uses it any more.
    unsafe fn close(&self, mapping: usize) -> Outcome<()>;
}

/// Declares a table of functions, each of which may go by an older name. Those after `[optional]` are missing from
/// older releases. Pointers that Rust never follows are `usize`.
macro_rules! functions {
    (
        $table:ident: $($name:ident $(or $older:ident)?($($argument:ty),*) -> $result:ty;)*
        [optional] $($newer:ident($($newer_argument:ty),*) -> $newer_result:ty;)*
    ) => {
        #[allow(non_snake_case, reason = "these are the driver's names")]
        struct $table {
            $($name: unsafe extern "C" fn($($argument),*) -> $result,)*
            $($newer: Option<unsafe extern "C" fn($($newer_argument),*) -> $newer_result>,)*
        }

        impl $table {
            fn resolve(library: &libloading::os::unix::Library) -> Option<Self> {
                Some(Self {
                    $($name: [stringify!($name), $(stringify!($older))?].into_iter().find_map(|name| {
                        // SAFETY: the vendor's header gives the function this signature.
                        unsafe { library.get(name.as_bytes()) }.ok().map(|function| *function)
                    })?,)*
                    // SAFETY: as above.
                    $($newer: unsafe { library.get(stringify!($newer).as_bytes()) }.ok().map(|function| *function),)*
                })
            }
        }
    };
}

pub(super) use functions;
