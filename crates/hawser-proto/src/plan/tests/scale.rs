//! The plans at sizes that no machine here can run: what they send, whom they talk to, how much they hold, and how
//! long they take on a model of the fabric. No data moves.

use std::cmp::Reverse;
use std::collections::{BTreeSet, BinaryHeap, VecDeque};

use rustc_hash::FxHashMap;

use super::*;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Call {
    Broadcast,
    Reduce,
    Allreduce,
    Scan,
    Gather,
    Scatter,
    Allgather,
    ReduceScatter,
    Alltoall,
}

const ON_VECTORS: [Call; 4] = [Call::Broadcast, Call::Reduce, Call::Allreduce, Call::Scan];
const ON_BLOCKS: [Call; 5] =
    [Call::Gather, Call::Scatter, Call::Allgather, Call::ReduceScatter, Call::Alltoall];

impl Call {
    /// `len` is a vector, or one rank's block.
    fn plan(self, layout: &Rc<Layout>, len: usize) -> Plan {
        let (size, operands) = (layout.size(), |len| Operands { input: input(len), unit: 8, commutes: true });
        let (from, into) = (Blocks::even(input(size * len), size), Blocks::even(output(size * len), size));
        planned(layout.own_rank(), size, |plan| match self {
            Self::Broadcast => plan.broadcast(layout, output(len), 0),
            Self::Reduce => plan.reduce(layout, operands(len), output(len), 0),
            Self::Allreduce => plan.allreduce(layout, operands(len), output(len)),
            Self::Scan => plan.scan(layout, operands(len), output(len), true),
            Self::Gather => plan.gather(layout, input(len), into, 0),
            Self::Scatter => plan.scatter(layout, from, output(len), 0),
            Self::Allgather => plan.allgather(layout, input(len), into),
            Self::ReduceScatter => plan.reduce_scatter(layout, operands(size * len), from, output(len)),
            Self::Alltoall => plan.alltoall(layout, Some(from), into),
        })
    }

    /// The fewest bytes that any algorithm moves over the busiest host's link, in one direction.
    fn floor(self, layout: &Layout, len: usize) -> usize {
        let (hosts, elsewhere) = (layout.hosts(), layout.size() - layout.fewest);
        match self {
            Self::Broadcast | Self::Reduce | Self::Scan => len,
            Self::Allreduce => 2 * len * (hosts - 1) / hosts,
            Self::Gather | Self::Scatter => (layout.size() - layout.ranks_on(0)) * len,
            Self::Allgather | Self::ReduceScatter => elsewhere * len,
            Self::Alltoall => layout.most * (layout.size() - layout.most) * len,
        }
    }
}

/// All the steps, and the most memory that a piece takes.
fn for_each_step(mut plan: Plan, mut visit: impl FnMut(Step)) -> (usize, usize) {
    let mut most = 0;
    loop {
        most = most
            .max(plan.steps.capacity() * size_of::<Step>() + plan.constants.len() + 200 * plan.copies.len());
        plan.steps().iter().chain([&Step::Wait]).copied().for_each(&mut visit);
        if plan.next_reads().is_none() {
            return (most, plan.scratch_bytes());
        }
        plan.next_piece(&[]);
    }
}

/// The ranks of one host, in the view of each.
fn layouts_on(job: &Job, host: u32) -> Vec<Rc<Layout>> {
    let first = job.layout(job.0.iter().position(|&other| other == host).unwrap());
    if !first.is_in_order() {
        return (0..first.neighbours()).map(|index| job.layout(first.neighbour(index))).collect();
    }
    // Making each anew would go through all the ranks.
    let seen_by = |index| {
        let mut layout = Layout::clone(&first);
        layout.index = index;
        Rc::new(layout)
    };
    (0..first.neighbours()).map(seen_by).collect()
}

#[derive(Debug, Default)]
struct Counts {
    sent: usize,
    peers: usize,
    plan_bytes: usize,
    scratch_bytes: usize,
    waits: usize,
}

/// The bytes are the host's, and the rest the most of any of its ranks.
fn count(job: &Job, layouts: &[Rc<Layout>], call: Call, len: usize) -> Counts {
    let mut counts = Counts::default();
    for layout in layouts {
        let (host, mut peers, mut waits) = (job.0[layout.own_rank()], BTreeSet::new(), 0);
        let (plan_bytes, scratch_bytes) = for_each_step(call.plan(layout, len), |step| match step {
            Step::Send { to, data } if job.0[to] != host => {
                (_, counts.sent) = (peers.insert(to), counts.sent + data.len)
            }
            Step::Receive { from, .. } | Step::BeginMerge(Merge { from, .. }) if job.0[from] != host => {
                _ = peers.insert(from)
            }
            step => waits += usize::from(step == Step::Wait),
        });
        (counts.peers, counts.waits) = (counts.peers.max(peers.len()), counts.waits.max(waits));
        (counts.plan_bytes, counts.scratch_bytes) =
            (counts.plan_bytes.max(plan_bytes), counts.scratch_bytes.max(scratch_bytes));
    }
    counts
}

#[test]
fn at_full_size_bytes_peers_and_memory_are_bounded() {
    let jobs = [
        Job::even(1000, 128),
        Job::even(33, 256),
        Job::even(997, 1),
        Job::even(513, 3),
        Job::round_robin(67, 67 * 56 - 5),
        Job::in_blocks((0..129).map(|host| [56, 96, 128][host % 3])),
    ];
    for job in jobs {
        let hosts = job.layout(0).hosts() as u32;
        for layouts in [0, 1, hosts - 1].map(|host| layouts_on(&job, host)) {
            let vectors = ON_VECTORS
                .into_iter()
                .flat_map(|call| [8, 32 << 10, 600_000, 16 << 20].map(|len| (call, len)));
            let blocks = ON_BLOCKS
                .into_iter()
                .flat_map(|call| [8, 8 * (12_800 / job.size()).max(32)].map(|len| (call, len)));
            for (call, len) in vectors.chain(blocks) {
                let (counts, floor) = (count(&job, &layouts, call, len), call.floor(&layouts[0], len));
                let case = format!("{call:?} of {len} on {hosts} hosts: {counts:?}, floor {floor}");
                // Where hosts take turns, every rank's prefix must cross.
                let floor = if call == Call::Scan && !layouts[0].is_in_order() {
                    floor * layouts.len()
                } else {
                    floor
                };
                assert!(floor < 32 << 10 || counts.sent <= floor * 5 / 2, "{case}");
                assert!(floor >= 32 << 10 || counts.waits <= 4 * log(job.size()), "{case}");
                assert!(
                    counts.peers <= 128 && counts.plan_bytes < 1 << 20 && counts.scratch_bytes < 40 << 20,
                    "{case}"
                );
            }
        }
    }
}

#[test]
fn on_a_few_hosts_long_data_crosses_each_link_about_once() {
    for job in (2..=8).flat_map(|hosts| [Job::even(hosts, 9), Job::round_robin(hosts, hosts * 8)]) {
        let hosts = Vec::from_iter((0..job.layout(0).hosts() as u32).map(|host| layouts_on(&job, host)));
        for call in ON_VECTORS
            .into_iter()
            .chain(ON_BLOCKS)
            .filter(|&call| call != Call::Scan || hosts[0][0].is_in_order())
        {
            for bytes in [32 << 10, 100_000, 1 << 20, 9 << 20] {
                let len = usize::div_ceil(bytes, call.floor(&hosts[0][0], 8)) * 8;
                let most = hosts.iter().map(|layouts| count(&job, layouts, call, len).sent).max().unwrap();
                // Halves of unequal size load their ranks unequally.
                let percent = if call == Call::Allreduce { 120 } else { 105 };
                assert!(
                    most <= call.floor(&hosts[0][0], len) * percent / 100,
                    "{call:?} of {len} on {}: {most}",
                    hosts.len()
                );
            }
        }
    }
}

#[test]
fn several_leaders_share_a_long_vector_and_one_takes_a_short_one() {
    let job = Job::even(8, 56);
    let layouts = layouts_on(&job, 0);
    let leaders = |call, len| {
        layouts.chunks(1).map(|one| count(&job, one, call, len).sent).filter(|&sent| sent > 0).count()
    };
    for call in [Call::Broadcast, Call::Allreduce] {
        assert_eq!(leaders(call, 8), 1, "{call:?}");
        assert!(leaders(call, 16 << 20) >= 4, "{call:?}: {}", leaders(call, 16 << 20));
    }
}

/// Nanoseconds until the last rank ends. It shares no constant with the model that chooses: a message takes a latency,
/// some time of the cores at both ends, and between hosts its turn on both links.
fn simulate(job: &Job, call: Call, len: usize) -> usize {
    let hosts = job.layout(0).hosts();
    let mut programs = vec![VecDeque::new(); job.size()];
    for layout in (0..hosts as u32).flat_map(|host| layouts_on(job, host)) {
        let (mut plan, program) = (call.plan(&layout, len), &mut programs[layout.own_rank()]);
        loop {
            program.extend(plan.steps().iter().chain([&Step::Wait]).filter_map(|&step| match step {
                Step::Send { to, data } => Some(Action::Send(to as u32, data.len)),
                Step::Receive { from, .. } | Step::BeginMerge(Merge { from, .. }) => {
                    Some(Action::Receive(from as u32))
                }
                Step::Copy { into, .. } | Step::Reduce { into, .. } => Some(Action::Work(into.len / 16)),
                Step::Copies(index) => {
                    Some(Action::Work(plan.copies(index).map(|(_, into)| 2 + into.len / 16).sum()))
                }
                step => (step == Step::Wait).then_some(Action::Wait),
            }));
            if plan.next_reads().is_none() {
                break;
            }
            plan.next_piece(&[]);
        }
    }
    let (mut links, mut end) = (vec![[0; 2]; hosts], 0);
    let mut arrivals: FxHashMap<(u32, u32), VecDeque<(usize, usize)>> = FxHashMap::default();
    let (mut awaited, mut is_blocked) = (vec![VecDeque::new(); job.size()], vec![None; job.size()]);
    let mut ready = BinaryHeap::from_iter((0..job.size() as u32).map(|rank| Reverse((0, rank))));
    while let Some(Reverse((mut now, rank))) = ready.pop() {
        let (me, host) = (rank as usize, job.0[rank as usize] as usize);
        match programs[me].pop_front() {
            None => {
                end = end.max(now);
                continue;
            }
            Some(Action::Work(time)) => now += time,
            Some(Action::Receive(from)) => awaited[me].push_back(from),
            Some(Action::Send(to, len)) => {
                let other = job.0[to as usize] as usize;
                now += if other == host { 40 } else { 150 };
                let arrival = if other == host {
                    (now + 300, len / 10)
                } else {
                    links[host][0] = links[host][0].max(now) + len / 8;
                    links[other][1] = (links[other][1] + len / 8).max(links[host][0]);
                    (links[other][1] + 1500, 0)
                };
                arrivals.entry((rank, to)).or_default().push_back(arrival);
                if let Some((since, _)) = is_blocked[to as usize].take_if(|(_, from)| *from == rank) {
                    ready.push(Reverse((usize::max(since, now), to)));
                }
            }
            Some(Action::Wait) if let Some(&from) = awaited[me].front() => {
                programs[me].push_front(Action::Wait);
                let Some((time, copying)) = arrivals.get_mut(&(from, rank)).and_then(VecDeque::pop_front)
                else {
                    is_blocked[me] = Some((now, from));
                    continue;
                };
                awaited[me].pop_front();
                now = now.max(time) + 40 + copying;
            }
            Some(Action::Wait) => {}
        }
        ready.push(Reverse((now, rank)));
    }
    assert!(programs.iter().all(VecDeque::is_empty));
    end
}

#[derive(Clone, Copy)]
enum Action {
    Send(u32, usize),
    Receive(u32),
    Work(usize),
    Wait,
}

/// The lengths after which some choice changes, found from the shape of the plans on the first and the last host.
fn switches(job: &Job, call: Call, longest: usize) -> Vec<usize> {
    let layouts = [job.layout(0), job.layout(job.size() - 1)];
    let shape = |words: usize| {
        layouts.each_ref().map(|layout| {
            let mut peers = BTreeSet::new();
            let mut waits = 0;
            for_each_step(call.plan(layout, 8 * words), |step| match step {
                Step::Send { to, .. } => _ = peers.insert(to),
                step => waits += usize::from(step == Step::Wait),
            });
            (peers, waits)
        })
    };
    let octaves = doublings(longest / 8)
        .map(|words| (words, 2 * words))
        .filter(|&(low, high)| shape(low) != shape(high));
    let first_switch = |(mut low, mut high): (usize, usize)| {
        let before = shape(low);
        while high - low > 1 {
            let middle = (low + high) / 2;
            if shape(middle) == before { low = middle } else { high = middle }
        }
        8 * low
    };
    octaves.map(first_switch).collect()
}

fn check_for_cliffs(job: &Job, calls: &[Call], longest: usize) {
    for (call, len) in
        calls.iter().flat_map(|&call| switches(job, call, longest).into_iter().map(move |len| (call, len)))
    {
        let times = [len, len + 8].map(|len| simulate(job, call, len));
        // Where 8 bytes are much of a block, the time may grow with them.
        let allowed = (3 * times[0] / 2).max(times[0] * (len + 8) / len);
        assert!(times[1] <= allowed, "{call:?} of {len} on {} ranks: {times:?}", job.size());
    }
}

#[test]
fn eight_more_bytes_never_cost_half_as_much_again() {
    let jobs = [
        Job::even(1, 2),
        Job::even(1, 7),
        Job::even(1, 96),
        Job::even(3, 1),
        Job::even(70, 1),
        Job::even(4, 16),
        Job::even(7, 9),
    ];
    for job in jobs.into_iter().chain([Job::round_robin(4, 32), Job::in_blocks([56, 56, 17])]) {
        check_for_cliffs(&job, &ON_VECTORS, 8 << 20);
        check_for_cliffs(&job, &ON_BLOCKS, 64 << 10);
    }
}

#[test]
#[ignore = "it takes minutes: make scale runs it"]
fn nor_do_they_on_a_thousand_hosts() {
    check_for_cliffs(&Job::even(16, 56), &ON_BLOCKS, 16 << 10);
    check_for_cliffs(&Job::even(64, 128), &ON_VECTORS, 4 << 20);
    // Every rank's steps are held at once, which bounds the lengths that can be simulated.
    let full = Job::even(1000, 128);
    check_for_cliffs(&full, &[Call::Broadcast, Call::Reduce, Call::Allreduce], 16 << 20);
    check_for_cliffs(&full, &[Call::Scan], 512 << 10);
    check_for_cliffs(&full, &[Call::Gather, Call::Scatter, Call::Allgather, Call::ReduceScatter], 64);
}
