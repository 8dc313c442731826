//! The receiving half of a stream: puts packets back in order, and knows when to acknowledge them.

use std::collections::VecDeque;

use super::packet::WINDOW;

/// An acknowledgement that no data has carried is sent after this many packets.
const ACK_EVERY: u8 = 16;

#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Owed {
    #[default]
    Nothing,
    /// An answer may yet carry it.
    Later,
    AtNextTick,
    Now,
}

#[derive(Default)]
pub(super) struct Receiver {
    /// The number of the next packet for the reader.
    pub taken: u32,
    /// From that one on: what has come early, or waits for the reader.
    early: VecDeque<Vec<u8>>,
    /// Which of those are there.
    pub held: u64,
    pub held_bytes: usize,
    unacknowledged: u8,
    pub owed: Owed,
}

impl Receiver {
    pub fn owe(&mut self, owed: Owed) {
        self.owed = self.owed.max(owed);
    }

    pub fn acknowledged(&mut self) {
        (self.owed, self.unacknowledged) = (Owed::Nothing, 0);
    }

    /// Whether that packet can go straight to the reader. If so, it counts as taken.
    #[inline]
    pub fn take_directly(&mut self, number: u32) -> bool {
        let is_next = number == self.taken && self.held == 0;
        if is_next {
            self.advance();
        }
        is_next
    }

    #[inline]
    fn advance(&mut self) {
        (self.taken, self.held) = (self.taken.wrapping_add(1), self.held >> 1);
        self.unacknowledged = self.unacknowledged.saturating_add(1);
        if self.unacknowledged >= ACK_EVERY {
            self.owed = Owed::Now;
        }
    }

    /// Keeps a packet for [`Self::read`]. One that is out of order is dropped unless there is `room`.
    pub fn hold(&mut self, number: u32, payload: &[u8], has_room: bool) {
        let place = number.wrapping_sub(self.taken);
        let is_new = place < WINDOW && self.held >> place & 1 == 0;
        let is_in_order = place == self.held.trailing_ones();
        // A gap or a duplicate means that the sender has something to learn.
        if !is_in_order || self.held.checked_shr(place).is_some_and(|later| later != 0) {
            self.owed = Owed::Now;
        }
        if is_new && (is_in_order || has_room) {
            self.early.resize(self.early.len().max(place as usize + 1), Vec::new());
            self.early[place as usize] = payload.into();
            self.held |= 1 << place;
            self.held_bytes += payload.len();
        }
    }

    pub fn is_readable(&self) -> bool {
        self.held & 1 != 0
    }

    /// Hands over at most `most` bytes, from one packet. False if there are none.
    pub fn read(&mut self, most: usize, reader: impl FnOnce(&[u8])) -> bool {
        if !self.is_readable() {
            return false;
        }
        let next = &mut self.early[0];
        let length = next.len().min(most);
        reader(&next[..length]);
        next.drain(..length);
        self.held_bytes -= length;
        if next.is_empty() {
            self.early.pop_front();
            self.advance();
        }
        if self.held == 0 {
            self.early = VecDeque::new();
        }
        true
    }
}
