//! What one engine says to another, on any transport.

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, TryFromBytes};

/// What a message is matched by. Frames that are not messages give `context` their own meaning.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Envelope {
    pub context: u64,
    /// The sender's rank in the communicator.
    pub source: i32,
    pub tag: i32,
}

/// As the source or tag of a receive's envelope, matches anything.
pub const ANY: i32 = -1;

impl Envelope {
    /// Whether a receive with this envelope takes `message`.
    #[inline(always)]
    pub fn accepts(&self, message: &Envelope) -> bool {
        self.context == message.context
            && (self.source == message.source || self.source == ANY)
            && (self.tag == message.tag || self.tag == ANY)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, TryFromBytes, Immutable, KnownLayout)]
#[repr(u8)]
pub enum FrameKind {
    /// A whole message.
    Eager,
    /// A message whose sender waits for the match. The payload is an [`Announcement`], and then the data if that
    /// is at most [`CARRIED_BYTES`]; or else over a network an offer, and within a node the data's address or zero.
    Announce,
    /// Asks for an announced message's data. The payload is a [`Fetch`], and then perhaps an IPC handle.
    Fetch,
    /// In place of a `Fetch`, with the same payload: the receiver has the data already.
    Taken,
    /// The next bytes for the receive that `context` names.
    Chunk,
    /// Asks to drop an announced message if it is still unmatched. The payload is the send's id.
    Cancel,
    /// The message was dropped. The payload is the send's id and its offer.
    Cancelled,
    /// Unmatched messages fill the receiver's pool: announce, until `Resume`.
    Pause,
    Resume,
    /// Something to tell the user, on its way to rank 0.
    Notice,
    /// From a process of another job: it has finalized, so its end is no error.
    Goodbye,
    /// For the window that `context` names. The tag says what it asks.
    OneSided,
    /// In place of chunks, with the `Fetch` as its payload: the sender has copied the data to the handle's memory.
    Placed,
    /// Asks whether an announced message still waits for its receive. The payload is the send's id.
    Unmatched,
    /// It does. The envelope and the payload are the question's. Otherwise the send's end is the answer.
    StillUnmatched,
    /// Asks a rank to say whom it waits for, once it does. `context` numbers the [search](crate::knot).
    Inquiry,
    /// The answer, with the same envelope.
    Waiting,
    /// The held sends of the rank that gets this are part of a deadlock. `context` is how much more it may buffer.
    Relief,
}

/// An announcement with this much data still fits in one cache line.
pub const CARRIED_BYTES: usize = 24;

#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Announcement {
    pub send: u64,
    pub bytes: u64,
}

#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Fetch {
    pub send: u64,
    pub receive: u64,
    /// Fewer than announced, if the receive is too short.
    pub bytes: u64,
}
