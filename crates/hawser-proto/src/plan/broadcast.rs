//! Barrier and broadcast.

use std::rc::Rc;

use super::cost::{self, NETWORK};
use super::host_tree::{FLAT_RANKS, HostTree};
use super::lanes::{Lanes, Load};
use super::{Cut, Layout, Plan, Segments, Span, log};

/// Between hosts, whether `len` bytes are better scattered and then gathered by all than sent down a tree.
pub(super) fn scatters(hosts: usize, len: usize) -> bool {
    hosts > 2
        && NETWORK.fan(hosts, len) + NETWORK.halving(hosts - 1, hosts - 1, len) < NETWORK.tree(hosts, len)
}

impl Plan {
    pub fn barrier(&mut self, layout: &Layout) {
        if layout.hosts() == 1 && layout.size() <= FLAT_RANKS {
            return self.within_host(layout, |plan| plan.allreduce_directly(Span::EMPTY, Span::EMPTY));
        }
        let tree = self.within_host(layout, |plan| {
            let tree = HostTree::by_domain(plan, &layout.domains, 0);
            tree.reduce(plan, Span::EMPTY, Span::EMPTY);
            tree
        });
        if layout.index == 0 {
            self.among(layout.host, layout.hosts(), |host| layout.member(host, 0), Self::disseminate);
        }
        self.within_host(layout, |plan| tree.broadcast(plan, Span::EMPTY, None));
    }

    pub fn broadcast(&mut self, layout: &Rc<Layout>, data: Span, root: usize) {
        let segments = Segments::new(data.len, 1, cost::segments(layout.hosts(), data.len));
        let load = Load { len: segments.longest(), unit: 1, is_pipelined: segments.count > 1 };
        let (root @ (root_host, root_index), scatters) =
            (layout.locate(root), scatters(layout.hosts(), load.len));
        let lanes = Lanes::new(layout, load, usize::MAX).rooted_at(root);
        let holder = (layout.host == root_host).then_some(root_index);
        self.pipeline(segments.count, 4, move |plan, stage, segment| {
            let data = segments.part(data, segment);
            let cut = lanes.cut(data.len);
            match (stage, holder) {
                (0, Some(holder)) => (0..lanes.count).for_each(|lane| {
                    let part = cut.part(data, lane);
                    plan.pass((lanes.layout.neighbour(holder), part), (lanes.leader(lane), part));
                }),
                (1, _) => lanes.across(plan, |plan, lane| match scatters {
                    true => plan.scatter_to_others(cut.part(data, lane), root_host),
                    false => plan.broadcast_by_tree(cut.part(data, lane), root_host),
                }),
                (2, _) if scatters => lanes
                    .across(plan, |plan, lane| plan.allgather_among_others(cut.part(data, lane), root_host)),
                (3, _) => lanes.spread(plan, data, |lane| cut.start(lane), holder),
                _ => {}
            }
        });
    }

    /// The root keeps no share, so that it sends each byte once and is then done.
    pub(super) fn scatter_to_others(&mut self, data: Span, root: usize) {
        let shares = Cut { len: data.len, unit: 1, count: self.size - 1 };
        self.fan_out(data, |rank| shares.start(rank - usize::from(rank > root)), root);
    }

    pub(super) fn allgather_among_others(&mut self, data: Span, root: usize) {
        let shares = Cut { len: data.len, unit: 1, count: self.size - 1 };
        if self.rank == root {
            return (0..log(shares.count)).for_each(|_| self.wait());
        }
        let (own, other) =
            (self.rank - usize::from(self.rank > root), |other| other + usize::from(other >= root));
        self.among(own, shares.count, other, |plan| plan.bruck_allgather(data, |other| shares.start(other)));
    }
}
