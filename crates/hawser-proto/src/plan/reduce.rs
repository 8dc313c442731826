//! Reduce and allreduce. Unless the operation commutes, lower ranks are always on the left.

use std::rc::Rc;

use super::bisection::{rank_in_seat, seat_of};
use super::broadcast::scatters;
use super::cost::{self, HOST, NETWORK, cheapest};
use super::host_tree::FLAT_RANKS;
use super::lanes::{Lanes, Load};
use super::{Cut, Layout, Plan, Segments, Span};

/// One rank's contiguous input, and how it may be combined.
#[derive(Clone, Copy, Debug)]
pub struct Operands {
    /// Never written, unless it is the output too.
    pub input: Span,
    /// The input may be split at multiples of this.
    pub unit: usize,
    pub commutes: bool,
}

impl Operands {
    /// Hosts whose ranks are interleaved can each sum their own only if the order does not matter.
    pub(super) fn layout(self, layout: &Rc<Layout>) -> &Rc<Layout> {
        if self.commutes { layout } else { layout.in_order() }
    }

    /// Each lane of each segment has an item for every host, if there are that many.
    fn segments_and_lanes(self, layout: &Rc<Layout>) -> (Segments, Lanes) {
        let (layout, Self { input: Span { len, .. }, unit, .. }) = (self.layout(layout), self);
        let most = (len / unit / layout.hosts()).max(1);
        let segments = Segments::new(len, unit, cost::segments(layout.hosts(), len).min(most));
        let load = Load { len: segments.longest(), unit, is_pipelined: segments.count > 1 };
        (segments, Lanes::new(layout, load, most / segments.count))
    }
}

/// An allreduce among a flat set of ranks.
#[derive(Clone, Copy)]
enum Allreduce {
    Direct,
    Doubling,
    /// A reduce-scatter and an allgather (Rabenseifner).
    Halving,
    /// For a few long items, which only the broadcast can cut.
    TreeAndScatter,
}

impl Plan {
    pub fn allreduce(&mut self, layout: &Rc<Layout>, operands: Operands, output: Span) {
        let (Operands { input, unit, .. }, (segments, lanes)) =
            (operands, operands.segments_and_lanes(layout));
        let (hosts, ranks, len) = (lanes.layout.hosts(), layout.size(), segments.longest());
        let halving =
            |link: &cost::Link, ranks: usize| 2 * link.halving(ranks, ranks.min(len / unit).max(1), len);
        if hosts == 1 {
            // Among more ranks, these two would have every rank cross between caches.
            let is_flat = ranks <= FLAT_RANKS;
            let flat = cheapest([
                (Some(Allreduce::Doubling), is_flat.then(|| HOST.doubling(ranks, len))),
                (Some(Allreduce::Direct), is_flat.then(|| HOST.direct_allreduce(ranks, len))),
                (
                    Some(Allreduce::Halving),
                    Some(halving(&HOST, ranks)).filter(|_| is_flat || len / unit >= ranks),
                ),
                (None, Some(lanes.modelled_time())),
            ]);
            if let Some(flat) = flat {
                return self.within_host(layout, |plan| plan.allreduce_by(flat, input, output, unit));
            }
        }
        let scattering = || NETWORK.fan(hosts, len) + NETWORK.halving(hosts - 1, hosts - 1, len);
        let across = cheapest([
            (Allreduce::Doubling, Some(NETWORK.doubling(hosts, len))),
            (Allreduce::Halving, Some(halving(&NETWORK, hosts)).filter(|_| len / unit >= hosts)),
            (
                Allreduce::TreeAndScatter,
                (len / unit < hosts && scatters(hosts, len))
                    .then(|| NETWORK.time(super::log(hosts), 0, len) + scattering()),
            ),
        ]);
        self.pipeline(segments.count, 3, move |plan, stage, segment| {
            let (input, output) = (segments.part(input, segment), segments.part(output, segment));
            let (cut, sums) =
                (lanes.cut(input.len), if lanes.layout.neighbours() == 1 { input } else { output });
            match stage {
                0 => _ = lanes.reduce(plan, input, output, |lane| cut.start(lane)),
                1 => lanes.across(plan, |plan, lane| {
                    plan.allreduce_by(across, cut.part(sums, lane), cut.part(output, lane), unit)
                }),
                _ => lanes.spread(plan, output, |lane| cut.start(lane), None),
            }
        });
    }

    fn allreduce_by(&mut self, algorithm: Allreduce, input: Span, output: Span, unit: usize) {
        let items = input.len / unit;
        match algorithm {
            _ if self.size == 1 => self.copy(input, output),
            Allreduce::Direct => self.allreduce_directly(input, output),
            Allreduce::Doubling => self.double(input, output),
            Allreduce::Halving => {
                self.halve(input, output, items, |item| item * unit);
                self.spread(output, items, |item| item * unit, None);
            }
            Allreduce::TreeAndScatter => {
                self.halve(input, output, 1, |block| block * input.len);
                self.scatter_to_others(output, 0);
                self.allgather_among_others(output, 0);
            }
        }
    }

    /// Each sends to each. It takes one round, so ranks that share a core each need it only once.
    pub(super) fn allreduce_directly(&mut self, input: Span, output: Span) {
        self.send_to_each((self.rank + 1..self.size).chain(0..self.rank), input);
        let mut operands = Vec::from_iter((0..self.size).map(|rank| (rank..rank + 1, input)));
        for distance in 1..self.size {
            let from = self.below(distance);
            operands[from].1 = self.scratch(input.len);
            self.receive(from, operands[from].1);
        }
        self.wait();
        self.combine_all(0..self.size, &operands, output, input);
    }

    /// `output` counts only at the root.
    pub fn reduce(&mut self, layout: &Rc<Layout>, operands: Operands, output: Span, root: usize) {
        let (Operands { input, unit, commutes }, (segments, lanes)) =
            (operands, operands.segments_and_lanes(layout));
        let (hosts, len, place) = (lanes.layout.hosts(), segments.longest(), lanes.layout.locate(root));
        let (root_host, root) = (place.0, layout.in_plan(root));
        let lanes = if commutes { lanes.rooted_at(place) } else { lanes };
        let splits = len / unit >= hosts
            && NETWORK.halving(hosts, hosts, len) + NETWORK.fan(hosts, len - len / hosts)
                < NETWORK.tree(hosts, len);
        const STAGES: usize = 3;
        let spares = Vec::from_iter(
            (0..segments.count.min(STAGES)).map(|_| self.scratch(if self.rank == root { 0 } else { len })),
        );
        self.pipeline(segments.count, STAGES, move |plan, stage, segment| {
            let input = segments.part(input, segment);
            let work = match plan.rank == root {
                true => segments.part(output, segment),
                false => spares[segment % STAGES].part(0, input.len),
            };
            let (cut, sums) =
                (lanes.cut(input.len), if lanes.layout.neighbours() == 1 { input } else { work });
            match stage {
                0 => _ = lanes.reduce(plan, input, work, |lane| cut.start(lane)),
                1 => lanes.across(plan, |plan, lane| {
                    let (input, work) = (cut.part(sums, lane), cut.part(work, lane));
                    match splits {
                        true => plan.reduce_by_halving(input, work, unit, root_host),
                        false => plan.reduce_by_tree(input, work, commutes, root_host),
                    }
                }),
                _ if lanes.layout.host == root_host => (0..lanes.count).for_each(|lane| {
                    plan.pass((lanes.leader(lane), cut.part(work, lane)), (root, cut.part(work, lane)))
                }),
                _ => {}
            }
        });
    }

    fn reduce_by_tree(&mut self, input: Span, work: Span, commutes: bool, root: usize) {
        // Only a tree whose top is rank 0 keeps the ranks in order.
        let top = if commutes { root } else { 0 };
        let sum = self.rotated(top, |plan| plan.halve(input, work, 1, |block| block * input.len));
        self.pass((top, sum), (root, work));
    }

    fn reduce_by_halving(&mut self, input: Span, work: Span, unit: usize, root: usize) {
        let (size, shares) = (self.size, Cut { len: input.len, unit, count: self.size });
        self.halve(input, work, input.len / unit, |item| item * unit);
        self.among(
            seat_of(0..size, self.rank),
            size,
            |seat| rank_in_seat(0..size, seat),
            |plan| plan.fan_in(work, |seat| shares.start(seat), seat_of(0..size, root)),
        );
    }
}
