//! Collectives between the two groups of an intercommunicator.
//!
//! The plan's ranks run through both groups, one after the other. A group's first rank leads it, and what happens
//! within a group is an ordinary collective on that group's layout. An all-to-all is an ordinary one among both groups.

use std::ops::Range;
use std::rc::Rc;

use super::{Blocks, Layout, Operands, Plan, Span};

/// Where the two groups lie among the plan's ranks.
#[derive(Clone, Debug)]
pub struct GroupRanges {
    pub local: Range<usize>,
    pub remote: Range<usize>,
}

impl Plan {
    pub fn intercomm_barrier(&mut self, groups: &GroupRanges, layout: &Rc<Layout>) {
        self.barrier(layout);
        if self.rank == groups.local.start {
            self.wait();
            self.send(groups.remote.start, Span::EMPTY);
            self.receive(groups.remote.start, Span::EMPTY);
        }
        self.wait();
        self.barrier(layout);
    }

    /// `root` is a rank of the other group, or `None` at the root itself. The rest of its group does nothing.
    pub fn intercomm_broadcast(
        &mut self,
        groups: &GroupRanges,
        layout: &Rc<Layout>,
        data: Span,
        root: Option<usize>,
    ) {
        let Some(root) = root else { return self.send(groups.remote.start, data) };
        if self.rank == groups.local.start {
            self.receive(groups.remote.start + root, data);
        }
        self.broadcast(layout, data, 0);
    }

    /// `blocks` has one for each rank of the other group.
    pub fn intercomm_allgather(
        &mut self,
        groups: &GroupRanges,
        layout: &Rc<Layout>,
        mine: Span,
        blocks: Blocks,
    ) {
        let (is_regular, size) = (matches!(blocks, Blocks::Even { .. }), groups.remote.len());
        let spans = (0..size).map(move |rank| blocks.get(rank));
        let (all, layout) = (self.room_for(spans.clone()), layout.clone());
        let packed = if is_regular {
            Blocks::even(all, size)
        } else {
            Blocks::cut(all, spans.clone().map(|block| block.len))
        };
        // The lower group sends first.
        for sends in [groups.local.start == 0, groups.local.start > 0] {
            let (GroupRanges { local, remote }, layout, packed) =
                (groups.clone(), layout.clone(), packed.clone());
            self.then(move |plan| match sends {
                true => plan.intercomm_leaves(&layout, mine, remote.start, is_regular, true),
                false if plan.rank == local.start => plan.intercomm_root(remote, packed, true),
                false => {}
            });
        }
        self.then(move |plan| plan.broadcast(&layout, all, 0));
        self.then(move |plan| plan.unpack(all, spans));
    }

    /// Sends the reduction of this group's inputs to rank `to` of the other, and takes `theirs` meanwhile.
    fn send_total(
        &mut self,
        groups: &GroupRanges,
        layout: &Rc<Layout>,
        operands: Operands,
        to: usize,
        theirs: Option<Span>,
    ) {
        let (leads, to) = (self.rank == groups.local.start, groups.remote.start + to);
        let total = self.scratch(if leads { operands.input.len } else { 0 });
        self.reduce(layout, operands, total, 0);
        if leads {
            self.then(move |plan| {
                plan.send(to, total);
                theirs.into_iter().for_each(|theirs| plan.receive(to, theirs));
            });
        }
    }

    /// `root` is as for [`Self::intercomm_broadcast`].
    pub fn intercomm_reduce(
        &mut self,
        groups: &GroupRanges,
        layout: &Rc<Layout>,
        operands: Operands,
        output: Span,
        root: Option<usize>,
    ) {
        match root {
            Some(root) => self.send_total(groups, layout, operands, root, None),
            None => self.receive(groups.remote.start, output),
        }
    }

    pub fn intercomm_allreduce(
        &mut self,
        groups: &GroupRanges,
        layout: &Rc<Layout>,
        operands: Operands,
        output: Span,
    ) {
        self.send_total(groups, layout, operands, 0, Some(output));
        let layout = layout.clone();
        self.then(move |plan| plan.broadcast(&layout, output, 0));
    }

    /// The ranks of this group get `lengths` bytes each of the other group's result.
    pub fn intercomm_reduce_scatter(
        &mut self,
        groups: &GroupRanges,
        layout: &Rc<Layout>,
        operands: Operands,
        lengths: impl Iterator<Item = usize>,
        output: Span,
    ) {
        let theirs = self.scratch(if self.rank == groups.local.start { operands.input.len } else { 0 });
        self.send_total(groups, layout, operands, 0, Some(theirs));
        let (layout, shares) = (layout.clone(), Blocks::cut(theirs, lengths));
        self.then(move |plan| plan.scatter(&layout, shares, output, 0));
    }
}
