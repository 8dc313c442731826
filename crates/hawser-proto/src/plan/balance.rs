//! Allgather and reduce-scatter among a flat set of ranks whose blocks differ in length.
//!
//! In Bruck's rounds a rank sends a run of blocks from its own on, and in halving it takes in a run around its own. So
//! a long block, or a row of them, crosses one link in every round. Where that would overload a link, each *heavy*
//! block goes by itself, shared among all ranks, and the others are put in an order that spreads the long ones out.

use std::collections::VecDeque;

use super::bisection::{rank_in_seat, seat_of, shares_of};
use super::{Blocks, Cut, Plan, Span, doublings};

/// From here it is worth more rounds to spare a link.
const MIN_BALANCED_BYTES: usize = 32 << 10;
/// Each heavy block takes rounds of its own.
const MAX_HEAVY: usize = 8;

/// Whether no link has much more than its due, if `load` gives the bytes on that of each block's rank.
fn is_fair(blocks: &Blocks, count: usize, load: impl Fn(usize) -> usize) -> bool {
    let total = blocks.start(count);
    let is_usual = |index| blocks.get(index).len <= total / count / 3 * 4;
    count <= 2
        || total < MIN_BALANCED_BYTES
        || (0..count).all(is_usual)
        || (0..count).all(|index| load(index) <= (total - total / count) / 3 * 4)
}

struct Balance {
    heavy: Vec<usize>,
    /// Every block's index with its span, which is empty if it is heavy. No run of them is longer than its share of
    /// the whole by more than one block.
    light: Vec<(usize, Span)>,
}

impl Balance {
    fn new(blocks: &Blocks, count: usize) -> Self {
        let most = if count <= MAX_HEAVY { 0 } else { blocks.start(count) / MAX_HEAVY };
        let is_heavy = |&index: &usize| blocks.get(index).len > most;
        let span = |index| if is_heavy(&index) { Span::EMPTY } else { blocks.get(index) };
        let mut left = VecDeque::from_iter((0..count).map(|index| (index, span(index))));
        left.make_contiguous().sort_by_key(|(_, block)| block.len);
        let (total, mut placed) = (left.iter().map(|(_, block)| block.len).sum::<usize>(), 0);
        let light = (0..count).filter_map(|place| {
            let next = if placed * count <= total * place { left.pop_back() } else { left.pop_front() };
            next.inspect(|(_, block)| placed += block.len)
        });
        Self { light: light.collect(), heavy: (0..count).filter(is_heavy).collect() }
    }

    fn place_of(&self, index: usize) -> usize {
        self.light.iter().position(|&(other, _)| other == index).expect("every block has a place")
    }

    fn spans(&self) -> std::vec::IntoIter<Span> {
        Vec::from_iter(self.light.iter().map(|&(_, block)| block)).into_iter()
    }

    /// Room for the light blocks, and their places in it.
    fn room(&self, plan: &mut Plan) -> (Span, Blocks) {
        let room = plan.scratch(self.spans().map(|block| block.len).sum());
        (room, Blocks::cut(room, self.spans().map(|block| block.len)))
    }
}

impl Plan {
    /// `blocks` cut up `all`, by rank.
    pub(super) fn allgather_unevenly(&mut self, all: Span, blocks: &Blocks) {
        let size = self.size;
        let run = |first: usize, count: usize| {
            blocks.start(size.min(first + count)) - blocks.start(first)
                + blocks.start((first + count).saturating_sub(size))
        };
        let sent = |rank| doublings(size).map(|distance| run(rank, distance.min(size - distance))).sum();
        if is_fair(blocks, size, sent) {
            return self.bruck_allgather(all, |rank| blocks.start(rank));
        }
        let balance = Balance::new(blocks, size);
        for &root in &balance.heavy {
            self.scatter_to_others(blocks.get(root), root);
            self.allgather_among_others(blocks.get(root), root);
        }
        let ((room, packed), place) = (balance.room(self), balance.place_of(self.rank));
        self.copy(balance.light[place].1, packed.get(place));
        self.among(
            place,
            size,
            |place| balance.light[place].0,
            |plan| plan.bruck_allgather(room, |place| packed.start(place)),
        );
        self.unpack(room, balance.spans());
    }

    /// Reduces `all` in place, and leaves each rank the one of `blocks` that is for its seat. Halving gives the same
    /// bits wherever an item lies, so balancing changes none.
    pub(super) fn halve_unevenly(&mut self, all: Span, blocks: &Blocks, unit: usize) {
        let (size, seat) = (self.size, seat_of(0..self.size, self.rank));
        let rank_in = |seat| rank_in_seat(0..size, seat);
        let received = |seat| {
            shares_of(size, rank_in(seat))
                .map(|share| blocks.start(share.end) - blocks.start(share.start))
                .sum()
        };
        if is_fair(blocks, size, received) {
            self.halve(all, all, size, |seat| blocks.start(seat));
            return;
        }
        let balance = Balance::new(blocks, size);
        for &owner in &balance.heavy {
            let block = blocks.get(owner);
            let shares = Cut { len: block.len, unit, count: size };
            self.halve(block, block, block.len / unit, |item| item * unit);
            self.among(seat, size, rank_in, |plan| plan.fan_in(block, |seat| shares.start(seat), owner));
        }
        let (room, packed) = balance.room(self);
        self.pack(balance.spans(), room);
        self.halve(room, room, size, |seat| packed.start(seat));
        for place in [seat].into_iter().chain(Some(balance.place_of(seat)).filter(|&place| place != seat)) {
            let (owner, block) = balance.light[place];
            self.pass((rank_in(place), packed.get(place)), (rank_in(owner), block));
        }
    }
}
