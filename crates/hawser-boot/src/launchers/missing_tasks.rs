//! Notices a task that has exited while the ranks wait for it at the first fence.
//!
//! `srun` and hydra would let them wait for ever. So a rank that waits long counts [the tasks on its
//! host](super::siblings).
//! Under `srun` it also asks Slurm which tasks are left, on other hosts through a step of its own. Where neither
//! covers every task, the wait has a limit.

use std::collections::BTreeSet;
use std::io::{ErrorKind, Read};
use std::os::unix::net::{SocketAddr, UnixDatagram, UnixStream};
use std::process::{Command, Stdio};
use std::time::Duration;

use super::siblings::Siblings;

const FIRST_WAIT: Duration = Duration::from_secs(2);
const LONGEST_WAIT: Duration = Duration::from_secs(300);
/// Hosts start their steps this far apart, to spare Slurm's controller.
const TURN: Duration = Duration::from_secs(5);

pub(super) struct MissingTaskCheck {
    /// Only the rank that binds this name does the check for its host.
    claim: SocketAddr,
    siblings: Option<Siblings>,
    step: Option<SlurmStep>,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum MissingTask {
    Rank(u32),
    /// One of this host's. The count of those left must hold still, or the launcher may be starting more.
    Sibling {
        left: usize,
    },
}

struct SlurmStep {
    job: String,
    step: String,
    hosts: String,
    host_count: usize,
    this_host: u32,
    tasks: u32,
    tasks_here: BTreeSet<u32>,
}

fn text(name: &str) -> Option<String> {
    std::env::var(name).ok()
}

fn number(name: &str) -> Option<u32> {
    text(name)?.parse().ok()
}

/// A launcher that has started its daemons through srun leaves the variables of their step.
fn is_srun_task(rank: u32) -> bool {
    number("SLURM_PROCID") == Some(rank)
        && ["MPI_LOCALNRANKS", "OMPI_COMM_WORLD_SIZE", "FLUX_TASK_RANK"].map(text) == [None, None, None]
}

/// Whether a task can exit with neither the launcher nor `check` noticing.
pub(super) fn has_blind_spot(check: Option<&MissingTaskCheck>, rank: u32, is_on_one_host: bool) -> bool {
    // Our daemon sets both.
    let is_hydras = text("MPI_LOCALNRANKS").is_some() && text("OMPI_COMM_WORLD_SIZE").is_none();
    let folders = std::env::var_os("PATH").unwrap_or_default();
    let has = |command| std::env::split_paths(&folders).any(|folder| folder.join(command).is_file());
    let sees_all = |check: &MissingTaskCheck| {
        is_on_one_host && check.siblings.is_some() || check.step.is_some() && has("srun") && has("scontrol")
    };
    (is_hydras || is_srun_task(rank)) && !check.is_some_and(sees_all)
}

impl MissingTaskCheck {
    /// `None` if there is no way to tell.
    pub fn new(rank: u32, tasks: u32, claim: SocketAddr) -> Option<MissingTaskCheck> {
        let is_task = is_srun_task(rank);
        let is_whole_step = number("SLURM_STEP_NUM_TASKS") == Some(tasks) && text("SLURM_HET_SIZE").is_none();
        let step = (is_task && is_whole_step).then(|| SlurmStep::new(tasks)).flatten();
        let siblings = Siblings::of_rank(is_task && (is_whole_step || text("SLURM_HET_SIZE").is_some()));
        (tasks > 1 && (step.is_some() || siblings.is_some())).then_some(MissingTaskCheck {
            claim,
            siblings,
            step,
        })
    }

    /// Returns a task that has exited, or `None` once the other end of `waiting` is closed.
    pub fn find_missing(&self, mut waiting: &UnixStream) -> Option<MissingTask> {
        let mut pause = |time| {
            waiting.set_read_timeout(Some(time)).ok()?;
            waiting.read(&mut [0]).err().filter(|error| error.kind() == ErrorKind::WouldBlock).map(drop)
        };
        pause(FIRST_WAIT)?;
        let _claim = UnixDatagram::bind_addr(&self.claim).ok()?;
        let (mut waited, mut wait, mut suspect) = (FIRST_WAIT, FIRST_WAIT, None);
        loop {
            let listed = self.step.as_ref().and_then(|step| step.missing(waited)).map(MissingTask::Rank);
            let missing =
                listed.or_else(|| Some(MissingTask::Sibling { left: self.siblings.as_ref()?.shortfall()? }));
            // A host may be late to start its tasks, so the verdict takes two calls.
            if missing.is_some() && missing == suspect {
                return pause(Duration::from_millis(1)).and(missing);
            }
            suspect = missing;
            wait = if suspect.is_some() { FIRST_WAIT } else { LONGEST_WAIT.min(2 * wait) };
            pause(wait)?;
            waited += wait;
        }
    }
}

impl SlurmStep {
    fn new(tasks: u32) -> Option<SlurmStep> {
        Some(SlurmStep {
            job: text("SLURM_JOB_ID")?,
            step: format!("{}.{}", text("SLURM_JOB_ID")?, text("SLURM_STEP_ID")?),
            hosts: text("SLURM_STEP_NODELIST")?,
            host_count: number("SLURM_STEP_NUM_NODES")? as usize,
            this_host: number("SLURM_NODEID")?,
            tasks,
            tasks_here: text("SLURM_GTIDS")?
                .split(',')
                .map(|task| task.parse().ok())
                .collect::<Option<_>>()?,
        })
    }

    fn missing(&self, waited: Duration) -> Option<u32> {
        let is_our_turn = self.host_count > 1 && waited >= TURN * (self.this_host + 1);
        self.missing_here().or_else(|| is_our_turn.then(|| self.missing_anywhere())?)
    }

    fn missing_here(&self) -> Option<u32> {
        let listing = output(Command::new("scontrol").args(["listpids", &self.step]))?;
        let living = BTreeSet::from_iter(listing.lines().filter_map(task_in));
        self.tasks_here.difference(&living).next().copied().filter(|_| !living.is_empty())
    }

    fn missing_anywhere(&self) -> Option<u32> {
        let mut srun = Command::new("srun");
        srun.args(["--jobid", &self.job, "--nodelist", &self.hosts, "--nodes", &self.host_count.to_string()]);
        srun.args([
            "--ntasks-per-node=1",
            "--mpi=none",
            "--label",
            "--immediate=10",
            "--time=1",
            "--chdir=/",
        ]);
        srun.args(["--job-name=hawser-roll-call", "sh", "-c", "scontrol listpids $0 2>&1; true", &self.step]);
        missing_in(&output(&mut srun)?, self.host_count, self.tasks)
    }
}

/// Runs a Slurm command in a clean environment, so that it does not inherit our step's shape.
fn output(command: &mut Command) -> Option<String> {
    let kept = ["PATH", "LD_LIBRARY_PATH", "SLURM_CONF", "SLURM_CONF_SERVER"];
    command.env_clear().envs(kept.iter().filter_map(|name| Some((name, std::env::var_os(name)?))));
    // The program may collect the exit status itself, so only the output counts.
    command.env("SLURM_OVERLAP", "1").stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::null());
    let mut child = command.spawn().ok()?;
    let text = std::io::read_to_string(child.stdout.take()?).ok();
    _ = child.wait();
    text
}

/// From a row of `PID JOBID STEPID LOCALID GLOBALID`.
fn task_in(row: &str) -> Option<u32> {
    let words = Vec::from_iter(row.split_whitespace());
    let [pid, _, _, _, task] = words[..] else { return None };
    pid.parse::<u32>().ok().and(task.parse().ok())
}

/// Every host must have listed a task, or have said that the step is over there.
fn missing_in(listing: &str, hosts: usize, tasks: u32) -> Option<u32> {
    let rows = listing.lines().filter_map(|line| line.split_once(':'));
    let is_answer = |(_, row): &(&str, &str)| task_in(row).is_some() || row.contains("does not exist on");
    let answered = BTreeSet::from_iter(rows.clone().filter(is_answer).map(|(host, _)| host));
    let living = BTreeSet::from_iter(rows.filter_map(|(_, row)| task_in(row)));
    (0..tasks).find(|task| !living.contains(task)).filter(|_| answered.len() == hosts && !living.is_empty())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_task_is_absent_only_if_every_host_has_answered() {
        let first = "0: PID JOBID STEPID LOCALID GLOBALID\n0: 116 1 0 0 0\n0: 147 1 0 - -\n";
        let with = |second: &str| missing_in(&format!("{first}{second}"), 2, 2);
        assert_eq!(with("1: StepId=1.0 does not exist on node (null).\n"), Some(1));
        assert_eq!(with("1: 99 1 0 0 1\n"), None);
        assert_eq!([with(""), with("1: 98 1 0 - -\n"), with("1: sh: scontrol: not found\n")], [None; 3]);
    }
}
