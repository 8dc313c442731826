//! Collectives that only move data.

use super::{Plan, SCRATCH, Span, Tree, doublings};

/// From here a broadcast is bound by bandwidth, and scatters before it gathers.
const LONG_BROADCAST: usize = 512 << 10;
/// Up to this block size, gathers and scatters go through a tree.
const SHORT_BLOCK: usize = 2048;
/// Up to this many ranks, a root talks to each directly.
const FEW_RANKS: usize = 8;
/// Up to this total, an all-gather takes logarithmic rounds; above it, neighbours only.
const SHORT_ALLGATHER: usize = 512 << 10;
/// Above this many ranks, an all-to-all of blocks up to [`RELAYED_BLOCK`] takes logarithmic rounds.
const MANY_RANKS: usize = 64;
const RELAYED_BLOCK: usize = 256;

/// Block `index` of `count` nearly equal ones.
fn share(data: Span, index: usize, count: usize) -> Span {
    let size = data.len.div_ceil(count);
    let start = (index * size).min(data.len);
    data.part(start, size.min(data.len - start))
}

impl Plan {
    /// Dissemination.
    pub fn barrier(&mut self) {
        let nothing = Span { buffer: SCRATCH, offset: 0, len: 0 };
        for distance in doublings(self.size) {
            self.exchange(self.above(distance), nothing, self.below(distance), nothing);
        }
    }

    pub fn broadcast(&mut self, data: Span, root: usize) {
        let (tree, size, relative) = (Tree::new(self, root), self.size, self.below(root));
        let scatters = data.len >= LONG_BROADCAST && size > 4;
        let piece = |first: usize, blocks: usize| {
            let (first, last) = (share(data, first, size), share(data, first + blocks - 1, size));
            if scatters { Span { len: last.offset + last.len - first.offset, ..first } } else { data }
        };
        if let Some(parent) = tree.parent {
            self.receive(self.below(parent), piece(relative, tree.span));
            self.wait();
        }
        for (distance, span) in tree.children().rev() {
            self.send(self.above(distance), piece(relative + distance, span));
        }
        if scatters {
            self.wait();
            // The root has every block, and its buffer may be read-only, so the ring is cut before it.
            for round in 0..size - 1 {
                if relative != size - 1 {
                    self.send(self.above(1), share(data, (relative + size - round) % size, size));
                }
                if relative != 0 {
                    self.receive(self.below(1), share(data, (relative + size - round - 1) % size, size));
                }
                self.wait();
            }
        }
    }

    /// `all` counts only at the root, where it holds a block per rank.
    pub fn gather(&mut self, mine: Span, all: Span, root: usize) {
        let block = if self.rank == root { all.len / self.size } else { mine.len };
        if block > SHORT_BLOCK || self.size <= FEW_RANKS {
            return self.gather_blocks(mine, |rank| all.part(rank * block, block), root);
        }
        let tree = Tree::new(self, root);
        let subtree = self.scratch(tree.span * block);
        self.copy(mine, subtree.part(0, block));
        for (distance, span) in tree.children() {
            self.receive(self.above(distance), subtree.part(distance * block, span * block));
        }
        self.wait();
        match tree.parent {
            Some(parent) => self.send(self.below(parent), subtree),
            None => self.rotate(subtree, all, (self.size - root) * block),
        }
    }

    /// `all` counts only at the root, where it holds a block per rank.
    pub fn scatter(&mut self, all: Span, mine: Span, root: usize) {
        let block = if self.rank == root { all.len / self.size } else { mine.len };
        if block > SHORT_BLOCK || self.size <= FEW_RANKS {
            return self.scatter_blocks(|rank| all.part(rank * block, block), mine, root);
        }
        let tree = Tree::new(self, root);
        let subtree = self.scratch(tree.span * block);
        match tree.parent {
            Some(parent) => {
                self.receive(self.below(parent), subtree);
                self.wait();
            }
            None => self.rotate(all, subtree, root * block),
        }
        for (distance, span) in tree.children().rev() {
            self.send(self.above(distance), subtree.part(distance * block, span * block));
        }
        self.copy(
            if self.rank == root { all.part(root * block, block) } else { subtree.part(0, block) },
            mine,
        );
    }

    /// Copies so that byte `first` comes first.
    fn rotate(&mut self, from: Span, into: Span, first: usize) {
        let rest = from.len - first;
        self.copy(from.part(first, rest), into.part(0, rest));
        self.copy(from.part(0, first), into.part(rest, first));
    }

    /// `block` is called only at the root.
    pub fn gather_blocks(&mut self, mine: Span, block: impl Fn(usize) -> Span, root: usize) {
        if self.rank != root {
            return self.send_any(root, mine);
        }
        self.with_each_other(|plan, distance| {
            plan.receive_any(plan.above(distance), block(plan.above(distance)))
        });
        self.copy(mine, block(root));
    }

    /// `block` is called only at the root.
    pub fn scatter_blocks(&mut self, block: impl Fn(usize) -> Span, mine: Span, root: usize) {
        if self.rank != root {
            return self.receive_any(root, mine);
        }
        self.with_each_other(|plan, distance| {
            plan.send_any(plan.above(distance), block(plan.above(distance)))
        });
        self.copy(block(root), mine);
    }

    pub fn allgather(&mut self, mine: Span, all: Span) {
        let (size, block) = (self.size, all.len / self.size);
        if all.len > SHORT_ALLGATHER || size <= 2 {
            return self.allgather_blocks(mine, |rank| all.part(rank * block, block));
        }
        self.copy(mine, all.part(self.rank * block, block));
        self.spread_by_doubling(all, |rank| rank * block);
    }

    /// Bruck's rounds with no rotation: a run of blocks that passes the end travels as two messages.
    /// `start` gives the offset of a rank's block in `all`, and for the size the end of the last.
    fn spread_by_doubling(&mut self, all: Span, start: impl Fn(usize) -> usize) {
        let size = self.size;
        let run = |first: usize, count: usize| {
            let end = (first + count).min(size);
            let wrapped = (first + count > size).then(|| all.part(0, start(first + count - size)));
            std::iter::once(all.part(start(first), start(end) - start(first))).chain(wrapped)
        };
        for distance in doublings(size) {
            let (count, to, from) =
                (distance.min(size - distance), self.below(distance), self.above(distance));
            run(self.rank, count).for_each(|data| self.send(to, data));
            run(from, count).for_each(|into| self.receive(from, into));
            self.wait();
        }
    }

    pub fn allgather_blocks(&mut self, mine: Span, block: impl Fn(usize) -> Span) {
        if self.size <= FEW_RANKS {
            return self.alltoall(|_| mine, block);
        }
        let lengths = (0..self.size).map(|rank| block(rank).len);
        if lengths.clone().sum::<usize>() <= SHORT_ALLGATHER {
            let (all, packed) = self.packed(lengths);
            self.copy(mine, packed[self.rank]);
            self.spread_by_doubling(all, |rank| {
                packed.get(rank).map_or(all.len, |at| at.offset - all.offset)
            });
            return packed.into_iter().enumerate().for_each(|(rank, from)| self.copy(from, block(rank)));
        }
        self.copy(mine, block(self.rank));
        for round in 0..self.size - 1 {
            self.exchange(
                self.above(1),
                block(self.below(round)),
                self.below(1),
                block(self.below(round + 1)),
            );
        }
    }

    /// An all-to-all whose blocks are all alike. With no `outgoing` it is in place.
    pub fn alltoall_evenly(&mut self, outgoing: Option<Span>, incoming: Span) {
        let size = self.size;
        let blocks = |all: Span| move |rank: usize| all.part(rank * (all.len / size), all.len / size);
        let relays = size > MANY_RANKS && incoming.len <= size * RELAYED_BLOCK;
        match outgoing {
            None if relays => self.relay(incoming, incoming),
            Some(outgoing) if relays && outgoing.len == incoming.len => self.relay(outgoing, incoming),
            Some(outgoing) => self.alltoall(blocks(outgoing), blocks(incoming)),
            None => self.alltoall_in_place(blocks(incoming)),
        }
    }

    /// Bruck's all-to-all: the block for the rank `d` places up moves on in the round of each bit of `d`.
    fn relay(&mut self, outgoing: Span, incoming: Span) {
        let (size, block) = (self.size, incoming.len / self.size);
        let [held, leaving, arriving] = [size, size / 2, size / 2].map(|blocks| self.scratch(blocks * block));
        self.rotate(outgoing, held, self.rank * block);
        for distance in doublings(size) {
            let runs = (distance..size).step_by(2 * distance).enumerate().map(|(index, first)| {
                let len = distance.min(size - first) * block;
                (held.part(first * block, len), index * distance * block)
            });
            let moving = runs.clone().map(|(run, _)| run.len).sum();
            runs.clone().for_each(|(run, at)| self.copy(run, leaving.part(at, run.len)));
            let (to, from) = (self.above(distance), self.below(distance));
            self.exchange(to, leaving.part(0, moving), from, arriving.part(0, moving));
            runs.for_each(|(run, at)| self.copy(arriving.part(at, run.len), run));
        }
        for distance in 0..size {
            self.copy(held.part(distance * block, block), incoming.part(self.below(distance) * block, block));
        }
    }

    pub fn alltoall(&mut self, outgoing: impl Fn(usize) -> Span, incoming: impl Fn(usize) -> Span) {
        self.with_each_other(|plan, distance| {
            let (to, from) = (plan.above(distance), plan.below(distance));
            plan.send_any(to, outgoing(to));
            plan.receive_any(from, incoming(from));
        });
        self.copy(outgoing(self.rank), incoming(self.rank));
    }

    /// Swaps with one partner at a time, so it needs room for only the largest block.
    pub fn alltoall_in_place(&mut self, block: impl Fn(usize) -> Span) {
        let (rank, size) = (self.rank, self.size);
        let spare = self.scratch((0..size).map(|other| block(other).len).max().unwrap_or(0));
        for other in (0..size).map(|round| (round + size - rank) % size).filter(|&other| other != rank) {
            let outgoing = spare.part(0, block(other).len);
            self.copy(block(other), outgoing);
            self.exchange(other, outgoing, other, block(other));
        }
    }

    /// Sparse exchanges are common, and an empty block is not worth a connection.
    fn send_any(&mut self, to: usize, data: Span) {
        if data.len > 0 {
            self.send(to, data);
        }
    }

    fn receive_any(&mut self, from: usize, into: Span) {
        if into.len > 0 {
            self.receive(from, into);
        }
    }

    fn with_each_other(&mut self, plan_for: impl FnMut(&mut Self, usize)) {
        self.in_windows(1..self.size, plan_for);
    }
}
