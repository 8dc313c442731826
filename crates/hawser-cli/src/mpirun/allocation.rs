//! The hosts and slots that a batch system has given to the job that `mpirun` runs in.

use std::collections::HashMap;
use std::path::Path;

use anyhow::{Context, Result, ensure};

use super::flux;
use super::hosts::{self, Host};
use super::launch_method::allows;
use super::placement::TaskShape;
use crate::topology::parse_list;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum System {
    Slurm,
    Pbs,
    Lsf,
    GridEngine,
    LoadLeveler,
    Cobalt,
    Flux,
}

/// Each with Open MPI's name for it, and a variable that names a file of its hosts.
const HOST_FILES: [(System, &str, &str); 5] = [
    (System::Pbs, "tm", "PBS_NODEFILE"),
    (System::Lsf, "lsf", "LSB_DJOB_HOSTFILE"),
    (System::GridEngine, "gridengine", "PE_HOSTFILE"),
    (System::LoadLeveler, "loadleveler", "LOADL_HOSTFILE"),
    (System::Cobalt, "cobalt", "COBALT_NODEFILE"),
];

pub struct Allocation {
    pub system: System,
    pub hosts: Vec<Host>,
    pub task: Option<TaskShape>,
    pub grants: Grants,
}

/// What else a batch system says of its hosts, by their names.
#[derive(Default)]
pub struct Grants {
    /// The kernel's numbers for the job's CPUs.
    pub cpus: HashMap<String, Vec<u32>>,
    /// The rank by which Flux knows it.
    pub brokers: HashMap<String, u32>,
}

impl Allocation {
    /// `wanted` is Open MPI's list of the batch systems to heed.
    pub fn find(
        variable: &impl Fn(&str) -> Option<String>,
        wanted: Option<&str>,
    ) -> Result<Option<Allocation>> {
        let variable = |name: &str| variable(name).filter(|value| !value.trim().is_empty());
        // Flux often runs inside another batch system's job, so it is tried first.
        if allows(wanted, "flux")
            && flux::is_around(&variable)
            && let Some(found) = flux::brokers()
        {
            let brokers = found.iter().rev().map(|(rank, host)| (host.name.clone(), *rank)).collect();
            let hosts = hosts::merge(found.into_iter().map(|(_, host)| host).collect());
            let grants = Grants { brokers, ..Grants::default() };
            return Ok(Some(Allocation { system: System::Flux, hosts, task: None, grants }));
        }
        let nodes =
            variable("SLURM_JOB_ID").and(variable("SLURM_JOB_NODELIST").or(variable("SLURM_NODELIST")));
        if let Some(list) = nodes.filter(|_| allows(wanted, "slurm")) {
            return slurms(&list, &variable).context("Slurm's allocation").map(Some);
        }
        let mut files = HOST_FILES.into_iter().filter(|(_, name, _)| allows(wanted, name));
        let file = files.find_map(|(system, _, name)| Some((system, variable(name)?)));
        let pairs = variable("LSB_MCPU_HOSTS").filter(|_| allows(wanted, "lsf"));
        let mut mentions = Vec::new();
        let system = match (file, pairs) {
            // LSF's file is only on the job's first host.
            (Some((system, file)), pairs)
                if system != System::Lsf || pairs.is_none() || Path::new(&file).exists() =>
            {
                hosts::read_file(file.as_ref(), &mut mentions)
                    .with_context(|| format!("the batch system's host file {file:?}"))?;
                system
            }
            (_, Some(pairs)) => {
                let words = Vec::from_iter(pairs.split_whitespace());
                let list = words.chunks(2).map(|pair| pair.join(":")).collect::<Vec<_>>().join(",");
                mentions = hosts::parse_list(&list).context("LSB_MCPU_HOSTS")?;
                System::Lsf
            }
            _ => return Ok(None),
        };
        mentions.iter_mut().for_each(|host| _ = host.slots.get_or_insert(1));
        let mut found =
            Allocation { system, hosts: hosts::merge(mentions), task: None, grants: Grants::default() };
        // This file too is only on the first host. It is empty for a job that asks for no affinity.
        let affinity = variable("LSB_AFFINITY_HOSTFILE").filter(|_| system == System::Lsf);
        if let Some(text) = affinity.and_then(|file| hawser_boot::read_text(file.as_ref()).ok()) {
            found.take_affinity(&text);
        }
        Ok(Some(found))
    }

    /// From a line for each of LSF's tasks: its host, its CPUs, and perhaps its memory's nodes and policy.
    fn take_affinity(&mut self, text: &str) {
        let mut tasks = HashMap::<String, Vec<Vec<u32>>>::new();
        for mut words in text.lines().map(str::split_whitespace) {
            if let Some((host, cpus)) = words.next().zip(words.next().and_then(parse_list)) {
                tasks.entry(host.to_lowercase()).or_default().push(cpus);
            }
        }
        for host in &mut self.hosts {
            if let Some(tasks) = tasks.get(&host.name.to_lowercase()) {
                host.slots = Some(tasks.len() as u32);
                self.grants.cpus.insert(host.name.clone(), tasks.concat());
            }
        }
    }

    /// The slots that `busy` processes leave free. Those of a Slurm step are where it says, and others fill the hosts
    /// in turn.
    pub fn left_by(&self, mut busy: u32, variable: &impl Fn(&str) -> Option<String>) -> Vec<Host> {
        let mut hosts = self.hosts.clone();
        let by_host = |names, counts| {
            let names = hosts::parse_list(&variable(names)?).ok()?.into_iter().map(|host| host.name);
            Some(HashMap::<_, _>::from_iter(names.zip(counts_per_node(&variable(counts)?)?)))
        };
        // In a step, the job's own tasks per node are hidden.
        if self.system == System::Slurm
            && let Some(tasks) = by_host("SLURM_STEP_NODELIST", "SLURM_STEP_TASKS_PER_NODE")
            && let Some(cpus) = by_host("SLURM_JOB_NODELIST", "SLURM_JOB_CPUS_PER_NODE")
        {
            for host in &mut hosts {
                let slots =
                    cpus.get(&host.name).map_or(0, |cpus| cpus / self.task.map_or(1, |task| task.cpus));
                let taken = tasks.get(&host.name).map_or(0, |tasks| busy.min(*tasks));
                (host.slots, busy) = (Some(slots.saturating_sub(taken)), busy - taken);
            }
        }
        for slots in hosts.iter_mut().filter_map(|host| host.slots.as_mut()) {
            (busy, *slots) = (busy.saturating_sub(*slots), slots.saturating_sub(busy));
        }
        hosts
    }

    /// Moves this host to the front, so that in a farm with an `mpirun` on each host, each stays on its own.
    pub fn put_first(&mut self, this_host: &str) {
        if let Some(at) = self.hosts.iter().position(|host| hosts::is_this_host(&host.name, this_host)) {
            self.hosts[..=at].rotate_right(1);
        }
    }
}

fn slurms(list: &str, variable: &impl Fn(&str) -> Option<String>) -> Result<Allocation> {
    let mut hosts = hosts::parse_list(list)?;
    // Within a step, the first of these covers only that step's nodes.
    let counts = ["SLURM_TASKS_PER_NODE", "SLURM_JOB_CPUS_PER_NODE"].into_iter().filter_map(variable);
    let counts = counts
        .map(|text| counts_per_node(&text).with_context(|| format!("{text:?} is not a list of counts")));
    let counts = counts.collect::<Result<Vec<_>>>()?;
    let fitting = counts.iter().find(|counts| counts.len() == hosts.len());
    ensure!(
        fitting.is_some() || counts.is_empty(),
        "its tasks per node do not match its {} nodes",
        hosts.len()
    );
    hosts.iter_mut().zip(fitting.into_iter().flatten()).for_each(|(host, slots)| host.slots = Some(*slots));
    let number = |name| variable(name).and_then(|text| text.parse().ok()).filter(|number| *number > 0);
    let hint = variable("SLURM_HINT")
        .filter(|hint| hint.contains("nomultithread") || hint.contains("compute_bound"));
    let threads_per_core = number("SLURM_THREADS_PER_CORE").or(hint.map(|_| 1));
    let task = number("SLURM_CPUS_PER_TASK").map(|cpus| TaskShape { cpus, threads_per_core });
    Ok(Allocation { system: System::Slurm, hosts, task, grants: Grants::default() })
}

/// Spells out `4(x2),1`.
fn counts_per_node(text: &str) -> Option<Vec<u32>> {
    let run = |item: &str| {
        let (count, times) = item.trim().trim_end_matches(')').split_once("(x").unwrap_or((item.trim(), "1"));
        Some(std::iter::repeat_n(count.parse::<u32>().ok()?, times.parse().ok()?))
    };
    let runs: Vec<_> = text.split(',').map(run).collect::<Option<_>>()?;
    Some(runs.into_iter().flatten().take(super::placement::MAX_RANKS as usize + 1).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn found(variables: &[(&str, &str)]) -> Result<String> {
        let lookup = |name: &str| {
            variables.iter().find(|(known, _)| *known == name).map(|(_, value)| value.to_string())
        };
        let hosts = Allocation::find(&lookup, None)?.map_or(Vec::new(), |allocation| allocation.hosts);
        Ok(hosts.iter().map(|host| format!("{}:{} ", host.name, host.slots.unwrap())).collect())
    }

    #[test]
    fn slurms_tasks_are_the_slots_unless_they_are_a_smaller_steps() {
        let job = [
            ("SLURM_JOB_ID", "7"),
            ("SLURM_JOB_NODELIST", "n[08-09],gpu1"),
            ("SLURM_JOB_CPUS_PER_NODE", "8(x3)"),
        ];
        let with_tasks = |tasks| found(&[&job[..], &[("SLURM_TASKS_PER_NODE", tasks)]].concat());
        assert_eq!(with_tasks("4(x2),1").unwrap(), "n08:4 n09:4 gpu1:1 ");
        assert_eq!(with_tasks("1").unwrap(), "n08:8 n09:8 gpu1:8 ");
        assert!(format!("{:#}", with_tasks("4(x").unwrap_err()).contains("not a list of counts"));
        assert_eq!(found(&job[1..]).unwrap(), "");
    }

    #[test]
    fn without_multithreading_a_tasks_cpus_are_cores() {
        for (name, value, cores) in [
            ("SLURM_HINT", "nomultithread", 4),
            ("SLURM_THREADS_PER_CORE", "1", 4),
            ("SLURM_HINT", "multithread", 2),
        ] {
            let variables = [("SLURM_CPUS_PER_TASK", "4"), (name, value)];
            let lookup = |asked: &str| {
                variables.iter().find(|(known, _)| *known == asked).map(|(_, value)| value.to_string())
            };
            assert_eq!(slurms("a", &lookup).unwrap().task.unwrap().units(2), cores, "{name}={value}");
        }
    }

    #[test]
    fn pbs_and_lsf_give_a_slot_for_each_mention() {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, "a\nb\na\n").unwrap();
        for name in ["PBS_NODEFILE", "LSB_DJOB_HOSTFILE"] {
            assert_eq!(found(&[(name, file.path().to_str().unwrap())]).unwrap(), "a:2 b:1 ");
        }
        assert_eq!(found(&[("LSB_MCPU_HOSTS", "a 2 b 1 ")]).unwrap(), "a:2 b:1 ");
    }

    #[test]
    fn grid_engine_gives_a_count_for_each_host_and_queue() {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, "a 2 all.q@a UNDEFINED\nb 1 all.q@b 0,0:0,1\na 3 long.q@a <NULL>\n").unwrap();
        assert_eq!(found(&[("PE_HOSTFILE", file.path().to_str().unwrap())]).unwrap(), "a:5 b:1 ");
    }
}
