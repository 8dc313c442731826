//! Credits, which bound the messages that are on their way to a rank across the network.
//!
//! A sender hears late that the unexpected queue is full, and all that it has sent by then must still be taken in. So
//! each sender has a *window*: the bytes that it may have under way. The receiver returns them as they arrive,
//! whether or not they have been matched, so credits never cause a deadlock. Each grant also tells whether the
//! queue is full.
//!
//! Every window starts at an equal share of a few MiB. Those of busy senders grow out of a common budget, and shrink
//! again when others need it.

use std::collections::VecDeque;

use hawser_proto::Peer;
use rustc_hash::FxHashMap;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::Network;

/// What a message costs its receiver besides its data: its entries in the queue, and the allocator's share.
pub const UNEXPECTED_OVERHEAD_BYTES: usize = 176;
/// The sum of the initial windows, in a job of up to 512 ranks.
const INITIAL_BYTES: usize = 2 << 20;
const MIN_WINDOW_BYTES: usize = 4 << 10;
/// Above what a channel leaves unacknowledged, so that a lone stream never waits for credit.
const MAX_WINDOW_BYTES: usize = 2 << 20;
/// What all windows together may have grown by.
const GROWTH_BYTES: usize = 6 << 20;
/// A sender is idle once this many messages, and four for each sender, have come from others.
const IDLE_MESSAGES: u32 = 1024;

#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub(super) struct Grant {
    returned: u32,
    window: u32,
    is_congested: u32,
}

/// The credits between this rank and one peer. A large job has thousands, so it is kept small.
#[derive(Default)]
pub(super) struct Account {
    /// With this rank as the sender.
    under_way: u32,
    own_window: u32,
    is_congested: bool,
    /// With the peer as the sender, from here on.
    unreturned: u32,
    window: u32,
    /// The number of its latest message among all that have come. It wraps.
    last_message: u32,
    knows_of_congestion: bool,
    is_due: bool,
    is_listed_as_grown: bool,
}

pub(super) struct Credits {
    world_size: u32,
    initial_window: u32,
    accounts: FxHashMap<Peer, Account>,
    /// The senders whose windows may be above the initial one, in the order in which they are checked for idleness.
    grown: VecDeque<Peer>,
    grown_bytes: usize,
    messages: u32,
    is_own_queue_full: bool,
    /// The senders that are to get a grant.
    due: Vec<Peer>,
}

fn cost(len: usize) -> u32 {
    (len + UNEXPECTED_OVERHEAD_BYTES) as u32
}

impl Account {
    /// Half a window at most, since the receiver may keep up to the other half before it returns any.
    #[inline]
    pub fn eager_bytes(&self) -> usize {
        (self.own_window as usize / 2 - UNEXPECTED_OVERHEAD_BYTES).min(Network::MAX_BODY)
    }

    #[inline]
    pub fn takes_eagerly(&self, len: usize) -> bool {
        len <= self.eager_bytes() && !self.is_congested
    }

    /// Calls `send` if the window has room for a message with `len` bytes in its frame. Returns whether it has left.
    #[inline]
    pub fn spend(&mut self, len: usize, send: impl FnOnce() -> bool) -> bool {
        let is_sent = self.under_way + cost(len) <= self.own_window && send();
        self.under_way += if is_sent { cost(len) } else { 0 };
        is_sent
    }
}

impl Credits {
    pub fn new(world_size: u32) -> Self {
        Self {
            world_size,
            initial_window: (INITIAL_BYTES / world_size as usize).clamp(MIN_WINDOW_BYTES, MAX_WINDOW_BYTES)
                as u32,
            accounts: FxHashMap::default(),
            grown: VecDeque::new(),
            grown_bytes: 0,
            messages: 0,
            is_own_queue_full: false,
            due: Vec::new(),
        }
    }

    /// Both ends work it out alike. Two jobs do not know each other's size.
    fn initial_window(&self, peer: Peer) -> u32 {
        if peer.0 < self.world_size { self.initial_window } else { MIN_WINDOW_BYTES as u32 }
    }

    #[inline(always)]
    pub fn account(&mut self, peer: Peer) -> &mut Account {
        let window = self.initial_window(peer);
        self.accounts.entry(peer).or_insert_with(|| Account {
            own_window: window,
            window,
            ..Account::default()
        })
    }

    pub fn is_congested(&self, peer: Peer) -> bool {
        self.accounts.get(&peer).is_some_and(|account| account.is_congested)
    }

    pub fn accept_grant(&mut self, from: Peer, Grant { returned, window, is_congested }: Grant) {
        let account = self.account(from);
        account.under_way -= returned;
        (account.own_window, account.is_congested) = (window, is_congested != 0);
    }

    pub fn is_own_queue_full(&self) -> bool {
        self.is_own_queue_full
    }

    /// Senders are told that it is full when they next send, and that it is not at once.
    pub fn set_own_queue_full(&mut self, is_full: bool) {
        self.is_own_queue_full = is_full;
        let told = self.accounts.iter().filter(|(_, account)| account.knows_of_congestion && !is_full);
        Vec::from_iter(told.map(|(&peer, _)| peer)).into_iter().for_each(|peer| self.make_due(peer));
    }

    #[inline]
    pub fn note_message(&mut self, from: Peer, len: usize) {
        self.messages = self.messages.wrapping_add(1);
        let (number, is_full) = (self.messages, self.is_own_queue_full);
        let account = self.account(from);
        (account.unreturned, account.last_message) = (account.unreturned + cost(len), number);
        if account.unreturned >= account.window / 2 && !account.is_due {
            let wanted = 2 * account.window as usize;
            self.resize(from, wanted);
            self.make_due(from);
        } else if is_full && !account.knows_of_congestion {
            self.make_due(from);
        }
    }

    /// A message that a wider window would have let through eagerly earns one.
    pub fn note_rendezvous(&mut self, from: Peer, bytes: usize) {
        let window = self.account(from).window;
        if bytes <= Network::MAX_BODY
            && 2 * cost(bytes) > window
            && self.resize(from, 4 * cost(bytes) as usize) != window
        {
            self.make_due(from);
        }
    }

    /// A window gets at most a quarter of what is free, so that busy senders end up with equal shares.
    fn resize(&mut self, peer: Peer, wanted: usize) -> u32 {
        if self.grown_bytes > GROWTH_BYTES / 2 {
            self.shrink_if_idle();
        }
        let initial = self.initial_window(peer) as usize;
        self.grown_bytes -= self.account(peer).window as usize - initial;
        let window =
            wanted.min(MAX_WINDOW_BYTES).clamp(initial, initial + (GROWTH_BYTES - self.grown_bytes) / 4);
        self.grown_bytes += window - initial;
        let account = self.account(peer);
        account.window = window as u32;
        if window > initial && !std::mem::replace(&mut account.is_listed_as_grown, true) {
            self.grown.push_back(peer);
        }
        window as u32
    }

    /// Checks one grown window.
    fn shrink_if_idle(&mut self) {
        let Some(peer) = self.grown.pop_front() else { return };
        let (latest, idle_after) = (self.messages, IDLE_MESSAGES + 4 * self.accounts.len() as u32);
        // A process of another job may have ended, and must not be dialled for this.
        let (initial, may_be_told) = (self.initial_window(peer), peer.0 < self.world_size);
        let account = self.account(peer);
        if latest.wrapping_sub(account.last_message) <= idle_after || !may_be_told {
            return self.grown.push_back(peer);
        }
        account.is_listed_as_grown = false;
        self.grown_bytes -= (std::mem::replace(&mut account.window, initial) - initial) as usize;
        self.make_due(peer);
    }

    fn make_due(&mut self, peer: Peer) {
        if !std::mem::replace(&mut self.account(peer).is_due, true) {
            self.due.push(peer);
        }
    }

    #[inline]
    pub fn has_due(&self) -> bool {
        !self.due.is_empty()
    }

    pub fn take_due(&mut self) -> Vec<(Peer, Grant)> {
        let is_full = self.is_own_queue_full;
        let grant = |peer| {
            let account = self.accounts.get_mut(&peer).expect("a sender that is due is known");
            (account.is_due, account.knows_of_congestion) = (false, is_full);
            let returned = std::mem::take(&mut account.unreturned);
            (peer, Grant { returned, window: account.window, is_congested: is_full.into() })
        };
        self.due.drain(..).map(grant).collect()
    }

    /// For a grant that could not be sent.
    pub fn put_back(&mut self, peer: Peer, grant: Grant) {
        self.account(peer).unreturned += grant.returned;
        self.make_due(peer);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const RANKS: u32 = 1000;
    const RECEIVER: Peer = Peer(0);

    struct Job {
        ranks: Vec<Credits>,
    }

    impl Job {
        fn new() -> Self {
            Self { ranks: (0..RANKS).map(|_| Credits::new(RANKS)).collect() }
        }

        /// Sends a message that arrives at once, and returns whether it went eagerly.
        fn send(&mut self, from: u32, len: usize) -> bool {
            let sender = &mut self.ranks[from as usize];
            let is_eager = len <= sender.account(RECEIVER).eager_bytes();
            let in_frame = if is_eager { len } else { 32 };
            assert!(
                sender.account(RECEIVER).spend(in_frame, || true),
                "rank {from} waits for a grant that is not coming"
            );
            self.ranks[0].note_message(Peer(from), in_frame);
            if !is_eager {
                self.ranks[0].note_rendezvous(Peer(from), len);
            }
            for (peer, grant) in self.ranks[0].take_due() {
                self.ranks[peer.index()].accept_grant(RECEIVER, grant);
            }
            is_eager
        }

        fn windows(&mut self) -> usize {
            self.ranks[1..].iter_mut().map(|sender| sender.account(RECEIVER).own_window as usize).sum()
        }
    }

    #[test]
    fn no_sender_waits_for_good_and_all_windows_together_stay_bounded() {
        let (mut job, mut rng) = (Job::new(), fastrand::Rng::with_seed(1));
        for _ in 0..40 {
            let senders = Vec::from_iter((0..rng.u32(1..RANKS)).map(|_| rng.u32(1..RANKS)));
            for _ in 0..5000 {
                let longest = [8, 2000, 70_000][rng.usize(..3)];
                job.send(senders[rng.usize(..senders.len())], rng.usize(..longest));
            }
            assert!(job.windows() <= RANKS as usize * MIN_WINDOW_BYTES + GROWTH_BYTES);
        }
    }

    #[test]
    fn a_halo_goes_eagerly_again_after_an_all_to_all_has_used_up_the_budget() {
        let mut job = Job::new();
        (0..20).for_each(|_| (1..RANKS).for_each(|from| _ = job.send(from, 30_000)));
        let mut halo = || (900..926).filter(|&from| job.send(from, 30_000)).count();
        assert!(halo() < 26);
        (0..400).for_each(|_| _ = halo());
        assert_eq!(halo(), 26);
    }

    #[test]
    fn a_sender_hears_of_a_full_queue_with_its_next_message_and_of_its_end_at_once() {
        let mut job = Job::new();
        job.ranks[0].set_own_queue_full(true);
        job.send(1, 0);
        assert!(job.ranks[1].is_congested(RECEIVER));
        job.ranks[0].set_own_queue_full(false);
        job.send(2, 0);
        assert!(!job.ranks[1].is_congested(RECEIVER));
    }
}
