//! The CPUs of a host that a job may use: those in the affinity mask that its daemon started with.

use std::ops::Range;

use hawser_sys::hardware::{Hardware, Part, allowed_cpus};
pub use hawser_sys::hardware::{parse_list, parse_ranges};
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

/// The CPUs in hardware order, so that each socket, cache or core is a range of indices, called *places*.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Topology(Vec<Cpu>);

impl Topology {
    pub fn of_this_host() -> Topology {
        Topology::new(&Hardware::of_this_host(), allowed_cpus())
    }

    pub fn new(hardware: &Hardware, allowed: impl Iterator<Item = u32>) -> Topology {
        let describe = |number| {
            let id = |part, otherwise| hardware.id_of(part, number).unwrap_or(otherwise);
            let (socket, core) = (id(Part::Package, 0), id(Part::Core, number));
            [
                0,
                socket,
                id(Part::NumaNode, 0),
                id(Part::L3Cache, socket),
                id(Part::L2Cache, core),
                core,
                number,
            ]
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

/// Ascending numbers, in the form that [`parse_list`] reads.
pub fn show_list(numbers: &[u32]) -> String {
    let show = |run: &[u32]| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    };
    numbers.chunk_by(|a, b| a + 1 == *b).map(show).collect::<Vec<_>>().join(",")
}
