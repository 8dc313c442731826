//! Reliable frames and rendezvous transfers to every peer that is reached over a network.
//!
//! Each peer that has been talked to has a [`Link`]: a channel, and at most one path under it.
//!
//! | module | job |
//! |---|---|
//! | `outbound`, `inbound` | Write to a path, and handle what arrives on it |
//! | `transfer`, `stripe` | The rendezvous protocol, and its striping over several rails |
//! | `early_grants`, `regions`, `rdma` | Keys for offers and for one-sided accesses, and the reads and writes that use them |
//! | `packing` | Finds the bytes of a chunk, wherever its offer lies |
//! | `repair`, `damage` | Mend long data that has a wrong checksum; count damage, tell of it, and leave its link |
//! | `coalescing` | Lets consecutive short sends leave in one write |
//! | `connection_cache` | Holds the number of paths to a limit |
//! | `liveness`, `recovery` | Find that a path has stalled; connect, fail over and fail back |
//! | `promotion` | Moves the busiest peers from datagrams to connections |
//! | `failure`, `disconnect` | Peers that have failed, and peers that are free to exit |
//!
//! No buffer goes back to its owner while a frame or a device can still touch it.
//!
//! No call waits for a peer: sockets are nonblocking, and the connecting thread makes and destroys queue pairs.
//! Calls do wait for the local kernel or device, to register memory and to stop or fence a queue pair.

mod coalescing;
mod connection_cache;
mod damage;
mod disconnect;
mod drill;
mod early_grants;
mod failure;
mod frame_pool;
mod inbound;
mod link;
mod liveness;
mod outbound;
mod packing;
mod promotion;
mod rails;
mod rdma;
mod recovery;
mod regions;
mod repair;
mod stripe;
mod transfer;

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::io;
use std::num::NonZeroUsize;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use hawser_data::UserBuf;
use hawser_proto::channel::Frame;
use hawser_proto::frame::{self, Kind};
use hawser_proto::{Error, Peer};
use rustc_hash::FxHashSet;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use self::coalescing::Coalescer;
use self::connection_cache::ConnectionCache;
use self::frame_pool::FramePool;
use self::inbound::Inbound;
use self::link::{Link, LinkTable};
use self::packing::Packer;
use self::rails::Rails;
use self::rdma::Fencing;
use self::regions::Regions;
use self::transfer::{Finished, Transfers};
use crate::Notice;
use crate::rail::{Connector, Events, Rail};
use crate::route::{Route, RouteHealth};
use crate::wait_set::WaitSet;

/// A poll with news hands it over without looking at the clock, but only so many in a row do.
const UNTIMED_POLLS: u8 = 3;

/// Names a buffer that one peer may pull.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(transparent)]
pub struct Offer(u64);

/// Too much is unacknowledged: poll, then send again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Full;

/// What [`Network::poll`] delivers to. The tokens are those given to [`Network::offer`] and [`Network::pull`].
pub trait Sink {
    /// A head followed by its body: whole, in order, exactly once.
    fn frame(&mut self, from: Peer, bytes: &[u8]);
    /// The peer has pulled all that it wanted, and nothing touches the buffer any more.
    fn offer_done(&mut self, token: u64);
    /// All bytes are there, and nothing touches the buffer any more.
    fn pull_done(&mut self, token: u64);
    /// The path has failed under an access of [`Network::access`], which may have done any part of its work. Nothing
    /// touches the buffer any more, and frames that are sent from now on arrive after all that it did.
    fn access_interrupted(&mut self, _token: u64) {
        unreachable!("this sink starts no access")
    }
    fn notice(&mut self, notice: Notice);
    /// The peer stayed out of reach or violated the protocol, and [`Network::fail_peer`] has been done for it.
    /// This is the last call about that peer: its open offers and pulls get no completion.
    fn peer_failed(&mut self, peer: Peer, error: Error);
}

/// The bytes that this process has sent through one device, headers and retransmissions included.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Usage {
    pub transport: &'static str,
    pub device: String,
    pub bytes: u64,
    /// How many frames, packets and reads have arrived through it with changed bytes.
    pub damaged: u64,
}

/// The time since some fixed moment.
pub(crate) type Clock = Box<dyn Fn() -> Duration + Send>;

pub struct Network {
    // Dropped in this order: nothing may read into a buffer once its registration is gone.
    rails: Rails,
    connector: Box<dyn Connector>,
    state: State,
    health: RouteHealth,
    connections: ConnectionCache,
    coalescer: Coalescer,
    /// How long a peer may stay out of reach.
    patience: Duration,
    clock: Clock,
    wait_set: Option<WaitSet>,
    /// The next poll must poll the rails even if there are no links, to clear whatever woke the sleeping thread.
    just_armed: bool,
    untimed_polls: u8,
    packer: Packer,
}

/// The part of a [`Network`] that a rail's events can change, and so is borrowed while the rails are.
struct State {
    me: Peer,
    links: LinkTable,
    pool: FramePool,
    transfers: Transfers,
    regions: Regions,
    usage: Vec<Usage>,
    redials: u64,
    /// Paths that failed while their rail was being polled.
    failed: Vec<(Peer, io::Error)>,
    /// Damage that has yet to be held against its route.
    damage: Vec<(Peer, Route)>,
    /// The transfers of closed paths whose fences are pending.
    fencing: Vec<Fencing>,
    /// Paths of datagrams that their rails have just found busy.
    busy: Vec<Peer>,
    /// What the rails have handed over for [`Connector::dispose`] during this poll.
    to_dispose: Vec<Box<dyn Send>>,
    /// The earliest first. An entry that its link's timer no longer matches is passed over.
    timers: BinaryHeap<Reverse<(Duration, Peer)>>,
    notices: Vec<Notice>,
    disconnected: FxHashSet<Peer>,
    /// Peers that have been given up since the last poll, and why.
    given_up: Vec<(Peer, String)>,
}

impl Network {
    pub const MAX_HEAD: usize = frame::MAX_HEAD;
    pub const MAX_BODY: usize = frame::MAX_BODY;

    pub(crate) fn new(
        me: Peer,
        rails: Vec<Box<dyn Rail>>,
        connector: Box<dyn Connector>,
        patience: Duration,
        clock: Clock,
        wait_set: Option<WaitSet>,
    ) -> Self {
        let state = State {
            me,
            links: LinkTable::default(),
            pool: FramePool::new(),
            regions: Regions::default(),
            transfers: Transfers::default(),
            usage: Vec::new(),
            redials: 0,
            failed: Vec::new(),
            damage: Vec::new(),
            fencing: Vec::new(),
            busy: Vec::new(),
            to_dispose: Vec::new(),
            timers: BinaryHeap::new(),
            notices: Vec::new(),
            disconnected: FxHashSet::default(),
            given_up: Vec::new(),
        };
        Self {
            rails: Rails::new(rails),
            connections: ConnectionCache::new(connector.places()),
            connector,
            state,
            health: RouteHealth::default(),
            coalescer: Coalescer::default(),
            patience,
            clock,
            wait_set,
            just_armed: false,
            untimed_polls: 0,
            packer: Packer::default(),
        }
    }

    /// Beyond this many paths, those that were used least recently are closed.
    pub fn limit_connections(&mut self, limit: NonZeroUsize) {
        self.connections.set_limit(limit.get());
    }

    /// Sends `head` and `body` as one frame, connecting first if need be. Both are copied.
    pub fn send(&mut self, to: Peer, head: &[u8], body: Option<&UserBuf>) -> Result<(), Full> {
        self.retain(to, head, body)?;
        self.flush_newest(to);
        Ok(())
    }

    #[inline(always)]
    fn retain(&mut self, to: Peer, head: &[u8], body: Option<&UserBuf>) -> Result<(), Full> {
        let body_bytes = body.map_or(0, UserBuf::len);
        assert!(head.len() <= Self::MAX_HEAD && body_bytes <= Self::MAX_BODY, "frame too long");
        let State { links, pool, .. } = &mut self.state;
        let Link { channel, has_failed: false, .. } = links.touch(to) else { return Ok(()) };
        if !pool.admits(head.len() + body_bytes, channel.is_drained()) {
            if pool.should_request_acks() {
                self.request_acks();
            }
            return Err(Full);
        }
        if !channel.has_room() {
            return Err(Full);
        }
        channel.push(Kind::Message, Frame { bytes: pool.take(head, body), bulk: None });
        Ok(())
    }

    /// Lets `to` pull `data`, once. Nothing is sent or registered until it does, or until
    /// [`Self::grant_early`].
    pub fn offer(&mut self, to: Peer, data: UserBuf, token: u64) -> Offer {
        let offer = Offer(self.state.transfers.add_offer(to, data, token));
        if self.has_failed(to) {
            self.withdraw(&offer);
        }
        offer
    }

    /// Replaces an offer's data with a copy, so that its owner can have the original back. False if the peer may be
    /// reading the original by RDMA.
    pub fn replace_offered_data(&mut self, offer: &Offer, copy: UserBuf) -> bool {
        let is_free = self.recall(offer);
        let unlent = self.state.transfers.offers.get_mut(&offer.0).filter(|_| is_free);
        // The pipelines may be reading ahead in the original.
        unlent.map(|offered| (offered.pipelines, offered.data) = (Default::default(), copy)).is_some()
    }

    /// Forgets an offer that the peer will never pull.
    pub fn withdraw(&mut self, offer: &Offer) {
        self.recall(offer);
        let offered = self.state.transfers.offers.remove(&offer.0);
        assert!(
            offered.is_none_or(|offered| offered.chunks == 0),
            "an offer was withdrawn while it was pulled"
        );
    }

    /// Fetches the first `bytes` of an offer that `from` made.
    pub fn pull(&mut self, from: Peer, offer: &Offer, into: UserBuf, bytes: usize, token: u64) {
        assert!(bytes <= into.len(), "pull beyond the end of its buffer");
        if !self.has_failed(from) {
            self.start_shares(from, offer.0, &into, bytes, token);
            self.state.drop_early_grants(from, offer.0);
        }
    }

    /// Makes progress, and returns whether anything happened.
    pub fn poll(&mut self, sink: &mut impl Sink) -> bool {
        self.flush_coalesced();
        let mut happened = self.connector.has_events();
        if happened {
            self.take_events();
        }
        if !std::mem::take(&mut self.just_armed) && self.state.links.is_empty() {
            return false;
        }
        // This comes first, so that the caller has had the chance to answer what the last poll delivered.
        if self.connections.needs_review
            || self.connections.next_tick.is_some_and(|due| due <= (self.clock)())
        {
            self.review_connections((self.clock)());
        }
        if !self.state.transfers.recalls.is_empty() {
            self.state.answer_recalls();
        }
        let mut inbound = Inbound { state: &mut self.state, sink, clock: &self.clock, now: None, rail: 0 };
        for (index, rail) in self.rails.numbered() {
            inbound.rail = index;
            happened |= rail.poll(&mut inbound);
        }
        self.untimed_polls =
            if happened && self.untimed_polls < UNTIMED_POLLS { self.untimed_polls + 1 } else { 0 };
        let now = (self.untimed_polls == 0).then(|| inbound.now());
        if let Some(now) = now {
            self.rails.iter_mut().for_each(|rail| rail.tend(now, &mut inbound));
            while let Some(peer) = self.state.busy.pop() {
                self.consider_promotion(peer, now);
            }
        }
        if !self.state.damage.is_empty() {
            self.judge_damage((self.clock)());
        }
        while let Some((peer, cause)) = self.state.failed.pop() {
            self.answer_close(peer);
            self.path_failed(peer, &cause, (self.clock)());
        }
        while let Some((peer, region)) = self.state.regions.asked.pop() {
            self.send_key(peer, region, true);
        }
        if !self.state.to_dispose.is_empty() {
            self.connector.dispose(std::mem::take(&mut self.state.to_dispose));
        }
        if let Some(now) = now.filter(|&now| self.state.next_timer().is_some_and(|due| due <= now)) {
            self.run_timers(now);
        }
        if self.state.links.queue_length() > 0 {
            happened |= self.flush_queued();
        }
        while !self.state.notices.is_empty() {
            happened = true;
            sink.notice(self.state.notices.remove(0));
        }
        if !self.state.transfers.finished.is_empty() {
            happened = true;
            for (_, finished) in self.state.transfers.finished.drain(..) {
                match finished {
                    Finished::Offer(token) => sink.offer_done(token),
                    Finished::Pull(token) => sink.pull_done(token),
                    Finished::Interrupted(token) => sink.access_interrupted(token),
                }
            }
        }
        if !self.state.given_up.is_empty() {
            happened = true;
            self.report_failures(sink);
        }
        if happened {
            self.wake_sleepers();
        }
        happened
    }

    /// Whether everything sent has been acknowledged.
    pub fn is_drained(&self) -> bool {
        self.state.links.waiting().all(|link| !link.has_work())
    }

    /// Whether it is drained, and no pull is open either.
    pub fn is_idle(&self) -> bool {
        self.state.links.waiting().next().is_none()
    }

    pub fn out_of_band(&self) -> Option<crate::OutOfBand> {
        self.connector.out_of_band()
    }

    /// Asks every peer to acknowledge now, for a caller that waits for [`Self::is_drained`]. Asking again sends
    /// nothing more.
    pub fn request_acks(&mut self) {
        let undrained = self.state.links.waiting().filter(|link| !link.channel.is_drained());
        for peer in Vec::from_iter(undrained.map(|link| link.peer)) {
            let channel = &mut self.state.links.entry(peer).channel;
            channel.request_ack();
            if channel.has_unwritten() {
                self.flush_and_wake(peer);
            }
        }
    }

    /// After [`Self::arm`], readable when there is work, or when another thread's call has changed the timeout.
    pub fn wait_fd(&self) -> Option<Arc<OwnedFd>> {
        self.wait_set.as_ref().map(WaitSet::fd)
    }

    /// Prepares for a sleep on [`Self::wait_fd`], and returns the longest one allowed.
    pub fn arm(&mut self) -> Option<Duration> {
        if let Some(wait_set) = &mut self.wait_set {
            wait_set.arm();
        }
        self.just_armed = true;
        let (state, now) = (&self.state, (self.clock)());
        let of_rails = self.rails.iter_mut().filter_map(|rail| rail.arm(now)).min();
        let idle = !self.connector.has_events()
            && !state.links.any_can_write()
            && !self.connections.needs_review
            && !self.coalescer.holds_any()
            && state.transfers.finished.is_empty()
            && state.transfers.recalls.is_empty()
            && state.notices.is_empty()
            && state.given_up.is_empty();
        if idle {
            let timers = state.next_timer().into_iter().chain(self.connections.next_tick);
            timers.map(|due| due.saturating_sub(now)).chain(of_rails).min()
        } else {
            Some(Duration::ZERO)
        }
    }

    /// Sleeps until there is work or a timer is due, but for `limit` at most. Returns false if that ran out.
    pub fn sleep(&mut self, limit: Duration) -> bool {
        let time = self.arm().map_or(limit, |time| time.min(limit));
        let fd = self.wait_fd().expect("only a simulated network has no descriptor");
        let woken = poll(&mut [PollFd::new(&fd, PollFlags::IN)], Timespec::try_from(time).ok().as_ref());
        woken != Ok(0) || time < limit
    }

    pub fn redials(&self) -> u64 {
        self.state.redials
    }

    pub fn usage(&self) -> Vec<Usage> {
        self.state.usage.iter().filter(|usage| usage.bytes + usage.damaged > 0).cloned().collect()
    }

    /// Flushes what the caller has just queued for `peer`.
    fn flush_and_wake(&mut self, peer: Peer) {
        self.flush(peer);
        self.wake_sleepers();
    }

    fn wake_sleepers(&mut self) {
        if let Some(wait_set) = &mut self.wait_set {
            wait_set.wake();
        }
    }
}
