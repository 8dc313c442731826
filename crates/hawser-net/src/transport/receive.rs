//! Taking in what has arrived: by a poll of everything, or straight from one peer.

use hawser_proto::envelope::{Envelope, FrameKind, parse};
use hawser_proto::{Error, Peer};

use super::credit::Credits;
use super::{Handler, Route, Transports};
use crate::shm::{Frame, SharedMemory};
use crate::{Notice, Sink};

/// How many times [`Transports::try_receive`] checks for a frame. Only a blocking call with a CPU of its own lingers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Linger(pub(crate) u32);

impl Linger {
    pub const NO: Self = Self(1);
    /// About as long as a poll takes, so that most frames find a waiter ready for them.
    pub const BETWEEN_POLLS: Self = Self(8);
    /// A few microseconds, in which nothing else is served.
    pub const BRIEFLY: Self = Self(128);
}

/// Why nothing was received directly.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Miss {
    /// No frame has come yet.
    Empty,
    /// Trying again will not help: post a receive, and poll.
    NeedsPoll,
}

impl Transports {
    /// Moves everything along once, and says whether anything happened.
    #[inline(always)]
    pub fn poll(&mut self, handler: &mut impl Handler) -> bool {
        let mut any = self.shm.as_mut().is_some_and(
            #[inline(always)]
            |shm| shm.poll(handler),
        );
        if self.network.is_some() {
            any |= self.poll_network(handler);
        }
        any | self.poll_loopback(handler)
    }

    /// Pauses a waiter, but no longer than until a frame has come through shared memory. Returns whether one has.
    #[inline(always)]
    pub fn await_any_frame(&mut self, Linger(checks): Linger) -> bool {
        for _ in 0..checks {
            if self.shm.as_mut().is_some_and(SharedMemory::has_any_frame) {
                return true;
            }
            std::hint::spin_loop();
        }
        false
    }

    /// Shows the frame that the next poll will deliver first, if one comes through a ring soon.
    #[inline]
    pub fn peek_any_frame(&mut self, linger: Linger) -> Option<Frame<'_>> {
        (!self.has_unsent() && self.await_any_frame(linger)).then_some(())?;
        self.shm().first_frame()
    }

    /// Whether `peer` is this rank, and all that it has sent itself is delivered.
    #[inline(always)]
    pub fn is_idle_self(&self, peer: Peer) -> bool {
        peer == self.me && !self.loopback.has_work()
    }

    /// Delivers only what this rank has sent itself.
    #[inline(always)]
    pub fn poll_loopback(&mut self, handler: &mut impl Handler) -> bool {
        let any = self.loopback.has_work();
        if any {
            self.arrivals = self.arrivals.wrapping_add(self.loopback.poll(self.me, handler));
        }
        any
    }

    #[inline(never)]
    fn poll_network(&mut self, handler: &mut impl Handler) -> bool {
        let Self { network: Some(network), credits, arrivals, .. } = self else { return false };
        let any = network.poll(&mut FromNetwork { handler, credits, arrivals });
        if self.credits.has_due() {
            self.send_credits();
        }
        any
    }

    /// If the next frame from `from` is an eager message or an RTS, shows it to `take` where it lies, and consumes it if that
    /// gives `Some`. A message that was refused may be shown again.
    #[inline(always)]
    pub fn try_receive<R>(
        &mut self,
        from: Peer,
        linger: Linger,
        take: impl Fn(Frame<'_>) -> Option<R>,
    ) -> Result<R, Miss> {
        let Some(&Route::SharedMemory(local)) = self.routes.get(from.index()) else {
            return Err(Miss::NeedsPoll);
        };
        self.shm().try_receive(local.into(), linger, take)
    }
}

/// Decodes the network's frames, and keeps the credits.
struct FromNetwork<'a, H> {
    handler: &'a mut H,
    credits: &'a mut Credits,
    arrivals: &'a mut u32,
}

impl<H: Handler> FromNetwork<'_, H> {
    fn arrival(&mut self) -> &mut H {
        *self.arrivals = self.arrivals.wrapping_add(1);
        self.handler
    }
}

impl<H: Handler> Sink for FromNetwork<'_, H> {
    fn frame(&mut self, from: Peer, bytes: &[u8]) {
        let (kind, rest) = parse::<u8>(bytes);
        let (envelope, payload) = parse::<Envelope>(rest);
        if kind == FrameKind::Credit as u8 {
            return self.credits.accept_grant(from, parse(payload).0);
        }
        self.arrival().frame(from, Frame { kind, envelope, payload });
        if FrameKind::from_byte(kind).is_message() {
            self.credits.note_message(from, payload.len());
        }
    }

    fn offer_done(&mut self, token: u64) {
        self.arrival().offer_done(token);
    }

    fn pull_done(&mut self, token: u64) {
        self.arrival().pull_done(token);
    }

    fn access_interrupted(&mut self, token: u64) {
        self.arrival().access_interrupted(token);
    }

    fn notice(&mut self, notice: Notice) {
        self.handler.notice(notice);
    }

    fn peer_failed(&mut self, peer: Peer, error: Error) {
        self.handler.peer_failed(peer, error);
    }
}
