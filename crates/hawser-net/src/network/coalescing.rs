//! Lets a burst of short nonblocking sends to one peer leave together, in one system call or work request.
//!
//! The first few of a burst leave at once, so a lone message is never delayed. The rest are held until the
//! program next waits, tests or polls. If it goes off to compute instead, holding has cost it overlap, so
//! it stops for long enough that such delays stay under a hundredth of the run.

use std::time::Duration;

use hawser_data::UserBuf;
use hawser_proto::Peer;

use super::{Full, Network};

const SENT_AT_ONCE: u16 = 2;
/// What one write takes at most.
const HELD_FRAMES: u16 = 64;
const HELD_BYTES: usize = 32 << 10;
/// Far longer than it takes to issue that many.
const LATE: Duration = Duration::from_micros(200);
const PAUSE_PER_DELAY: u32 = 100;

#[derive(Default)]
pub(super) struct Bursts {
    /// Counts the calls that end all bursts.
    number: u32,
    held_since: Option<Duration>,
    held_bytes: usize,
    paused_until: Duration,
}

impl Bursts {
    pub fn holds_any(&self) -> bool {
        self.held_since.is_some()
    }
}

/// A link's latest burst.
#[derive(Default)]
pub(super) struct Burst {
    number: u32,
    frames: u16,
}

impl Network {
    /// Like [`Self::send`], for a caller that will call [`Self::flush_coalesced`] or poll before it counts on the frame.
    pub fn send_coalesced(&mut self, to: Peer, head: &[u8], body: &UserBuf) -> Result<(), Full> {
        self.retain(to, head, Some(body))?;
        let (burst, all) = (&mut self.state.links.touch(to).burst, &mut self.bursts);
        let earlier = if burst.number == all.number { burst.frames } else { 0 };
        *burst = Burst { number: all.number, frames: earlier + 1 };
        if earlier < SENT_AT_ONCE {
            self.attend(to);
            return Ok(());
        }
        if all.held_since.is_none() {
            all.held_since = Some((self.clock)()).filter(|&now| now >= all.paused_until);
        }
        all.held_bytes += body.len();
        let is_due = all.held_since.is_none() || burst.frames == SENT_AT_ONCE + HELD_FRAMES;
        if is_due || all.held_bytes > HELD_BYTES {
            burst.frames = SENT_AT_ONCE;
            self.state.links.enqueue(to);
            self.release_held();
            return Ok(());
        }
        self.state.links.enqueue(to);
        self.wake_sleepers();
        Ok(())
    }

    /// Sends what has been held.
    #[inline]
    pub fn flush_coalesced(&mut self) {
        self.bursts.number = self.bursts.number.wrapping_add(1);
        if self.bursts.held_since.is_some() {
            self.release_held();
        }
    }

    #[inline(never)]
    fn release_held(&mut self) {
        if let Some(since) = self.bursts.held_since.take() {
            let now = (self.clock)();
            if now - since > LATE {
                self.bursts.paused_until = now + (now - since) * PAUSE_PER_DELAY;
            }
        }
        self.bursts.held_bytes = 0;
        self.flush_queued();
        self.wake_sleepers();
    }
}
