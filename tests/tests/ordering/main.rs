//! Runs the source of the shared-memory queues and of the lock under loom, which tries the orders that weak memory
//! allows. Neither x86 nor an emulated Arm would show them.

#[allow(dead_code, reason = "the models use only a part")]
#[path = "../../../crates/hawser-sys/src/biased_lock.rs"]
mod biased_lock;
#[allow(dead_code, reason = "the models use only a part")]
#[path = "../../../crates/hawser-net/src/shm/inbox.rs"]
mod inbox;
mod inbox_models;
mod lock_models;
mod lock_parts;
#[allow(dead_code, reason = "the models use only a part")]
#[path = "../../../crates/hawser-net/src/shm/rank_set.rs"]
mod rank_set;
#[allow(dead_code, reason = "the models use only a part")]
#[path = "../../../crates/hawser-net/src/shm/receivers.rs"]
mod receivers;
#[allow(dead_code, reason = "the models use only a part")]
#[path = "../../../crates/hawser-net/src/shm/ring.rs"]
mod ring;
mod ring_models;
#[allow(dead_code, reason = "the models use only a part")]
#[path = "../../../crates/hawser-net/src/shm/senders.rs"]
mod senders;
mod shm_parts;
#[allow(dead_code, reason = "the models use only a part")]
#[path = "../../../crates/hawser-net/src/shm/slots.rs"]
mod slots;
mod zeroed;

use lock_parts::sanitizer;
use shm_parts::{CachePadded, EAGER_BYTES, MAX_LOCAL_RANKS, Presence, Segment};
use zeroed::{AtomicBool, AtomicU32, AtomicU64};

fn explore(model: fn()) {
    let mut builder = loom::model::Builder::new();
    builder.max_branches = 100_000;
    builder.check(model);
}
