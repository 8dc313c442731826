//! *Irregular* calls, which have a list of blocks or of counts. Their plans depend on those lengths, and are cached too.

use std::slice::from_ref;

use hawser_data::UserBuf;

use super::Collective;
use super::regular::{are_even, predefined_operands};

/// The blocks of a call, in the order in which planning numbers them.
pub(super) struct Irregular<'a> {
    lists: [&'a [UserBuf]; 2],
    /// With their ranks. A call has either these or the others.
    of_neighbours: [&'a [(usize, UserBuf)]; 2],
    /// What each rank gets of a reduce-scatter.
    shares: &'a [usize],
    /// The ids of its operation and datatype, which are predefined.
    pub operands: u64,
    pub root: i32,
}

impl Collective {
    #[inline(always)]
    pub(super) fn irregular(&self) -> Option<Irregular<'_>> {
        let empty =
            Irregular { lists: [&[], &[]], of_neighbours: [&[], &[]], shares: &[], operands: 0, root: 0 };
        let (lists, root) = match self {
            Self::Gatherv { send: own, receive: all, root }
            | Self::Scatterv { send: all, receive: own, root } => ([&all[..], own.as_slice()], *root),
            Self::Allgatherv { send, receive } => ([&receive[..], send.as_slice()], 0),
            Self::Alltoallv { send, receive } => ([&receive[..], send.as_deref().unwrap_or_default()], 0),
            Self::Neighbours { send, receive } => {
                return Some(Irregular { of_neighbours: [send, receive], ..empty });
            }
            Self::ReduceScatter { reduction, counts } if !are_even(counts) => {
                let (output, input) = (&reduction.receive, reduction.input());
                output.contiguous().and(input.unwrap_or(output).contiguous())?;
                let lists = [from_ref(output), input.map(from_ref).unwrap_or_default()];
                let operands = predefined_operands(reduction.op, reduction.datatype)?;
                return Some(Irregular { lists, shares: counts, operands, ..empty });
            }
            _ => return None,
        };
        Some(Irregular { lists, root, ..empty })
    }
}

impl<'a> Irregular<'a> {
    #[inline]
    pub fn blocks(&self) -> impl Iterator<Item = &'a UserBuf> + use<'a> {
        let of_neighbours = self.of_neighbours.into_iter().flatten().map(|(_, block)| block);
        self.lists.into_iter().flatten().chain(of_neighbours)
    }

    #[inline(always)]
    pub fn block(&self, index: usize) -> &'a UserBuf {
        let ([first, second], [sent, received]) = (self.lists, self.of_neighbours);
        first
            .get(index)
            .or_else(|| second.get(index - first.len()))
            .unwrap_or_else(|| &sent.get(index).unwrap_or_else(|| &received[index - sent.len()]).1)
    }

    /// How many blocks are in the first list, and in the second.
    #[inline]
    pub fn counts(&self) -> (usize, usize) {
        [0, 1].map(|index| self.lists[index].len() + self.of_neighbours[index].len()).into()
    }

    /// Shows `visit` all else that the plan depends on, for as long as it gives true.
    #[inline(always)]
    fn visit_shape(&self, mut visit: impl FnMut(usize) -> bool) -> bool {
        self.lists.iter().all(|list| list.iter().all(|block| visit(block.len())))
            && self
                .of_neighbours
                .iter()
                .all(|list| list.iter().all(|(rank, block)| visit(*rank) && visit(block.len())))
            && self.shares.iter().all(|&count| visit(count))
    }

    #[inline(always)]
    pub fn has_shape(&self, shape: &[usize]) -> bool {
        let mut words = shape.iter();
        self.visit_shape(|word| words.next() == Some(&word))
    }

    pub fn write_shape(&self, shape: &mut Vec<usize>) {
        shape.clear();
        self.visit_shape(|word| {
            shape.push(word);
            true
        });
    }
}
