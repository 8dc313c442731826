//! Resolves a program's host files and host lists against the allocation.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::net::IpAddr;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use super::syntax::{Relative, check_name, relative};
use super::{Host, is_this_host, merge, parse_list, read_file, without_user};
use crate::mpirun::options::AppContext;

/// Every spelling of this host becomes one, and within an allocation only its hosts count.
pub struct Site {
    this_host: String,
    /// The kernel's name for this host, which a batch system or a parent job may know by another.
    own_name: String,
    /// By [`Site::key`].
    allocated: Option<HashMap<String, Host>>,
    /// What `+n2`, `+e` and a lone `^NAME` pick from: the allocation, or else the first host file.
    pool: Vec<Host>,
    /// The hosts that are named already, and that `+e` therefore skips. In lower case.
    taken: HashSet<String>,
    /// A file is read once, since it may be a pipe.
    files: HashMap<PathBuf, Vec<Host>>,
    /// Fields that have no effect.
    pub ignored: BTreeSet<&'static str>,
}

/// The hosts of one program.
#[derive(Clone, Default)]
pub struct Named {
    /// The hosts, without repeats.
    pub hosts: Vec<Host>,
    /// Every mention of a host, in the order written.
    pub mentions: Vec<Host>,
}

impl Site {
    pub fn new(this_host: &str, allocation: Option<&[Host]>) -> Site {
        let mut site = Site {
            this_host: this_host.into(),
            own_name: hawser_sys::process::host_name(),
            allocated: None,
            pool: allocation.unwrap_or_default().into(),
            taken: HashSet::new(),
            files: HashMap::new(),
            ignored: BTreeSet::new(),
        };
        site.allocated =
            allocation.map(|hosts| hosts.iter().map(|host| (site.key(&host.name), host.clone())).collect());
        site
    }

    fn spelling<'a>(&'a self, name: &'a str) -> &'a str {
        let is_here = is_this_host(name, &self.this_host)
            || self.own_name != self.this_host && is_this_host(name, &self.own_name);
        if is_here { &self.this_host } else { name }
    }

    fn key(&self, name: &str) -> String {
        let name = self.spelling(without_user(name));
        let is_address = name.parse::<IpAddr>().is_ok();
        name.split(|character| character == '.' && !is_address).next().unwrap_or_default().to_lowercase()
    }

    fn allocated(&self, name: &str) -> Result<Option<&Host>> {
        let Some(hosts) = &self.allocated else { return Ok(None) };
        let host = hosts.get(&self.key(name));
        Ok(Some(host.with_context(|| format!("{name} is not in the batch job's allocation"))?))
    }

    pub fn name_of(&self, name: &str) -> Result<String> {
        check_name(name)?;
        Ok(self.allocated(name)?.map_or(self.spelling(name), |host| &host.name).into())
    }

    fn read(&mut self, file: &Path) -> Result<Vec<Host>> {
        if !self.files.contains_key(file) {
            let mut mentions = Vec::new();
            read_file(file, &mut mentions).with_context(|| format!("host file {file:?}"))?;
            self.files.insert(file.into(), mentions);
        }
        Ok(self.files[file].clone())
    }

    /// Makes `file` what relative names pick from, unless there is an allocation.
    pub fn set_default(&mut self, file: &Path) -> Result<()> {
        if self.pool.is_empty() {
            let mentions = self.read(file)?;
            self.pool = merge(self.settle(mentions, &[])?);
        }
        Ok(())
    }

    /// Gives each mention its proper name, and drops those that are left out. If nothing else is named, those are
    /// left out of `others`, or else of the pool.
    fn settle(&mut self, mentions: Vec<Host>, others: &[Host]) -> Result<Vec<Host>> {
        self.ignored.extend(mentions.iter().filter_map(|host| host.ignored));
        let others = if others.is_empty() { &self.pool } else { others };
        let excludes_all = !mentions.is_empty() && mentions.iter().all(|host| host.is_excluded);
        let mut groups = Vec::new();
        for host in &mentions {
            groups.push(match relative(&host.name) {
                None => vec![Host { name: self.name_of(&host.name)?, ..host.clone() }],
                Some(Relative::Nth(index)) => {
                    let count = self.pool.len();
                    let found = self.pool.get(index);
                    let found =
                        found.with_context(|| format!("there is no host {}, only {count}", host.name))?;
                    vec![stand_in(host, found)]
                }
                Some(Relative::Empty(_)) => Vec::new(),
            });
        }
        let here = HashSet::<String>::from_iter(groups.iter().flatten().map(|host| host.name.to_lowercase()));
        let is_empty = |host: &&Host| {
            [&here, &self.taken].iter().all(|names| !names.contains(&host.name.to_lowercase()))
        };
        let mut next = self.pool.iter();
        for (host, group) in mentions.iter().zip(&mut groups) {
            let Some(Relative::Empty(count)) = relative(&host.name) else { continue };
            let empty = next.by_ref().filter(is_empty);
            group.extend(empty.take(count.unwrap_or(usize::MAX)).map(|found| stand_in(host, found)));
            ensure!(
                group.len() >= count.unwrap_or(0),
                "{} finds only {} unused hosts",
                host.name,
                group.len()
            );
        }
        let (left_out, mut kept): (Vec<Host>, Vec<Host>) =
            groups.into_iter().flatten().partition(|host| host.is_excluded);
        if excludes_all {
            kept = others.into();
        }
        let left_out = HashSet::<String>::from_iter(left_out.iter().map(|host| host.name.to_lowercase()));
        kept.retain(|host| !left_out.contains(&host.name.to_lowercase()));
        ensure!(mentions.is_empty() || !kept.is_empty(), "what is left out leaves no host");
        Ok(kept)
    }

    /// The mentions in `files`.
    pub fn in_files(&mut self, files: &[PathBuf]) -> Result<Vec<Host>> {
        let mut mentions = Vec::new();
        for file in files {
            mentions.extend(self.read(file)?);
        }
        self.settle(mentions, &[])
    }

    pub fn named(&mut self, part: &AppContext) -> Result<Named> {
        let file_mentions = self.in_files(&part.host_files)?;
        let in_files = merge(file_mentions.clone());
        if self.pool.is_empty() {
            self.pool = in_files.clone();
        }
        let mut mentions = Vec::new();
        for list in &part.host_lists {
            let mut hosts = parse_list(list)?;
            // A `!^` before the first name applies to the whole list.
            if hosts[0].is_excluded {
                hosts.iter_mut().for_each(|host| host.is_excluded = true);
            }
            mentions.extend(self.settle(hosts, &in_files)?);
        }
        let mut listed = merge(mentions.clone());
        let known: HashMap<_, _> = in_files.iter().map(|host| (host.name.to_lowercase(), host)).collect();
        // Beside a host file, a list picks from it.
        for host in &mut listed {
            match known.get(&host.name.to_lowercase()) {
                Some(in_file) => *host = stand_in(host, in_file),
                None if !known.is_empty() => bail!("-H names {}, which is not in the host file", host.name),
                None => host.slots = host.slots.or((self.allocated.is_none() && !host.is_whole).then_some(1)),
            }
        }
        let (mut hosts, mentions) =
            if listed.is_empty() { (in_files, file_mentions) } else { (listed, mentions) };
        for host in &mut hosts {
            ensure!(
                host.rises != Some(false),
                "only --add-host and --add-hostfile can take slots from {}",
                host.name
            );
            host.slots = host.slots.or(self.allocated(&host.name)?.and_then(|allocated| allocated.slots));
            self.taken.insert(host.name.to_lowercase());
        }
        Ok(Named { hosts, mentions })
    }
}

/// `found`, with what `mention` says of its slots.
fn stand_in(mention: &Host, found: &Host) -> Host {
    Host { slots: mention.slots.or(found.slots), is_excluded: mention.is_excluded, ..found.clone() }
}
