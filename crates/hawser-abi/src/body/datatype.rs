//! A datatype's life and measurements, addresses, and packing.

use hawser_core::runtime::lock;
use hawser_core::{CommId, TypeId};
use hawser_data::{Datatype, Primitive, UserBuf};
use hawser_proto::{Result, error};

use crate::abi::Abi;
use crate::arg::Buffer;
use crate::body::attribute;
use crate::body::name::{self, Object};
use crate::failure::Outcome;
use crate::handle::Handle;

pub fn find(id: TypeId) -> Result<Datatype> {
    lock()?.types.get(id).cloned()
}

/// For work that is done with the engine unlocked.
pub fn user_data(buffer: Buffer, count: usize, id: TypeId) -> Result<UserBuf> {
    buffer.data(count, lock()?.types.committed(id)?)
}

pub fn type_commit<A: Abi>(handle: &mut Handle<A, TypeId>) -> Result<()> {
    lock()?.types.commit(handle.get("datatype")?)
}

pub fn type_free<A: Abi>(handle: &mut Handle<A, TypeId>) -> Outcome<()> {
    let id = handle.get("datatype")?;
    // The engine refuses to free a predefined type, which must then keep its name and attributes.
    if id.primitive().is_none() {
        attribute::delete_all::<A, _>(id)?;
        name::forget(id);
    }
    lock()?.types.free(id)?;
    handle.clear();
    Ok(())
}

pub fn type_size(id: TypeId) -> Result<usize> {
    Ok(lock()?.types.get(id)?.size())
}

pub fn type_get_extent(id: TypeId) -> Result<(isize, isize)> {
    lock()?.types.get(id).map(|datatype| (datatype.lower_bound(), datatype.extent()))
}

pub fn type_get_true_extent(id: TypeId) -> Result<(isize, isize)> {
    lock()?.types.get(id).map(|datatype| (datatype.true_lower_bound(), datatype.true_extent()))
}

pub fn type_extent(id: TypeId) -> Result<isize> {
    type_get_extent(id).map(|(_, extent)| extent)
}

pub fn type_lb(id: TypeId) -> Result<isize> {
    type_get_extent(id).map(|(lower, _)| lower)
}

pub fn type_ub(id: TypeId) -> Result<isize> {
    type_get_extent(id).map(|(lower, extent)| lower + extent)
}

pub fn get_address<A: Abi>(location: Buffer) -> Result<usize> {
    Ok(if location.is_in_place() { A::IN_PLACE } else { location.address().expose_provenance() })
}

pub fn aint_add(base: isize, displacement: isize) -> isize {
    base.wrapping_add(displacement)
}

pub fn aint_diff(first: isize, second: isize) -> isize {
    first.wrapping_sub(second)
}

/// The next `length` bytes of a buffer of packed data.
pub fn packed_part(packed: Buffer, size: usize, position: &mut usize, length: usize) -> Result<UserBuf> {
    let start = *position;
    if size.checked_sub(start).is_none_or(|room| room < length) {
        return Err(error!(
            Truncate,
            "{length} bytes at position {start} overrun the packed buffer of {size} bytes"
        ));
    }
    let part = user_data(packed, start + length, TypeId::of(Primitive::Packed))?.part(start, length);
    *position += length;
    Ok(part)
}

pub fn pack(
    buffer: Buffer,
    count: usize,
    id: TypeId,
    packed: Buffer,
    size: usize,
    position: &mut usize,
    comm: CommId,
) -> Result<()> {
    comm.check()?;
    let data = user_data(buffer, count, id)?;
    packed_part(packed, size, position, data.len())?.copy_from(&data);
    Ok(())
}

pub fn unpack(
    packed: Buffer,
    size: usize,
    position: &mut usize,
    buffer: Buffer,
    count: usize,
    id: TypeId,
    comm: CommId,
) -> Result<()> {
    comm.check()?;
    let data = user_data(buffer, count, id)?;
    data.copy_from(&packed_part(packed, size, position, data.len())?);
    Ok(())
}

pub fn pack_size(count: usize, id: TypeId, comm: CommId) -> Result<Option<isize>> {
    comm.check()?;
    Ok((count as isize).checked_mul(type_size(id)? as isize))
}
