//! A rank's ends of the rings that lead to it, and its inbox, read so that each sender's frames stay in order.
//!
//! A sender's list in the inbox says where its frames are: a ring is read only once all before `RingOpened` has been,
//! and `RingClosed` stays at the front until the ring is empty.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use hawser_proto::envelope::FrameKind;

use super::Segment;
use super::inbox::Inbox;
use super::ring::{Frame, Receiver};

/// Frames taken from one ring in one poll, so that a fast sender cannot hold the receiver.
const BURST: u32 = 64;

pub(super) struct Receivers {
    /// By sender.
    rings: Box<[Option<Receiver>]>,
    /// The senders that have one.
    polled: Vec<u32>,
    /// A small host needs none.
    inbox: Option<Inbox>,
    /// By sender: all frames but those of a ring that is open. It wraps.
    frames: Box<[u32]>,
    segment: Arc<Segment>,
}

impl Receivers {
    /// # Safety
    /// The result is the only one that this rank makes.
    pub unsafe fn new(segment: Arc<Segment>) -> Self {
        let (me, ranks, is_small) = (segment.me(), segment.ranks(), segment.has_ring_for_each_pair());
        // SAFETY: `self.segment` keeps the memory mapped, and these are our only ends.
        let (rings, inbox) = unsafe {
            let rings = (0..ranks).map(|from| is_small.then(|| Receiver::new(&segment, from, me))).collect();
            (rings, (!is_small).then(|| Inbox::new(segment.clone())))
        };
        let polled = (0..ranks).filter(|&from| is_small && from != me).map(|from| from as u32).collect();
        Self { rings, polled, inbox, frames: vec![0; ranks].into(), segment }
    }

    #[inline(always)]
    pub fn ring(&mut self, from: usize) -> Option<&mut Receiver> {
        self.rings[from].as_mut()
    }

    /// The sender's next frame, if one comes within so many checks.
    pub fn await_next(&mut self, from: usize, checks: u32) -> Option<Frame<'_>> {
        for _ in 0..checks {
            if self.rings[from].as_ref().is_some_and(Receiver::has_frame) {
                break;
            }
            self.inbox.iter_mut().for_each(Inbox::collect);
            if self.follow_moves(from) {
                return self.inbox.as_ref()?.front(from);
            }
            std::hint::spin_loop();
        }
        self.rings[from].as_ref()?.front()
    }

    #[inline(always)]
    pub fn has_any_frame(&mut self) -> bool {
        self.polled.iter().any(|&from| self.rings[from as usize].as_mut().is_some_and(Receiver::watch))
            || self.inbox.as_ref().is_some_and(Inbox::has_arrivals)
    }

    /// The next frame of any ring. The next poll delivers it before all others.
    #[inline]
    pub fn first_frame(&mut self) -> Option<Frame<'_>> {
        let has_frame = |&from: &u32| self.rings[from as usize].as_ref().is_some_and(Receiver::has_frame);
        let place = self.polled.iter().position(has_frame)?;
        self.polled.swap(0, place);
        self.rings[self.polled[0] as usize].as_ref()?.front()
    }

    /// Drops the frame that [`Self::await_next`] gave.
    pub fn pop(&mut self, from: usize) {
        if let Some(ring) = self.ring(from) {
            ring.peek(|_| Some(()));
        } else if let Some(inbox) = &mut self.inbox {
            inbox.pop(from);
            inbox.make_room();
            self.frames[from] = self.frames[from].wrapping_add(1);
        }
    }

    /// Delivers frames that have arrived, and says whether there were any. A sender is left for the next
    /// poll once `deliver` returns false.
    #[inline(always)]
    pub fn poll(&mut self, mut deliver: impl FnMut(usize, Frame<'_>) -> bool) -> bool {
        let mut any = false;
        for &from in &self.polled {
            if let Some(ring) = &mut self.rings[from as usize] {
                any |= drain(
                    ring,
                    #[inline(always)]
                    |frame| deliver(from as usize, frame),
                );
            }
        }
        any | (self.inbox.is_some() && self.poll_inbox(&mut deliver))
    }

    fn inbox(&mut self) -> &mut Inbox {
        self.inbox.as_mut().expect("the host is a large one")
    }

    #[inline(never)]
    fn poll_inbox(&mut self, deliver: &mut impl FnMut(usize, Frame<'_>) -> bool) -> bool {
        self.inbox().collect();
        let senders = self.inbox().senders_in_line();
        if senders == 0 {
            return false;
        }
        for _ in 0..senders {
            let from = self.inbox().next_in_line().expect("they were counted");
            while self.follow_moves(from) {
                let reads_on = deliver(from, self.inbox().front(from).expect("it has just been seen"));
                self.inbox().pop(from);
                self.frames[from] = self.frames[from].wrapping_add(1);
                if !reads_on {
                    break;
                }
            }
            self.inbox().put_in_line(from);
        }
        self.inbox().make_room();
        true
    }

    /// Takes the announcements that are due from the front of the sender's list. Returns whether its next frame is there.
    fn follow_moves(&mut self, from: usize) -> bool {
        let Some(inbox) = &mut self.inbox else { return false };
        while let Some(Frame { kind, envelope, .. }) = inbox.front(from) {
            if kind == FrameKind::RingOpened as u8 {
                // SAFETY: `self.segment` keeps the memory mapped, and the ring's last reader has given it back.
                self.rings[from] = Some(unsafe { Receiver::new(&self.segment, from, envelope.tag as usize) });
                self.polled.push(from as u32);
            } else if kind == FrameKind::RingClosed as u8 {
                // Collecting the announcement has made all of the ring's frames visible.
                let Some(ring) = self.rings[from].take_if(|ring| !ring.has_frame()) else { return false };
                self.frames[from] = self.frames[from].wrapping_add(ring.frames_taken());
                self.polled.retain(|&other| other as usize != from);
                self.segment.own_presence().polled_rings.fetch_sub(1, Ordering::Relaxed);
                ring.give_back();
            } else {
                return true;
            }
            inbox.pop(from);
            inbox.make_room();
        }
        false
    }

    /// The count wraps.
    pub fn frames_received(&self, from: usize) -> u32 {
        self.frames[from].wrapping_add(self.rings[from].as_ref().map_or(0, Receiver::frames_taken))
    }
}

/// Returns whether the ring had anything.
#[inline(always)]
fn drain(ring: &mut Receiver, mut deliver: impl FnMut(Frame<'_>) -> bool) -> bool {
    for taken in 0..BURST {
        match ring.peek(
            #[inline(always)]
            |frame| Some(deliver(frame)),
        ) {
            None => return taken > 0,
            Some(Some(true)) => {}
            Some(_) => break,
        }
    }
    true
}
