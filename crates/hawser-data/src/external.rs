//! Data as other machines and files hold it: `external32` (standard, section 14.5.2), and the walks over a
//! type's elements that any representation needs.

use std::ops::ControlFlow;

use hawser_proto::{Result, error};

use crate::datatype::{Constructor, Datatype};
use crate::primitive::{Kind, Primitive, Scalar};
use crate::user_buf::UserBuf;

/// Elements converted at a time.
const BATCH: usize = 4096;

/// A prefix of some data that ends between two elements.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Prefix {
    pub elements: usize,
    /// Packed bytes in memory.
    pub bytes: usize,
}

impl Datatype {
    /// Shows `visit` the predefined types in `count` instances, in order, each with how often it repeats.
    fn for_each_element<B>(
        &self,
        count: usize,
        visit: &mut impl FnMut(Primitive, usize) -> ControlFlow<B>,
    ) -> ControlFlow<B> {
        match (self.sole_primitive(), self.constructor()) {
            _ if count == 0 || self.size() == 0 => ControlFlow::Continue(()),
            (Some(primitive), _) => visit(primitive, self.size() / primitive.size() * count),
            (_, Constructor::Struct { lengths, types, .. }) => (0..count).try_for_each(|_| {
                types
                    .iter()
                    .zip(lengths)
                    .try_for_each(|(member, &length)| member.for_each_element(length, visit))
            }),
            (_, other) => {
                let inner = &other.inner_types()[0];
                inner.for_each_element(self.size() / inner.size() * count, visit)
            }
        }
    }

    /// The same type in a representation whose elements have these sizes and no alignment. Distances that
    /// were given in bytes stay as they are.
    pub fn as_stored(&self, size_of: &impl Fn(Primitive) -> Result<usize>) -> Result<Self> {
        let mut constructor = match *self.constructor() {
            Constructor::Named(primitive) if primitive.size() == 0 => return Ok(self.clone()),
            Constructor::Named(primitive) | Constructor::Selected { primitive, .. } => {
                return Self::new(Constructor::Contiguous {
                    count: size_of(primitive)?,
                    inner: Primitive::Byte.into(),
                });
            }
            ref other => other.clone(),
        };
        for inner in constructor.inner_types_mut() {
            *inner = inner.as_stored(size_of)?;
        }
        Self::with_choices(constructor, false, self.extent_rule())
    }

    /// As much of `count` instances as `stored` bytes of such a representation hold.
    pub fn stored_prefix(
        &self,
        count: usize,
        mut stored: usize,
        size_of: &impl Fn(Primitive) -> Result<usize>,
    ) -> Result<Prefix> {
        let mut prefix = Prefix::default();
        let walked = self.for_each_element(count, &mut |primitive, repeats| {
            let size = match size_of(primitive) {
                Ok(size) => size,
                Err(failure) => return ControlFlow::Break(Err(failure)),
            };
            let whole = stored.checked_div(size).map_or(repeats, |whole| whole.min(repeats));
            stored -= whole * size;
            prefix =
                Prefix { elements: prefix.elements + whole, bytes: prefix.bytes + whole * primitive.size() };
            if whole < repeats { ControlFlow::Break(Ok(())) } else { ControlFlow::Continue(()) }
        });
        walked.break_value().unwrap_or(Ok(())).and(Ok(prefix))
    }
}

/// One number within an element, and the bytes that it has in `external32`.
#[derive(Clone, Copy)]
struct Field(Scalar, usize);

fn fields(primitive: Primitive) -> impl Iterator<Item = Field> + Clone {
    let whole = |scalar: Scalar| Some(Field(scalar, scalar.size()));
    let both = match (primitive, primitive.kind()) {
        (Primitive::Long, _) => [Some(Field(Scalar::I64, 4)), None],
        (Primitive::UnsignedLong, _) => [Some(Field(Scalar::U64, 4)), None],
        (Primitive::Wchar, _) => [Some(Field(Scalar::U32, 2)), None],
        (Primitive::LongInt, _) => [Some(Field(Scalar::I64, 4)), whole(Scalar::I32)],
        (_, Kind::Integer(scalar) | Kind::Float(scalar) | Kind::Logical(scalar)) => [whole(scalar), None],
        (_, Kind::Complex(scalar)) => [whole(scalar); 2],
        (_, Kind::Pair(value, index)) => [whole(value), whole(index)],
        (_, Kind::Opaque) => [whole(Scalar::U8), None],
        (_, Kind::Marker) => [None; 2],
    };
    both.into_iter().flatten()
}

/// x86 has 64 bits of significand with the leading one spelt out, where IEEE's quadruple format has 112 without.
const X87: bool = cfg!(target_arch = "x86_64");
const FRACTION: u128 = (1 << 63) - 1;
const EXPONENT: u128 = 0x7fff;

impl Field {
    /// `None` if the value does not fit.
    #[inline(always)]
    fn encode(self, value: u128) -> Option<u128> {
        match self {
            Self(Scalar::LongDouble, _) if X87 => Some((value >> 64) << 112 | (value & FRACTION) << 49),
            Self(Scalar::I64, 4) => i32::try_from(value as i64).ok().map(|_| value),
            Self(scalar, stored) => (stored == scalar.size() || value >> (8 * stored) == 0).then_some(value),
        }
    }

    #[inline(always)]
    fn decode(self, value: u128) -> u128 {
        match self {
            Self(Scalar::LongDouble, _) if X87 => {
                let rounded = if (value >> 112) & EXPONENT == EXPONENT {
                    // Not a number stays so, whichever of its bits say that.
                    value | u128::from(value << 16 != 0) << 111
                } else {
                    // To the nearest, and from a tie to the even one.
                    value + ((1 << 48) - 1) + ((value >> 49) & 1)
                };
                let head = rounded >> 112;
                head << 64 | u128::from(head & EXPONENT != 0) << 63 | (rounded >> 49) & FRACTION
            }
            Self(Scalar::I64, 4) => value as i32 as u128,
            _ => value,
        }
    }
}

/// Big-endian, with IEEE floating point and no padding. A `long` has four bytes and a wide character two.
pub mod external32 {
    use super::*;

    pub fn size_of(primitive: Primitive) -> Result<usize> {
        Ok(fields(primitive).map(|Field(_, stored)| stored).sum())
    }

    /// Bytes that `count` instances take.
    pub fn size(datatype: &Datatype, count: usize) -> Result<usize> {
        let each = datatype.as_stored(&size_of)?.size();
        each.checked_mul(count)
            .ok_or_else(|| error!(Count, "{count} items of {each} bytes do not fit in 63 bits"))
    }

    /// Converts `data`, which holds instances of `datatype`. A value that would lose bits is an error.
    pub fn encode(datatype: &Datatype, data: &UserBuf, stored: &UserBuf) -> Result<()> {
        convert::<true>(datatype, data, stored)
    }

    /// Fills `data`, which may end after any element.
    pub fn decode(datatype: &Datatype, data: &UserBuf, stored: &UserBuf) -> Result<()> {
        convert::<false>(datatype, data, stored)
    }
}

fn convert<const ENCODE: bool>(datatype: &Datatype, data: &UserBuf, stored: &UserBuf) -> Result<()> {
    let (mut here, mut there, mut packed, mut external) = (0, 0, Vec::new(), Vec::new());
    let count = data.len().div_ceil(datatype.size().max(1));
    let walked = datatype.for_each_element(count, &mut |primitive, repeats| {
        let stored_size: usize = fields(primitive).map(|Field(_, stored)| stored).sum();
        let mut left = repeats.min((data.len() - here) / primitive.size());
        while left > 0 {
            let batch = left.min(BATCH);
            packed.resize(batch * primitive.size(), 0);
            external.resize(batch * stored_size, 0);
            if ENCODE {
                data.read_at(here, &mut packed)
            } else {
                stored.read_at(there, &mut external)
            }
            let elements =
                packed.chunks_exact_mut(primitive.size()).zip(external.chunks_exact_mut(stored_size));
            for (native, stored) in elements {
                if convert_element::<ENCODE>(primitive, native, stored).is_none() {
                    let name = primitive.name();
                    return ControlFlow::Break(error!(
                        Conversion,
                        "a value of {name} does not fit in external32"
                    ));
                }
            }
            if ENCODE {
                stored.write_at(there, &external)
            } else {
                data.write_at(here, &packed)
            }
            (here, there, left) = (here + packed.len(), there + external.len(), left - batch);
        }
        ControlFlow::Continue(())
    });
    walked.break_value().map_or(Ok(()), Err)
}

/// Both targets are little-endian.
#[inline(always)]
fn convert_element<const ENCODE: bool>(
    primitive: Primitive,
    mut native: &mut [u8],
    mut stored: &mut [u8],
) -> Option<()> {
    for field in fields(primitive) {
        let (here, there) = (native.split_off_mut(..field.0.size())?, stored.split_off_mut(..field.1)?);
        let mut bytes = [0; 16];
        if ENCODE {
            bytes[..here.len()].copy_from_slice(here);
            there.copy_from_slice(&field.encode(u128::from_le_bytes(bytes))?.to_be_bytes()[16 - field.1..]);
        } else {
            bytes[16 - field.1..].copy_from_slice(there);
            here.copy_from_slice(&field.decode(u128::from_be_bytes(bytes)).to_le_bytes()[..field.0.size()]);
        }
    }
    Some(())
}
