//! The standard ABI (MPI 5.0, chapter 20). Its predefined handles are small integers.

use std::ffi::c_int;

use super::{Abi, Library, StatusLayout};
use crate::status::Fields;

#[derive(Clone, Copy)]
pub struct Standard;

impl Abi for Standard {
    const LIBRARY: Library = Library { soname: c"libmpi_abi.so.1", description: "the MPI standard ABI" };
    const ABI_VERSION: (c_int, c_int) = (1, 0);
    const MARKS_SUCCESS: bool = false;

    type Handle = usize;
    type Status = Status;

    #[inline(always)]
    fn spread(handle: usize) -> usize {
        handle
    }
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Status {
    fields: Fields,
    spare: [c_int; 2],
}

impl StatusLayout for Status {
    #[inline(always)]
    fn load(&self) -> Fields {
        self.fields
    }

    #[inline(always)]
    fn store(&mut self, fields: Fields) {
        self.fields = fields;
    }
}
