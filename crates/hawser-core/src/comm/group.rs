//! Groups: ordered sets of peers (standard, section 7.3).

use std::sync::{Arc, OnceLock};

use hawser_proto::{Peer, Result, error};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::objects::{GroupId, Table};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Comparison {
    Identical,
    /// Two communicators with identical groups.
    Congruent,
    Similar,
    Unequal,
}

/// Immutable; clones share the members.
#[derive(Clone, Debug, Default)]
pub struct Group {
    peers: Arc<[Peer]>,
    ranks: Arc<OnceLock<FxHashMap<Peer, usize>>>,
}

impl FromIterator<Peer> for Group {
    fn from_iter<I: IntoIterator<Item = Peer>>(peers: I) -> Self {
        Self { peers: peers.into_iter().collect(), ranks: Arc::default() }
    }
}

impl Group {
    #[inline(always)]
    pub fn size(&self) -> usize {
        self.peers.len()
    }

    #[inline(always)]
    pub fn peers(&self) -> &[Peer] {
        &self.peers
    }

    #[inline(always)]
    pub fn peer(&self, rank: i32) -> Result<Peer> {
        self.peers.get(rank as usize).copied().ok_or_else(|| no_such_rank(rank, self.size()))
    }

    pub fn rank_of(&self, peer: Peer) -> Option<usize> {
        if self.peers.get(peer.index()) == Some(&peer) {
            return Some(peer.index());
        }
        self.ranks.get_or_init(|| self.peers.iter().copied().zip(0..).collect()).get(&peer).copied()
    }

    pub fn compare(&self, other: &Group) -> Comparison {
        if self.peers == other.peers {
            Comparison::Identical
        } else if self.size() == other.size() && self.members(other, false).next().is_none() {
            Comparison::Similar
        } else {
            Comparison::Unequal
        }
    }

    pub fn union(&self, other: &Group) -> Group {
        self.peers.iter().copied().chain(other.members(self, false)).collect()
    }

    pub fn intersection(&self, other: &Group) -> Group {
        self.members(other, true).collect()
    }

    pub fn difference(&self, other: &Group) -> Group {
        self.members(other, false).collect()
    }

    pub fn include(&self, ranks: impl IntoIterator<Item = i32>) -> Result<Group> {
        let mut seen = FxHashSet::default();
        let once = |rank| {
            if seen.insert(rank) { self.peer(rank) } else { Err(error!(Rank, "rank {rank} is listed twice")) }
        };
        ranks.into_iter().map(once).collect()
    }

    pub fn exclude(&self, ranks: impl IntoIterator<Item = i32>) -> Result<Group> {
        Ok(self.difference(&self.include(ranks)?))
    }

    /// The ranks that (first, last, stride) triples stand for, to pass to `include` or `exclude`.
    pub fn ranks_in(ranges: &[[i32; 3]]) -> Result<impl Iterator<Item = i32>> {
        let leads_nowhere = |&&[first, last, stride]: &&[i32; 3]| {
            stride == 0 || (first != last && (first < last) != (stride > 0))
        };
        if let Some([first, last, stride]) = ranges.iter().find(leads_nowhere) {
            return Err(error!(Arg, "a stride of {stride} does not lead from rank {first} to rank {last}"));
        }
        Ok(ranges.iter().flat_map(|range| {
            let [first, last, stride] = range.map(i64::from);
            (0..=(last - first) / stride).map(move |step| (first + step * stride) as i32)
        }))
    }

    /// The members that are, or are not, in `other` too.
    fn members(&self, other: &Group, shared: bool) -> impl Iterator<Item = Peer> {
        self.peers.iter().copied().filter(move |&peer| other.rank_of(peer).is_some() == shared)
    }
}

#[cold]
#[inline(never)]
pub(crate) fn no_such_rank(rank: i32, size: usize) -> hawser_proto::Error {
    error!(Rank, "invalid rank {rank}: the group has {size} processes")
}

pub struct Groups {
    groups: Table<Group>,
}

impl Default for Groups {
    fn default() -> Self {
        Self { groups: Table::from_iter([Group::default()]) }
    }
}

impl Groups {
    pub fn get(&self, id: GroupId) -> Result<&Group> {
        self.groups.get(id.0).ok_or_else(|| error!(Group, "group {} was freed or never made", id.0))
    }

    pub fn add(&mut self, group: Group) -> GroupId {
        if group.size() == 0 { GroupId::EMPTY } else { GroupId(self.groups.insert(group)) }
    }

    pub fn free(&mut self, id: GroupId) -> Result<()> {
        if self.get(id)?.size() > 0 {
            self.groups.remove(id.0);
        }
        Ok(())
    }
}
