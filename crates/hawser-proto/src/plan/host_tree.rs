//! The tree for short data within a host, which follows its caches and NUMA nodes.
//!
//! It is the [bisection](super::bisection) with up to three levels merged into one, but never across the edge of a
//! domain: a cache's ranks report to one of their own, which alone talks to the outside. Operands are still combined
//! as in the bisection, so a sum has the same bits however the ranks are bound.

use std::ops::Range;

use super::bisection::halves;
use super::cost::{HOST, Time};
use super::{Domain, Plan, Span, log};

const MERGED_LEVELS: usize = 3;
/// Up to this many ranks are one level.
pub(super) const FLAT_RANKS: usize = 1 << MERGED_LEVELS;
/// A parent writes up to this much once, into a shared slot that all its children read.
const SLOT_BYTES: usize = 16 << 10;

pub(super) fn modelled_time(ranks: usize, len: usize, is_broadcast: bool) -> Time {
    let (levels, children) = (log(ranks).div_ceil(MERGED_LEVELS), ranks.min(FLAT_RANKS) - 1);
    let copies = if is_broadcast && len <= SLOT_BYTES { children.min(2) } else { children };
    levels * HOST.time(1, children.saturating_sub(1), copies * len)
}

/// Its places are ranges of `members`, led by their first.
pub(super) struct HostTree {
    members: Vec<(Domain, usize)>,
    own: usize,
}

impl HostTree {
    /// With the ranks in order from `root` on, as a reduction needs them.
    pub fn in_order(plan: &Plan, domains: &[Domain], root: usize) -> Self {
        Self::from(plan, domains.iter().copied().zip(0..).collect(), root)
    }

    /// With the ranks of each domain together.
    pub fn by_domain(plan: &Plan, domains: &[Domain], root: usize) -> Self {
        let mut members = Vec::from_iter(domains.iter().copied().zip(0..));
        members.sort_by_key(|&(domain, rank)| {
            (domain[0] != domains[root][0], domain != domains[root], domain, rank != root)
        });
        Self::from(plan, members, root)
    }

    fn from(plan: &Plan, mut members: Vec<(Domain, usize)>, root: usize) -> Self {
        let place = |members: &[(Domain, usize)], rank| members.iter().position(|member| member.1 == rank);
        let first = place(&members, root).expect("the root is on the host");
        members.rotate_left(first);
        Self { own: place(&members, plan.rank).expect("this rank is on the host"), members }
    }

    /// 2 if they share a cache, 1 if only a NUMA node, and otherwise 0.
    fn nearness(&self, places: &Range<usize>) -> usize {
        let (members, first) = (&self.members[places.clone()], self.members[places.start].0);
        (1..=2).filter(|&parts| members.iter().all(|(domain, _)| domain[..parts] == first[..parts])).count()
    }

    fn children(&self, places: &Range<usize>) -> Vec<Range<usize>> {
        let (nearness, mut children) = (self.nearness(places), Vec::from(halves(places)));
        for _ in 1..MERGED_LEVELS {
            let split = |child: Range<usize>| match child.len() > 1 && self.nearness(&child) == nearness {
                true => halves(&child),
                false => [child, 0..0],
            };
            children = children.into_iter().flat_map(split).filter(|child| !child.is_empty()).collect();
        }
        children
    }

    /// The children of each place that this rank leads, from the top, and its parent.
    fn path(&self) -> (Vec<Vec<Range<usize>>>, Option<usize>) {
        let (mut places, mut led, mut parent) = (0..self.members.len(), Vec::new(), None);
        while places.len() > 1 {
            let children = self.children(&places);
            let own = children
                .iter()
                .find(|child| child.contains(&self.own))
                .expect("children cover a place")
                .clone();
            if places.start == self.own {
                led.push(children);
            } else {
                parent = Some(self.members[places.start].1);
            }
            places = own;
        }
        (led, parent)
    }

    /// Returns where the root has the result: in `work`, or for a lone rank in `input`.
    pub fn reduce(&self, plan: &mut Plan, input: Span, work: Span) -> Span {
        let ((led, parent), mut mine) = (self.path(), input);
        for children in led.into_iter().rev() {
            let mut operands = vec![(children[0].clone(), mine)];
            for child in &children[1..] {
                let theirs = plan.scratch(input.len);
                plan.receive(self.members[child.start].1, theirs);
                operands.push((child.clone(), theirs));
            }
            plan.wait();
            mine = plan.combine_all(self.own..children[children.len() - 1].end, &operands, work, mine);
        }
        parent.into_iter().for_each(|parent| plan.send(parent, mine));
        mine
    }

    /// A `holder` has the data already.
    pub fn broadcast(&self, plan: &mut Plan, data: Span, holder: Option<usize>) {
        let (led, parent) = self.path();
        if let Some(parent) = parent.filter(|_| holder != Some(plan.rank)) {
            plan.receive(parent, data);
            plan.wait();
        }
        let children =
            led.iter().flat_map(|children| &children[1..]).map(|child| self.members[child.start].1);
        plan.send_to_each(children.filter(|&child| holder != Some(child)), data);
    }
}

impl Plan {
    /// Combines the `operands`, which cover `ranks` and are parts of their bisection, in its order. All but `own` may
    /// be overwritten. Returns `into`, unless there is just one.
    pub(super) fn combine_all(
        &mut self,
        ranks: Range<usize>,
        operands: &[(Range<usize>, Span)],
        into: Span,
        own: Span,
    ) -> Span {
        if let [(_, only)] = operands {
            return *only;
        }
        let [lower, upper] = halves(&ranks);
        let (low, high) = operands.split_at(operands.partition_point(|(part, _)| part.start < upper.start));
        let [left, right] = [(lower, low), (upper, high)].map(|(ranks, operands)| {
            let spare = operands.iter().map(|operand| operand.1).find(|&operand| operand != own);
            self.combine_all(ranks, operands, spare.unwrap_or(own), own)
        });
        self.combine(left, right, into);
        into
    }
}
