//! What the user is told about the limit on locked memory: one line, and only once the limit has cost something.

use std::sync::atomic::{AtomicU8, Ordering};

pub(super) use hawser_sys::limits::memlock_bytes as limit;

/// Below this the pools are so small that every job is slowed, and is told so when it starts.
const USUAL_MEMLOCK: u64 = 8 << 20;
/// From here up, most jobs never meet the limit.
pub const AMPLE_MEMLOCK: u64 = 256 << 20;

#[derive(Clone, Copy)]
pub(super) enum Loss {
    Copies = 1,
    Registrations,
    Connections,
}

const NO_LOSS: u8 = 0;
const TOLD: u8 = u8::MAX;
/// The first [`Loss`]. Relaxed: it carries no other data.
static LOSS: AtomicU8 = AtomicU8::new(NO_LOSS);

fn notice(limit: u64, cost: &str) -> String {
    format!(
        "the memlock limit of {} KiB (ulimit -l) is {cost}. For full speed, set it to unlimited.",
        limit >> 10
    )
}

/// For a host with a live port, once it has tried to open a rail.
pub(crate) fn notice_at_start(has_rails: bool) -> Option<String> {
    let cost = match has_rails {
        true => "low, so RDMA uses small pools and may copy long messages",
        false => "too low for RDMA, so TCP is used",
    };
    limit().filter(|limit| *limit < USUAL_MEMLOCK).map(|limit| notice(limit, cost))
}

pub(super) fn note_failure(error: &std::io::Error, loss: Loss, bytes: usize) {
    if super::is_out_of_memory(error) {
        note(loss, bytes);
    }
}

/// Notes that so many `bytes` could not be locked. Under a far higher limit that must have another cause.
pub(super) fn note(loss: Loss, bytes: usize) {
    if LOSS.load(Ordering::Relaxed) != NO_LOSS {
        return;
    }
    let state = match limit() {
        Some(..USUAL_MEMLOCK) => TOLD,
        Some(limit) if limit < AMPLE_MEMLOCK || limit / 4 < bytes as u64 => loss as u8,
        _ => return,
    };
    _ = LOSS.compare_exchange(NO_LOSS, state, Ordering::Relaxed, Ordering::Relaxed);
}

/// Gives a process one notice at most.
#[inline]
pub(crate) fn take_notice() -> Option<String> {
    if matches!(LOSS.load(Ordering::Relaxed), NO_LOSS | TOLD) { None } else { tell() }
}

#[cold]
fn tell() -> Option<String> {
    let cost = match LOSS.swap(TOLD, Ordering::Relaxed) {
        loss if loss == Loss::Copies as u8 => "too low for this job's buffers, so some are copied",
        loss if loss == Loss::Registrations as u8 => {
            "too low for this job's buffers, so they are registered again and again"
        }
        loss if loss == Loss::Connections as u8 => "too low for this job's connections, so some may use TCP",
        _ => return None,
    };
    Some(notice(limit()?, cost))
}
