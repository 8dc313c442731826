//! Collectives that reduce. Unless the operation commutes, lower ranks are always on the left.

use super::{Plan, Span, Step, Tree, doublings};

/// From here ranks split the vector among them, which halves the traffic but doubles the rounds.
pub(super) const LONG_VECTOR: usize = 16 << 10;
/// Below this many bytes a rank, a reduce-scatter is better off with few rounds than with little traffic.
const SHORT_SHARE: usize = 2048;

/// Up to these, the ranks of one node do best to send their whole operand to each other: it takes one
/// round, and ranks that share a core each need it only once.
pub const DIRECT_RANKS: usize = 8;
pub const DIRECT_BYTES: usize = 256;

/// One rank's contiguous input, and how it may be combined.
#[derive(Clone, Copy, Debug)]
pub struct Operands {
    /// Never written, unless it is the output too.
    pub input: Span,
    /// The input may be split at multiples of this.
    pub unit: usize,
    pub commutes: bool,
}

/// The power-of-two set of ranks that remains when the first few pairs of neighbours have merged.
struct Core {
    size: usize,
    pairs: usize,
    /// Stays in the core even if it is the second of a pair.
    keep: Option<usize>,
}

impl Core {
    #[inline]
    fn new(ranks: usize, keep: Option<usize>) -> Self {
        let size = 1 << ranks.ilog2();
        Self { size, pairs: ranks - size, keep }
    }

    #[inline]
    fn rank(&self, member: usize) -> usize {
        if member < self.pairs {
            2 * member + usize::from(self.keep == Some(2 * member + 1))
        } else {
            member + self.pairs
        }
    }

    #[inline]
    fn member(&self, rank: usize) -> usize {
        if rank < 2 * self.pairs { rank / 2 } else { rank - self.pairs }
    }
}

/// Shows `merge` the pairs of ranks whose operands are combined, in the butterfly's order, and whether it is
/// the last. The result takes the left one's place.
fn merges(ranks: usize, mut merge: impl FnMut(usize, usize, bool)) {
    let core = Core::new(ranks, None);
    (0..core.pairs).for_each(|pair| merge(2 * pair, 2 * pair + 1, false));
    for distance in doublings(core.size) {
        for left in (0..core.size).step_by(2 * distance) {
            merge(core.rank(left), core.rank(left + distance), 2 * distance == core.size);
        }
    }
}

/// The bytes that `member` is left with after halving `whole` at each distance below `distance`.
fn owned(whole: usize, unit: usize, member: usize, distance: usize) -> (usize, usize) {
    doublings(distance).fold((0, whole), |(offset, len), bit| {
        let lower = len / unit / 2 * unit;
        if member & bit == 0 { (offset, lower) } else { (offset + lower, len - lower) }
    })
}

impl Plan {
    /// `into = theirs op mine`, or the other way round if `from` is the higher rank.
    #[inline]
    fn merge(&mut self, from: usize, theirs: Span, mine: Span, into: Span) {
        let (left, right) = if from < self.rank { (theirs, mine) } else { (mine, theirs) };
        self.steps.push(Step::Reduce { left, right, into });
    }

    pub fn allreduce(&mut self, operands: Operands, output: Span) {
        self.butterfly(operands, output, None);
    }

    /// Among two to [`DIRECT_RANKS`] ranks. Each sends to each, and it gives the same
    /// bits as [`Self::allreduce`].
    pub fn allreduce_directly(&mut self, input: Span, output: Span) {
        (1..self.size).for_each(|distance| self.send(self.above(distance), input));
        let mut sums = [input; DIRECT_RANKS];
        sums[..self.size].fill_with(|| self.scratch(input.len));
        (1..self.size).for_each(|distance| self.receive(self.below(distance), sums[self.below(distance)]));
        self.wait();
        let mut operands = sums;
        operands[self.rank] = input;
        merges(self.size, |left, right, is_last| {
            let into = if is_last { output } else { sums[left] };
            self.steps.push(Step::Reduce { left: operands[left], right: operands[right], into });
            operands[left] = into;
        });
    }

    /// `output` counts only at the root.
    pub fn reduce(&mut self, operands: Operands, output: Span, root: usize) {
        let Operands { input, commutes, .. } = operands;
        if self.splits(operands) && self.size > 2 {
            let output = if self.rank == root { output } else { self.scratch(input.len) };
            return self.butterfly(operands, output, Some(root));
        }
        // Only a tree rooted at rank 0 keeps the ranks in order.
        let top = if commutes { root } else { 0 };
        let tree = Tree::new(self, top);
        let mut mine = input;
        if tree.span > 1 {
            let (theirs, sum) =
                (self.scratch(input.len), if self.rank == root { output } else { self.scratch(input.len) });
            for (distance, _) in tree.children() {
                self.steps.push(Step::MayFuse);
                self.receive(self.above(distance), theirs);
                self.wait();
                self.merge(self.above(distance), theirs, mine, sum);
                mine = sum;
            }
        }
        match tree.parent {
            Some(parent) => self.send(self.below(parent), mine),
            None if top == root => self.copy(mine, output),
            None => self.send(root, mine),
        }
        if self.rank == root && top != root {
            self.wait();
            self.receive(top, output);
        }
    }

    #[inline]
    fn splits(&self, Operands { input, unit, .. }: Operands) -> bool {
        input.len >= LONG_VECTOR && input.len / unit >= self.size
    }

    /// Recursive doubling for short vectors; for long ones, recursive halving and then its mirror image
    /// (Rabenseifner). With a root, only that rank's output is complete.
    #[inline]
    fn butterfly(&mut self, operands: Operands, output: Span, root: Option<usize>) {
        let Operands { input, unit, .. } = operands;
        let core = Core::new(self.size, root);
        let (me, neighbour, splits) = (core.member(self.rank), self.rank ^ 1, self.splits(operands));
        if core.rank(me) != self.rank {
            self.send(neighbour, input);
            if root.is_none() {
                self.wait();
                self.receive(neighbour, output);
            }
            return;
        }
        let paired = me < core.pairs;
        let spare = self.scratch(if splits && !paired { input.len / 2 + unit } else { input.len });
        // While the output holds nothing, the other rank's data can land where the result will be.
        let landing = |mine: Span, into: Span| if mine == into { spare.part(0, into.len) } else { into };
        let mut mine = input;
        if paired {
            let theirs = landing(mine, output);
            self.receive(neighbour, theirs);
            self.wait();
            self.merge(neighbour, theirs, mine, output);
            mine = output;
        }
        let share = |of: Span, member: usize, distance: usize| {
            let (offset, len) =
                if splits { owned(input.len, unit, member, 2 * distance) } else { (0, input.len) };
            of.part(offset, len)
        };
        for distance in doublings(core.size) {
            let other = core.rank(me ^ distance);
            let (kept, into) = (share(mine, me, distance), share(output, me, distance));
            let theirs = landing(kept, into);
            self.send(other, share(mine, me ^ distance, distance));
            if splits {
                self.steps.push(Step::MayFuse);
            }
            self.receive(other, theirs);
            self.wait();
            self.merge(other, theirs, kept, into);
            mine = output;
        }
        self.copy(mine, output);
        for distance in doublings(if splits { core.size } else { 1 }).rev() {
            let other = core.rank(me ^ distance);
            let (done, missing) = (share(output, me, distance), share(output, me ^ distance, distance));
            match root.map(|root| (core.member(root) ^ me) & distance == 0) {
                None => self.send(other, done),
                Some(false) => return self.send(other, done),
                Some(true) => {}
            }
            self.receive(other, missing);
            self.wait();
        }
        if paired && root.is_none() {
            self.send(neighbour, output);
        }
    }

    /// Rank `r` gets bytes `starts[r]..starts[r + 1]` of the result. `output` may be the start of the input.
    pub fn reduce_scatter(&mut self, operands: Operands, starts: &[usize], output: Span) {
        let input = operands.input;
        let block = |of: Span, rank: usize| of.part(starts[rank], starts[rank + 1] - starts[rank]);
        if !operands.commutes || input.len < LONG_VECTOR.max(self.size * SHORT_SHARE) {
            let all = self.scratch(input.len);
            self.allreduce(operands, all);
            self.wait();
            return self.copy(block(all, self.rank), output);
        }
        let theirs = self.scratch(output.len);
        let sum = if output.buffer == input.buffer { self.scratch(output.len) } else { output };
        let mut mine = block(input, self.rank);
        for distance in 1..self.size {
            let (to, from) = (self.above(distance), self.below(distance));
            self.exchange(to, block(input, to), from, theirs);
            self.merge(from, theirs, mine, sum);
            mine = sum;
        }
        self.copy(mine, output);
    }

    /// An exclusive scan leaves rank 0's output alone.
    pub fn scan(&mut self, input: Span, output: Span, inclusive: bool) {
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
            self.merge(from, theirs, passed, passed);
            match (inclusive, distance) {
                (true, _) => {}
                (false, 1) => self.copy(theirs, output),
                (false, _) => self.merge(from, theirs, output, output),
            }
        }
    }
}
