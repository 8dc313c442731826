//! Which node each rank is on, in the form that PMI uses: the usual layouts take a few bytes at any size.

use std::collections::HashMap;
use std::fmt;

use serde::{Deserialize, Serialize};

/// A run of `nodes` consecutive nodes from `first`, each with `each` consecutive ranks.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
struct Block {
    first: u32,
    nodes: u32,
    each: u32,
}

/// The blocks repeat until every rank has a node.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct NodeMap {
    ranks: u32,
    blocks: Vec<Block>,
}

impl NodeMap {
    pub fn new(nodes: &[u32]) -> NodeMap {
        let mut blocks: Vec<Block> = Vec::new();
        for run in nodes.chunk_by(|a, b| a == b) {
            let (first, each) = (run[0], run.len() as u32);
            match blocks.last_mut() {
                Some(last) if (last.first + last.nodes, last.each) == (first, each) => last.nodes += 1,
                _ => blocks.push(Block { first, nodes: 1, each }),
            }
        }
        NodeMap { ranks: nodes.len() as u32, blocks }
    }

    /// From PMI's `(vector,(0,2,4),(2,1,3))`.
    pub(crate) fn parse(text: &str, ranks: u32) -> Option<NodeMap> {
        let words = text.strip_prefix("(vector,")?.split(['(', ')', ',']).filter(|word| !word.is_empty());
        let numbers: Vec<u32> = words.map(|word| word.trim().parse().ok()).collect::<Option<_>>()?;
        let (triples, []) = numbers.as_chunks() else { return None };
        let blocks = Vec::from_iter(triples.iter().map(|&[first, nodes, each]| Block { first, nodes, each }));
        blocks.iter().any(|block| block.nodes > 0 && block.each > 0).then_some(NodeMap { ranks, blocks })
    }

    pub fn ranks(&self) -> u32 {
        self.ranks
    }

    /// By rank. Nodes are numbered from 0 without gaps, in the order of their lowest ranks.
    pub fn nodes(&self) -> Vec<u32> {
        let runs = self
            .blocks
            .iter()
            .flat_map(|block| (block.first..).take(block.nodes as usize).map(|node| (node, block.each)));
        let mut numbers = HashMap::new();
        let renumber = |(node, each)| {
            let next = numbers.len() as u32;
            std::iter::repeat_n(*numbers.entry(node).or_insert(next), each as usize)
        };
        runs.cycle().flat_map(renumber).take(self.ranks as usize).collect()
    }
}

/// As PMI writes it.
impl fmt::Display for NodeMap {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "(vector")?;
        for Block { first, nodes, each } in &self.blocks {
            write!(out, ",({first},{nodes},{each})")?;
        }
        write!(out, ")")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_regular_layout_is_one_block_and_any_layout_comes_back() {
        assert_eq!(NodeMap::new(&Vec::from_iter((0..10_000).map(|rank| rank / 100))).blocks.len(), 1);
        let irregular = [0, 0, 1, 2, 2, 0, 1, 2, 3, 3, 3];
        assert_eq!(NodeMap::new(&irregular).nodes(), irregular);
        assert_eq!(NodeMap::parse(&NodeMap::new(&irregular).to_string(), 11).unwrap().nodes(), irregular);
    }

    #[test]
    fn pmis_blocks_repeat_and_their_nodes_are_numbered_anew() {
        let nodes = |text| NodeMap::parse(text, 7).map(|map| map.nodes());
        assert_eq!(nodes("(vector,(0,2,1))").unwrap(), [0, 1, 0, 1, 0, 1, 0]);
        assert_eq!(nodes("(vector,(5,1,3),(0,2,2))").unwrap(), [0, 0, 0, 1, 1, 2, 2]);
        assert_eq!(
            ["", "(vector,(0,0,1))", "(vector,(0,1))", "(vector,(a,1,1))"].map(nodes),
            [const { None }; 4]
        );
    }
}
