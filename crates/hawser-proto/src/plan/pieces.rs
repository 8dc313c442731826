//! Making a plan as it runs. A long plan is made in *pieces*, each once the one before has ended, so it takes little
//! memory, and may depend on numbers that other ranks have sent.

use std::ops::Range;

use super::{Plan, Span, Step};

/// A loop is cut off after this many steps, and goes on in the next piece.
const PIECE_STEPS: usize = 512;
/// About the most that a piece holds of numbers for other ranks.
pub(super) const PIECE_CONSTANT_BYTES: usize = 512 << 10;

type Build = Box<dyn FnOnce(&mut Plan, Vec<usize>)>;

pub(super) struct Piece {
    reads: Span,
    build: Build,
}

impl Plan {
    /// Whether these steps are all of it, so that they can run again.
    #[inline]
    pub fn is_whole(&self) -> bool {
        self.is_first_piece && self.later.is_empty()
    }

    pub fn is_first_piece(&self) -> bool {
        self.is_first_piece
    }

    /// What [`Self::next_piece`] must be given. `None` if this is the last piece.
    #[inline]
    pub fn next_reads(&self) -> Option<Span> {
        self.later.front().map(|piece| piece.reads)
    }

    /// Replaces the steps, which have all ended. `read` holds the bytes of [`Self::next_reads`].
    pub fn next_piece(&mut self, read: &[u8]) {
        let mut rest = std::mem::take(&mut self.later);
        let Piece { build, .. } = rest.pop_front().expect("a piece follows");
        self.clear_steps();
        self.is_first_piece = false;
        build(self, read.as_chunks().0.iter().copied().map(usize::from_ne_bytes).collect());
        self.later.append(&mut rest);
    }

    /// Plans the rest once all before has ended, and `reads` holds numbers.
    pub(super) fn after_reading(&mut self, reads: Span, build: impl FnOnce(&mut Self, Vec<usize>) + 'static) {
        self.later.push_back(Piece { reads, build: Box::new(build) });
    }

    /// Plans what follows a whole collective, which may have left pieces for later.
    pub fn then(&mut self, build: impl FnOnce(&mut Self) + 'static) {
        if self.later.is_empty() {
            self.wait();
            return build(self);
        }
        self.after_reading(Span::EMPTY, |plan, _| build(plan));
    }

    /// A loop with a wait between its turns, each of which reuses the working memory of the last.
    pub(super) fn for_each(
        &mut self,
        mut turns: Range<usize>,
        mut body: impl FnMut(&mut Self, usize) + 'static,
    ) {
        let scratch_end = self.scratch_end;
        while let Some(turn) = turns.next() {
            body(self, turn);
            if turns.is_empty() {
                return;
            }
            if !self.later.is_empty() || self.steps.len() > PIECE_STEPS {
                return self.after_reading(Span::EMPTY, move |plan, _| {
                    plan.scratch_end = scratch_end;
                    plan.for_each(turns, body);
                });
            }
            self.wait();
            self.scratch_end = scratch_end;
        }
    }

    /// Takes each segment through each stage, by `build(plan, stage, segment)`. While one segment is in a stage, the
    /// next is in the stage before.
    ///
    /// The stages share their waits. That cannot deadlock if both ends of a transfer plan it after the same number of
    /// their stage's waits. So the patterns wait in every round, also in those in which a rank has nothing to do.
    pub(super) fn pipeline(
        &mut self,
        segments: usize,
        stages: usize,
        mut build: impl FnMut(&mut Self, usize, usize) + 'static,
    ) {
        if segments == 1 {
            return (0..stages).for_each(|stage| {
                self.wait();
                build(self, stage, 0);
            });
        }
        self.wait();
        self.for_each(0..segments + stages - 1, move |plan, turn| {
            let before = std::mem::take(&mut plan.steps);
            plan.counts_rounds = true;
            let busy = (0..stages.min(turn + 1)).filter(|stage| turn - stage < segments);
            let lists = Vec::from_iter(busy.rev().map(|stage| {
                build(plan, stage, turn - stage);
                std::mem::take(&mut plan.steps)
            }));
            (plan.steps, plan.counts_rounds, plan.has_open) = (before, false, false);
            let mut stages =
                Vec::from_iter(lists.iter().map(|steps| steps.split(|step| *step == Step::Wait)));
            while !stages.is_empty() {
                stages.retain_mut(|rounds| {
                    rounds.next().map(|round| round.iter().for_each(|&step| plan.push(step))).is_some()
                });
                plan.wait();
            }
        });
    }
}
