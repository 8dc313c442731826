//! Where a group's ranks are. Hosts are numbered in the order of their first ranks. A rank's *index* is its number
//! within its host, and its *position* its number when the ranks are listed host by host.

use std::ops::Range;
use std::rc::Rc;

use rustc_hash::FxHashMap;

use super::Plan;

/// A NUMA node, and a last-level cache in it. Only equality matters.
pub type Domain = [u32; 2];

#[derive(Clone)]
pub struct Layout {
    /// The plan's number for the group's rank 0.
    first: usize,
    /// The position of each host's first rank, and then the size.
    starts: Box<[u32]>,
    /// The rank at each position. It is empty if each host has one run of ranks, so that a position is a rank.
    ranks: Box<[u32]>,
    /// Otherwise, a layout that takes each run for a host.
    by_run: Option<Rc<Layout>>,
    /// Those of this host's ranks.
    pub(super) domains: Box<[Domain]>,
    /// This rank's.
    pub(super) host: usize,
    pub(super) index: usize,
    /// The ranks on the smallest host, and on the largest.
    pub(super) fewest: usize,
    pub(super) most: usize,
}

impl Layout {
    /// How rank `me` of a plan sees those in `group`. `domain_of` is asked only about ranks of its own host.
    pub fn new(
        group: Range<usize>,
        me: usize,
        host_of: impl Fn(usize) -> u32,
        domain_of: impl Fn(usize) -> Domain,
    ) -> Rc<Self> {
        let first = group.start;
        let begins_run = |&rank: &usize| rank == first || host_of(rank) != host_of(rank - 1);
        let runs = group.clone().filter(begins_run).chain([group.end]);
        let runs = Vec::from_iter(runs.map(|rank| (rank - first) as u32));
        let (mut numbers, mut hosts) = (FxHashMap::default(), Vec::<Vec<Range<u32>>>::new());
        for run in runs.windows(2) {
            let host = *numbers.entry(host_of(first + run[0] as usize)).or_insert(hosts.len());
            hosts.resize(hosts.len().max(host + 1), Vec::new());
            hosts[host].push(run[0]..run[1]);
        }
        let is_in_runs = hosts.len() + 1 == runs.len();
        let by_run = Rc::new(Self::of(first, runs, Vec::new(), me, &domain_of));
        if is_in_runs {
            return by_run;
        }
        let (mut starts, mut ranks) = (vec![0], Vec::with_capacity(group.len()));
        for runs in hosts {
            ranks.extend(runs.into_iter().flatten());
            starts.push(ranks.len() as u32);
        }
        Rc::new(Self { by_run: Some(by_run), ..Self::of(first, starts, ranks, me, &domain_of) })
    }

    fn of(
        first: usize,
        starts: Vec<u32>,
        ranks: Vec<u32>,
        me: usize,
        domain_of: impl Fn(usize) -> Domain,
    ) -> Self {
        let sizes = starts.windows(2).map(|pair| (pair[1] - pair[0]) as usize);
        let (fewest, most) = (sizes.clone().min().unwrap_or(0), sizes.max().unwrap_or(0));
        let (starts, ranks, domains) = (starts.into(), ranks.into(), Box::default());
        let mut layout =
            Self { first, starts, ranks, by_run: None, domains, host: 0, index: 0, fewest, most };
        (layout.host, layout.index) = layout.locate(me - first);
        layout.domains = (0..layout.neighbours()).map(|index| domain_of(layout.neighbour(index))).collect();
        layout
    }

    /// One whose hosts keep the ranks in order.
    pub(super) fn in_order(self: &Rc<Self>) -> &Rc<Self> {
        self.by_run.as_ref().unwrap_or(self)
    }

    pub(super) fn is_in_order(&self) -> bool {
        self.ranks.is_empty()
    }

    pub(super) fn size(&self) -> usize {
        self.starts[self.hosts()] as usize
    }

    pub(super) fn hosts(&self) -> usize {
        self.starts.len() - 1
    }

    pub(super) fn positions(&self, hosts: Range<usize>) -> Range<usize> {
        self.starts[hosts.start] as usize..self.starts[hosts.end] as usize
    }

    pub(super) fn ranks_on(&self, host: usize) -> usize {
        self.positions(host..host + 1).len()
    }

    /// How many ranks this host has.
    pub(super) fn neighbours(&self) -> usize {
        self.ranks_on(self.host)
    }

    /// In the group, like the next three.
    pub(super) fn rank_at(&self, position: usize) -> usize {
        self.ranks.get(position).map_or(position, |&rank| rank as usize)
    }

    pub(super) fn rank_on(&self, host: usize, index: usize) -> usize {
        self.rank_at(self.starts[host] as usize + index)
    }

    pub(super) fn own_rank(&self) -> usize {
        self.rank_on(self.host, self.index)
    }

    /// A rank's host and index.
    pub(super) fn locate(&self, rank: usize) -> (usize, usize) {
        let position = self.ranks.iter().position(|&other| other as usize == rank).unwrap_or(rank);
        let host = self.starts.partition_point(|&start| start as usize <= position) - 1;
        (host, position - self.starts[host] as usize)
    }

    /// The plan's number for a rank of the group, like the next two.
    pub(super) fn in_plan(&self, rank: usize) -> usize {
        self.first + rank
    }

    pub(super) fn member(&self, host: usize, index: usize) -> usize {
        self.in_plan(self.rank_on(host, index))
    }

    pub(super) fn neighbour(&self, index: usize) -> usize {
        self.member(self.host, index)
    }
}

impl Plan {
    pub(super) fn within_host<R>(&mut self, layout: &Layout, build: impl FnOnce(&mut Self) -> R) -> R {
        self.among(layout.index, layout.neighbours(), |index| layout.neighbour(index), build)
    }
}
