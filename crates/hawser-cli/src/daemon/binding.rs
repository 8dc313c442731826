//! Which CPUs each rank runs on. Ranks never leave the affinity mask that the daemon started with.

use std::collections::HashMap;
use std::fs;
use std::path::Path;

use rustix::thread::{CpuSet, sched_getaffinity};

use crate::control::Binding;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Cpu {
    socket: usize,
    numa: usize,
    /// The lowest number among the hardware threads of its core.
    core: usize,
    number: usize,
}

/// The CPUs that we may use, neighbours side by side.
pub struct Topology(Vec<Cpu>);

impl Topology {
    pub fn of_this_host() -> Topology {
        // On a host with more CPUs than a mask holds this fails, and ranks stay unbound.
        let mask = sched_getaffinity(None).unwrap_or_default();
        Topology::read(Path::new("/sys/devices/system"), (0..CpuSet::MAX_CPU).filter(|cpu| mask.is_set(*cpu)))
    }

    fn read(system: &Path, allowed: impl Iterator<Item = usize>) -> Topology {
        let mut numa_of = HashMap::new();
        for numa in read_list(&system.join("node/online")) {
            numa_of.extend(
                read_list(&system.join(format!("node/node{numa}/cpulist"))).iter().map(|cpu| (*cpu, numa)),
            );
        }
        let describe = |number| {
            let first =
                |file| read_list(&system.join(format!("cpu/cpu{number}/topology/{file}"))).first().copied();
            Cpu {
                socket: first("physical_package_id").unwrap_or(0),
                numa: numa_of.get(&number).copied().unwrap_or(0),
                core: first("thread_siblings_list").unwrap_or(number),
                number,
            }
        };
        let mut cpus: Vec<Cpu> = allowed.map(describe).collect();
        cpus.sort();
        Topology(cpus)
    }

    pub fn core_count(&self) -> usize {
        self.by_core().len()
    }

    fn by_core(&self) -> Vec<&[Cpu]> {
        self.0.chunk_by(|a, b| a.core == b.core).collect()
    }

    /// The mask for the `index`th of this node's `ranks` ranks, or `None` to leave it unbound.
    pub fn mask(&self, binding: Binding, index: usize, ranks: usize) -> Option<CpuSet> {
        let cpus = self.cpus(binding, index, ranks);
        let mut mask = CpuSet::new();
        cpus.iter().for_each(|cpu| mask.set(*cpu));
        (!cpus.is_empty()).then_some(mask)
    }

    fn cpus(&self, binding: Binding, index: usize, ranks: usize) -> Vec<usize> {
        let cores = self.by_core();
        let places = if ranks <= cores.len() { cores } else { self.0.chunks(1).collect() };
        // As in Open MPI, a pair on single cores are neighbours. Otherwise ranks spread over all the memory.
        let neighbours =
            ranks <= 2 && ranks <= places.len() && matches!(binding, Binding::Core | Binding::HwThread);
        let start = if neighbours { index } else { index * places.len() / ranks };
        let Some(&[first, ..]) = places.get(start).copied() else { return Vec::new() };
        // With more ranks than CPUs the share is empty: the scheduler balances those better than we can.
        let share = places[start..start + places.len() / ranks].concat();
        let included = |cpu: &&Cpu| match binding {
            Binding::None => false,
            Binding::Share => share.contains(cpu),
            Binding::HwThread => cpu.number == first.number,
            Binding::Core => cpu.core == first.core,
            Binding::Numa => cpu.numa == first.numa,
            Binding::Socket => cpu.socket == first.socket,
        };
        self.0.iter().filter(included).map(|cpu| cpu.number).collect()
    }
}

/// A sysfs list such as `0-3,8`. Containers may hide the file, which gives an empty list.
fn read_list(file: &Path) -> Vec<usize> {
    let range = |item: &str| {
        let (low, high) = item.split_once('-').unwrap_or((item, item));
        Some(low.parse().ok()?..=high.parse().ok()?)
    };
    fs::read_to_string(file).unwrap_or_default().trim().split(',').filter_map(range).flatten().collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Two sockets of two NUMA nodes of two cores. CPU `n + 8` is the second thread of core `n`.
    fn plan(allowed: &[usize], binding: Binding, ranks: usize) -> Vec<Vec<usize>> {
        let system = tempfile::tempdir().unwrap();
        let write = |file: String, text: String| {
            let file = system.path().join(file);
            fs::create_dir_all(file.parent().unwrap()).unwrap();
            fs::write(file, text + "\n").unwrap();
        };
        write("node/online".into(), "0-3".into());
        for (numa, low) in [0, 2, 4, 6].into_iter().enumerate() {
            write(format!("node/node{numa}/cpulist"), format!("{low}-{},{}-{}", low + 1, low + 8, low + 9));
        }
        for (cpu, core) in (0..16).map(|cpu| (cpu, cpu % 8)) {
            write(format!("cpu/cpu{cpu}/topology/physical_package_id"), (core / 4).to_string());
            write(format!("cpu/cpu{cpu}/topology/thread_siblings_list"), format!("{core},{}", core + 8));
        }
        let topology = Topology::read(system.path(), allowed.iter().copied());
        (0..ranks).map(|index| topology.cpus(binding, index, ranks)).collect()
    }

    const ALL: [usize; 16] = [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15];

    #[test]
    fn ranks_get_equal_shares_of_whole_cores() {
        assert_eq!(plan(&ALL, Binding::Share, 2), [[0, 8, 1, 9, 2, 10, 3, 11], [4, 12, 5, 13, 6, 14, 7, 15]]);
        assert_eq!(plan(&ALL, Binding::Share, 6), [[0, 8], [1, 9], [2, 10], [4, 12], [5, 13], [6, 14]]);
    }

    #[test]
    fn shares_stay_inside_the_mask() {
        assert_eq!(plan(&[2, 3, 10, 6, 7], Binding::Share, 2), [vec![2, 10, 3], vec![6, 7]]);
    }

    #[test]
    fn more_ranks_than_cores_get_threads_and_then_no_binding() {
        assert_eq!(plan(&[0, 1, 8, 9], Binding::Share, 4), [[0], [8], [1], [9]]);
        assert!(plan(&[0, 1, 8, 9], Binding::Share, 5).iter().all(Vec::is_empty));
        assert_eq!(plan(&[0, 1], Binding::Core, 4), [[0], [0], [1], [1]]);
    }

    #[test]
    fn each_named_level_gives_that_much() {
        assert_eq!(plan(&ALL, Binding::Core, 2), [[0, 8], [1, 9]]);
        assert_eq!(plan(&ALL, Binding::HwThread, 4), [[0], [2], [4], [6]]);
        assert_eq!(plan(&ALL, Binding::Numa, 2), [[0, 8, 1, 9], [4, 12, 5, 13]]);
        assert_eq!(plan(&ALL, Binding::Socket, 4)[1], [0, 8, 1, 9, 2, 10, 3, 11]);
        assert!(plan(&ALL, Binding::None, 2).iter().all(Vec::is_empty));
    }
}
