//! The predefined reductions, on packed bytes at any alignment.

use hawser_proto::{Result, error};

use crate::datatype::Datatype;
use crate::primitive::{Kind, Primitive, Scalar};
use crate::user_buf::UserBuf;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(u8)]
pub enum BuiltinOp {
    Sum,
    Prod,
    Min,
    Max,
    Land,
    Lor,
    Lxor,
    Band,
    Bor,
    Bxor,
    MinLoc,
    MaxLoc,
    /// For one-sided calls only.
    Replace,
    /// For one-sided calls only.
    NoOp,
}

impl BuiltinOp {
    /// In the order of their discriminants.
    pub const ALL: &[BuiltinOp] = {
        use BuiltinOp::*;
        &[Sum, Prod, Min, Max, Land, Lor, Lxor, Band, Bor, Bxor, MinLoc, MaxLoc, Replace, NoOp]
    };

    pub fn name(self) -> String {
        match self {
            Self::NoOp => "MPI_NO_OP".into(),
            other => format!("MPI_{other:?}").to_uppercase(),
        }
    }
}

/// `out[i] = left[i] op right[i]` over some bytes. `out` may be exactly `left` or `right`.
type Function = unsafe extern "C" fn(left: *const u8, right: *const u8, out: *mut u8, bytes: usize);

/// One reduction on one type.
#[derive(Clone, Copy, Debug)]
pub struct Kernel {
    function: Function,
    unit: usize,
}

impl Kernel {
    /// Like the peers, this allows a derived type whose data is all of one predefined type.
    #[inline]
    pub fn select(op: BuiltinOp, datatype: &Datatype) -> Result<Self> {
        Self::of(op, datatype.sole_primitive().ok_or_else(|| undefined(op, None))?)
    }

    #[inline]
    pub fn of(op: BuiltinOp, primitive: Primitive) -> Result<Self> {
        let function = function(op, primitive.kind()).ok_or_else(|| undefined(op, Some(primitive)))?;
        Ok(Self { function, unit: primitive.size() })
    }

    /// The size of one operand: data may be split at multiples of it.
    #[inline]
    pub fn unit(&self) -> usize {
        self.unit
    }

    /// `out = left op right`, on contiguous buffers of one length. `out` may be either of the others.
    #[inline]
    pub fn apply(&self, left: &UserBuf, right: &UserBuf, out: &UserBuf) {
        let start = |buffer: &UserBuf| {
            buffer
                .contiguous()
                .filter(|_| buffer.len() == out.len())
                .expect("operands are packed and equally long")
        };
        // SAFETY: three buffers that were vouched for, each of this length.
        unsafe { (self.function)(start(left), start(right), start(out), out.len()) }
    }
}

#[cold]
fn undefined(op: BuiltinOp, sole: Option<Primitive>) -> hawser_proto::Error {
    let operand = sole.map_or("a datatype that mixes predefined types", |sole| sole.name());
    error!(Op, "{} is not defined for {operand}", op.name())
}

/// Loads a block of both operands before it stores any, so the compiler can use vectors although `out`
/// may be one of them.
///
/// # Safety
/// All three pointers are valid for `bytes`.
#[inline(always)]
unsafe fn combine<T: Copy>(
    left: *const u8,
    right: *const u8,
    out: *mut u8,
    bytes: usize,
    op: impl Fn(T, T) -> T,
) {
    const BLOCK: usize = 16;
    let (left, right, out) = (left.cast::<T>(), right.cast::<T>(), out.cast::<T>());
    let count = bytes / size_of::<T>();
    let in_blocks = count - count % BLOCK;
    // SAFETY: every index is below `count`, and no access assumes alignment.
    unsafe {
        for i in (0..in_blocks).step_by(BLOCK) {
            let mut block = left.add(i).cast::<[T; BLOCK]>().read_unaligned();
            let other = right.add(i).cast::<[T; BLOCK]>().read_unaligned();
            for k in 0..BLOCK {
                block[k] = op(block[k], other[k]);
            }
            out.add(i).cast::<[T; BLOCK]>().write_unaligned(block);
        }
        for i in in_blocks..count {
            out.add(i).write_unaligned(op(left.add(i).read_unaligned(), right.add(i).read_unaligned()));
        }
    }
}

macro_rules! kernel {
    ($type:ty, $op:expr) => {{
        unsafe extern "C" fn run(left: *const u8, right: *const u8, out: *mut u8, bytes: usize) {
            // SAFETY: `Kernel::apply` passes three buffers of this length.
            unsafe { combine::<$type>(left, right, out, bytes, $op) }
        }
        Some(run as Function)
    }};
}

macro_rules! integer {
    ($type:ty, $op:expr) => {
        match $op {
            Sum => kernel!($type, <$type>::wrapping_add),
            Prod => kernel!($type, <$type>::wrapping_mul),
            Min => kernel!($type, <$type>::min),
            Max => kernel!($type, <$type>::max),
            Land => kernel!($type, |a, b| ((a != 0) & (b != 0)).into()),
            Lor => kernel!($type, |a, b| ((a != 0) | (b != 0)).into()),
            Lxor => kernel!($type, |a, b| ((a != 0) ^ (b != 0)).into()),
            Band => kernel!($type, |a, b| a & b),
            Bor => kernel!($type, |a, b| a | b),
            Bxor => kernel!($type, |a, b| a ^ b),
            _ => None,
        }
    };
}

macro_rules! float {
    ($type:ty, $op:expr) => {
        match $op {
            Sum => kernel!($type, |a, b| a + b),
            Prod => kernel!($type, |a, b| a * b),
            Min => kernel!($type, |a, b| if a < b { a } else { b }),
            Max => kernel!($type, |a, b| if a > b { a } else { b }),
            _ => None,
        }
    };
}

macro_rules! complex {
    ($type:ty, $op:expr) => {
        match $op {
            Sum => float!($type, Sum),
            Prod => kernel!([$type; 2], |[a, b], [c, d]| [a * c - b * d, a * d + b * c]),
            _ => None,
        }
    };
}

#[derive(Clone, Copy)]
#[repr(C, packed)]
struct Located<V, I>(V, I);

/// A tie goes to the lower index.
fn better<V: PartialOrd + Copy, I: PartialOrd + Copy, const MAX: bool>(
    a: Located<V, I>,
    b: Located<V, I>,
) -> Located<V, I> {
    let (Located(a_value, a_index), Located(b_value, b_index)) = (a, b);
    let wins = if MAX { a_value > b_value } else { a_value < b_value };
    if wins || (a_value == b_value && a_index < b_index) { a } else { b }
}

macro_rules! located {
    ($value:ty, $index:ty, $op:expr) => {
        match $op {
            MinLoc => kernel!(Located<$value, $index>, better::<_, _, false>),
            MaxLoc => kernel!(Located<$value, $index>, better::<_, _, true>),
            _ => None,
        }
    };
}

/// Names a kernel of `long_double.c`.
macro_rules! in_c {
    ($name:ident) => {{
        unsafe extern "C" {
            fn $name(left: *const u8, right: *const u8, out: *mut u8, bytes: usize);
        }
        Some($name as Function)
    }};
}

fn function(op: BuiltinOp, kind: Kind) -> Option<Function> {
    use {BuiltinOp::*, Scalar::*};
    match (kind, op) {
        (Kind::Logical(scalar), Land | Lor | Lxor) => function(op, Kind::Integer(scalar)),
        (Kind::Integer(I8), _) => integer!(i8, op),
        (Kind::Integer(I16), _) => integer!(i16, op),
        (Kind::Integer(I32), _) => integer!(i32, op),
        (Kind::Integer(I64), _) => integer!(i64, op),
        (Kind::Integer(I128), _) => integer!(i128, op),
        (Kind::Integer(U8), _) => integer!(u8, op),
        (Kind::Integer(U16), _) => integer!(u16, op),
        (Kind::Integer(U32), _) => integer!(u32, op),
        (Kind::Integer(U64), _) => integer!(u64, op),
        (Kind::Float(F16), _) => float!(half::f16, op),
        (Kind::Float(Bf16), _) => float!(half::bf16, op),
        (Kind::Complex(F16), _) => complex!(half::f16, op),
        (Kind::Float(F32), _) => float!(f32, op),
        (Kind::Float(F64), _) => float!(f64, op),
        (Kind::Complex(F32), _) => complex!(f32, op),
        (Kind::Complex(F64), _) => complex!(f64, op),
        (Kind::Pair(I16, _), _) => located!(i16, i32, op),
        (Kind::Pair(I32, _), _) => located!(i32, i32, op),
        (Kind::Pair(I64, _), _) => located!(i64, i32, op),
        (Kind::Pair(F32, I32), _) => located!(f32, i32, op),
        (Kind::Pair(F64, I32), _) => located!(f64, i32, op),
        (Kind::Pair(F32, F32), _) => located!(f32, f32, op),
        (Kind::Pair(F64, F64), _) => located!(f64, f64, op),
        (Kind::Float(LongDouble) | Kind::Complex(LongDouble), Sum) => in_c!(hawser_long_double_sum),
        (Kind::Float(LongDouble), Prod) => in_c!(hawser_long_double_prod),
        (Kind::Float(LongDouble), Min) => in_c!(hawser_long_double_min),
        (Kind::Float(LongDouble), Max) => in_c!(hawser_long_double_max),
        (Kind::Complex(LongDouble), Prod) => in_c!(hawser_long_double_complex_prod),
        (Kind::Float(F128) | Kind::Complex(F128), Sum) => in_c!(hawser_quad_sum),
        (Kind::Float(F128), Prod) => in_c!(hawser_quad_prod),
        (Kind::Float(F128), Min) => in_c!(hawser_quad_min),
        (Kind::Float(F128), Max) => in_c!(hawser_quad_max),
        (Kind::Complex(F128), Prod) => in_c!(hawser_quad_complex_prod),
        (Kind::Pair(LongDouble, _), MinLoc) => in_c!(hawser_long_double_minloc),
        (Kind::Pair(LongDouble, _), MaxLoc) => in_c!(hawser_long_double_maxloc),
        _ => None,
    }
}
