//! What a rank shows its neighbours: whether it sleeps, whether it is congested, where it runs, its doorbell,
//! and the head of its inbox.

use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU32, Ordering, fence};
use std::time::Duration;

use rustix::thread::futex;

use super::direct::Claims;
use super::doorbell::NAME_BYTES;
use super::inbox::InboxHead;
use super::peer_memory::Proof;
use super::rank_set::RankSet;

/// A few microseconds' worth.
const HEARTBEAT_CHECKS: u32 = 128;

/// Keeps a value on cache lines of its own, also where lines are 128 bytes or are fetched in pairs.
#[repr(C, align(128))]
pub(super) struct CachePadded<T>(pub T);

impl<T> std::ops::Deref for CachePadded<T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        &self.0
    }
}

/// All zeroes at first. The first line is read on every send and seldom written.
#[repr(C)]
pub struct Presence {
    /// Odd while a thread sleeps on it. Each waking counts it up, so a late sleeper notices.
    sleep: AtomicU32,
    congested: AtomicBool,
    pub(super) doorbell: [AtomicU8; NAME_BYTES],
    pub(super) proof: Proof,
    /// Written once, as the rank joins. Whatever shows that it has joined, such as a frame, publishes it.
    domain: [AtomicU32; 2],
    /// How many rings have been opened to the rank, and are not given back.
    pub(super) polled_rings: AtomicU32,
    /// Counts the polls in which the rank has had a send waiting for its receiver.
    beats: CachePadded<AtomicU32>,
    /// Of the direct copy that the rank is reading.
    pub(super) claims: CachePadded<Claims>,
    /// The ranks whose frames for this one wait for room, so that it can wake them if they stay away.
    pub(super) backlogged: CachePadded<RankSet>,
    pub(super) inbox: InboxHead,
}

impl Presence {
    /// Announces a sleep. Look for work once more, then pass the ticket to [`Self::sleep`].
    ///
    /// Senders look at the flag without a fence, so a frame sent at this very moment may wake nobody:
    /// the first sleep on a ticket must be short.
    pub fn prepare_to_sleep(&self) -> u32 {
        let ticket = self.sleep.fetch_or(1, Ordering::Relaxed) | 1;
        fence(Ordering::SeqCst);
        ticket
    }

    pub fn sleep(&self, ticket: u32, limit: Duration) {
        // A time-out, a signal and a stale ticket all mean the same: look again.
        let _ = futex::wait(&self.sleep, futex::Flags::empty(), ticket, limit.try_into().ok().as_ref());
    }

    #[inline(always)]
    pub fn wake(&self) {
        let ticket = self.sleep.load(Ordering::Relaxed);
        if ticket & 1 == 1 {
            self.wake_sleepers(ticket);
        }
    }

    #[cold]
    fn wake_sleepers(&self, ticket: u32) {
        // Release pairs with the kernel's check in `sleep`; whoever loses the race leaves the call to the winner.
        if self
            .sleep
            .compare_exchange(ticket, ticket.wrapping_add(1), Ordering::Release, Ordering::Relaxed)
            .is_ok()
        {
            let _ = futex::wake(&self.sleep, futex::Flags::empty(), i32::MAX as u32);
        }
    }

    /// For a rank as it joins, and for a simulated host before its ranks start.
    pub fn set_domain(&self, domain: [u32; 2]) {
        self.domain.iter().zip(domain).for_each(|(shown, id)| shown.store(id, Ordering::Relaxed));
    }

    pub(super) fn domain(&self) -> [u32; 2] {
        self.domain.each_ref().map(|id| id.load(Ordering::Relaxed))
    }

    pub fn set_congested(&self, congested: bool) {
        self.congested.store(congested, Ordering::Relaxed);
    }

    #[inline(always)]
    pub(super) fn is_congested(&self) -> bool {
        self.congested.load(Ordering::Relaxed)
    }

    /// Shows that this rank is polling, and so is there to copy what it has offered.
    #[inline]
    pub(super) fn beat(&self) {
        self.beats.store(self.beats.load(Ordering::Relaxed).wrapping_add(1), Ordering::Relaxed);
    }

    pub(super) fn is_beating(&self) -> bool {
        let before = self.beats.load(Ordering::Relaxed);
        (0..HEARTBEAT_CHECKS).any(|_| {
            std::hint::spin_loop();
            self.beats.load(Ordering::Relaxed) != before
        })
    }
}
