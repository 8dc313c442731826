//! Reduction operations, and how one is applied to packed operands.

use std::sync::Arc;

use hawser_data::{BuiltinOp, Datatype, Kernel, Scratch, UserBuf};
use hawser_proto::{Result, error};

use super::{Datatypes, OpId, Table, TypeId};

/// `inout = in op inout`, given (in, inout, count, datatype), with the data laid out as the datatype says.
/// It is never called under the engine's lock, nor on the progress thread.
pub type UserFunction = Arc<dyn Fn(*mut u8, *mut u8, usize, TypeId) + Send + Sync>;

pub struct Operations {
    ops: Table<Op>,
}

impl Default for Operations {
    fn default() -> Self {
        Self { ops: BuiltinOp::ALL.iter().copied().map(Op::Builtin).collect() }
    }
}

enum Op {
    Builtin(BuiltinOp),
    User { function: UserFunction, commutes: bool },
}

/// An operation bound to a datatype.
#[derive(Clone)]
pub(crate) enum Reducer {
    Builtin(Kernel),
    User(Arc<UserReducer>),
}

pub(crate) struct UserReducer {
    function: UserFunction,
    pub id: TypeId,
    datatype: Datatype,
}

impl UserReducer {
    /// `into = left op right`, on packed operands.
    pub fn apply(&self, left: &UserBuf, right: &UserBuf, into: &UserBuf) -> Result<()> {
        let count = into.len() / self.datatype.size();
        let origin = |packed: &UserBuf| {
            Some(packed.contiguous()?.wrapping_offset(self.datatype.dense_at()?.wrapping_neg()))
        };
        let spare_left = origin(left).is_none().then(|| self.spread(left, count)).transpose()?;
        let input = spare_left
            .as_ref()
            .map(|(_, origin, _)| *origin)
            .or(origin(left))
            .expect("one of the two is set");
        match origin(into)
            .filter(|_| into.contiguous() != left.contiguous() || into.contiguous() == right.contiguous())
        {
            Some(inout) => {
                if into.contiguous() != right.contiguous() {
                    into.copy_from(right);
                }
                (self.function)(input, inout, count, self.id);
            }
            None => {
                let (_memory, inout, result) = self.spread(right, count)?;
                (self.function)(input, inout, count, self.id);
                into.copy_from(&result);
            }
        }
        Ok(())
    }

    /// A copy of `packed` in the datatype's own layout: its memory, its origin and a buffer on it.
    fn spread(&self, packed: &UserBuf, count: usize) -> Result<(Scratch, *mut u8, UserBuf)> {
        let datatype = &self.datatype;
        let reach = datatype.extent().saturating_mul(count as isize - 1);
        // User functions assign whole structs, padding included, so the bounds count as well as the data.
        let low = datatype.true_lower_bound().min(datatype.lower_bound());
        let high = (datatype.true_lower_bound() + datatype.true_extent())
            .max(datatype.lower_bound() + datatype.extent());
        let first = low.saturating_add(reach.min(0)) & !15;
        let memory = Scratch::new(high.saturating_add(reach.max(0)).abs_diff(first))?;
        let origin = memory.as_ptr().wrapping_offset(first.wrapping_neg());
        // SAFETY: the memory spans every instance, and is returned with the buffer.
        let spread = unsafe { UserBuf::new(origin, count, datatype) }?;
        spread.copy_from(packed);
        Ok((memory, origin, spread))
    }
}

impl Operations {
    #[inline(always)]
    fn op(&self, id: OpId) -> Result<&Op> {
        self.ops.get(id.0).ok_or_else(move || error!(Op, "operation {} was freed or never made", id.0))
    }

    pub fn add(&mut self, function: UserFunction, commutes: bool) -> OpId {
        OpId(self.ops.insert(Op::User { function, commutes }))
    }

    pub fn free(&mut self, id: OpId) -> Result<()> {
        if let Op::Builtin(op) = self.op(id)? {
            return Err(error!(Op, "{} is predefined and cannot be freed", op.name()));
        }
        self.ops.remove(id.0);
        Ok(())
    }

    #[inline]
    pub fn commutes(&self, id: OpId) -> Result<bool> {
        Ok(match self.op(id)? {
            Op::Builtin(op) => !matches!(op, BuiltinOp::Replace | BuiltinOp::NoOp),
            Op::User { commutes, .. } => *commutes,
        })
    }

    #[inline]
    pub(crate) fn reducer(&self, op: OpId, types: &Datatypes, id: TypeId) -> Result<Reducer> {
        let datatype = types.committed(id)?;
        Ok(match self.op(op)? {
            Op::Builtin(op) => Reducer::Builtin(Kernel::select(*op, datatype)?),
            Op::User { function, .. } => Reducer::User(Arc::new(UserReducer {
                function: function.clone(),
                id,
                datatype: datatype.clone(),
            })),
        })
    }
}
