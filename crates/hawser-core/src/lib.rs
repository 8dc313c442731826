//! The MPI engine, and the runtime that drives it.
//!
//! An [`Engine`] is a plain value: its calls start work or poll, and never wait, so a test can hold many. It has four
//! parts, each of which imports only those above it:
//!
//! | part | holds |
//! |---|---|
//! | `comm` | Communicators and groups. |
//! | `p2p` | Requests, matching, the eager and rendezvous protocols, and flow control. |
//! | `coll` | Collectives, as cached plans of point-to-point steps. |
//! | `rma` | Windows and one-sided calls. It does not use `coll`. |
//!
//! `recovery` is fault tolerance, which acts on all four.
//!
//! They reach other ranks only through [`hawser_net::transport`]. [`blocking`] strings their steps into the calls that
//! wait, over any [`blocking::Waiter`]. [`runtime`] owns the process's one engine, and adds the lock, the progress
//! thread and start-up. [`health`] explains hangs and crashes, [`profile`] where the time goes, and [`check`] the
//! program's mistakes;
//! [`io`] and [`topology`] are built on the calls above.

pub mod blocking;
pub mod check;
mod coll;
mod comm;
mod engine;
pub mod health;
pub mod io;
mod objects;
mod p2p;
pub mod profile;
mod recovery;
mod rma;
pub mod runtime;
pub mod topology;

pub use coll::{Collective, ROOT_ELSEWHERE, ROOT_HERE, Reduction, Regular};
pub use comm::{Comparison, Group, Members};
pub use engine::Engine;
pub use hawser_net::transport::More;
pub use objects::{CommId, GroupId, MessageId, OpId, RequestId, TypeId, UserFunction, WinId};
pub use p2p::{
    Attachment, Completion, Disposal, Event, MAX_TAG, Mode, News, Pattern, Source, Status, Subject,
};
pub use recovery::Tidings;
pub use rma::{Access, Action, Items, Location, LockKind, Shape, WindowMemory};
