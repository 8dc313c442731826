//! The suite `slow-links`: collectives timed between hosts whose links `tbf` limits, both ways.
//!
//! The links then cost more than the CPUs that all the hosts share, as far as long calls go. Short calls show how many
//! messages an algorithm sends, but not their latency, which `tbf` does not add. The two MPIs take turns.

use anyhow::Result;

use super::{Case, DATA_NETWORK, Hosts, Layout, Mpi, verdict};
use crate::Options;
use crate::table::{Samples, geometric_mean};

const LAYOUT: Layout = Layout::blocks(4, 8);
/// On that layout each long call has a floor of 1 to 1.5 MiB.
const LONG_BYTES: [(&str, usize); 5] = [
    ("allgather", 64 << 10),
    ("allreduce", 1 << 20),
    ("reduce_scatter_block", 64 << 10),
    ("bcast", 1 << 20),
    ("alltoall", 8 << 10),
];
const SHORT_BYTES: usize = 8;
/// A sample is this many calls, back to back.
const SHORT_CALLS: u32 = 100;
const LONG_CALLS: u32 = 3;
const TURNS: u32 = 5;

const MAX_MEAN_RATIO: f64 = 0.8;
const MAX_RATIO: f64 = 1.1;

/// Hawser comes first.
pub fn run(both: [&Mpi; 2], options: &Options) -> Result<()> {
    let usual = LONG_BYTES
        .into_iter()
        .flat_map(|(name, long)| [SHORT_BYTES, long].map(|bytes| Case::new(name, bytes)));
    let cases = Case::chosen(&options.cases, usual)?;
    let (short, long): (Vec<_>, Vec<_>) = cases.iter().cloned().partition(|case| case.bytes < 1 << 10);
    let names = Vec::from_iter(cases.iter().map(Case::to_string));
    for &layout in options.cluster.layouts_or(&[LAYOUT]) {
        let (hosts, mut samples) = (Hosts::new(layout)?, Samples::default());
        hosts.cluster.limit_rate(DATA_NETWORK, options.cluster.megabits);
        for _ in 0..options.turns.unwrap_or(TURNS) {
            for (calls, cases) in [(SHORT_CALLS, &short), (LONG_CALLS, &long)] {
                for (runtime, mpi) in both.iter().enumerate().filter(|_| !cases.is_empty()) {
                    for (case, [time]) in cases.iter().zip(hosts.measure(mpi, "time", calls, cases)?) {
                        samples.add("any", &case.to_string(), runtime, time);
                    }
                }
            }
        }
        let title = format!("Links of {} Mb/s, on {layout}", options.cluster.megabits);
        print!("{}", samples.tables(&title, &names, &both.map(|mpi| mpi.name)));
        let ratio = |case: &String| Some(samples.median("any", case, 0)? / samples.median("any", case, 1)?);
        let ratios = Vec::from_iter(names.iter().filter_map(ratio));
        println!(
            "A mean of at most {MAX_MEAN_RATIO}: {}",
            verdict(geometric_mean(&ratios) <= MAX_MEAN_RATIO)
        );
        println!("None over {MAX_RATIO}: {}", verdict(ratios.iter().all(|&ratio| ratio <= MAX_RATIO)));
    }
    Ok(())
}
