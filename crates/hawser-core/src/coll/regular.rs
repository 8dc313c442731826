//! *Regular* calls, which have two buffers at most and no counts that differ. Their plans are cached.

use hawser_data::UserBuf;

use super::tag::Kind;
use super::{Collective, Reduction};
use crate::objects::{OpId, TypeId};

/// A buffer as far as the choice of a plan goes.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Region {
    /// `None` unless it is in one piece of host memory.
    pub start: Option<*mut u8>,
    pub bytes: usize,
}

impl Region {
    #[inline(always)]
    fn of(buffer: &UserBuf) -> Self {
        Self { start: buffer.contiguous(), bytes: buffer.len() }
    }
}

/// It is all scalars, so that a fast path keeps it in registers.
#[derive(Clone, Copy)]
pub struct Regular {
    pub(super) kind: Kind,
    /// The buffer with a block for each rank, or else the one that is received into.
    pub(super) main: Region,
    /// The other, unless the call is in place or has none.
    pub(super) own: Option<Region>,
    pub(super) root: i32,
    pub(super) reduction: Option<(OpId, TypeId)>,
}

impl Regular {
    #[inline(always)]
    pub fn barrier() -> Self {
        Self { kind: Kind::Barrier, ..Self::broadcast(&UserBuf::EMPTY, 0) }
    }

    #[inline(always)]
    pub fn broadcast(data: &UserBuf, root: i32) -> Self {
        Self { kind: Kind::Bcast, main: Region::of(data), own: None, root, reduction: None }
    }

    #[inline(always)]
    pub fn allreduce(send: &UserBuf, receive: &UserBuf, op: OpId, datatype: TypeId) -> Self {
        let (main, own, reduction) = (Region::of(receive), Region::of(send), Some((op, datatype)));
        Self { kind: Kind::Allreduce, main, own: (!is_aliased(own, main)).then_some(own), root: 0, reduction }
    }

    #[inline(always)]
    fn has_predefined_operands(self) -> bool {
        self.reduction.is_none_or(|(op, datatype)| predefined_operands(op, datatype).is_some())
    }

    /// Where the two buffers start, if a cached plan needs to know nothing else of the call.
    #[inline(always)]
    pub(super) fn plain_starts(self) -> Option<[*mut u8; 2]> {
        self.has_predefined_operands().then_some([self.main.start?, self.own.unwrap_or(self.main).start?])
    }
}

/// Both ids in one word, if they can never come to mean anything else.
#[inline(always)]
pub(super) fn predefined_operands(op: OpId, datatype: TypeId) -> Option<u64> {
    op.builtin().and(datatype.primitive()).map(|_| u64::from(op.0) << 32 | u64::from(datatype.0))
}

#[inline(always)]
pub(super) fn are_even(counts: &[usize]) -> bool {
    counts.iter().all(|count| *count == counts[0])
}

/// Programs pass one buffer as both operands of a reduction, against the standard; that is the in-place form.
#[inline(always)]
fn is_aliased(send: Region, receive: Region) -> bool {
    send.start.is_some() && send == receive
}

impl Reduction {
    /// `None` if it is in place.
    pub(super) fn input(&self) -> Option<&UserBuf> {
        self.send.as_ref().filter(|send| !is_aliased(Region::of(send), Region::of(&self.receive)))
    }
}

impl Collective {
    /// The main buffer and the rank's own, in the order in which planning numbers them; the root; and the reduction.
    #[inline(always)]
    pub(super) fn regular_parts(&self) -> Option<(&UserBuf, Option<&UserBuf>, i32, Option<&Reduction>)> {
        const NOTHING: &UserBuf = &UserBuf::EMPTY;
        Some(match self {
            Self::Barrier => (NOTHING, None, 0, None),
            Self::Broadcast { data, root } => (data, None, *root, None),
            Self::Gather { send: own, receive: all, root }
            | Self::Scatter { send: all, receive: own, root } => (all, own.as_ref(), *root, None),
            Self::Allgather { send, receive } | Self::Alltoall { send, receive } => {
                (receive, send.as_ref(), 0, None)
            }
            // Only the root may be in place, so here the two forms must not share a key.
            Self::Reduce { reduction, .. } if reduction.send.is_some() && reduction.input().is_none() => {
                return None;
            }
            Self::Reduce { reduction, root } => {
                (&reduction.receive, reduction.input(), *root, Some(reduction))
            }
            Self::Allreduce(reduction) | Self::Scan(reduction) | Self::Exscan(reduction) => {
                (&reduction.receive, reduction.input(), 0, Some(reduction))
            }
            Self::ReduceScatter { reduction, counts } if are_even(counts) => {
                (&reduction.receive, reduction.input(), 0, Some(reduction))
            }
            _ => return None,
        })
    }

    #[inline(always)]
    pub(crate) fn regular(&self) -> Option<Regular> {
        let (main, own, root, reduction) = self.regular_parts()?;
        let reduction = reduction.map(|reduction| (reduction.op, reduction.datatype));
        Some(Regular { kind: self.kind(), main: Region::of(main), own: own.map(Region::of), root, reduction })
    }

    /// Whether it has no data at any rank, as far as a valid call tells.
    pub(super) fn is_empty(&self) -> bool {
        let buffers = match self {
            Self::Barrier => None,
            Self::Reduce { reduction, .. } | Self::ReduceScatter { reduction, .. } => {
                Some((&reduction.receive, reduction.send.as_ref()))
            }
            _ => self.regular_parts().map(|(main, own, ..)| (main, own)),
        };
        buffers.is_some_and(|(main, own)| main.is_empty() && own.is_none_or(UserBuf::is_empty))
    }
}
