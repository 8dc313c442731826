//! The ids that handles stand for, and the tables of datatypes and reduction operations.

mod datatype;
mod op;
mod table;

pub use datatype::Datatypes;
use hawser_data::{BuiltinOp, Primitive};
pub use op::{Operations, UserFunction};
pub(crate) use op::{Reducer, UserReducer};
pub(crate) use table::Table;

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
    /// Stands for every operation that finished at once. It is never freed.
    pub const COMPLETED: Self = Self(0);
}

impl MessageId {
    pub const NO_PROC: Self = Self(0);
}
