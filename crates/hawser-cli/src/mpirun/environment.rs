//! Which of `mpirun`'s variables reach the ranks of other hosts.

use std::ffi::{OsStr, OsString};

use hawser_boot::wire::{PARENT_VARIABLE, SLOTS_VARIABLE};

use super::options::{Options, Variables};
use crate::control::{Edit, is_among};
use crate::step_variables;

/// These need no `-x`.
const ALWAYS: [&str; 4] = ["HAWSER_*", "OMPI_MCA_*", "UCX_*", "FI_*"];
/// These describe the host, the login or the task that runs `mpirun`.
const NEVER: [&str; 20] = [
    "HOST",
    "HOSTNAME",
    "DISPLAY",
    "SSH_*",
    "XDG_SESSION_*",
    "XDG_RUNTIME_DIR",
    "KRB5CCNAME",
    "SLURMD_NODENAME",
    "SLURM_NODEID",
    "SLURM_TOPOLOGY_ADDR",
    "PBS_NODENUM",
    "PBS_VNODENUM",
    "PBS_TASKNUM",
    "PBS_MOMPORT",
    "SGE_JOB_SPOOL_DIR",
    "LSF_PM_TASKID",
    "SLURM_CPUS_ON_NODE",
    "SLURM_GPUS_ON_NODE",
    PARENT_VARIABLE,
    SLOTS_VARIABLE,
];
/// A batch system sets these on each host.
const PER_HOST: [&str; 8] = [
    "CUDA_VISIBLE_DEVICES",
    "ROCR_VISIBLE_DEVICES",
    "HIP_VISIBLE_DEVICES",
    "GPU_DEVICE_ORDINAL",
    "ZE_AFFINITY_MASK",
    "FLUX_URI",
    "TMPDIR",
    "TMP",
];

/// Slingshot's network and services for the job. A host's own count, since the batch system makes them for each.
const UNLESS_SET_THERE: [&str; 1] = ["SLINGSHOT_*"];

/// Where the daemons get their own environment from.
#[derive(Clone, Copy, PartialEq)]
pub enum Daemons {
    LogIn,
    InAllocation,
    /// `srun` gives them all of ours.
    InStep,
}

/// Puts what is forwarded before what the options set. `by_default` is whether all is, unless the options say.
pub fn forward(options: &mut Options, variables: &Variables, by_default: bool, daemons: Daemons) {
    let in_step = daemons == Daemons::InStep;
    let pick = |keep: &dyn Fn(&OsStr) -> bool| {
        let kept = variables.iter().filter(|(name, _)| keep(name));
        Vec::<(OsString, OsString)>::from_iter(kept.map(|(name, value)| (name.clone(), value.clone())))
    };
    let is_per_host = |name: &OsStr| daemons == Daemons::InAllocation && is_among(name, &PER_HOST);
    // What the options set is not forwarded, so that it counts wherever the rest is put.
    let is_left = |name: &OsStr| {
        !in_step
            && !is_among(name, &NEVER)
            && !is_among(name, &UNLESS_SET_THERE)
            && options.environment.iter().all(|(given, _)| given != name)
    };
    let (rest, defaults) =
        (pick(&|name| is_left(name) && !is_per_host(name)), pick(&|name| is_left(name) && is_per_host(name)));
    let for_all = options.exports_all.unwrap_or(by_default);
    let is_uniform = options.parts.iter().all(|part| part.exports_all.unwrap_or(for_all));
    for part in &mut options.parts {
        let app = &mut part.app;
        app.edits.splice(..0, options.edits.iter().cloned());
        let fallbacks = pick(&|name| is_among(name, &UNLESS_SET_THERE));
        app.edits.splice(..0, fallbacks.into_iter().map(|(name, value)| Edit::Default(name, value)));
        if part.exports_all.unwrap_or(for_all) {
            let defaults =
                defaults.iter().filter(|(name, _)| app.environment.iter().all(|(given, _)| given != name));
            app.edits.splice(..0, defaults.map(|(name, value)| Edit::Default(name.clone(), value.clone())));
            app.environment.splice(..0, rest.iter().filter(|_| !is_uniform).cloned());
        }
    }
    let always = pick(&|name| is_among(name, &ALWAYS) || in_step && step_variables::is_restored(name));
    options.environment.splice(..0, always.into_iter().chain(rest.into_iter().filter(|_| is_uniform)));
}
