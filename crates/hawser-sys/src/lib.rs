//! Safe wrappers around the operating system and the libraries that Hawser loads.

pub mod biased_lock;
pub mod interfaces;
pub mod process;
pub mod random;
pub mod shared_memory;
pub mod signals;
pub mod spawn;
pub mod thread;
pub mod verbs;
