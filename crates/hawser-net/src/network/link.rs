//! The state of each peer.
//!
//! A peer that was never talked to costs at most one `u32` for each lane in use. In a large job, a link that has
//! neither path nor work goes *dormant*, and then keeps only three numbers.

use std::collections::{BTreeSet, VecDeque};
use std::ops::Range;
use std::time::Duration;

use hawser_proto::Peer;
use hawser_proto::channel::Channel;
use hawser_proto::checksum::DataSum;
use hawser_proto::frame::{Decoder, Grant, Header, Seq};
use rustc_hash::FxHashMap;

use super::coalescing::SendRun;
use super::connection_cache::Standing;
use super::frame_pool::FrameBuf;
use super::promotion::Candidacy;
use super::rdma::RdmaQueue;
use super::recovery::Recovery;
use crate::lane::{LANES, Lane};
use crate::places::Place;
use crate::route::Route;

/// So many new links make it worth looking for idle ones.
const SWEEP_EVERY: usize = 1024;

/// Where in an offer a chunk's data starts.
pub(super) struct Source {
    pub offer: u64,
    pub start: usize,
}

/// A peer's request that has not been answered in full.
pub(super) struct OpenRequest {
    pub offer: u64,
    pub range: Range<usize>,
    pub answer: Answer,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Answer {
    /// Or else chunks.
    Grant,
    Chunks,
    Patches,
}

/// A chunk whose header has arrived, and whose data is still arriving.
pub(super) struct IncomingChunk {
    pub header: Header,
    pub offer: u64,
    pub left: Range<usize>,
    pub claimed: DataSum,
    /// Of what has come, if that is to be checked.
    pub sum: Option<DataSum>,
}

pub(super) struct Path {
    pub rail: usize,
    pub incarnation: u32,
    pub route: Route,
    /// Which of the network's counters this path adds to.
    pub usage: usize,
    pub decoder: Decoder,
    pub arriving: Option<IncomingChunk>,
    /// The path has failed and is about to be closed, so its further events are ignored.
    pub is_broken: bool,
    /// The rail had no room at the last attempt, and will raise an event when it has.
    pub blocked: bool,
    /// Weighs the checks in a row that have found it stuck or congested.
    pub stuck_checks: u32,
    /// It has stalled for too long, and is kept only until a dial has found out whether the route still works.
    pub is_stalled: bool,
    /// When the peer made it, until the frame has come that it was made for.
    pub unused_since: Option<Duration>,
    /// How many buffers the peer may be reading over it, which shows nowhere else on this side.
    pub grants: u32,
    pub rdma: RdmaQueue,
    /// The peer has been given a key with which it can write over it.
    pub is_exposed: bool,
    /// The peer has sent a `Close` frame.
    pub is_closed_by_peer: bool,
    pub is_connectionless: bool,
    pub candidacy: Candidacy,
    pub acknowledged_at_check: Seq,
}

impl Path {
    pub fn new(
        rail: usize,
        incarnation: u32,
        route: Route,
        usage: usize,
        unused_since: Option<Duration>,
    ) -> Self {
        Self {
            rail,
            incarnation,
            route,
            usage,
            decoder: Decoder::default(),
            arriving: None,
            is_broken: false,
            blocked: false,
            stuck_checks: 0,
            is_stalled: false,
            unused_since,
            grants: 0,
            rdma: RdmaQueue::default(),
            is_exposed: false,
            is_closed_by_peer: false,
            is_connectionless: false,
            candidacy: Candidacy::default(),
            acknowledged_at_check: Seq(0),
        }
    }
}

pub(super) struct Link {
    pub peer: Peer,
    pub channel: Channel<Source, FrameBuf>,
    /// Boxed, since in a large job most links have none.
    pub path: Option<Box<Path>>,
    pub requests: VecDeque<OpenRequest>,
    /// Grants that the next flush turns into reads.
    pub granted: VecDeque<Grant>,
    /// How many of the peer's offers are being pulled.
    pub pulls: usize,
    /// When to dial, or with a path, when to check on it.
    pub timer: Option<Duration>,
    pub recovery: Recovery,
    pub host: Option<String>,
    pub run: SendRun,
    /// Set for good by [`Network::fail_peer`](super::Network::fail_peer), on lane 0 only.
    pub has_failed: bool,
    pub standing: Standing,
    pub place: Option<Place>,
    /// The number of its latest use among those of all links.
    pub last_use: u64,
    /// It is in [`LinkTable::active`].
    is_active: bool,
    queued: bool,
}

impl Link {
    fn new(peer: Peer) -> Self {
        Self {
            peer,
            channel: Channel::default(),
            path: None,
            requests: VecDeque::new(),
            granted: VecDeque::new(),
            timer: None,
            pulls: 0,
            recovery: Recovery::default(),
            host: None,
            run: SendRun::default(),
            has_failed: false,
            standing: Standing::default(),
            place: None,
            last_use: 0,
            is_active: false,
            queued: false,
        }
    }

    /// Gives back the memory of a link that has gone quiet.
    pub fn shrink(&mut self) {
        self.channel.shrink();
        self.requests.shrink_to_fit();
        self.granted.shrink_to_fit();
    }

    /// Whether this side needs a path, because it has something to send or a pull is open.
    pub fn is_waiting(&self) -> bool {
        self.has_work() || self.pulls > 0
    }

    /// Whether it has a path, which has taken all that the link had for it at the last flush.
    #[inline]
    pub fn is_flowing(&self) -> bool {
        !self.queued && matches!(self.standing, Standing::Open { .. })
    }

    /// Whether a flush would neither write nor set a timer.
    #[inline]
    fn is_settled(&self) -> bool {
        self.is_flowing()
            && !self.channel.has_unwritten()
            && self.requests.is_empty()
            && self.granted.is_empty()
            && (self.timer.is_some() || !self.is_waiting() && !self.recovery.seeks_better())
    }

    pub fn has_work(&self) -> bool {
        !(self.channel.is_drained()
            && self.requests.is_empty()
            && self.granted.is_empty()
            && self.path.as_ref().is_none_or(|path| path.rdma.is_empty()))
    }
}

/// Numbers the uses of all links.
#[derive(Default)]
pub(super) struct Uses(u64);

impl Uses {
    #[inline]
    pub fn next(&mut self) -> u64 {
        self.0 += 1;
        self.0
    }
}

#[derive(Default)]
pub(super) struct LinkTable {
    /// By lane and rank: the link's index in `links` plus one, or zero if there is none.
    places: [Vec<u32>; LANES],
    links: Vec<Link>,
    /// The channel's position and the incarnation of each link that is dormant.
    dormant: FxHashMap<Peer, ([Seq; 2], u32)>,
    /// How many links were left when some last went dormant.
    awake_at_sweep: usize,
    /// Peers with something to flush.
    queue: VecDeque<Peer>,
    /// Every link that waits for something is here or in `queue`. It may stay until its next timer.
    active: BTreeSet<Peer>,
    uses: Uses,
}

impl LinkTable {
    /// The peer's link, which is made on first use.
    #[inline]
    pub fn entry(&mut self, peer: Peer) -> &mut Link {
        self.entry_and_uses(peer).0
    }

    /// The same, for a link that is about to carry something other than an acknowledgement.
    #[inline]
    pub fn touch(&mut self, peer: Peer) -> &mut Link {
        let (link, uses) = self.entry_and_uses(peer);
        link.last_use = uses.next();
        link
    }

    /// For a caller that sets [`Link::last_use`] itself.
    #[inline]
    pub fn entry_and_uses(&mut self, peer: Peer) -> (&mut Link, &mut Uses) {
        let place = self.place(peer).unwrap_or_else(|| self.add(peer));
        (&mut self.links[place], &mut self.uses)
    }

    pub fn get(&self, peer: Peer) -> Option<&Link> {
        self.place(peer).map(|place| &self.links[place])
    }

    #[inline]
    fn place(&self, peer: Peer) -> Option<usize> {
        (*self.places[peer.lane()].get(peer.rank().index())? as usize).checked_sub(1)
    }

    #[cold]
    fn add(&mut self, peer: Peer) -> usize {
        let (places, rank) = (&mut self.places[peer.lane()], peer.rank().index());
        places.resize(places.len().max(rank + 1), 0);
        // Links are large, so doubling would leave megabytes unused in a large job.
        if self.links.len() == self.links.capacity() {
            self.links.reserve_exact(self.links.len() / 8 + 4);
        }
        let mut link = Link::new(peer);
        if let Some((position, incarnation)) = self.dormant.remove(&peer) {
            (link.channel, link.recovery.incarnation) = (Channel::at(position), incarnation);
        }
        self.links.push(link);
        places[rank] = self.links.len() as u32;
        self.links.len() - 1
    }

    pub fn is_empty(&self) -> bool {
        self.links.is_empty() && self.dormant.is_empty()
    }

    /// Once there are many new links, lets all that can go dormant, and returns their peers.
    pub fn sweep(&mut self) -> Vec<Peer> {
        if self.links.len() < self.awake_at_sweep + SWEEP_EVERY.max(self.awake_at_sweep / 4) {
            return Vec::new();
        }
        let can_sleep = |link: &mut Link| {
            link.standing == Standing::Absent
                && !(link.is_waiting() || link.has_failed || link.is_active || link.queued)
                && link.timer.is_none()
                && link.recovery.is_at_rest()
        };
        let mut peers = Vec::new();
        for Link { peer, channel, recovery, .. } in self.links.extract_if(.., can_sleep) {
            self.places[peer.lane()][peer.rank().index()] = 0;
            self.dormant.insert(peer, (channel.position(), recovery.incarnation));
            peers.push(peer);
        }
        for (Link { peer, .. }, place) in self.links.iter().zip(1..) {
            self.places[peer.lane()][peer.rank().index()] = place;
        }
        self.awake_at_sweep = self.links.len();
        peers
    }

    pub fn dormant_peers(&self) -> impl Iterator<Item = Peer> {
        self.dormant.keys().copied()
    }

    /// The links that wait for something, some perhaps twice. The others are not looked at.
    pub fn waiting(&self) -> impl Iterator<Item = &Link> {
        debug_assert!(self.links.iter().all(|link| link.is_active || link.queued || !link.is_waiting()));
        self.active
            .iter()
            .chain(&self.queue)
            .filter_map(|&peer| self.get(peer))
            .filter(|link| link.is_waiting())
    }

    /// Every flush ends with this.
    #[inline]
    pub fn remember_if_waiting(&mut self, peer: Peer) {
        let link = self.entry(peer);
        if !link.is_active && link.is_waiting() {
            link.is_active = true;
            self.active.insert(peer);
        }
    }

    pub fn forget_if_not_waiting(&mut self, peer: Peer) {
        let link = self.entry(peer);
        if link.is_active && !link.is_waiting() {
            link.is_active = false;
            self.active.remove(&peer);
        }
    }

    /// It looks at every link, so it is only for rare events.
    pub fn peers_where(&self, test: impl Fn(&Link) -> bool) -> Vec<Peer> {
        self.links.iter().filter(|link| test(link)).map(|link| link.peer).collect()
    }

    pub fn enqueue(&mut self, peer: Peer) {
        if !std::mem::replace(&mut self.entry(peer).queued, true) {
            self.queue.push_back(peer);
        }
    }

    #[inline]
    pub fn enqueue_unless_settled(&mut self, peer: Peer) {
        if !self.entry(peer).is_settled() {
            self.enqueue(peer);
        }
    }

    pub fn dequeue(&mut self) -> Option<Peer> {
        let peer = self.queue.pop_front()?;
        self.entry(peer).queued = false;
        Some(peer)
    }

    pub fn queue_length(&self) -> usize {
        self.queue.len()
    }

    /// Whether a flush could make progress without a new event from a rail.
    pub fn any_can_write(&self) -> bool {
        let mut queued = self.queue.iter().filter_map(|&peer| self.get(peer));
        queued.any(|link| link.path.as_ref().is_none_or(|path| !path.blocked))
    }
}
