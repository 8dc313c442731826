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
/// Peers that one rank has transfers open with at a time.
const WINDOW: usize = 32;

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
            return self.send(root, mine);
        }
        self.with_each_other(|plan, distance| {
            plan.receive(plan.above(distance), block(plan.above(distance)))
        });
        self.copy(mine, block(root));
    }

    /// `block` is called only at the root.
    pub fn scatter_blocks(&mut self, block: impl Fn(usize) -> Span, mine: Span, root: usize) {
        if self.rank != root {
            return self.receive(root, mine);
        }
        self.with_each_other(|plan, distance| plan.send(plan.above(distance), block(plan.above(distance))));
        self.copy(block(root), mine);
    }

    pub fn allgather(&mut self, mine: Span, all: Span) {
        let (size, block) = (self.size, all.len / self.size);
        if all.len > SHORT_ALLGATHER || size <= 2 {
            return self.allgather_blocks(mine, |rank| all.part(rank * block, block));
        }
        self.copy(mine, all.part(self.rank * block, block));
        // Bruck's rounds with no rotation: a run of blocks that passes the end travels as two messages.
        let run = |first: usize, count: usize| {
            let before_end = count.min(size - first);
            let wrapped = (count > before_end).then(|| all.part(0, (count - before_end) * block));
            std::iter::once(all.part(first * block, before_end * block)).chain(wrapped)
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

    pub fn alltoall(&mut self, outgoing: impl Fn(usize) -> Span, incoming: impl Fn(usize) -> Span) {
        self.with_each_other(|plan, distance| {
            let (to, from) = (plan.above(distance), plan.below(distance));
            // Sparse exchanges are common, and an empty block is not worth a connection.
            if outgoing(to).len > 0 {
                plan.send(to, outgoing(to));
            }
            if incoming(from).len > 0 {
                plan.receive(from, incoming(from));
            }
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

    fn with_each_other(&mut self, mut plan_for: impl FnMut(&mut Self, usize)) {
        for distance in 1..self.size {
            plan_for(self, distance);
            if distance % WINDOW == 0 {
                self.wait();
            }
        }
    }
}
