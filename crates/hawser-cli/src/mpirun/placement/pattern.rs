//! Hydra's `-bind-to` and `-map-by`: a repeating pattern of CPUs for the ranks of a host.

use anyhow::{Context, Result};

use super::policy::count;
use crate::topology::{Level, Topology};

/// A level and a count, as in `core:2`.
type Parts = (Level, usize);

#[derive(Clone, Debug, PartialEq)]
pub enum Pattern {
    Unbound,
    /// One CPU each, in the order of the kernel's numbers.
    RoundRobin,
    /// The kernel's numbers for each rank's CPUs.
    Listed(Vec<Vec<u32>>),
    /// Each rank starts one `step` after the last, and is bound to `width`.
    Stepped {
        width: Parts,
        step: Parts,
    },
}

fn parts(text: &str) -> Option<Parts> {
    let (name, number) = text.split_once(':').unwrap_or((text, "1"));
    let level = match name {
        "machine" | "board" => Level::Host,
        "socket" | "sockets" => Level::Socket,
        "numa" => Level::Numa,
        "l3cache" | "l3dcache" | "l3icache" | "l3ucache" => Level::L3,
        "l2cache" | "l2dcache" | "l2icache" | "l2ucache" => Level::L2,
        "core" | "cores" | "l1cache" | "l1dcache" | "l1icache" | "l1ucache" => Level::Core,
        "hwthread" | "hwthreads" => Level::Thread,
        _ => return None,
    };
    Some((level, count(number).ok()? as usize))
}

/// Whether `text` is one of hydra's that goes by a device, or by a cache that [`Level`] lacks.
pub fn is_beyond_us(text: &str) -> bool {
    let text = text.trim().to_lowercase();
    let name = text.split(':').next().unwrap_or_default();
    let is_cache = name.starts_with("l4") || name.starts_with("l5");
    let device = name.trim_end_matches(|last: char| last.is_ascii_digit());
    is_cache && name.ends_with("cache") || ["pci", "gpu", "ib", "en", "eth", "hfi", "hsn"].contains(&device)
}

impl Pattern {
    pub fn new(bind_to: &str, map_by: Option<&str>) -> Option<Pattern> {
        let text = bind_to.trim().to_lowercase();
        let step = map_by.map_or(Some(None), |text| parts(&text.trim().to_lowercase()).map(Some))?;
        let cpus = |rank: &str| rank.split('+').map(|cpu| cpu.parse().ok()).collect::<Option<_>>();
        Some(match text.split_once(':') {
            Some(("user", list)) => Pattern::Listed(list.split(',').map(cpus).collect::<Option<_>>()?),
            _ if text == "none" => Pattern::Unbound,
            _ if text == "rr" => Pattern::RoundRobin,
            _ => parts(&text).map(|width| Pattern::Stepped { width, step: step.unwrap_or(width) })?,
        })
    }

    /// For the `index`th rank of a host.
    pub fn places(&self, topology: &Topology, index: usize) -> Result<Vec<usize>> {
        let threads = topology.parts(Level::Thread).len();
        let place =
            |cpu: &u32| topology.place_of(*cpu).with_context(|| format!("the job may not use CPU {cpu}"));
        match self {
            _ if threads == 0 => Ok(Vec::new()),
            Pattern::Unbound => Ok(Vec::new()),
            Pattern::RoundRobin => Ok(vec![place(&topology.numbers(0..threads)[index % threads])?]),
            Pattern::Listed(ranks) => ranks[index % ranks.len()].iter().map(place).collect(),
            Pattern::Stepped { width: (level, width), step: (step_level, step) } => {
                let (parts, steps) = (topology.parts(*level), topology.parts(*step_level));
                let holding = |place| parts.partition_point(|part| part.end <= place);
                // Once the steps lead back to the start, ranks take the next parts within each step.
                let lap = (1..=steps.len()).find(|ranks| ranks * step % steps.len() == 0).unwrap_or(1);
                let start = index % lap * step % steps.len();
                let first = holding(steps[start].start);
                let within = holding(steps[(start + step).min(steps.len()) - 1].end - 1) + 1 - first;
                let first = first + if self.is_plain() { 0 } else { index / lap * width % within };
                let own = first..first + parts.len().min(*width);
                Ok(own.flat_map(|part| parts[part % parts.len()].clone()).collect())
            }
        }
    }

    fn is_plain(&self) -> bool {
        matches!(self, Pattern::Stepped { width, step } if width == step)
    }
}
