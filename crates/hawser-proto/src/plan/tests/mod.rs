//! The plans, run on models: `machine` moves real data, and `scale` counts and times at full size.

mod machine;
mod results;
mod scale;

use std::rc::Rc;

use super::*;

/// The host of each rank.
#[derive(Clone, Debug)]
struct Job(Rc<[u32]>);

impl Job {
    fn in_blocks(sizes: impl IntoIterator<Item = usize>) -> Self {
        Self(sizes.into_iter().zip(0..).flat_map(|(size, host)| std::iter::repeat_n(host, size)).collect())
    }

    fn even(hosts: usize, each: usize) -> Self {
        Self::in_blocks(vec![each; hosts])
    }

    fn round_robin(hosts: usize, size: usize) -> Self {
        Self((0..size).map(|rank| (rank % hosts) as u32).collect())
    }

    fn size(&self) -> usize {
        self.0.len()
    }

    fn layout(&self, rank: usize) -> Rc<Layout> {
        Layout::new(0..self.size(), rank, |rank| self.0[rank], |rank| [rank as u32 / 10, rank as u32 / 5])
    }
}

const INPUT: usize = 1;
const OUTPUT: usize = 2;

fn input(len: usize) -> Span {
    Span { buffer: INPUT, offset: 0, len }
}

fn output(len: usize) -> Span {
    Span { buffer: OUTPUT, offset: 0, len }
}

/// Blocks that lie apart have buffers from this many times [`INPUT`] or [`OUTPUT`] on.
const APART: usize = 1 << 20;

/// As the `v` and `w` forms have them.
fn apart(buffer: fn(usize) -> Span, lengths: impl Iterator<Item = usize>) -> Blocks {
    Blocks::apart(buffer(0).buffer * APART, lengths)
}

/// About what the current piece holds.
fn plan_bytes(plan: &Plan) -> usize {
    plan.steps.capacity() * size_of::<Step>() + plan.constants.len() + 200 * plan.copies.len()
}

fn planned(rank: usize, size: usize, build: impl FnOnce(&mut Plan)) -> Plan {
    let mut plan = Plan::default();
    plan.reset(rank, size);
    build(&mut plan);
    plan
}
