//! Collectives between the two groups of an intercommunicator.
//!
//! The plan's ranks run through both groups, one after the other. A group's first rank leads it, and what happens
//! within a group is an ordinary collective on that group's layout.

use std::ops::Range;
use std::rc::Rc;

use super::{Blocks, Layout, Operands, Plan, Span};

/// Peers that one rank has transfers open with at a time.
const WINDOW: usize = 32;

/// Where the two groups lie among the plan's ranks.
#[derive(Clone, Debug)]
pub struct Sides {
    pub local: Range<usize>,
    pub remote: Range<usize>,
}

impl Plan {
    pub fn barrier_between(&mut self, sides: &Sides, layout: &Rc<Layout>) {
        self.barrier(layout);
        if self.rank == sides.local.start {
            self.wait();
            self.send(sides.remote.start, Span::EMPTY);
            self.receive(sides.remote.start, Span::EMPTY);
        }
        self.wait();
        self.barrier(layout);
    }

    /// `root` is a rank of the other group, or `None` at the root itself. The rest of its group does nothing.
    pub fn broadcast_between(&mut self, sides: &Sides, layout: &Rc<Layout>, data: Span, root: Option<usize>) {
        let Some(root) = root else { return self.send(sides.remote.start, data) };
        if self.rank == sides.local.start {
            self.receive(sides.remote.start + root, data);
        }
        self.broadcast(layout, data, 0);
    }

    /// Each closure takes a rank of the other group, and gives `None` if nothing travels that way.
    pub fn exchange_between(
        &mut self,
        sides: &Sides,
        outgoing: impl Fn(usize) -> Option<Span> + 'static,
        incoming: impl Fn(usize) -> Option<Span> + 'static,
    ) {
        let Sides { local, remote } = sides.clone();
        let (me, rounds) = (self.rank - local.start, local.len().max(remote.len()));
        self.for_each(0..rounds.div_ceil(WINDOW), move |plan, window| {
            for round in window * WINDOW..rounds.min((window + 1) * WINDOW) {
                let (to, from) = ((me + round) % rounds, (me + rounds - round) % rounds);
                if let Some(data) = (to < remote.len()).then(|| outgoing(to)).flatten() {
                    plan.send(remote.start + to, data);
                }
                if let Some(into) = (from < remote.len()).then(|| incoming(from)).flatten() {
                    plan.receive(remote.start + from, into);
                }
            }
        });
    }

    /// `blocks` has one for each rank of the other group.
    pub fn allgather_between(&mut self, sides: &Sides, layout: &Rc<Layout>, mine: Span, blocks: Blocks) {
        let spans = (0..sides.remote.len()).map(move |rank| blocks.get(rank));
        let (all, leads, layout) =
            (self.room_for(spans.clone()), self.rank == sides.local.start, layout.clone());
        let packed = Blocks::cut(all, spans.clone().map(|block| block.len));
        self.exchange_between(
            sides,
            move |to| (to == 0).then_some(mine),
            move |from| leads.then(|| packed.get(from)),
        );
        self.then(move |plan| plan.broadcast(&layout, all, 0));
        self.then(move |plan| plan.unpack(all, spans));
    }

    /// Sends the reduction of this group's inputs to rank `to` of the other, and takes `theirs` meanwhile.
    fn send_total(
        &mut self,
        sides: &Sides,
        layout: &Rc<Layout>,
        operands: Operands,
        to: usize,
        theirs: Option<Span>,
    ) {
        let (leads, to) = (self.rank == sides.local.start, sides.remote.start + to);
        let total = self.scratch(if leads { operands.input.len } else { 0 });
        self.reduce(layout, operands, total, 0);
        if leads {
            self.then(move |plan| {
                plan.send(to, total);
                theirs.into_iter().for_each(|theirs| plan.receive(to, theirs));
            });
        }
    }

    /// `root` is as for [`Self::broadcast_between`].
    pub fn reduce_between(
        &mut self,
        sides: &Sides,
        layout: &Rc<Layout>,
        operands: Operands,
        output: Span,
        root: Option<usize>,
    ) {
        match root {
            Some(root) => self.send_total(sides, layout, operands, root, None),
            None => self.receive(sides.remote.start, output),
        }
    }

    pub fn allreduce_between(
        &mut self,
        sides: &Sides,
        layout: &Rc<Layout>,
        operands: Operands,
        output: Span,
    ) {
        self.send_total(sides, layout, operands, 0, Some(output));
        let layout = layout.clone();
        self.then(move |plan| plan.broadcast(&layout, output, 0));
    }

    /// The ranks of this group get `lengths` bytes each of the other group's result.
    pub fn reduce_scatter_between(
        &mut self,
        sides: &Sides,
        layout: &Rc<Layout>,
        operands: Operands,
        lengths: impl Iterator<Item = usize>,
        output: Span,
    ) {
        let theirs = self.scratch(if self.rank == sides.local.start { operands.input.len } else { 0 });
        self.send_total(sides, layout, operands, 0, Some(theirs));
        let (layout, shares) = (layout.clone(), Blocks::cut(theirs, lengths));
        self.then(move |plan| plan.scatter(&layout, shares, output, 0));
    }
}
