//! Builds the input of placement from the options and the allocation: which hosts each program may use.

use std::cmp::Reverse;
use std::collections::HashMap;

use anyhow::{Context, Result, ensure};

use super::allocation::Allocation;
use super::hosts::{self, Host, Named, Site};
use super::options::{HostOrder, Options};
use super::placement::rankfile::{self, Entry};
use super::placement::{MAX_RANKS, MapRequest, Mapping, Policy};

pub fn request_of(
    options: &mut Options,
    allocation: Option<&Allocation>,
    this_host: &str,
) -> Result<MapRequest> {
    let names_hosts = options.parts.iter().any(|part| part.names_hosts());
    if !names_hosts {
        options.parts[0].host_files.extend(options.default_host_file.take());
    }
    // With no host named, hydra would start one rank, and not one for each core.
    let has_hosts = allocation.is_some() || options.parts.iter().any(|part| part.names_hosts());
    if options.policy_options.are_hydras && has_hosts && !options.lists_like_open_mpi {
        options.policy_options.turns.get_or_insert(None);
    }
    let mut policy = Policy::new(&options.policy_options)?;
    allocation.iter().for_each(|allocation| policy.within_allocation(allocation.task));
    let mut site = Site::new(this_host, allocation.map(|allocation| &allocation.hosts[..]));
    let lists = options.parts.iter().flat_map(|part| &part.host_lists);
    if let Some(file) =
        options.default_host_file.as_ref().filter(|_| lists.clone().any(|list| list.contains(['+', '^'])))
    {
        site.set_default(file)?;
    }
    let mut programs =
        options.parts.iter().map(|part| Ok((part.ranks, site.named(part)?))).collect::<Result<Vec<_>>>()?;
    let listed = listed(options, &mut policy, &mut site, &programs[0].1)?;

    // In hydra, hosts that one program names apply to the whole job.
    if let Some(allocation) = allocation.filter(|_| names_hosts && !options.policy_options.are_hydras) {
        let unnamed = programs.iter_mut().map(|(_, named)| &mut named.hosts).filter(|hosts| hosts.is_empty());
        unnamed.for_each(|hosts| hosts.clone_from(&allocation.hosts));
    }
    let mut otherwise = allocation.map_or(Vec::new(), |allocation| allocation.hosts.clone());
    if otherwise.is_empty() {
        let named = listed.iter().filter(|entry| !entry.host.starts_with('+'));
        otherwise.extend(named.map(|entry| Host::named(&entry.host)).chain([Host::named(this_host)]));
    }
    let added = added(options, this_host)?;
    let named = programs.iter_mut().map(|(_, named)| &mut named.hosts).filter(|hosts| !hosts.is_empty());
    let mut lists = Vec::from_iter(named);
    // `-H` selects among the hosts, so added hosts extend only a host file.
    let is_added_to = options.parts.iter().all(|part| part.host_lists.is_empty());
    lists.push(&mut otherwise);
    for hosts in lists {
        if is_added_to {
            add(hosts, &added);
        }
        adjust(hosts, options, &policy, this_host);
    }
    options
        .ignored
        .extend(site.ignored.iter().map(|field| field.to_string()).chain(policy.ignored.drain(..)));
    options.shows_map |= policy.shows_map;
    options.is_dry |= policy.is_dry;
    MapRequest::new(programs, otherwise, policy, listed)
}

/// The host of each rank, where the user has given those.
fn listed(options: &Options, policy: &mut Policy, site: &mut Site, first: &Named) -> Result<Vec<Entry>> {
    let on = |host| Entry { host, pin: None };
    if !options.rank_map.is_empty() {
        policy.mapping = Mapping::Sequence;
        let wanted =
            options.parts.iter().map(|part| part.ranks.map(|ranks| ranks as usize)).sum::<Option<usize>>();
        let hosts = options
            .rank_map
            .iter()
            .cycle()
            .take(wanted.unwrap_or(options.rank_map.len()).min(MAX_RANKS as usize));
        return Ok(hosts.map(|index| on(format!("+n{index}"))).collect());
    }
    match (&policy.mapping, &policy.file) {
        (Mapping::Rankfile, file) => {
            let file = file.as_ref().context("--map-by rankfile needs :file=FILE")?;
            let mut spellings = HashMap::new();
            let spell = |entry: Entry| {
                if !spellings.contains_key(&entry.host) {
                    let name = if entry.host.starts_with('+') {
                        entry.host.clone()
                    } else {
                        site.name_of(&entry.host)?
                    };
                    spellings.insert(entry.host.clone(), name);
                }
                Ok(Entry { host: spellings[&entry.host].clone(), ..entry })
            };
            let entries = rankfile::read(file).and_then(|entries| entries.into_iter().map(spell).collect());
            entries.with_context(|| format!("rank file {file:?}"))
        }
        (Mapping::Sequence, file) => {
            let mentions = match file {
                Some(file) => site.in_files(std::slice::from_ref(file))?,
                None => first.mentions.clone(),
            };
            ensure!(!mentions.is_empty(), "--map-by seq needs a host file");
            Ok(mentions.into_iter().map(|host| on(host.name)).collect())
        }
        _ => Ok(Vec::new()),
    }
}

/// Those of `--add-host` and `--add-hostfile`.
fn added(options: &Options, this_host: &str) -> Result<Vec<Host>> {
    let mut site = Site::new(this_host, None);
    let mut added = site.in_files(&options.added.host_files)?;
    for list in &options.added.host_lists {
        for host in hosts::parse_list(list)? {
            added.push(Host { name: site.name_of(&host.name)?, slots: host.slots.or(Some(1)), ..host });
        }
    }
    Ok(hosts::merge(added))
}

fn add(hosts: &mut Vec<Host>, added: &[Host]) {
    let positions = hosts.iter().enumerate().map(|(at, host)| (host.name.to_lowercase(), at));
    let positions = HashMap::<String, usize>::from_iter(positions.filter(|_| !added.is_empty()));
    for new in added {
        let Some(host) = positions.get(&new.name.to_lowercase()).map(|at| &mut hosts[*at]) else {
            hosts.push(new.clone());
            continue;
        };
        let (before, change) = (host.slots.unwrap_or(0), new.slots.unwrap_or(0));
        host.slots = match new.rises {
            Some(true) => Some(before.saturating_add(change)),
            Some(false) => Some(before.saturating_sub(change)),
            None => new.slots,
        };
    }
}

fn adjust(hosts: &mut Vec<Host>, options: &Options, policy: &Policy, this_host: &str) {
    for host in hosts.iter_mut() {
        if policy.avoids_this_host && hosts::is_this_host(&host.name, this_host) {
            host.slots = Some(0);
        } else if matches!(policy.mapping, Mapping::RoundRobin(_)) && !host.is_whole {
            host.slots.get_or_insert(1);
        }
    }
    match options.host_order {
        Some(HostOrder::Ascending) => hosts.sort_by_key(|host| host.slots),
        Some(HostOrder::Descending) => hosts.sort_by_key(|host| Reverse(host.slots)),
        None => {}
    }
    hosts.truncate(options.most_hosts.map_or(usize::MAX, |most| most as usize));
}
