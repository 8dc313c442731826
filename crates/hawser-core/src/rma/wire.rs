//! The frames of one-sided communication.
//!
//! An envelope holds the window's context, the sender's rank in the window, and an [`Opcode`] as its tag.

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, TryFromBytes};

/// Up to this much data travels in the frame of its [`Header`], and a get of this much is copied on arrival.
pub const SMALL_BYTES: usize = 4096;

#[derive(Clone, Copy, Debug, PartialEq, TryFromBytes, Immutable, KnownLayout)]
#[repr(i32)]
pub enum Opcode {
    /// The next piece of the datatype for scattered accesses from now on.
    Describe,
    /// This and the next six start with a [`Header`]. Data follows it, or comes as `More`.
    Put,
    Accumulate,
    /// Is answered with the old data.
    FetchAccumulate,
    /// The same for the [`Slice`] of the data that follows the header.
    FetchSlice,
    /// The new value and then the one to compare with. Is answered with the old one.
    Swap,
    /// Is answered with `Reply`, or with `ReplyOffered`.
    Get,
    /// A put whose data the target pulls from the offer that follows.
    PutOffered,
    /// The next bytes of an accumulate, or the data of a put that fits in one frame.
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
    /// This and the next five concern permits.
    AskShared,
    AskExclusive,
    InsistOnPermit,
    Admitted,
    Recall,
    Return,
    Post,
    Complete,
    /// The next bytes for the oldest frame that wants a reply.
    Reply,
    ReplyOffered,
    /// An access lies outside the target's memory. The payload is its header.
    Refused,
    /// The same, in place of an answer.
    ReplyRefused,
}

impl Opcode {
    /// Whether others wait for a rank to act on it, although no access to that rank is open.
    pub fn is_urgent(self) -> bool {
        matches!(
            self,
            Self::AskShared | Self::AskExclusive | Self::InsistOnPermit | Self::Recall | Self::Return
        )
    }

    pub fn wants_reply(self) -> bool {
        matches!(
            self,
            Self::FetchAccumulate | Self::FetchSlice | Self::Swap | Self::Get | Self::Flush | Self::Unlock
        )
    }
}

#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Header {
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

/// A range of an access's packed bytes.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Slice {
    pub offset: usize,
    pub len: usize,
}
