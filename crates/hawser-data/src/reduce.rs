//! The predefined reductions, on packed bytes at any alignment.

use std::array::from_fn;
use std::sync::OnceLock;

use hawser_proto::{Result, error};

use crate::datatype::Datatype;
use crate::primitive::{Kind, Primitive, Scalar};
use crate::user_buf::UserBuf;
use crate::vectors::Vectors;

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
    /// Like Open MPI and MPICH, this allows a derived type whose data is all of one predefined type.
    #[inline]
    pub fn select(op: BuiltinOp, datatype: &Datatype) -> Result<Self> {
        Self::of(op, datatype.sole_primitive().ok_or_else(|| undefined(op, None))?)
    }

    #[inline]
    pub fn of(op: BuiltinOp, primitive: Primitive) -> Result<Self> {
        Self::find(op, primitive).ok_or_else(|| undefined(op, Some(primitive)))
    }

    #[inline(always)]
    pub fn find(op: BuiltinOp, primitive: Primitive) -> Option<Self> {
        type Row = ([Option<Function>; BuiltinOp::ALL.len()], usize);
        static ROWS: [OnceLock<Row>; Primitive::ALL.len()] = [const { OnceLock::new() }; _];
        let (functions, unit) = ROWS[primitive as usize].get_or_init(|| {
            (
                from_fn(|op| function(BuiltinOp::ALL[op], primitive.kind(), Vectors::widest())),
                primitive.size(),
            )
        });
        Some(Self { function: functions[op as usize]?, unit: *unit })
    }

    /// The size of one operand: data may be split at multiples of it.
    #[inline]
    pub fn unit(&self) -> usize {
        self.unit
    }

    /// `out = left op right`, on contiguous buffers of one length. `out` may be either of the others.
    #[inline(always)]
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
            // Keeps the compiler from making vectors across blocks, whose gathers are several times slower.
            std::hint::black_box(());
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

/// Given a choice of vectors, it compiles the loop once for each.
macro_rules! kernel {
    ($(#[$features:meta])? $type:ty, $op:expr) => {{
        $(#[$features])?
        unsafe extern "C" fn run(left: *const u8, right: *const u8, out: *mut u8, bytes: usize) {
            // SAFETY: `Kernel::apply` passes three buffers of this length.
            unsafe { combine::<$type>(left, right, out, bytes, $op) }
        }
        Some(run as Function)
    }};
    ($type:ty, $op:expr, $vectors:expr) => {
        match $vectors {
            Vectors::Plain => kernel!($type, $op),
            #[cfg(target_arch = "x86_64")]
            Vectors::Avx2 => kernel!(#[target_feature(enable = "avx2")] $type, $op),
            #[cfg(target_arch = "x86_64")]
            Vectors::Avx512 => kernel!(#[target_feature(enable = "avx512bw,avx512dq")] $type, $op),
        }
    };
}

macro_rules! integer {
    ($type:ty, $op:expr $(, $vectors:expr)?) => {
        match $op {
            Sum => kernel!($type, <$type>::wrapping_add $(, $vectors)?),
            Prod => kernel!($type, <$type>::wrapping_mul $(, $vectors)?),
            Min => kernel!($type, <$type>::min $(, $vectors)?),
            Max => kernel!($type, <$type>::max $(, $vectors)?),
            Land => kernel!($type, |a, b| ((a != 0) & (b != 0)).into() $(, $vectors)?),
            Lor => kernel!($type, |a, b| ((a != 0) | (b != 0)).into() $(, $vectors)?),
            Lxor => kernel!($type, |a, b| ((a != 0) ^ (b != 0)).into() $(, $vectors)?),
            Band => kernel!($type, |a, b| a & b $(, $vectors)?),
            Bor => kernel!($type, |a, b| a | b $(, $vectors)?),
            Bxor => kernel!($type, |a, b| a ^ b $(, $vectors)?),
            _ => None,
        }
    };
}

macro_rules! float {
    ($type:ty, $op:expr $(, $vectors:expr)?) => {
        match $op {
            Sum => kernel!($type, |a, b| a + b $(, $vectors)?),
            Prod => kernel!($type, |a, b| a * b $(, $vectors)?),
            Min => kernel!($type, |a, b| if a < b { a } else { b } $(, $vectors)?),
            Max => kernel!($type, |a, b| if a > b { a } else { b } $(, $vectors)?),
            _ => None,
        }
    };
}

macro_rules! complex {
    ($type:ty, $op:expr $(, $vectors:expr)?) => {
        match $op {
            Sum => float!($type, Sum $(, $vectors)?),
            Prod => kernel!([$type; 2], |[a, b], [c, d]| [a * c - b * d, a * d + b * c] $(, $vectors)?),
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

fn function(op: BuiltinOp, kind: Kind, vectors: Vectors) -> Option<Function> {
    use {BuiltinOp::*, Scalar::*};
    match (kind, op) {
        (Kind::Logical(scalar), Land | Lor | Lxor) => function(op, Kind::Integer(scalar), vectors),
        (Kind::Integer(I8), _) => integer!(i8, op, vectors),
        (Kind::Integer(I16), _) => integer!(i16, op, vectors),
        (Kind::Integer(I32), _) => integer!(i32, op, vectors),
        (Kind::Integer(I64), _) => integer!(i64, op, vectors),
        (Kind::Integer(I128), _) => integer!(i128, op),
        (Kind::Integer(U8), _) => integer!(u8, op, vectors),
        (Kind::Integer(U16), _) => integer!(u16, op, vectors),
        (Kind::Integer(U32), _) => integer!(u32, op, vectors),
        (Kind::Integer(U64), _) => integer!(u64, op, vectors),
        (Kind::Float(F16), _) => float!(half::f16, op),
        (Kind::Float(Bf16), _) => float!(half::bf16, op),
        (Kind::Complex(F16), _) => complex!(half::f16, op),
        (Kind::Float(F32), _) => float!(f32, op, vectors),
        (Kind::Float(F64), _) => float!(f64, op, vectors),
        (Kind::Complex(F32), _) => complex!(f32, op, vectors),
        (Kind::Complex(F64), _) => complex!(f64, op, vectors),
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_vector_kernel_that_this_processor_runs_gives_the_plain_kernels_bits() {
        let mut rng = fastrand::Rng::with_seed(1);
        for (&primitive, &op) in
            Primitive::ALL.iter().flat_map(|p| BuiltinOp::ALL.iter().map(move |op| (p, op)))
        {
            let (bytes, skew) = (primitive.size() * rng.usize(100..200), rng.usize(..8));
            // No byte is 0x7f or 0xff, so no number is a NaN, whose payload any operand may give.
            let [left, right] =
                [(); 2].map(|()| Vec::from_iter((0..skew + bytes).map(|_| rng.u8(..) & 0xbf)));
            let result = |vectors| {
                let mut out = vec![0; bytes];
                let function = function(op, primitive.kind(), vectors)?;
                // SAFETY: all three are that long, and the processor has these vectors.
                unsafe { function(left[skew..].as_ptr(), right[skew..].as_ptr(), out.as_mut_ptr(), bytes) };
                Some(out)
            };
            // Wider types have only one kernel, and some leave their padding unset.
            if primitive.size() < 16 || primitive.kind() == Kind::Complex(Scalar::F64) {
                #[cfg(target_arch = "x86_64")]
                assert!(
                    result(Vectors::present().min(Vectors::Avx2)) == result(Vectors::Plain),
                    "{op:?} {primitive:?}"
                );
                assert!(result(Vectors::present()) == result(Vectors::Plain), "{op:?} {primitive:?}");
            }
        }
    }
}
