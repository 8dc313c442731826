//! Graph topologies: whole at every rank, or distributed.

use std::collections::BTreeMap;

use hawser_proto::{Result, error};

use crate::CommId;
use crate::runtime::Mpi;

fn check_rank(rank: i32, size: usize) -> Result<()> {
    match usize::try_from(rank) {
        Ok(rank) if rank < size => Ok(()),
        _ => Err(error!(Rank, "rank {rank} is not in a graph of {size} ranks")),
    }
}

pub struct Graph {
    /// Where each rank's edges end.
    pub index: Vec<i32>,
    pub edges: Vec<i32>,
}

impl Graph {
    /// `edges` reads as many as it is asked for. The graph must fit in `available` ranks.
    pub fn new(
        index: Vec<i32>,
        edges: impl FnOnce(usize) -> Result<Vec<i32>>,
        available: usize,
    ) -> Result<Self> {
        if index.len() > available {
            return Err(error!(Arg, "a graph of {} nodes has more than the {available} ranks", index.len()));
        }
        if !index.is_sorted() || index.first().is_some_and(|&first| first < 0) {
            return Err(error!(Arg, "index must hold running totals of edges, which cannot fall"));
        }
        let edges = edges(index.last().map_or(0, |&total| total as usize))?;
        edges.iter().try_for_each(|&rank| check_rank(rank, index.len()))?;
        Ok(Self { index, edges })
    }

    pub fn neighbours(&self, rank: i32) -> Result<&[i32]> {
        check_rank(rank, self.index.len())?;
        let start = (rank as usize).checked_sub(1).map_or(0, |before| self.index[before]);
        Ok(&self.edges[start as usize..self.index[rank as usize] as usize])
    }
}

#[derive(Clone, Copy)]
pub struct Edge {
    /// At the far end.
    pub rank: i32,
    pub weight: i32,
}

/// One rank's part of a distributed graph.
pub struct Adjacency {
    pub sources: Vec<Edge>,
    pub destinations: Vec<Edge>,
    pub weighted: bool,
}

impl Adjacency {
    /// As in the peers, an edge may lead to `nobody`, which is negative.
    pub fn check(&self, size: usize, nobody: i32) -> Result<()> {
        self.sources
            .iter()
            .chain(&self.destinations)
            .filter(|edge| edge.rank != nobody)
            .try_for_each(|edge| check_rank(edge.rank, size))
    }

    /// Tells both ends of each edge that this rank knows, given as its source and the rest.
    pub fn gather(mpi: &mut Mpi, comm: CommId, known: &[(i32, Edge)], weighted: bool) -> Result<Self> {
        const INCOMING: i32 = 0;
        const OUTGOING: i32 = 1;
        let size = mpi.comms.only_group(comm)?.size();
        let mut lists = BTreeMap::<i32, Vec<_>>::new();
        for &(source, Edge { rank, weight }) in known {
            check_rank(source, size).and(check_rank(rank, size))?;
            lists.entry(source).or_default().push([OUTGOING, rank, weight]);
            lists.entry(rank).or_default().push([INCOMING, source, weight]);
        }
        let told = mpi.exchange_lists(comm, lists)?;
        let edges = |way: i32| {
            told.values()
                .flatten()
                .filter(|told| told[0] == way)
                .map(|&[_, rank, weight]| Edge { rank, weight })
                .collect()
        };
        Ok(Self { sources: edges(INCOMING), destinations: edges(OUTGOING), weighted })
    }
}
