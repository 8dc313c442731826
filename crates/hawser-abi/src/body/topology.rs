//! Cartesian topologies. The arithmetic is the engine's; this keeps each communicator's grid.

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::sync::Arc;

use hawser_core::CommId;
use hawser_core::runtime::lock;
use hawser_core::topology::{Cartesian, fill_dimensions};
use hawser_proto::{Result, error};

use crate::abi::Abi;
use crate::arg::Array;
use crate::body::comm::{adopt, comm_rank, comm_size};
use crate::body::name::Object;
use crate::registry::Global;

static GRIDS: Global<BTreeMap<u32, Arc<Cartesian>>> = Global::new(BTreeMap::new());

pub fn copy(from: CommId, to: CommId) {
    let mut grids = GRIDS.lock();
    if let Some(grid) = grids.get(&from.0).cloned() {
        grids.insert(to.0, grid);
    }
}

pub fn forget(comm: CommId) {
    GRIDS.lock().remove(&comm.0);
}

/// The grid of `comm`, and this process's rank in it.
fn find(comm: CommId) -> Result<(Arc<Cartesian>, c_int)> {
    let rank = comm_rank(comm)? as c_int;
    let grid = GRIDS.lock().get(&comm.0).cloned();
    Ok((grid.ok_or_else(|| error!(Topology, "the communicator has no Cartesian topology"))?, rank))
}

/// Ranks keep their order, which a split with equal keys does.
fn split(comm: CommId, color: Option<c_int>, grid: Cartesian) -> Result<Option<CommId>> {
    let child = lock()?.split_comm(comm, color, 0)?;
    GRIDS.lock().extend(child.map(|child| (child.0, Arc::new(grid))));
    Ok(adopt(comm, child))
}

/// A new grid on `comm`, and this process's rank in it if it has one.
fn lay_out(comm: CommId, lengths: &[c_int], periodic: &[bool]) -> Result<(Cartesian, Option<usize>)> {
    let (grid, rank) = (Cartesian::new(lengths, periodic, comm_size(comm)? as u32)?, comm_rank(comm)?);
    let inside = rank < grid.size() as usize;
    Ok((grid, inside.then_some(rank)))
}

fn fill(out: &mut [c_int], values: impl ExactSizeIterator<Item = c_int>) -> Result<()> {
    if out.len() < values.len() {
        return Err(error!(Arg, "maxdims is {}, but the grid has {} dimensions", out.len(), values.len()));
    }
    out.iter_mut().zip(values).for_each(|(out, value)| *out = value);
    Ok(())
}

pub fn dims_create(ranks: c_int, _dimensions: usize, lengths: &mut [c_int]) -> Result<()> {
    fill_dimensions(ranks, lengths)
}

pub fn cart_create(
    comm: CommId,
    _dimensions: usize,
    lengths: Vec<c_int>,
    periodic: Vec<bool>,
    _reorder: bool,
) -> Result<Option<CommId>> {
    let (grid, rank) = lay_out(comm, &lengths, &periodic)?;
    split(comm, rank.map(|_| 0), grid)
}

pub fn cart_map(
    comm: CommId,
    _dimensions: usize,
    lengths: Vec<c_int>,
    periodic: Vec<bool>,
) -> Result<Option<usize>> {
    Ok(lay_out(comm, &lengths, &periodic)?.1)
}

pub fn cart_sub(comm: CommId, keep: Array<bool>) -> Result<Option<CommId>> {
    let (grid, rank) = find(comm)?;
    let (slice, color) = grid.slice(rank, &keep.read(grid.axes().len())?)?;
    split(comm, Some(color), slice)
}

pub fn cartdim_get(comm: CommId) -> Result<usize> {
    Ok(find(comm)?.0.axes().len())
}

pub fn cart_get(
    comm: CommId,
    _room: usize,
    lengths: &mut [c_int],
    periodic: &mut [c_int],
    coordinates: &mut [c_int],
) -> Result<()> {
    let (grid, rank) = find(comm)?;
    fill(lengths, grid.axes().iter().map(|axis| axis.length as c_int))?;
    fill(periodic, grid.axes().iter().map(|axis| axis.periodic.into()))?;
    fill(coordinates, grid.coordinates(rank)?.into_iter())
}

pub fn cart_rank(comm: CommId, coordinates: Array<c_int>) -> Result<c_int> {
    let (grid, _) = find(comm)?;
    grid.rank(&coordinates.read(grid.axes().len())?)
}

pub fn cart_coords(comm: CommId, rank: c_int, _room: usize, coordinates: &mut [c_int]) -> Result<()> {
    fill(coordinates, find(comm)?.0.coordinates(rank)?.into_iter())
}

pub fn cart_shift<A: Abi>(comm: CommId, direction: c_int, distance: c_int) -> Result<(c_int, c_int)> {
    let (grid, rank) = find(comm)?;
    let towards = |sign: i64| {
        grid.neighbour(rank, direction, sign * i64::from(distance)).map(|rank| rank.unwrap_or(A::PROC_NULL))
    };
    Ok((towards(-1)?, towards(1)?))
}

pub fn topo_test<A: Abi>(comm: CommId) -> Result<Option<c_int>> {
    comm.check()?;
    Ok(GRIDS.lock().contains_key(&comm.0).then_some(A::CART))
}
