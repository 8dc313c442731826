//! Who talks to whom among the ranks that live. Each rank works it out alone, from the deaths that it knows of.

use std::collections::BTreeSet;

const FAN_OUT: usize = 4;

/// A heap of ranks in which a dead one's children move up to its parent. A rank with no ancestor left hangs from
/// the lowest rank that lives, which is the root.
pub(super) struct Tree<'a> {
    pub size: usize,
    pub dead: &'a BTreeSet<usize>,
}

impl Tree<'_> {
    pub fn parent(&self, rank: usize) -> Option<usize> {
        let ancestors = std::iter::successors(Some(rank), |rank| Some(rank.checked_sub(1)? / FAN_OUT));
        ancestors.skip(1).chain(0..rank).find(|other| !self.dead.contains(other))
    }

    pub fn children(&self, rank: usize) -> Vec<usize> {
        let mut open = vec![rank];
        open.extend((rank > 0 && self.parent(rank).is_none()).then_some(0));
        let mut children = Vec::new();
        while let Some(above) = open.pop() {
            for below in (FAN_OUT * above + 1..self.size).take(FAN_OUT).filter(|below| *below != rank) {
                if self.dead.contains(&below) { open.push(below) } else { children.push(below) }
            }
        }
        children
    }
}

/// Whom `rank` passes news on to: the first that `listens` at each distance that is a power of two, or beyond it.
/// The nearest alone would reach all, and the others make that take a logarithmic time.
pub(super) fn neighbours(rank: usize, size: usize, listens: impl Fn(usize) -> bool) -> BTreeSet<usize> {
    let distances =
        std::iter::successors(Some(1), |distance| Some(2 * distance)).take_while(|far| *far < size);
    let first_from = |distance| (distance..size).map(|far| (rank + far) % size).find(|other| listens(*other));
    distances.filter_map(first_from).collect()
}

#[test]
fn parents_and_children_agree_and_make_one_tree_whoever_has_died() {
    let mut rng = fastrand::Rng::with_seed(1);
    for _ in 0..500 {
        let (size, odds) = (rng.usize(1..100), rng.u8(1..10));
        let dead = BTreeSet::from_iter((0..size).filter(|_| rng.u8(..10) < odds));
        let (tree, living) = (Tree { size, dead: &dead }, (0..size).filter(|rank| !dead.contains(rank)));
        for rank in living.clone() {
            let below = living.clone().filter(|other| tree.parent(*other) == Some(rank));
            assert_eq!(BTreeSet::from_iter(tree.children(rank)), BTreeSet::from_iter(below));
            assert_eq!(tree.parent(rank).is_none(), Some(rank) == living.clone().next());
        }
    }
}
