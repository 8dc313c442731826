//! Credit-based flow control, so that a message finds a receive posted. Otherwise the sender's adapter would repeat it
//! again and again, and iWARP would end the connection.
//!
//! Each message takes one credit, and its header says how many it returns. The last credit is kept for a message
//! that returns many, so the two ends cannot both run out. A receiver changes its *window* by returning more or fewer
//! than it owes. There is no I/O here.

/// Every path starts with this, and never has less.
pub(super) const LEAST_WINDOW: u32 = 8;
/// As much as a sender can have in flight.
pub(super) const MOST_WINDOW: u32 = super::QUEUE_DEPTH as u32;

pub(super) struct Credits {
    available: u32,
    /// How many receives this end keeps for the other.
    window: u32,
    owed: u32,
}

impl Credits {
    pub const OPEN: Self = Self { available: LEAST_WINDOW, window: LEAST_WINDOW, owed: 0 };

    #[inline]
    pub fn allows(&self, has_bytes: bool) -> bool {
        has_bytes && self.available > 1 || self.owes_many() && self.available > 0
    }

    /// Whether they are worth a message with no data.
    #[inline]
    pub fn owes_many(&self) -> bool {
        2 * self.owed >= self.window
    }

    /// Returns how many the message's header returns.
    #[inline]
    pub fn send(&mut self) -> u8 {
        self.available -= 1;
        let returned = self.owed.min(u8::MAX.into());
        self.owed -= returned;
        returned as u8
    }

    #[inline]
    pub fn receive(&mut self, returned: u8) {
        self.available = (self.available + u32::from(returned)).min(MOST_WINDOW);
        self.owed += 1;
    }

    pub fn window(&self) -> u32 {
        self.window
    }

    /// Moves the window as far towards `wanted` as it can go now. Half of what is owed is always returned.
    pub fn resize(&mut self, wanted: u32) {
        let least = LEAST_WINDOW.max(self.window.saturating_sub(self.owed / 2));
        let window = wanted.clamp(least, MOST_WINDOW);
        (self.owed, self.window) = (self.owed + window - self.window, window);
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use super::*;

    #[test]
    fn in_any_order_no_receive_is_lacking_all_is_sent_and_the_ends_fall_silent() {
        for seed in 0..300 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let (mut ends, mut unsent) = ([Credits::OPEN; 2], [300, seed % 3 * 150]);
            let mut on_the_way = [VecDeque::new(), VecDeque::new()];
            for _ in 0..4000 {
                let (end, receives) = (rng.usize(..2), rng.bool());
                // Each choice lasts a few turns, so that queues fill.
                for _ in 0..=seed % 20 {
                    if receives && let Some(returned) = on_the_way[1 - end].pop_front() {
                        ends[end].receive(returned);
                        if ends[end].owes_many() && unsent != [0, 0] {
                            ends[end].resize(rng.u32(..2 * MOST_WINDOW));
                        }
                    } else if !receives && ends[end].allows(unsent[end] > 0) {
                        unsent[end] = unsent[end].saturating_sub(1);
                        on_the_way[end].push_back(ends[end].send());
                    }
                    assert!(
                        (0..2).all(|end| on_the_way[end].len() as u32 <= ends[1 - end].window),
                        "seed {seed}"
                    );
                }
            }
            assert!(unsent == [0, 0] && on_the_way.iter().all(VecDeque::is_empty), "seed {seed}");
        }
    }
}
