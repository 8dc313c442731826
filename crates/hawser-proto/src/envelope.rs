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
    /// Ready to send: a message whose sender waits for the match. The payload is an [`Rts`], and then the
    /// data or an offer of it.
    Rts,
    /// An `Rts` with its data inline has been matched. This and the next four have the send's id as their payload.
    Matched,
    /// Asks to drop an `Rts` if it is still unmatched.
    Cancel,
    Cancelled,
    /// Asks whether an `Rts` is still unmatched. If not, the end of the send is the answer.
    MatchQuery,
    /// The answer if so, with the question's envelope.
    Unmatched,
    /// Asks a rank to say whom it waits for, once it does. `context` numbers the [search](crate::knot).
    WaitQuery,
    /// The answer, with the same envelope.
    WaitReply,
    /// The throttled sends of the rank that gets this are part of a deadlock. `context` is how much more it may buffer.
    Overdraft,
    /// Something to tell the user, on its way to rank 0.
    Notice,
    /// From a process of another job: it has finalized, so its end is no error.
    Finalized,
    /// A piece of a message about a death, a revocation or an agreement. The tag is 1 if more pieces follow.
    Recovery,
    /// For the window that `context` names. The tag is the opcode.
    OneSided,
    /// Returns eager credits across a network. From here on, kinds are the transports' own.
    Credit,
    /// Clear to send: asks for an offer's data. This and the next six make up pulls within a host.
    Cts,
    /// The next bytes for the pull that `context` names. A tag of 1 asks for a `Fin` after the last.
    Data,
    /// In place of `Data`: the sender has copied all to the GPU memory whose handle came with the `Cts`.
    Copied,
    /// Invites the sender to write an offer's data, or part of it, straight into the receiver's memory.
    Invitation,
    /// The sender has written a part, or has failed to.
    Written,
    /// The receiver has begun to read an offer's data itself.
    Reading,
    /// The receiver has all that it wants of an offer.
    Fin,
    /// In place of `Eager`, within a host: the payload names the sender's shared slot that holds the data.
    Shared,
    /// The sender's next frames are in the ring whose number is the tag.
    RingOpened,
    /// After what that ring holds, they are in the inbox again.
    RingClosed,
}

impl FrameKind {
    pub fn from_byte(kind: u8) -> Self {
        Self::try_read_from_bytes(&[kind]).expect("the peer's frame is of a known kind")
    }

    /// Whether it takes part in matching, and so may join the unexpected queue.
    pub fn is_message(self) -> bool {
        matches!(self, Self::Eager | Self::Rts)
    }

    /// Whether only shared memory has it.
    #[inline(always)]
    pub fn is_of_shared_memory(kind: u8) -> bool {
        kind >= Self::Cts as u8
    }
}

impl Rts {
    /// Set in `bytes` if an offer follows.
    pub const OFFERED: u64 = 1 << 63;
}

/// An `Rts` with this much data still fits in one cache line.
pub const RTS_INLINE_BYTES: usize = 24;

#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Rts {
    /// The sender's id for the message. It carries a generation, so a late answer cannot name a later send.
    pub send: u64,
    pub bytes: u64,
}

/// Splits a value off a frame's payload. Frames come from Hawser's own engines, over transports that check them, so a
/// short one is our bug.
pub fn parse<T: FromBytes>(payload: &[u8]) -> (T, &[u8]) {
    T::read_from_prefix(payload).unwrap_or_else(|_| panic!("a frame of {} bytes is too short", payload.len()))
}
