//! The C entry points of MPI, for each ABI.
//!
//! An entry point is generated from the table in hawser-gen. It trusts its C caller as far as the standard
//! tells it to, checks the rest, and calls a function of [`body`] with Rust values. Bodies are written once;
//! what differs between ABIs reaches them through [`abi::Abi`].
//!
//! Nothing here calls an `MPI_` name, so profiling tools see only the program's calls. User code is never
//! called while the engine or one of this crate's tables is locked.

mod abi;
mod arg;
mod body;
mod checked;
mod drill;
mod failure;
mod fast_path;
mod generated;
mod handle;
mod language;
mod ordered;
mod profiled;
mod registry;
mod status;

#[global_allocator]
static ALLOCATOR: hawser_sys::heap::Allocator = hawser_sys::heap::Allocator;
