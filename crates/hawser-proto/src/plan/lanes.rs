//! How the ranks of a host share a vector's way across the network.
//!
//! The vector is cut into *lanes*. Each lane has a *leader* on every host, and only the leaders of one lane talk to each
//! other. So each byte crosses a host's link once, and a long vector keeps several cores and rails busy.

use std::rc::Rc;

use super::bisection::{rank_in_seat, seat_with};
use super::cost::{HOST, Time, cheapest};
use super::host_tree::{self, HostTree};
use super::{Cut, Layout, Plan, Span};

/// Enough for every rail of a host, and few enough to keep its connections in the adapter's cache.
const MAX_LANES: usize = 16;
/// A lane's messages between hosts are about this long at least, so that headers count for little.
const LANE_MESSAGE_BYTES: usize = 16 << 10;

/// What moves within a host.
#[derive(Clone, Copy)]
pub(super) struct Load {
    /// Of one segment.
    pub len: usize,
    /// It may be cut at multiples of this.
    pub unit: usize,
    pub is_pipelined: bool,
}

#[derive(Clone)]
pub(super) struct Lanes {
    pub layout: Rc<Layout>,
    pub count: usize,
    load: Load,
    /// The index of the first lane's leader. On a lone host it can be the root.
    first: usize,
}

impl Lanes {
    /// As many as pay, up to `limit`.
    pub fn new(layout: &Rc<Layout>, load: Load, limit: usize) -> Self {
        let paying =
            if layout.hosts() == 1 { 1 } else { load.len / (LANE_MESSAGE_BYTES * layout.hosts().min(8)) };
        let count = paying.min(limit).min(MAX_LANES).min(layout.fewest).max(1);
        Self { layout: layout.clone(), count, load, first: 0 }
    }

    /// Spares a lone host the hop between its leader and a root.
    pub fn rooted_at(self, (_, index): (usize, usize)) -> Self {
        Self { first: if self.layout.hosts() == 1 { index } else { 0 }, ..self }
    }

    /// For a vector of `len` bytes.
    pub fn cut(&self, len: usize) -> Cut {
        Cut { len, unit: self.load.unit, count: self.count }
    }

    /// The index of the rank that the bisection leaves with one of `blocks`.
    fn owner(&self, host: usize, block: usize, blocks: usize) -> usize {
        let ranks = self.layout.ranks_on(host);
        (rank_in_seat(0..ranks, seat_with(block, blocks, ranks)) + self.first) % ranks
    }

    /// The plan's number for a lane's leader on this host.
    pub fn leader(&self, lane: usize) -> usize {
        self.layout.neighbour(self.owner(self.layout.host, lane, self.count))
    }

    /// The lane that this rank leads.
    pub fn own(&self) -> Option<usize> {
        (0..self.count).find(|&lane| self.owner(self.layout.host, lane, self.count) == self.layout.index)
    }

    /// If this rank leads a lane, plans a stage among that lane's leaders, with the hosts' numbers for ranks.
    pub fn across(&self, plan: &mut Plan, build: impl FnOnce(&mut Plan, usize)) {
        let (layout, Some(lane)) = (&self.layout, self.own()) else { return };
        let leader = |host| layout.member(host, self.owner(host, lane, self.count));
        plan.among(layout.host, layout.hosts(), leader, |plan| build(plan, lane));
    }

    /// Into how many parts each lane is cut for the host's ranks to work on, or `None` for the host's tree.
    fn choose(&self, is_broadcast: bool) -> (Option<usize>, Time) {
        let (ranks, Load { len, unit, is_pipelined }) = (self.layout.neighbours(), self.load);
        let most = (ranks.min(len / unit) / self.count).max(1);
        let regrouping = HOST.time(1, most, (len - len / most) / self.count);
        let tree = (self.count == 1 && !is_pipelined && ranks > 2)
            .then(|| host_tree::modelled_time(ranks, len, is_broadcast));
        let candidates = [
            (None, tree),
            (Some(1), Some(HOST.halving(ranks, self.count, len))),
            (Some(most), Some(HOST.halving(ranks, self.count * most, len) + regrouping)),
        ];
        cheapest(candidates.map(|(parts, time)| ((parts, time.unwrap_or(0)), time)))
    }

    /// Of a reduction and then a broadcast within the host.
    pub fn modelled_time(&self) -> Time {
        self.choose(false).1 + self.choose(true).1
    }

    /// Where each block starts, if lanes begin as `start` says and have `parts` each.
    fn block_start(&self, parts: usize, start: impl Fn(usize) -> usize) -> impl Fn(usize) -> usize {
        move |block| match (block / parts, block % parts) {
            (lane, 0) => start(lane),
            (lane, part) => {
                start(lane) + Cut { count: parts, ..self.cut(start(lane + 1) - start(lane)) }.start(part)
            }
        }
    }

    /// Shows `pass` the blocks that concern this rank and are not at their lanes' leaders: the leader, the owner, and
    /// the bytes.
    fn for_each_stray(
        &self,
        parts: usize,
        start: impl Fn(usize) -> usize,
        data: Span,
        mut pass: impl FnMut(usize, usize, Span),
    ) {
        let owner = |block| self.owner(self.layout.host, block, self.count * parts);
        for block in (0..self.count * parts).filter(|block| block % parts > 0) {
            pass(owner(block - block % parts), owner(block), data.range(start(block)..start(block + 1)));
        }
    }

    /// Reduces the host's vectors. Returns the vector in which a leader has its lane: `work`, or else `input`.
    pub fn reduce(&self, plan: &mut Plan, input: Span, work: Span, start: impl Fn(usize) -> usize) -> Span {
        plan.within_host(&self.layout, |plan| {
            let (Some(parts), _) = self.choose(false) else {
                return HostTree::in_order(plan, &self.layout.domains, self.first).reduce(plan, input, work);
            };
            let start = self.block_start(parts, start);
            let sums = plan.rotated(self.first, |plan| plan.halve(input, work, self.count * parts, &start));
            self.for_each_stray(parts, start, sums, |leader, owner, block| {
                plan.pass((owner, block), (leader, block))
            });
            sums
        })
    }

    /// Gives the host's ranks every lane from its leader. The rank whose index is `holder` has them all already.
    pub fn spread(&self, plan: &mut Plan, data: Span, start: impl Fn(usize) -> usize, holder: Option<usize>) {
        plan.within_host(&self.layout, |plan| {
            let (Some(parts), _) = self.choose(true) else {
                return HostTree::by_domain(plan, &self.layout.domains, self.first)
                    .broadcast(plan, data, holder);
            };
            let (start, ranks) = (self.block_start(parts, start), plan.size);
            self.for_each_stray(parts, &start, data, |leader, owner, block| {
                if holder != Some(owner) {
                    plan.pass((leader, block), (owner, block));
                }
            });
            plan.wait();
            let holder = holder.map(|holder| (holder + ranks - self.first) % ranks);
            plan.rotated(self.first, |plan| plan.spread(data, self.count * parts, start, holder));
        })
    }
}
