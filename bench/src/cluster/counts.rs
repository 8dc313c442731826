//! The suite `counts`: bytes between hosts, connections and memory. Nothing is timed, so the machine may be busy.
//!
//! Bytes are those that leave the busiest host's interface in one call, with all headers and acknowledgements, once
//! the first call has made the connections. Each collective runs at the sizes whose floors are 32 KiB and 1 MiB.
//! A count beyond its limit fails the run, after all have been printed.

use anyhow::{Result, ensure};

use super::floor::{COLLECTIVES, floor, grain, has_blocks};
use super::{Case, Hosts, Layout, Mpi, verdict};
use crate::Options;

const LAYOUTS: [Layout; 3] = [Layout::blocks(4, 16), Layout::blocks(7, 9), Layout::round_robin(4, 8)];
/// The limits apply from the first of these.
const FLOOR_BYTES: [f64; 2] = [32768.0, 1048576.0];
const CONSTRUCTORS: [&str; 11] = [
    "dup",
    "split",
    "split_type",
    "cart_create",
    "cart_sub",
    "graph_create",
    "dist_graph_create",
    "dist_graph_adjacent",
    "win_create",
    "win_allocate",
    "win_allocate_uneven",
];

const MAX_OVER_FLOOR: f64 = 1.5;
const MAX_OVER_PEER: f64 = 1.1;
/// A scan cannot have both the floor and few rounds. Open MPI's is a chain through all ranks, and so no yardstick.
const MAX_SCAN_OVER_FLOOR: f64 = 3.0;
const MAX_CONNECTIONS: f64 = 64.0;
const MAX_MIB: f64 = 512.0;

const COUNTED_CALLS: u32 = 4;
const DIALLING_CALLS: u32 = 2;
/// Enough for 1 KiB blocks to have touched every page of any ring between two ranks.
const FILLING_CALLS: u32 = 64;

pub fn run(hawser: &Mpi, peer: Option<&Mpi>, options: &Options) -> Result<()> {
    let mut all_hold = true;
    for &layout in options.cluster.layouts_or(&LAYOUTS) {
        all_hold &= count_bytes(hawser, peer, layout, &options.cases)?;
    }
    all_hold &= count_dials(hawser, options.cluster.dial_layout, &options.cases)?;
    all_hold &= count_memory(hawser, options.cluster.memory_ranks as usize)?;
    ensure!(all_hold, "a count is beyond its limit: see MISSED above");
    Ok(())
}

/// Whether a call is within its limits, if it has any that can be judged.
fn holds(name: &str, floor_bytes: Option<f64>, bytes: f64, peer_bytes: Option<f64>) -> Option<bool> {
    match floor_bytes {
        None => peer_bytes.filter(|_| CONSTRUCTORS.contains(&name)).map(|peer| bytes <= peer),
        Some(floor) if floor < FLOOR_BYTES[0] => None,
        Some(floor) if name.ends_with("scan") => Some(bytes <= MAX_SCAN_OVER_FLOOR * floor),
        Some(floor) => Some(
            bytes <= MAX_OVER_FLOOR * floor && peer_bytes.is_none_or(|peer| bytes <= MAX_OVER_PEER * peer),
        ),
    }
}

fn count_bytes(hawser: &Mpi, peer: Option<&Mpi>, layout: Layout, named: &[String]) -> Result<bool> {
    let sized = |name| {
        let blocks = floor(name, layout).expect("a collective has a floor");
        FLOOR_BYTES
            .map(|bytes| Case::new(name, ((bytes / blocks).ceil() as usize).next_multiple_of(grain(name))))
    };
    let usual = COLLECTIVES.into_iter().flat_map(sized).chain(CONSTRUCTORS.map(|name| Case::new(name, 0)));
    let (cases, hosts) = (Case::chosen(named, usual)?, Hosts::new(layout)?);
    let count = |mpi| hosts.measure::<3>(mpi, "count", COUNTED_CALLS, &cases);
    let (own, peers) = (count(hawser)?, peer.map(count).transpose()?);

    println!("\nBytes from the busiest host in one call, on {layout}\n");
    let print_row = |case: &str, cells: [String; 6]| {
        println!("| {case:<28} |{}", cells.map(|cell| format!(" {cell:>13} |")).concat());
    };
    print_row(
        "case",
        ["Hawser", "floor", "Open MPI 5", "over floor", "over Open MPI", "limits"].map(Into::into),
    );
    println!("|{}|{}", "-".repeat(30), "--------------:|".repeat(6));
    let mut verdicts = Vec::new();
    for (index, (case, &[bytes, ..])) in cases.iter().zip(&own).enumerate() {
        let least = floor(&case.name, layout).map(|blocks| blocks * case.bytes as f64);
        let theirs = peers.as_ref().map(|peers| peers[index][0]);
        let judged = holds(&case.name, least, bytes, theirs);
        verdicts.extend(judged);
        let whole = |figure: Option<f64>| figure.map_or("-".into(), |figure| format!("{figure:.0}"));
        let ratio = |to: Option<f64>| to.map_or("-".into(), |to| format!("{:.2}", bytes / to));
        let limits = judged.map_or("-", verdict).into();
        print_row(
            &case.to_string(),
            [whole(Some(bytes)), whole(least), whole(theirs), ratio(least), ratio(theirs), limits],
        );
    }
    println!(
        "\n{} of {} cases are within their limits: {MAX_OVER_FLOOR} times the floor and {MAX_OVER_PEER} times Open MPI; \
         for a scan {MAX_SCAN_OVER_FLOOR} times the floor; for a constructor, Open MPI's bytes",
        verdicts.iter().filter(|&&holds| holds).count(),
        verdicts.len()
    );
    if peer.is_none() {
        println!("Open MPI 5 did not run, so only the floors were checked.");
    }
    Ok(!verdicts.contains(&false))
}

/// The cases share one job, so a rank holds the connections of all that went before.
fn count_dials(hawser: &Mpi, layout: Layout, named: &[String]) -> Result<bool> {
    let sized = |name| {
        [grain(name), if has_blocks(name) { 1 << 10 } else { 256 << 10 }].map(|bytes| Case::new(name, bytes))
    };
    let usual = [Case::new("barrier", 0)].into_iter().chain(COLLECTIVES.into_iter().flat_map(sized));
    let cases = Case::chosen(named, usual)?;
    let figures = Hosts::new(layout)?.measure::<3>(hawser, "count", DIALLING_CALLS, &cases)?;

    println!("\nHawser's connections, on {layout}\n");
    println!("| {:<28} | a host's dials after the first call | a rank's connections so far |", "case");
    println!("|{}|{}:|{}:|", "-".repeat(30), "-".repeat(36), "-".repeat(28));
    for (case, [_, dials, connections]) in cases.iter().zip(&figures) {
        println!("| {case:<28} | {dials:>35} | {connections:>27} |");
    }
    let [dials, connections] = [1, 2].map(|column| figures.iter().map(|row| row[column]).fold(0.0, f64::max));
    println!("\nNo dial after a first call: {}", verdict(dials == 0.0));
    println!(
        "At most {MAX_CONNECTIONS} connections a rank: {}, with {connections}",
        verdict(connections <= MAX_CONNECTIONS)
    );
    Ok(dials == 0.0 && connections <= MAX_CONNECTIONS)
}

fn count_memory(hawser: &Mpi, ranks: usize) -> Result<bool> {
    let hosts = Hosts::new(Layout::blocks(1, ranks))?;
    let [kib] = hosts.measure(hawser, "memory", FILLING_CALLS, &[Case::new("alltoall", 1024)])?[0];
    println!(
        "\nAfter {FILLING_CALLS} all-to-alls of 1 KiB, {ranks} ranks of one host hold {:.0} MiB. Under {MAX_MIB}: {}",
        kib / 1024.0,
        verdict(kib / 1024.0 < MAX_MIB)
    );
    Ok(kib / 1024.0 < MAX_MIB)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_kind_of_call_is_held_to_its_own_limits() {
        for (name, floor, bytes, peer, expected) in [
            ("bcast", Some(1e5), 1.4e5, Some(1.3e5), Some(true)),
            ("bcast", Some(1e5), 1.4e5, Some(1.2e5), Some(false)),
            ("bcast", Some(1e5), 1.6e5, None, Some(false)),
            ("bcast", Some(1e3), 9e3, Some(1e3), None),
            ("exscan", Some(1e5), 2.9e5, Some(1e5), Some(true)),
            ("scan", Some(1e5), 3.1e5, Some(9e5), Some(false)),
            ("split", None, 1.05e3, Some(1e3), Some(false)),
            ("split", None, 1e3, None, None),
        ] {
            assert_eq!(holds(name, floor, bytes, peer), expected, "{name} of {bytes}");
        }
    }
}
