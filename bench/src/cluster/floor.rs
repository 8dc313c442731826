//! The *floor* of a collective: the fewest bytes that any algorithm must send from its busiest host. The root is rank 0.

use super::Layout;

pub const COLLECTIVES: [&str; 17] = [
    "bcast",
    "gather",
    "gatherv",
    "scatter",
    "scatterv",
    "allgather",
    "allgatherv",
    "alltoall",
    "alltoallv",
    "alltoallw",
    "reduce",
    "allreduce",
    "allreduce_few",
    "reduce_scatter_block",
    "reduce_scatter",
    "scan",
    "exscan",
];

fn is_uneven(name: &str) -> bool {
    name.ends_with('v') || matches!(name, "alltoallw" | "reduce_scatter")
}

/// Whether a case's bytes are those of each rank's block, and not of one vector.
pub fn has_blocks(name: &str) -> bool {
    ["gather", "scatter", "alltoall"].iter().any(|part| name.contains(part))
}

/// A case's bytes are a multiple of this: whole doubles, in each half block or each of the few items.
pub fn grain(name: &str) -> usize {
    match name {
        "allreduce_few" => 64,
        _ if is_uneven(name) => 16,
        _ => 8,
    }
}

/// As a multiple of the case's bytes. `None` for a call that need move no data.
pub fn floor(name: &str, layout: Layout) -> Option<f64> {
    // As `share` in collectives.c.
    let share = |index: usize| if is_uneven(name) { (1 + index % 3) as f64 / 2.0 } else { 1.0 };
    let (ranks, hosts) = (0..layout.size(), layout.hosts as f64);
    let most_of = |first_host, each: &dyn Fn(usize) -> f64| {
        let of_host = |host| ranks.clone().filter(|&rank| layout.host_of(rank) == host).map(each).sum();
        (first_host..layout.hosts).map(of_host).fold(f64::MIN, f64::max)
    };
    let elsewhere = |rank| ranks.clone().filter(move |&other| layout.host_of(other) != layout.host_of(rank));
    let all: f64 = ranks.clone().map(share).sum();
    Some(match name {
        "bcast" | "reduce" => 1.0,
        "allreduce" | "allreduce_few" => 2.0 * (hosts - 1.0) / hosts,
        // Each rank's vector is then needed, apart from its host's others, on the next host.
        "scan" | "exscan" if layout.is_round_robin => layout.ranks as f64,
        "scan" | "exscan" => 1.0,
        "gather" | "gatherv" => most_of(1, &share),
        "scatter" | "scatterv" => elsewhere(0).map(share).sum(),
        // Each block enters every other host, and any host may forward it.
        "allgather" | "allgatherv" => most_of(0, &share).max(all * (hosts - 1.0) / hosts),
        "reduce_scatter" | "reduce_scatter_block" => all + most_of(0, &|rank| -share(rank)),
        "alltoall" | "alltoallv" | "alltoallw" => {
            most_of(0, &|from| elsewhere(from).map(|to| share(from + to)).sum())
        }
        _ => return None,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn floors_follow_the_placement_and_the_shares() {
        let even =
            [("allgather", 48.0), ("alltoall", 768.0), ("gather", 16.0), ("allreduce", 1.5), ("scan", 1.0)];
        for (name, expected) in even {
            assert_eq!(floor(name, Layout::blocks(4, 16)), Some(expected), "{name}");
        }
        // The shares are 0.5 and 1.5 on the root's host, and 1 and 0.5 on the other.
        let uneven = [("gatherv", 1.5), ("scatterv", 1.5), ("allgatherv", 2.0), ("reduce_scatter", 2.0)];
        for (name, expected) in uneven.into_iter().chain([("alltoallv", 3.5), ("scan", 2.0)]) {
            assert_eq!(floor(name, Layout::round_robin(2, 2)), Some(expected), "{name}");
        }
        assert!(COLLECTIVES.iter().all(|name| floor(name, Layout::blocks(2, 1)).is_some()));
    }
}
