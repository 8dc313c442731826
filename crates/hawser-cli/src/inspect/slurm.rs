//! Inspects a batch job from a host that has no rank of it, by running `hawser inspect` in a step of that job.

use std::process::{Command, Stdio};

use anyhow::{Context, Result, bail};

/// A job's ranks need not be on its first hosts, but mostly are.
const MOST_HOSTS: usize = 8;

/// Our own variables may be those of another job.
fn slurm(program: &str) -> Command {
    let mut command = Command::new(program);
    let is_a_jobs = |name: &String| name.starts_with("SLURM_") && !name.starts_with("SLURM_CONF");
    let names = std::env::vars_os().filter_map(|(name, _)| name.into_string().ok());
    names.filter(is_a_jobs).for_each(|name| _ = command.env_remove(name));
    command.stdin(Stdio::null());
    command
}

fn answer(program: &str, arguments: &[&str]) -> Option<String> {
    let output = slurm(program).args(arguments).output().ok().filter(|output| output.status.success())?;
    Some(String::from_utf8_lossy(&output.stdout).trim().to_owned()).filter(|text| !text.is_empty())
}

/// What `hawser inspect` prints there. `None` unless Slurm runs a job of that number.
pub fn inspect(job: &str, as_json: bool) -> Result<Option<Vec<u8>>> {
    let is_number = job.bytes().all(|byte| byte.is_ascii_digit());
    let list = is_number.then(|| answer("squeue", &["-h", "-t", "R", "-j", job, "-o", "%N"])).flatten();
    // An array's number stands for all of its tasks, of which the last has that number as its own.
    let Some(hosts) = list.and_then(|list| answer("scontrol", &["show", "hostnames", list.lines().last()?]))
    else {
        return Ok(None);
    };
    let mut complaint = String::new();
    for host in hosts.lines().take(MOST_HOSTS) {
        let mut srun = slurm("srun");
        srun.args([
            "--jobid",
            job,
            "--overlap",
            "--immediate=20",
            "--mpi=none",
            "--chdir=/",
            "-N1",
            "-n1",
            "-w",
            host,
        ]);
        srun.arg(std::env::current_exe()?)
            .args(["inspect", "--local", job])
            .args(as_json.then_some("--json"));
        let output = srun.output().context("cannot run srun")?;
        if output.status.success() {
            return Ok(Some(output.stdout));
        }
        let said = String::from_utf8_lossy(&output.stderr);
        let said =
            Vec::from_iter(said.lines().filter(|line| !line.contains("Exited with exit code"))).join("\n");
        complaint = format!("on {host}: {}", said.trim_start_matches("hawser: "));
        if !said.contains(super::NO_JOB) {
            break;
        }
    }
    bail!("cannot inspect batch job {job}; {complaint}")
}
