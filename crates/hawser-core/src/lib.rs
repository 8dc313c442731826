//! The MPI engine and the runtime that drives it.
//!
//! An [`Engine`] is a plain value: its calls start work or poll, and never block, so a test can hold many
//! in one thread. [`runtime`] owns the process's one engine, and adds the lock, waiting and the service thread.

mod engine;
pub mod health;
pub mod io;
mod objects;
pub mod runtime;
pub mod topology;

pub use engine::{
    Access, Action, Attachment, Collective, Completion, Engine, EngineConfig, Exposure, Fate, Items,
    LockKind, MAX_TAG, Mode, News, Pattern, Place, ROOT_ELSEWHERE, ROOT_HERE, Reduction, Shape, Source,
    Status, Subject, Ticket, UserReduction,
};
pub use objects::{
    CommId, Comparison, Group, GroupId, Members, MessageId, OpId, RequestId, TypeId, UserFunction, WinId,
};
