//! The types that a buffer can hold, and how the engine is told about them.

use std::any;
use std::ptr::NonNull;
use std::sync::Mutex;

use hawser_core::{Engine, Items, TypeId};
use hawser_data::{Constructor, Datatype, Primitive, UserBuf};
use hawser_proto::error;
use rustc_hash::{FxBuildHasher, FxHashMap};

use crate::Result;

/// A type that can be sent, and received into: a number, an array, or a struct of such.
///
/// ```
/// use hawser_mpi::Plain;
///
/// #[derive(Clone, Copy, Plain)]
/// struct Particle {
///     kind: u8,
///     position: [f64; 3],
/// }
/// ```
///
/// A message or a file holds the fields in the order of their declaration, without padding. No `repr` is needed.
///
/// Any bits may arrive, so `bool`, `char`, enums and references are not `Plain`:
///
/// ```compile_fail,E0277
/// #[derive(Clone, Copy, hawser_mpi::Plain)]
/// struct Cell {
///     is_alive: bool,
/// }
/// ```
///
/// ```compile_fail
/// #[derive(Clone, Copy, hawser_mpi::Plain)]
/// enum Cell {
///     Alive,
///     Dead,
/// }
/// ```
///
/// # Safety
/// `LAYOUT` lists every byte of the type that is not padding, and no other. Any bits in those are a valid value.
pub unsafe trait Plain: Copy + Send + Sync + 'static {
    /// Where its data lies.
    const LAYOUT: &'static Layout;
}

/// The shape of a [`Plain`] type. It is a constant, so describing a buffer runs none of the program's code.
pub struct Layout {
    parts: Parts,
    memory_bytes: usize,
    packed_bytes: usize,
    /// Its memory is just what a message holds.
    is_dense: bool,
}

enum Parts {
    One(Primitive),
    Array(usize, &'static Layout),
    Fields(&'static [(usize, &'static Layout)]),
}

impl Layout {
    /// That of a struct with these offsets and types of fields. The derive calls this.
    pub const fn of_struct<T>(fields: &'static [(usize, &'static Layout)]) -> Self {
        let (mut index, mut packed_bytes, mut is_dense) = (0, 0, true);
        while index < fields.len() {
            let (offset, field) = fields[index];
            is_dense &= field.is_dense && offset == packed_bytes;
            packed_bytes += field.packed_bytes;
            index += 1;
        }
        is_dense &= packed_bytes == size_of::<T>();
        Self { parts: Parts::Fields(fields), memory_bytes: size_of::<T>(), packed_bytes, is_dense }
    }

    fn datatype(&self) -> Result<Datatype> {
        let inner = Datatype::new(match self.parts {
            Parts::One(primitive) => return Ok(primitive.into()),
            Parts::Array(count, item) => Constructor::Contiguous { count, inner: item.datatype()? },
            Parts::Fields(fields) => Constructor::Struct {
                lengths: vec![1; fields.len()],
                displacements: fields.iter().map(|(offset, _)| *offset as isize).collect(),
                types: fields.iter().map(|(_, field)| field.datatype()).collect::<Result<_>>()?,
            },
        })?;
        Datatype::new(Constructor::Resized { lower_bound: 0, extent: self.memory_bytes as isize, inner })
    }
}

mod sealed {
    pub trait Sealed {}
}

/// A type that [`Sum`](crate::op::Sum) and its like apply to. An array is reduced item by item.
pub trait Number: Plain + sealed::Sealed {}

/// A type that bitwise reductions and compare-and-swap apply to.
pub trait Integer: Number {}

macro_rules! numbers {
    ($($type:ty: $primitive:ident $($integer:ident)?,)+) => {$(
        // SAFETY: a number has no padding and takes any bits, and the sizes are checked.
        unsafe impl Plain for $type {
            const LAYOUT: &'static Layout = &{
                let bytes = Primitive::$primitive.size();
                assert!(bytes == size_of::<Self>());
                let parts = Parts::One(Primitive::$primitive);
                Layout { parts, memory_bytes: bytes, packed_bytes: bytes, is_dense: true }
            };
        }
        impl sealed::Sealed for $type {}
        impl Number for $type {}
        $(impl $integer for $type {})?
    )+};
}

numbers! {
    i8: Int8 Integer,
    i16: Int16 Integer,
    i32: Int32 Integer,
    i64: Int64 Integer,
    isize: Int64 Integer,
    u8: Uint8 Integer,
    u16: Uint16 Integer,
    u32: Uint32 Integer,
    u64: Uint64 Integer,
    usize: Uint64 Integer,
    f32: Float,
    f64: Double,
}

// SAFETY: an array is its items, one after the other.
unsafe impl<T: Plain, const N: usize> Plain for [T; N] {
    const LAYOUT: &'static Layout = &Layout {
        parts: Parts::Array(N, T::LAYOUT),
        memory_bytes: size_of::<Self>(),
        packed_bytes: N * T::LAYOUT.packed_bytes,
        is_dense: T::LAYOUT.is_dense,
    };
}
impl<T: Number, const N: usize> sealed::Sealed for [T; N] {}
impl<T: Number, const N: usize> Number for [T; N] {}

/// What one item takes in a message or a file.
#[inline(always)]
pub(crate) const fn packed_bytes<T: Plain>() -> usize {
    const { assert!(T::LAYOUT.packed_bytes > 0, "a buffer's items must hold some data") };
    T::LAYOUT.packed_bytes
}

/// How many items `bytes` of a message or a file are.
#[inline(always)]
pub(crate) fn count_in<T: Plain>(bytes: usize) -> Result<usize> {
    let (name, each) = (any::type_name::<T>, packed_bytes::<T>());
    if !bytes.is_multiple_of(each) {
        return Err(error!(
            Type,
            "{bytes} bytes came, which is no whole number of {} of {each} bytes",
            name()
        ));
    }
    Ok(bytes / each)
}

pub(crate) fn zeroed<T: Plain>() -> T {
    // SAFETY: any bits are a valid value.
    unsafe { std::mem::zeroed() }
}

/// The engine's datatype for `T`, which is made on first use.
#[inline(always)]
pub(crate) fn type_id<T: Plain>(engine: &mut Engine) -> Result<TypeId> {
    match T::LAYOUT.parts {
        Parts::One(primitive) => Ok(TypeId::of(primitive)),
        _ => derived_id(engine, any::TypeId::of::<T>(), T::LAYOUT),
    }
}

fn derived_id(engine: &mut Engine, key: any::TypeId, layout: &Layout) -> Result<TypeId> {
    static KNOWN: Mutex<FxHashMap<any::TypeId, TypeId>> = Mutex::new(FxHashMap::with_hasher(FxBuildHasher));
    let mut known = KNOWN.lock().expect("a panic in a call ends the job");
    if let Some(&id) = known.get(&key) {
        return Ok(id);
    }
    let id = engine.types.add(layout.datatype()?);
    engine.types.commit(id)?;
    known.insert(key, id);
    Ok(id)
}

/// Lets the engine use a slice.
///
/// # Safety
/// Until the engine is done with the result, the slice stays borrowed: exclusively, if it is written to.
#[inline(always)]
pub(crate) unsafe fn lend<T: Plain>(engine: &mut Engine, items: impl Into<NonNull<[T]>>) -> Result<UserBuf> {
    let items = items.into();
    let (address, count) = (items.as_ptr().cast(), items.len());
    if T::LAYOUT.is_dense {
        // SAFETY: the caller's promise, and these are the slice's bytes.
        return Ok(unsafe { UserBuf::from_raw(address, count * packed_bytes::<T>()) });
    }
    let id = type_id::<T>(engine)?;
    // SAFETY: the caller's promise. The datatype stays within each item, and keeps off its padding.
    unsafe { engine.types.buffer(address, count, id) }
}

/// For the fast paths, if the items have no padding. Only a number keeps its type; the rest become bytes.
///
/// # Safety
/// As for [`lend`].
#[inline(always)]
pub(crate) unsafe fn dense<T: Plain>(items: impl Into<NonNull<[T]>>) -> Option<Items> {
    let items = items.into();
    let (primitive, count) = match T::LAYOUT.parts {
        Parts::One(primitive) => (primitive, items.len()),
        _ => T::LAYOUT.is_dense.then_some((Primitive::Byte, items.len() * packed_bytes::<T>()))?,
    };
    // SAFETY: the caller's promise, and these are the slice's bytes.
    unsafe { Items::new(items.as_ptr().cast(), count.try_into().ok()?, TypeId::of(primitive)) }
}

/// The same, for calls that compute with the items.
///
/// # Safety
/// As for [`lend`].
#[inline(always)]
pub(crate) unsafe fn numbers<T: Plain>(items: impl Into<NonNull<[T]>>) -> Option<Items> {
    // SAFETY: the caller's promise.
    unsafe { dense(items) }.filter(|_| matches!(T::LAYOUT.parts, Parts::One(_)))
}
