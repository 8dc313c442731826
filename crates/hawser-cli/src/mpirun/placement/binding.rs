//! Which CPUs each of a host's ranks gets.

use std::collections::BTreeSet;
use std::ops::Range;

use anyhow::{Context, Result};

use super::policy::{Binding, Mapping, Policy};
use super::rankfile::{Pin, Set};
use crate::topology::{Level, Topology};

/// A rank's CPUs, as indices into its host's [`Topology`].
#[derive(Clone, Default)]
pub struct CpuAssignment {
    /// The first CPU that is allotted to it, by which ranks are numbered.
    pub home: usize,
    /// The CPUs that it is bound to. Empty if it is unbound.
    pub places: Vec<usize>,
}

pub struct Binder<'a> {
    policy: &'a Policy,
    pub topology: Topology,
    /// The CPUs that ranks take: cores or hardware threads.
    units: Vec<Range<usize>>,
    taken: Vec<bool>,
}

/// The places of the `chosen` among `parts`.
fn pick(parts: &[Range<usize>], chosen: impl Iterator<Item = u32>, what: &str) -> Result<Vec<usize>> {
    let mut places = Vec::new();
    for index in chosen {
        let part = parts.get(index as usize);
        places.extend(
            part.with_context(|| format!("there is no {what} {index}, only {}", parts.len()))?.clone(),
        );
    }
    places.sort_unstable();
    places.dedup();
    Ok(places)
}

impl<'a> Binder<'a> {
    pub fn new(policy: &'a Policy, whole: &Topology) -> Result<Binder<'a>> {
        let topology = match &policy.cpu_list {
            Some(list) => {
                whole.only(pick(&whole.parts(policy.unit()), list.iter().copied(), "CPU")?.into_iter())
            }
            None => whole.clone(),
        };
        let units = topology.parts(policy.unit());
        Ok(Binder { policy, taken: vec![false; units.len()], units, topology })
    }

    pub fn units(&self) -> u32 {
        self.units.len().max(1) as u32
    }

    pub fn parts(&self) -> Vec<Range<usize>> {
        self.topology.parts(self.policy.parts.unwrap_or(Level::Host))
    }

    fn units_in(&self, part: &Range<usize>) -> Range<usize> {
        let first_after = |place| self.units.partition_point(|unit| unit.end <= place);
        first_after(part.start)..first_after(part.end - 1) + 1
    }

    fn free_in(&self, part: &Range<usize>) -> Vec<usize> {
        self.units_in(part).filter(|&unit| !self.taken[unit]).collect()
    }

    /// Assigns CPUs to `count` more ranks. This host has `here` of the job's `in_all` ranks.
    pub fn assign(&mut self, count: usize, here: usize, in_all: usize) -> Vec<CpuAssignment> {
        let (parts, policy) = (self.parts(), self.policy);
        if parts.is_empty() {
            return vec![CpuAssignment::default(); count];
        }
        let level = match policy.binding {
            Binding::To(level) => Some(level),
            Binding::Implied if here <= self.units.len() => {
                Some(policy.parts.unwrap_or(if in_all <= 2 { policy.unit() } else { Level::Numa }))
            }
            Binding::Implied | Binding::None | Binding::Share | Binding::Ordered => None,
        };
        let allotted = policy.task.filter(|_| level >= Some(Level::Core));
        let allotted = allotted.map(|task| task.units(self.units[0].len()).min(self.units.len() / here));
        let width = policy.width.map(|width| width as usize).or(allotted.filter(|units| *units > 1));
        let bounds = level.map(|level| self.topology.parts(level));
        let mut next = 0;
        let assign = |index: usize| {
            let has_room =
                |part: &usize| self.free_in(&parts[part % parts.len()]).len() >= width.unwrap_or(1);
            let part = match policy.mapping {
                Mapping::PerPart(each) => index / each as usize,
                _ => (next..next + parts.len()).find(has_room).unwrap_or_else(|| {
                    self.taken.fill(false);
                    next
                }),
            };
            next = part + 1;
            let own = self.take(&parts[part % parts.len()], width.unwrap_or(1));
            let places = match &bounds {
                None => Vec::new(),
                Some(_) if width.is_some() => own.clone(),
                Some(bounds) => bounds[bounds.partition_point(|bound| bound.end <= own[0])].clone().collect(),
            };
            CpuAssignment { home: own[0], places }
        };
        (0..count).map(assign).collect()
    }

    /// A rank's CPUs are in one socket if any has room. Once a part is full, its CPUs are handed out again.
    fn take(&mut self, part: &Range<usize>, width: usize) -> Vec<usize> {
        if self.free_in(part).len() < width {
            let units = self.units_in(part);
            self.taken[units].fill(false);
        }
        let sockets = self.topology.parts(Level::Socket).into_iter();
        let within = sockets.map(|socket| socket.start.max(part.start)..socket.end.min(part.end));
        let roomy = within
            .filter(|range| !range.is_empty())
            .map(|range| self.free_in(&range))
            .find(|free| free.len() >= width);
        let units = Vec::from_iter(roomy.unwrap_or_else(|| self.free_in(part)).into_iter().take(width));
        units.iter().for_each(|&unit| self.taken[unit] = true);
        units.into_iter().flat_map(|unit| self.units[unit].clone()).collect()
    }

    /// The places for the `index`th of the host's `ranks` ranks under [`Binding::Share`].
    ///
    /// The shares cover the host and load it evenly, so jobs side by side whose ranks fit it can all have a core each.
    pub fn share(&self, index: usize, ranks: usize) -> Vec<usize> {
        let cores = self.topology.parts(Level::Core);
        let units = if ranks <= cores.len() { cores } else { self.topology.parts(Level::Thread) };
        // The scheduler balances more ranks than CPUs better than we can.
        if ranks > units.len() {
            return Vec::new();
        }
        let own = &units[index * units.len() / ranks..(index + 1) * units.len() / ranks];
        let own = own[0].start..own[own.len() - 1].end;
        if ranks == units.len() || 2 * ranks <= units.len() {
            return own.collect();
        }
        // Most shares would be one CPU, where a rank could not move away from another job's. Use the NUMA node.
        let nodes = self.topology.parts(Level::Numa).into_iter();
        nodes.filter(|node| node.start < own.end && own.start < node.end).flatten().collect()
    }

    /// The places for the `index`th rank under [`Binding::Ordered`].
    pub fn next_in_list(&self, index: usize) -> Vec<usize> {
        let Some(list) = &self.policy.cpu_list else {
            return self.units.iter().cycle().nth(index).cloned().unwrap_or_default().collect();
        };
        // The topology has only the listed CPUs, in the order of the hardware.
        let width = self.policy.width.unwrap_or(1) as usize;
        let mut sorted = list.clone();
        sorted.sort_unstable();
        sorted.dedup();
        let own = list.iter().cycle().skip(index * width % list.len()).take(width.min(list.len()));
        own.flat_map(|cpu| self.units[sorted.partition_point(|other| other < cpu)].clone()).collect()
    }

    pub fn pinned(&self, pin: &Pin) -> Result<Vec<usize>> {
        let (mut places, sockets_here) = (BTreeSet::new(), self.topology.parts(Level::Socket));
        for part in pin {
            match part {
                (None, None) => places.extend(self.units.iter().cloned().flatten()),
                (None, Some(cpus)) if self.policy.pins_are_physical => {
                    for cpu in cpus.numbers() {
                        let place = self.topology.place_of(cpu);
                        let place = place.with_context(|| format!("the job may not use CPU {cpu}"))?;
                        places.extend(self.units[self.units_in(&(place..place + 1)).start].clone());
                    }
                }
                (None, Some(units)) => places.extend(pick(&self.units, units.numbers(), "CPU")?),
                (Some(sockets), units) => {
                    for socket in sockets.numbers() {
                        let all = pick(&sockets_here, [socket].into_iter(), "socket")?;
                        let own = &self.units[self.units_in(&(all[0]..all[0] + all.len()))];
                        let chosen =
                            |units: &Set| pick(own, units.numbers(), "CPU in that socket with number");
                        places.extend(units.as_ref().map_or(Ok(all), chosen)?);
                    }
                }
            }
        }
        Ok(places.into_iter().collect())
    }
}
