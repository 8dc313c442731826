//! The CPU topology from sysfs: which package, NUMA node, caches and core each CPU is in.

use std::collections::HashMap;
use std::fs;
use std::ops::RangeInclusive;
use std::path::Path;

use rustix::thread::{CpuSet, sched_getaffinity};

const SYSTEM: &str = "/sys/devices/system";
const MAX_CPU_NUMBER: u32 = 1 << 16;
/// More than any processor has.
const MAX_CACHES: u32 = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Part {
    Machine,
    Package,
    NumaNode,
    L3Cache,
    L2Cache,
    L1Cache,
    Core,
    Thread,
}

impl Part {
    /// The largest first.
    pub const ALL: [Self; 8] = [
        Self::Machine,
        Self::Package,
        Self::NumaNode,
        Self::L3Cache,
        Self::L2Cache,
        Self::L1Cache,
        Self::Core,
        Self::Thread,
    ];

    /// As hwloc has it.
    pub fn name(self) -> &'static str {
        ["Machine", "Package", "NUMANode", "L3Cache", "L2Cache", "L1Cache", "Core", "PU"][self as usize]
    }

    /// A label for the one such part that holds every CPU that this thread may use.
    pub fn enclosing(self) -> Option<String> {
        Hardware::of_this_host().enclosing(self, allowed_cpus()).map(|id| id.to_string())
    }
}

/// The CPUs that this thread may use. On a host with more than a mask holds, none.
pub fn allowed_cpus() -> impl Iterator<Item = u32> {
    let mask = sched_getaffinity(None).unwrap_or_default();
    (0..CpuSet::MAX_CPU).filter(move |cpu| mask.is_set(*cpu)).map(|cpu| cpu as u32)
}

/// The NUMA node and the last-level cache that hold every CPU that this thread may use, each as a number from 1, or 0
/// if no single one is known to. Every rank asks at its start, so this reads only what concerns its first CPU.
pub fn domain() -> [u32; 2] {
    domain_of(Path::new(SYSTEM), &Vec::from_iter(allowed_cpus()))
}

fn domain_of(system: &Path, cpus: &[u32]) -> [u32; 2] {
    let Some(cpu) = cpus.first().map(|first| system.join(format!("cpu/cpu{first}"))) else { return [0; 2] };
    let holds_all = |members: &Vec<u32>| cpus.iter().all(|cpu| members.binary_search(cpu).is_ok());
    let node = crate::locality::nodes_in(&cpu).into_iter().find(|node| {
        read_list(&system.join(format!("node/node{node}/cpulist"))).is_some_and(|members| holds_all(&members))
    });
    // The kernel lists caches by rising level.
    let last_cache = (0..MAX_CACHES)
        .rev()
        .find_map(|index| read_list(&cpu.join(format!("cache/index{index}/shared_cpu_list"))));
    [node, last_cache.filter(holds_all).map(|members| members[0])].map(|id| id.map_or(0, |id| id + 1))
}

pub struct Hardware<'a> {
    system: &'a Path,
    numa_of: HashMap<u32, u32>,
}

impl<'a> Hardware<'a> {
    pub fn of_this_host() -> Self {
        Self::read(Path::new(SYSTEM))
    }

    pub fn read(system: &'a Path) -> Self {
        let list = |file: String| read_list(&system.join(file)).unwrap_or_default();
        let cpus_of = |numa| list(format!("node/node{numa}/cpulist")).into_iter().map(move |cpu| (cpu, numa));
        Self { system, numa_of: list("node/online".into()).into_iter().flat_map(cpus_of).collect() }
    }

    /// A number that the CPUs of one such part share. `None` if there is no such part, or a container hides it.
    pub fn id_of(&self, part: Part, cpu: u32) -> Option<u32> {
        let first =
            |file: &str| read_list(&self.system.join(format!("cpu/cpu{cpu}/{file}")))?.first().copied();
        // A cache's index is not its level: not every processor has two at level 1.
        let cache = |level| {
            let index =
                (0..MAX_CACHES).find(|index| first(&format!("cache/index{index}/level")) == Some(level))?;
            first(&format!("cache/index{index}/shared_cpu_list"))
        };
        match part {
            Part::Machine => Some(0),
            Part::Package => Some(first("topology/physical_package_id").unwrap_or(0)),
            Part::NumaNode => Some(self.numa_of.get(&cpu).copied().unwrap_or(0)),
            Part::L3Cache => cache(3),
            Part::L2Cache => cache(2),
            Part::L1Cache => cache(1),
            Part::Core => first("topology/thread_siblings_list"),
            Part::Thread => Some(cpu),
        }
    }

    /// The one such part that holds all of `cpus`.
    fn enclosing(&self, part: Part, cpus: impl Iterator<Item = u32>) -> Option<u32> {
        let mut ids = cpus.map(|cpu| self.id_of(part, cpu));
        let first = ids.next().unwrap_or((part == Part::Machine).then_some(0))?;
        ids.all(|other| other == Some(first)).then_some(first)
    }
}

fn read_list(file: &Path) -> Option<Vec<u32>> {
    parse_list(&fs::read_to_string(file).ok()?)
}

/// The ranges of a list such as `0-3,8`.
pub fn parse_ranges(text: &str) -> Option<Vec<RangeInclusive<u32>>> {
    let range = |item: &str| {
        let (low, high) = item.split_once('-').unwrap_or((item, item));
        Some(low.trim().parse().ok()?..=high.trim().parse().ok()?)
            .filter(|range| !range.is_empty() && *range.end() < MAX_CPU_NUMBER)
    };
    text.split(',').map(range).collect()
}

pub fn parse_list(text: &str) -> Option<Vec<u32>> {
    Some(parse_ranges(text)?.into_iter().flatten().take(MAX_CPU_NUMBER as usize).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_part_holds_the_cpus_only_if_they_all_share_it() {
        let root = tempfile::tempdir().unwrap();
        let write = |file: &str, text: &str| {
            let path = root.path().join(file);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, format!("{text}\n")).unwrap();
        };
        for cpu in 0..8 {
            for (file, value) in [
                ("topology/physical_package_id", cpu / 4),
                ("topology/thread_siblings_list", cpu / 2),
                ("cache/index0/level", 3),
                ("cache/index0/shared_cpu_list", cpu / 4),
            ] {
                write(&format!("cpu/cpu{cpu}/{file}"), &value.to_string());
            }
        }
        write("node/online", "0-1");
        write("node/node0/cpulist", "0-3");
        write("node/node1/cpulist", "4-7");
        let hardware = Hardware::read(root.path());
        let holders = |cpus: std::ops::Range<u32>| {
            Vec::from_iter(
                Part::ALL.into_iter().filter(|part| hardware.enclosing(*part, cpus.clone()).is_some()),
            )
        };
        assert_eq!(holders(3..5), [Part::Machine]);
        assert_eq!(holders(4..7), [Part::Machine, Part::Package, Part::NumaNode, Part::L3Cache]);
        assert_eq!(holders(2..3)[4..], [Part::Core, Part::Thread]);
        assert_ne!(hardware.enclosing(Part::NumaNode, 0..2), hardware.enclosing(Part::NumaNode, 4..6));
    }

    #[test]
    fn a_domain_is_known_only_where_all_cpus_share_it() {
        let root = tempfile::tempdir().unwrap();
        let write = |file: String, text: String| {
            let path = root.path().join(file);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text + "\n").unwrap();
        };
        for cpu in 0..8 {
            let (node, cache) = (cpu / 4, cpu / 2 * 2);
            write(format!("cpu/cpu{cpu}/node{node}/x"), String::new());
            write(format!("node/node{node}/cpulist"), format!("{}-{}", 4 * node, 4 * node + 3));
            write(format!("cpu/cpu{cpu}/cache/index0/shared_cpu_list"), cpu.to_string());
            write(format!("cpu/cpu{cpu}/cache/index1/shared_cpu_list"), format!("{cache},{}", cache + 1));
        }
        let domains =
            [&[0][..], &[1], &[6, 7], &[5, 6], &[3, 4], &[9], &[]].map(|cpus| domain_of(root.path(), cpus));
        assert_eq!(domains, [[1, 1], [1, 1], [2, 7], [2, 0], [0, 0], [0, 0], [0, 0]]);
    }
}
