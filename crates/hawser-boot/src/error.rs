//! What can go wrong before a rank is connected to its peers.

use std::io;
use std::path::PathBuf;

#[derive(Debug, thiserror::Error)]
pub enum BootError {
    #[error("{name}={value:?}{place} is not valid: {reason}")]
    BadSetting { name: &'static str, value: String, place: String, reason: String },
    #[error("cannot read the settings in {file:?}: {reason}")]
    BadFile { file: PathBuf, reason: String },
    #[error(
        "this is one of several tasks ({evidence}) that {launcher} has started with no way to find each other; {advice}"
    )]
    NoProtocol { launcher: &'static str, evidence: String, advice: &'static str },
    #[error(
        "the launcher's socket, PMI_FD={fd}, is not open here: {cause}. A script around the program must leave it \
         open; with srun, --mpi=pmix needs none"
    )]
    ClosedPmi { fd: u32, cause: io::Error },
    #[error("cannot join the job through PMI: {0}")]
    Pmi(io::Error),
    #[error(
        "cannot join the job through PMIx: {0}. Set HAWSER_PMIX to the launcher's libpmix.so, or use srun --mpi=pmi2 \
         or Hawser's mpirun"
    )]
    Pmix(io::Error),
    #[error("cannot reach the launcher that started this rank: {0}")]
    Unreachable(#[from] io::Error),
    #[error("mpirun refused this process: {0}")]
    Refused(String),
    #[error("rank {rank} has published no {key:?}")]
    NoSuchKey { rank: u32, key: String },
    #[error("rank {0} has not started MPI yet")]
    NotStarted(u32),
    #[error("a start-up {what} of {bytes} bytes is over the limit of {limit}")]
    TooLarge { what: &'static str, bytes: usize, limit: usize },
}
