//! Recognises launchers that offer neither PMI-1 nor PMIx by their variables, so that their tasks fail and do not run
//! as singletons.

use crate::BootError;

struct Signature {
    launcher: &'static str,
    /// The variables that count the tasks, or those on this host.
    sizes: &'static [&'static str],
    /// Those that number this task from 0, for a launcher that does not always give a count.
    ranks: &'static [&'static str],
    advice: &'static str,
}

const USE_OURS: &str = "use Hawser's mpirun";

/// Inner launchers come first, since an outer one's variables are inherited.
const SIGNATURES: [Signature; 11] = [
    Signature {
        launcher: "MVAPICH's mpirun_rsh",
        sizes: &["MV2_COMM_WORLD_SIZE", "MVP_COMM_WORLD_SIZE", "MPIRUN_NPROCS"],
        ranks: &[],
        advice: "use hydra, or Hawser's mpirun",
    },
    Signature {
        launcher: "PALS",
        sizes: &["PALS_LOCAL_SIZE"],
        ranks: &["PALS_RANKID", "PALS_NODEID"],
        advice: "have it offer PMIx, or use Hawser's mpirun",
    },
    Signature { launcher: "ALPS", sizes: &[], ranks: &["ALPS_APP_PE"], advice: USE_OURS },
    Signature {
        launcher: "Flux",
        sizes: &["FLUX_JOB_SIZE"],
        ranks: &["FLUX_TASK_RANK"],
        advice: "use flux run -o pmi=simple, or Hawser's mpirun",
    },
    Signature { launcher: "jsrun", sizes: &["JSM_NAMESPACE_SIZE"], ranks: &[], advice: USE_OURS },
    Signature { launcher: "POE", sizes: &[], ranks: &["MP_CHILD"], advice: USE_OURS },
    Signature { launcher: "Platform MPI's mpirun", sizes: &[], ranks: &["MPI_RANKID"], advice: USE_OURS },
    Signature {
        launcher: "Open MPI's mpirun",
        sizes: &["OMPI_COMM_WORLD_SIZE"],
        ranks: &[],
        advice: "let its PMIX_ variables reach the program, or use Hawser's mpirun",
    },
    Signature {
        launcher: "hydra",
        sizes: &["MPI_LOCALNRANKS"],
        ranks: &[],
        advice: "let PMI_FD reach the program and leave out -pmi-port, or use Hawser's mpirun",
    },
    Signature {
        launcher: "a PMI launcher",
        sizes: &["PMI_SIZE"],
        ranks: &["PMI_RANK", "PMI_ID", "PMIX_RANK"],
        advice: "use srun --mpi=pmi2, hydra without -pmi-port, or Hawser's mpirun",
    },
    Signature {
        launcher: "srun",
        sizes: &["SLURM_STEP_NUM_TASKS"],
        ranks: &[],
        advice: "use srun --mpi=pmix or srun --mpi=pmi2, or set SLURM_MPI_TYPE",
    },
];

pub(super) fn refuse_task_of_many(variable: impl Fn(&str) -> Option<String>) -> Result<(), BootError> {
    let above = |names: &[&str], most: u32| {
        names.iter().find_map(|name| {
            let number = variable(name)?.trim().parse::<u32>().ok().filter(|number| *number > most)?;
            Some(format!("{name}={number}"))
        })
    };
    for Signature { launcher, sizes, ranks, advice } in SIGNATURES {
        if let Some(evidence) = above(sizes, 1).or_else(|| above(ranks, 0)) {
            return Err(BootError::NoProtocol { launcher, evidence, advice });
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_task_of_several_is_refused() {
        let with =
            |name: &str, value: &str| refuse_task_of_many(|asked| (asked == name).then(|| value.into()));
        assert!(with("SLURM_STEP_NUM_TASKS", "4").unwrap_err().to_string().contains("use srun --mpi=pmix"));
        assert!(with("SLURM_STEP_NUM_TASKS", "1").is_ok());
        assert!(with("ALPS_APP_PE", "1").is_err() && with("ALPS_APP_PE", "0").is_ok());
        // A batch script has this, but is no step.
        assert!(with("SLURM_NTASKS", "4").is_ok());
    }
}
