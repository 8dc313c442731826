//! Collectives in two levels: within each node, and among one rank of each.
//!
//! Only those ranks use the network, so a short message crosses it once per node, however ranks are placed.

use rustc_hash::FxHashMap;

use super::reduction::LONG_VECTOR;
use super::{Operands, Plan, Span};

/// How a communicator's ranks lie on nodes, as one of them sees it.
#[derive(Debug)]
pub struct Nodes {
    /// Each rank's node. Nodes are numbered in the order of their first ranks.
    node_of: Vec<u32>,
    firsts: Vec<usize>,
    /// The ranks of this rank's node, ascending.
    neighbours: Vec<usize>,
    /// Whether each node has a run of ranks, so that reducing by node keeps the ranks in order.
    in_runs: bool,
}

impl Nodes {
    /// `None` if there is only one level: a single node, or a node for each rank.
    pub fn new(labels: impl Iterator<Item = u32>, rank: usize) -> Option<Self> {
        let (mut numbers, mut firsts) = (FxHashMap::default(), Vec::new());
        let node_of = Vec::from_iter(labels.enumerate().map(|(rank, label)| {
            *numbers.entry(label).or_insert_with(|| {
                firsts.push(rank);
                firsts.len() as u32 - 1
            })
        }));
        (1 < firsts.len() && firsts.len() < node_of.len()).then(|| Self {
            neighbours: (0..node_of.len()).filter(|&other| node_of[other] == node_of[rank]).collect(),
            in_runs: node_of.is_sorted(),
            node_of,
            firsts,
        })
    }

    /// The rank that leads `node`: the root on its own node, which saves a copy, and otherwise the first.
    fn leader(&self, node: usize, root: usize) -> usize {
        if self.node_of[root] as usize == node { root } else { self.firsts[node] }
    }

    /// Long vectors are split among all ranks, so that every core reduces and every adapter carries a share.
    fn suit(&self, operands: Operands) -> bool {
        operands.input.len < LONG_VECTOR && (operands.commutes || self.in_runs)
    }
}

impl Plan {
    fn leads(&self, nodes: &Nodes, root: usize) -> bool {
        nodes.leader(nodes.node_of[self.rank] as usize, root) == self.rank
    }

    /// `build` gets the leader's rank within the node.
    fn within_node(&mut self, nodes: &Nodes, root: usize, build: impl FnOnce(&mut Self, usize)) {
        let place = |rank| nodes.neighbours.partition_point(|&other| other < rank);
        let leader = place(nodes.leader(nodes.node_of[self.rank] as usize, root));
        let member = |member: usize| nodes.neighbours[member];
        self.among(place(self.rank), nodes.neighbours.len(), member, |plan| build(plan, leader));
    }

    /// `build` is called only at leaders, and gets the root's rank among them.
    fn across_nodes(&mut self, nodes: &Nodes, root: usize, build: impl FnOnce(&mut Self, usize)) {
        if self.leads(nodes, root) {
            let (mine, roots) = (nodes.node_of[self.rank] as usize, nodes.node_of[root] as usize);
            self.among(mine, nodes.firsts.len(), |node| nodes.leader(node, root), |plan| build(plan, roots));
        }
    }

    pub fn barrier_by_node(&mut self, nodes: &Nodes) {
        let nothing = self.scratch(0);
        let operands = Operands { input: nothing, unit: 1, commutes: true };
        self.within_node(nodes, 0, |plan, leader| plan.reduce(operands, nothing, leader));
        self.across_nodes(nodes, 0, |plan, _| plan.barrier());
        self.within_node(nodes, 0, |plan, leader| plan.broadcast(nothing, leader));
    }

    pub fn broadcast_by_node(&mut self, nodes: &Nodes, data: Span, root: usize) {
        self.across_nodes(nodes, root, |plan, root| plan.broadcast(data, root));
        self.within_node(nodes, root, |plan, leader| plan.broadcast(data, leader));
    }

    pub fn reduce_by_node(&mut self, nodes: &Nodes, operands: Operands, output: Span, root: usize) {
        if !nodes.suit(operands) {
            return self.reduce(operands, output, root);
        }
        let input = self.reduce_node(nodes, operands, root);
        self.across_nodes(nodes, root, |plan, root| {
            plan.reduce(Operands { input, ..operands }, output, root)
        });
    }

    pub fn allreduce_by_node(&mut self, nodes: &Nodes, operands: Operands, output: Span) {
        if !nodes.suit(operands) {
            return self.allreduce(operands, output);
        }
        let input = self.reduce_node(nodes, operands, 0);
        self.across_nodes(nodes, 0, |plan, _| plan.allreduce(Operands { input, ..operands }, output));
        self.wait();
        self.within_node(nodes, 0, |plan, leader| plan.broadcast(output, leader));
    }

    /// Returns where the node's leader has its total.
    fn reduce_node(&mut self, nodes: &Nodes, operands: Operands, root: usize) -> Span {
        let total = self.scratch(if self.leads(nodes, root) { operands.input.len } else { 0 });
        self.within_node(nodes, root, |plan, leader| plan.reduce(operands, total, leader));
        self.wait();
        total
    }
}
