//! The one seam between the engine and its transports: shared memory, the network, and a loopback to the rank itself.
//!
//! Above it, every peer looks the same. It takes *frames*, which arrive whole, in order and once, and it moves long
//! data by *rendezvous*: one side makes an [`Offer`] of a buffer and passes it on in a frame of its own, and the other
//! [pulls](Transports::pull) from it. No call blocks, and what arrives goes to a [`Handler`].

mod credit;
mod loopback;
mod one_sided;
mod receive;
mod rendezvous;

use std::sync::Arc;
use std::time::Duration;

use hawser_data::UserBuf;
use hawser_proto::envelope::{Envelope, FrameKind};
use hawser_proto::{Error, Peer};
use hawser_sys::shared_heap::Arena;
use rustc_hash::FxHashSet;
use zerocopy::IntoBytes;

use self::credit::Credits;
pub use self::credit::UNEXPECTED_OVERHEAD_BYTES;
use self::loopback::Loopback;
pub use self::receive::{Linger, Miss};
pub use self::rendezvous::{FusedReduce, Offer, OfferKind};
use crate::shm::{self, SharedMemory};
pub use crate::shm::{Frame, INLINE_BYTES};
use crate::{Network, Notice, Usage};

/// Open MPI sends up to this much eagerly over TCP, and programs count on such a send returning early.
const NETWORK_BUFFERED_BYTES: usize = 64 << 10;
/// A network frame starts with the kind and the envelope.
const NETWORK_HEADER_BYTES: usize = 1 + size_of::<Envelope>();

/// The time since some fixed moment. A simulation supplies its own.
pub type Clock = Box<dyn Fn() -> Duration + Send>;

/// Takes what a poll finds. It cannot send, since the transports are busy with the poll.
pub trait Handler {
    /// Returns whether to read on from this peer in this poll.
    fn frame(&mut self, from: Peer, frame: Frame<'_>) -> bool;
    /// Nothing touches the offered buffer any more.
    fn offer_done(&mut self, token: u64);
    /// All of the pull's bytes are in place.
    fn pull_done(&mut self, token: u64);
    /// The access may have done any part of its work, and does no more. Repeat it in frames.
    fn access_interrupted(&mut self, _token: u64) {
        unreachable!("this handler starts no access")
    }
    fn notice(&mut self, notice: Notice);
    /// The peer is out of reach for good. Call [`Transports::fail_peer`] after the poll.
    fn peer_failed(&mut self, peer: Peer, error: Error);
}

/// What has become of a frame that was to be sent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub enum Post {
    /// It has been copied, and will arrive.
    Done,
    /// The transport is full: poll, and try again.
    Retry,
    /// Only for an eager message: it is above the eager limit or is better lent, or the peer's unexpected queue is full.
    Refused,
}

/// Whether more frames are about to follow, as with `MSG_MORE`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum More {
    No,
    /// The frame may be batched with later ones, until the next poll or [`Transports::flush`].
    Yes,
}

/// How soon a peer on this host is woken if it stays silent. It may be computing, with its progress thread asleep.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Urgency {
    /// The reply waits for the peer's program, as that to a synchronous send does.
    Low,
    /// The peer's progress thread can give the reply.
    High,
}

#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// The longest message that is sent before its receive is known.
    pub eager_bytes: usize,
    /// The longest message whose standard send should return before its receive is known.
    pub buffered_bytes: usize,
    /// The longest payload that is worth putting in one frame.
    pub frame_bytes: usize,
    /// Whether a pull takes a [`FusedReduce`].
    pub reduces_in_pull: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Route {
    /// With the peer's rank on this host.
    SharedMemory(u16),
    Network,
    Loopback,
    Failed,
}

pub struct Transports {
    me: Peer,
    /// For the ranks of this job. The processes of other jobs come after them, across the network.
    routes: Vec<Route>,
    shm: Option<SharedMemory>,
    network: Option<Network>,
    loopback: Loopback,
    credits: Credits,
    failed: FxHashSet<Peer>,
    /// The network may be holding frames back for a batch.
    is_coalescing: bool,
    /// Counts what has come by the network and the loopback.
    arrivals: u32,
}

#[inline]
fn network_header(kind: FrameKind, envelope: Envelope) -> [u8; NETWORK_HEADER_BYTES] {
    let mut header = [kind as u8; NETWORK_HEADER_BYTES];
    header[1..].copy_from_slice(envelope.as_bytes());
    header
}

impl Transports {
    /// The ranks of the job are peers `0..world_size`. `network` reaches all that `shm` does not.
    pub fn new(me: Peer, world_size: u32, shm: Option<SharedMemory>, network: Option<Network>) -> Self {
        let mut routes = vec![Route::Network; world_size as usize];
        for (peer, local) in shm.iter().flat_map(SharedMemory::peers).zip(0..) {
            routes[peer.index()] = Route::SharedMemory(local);
        }
        routes[me.index()] = Route::Loopback;
        Self {
            me,
            routes,
            shm,
            network,
            loopback: Loopback::default(),
            credits: Credits::new(world_size),
            failed: FxHashSet::default(),
            is_coalescing: false,
            arrivals: 0,
        }
    }

    #[inline]
    pub fn me(&self) -> Peer {
        self.me
    }

    pub fn world_size(&self) -> u32 {
        self.routes.len() as u32
    }

    pub fn is_of_other_job(&self, peer: Peer) -> bool {
        peer.index() >= self.routes.len()
    }

    /// Whether `peer` is this process, or can map memory together with it.
    pub fn shares_memory(&self, peer: Peer) -> bool {
        matches!(self.route(peer), Route::SharedMemory(_) | Route::Loopback)
    }

    /// That from which this rank takes memory that its neighbours can map, if they can.
    pub fn arena(&self) -> Option<&Arc<Arena>> {
        self.shm.as_ref()?.arena()
    }

    /// Where part of a neighbour's arena lies in this process, and what keeps it there.
    pub fn in_arena(
        &self,
        owner: Peer,
        offset: u64,
        len: usize,
    ) -> Option<(*mut u8, Arc<crate::shm::Segment>)> {
        let Route::SharedMemory(local) = self.route(owner) else { return None };
        self.shm.as_ref()?.in_arena(local.into(), offset, len)
    }

    /// The NUMA node and the last-level cache that the peer's CPUs lay within when it started. Equal numbers name the
    /// same one. 0 is unknown: the peer spans several, is on another host, or has not joined this one's segment yet.
    /// All ranks of a host read the same once all have joined.
    pub fn domain_of(&self, peer: Peer) -> [u32; 2] {
        let Some(shm) = &self.shm else { return [0; 2] };
        let rank = match self.route(peer) {
            Route::SharedMemory(local) => Some(local.into()),
            Route::Loopback | Route::Failed => shm.peers().iter().position(|&other| other == peer),
            Route::Network => None,
        };
        rank.map_or([0; 2], |rank| shm.domain_of(rank))
    }

    #[inline(always)]
    fn route(&self, peer: Peer) -> Route {
        match self.routes.get(peer.index()) {
            Some(&route) => route,
            None => self.route_to_other_job(peer),
        }
    }

    #[cold]
    fn route_to_other_job(&self, peer: Peer) -> Route {
        if self.failed.contains(&peer) { Route::Failed } else { Route::Network }
    }

    #[inline(always)]
    fn shm(&mut self) -> &mut SharedMemory {
        self.shm.as_mut().expect("a route through shared memory has it")
    }

    fn routed_network(&mut self) -> &mut Network {
        self.network.as_mut().expect("a route across the network has one")
    }

    /// For the runtime, which sleeps on the network and drains it.
    pub fn network(&mut self) -> Option<&mut Network> {
        self.network.as_mut()
    }

    /// The peers that this rank has talked to across the network.
    pub fn distant_peers(&self) -> Vec<Peer> {
        self.network.as_ref().map(Network::peers).unwrap_or_default()
    }

    /// Takes the end of a process of another job as no error.
    pub fn allow_exit(&mut self, peer: Peer) {
        self.network.as_mut().expect("another job is reached by a network").set_disconnected(peer, true);
    }

    /// For a job on one host that meets another job.
    pub fn add_network(&mut self, network: Network) {
        self.network = Some(network);
    }

    pub fn limits(&mut self, peer: Peer) -> Limits {
        let alike = |bytes| Limits {
            eager_bytes: bytes,
            buffered_bytes: bytes,
            frame_bytes: bytes,
            reduces_in_pull: false,
        };
        match self.route(peer) {
            Route::SharedMemory(_) => Limits {
                frame_bytes: self.shm().frame_bytes(),
                reduces_in_pull: true,
                ..alike(shm::EAGER_BYTES)
            },
            Route::Network | Route::Failed => Limits {
                eager_bytes: self.credits.account(peer).eager_bytes(),
                buffered_bytes: NETWORK_BUFFERED_BYTES,
                ..alike(Network::MAX_BODY)
            },
            Route::Loopback => alike(loopback::EAGER_BYTES),
        }
    }

    /// Whether a message above the eager limit is still cheaper whole than by rendezvous. That holds while it fits a
    /// frame in shared memory, unless packing could overlap the transfer, or the peer could copy it from where it lies.
    pub fn prefers_eager(&mut self, peer: Peer, data: &UserBuf) -> bool {
        matches!(self.route(peer), Route::SharedMemory(_)) && self.shm().prefers_eager(data)
    }

    /// Whether the peer's unexpected queue is full.
    pub fn is_congested(&mut self, peer: Peer) -> bool {
        match self.route(peer) {
            Route::SharedMemory(local) => self.shm().is_congested(local.into()),
            Route::Network | Route::Failed => self.credits.is_congested(peer),
            Route::Loopback => self.credits.is_own_queue_full(),
        }
    }

    /// Shows the peers whether this rank's unexpected queue is full.
    pub fn set_congested(&mut self, is_congested: bool) {
        self.credits.set_own_queue_full(is_congested);
        self.shm.iter().for_each(|shm| shm.set_congested(is_congested));
        self.send_credits();
    }

    /// Sends a whole message, if the limits, the peer and the transport all allow it.
    #[inline(always)]
    pub fn try_eager(&mut self, to: Peer, envelope: Envelope, data: &UserBuf, more: More) -> Post {
        if let Some(&Route::SharedMemory(local)) = self.routes.get(to.index())
            && let Some(post) = self.shm().try_eager_by_ring(local.into(), envelope, data)
        {
            return post;
        }
        self.try_eager_elsewhere(to, envelope.context, (envelope.source, envelope.tag), data.clone(), more)
    }

    /// Sends one whole message to each of the leading peers, and returns to how many. That is as far as they are
    /// other ranks of this host for which [`Self::try_eager`] would be done, and may be none. The payload is
    /// written once, to a slot that all of them read, unless that would gain nothing or no slot is free.
    pub fn try_eager_to_many(&mut self, to: &[Peer], envelope: Envelope, data: &UserBuf) -> usize {
        let Some(shm) = self.shm.as_mut().filter(|_| data.len() <= shm::EAGER_BYTES) else { return 0 };
        let local = to.iter().map_while(|peer| match self.routes.get(peer.index()) {
            Some(&Route::SharedMemory(local)) => Some(usize::from(local)),
            _ => None,
        });
        shm.try_eager_to_many(local, envelope, data)
    }

    /// It takes the envelope in parts and the data by value, so that the caller can keep its own in registers.
    #[cold]
    #[inline(never)]
    fn try_eager_elsewhere(
        &mut self,
        to: Peer,
        context: u64,
        (source, tag): (i32, i32),
        data: UserBuf,
        more: More,
    ) -> Post {
        let envelope = Envelope { context, source, tag };
        match self.route(to) {
            Route::Network => self.try_eager_by_network(to, envelope, &data, more),
            Route::Failed => Post::Refused,
            _ if data.len() > self.limits(to).eager_bytes || self.is_congested(to) => Post::Refused,
            _ => self.try_send(to, FrameKind::Eager, envelope, &data),
        }
    }

    #[inline(never)]
    fn try_eager_by_network(&mut self, to: Peer, envelope: Envelope, data: &UserBuf, more: More) -> Post {
        let network = self.network.as_mut().expect("a route across the network has one");
        let account = self.credits.account(to);
        if !account.takes_eagerly(data.len()) || network.prefers_reading(to, data) {
            return Post::Refused;
        }
        self.is_coalescing |= more == More::Yes;
        let header = network_header(FrameKind::Eager, envelope);
        let is_sent = account.spend(data.len(), || match more {
            More::Yes => network.send_coalesced(to, &header, data).is_ok(),
            More::No => network.send(to, &header, Some(data)).is_ok(),
        });
        if is_sent { Post::Done } else { Post::Retry }
    }

    /// Sends any frame. One for a peer that has failed is dropped.
    pub fn try_send(&mut self, to: Peer, kind: FrameKind, envelope: Envelope, payload: &UserBuf) -> Post {
        match self.route(to) {
            Route::SharedMemory(local) => self.shm().try_send(local.into(), kind, envelope, payload),
            Route::Network => self.try_network(to, kind, envelope, payload),
            Route::Loopback => self.loopback.try_send(kind, envelope, payload),
            Route::Failed => Post::Done,
        }
    }

    pub fn try_send_bytes(&mut self, to: Peer, kind: FrameKind, envelope: Envelope, payload: &[u8]) -> Post {
        // SAFETY: every transport only reads it, and only during this call.
        self.try_send(to, kind, envelope, &unsafe { UserBuf::from_slice(payload) })
    }

    fn try_network(&mut self, to: Peer, kind: FrameKind, envelope: Envelope, payload: &UserBuf) -> Post {
        let network = self.network.as_mut().expect("a route across the network has one");
        let mut send = || network.send(to, &network_header(kind, envelope), Some(payload)).is_ok();
        let is_sent =
            if kind.is_message() { self.credits.account(to).spend(payload.len(), send) } else { send() };
        if is_sent { Post::Done } else { Post::Retry }
    }

    /// Grants bypass the engine's backlog, which may be waiting for the peer's own grant.
    fn send_credits(&mut self) {
        for (peer, grant) in self.credits.take_due() {
            if self.try_send_bytes(peer, FrameKind::Credit, Envelope::default(), grant.as_bytes())
                == Post::Retry
            {
                self.credits.put_back(peer, grant);
            }
        }
    }

    /// Sends the frames that [`More::Yes`] has held back.
    #[inline(always)]
    pub fn flush(&mut self) {
        if self.is_coalescing {
            self.flush_network();
        }
    }

    #[inline(never)]
    fn flush_network(&mut self) {
        self.is_coalescing = false;
        self.routed_network().flush_coalesced();
    }

    /// Says whether frames for `peer` wait for room, so that either end can wake the other.
    pub fn set_backlogged(&mut self, peer: Peer, is_backlogged: bool) {
        if let Route::SharedMemory(local) = self.route(peer) {
            self.shm().set_backlogged(local.into(), is_backlogged);
        }
    }

    /// Has polls wake `peer` while it is silent, until the matching [`Self::end_wait`].
    pub fn begin_wait(&mut self, peer: Peer, urgency: Urgency) {
        if let Route::SharedMemory(local) = self.route(peer) {
            self.shm().wakeups.begin(local.into(), urgency);
        }
    }

    pub fn end_wait(&mut self, peer: Peer, urgency: Urgency) {
        if let Route::SharedMemory(local) = self.route(peer) {
            self.shm().wakeups.end(local.into(), urgency);
        }
    }

    /// Wakes the peer's progress thread now, for a frame that others wait on.
    pub fn wake(&mut self, peer: Peer) {
        if let Route::SharedMemory(local) = self.route(peer) {
            self.shm().wake(local.into());
        }
    }

    /// Polls do this now and then. A thread that is about to sleep calls it, since it will poll seldom.
    pub fn wake_silent_peers(&mut self) {
        self.shm.iter_mut().for_each(SharedMemory::wake_silent_peers);
    }

    /// Whether `peer` has left a frame in shared memory, which a poll would deliver even once it has been given up.
    pub fn has_frame_from(&mut self, peer: Peer) -> bool {
        matches!(self.route(peer), Route::SharedMemory(local) if self.shm().has_frame_from(local.into()))
    }

    /// Gives a peer up. From here on frames for it are dropped, and no buffer of its offers and pulls is touched
    /// or reported. Other peers are not affected.
    pub fn fail_peer(&mut self, peer: Peer) {
        match self.route(peer) {
            Route::SharedMemory(local) => self.shm().fail_peer(local.into()),
            Route::Network => self.routed_network().fail_peer(peer),
            Route::Loopback => unreachable!("a rank does not outlive itself"),
            Route::Failed => {}
        }
        self.failed.insert(peer);
        if let Some(route) = self.routes.get_mut(peer.index()) {
            *route = Route::Failed;
        }
    }

    /// Whether data or control frames are waiting for a poll of this rank to move them.
    #[inline(always)]
    pub fn has_unsent(&self) -> bool {
        self.loopback.has_work() || self.shm.as_ref().is_some_and(SharedMemory::has_unsent)
    }

    /// Whether nothing is unsent, unacknowledged or being pulled across the network.
    pub fn is_idle(&self) -> bool {
        !self.has_unsent() && self.network.as_ref().is_none_or(Network::is_idle)
    }

    /// Hurries [`Self::is_idle`] and the ends of offers along.
    pub fn request_acks(&mut self) {
        self.network.iter_mut().for_each(Network::request_acks);
    }

    /// Counts the frames that have come and the transfers that have ended. It wraps.
    pub fn arrivals(&self) -> u32 {
        self.arrivals.wrapping_add(self.shm.as_ref().map_or(0, SharedMemory::frames_received))
    }

    /// The dials for a path in place of one that had carried something, and was evicted or suspected.
    pub fn redials(&self) -> u64 {
        self.network.iter().map(Network::redials).sum()
    }

    /// The bytes that each transport and device has carried from this rank.
    pub fn usage(&self) -> Vec<Usage> {
        let shm = self.shm.iter().flat_map(SharedMemory::usage);
        shm.chain(self.network.iter().flat_map(Network::usage)).collect()
    }
}
