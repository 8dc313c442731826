//! Process topologies (MPI 5.0, chapter 8), and the neighbours that each gives a rank.

mod cartesian;
mod graph;

pub use cartesian::{Balance, Cartesian, fill_dimensions};
pub use graph::{Adjacency, Edge, Graph};
use hawser_proto::Result;

pub enum Topology {
    Cartesian(Cartesian),
    Graph(Graph),
    Distributed(Adjacency),
}

/// Who sends to a rank and whom it sends to, in the order of their blocks. `None` is beyond a grid's edge.
pub struct Neighbours {
    pub sources: Vec<Option<i32>>,
    pub destinations: Vec<Option<i32>>,
    is_grid: bool,
}

impl Topology {
    pub fn neighbours(&self, rank: i32) -> Result<Neighbours> {
        let both =
            |ranks: Vec<_>, is_grid| Neighbours { sources: ranks.clone(), destinations: ranks, is_grid };
        let ranks_of =
            |edges: &[Edge]| edges.iter().map(|edge| (edge.rank >= 0).then_some(edge.rank)).collect();
        Ok(match self {
            Self::Cartesian(grid) => {
                let steps = (0..grid.axes().len() as i32).flat_map(|axis| [(axis, -1), (axis, 1)]);
                both(steps.map(|(axis, step)| grid.neighbour(rank, axis, step)).collect::<Result<_>>()?, true)
            }
            Self::Graph(graph) => both(graph.neighbours(rank)?.iter().copied().map(Some).collect(), false),
            Self::Distributed(Adjacency { sources, destinations, .. }) => Neighbours {
                sources: ranks_of(sources),
                destinations: ranks_of(destinations),
                is_grid: false,
            },
        })
    }
}

impl Neighbours {
    /// Pairs a block for each destination with its rank.
    pub fn outgoing<T>(&self, blocks: Vec<T>) -> Vec<(usize, T)> {
        present(self.destinations.iter().zip(blocks))
    }

    /// The same for sources, in the order in which their messages match. What is sent down an axis is received
    /// from above, which matters on an axis so short that one rank is on both sides.
    pub fn incoming<T>(&self, blocks: Vec<T>) -> Vec<(usize, T)> {
        let mut paired = Vec::from_iter(self.sources.iter().zip(blocks));
        if self.is_grid {
            paired.chunks_mut(2).for_each(<[_]>::reverse);
        }
        present(paired.into_iter())
    }
}

fn present<'a, T>(paired: impl Iterator<Item = (&'a Option<i32>, T)>) -> Vec<(usize, T)> {
    paired.filter_map(|(&rank, block)| Some((rank? as usize, block))).collect()
}
