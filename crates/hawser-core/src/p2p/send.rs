//! A send that needs a request: choosing its protocol, and seeing a rendezvous through.

use std::time::Duration;

use hawser_data::{Scratch, UserBuf};
use hawser_net::transport::{Offer, OfferKind, Post, Urgency};
use hawser_proto::envelope::{Envelope, FrameKind, RTS_INLINE_BYTES, Rts};
use hawser_proto::{Peer, Result};
use slotmap::{Key, new_key_type};
use zerocopy::IntoBytes;

use super::backlog::{Frame, Payload, Queued};
use super::bsend::{Attachment, Charge};
use super::{Mode, Op, Owner, PointToPoint, Request, State};
use crate::comm::Comm;
use crate::objects::RequestId;

new_key_type! {
    /// Names a send on the wire, from its RTS to its end.
    pub(crate) struct SendKey;
}

pub(crate) struct Send {
    pub peer: Peer,
    pub envelope: Envelope,
    pub data: UserBuf,
    pub(super) mode: Mode,
    pub(super) stage: Stage,
    /// What `data` lies in, if the program's send has returned.
    pub(super) copy: Option<Box<SendCopy>>,
}

#[derive(Clone, Copy)]
pub(super) enum Stage {
    New,
    /// With its number in the peer's backlog.
    Queued(u32),
    Rendezvous(SendKey),
}

pub(super) struct SendCopy {
    _memory: Box<Scratch>,
    /// `None` if flow control pays for it, and not an attached buffer.
    charge: Option<Charge>,
}

/// A send whose RTS is out.
pub(super) struct Rendezvous {
    pub request: RequestId,
    /// `None` if the data went with the RTS.
    pub offer: Option<Offer>,
    /// It is short, and waits for its receive only because flow control says so.
    pub is_throttled: bool,
    /// It is short, and waits for its receive only to save a copy. Holds when a wait first came upon it.
    pub lent_since: Option<Option<Duration>>,
}

#[derive(Clone, Copy, PartialEq)]
enum Protocol {
    Eager,
    /// The same, past a full unexpected queue.
    EagerOnOverdraft,
    /// An RTS that brings the data, so that its send takes one round trip.
    Synchronous,
    Rendezvous,
    /// The program's send returns now, as it would on other MPIs.
    RendezvousFromCopy,
    Throttled,
    Lent,
}

impl Op {
    #[inline(always)]
    pub(crate) fn send(peer: Peer, envelope: Envelope, data: UserBuf, mode: Mode) -> Self {
        Self::Send(Send { peer, envelope, data, mode, stage: Stage::New, copy: None })
    }
}

/// A send's data, packed into memory of our own. A long one is made without the engine's lock.
pub struct Packed {
    pub(super) memory: Box<Scratch>,
    /// Valid for as long as `memory` is kept.
    pub(super) data: UserBuf,
}

impl Packed {
    pub fn new(data: &UserBuf) -> Result<Self> {
        let memory = Box::new(Scratch::new(data.len())?);
        // SAFETY: whoever takes the buffer gives the memory to a request that lasts as long as the transfer from it.
        let copy = unsafe { memory.lend(data.len()) };
        copy.copy_from(data);
        Ok(Self { memory, data: copy })
    }
}

impl State {
    /// Makes the request that carries on with `copy` once the program's send has returned.
    pub(super) fn add_copied_send(
        &mut self,
        comm: &Comm,
        (peer, envelope): (Peer, Envelope),
        Packed { memory, data }: Packed,
        buffer: Option<Attachment>,
    ) -> RequestId {
        let len = data.len();
        let id = self.add_detached(comm, Op::send(peer, envelope, data, Mode::Standard));
        let charge = buffer.map(|buffer| self.buffers.charge(buffer, id, len));
        if charge.is_none() {
            self.flow.charge_copy(len);
        }
        self.requests[id.0].as_send().copy = Some(Box::new(SendCopy { _memory: memory, charge }));
        id
    }

    /// Completes a standard send, and returns the request that takes its place.
    pub(super) fn continue_from_copy(&mut self, id: RequestId, copy: Packed) -> RequestId {
        let request = &mut self.requests[id.0];
        let (comm, &mut Send { peer, envelope, stage, .. }) = (request.comm.clone(), request.as_send());
        let successor = self.add_copied_send(&comm, (peer, envelope), copy, None);
        self.requests[successor.0].as_send().stage = stage;
        self.complete(id);
        successor
    }

    pub(super) fn release_copy(&mut self, send: RequestId, copy: &SendCopy, len: usize) {
        match copy.charge {
            Some(charge) => self.release_buffer(send, charge, len),
            None => self.flow.release_copy(len),
        }
    }

    /// The receiver has pulled what it wanted.
    pub(super) fn end_offer(&mut self, key: SendKey) {
        let Rendezvous { request, is_throttled, .. } =
            self.rendezvous.remove(key).expect("an offer ends once");
        self.flow.note_send_ended(is_throttled);
        self.complete(request);
    }
}

impl PointToPoint {
    /// Starts a standard send for a request of the library's own.
    pub(crate) fn send_for(
        &mut self,
        owner: Owner,
        comm: &Comm,
        to: Peer,
        envelope: Envelope,
        data: UserBuf,
    ) -> RequestId {
        let id = self.state.add(Request::new(comm, owner, Op::send(to, envelope, data, Mode::Standard)));
        self.send_in_order(id);
        id
    }

    pub(super) fn send_in_order(&mut self, id: RequestId) {
        let Send { peer: to, mode, .. } = *self.state.requests[id.0].as_send();
        assert_ne!(mode, Mode::Buffered, "a buffered send starts from its copy");
        if self.state.has_faults
            && let Some(error) = self.state.obstacle(&self.state.requests[id.0].comm, Some(to))
        {
            return self.state.complete_with_error(id, error);
        }
        let left = if self.backlogs.has(to) { Some(Queued::Send(id)) } else { self.transmit(id) };
        left.into_iter().for_each(|item| self.enqueue(to, item));
    }

    fn choose_protocol(&mut self, id: RequestId) -> Protocol {
        let request = &mut self.state.requests[id.0];
        let (owner, send, flow) = (request.owner, request.as_send(), &self.state.flow);
        let (len, limits) = (send.data.len(), self.transports.limits(send.peer));
        if len > limits.buffered_bytes {
            // A collective's receiver counts on a pull from here, to reduce on the way.
            let goes_whole = send.mode == Mode::Standard
                && !matches!(owner, Owner::Collective(_))
                && self.transports.prefers_eager(send.peer, &send.data)
                && !self.transports.is_congested(send.peer);
            return if goes_whole { Protocol::Eager } else { Protocol::Rendezvous };
        }
        if send.mode == Mode::Synchronous && len <= RTS_INLINE_BYTES {
            return Protocol::Rendezvous;
        }
        let (fits, is_congested) = (len <= limits.eager_bytes, self.transports.is_congested(send.peer));
        if send.mode == Mode::Synchronous {
            let is_carried = size_of::<Rts>() + len <= limits.eager_bytes
                && !is_congested
                && !self.transports.prefers_lending(send.peer, &send.data);
            return if is_carried { Protocol::Synchronous } else { Protocol::Rendezvous };
        }
        let is_watched = !matches!(owner, Owner::Detached | Owner::Abandoned);
        match owner {
            // An empty message needs no buffer on any MPI, and programs pass tokens that way.
            _ if send.mode == Mode::Unbuffered && len > 0 && is_watched && !flow.has_overdraft() => {
                Protocol::Throttled
            }
            _ if is_watched && !is_congested && self.transports.prefers_lending(send.peer, &send.data) => {
                Protocol::Lent
            }
            _ if fits && !is_congested => Protocol::Eager,
            _ if fits && flow.can_overdraw(len) => Protocol::EagerOnOverdraft,
            // Nobody waits for the first two, and a collective may always wait.
            Owner::Detached | Owner::Abandoned => Protocol::Rendezvous,
            Owner::Collective(_) if len > limits.frame_bytes => Protocol::Rendezvous,
            _ if flow.can_copy(is_congested) => Protocol::RendezvousFromCopy,
            _ => Protocol::Throttled,
        }
    }

    /// Returns what is left to send if the transport is full.
    pub(super) fn transmit(&mut self, id: RequestId) -> Option<Queued> {
        let protocol = self.choose_protocol(id);
        let &mut Send { peer, envelope, ref data, .. } = self.state.requests[id.0].as_send();
        match protocol {
            Protocol::Eager | Protocol::EagerOnOverdraft => {
                if self.transports.try_send(peer, FrameKind::Eager, envelope, data) == Post::Retry {
                    return Some(Queued::Send(id));
                }
                if protocol == Protocol::EagerOnOverdraft {
                    self.state.flow.overdraw(data.len());
                }
                self.state.complete(id);
                None
            }
            Protocol::Synchronous => self.send_rts_with_data(id),
            Protocol::RendezvousFromCopy => {
                // With no memory for a copy, the send simply waits for its receive.
                let id = Packed::new(data).map_or(id, |copy| self.state.continue_from_copy(id, copy));
                self.send_rts(id, protocol)
            }
            Protocol::Rendezvous | Protocol::Throttled | Protocol::Lent => self.send_rts(id, protocol),
        }
    }

    /// If the transport is full, the send chooses its protocol again later, since the limits may change meanwhile.
    fn send_rts_with_data(&mut self, id: RequestId) -> Option<Queued> {
        let key = self.state.rendezvous.insert(Rendezvous {
            request: id,
            offer: None,
            is_throttled: false,
            lent_since: None,
        });
        let send = self.state.requests[id.0].as_send();
        let payload = send
            .data
            .to_vec_after(Rts { send: key.data().as_ffi(), bytes: send.data.len() as u64 }.as_bytes());
        if self.transports.try_send_bytes(send.peer, FrameKind::Rts, send.envelope, &payload) == Post::Retry {
            self.state.rendezvous.remove(key);
            return Some(Queued::Send(id));
        }
        send.stage = Stage::Rendezvous(key);
        self.state.flow.note_send_began(false);
        self.transports.begin_wait(send.peer, Urgency::Low);
        None
    }

    /// Returns the frame if the transport is full.
    fn send_rts(&mut self, id: RequestId, protocol: Protocol) -> Option<Queued> {
        let (is_throttled, lent_since) =
            (protocol == Protocol::Throttled, (protocol == Protocol::Lent).then_some(None));
        self.state.flow.may_have_lent |= lent_since.is_some();
        let key =
            self.state.rendezvous.insert(Rendezvous { request: id, offer: None, is_throttled, lent_since });
        let send = self.state.requests[id.0].as_send();
        send.stage = Stage::Rendezvous(key);
        self.state.flow.note_send_began(is_throttled);
        let (peer, envelope, len) = (send.peer, send.envelope, send.data.len());
        let mut payload = [0; size_of::<Rts>() + RTS_INLINE_BYTES];
        let (header, rest) = payload.split_at_mut(size_of::<Rts>());
        let is_inline = len <= RTS_INLINE_BYTES && !self.transports.prefers_lending(peer, &send.data);
        let bytes = len as u64 | if is_inline { 0 } else { Rts::OFFERED };
        header.copy_from_slice(Rts { send: key.data().as_ffi(), bytes }.as_bytes());
        let used = if is_inline {
            send.data.read_at(0, &mut rest[..len]);
            self.transports.begin_wait(peer, Urgency::Low);
            len
        } else {
            let kind = match protocol {
                Protocol::Throttled => OfferKind::Movable,
                Protocol::Lent => OfferKind::Lent,
                _ => OfferKind::Plain,
            };
            let offer =
                self.transports.offer(peer, send.data.clone(), kind, super::receive::offer_token(key));
            self.state.rendezvous[key].offer = Some(offer);
            rest[..size_of::<Offer>()].copy_from_slice(offer.as_bytes());
            size_of::<Offer>()
        };
        let (kind, payload) = (FrameKind::Rts, &payload[..size_of::<Rts>() + used]);
        (self.transports.try_send_bytes(peer, kind, envelope, payload) == Post::Retry).then(|| {
            Queued::Frame(Box::new(Frame {
                kind,
                envelope,
                payload: Payload::Bytes(payload.into()),
                token: None,
            }))
        })
    }

    /// For an RTS that needs no pull: its data was inline, or it has been dropped.
    pub(super) fn end_rendezvous(&mut self, key: SendKey, is_cancelled: bool) {
        let Some(Rendezvous { request, offer, is_throttled, .. }) = self.state.rendezvous.remove(key) else {
            return;
        };
        let peer = self.state.requests[request.0].as_send().peer;
        match offer {
            Some(offer) => self.transports.withdraw(peer, offer),
            None => self.transports.end_wait(peer, Urgency::Low),
        }
        self.state.flow.note_send_ended(is_throttled);
        if is_cancelled { self.state.complete_cancelled(request) } else { self.state.complete(request) }
    }

    pub(super) fn cancel_send(&mut self, id: RequestId) {
        let &mut Send { peer, envelope, stage, .. } = self.state.requests[id.0].as_send();
        match stage {
            Stage::New => unreachable!("an active send is queued or has its RTS out"),
            Stage::Queued(number) => {
                self.backlogs.cancel(peer, number);
                self.state.complete_cancelled(id);
            }
            Stage::Rendezvous(key) => {
                // Its receiver may drop it now, so no overdraft may let it end as if it had been sent.
                self.state.flow.note_send_ended(std::mem::take(&mut self.state.rendezvous[key].is_throttled));
                self.state.rendezvous[key].lent_since = None;
                self.send_control(peer, FrameKind::Cancel, envelope, key.data().as_ffi().as_bytes());
            }
        }
    }
}
