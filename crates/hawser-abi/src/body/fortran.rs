//! What the library knows of Fortran's types (MPI 5.0, section 20.4).
//!
//! It was built for a compiler with the usual sizes, whose true is 1. A program may state the same once,
//! and is told if it states anything else.

use std::ffi::c_int;
use std::sync::atomic::{AtomicBool, Ordering};

use hawser_proto::{Result, error};

use crate::abi::Abi;
use crate::arg::{self, Buffer};
use crate::body::info::{Info, InfoId};

const SIZES: [(&str, usize); 4] = [("logical", 4), ("integer", 4), ("real", 4), ("double_precision", 8)];
const OPTIONAL_TYPES: &str = "logical1 logical2 logical4 logical8 logical16 integer1 integer2 integer4 integer8 \
    integer16 real2 real4 real8 real16 complex4 complex8 complex16 complex32 double_complex";

fn properties<A: Abi>() -> impl Iterator<Item = (String, String)> {
    let supported = OPTIONAL_TYPES.split(' ').map(|name| {
        let handle = format!("MPI_{}", name.to_uppercase());
        let is_supported = A::DATATYPE_HANDLES.iter().any(|row| row.name == handle && row.id.is_some());
        (format!("mpi_{name}_supported"), is_supported.to_string())
    });
    SIZES.into_iter().map(|(name, bytes)| (format!("mpi_{name}_size"), bytes.to_string())).chain(supported)
}

/// Each flag stands alone, so it needs no ordering.
fn only_once(stated: &AtomicBool) -> Result<()> {
    if stated.swap(true, Ordering::Relaxed) { Err(error!(Abi, "only the first call counts")) } else { Ok(()) }
}

/// The peers' ABIs have none: which types their headers name depends on how they were built.
pub fn abi_get_fortran_info<A: Abi>() -> Result<Option<InfoId>> {
    if A::ABI_VERSION.0 < 0 {
        return Ok(None);
    }
    let mut info = Info::default();
    for (key, value) in properties::<A>() {
        info.set(key, value);
    }
    Ok(Some(info.publish()))
}

/// A compiler may lack a type that the library has.
pub fn abi_set_fortran_info<A: Abi>(info: InfoId) -> Result<()> {
    static STATED: AtomicBool = AtomicBool::new(false);
    let stated = Info::of(Some(info))?;
    for (key, ours) in properties::<A>().filter(|(_, ours)| ours != "true") {
        if let Some(theirs) =
            stated.get(key.as_bytes()).filter(|theirs| theirs.trim_ascii() != ours.as_bytes())
        {
            return Err(error!(Abi, "{key} is {}, but Hawser's is {ours}", theirs.escape_ascii()));
        }
    }
    only_once(&STATED)
}

/// Each of the two `LOGICAL`s with its value. Every target is little-endian.
fn logicals<'a>(size: c_int, truth: Buffer, falsehood: Buffer) -> Result<[(&'a mut [u8], Vec<u8>); 2]> {
    if ![1, 2, 4, 8, 16].contains(&size) {
        return Err(error!(Arg, "logical_size is {size}, which is the size of no LOGICAL"));
    }
    let logical = |buffer: Buffer, name, value: u128| -> Result<_> {
        // SAFETY: the standard requires `size` bytes at each address.
        let bytes = unsafe { arg::slice(buffer.address(), size as usize, name)? };
        Ok((bytes, value.to_le_bytes()[..size as usize].to_vec()))
    };
    Ok([logical(truth, "logical_true", 1)?, logical(falsehood, "logical_false", 0)?])
}

pub fn abi_get_fortran_booleans(size: c_int, truth: Buffer, falsehood: Buffer) -> Result<bool> {
    for (bytes, value) in logicals(size, truth, falsehood)? {
        bytes.copy_from_slice(&value);
    }
    Ok(true)
}

pub fn abi_set_fortran_booleans(size: c_int, truth: Buffer, falsehood: Buffer) -> Result<()> {
    static STATED: AtomicBool = AtomicBool::new(false);
    if logicals(size, truth, falsehood)?.iter().any(|(bytes, value)| bytes != value) {
        return Err(error!(Abi, "Hawser's .TRUE. is 1 and its .FALSE. is 0"));
    }
    only_once(&STATED)
}
