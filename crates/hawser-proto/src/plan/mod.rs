//! Collective algorithms, as pure functions from a rank, a size and a shape to a list of steps.
//!
//! An algorithm is chosen only by values that are equal at every rank, and the order of a reduction's
//! operands never depends on arrival, so results repeat bit for bit. Messages between two ranks of one
//! collective match in the order in which they are planned.

mod between;
mod movement;
mod nodes;
mod reduction;
#[cfg(test)]
mod tests;

pub use between::Sides;
pub use nodes::Nodes;
pub use reduction::{DIRECT_BYTES, DIRECT_RANKS, Operands};

/// Peers that one rank has transfers open with at a time.
const WINDOW: usize = 32;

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
    #[inline]
    pub fn part(self, offset: usize, len: usize) -> Self {
        assert!(offset + len <= self.len, "a span lies within its buffer");
        Self { buffer: self.buffer, offset: self.offset + offset, len }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    Send {
        to: usize,
        data: Span,
    },
    Receive {
        from: usize,
        into: Span,
    },
    /// Says that the next three steps are a receive, a wait and a reduction of what was received, and that
    /// nothing else uses the result's bytes meanwhile. So the data may be reduced as it arrives.
    MayFuse,
    /// Waits for every send and receive started so far.
    Wait,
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
}

/// One rank's part in a collective. It ends with an implied [`Step::Wait`].
#[derive(Debug, Default)]
pub struct Plan {
    rank: usize,
    size: usize,
    steps: Vec<Step>,
    scratch_bytes: usize,
}

impl Plan {
    /// Starts again, keeping the allocation.
    #[inline]
    pub fn reset(&mut self, rank: usize, size: usize) {
        (self.rank, self.size, self.scratch_bytes) = (rank, size, 0);
        self.steps.clear();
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

    #[inline]
    pub fn scratch_bytes(&self) -> usize {
        self.scratch_bytes
    }

    /// Sets working memory aside.
    #[inline]
    pub fn scratch(&mut self, len: usize) -> Span {
        let offset = self.scratch_bytes;
        self.scratch_bytes = offset.saturating_add(len.next_multiple_of(64));
        Span { buffer: SCRATCH, offset, len }
    }

    /// Working memory for blocks that lie end to end: the whole, and each block.
    fn packed(&mut self, lengths: impl Iterator<Item = usize> + Clone) -> (Span, Vec<Span>) {
        let (all, mut end) = (self.scratch(lengths.clone().sum()), 0);
        let block = |len| {
            end += len;
            all.part(end - len, len)
        };
        (all, lengths.map(block).collect())
    }

    /// Plans a stage for some of the ranks, of which this is number `rank` of `size`.
    pub fn among(
        &mut self,
        rank: usize,
        size: usize,
        member: impl Fn(usize) -> usize,
        build: impl FnOnce(&mut Self),
    ) {
        let (first, outer) = (self.steps.len(), (self.rank, self.size));
        (self.rank, self.size) = (rank, size);
        build(self);
        (self.rank, self.size) = outer;
        for step in &mut self.steps[first..] {
            if let Step::Send { to: rank, .. } | Step::Receive { from: rank, .. } = step {
                *rank = member(*rank);
            }
        }
    }

    /// Waits after every few rounds, so that a rank never has transfers open with thousands.
    #[inline]
    fn in_windows(&mut self, rounds: std::ops::Range<usize>, mut plan_for: impl FnMut(&mut Self, usize)) {
        for round in rounds {
            plan_for(self, round);
            if round > 0 && round % WINDOW == 0 {
                self.wait();
            }
        }
    }

    #[inline]
    pub fn copy(&mut self, from: Span, into: Span) {
        if from != into {
            self.steps.push(Step::Copy { from, into });
        }
    }

    #[inline]
    pub fn wait(&mut self) {
        self.steps.push(Step::Wait);
    }

    #[inline]
    pub fn send(&mut self, to: usize, data: Span) {
        self.steps.push(Step::Send { to, data });
    }

    #[inline]
    pub fn receive(&mut self, from: usize, into: Span) {
        self.steps.push(Step::Receive { from, into });
    }

    /// Sends first, so that the message is under way while the receive is set up.
    #[inline]
    fn exchange(&mut self, to: usize, data: Span, from: usize, into: Span) {
        self.send(to, data);
        self.receive(from, into);
        self.wait();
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

/// 1, 2, 4, … below `limit`.
#[inline]
fn doublings(limit: usize) -> impl DoubleEndedIterator<Item = usize> + Clone {
    (0..limit.next_power_of_two().trailing_zeros()).map(|shift| 1 << shift)
}

/// A rank's place in a binomial tree. Its subtree is the `span` ranks from itself up the ring.
struct Tree {
    /// How far below the parent is, except at the root.
    parent: Option<usize>,
    span: usize,
}

impl Tree {
    fn new(plan: &Plan, root: usize) -> Self {
        let (relative, size) = (plan.below(root), plan.size);
        let parent = (relative != 0).then(|| 1 << relative.trailing_zeros());
        Self { parent, span: parent.unwrap_or(size).min(size - relative) }
    }

    /// How far above each child is, and the span of its subtree; nearest first.
    fn children(&self) -> impl DoubleEndedIterator<Item = (usize, usize)> {
        doublings(self.span).map(|distance| (distance, distance.min(self.span - distance)))
    }
}
