//! Groups: ordered sets of peers (standard, section 7.3).
//!
//! A *regular* group is a few [`Lattice`]s, as are the world, a host's ranks and the slices of a grid. It takes
//! constant memory, and finding a rank or a peer in it takes constant time. Any other group keeps a list.

mod lattice;
#[cfg(test)]
mod tests;

use std::sync::{Arc, OnceLock};

use hawser_proto::{Peer, Result, error};
use rustc_hash::FxHashSet;

use self::lattice::Lattice;
use crate::objects::{GroupId, Table};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Comparison {
    Identical,
    /// Two communicators with identical groups.
    Congruent,
    Similar,
    Unequal,
}

/// A group of more lattices than this is irregular.
const MAX_LATTICES: usize = 8;

/// Immutable; clones share the members.
#[derive(Clone, Debug, Default)]
pub struct Group {
    /// The ranks below `range_length` are `first + rank * stride`, modulo 2³². Mostly that is all of them.
    range_length: usize,
    first: u32,
    stride: u32,
    size: usize,
    layout: Arc<Layout>,
}

/// The members: lattices end to end, or else a list.
#[derive(Debug, Default)]
struct Layout {
    lattices: Box<[Lattice]>,
    list: Box<[Peer]>,
    /// The ranks of the list, in the order of their peers.
    by_peer: OnceLock<Box<[u32]>>,
}

impl FromIterator<Peer> for Group {
    fn from_iter<I: IntoIterator<Item = Peer>>(peers: I) -> Self {
        let list = Box::from_iter(peers);
        let (mut lattices, mut rest) = (Vec::new(), &list[..]);
        while !rest.is_empty() && lattices.len() < MAX_LATTICES {
            let lattice = Lattice::leading(rest, |peer: Peer| peer.0.into());
            rest = &rest[lattice.len()..];
            lattices.push(lattice);
        }
        if rest.is_empty() {
            return Self::regular(lattices);
        }
        let (size, layout) = (list.len(), Arc::new(Layout { list, ..Layout::default() }));
        Self { range_length: 0, first: 0, stride: 0, size, layout }
    }
}

impl Group {
    /// The first `size` peers, of which there is at least one.
    pub(crate) fn world(size: u32) -> Self {
        Self::regular(vec![Lattice::range(0, size as usize, 1)])
    }

    fn regular(lattices: Vec<Lattice>) -> Self {
        let (first, range_length, stride) = lattices.first().map_or((0, 0, 0), Lattice::first_range);
        Self {
            range_length,
            first: first as u32,
            stride: stride as u32,
            size: lattices.iter().map(Lattice::len).sum(),
            layout: Arc::new(Layout { lattices: lattices.into(), ..Layout::default() }),
        }
    }

    fn of_lattices(mut lattices: Vec<Lattice>) -> Self {
        lattices.dedup_by(|next, last| last.joined(next).map(|both| *last = both).is_some());
        if lattices.len() <= MAX_LATTICES {
            return Self::regular(lattices);
        }
        points(&lattices).map(|point| Peer(point as u32)).collect()
    }

    /// `None` if it is irregular.
    fn lattices(&self) -> Option<&[Lattice]> {
        self.layout.list.is_empty().then_some(&self.layout.lattices)
    }

    #[inline(always)]
    pub fn size(&self) -> usize {
        self.size
    }

    #[inline(always)]
    pub fn get(&self, rank: usize) -> Option<Peer> {
        if rank < self.range_length {
            return Some(Peer(self.first.wrapping_add(self.stride.wrapping_mul(rank as u32))));
        }
        std::hint::cold_path();
        if rank >= self.size {
            return None;
        }
        Some(self.layout.list.get(rank).copied().unwrap_or_else(|| self.beyond_first_range(rank)))
    }

    #[inline(never)]
    fn beyond_first_range(&self, mut rank: usize) -> Peer {
        for lattice in &self.layout.lattices {
            match rank.checked_sub(lattice.len()) {
                Some(rest) => rank = rest,
                None => return Peer(lattice.at(rank) as u32),
            }
        }
        unreachable!("the rank is in the group")
    }

    /// For a rank that is known to be in the group.
    #[inline(always)]
    pub fn at(&self, rank: usize) -> Peer {
        self.get(rank).expect("the rank is in the group")
    }

    /// For a rank that the program gave.
    #[inline(always)]
    pub fn peer(&self, rank: i32) -> Result<Peer> {
        self.get(rank as usize).ok_or_else(|| no_such_rank(rank, self.size))
    }

    pub fn peers(&self) -> impl ExactSizeIterator<Item = Peer> + Clone {
        (0..self.size).map(|rank| self.at(rank))
    }

    /// Equal for a group and its clones, and for no other that exists at the same time.
    #[inline(always)]
    pub(crate) fn identity(&self) -> usize {
        Arc::as_ptr(&self.layout).addr()
    }

    pub fn rank_of(&self, peer: Peer) -> Option<usize> {
        if self.get(peer.index()) == Some(peer) {
            return Some(peer.index());
        }
        let Layout { lattices, list, by_peer } = &*self.layout;
        let mut start = 0;
        for lattice in lattices {
            match lattice.index_of(peer.0.into()) {
                Some(index) => return Some(start + index),
                None => start += lattice.len(),
            }
        }
        let by_peer = by_peer.get_or_init(|| {
            let mut ranks = Box::from_iter(0..list.len() as u32);
            ranks.sort_unstable_by_key(|&rank| list[rank as usize]);
            ranks
        });
        let found = by_peer.binary_search_by_key(&peer, |&rank| list[rank as usize]).ok()?;
        Some(by_peer[found] as usize)
    }

    /// Whether the layouts alone show that `outer` has all the members.
    fn is_plainly_in(&self, outer: &Group) -> bool {
        let is_inside = |inner: &Lattice| {
            let fits = |outer| inner.runs_through(outer) || inner.sorted().runs_through(&outer.sorted());
            outer.layout.lattices.iter().any(fits)
        };
        self.identity() == outer.identity() || self.lattices().is_some_and(|own| own.iter().all(is_inside))
    }

    /// Whether the layouts alone show that no member is in both.
    fn is_plainly_apart_from(&self, other: &Group) -> bool {
        let both = self.lattices().zip(other.lattices());
        both.is_some_and(|(own, others)| {
            own.iter().all(|own| others.iter().all(|other| are_apart(own, other)))
        })
    }

    /// The first rank whose peer is not in `outer`.
    pub(crate) fn first_outside(&self, outer: &Group) -> Option<usize> {
        if self.is_plainly_in(outer) {
            return None;
        }
        self.peers().position(|peer| outer.rank_of(peer).is_none())
    }

    pub fn compare(&self, other: &Group) -> Comparison {
        let is_laid_out_alike = self.identity() == other.identity()
            || self.lattices().is_some_and(|own| Some(own) == other.lattices());
        if self.size != other.size {
            Comparison::Unequal
        } else if is_laid_out_alike || self.peers().eq(other.peers()) {
            Comparison::Identical
        } else if other.is_plainly_in(self) || self.first_outside(other).is_none() {
            Comparison::Similar
        } else {
            Comparison::Unequal
        }
    }

    /// The two have no member in common.
    pub(crate) fn followed_by(&self, other: &Group) -> Group {
        match self.lattices().zip(other.lattices()) {
            Some((own, others)) => Self::of_lattices([own, others].concat()),
            None => self.peers().chain(other.peers()).collect(),
        }
    }

    pub fn union(&self, other: &Group) -> Group {
        self.followed_by(&other.difference(self))
    }

    pub fn intersection(&self, other: &Group) -> Group {
        self.members(other, true)
    }

    pub fn difference(&self, other: &Group) -> Group {
        self.members(other, false)
    }

    /// The members that are, or are not, in `other` too.
    fn members(&self, other: &Group, shared: bool) -> Group {
        let all_or_none = |all| if all { self.clone() } else { Self::default() };
        if self.is_plainly_in(other) {
            all_or_none(shared)
        } else if self.is_plainly_apart_from(other) {
            all_or_none(!shared)
        } else {
            self.peers().filter(|&peer| other.rank_of(peer).is_some() == shared).collect()
        }
    }

    /// The members with these ranks, which are distinct and in the group.
    fn select(&self, ranks: &[Lattice]) -> Group {
        if let Some([own]) = self.lattices()
            && let Some(chosen) = ranks.iter().map(|ranks| own.select(ranks)).collect()
        {
            return Self::of_lattices(chosen);
        }
        points(ranks).map(|rank| self.at(rank as usize)).collect()
    }

    /// The first `count` members.
    pub fn prefix(&self, count: usize) -> Group {
        match count {
            0 => Self::default(),
            _ if count == self.size => self.clone(),
            _ => self.select(&[Lattice::range(0, count, 1)]),
        }
    }

    /// A slice of a grid, from rank `first`. Each axis is a length and a stride, and the first runs fastest.
    pub(crate) fn slice(&self, first: usize, axes: &[(usize, usize)]) -> Group {
        let repeat =
            |ranks: Lattice, &(length, stride): &(usize, usize)| ranks.repeated(length, stride as i64);
        if let Some(ranks) = axes.iter().try_fold(Lattice::point(first as i64), repeat) {
            return self.select(&[ranks]);
        }
        let ranks = axes.iter().rev().fold(vec![first], |starts, &(length, stride)| {
            starts.into_iter().flat_map(|start| (0..length).map(move |step| start + step * stride)).collect()
        });
        ranks.into_iter().map(|rank| self.at(rank)).collect()
    }

    pub fn include(&self, ranks: impl IntoIterator<Item = i32>) -> Result<Group> {
        self.checked(ranks).map(|ranks| ranks.into_iter().map(|rank| self.at(rank)).collect())
    }

    pub fn exclude(&self, ranks: impl IntoIterator<Item = i32>) -> Result<Group> {
        Ok(self.without(self.checked(ranks)?.into_iter().map(|rank| (rank as i64, rank as i64)).collect()))
    }

    /// Each range is a first rank, a last and a stride.
    pub fn include_ranges(&self, ranges: &[[i32; 3]]) -> Result<Group> {
        Ok(self.select(&self.checked_ranges(ranges)?))
    }

    pub fn exclude_ranges(&self, ranges: &[[i32; 3]]) -> Result<Group> {
        let mut spans = Vec::new();
        for range in self.checked_ranges(ranges)? {
            match range.bounds() {
                (low, high) if high - low < range.len() as i64 => spans.push((low, high)),
                _ => spans.extend(points(&[range]).map(|rank| (rank, rank))),
            }
        }
        Ok(self.without(spans))
    }

    /// Each span is a first rank and a last, and no two overlap.
    fn without(&self, mut spans: Vec<(i64, i64)>) -> Group {
        spans.sort_unstable();
        let (mut kept, mut next) = (Vec::new(), 0);
        for (low, high) in spans.into_iter().chain([(self.size as i64, self.size as i64)]) {
            kept.extend((next < low).then(|| Lattice::range(next, (low - next) as usize, 1)));
            next = high + 1;
        }
        self.select(&kept)
    }

    fn checked(&self, ranks: impl IntoIterator<Item = i32>) -> Result<Vec<usize>> {
        let mut seen = FxHashSet::default();
        let once = |rank| match seen.insert(rank) {
            true => self.peer(rank).and(Ok(rank as usize)),
            false => Err(error!(Rank, "rank {rank} is listed twice")),
        };
        ranks.into_iter().map(once).collect()
    }

    fn checked_ranges(&self, ranges: &[[i32; 3]]) -> Result<Vec<Lattice>> {
        let lattice = |range: &[i32; 3]| {
            let [first, last, stride] = range.map(i64::from);
            if stride == 0 || (first != last && (first < last) != (stride > 0)) {
                return Err(error!(
                    Arg,
                    "a stride of {stride} does not lead from rank {first} to rank {last}"
                ));
            }
            Ok(Lattice::range(first, ((last - first) / stride + 1) as usize, stride))
        };
        let ranges = ranges.iter().map(lattice).collect::<Result<Vec<_>>>()?;
        let mut bounds = Vec::from_iter(ranges.iter().map(Lattice::bounds));
        bounds.sort_unstable();
        for &(low, high) in &bounds {
            self.peer(low as i32).and(self.peer(high as i32))?;
        }
        if bounds.windows(2).any(|pair| pair[0].1 >= pair[1].0) {
            self.checked(points(&ranges).map(|rank| rank as i32))?;
        }
        Ok(ranges)
    }
}

fn points(lattices: &[Lattice]) -> impl Iterator<Item = i64> {
    lattices.iter().flat_map(|lattice| (0..lattice.len()).map(|index| lattice.at(index)))
}

fn are_apart(one: &Lattice, other: &Lattice) -> bool {
    one.bounds().1 < other.bounds().0 || other.bounds().1 < one.bounds().0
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
