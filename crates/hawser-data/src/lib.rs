//! Datatypes, packing, reductions and access to user memory.
//!
//! Everything above this crate sees a message as a sequence of *packed* bytes: the data with no gaps, in type-map
//! order. Any range of them can be copied with no state, so transports may cut a message wherever they like.
//!
//! - [`Datatype`] is an MPI datatype. A constructor compiles it at once into `bounds` (size and extent) and a
//!   `layout` (runs, strided loops and offset lists). `array` has the subarray and darray constructors.
//! - [`UserBuf`] is a buffer, a count and a datatype. It is the only way in to user memory, and packs and unpacks.
//!   `on_gpu` and [`Pipeline`] do that for GPU memory.
//! - [`Kernel`] is a predefined reduction on one [`Primitive`], vectorised for this processor.
//! - [`Signature`] is the sequence of types in a message, for comparing with another rank's.
//! - [`external32`] is the portable representation of MPI-IO.
//! - `cache_line` and `non_temporal` are copies tuned for shared memory between cores.

mod array;
mod bounds;
mod cache_line;
mod datatype;
mod external;
mod layout;
mod non_temporal;
mod on_gpu;
mod pipeline;
mod primitive;
mod reduce;
mod signature;
mod user_buf;
mod vectors;

pub use array::{Darray, Distribution, Order, Subarray};
pub use cache_line::{LINE, claim_line, fetch_line};
pub use datatype::{Constructor, Datatype, ExtentRule, MAX_NESTING};
pub use external::{Prefix, external32};
pub use pipeline::Pipeline;
pub use primitive::Primitive;
pub use reduce::{BuiltinOp, Kernel};
pub use signature::{Number, NumberClass, Signature};
pub use user_buf::{SLICE_BYTES, Scratch, UserBuf, copy_bytes};
