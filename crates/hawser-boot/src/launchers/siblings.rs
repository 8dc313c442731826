//! Counts the launcher's tasks on this host, to notice one that has exited while the others wait for it.
//!
//! Hydra's proxy and Slurm's `slurmstepd` are the parents of their tasks. This needs none of their commands.

use hawser_sys::process::{children, id_in_proc, lineage};

pub(super) struct Siblings {
    parent: u32,
    started: usize,
}

impl Siblings {
    /// `None` under any other launcher, or where it is out of sight, as from a container's own PID namespace.
    pub fn of_rank(is_srun_task: bool) -> Option<Siblings> {
        let text = |name| std::env::var(name).ok();
        let (name, started) = match is_srun_task {
            true => ("slurmstepd", text("SLURM_GTIDS")?.split(',').count()),
            false => ("hydra_pmi_proxy", text("MPI_LOCALNRANKS")?.parse().ok()?),
        };
        let parent = lineage(id_in_proc()).find(|process| process.name == name)?.id;
        Some(Siblings { parent, started })
    }

    /// How many are left, if that is not all.
    pub fn shortfall(&self) -> Option<usize> {
        Some(children(self.parent).len()).filter(|left| (1..self.started).contains(left))
    }
}
