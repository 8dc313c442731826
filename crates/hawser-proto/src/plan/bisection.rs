//! Recursive halving and doubling, for any number of ranks and with the operands in rank order.
//!
//! The ranks are cut into two halves, the lower with the odd one, and each half again. Level by level from the bottom,
//! two halves merge. Their ranks take *seats* in turn, one from each. A half shares the vector evenly among its seats,
//! so a rank's new share lies within its old one, and within those of its two new neighbours. It therefore takes
//! `ceil(log2(ranks))` rounds, and no byte travels twice.

use std::ops::Range;

use super::{Merge, Plan, Span, log, overlap};

pub(super) fn halves(ranks: &Range<usize>) -> [Range<usize>; 2] {
    let middle = ranks.start + ranks.len().div_ceil(2);
    [ranks.start..middle, middle..ranks.end]
}

/// The seat of a rank among `ranks`, and so the share that it is left with.
pub(super) fn seat_of(ranks: Range<usize>, rank: usize) -> usize {
    if ranks.len() == 1 {
        return 0;
    }
    let [lower, upper] = halves(&ranks);
    if rank < upper.start { 2 * seat_of(lower, rank) } else { 2 * seat_of(upper, rank) + 1 }
}

pub(super) fn rank_in_seat(mut ranks: Range<usize>, mut seat: usize) -> usize {
    while seat > 0 {
        (ranks, seat) = (halves(&ranks)[seat % 2].clone(), seat / 2);
    }
    ranks.start
}

/// The seat that is left with one of `blocks`.
pub(super) fn seat_with(block: usize, blocks: usize, seats: usize) -> usize {
    block * seats / blocks
}

/// The merge of two halves, as one of their ranks sees it.
struct Level {
    ranks: Range<usize>,
    seat: usize,
}

impl Level {
    /// The seats on either side, which are of the other half, with their ranks.
    fn neighbours(&self) -> impl Iterator<Item = (usize, usize)> {
        let seats = [self.seat.wrapping_sub(1), self.seat + 1].into_iter();
        seats
            .filter(|&seat| seat < self.ranks.len())
            .map(|seat| (seat, rank_in_seat(self.ranks.clone(), seat)))
    }

    /// The blocks that a seat has while the halves are apart, and once they have merged.
    fn shares(&self, seat: usize, blocks: usize) -> [Range<usize>; 2] {
        let share =
            |seat: usize, seats| (seat * blocks).div_ceil(seats)..((seat + 1) * blocks).div_ceil(seats);
        [share(seat / 2, halves(&self.ranks)[seat % 2].len()), share(seat, self.ranks.len())]
    }

    /// For each neighbour: its rank, the blocks that a merge moves to it, and those that it moves here.
    fn moves(&self, blocks: usize) -> impl Iterator<Item = (usize, Range<usize>, Range<usize>)> {
        let [old, new] = self.shares(self.seat, blocks);
        self.neighbours().map(move |(seat, rank)| {
            let [their_old, their_new] = self.shares(seat, blocks);
            (rank, overlap(&old, &their_new), overlap(&new, &their_old))
        })
    }
}

/// One for each round, from the top. It is `None` where `rank` is alone in its half.
fn levels(size: usize, rank: usize) -> impl DoubleEndedIterator<Item = Option<Level>> {
    (0..log(size)).map(move |depth| {
        let own_half = |ranks: Range<usize>, _| {
            let [lower, upper] = halves(&ranks);
            if rank < upper.start { lower } else { upper }
        };
        let ranks = (0..depth).fold(0..size, own_half);
        (ranks.len() > 1).then(|| Level { seat: seat_of(ranks.clone(), rank), ranks })
    })
}

/// The blocks that `rank` takes in during each round, if each of `size` ranks is left with one.
pub(super) fn shares_of(size: usize, rank: usize) -> impl Iterator<Item = Range<usize>> {
    levels(size, rank).flatten().map(move |level| level.shares(level.seat, size)[1].clone())
}

impl Plan {
    /// Reduces `blocks`, which begin where `start` says, and leaves each at the rank in its [`seat_with`]. One block
    /// makes it a tree to rank 0. Returns the vector that holds the results: `work`, which may be `input`, or for a
    /// lone rank `input`.
    pub(super) fn halve(
        &mut self,
        input: Span,
        work: Span,
        blocks: usize,
        start: impl Fn(usize) -> usize,
    ) -> Span {
        let bytes = |blocks: Range<usize>| {
            if blocks.is_empty() { 0..0 } else { start(blocks.start)..start(blocks.end) }
        };
        let (mut mine, mut spare) = (input, None);
        for level in levels(self.size, self.rank).rev() {
            let mut merges = [None; 2];
            if let Some(level) = level {
                level.moves(blocks).for_each(|(to, given, _)| self.send_any(to, mine.range(bytes(given))));
                let kept = bytes(level.shares(level.seat, blocks)[1].clone());
                for ((from, _, taken), merge) in level.moves(blocks).zip(&mut merges) {
                    let taken = bytes(taken);
                    if taken.is_empty() {
                        continue;
                    }
                    let (own, into) = (mine.range(taken.clone()), work.range(taken.clone()));
                    // While `work` holds nothing, their operand can land where the result will be.
                    let theirs = match own == into {
                        true => spare
                            .get_or_insert_with(|| self.scratch(kept.len()))
                            .part(taken.start - kept.start, own.len),
                        false => into,
                    };
                    self.begin_merge(*merge.insert(Merge {
                        from,
                        theirs,
                        own,
                        into,
                        own_is_left: self.rank < from,
                    }));
                }
                mine = work;
            }
            self.wait();
            merges.into_iter().flatten().for_each(|merge| self.end_merge(merge));
        }
        mine
    }

    /// The reverse: gives every rank all the blocks. One block makes it a tree from rank 0. A `holder` has them all
    /// already, and its buffer is not written.
    pub(super) fn spread(
        &mut self,
        data: Span,
        blocks: usize,
        start: impl Fn(usize) -> usize,
        holder: Option<usize>,
    ) {
        let part = |blocks: Range<usize>| {
            if blocks.is_empty() { Span::EMPTY } else { data.range(start(blocks.start)..start(blocks.end)) }
        };
        for level in levels(self.size, self.rank) {
            for (to, _, own) in level.iter().flat_map(|level| level.moves(blocks)) {
                self.send_any(to, if holder == Some(to) { Span::EMPTY } else { part(own) });
            }
            for (from, missing, _) in level.iter().flat_map(|level| level.moves(blocks)) {
                self.receive_any(from, if holder == Some(self.rank) { Span::EMPTY } else { part(missing) });
            }
            self.wait();
        }
    }

    /// A binary tree among a flat set of ranks.
    pub fn broadcast_by_tree(&mut self, data: Span, root: usize) {
        self.rotated(root, |plan| plan.spread(data, 1, |block| block * data.len, None));
    }

    /// An allreduce in which neighbours swap whole vectors. It gives the same bits as [`Self::halve`].
    pub(super) fn double(&mut self, input: Span, output: Span) {
        let (mut mine, spare) = (input, self.scratch(input.len));
        for level in levels(self.size, self.rank).rev() {
            let Some(Level { ranks, seat }) = level else {
                self.wait();
                continue;
            };
            // The odd one of the lower half has no partner, and listens to the last of the upper.
            let sender = |seat: usize| if seat ^ 1 < ranks.len() { seat ^ 1 } else { seat - 1 };
            let receivers = [seat ^ 1, seat + 1].into_iter().take(1 + seat % 2);
            for receiver in receivers.filter(|&other| other < ranks.len() && sender(other) == seat) {
                self.send(rank_in_seat(ranks.clone(), receiver), mine);
            }
            self.receive(rank_in_seat(ranks.clone(), sender(seat)), spare);
            self.wait();
            let (left, right) = if seat % 2 == 0 { (mine, spare) } else { (spare, mine) };
            self.combine(left, right, output);
            mine = output;
        }
        self.copy(mine, output);
    }
}
