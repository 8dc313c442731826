//! Datatypes, packing, reductions and access to user memory.
//!
//! Everything above this crate sees a message as a row of *packed* bytes. A [`Datatype`] says where those
//! bytes lie in memory, a [`UserBuf`] copies any range of them, and a [`Kernel`] reduces them.

mod array;
mod bounds;
mod datatype;
mod external;
mod layout;
mod line;
mod on_gpu;
mod past_cache;
mod pipeline;
mod primitive;
mod reduce;
mod user_buf;
mod vectors;

pub use array::{Darray, Distribution, Order, Subarray};
pub use datatype::{Constructor, Datatype, ExtentRule, MAX_NESTING};
pub use external::{Prefix, external32};
pub use line::{LINE, claim_line, fetch_line};
pub use pipeline::Pipeline;
pub use primitive::Primitive;
pub use reduce::{BuiltinOp, Kernel};
pub use user_buf::{Scratch, UserBuf, copy_bytes};
