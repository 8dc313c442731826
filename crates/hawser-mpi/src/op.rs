//! The operations of reductions: predefined ones for numbers, and functions for any type.
//!
//! ```
//! use hawser_mpi::op::{self, Max};
//!
//! #[derive(Clone, Copy, hawser_mpi::Plain)]
//! struct Best {
//!     cost: f64,
//!     rank: usize,
//! }
//!
//! hawser_mpi::run(|world| {
//!     assert_eq!(world.all_reduce_one(world.rank(), Max)?, world.size() - 1);
//!
//!     let cheaper = op::ordered(|a: Best, b: Best| if b.cost < a.cost { b } else { a });
//!     let best = world.all_reduce_one(Best { cost: 1.0, rank: world.rank() }, cheaper)?;
//!     assert_eq!(best.rank, 0);
//!     hawser_mpi::Result::Ok(())
//! })
//! .unwrap();
//! ```

use std::sync::Arc;

use hawser_core::runtime::Mpi;
use hawser_core::{OpId, TypeId};
use hawser_data::BuiltinOp;

use crate::{Integer, Number, Plain, Result};

mod sealed {
    use super::{BuiltinOp, Mpi, OpId, Result};

    pub trait Reduces<T> {
        const PREDEFINED: Option<BuiltinOp> = None;

        /// The operation lasts as long as what `start` starts with it.
        fn with_id<R>(self, mpi: &mut Mpi, start: impl FnOnce(&mut Mpi, OpId) -> Result<R>) -> Result<R>;
    }

    pub trait Updates<T> {
        const BUILTIN: BuiltinOp;
    }
}
pub(crate) use sealed::{Reduces, Updates};

/// An operation that a collective can reduce values of `T` with.
pub trait Op<T>: Reduces<T> {}
impl<T, O: Reduces<T>> Op<T> for O {}

/// An operation that can update values of `T` in a window: a predefined one.
pub trait WindowOp<T>: Updates<T> {}
impl<T, O: Updates<T>> WindowOp<T> for O {}

macro_rules! predefined {
    ($($(#[$doc:meta])+ $name:ident = $builtin:ident for $bound:ident,)+) => {$(
        $(#[$doc])+
        #[derive(Clone, Copy, Debug)]
        pub struct $name;

        impl<T: $bound> Updates<T> for $name {
            const BUILTIN: BuiltinOp = BuiltinOp::$builtin;
        }

        impl<T: $bound> Reduces<T> for $name {
            const PREDEFINED: Option<BuiltinOp> = Some(BuiltinOp::$builtin);

            #[inline(always)]
            fn with_id<R>(self, mpi: &mut Mpi, start: impl FnOnce(&mut Mpi, OpId) -> Result<R>) -> Result<R> {
                start(mpi, OpId::of(BuiltinOp::$builtin))
            }
        }
    )+};
}

predefined! {
    /// Integers wrap around.
    Sum = Sum for Number,
    /// Integers wrap around.
    Product = Prod for Number,
    /// The least.
    Min = Min for Number,
    /// The greatest.
    Max = Max for Number,
    /// `&`
    BitAnd = Band for Integer,
    /// `|`
    BitOr = Bor for Integer,
    /// `^`
    BitXor = Bxor for Integer,
}

/// In a window, an atomic store.
#[derive(Clone, Copy, Debug)]
pub struct Replace;

impl<T: Number> Updates<T> for Replace {
    const BUILTIN: BuiltinOp = BuiltinOp::Replace;
}

/// A function of the program's as an operation. It must be associative, and a panic in it ends the job.
///
/// Any thread that is in an MPI call may run it, and the engine drops it while locked: hence `'static` and `Copy`.
#[derive(Clone, Copy)]
pub struct Function<F> {
    function: F,
    commutes: bool,
}

/// Reduces in the order of the ranks: `function` gets the lower ranks' value first.
pub fn ordered<T, F: Fn(T, T) -> T + Copy + Send + Sync + 'static>(function: F) -> Function<F> {
    Function { function, commutes: false }
}

/// Reduces in any order, which allows faster algorithms.
pub fn commutative<T, F: Fn(T, T) -> T + Copy + Send + Sync + 'static>(function: F) -> Function<F> {
    Function { function, commutes: true }
}

impl<T: Plain, F: Fn(T, T) -> T + Copy + Send + Sync + 'static> Reduces<T> for Function<F> {
    fn with_id<R>(self, mpi: &mut Mpi, start: impl FnOnce(&mut Mpi, OpId) -> Result<R>) -> Result<R> {
        let Self { function, commutes } = self;
        let apply = move |left: *mut u8, right: *mut u8, count: usize, _: TypeId| {
            for index in 0..count {
                // SAFETY: the engine passes two arrays of `count` items, at any alignment.
                unsafe {
                    let (left, right) = (left.cast::<T>().add(index), right.cast::<T>().add(index));
                    right.write_unaligned(function(left.read_unaligned(), right.read_unaligned()));
                }
            }
        };
        let id = mpi.ops.add(Arc::new(apply), commutes);
        let outcome = start(mpi, id);
        mpi.ops.free(id).expect("it has just been made");
        outcome
    }
}
