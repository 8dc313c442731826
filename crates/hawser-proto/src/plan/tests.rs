//! Runs every rank's plan on a model in which a send completes only when it is received.

use std::collections::{HashMap, VecDeque};

use super::*;

/// Stands for one byte: position `at` of the vectors of `count` ranks, `first` being the leftmost.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
struct Cell {
    at: u32,
    first: u16,
    count: u16,
}

const SIZES: [usize; 12] = [1, 2, 3, 4, 5, 6, 7, 8, 9, 13, 33, 70];

fn input(len: usize) -> Span {
    Span { buffer: 1, offset: 0, len }
}

fn output(len: usize) -> Span {
    Span { buffer: 2, offset: 0, len }
}

fn cells(first: usize, count: usize, range: std::ops::Range<usize>) -> Vec<Cell> {
    range.map(|at| Cell { at: at as u32, first: first as u16, count: count as u16 }).collect()
}

fn range(span: Span) -> std::ops::Range<usize> {
    span.offset..span.offset + span.len
}

/// Returns each rank's output. Both buffers start as the rank's own cells, so either can be the input.
fn run(size: usize, len: usize, commutes: bool, build: impl Fn(&mut Plan)) -> Vec<Vec<Cell>> {
    let plan_of = |rank| {
        let mut plan = Plan::default();
        plan.reset(rank, size);
        build(&mut plan);
        plan.wait();
        plan
    };
    let plans: Vec<Plan> = (0..size).map(plan_of).collect();
    let start = |plan: &Plan| {
        [vec![Cell::default(); plan.scratch_bytes], cells(plan.rank, 1, 0..len), cells(plan.rank, 1, 0..len)]
    };
    let mut memory: Vec<_> = plans.iter().map(start).collect();
    let mut wires: HashMap<(usize, usize), [VecDeque<Span>; 2]> = HashMap::new();
    let (mut next, mut open) = (vec![0; size], vec![0; size]);
    let mut runnable = Vec::from_iter(0..size);
    while let Some(rank) = runnable.pop() {
        if !plans[rank].steps.get(next[rank]).is_some_and(|&step| step != Step::Wait || open[rank] == 0) {
            continue;
        }
        runnable.push(rank);
        let read = |span: Span| memory[rank][span.buffer][range(span)].to_vec();
        let mut transfer = |pair, side: usize, span| {
            open[rank] += 1;
            let queues = wires.entry(pair).or_default();
            queues[side].push_back(span);
            queues[1 - side].front()?;
            let ((from, to), data, into) = (pair, queues[0].pop_front()?, queues[1].pop_front()?);
            open[from] -= 1;
            open[to] -= 1;
            runnable.push(from + to - rank);
            Some((to, into, memory[from][data.buffer][range(data)].to_vec()))
        };
        let written = match plans[rank].steps[next[rank]] {
            Step::Send { to, data } => transfer((rank, to), 0, data),
            Step::Receive { from, into } => transfer((from, rank), 1, into),
            Step::Wait | Step::MayFuse => None,
            Step::Copy { from, into } => Some((rank, into, read(from))),
            Step::Reduce { into: Span { len: 0, .. }, .. } => None,
            Step::Reduce { left, right, into } => {
                let join = |(a, b): (Cell, Cell)| {
                    assert!(
                        a.at == b.at
                            && a.count.min(b.count) > 0
                            && (commutes || a.first + a.count == b.first)
                    );
                    Cell { at: a.at, first: a.first.min(b.first), count: a.count + b.count }
                };
                Some((rank, into, read(left).into_iter().zip(read(right)).map(join).collect()))
            }
        };
        if let Some((rank, into, data)) = written {
            assert_ne!(into.buffer, 1, "the input is read-only");
            memory[rank][into.buffer][range(into)].copy_from_slice(&data);
        }
        next[rank] += 1;
    }
    assert!(wires.values().flatten().all(VecDeque::is_empty), "a transfer has no partner at size {size}");
    assert!(plans.iter().all(|plan| next[plan.rank] == plan.steps.len()), "deadlock at size {size}");
    memory.into_iter().map(|[_, _, output]| output).collect()
}

#[test]
fn a_barrier_takes_logarithmic_rounds_and_ends() {
    for size in SIZES {
        run(size, 0, true, |plan| {
            plan.barrier();
            assert_eq!(plan.steps.len(), 3 * size.next_power_of_two().ilog2() as usize);
        });
    }
}

#[test]
fn a_broadcast_reaches_everyone_without_writing_at_the_root() {
    for (size, len) in SIZES.map(|size| (size, 5)).into_iter().chain([(5, 600_001), (11, 600_001)]) {
        let root = size / 2;
        let all = run(size, len, true, |plan| {
            plan.broadcast(if plan.rank == root { input(len) } else { output(len) }, root)
        });
        assert!(all.iter().all(|got| *got == cells(root, 1, 0..len)));
    }
}

#[test]
fn blocks_end_up_where_each_collective_says() {
    for (size, block) in
        SIZES.into_iter().flat_map(|size| [(size, 3), (size, if size < 14 { 41_000 } else { 0 })])
    {
        let (root, len) = (size * 2 / 3, size * block);
        let from_each = |at: usize| {
            (0..size).flat_map(|rank| cells(rank, 1, at * block..(at + 1) * block)).collect::<Vec<_>>()
        };
        let of = |span: Span| move |rank: usize| span.part(rank * block, block);

        assert_eq!(
            run(size, len, true, |plan| plan.gather(input(block), output(len), root))[root],
            from_each(0)
        );
        assert!(
            run(size, len, true, |plan| plan.allgather(input(block), output(len)))
                .iter()
                .all(|got| *got == from_each(0))
        );
        let scattered = run(size, len, true, |plan| plan.scatter(input(len), output(block), root));
        let swapped = run(size, len, true, |plan| plan.alltoall(of(input(len)), of(output(len))));
        assert_eq!(swapped, run(size, len, true, |plan| plan.alltoall_in_place(of(output(len)))));
        assert_eq!(swapped, run(size, len, true, |plan| plan.alltoall_evenly(Some(input(len)), output(len))));
        assert_eq!(swapped, run(size, len, true, |plan| plan.alltoall_evenly(None, output(len))));
        for rank in 0..size {
            assert_eq!(scattered[rank][..block], cells(root, 1, rank * block..(rank + 1) * block));
            assert_eq!(swapped[rank], from_each(rank));
        }
    }
}

#[test]
fn reductions_take_each_rank_once_and_in_order() {
    for size in SIZES {
        for (len, in_place, commutes) in
            (0..8).map(|bits| ([21, 16_401][bits & 1], bits & 2 != 0, bits & 4 != 0))
        {
            let operands =
                Operands { input: if in_place { output(len) } else { input(len) }, unit: 3, commutes };
            let total = cells(0, size, 0..len);
            assert!(
                run(size, len, false, |plan| plan.allreduce(operands, output(len)))
                    .iter()
                    .all(|got| *got == total)
            );
            if (2..=DIRECT_RANKS).contains(&size) {
                let totals =
                    run(size, len, false, |plan| plan.allreduce_directly(operands.input, output(len)));
                assert!(totals.iter().all(|got| *got == total));
            }
            for root in [0, 1 % size, size - 1] {
                assert_eq!(
                    run(size, len, commutes, |plan| plan.reduce(operands, output(len), root))[root],
                    total
                );
            }
            let starts: Vec<usize> = (0..=size).map(|rank| len / 3 * rank / size * 3).collect();
            let mine = |rank: usize| starts[rank + 1] - starts[rank];
            let parts = run(size, len, commutes, |plan| {
                plan.reduce_scatter(operands, &starts, output(mine(plan.rank)))
            });
            let inclusive = run(size, len, false, |plan| plan.scan(operands.input, output(len), true));
            let exclusive = run(size, len, false, |plan| plan.scan(operands.input, output(len), false));
            for rank in 0..size {
                assert_eq!(parts[rank][..mine(rank)], total[starts[rank]..starts[rank + 1]]);
                assert_eq!(inclusive[rank], cells(0, rank + 1, 0..len));
                assert_eq!(exclusive[rank], cells(0, rank.max(1), 0..len));
            }
        }
    }
}

/// How many times in a row a rank may wait for the network.
fn rounds(plan: &Plan) -> usize {
    plan.steps.iter().filter(|&&step| step == Step::Wait).count()
}

#[test]
fn short_collectives_take_logarithmic_rounds_among_thousands_of_ranks() {
    for size in [1021_usize, 2049] {
        let brief = |len, build: &dyn Fn(&mut Plan)| {
            run(size, len, false, |plan| {
                build(plan);
                let transfers = plan.steps.iter().filter(|step| matches!(step, Step::Send { .. })).count();
                assert!(rounds(plan).max(transfers) <= 2 * size.ilog2() as usize + 4);
            })
        };
        let operands = Operands { input: input(3), unit: 3, commutes: false };
        let everyones = Vec::from_iter((0..size).flat_map(|rank| cells(rank, 1, 0..1)));
        let totals = brief(3, &|plan| plan.allreduce(operands, output(3)));
        assert!(totals.iter().all(|got| *got == cells(0, size, 0..3)));
        assert_eq!(
            brief(3, &|plan| plan.scan(input(3), output(3), true))[size - 2],
            cells(0, size - 1, 0..3)
        );
        assert_eq!(brief(size, &|plan| plan.gather(input(1), output(size), 7))[7], everyones);
        let gathered =
            brief(size, &|plan| plan.allgather_blocks(input(1), |rank| output(size).part(rank, 1)));
        assert!(gathered.iter().all(|got| *got == everyones));
        let swapped = brief(size, &|plan| plan.alltoall_evenly(Some(input(size)), output(size)));
        for (rank, got) in swapped.iter().enumerate() {
            assert!(got.iter().enumerate().all(|(from, cell)| [*cell] == *cells(from, 1, rank..rank + 1)));
        }
    }
}

#[test]
fn collectives_by_node_give_the_same_results_and_cross_the_network_only_from_one_rank_a_node() {
    type NodeOf = fn(usize) -> u32;
    let placements: [(usize, NodeOf); 4] = [
        (7, |rank| rank as u32 / 3),
        (13, |rank| 9 - rank as u32 % 4),
        (6, |rank| u32::from(rank > 0)),
        (1500, |rank| rank as u32 / 48),
    ];
    for (size, node) in placements {
        let in_runs = (0..size).map(node).is_sorted();
        for (root, in_place, commutes) in
            [(0, false, true), (size / 2 + 1, true, true), (size - 1, false, false)]
        {
            let by_node = |build: &dyn Fn(&mut Plan, &Nodes)| {
                let senders = std::cell::RefCell::new(HashMap::new());
                run(size, 6, commutes, |plan| {
                    build(plan, &Nodes::new((0..size).map(node), plan.rank).unwrap());
                    let crosses =
                        |step: &Step| matches!(step, Step::Send { to, .. } if node(*to) != node(plan.rank));
                    if plan.steps.iter().any(crosses) && (commutes || in_runs) {
                        assert_eq!(senders.borrow_mut().insert(node(plan.rank), plan.rank), None);
                    }
                })
            };
            let operands = Operands { input: if in_place { output(6) } else { input(6) }, unit: 3, commutes };
            let total = cells(0, size, 0..6);
            by_node(&|plan, nodes| plan.barrier_by_node(nodes));
            let copies = by_node(&|plan, nodes| plan.broadcast_by_node(nodes, output(6), root));
            assert!(copies.iter().all(|got| *got == cells(root, 1, 0..6)));
            assert_eq!(
                by_node(&|plan, nodes| plan.reduce_by_node(nodes, operands, output(6), root))[root],
                total
            );
            let totals = by_node(&|plan, nodes| plan.allreduce_by_node(nodes, operands, output(6)));
            assert!(totals.iter().all(|got| *got == total));
        }
    }
}

#[test]
fn each_group_of_an_intercommunicator_gets_the_others_data() {
    for (low, size) in [(1, 2), (1, 6), (5, 7), (3, 73), (41, 80)] {
        let sides = |rank: usize| match rank < low {
            true => Sides { local: 0..low, remote: low..size },
            false => Sides { local: low..size, remote: 0..low },
        };
        let operands = Operands { input: input(size), unit: 1, commutes: false };
        let between =
            |build: &dyn Fn(&mut Plan, &Sides)| run(size, size, false, |plan| build(plan, &sides(plan.rank)));
        let cell_of = |all: Span| move |rank: usize| Some(all.part(rank, 1));
        let totals = between(&|plan, sides| plan.allreduce_between(sides, operands, output(size)));
        let swapped =
            between(&|plan, sides| plan.exchange_between(sides, cell_of(input(size)), cell_of(output(size))));
        let gathered = between(&|plan, sides| {
            let blocks = Vec::from_iter((0..sides.remote.len()).map(|rank| output(size).part(rank, 1)));
            plan.allgather_between(sides, input(1), &blocks);
        });
        let shares = between(&|plan, sides| {
            let starts = Vec::from_iter(0..=sides.local.len());
            plan.reduce_scatter_between(sides, operands, &starts, output(1));
        });
        for rank in 0..size {
            let Sides { local, remote } = sides(rank);
            let me = rank - local.start;
            let from_each =
                |at: usize| Vec::from_iter(remote.clone().flat_map(|from| cells(from, 1, at..at + 1)));
            assert_eq!(totals[rank], cells(remote.start, remote.len(), 0..size));
            assert_eq!(shares[rank][..1], totals[rank][me..me + 1]);
            assert_eq!(swapped[rank][..remote.len()], from_each(me));
            assert_eq!(gathered[rank][..remote.len()], from_each(0));
        }
    }
}
