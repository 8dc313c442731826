//! Choosing a predefined datatype by its properties. Fortran's kinds are those that its compilers agree on.

use std::ffi::c_int;

use hawser_core::TypeId;
use hawser_core::runtime::lock;
use hawser_data::{Constructor, Datatype, Primitive};
use hawser_proto::{Result, error};

use crate::abi::Abi;
use crate::arg;
use crate::body::name::Object;

/// Decimal digits, decimal exponent range, and the real and complex types that have them.
const REALS: &[(c_int, c_int, [Primitive; 2])] = &[
    (6, 37, [Primitive::Real4, Primitive::Complex8]),
    (15, 307, [Primitive::Real8, Primitive::Complex16]),
    #[cfg(target_arch = "x86_64")]
    (18, 4931, [Primitive::LongDouble, Primitive::CLongDoubleComplex]),
    (33, 4931, [Primitive::Real16, Primitive::Complex32]),
];

pub fn type_match_size<A: Abi>(class: c_int, size: c_int) -> Result<TypeId> {
    use Primitive::*;
    let classes: [(c_int, &[Primitive]); 3] = [
        (A::TYPECLASS_INTEGER, &[Integer1, Integer2, Integer4, Integer8, Integer16]),
        (A::TYPECLASS_REAL, &[Real2, Real4, Real8, Real16]),
        (A::TYPECLASS_COMPLEX, &[Complex4, Complex8, Complex16, Complex32]),
    ];
    let candidates = arg::choice(class, classes, "typeclass", "an MPI_TYPECLASS_ constant")?;
    let found = candidates.iter().find(|primitive| primitive.size() == size as usize);
    found
        .map(|&primitive| TypeId::of(primitive))
        .ok_or_else(|| error!(Arg, "no type of that class has {size} bytes"))
}

fn select(primitive: Primitive, is_complex: bool, precision: Option<c_int>, range: c_int) -> Result<TypeId> {
    let datatype = Datatype::new(Constructor::Selected { primitive, is_complex, precision, range })?;
    Ok(lock()?.types.add(datatype))
}

/// `MPI_UNDEFINED` is negative, so it asks for nothing.
fn select_real<A: Abi>(precision: c_int, range: c_int, is_complex: bool) -> Result<TypeId> {
    let found = REALS.iter().find(|&&(digits, exponents, _)| precision <= digits && range <= exponents);
    match found.filter(|_| [precision, range] != [A::UNDEFINED; 2]) {
        Some((.., types)) => select(types[usize::from(is_complex)], is_complex, Some(precision), range),
        None => Err(error!(Arg, "no floating-point type has precision {precision} and range {range}")),
    }
}

pub fn type_create_f90_real<A: Abi>(precision: c_int, range: c_int) -> Result<TypeId> {
    select_real::<A>(precision, range, false)
}

pub fn type_create_f90_complex<A: Abi>(precision: c_int, range: c_int) -> Result<TypeId> {
    select_real::<A>(precision, range, true)
}

pub fn type_create_f90_integer(range: c_int) -> Result<TypeId> {
    use Primitive::*;
    let integers = [(2, Integer1), (4, Integer2), (9, Integer4), (18, Integer8), (38, Integer16)];
    let found = integers.into_iter().find(|&(digits, _)| range <= digits);
    select(found.ok_or_else(|| error!(Arg, "no integer type has {range} digits"))?.1, false, None, range)
}

/// The standard lets a pair that has no name be `MPI_DATATYPE_NULL`.
pub fn type_get_value_index(value: TypeId, index: TypeId) -> Result<Option<TypeId>> {
    use Primitive::*;
    value.check().and(index.check())?;
    let pair = match (value.primitive(), index.primitive()) {
        (Some(Float), Some(Int)) => FloatInt,
        (Some(Double), Some(Int)) => DoubleInt,
        (Some(Long), Some(Int)) => LongInt,
        (Some(Int), Some(Int)) => TwoInt,
        (Some(Short), Some(Int)) => ShortInt,
        (Some(LongDouble), Some(Int)) => LongDoubleInt,
        (Some(Integer), Some(Integer)) => TwoInteger,
        (Some(Real), Some(Real)) => TwoReal,
        (Some(DoublePrecision), Some(DoublePrecision)) => TwoDoublePrecision,
        _ => return Ok(None),
    };
    Ok(Some(TypeId::of(pair)))
}
