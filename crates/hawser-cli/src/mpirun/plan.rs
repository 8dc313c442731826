//! Everything that is settled before a daemon starts, and the orders that follow once all have answered.

use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use hawser_boot::Settings;

use super::hosts;
use super::link::Link;
use super::options::Options;
use super::placement::{Demand, Seat};
use crate::control::Launch;
use crate::tree::Tree;

/// Variables with these prefixes reach every host without `-x`.
const FORWARDED_PREFIXES: [&str; 3] = ["HAWSER_", "OMPI_MCA_", "UCX_"];

pub struct Plan {
    pub options: Options,
    pub demand: Demand,
    pub directory: PathBuf,
    pub patience: Duration,
    pub this_host: String,
    agent: Vec<String>,
    daemon: PathBuf,
}

impl Plan {
    pub fn new(mut options: Options) -> Result<Plan> {
        let is_forwarded = |name: &OsString| {
            FORWARDED_PREFIXES.iter().any(|prefix| name.as_bytes().starts_with(prefix.as_bytes()))
        };
        options.environment.splice(..0, std::env::vars_os().filter(|(name, _)| is_forwarded(name)));
        let this_host = hawser_sys::process::host_name();
        let mut programs = Vec::new();
        let mut patience = Duration::ZERO;
        for part in &options.parts {
            // One complaint from here, rather than one from every rank.
            let environment = options.environment.iter().chain(&part.app.environment);
            let settings = Settings::from_lookup(|name| {
                Some(environment.clone().rfind(|(other, _)| other == name)?.1.clone())
            })?;
            patience = patience.max(settings.patience);
            programs.push((part.ranks, hosts::of_part(part, &this_host)?));
        }
        let agent = options.agent.clone().or_else(|| std::env::var("OMPI_MCA_plm_rsh_agent").ok());
        // A rank that spawns a job reaches hosts in the same way.
        options.environment.extend(agent.iter().map(|agent| ("OMPI_MCA_plm_rsh_agent".into(), agent.into())));
        let agent = agent.as_deref().unwrap_or("ssh");
        let agent_words = shlex::split(agent).filter(|words| !words.is_empty());
        Ok(Plan {
            demand: Demand::new(programs, &this_host),
            directory: working_directory()?,
            agent: agent_words.with_context(|| format!("the agent {agent:?} is not a command"))?,
            daemon: Tree::locate()?.daemon(),
            patience,
            this_host,
            options,
        })
    }

    pub fn is_remote(&self, host: usize) -> bool {
        self.demand.names[host] != self.this_host
    }

    pub fn connect(&self, host: usize) -> Result<Link> {
        let name = &self.demand.names[host];
        let link = match self.is_remote(host) {
            true => Link::remote(&self.agent, name, &self.daemon),
            false => Link::local(&self.daemon),
        };
        link.with_context(|| self.cannot_start(host))
    }

    pub fn cannot_start(&self, host: usize) -> String {
        format!("cannot start the daemon on {}", self.demand.names[host])
    }

    /// The order for each host that has ranks.
    pub fn launches(&self, seats: &[Seat], slots: u32) -> impl Iterator<Item = (usize, Launch)> {
        let mut node_of_host = vec![None; self.demand.names.len()];
        let mut used: Vec<(usize, Vec<(u32, u32)>)> = Vec::new();
        let mut nodes = Vec::new();
        for (rank, seat) in (0..).zip(seats) {
            let node = *node_of_host[seat.host].get_or_insert_with(|| {
                used.push((seat.host, Vec::new()));
                used.len() - 1
            });
            used[node].1.push((rank, seat.app));
            nodes.push(node as u32);
        }
        used.into_iter().map(move |(host, ranks)| {
            let launch = Launch {
                apps: self.options.parts.iter().map(|part| part.app.clone()).collect(),
                ranks,
                nodes: nodes.clone(),
                universe_size: slots.max(nodes.len() as u32).max(self.options.universe_size),
                host_name: self.demand.names[host].rsplit('@').next().unwrap_or_default().into(),
                directory: self.directory.clone().into(),
                environment: self.options.environment.clone(),
                binding: self.options.binding,
                parent: self.options.parent.clone(),
            };
            (host, launch)
        })
    }
}

/// As the user's shell spells it: where links lead, and where a folder is mounted, can differ between hosts.
fn working_directory() -> Result<PathBuf> {
    let real = std::env::current_dir().context("cannot find the working directory")?;
    let spelled = std::env::var_os("PWD").map(PathBuf::from);
    Ok(spelled
        .filter(|path| path.is_absolute() && path.canonicalize().is_ok_and(|path| path == real))
        .unwrap_or(real))
}
