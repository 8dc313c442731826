//! Follows waits to their source.
//!
//! The rank that another waits for is often only waiting itself. A *source* is a rank that works much longer than most.
//! Each other rank is put down to the source that it reaches by the chain of waits whose weakest link is strongest.

use std::collections::BinaryHeap;

use super::job::{Job, Rank};
use super::units::median;

/// A source works longer than most by this share of the run, and by this long.
const LEAST_EXCESS: f64 = 0.15;
const LEAST_EXCESS_SECONDS: f64 = 0.05;
/// Shorter waits are no link of a chain.
const LEAST_LINK: f64 = 0.005;
/// Unless some rank loses this much to them, the sources hold nobody up.
const LEAST_LOSS: f64 = 0.1;

/// How a rank is held up.
#[derive(Clone, Copy)]
pub struct Held {
    pub source: usize,
    /// The rank that it waits for on the way there, and how many links that way has.
    pub via: usize,
    pub links: usize,
    /// The share of the run that it loses.
    pub loss: f64,
}

pub struct Blame {
    /// The busiest first.
    pub sources: Vec<usize>,
    /// By index.
    pub held: Vec<Option<Held>>,
    /// The share of the run that most ranks work.
    pub usual_work: f64,
}

impl Blame {
    pub fn of(job: &Job) -> Self {
        let usual_work = median(job.ranks.iter().map(|rank| rank.shares.work + rank.shares.files));
        let usual_cpu = median(job.ranks.iter().map(|rank| rank.share(rank.profile.cpu_ns)));
        let least = LEAST_EXCESS.max(LEAST_EXCESS_SECONDS / job.seconds);
        let is_source = |rank: &Rank| {
            // A rank that has stood in line for a CPU is late through no work of its own. When it stood there is not
            // known, so either all of that is taken off, or the CPU time that it must have used outside MPI counts.
            let (work, profile) = (rank.shares.work, &rank.profile);
            let by_clock = work - rank.share(profile.run_queue_ns) - usual_work;
            let by_cpu = rank.share(profile.cpu_ns) - (1.0 - work) - usual_cpu;
            by_clock.max(by_cpu).min(work - usual_work) >= least
        };
        let mut sources = Vec::from_iter((0..job.ranks.len()).filter(|&index| is_source(&job.ranks[index])));
        sources.sort_by(|&a, &b| job.ranks[b].shares.work.total_cmp(&job.ranks[a].shares.work));
        let held = follow(job, &sources);
        if held.iter().flatten().all(|held| held.loss < LEAST_LOSS) {
            return Self { sources: Vec::new(), held: vec![None; job.ranks.len()], usual_work };
        }
        Self { sources, held, usual_work }
    }

    /// From a rank that is held up to its source.
    pub fn chain(&self, from: usize) -> Vec<usize> {
        std::iter::successors(Some(from), |&rank| Some(self.held[rank]?.via)).collect()
    }
}

/// Dijkstra's search for the widest paths, from all sources at once and against the direction of the waits.
fn follow(job: &Job, sources: &[usize]) -> Vec<Option<Held>> {
    let (mut held, mut is_reached) = (vec![None::<Held>; job.ranks.len()], vec![false; job.ranks.len()]);
    let Some(&busiest) = sources.first() else { return held };
    let mut waiters = vec![Vec::new(); job.ranks.len()];
    for (waiter, rank) in job.ranks.iter().enumerate() {
        for &(partner, share) in rank.waits.iter().filter(|(_, share)| *share >= LEAST_LINK) {
            // A wildcard receive names nobody, so a named partner is the better explanation.
            let (partner, share) = partner.map_or((busiest, LEAST_LINK), |partner| (partner, share));
            // Positive floats are in the order of their bits.
            waiters[partner].push((share.to_bits(), waiter));
        }
    }
    let mut queue = BinaryHeap::from_iter(sources.iter().map(|&source| (u64::MAX, source, source)));
    while let Some((width, rank, via)) = queue.pop() {
        if std::mem::replace(&mut is_reached[rank], true) {
            continue;
        }
        if rank != via {
            let (source, links) = held[via].map_or((via, 1), |held| (held.source, held.links + 1));
            let own = job.ranks[rank].shares;
            let loss = (job.ranks[source].shares.work - own.work - own.files).min(own.waiting).max(0.0);
            held[rank] = Some(Held { source, via, links, loss });
        }
        let next = waiters[rank].iter().filter(|(_, waiter)| !is_reached[*waiter]);
        queue.extend(next.map(|&(share, waiter)| (share.min(width), waiter, rank)));
    }
    held
}
