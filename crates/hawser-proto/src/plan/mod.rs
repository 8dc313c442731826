//! Collective algorithms, as pure functions from a [`Layout`] and some buffers to a list of steps.
//!
//! An algorithm is chosen only by values that are equal at every rank, and the order of a reduction's operands never
//! depends on arrival, so results repeat bit for bit. Messages between two ranks of one collective match in the order
//! in which they are planned.
//!
//! | file | holds |
//! |---|---|
//! | `broadcast`, `reduce`, `allgather`, `scan`, `gather`, `alltoall`, `intercomm` | The collectives, in levels: within hosts and between them. |
//! | `lanes`, `host_tree` | How a host's ranks share the work. |
//! | `bisection`, `fan`, `circulant`, `balance` | Patterns among a flat set of ranks, which serve at either level. |
//! | `cost` | The model that chooses among them. |
//! | `pieces` | Making a long plan piece by piece as it runs, and pipelining. |
//! | `layout`, `blocks` | Where the ranks are, and where their data is. |

mod allgather;
mod alltoall;
mod balance;
mod bisection;
mod blocks;
mod broadcast;
mod circulant;
mod cost;
mod fan;
mod gather;
mod host_tree;
mod intercomm;
mod lanes;
mod layout;
mod pieces;
mod reduce;
mod routes;
mod scan;
#[cfg(test)]
mod tests;

use std::collections::VecDeque;
use std::hash::Hasher;
use std::ops::Range;

use rustc_hash::FxHasher;

pub use self::blocks::{Blocks, Copies};
pub use self::intercomm::GroupRanges;
pub use self::layout::{Domain, Layout};
use self::pieces::Piece;
pub use self::reduce::Operands;

/// A shorter operand comes eagerly, and so is never reduced on its way.
const MIN_FUSED_BYTES: usize = (16 << 10) + 1;

/// Less fits in the cache line that tells each receiver of it.
const MIN_SHARED_BYTES: usize = 41;

const WORD: usize = size_of::<usize>();

/// A range of packed bytes in one of the collective's buffers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Span {
    pub buffer: usize,
    pub offset: usize,
    pub len: usize,
}

/// The buffer that holds a plan's working memory. The caller numbers its own from 1.
pub const SCRATCH: usize = 0;

impl Span {
    pub const EMPTY: Self = Self { buffer: SCRATCH, offset: 0, len: 0 };

    #[inline]
    pub fn part(self, offset: usize, len: usize) -> Self {
        assert!(offset + len <= self.len, "a span lies within its buffer");
        Self { buffer: self.buffer, offset: self.offset + offset, len }
    }

    fn range(self, range: Range<usize>) -> Self {
        if range.is_empty() { Self::EMPTY } else { self.part(range.start, range.len()) }
    }
}

/// A reduction of this rank's operand with one that comes from another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Merge {
    pub from: usize,
    pub theirs: Span,
    pub own: Span,
    pub into: Span,
    pub own_is_left: bool,
}

impl Merge {
    pub fn as_receive(self) -> Step {
        Step::Receive { from: self.from, into: self.theirs }
    }

    pub fn as_reduce(self) -> Step {
        let (left, right) = if self.own_is_left { (self.own, self.theirs) } else { (self.theirs, self.own) };
        Step::Reduce { left, right, into: self.into }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Step {
    Send {
        to: usize,
        data: Span,
    },
    Receive {
        from: usize,
        into: Span,
    },
    /// Says that the next so many steps send the same data, which a transport may write just once.
    Share(usize),
    /// Waits for every send and receive started so far.
    Wait,
    /// Lengths that differ are the program's mistake.
    Copy {
        from: Span,
        into: Span,
    },
    /// `into = left op right`, where `into` is one of the operands or overlaps neither.
    Reduce {
        left: Span,
        right: Span,
        into: Span,
    },
    /// The receive of a merge. Nothing else uses the result's bytes until its [`Self::EndMerge`], so a transport may
    /// reduce the data as it arrives.
    BeginMerge(Merge),
    /// The reduction, unless the transport has done it.
    EndMerge(Merge),
    /// Many copies: see [`Plan::copies`].
    Copies(usize),
    /// Writes [`Plan::constants`].
    Store {
        first: usize,
        into: Span,
    },
    /// Fails unless another rank has sent this [`fingerprint`] of the call's counts.
    Expect {
        fingerprint: usize,
        found: Span,
    },
}

/// One rank's part in a collective, or the current piece of it. Each piece ends with an implied [`Step::Wait`].
#[derive(Default)]
pub struct Plan {
    rank: usize,
    size: usize,
    steps: Vec<Step>,
    copies: Vec<Box<dyn Fn() -> Copies>>,
    constants: Vec<u8>,
    /// Where the free working memory starts, and the most that has been in use.
    scratch_end: usize,
    scratch_bytes: usize,
    /// A transfer has been planned since the last wait.
    has_open: bool,
    /// Within a stage of a pipeline every wait counts, as it numbers the rounds.
    counts_rounds: bool,
    later: VecDeque<Piece>,
    is_first_piece: bool,
}

impl Plan {
    /// Starts again, keeping the allocation.
    #[inline]
    pub fn reset(&mut self, rank: usize, size: usize) {
        (self.rank, self.size, self.scratch_end, self.scratch_bytes) = (rank, size, 0, 0);
        self.is_first_piece = true;
        self.later.clear();
        self.clear_steps();
    }

    fn clear_steps(&mut self) {
        self.steps.clear();
        self.copies.clear();
        (self.constants, self.has_open) = (Vec::new(), false);
    }

    #[inline]
    pub fn rank(&self) -> usize {
        self.rank
    }

    #[inline]
    pub fn size(&self) -> usize {
        self.size
    }

    #[inline]
    pub fn steps(&self) -> &[Step] {
        &self.steps
    }

    /// The sources and targets of a [`Step::Copies`].
    pub fn copies(&self, index: usize) -> Copies {
        self.copies[index]()
    }

    /// The data of a [`Step::Store`].
    pub fn constants(&self, first: usize, len: usize) -> &[u8] {
        &self.constants[first..][..len]
    }

    /// A later piece may need more, and counts on what the memory holds.
    #[inline]
    pub fn scratch_bytes(&self) -> usize {
        self.scratch_bytes
    }

    /// Sets working memory aside.
    #[inline]
    pub fn scratch(&mut self, len: usize) -> Span {
        let offset = self.scratch_end;
        self.scratch_end = offset.saturating_add(len.next_multiple_of(64));
        self.scratch_bytes = self.scratch_bytes.max(self.scratch_end);
        Span { buffer: SCRATCH, offset, len }
    }

    /// Working memory that holds `values`, for [`Self::after_reading`] at another rank.
    fn store(&mut self, values: impl Iterator<Item = usize>) -> Span {
        let first = self.constants.len();
        self.constants.extend(values.flat_map(usize::to_ne_bytes));
        let into = self.scratch(self.constants.len() - first);
        self.steps.push(Step::Store { first, into });
        into
    }

    /// Plans a stage for some of the ranks, of which this is number `rank` of `size`. It makes no later piece.
    pub fn among<R>(
        &mut self,
        rank: usize,
        size: usize,
        member: impl Fn(usize) -> usize,
        build: impl FnOnce(&mut Self) -> R,
    ) -> R {
        let (first, outer) = (self.steps.len(), (self.rank, self.size));
        (self.rank, self.size) = (rank, size);
        let result = build(self);
        (self.rank, self.size) = outer;
        for step in &mut self.steps[first..] {
            if let Step::Send { to: rank, .. }
            | Step::Receive { from: rank, .. }
            | Step::BeginMerge(Merge { from: rank, .. })
            | Step::EndMerge(Merge { from: rank, .. }) = step
            {
                *rank = member(*rank);
            }
        }
        result
    }

    /// The same among all ranks, numbered from `first` on.
    fn rotated<R>(&mut self, first: usize, build: impl FnOnce(&mut Self) -> R) -> R {
        let size = self.size;
        self.among(self.below(first), size, |rank| (rank + first) % size, build)
    }

    #[inline]
    fn push(&mut self, step: Step) {
        assert!(self.later.is_empty(), "what follows a later piece is planned with `then`");
        self.has_open |= matches!(step, Step::Send { .. } | Step::Receive { .. } | Step::BeginMerge(_));
        self.steps.push(step);
    }

    #[inline]
    pub fn copy(&mut self, from: Span, into: Span) {
        if from != into && from.len + into.len > 0 {
            self.push(Step::Copy { from, into });
        }
    }

    #[inline]
    fn combine(&mut self, left: Span, right: Span, into: Span) {
        if into.len > 0 {
            self.push(Step::Reduce { left, right, into });
        }
    }

    fn begin_merge(&mut self, merge: Merge) {
        self.push(if merge.into.len < MIN_FUSED_BYTES {
            merge.as_receive()
        } else {
            Step::BeginMerge(merge)
        });
    }

    fn end_merge(&mut self, merge: Merge) {
        self.push(if merge.into.len < MIN_FUSED_BYTES { merge.as_reduce() } else { Step::EndMerge(merge) });
    }

    #[inline]
    pub fn wait(&mut self) {
        if std::mem::take(&mut self.has_open) || self.counts_rounds {
            self.steps.push(Step::Wait);
        }
    }

    #[inline]
    pub fn send(&mut self, to: usize, data: Span) {
        self.push(Step::Send { to, data });
    }

    #[inline]
    pub fn receive(&mut self, from: usize, into: Span) {
        self.push(Step::Receive { from, into });
    }

    fn send_to_each(&mut self, ranks: impl Iterator<Item = usize> + Clone, data: Span) {
        if let count @ 2.. = ranks.clone().count()
            && data.len >= MIN_SHARED_BYTES
        {
            self.push(Step::Share(count));
        }
        ranks.for_each(|to| self.send(to, data));
    }

    /// An empty block is not worth a message, and still less a connection.
    #[inline]
    fn send_any(&mut self, to: usize, data: Span) {
        if data.len > 0 {
            self.send(to, data);
        }
    }

    #[inline]
    fn receive_any(&mut self, from: usize, into: Span) {
        if into.len > 0 {
            self.receive(from, into);
        }
    }

    /// Plans this rank's side, if any, of moving `data` at rank `from` to `into` at rank `to`.
    fn pass(&mut self, (from, data): (usize, Span), (to, into): (usize, Span)) {
        match (from == self.rank, to == self.rank) {
            (true, true) => self.copy(data, into),
            (true, false) => self.send_any(to, data),
            (false, true) => self.receive_any(from, into),
            (false, false) => {}
        }
    }

    /// The rank `distance` places up the ring, for a distance of at most the size.
    #[inline]
    fn above(&self, distance: usize) -> usize {
        let rank = self.rank + distance;
        if rank >= self.size { rank - self.size } else { rank }
    }

    #[inline]
    fn below(&self, distance: usize) -> usize {
        self.above(self.size - distance)
    }
}

/// How often 1 must double to reach `count`.
#[inline]
fn log(count: usize) -> usize {
    count.next_power_of_two().trailing_zeros() as usize
}

/// 1, 2, 4, … below `limit`.
#[inline]
fn doublings(limit: usize) -> impl DoubleEndedIterator<Item = usize> + Clone {
    (0..log(limit)).map(|shift| 1 << shift)
}

/// Blocks that travel end to end hide a disagreement on their lengths, unless this goes with them.
fn fingerprint(lengths: impl Iterator<Item = usize>) -> usize {
    let mut hasher = FxHasher::default();
    lengths.for_each(|len| hasher.write_usize(len));
    hasher.finish() as usize
}

fn overlap(one: &Range<usize>, other: &Range<usize>) -> Range<usize> {
    one.start.max(other.start)..one.end.min(other.end)
}

/// `len` bytes in `count` nearly equal parts, cut at multiples of `unit`.
#[derive(Clone, Copy)]
struct Cut {
    len: usize,
    unit: usize,
    count: usize,
}

impl Cut {
    fn start(self, index: usize) -> usize {
        let units = self.len / self.unit;
        (units / self.count * index + (units % self.count * index).div_ceil(self.count)) * self.unit
    }

    fn part(self, whole: Span, index: usize) -> Span {
        whole.part(self.start(index), self.start(index + 1) - self.start(index))
    }
}

/// A vector's segments. The first is longer by an item for each other one, so ranks that disagree on their number
/// disagree on a message's length, and fail.
#[derive(Clone, Copy)]
struct Segments {
    count: usize,
    surplus: usize,
    rest: Cut,
}

impl Segments {
    fn new(len: usize, unit: usize, count: usize) -> Self {
        let surplus = (count - 1).min((len / unit).saturating_sub(count)) * unit;
        Self { count, surplus, rest: Cut { len: len - surplus, unit, count } }
    }

    fn longest(self) -> usize {
        self.surplus + self.rest.start(1)
    }

    fn part(self, whole: Span, index: usize) -> Span {
        let start = if index == 0 { 0 } else { self.surplus + self.rest.start(index) };
        whole.part(start, self.surplus + self.rest.start(index + 1) - start)
    }
}
