//! The ordered, exactly-once stream of frames to and from one peer, whatever becomes of its paths.
//!
//! - Frames are numbered. Only the next number is accepted. Lower ones are duplicates, which are dropped and
//!   acknowledged again. A higher one fails the path.
//! - A frame is *retained* until the peer's software has acknowledged it and no path is halfway through it.
//! - A new path retransmits from the oldest unacknowledged frame, so failover needs no agreement.
//! - Acknowledgements are piggybacked on frames. A *bare* one is sent only on request, so the receiver needs no
//!   timer.

use std::cmp::Ordering;
use std::collections::VecDeque;
use std::ops::DerefMut;

use zerocopy::IntoBytes;

use crate::frame::{HEADER_BYTES, Header, Kind, Lengths, Seq, Sums, Violation, seal};

/// The memory that one peer's unacknowledged messages may hold.
pub const WINDOW_BYTES: usize = 1 << 20;
/// An acknowledgement is requested after this much, so that it comes back before the window fills.
const ASK_AFTER_BYTES: usize = WINDOW_BYTES / 4;

/// The memory of a retained frame.
pub trait Storage: DerefMut<Target = [u8]> {
    /// What it counts for in the window.
    fn capacity(&self) -> usize;
}

impl Storage for Vec<u8> {
    fn capacity(&self) -> usize {
        self.capacity()
    }
}

/// A retained frame. `B` tells the owner where the bulk is: the channel never sees that memory.
pub struct Frame<B, S = Vec<u8>> {
    /// The header and the inline bytes.
    pub bytes: S,
    /// The source of the bulk, and its length.
    pub bulk: Option<(B, usize)>,
}

impl<B, S: Storage> Frame<B, S> {
    fn length(&self) -> usize {
        self.bytes.len() + self.bulk.as_ref().map_or(0, |bulk| bulk.1)
    }
}

/// A stretch of what the path is to carry next.
pub enum Piece<'a, B> {
    Bytes(&'a [u8]),
    Bulk { source: &'a B, skip: usize, length: usize },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Admit {
    /// The next frame: act on it, and call [`Channel::accept`] once it is whole.
    Deliver,
    /// A duplicate, or a bare acknowledgement.
    Drop,
}

pub struct Channel<B, S = Vec<u8>> {
    retained: VecDeque<Frame<B, S>>,
    /// The number of `retained[0]`.
    oldest: Seq,
    acknowledged: Seq,
    retained_bytes: usize,
    /// How much was retained since an acknowledgement was last asked for.
    unasked_bytes: usize,
    /// The path has taken all frames before this index, and `offset` bytes of this one.
    cursor: usize,
    offset: usize,
    /// A bare acknowledgement between two frames; the path has yet to take its last `bare_left` bytes.
    bare: [u8; HEADER_BYTES],
    bare_left: usize,
    expected: Seq,
    owes_ack: bool,
    /// Bare acknowledgements on this path are sent as [`Kind::Close`].
    leaving: bool,
    wants_ack: bool,
    /// The newest request for an acknowledgement covers the frames before this one.
    asked_until: Seq,
    /// Earlier paths have taken the frames before this one.
    replay_until: Seq,
    /// The path wants checksums.
    seals: bool,
}

impl<B, S> Default for Channel<B, S> {
    fn default() -> Self {
        Self {
            retained: VecDeque::new(),
            oldest: Seq(0),
            acknowledged: Seq(0),
            retained_bytes: 0,
            unasked_bytes: 0,
            cursor: 0,
            offset: 0,
            bare: [0; HEADER_BYTES],
            bare_left: 0,
            expected: Seq(0),
            owes_ack: false,
            leaving: false,
            wants_ack: false,
            asked_until: Seq(0),
            replay_until: Seq(0),
            seals: false,
        }
    }
}

impl<B, S: Storage> Channel<B, S> {
    /// Numbers and retains a frame whose `bytes` begin with room for the header.
    #[inline(always)]
    pub fn push(&mut self, kind: Kind, mut frame: Frame<B, S>) {
        self.unasked_bytes = self.unasked_bytes.min(self.retained_bytes) + frame.bytes.capacity();
        self.retained_bytes += frame.bytes.capacity();
        let header = Header {
            kind,
            ack_now: self.unasked_bytes >= ASK_AFTER_BYTES,
            lengths: Lengths::new(frame.bytes.len() - HEADER_BYTES, frame.length() - frame.bytes.len()),
            seq: self.next_seq(),
            ack: self.expected,
            sums: Sums::NONE,
        };
        frame.bytes[..HEADER_BYTES].copy_from_slice(header.as_bytes());
        if self.seals {
            seal(&mut frame.bytes);
        }
        // This frame carries the acknowledgement that we owe, unless it has to wait behind unwritten ones.
        self.owes_ack &= !self.all_frames_written();
        self.retained.push_back(frame);
        if header.ack_now {
            self.unasked_bytes = 0;
            self.asked_until = self.next_seq();
        }
    }

    /// What the path should carry next, in order. Report how much it took to [`Self::wrote`].
    pub fn unwritten(&mut self) -> impl Iterator<Item = Piece<'_, B>> {
        // A request must follow the frames that it asks about.
        let ack_now = self.wants_ack && self.all_frames_written();
        if (self.owes_ack || ack_now) && self.offset == 0 && self.bare_left == 0 {
            let kind = if self.leaving { Kind::Close } else { Kind::Ack };
            let header = Header {
                kind,
                ack_now,
                lengths: Lengths::new(0, 0),
                seq: Seq(0),
                ack: self.expected,
                sums: Sums::NONE,
            };
            self.bare.copy_from_slice(header.as_bytes());
            if self.seals {
                seal(&mut self.bare);
            }
            self.bare_left = HEADER_BYTES;
            self.owes_ack = false;
            self.wants_ack &= !ack_now;
        }
        let bare = (self.bare_left > 0).then(|| Piece::Bytes(&self.bare[HEADER_BYTES - self.bare_left..]));
        let mut written = self.offset;
        let frames = self.retained.range(self.cursor..).flat_map(move |frame| {
            let written = std::mem::take(&mut written);
            let bytes = (written < frame.bytes.len()).then(|| Piece::Bytes(&frame.bytes[written..]));
            let skip = written.saturating_sub(frame.bytes.len());
            let bulk = frame.bulk.as_ref();
            bytes.into_iter().chain(bulk.map(|(source, all)| Piece::Bulk {
                source,
                skip,
                length: all - skip,
            }))
        });
        bare.into_iter().chain(frames)
    }

    /// The same, if it is one whole frame that has no bulk and is no replay.
    #[inline]
    pub fn lone_unwritten_frame(&self) -> Option<&[u8]> {
        let is_alone = self.cursor + 1 == self.retained.len() && self.offset + self.bare_left == 0;
        let frame = self.retained.back().filter(|frame| is_alone && frame.bulk.is_none())?;
        (!self.owes_ack && !self.is_replaying()).then_some(&*frame.bytes)
    }

    #[inline]
    pub fn wrote(&mut self, bytes: usize) {
        let bare = bytes.min(self.bare_left);
        self.bare_left -= bare;
        self.offset += bytes - bare;
        while self.offset > 0 && self.offset >= self.retained[self.cursor].length() {
            self.offset -= self.retained[self.cursor].length();
            self.cursor += 1;
        }
    }

    /// Takes in the acknowledgement of an arriving frame, and says what to do with the rest of it.
    pub fn admit(&mut self, header: &Header) -> Result<Admit, Violation> {
        if header.ack > self.next_seq() {
            return Err(Violation::AcknowledgedUnsent(header.ack));
        }
        self.acknowledged = self.acknowledged.max(header.ack);
        if matches!(header.kind, Kind::Ack | Kind::Close) {
            self.owes_ack |= header.ack_now;
            return Ok(Admit::Drop);
        }
        match header.seq.cmp(&self.expected) {
            Ordering::Equal => Ok(Admit::Deliver),
            // A duplicate: our acknowledgement may have died with the old path, so send another.
            Ordering::Less => {
                self.owes_ack = true;
                Ok(Admit::Drop)
            }
            Ordering::Greater => Err(Violation::Skipped { expected: self.expected, got: header.seq }),
        }
    }

    /// The admitted frame has arrived whole.
    pub fn accept(&mut self, header: &Header) {
        debug_assert_eq!(header.seq, self.expected);
        self.expected = self.expected.plus(1);
        self.owes_ack |= header.ack_now;
    }

    /// Hands back the oldest frame if it will never be needed again.
    pub fn release(&mut self) -> Option<Frame<B, S>> {
        let half_written = self.cursor == 0 && self.offset > 0;
        if self.oldest == self.acknowledged || half_written {
            return None;
        }
        let frame = self.retained.pop_front()?;
        self.oldest = self.oldest.plus(1);
        self.cursor = self.cursor.saturating_sub(1);
        self.retained_bytes -= frame.bytes.capacity();
        Some(frame)
    }

    /// Rewinds for a new path. Any acknowledgement, or request for one, may have died with the old one.
    pub fn restart(&mut self) {
        self.replay_until = self.replay_until.max(self.oldest.plus(self.cursor));
        (self.cursor, self.offset, self.bare_left, self.leaving) = (0, 0, 0, false);
        self.owes_ack = self.expected > Seq(0);
        self.wants_ack = self.asked_until > self.acknowledged;
    }

    /// Says whether frames get checksums from now on, the retained ones too. Call it before a new path has taken any.
    pub fn set_sealing(&mut self, seals: bool) {
        if seals && !self.seals {
            self.retained.iter_mut().for_each(|frame| seal(&mut frame.bytes));
        }
        self.seals = seals;
    }

    pub fn is_sealing(&self) -> bool {
        self.seals
    }

    /// Whether the next frame may have arrived by an earlier path. If not, it and all later ones are released only after
    /// this path has delivered them, so the path may send them from where they lie.
    pub fn is_replaying(&self) -> bool {
        self.oldest.plus(self.cursor) < self.replay_until
    }

    /// Tells the peer that the path is about to be closed.
    pub fn announce_close(&mut self) {
        (self.leaving, self.owes_ack) = (true, true);
    }

    /// Asks the peer to acknowledge everything so far, unless that has been asked already.
    pub fn request_ack(&mut self) {
        if self.asked_until < self.next_seq() {
            self.wants_ack = !self.is_drained();
            self.asked_until = self.next_seq();
        }
    }

    /// Queues a bare acknowledgement as a keepalive: TCP notices a dead path only when it has something to send.
    pub fn nudge(&mut self) {
        self.owes_ack = true;
    }

    pub fn shrink(&mut self) {
        self.retained.shrink_to_fit();
    }

    pub fn has_unwritten(&self) -> bool {
        !self.all_frames_written() || self.bare_left > 0 || self.owes_ack || self.wants_ack
    }

    pub fn all_frames_written(&self) -> bool {
        self.cursor == self.retained.len()
    }

    /// Takes every frame as acknowledged, for a peer that has ended.
    pub fn discard_unacknowledged(&mut self) {
        self.acknowledged = self.next_seq();
    }

    pub fn acknowledged(&self) -> Seq {
        self.acknowledged
    }

    /// All that a drained channel with no path must remember: how many frames it has sent, and how many have come.
    pub fn position(&self) -> [Seq; 2] {
        [self.oldest, self.expected]
    }

    /// A drained channel, for which [`Self::restart`] comes next.
    pub fn at([sent, expected]: [Seq; 2]) -> Self {
        Self { oldest: sent, acknowledged: sent, expected, ..Self::default() }
    }

    pub fn is_drained(&self) -> bool {
        self.retained.is_empty()
    }

    pub fn has_room(&self) -> bool {
        self.retained_bytes < WINDOW_BYTES
    }

    fn next_seq(&self) -> Seq {
        self.oldest.plus(self.retained.len())
    }
}

#[cfg(test)]
mod tests;
