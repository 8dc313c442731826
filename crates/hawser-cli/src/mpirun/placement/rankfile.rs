//! Open MPI's rank files: `rank 0=node1 slot=1:0-2`.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::path::Path;

use anyhow::{Context, Result, ensure};

use super::MAX_RANKS;
use crate::topology::parse_ranges;

/// Sockets, each with these of its CPUs or with all; or, with no sockets, these or all CPUs of the host.
pub type Pin = Vec<PinPart>;
type PinPart = (Option<Set>, Option<Set>);

/// Numbers, each once and not spelled out, so that a line costs no more than its length and its host's CPUs.
pub struct Set(Vec<RangeInclusive<u32>>);

impl Set {
    fn parse(text: &str) -> Option<Set> {
        let mut ranges = parse_ranges(text)?;
        ranges.sort_unstable_by_key(|range| *range.start());
        ranges.dedup_by(|next, kept| {
            let overlaps = next.start() <= kept.end();
            if overlaps {
                *kept = *kept.start()..=*kept.end().max(next.end());
            }
            overlaps
        });
        Some(Set(ranges))
    }

    pub fn numbers(&self) -> impl Iterator<Item = u32> {
        self.0.iter().cloned().flatten()
    }
}

/// Where one rank is to run.
pub struct Entry {
    /// `+n2` is the third of the job's hosts.
    pub host: String,
    pub pin: Option<Pin>,
}

/// By rank.
pub fn read(file: &Path) -> Result<Vec<Entry>> {
    let mut entries = BTreeMap::new();
    for (line, number) in hawser_boot::read_text(file)?.lines().zip(1..) {
        let line = line.split('#').next().unwrap_or_default().trim();
        if !line.is_empty() {
            let form = || {
                format!(
                    "line {number} is not like \"rank 0=HOST slot=0-3\" or \"rank 0=HOST slot=SOCKET:0-3\""
                )
            };
            let (rank, entry) = parse(line).with_context(form)?;
            ensure!(entries.insert(rank, entry).is_none(), "line {number}: rank {rank} is placed twice");
        }
    }
    let missing = (0..).find(|rank| !entries.contains_key(rank)).unwrap_or(0);
    ensure!(missing > 0 && missing as usize == entries.len(), "it has no line for rank {missing}");
    Ok(entries.into_values().collect())
}

fn parse(line: &str) -> Option<(u32, Entry)> {
    let (rank, rest) = line.split_once('=')?;
    let rank =
        rank.to_lowercase().strip_prefix("rank")?.trim().parse().ok().filter(|rank| *rank < MAX_RANKS)?;
    let (host, slots) = rest.trim().split_once(char::is_whitespace).unwrap_or((rest.trim(), ""));
    let pin = match slots.split_once('=') {
        Some((key, value)) if ["slot", "slots"].contains(&key.trim().to_lowercase().as_str()) => {
            Some(value.split(';').map(parse_pin).collect::<Option<_>>()?)
        }
        _ => slots.is_empty().then_some(None)?,
    };
    Some((rank, Entry { host: host.into(), pin }))
}

fn parse_pin(text: &str) -> Option<PinPart> {
    let cpus = |text: &str| if text.trim() == "*" { Some(None) } else { Set::parse(text).map(Some) };
    match text.split_once(':') {
        Some((sockets, text)) => Some((Some(Set::parse(sockets)?), cpus(text)?)),
        None => Some((None, cpus(text)?)),
    }
}
