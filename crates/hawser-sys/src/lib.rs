//! Safe wrappers around the operating system and the libraries that Hawser loads.

pub mod process;
pub mod signals;
pub mod spawn;
