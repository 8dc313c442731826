//! Credit-based flow control for iWARP, where a message that finds no receive posted ends the connection.
//!
//! Each message takes one credit, and its header says how many it returns. The last credit is kept for a message
//! that returns many, so the two ends cannot both run out. There is no I/O here.

/// The receives that each end keeps posted.
pub(super) const RECEIVES: u32 = 16;
/// Owing this many credits is worth a message with no data.
const MANY: u32 = RECEIVES / 2;

pub(super) struct Credits {
    available: u32,
    owed: u32,
}

impl Credits {
    pub const OPEN: Self = Self { available: RECEIVES, owed: 0 };

    pub fn allows(&self, has_bytes: bool) -> bool {
        has_bytes && self.available > 1 || self.owes_many() && self.available > 0
    }

    pub fn owes_many(&self) -> bool {
        self.owed >= MANY
    }

    /// Returns the message's header.
    pub fn send(&mut self) -> u32 {
        self.available -= 1;
        std::mem::take(&mut self.owed)
    }

    /// The message's receive must have been posted again.
    pub fn receive(&mut self, header: u32) {
        self.available = self.available.saturating_add(header).min(RECEIVES);
        self.owed += 1;
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;
    use std::hash::BuildHasher;

    use rustc_hash::FxBuildHasher;

    use super::*;

    #[test]
    fn in_any_order_no_receive_is_lacking_all_is_sent_and_the_ends_fall_silent() {
        for seed in 0..300u32 {
            let (mut ends, mut unsent) = ([Credits::OPEN; 2], [100, seed % 3 * 50]);
            let mut on_the_way = [VecDeque::new(), VecDeque::new()];
            for turn in 0..20_000u32 {
                // Each choice lasts a few turns, so that queues fill.
                let choice = FxBuildHasher.hash_one((seed, turn / (1 + seed % 20))) >> 20;
                let end = choice as usize % 2;
                if choice & 2 == 0 {
                    on_the_way[1 - end].pop_front().into_iter().for_each(|header| ends[end].receive(header));
                } else if ends[end].allows(unsent[end] > 0) {
                    unsent[end] = unsent[end].saturating_sub(1);
                    on_the_way[end].push_back(ends[end].send());
                    assert!(on_the_way[end].len() <= RECEIVES as usize, "seed {seed}");
                }
            }
            assert!(unsent == [0, 0] && on_the_way.iter().all(VecDeque::is_empty), "seed {seed}");
        }
    }
}
