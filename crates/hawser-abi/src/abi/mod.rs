//! What differs between binary interfaces. Constants come from the table, as [`Facts`]; layouts are here.

mod callbacks;
pub mod mpich;
pub mod openmpi;
pub mod standard;

use std::ffi::{CStr, c_int};

use hawser_core::runtime;
use hawser_sys::hardware::Part;

use crate::generated::Facts;
use crate::handle::Word;
use crate::status::Fields;

pub trait Abi: Facts + Copy + Send + Sync + 'static {
    const LIBRARY: Library;
    /// What `MPI_Abi_get_version` reports. mpi4py takes any positive version for the standard ABI.
    const ABI_VERSION: (c_int, c_int);
    /// Whether a call that completes several requests sets their error fields even when none fails.
    const MARKS_SUCCESS: bool;
    /// Whether to do as MPICH does where it differs from Open MPI: in choices, and in the mistakes that it refuses.
    const FOLLOWS_MPICH: bool = false;
    /// The ABI's own values of `split_type`, beside the standard's.
    const OWN_SPLIT_TYPES: &[(c_int, Part)] = &[];
    /// The width of a handle, other than a file's.
    type Handle: Word;
    type Status: StatusLayout;

    /// A number whose low ten bits tell a predefined handle from most others.
    fn spread(handle: usize) -> usize;
}

pub trait StatusLayout: Copy {
    fn load(&self) -> Fields;
    fn store(&mut self, fields: Fields);
}

/// The shared library that serves an ABI.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Library {
    pub soname: &'static CStr,
    pub description: &'static str,
}

const LIBRARIES: [Library; 3] =
    [standard::Standard::LIBRARY, openmpi::OpenMpi::LIBRARY, mpich::Mpich::LIBRARY];

/// Hawser's library for another ABI, found in this process. Each library holds an engine of its own, and
/// all of them export the same names, so they cannot work side by side.
pub struct Rival {
    pub library: Library,
    pub initialized: bool,
    end_job: Option<EndJob>,
}

type EndJob = unsafe extern "C" fn(status: c_int, cause: *const u8, cause_bytes: usize) -> !;

/// # Safety
/// `cause` holds `cause_bytes` bytes.
#[unsafe(no_mangle)]
unsafe extern "C" fn hawser_end_job(status: c_int, cause: *const u8, cause_bytes: usize) -> ! {
    // SAFETY: the caller's promise.
    runtime::abort(
        status,
        &String::from_utf8_lossy(unsafe { std::slice::from_raw_parts(cause, cause_bytes) }),
    )
}

/// Ends the job with one message. Only the library that started MPI has a line to the launcher.
pub fn end_job<A: Abi>(status: c_int, cause: &str) -> ! {
    // Looking for a rival takes the loader's lock, which the usual abort must not wait for.
    if !runtime::is_initialized()
        && let Some(Rival { initialized: true, end_job: Some(end_job), .. }) = rival::<A>()
    {
        // SAFETY: a string holds its length in bytes.
        unsafe { end_job(status, cause.as_ptr(), cause.len()) }
    }
    runtime::abort(status, cause)
}

/// Of several, the one that has started MPI.
pub fn rival<A: Abi>() -> Option<Rival> {
    let rivals = LIBRARIES.into_iter().filter(|&library| library != A::LIBRARY).filter_map(|library| {
        // SAFETY: RTLD_NOLOAD runs no code. Our libraries are never unloaded, and each exports these
        // functions with these signatures, callable at any time.
        unsafe {
            let loaded =
                libc::dlopen(library.soname.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD).as_mut()?;
            let query: Option<unsafe extern "C" fn(*mut c_int) -> c_int> =
                std::mem::transmute(libc::dlsym(loaded, c"PMPI_Initialized".as_ptr()));
            let end_job: Option<EndJob> =
                std::mem::transmute(libc::dlsym(loaded, c"Hawser_end_job".as_ptr()));
            let mut initialized = 0;
            query?(&mut initialized);
            Some(Rival { library, initialized: initialized != 0, end_job })
        }
    });
    rivals.max_by_key(|rival| rival.initialized)
}

impl Rival {
    pub fn explain<A: Abi>(&self) -> String {
        format!(
            "this process mixes code built for {} with code built for {}; build all of it for one, which HAWSER_ABI chooses",
            A::LIBRARY.description,
            self.library.description
        )
    }
}
