//! Every collective gives what the standard says, on seeded jobs of all shapes.

use std::collections::BTreeSet;

use fastrand::Rng;

use super::machine::{Memory, Op, Outcome, run, run_on_blocks};
use super::*;

const WORD: usize = 8;

/// Composes two maps `x -> a * x + b`, which is associative and does not commute.
fn compose(left: u64, right: u64) -> u64 {
    let [(a, b), (c, d)] = [left, right].map(|word| ((word >> 32) as u32 | 1, word as u32));
    u64::from(a.wrapping_mul(c)) << 32 | u64::from(b.wrapping_mul(c).wrapping_add(d))
}

fn noise(rank: usize, len: usize) -> Memory {
    let mut bytes = vec![0; len];
    Rng::with_seed(rank as u64).fill(&mut bytes);
    bytes
}

fn combined(left: &[u8], right: &[u8], op: Op) -> Memory {
    let pairs = left.as_chunks().0.iter().zip(right.as_chunks().0);
    Vec::from_iter(
        pairs.map(|(left, right)| op(u64::from_ne_bytes(*left), u64::from_ne_bytes(*right)).to_ne_bytes()),
    )
    .concat()
}

fn random_job(rng: &mut Rng) -> Job {
    match rng.u8(..7) {
        0 => Job::even(1, rng.usize(1..40)),
        1 => Job::even(rng.usize(1..45), 1),
        2 => Job::even(rng.usize(2..8), rng.usize(2..7)),
        3 => Job::in_blocks(Vec::from_iter((0..rng.usize(2..7)).map(|_| rng.usize(1..12)))),
        4 => Job::round_robin(rng.usize(2..6), rng.usize(6..30)),
        5 => Job((0..rng.usize(2..25)).map(|_| rng.u32(..4)).collect()),
        _ => Job::in_blocks(Vec::from_iter((0..rng.usize(34..40)).map(|_| rng.usize(1..3)))),
    }
}

/// Shows `check` a job, and a length for each rank that is spread evenly over the orders of magnitude.
fn for_each_case(cases: u64, check: impl Fn(&Job, usize, &mut Rng)) {
    for seed in 0..cases {
        let rng = &mut Rng::with_seed(seed);
        let (job, most) = match seed % 16 {
            // These are long enough to be pipelined.
            0 if seed % 32 == 0 => (Job::in_blocks([rng.usize(1..4), rng.usize(1..4)]), 3 << 20),
            0 => (Job::round_robin(3, rng.usize(3..7)), 5 << 20),
            1 => (random_job(rng), 0),
            _ => (random_job(rng), 1 << rng.u32(3..18)),
        };
        let len = rng.usize(most / 2..=most).next_multiple_of(WORD);
        println!("seed {seed}: {len} bytes on {job:?}");
        check(&job, len, rng);
    }
}

/// Blocks of about `len` bytes together: all alike, or with gaps and a few that are far longer.
fn random_lengths(size: usize, len: usize, unit: usize, is_even: bool, rng: &mut Rng) -> Vec<usize> {
    let (usual, skew) = ((len / size / unit).max(1), rng.usize(1..=size));
    let mut one = || match rng.usize(..size.max(4)) {
        _ if is_even => usual,
        0 => usual * skew,
        1 => 0,
        _ => rng.usize(..=2 * usual / skew),
    };
    (0..size).map(|_| one() * unit).collect()
}

fn blocks(buffer: fn(usize) -> Span, lengths: &[usize], is_even: bool) -> Blocks {
    let all = buffer(lengths.iter().sum());
    if is_even { Blocks::even(all, lengths.len()) } else { Blocks::cut(all, lengths.iter().copied()) }
}

fn block_of<'a>(memory: &'a [u8], blocks: &Blocks, index: usize) -> &'a [u8] {
    &memory[blocks.start(index)..blocks.start(index + 1)]
}

#[test]
fn nobody_leaves_a_barrier_before_all_have_come() {
    for_each_case(100, |job, _, rng| {
        let (size, absent) = (job.size(), rng.usize(..job.size()));
        run(size, |_| Vec::new(), compose, |plan| plan.barrier(&job.layout(plan.rank)));
        // Each rank must hear, through others, from the one that is absent.
        let plans =
            Vec::from_iter((0..size).map(|rank| planned(rank, size, |plan| plan.barrier(&job.layout(rank)))));
        let (mut sent, mut passed) = (BTreeSet::new(), BTreeSet::new());
        for rank in (0..size).cycle().take(20 * size).filter(|&rank| rank != absent) {
            let mut is_missing = false;
            let mut steps = plans[rank].steps().iter().chain([&Step::Wait]);
            let has_passed = steps.all(|step| {
                match *step {
                    Step::Send { to, .. } => _ = sent.insert((rank, to)),
                    Step::Receive { from, .. } => is_missing |= !sent.contains(&(from, rank)),
                    _ => return !is_missing,
                }
                true
            });
            passed.extend(has_passed.then_some(rank));
        }
        assert_eq!(passed, BTreeSet::new());
    });
}

#[test]
fn a_broadcast_reaches_everyone_without_writing_at_the_root() {
    for_each_case(100, |job, len, rng| {
        let root = rng.usize(..job.size());
        let outcome = run(
            job.size(),
            |rank| noise(rank, len),
            compose,
            |plan| {
                plan.broadcast(
                    &job.layout(plan.rank),
                    if plan.rank == root { input(len) } else { output(len) },
                    root,
                )
            },
        );
        let expected = noise(root, len);
        assert!(outcome.outputs.iter().all(|got| *got == expected));
    });
}

#[test]
fn gathers_and_scatters_put_each_block_in_its_place() {
    for_each_case(100, |job, len, rng| {
        let (size, root, is_even) = (job.size(), rng.usize(..job.size()), rng.bool());
        let lengths = random_lengths(size, len, 1, is_even, rng);
        check_gathers(job, &lengths, root, [input, output].map(|buffer| blocks(buffer, &lengths, is_even)));
        if !is_even {
            check_gathers(
                job,
                &lengths,
                root,
                [input, output].map(|buffer| apart(buffer, lengths.iter().copied())),
            );
        }
    });
}

fn check_gathers(job: &Job, lengths: &[usize], root: usize, [from, into]: [Blocks; 2]) {
    let (size, is_even) = (job.size(), matches!(from, Blocks::Even { .. }));
    let at_root = |plan: &Plan, all: &Blocks| {
        if plan.rank == root { all.clone() } else { blocks(input, &[0], is_even) }
    };
    let data = Vec::from_iter((0..size).map(|rank| noise(rank, into.start(size))));
    let everyones = Vec::from_iter((0..size).map(|rank| &data[rank][..lengths[rank]])).concat();
    let outputs = |build: &dyn Fn(&mut Plan, &Rc<Layout>, usize)| {
        let build = |plan: &mut Plan| build(plan, &job.layout(plan.rank), lengths[plan.rank]);
        run_on_blocks(size, |rank| data[rank].clone(), compose, |_| Some([from.clone(), into.clone()]), build)
            .outputs
    };

    let gathered = outputs(&|plan, layout, len| plan.gather(layout, input(len), at_root(plan, &into), root));
    assert!(gathered[root] == everyones);
    let copies = outputs(&|plan, layout, len| plan.allgather(layout, input(len), into.clone()));
    assert!(copies.iter().all(|got| *got == everyones));
    let scattered =
        outputs(&|plan, layout, len| plan.scatter(layout, at_root(plan, &from), output(len), root));
    assert!((0..size).all(|rank| scattered[rank].starts_with(block_of(&data[root], &from, rank))));
}

#[test]
fn skewed_blocks_on_many_hosts_reach_their_places() {
    for seed in 0..24 {
        let rng = &mut Rng::with_seed(seed);
        // The first few are long enough to be pipelined.
        let (hosts, total) = if seed < 2 { (10, 5 << 20) } else { (rng.usize(3..40), 200_000) };
        let job = Job::in_blocks(Vec::from_iter((0..hosts).map(|_| rng.usize(1..3))));
        let (size, unit) = (job.size(), WORD * rng.usize(1..4));
        let (loaded, stride) = (rng.usize(1..=size.div_ceil(2)), rng.usize(1..3));
        let mut lengths = Vec::from_iter((0..size).map(|_| rng.usize(..3) * unit));
        (0..loaded).for_each(|at| lengths[at * stride] = total / loaded / unit * unit);
        lengths[rng.usize(..size)] += rng.usize(..total / 3 / unit) * unit;
        check_gathers(
            &job,
            &lengths,
            0,
            [input, output].map(|buffer| apart(buffer, lengths.iter().copied())),
        );

        let (shares, len) = (blocks(input, &lengths, false), lengths.iter().sum());
        let operands = Operands { input: input(len), unit, commutes: false };
        let parts = run(
            size,
            |rank| noise(rank, len),
            compose,
            |plan| {
                plan.reduce_scatter(
                    &job.layout(plan.rank),
                    operands,
                    shares.clone(),
                    output(lengths[plan.rank]),
                )
            },
        );
        let sum = (1..size).fold(noise(0, len), |sum, rank| combined(&sum, &noise(rank, len), compose));
        assert!((0..size).all(|rank| parts.outputs[rank].starts_with(block_of(&sum, &shares, rank))));
    }
}

#[test]
fn an_allgather_spares_the_hosts_that_have_most_of_the_data() {
    for shares in [
        &[3, 2, 1][..],
        &[1, 0, 0],
        &[1, 1, 0],
        &[4, 2, 1, 1],
        &[0, 9, 0, 0, 0, 3, 0],
        &[1, 2, 3, 4, 5, 6, 7],
    ] {
        let (size, lengths) = (shares.len(), Vec::from_iter(shares.iter().map(|share| share * 40_000)));
        let (job, total) = (Job::even(size, 1), lengths.iter().sum());
        let outcome = run(
            size,
            |rank| noise(rank, total),
            compose,
            |plan| {
                plan.allgather(
                    &job.layout(plan.rank),
                    input(lengths[plan.rank]),
                    blocks(output, &lengths, false),
                )
            },
        );
        let floor = lengths.iter().copied().fold(total - total / size, usize::max);
        for rank in 0..size {
            let sent: usize =
                outcome.traffic.iter().filter(|((from, _), _)| *from == rank).map(|(_, bytes)| bytes).sum();
            assert!(sent <= floor / 3 * 4, "{shares:?}: rank {rank} sent {sent}");
        }
    }
}

/// `lengths` is by sender and then receiver.
fn check_alltoall(job: &Job, lengths: &[Vec<usize>], is_even: bool, is_in_place: bool) -> Outcome {
    check_exchange(job, lengths, is_even, |plan, outgoing, incoming| {
        plan.alltoall(&job.layout(plan.rank), (!is_in_place).then_some(outgoing), incoming)
    })
}

fn check_exchange(
    job: &Job,
    lengths: &[Vec<usize>],
    is_even: bool,
    build: impl Fn(&mut Plan, Blocks, Blocks),
) -> Outcome {
    let size = job.size();
    let blocks = |buffer, lengths: &[usize]| {
        if is_even { blocks(buffer, lengths, true) } else { apart(buffer, lengths.iter().copied()) }
    };
    let sent = Vec::from_iter(lengths.iter().map(|row| blocks(input, row)));
    let column = |to: usize| blocks(output, &Vec::from_iter(lengths.iter().map(|row| row[to])));
    let received = Vec::from_iter((0..size).map(column));
    let data = Vec::from_iter(
        (0..size).map(|rank| noise(rank, sent[rank].start(size).max(received[rank].start(size)))),
    );
    let outcome = run_on_blocks(
        size,
        |rank| data[rank].clone(),
        u64::max,
        |rank| Some([sent[rank].clone(), received[rank].clone()]),
        |plan| build(plan, sent[plan.rank].clone(), received[plan.rank].clone()),
    );
    for (from, to) in (0..size).flat_map(|from| (0..size).map(move |to| (from, to))) {
        let got = block_of(&outcome.outputs[to], &received[to], from);
        assert!(got == block_of(&data[from], &sent[from], to), "from {from} to {to}");
    }
    outcome
}

fn check_random_alltoall(job: &Job, len: usize, rng: &mut Rng) {
    let (size, is_even, is_in_place) = (job.size(), rng.bool(), rng.bool());
    let mut lengths = Vec::from_iter((0..size).map(|_| random_lengths(size, len, 1, is_even, rng)));
    for (from, to) in (0..size).flat_map(|from| (0..from).map(move |to| (from, to))).filter(|_| is_in_place) {
        lengths[from][to] = lengths[to][from];
    }
    check_alltoall(job, &lengths, is_even, is_in_place);
}

#[test]
fn an_all_to_all_puts_each_block_in_its_place() {
    for_each_case(100, check_random_alltoall);
}

#[test]
fn so_do_brucks_rounds_in_any_radix() {
    for (size, radix) in [(2, 2), (7, 2), (9, 3), (28, 3), (50, 8)] {
        let outcome = run(
            size,
            |rank| noise(rank, size),
            compose,
            |plan| plan.bruck_alltoall(input(size), output(size), radix),
        );
        assert!(
            (0..size)
                .all(|to| outcome.outputs[to] == Vec::from_iter((0..size).map(|from| noise(from, size)[to])))
        );
    }
}

#[test]
fn so_do_relayed_parcels() {
    let jobs = [Job::even(131, 1), Job::in_blocks((0..200).map(|host| 1 + host % 3 / 2))];
    for (job, seed) in jobs.iter().flat_map(|job| (0..3).map(move |seed| (job, seed))) {
        assert!(routes::Routes::are_relayed(&job.layout(0)));
        check_random_alltoall(job, 1500 * job.size(), &mut Rng::with_seed(seed));
    }
}

#[test]
fn a_dense_all_to_all_has_one_partner_on_each_host_and_a_sparse_one_stays_sparse() {
    for job in [Job::even(4, 8), Job::round_robin(5, 43), Job::in_blocks([9, 3, 12, 7])] {
        let size = job.size();
        let distant = |outcome: Outcome| {
            outcome.traffic.into_iter().filter(|((from, to), _)| job.0[*from] != job.0[*to])
        };
        for (len, is_even) in [(100, true), (100, false), (9000, true), (9000, false)] {
            let pairs = distant(check_alltoall(&job, &vec![vec![len; size]; size], is_even, false))
                .filter(|pair| pair.1 >= len);
            let partners = BTreeSet::from_iter(pairs.flat_map(|((from, to), _)| [(from, to), (to, from)]));
            assert_eq!(
                BTreeSet::from_iter(partners.iter().map(|&(rank, other)| (rank, job.0[other]))).len(),
                partners.len()
            );
        }
        let ring =
            |from: usize| Vec::from_iter((0..size).map(|to| usize::from(to == (from + 1) % size) * 5000));
        let outcome = check_alltoall(&job, &Vec::from_iter((0..size).map(ring)), false, false);
        // All else is the agreement on how dense it is.
        assert!(outcome.traffic.len() < 4 * size);
        assert!(outcome.traffic.iter().all(|(&(from, to), &bytes)| bytes < 100 || to == (from + 1) % size));
    }
}

/// Runs a `v` form whose blocks are as long as `len` says. Also gives the most partners of a rank on other hosts.
fn check_pattern(job: &Job, len: impl Fn(usize, usize) -> usize) -> (Outcome, usize) {
    let row = |from| Vec::from_iter((0..job.size()).map(|to| len(from, to)));
    let outcome = check_alltoall(job, &Vec::from_iter((0..job.size()).map(row)), false, false);
    let mut partners = vec![BTreeSet::new(); job.size()];
    for &(from, to) in outcome.traffic.keys().filter(|(from, to)| job.0[*from] != job.0[*to]) {
        partners[from].insert(to);
        partners[to].insert(from);
    }
    assert!(outcome.plan_bytes < 1 << 20 && outcome.scratch_bytes < 40 << 20);
    (outcome, partners.iter().map(BTreeSet::len).max().unwrap())
}

#[test]
fn a_rank_with_many_partners_leaves_the_other_hosts_sparse() {
    let (job, len) = (Job::even(6, 16), 2000);
    let is_ring = |from: usize, to| to == (from + 19) % 96;
    let (outcome, _) = check_pattern(&job, |from, to| usize::from(from == 0 || is_ring(from, to)) * len);
    assert!(
        (16..96 - 19).all(|from| outcome.traffic.get(&(from, from + 19)).is_some_and(|&sent| sent >= len))
    );
    assert!((16..96).filter(|&to| outcome.traffic.contains_key(&(0, to))).count() <= 5);
}

/// Sends all by parcels that are made for blocks of `mean` bytes. On a large job that is far less than a sparse call's.
fn check_routes(job: &Job, lengths: &[Vec<usize>], mean: usize) -> Outcome {
    check_exchange(job, lengths, false, |plan, outgoing, incoming| {
        let layout = job.layout(plan.rank);
        routes::Routes::new(&layout, mean, Some(vec![usize::MAX; layout.hosts()].into()))
            .plan(plan, outgoing, incoming)
    })
}

#[test]
fn parcels_with_few_blocks_go_in_long_slices() {
    // Each parcel has 4 of its 4,096 blocks.
    let len = |from: usize, to| usize::from(from % 16 == 5 && to != from && to % 64 == from % 64) * 100_000;
    let lengths = Vec::from_iter((0..192).map(|from| Vec::from_iter((0..192).map(|to| len(from, to)))));
    let waits = check_routes(&Job::even(3, 64), &lengths, 8).waits;
    assert!(waits <= 12, "{waits}");
}

#[test]
fn partly_filled_parcels_reach_their_places() {
    for (seed, job) in [Job::in_blocks([40, 33, 48]), Job::round_robin(3, 100)].iter().enumerate() {
        let (rng, size) = (&mut Rng::with_seed(seed as u64), job.size());
        let mut lengths = vec![vec![0; size]; size];
        for (from, to) in (0..size).flat_map(|from| (0..from).map(move |to| (from, to))) {
            let len =
                if from % 30 == 0 || rng.u8(..40) == 0 { rng.usize(..1 << 16) >> rng.u8(..12) } else { 0 };
            (lengths[from][to], lengths[to][from]) = (len, len);
        }
        [false, true]
            .into_iter()
            .for_each(|is_in_place| _ = check_alltoall(job, &lengths, false, is_in_place));
        for (from, row) in lengths.iter_mut().enumerate() {
            (0..size).filter(|&to| job.0[to] == job.0[from] || rng.u8(..4) == 0).for_each(|to| row[to] = 0);
        }
        [8, 700].into_iter().for_each(|mean| _ = check_routes(job, &lengths, mean));
    }
}

#[test]
fn no_density_takes_over_64_connections_on_8_hosts_of_56() {
    let (job, size) = (Job::even(8, 56), 8 * 56);
    for reach in [12, 24, 25, 32, 49, 62, 168] {
        let is_near = |from: usize, to| (56..56 + reach).contains(&((size + to - from) % size));
        let (_, partners) =
            check_pattern(&job, |from, to| usize::from(is_near(from, to) || is_near(to, from)) * 40);
        assert!(partners <= 64, "{partners} with {reach} each way");
    }
}

#[test]
fn reductions_take_each_rank_once_and_in_order() {
    for_each_case(100, |job, len, rng| {
        let (size, root, commutes) = (job.size(), rng.usize(..job.size()), rng.bool());
        let unit = WORD * [1, 3, (len / WORD / rng.usize(1..9)).max(1)][rng.usize(..3)];
        let (len, op) =
            (len.next_multiple_of(unit), if commutes { u64::wrapping_add } else { compose as Op });
        let operands = Operands { input: if rng.bool() { input(len) } else { output(len) }, unit, commutes };
        let results = |build: &dyn Fn(&mut Plan, &Rc<Layout>)| {
            run(size, |rank| noise(rank, len), op, |plan| build(plan, &job.layout(plan.rank))).outputs
        };
        let mut prefixes = vec![noise(0, len)];
        (1..size).for_each(|rank| prefixes.push(combined(&prefixes[rank - 1], &noise(rank, len), op)));
        let total = &prefixes[size - 1];

        assert!(
            results(&|plan, layout| plan.allreduce(layout, operands, output(len)))
                .iter()
                .all(|got| got == total)
        );
        let at_root = |plan: &Plan| {
            if plan.rank == root {
                (operands, output(len))
            } else {
                (Operands { input: input(len), ..operands }, output(0))
            }
        };
        assert!(
            results(&|plan, layout| plan.reduce(layout, at_root(plan).0, at_root(plan).1, root))[root]
                == *total
        );
        assert!(results(&|plan, layout| plan.scan(layout, operands, output(len), true)) == prefixes);
        let exclusive =
            results(&|plan, layout| plan.scan(layout, operands, output(len * plan.rank.min(1)), false));
        assert!(exclusive[0] == prefixes[0] && exclusive[1..] == prefixes[..size - 1]);

        let mut cuts = Vec::from_iter((1..size).map(|_| rng.usize(..=len / unit) * unit).chain([0, len]));
        cuts.sort();
        let shares = Blocks::cut(operands.input, cuts.windows(2).map(|pair| pair[1] - pair[0]));
        let parts = results(&|plan, layout| {
            plan.reduce_scatter(layout, operands, shares.clone(), output(shares.get(plan.rank).len))
        });
        assert!((0..size).all(|rank| parts[rank].starts_with(block_of(total, &shares, rank))));
    });
}

#[test]
fn a_sum_has_the_same_bits_at_every_rank_however_the_ranks_are_bound() {
    let add: Op = |left, right| (left.rotate_left(7) ^ right).wrapping_mul(3);
    for_each_case(60, |job, len, rng| {
        let (len, domains) = (len.min(100_000), rng.u32(1..9));
        let sums = |domain_of: &dyn Fn(usize) -> Domain| {
            let outcome = run(
                job.size(),
                |rank| noise(rank, len),
                add,
                |plan| {
                    let layout = Layout::new(0..job.size(), plan.rank, |rank| job.0[rank], domain_of);
                    plan.allreduce(
                        &layout,
                        Operands { input: input(len), unit: WORD, commutes: true },
                        output(len),
                    )
                },
            );
            BTreeSet::from_iter(outcome.outputs)
        };
        let unbound = sums(&|_| [0; 2]);
        assert!(
            unbound.len() == 1 && unbound == sums(&|rank| [rank as u32 / 2 / domains, rank as u32 / domains])
        );
    });
}

#[test]
fn short_data_crosses_between_caches_once() {
    let layout = |rank, domain_of: fn(usize) -> Domain| Layout::new(0..96, rank, |_| 0, domain_of);
    let crossings = |domain_of: fn(usize) -> Domain, build: &dyn Fn(&mut Plan, &Rc<Layout>)| {
        let outcome =
            run(96, |rank| noise(rank, WORD), compose, |plan| build(plan, &layout(plan.rank, domain_of)));
        [0, 1].map(|level| {
            outcome
                .traffic
                .keys()
                .filter(|&&(from, to)| domain_of(from)[level] != domain_of(to)[level])
                .count()
        })
    };
    let operands = Operands { input: input(WORD), unit: WORD, commutes: false };
    let (in_order, in_turn) =
        (|rank| [rank as u32 / 48, rank as u32 / 6], |rank| [rank as u32 % 2, rank as u32 % 16]);
    assert_eq!(crossings(in_order, &|plan, layout| plan.reduce(layout, operands, output(WORD), 0)), [1, 15]);
    assert_eq!(crossings(in_turn, &|plan, layout| plan.broadcast(layout, output(WORD), 37)), [1, 15]);
}

#[test]
fn each_group_of_an_intercommunicator_gets_the_others_data() {
    for_each_case(60, |job, len, rng| {
        let (size, low) = (job.size() + 1, rng.usize(1..=job.size()));
        let (len, host_of) = (len.min(1 << 20).max(size * WORD), |rank: usize| job.0[rank % job.size()]);
        let groups = |rank: usize| match rank < low {
            true => GroupRanges { local: 0..low, remote: low..size },
            false => GroupRanges { local: low..size, remote: 0..low },
        };
        let between = |build: &dyn Fn(&mut Plan, &GroupRanges, &Rc<Layout>)| {
            let layout = |rank| Layout::new(groups(rank).local, rank, host_of, |_| [0; 2]);
            run(
                size,
                |rank| noise(rank, len),
                compose,
                |plan| build(plan, &groups(plan.rank), &layout(plan.rank)),
            )
            .outputs
        };
        let operands = Operands { input: input(len), unit: WORD, commutes: false };
        let is_even = rng.bool();
        let bytes = |buffer, count| blocks(buffer, &vec![1; count], is_even);
        between(&|plan, groups, layout| plan.intercomm_barrier(groups, layout));
        let totals =
            between(&|plan, groups, layout| plan.intercomm_allreduce(groups, layout, operands, output(len)));
        let scattered = between(&|plan, groups, layout| match plan.rank {
            0 => plan.intercomm_root(groups.remote.clone(), bytes(input, groups.remote.len()), false),
            rank if rank < low => {}
            _ => plan.intercomm_leaves(layout, output(1), 0, is_even, false),
        });
        assert!((low..size).all(|rank| scattered[rank][0] == noise(0, len)[rank - low]));
        let gathered = between(&|plan, groups, layout| {
            plan.intercomm_allgather(groups, layout, input(1), bytes(output, groups.remote.len()))
        });
        let shares = between(&|plan, groups, layout| {
            plan.intercomm_reduce_scatter(
                groups,
                layout,
                operands,
                groups.local.clone().map(|_| WORD),
                output(WORD),
            )
        });
        let sum = |ranks: Range<usize>| {
            ranks.map(|rank| noise(rank, len)).reduce(|sum, next| combined(&sum, &next, compose))
        };
        let sums = [sum(low..size).unwrap(), sum(0..low).unwrap()];
        for rank in 0..size {
            let GroupRanges { local, remote } = groups(rank);
            let from_each =
                |at: usize| Vec::from_iter(remote.clone().map(|from| noise(from, size * WORD)[at]));
            assert!(totals[rank] == sums[usize::from(rank >= low)]);
            assert_eq!(shares[rank][..WORD], totals[rank][(rank - local.start) * WORD..][..WORD]);
            assert!(gathered[rank].starts_with(&from_each(0)));
        }
    });
}
