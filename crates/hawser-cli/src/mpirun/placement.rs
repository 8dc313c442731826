//! Which host each rank runs on. Slots fill host by host, ranks beyond them are dealt out evenly, and a
//! host's ranks of one program are consecutive.

use std::collections::HashMap;

use anyhow::{Result, ensure};

use super::hosts::Host;

pub const MAX_RANKS: u32 = 1 << 20;
const MAX_RANKS_PER_HOST: u32 = 4096;

/// What each program of a job asks for.
pub struct Demand {
    /// The name of every host, once.
    pub names: Vec<String>,
    programs: Vec<Program>,
}

struct Program {
    ranks: Option<u32>,
    /// Each with its position in `names`.
    hosts: Vec<(usize, Host)>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Seat {
    /// A position in [`Demand::names`].
    pub host: usize,
    pub app: u32,
}

impl Demand {
    /// A program that names no host may use any that another names, or else `this_host`.
    pub fn new(programs: Vec<(Option<u32>, Vec<Host>)>, this_host: &str) -> Demand {
        let mut all: Vec<Host> = Vec::new();
        let mut positions = HashMap::new();
        for host in programs.iter().flat_map(|(_, hosts)| hosts) {
            positions.entry(host.name.to_lowercase()).or_insert_with(|| {
                all.push(host.clone());
                all.len() - 1
            });
        }
        if all.is_empty() {
            all.push(Host::named(this_host));
        }
        let program = |(ranks, hosts): (_, Vec<Host>)| {
            let hosts = match hosts.is_empty() {
                true => all.iter().cloned().enumerate().collect(),
                false => hosts.into_iter().map(|host| (positions[&host.name.to_lowercase()], host)).collect(),
            };
            Program { ranks, hosts }
        };
        let programs = programs.into_iter().map(program).collect();
        Demand { names: all.into_iter().map(|host| host.name).collect(), programs }
    }

    /// The hosts that may get a rank, whatever their numbers of cores turn out to be.
    pub fn needed_hosts(&self) -> Result<Vec<bool>> {
        let mut needed = vec![false; self.names.len()];
        self.place(&vec![Some(1); self.names.len()])?.iter().for_each(|seat| needed[seat.host] = true);
        Ok(needed)
    }

    /// The slots of all hosts, with one for a host whose cores are not known.
    pub fn slots(&self, cores: &[Option<u32>]) -> u32 {
        let mut slots = vec![0; self.names.len()];
        for (at, host) in self.programs.iter().flat_map(|program| &program.hosts) {
            slots[*at] = host.slots.or(cores[*at]).unwrap_or(1).max(slots[*at]);
        }
        slots.into_iter().fold(0, u32::saturating_add).min(MAX_RANKS)
    }

    /// The seat of each rank. A host whose `cores` are absent is left out.
    pub fn place(&self, cores: &[Option<u32>]) -> Result<Vec<Seat>> {
        let mut seats = Vec::new();
        let mut used = vec![0u32; self.names.len()];
        for (app, program) in (0..).zip(&self.programs) {
            let usable = |(at, host): &(usize, Host)| {
                let slots = host.slots.unwrap_or(cores[*at]?);
                let most =
                    if slots == 0 { 0 } else { host.max_slots.unwrap_or(MAX_RANKS).min(MAX_RANKS_PER_HOST) };
                cores[*at].map(|_| (*at, slots.min(most), most))
            };
            let hosts: Vec<(usize, u32, u32)> = program.hosts.iter().filter_map(usable).collect();
            let before = used.clone();
            let mut left = program.ranks.unwrap_or(u32::MAX);
            for &(at, slots, _) in &hosts {
                let taken = slots.saturating_sub(used[at]).min(left);
                used[at] += taken;
                left -= taken;
            }
            if program.ranks.is_none() {
                ensure!(
                    used != before,
                    "no slot is free for program {}; give its number of ranks with -n",
                    app + 1
                );
                left = 0;
            }
            while left > 0 {
                let round_started_with = left;
                for &(at, _, most) in &hosts {
                    let taken = u32::from(left > 0 && used[at] < most);
                    used[at] += taken;
                    left -= taken;
                }
                ensure!(
                    left < round_started_with,
                    "{left} ranks find no room: a host takes at most its max_slots, and never over {MAX_RANKS_PER_HOST}"
                );
            }
            for &(host, ..) in &hosts {
                seats.extend((before[host]..used[host]).map(|_| Seat { host, app }));
                ensure!(seats.len() <= MAX_RANKS as usize, "a job can have at most {MAX_RANKS} ranks");
            }
        }
        Ok(seats)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn host(name: &str, slots: Option<u32>) -> Host {
        Host { slots, ..Host::named(name) }
    }

    /// The host of each rank, where every host has three cores.
    fn placed(programs: Vec<(Option<u32>, Vec<Host>)>) -> Result<String> {
        let demand = Demand::new(programs, "m");
        let cores: Vec<_> = demand.needed_hosts()?.iter().map(|needed| needed.then_some(3)).collect();
        Ok(demand.place(&cores)?.iter().map(|seat| demand.names[seat.host].as_str()).collect())
    }

    #[test]
    fn slots_fill_in_order_and_no_count_takes_them_all() {
        let hosts = || vec![host("a", Some(2)), host("z", Some(0)), host("b", None)];
        assert_eq!(placed(vec![(Some(3), hosts())]).unwrap(), "aab");
        assert_eq!(placed(vec![(None, hosts())]).unwrap(), "aabbb");
        assert_eq!(placed(vec![(None, vec![])]).unwrap(), "mmm");
    }

    #[test]
    fn ranks_beyond_the_slots_are_dealt_evenly_up_to_max_slots() {
        assert_eq!(placed(vec![(Some(5), vec![host("a", Some(1)), host("b", Some(1))])]).unwrap(), "aaabb");
        let capped = Host { max_slots: Some(2), ..host("a", Some(1)) };
        assert_eq!(placed(vec![(Some(6), vec![capped.clone(), host("b", Some(1))])]).unwrap(), "aabbbb");
        assert!(placed(vec![(Some(3), vec![capped])]).unwrap_err().to_string().contains("max_slots"));
        assert!(placed(vec![(Some(MAX_RANKS), vec![])]).unwrap_err().to_string().contains("never over 4096"));
    }

    #[test]
    fn a_later_program_takes_the_slots_that_are_left() {
        let hosts = vec![host("a", Some(2)), host("b", Some(2))];
        assert_eq!(placed(vec![(Some(1), hosts), (None, vec![])]).unwrap(), "aabb");
        assert_eq!(
            placed(vec![(Some(1), vec![host("b", Some(1))]), (Some(2), vec![host("a", Some(1))])]).unwrap(),
            "baa"
        );
    }

    #[test]
    fn hosts_that_cannot_get_a_rank_are_not_needed() {
        let demand =
            Demand::new(vec![(Some(3), vec![host("a", Some(2)), host("b", None), host("c", None)])], "m");
        assert_eq!(demand.needed_hosts().unwrap(), [true, true, false]);
    }
}
