//! Puts the ranks' samples into words: each group's share of time in MPI, and who is waited for.

use std::collections::{BTreeMap, BTreeSet};

use hawser_boot::status::{Sample, Status, name_ranks};

/// Ranks whose shares are further apart than this, with none between, are in different groups.
const GAP: f32 = 0.15;
/// Shorter waits are the noise of any exchange.
const LEAST_WAIT: f32 = 0.02;

type Sampled<'a> = (u32, &'a Sample);

fn awaited(sample: &Sample) -> impl Iterator<Item = u32> {
    sample.awaited.iter().filter(|(_, share)| *share >= LEAST_WAIT).map(|(rank, _)| *rank)
}

fn names(ranks: impl Iterator<Item = u32>) -> String {
    name_ranks(&Vec::from_iter(BTreeSet::from_iter(ranks)))
}

/// The group that is least in MPI comes first.
fn groups(statuses: &[Status]) -> Vec<Vec<Sampled<'_>>> {
    let mut sampled =
        Vec::from_iter(statuses.iter().filter_map(|one| Some((one.rank, one.sample.as_ref()?))));
    sampled.sort_by(|a, b| a.1.in_mpi.total_cmp(&b.1.in_mpi));
    sampled.chunk_by(|a, b| b.1.in_mpi - a.1.in_mpi <= GAP).map(Vec::from).collect()
}

/// The ranks of the first group that the other groups wait for, and the ranks whose waits lead to those.
fn sources_and_waiters(groups: &[Vec<Sampled>]) -> (BTreeSet<u32>, BTreeSet<u32>) {
    let mut waiters_of = BTreeMap::<u32, Vec<u32>>::new();
    for (rank, sample) in groups.iter().skip(1).flatten() {
        awaited(sample).for_each(|partner| waiters_of.entry(partner).or_default().push(*rank));
    }
    let busiest = groups.first().into_iter().flatten().map(|(rank, _)| *rank);
    let sources = BTreeSet::from_iter(busiest.filter(|rank| waiters_of.contains_key(rank)));
    let (mut waiters, mut next) = (BTreeSet::new(), Vec::from_iter(sources.iter().copied()));
    while let Some(rank) = next.pop() {
        next.extend(waiters_of.remove(&rank).into_iter().flatten().filter(|&waiter| waiters.insert(waiter)));
    }
    (sources, waiters)
}

pub fn waited_for(statuses: &[Status]) -> BTreeSet<u32> {
    sources_and_waiters(&groups(statuses)).0
}

pub fn describe(statuses: &[Status]) -> Vec<String> {
    let (groups, mut lines) = (groups(statuses), Vec::new());
    lines.extend((!groups.is_empty()).then(|| "Share of a moment's time in MPI:".to_owned()));
    for group in &groups {
        let [least, most] =
            [group[0], group[group.len() - 1]].map(|(_, sample)| (100.0 * sample.in_mpi).round());
        let share = if least == most { format!("{most}%") } else { format!("{least}-{most}%") };
        let partners = Vec::from_iter(group.iter().filter_map(|(_, sample)| awaited(sample).next()));
        let waits = match partners.is_empty() {
            true => String::new(),
            false => format!(", waiting most for {}", names(partners.into_iter())),
        };
        lines.push(format!("  {}: {share}{waits}", names(group.iter().map(|(rank, _)| *rank))));
    }
    let (sources, waiters) = sources_and_waiters(&groups);
    if !sources.is_empty() {
        let (sources, waiters) = (names(sources.into_iter()), names(waiters.into_iter()));
        lines.push(format!("Waited for, directly or through others: {sources}, by {waiters}"));
    }
    lines
}

#[cfg(test)]
mod tests {
    use super::*;

    fn lines(ranks: &[(f32, Option<u32>)]) -> Vec<String> {
        let status = |(rank, &(in_mpi, partner)): (u32, &(f32, Option<u32>))| {
            let awaited = Vec::from_iter(partner.map(|partner| (partner, in_mpi)));
            Status { rank, sample: Some(Sample { in_mpi, awaited }), ..Status::default() }
        };
        describe(&Vec::from_iter((0..).zip(ranks).map(status)))
    }

    #[test]
    fn a_chain_of_waits_ends_at_the_rank_that_works() {
        assert_eq!(
            lines(&[(0.9, Some(1)), (0.88, Some(3)), (0.05, None), (0.0, None)])[1..],
            [
                "  ranks 2-3: 0-5%",
                "  ranks 0-1: 88-90%, waiting most for ranks 1,3",
                "Waited for, directly or through others: rank 3, by ranks 0-1"
            ]
        );
    }

    #[test]
    fn ranks_that_wait_alike_accuse_nobody() {
        assert_eq!(
            lines(&[(0.5, Some(1)), (0.6, Some(0))])[1..],
            ["  ranks 0-1: 50-60%, waiting most for ranks 0-1"]
        );
    }
}
