//! The CPUs of a host that a job may use: those in the affinity mask that its daemon started with.

use std::collections::HashMap;
use std::fs;
use std::ops::{Range, RangeInclusive};
use std::path::Path;

use rustix::thread::{CpuSet, sched_getaffinity};
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Level {
    Host,
    Socket,
    Numa,
    L3,
    L2,
    Core,
    Thread,
}

/// For each [`Level`], a number that the CPUs in one such part share. The last is the CPU's own.
type Cpu = [u32; 7];

/// Neighbours are side by side, so each part of the host is a range of places.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Topology(Vec<Cpu>);

impl Topology {
    pub fn of_this_host() -> Topology {
        // On a host with more CPUs than a mask holds this fails, and ranks stay unbound.
        let mask = sched_getaffinity(None).unwrap_or_default();
        let allowed = (0..CpuSet::MAX_CPU).filter(|cpu| mask.is_set(*cpu)).map(|cpu| cpu as u32);
        Topology::read(Path::new("/sys/devices/system"), allowed)
    }

    pub fn read(system: &Path, allowed: impl Iterator<Item = u32>) -> Topology {
        let list = |file: String| parse_list(&fs::read_to_string(system.join(file)).unwrap_or_default());
        let mut numa_of = HashMap::new();
        // Containers may hide any of these files.
        for numa in list("node/online".into()).unwrap_or_default() {
            numa_of.extend(
                list(format!("node/node{numa}/cpulist")).into_iter().flatten().map(|cpu| (cpu, numa)),
            );
        }
        let describe = |number| {
            let first = |file| list(format!("cpu/cpu{number}/{file}"))?.first().copied();
            let socket = first("topology/physical_package_id").unwrap_or(0);
            let core = first("topology/thread_siblings_list").unwrap_or(number);
            let l3 = first("cache/index3/shared_cpu_list").unwrap_or(socket);
            let l2 = first("cache/index2/shared_cpu_list").unwrap_or(core);
            [0, socket, numa_of.get(&number).copied().unwrap_or(0), l3, l2, core, number]
        };
        let mut cpus: Vec<Cpu> = allowed.map(describe).collect();
        cpus.sort_unstable();
        Topology(cpus)
    }

    pub fn single() -> Topology {
        Topology(vec![Cpu::default()])
    }

    pub fn parts(&self, level: Level) -> Vec<Range<usize>> {
        let mut end = 0;
        let range = |part: &[Cpu]| {
            end += part.len();
            end - part.len()..end
        };
        self.0.chunk_by(|a, b| a[level as usize] == b[level as usize]).map(range).collect()
    }

    /// The kernel's numbers for the CPUs at these places.
    pub fn numbers(&self, places: impl IntoIterator<Item = usize>) -> Vec<u32> {
        let mut numbers =
            Vec::from_iter(places.into_iter().map(|place| self.0[place][Level::Thread as usize]));
        numbers.sort_unstable();
        numbers.dedup();
        numbers
    }

    /// The place of the CPU that the kernel gives this number.
    pub fn place_of(&self, number: u32) -> Option<usize> {
        self.0.iter().position(|cpu| cpu[Level::Thread as usize] == number)
    }

    pub fn only(&self, places: impl Iterator<Item = usize>) -> Topology {
        Topology(places.map(|place| self.0[place]).collect())
    }
}

const MAX_NUMBER: u32 = 1 << 16;

/// A list such as `0-3,8`, not spelled out.
pub fn parse_ranges(text: &str) -> Option<Vec<RangeInclusive<u32>>> {
    let range = |item: &str| {
        let (low, high) = item.split_once('-').unwrap_or((item, item));
        Some(low.trim().parse().ok()?..=high.trim().parse().ok()?)
            .filter(|range| !range.is_empty() && *range.end() < MAX_NUMBER)
    };
    text.split(',').map(range).collect()
}

pub fn parse_list(text: &str) -> Option<Vec<u32>> {
    Some(parse_ranges(text)?.into_iter().flatten().take(MAX_NUMBER as usize).collect())
}

/// Ascending numbers, in the form that [`parse_list`] reads.
pub fn show_list(numbers: &[u32]) -> String {
    let show = |run: &[u32]| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    };
    numbers.chunk_by(|a, b| a + 1 == *b).map(show).collect::<Vec<_>>().join(",")
}
