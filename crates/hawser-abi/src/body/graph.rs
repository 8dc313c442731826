//! Graph topologies. Ranks are never reordered.

use std::ffi::c_int;

use hawser_core::CommId;
use hawser_core::runtime::lock;
use hawser_core::topology::{Adjacency, Edge, Graph, Topology};
use hawser_proto::{Result, error};

use crate::abi::Abi;
use crate::arg::{self, Array};
use crate::body::info::InfoId;
use crate::body::topology::{self, create, fill, place_in};

fn with_graph<T>(comm: CommId, read: impl FnOnce(&Graph) -> Result<T>) -> Result<T> {
    match topology::of(comm)?.as_deref() {
        Some(Topology::Graph(graph)) => read(graph),
        _ => Err(error!(Topology, "the communicator has no graph topology")),
    }
}

fn with_adjacency<T>(comm: CommId, read: impl FnOnce(&Adjacency) -> Result<T>) -> Result<T> {
    match topology::of(comm)?.as_deref() {
        Some(Topology::Distributed(adjacency)) => read(adjacency),
        _ => Err(error!(Topology, "the communicator has no distributed graph topology")),
    }
}

/// A new graph on `comm`, and this process's rank in it if it has one.
fn lay_out(comm: CommId, index: Vec<c_int>, edges: Array<c_int>) -> Result<(Graph, Option<usize>)> {
    let (rank, size) = place_in(comm)?;
    let inside = rank < index.len();
    Ok((Graph::new(index, |count| edges.read(count), size)?, inside.then_some(rank)))
}

pub fn graph_create(
    comm: CommId,
    _nodes: usize,
    index: Vec<c_int>,
    edges: Array<c_int>,
    _reorder: bool,
) -> Result<Option<CommId>> {
    let (graph, _) = lay_out(comm, index, edges)?;
    create(comm, graph.index.len(), Topology::Graph(graph))
}

pub fn graph_map(
    comm: CommId,
    _nodes: usize,
    index: Vec<c_int>,
    edges: Array<c_int>,
) -> Result<Option<usize>> {
    Ok(lay_out(comm, index, edges)?.1)
}

pub fn graphdims_get(comm: CommId) -> Result<(usize, usize)> {
    with_graph(comm, |graph| Ok((graph.index.len(), graph.edges.len())))
}

pub fn graph_get(comm: CommId, _: usize, _: usize, index: &mut [c_int], edges: &mut [c_int]) -> Result<()> {
    with_graph(comm, |graph| {
        fill(index, graph.index.iter().copied());
        fill(edges, graph.edges.iter().copied());
        Ok(())
    })
}

pub fn graph_neighbors_count(comm: CommId, rank: c_int) -> Result<usize> {
    with_graph(comm, |graph| Ok(graph.neighbours(rank)?.len()))
}

pub fn graph_neighbors(comm: CommId, rank: c_int, _room: usize, out: &mut [c_int]) -> Result<()> {
    with_graph(comm, |graph| graph.neighbours(rank).map(|ranks| fill(out, ranks.iter().copied())))
}

/// `None` for `MPI_UNWEIGHTED`.
fn weights_at<'a, A: Abi>(weights: *mut c_int, count: usize) -> Result<Option<&'a mut [c_int]>> {
    if weights.addr() == A::WEIGHTS_EMPTY && count > 0 {
        return Err(error!(Arg, "the weights of {count} edges cannot be MPI_WEIGHTS_EMPTY"));
    }
    // SAFETY: unless they are one of these two constants, the standard requires a weight for each edge.
    (weights.addr() != A::UNWEIGHTED)
        .then(|| unsafe { arg::slice(weights, count, "the array of weights") })
        .transpose()
}

fn edges_to<A: Abi>(ranks: Vec<c_int>, weights: *mut c_int) -> Result<Vec<Edge>> {
    let weights = weights_at::<A>(weights, ranks.len())?;
    let edge = |(index, rank): (usize, c_int)| {
        let weight = weights.as_ref().map_or(1, |weights| weights[index]);
        arg::length(weight.into(), "a weight").and(Ok(Edge { rank, weight }))
    };
    ranks.into_iter().enumerate().map(edge).collect()
}

pub fn dist_graph_create_adjacent<A: Abi>(
    comm: CommId,
    _indegree: usize,
    sources: Vec<c_int>,
    source_weights: *mut c_int,
    _outdegree: usize,
    destinations: Vec<c_int>,
    destination_weights: *mut c_int,
    _info: Option<InfoId>,
    _reorder: bool,
) -> Result<Option<CommId>> {
    let adjacency = Adjacency {
        sources: edges_to::<A>(sources, source_weights)?,
        destinations: edges_to::<A>(destinations, destination_weights)?,
        weighted: [source_weights, destination_weights].iter().any(|weights| weights.addr() != A::UNWEIGHTED),
    };
    let (_, size) = place_in(comm)?;
    adjacency.check(size, A::PROC_NULL)?;
    create(comm, size, Topology::Distributed(adjacency))
}

pub fn dist_graph_create<A: Abi>(
    comm: CommId,
    _count: usize,
    sources: Vec<c_int>,
    degrees: Vec<usize>,
    destinations: Array<c_int>,
    weights: *mut c_int,
    _info: Option<InfoId>,
    _reorder: bool,
) -> Result<Option<CommId>> {
    let edges = edges_to::<A>(destinations.read(degrees.iter().sum())?, weights)?;
    let starts =
        sources.into_iter().zip(degrees).flat_map(|(source, degree)| std::iter::repeat_n(source, degree));
    let known = Vec::from_iter(starts.zip(edges));
    let adjacency = Adjacency::gather(&mut lock()?, comm, &known, weights.addr() != A::UNWEIGHTED)?;
    create(comm, place_in(comm)?.1, Topology::Distributed(adjacency))
}

pub fn dist_graph_neighbors_count(comm: CommId) -> Result<(usize, usize, bool)> {
    with_adjacency(comm, |own| Ok((own.sources.len(), own.destinations.len(), own.weighted)))
}

pub fn dist_graph_neighbors<A: Abi>(
    comm: CommId,
    _: usize,
    sources: &mut [c_int],
    source_weights: *mut c_int,
    _: usize,
    destinations: &mut [c_int],
    destination_weights: *mut c_int,
) -> Result<()> {
    with_adjacency(comm, |own| {
        for (edges, ranks, weights) in
            [(&own.sources, sources, source_weights), (&own.destinations, destinations, destination_weights)]
        {
            fill(ranks, edges.iter().map(|edge| edge.rank));
            if own.weighted
                && let Some(weights) = weights_at::<A>(weights, ranks.len().min(edges.len()))?
            {
                fill(weights, edges.iter().map(|edge| edge.weight));
            }
        }
        Ok(())
    })
}
