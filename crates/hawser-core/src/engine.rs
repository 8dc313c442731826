//! The engine: everything that MPI does, short of waiting.
//!
//! It owns four parts, each of which depends only on those before it: [`comm`](crate::comm), [`p2p`](crate::p2p), and
//! then [`coll`](crate::coll) and [`rma`](crate::rma). It lends each what it needs, and polls them.
//! [`recovery`](crate::recovery) acts on all four after a death.

use hawser_net::Usage;
use hawser_net::transport::Transports;
use hawser_proto::{Error, Peer, Result, error};

use crate::coll::{Coll, Collectives};
use crate::comm::{Communicators, Groups};
use crate::objects::{CommId, Datatypes, Operations, RequestId, WinId};
use crate::p2p::{Attachment, Client, Event, Op, P2p, Phase, PointToPoint};
use crate::recovery::Recovery;
use crate::rma::{Rma, Windows};

pub struct Engine {
    pub comms: Communicators,
    pub groups: Groups,
    pub types: Datatypes,
    pub ops: Operations,
    pub(crate) p2p: PointToPoint,
    pub(crate) coll: Collectives,
    pub windows: Windows,
    pub(crate) recovery: Recovery,
    pub(crate) events: Vec<Event>,
}

// SAFETY: only counted communicators, and plans with their counted parts, keep it from being `Send`. No public call
// hands one out, and the crate keeps them only inside the engine, so all counts of one move to another thread together.
unsafe impl Send for Engine {}

impl Engine {
    /// `seed` differs between all processes that may ever meet.
    pub fn new(transports: Transports, seed: u64) -> Self {
        let comms = Communicators::new(transports.me(), transports.world_size(), seed);
        Self {
            p2p: PointToPoint::new(transports, comms.own()),
            comms,
            groups: Groups::default(),
            types: Datatypes::default(),
            ops: Operations::default(),
            coll: Collectives::default(),
            windows: Windows::default(),
            recovery: Recovery::default(),
            events: Vec::new(),
        }
    }

    #[inline]
    pub fn me(&self) -> Peer {
        self.p2p.transports.me()
    }

    #[inline]
    pub fn transports(&mut self) -> &mut Transports {
        &mut self.p2p.transports
    }

    /// The bytes that each transport and device has carried from this rank.
    pub fn usage(&self) -> Vec<Usage> {
        self.p2p.transports.usage()
    }

    #[inline(always)]
    pub fn p2p(&mut self) -> P2p<'_> {
        P2p { own: &mut self.p2p, comms: &self.comms }
    }

    /// For asking after requests.
    #[inline(always)]
    pub fn requests(&self) -> &PointToPoint {
        &self.p2p
    }

    #[inline(always)]
    pub fn coll(&mut self) -> Coll<'_> {
        let Self { coll: own, p2p, comms, types, ops, .. } = self;
        Coll { own, p2p, comms, types, ops }
    }

    #[inline(always)]
    pub fn rma(&mut self) -> Rma<'_> {
        Rma { windows: &mut self.windows, p2p: &mut self.p2p, comms: &self.comms, types: &self.types }
    }

    /// Moves everything along once, and says whether anything happened.
    #[inline]
    pub fn poll(&mut self) -> bool {
        let mut any = self.p2p.poll(&mut self.windows);
        if self.windows.has_deferred() {
            self.rma().settle();
        }
        if !self.p2p.state.wakeups.is_empty() || self.coll.is_copying() {
            self.coll().poll();
            any = true;
        }
        if let Some(events) = self.p2p.take_events() {
            self.note(events);
        }
        any
    }

    #[cold]
    pub(crate) fn note(&mut self, mut events: Vec<Event>) {
        loop {
            events.into_iter().for_each(|event| self.note_one(event));
            let has_acted = self.act_on_deaths();
            events = self.p2p.take_events().unwrap_or_default();
            if events.is_empty() && !has_acted {
                return;
            }
        }
    }

    fn note_one(&mut self, event: Event) {
        match event {
            Event::Recovery { from, piece, is_last } => self.accept_recovery(from, piece, is_last),
            Event::PeerFailed { peer, error, is_heard } => {
                let was_awaited = self.rma().fail_peer(peer, &error);
                let is_heard = is_heard || was_awaited || self.p2p().has_lost_probe();
                self.events.push(Event::PeerFailed { peer, error, is_heard });
            }
            event => self.events.push(event),
        }
    }

    /// What polls have come across that the runtime must pass on or act on.
    #[inline(always)]
    pub fn take_events(&mut self) -> Option<Vec<Event>> {
        (!self.events.is_empty()).then(|| std::mem::take(&mut self.events))
    }

    /// Gives `peer` up: whatever depends on it ends in `error`, and all else goes on.
    pub fn fail_peer(&mut self, peer: Peer, error: Error) {
        self.p2p.fail_peer(peer, error);
        let events = self.p2p.take_events().unwrap_or_default();
        self.note(events);
        self.coll().poll();
    }

    /// Starts a persistent request, other than a buffered send.
    pub fn start(&mut self, id: RequestId) -> Result<()> {
        let request = self.p2p.request(id)?;
        match (request.phase, &request.op) {
            (Phase::Inactive, Op::Collective { .. }) => {
                self.p2p.state.requests[id.0].phase = Phase::Active;
                self.coll().restart(id);
                Ok(())
            }
            (Phase::Inactive, _) => {
                self.p2p().restart(id);
                Ok(())
            }
            _ => Err(error!(Request, "request {} is active already, or is not persistent", id.0)),
        }
    }

    /// An active request carries on, and goes away when it is done.
    pub fn free_request(&mut self, id: RequestId) -> Result<()> {
        let request = self.p2p.request(id)?;
        if matches!(request.op, Op::Collective { .. })
            && request.is_persistent
            && request.phase != Phase::Active
        {
            self.coll().free(id);
        }
        self.p2p.free(id)
    }

    /// It lasts until its requests have ended.
    pub fn free_comm(&mut self, id: CommId) -> Result<()> {
        let is_given_up = self.comms.get(id).is_ok_and(|comm| comm.is_revoked.get() || comm.is_broken.get());
        let own = self.comms.get(id)?.context.get();
        for context in self.comms.release(id)? {
            if is_given_up && context == own {
                self.drop_messages_of(context);
            }
            (context.point_to_point()..=context.leaders())
                .for_each(|traffic| self.p2p.state.matcher.close(traffic));
        }
        self.p2p.detach_buffer(Attachment::Comm(id));
        Ok(())
    }

    /// Call it once every rank has flushed, and no transfer touches this rank's part any more.
    pub fn free_window(&mut self, id: WinId) -> Result<()> {
        let comm = self.rma().remove_window(id)?;
        self.free_comm(comm)
    }
}
