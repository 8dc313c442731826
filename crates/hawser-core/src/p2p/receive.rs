//! What happens to a frame that has arrived: matching, the unexpected queue, and delivery to a receive.

use hawser_data::UserBuf;
use hawser_net::Notice;
use hawser_net::transport::{Frame, INLINE_BYTES};
use hawser_net::transport::{Handler, Offer, OfferKind};
use hawser_proto::envelope::{ANY, Envelope, FrameKind, RTS_INLINE_BYTES, Rts, parse};
use hawser_proto::{Error, Peer, error};
use hawser_sys::heap::on_own_heap;
use slotmap::{Key, KeyData};

use super::send::SendKey;
use super::{
    Client, Deferred, Event, News, Op, Owner, Phase, PointToPoint, Receive, Request, State, Status, Target,
};
use crate::comm::{Comm, Context};
use crate::objects::RequestId;

/// An emptied index of unexpected RTS frames keeps room for this many.
const KEPT_RTS: usize = 1 << 14;
/// At the transports, smaller tokens are the client's.
const FIRST_OWN_TOKEN: u64 = 1 << 32;

pub(super) fn offer_token(send: SendKey) -> u64 {
    let token = send.data().as_ffi();
    assert!(token >= FIRST_OWN_TOKEN, "a key's generation is in its upper half, and is not zero");
    token
}

/// A sender's open ids differ without their generations, and there may be millions.
fn index_key((from, send): (Peer, u64)) -> (Peer, u32) {
    (from, send as u32)
}

/// A message with no receive yet.
pub(crate) struct Unexpected {
    pub from: Peer,
    pub bytes: usize,
    data: Data,
}

enum Data {
    Inline([u8; INLINE_BYTES]),
    Heap(Box<[u8]>),
    /// It came with an RTS, whose sender waits to hear of the match.
    InRts {
        send: u64,
        bytes: [u8; RTS_INLINE_BYTES],
    },
    /// The same, for more data.
    InLongRts {
        send: u64,
        bytes: Box<[u8]>,
    },
    /// It is still at the sender.
    Offered {
        send: u64,
        offer: Offer,
    },
}

impl Unexpected {
    fn from_rts(from: Peer, payload: &[u8]) -> Self {
        let (Rts { send, bytes }, rest) = parse(payload);
        let data = match bytes & Rts::OFFERED {
            0 if rest.len() > RTS_INLINE_BYTES => Data::InLongRts { send, bytes: rest.into() },
            0 => Data::InRts { send, bytes: padded(rest) },
            _ => Data::Offered { send, offer: parse(rest).0 },
        };
        Self { from, bytes: (bytes & !Rts::OFFERED) as usize, data }
    }

    /// The sender and its id for the message, if it came as an RTS.
    fn rts(&self) -> Option<(Peer, u64)> {
        match self.data {
            Data::InRts { send, .. } | Data::InLongRts { send, .. } | Data::Offered { send, .. } => {
                Some((self.from, send))
            }
            _ => None,
        }
    }

    fn heap_bytes(&self) -> usize {
        if let Data::Heap(heap) | Data::InLongRts { bytes: heap, .. } = &self.data { heap.len() } else { 0 }
    }
}

fn padded<const N: usize>(bytes: &[u8]) -> [u8; N] {
    let mut padded = [0; N];
    padded[..bytes.len()].copy_from_slice(bytes);
    padded
}

/// Takes what a poll of the transports finds.
pub(super) struct Arrivals<'a, C> {
    pub state: &'a mut State,
    pub client: &'a mut C,
}

impl<C: Client> Handler for Arrivals<'_, C> {
    /// Stopping once nothing more is expected leaves the next message in the transport, from where its receive can
    /// take it with one copy.
    #[inline(always)]
    fn frame(&mut self, from: Peer, Frame { kind, envelope, payload }: Frame<'_>) -> bool {
        if kind == FrameKind::Eager as u8 {
            self.state.accept_eager(from, &envelope, payload)
        } else {
            self.state.accept_other(from, kind, envelope, payload, self.client)
        }
    }

    fn offer_done(&mut self, token: u64) {
        match u32::try_from(token) {
            Ok(token) => self.client.done(token),
            Err(_) => self.state.end_offer(KeyData::from_ffi(token).into()),
        }
    }

    fn pull_done(&mut self, token: u64) {
        match u32::try_from(token) {
            Ok(token) => self.client.done(token),
            Err(_) => self.state.complete(RequestId((token - FIRST_OWN_TOKEN) as u32)),
        }
    }

    fn access_interrupted(&mut self, token: u64) {
        self.client.interrupted(token as u32);
    }

    fn notice(&mut self, notice: Notice) {
        self.state.events.push(Event::News(News::Own(notice)));
    }

    fn peer_failed(&mut self, peer: Peer, error: Error) {
        self.state.deferred.push_back(Deferred::Fail(peer, error));
    }
}

impl State {
    /// Returns whether to read on.
    #[inline(always)]
    fn accept_eager(&mut self, from: Peer, envelope: &Envelope, payload: &[u8]) -> bool {
        let Some(receive) = self.matcher.take_receive(envelope) else {
            return self.queue_eager(from, envelope, payload);
        };
        self.fill(receive, from, envelope, payload);
        !self.matcher.is_empty()
    }

    /// Returns whether to read on. A probe that has its answer need not wait for the sender's next cache line.
    #[inline(never)]
    fn queue_eager(&mut self, from: Peer, envelope: &Envelope, payload: &[u8]) -> bool {
        let bytes = payload.len();
        let data = match bytes {
            ..=INLINE_BYTES => Data::Inline(padded(payload)),
            // Otherwise the queue could reach its limit once in each heap.
            _ if self.flow.is_queue_long() => Data::Heap(on_own_heap(|| payload.into())),
            _ => Data::Heap(payload.into()),
        };
        self.queue_unexpected(envelope, Unexpected { from, bytes, data });
        self.probed.take_if(|wanted| wanted.accepts(envelope)).is_none()
    }

    #[inline(always)]
    fn queue_unexpected(&mut self, envelope: &Envelope, message: Unexpected) {
        self.charge_unexpected(message.heap_bytes());
        let (rts, place) = (message.rts(), self.matcher.queue_unexpected(envelope, message));
        if let Some(rts) = rts {
            self.unexpected_rts.insert(index_key(rts), place);
        }
        if Context::is_partitioned(envelope.context) {
            self.deferred.push_back(Deferred::ReceiveRuns(envelope.context));
        }
    }

    /// For a message that has been taken out of the unexpected queue for good.
    #[inline(always)]
    fn forget_unexpected(&mut self, message: &Unexpected) {
        self.release_unexpected(message.heap_bytes());
        if let Some(rts) = message.rts() {
            self.unexpected_rts.remove(&index_key(rts));
            if self.unexpected_rts.is_empty() {
                self.unexpected_rts.shrink_to(KEPT_RTS);
            }
        }
    }

    /// Receives the oldest unexpected message that `pattern` accepts, if it is an eager one that fits.
    #[inline]
    pub(super) fn take_queued_eager(&mut self, pattern: &Envelope, into: &UserBuf) -> Option<Status> {
        let fits = |message: &Unexpected| message.rts().is_none() && message.bytes <= into.len();
        let (envelope, message) = self.matcher.take_message_if(pattern, fits)?;
        self.release_unexpected(message.heap_bytes());
        match &message.data {
            Data::Inline(inline) => into.write_at(0, &inline[..message.bytes]),
            Data::Heap(heap) => into.write_at(0, heap),
            Data::InRts { .. } | Data::InLongRts { .. } | Data::Offered { .. } => {
                unreachable!("it is no RTS")
            }
        }
        Some(Status::of(&envelope, message.bytes))
    }

    /// Drops the oldest unexpected message of a context, and returns its envelope, sender and length.
    pub fn drop_unexpected(&mut self, context: u64) -> Option<(Envelope, Peer, usize)> {
        let (envelope, message) = self.matcher.take_message(&Envelope { context, source: ANY, tag: ANY })?;
        self.forget_unexpected(&message);
        Some((envelope, message.from, message.bytes))
    }

    /// Drops the eager messages of a context in which nothing more will be received. Each RTS stays until its sender
    /// cancels it.
    pub fn drop_eager_messages(&mut self, context: u64) {
        let mut kept = Vec::new();
        while let Some((envelope, message)) =
            self.matcher.take_message(&Envelope { context, source: ANY, tag: ANY })
        {
            self.forget_unexpected(&message);
            kept.extend(message.rts().map(|_| (envelope, message)));
        }
        kept.into_iter().for_each(|(envelope, message)| self.queue_unexpected(&envelope, message));
    }

    /// Returns whether to read on, which is so unless the frame needs an answer.
    #[inline(never)]
    fn accept_other(
        &mut self,
        from: Peer,
        kind: u8,
        envelope: Envelope,
        payload: &[u8],
        client: &mut impl Client,
    ) -> bool {
        let send = || parse::<u64>(payload).0;
        let end =
            |is_cancelled| Deferred::EndRendezvous { send: KeyData::from_ffi(send()).into(), is_cancelled };
        let reply = |kind| Deferred::Reply { to: from, kind, envelope, send: send() };
        match FrameKind::from_byte(kind) {
            _ if self.failure_of(from).is_some() => {}
            FrameKind::Rts => {
                let read = || Unexpected::from_rts(from, payload);
                let message = if self.flow.is_queue_long() { on_own_heap(read) } else { read() };
                match self.matcher.take_receive(&envelope) {
                    Some(receive) => self.deliver(receive, &envelope, message),
                    None => self.queue_unexpected(&envelope, message),
                }
            }
            FrameKind::Matched => self.deferred.push_back(end(false)),
            FrameKind::Cancelled => self.deferred.push_back(end(true)),
            FrameKind::Cancel if self.drop_rts(envelope.context, (from, send())) => {
                self.deferred.push_back(reply(FrameKind::Cancelled))
            }
            FrameKind::MatchQuery if self.unexpected_rts.contains_key(&index_key((from, send()))) => {
                self.deferred.push_back(reply(FrameKind::Unmatched))
            }
            FrameKind::Cancel | FrameKind::MatchQuery => {}
            FrameKind::Unmatched => self.note_unmatched(KeyData::from_ffi(send()).into(), envelope.context),
            kind @ (FrameKind::WaitQuery | FrameKind::WaitReply | FrameKind::Overdraft) => {
                self.flow.accept(from, kind, envelope.context, payload)
            }
            FrameKind::Notice if envelope.context == super::NOTE_CONTEXT => {
                self.notes.push_back((from, payload.into(), envelope.tag == 0))
            }
            FrameKind::Notice => self.events.push(Event::News(News::Relayed(payload.into()))),
            FrameKind::Finalized => self.deferred.push_back(Deferred::Finalized(from)),
            FrameKind::Recovery => {
                self.events.push(Event::Recovery { from, piece: payload.into(), is_last: envelope.tag == 0 })
            }
            FrameKind::OneSided => client.frame(from, envelope, payload),
            other => unreachable!("{other:?} is handled below this"),
        }
        self.deferred.is_empty() && !client.has_deferred()
    }

    /// False if it has been matched.
    fn drop_rts(&mut self, context: u64, rts: (Peer, u64)) -> bool {
        let Some(&place) = self.unexpected_rts.get(&index_key(rts)) else { return false };
        let message = self.matcher.cancel_message(context, place, |message| message.rts() == Some(rts));
        message.map(|message| self.forget_unexpected(&message)).is_some()
    }

    /// Starts a receive for a request of the library's own.
    pub fn receive_for(
        &mut self,
        owner: Owner,
        comm: &Comm,
        from: Option<Peer>,
        pattern: Envelope,
        into: Target,
    ) -> RequestId {
        let id = self.add(Request::new(comm, owner, Op::receive(from, pattern, into)));
        self.begin_receive(id, from, pattern);
        id
    }

    #[inline(always)]
    pub(super) fn begin_receive(&mut self, id: RequestId, from: Option<Peer>, pattern: Envelope) {
        if self.matcher.has_no_messages(pattern.context) && !self.has_faults
            || !self.match_at_once(id, from, pattern)
        {
            self.requests[id.0].as_receive().place = self.matcher.post(&pattern, id);
        }
    }

    /// False if the receive must be posted.
    #[inline(never)]
    fn match_at_once(&mut self, id: RequestId, from: Option<Peer>, pattern: Envelope) -> bool {
        if let Some((envelope, message)) = self.matcher.take_message(&pattern) {
            self.deliver_unexpected(id, &envelope, message);
            return true;
        }
        self.has_faults && self.fail_at_once(id, from)
    }

    #[cold]
    fn fail_at_once(&mut self, id: RequestId, from: Option<Peer>) -> bool {
        let obstacle = self.obstacle(&self.requests[id.0].comm, from).filter(|_| !self.try_stall(id));
        obstacle.map(|error| self.complete_with_error(id, error)).is_some()
    }

    /// Whether a receive is still unmatched.
    pub fn is_posted(&mut self, id: RequestId) -> bool {
        let &mut Receive { pattern, place, .. } = self.requests[id.0].as_receive();
        self.matcher.is_posted(pattern.context, place, |&posted| posted == id)
    }

    /// Takes a receive out of the posted queue. False if it has matched.
    pub(super) fn unpost(&mut self, id: RequestId) -> bool {
        let &mut Receive { pattern, place, .. } = self.requests[id.0].as_receive();
        self.matcher.cancel_receive(pattern.context, place, |&posted| posted == id).is_some()
    }

    #[inline(always)]
    pub(super) fn deliver_unexpected(
        &mut self,
        receive: RequestId,
        envelope: &Envelope,
        message: Unexpected,
    ) {
        self.forget_unexpected(&message);
        self.deliver(receive, envelope, message);
    }

    fn deliver(
        &mut self,
        receive: RequestId,
        envelope: &Envelope,
        Unexpected { from, bytes, data }: Unexpected,
    ) {
        match data {
            Data::Inline(inline) => self.fill(receive, from, envelope, &inline[..bytes]),
            Data::Heap(heap) => self.fill(receive, from, envelope, &heap),
            Data::InRts { send, bytes: inline } => {
                self.fill_and_reply(receive, from, envelope, send, &inline[..bytes])
            }
            Data::InLongRts { send, bytes } => self.fill_and_reply(receive, from, envelope, send, &bytes),
            Data::Offered { offer, .. } => {
                self.note_match(receive, from, envelope, bytes);
                let request = &mut self.requests[receive.0];
                (request.phase, request.as_receive().source) = (Phase::Active, Some(from));
                self.deferred.push_back(Deferred::Pull { receive, offer });
            }
        }
    }

    fn fill_and_reply(&mut self, receive: RequestId, to: Peer, envelope: &Envelope, send: u64, data: &[u8]) {
        self.fill(receive, to, envelope, data);
        self.deferred.push_back(Deferred::Reply { to, kind: FrameKind::Matched, envelope: *envelope, send });
    }

    #[inline(always)]
    fn fill(&mut self, receive: RequestId, from: Peer, envelope: &Envelope, payload: &[u8]) {
        let (buffer, kept) = self.note_match(receive, from, envelope, payload.len());
        buffer.write_at(0, &payload[..kept]);
        self.complete(receive);
    }

    /// Sets the receive's status, and returns its buffer and how many bytes fit.
    #[inline(always)]
    fn note_match(
        &mut self,
        id: RequestId,
        from: Peer,
        envelope: &Envelope,
        bytes: usize,
    ) -> (&UserBuf, usize) {
        let Request { op: Op::Receive(receive), status, error, owner, .. } = &mut self.requests[id.0] else {
            unreachable!("only a receive is matched")
        };
        let buffer = &receive.target.buffer;
        let kept = bytes.min(buffer.len());
        *status = Status::of(envelope, kept);
        if kept < bytes || buffer.contiguous().is_none() && buffer.is_cut_at(bytes) {
            (*error, self.has_errors) = (Some(misfit(*owner, buffer.len(), from, envelope, bytes)), true);
        }
        (buffer, kept)
    }
}

#[cold]
#[inline(never)]
fn misfit(owner: Owner, room: usize, Peer(sender): Peer, envelope: &Envelope, bytes: usize) -> Error {
    if bytes <= room {
        return error!(
            Type,
            "the {bytes} bytes that rank {sender} sent end within an element of the receive's datatype"
        );
    }
    let which = match owner {
        Owner::Collective(_) => "in a collective".into(),
        _ => format!("with tag {}", envelope.tag),
    };
    let alias = match envelope.source {
        source if source as u32 == sender => String::new(),
        source => format!(" (rank {source} of the communicator)"),
    };
    error!(
        Truncate,
        "message truncated: rank {sender}{alias} sent {bytes} bytes {which}, but the receive buffer holds {room} bytes"
    )
}

impl PointToPoint {
    /// Fetches the data of an RTS that `id` has matched.
    pub(super) fn pull(&mut self, id: RequestId, offer: Offer) {
        let request = &mut self.state.requests[id.0];
        let (bytes, Receive { source, target, .. }) = (request.status.bytes, request.as_receive());
        let (from, into, reduce) =
            (source.expect("it has matched"), target.buffer.part(0, bytes), target.reduce.take());
        if crate::profile::is_on() {
            *self.pulled_bytes.entry(from).or_default() += bytes as u64;
        }
        if let Some(error) = self.state.failure_of(from) {
            self.state.complete_with_error(id, error);
        } else if self.transports.pull(from, offer, into, reduce, FIRST_OWN_TOKEN + u64::from(id.0)) {
            self.state.complete(id);
        }
    }

    /// Lends `data` to `to` until [`Client::done`].
    pub(crate) fn offer_for_client(&mut self, to: Peer, data: UserBuf, kind: OfferKind, token: u32) -> Offer {
        self.transports.offer(to, data, kind, token.into())
    }

    /// Returns true if it is done already. Otherwise [`Client::done`] will say.
    pub(crate) fn pull_for_client(&mut self, from: Peer, offer: Offer, into: UserBuf, token: u32) -> bool {
        self.transports.pull(from, offer, into, None, token.into())
    }
}
