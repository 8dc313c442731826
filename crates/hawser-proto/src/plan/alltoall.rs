//! All-to-all, with its `v` and `w` forms. Blocks go directly within a host, and by [`Routes`] between hosts.
//!
//! In a `v` form the ranks first agree on how dense the exchange is. A sparse one goes directly everywhere, and so do
//! the few blocks of a dense one that are far longer than the rest.

use std::rc::Rc;

use super::cost::{HOST, NETWORK};
use super::routes::Routes;
use super::{Blocks, Layout, Operands, Plan, Span};

/// Peers that one rank has transfers open with at a time, and that it may have in a sparse exchange.
const WINDOW: usize = 32;
const MAX_RADIX: usize = 32;
/// Bruck's rounds hold a rank's data three times over.
const MAX_BRUCK_BYTES: usize = 4 << 20;
/// An exchange among more than one in this many ranks is not sparse, and a block is not long unless it is this many
/// times the mean.
const SPARSENESS: usize = 4;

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
        let (size, routes) = (layout.size(), Routes::new(layout, len));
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
        self.route(routes, outgoing, incoming, None);
    }

    fn alltoall_unevenly(&mut self, layout: &Rc<Layout>, outgoing: Option<Blocks>, incoming: Blocks) {
        let distant = (0..layout.hosts()).filter(|&host| host != layout.host);
        let distant = distant.flat_map(|host| layout.positions(host..host + 1)).map(|at| layout.rank_at(at));
        let (mut partners, mut total) = (0, 0);
        for blocks in outgoing.iter().chain([&incoming]) {
            let lengths = distant.clone().map(|rank| blocks.get(rank).len);
            partners = lengths.clone().filter(|&len| len > 0).count().max(partners);
            total = lengths.sum::<usize>().max(total);
        }
        let (input, layout) = (self.store([partners, total].into_iter()), layout.clone());
        self.allreduce(&layout, Operands { input, unit: size_of::<usize>(), commutes: true }, input);
        self.after_reading(input, move |plan, greatest| {
            let (partners, total, distant) = (greatest[0], greatest[1], layout.size() - layout.most);
            if partners <= WINDOW.min(distant / SPARSENESS) {
                return plan.exchange_at_once(&layout, outgoing, incoming, |_, _| true);
            }
            let mean = total.div_ceil(distant);
            plan.route(
                Routes::new(&layout, mean),
                outgoing,
                incoming,
                Some((total / WINDOW).max(SPARSENESS * mean)),
            );
        });
    }

    /// Blocks above `longest` go directly, like those within the host.
    fn route(&mut self, routes: Routes, outgoing: Option<Blocks>, incoming: Blocks, longest: Option<usize>) {
        let layout = routes.layout.clone();
        routes.plan(self, outgoing.clone().unwrap_or(incoming.clone()), incoming.clone(), longest);
        self.then(move |plan| {
            let neighbours =
                Vec::from_iter((0..layout.neighbours()).map(|index| layout.rank_on(layout.host, index)));
            plan.exchange_at_once(&layout, outgoing, incoming, move |rank, len| {
                len > longest.unwrap_or(usize::MAX) || neighbours.binary_search(&rank).is_ok()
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
        self.among(
            own,
            layout.size(),
            |rank| layout.in_plan(rank),
            |plan| {
                others
                    .clone()
                    .for_each(|distance| plan.send_any(plan.above(distance), outgoing(plan.above(distance))));
                others.for_each(|distance| {
                    plan.receive_any(plan.below(distance), incoming(plan.below(distance)))
                });
            },
        );
        if distances.start == 0 {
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
