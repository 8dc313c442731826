//! Runs every rank's plan on real memory. A send ends only once it is received, and data moves at that moment, so a
//! plan that could deadlock does, and one that touches a buffer too early gets wrong results.

use std::collections::{HashMap, VecDeque};

use super::*;

pub(super) type Memory = Vec<u8>;
/// Combines a left and a right operand.
pub(super) type Op = fn(u64, u64) -> u64;

#[derive(Default)]
pub(super) struct Outcome {
    pub outputs: Vec<Memory>,
    /// The bytes from each rank to each that it has sent to.
    pub traffic: HashMap<(usize, usize), usize>,
    /// The most of any rank, like the next two.
    pub waits: usize,
    pub plan_bytes: usize,
    pub scratch_bytes: usize,
}

struct Rank {
    plan: Plan,
    next: usize,
    open: usize,
    buffers: [Memory; 3],
    /// Those of the input and the output, which say where in them the blocks that lie [`apart`] are kept.
    blocks: Option<[Blocks; 2]>,
    waits: usize,
    plan_bytes: usize,
}

impl Rank {
    fn locate(&self, span: Span) -> Span {
        let (buffer @ 1.., index) = (span.buffer / APART, span.buffer % APART) else { return span };
        let blocks = &self.blocks.as_ref().unwrap()[buffer - INPUT];
        assert!(span.offset + span.len <= blocks.get(index).len, "a span lies within its block");
        Span { buffer, offset: blocks.start(index) + span.offset, len: span.len }
    }

    fn read(&self, span: Span) -> Memory {
        let span = self.locate(span);
        self.buffers[span.buffer][span.offset..][..span.len].to_vec()
    }

    fn write(&mut self, span: Span, data: &[u8]) {
        let span = self.locate(span);
        assert!(span.buffer != INPUT || span.len == 0, "the input is read-only");
        self.buffers[span.buffer][span.offset..][..span.len].copy_from_slice(data);
    }

    fn reduce(&mut self, into: Span, left: &[u8], right: &[u8], op: Op) {
        let words =
            |bytes: &[u8]| Vec::from_iter(bytes.as_chunks().0.iter().copied().map(u64::from_ne_bytes));
        let sums =
            words(left).into_iter().zip(words(right)).map(|(left, right)| op(left, right).to_ne_bytes());
        self.write(into, &Vec::from_iter(sums).concat());
    }

    /// `None` while it must wait, and at its end.
    fn next_step(&mut self) -> Option<Step> {
        while self.next == self.plan.steps().len() {
            let read = self.read(self.plan.next_reads().filter(|_| self.open == 0)?);
            self.plan.next_piece(&read);
            (self.next, self.waits) = (0, self.waits + 1);
        }
        self.buffers[SCRATCH].resize(self.plan.scratch_bytes(), 0xee);
        let step = Some(self.plan.steps()[self.next]).filter(|&step| step != Step::Wait || self.open == 0)?;
        self.next += 1;
        self.waits += usize::from(step == Step::Wait);
        self.plan_bytes = self.plan_bytes.max(plan_bytes(&self.plan));
        Some(step)
    }
}

/// Both of a rank's buffers start as `data` says, so that either can be the input. Even ranks reduce as they receive.
pub(super) fn run(size: usize, data: impl Fn(usize) -> Memory, op: Op, build: impl Fn(&mut Plan)) -> Outcome {
    run_on_blocks(size, data, op, |_| None, build)
}

/// `blocks` gives those of a rank's input and output, which may lie apart.
pub(super) fn run_on_blocks(
    size: usize,
    data: impl Fn(usize) -> Memory,
    op: Op,
    blocks: impl Fn(usize) -> Option<[Blocks; 2]>,
    build: impl Fn(&mut Plan),
) -> Outcome {
    let start = |rank| Rank {
        plan: planned(rank, size, &build),
        next: 0,
        open: 0,
        buffers: [Vec::new(), data(rank), data(rank)],
        blocks: blocks(rank),
        waits: 0,
        plan_bytes: 0,
    };
    let (mut ranks, mut traffic) = (Vec::from_iter((0..size).map(start)), HashMap::new());
    let mut wires: HashMap<(usize, usize), [VecDeque<Step>; 2]> = HashMap::new();
    let mut runnable = Vec::from_iter(0..size);
    while let Some(me) = runnable.pop() {
        let rank = &mut ranks[me];
        let Some(step) = rank.next_step() else { continue };
        runnable.push(me);
        let step = match step {
            Step::BeginMerge(merge) if me % 2 == 1 => merge.as_receive(),
            Step::EndMerge(merge) if me % 2 == 1 => merge.as_reduce(),
            step => step,
        };
        let (pair @ (from, to), side) = match step {
            Step::Send { to, .. } => ((me, to), 0),
            Step::Receive { from, .. } | Step::BeginMerge(Merge { from, .. }) => ((from, me), 1),
            local => {
                match local {
                    Step::Copy { from, into } => rank.write(into, &rank.read(from)),
                    Step::Copies(index) => {
                        rank.plan.copies(index).for_each(|(from, into)| rank.write(into, &rank.read(from)))
                    }
                    Step::Reduce { left, right, into } => {
                        rank.reduce(into, &rank.read(left), &rank.read(right), op)
                    }
                    Step::Expect { fingerprint, found } => {
                        assert_eq!(rank.read(found), fingerprint.to_ne_bytes())
                    }
                    Step::Store { first, into } => {
                        rank.write(into, &Vec::from(rank.plan.constants(first, into.len)))
                    }
                    _ => {}
                }
                continue;
            }
        };
        rank.open += 1;
        let queues = wires.entry(pair).or_default();
        queues[side].push_back(step);
        if queues[1 - side].is_empty() {
            continue;
        }
        let [Some(Step::Send { data, .. }), Some(receive)] = queues.each_mut().map(VecDeque::pop_front)
        else {
            unreachable!()
        };
        let (theirs, rank) = (ranks[from].read(data), &mut ranks[to]);
        match receive {
            Step::Receive { into, .. } => rank.write(into, &theirs),
            Step::BeginMerge(merge) if merge.own_is_left => {
                rank.reduce(merge.into, &rank.read(merge.own), &theirs, op)
            }
            Step::BeginMerge(merge) => rank.reduce(merge.into, &theirs, &rank.read(merge.own), op),
            _ => unreachable!(),
        }
        *traffic.entry(pair).or_default() += data.len;
        [from, to].into_iter().for_each(|rank| ranks[rank].open -= 1);
        runnable.push(from + to - me);
    }
    let is_done = |rank: &Rank| {
        rank.open == 0 && rank.next == rank.plan.steps().len() && rank.plan.next_reads().is_none()
    };
    assert!(ranks.iter().all(is_done), "a deadlock");
    let most = |of: fn(&Rank) -> usize| ranks.iter().map(of).max().unwrap_or(0);
    Outcome {
        waits: most(|rank| rank.waits),
        plan_bytes: most(|rank| rank.plan_bytes),
        scratch_bytes: most(|rank| rank.plan.scratch_bytes()),
        outputs: ranks.into_iter().map(|Rank { buffers: [.., output], .. }| output).collect(),
        traffic,
    }
}
