//! Reading and setting statuses.

use std::ffi::c_int;
use std::ptr::{self, NonNull};

use hawser_core::TypeId;
use hawser_core::runtime::lock;
use hawser_proto::{Result, error};

use crate::abi::Abi;
use crate::arg::Array;
use crate::status::CStatus;

pub fn get_count<A: Abi>(status: &CStatus<A>, datatype: TypeId) -> Result<Option<usize>> {
    let (bytes, size) = (status.fields().bytes, lock()?.types.get(datatype)?.size());
    Ok(if size == 0 { Some(0) } else { bytes.is_multiple_of(size).then(|| bytes / size) })
}

pub fn get_elements<A: Abi>(status: &CStatus<A>, datatype: TypeId) -> Result<Option<usize>> {
    Ok(lock()?.types.get(datatype)?.elements_in(status.fields().bytes))
}

pub fn status_set_elements<A: Abi>(status: &mut CStatus<A>, datatype: TypeId, count: usize) -> Result<()> {
    let bytes = lock()?.types.get(datatype)?.bytes_of(count);
    let bytes = bytes.ok_or_else(|| error!(Count, "no message of this datatype has {count} elements"))?;
    status.change(|fields| fields.bytes = bytes);
    Ok(())
}

pub fn test_cancelled<A: Abi>(status: &CStatus<A>) -> Result<bool> {
    Ok(status.fields().cancelled != 0)
}

pub fn status_set_cancelled<A: Abi>(status: &mut CStatus<A>, flag: bool) -> Result<()> {
    status.change(|fields| fields.cancelled = flag.into());
    Ok(())
}

macro_rules! accessors {
    ($($field:ident $get:ident $set:ident,)+) => {$(
        pub fn $get<A: Abi>(status: &CStatus<A>) -> Result<c_int> {
            Ok(status.fields().$field)
        }

        pub fn $set<A: Abi>(status: &mut CStatus<A>, value: c_int) -> Result<()> {
            status.change(|fields| fields.$field = value);
            Ok(())
        }
    )+};
}

accessors! {
    source status_get_source status_set_source,
    tag status_get_tag status_set_tag,
    error status_get_error status_set_error,
}

/// A Fortran status has the bytes of a C one.
const fn ints_in_status<A: Abi>() -> usize {
    size_of::<CStatus<A>>() / size_of::<c_int>()
}

pub fn status_c2f<A: Abi>(status: &CStatus<A>, fortran: NonNull<c_int>) -> Result<()> {
    // SAFETY: the standard requires room for a Fortran status.
    unsafe { fortran.as_ptr().copy_from(ptr::from_ref(status).cast(), ints_in_status::<A>()) };
    Ok(())
}

pub fn status_f2c<A: Abi>(fortran: Array<c_int>, status: &mut CStatus<A>) -> Result<()> {
    let ints = fortran.read(ints_in_status::<A>())?;
    // SAFETY: the two are the same size, and any bits are a status.
    unsafe { ptr::from_mut(status).cast::<c_int>().copy_from(ints.as_ptr(), ints.len()) };
    Ok(())
}

/// The two kinds of Fortran status have the same bytes too.
pub fn status_f2f08<A: Abi>(from: Array<c_int>, to: NonNull<c_int>) -> Result<()> {
    let ints = from.read(ints_in_status::<A>())?;
    // SAFETY: the standard requires room for a Fortran status.
    unsafe { to.as_ptr().copy_from(ints.as_ptr(), ints.len()) };
    Ok(())
}
