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
        let size = layout.size();
        self.plan_on(layout, len, [input, output].map(|buffer| Blocks::even(buffer(size * len), size)))
    }

    fn plan_on(self, layout: &Rc<Layout>, len: usize, [from, into]: [Blocks; 2]) -> Plan {
        let (size, operands) = (layout.size(), |len| Operands { input: input(len), unit: 8, commutes: true });
        planned(layout.own_rank(), size, |plan| match self {
            Self::Broadcast => plan.broadcast(layout, output(len), 0),
            Self::Reduce => plan.reduce(layout, operands(len), output(len), 0),
            Self::Allreduce => plan.allreduce(layout, operands(len), output(len)),
            Self::Scan => plan.scan(layout, operands(len), output(len), true),
            Self::Gather => plan.gather(layout, input(len), into, 0),
            Self::Scatter => plan.scatter(layout, from, output(len), 0),
            Self::Allgather => plan.allgather(layout, input(len), into),
            Self::ReduceScatter => plan.reduce_scatter(layout, operands(from.start(size)), from, output(len)),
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

/// All the steps, and the most memory that a piece takes. `read` stands in for the numbers that other ranks send.
fn for_each_step(
    mut plan: Plan,
    mut read: impl FnMut(&Plan, usize) -> Vec<usize>,
    mut visit: impl FnMut(Step),
) -> (usize, usize) {
    let mut most = 0;
    loop {
        most = most.max(plan_bytes(&plan));
        plan.steps().iter().chain([&Step::Wait]).copied().for_each(&mut visit);
        let Some(reads) = plan.next_reads() else { return (most, plan.scratch_bytes()) };
        let numbers = if reads.len == 0 { Vec::new() } else { read(&plan, reads.len / WORD) };
        plan.next_piece(&Vec::from_iter(numbers.into_iter().flat_map(usize::to_ne_bytes)));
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
    received: usize,
    peers: usize,
    plan_bytes: usize,
    scratch_bytes: usize,
    waits: usize,
}

/// The bytes are the host's, and the rest the most of any of its ranks.
fn count(job: &Job, layouts: &[Rc<Layout>], call: Call, len: usize) -> Counts {
    count_plans(job, layouts, |layout| call.plan(layout, len), |_, _, _| unreachable!())
}

fn count_plans(
    job: &Job,
    layouts: &[Rc<Layout>],
    plan: impl Fn(&Rc<Layout>) -> Plan,
    read: impl Fn(&Layout, &Plan, usize) -> Vec<usize>,
) -> Counts {
    let mut counts = Counts::default();
    for layout in layouts {
        let (host, mut peers, mut waits) = (job.0[layout.own_rank()], BTreeSet::new(), 0);
        let (plan_bytes, scratch_bytes) = for_each_step(
            plan(layout),
            |plan, count| read(layout, plan, count),
            |step| match step {
                Step::Send { to, data } if job.0[to] != host => {
                    (_, counts.sent) = (peers.insert(to), counts.sent + data.len)
                }
                Step::Receive { from, into } | Step::BeginMerge(Merge { from, into, .. })
                    if job.0[from] != host =>
                {
                    (_, counts.received) = (peers.insert(from), counts.received + into.len)
                }
                step => waits += usize::from(step == Step::Wait),
            },
        );
        (counts.peers, counts.waits) = (counts.peers.max(peers.len()), counts.waits.max(waits));
        (counts.plan_bytes, counts.scratch_bytes) =
            (counts.plan_bytes.max(plan_bytes), counts.scratch_bytes.max(scratch_bytes));
    }
    counts
}

/// The busiest link is the root's, which must take in `floor` bytes and need take no more. Any other host sends for
/// its branch of the tree alone, in which none has over `most` bytes.
fn check_gather(layout: &Layout, counts: &Counts, floor: usize, most: usize) {
    match layout.host {
        0 => assert_eq!(counts.received, floor, "{counts:?}"),
        _ => assert!(counts.sent <= (layout.hosts() - 1).div_ceil(fan::FAN_OUT) * most, "{counts:?}"),
    }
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
                assert!(floor < 32 << 10 || counts.sent.max(counts.received) <= floor * 5 / 2, "{case}");
                if call == Call::Gather {
                    check_gather(&layouts[0], &counts, floor, layouts[0].most * len);
                }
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
                let counts = Vec::from_iter(hosts.iter().map(|layouts| count(&job, layouts, call, len)));
                let most = counts.iter().map(|counts| counts.sent).max().unwrap();
                for (layouts, counts) in hosts.iter().zip(&counts).filter(|_| call == Call::Gather) {
                    check_gather(&layouts[0], counts, call.floor(&layouts[0], len), layouts[0].most * len);
                }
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

/// The `v` form of `call` on each of `hosts`, with the floor for the busiest link. The ranks lie host by host.
fn count_skewed(job: &Job, hosts: &[u32], call: Call, lengths: &[usize]) -> (Vec<Counts>, usize) {
    let from = match call {
        Call::ReduceScatter => Blocks::cut(input(lengths.iter().sum()), lengths.iter().copied()),
        _ => apart(input, lengths.iter().copied()),
    };
    let (into, first) = (apart(output, lengths.iter().copied()), job.layout(0));
    let on = |host| lengths[first.positions(host..host + 1)].iter().sum::<usize>();
    let spared = if matches!(call, Call::Gather | Call::Scatter) {
        on(0)
    } else {
        (0..first.hosts()).map(on).min().unwrap()
    };
    let plan =
        |layout: &Rc<Layout>| call.plan_on(layout, lengths[layout.own_rank()], [from.clone(), into.clone()]);
    // A rank learns where its branch's blocks start.
    let starts = |layout: &Layout, _: &Plan, count| {
        Vec::from_iter((0..count).map(|at| into.start(layout.own_rank() + at)))
    };
    let counts = hosts.iter().map(|&host| count_plans(job, &layouts_on(job, host), plan, starts));
    (counts.collect(), into.start(job.size()) - spared)
}

/// Checks the link of each of `hosts` against `percent` of the floor.
fn check_skewed(job: &Job, hosts: &[u32], lengths: &[usize], percent: usize) {
    for call in [Call::Allgather, Call::ReduceScatter] {
        let (counts, floor) = count_skewed(job, hosts, call, lengths);
        // Like the root of a reduce, a host takes its share in once more after it has helped to reduce it.
        let again = |host: u32| -> usize {
            lengths
                .iter()
                .zip(&*job.0)
                .filter(|(_, on)| call == Call::ReduceScatter && **on == host)
                .map(|(len, _)| len)
                .sum()
        };
        let case = format!("{call:?} on {} hosts, floor {floor}", job.layout(0).hosts());
        for (counts, &host) in counts.iter().zip(hosts) {
            let limit = floor * percent / 100;
            assert!(counts.sent <= limit && counts.received <= limit + again(host), "{case}: {counts:?}");
            assert!(
                counts.peers <= 128 && counts.plan_bytes < 1 << 20 && counts.scratch_bytes < 40 << 20,
                "{case}: {counts:?}"
            );
        }
    }
}

#[test]
fn on_a_small_cluster_no_skew_overloads_a_link() {
    let check = |job: Job, lengths: &[usize]| {
        check_skewed(&job, &Vec::from_iter(0..=job.0[job.size() - 1]), lengths, 150)
    };
    check(Job::in_blocks([[56; 8], [1; 8]].concat()), &[1024; 8 * 57]);
    for (hosts, loaded, stride) in [(16, 8, 1), (16, 8, 2), (8, 1, 1), (8, 4, 2), (12, 9, 1), (16, 3, 1)] {
        let is_loaded = |host| host % stride == 0 && host / stride < loaded;
        check(
            Job::even(hosts, 2),
            &Vec::from_iter((0..2 * hosts).map(|rank| usize::from(is_loaded(rank / 2)) * 40_000)),
        );
    }
    for mut rng in (0..200).map(fastrand::Rng::with_seed) {
        let (hosts, skew) = (rng.usize(3..=16), rng.u32(1..4));
        let mut lengths = Vec::from_iter((0..hosts).map(|_| 8 * rng.usize(..40).pow(skew)));
        lengths[0] += 8;
        if rng.bool() {
            lengths.sort();
        }
        let scale = usize::div_ceil(100_000, lengths.iter().sum());
        check(Job::even(hosts, 1), &Vec::from_iter(lengths.iter().map(|len| len * scale)));
    }
}

#[test]
fn nor_does_it_on_a_thousand_hosts() {
    for (loaded, stride) in [(100, 1), (9, 1), (7, 1), (1, 1), (500, 2), (15, 64), (7, 131)] {
        let is_loaded = |host: usize| host.is_multiple_of(stride) && host / stride < loaded;
        let lengths =
            Vec::from_iter((0..1000).map(|host| usize::from(is_loaded(host)) * 8 * (100_000 / loaded)));
        check_skewed(
            &Job::even(1000, 1),
            &Vec::from_iter((0..1000).filter(|&host| host % 8 == 0 || is_loaded(host as usize))),
            &lengths,
            250,
        );
    }
}

#[test]
fn at_full_size_the_v_forms_are_bounded_too() {
    let (job, hosts, mut rng) = (Job::even(1000, 128), [0, 1, 999], fastrand::Rng::with_seed(0));
    let lengths =
        Vec::from_iter((0..job.size()).map(|rank| 8 * rng.usize(..if rank < 12_800 { 40 } else { 2 })));
    check_skewed(&job, &hosts, &lengths, 250);
    let most = lengths.chunks(128).map(|host| host.iter().sum()).max().unwrap();
    for call in [Call::Gather, Call::Scatter] {
        let (counts, floor) = count_skewed(&job, &hosts, call, &lengths);
        for (counts, host) in counts.iter().zip(hosts) {
            // The root sends a word for each rank, to say where its block starts.
            assert!(
                counts.sent.max(counts.received) <= floor + WORD * (job.size() + fan::FAN_OUT),
                "{call:?}: {counts:?}"
            );
            assert!(
                counts.peers <= 128 && counts.plan_bytes < 1 << 20 && counts.scratch_bytes < 40 << 20,
                "{call:?}: {counts:?}"
            );
            if call == Call::Gather && host == 0 {
                check_gather(&job.layout(0), counts, floor, most);
            }
        }
    }
}

/// An `MPI_Alltoallv` in which each rank swaps `len` bytes with those these `distances` up and down the ring.
fn count_halo(job: &Job, layouts: &[Rc<Layout>], distances: Range<usize>, len: usize) -> Counts {
    let plan = |layout: &Rc<Layout>| {
        let distance =
            |rank: usize| rank.abs_diff(layout.own_rank()).min(job.size() - rank.abs_diff(layout.own_rank()));
        let lengths = (0..job.size()).map(|rank| usize::from(distances.contains(&distance(rank))) * len);
        Call::Alltoall.plan_on(layout, 0, [input, output].map(|buffer| apart(buffer, lengths.clone())))
    };
    // All ranks are alike, so they agree on this one's figures. What it reads later are lengths.
    let read = |_: &Layout, plan: &Plan, count| {
        let stored = |at| usize::from_ne_bytes(plan.constants(at * WORD, WORD).try_into().unwrap());
        Vec::from_iter((0..count).map(|at| if plan.is_first_piece() { stored(at) } else { len }))
    };
    count_plans(job, layouts, plan, read)
}

#[test]
fn at_full_size_a_halo_goes_directly_and_a_dense_v_form_has_few_partners() {
    let job = Job::even(1000, 128);
    let layouts = layouts_on(&job, 1);
    for (partners, len) in
        [26, 32, 34, 80, 124].into_iter().flat_map(|partners| [(partners, 800), (partners, 1 << 20)])
    {
        let counts = count_halo(&job, &layouts[5..6], 128..128 + partners / 2, len);
        assert!(counts.sent == partners * len && counts.peers == partners, "{partners} of {len}: {counts:?}");
        assert!(
            counts.waits <= 2 * log(job.size()) && counts.plan_bytes < 1 << 20,
            "{partners} of {len}: {counts:?}"
        );
    }
    let counts = count_halo(&job, &layouts, 0..job.size(), 16);
    assert!(counts.sent <= Call::Alltoall.floor(&layouts[0], 16) * 105 / 100, "{counts:?}");
    assert!(
        counts.peers <= 128 && counts.plan_bytes < 1 << 20 && counts.scratch_bytes < 40 << 20,
        "{counts:?}"
    );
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
            for_each_step(
                call.plan(layout, 8 * words),
                |_, _| unreachable!(),
                |step| match step {
                    Step::Send { to, .. } => _ = peers.insert(to),
                    step => waits += usize::from(step == Step::Wait),
                },
            );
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
    check_for_cliffs(&full, &[Call::Gather, Call::Scatter, Call::Allgather, Call::ReduceScatter], 128);
}
