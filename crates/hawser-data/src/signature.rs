//! Type signatures (MPI 5.0, section 3.3.1), in a form of fixed size that two ranks can compare.
//!
//! Types that are stored alike count as one, since programs mix names such as `MPI_LONG` and `MPI_INT64_T`. For the same
//! reason `MPI_BYTE` fits any type, as `MPI_PACKED` does.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::datatype::{Constructor, Datatype};
use crate::primitive::{Kind, Primitive, Scalar};

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Signature {
    pub bytes: usize,
    /// `None` if some of the data has no type.
    digest: Option<u64>,
    sole_primitive: Option<Primitive>,
}

impl Signature {
    pub fn fits(&self, other: &Self) -> bool {
        self.bytes == other.bytes && self.digest.zip(other.digest).is_none_or(|(ours, theirs)| ours == theirs)
    }
}

impl fmt::Display for Signature {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self.sole_primitive {
            _ if self.bytes == 0 => write!(out, "no data"),
            Some(primitive) => write!(out, "{} {}", self.bytes / primitive.size(), primitive.name()),
            None => write!(out, "{} bytes of mixed types", self.bytes),
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum NumberClass {
    Signed,
    Unsigned,
    Float,
}

/// How a plain number is stored.
#[derive(Clone, Copy, PartialEq)]
pub struct Number {
    pub class: NumberClass,
    pub bytes: usize,
}

impl Primitive {
    /// `None` for the types of one byte too, in which programs send anything.
    pub fn number(self) -> Option<Number> {
        let class = match self.kind() {
            // Its sign differs between processors.
            _ if self == Self::Wchar => return None,
            Kind::Float(_) => NumberClass::Float,
            Kind::Integer(Scalar::U16 | Scalar::U32 | Scalar::U64) => NumberClass::Unsigned,
            Kind::Integer(_) => NumberClass::Signed,
            _ => return None,
        };
        (self.size() > 1).then_some(Number { class, bytes: self.size() })
    }
}

/// A polynomial hash of a sequence of elements. That of two sequences in a row follows from theirs.
#[derive(Clone, Copy)]
struct Digest {
    value: u64,
    /// The base, to the power of the length.
    shift: u64,
}

impl Digest {
    const EMPTY: Self = Self { value: 0, shift: 1 };

    fn of(letter: u64) -> Self {
        Self { value: 2 * letter + 1, shift: 0x9e37_79b9_7f4a_7c15 }
    }

    fn then(self, next: Self) -> Self {
        let value = self.value.wrapping_mul(next.shift).wrapping_add(next.value);
        Self { value, shift: self.shift.wrapping_mul(next.shift) }
    }

    fn repeated(self, count: usize) -> Self {
        if count == 0 {
            return Self::EMPTY;
        }
        let pairs = self.then(self).repeated(count / 2);
        if count.is_multiple_of(2) { pairs } else { pairs.then(self) }
    }
}

fn digest_of_primitives(primitive: Primitive, bytes: usize) -> Option<Digest> {
    let number = |scalar: Scalar| Digest::of(scalar as u64);
    let (one, first_field) = match primitive.kind() {
        _ if matches!(primitive, Primitive::Byte | Primitive::Packed) => return None,
        _ if primitive == Primitive::Character => return digest_of_primitives(Primitive::Char, bytes),
        Kind::Integer(scalar) | Kind::Float(scalar) => (number(scalar), None),
        Kind::Complex(scalar) => (Digest::of(32 + scalar as u64), None),
        Kind::Logical(scalar) => (Digest::of(64 + scalar as u64), None),
        Kind::Pair(value, index) => (number(value).then(number(index)), Some(value)),
        Kind::Opaque | Kind::Marker => return None,
    };
    let whole = one.repeated(bytes / primitive.size());
    Some(match (bytes % primitive.size(), first_field) {
        (0, _) => whole,
        (rest, Some(value)) if rest == value.size() => whole.then(number(value)),
        // Part of an element is like no whole one.
        _ => whole.then(Digest::of(96)),
    })
}

impl Datatype {
    /// That of the first `bytes` of packed instances.
    pub fn signature(&self, bytes: usize) -> Signature {
        let digest = self.digest(bytes).map(|digest| digest.value);
        Signature { bytes, digest, sole_primitive: self.sole_primitive().filter(|_| self.size() > 0) }
    }

    fn digest(&self, bytes: usize) -> Option<Digest> {
        if bytes == 0 || self.size() == 0 {
            return Some(Digest::EMPTY);
        }
        if let Some(primitive) = self.sole_primitive() {
            return digest_of_primitives(primitive, bytes);
        }
        let Constructor::Struct { lengths, types, .. } = self.constructor() else {
            return self.constructor().inner_types()[0].digest(bytes);
        };
        let of_first = |mut left: usize| {
            lengths.iter().zip(types).try_fold(Digest::EMPTY, |digest, (length, member)| {
                let taken = left.min(length * member.size());
                left -= taken;
                Some(digest.then(member.digest(taken)?))
            })
        };
        let whole = of_first(if bytes < self.size() { 0 } else { self.size() })?;
        Some(whole.repeated(bytes / self.size()).then(of_first(bytes % self.size())?))
    }
}

#[cfg(test)]
mod tests {
    use super::Primitive::{Byte, Double, DoubleInt, Float, Int, Int32, TwoInt, Unsigned};
    use super::*;

    fn record(members: &[(usize, Datatype)]) -> Datatype {
        let (lengths, types) = members.iter().cloned().unzip();
        let displacements = (0..members.len() as isize).map(|index| index << 12).collect();
        Datatype::new(Constructor::Struct { lengths, displacements, types }).unwrap()
    }

    fn fit(first: impl Into<Datatype>, second: impl Into<Datatype>, bytes: usize) -> bool {
        first.into().signature(bytes).fits(&second.into().signature(bytes))
    }

    #[test]
    fn only_the_sequence_of_elements_counts() {
        let pair = record(&[(1, Double.into()), (1, Int.into())]);
        let nested = record(&[(2, pair.clone()), (0, Float.into()), (1, Double.into()), (1, Int32.into())]);
        for bytes in [0, 8, 12, 36, 44, 12 << 20] {
            assert!(
                fit(nested.clone(), pair.clone(), bytes) && fit(DoubleInt, pair.clone(), bytes),
                "{bytes}"
            );
        }
        assert!(fit(TwoInt, Int, 12) && fit(Byte, Double, 16));
    }

    #[test]
    fn other_types_and_other_orders_do_not_fit() {
        assert!(!fit(Int, Float, 4) && !fit(Int, Unsigned, 1 << 30) && !fit(Int, Double, 4));
        assert!(!fit(record(&[(1, Int.into()), (1, Double.into())]), DoubleInt, 12));
        let tail_differs = record(&[(3, Int.into()), (1, Float.into())]);
        assert!(fit(tail_differs.clone(), Int, 12) && !fit(tail_differs, Int, 16));
    }
}
