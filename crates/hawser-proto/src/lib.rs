//! Frames, channels, matching and collective plans, with no I/O, clock, thread or pointer.
//!
//! | module | holds |
//! |---|---|
//! | [`envelope`] | What one engine says to another, on any transport: eager messages, RTS frames and the rest. |
//! | [`matching`] | The queues of posted receives and of unexpected messages. |
//! | [`frame`] | What wraps all that on a network path, and the decoder. |
//! | [`channel`] | Numbering, acknowledgement and retransmission, which let a stream outlive its path. |
//! | [`checksum`] | The CRC that shows whether a link has changed any of it. |
//! | [`plan`] | Collective algorithms and their cost model. |
//! | [`knot`] | The search for a deadlock among throttled senders. |
//! | [`error`](mod@error) | MPI's error classes. |
#![forbid(unsafe_code)]

pub mod channel;
pub mod checksum;
pub mod envelope;
pub mod error;
pub mod frame;
pub mod knot;
pub mod matching;
pub mod plan;

pub use error::{Error, ErrorClass, Result};

/// A process that this one can talk to: an index into the peer table.
///
/// The ranks of the launched job come first, in order, so the table can grow for processes met later.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Peer(pub u32);

impl Peer {
    #[inline]
    pub fn index(self) -> usize {
        self.0 as usize
    }
}
