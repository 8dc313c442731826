//! Each communicator's topology, and the procedures on Cartesian ones. The arithmetic is the engine's.

use std::ffi::c_int;
use std::sync::Arc;

use hawser_core::runtime::lock;
use hawser_core::topology::{Balance, Cartesian, Topology, fill_dimensions};
use hawser_core::{CommId, Group};
use hawser_proto::{Result, error};

use crate::abi::Abi;
use crate::arg::Array;
use crate::body::comm::{adopt, comm_rank, with_data};

pub fn of(comm: CommId) -> Result<Option<Arc<Topology>>> {
    with_data(comm, |data| data.topology.clone())
}

/// The grid of `comm`, and this process's rank in it.
fn find(comm: CommId) -> Result<(Cartesian, c_int)> {
    match of(comm)?.as_deref() {
        Some(Topology::Cartesian(grid)) => Ok((grid.clone(), comm_rank(comm)? as c_int)),
        _ => Err(error!(Topology, "the communicator has no Cartesian topology")),
    }
}

/// Gives the first `size` ranks of `comm` a communicator with `topology`.
pub fn create(comm: CommId, size: usize, topology: Topology) -> Result<Option<CommId>> {
    let members = lock()?.comms.only_group(comm)?.prefix(size);
    create_among(comm, members, topology)
}

fn create_among(comm: CommId, members: Group, topology: Topology) -> Result<Option<CommId>> {
    let child = lock()?.create_comm(comm, members, None)?;
    child.map(|child| with_data(child, |data| data.topology = Some(Arc::new(topology)))).transpose()?;
    Ok(adopt(comm, child))
}

/// This process's rank in a communicator that can have a topology, and its size.
pub fn place_in(comm: CommId) -> Result<(usize, usize)> {
    let mpi = lock()?;
    Ok((mpi.comms.rank(comm)?, mpi.comms.only_group(comm)?.size()))
}

/// A new grid on `comm`, and this process's rank in it if it has one.
fn lay_out(comm: CommId, lengths: &[c_int], periodic: &[bool]) -> Result<(Cartesian, Option<usize>)> {
    let (rank, size) = place_in(comm)?;
    let grid = Cartesian::new(lengths, periodic, size as u32)?;
    let inside = rank < grid.size() as usize;
    Ok((grid, inside.then_some(rank)))
}

/// As in Open MPI, an array that is too short gets the first values.
pub fn fill(out: &mut [c_int], values: impl Iterator<Item = c_int>) {
    out.iter_mut().zip(values).for_each(|(out, value)| *out = value);
}

pub fn dims_create<A: Abi>(ranks: c_int, _dimensions: usize, lengths: &mut [c_int]) -> Result<()> {
    fill_dimensions(ranks, lengths, if A::FOLLOWS_MPICH { Balance::Evenest } else { Balance::Greedy })
}

pub fn cart_create(
    comm: CommId,
    _dimensions: usize,
    lengths: Vec<c_int>,
    periodic: Vec<bool>,
    _reorder: bool,
) -> Result<Option<CommId>> {
    let (grid, _) = lay_out(comm, &lengths, &periodic)?;
    create(comm, grid.size() as usize, Topology::Cartesian(grid))
}

pub fn cart_map(
    comm: CommId,
    _dimensions: usize,
    lengths: Vec<c_int>,
    periodic: Vec<bool>,
) -> Result<Option<usize>> {
    // Programs that derive a length from the job's size pass 0 in a small job, and both peers take it.
    if lengths.iter().min() == Some(&0) {
        return place_in(comm).map(|_| None);
    }
    Ok(lay_out(comm, &lengths, &periodic)?.1)
}

pub fn cart_sub(comm: CommId, keep: Array<bool>) -> Result<Option<CommId>> {
    let (grid, rank) = find(comm)?;
    let keep = keep.read(grid.axes().len())?;
    let (slice, members) = grid.slice(lock()?.comms.group(comm)?, rank, &keep)?;
    create_among(comm, members, Topology::Cartesian(slice))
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
    fill(lengths, grid.axes().iter().map(|axis| axis.length as c_int));
    fill(periodic, grid.axes().iter().map(|axis| axis.periodic.into()));
    grid.coordinates(rank).map(|own| fill(coordinates, own.into_iter()))
}

pub fn cart_rank(comm: CommId, coordinates: Array<c_int>) -> Result<c_int> {
    let (grid, _) = find(comm)?;
    grid.rank(&coordinates.read(grid.axes().len())?)
}

pub fn cart_coords(comm: CommId, rank: c_int, _room: usize, coordinates: &mut [c_int]) -> Result<()> {
    find(comm)?.0.coordinates(rank).map(|found| fill(coordinates, found.into_iter()))
}

pub fn cart_shift<A: Abi>(comm: CommId, direction: c_int, distance: c_int) -> Result<(c_int, c_int)> {
    let (grid, rank) = find(comm)?;
    let towards = |sign: i64| {
        grid.neighbour(rank, direction, sign * i64::from(distance)).map(|rank| rank.unwrap_or(A::PROC_NULL))
    };
    Ok((towards(-1)?, towards(1)?))
}

pub fn topo_test<A: Abi>(comm: CommId) -> Result<Option<c_int>> {
    Ok(of(comm)?.map(|topology| match *topology {
        Topology::Cartesian(_) => A::CART,
        Topology::Graph(_) => A::GRAPH,
        Topology::Distributed(_) => A::DIST_GRAPH,
    }))
}
