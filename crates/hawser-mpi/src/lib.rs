//! MPI for Rust, straight on Hawser's engine. The program holds the runtime, and links no MPI library.
//!
//! ```
//! use hawser_mpi::{Result, op::Sum};
//!
//! fn main() -> Result<()> {
//!     hawser_mpi::run(|world| {
//!         let ranks = world.all_reduce_one(1, Sum)?;
//!         println!("rank {} of {ranks}", world.rank());
//!         Ok(())
//!     })
//! }
//! ```
//!
//! Start it with Hawser's `mpirun`, with `srun`, or alone as a job of one rank.
//!
//! - A buffer is a slice of [`Plain`] values: numbers, arrays, and structs that derive it.
//! - A [`Comm`] has the messages and the collectives. Their nonblocking forms are named `start_`, and need a [`scope`].
//! - A [`Window`] has one-sided access, and a [`File`] has MPI-IO.
//! - With fault tolerance, [`Comm::revoke`], [`Comm::agree`] and [`Comm::shrink`] let the ranks that live go on.
//! - Every failure of a call is an [`Error`]. Dropping a value never waits for another rank.

#![warn(missing_docs)]

mod collective;
mod comm;
mod file;
mod job;
mod message;
pub mod op;
mod plain;
mod recovery;
mod request;
mod window;

pub use comm::Comm;
pub use file::{Block, File, OpenMode};
pub use hawser_core::LockKind;
pub use hawser_mpi_derive::Plain;
pub use hawser_proto::{Error, ErrorClass, Result};
pub use job::{abort, run};
pub use message::{ANY_SOURCE, ANY_TAG, Status};
pub use plain::{Integer, Layout, Number, Plain};
pub use recovery::Agreed;
pub use request::{Request, Scope, scope, wait_any};
pub use window::{Epoch, Window};

#[cfg(doctest)]
#[doc = include_str!("../../../docs/reference/rust.md")]
struct ManualPage;
