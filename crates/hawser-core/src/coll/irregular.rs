//! *Irregular* calls, which have a list of blocks. Their plans depend on the blocks' lengths alone, and are cached too.

use std::hash::Hasher;

use hawser_data::UserBuf;
use rustc_hash::FxHasher;

use super::Collective;

/// The blocks of a call, in the order in which planning numbers them.
pub(super) struct Irregular<'a> {
    lists: [&'a [UserBuf]; 2],
    /// With their ranks. A call has either these or the others.
    of_neighbours: [&'a [(usize, UserBuf)]; 2],
    pub root: i32,
}

impl Collective {
    #[inline]
    pub(super) fn irregular(&self) -> Option<Irregular<'_>> {
        let (lists, root) = match self {
            Self::Gatherv { send: own, receive: all, root }
            | Self::Scatterv { send: all, receive: own, root } => ([&all[..], own.as_slice()], *root),
            Self::Allgatherv { send, receive } => ([&receive[..], send.as_slice()], 0),
            Self::Alltoallv { send, receive } => ([&receive[..], send.as_deref().unwrap_or_default()], 0),
            Self::Neighbours { send, receive } => {
                return Some(Irregular { lists: [&[], &[]], of_neighbours: [send, receive], root: 0 });
            }
            _ => return None,
        };
        Some(Irregular { lists, of_neighbours: [&[], &[]], root })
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

    /// Replaces `shape` with all else that the plan depends on, and returns a hash of that.
    #[inline]
    pub fn describe(&self, shape: &mut Vec<usize>) -> u64 {
        shape.clear();
        self.lists.iter().for_each(|list| shape.extend(list.iter().map(UserBuf::len)));
        for list in self.of_neighbours {
            shape.extend(list.iter().flat_map(|(rank, block)| [*rank, block.len()]));
        }
        let mut hasher = FxHasher::default();
        shape.iter().for_each(|word| hasher.write_usize(*word));
        hasher.finish()
    }
}
