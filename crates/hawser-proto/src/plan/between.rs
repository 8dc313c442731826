//! Collectives between the two groups of an intercommunicator.
//!
//! The plan's ranks run through both groups, one after the other. A group's first rank leads it.

use std::ops::Range;

use super::{Operands, Plan, Span};

/// Where the two groups lie among the plan's ranks.
#[derive(Clone, Debug)]
pub struct Sides {
    pub local: Range<usize>,
    pub remote: Range<usize>,
}

impl Plan {
    fn on_own_side(&mut self, Sides { local, .. }: &Sides, build: impl FnOnce(&mut Self)) {
        self.among(self.rank - local.start, local.len(), |member| local.start + member, build);
    }

    /// `root` is a rank of the other group, or `None` at the root itself. The rest of its group does nothing.
    pub fn broadcast_between(&mut self, sides: &Sides, data: Span, root: Option<usize>) {
        let Some(root) = root else { return self.send(sides.remote.start, data) };
        if self.rank == sides.local.start {
            self.receive(sides.remote.start + root, data);
            self.wait();
        }
        self.on_own_side(sides, |plan| plan.broadcast(data, 0));
    }

    /// Each closure takes a rank of the other group, and gives `None` if nothing travels that way.
    pub fn exchange_between(
        &mut self,
        Sides { local, remote }: &Sides,
        outgoing: impl Fn(usize) -> Option<Span>,
        incoming: impl Fn(usize) -> Option<Span>,
    ) {
        let (me, rounds) = (self.rank - local.start, local.len().max(remote.len()));
        self.in_windows(0..rounds, |plan, round| {
            let (to, from) = ((me + round) % rounds, (me + rounds - round) % rounds);
            if let Some(data) = (to < remote.len()).then(|| outgoing(to)).flatten() {
                plan.send(remote.start + to, data);
            }
            if let Some(into) = (from < remote.len()).then(|| incoming(from)).flatten() {
                plan.receive(remote.start + from, into);
            }
        });
    }

    /// `blocks` has one for each rank of the other group.
    pub fn allgather_between(&mut self, sides: &Sides, mine: Span, blocks: &[Span]) {
        let (all, packed) = self.packed(blocks.iter().map(|block| block.len));
        let leads = self.rank == sides.local.start;
        self.exchange_between(sides, |to| (to == 0).then_some(mine), |from| leads.then(|| packed[from]));
        self.wait();
        self.on_own_side(sides, |plan| plan.broadcast(all, 0));
        packed.into_iter().zip(blocks).for_each(|(from, &into)| self.copy(from, into));
    }

    /// Sends the reduction of this group's inputs to rank `to` of the other.
    fn send_total(&mut self, sides: &Sides, operands: Operands, to: usize) {
        let leads = self.rank == sides.local.start;
        let total = self.scratch(if leads { operands.input.len } else { 0 });
        self.on_own_side(sides, |plan| plan.reduce(operands, total, 0));
        self.wait();
        if leads {
            self.send(sides.remote.start + to, total);
        }
    }

    /// `root` is as for [`Self::broadcast_between`].
    pub fn reduce_between(&mut self, sides: &Sides, operands: Operands, output: Span, root: Option<usize>) {
        match root {
            Some(root) => self.send_total(sides, operands, root),
            None => self.receive(sides.remote.start, output),
        }
    }

    pub fn allreduce_between(&mut self, sides: &Sides, operands: Operands, output: Span) {
        self.send_total(sides, operands, 0);
        self.broadcast_between(sides, output, Some(0));
    }

    /// Rank `r` of this group gets bytes `starts[r]..starts[r + 1]` of the other group's result.
    pub fn reduce_scatter_between(
        &mut self,
        sides: &Sides,
        operands: Operands,
        starts: &[usize],
        output: Span,
    ) {
        self.send_total(sides, operands, 0);
        let leads = self.rank == sides.local.start;
        let theirs = self.scratch(if leads { operands.input.len } else { 0 });
        if leads {
            self.receive(sides.remote.start, theirs);
            self.wait();
        }
        let block = |rank: usize| theirs.part(starts[rank], starts[rank + 1] - starts[rank]);
        self.on_own_side(sides, |plan| plan.scatter_blocks(block, output, 0));
    }
}
