//! A wide tree for scatters and gathers. An inner rank passes on its subtree's data, which is little beside the root's.

use std::ops::Range;

use super::{Plan, Span};

/// The root may have one child more.
pub(super) const FAN_OUT: usize = 32;

/// The ranks below one child, which is the first of them.
pub(super) type Subtree = Range<usize>;

/// How many ranks each child of the head of `ranks` has at most.
fn width(ranks: usize) -> usize {
    (ranks - 1).div_ceil(FAN_OUT)
}

pub(super) fn height(ranks: usize) -> usize {
    if ranks <= 1 { 0 } else { 1 + height(width(ranks)) }
}

/// One rank's place in the tree.
pub(super) struct Branch {
    pub parent: Option<usize>,
    /// This rank and all below it.
    pub ranks: Range<usize>,
    head: usize,
    depth: usize,
}

impl Branch {
    pub fn new(size: usize, root: usize, rank: usize) -> Self {
        let mut branch = Self { parent: None, ranks: 0..size, head: root, depth: 0 };
        while let Some(ranks) = { branch.children().find(|child| child.contains(&rank)) } {
            branch = Self { parent: Some(branch.head), head: ranks.start, ranks, depth: branch.depth + 1 };
        }
        branch
    }

    pub fn children(&self) -> impl Iterator<Item = Subtree> + use<> {
        let width = width(self.ranks.len()).max(1);
        let sides = [self.head + 1..self.ranks.end, self.ranks.start..self.head].into_iter();
        sides.flat_map(move |side| {
            side.clone().step_by(width).map(move |first| first..side.end.min(first + width))
        })
    }
}

impl Plan {
    /// Each rank gets its block of `data`, where blocks begin as `start` says.
    pub(super) fn fan_out(&mut self, data: Span, start: impl Fn(usize) -> usize, root: usize) {
        let branch = Branch::new(self.size, root, self.rank);
        let part = |ranks: &Subtree| data.range(start(ranks.start)..start(ranks.end));
        for depth in 0..height(self.size) {
            match branch.parent {
                Some(parent) if depth + 1 == branch.depth => self.receive_any(parent, part(&branch.ranks)),
                _ if depth == branch.depth => {
                    branch.children().for_each(|child| self.send_any(child.start, part(&child)))
                }
                _ => {}
            }
            self.wait();
        }
    }

    /// The reverse.
    pub(super) fn fan_in(&mut self, data: Span, start: impl Fn(usize) -> usize, root: usize) {
        let branch = Branch::new(self.size, root, self.rank);
        let part = |ranks: &Subtree| data.range(start(ranks.start)..start(ranks.end));
        for depth in (0..height(self.size)).rev() {
            match branch.parent {
                Some(parent) if depth + 1 == branch.depth => self.send_any(parent, part(&branch.ranks)),
                _ if depth == branch.depth => {
                    branch.children().for_each(|child| self.receive_any(child.start, part(&child)))
                }
                _ => {}
            }
            self.wait();
        }
    }
}
