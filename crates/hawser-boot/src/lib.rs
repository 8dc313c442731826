//! Settings, and a rank's wire-up through its launcher.
//!
//! A rank asks its [`Launcher`] for its place in the job, and then only for put, get, fence and abort.
//! [`wire`] is the protocol that it speaks to our own node daemon.

#![forbid(unsafe_code)]

mod alone;
mod devices;
mod error;
mod launcher;
mod native;
mod settings;
pub mod wire;

pub use devices::{Device, DeviceChoice, DeviceList};
pub use error::BootError;
pub use launcher::{Launcher, MAX_KEY_BYTES, MAX_VALUE_BYTES, abort_message, exit_status};
pub use settings::{SETTINGS, Setting, Settings, Transports};
