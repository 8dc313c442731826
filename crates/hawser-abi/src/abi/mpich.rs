//! The ABI of MPICH and its derivatives. Its handles are ints, except for files.

use std::ffi::c_int;

use super::{Abi, Library, StatusLayout};
use crate::generated::Facts;
use crate::status::Fields;

#[derive(Clone, Copy)]
pub struct Mpich;

impl Abi for Mpich {
    const LIBRARY: Library = Library { soname: c"libhawser-mpich.so", description: "the MPICH ABI" };
    const ABI_VERSION: (c_int, c_int) = (-1, -1);
    const MARKS_SUCCESS: bool = true;
    const FOLLOWS_MPICH: bool = true;

    type Handle = u32;
    type Status = Status;

    /// The kind is in the top six bits, and the index in the low byte.
    #[inline(always)]
    fn spread(handle: usize) -> usize {
        (handle >> 26) * 0x50 + (handle & 0xff)
    }
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Status {
    bytes_low: u32,
    bytes_high_and_cancelled: u32,
    source: c_int,
    tag: c_int,
    error: c_int,
}

impl StatusLayout for Status {
    #[inline(always)]
    fn load(&self) -> Fields {
        Fields {
            source: self.source,
            tag: self.tag,
            error: self.error,
            cancelled: (self.bytes_high_and_cancelled & 1) as c_int,
            bytes: (self.bytes_high_and_cancelled as usize >> 1) << 32 | self.bytes_low as usize,
        }
    }

    #[inline(always)]
    fn store(&mut self, Fields { source, tag, error, cancelled, bytes }: Fields) {
        let bytes_high_and_cancelled = ((bytes >> 32) as u32) << 1 | u32::from(cancelled != 0);
        *self = Self { bytes_low: bytes as u32, bytes_high_and_cancelled, source, tag, error };
    }
}

// MPICH's header declares these constants as variables.

#[unsafe(no_mangle)]
static MPI_UNWEIGHTED: usize = Mpich::UNWEIGHTED;
#[unsafe(no_mangle)]
static MPI_WEIGHTS_EMPTY: usize = Mpich::WEIGHTS_EMPTY;
#[unsafe(no_mangle)]
static MPI_T_PVAR_ALL_HANDLES: usize = Mpich::T_PVAR_ALL_HANDLES;
