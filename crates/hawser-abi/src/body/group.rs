//! Groups.

use std::ffi::c_int;

use hawser_core::runtime::lock;
use hawser_core::{Comparison, Group, GroupId};
use hawser_proto::Result;

use crate::abi::Abi;
use crate::arg;
use crate::handle::Handle;

pub fn find(id: GroupId) -> Result<Group> {
    lock()?.groups.get(id).cloned()
}

fn publish(group: Group) -> Result<GroupId> {
    Ok(lock()?.groups.add(group))
}

pub fn comparison_code<A: Abi>(comparison: Comparison) -> c_int {
    match comparison {
        Comparison::Identical => A::IDENT,
        Comparison::Congruent => A::CONGRUENT,
        Comparison::Similar => A::SIMILAR,
        Comparison::Unequal => A::UNEQUAL,
    }
}

pub fn group_size(id: GroupId) -> Result<usize> {
    Ok(find(id)?.size())
}

pub fn group_rank(id: GroupId) -> Result<Option<usize>> {
    let mpi = lock()?;
    Ok(mpi.groups.get(id)?.rank_of(mpi.me()))
}

pub fn group_translate_ranks<A: Abi>(
    from: GroupId,
    _count: usize,
    ranks: Vec<c_int>,
    to: GroupId,
    out: &mut [c_int],
) -> Result<()> {
    let (from, to) = (find(from)?, find(to)?);
    for (rank, out) in ranks.into_iter().zip(out) {
        *out = if rank == A::PROC_NULL { rank } else { arg::narrow::<A, _>(to.rank_of(from.peer(rank)?)) };
    }
    Ok(())
}

pub fn group_compare<A: Abi>(first: GroupId, second: GroupId) -> Result<c_int> {
    Ok(comparison_code::<A>(find(first)?.compare(&find(second)?)))
}

pub fn group_union(first: GroupId, second: GroupId) -> Result<GroupId> {
    publish(find(first)?.union(&find(second)?))
}

pub fn group_intersection(first: GroupId, second: GroupId) -> Result<GroupId> {
    publish(find(first)?.intersection(&find(second)?))
}

pub fn group_difference(first: GroupId, second: GroupId) -> Result<GroupId> {
    publish(find(first)?.difference(&find(second)?))
}

pub fn group_incl(id: GroupId, _count: usize, ranks: Vec<c_int>) -> Result<GroupId> {
    publish(find(id)?.include(ranks)?)
}

pub fn group_excl(id: GroupId, _count: usize, ranks: Vec<c_int>) -> Result<GroupId> {
    publish(find(id)?.exclude(ranks)?)
}

pub fn group_range_incl(id: GroupId, _count: usize, ranges: Vec<[c_int; 3]>) -> Result<GroupId> {
    publish(find(id)?.include_ranges(&ranges)?)
}

pub fn group_range_excl(id: GroupId, _count: usize, ranges: Vec<[c_int; 3]>) -> Result<GroupId> {
    publish(find(id)?.exclude_ranges(&ranges)?)
}

pub fn group_free<A: Abi>(handle: &mut Handle<A, GroupId>) -> Result<()> {
    lock()?.groups.free(handle.get("group")?)?;
    handle.clear();
    Ok(())
}
