//! The variables that describe a Slurm step. The step that starts the daemons has one task on each host, which
//! is not the job's shape: ranks get these as `mpirun` had them.

use std::ffi::OsStr;

use crate::control::is_among;

/// `srun` would take these for the shape of our step.
const WITHHELD: [&str; 22] = [
    "SLURM_CPUS_PER_TASK*",
    "SRUN_CPUS_PER_TASK*",
    "SLURM_TRES_PER_TASK*",
    "SLURM_TRES_BIND",
    "SLURM_GPUS",
    "SLURM_GPUS_PER_TASK",
    "SLURM_GPUS_PER_SOCKET",
    "SLURM_GPU_BIND",
    "SLURM_CPUS_PER_GPU",
    "SLURM_THREADS_PER_CORE",
    "SLURM_PLANESIZE",
    "SLURM_ARBITRARY_NODELIST",
    "SLURM_NTASKS*",
    "SLURM_NPROCS*",
    "SLURM_CPU_BIND*",
    "SLURM_MEM_BIND*",
    "SLURM_DIST*",
    "SLURM_EXACT*",
    "SLURM_HINT*",
    "SLURM_HOSTFILE*",
    "SLURM_LABELIO*",
    "SLURM_TASKS_PER_NODE*",
];

/// `srun` may see these, but it or we overwrite them.
const OVERWRITTEN: [&str; 11] = [
    "SLURM_NNODES*",
    "SLURM_JOB_NUM_NODES*",
    "SLURM_NODELIST*",
    "SLURM_OVERLAP",
    "SLURM_EXTERNAL_LAUNCHER",
    "SLURM_MPI_TYPE*",
    "SLURM_EXPORT_ENV*",
    "SLURM_KILL_BAD_EXIT*",
    "SLURM_STEP_NUM_*",
    "SLURM_STEP_NODELIST*",
    "SLURM_STEP_TASKS_PER_NODE*",
];

pub fn is_withheld(name: &OsStr) -> bool {
    is_among(name, &WITHHELD)
}

pub fn is_restored(name: &OsStr) -> bool {
    is_withheld(name) || is_among(name, &OVERWRITTEN)
}
