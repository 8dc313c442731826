//! Coalescing: consecutive short nonblocking sends to one peer leave in one system call or work request.
//!
//! The first sends of a run leave at once, so a lone message is never delayed. The rest are held until the program
//! next waits, tests or polls. If it computes instead, holding has delayed them. Coalescing is then turned off for
//! 100 times that delay, so such delays cost under 1 % of the run time.

use std::time::Duration;

use hawser_data::UserBuf;
use hawser_proto::Peer;

use super::{Full, Network};

const SENT_AT_ONCE: u16 = 2;
/// Held frames are flushed at this count or size, which is all that one write takes.
const HELD_FRAMES: u16 = 64;
const HELD_BYTES: usize = 32 << 10;
const _: () = assert!(HELD_FRAMES as usize <= super::outbound::IOVECS_PER_WRITE);
/// Frames that were held for longer have been delayed: issuing `HELD_FRAMES` sends takes far less.
const LATE: Duration = Duration::from_micros(200);
const PAUSE_PER_DELAY: u32 = 100;

#[derive(Default)]
pub(super) struct Coalescer {
    /// Counts flushes. A link's run from before the latest one is over.
    number: u32,
    held_since: Option<Duration>,
    held_bytes: usize,
    paused_until: Duration,
}

impl Coalescer {
    pub fn holds_any(&self) -> bool {
        self.held_since.is_some()
    }
}

/// A link's latest run of sends with no flush between them.
#[derive(Default)]
pub(super) struct SendRun {
    number: u32,
    frames: u16,
}

impl Network {
    /// Like [`Self::send`], but the frame may be held until the next [`Self::flush_coalesced`] or poll.
    pub fn send_coalesced(&mut self, to: Peer, head: &[u8], body: &UserBuf) -> Result<(), Full> {
        self.retain(to, head, Some(body))?;
        let (run, all) = (&mut self.state.links.entry(to).run, &mut self.coalescer);
        let earlier = if run.number == all.number { run.frames } else { 0 };
        *run = SendRun { number: all.number, frames: earlier + 1 };
        if earlier < SENT_AT_ONCE {
            self.flush_newest(to);
            return Ok(());
        }
        if all.held_since.is_none() {
            all.held_since = Some((self.clock)()).filter(|&now| now >= all.paused_until);
        }
        all.held_bytes += body.len();
        let is_due = all.held_since.is_none() || run.frames == SENT_AT_ONCE + HELD_FRAMES;
        if is_due || all.held_bytes > HELD_BYTES {
            run.frames = SENT_AT_ONCE;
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
        self.coalescer.number = self.coalescer.number.wrapping_add(1);
        if self.coalescer.held_since.is_some() {
            self.release_held();
        }
    }

    #[inline(never)]
    fn release_held(&mut self) {
        if let Some(since) = self.coalescer.held_since.take() {
            let now = (self.clock)();
            if now - since > LATE {
                self.coalescer.paused_until = now + (now - since) * PAUSE_PER_DELAY;
            }
        }
        self.coalescer.held_bytes = 0;
        self.flush_queued();
        self.wake_sleepers();
    }
}
