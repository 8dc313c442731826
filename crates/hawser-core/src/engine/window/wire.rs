//! The frames of one-sided communication.
//!
//! An envelope holds the window's context, the sender's rank in the window, and a [`Verb`] as its tag.

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, TryFromBytes};

/// Up to this much data travels in the frame of its [`Head`], and a get of this much is copied on arrival.
pub const SMALL_BYTES: usize = 4096;

#[derive(Clone, Copy, Debug, PartialEq, TryFromBytes, Immutable, KnownLayout)]
#[repr(i32)]
pub enum Verb {
    /// The next piece of the datatype for scattered accesses from now on.
    Describe,
    /// This and the next five start with a [`Head`]. Data follows it, or comes as `More`.
    Put,
    Accumulate,
    /// Is answered with the old data.
    FetchAccumulate,
    /// The new value and then the one to compare with. Is answered with the old one.
    Swap,
    /// Is answered with `Answer` frames, or with `AnswerOffered`.
    Get,
    /// A put whose data the target pulls from the offer that follows.
    PutOffered,
    More,
    /// Is answered with nothing.
    Flush,
    LockShared,
    LockExclusive,
    Granted,
    /// Is answered with nothing.
    Unlock,
    /// From a rank that waits for the lock. The payload is for how many microseconds it has.
    Insist,
    /// This and the next five concern the gate.
    AskShared,
    AskExclusive,
    InsistAtGate,
    Admitted,
    Recall,
    Return,
    Post,
    Complete,
    /// The next bytes for the oldest open question.
    Answer,
    AnswerOffered,
    /// An access lies outside the target's memory. The payload is its head.
    Refused,
    /// The same, in place of an answer.
    AnswerRefused,
}

impl Verb {
    /// Whether others wait for a rank to act on it, although no access to that rank is open.
    pub fn is_urgent(self) -> bool {
        matches!(
            self,
            Self::AskShared | Self::AskExclusive | Self::InsistAtGate | Self::Recall | Self::Return
        )
    }

    pub fn is_question(self) -> bool {
        matches!(self, Self::FetchAccumulate | Self::Swap | Self::Get | Self::Flush | Self::Unlock)
    }
}

#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Head {
    /// Bytes from the target's base to the data, or to the datatype's origin if that is scattered.
    pub place: i64,
    /// Packed bytes at the target.
    pub reach: u64,
    /// Bytes that the origin sends, which may be fewer.
    pub carried: u64,
    pub scattered: u16,
    /// For accumulates: the discriminants of the operation and of its operands' type.
    pub op: u16,
    pub primitive: u16,
    /// The origin's floating-point mode.
    pub mode: u16,
}

/// Frames come from Hawser's own engines, over transports that check them, so a short one is our bug.
pub fn parse<T: FromBytes>(payload: &[u8]) -> (T, &[u8]) {
    T::read_from_prefix(payload).expect("a one-sided frame is whole")
}
