//! Which part of the machine this thread is confined to, from sysfs.

use std::fs;
use std::path::Path;

use rustix::thread::{CpuSet, sched_getaffinity};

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
        let mask = sched_getaffinity(None).unwrap_or_default();
        self.holding(
            Path::new("/sys/devices/system/cpu"),
            (0..CpuSet::MAX_CPU).filter(|&cpu| mask.is_set(cpu)),
        )
    }

    fn holding(self, root: &Path, cpus: impl Iterator<Item = usize>) -> Option<String> {
        if self == Self::Machine {
            return Some(String::new());
        }
        let mut labels = cpus.map(|cpu| self.label(&root.join(format!("cpu{cpu}"))));
        labels.next()?.filter(|first| labels.all(|other| other.as_ref() == Some(first)))
    }

    fn label(self, cpu: &Path) -> Option<String> {
        let read = |file: &str| fs::read_to_string(cpu.join(file)).ok();
        let cache = |level: &str| {
            let levels = (0..).map_while(|index| Some((index, read(&format!("cache/index{index}/level"))?)));
            let (index, _) = levels.into_iter().find(|(_, found)| found.trim() == level)?;
            read(&format!("cache/index{index}/shared_cpu_list"))
        };
        match self {
            Self::Machine | Self::Thread => Some(cpu.display().to_string()),
            Self::Package => read("topology/physical_package_id"),
            Self::NumaNode => Some(crate::locality::nodes_in(cpu).first().copied().unwrap_or(0).to_string()),
            Self::L3Cache => cache("3"),
            Self::L2Cache => cache("2"),
            Self::L1Cache => cache("1"),
            Self::Core => read("topology/thread_siblings_list"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_part_holds_the_cpus_only_if_they_all_share_it() {
        let root = tempfile::tempdir().unwrap();
        for cpu in 0..8 {
            for (file, value) in [
                ("topology/physical_package_id".into(), cpu / 4),
                ("topology/thread_siblings_list".into(), cpu / 2),
                (format!("node{}/x", cpu / 4), 0),
                ("cache/index0/level".into(), 3),
                ("cache/index0/shared_cpu_list".into(), cpu / 4),
            ] {
                let path = root.path().join(format!("cpu{cpu}")).join::<String>(file);
                fs::create_dir_all(path.parent().unwrap()).unwrap();
                fs::write(path, format!("{value}\n")).unwrap();
            }
        }
        let holders = |cpus: std::ops::Range<usize>| {
            Vec::from_iter(
                Part::ALL.into_iter().filter(|part| part.holding(root.path(), cpus.clone()).is_some()),
            )
        };
        assert_eq!(holders(3..5), [Part::Machine]);
        assert_eq!(holders(4..7), [Part::Machine, Part::Package, Part::NumaNode, Part::L3Cache]);
        assert_eq!(holders(2..3)[4..], [Part::Core, Part::Thread]);
        assert_ne!(Part::NumaNode.holding(root.path(), 0..2), Part::NumaNode.holding(root.path(), 4..6));
    }
}
