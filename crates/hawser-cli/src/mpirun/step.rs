//! Starting the daemons inside a Slurm allocation: a step with one task on each host, which calls back.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io::Write;
use std::os::unix::process::CommandExt;
use std::process::Command;

use anyhow::Result;
use rustix::process::Rlimit;

use super::agent::Agent;
use super::gres;
use super::plan::LaunchPlan;
use super::slurm_signals::{self, SignalListener};
use crate::contact_info::ContactInfo;
use crate::control_link::ControlListener;
use crate::step_variables::is_withheld;
use crate::tunnel::AgentCommand;

/// One step, unless the hosts differ in their GPUs.
pub fn start(
    plan: &LaunchPlan,
    hosts: &[usize],
    listener: &ControlListener,
    open_files: Rlimit,
) -> Result<Vec<Agent>> {
    let (gres, mut groups) = (gres::by_host(), BTreeMap::<_, Vec<usize>>::new());
    hosts
        .iter()
        .for_each(|&host| groups.entry(gres.get(&plan.map_request.names[host])).or_default().push(host));
    groups.into_iter().map(|(gres, hosts)| start_one(plan, &hosts, gres, listener, open_files)).collect()
}

fn start_one(
    plan: &LaunchPlan,
    hosts: &[usize],
    gres: Option<&String>,
    listener: &ControlListener,
    open_files: Rlimit,
) -> Result<Agent> {
    let hosts = Vec::from_iter(hosts.iter().map(|&host| (host, plan.map_request.names[host].clone())));
    let names = Vec::from_iter(hosts.iter().map(|(_, name)| name.as_str()));
    let gres = gres.map_or(Vec::new(), |gres| gres::options(gres, hosts.len()));
    let command = srun(plan, &names, gres, "call", open_files);
    let (srun, mut talk) = Agent::start(command, "srun".into())?;
    // An srun that does not read this has failed, and will say why.
    let words = ContactInfo::new(listener, hosts).to_bytes();
    std::thread::Builder::new().spawn(move || _ = talk.write_all(&words))?;
    Ok(srun)
}

/// The step that hears Slurm's signals for this host. It leaves the GPUs to the job's other steps.
pub fn listen(plan: &LaunchPlan, open_files: Rlimit) -> Result<SignalListener> {
    let options = ["--gres=none", "--job-name=hawser-signals"].map(String::from);
    SignalListener::start(srun(plan, &[&plan.this_host], options.into(), slurm_signals::ROLE, open_files))
}

/// A task on each of `hosts` runs `hawserd` with the argument `role`.
fn srun(plan: &LaunchPlan, hosts: &[&str], options: Vec<String>, role: &str, open_files: Rlimit) -> Command {
    let shape = [
        format!("--nodes={}", hosts.len()),
        format!("--ntasks={}", hosts.len()),
        format!("--nodelist={}", hosts.join(",")),
    ];
    let fixed = [
        "--ntasks-per-node=1",
        "--mpi=none",
        "--cpu-bind=none",
        "--export=ALL",
        "--input=all",
        "--output=all",
    ];
    let on_loss: &[&str] =
        if plan.outlives_hosts() { &["--no-kill", "--kill-on-bad-exit=0"] } else { &["--kill-on-bad-exit"] };
    let fixed = fixed.iter().chain(on_loss).copied();
    let words =
        plan.launch_method.agent.iter().cloned().chain(fixed.map(String::from)).chain(shape).chain(options);
    let words = words.map(OsString::from);
    let words = words.chain([plan.daemon.clone().into(), role.into()]).collect();
    // The forwarder outlives this process.
    let order = AgentCommand { words, is_agent: role != slurm_signals::ROLE };
    let mut command = order.command(open_files);
    std::env::vars_os()
        .filter(|(name, _)| is_withheld(name))
        .for_each(|(name, _)| _ = command.env_remove(name));
    // As variables, since older versions lack the flags. From 23.11, the second gives the step all that the job has.
    command.env("SLURM_OVERLAP", "1").env("SLURM_EXTERNAL_LAUNCHER", "1");
    // Ctrl-C is ours to pass on.
    command.process_group(0);
    command
}
