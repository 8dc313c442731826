//! The ABI of Open MPI 4 and 5. Its predefined handles are the addresses of exported objects.

use std::ffi::c_int;

use hawser_sys::hardware::Part;

use super::{Abi, Library, StatusLayout};
use crate::status::Fields;

#[derive(Clone, Copy)]
pub struct OpenMpi;

impl Abi for OpenMpi {
    const LIBRARY: Library = Library { soname: c"libhawser-openmpi.so", description: "the Open MPI ABI" };
    const ABI_VERSION: (c_int, c_int) = (-1, -1);
    /// Open MPI does, and programs that were tested only there read the fields.
    const MARKS_SUCCESS: bool = true;
    /// From `OMPI_COMM_TYPE_HWTHREAD` on. A board, a host, a unit and a cluster are all a machine here.
    const OWN_SPLIT_TYPES: &[(c_int, Part)] = &[
        (1, Part::Thread),
        (2, Part::Core),
        (3, Part::L1Cache),
        (4, Part::L2Cache),
        (5, Part::L3Cache),
        (6, Part::Package),
        (7, Part::NumaNode),
        (8, Part::Machine),
        (9, Part::Machine),
        (10, Part::Machine),
        (11, Part::Machine),
    ];

    type Handle = usize;
    type Status = Fields;

    /// The smallest object has 256 bytes.
    #[inline(always)]
    fn spread(handle: usize) -> usize {
        handle >> 8
    }
}

impl StatusLayout for Fields {
    #[inline(always)]
    fn load(&self) -> Fields {
        *self
    }

    #[inline(always)]
    fn store(&mut self, fields: Fields) {
        *self = fields;
    }
}

/// A predefined object. Only its address matters, but a program that copies it expects Open MPI's size.
#[repr(C, align(8))]
pub struct Object<const BYTES: usize>(pub [u8; BYTES]);
