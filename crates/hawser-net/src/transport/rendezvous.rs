//! Offers and pulls: the one way in which long data moves, for messages and for one-sided transfers.

use hawser_data::{Kernel, UserBuf};
use hawser_proto::Peer;
use hawser_sys::float_mode::FloatMode;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout, transmute};

use super::{Route, Transports};
use crate::shm::Whereabouts;

/// Names a buffer that one peer may pull from, once. It travels in the offering side's own frames.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Offer {
    /// A stale one names nothing: it carries a generation, or is never used twice.
    pub(crate) id: u64,
    /// Where a peer on this host may read the data.
    pub(crate) place: Whereabouts,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OfferKind {
    /// It is done once the buffer is free.
    Plain,
    /// The same, and [`Transports::replace_offered_data`] may move the data.
    Movable,
    /// The same, once [`Transports::recall`] has said so. Until then the peer can read it with no help.
    Lent,
    /// It is done only once the data is in the peer's buffer.
    Confirmed,
}

/// Makes a pull reduce each piece as it arrives, which saves a pass over memory.
pub struct FusedReduce {
    pub kernel: Kernel,
    pub mode: FloatMode,
    /// The other operand.
    pub own: UserBuf,
    pub own_is_left: bool,
}

impl FusedReduce {
    pub(crate) fn apply(&self, offset: usize, piece: &[u8], result: &UserBuf) {
        // SAFETY: the kernel only reads this operand, and only during this call.
        let theirs = unsafe { UserBuf::from_slice(piece) };
        let own = self.own.part(offset, piece.len());
        let (left, right) = if self.own_is_left { (&own, &theirs) } else { (&theirs, &own) };
        self.mode.during(|| self.kernel.apply(left, right, &result.part(offset, piece.len())));
    }
}

impl Transports {
    /// Lends `data` until [`super::Handler::offer_done`] gives `token` back. Nothing is sent yet.
    pub fn offer(&mut self, to: Peer, data: UserBuf, kind: OfferKind, token: u64) -> Offer {
        match self.route(to) {
            Route::SharedMemory(local) => self.shm().offer(local.into(), data, kind, token),
            Route::Network => {
                let offer = self.routed_network().offer(to, data, token);
                if kind != OfferKind::Movable {
                    self.routed_network().grant_early(&offer);
                }
                Offer { id: transmute!(offer), place: Whereabouts::HIDDEN }
            }
            Route::Loopback => Offer { id: self.loopback.offer(data, token), place: Whereabouts::HIDDEN },
            Route::Failed => Offer::new_zeroed(),
        }
    }

    /// Whether the peer would read an offer of `data` for less than it costs to copy it through a frame.
    #[inline]
    pub fn prefers_lending(&mut self, to: Peer, data: &UserBuf) -> bool {
        self.route(to) == Route::Network && self.routed_network().prefers_reading(to, data)
    }

    /// Asks for a lent offer back, and returns whether that has come. It never does if the peer has begun to pull.
    pub fn recall(&mut self, to: Peer, offer: Offer) -> bool {
        self.route(to) == Route::Network && self.routed_network().recall(&transmute!(offer.id))
    }

    /// Lets a copy stand in for the data of a movable offer. False if it is too late for that.
    pub fn replace_offered_data(&mut self, to: Peer, offer: Offer, copy: UserBuf) -> bool {
        match self.route(to) {
            Route::SharedMemory(_) => self.shm().replace_offered_data(offer, copy),
            Route::Network => self.routed_network().replace_offered_data(&transmute!(offer.id), copy),
            Route::Loopback => self.loopback.replace_offered_data(offer.id, copy),
            Route::Failed => false,
        }
    }

    /// Forgets an offer that the peer will never pull from.
    pub fn withdraw(&mut self, to: Peer, offer: Offer) {
        match self.route(to) {
            Route::SharedMemory(_) => self.shm().withdraw(offer),
            Route::Network => self.routed_network().withdraw(&transmute!(offer.id)),
            Route::Loopback => self.loopback.withdraw(offer.id),
            Route::Failed => {}
        }
    }

    /// Fills `into` from the start of an offer. Returns true if that is done already; otherwise
    /// [`super::Handler::pull_done`] gives `token` back.
    #[must_use]
    pub fn pull(
        &mut self,
        from: Peer,
        offer: Offer,
        into: UserBuf,
        reduce: Option<Box<FusedReduce>>,
        token: u64,
    ) -> bool {
        let (route, bytes) = (self.route(from), into.len());
        assert!(reduce.is_none() || matches!(route, Route::SharedMemory(_) | Route::Failed), "see `Limits`");
        match route {
            Route::SharedMemory(local) => return self.shm().pull(local.into(), offer, into, reduce, token),
            Route::Network => {
                self.routed_network().pull(from, &transmute!(offer.id), into, bytes, token);
                self.credits.note_rendezvous(from, bytes);
            }
            Route::Loopback => self.loopback.pull(offer.id, into, token),
            Route::Failed => {}
        }
        false
    }
}
