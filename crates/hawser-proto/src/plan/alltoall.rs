//! All-to-all, with its `v` and `w` forms. Blocks go directly within a host, and by [`Routes`] between hosts.
//!
//! In a `v` form the ranks first agree on a length for each host, which only a few blocks of any rank there exceed.
//! Blocks above that of both their hosts go directly. So a sparse exchange, whose lengths are 0, needs no routes.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::rc::Rc;

use super::cost::{HOST, NETWORK};
use super::routes::{MAX_PARTNERS, Routes};
use super::{Blocks, Layout, Operands, Plan, Span};

/// Peers that one rank has transfers open with at a time.
const WINDOW: usize = 32;
const EARLY_COPY_BYTES: usize = 4096;
const MAX_RADIX: usize = 32;
/// Bruck's rounds hold a rank's data three times over.
const MAX_BRUCK_BYTES: usize = 4 << 20;
/// Sending to more than one in this many ranks is not sparse, nor is receiving from as many, and a block is not long
/// unless it is this many times the usual.
const SPARSENESS: usize = 4;
/// A small job allows a rank this many direct partners, which with those of the routes fit the least limit on
/// connections. A larger one allows one for every [`RANKS_PER_PARTNER`], up to [`MAX_PARTNERS`].
const FEW_PARTNERS: usize = 48;
const RANKS_PER_PARTNER: usize = 8;

/// The least length that at most `count` of these exceed.
fn exceeded_by(count: usize, lengths: impl Iterator<Item = usize>) -> usize {
    let mut longest = BinaryHeap::from(vec![Reverse(0); count + 1]);
    for len in lengths.filter(|&len| len > 0) {
        if let Some(mut least) = longest.peek_mut().filter(|least| least.0 < len) {
            least.0 = len;
        }
    }
    longest.peek().map_or(0, |least| least.0)
}

/// Of this rank's blocks for and from other hosts: the length above which they may go directly, and their bytes in the
/// fuller direction.
fn survey(layout: &Layout, outgoing: &Blocks, incoming: &Blocks) -> (usize, usize) {
    let own = layout.positions(layout.host..layout.host + 1);
    let ranks = (0..own.start).chain(own.end..layout.size()).map(|position| layout.rank_at(position));
    let [sent, received] = [outgoing, incoming].map(|blocks| ranks.clone().map(|rank| blocks.get(rank).len));
    let distant = layout.size() - layout.most;
    let partners = (distant / RANKS_PER_PARTNER).clamp(FEW_PARTNERS, MAX_PARTNERS);
    let mut usual =
        exceeded_by(partners, sent.clone().zip(received.clone()).map(|(one, other)| one.max(other)));
    if distant / SPARSENESS < partners {
        usual = [sent.clone(), received.clone()]
            .map(|lengths| exceeded_by(distant / SPARSENESS, lengths))
            .into_iter()
            .fold(usual, usize::max);
    }
    (usual.saturating_mul(SPARSENESS), usize::max(sent.sum(), received.sum()))
}

impl Plan {
    /// With no `outgoing` it is in place. Unless the blocks are all alike, its reductions take the greatest `usize`.
    pub fn alltoall(&mut self, layout: &Rc<Layout>, outgoing: Option<Blocks>, incoming: Blocks) {
        let is_one_level = layout.hosts() == 1 || layout.most == 1 && !Routes::are_relayed(layout);
        let Blocks::Even { all, len } = incoming else {
            return match is_one_level {
                true => self.exchange_in_windows(layout, outgoing, incoming),
                false => self.alltoall_unevenly(layout, outgoing, incoming),
            };
        };
        let own = layout.own_rank();
        if let Some(mismatched) =
            outgoing.as_ref().map(|blocks| blocks.get(own)).filter(|block| block.len != len)
        {
            return self.copy(mismatched, incoming.get(own));
        }
        let (size, routes) = (layout.size(), Routes::new(layout, len, None));
        let link = if layout.hosts() == 1 { &HOST } else { &NETWORK };
        let otherwise = if is_one_level {
            link.time(size.div_ceil(WINDOW), size, all.len)
        } else {
            routes.modelled_time()
        };
        // Among hosts of several ranks, Bruck's rounds would give a rank several partners on one.
        let radices = (2..=MAX_RADIX.min(size - 1)).filter(|_| layout.hosts() == 1 || layout.most == 1);
        let by_bruck = radices.map(|radix| (link.bruck_alltoall(size, radix, all.len), radix)).min();
        if let Some((_, radix)) = by_bruck.filter(|&(time, _)| time < otherwise && all.len <= MAX_BRUCK_BYTES)
        {
            let outgoing = outgoing.and_then(|blocks| blocks.whole()).unwrap_or(all);
            return self.among(
                own,
                size,
                |rank| layout.in_plan(rank),
                |plan| plan.bruck_alltoall(outgoing, all, radix),
            );
        }
        if is_one_level {
            return self.exchange_in_windows(layout, outgoing, incoming);
        }
        self.route(routes, outgoing, incoming);
    }

    fn alltoall_unevenly(&mut self, layout: &Rc<Layout>, outgoing: Option<Blocks>, incoming: Blocks) {
        let (limit, total) = survey(layout, outgoing.as_ref().unwrap_or(&incoming), &incoming);
        let layout = layout.clone();
        self.agree(&layout.clone(), [limit, !limit, total].into_iter(), move |plan, greatest| {
            let (highest, lowest, mean) =
                (greatest[0], !greatest[1], greatest[2].div_ceil(layout.size() - layout.most));
            if highest == 0 {
                return plan.exchange_at_once(&layout, outgoing, incoming, |_, _| true);
            }
            let (hosts, own, members) = (layout.hosts(), layout.host, layout.clone());
            let route = move |plan: &mut Self, limits: Vec<usize>| {
                // Both ends of a block must choose alike.
                let longest = limits.iter().map(|&limit| limit.max(limits[own])).collect();
                plan.route(Routes::new(&layout, mean, Some(longest)), outgoing, incoming);
            };
            // A word for each host is worth sending only if the ranks differ much.
            match highest / SPARSENESS <= lowest {
                true => route(plan, vec![highest; hosts]),
                false => {
                    plan.agree(&members, (0..hosts).map(|host| if host == own { limit } else { 0 }), route)
                }
            }
        });
    }

    /// Plans the rest with the greatest that any rank has of each value.
    fn agree(
        &mut self,
        layout: &Rc<Layout>,
        values: impl Iterator<Item = usize>,
        build: impl FnOnce(&mut Self, Vec<usize>) + 'static,
    ) {
        let input = self.store(values);
        self.allreduce(layout, Operands { input, unit: size_of::<usize>(), commutes: true }, input);
        self.after_reading(input, build);
    }

    /// Blocks that the routes leave go directly, like those within the host.
    fn route(&mut self, routes: Routes, outgoing: Option<Blocks>, incoming: Blocks) {
        routes.clone().plan(self, outgoing.clone().unwrap_or(incoming.clone()), incoming.clone());
        self.then(move |plan| {
            let (layout, mut direct) = (&routes.layout, Vec::new());
            let length = |rank| {
                outgoing.iter().fold(incoming.get(rank).len, |len, blocks| len.max(blocks.get(rank).len))
            };
            for host in 0..layout.hosts() {
                let longest = if host == layout.host { 0 } else { routes.longest(host) };
                let ranks = layout.positions(host..host + 1).map(|position| layout.rank_at(position));
                if longest < usize::MAX {
                    direct.extend(ranks.filter(|&rank| length(rank) > longest).map(|rank| (rank, longest)));
                }
            }
            direct.sort_unstable();
            plan.exchange_at_once(layout, outgoing, incoming, move |rank, len| {
                direct.binary_search_by_key(&rank, |&(rank, _)| rank).is_ok_and(|at| len > direct[at].1)
            })
        });
    }

    /// For blocks that `goes` picks by their rank and length, which are known to be few.
    fn exchange_at_once(
        &mut self,
        layout: &Rc<Layout>,
        outgoing: Option<Blocks>,
        incoming: Blocks,
        goes: impl Fn(usize, usize) -> bool + 'static,
    ) {
        let picked = move |blocks: &Blocks, rank| {
            Some(blocks.get(rank)).filter(|block| goes(rank, block.len)).unwrap_or(Span::EMPTY)
        };
        match outgoing {
            Some(outgoing) => {
                self.exchange_window(layout, 0..layout.size(), &|rank| picked(&outgoing, rank), &|rank| {
                    picked(&incoming, rank)
                })
            }
            None => self.swap_each(layout, move |rank| picked(&incoming, rank)),
        }
    }

    fn exchange_in_windows(&mut self, layout: &Rc<Layout>, outgoing: Option<Blocks>, incoming: Blocks) {
        match outgoing {
            Some(outgoing) => {
                self.exchange_directly(layout, move |rank| outgoing.get(rank), move |rank| incoming.get(rank))
            }
            None => self.swap_each(layout, move |rank| incoming.get(rank)),
        }
    }

    /// Waits after every few peers, so that a rank never has transfers open with thousands.
    pub(super) fn exchange_directly(
        &mut self,
        layout: &Rc<Layout>,
        outgoing: impl Fn(usize) -> Span + 'static,
        incoming: impl Fn(usize) -> Span + 'static,
    ) {
        let (layout, size) = (layout.clone(), layout.size());
        self.for_each(0..size.div_ceil(WINDOW), move |plan, window| {
            plan.exchange_window(
                &layout,
                window * WINDOW..size.min((window + 1) * WINDOW),
                &outgoing,
                &incoming,
            )
        });
    }

    /// With the ranks these `distances` up and down the ring. This rank's own block is copied while the others travel.
    fn exchange_window(
        &mut self,
        layout: &Layout,
        distances: std::ops::Range<usize>,
        outgoing: &impl Fn(usize) -> Span,
        incoming: &impl Fn(usize) -> Span,
    ) {
        let (own, others) = (layout.own_rank(), distances.start.max(1)..distances.end);
        // A short copy hides in the wait for the others' blocks. A long one must not keep them from theirs.
        let copies_early = distances.start == 0 && outgoing(own).len <= EARLY_COPY_BYTES;
        let among = |plan: &mut Self, step: &dyn Fn(&mut Self, usize)| {
            let steps = |plan: &mut Self| others.clone().for_each(|distance| step(plan, distance));
            plan.among(own, layout.size(), |rank| layout.in_plan(rank), steps)
        };
        among(self, &|plan, distance| plan.send_any(plan.above(distance), outgoing(plan.above(distance))));
        if copies_early {
            self.copy(outgoing(own), incoming(own));
        }
        among(self, &|plan, distance| plan.receive_any(plan.below(distance), incoming(plan.below(distance))));
        if distances.start == 0 && !copies_early {
            self.copy(outgoing(own), incoming(own));
        }
    }

    /// In place. It swaps with one partner at a time, and so needs room for only one block.
    fn swap_each(&mut self, layout: &Rc<Layout>, block: impl Fn(usize) -> Span + 'static) {
        let (layout, own, size) = (layout.clone(), layout.own_rank(), layout.size());
        self.for_each(0..size, move |plan, round| {
            let other = (round + size - own) % size;
            if other != own && block(other).len > 0 {
                let spare = plan.scratch(block(other).len);
                plan.copy(block(other), spare);
                plan.send(layout.in_plan(other), spare);
                plan.receive(layout.in_plan(other), block(other));
            }
        });
    }
}
