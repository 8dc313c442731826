//! Runs the source of the ring and of the lock under loom, which tries the orders that weak memory allows.
//! Neither x86 nor an emulated Arm would show them.

#[allow(dead_code, reason = "the models use only a part")]
#[path = "../../../crates/hawser-sys/src/biased_lock.rs"]
mod biased_lock;
mod lock_models;
mod lock_parts;
#[allow(dead_code, reason = "the models use only a part")]
#[path = "../../../crates/hawser-net/src/shm/ring.rs"]
mod ring;
mod ring_models;
mod ring_parts;
mod zeroed;

use lock_parts::sanitizer;
use ring_parts::{CachePadded, Presence, Segment};
use zeroed::{AtomicBool, AtomicU32};

fn explore(model: fn()) {
    let mut builder = loom::model::Builder::new();
    builder.max_branches = 100_000;
    builder.check(model);
}
