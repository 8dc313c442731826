//! Data representations: the user's own, and packing in `external32`.

use std::ffi::{c_int, c_void};
use std::ptr::with_exposed_provenance_mut;
use std::sync::Arc;

use hawser_core::TypeId;
use hawser_core::io::{Conversion, Custom, Representation};
use hawser_data::{Primitive, UserBuf, external32};
use hawser_proto::{Result, error};

use crate::abi::Abi;
use crate::arg::{self, Buffer, Form};
use crate::body::datatype::{find, packed_part, user_data};
use crate::handle::Handle;
use crate::language::Language;
use crate::registry::Global;

type Address = *mut c_void;
type Convert<H, Count> = unsafe extern "C" fn(*mut u8, H, Count, *mut u8, i64, Address) -> c_int;
type Measure<H> = unsafe extern "C" fn(H, &mut isize, Address) -> c_int;
// An `i64` also serves where the count is a default integer, since every target is little-endian.
type FortranConvert = unsafe extern "C" fn(*mut u8, &c_int, &i64, *mut u8, &i64, &isize, &mut c_int);
type FortranMeasure = unsafe extern "C" fn(&c_int, &mut isize, &isize, &mut c_int);

static REGISTERED: Global<Vec<Representation>> = Global::new(Vec::new());

fn search(registered: &[Representation], name: &[u8]) -> Option<Representation> {
    let mut all = Representation::BUILT_IN.into_iter().chain(registered.iter().cloned());
    // The peers take the standard's names in capitals too.
    all.find(|known| match known {
        Representation::Custom(_) => known.name() == name,
        _ => known.name().eq_ignore_ascii_case(name),
    })
}

pub fn named(name: &[u8]) -> Result<Representation> {
    search(&REGISTERED.lock(), name).ok_or_else(|| {
        error!(UnsupportedDatarep, "no data representation is called \"{}\"", name.escape_ascii())
    })
}

fn check_code(code: c_int, callback: &str) -> Result<()> {
    if code == 0 {
        Ok(())
    } else {
        Err(error!(Conversion, "the representation's {callback} returned error code {code}"))
    }
}

fn conversion<A: Abi>(function: usize, state: usize, language: Language, form: Form) -> Conversion {
    Box::new(move |memory, datatype, elements, file| {
        let (handle, mut code) = (Handle::<A, TypeId>::new(datatype), 0);
        if form == Form::Small && c_int::try_from(elements).is_err() {
            return Err(error!(ValueTooLarge, "{elements} elements need MPI_Register_datarep_c"));
        }
        let [function, extra]: [Address; 2] = [function, state].map(with_exposed_provenance_mut);
        // SAFETY: the user gave this function, in this language and form, as a conversion.
        unsafe {
            use std::mem::transmute;
            if language != Language::C {
                let convert = transmute::<Address, FortranConvert>(function);
                convert(memory, &handle.to_int(), &(elements as i64), file, &0, &(state as isize), &mut code);
            } else if form == Form::Small {
                let convert = transmute::<Address, Convert<Handle<A, TypeId>, c_int>>(function);
                code = convert(memory, handle, elements as c_int, file, 0, extra);
            } else {
                let convert = transmute::<Address, Convert<Handle<A, TypeId>, i64>>(function);
                code = convert(memory, handle, elements as i64, file, 0, extra);
            }
        }
        check_code(code, "conversion function")
    })
}

fn measure<A: Abi>(function: usize, state: usize, language: Language, primitive: Primitive) -> Result<usize> {
    let (handle, mut extent, mut code) = (Handle::<A, TypeId>::new(TypeId::of(primitive)), 0, 0);
    let [function, extra]: [Address; 2] = [function, state].map(with_exposed_provenance_mut);
    // SAFETY: the user gave this function, in this language, for the extents.
    unsafe {
        use std::mem::transmute;
        if language == Language::C {
            code = transmute::<Address, Measure<Handle<A, TypeId>>>(function)(handle, &mut extent, extra);
        } else {
            transmute::<Address, FortranMeasure>(function)(
                &handle.to_int(),
                &mut extent,
                &(state as isize),
                &mut code,
            );
        }
    }
    check_code(code, "extent function")?;
    usize::try_from(extent).map_err(|_| {
        error!(Conversion, "the representation gives {} an extent of {extent}", primitive.name())
    })
}

pub fn register_datarep<A: Abi>(
    name: &[u8],
    read: Address,
    write: Address,
    extent: Address,
    extra_state: Address,
    form: Form,
) -> Result<()> {
    let language = Language::take();
    arg::pointer(extent, "dtype_file_extent_fn")?;
    if !(1..A::MAX_DATAREP_STRING as usize).contains(&name.len()) {
        return Err(error!(
            Arg,
            "datarep has {} bytes, and must have 1 to {}",
            name.len(),
            A::MAX_DATAREP_STRING - 1
        ));
    }
    let mut registered = REGISTERED.lock();
    if search(&registered, name).is_some() {
        return Err(error!(
            DupDatarep,
            "a data representation is called \"{}\" already",
            name.escape_ascii()
        ));
    }
    let [read, write, extent, state] = [read, write, extent, extra_state].map(Address::expose_provenance);
    let [read, write] = [read, write]
        .map(|function| (function != 0).then(|| conversion::<A>(function, state, language, form)));
    let size_of = Box::new(move |primitive| measure::<A>(extent, state, language, primitive));
    registered.push(Representation::Custom(Arc::new(Custom { name: name.into(), size_of, read, write })));
    Ok(())
}

pub fn pack_external_size(name: &[u8], count: usize, id: TypeId) -> Result<usize> {
    match named(name)? {
        Representation::External32 => external32::size(&find(id)?, count),
        _ => Err(error!(UnsupportedDatarep, "packing takes \"external32\", not \"{}\"", name.escape_ascii())),
    }
}

/// Gives `work` the next `bytes` of a packed buffer, and moves past them if it succeeds.
fn with_packed(
    packed: Buffer,
    size: isize,
    position: &mut isize,
    bytes: usize,
    work: impl FnOnce(&UserBuf) -> Result<()>,
) -> Result<()> {
    let mut next = arg::length(*position as i64, "position")?;
    work(&packed_part(packed, arg::length(size as i64, "the size")?, &mut next, bytes)?)?;
    *position = next as isize;
    Ok(())
}

pub fn pack_external(
    name: &[u8],
    buffer: Buffer,
    count: usize,
    id: TypeId,
    packed: Buffer,
    size: isize,
    position: &mut isize,
) -> Result<()> {
    let (data, bytes) = (user_data(buffer, count, id)?, pack_external_size(name, count, id)?);
    with_packed(packed, size, position, bytes, |stored| external32::encode(&find(id)?, &data, stored))
}

pub fn unpack_external(
    name: &[u8],
    packed: Buffer,
    size: isize,
    position: &mut isize,
    buffer: Buffer,
    count: usize,
    id: TypeId,
) -> Result<()> {
    let (data, bytes) = (user_data(buffer, count, id)?, pack_external_size(name, count, id)?);
    with_packed(packed, size, position, bytes, |stored| external32::decode(&find(id)?, &data, stored))
}
