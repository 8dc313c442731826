//! Safe wrappers around the operating system and the libraries that Hawser loads.

pub mod biased_lock;
pub mod crash;
pub mod float_mode;
pub mod fork;
pub mod gpu;
pub mod hardware;
pub mod heap;
pub mod interfaces;
pub mod limits;
pub mod loader;
pub mod locality;
mod lock_parts;
pub mod neighbour_memory;
pub mod pmix;
pub mod process;
mod pthread;
pub mod random;
pub mod range_lock;
pub mod sanitizer;
pub mod shared_memory;
pub mod signals;
pub mod spawn;
pub mod tcp;
pub mod thread;
pub mod unmap_watch;
pub mod verbs;
