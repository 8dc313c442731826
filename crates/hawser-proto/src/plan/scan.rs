//! Scans. Each run of ranks on a host scans its own, the runs' totals are scanned between hosts, and each rank puts
//! its run's prefix in front.

use std::ops::Range;
use std::rc::Rc;

use super::cost::{self, NETWORK};
use super::lanes::{Lanes, Load};
use super::{Layout, Operands, Plan, Segments, Span, doublings, log};

/// A chain's segments are no shorter.
const MIN_SEGMENT_BYTES: usize = 8 << 10;
/// From here a tree carries two segments at least, so that leaves and inner ranks can change places.
const TWO_TREES_BYTES: usize = 32 << 10;

/// The shape of an in-order tree.
#[derive(Clone, Copy)]
enum Shape {
    /// Each rank sends one vector, and long ones flow down it in segments.
    Chain,
    /// The inner ranks, which send up to three vectors, are those of this parity.
    Balanced(usize),
}

impl Shape {
    fn top(self, ranks: &Range<usize>) -> Option<usize> {
        let middle = ranks.start + ranks.len() / 2;
        (!ranks.is_empty()).then(|| match self {
            Self::Chain => ranks.start,
            Self::Balanced(parity) => middle - usize::from(ranks.len() > 1 && middle % 2 != parity),
        })
    }
}

impl Plan {
    /// An exclusive scan needs no output at rank 0.
    pub fn scan(
        &mut self,
        layout: &Rc<Layout>,
        Operands { input, unit, .. }: Operands,
        output: Span,
        inclusive: bool,
    ) {
        let (runs, len) = (layout.in_order().clone(), input.len);
        let (count, sharing) = (runs.hosts(), runs.hosts().div_ceil(layout.hosts()));
        if count == 1 {
            self.within_host(&runs, |plan| plan.scan_by_doubling(input, output, inclusive));
            return;
        }
        let (fewest, most) = (cost::segments(count, len), (len / unit).max(1));
        let chained = NETWORK.chain_segments(count, len).min(len / MIN_SEGMENT_BYTES).max(fewest).min(most);
        let hops = count - 2 + chained;
        let chain = NETWORK.time(hops, 0, (len / chained * hops).max(sharing * len));
        let is_chain = chain <= NETWORK.time(2 * log(count), 0, 2 * log(count).max(sharing) * len);
        let in_trees = if len < TWO_TREES_BYTES { 1 } else { fewest.next_multiple_of(2).min(most) };
        let segments = Segments::new(len, unit, if is_chain { chained } else { in_trees });
        let load = Load { len: segments.longest(), unit, is_pipelined: false };
        let lanes = Lanes::new(&runs, load, load.len / unit);
        self.for_each(0..segments.count, move |plan, segment| {
            let input = segments.part(input, segment);
            let output =
                if inclusive || runs.own_rank() > 0 { segments.part(output, segment) } else { Span::EMPTY };
            let own = plan.within_host(&runs, |plan| plan.scan_by_doubling(input, output, inclusive));
            let (cut, prefix, last) =
                (lanes.cut(input.len), plan.scratch(input.len), runs.neighbour(runs.neighbours() - 1));
            let total = if plan.rank == last { own } else { plan.scratch(input.len) };
            for lane in 0..lanes.count {
                plan.pass((last, cut.part(total, lane)), (lanes.leader(lane), cut.part(total, lane)));
            }
            plan.wait();
            lanes.across(plan, |plan, lane| {
                let shape = if is_chain { Shape::Chain } else { Shape::Balanced(segment % 2) };
                plan.exscan_by_tree(shape, cut.part(total, lane), cut.part(prefix, lane));
            });
            if runs.host > 0 {
                lanes.spread(plan, prefix, |lane| cut.start(lane), None);
                plan.wait();
                if inclusive || runs.index > 0 {
                    plan.combine(prefix, output, output)
                } else {
                    plan.copy(prefix, output)
                }
            }
        });
    }

    /// Returns where the inclusive result is.
    fn scan_by_doubling(&mut self, input: Span, output: Span, inclusive: bool) -> Span {
        let theirs = self.scratch(input.len);
        // What this rank passes on includes its own input, whether or not its result does.
        let passed = if inclusive { output } else { self.scratch(input.len) };
        self.copy(input, passed);
        for distance in doublings(self.size) {
            if self.rank + distance < self.size {
                self.send(self.rank + distance, passed);
            }
            let Some(from) = self.rank.checked_sub(distance) else { continue };
            self.receive(from, theirs);
            self.wait();
            self.combine(theirs, passed, passed);
            match (inclusive, distance) {
                (true, _) => {}
                (false, 1) => self.copy(theirs, output),
                (false, _) => self.combine(theirs, output, output),
            }
        }
        passed
    }

    /// Totals climb the tree, and prefixes come down. Nobody needs the total of a subtree that ends the row, and one
    /// that starts it has no prefix.
    fn exscan_by_tree(&mut self, shape: Shape, own: Span, prefix: Span) {
        let (rank, mut ranks, mut parent) = (self.rank, 0..self.size, 0);
        while let Some(top) = shape.top(&ranks).filter(|&top| top != rank) {
            (parent, ranks) = (top, if rank < top { ranks.start..top } else { top + 1..ranks.end });
        }
        let (left, right) = (shape.top(&(ranks.start..rank)), shape.top(&(rank + 1..ranks.end)));
        let [upward, downward, before] = [(); 3].map(|()| self.scratch(own.len));
        let (climbs, mut so_far) = (ranks.end < self.size, own);
        left.into_iter().for_each(|left| self.receive(left, prefix));
        right.into_iter().filter(|_| climbs).for_each(|right| self.receive(right, upward));
        self.wait();
        if left.is_some() {
            self.combine(prefix, own, downward);
            so_far = downward;
        }
        if climbs {
            right.into_iter().for_each(|_| self.combine(so_far, upward, upward));
            self.send(parent, if right.is_some() { upward } else { so_far });
        }
        if ranks.start > 0 {
            self.receive(parent, if left.is_some() { before } else { prefix });
            self.wait();
            left.into_iter().for_each(|left| self.send(left, before));
            if right.is_some() {
                self.combine(if left.is_some() { before } else { prefix }, so_far, downward);
                so_far = downward;
            }
        }
        right.into_iter().for_each(|right| self.send(right, so_far));
        if ranks.start > 0 && left.is_some() {
            self.combine(before, prefix, prefix);
        }
    }
}
