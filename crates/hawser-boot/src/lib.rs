//! Settings, and a rank's wire-up through its launcher.
//!
//! A rank asks its [`Launcher`] for its place in the job, and then only for put, get, fence and abort.
//! [`wire`] is the protocol that it speaks to our own node daemon.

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
    Device, DeviceChoice, DeviceList, Fabric, InitialErrhandler, OnDeadlock, Origin, PortRange, REFUSED_PML,
    SETTINGS, Setting, Settings, Sources, Transports, is_off, read_assignments, read_text,
};
pub use tree::tree_of_library;
