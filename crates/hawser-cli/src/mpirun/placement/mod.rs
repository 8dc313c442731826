//! Where each rank runs. As in Open MPI, processes are mapped to hosts, bound to CPUs, and ranked.

mod binding;
mod pattern;
mod policy;
pub mod rankfile;
pub mod rankmap;
mod refit;
mod round_robin;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, HashMap};

use anyhow::{Context, Result, ensure};

use self::binding::{Binder, CpuAssignment};
pub use self::pattern::Pattern;
use self::policy::{Binding, Ranking};
pub use self::policy::{Mapping, Policy, PolicyOptions, TaskShape, count};
use self::rankfile::Entry;
use self::round_robin::RoundRobin;
use super::hosts::{Host, Named};
use crate::topology::Topology;

pub const MAX_RANKS: u32 = 1 << 20;
pub const MAX_RANKS_PER_HOST: u32 = 4096;

/// What a host's daemon has found.
#[derive(Clone)]
pub struct Machine {
    pub topology: Topology,
    /// How many CPUs its control group's quota amounts to, or else how many it has.
    pub cpus: u32,
}

/// The input of placement: the hosts, the policy and the ranks of each program.
pub struct MapRequest {
    /// The name of every host, once.
    pub names: Vec<String>,
    /// The same hosts, as they were first named.
    pub hosts: Vec<Host>,
    pub policy: Policy,
    programs: Vec<Program>,
    /// For each rank, if the user has listed them: a position in `names`, and the entry.
    listed: Vec<(usize, Entry)>,
}

struct Program {
    ranks: Option<u32>,
    /// Each with its position in `names`.
    hosts: Vec<(usize, Host)>,
    /// Where a host is named more than once: the position and the slots of each mention.
    mentions: Vec<(usize, u32)>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Placement {
    /// A position in [`MapRequest::names`].
    pub host: usize,
    pub app: u32,
    /// With none, the rank is unbound.
    pub cpus: Vec<u32>,
}

/// What one host offers to one program.
struct HostCapacity {
    host: usize,
    /// Its ranks per round; its slots, which fill before any host is oversubscribed; and its hard limit.
    turn: u32,
    room: u32,
    most: u32,
}

impl MapRequest {
    /// A program that names no host may use any that another names, or else `otherwise`.
    pub fn new(
        programs: Vec<(Option<u32>, Named)>,
        otherwise: Vec<Host>,
        policy: Policy,
        listed: Vec<Entry>,
    ) -> Result<MapRequest> {
        let mut all: Vec<Host> = Vec::new();
        let mut positions = HashMap::new();
        let naming =
            Vec::from_iter(programs.iter().map(|(_, named)| named).filter(|named| !named.hosts.is_empty()));
        let otherwise = otherwise.iter().filter(|_| naming.is_empty());
        for host in naming.iter().flat_map(|named| &named.hosts).chain(otherwise) {
            positions.entry(host.name.to_lowercase()).or_insert_with(|| {
                all.push(host.clone());
                all.len() - 1
            });
        }
        let locate = |entry: Entry| {
            let counted = entry.host.strip_prefix("+n").and_then(|index| index.parse().ok());
            let position = counted
                .filter(|index| *index < all.len())
                .or(positions.get(&entry.host.to_lowercase()).copied());
            Ok((
                position.with_context(|| {
                    format!("a rank is to run on {}, which is not among the job's hosts", entry.host)
                })?,
                entry,
            ))
        };
        let listed = listed.into_iter().map(locate).collect::<Result<_>>()?;
        let position = |host: &Host| positions.get(&host.name.to_lowercase()).copied();
        let program = |(ranks, named): &(_, Named)| {
            let hosts = match named.hosts.is_empty() {
                true => all.iter().cloned().enumerate().collect(),
                false => {
                    named.hosts.iter().filter_map(|host| Some((position(host)?, host.clone()))).collect()
                }
            };
            let named = if let [only] = naming[..] { only } else { named };
            let mentions = named.mentions.iter().filter(|_| named.mentions.len() > named.hosts.len());
            let mentions = mentions.filter_map(|host| Some((position(host)?, host.slots.unwrap_or(1))));
            Program { ranks: *ranks, hosts, mentions: mentions.collect() }
        };
        let programs = programs.iter().map(program).collect();
        let names = all.iter().map(|host| host.name.clone()).collect();
        Ok(MapRequest { names, hosts: all, policy, programs, listed })
    }

    /// The hosts that may get a rank, whatever their CPUs turn out to be.
    pub fn needed_hosts(&self) -> Vec<bool> {
        let (smallest, mut needed) =
            (Machine { topology: Topology::single(), cpus: 1 }, vec![false; self.names.len()]);
        let binders = self.binders(&vec![Some(&smallest); self.names.len()]);
        match binders.and_then(|binders| self.map_to_hosts(&binders)) {
            Ok(dealt) => dealt.into_iter().flatten().for_each(|host| needed[host] = true),
            // Larger hosts may have the room.
            Err(_) => self.offered().for_each(|(at, host)| needed[*at] |= host.slots != Some(0)),
        }
        needed
    }

    fn offered(&self) -> impl Iterator<Item = &(usize, Host)> {
        self.programs.iter().flat_map(|program| &program.hosts)
    }

    /// A binder for each host, with the slots that the host has unless the user has given them.
    fn binders(&self, machines: &[Option<&Machine>]) -> Result<Vec<Option<(Binder<'_>, u32)>>> {
        let binder = |(machine, name): (&Option<&Machine>, &String)| {
            let Some(machine) = machine else { return Ok(None) };
            let binder =
                Binder::new(&self.policy, &machine.topology).with_context(|| format!("on {name}"))?;
            let slots = binder.units().min(machine.cpus);
            Ok(Some((binder, slots)))
        };
        machines.iter().zip(&self.names).map(binder).collect()
    }

    /// The slots of each host. One that has not been asked for its CPUs is taken to be like the first that has.
    pub fn slots(&self, machines: &[Option<&Machine>]) -> Result<Vec<u32>> {
        let found = Vec::from_iter(self.binders(machines)?.into_iter().map(|binder| Some(binder?.1)));
        let (usual, mut slots) = (found.iter().flatten().next().unwrap_or(&1), vec![0; self.names.len()]);
        for (at, host) in self.offered() {
            slots[*at] = host.slots.or(found[*at]).unwrap_or(*usual).max(slots[*at]);
        }
        Ok(slots)
    }

    fn offer(&self, at: usize, host: &Host, (binder, slots): &(Binder, u32)) -> HostCapacity {
        let (slots, parts) = (host.slots.unwrap_or(*slots), binder.parts().len().max(1) as u32);
        let most = if slots == 0 { 0 } else { host.max_slots.unwrap_or(MAX_RANKS).min(MAX_RANKS_PER_HOST) };
        let room = self.policy.width.map_or(slots, |width| slots.min((binder.units() / width).max(1)));
        let (turn, room) = match self.policy.mapping {
            Mapping::ByNode => (1, room),
            Mapping::Span => (parts, room),
            Mapping::PerPart(each) => (most, each.saturating_mul(parts)),
            Mapping::RoundRobin(each) => (each.unwrap_or(slots), each.unwrap_or(slots)),
            Mapping::Fill | Mapping::Sequence | Mapping::Rankfile => (most, room),
        };
        HostCapacity { host: at, turn, room: room.min(most), most }
    }

    /// For each program, the host of each of its ranks.
    fn map_to_hosts(&self, binders: &[Option<(Binder, u32)>]) -> Result<Vec<Vec<usize>>> {
        let (mut used, mut all) = (vec![0u32; self.names.len()], Vec::new());
        let (mut listed, mut total) = (self.listed.iter().map(|(host, _)| *host), 0);
        let mut turns = RoundRobin::default();
        for (number, program) in (1..).zip(&self.programs) {
            let wanted = program.ranks.unwrap_or(MAX_RANKS + 1) as usize;
            let mut dealt = Vec::from_iter(listed.by_ref().take(wanted));
            for &host in &dealt {
                used[host] += 1;
                let name = &self.names[host];
                ensure!(used[host] <= MAX_RANKS_PER_HOST, "{name} is given over {MAX_RANKS_PER_HOST} ranks");
            }
            let offer = |(at, host): &(usize, Host)| Some(self.offer(*at, host, binders[*at].as_ref()?));
            let mut offers =
                Vec::from_iter(program.hosts.iter().filter(|_| self.listed.is_empty()).filter_map(offer));
            if let Mapping::RoundRobin(each) = self.policy.mapping {
                let mentions = if each.is_none() { &program.mentions[..] } else { &[] };
                let may_overflow = self.policy.oversubscribe != Some(false);
                dealt.extend(turns.map_to_hosts(&offers, mentions, program.ranks, may_overflow, &mut used));
                offers.clear();
            }
            let mut rounds = |turn: &dyn Fn(&HostCapacity) -> u32, limit: &dyn Fn(&HostCapacity) -> u32| {
                let mut open = Vec::from_iter(&offers);
                while !open.is_empty() && dealt.len() < wanted {
                    open.retain(|offer| {
                        let room = limit(offer).saturating_sub(used[offer.host]);
                        let taken = (turn(offer).min(room) as usize).min(wanted - dealt.len());
                        used[offer.host] += taken as u32;
                        dealt.extend(std::iter::repeat_n(offer.host, taken));
                        taken > 0
                    });
                }
            };
            rounds(&|offer| offer.turn, &|offer| offer.room);
            let limit = match self.policy.mapping {
                _ if program.ranks.is_none() => "",
                Mapping::PerPart(_) => "the hosts have too few parts for that many in each",
                Mapping::Sequence | Mapping::Rankfile => "the file lists too few",
                _ if self.policy.oversubscribe == Some(false) => {
                    "the slots are full, and oversubscribing is forbidden"
                }
                _ => {
                    rounds(&|_| 1, &|offer| offer.most);
                    &format!("a host takes at most its max_slots, and never over {MAX_RANKS_PER_HOST}")
                }
            };
            let left = program.ranks.map_or(0, |_| wanted - dealt.len());
            ensure!(left == 0, "{left} ranks find no room: {limit}");
            ensure!(
                !dealt.is_empty(),
                "no slot is free for program {number}; give its number of ranks with -n"
            );
            total += dealt.len();
            ensure!(total <= MAX_RANKS as usize, "a job can have at most {MAX_RANKS} ranks");
            all.push(dealt);
        }
        Ok(all)
    }

    /// The placement of each rank. A host that has no `Machine` is skipped.
    pub fn place(&self, machines: &[Option<&Machine>]) -> Result<Vec<Placement>> {
        let binders = self.binders(machines)?;
        let dealt = self.map_to_hosts(&binders)?;
        let mut binders: BTreeMap<usize, Binder> =
            binders.into_iter().enumerate().filter_map(|(host, binder)| Some((host, binder?.0))).collect();
        let mut here = vec![0; self.names.len()];
        dealt.iter().flatten().for_each(|host| here[*host] += 1);
        let (in_all, mut spots) = (here.iter().sum(), Vec::new());
        for (app, hosts) in (0..).zip(dealt) {
            let seated = self.place_program(&hosts, &mut binders, &here, in_all);
            spots.extend(seated.into_iter().map(|(host, spot)| (app, host, spot)));
        }
        let mut earlier = vec![0; self.names.len()];
        let finish = |(rank, (app, host, spot)): (usize, (u32, usize, CpuAssignment))| {
            let binder = &binders[&host];
            let pin = self.listed.get(rank).and_then(|(_, entry)| entry.pin.as_ref());
            let pattern = self.hosts[host].binding.as_ref().or(self.policy.pattern.as_ref());
            let places = match (pin, pattern, self.policy.binding) {
                (Some(pin), ..) => binder.pinned(pin),
                (_, Some(pattern), _) => pattern.places(&binder.topology, earlier[host]),
                (.., Binding::Share) => Ok(binder.share(earlier[host], here[host])),
                (.., Binding::Ordered) => Ok(binder.next_in_list(earlier[host])),
                _ => Ok(spot.places),
            };
            let places = places.with_context(|| format!("rank {rank} on {}", self.names[host]))?;
            earlier[host] += 1;
            Ok(Placement { host, app, cpus: binder.topology.numbers(places) })
        };
        spots.into_iter().enumerate().map(finish).collect()
    }

    /// In the order of their ranks.
    fn place_program(
        &self,
        hosts: &[usize],
        binders: &mut BTreeMap<usize, Binder>,
        here: &[usize],
        in_all: usize,
    ) -> Vec<(usize, CpuAssignment)> {
        let mut turns = BTreeMap::<usize, Vec<usize>>::new();
        hosts.iter().enumerate().for_each(|(turn, host)| turns.entry(*host).or_default().push(turn));
        let (ranking, mut keyed) = (self.policy.ranking(), Vec::new());
        for (host, turns) in turns {
            let binder = binders.get_mut(&host).expect("only a host that has answered gets ranks");
            let parts = match ranking {
                Ranking::Fill(level) | Ranking::Cycle(level) | Ranking::Span(level) => {
                    binder.topology.parts(level)
                }
                _ => Vec::new(),
            };
            let (first, mut counts) = (turns[0], vec![0; parts.len() + 1]);
            for (index, spot) in binder.assign(turns.len(), here[host], in_all).into_iter().enumerate() {
                let part = parts.partition_point(|part| part.end <= spot.home);
                counts[part] += 1;
                let key = match ranking {
                    Ranking::AsDealt => [turns[index], 0, 0],
                    Ranking::BySlot => [first, index, 0],
                    Ranking::ByNode => [index, first, 0],
                    Ranking::Fill(_) => [first, part, index],
                    Ranking::Cycle(_) => [first, counts[part], part],
                    Ranking::Span(_) => [counts[part], first, part],
                };
                keyed.push((key, (host, spot)));
            }
        }
        keyed.sort_by_key(|(key, _)| *key);
        keyed.into_iter().map(|(_, seated)| seated).collect()
    }
}
