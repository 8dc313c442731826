//! What a rank needs before it has a network: its settings, and its launcher.
//!
//! [`Settings`] come from one table, filled from [`Sources`]: the environment, Open MPI's parameter files and the
//! site's file.
//!
//! [`Launcher`] is a PMI-like client. It gives the rank, the job's size and the [`NodeMap`], and then offers put, get,
//! fence and abort. It has one of four back ends:
//!
//! | launcher | protocol |
//! |---|---|
//! | Hawser's `mpirun` | [`wire`], to the node's daemon |
//! | hydra, `srun --mpi=pmi2` | PMI-1 |
//! | Open MPI's `mpirun`, `srun --mpi=pmix` | PMIx |
//! | none | a singleton: a job of one rank |
//!
//! Start-up is `connect`, `secret`, a `put` of each address, and `commit`. None of those waits for another rank, so
//! that `MPI_Session_init` is local. `MPI_Init` adds a `fence`.
//!
//! [`status`] is the protocol by which ranks and `hawser inspect` ask a running rank what it is doing.

#![forbid(unsafe_code)]

mod error;
mod launchers;
mod node_map;
mod settings;
pub mod status;
mod tree;
pub mod wire;

pub use error::BootError;
pub use launchers::{
    Launcher, MAX_KEY_BYTES, MAX_VALUE_BYTES, Secret, abort_message, begin_abort, crash_message, exit_status,
};
pub use node_map::NodeMap;
pub use settings::{
    Checksums, Device, DeviceChoice, DeviceList, EventSink, Fabric, InitialErrhandler, OnDeadlock, OnMistake,
    Origin, PortRange, REFUSED_PML, SETTINGS, Setting, Settings, Sources, Transports, is_off,
    read_assignments, read_text,
};
pub use tree::tree_of_library;
