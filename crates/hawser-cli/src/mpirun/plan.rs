//! What is decided before any daemon starts, and the `Launch` messages that follow once all have answered.

use std::collections::BTreeSet;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Context, Result};
use hawser_boot::wire::SLOTS_VARIABLE;
use hawser_boot::{NodeMap, Secret, Settings, Sources};

use super::allocation::{Allocation, Grants, System};
use super::environment::{self, Daemons};
use super::flux;
use super::hosts::{self, without_user};
use super::launch_method::{LaunchMethod, Startup, allows};
use super::map_request::request_of;
use super::options::{Options, Variables};
use super::placement::{MAX_RANKS, Machine, MapRequest, Placement};
use super::spawned::Parent;
use crate::control::{Edit, Launch, RankSpec};
use crate::tree::Tree;

pub struct LaunchPlan {
    pub options: Options,
    pub settings: Settings,
    pub map_request: MapRequest,
    pub directory: PathBuf,
    pub this_host: String,
    /// To be printed as the job starts.
    pub notices: Vec<String>,
    pub launch_method: LaunchMethod,
    pub is_under_slurm: bool,
    /// In the shell that `salloc` starts we are outside the job, with none of its CPUs, GPUs or signals.
    is_outside_job: bool,
    pub parent: Parent,
    grants: Grants,
    pub daemon: PathBuf,
    /// The time limit covers all starts together.
    pub ends_at: Option<Instant>,
    pub restarts_done: u32,
    /// What a host is taken to be like when a restart is planned.
    pub usual_machine: Option<Machine>,
}

impl LaunchPlan {
    pub fn new(mut options: Options, variables: &Variables) -> Result<LaunchPlan> {
        let tree = Tree::locate()?;
        let sources_with = |own: &[(OsString, OsString)]| {
            Sources::new(
                std::env::vars_os().chain(options.environment.iter().chain(own).cloned()),
                Some(tree.root()),
            )
        };
        let sources = sources_with(&[])?;
        let mut settings = sources.settings()?;
        for part in options.parts.iter().filter(|part| !part.app.environment.is_empty()) {
            // Validate here, so that a bad value gives one message and not one for each rank.
            settings.patience =
                settings.patience.max(sources_with(&part.app.environment)?.settings()?.patience);
        }
        // The parameters of a spawned job's parent were meant for the parent, which has said all there is to say.
        let mut notices = Vec::new();
        if options.parent.is_none() {
            options.take_parameters(&sources);
            notices.extend(sources.misspellings().into_iter().chain(options.misplaced()));
        }

        let variable = |name: &str| variables.get(OsStr::new(name))?.to_str().map(String::from);
        let is_spawned = options.parent.is_some();
        let mut parent = variable(SLOTS_VARIABLE)
            .filter(|_| is_spawned)
            .map_or(Parent::default(), |text| Parent::new(&text));
        let names_hosts = options.parts.iter().any(|part| part.names_hosts());
        let found = Allocation::find(&variable, sources.variable("OMPI_MCA_ras"));
        // Only a job's first host has PBS's file, without which no other can be reached.
        let is_stranded = is_spawned && found.is_err();
        let mut allocation = if is_stranded { None } else { found? };
        let system = allocation.as_ref().map(|found| found.system);
        let heeds_flux = allows(sources.variable("OMPI_MCA_ras"), "flux") && flux::is_around(&variable);
        if heeds_flux && system.is_none() && !names_hosts && !is_spawned {
            notices.push(
                "Flux does not tell its hosts (flux kvs get resource.R), so the job runs on this one".into(),
            );
        }
        let node = variable("SLURMD_NODENAME").filter(|_| system == Some(System::Slurm));
        let is_outside_job = node.is_none() && variable("SLURM_SUBMIT_HOST").is_some();
        let this_host = node.or(parent.host.clone()).unwrap_or_else(hawser_sys::process::host_name);
        allocation.iter_mut().for_each(|found| found.put_first(&this_host));

        let mut map_request = match is_spawned && !names_hosts {
            true => {
                let free =
                    (!is_stranded).then(|| parent.free_slots(&options, allocation.as_ref(), &this_host));
                free.transpose()?.flatten().map_or_else(|| request_of(&mut options, None, &this_host), Ok)?
            }
            false => request_of(&mut options, allocation.as_ref(), &this_host)?,
        };
        map_request.policy.pins_are_physical = sources.is_on("OMPI_MCA_rmaps_rank_file_physical");
        if !options.ignored.is_empty() {
            options.ignored.dedup();
            notices.push(format!("ignored: {}", options.ignored.join("; ")));
        }

        let launch_method = LaunchMethod::choose(system, &settings, &sources)?;
        let daemons = match (launch_method.way, system) {
            (Startup::Step, _) => Daemons::InStep,
            (_, Some(_)) => Daemons::InAllocation,
            (_, None) => Daemons::LogIn,
        };
        let forwards_all = system.is_some() || is_spawned || options.may_be_hydras;
        // It holds the parent job's secret, and scripts print their variables.
        options.edits.extend(is_spawned.then(|| Edit::Unset(SLOTS_VARIABLE.into())));
        environment::forward(&mut options, variables, forwards_all, daemons);
        if let Some((wrapper, arguments)) = options.wrapper.split_first() {
            for app in options.parts.iter_mut().map(|part| &mut part.app) {
                let program = std::mem::replace(&mut app.program, wrapper.clone());
                app.arguments.splice(..0, arguments.iter().cloned().chain([program]));
            }
        }
        let plan = LaunchPlan {
            ends_at: options.timeout.map(|limit| Instant::now() + limit),
            restarts_done: 0,
            usual_machine: None,
            directory: working_directory()?,
            daemon: tree.daemon(),
            is_under_slurm: system == Some(System::Slurm),
            map_request,
            launch_method,
            is_outside_job,
            parent,
            grants: allocation.map(|found| found.grants).unwrap_or_default(),
            notices,
            settings,
            this_host,
            options,
        };
        plan.check_restarts().and(Ok(plan))
    }

    /// Whether something goes on after the loss of a host.
    pub fn outlives_hosts(&self) -> bool {
        self.settings.tolerates_faults || self.has_restart_left()
    }

    pub fn is_remote(&self, host: usize) -> bool {
        self.launch_method.way != Startup::Fork
            && !hosts::is_this_host(&self.map_request.names[host], &self.this_host)
    }

    /// Whether `srun` starts its daemon.
    pub fn is_in_step(&self, host: usize) -> bool {
        // Slurm gives each step a virtual network of its own on Slingshot, which ranks outside the step cannot join.
        let needs_steps_network = || self.map_request.names.len() > 1 && hawser_sys::ofi::has_slingshot();
        self.launch_method.way == Startup::Step
            && (self.is_outside_job || self.is_remote(host) || needs_steps_network())
    }

    /// The agent's command that starts a daemon there. Only the daemon's path passes through a remote shell.
    pub fn login(&self, host: usize) -> Result<Vec<OsString>> {
        let (host, daemon) = (&self.map_request.hosts[host], self.daemon.as_os_str().as_bytes());
        let mut words = self.launch_method.agent.clone();
        words.extend(
            host.port
                .iter()
                .filter(|_| self.launch_method.way == Startup::Login)
                .flat_map(|port| ["-p".into(), port.to_string()]),
        );
        let broker = self.grants.brokers.get(&host.name).filter(|_| self.launch_method.name() == "flux");
        words.push(match host.user.as_ref().filter(|_| self.launch_method.way == Startup::Login) {
            Some(user) => format!("{user}@{}", without_user(&host.name)),
            None => broker.map_or(host.name.clone(), u32::to_string),
        });
        let daemon =
            if self.launch_method.has_shell() { shlex::bytes::try_quote(daemon)? } else { daemon.into() };
        Ok(words.into_iter().map(OsString::from).chain([OsString::from_vec(daemon.into_owned())]).collect())
    }

    /// What the job may use of a host. A daemon that came by ssh, or that LSF has not bound, finds other jobs' CPUs
    /// too.
    pub fn granted(&self, host: usize, machine: Machine) -> Machine {
        let cpus = self.grants.cpus.get(&self.map_request.names[host]).into_iter().flatten();
        let places = BTreeSet::from_iter(cpus.filter_map(|cpu| machine.topology.place_of(*cpu)));
        match places.len() as u32 {
            0 => machine,
            count => {
                Machine { topology: machine.topology.only(places.into_iter()), cpus: machine.cpus.min(count) }
            }
        }
    }

    pub fn cannot_start(&self, host: usize) -> String {
        format!("cannot start the daemon on {}", self.map_request.names[host])
    }

    /// The `Launch` message for each host that has ranks.
    pub fn launches(
        &self,
        placements: &[Placement],
        slots: &[u32],
        seed: Secret,
    ) -> impl Iterator<Item = (usize, Launch)> + use<'_> {
        let mut node_of_host = vec![None; self.map_request.names.len()];
        let mut used: Vec<(usize, Vec<RankSpec>)> = Vec::new();
        let mut nodes = Vec::new();
        for (rank, seat) in (0..).zip(placements) {
            let node = *node_of_host[seat.host].get_or_insert_with(|| {
                used.push((seat.host, Vec::new()));
                used.len() - 1
            });
            used[node].1.push(RankSpec { rank, app: seat.app, cpus: seat.cpus.clone() });
            nodes.push(node as u32);
        }
        let nodes = NodeMap::new(&nodes);
        let slots = slots.iter().fold(0, |sum: u32, slots| sum.saturating_add(*slots)).min(MAX_RANKS);
        let universe_size = self.options.universe_size.unwrap_or(slots).max(nodes.ranks());
        used.into_iter().map(move |(host, ranks)| {
            let launch = Launch {
                job_name: format!("hawser_{}_{:.64}", std::process::id(), self.this_host),
                apps: self.options.parts.iter().map(|part| part.app.clone()).collect(),
                ranks,
                nodes: nodes.clone(),
                universe_size,
                host_name: without_user(&self.map_request.names[host]).into(),
                directory: self.directory.clone().into(),
                environment: self.options.environment.clone(),
                readers: self.options.readers,
                merges_output: self.options.output_format.merges,
                parent: self.options.parent.clone(),
                seed,
                slots: None,
                hosts_in_branch: 1,
                has_parent: false,
                lease: (self.outlives_hosts() && self.is_remote(host)).then_some(self.settings.patience),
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
