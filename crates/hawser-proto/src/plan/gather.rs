//! Gather and scatter, with their `v` forms.
//!
//! One rank of each host speaks for it, and the hosts form a [wide tree](super::fan). Each edge carries a range of the
//! root's [`Stream`], in chunks that end at multiples of [`CHUNK_BYTES`], so that no rank on the way holds more than
//! two. In a `v` form only the root knows the ranges, and sends them down first.

use std::ops::Range;
use std::rc::Rc;

use super::blocks::Stream;
use super::fan::Branch;
use super::pieces::PIECE_CONSTANT_BYTES;
use super::{Blocks, Domain, Layout, Plan, Span, WORD, overlap};

/// It is no round number, so that a stream which is shorter than expected does not end with a whole chunk.
const CHUNK_BYTES: usize = 64 * 8191;

/// The rank at the other end, and the positions whose blocks travel that way.
type Edge = (usize, Range<usize>);

/// One rank's part in the call.
struct Node {
    is_gather: bool,
    /// Its position and its block. The root of an intercommunicator has none.
    own: Option<(usize, Span)>,
    parent: Option<Edge>,
    children: Vec<Edge>,
}

fn chunks_in(bytes: &Range<usize>) -> usize {
    if bytes.is_empty() { 0 } else { (bytes.end - 1) / CHUNK_BYTES + 1 - bytes.start / CHUNK_BYTES }
}

/// It is empty beyond the last.
fn chunk(bytes: &Range<usize>, number: usize) -> Range<usize> {
    let start = (bytes.start / CHUNK_BYTES + number) * CHUNK_BYTES;
    overlap(bytes, &(start..start + CHUNK_BYTES))
}

impl Node {
    fn new(layout: &Layout, root: usize, own: Span, is_gather: bool) -> Self {
        let ((root_host, root_index), host) = (layout.locate(root), layout.host);
        let leader = |host| root_index % layout.ranks_on(host);
        let first = layout.positions(host..host + 1).start;
        let alone = |index| first + index..first + index + 1;
        let node =
            Self { is_gather, own: Some((first + layout.index, own)), parent: None, children: Vec::new() };
        if layout.index != leader(host) {
            return Self { parent: Some((layout.neighbour(leader(host)), alone(layout.index))), ..node };
        }
        let branch = Branch::new(layout.hosts(), root_host, host);
        let edge = |other, hosts| (layout.member(other, leader(other)), layout.positions(hosts));
        let neighbours =
            (1..layout.neighbours()).map(|distance| (layout.index + distance) % layout.neighbours());
        let children = branch.children().map(|hosts| edge(hosts.start, hosts));
        let children =
            children.chain(neighbours.map(|index| (layout.neighbour(index), alone(index)))).collect();
        Self { parent: branch.parent.map(|parent| edge(parent, branch.ranks)), children, ..node }
    }

    fn with_parent(&self, plan: &mut Plan, parent: usize, data: Span) {
        if self.is_gather { plan.send_any(parent, data) } else { plan.receive_any(parent, data) }
    }

    fn with_child(&self, plan: &mut Plan, child: usize, data: Span) {
        if self.is_gather { plan.receive_any(child, data) } else { plan.send_any(child, data) }
    }

    fn copy_own(&self, plan: &mut Plan, own: Span, other: Span) {
        if self.is_gather { plan.copy(own, other) } else { plan.copy(other, own) }
    }

    /// In a `v` form, tells the children from `first` on where their blocks start. A lone rank right below the root
    /// moves its block as it is, and needs no range.
    fn plan_root(self, plan: &mut Plan, stream: Stream, is_regular: bool, first: usize) {
        for number in (first..self.children.len()).filter(|_| !is_regular) {
            if plan.constants.len() > PIECE_CONSTANT_BYTES {
                return plan
                    .after_reading(Span::EMPTY, move |plan, _| self.plan_root(plan, stream, false, number));
            }
            let (child, positions) = &self.children[number];
            if positions.len() > 1 {
                let starts =
                    plan.store((positions.start..=positions.end).map(|position| stream.start(position)));
                plan.send(*child, starts);
            }
        }
        let block = |position| stream.blocks.get(stream.layout.rank_at(position));
        let (lone, groups): (Vec<_>, Vec<_>) =
            self.children.iter().cloned().partition(|edge| edge.1.len() == 1);
        lone.into_iter().for_each(|(child, positions)| self.with_child(plan, child, block(positions.start)));
        let groups =
            Vec::from_iter(groups.into_iter().map(|(child, positions)| (child, stream.bytes_of(positions))));
        let own = self.own.map(|(position, own)| (own, block(position)));
        let turns = groups.iter().map(|(_, bytes)| chunks_in(bytes)).max();
        plan.for_each(0..turns.unwrap_or(0).max(1), move |plan, turn| {
            let rooms = Vec::from_iter(groups.iter().map(|(child, bytes)| {
                let spans = stream.spans(chunk(bytes, turn));
                let room =
                    if self.is_gather { plan.room_for(spans.clone()) } else { plan.packed(spans.clone()) };
                self.with_child(plan, *child, room);
                (room, spans)
            }));
            if let (0, Some((own, block))) = (turn, own) {
                self.copy_own(plan, own, block);
            }
            if self.is_gather && !rooms.is_empty() {
                plan.wait();
                rooms.into_iter().for_each(|(room, spans)| plan.unpack(room, spans));
            }
        });
    }

    fn plan_other(self, plan: &mut Plan, root: usize, is_regular: bool) {
        let ((parent, positions), (_, mine)) = self.parent.clone().zip(self.own).expect("it is not the root");
        if parent == root && positions.len() == 1 {
            return self.with_parent(plan, root, mine);
        }
        if is_regular {
            return self.relay(plan, |position| position * mine.len);
        }
        let starts = plan.scratch((positions.len() + 1) * WORD);
        plan.receive(parent, starts);
        plan.wait();
        for (child, theirs) in &self.children {
            plan.send(
                *child,
                starts.part((theirs.start - positions.start) * WORD, (theirs.len() + 1) * WORD),
            );
        }
        plan.after_reading(starts, move |plan, starts| {
            self.relay(plan, |position| starts[position - positions.start])
        });
    }

    fn relay(self, plan: &mut Plan, start: impl Fn(usize) -> usize) {
        let in_bytes = |(rank, positions): &Edge| (*rank, start(positions.start)..start(positions.end));
        let ((parent, all), (position, mut mine)) =
            self.parent.as_ref().map(in_bytes).zip(self.own).expect("it is not the root");
        let own = start(position)..start(position + 1);
        let children = Vec::from_iter(self.children.iter().map(in_bytes));
        if own.len() != mine.len {
            let expected = plan.scratch(own.len());
            self.copy_own(plan, mine, expected);
            mine = expected;
        }
        let within = |bytes: Range<usize>, whole: &Range<usize>, span: Span| match bytes.is_empty() {
            true => Span::EMPTY,
            false => span.part(bytes.start - whole.start, bytes.len()),
        };
        if children.is_empty() {
            return plan.for_each(0..chunks_in(&all), move |plan, number| {
                self.with_parent(plan, parent, within(chunk(&all, number), &own, mine))
            });
        }
        let rooms = [0, 1]
            .map(|room| plan.scratch(if room < chunks_in(&all) { all.len().min(CHUNK_BYTES) } else { 0 }));
        plan.pipeline(chunks_in(&all), 2, move |plan, stage, number| {
            let (bytes, room) = (chunk(&all, number), rooms[number % 2]);
            if (stage == 1) == self.is_gather {
                return self.with_parent(plan, parent, room.part(0, bytes.len()));
            }
            for (child, theirs) in &children {
                self.with_child(plan, *child, within(overlap(theirs, &bytes), &bytes, room));
            }
            let common = overlap(&own, &bytes);
            self.copy_own(plan, within(common.clone(), &own, mine), within(common, &bytes, room));
        });
    }
}

impl Plan {
    /// `all` counts only at the root. Elsewhere its kind says whether the blocks are all alike.
    pub fn gather(&mut self, layout: &Rc<Layout>, mine: Span, all: Blocks, root: usize) {
        self.rooted(layout, Node::new(layout, root, mine, true), all, root);
    }

    /// `all` is as for [`Self::gather`].
    pub fn scatter(&mut self, layout: &Rc<Layout>, all: Blocks, mine: Span, root: usize) {
        self.rooted(layout, Node::new(layout, root, mine, false), all, root);
    }

    /// The root's side of a gather or scatter with the other group of an intercommunicator, which is `remote`.
    pub fn intercomm_root(&mut self, remote: Range<usize>, all: Blocks, is_gather: bool) {
        let (is_regular, children) =
            (matches!(all, Blocks::Even { .. }), vec![(remote.start, 0..remote.len())]);
        let in_a_row = Layout::new(remote.clone(), remote.start, |_| 0, |_| Domain::default());
        Node { is_gather, own: None, parent: None, children }.plan_root(
            self,
            Stream::new(&in_a_row, all),
            is_regular,
            0,
        );
    }

    /// The other side, whose first rank speaks for it. The root cannot know its hosts, so the stream is in rank order.
    pub fn intercomm_leaves(
        &mut self,
        layout: &Rc<Layout>,
        mine: Span,
        root: usize,
        is_regular: bool,
        is_gather: bool,
    ) {
        let mut node = Node::new(layout.in_order(), 0, mine, is_gather);
        node.parent.get_or_insert((root, 0..layout.size()));
        node.plan_other(self, root, is_regular);
    }

    fn rooted(&mut self, layout: &Rc<Layout>, node: Node, all: Blocks, root: usize) {
        let is_regular = matches!(all, Blocks::Even { .. });
        match node.parent {
            None => node.plan_root(self, Stream::new(layout, all), is_regular, 0),
            Some(_) => node.plan_other(self, layout.in_plan(root), is_regular),
        }
    }
}
