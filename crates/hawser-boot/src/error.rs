//! What can go wrong before a rank is connected to its peers.

use std::io;

#[derive(Debug, thiserror::Error)]
pub enum BootError {
    #[error("{name}={value:?} is not valid: {reason}")]
    BadSetting { name: &'static str, value: String, reason: String },
    #[error(
        "this is one of {tasks} tasks started by {launcher}, which Hawser cannot join yet; \
         start the job with Hawser's mpirun"
    )]
    ForeignLauncher { launcher: &'static str, tasks: u32 },
    #[error("cannot reach the mpirun that started this rank: {0}")]
    Unreachable(#[from] io::Error),
    #[error("mpirun refused this process: {0}")]
    Refused(String),
    #[error("rank {rank} has published no {key:?}")]
    NoSuchKey { rank: u32, key: String },
    #[error("a start-up {what} of {bytes} bytes is over the limit of {limit}")]
    TooLarge { what: &'static str, bytes: usize, limit: usize },
}
