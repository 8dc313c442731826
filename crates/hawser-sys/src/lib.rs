//! Safe wrappers around the operating system and the libraries that Hawser loads. Nothing here knows about MPI.
//!
//! | area | modules |
//! |---|---|
//! | Libraries loaded at run time | [`verbs`] (libibverbs, librdmacm), [`ofi`] (libfabric), [`gpu`] (CUDA, ROCm), [`pmix`], [`loader`] |
//! | Memory | [`shared_memory`], [`shared_heap`] (for `MPI_Alloc_mem`), [`cross_memory`] (CMA), [`unmap_monitor`] (for the registration cache), [`heap`] |
//! | Threads | [`thread`], [`tasks`], [`biased_lock`], [`float_mode`], [`sanitizer`], [`callers`] |
//! | Processes | [`process`], [`spawn`], [`fork`], [`signals`], [`crash`], [`streams`], [`limits`], [`mpir`] (for debuggers) |
//! | The host | [`hardware`], [`locality`], [`interfaces`], [`tcp`], [`random`], [`ticks`] |
//! | Files | [`file_system`], [`range_lock`], [`lustre`], [`bus_guard`] |
//!
//! This code runs inside someone else's program, which shapes most of it. Our threads take no signals and keep out
//! of `malloc` ([`heap`] says why), nothing is patched or interposed, and the kernel may be as old as Linux 3.10.

pub mod aio;
mod backoff;
pub mod biased_lock;
pub mod bus_guard;
mod c_layout;
pub mod callers;
pub mod crash;
pub mod cross_memory;
mod directory;
pub mod file_system;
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
pub mod lustre;
pub mod mpir;
pub mod ofi;
pub mod pmix;
pub mod proc_stat;
pub mod process;
mod pthread;
pub mod random;
pub mod range_lock;
pub mod sanitizer;
pub mod shared_heap;
pub mod shared_memory;
pub mod signals;
pub mod spawn;
pub mod streams;
pub mod tasks;
pub mod tcp;
pub mod thread;
pub mod ticks;
pub mod unmap_monitor;
pub mod verbs;
