//! The objects that handles name, and their tables.

mod comm;
mod datatype;
mod group;
mod op;
mod slab;

pub use comm::Members;
pub(crate) use comm::{Comm, Context, Released};
pub(crate) use datatype::{TypeEntry, committed_in};
pub(crate) use group::no_such_rank;
pub use group::{Comparison, Group};
use hawser_data::{BuiltinOp, Primitive};
pub use op::UserFunction;
pub(crate) use op::{Op, Reducer, UserReducer};
pub(crate) use slab::Slab;

macro_rules! ids {
    ($($(#[$doc:meta])* $name:ident,)+) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub struct $name(pub u32);
    )+};
}

ids! {
    CommId,
    GroupId,
    TypeId,
    OpId,
    RequestId,
    WinId,
    /// A message that a matched probe has taken out of the queue.
    MessageId,
}

impl CommId {
    pub const WORLD: Self = Self(0);
    pub const SELF: Self = Self(1);
}

impl GroupId {
    pub const EMPTY: Self = Self(0);
}

impl TypeId {
    pub const fn of(primitive: Primitive) -> Self {
        Self(primitive as u32)
    }

    /// The type that this is, if it is predefined.
    #[inline(always)]
    pub fn primitive(self) -> Option<Primitive> {
        Primitive::ALL.get(self.0 as usize).copied()
    }
}

impl OpId {
    pub const fn of(op: BuiltinOp) -> Self {
        Self(op as u32)
    }

    /// The operation that this is, if it is predefined.
    #[inline]
    pub fn builtin(self) -> Option<BuiltinOp> {
        BuiltinOp::ALL.get(self.0 as usize).copied()
    }
}

impl RequestId {
    /// Stands for every send that finished at once. It is always complete and is never freed.
    pub const SENT: Self = Self(0);
}

impl MessageId {
    pub const NO_PROC: Self = Self(0);
}
