//! Which transport reaches each peer, and putting one frame on it.

use hawser_data::UserBuf;
use hawser_net::Network;
use hawser_net::shm::{INLINE_BYTES, Rings};
use hawser_proto::Peer;
use hawser_proto::envelope::{Announcement, CARRIED_BYTES, Envelope, FrameKind};
use rustc_hash::FxHashSet;
use zerocopy::IntoBytes;

/// The longest message that goes through a ring unasked. Above it, chunks let both ends copy at once.
const RING_EAGER_BYTES: usize = 16 << 10;
/// A message to oneself has no second core to gain from, so it is copied up to a larger size.
const OWN_EAGER_BYTES: usize = 64 << 10;
/// Open MPI sends up to this much over TCP unasked, and programs count on that.
const NETWORK_SHORT_BYTES: usize = 64 << 10;
/// A network frame starts with the kind and the envelope.
const NETWORK_HEAD: usize = 1 + size_of::<Envelope>();
const MAX_CONTROL_BYTES: usize = size_of::<Announcement>() + CARRIED_BYTES;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Route {
    /// By the peer's rank within the node.
    Ring(u16),
    Network,
    Own,
}

/// A frame that carries no user data.
#[derive(Clone, Copy)]
pub(super) struct Control {
    kind: FrameKind,
    len: u8,
    envelope: Envelope,
    payload: [u8; MAX_CONTROL_BYTES],
}

impl Control {
    #[inline]
    pub fn new(kind: FrameKind, envelope: Envelope, parts: &[&[u8]]) -> Self {
        let (mut payload, mut len) = ([0; MAX_CONTROL_BYTES], 0);
        for part in parts {
            payload[len..len + part.len()].copy_from_slice(part);
            len += part.len();
        }
        Self { kind, len: len as u8, envelope, payload }
    }
}

pub(super) struct Links {
    pub me: Peer,
    /// For the ranks of this job. The processes of other jobs come after them, across the network.
    pub routes: Vec<Route>,
    pub rings: Option<Rings>,
    pub local_peers: Vec<Peer>,
    pub network: Option<Network>,
    /// The network may hold frames back.
    in_burst: bool,
    paused_by: FxHashSet<Peer>,
    /// The processes of other jobs that have said goodbye.
    pub parted: FxHashSet<Peer>,
}

impl Links {
    pub fn new(me: Peer, peers: u32, shared: Option<(Rings, Vec<Peer>)>, network: Option<Network>) -> Self {
        let (rings, local_peers) = shared.unzip();
        let local_peers = local_peers.unwrap_or_default();
        let mut routes = vec![Route::Network; peers as usize];
        for (peer, local) in local_peers.iter().zip(0..) {
            routes[peer.index()] = Route::Ring(local);
        }
        routes[me.index()] = Route::Own;
        Self {
            me,
            routes,
            rings,
            local_peers,
            network,
            in_burst: false,
            paused_by: FxHashSet::default(),
            parted: FxHashSet::default(),
        }
    }

    #[inline(always)]
    pub fn route(&self, peer: Peer) -> Route {
        self.routes.get(peer.index()).copied().unwrap_or(Route::Network)
    }

    pub fn is_of_other_job(&self, peer: Peer) -> bool {
        peer.index() >= self.routes.len()
    }

    #[inline(always)]
    pub fn rings(&mut self) -> &mut Rings {
        self.rings.as_mut().expect("a ring route has rings")
    }

    pub fn network(&mut self) -> &mut Network {
        self.network.as_mut().expect("a network route has a network")
    }

    /// The longest message that is sent before its receive is known.
    #[inline(always)]
    pub fn eager_limit(&mut self, route: Route) -> usize {
        match route {
            Route::Ring(_) => self.rings().max_payload().min(RING_EAGER_BYTES),
            Route::Network => Network::MAX_BODY,
            Route::Own => OWN_EAGER_BYTES,
        }
    }

    /// The longest message whose standard send should return before its receive is known.
    pub fn short_limit(&mut self, route: Route) -> usize {
        if route == Route::Network { NETWORK_SHORT_BYTES } else { self.eager_limit(route) }
    }

    /// Whether `to` has room for an unexpected message.
    #[inline(always)]
    pub fn is_welcome(&mut self, to: Peer, route: Route) -> bool {
        match route {
            Route::Ring(local) => !self.rings().is_congested(local.into()),
            Route::Network | Route::Own => self.paused_by.is_empty() || !self.is_paused_by(to),
        }
    }

    #[inline(never)]
    fn is_paused_by(&self, peer: Peer) -> bool {
        self.paused_by.contains(&peer)
    }

    pub fn set_paused(&mut self, by: Peer, paused: bool) {
        if paused {
            self.paused_by.insert(by)
        } else {
            self.paused_by.remove(&by)
        };
    }

    pub fn show_congestion(&mut self, congested: bool) {
        self.set_paused(self.me, congested);
        if let Some(segment) = self.rings.as_ref().map(Rings::segment) {
            segment.presence(segment.me()).set_congested(congested);
        }
    }

    /// Sends a whole message, if the peer and the transport both have room for it.
    #[inline(always)]
    pub fn try_eager(&mut self, to: Peer, envelope: Envelope, data: &UserBuf, may_wait: bool) -> bool {
        let route = self.route(to);
        (data.len() <= INLINE_BYTES || data.len() <= self.eager_limit(route))
            && self.is_welcome(to, route)
            && match route {
                Route::Ring(local) => {
                    self.rings().try_send(local.into(), FrameKind::Eager, envelope, data, 0..data.len())
                }
                Route::Network => self.try_network(to, FrameKind::Eager, envelope, data.clone(), may_wait),
                Route::Own => false,
            }
    }

    /// False if the transport is full.
    pub fn try_frame(&mut self, to: Peer, kind: FrameKind, envelope: Envelope, payload: &UserBuf) -> bool {
        if let Route::Ring(local) = self.route(to) {
            return self.rings().try_send(local.into(), kind, envelope, payload, 0..payload.len());
        }
        self.try_network(to, kind, envelope, payload.clone(), false)
    }

    /// It takes the payload by value, so that a caller's short path can keep its own in registers.
    #[inline(never)]
    pub fn try_network(
        &mut self,
        to: Peer,
        kind: FrameKind,
        envelope: Envelope,
        payload: UserBuf,
        may_wait: bool,
    ) -> bool {
        let mut head = [kind as u8; NETWORK_HEAD];
        head[1..].copy_from_slice(envelope.as_bytes());
        self.in_burst |= may_wait;
        match may_wait {
            true => self.network().send_coalesced(to, &head, &payload).is_ok(),
            false => self.network().send(to, &head, Some(&payload)).is_ok(),
        }
    }

    #[inline(always)]
    pub fn flush_coalesced(&mut self) {
        if self.in_burst {
            self.end_network_bursts();
        }
    }

    #[inline(never)]
    fn end_network_bursts(&mut self) {
        self.in_burst = false;
        self.network().flush_coalesced();
    }

    /// The same, with bytes of our own.
    pub fn try_bytes(&mut self, to: Peer, kind: FrameKind, envelope: Envelope, payload: &[u8]) -> bool {
        // SAFETY: both transports only read it, and only during this call.
        let payload = unsafe { UserBuf::from_raw(payload.as_ptr().cast_mut(), payload.len()) };
        self.try_frame(to, kind, envelope, &payload)
    }

    pub fn try_control(&mut self, to: Peer, frame: &Control) -> bool {
        self.try_bytes(to, frame.kind, frame.envelope, &frame.payload[..frame.len.into()])
    }
}
