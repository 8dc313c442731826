//! The ABI of Open MPI 4 and 5. Its predefined handles are the addresses of exported objects.

use std::ffi::{c_int, c_void};
use std::ops::RangeInclusive;

use super::{Abi, Library, StatusLayout};
use crate::status::Fields;

#[derive(Clone, Copy)]
pub struct OpenMpi;

impl Abi for OpenMpi {
    const LIBRARY: Library = Library { soname: c"libhawser-openmpi.so", description: "the Open MPI ABI" };
    const ABI_VERSION: (c_int, c_int) = (-1, -1);
    const IN_PLACE: usize = 1;
    const BUFFER_AUTOMATIC: Option<usize> = None;
    const STATUS_IGNORE: usize = 0;
    /// Open MPI does, and programs that were tested only there read the fields.
    const MARKS_SUCCESS: bool = true;
    const SPLIT_TYPES: RangeInclusive<c_int> = 0..=13;
    const SPLIT_BY_HOST: Option<c_int> = Some(9);
    /// The smallest object has 256 bytes.
    const HANDLE_SHIFT: u32 = 8;

    type Status = Fields;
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

// The predefined attribute callbacks. The link script exports them under Open MPI's names.

type Address = *mut c_void;

#[unsafe(no_mangle)]
extern "C" fn hawser_openmpi_null_copy_fn(
    _: Address,
    _: c_int,
    _: Address,
    _: Address,
    _: Address,
    keep: &mut c_int,
) -> c_int {
    *keep = 0;
    0
}

#[unsafe(no_mangle)]
extern "C" fn hawser_openmpi_dup_fn(
    _: Address,
    _: c_int,
    _: Address,
    value: Address,
    copy: &mut Address,
    keep: &mut c_int,
) -> c_int {
    (*copy, *keep) = (value, 1);
    0
}

#[unsafe(no_mangle)]
extern "C" fn hawser_openmpi_null_delete_fn(_: Address, _: c_int, _: Address, _: Address) -> c_int {
    0
}
