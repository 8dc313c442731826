//! A plan bound to its buffers, with how far it has got.

use hawser_data::{Scratch, UserBuf};
use hawser_proto::envelope::Envelope;
use hawser_proto::plan::{Blocks, Copies, Plan, Span};
use hawser_sys::float_mode::FloatMode;

use super::cache::PlanKey;
use crate::comm::Group;
use crate::objects::{CommId, Reducer};

/// Makes the first piece of a plan.
pub(super) type Recipe = Box<dyn Fn(&mut Plan)>;

pub(crate) struct Schedule {
    pub(super) plan: Plan,
    /// Kept for a persistent collective whose plan has several pieces.
    pub(super) recipe: Option<Recipe>,
    /// `None` if the plan is not to be used again.
    pub(super) key: Option<PlanKey>,
    /// What the plan of an irregular call depends on beside its key.
    pub(super) shape: Vec<usize>,
    pub(super) comm: CommId,
    /// The plan's ranks.
    pub(super) group: Group,
    /// That of its messages.
    pub(super) envelope: Envelope,
    /// By the plan's numbers. The first is the scratch.
    pub(super) buffers: Vec<UserBuf>,
    pub(super) scratch: Option<Scratch>,
    pub(super) reducer: Option<Reducer>,
    /// That of the thread which started it, for whichever thread reduces.
    pub(super) mode: FloatMode,
    /// A new communicator, which gets the context that this collective leaves at the start of its scratch.
    pub(super) new_comm: Option<CommId>,
    /// The step to run next, and how many of its bytes have been copied or reduced.
    pub(super) next: usize,
    pub(super) sliced_bytes: usize,
    /// What is left of a step of many copies.
    pub(super) copies: Option<Copies>,
}

impl Default for Schedule {
    fn default() -> Self {
        Self {
            plan: Plan::default(),
            recipe: None,
            copies: None,
            key: None,
            shape: Vec::new(),
            comm: CommId::SELF,
            group: Group::default(),
            envelope: Envelope::default(),
            buffers: vec![UserBuf::EMPTY],
            scratch: None,
            reducer: None,
            mode: FloatMode::default(),
            new_comm: None,
            next: 0,
            sliced_bytes: 0,
        }
    }
}

impl Schedule {
    /// Starts a plan for rank `rank` of `group`.
    pub(super) fn begin(&mut self, comm: CommId, rank: usize, group: &Group) {
        self.plan.reset(rank, group.size());
        (self.key, self.comm, self.reducer) = (None, comm, None);
        // Mostly it is the last collective's group, and then no locked instruction is needed.
        if group.identity() != self.group.identity() {
            self.group = group.clone();
        }
    }

    /// Gets a persistent collective ready for its next start.
    pub(super) fn rewind(&mut self) {
        (self.next, self.copies) = (0, None);
        if let Some(recipe) = &self.recipe {
            self.plan.reset(self.plan.rank(), self.plan.size());
            recipe(&mut self.plan);
        }
    }

    pub(super) fn span(&mut self, buffer: UserBuf) -> Span {
        let span = Span { buffer: self.buffers.len(), offset: 0, len: buffer.len() };
        self.buffers.push(buffer);
        span
    }

    pub(super) fn blocks(&mut self, buffers: Vec<UserBuf>) -> Blocks {
        let blocks = Blocks::apart(self.buffers.len(), buffers.iter().map(UserBuf::len));
        self.buffers.extend(buffers);
        blocks
    }

    #[inline(always)]
    pub(super) fn buffer(&self, span: Span) -> UserBuf {
        self.buffers[span.buffer].part(span.offset, span.len)
    }
}
