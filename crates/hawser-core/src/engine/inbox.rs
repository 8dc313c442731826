//! What happens to a frame that has arrived: matching, copying and parking.

use std::collections::VecDeque;

use hawser_net::shm::INLINE_BYTES;
use hawser_net::{Notice, Offer, Sink};
use hawser_proto::envelope::{Announcement, CARRIED_BYTES, Envelope, Fetch, FrameKind};
use hawser_proto::matching::{Matcher, Place};
use hawser_proto::{Error, Peer, error};
use hawser_sys::gpu::Export;
use rustc_hash::FxHashMap;
use zerocopy::{FromBytes, FromZeros, IntoBytes, TryFromBytes};

use super::buffered::Buffers;
use super::flow::Flow;
use super::links::Control;
use super::race::Race;
use super::request::{Held, Owner, Phase, Request, Status, Work};
use super::window::{Task, Windows};
use crate::objects::{Context, Slab};
use crate::{CommId, RequestId};

/// An emptied index of announcements keeps room for this many.
const KEPT_ANNOUNCEMENTS: usize = 1 << 14;

pub(crate) struct Message {
    pub(super) from: Peer,
    pub(super) bytes: usize,
    pub(super) data: Data,
}

pub(super) enum Data {
    Inline([u8; INLINE_BYTES]),
    Pooled(Box<[u8]>),
    /// It came with the announcement of a send that waits for the match.
    Carried {
        send: u64,
        bytes: [u8; CARRIED_BYTES],
    },
    /// Still at the sender. Within a node the offer is the address of the data, or zero.
    Announced {
        send: u64,
        offer: Offer,
    },
}

impl Message {
    fn announced(from: Peer, Announcement { send, bytes }: Announcement, rest: &[u8]) -> Self {
        let data = match bytes as usize {
            ..=CARRIED_BYTES => Data::Carried { send, bytes: padded(rest) },
            _ => Data::Announced { send, offer: parse(rest).0 },
        };
        Self { from, bytes: bytes as usize, data }
    }

    /// The send that waits for its match, if one does.
    fn send(&self) -> Option<(Peer, RequestId)> {
        match self.data {
            Data::Carried { send, .. } | Data::Announced { send, .. } => {
                Some((self.from, RequestId(send as u32)))
            }
            _ => None,
        }
    }

    fn heap_bytes(&self) -> usize {
        if let Data::Pooled(pooled) = &self.data { pooled.len() } else { 0 }
    }
}

pub(super) enum Chore {
    /// The collective has no transfer open.
    Advance(RequestId),
    /// It has failed.
    Abandon(RequestId),
    /// The partitioned send has room for more parts.
    SendDeferred(RequestId),
    /// Something has come in this partitioned context.
    Pieces(u64),
    Fetch {
        receive: RequestId,
        send: u64,
        offer: Offer,
    },
    Stream(Fetch),
    Place(Box<(Fetch, Export)>),
    Taken(Fetch),
    Send(Peer, Control),
    Withdrawn {
        send: RequestId,
        offer: Offer,
    },
    Paused {
        by: Peer,
        paused: bool,
    },
    ShowCongestion,
    Goodbye(Peer),
    OneSided(Box<Task>),
}

pub enum News {
    /// From this rank's network.
    Own(Notice),
    /// What another rank passed to [`crate::Engine::relay`].
    Relayed(Vec<u8>),
}

pub(crate) struct Inbox {
    pub(super) news: Vec<News>,
    pub matcher: Matcher<RequestId, Message>,
    pub(super) requests: Slab<Request>,
    pub(super) chores: VecDeque<Chore>,
    pub(super) windows: Windows,
    /// Per rank of this node, the requests that wait for it to act.
    pub(super) awaited: Vec<u32>,
    /// How many of those are sends.
    pub(super) awaiting_sends: u32,
    pub(super) race: Race,
    pub(super) flow: Flow,
    pub(super) buffers: Buffers,
    /// The partitioned receives that expect more, by context.
    pub(super) partitioned: FxHashMap<u64, RequestId>,
    /// How many requests that nobody waits for each communicator has. Sinks do not count.
    pub(super) let_go: FxHashMap<CommId, usize>,
    /// Where each announcement was parked, until it has a receive.
    announcements: FxHashMap<(Peer, RequestId), Place>,
    /// Set for good by the first truncation. Until then nobody need look for failed requests.
    pub(super) has_truncated: bool,
    /// The failure of a request that was freed, which can only end the job (MPI 5.0, section 3.7.3).
    pub(super) unheard: Option<Error>,
    /// Why the first peer failed. Every later poll returns it.
    pub(super) peer_failure: Option<Error>,
}

/// Frames come from this job's own engines, over transports that check them, so a short one is our bug.
fn parse<T: FromBytes>(payload: &[u8]) -> (T, &[u8]) {
    T::read_from_prefix(payload).unwrap_or_else(|_| panic!("a frame of {} bytes is too short", payload.len()))
}

fn padded<const N: usize>(bytes: &[u8]) -> [u8; N] {
    let mut padded = [0; N];
    padded[..bytes.len()].copy_from_slice(bytes);
    padded
}

impl Inbox {
    pub(super) fn new(local_ranks: usize) -> Self {
        Self {
            news: Vec::new(),
            matcher: Matcher::default(),
            requests: Slab::from_iter([Request {
                phase: Phase::Done,
                ..Request::without_data(Work::Nothing, CommId::SELF)
            }]),
            chores: VecDeque::new(),
            windows: Windows::default(),
            awaited: vec![0; local_ranks],
            awaiting_sends: 0,
            race: Race::default(),
            flow: Flow::default(),
            buffers: Buffers::default(),
            partitioned: FxHashMap::default(),
            let_go: FxHashMap::default(),
            announcements: FxHashMap::default(),
            has_truncated: false,
            unheard: None,
            peer_failure: None,
        }
    }

    /// Returns whether to read on from this sender. Stopping once nothing more is expected keeps the next
    /// message in its ring, from where its receive can take it with one copy.
    #[inline(always)]
    pub(super) fn accept(&mut self, from: Peer, kind: u8, envelope: Envelope, payload: &[u8]) -> bool {
        if kind == FrameKind::Eager as u8 {
            self.accept_eager(from, &envelope, payload);
            !self.matcher.is_empty()
        } else {
            self.accept_other(from, kind, envelope, payload);
            self.chores.is_empty()
        }
    }

    #[inline(always)]
    pub(super) fn accept_eager(&mut self, from: Peer, envelope: &Envelope, payload: &[u8]) {
        match self.matcher.take_receive(envelope) {
            Some(receive) => self.fill(receive, from, envelope, payload),
            None => self.park_eager(from, envelope, payload),
        }
    }

    #[inline(never)]
    fn park_eager(&mut self, from: Peer, envelope: &Envelope, payload: &[u8]) {
        let bytes = payload.len();
        let data =
            if bytes <= INLINE_BYTES { Data::Inline(padded(payload)) } else { Data::Pooled(payload.into()) };
        self.park(envelope, Message { from, bytes, data });
    }

    #[inline(always)]
    fn park(&mut self, envelope: &Envelope, message: Message) {
        self.charge_pool(message.heap_bytes());
        let (send, place) = (message.send(), self.matcher.park(envelope, message));
        if let Some(send) = send {
            self.announcements.insert(send, place);
        }
        if Context::is_partitioned(envelope.context) {
            self.chores.push_back(Chore::Pieces(envelope.context));
        }
    }

    /// For a message that has been taken out of the queue for good.
    #[inline(always)]
    pub(super) fn unpark(&mut self, message: &Message) {
        self.discharge_pool(message.heap_bytes());
        if let Some(send) = message.send() {
            self.announcements.remove(&send);
            if self.announcements.is_empty() {
                self.announcements.shrink_to(KEPT_ANNOUNCEMENTS);
            }
        }
    }

    #[inline(never)]
    fn accept_other(&mut self, from: Peer, kind: u8, envelope: Envelope, payload: &[u8]) {
        match FrameKind::try_read_from_bytes(&[kind]).expect("the peer's frame is of a known kind") {
            FrameKind::Eager => self.accept_eager(from, &envelope, payload),
            FrameKind::Announce => {
                let (announcement, rest) = parse(payload);
                self.accept_message(&envelope, Message::announced(from, announcement, rest));
            }
            FrameKind::Fetch => self.chores.push_back(match parse(payload) {
                (fetch, []) => Chore::Stream(fetch),
                (fetch, export) => Chore::Place(Box::new((fetch, parse(export).0))),
            }),
            FrameKind::Placed => self.complete(RequestId(parse::<Fetch>(payload).0.receive as u32)),
            FrameKind::Taken => self.chores.push_back(Chore::Taken(parse(payload).0)),
            FrameKind::Chunk => {
                let id = RequestId(envelope.context as u32);
                let request = &mut self.requests[id.0];
                let offset = request.status.bytes - request.remaining;
                match &request.held {
                    Some(Held::Fold(fold)) => fold.apply(offset, payload, &request.buffer),
                    _ if request.buffer.gpu().is_some() => request.stage_chunk(offset, payload),
                    _ => request.buffer.write_at(offset, payload),
                }
                request.remaining -= payload.len();
                if request.remaining == 0 {
                    self.race.finish(id, false);
                    self.complete(id);
                }
            }
            FrameKind::Cancel => {
                let send: u64 = parse(payload).0;
                if let Some(offer) = self.drop_announcement(from, &envelope, RequestId(send as u32)) {
                    let reply =
                        Control::new(FrameKind::Cancelled, envelope, &[send.as_bytes(), offer.as_bytes()]);
                    self.chores.push_back(Chore::Send(from, reply));
                }
            }
            FrameKind::Cancelled => {
                let (send, rest) = parse::<u64>(payload);
                self.chores
                    .push_back(Chore::Withdrawn { send: RequestId(send as u32), offer: parse(rest).0 });
            }
            FrameKind::Unmatched => {
                if self.announcements.contains_key(&(from, RequestId(parse::<u64>(payload).0 as u32))) {
                    let reply = Control::new(FrameKind::StillUnmatched, envelope, &[payload]);
                    self.chores.push_back(Chore::Send(from, reply));
                }
            }
            FrameKind::StillUnmatched => {
                self.buffers.hear_of_unmatched(RequestId(parse::<u64>(payload).0 as u32), envelope.context)
            }
            kind @ (FrameKind::Inquiry | FrameKind::Waiting | FrameKind::Relief) => {
                self.flow.accept(from, kind, envelope.context, payload)
            }
            FrameKind::Notice => self.news.push(News::Relayed(payload.into())),
            FrameKind::Goodbye => self.chores.push_back(Chore::Goodbye(from)),
            FrameKind::OneSided => self.accept_one_sided(from, envelope, payload),
            FrameKind::Pause => self.chores.push_back(Chore::Paused { by: from, paused: true }),
            FrameKind::Resume => self.chores.push_back(Chore::Paused { by: from, paused: false }),
        }
    }

    pub(super) fn accept_message(&mut self, envelope: &Envelope, message: Message) {
        match self.matcher.take_receive(envelope) {
            Some(receive) => self.deliver(receive, envelope, message),
            None => self.park(envelope, message),
        }
    }

    /// Returns the message's offer, which is zero if it has none; or `None` if the message has been matched.
    pub(super) fn drop_announcement(
        &mut self,
        from: Peer,
        envelope: &Envelope,
        send: RequestId,
    ) -> Option<Offer> {
        let place = *self.announcements.get(&(from, send))?;
        let is_it = |message: &Message| message.send() == Some((from, send));
        let message = self.matcher.cancel_message(envelope.context, place, is_it)?;
        self.unpark(&message);
        Some(if let Data::Announced { offer, .. } = message.data { offer } else { Offer::new_zeroed() })
    }

    pub(super) fn deliver_parked(&mut self, receive: RequestId, envelope: &Envelope, message: Message) {
        self.unpark(&message);
        self.deliver(receive, envelope, message);
    }

    #[inline(always)]
    fn deliver(&mut self, receive: RequestId, envelope: &Envelope, Message { from, bytes, data }: Message) {
        match data {
            Data::Inline(inline) => self.fill(receive, from, envelope, &inline[..bytes]),
            Data::Pooled(pooled) => self.fill(receive, from, envelope, &pooled),
            Data::Carried { send, bytes: carried } => {
                self.fill(receive, from, envelope, &carried[..bytes]);
                let taken = Fetch { send, receive: 0, bytes: 0 };
                let reply = Control::new(FrameKind::Taken, Envelope::default(), &[taken.as_bytes()]);
                self.chores.push_back(Chore::Send(from, reply));
            }
            Data::Announced { send, offer } => {
                let request = &mut self.requests[receive.0];
                (request.peer, request.remaining) =
                    (from, note_match(request, from, envelope, bytes, &mut self.has_truncated));
                self.chores.push_back(Chore::Fetch { receive, send, offer });
            }
        }
    }

    #[inline(always)]
    fn fill(&mut self, receive: RequestId, from: Peer, envelope: &Envelope, payload: &[u8]) {
        let request = &mut self.requests[receive.0];
        let kept = note_match(request, from, envelope, payload.len(), &mut self.has_truncated);
        request.buffer.write_at(0, &payload[..kept]);
        self.complete(receive);
    }
}

/// Sets the receive's status, and returns how many bytes fit.
#[inline(always)]
fn note_match(
    request: &mut Request,
    from: Peer,
    envelope: &Envelope,
    bytes: usize,
    has_truncated: &mut bool,
) -> usize {
    let kept = bytes.min(request.buffer.len());
    request.status = Status::of(envelope, kept);
    if kept < bytes {
        *has_truncated = true;
        request.error = Some(truncated(request, from, envelope, bytes));
    } else if request.buffer.contiguous().is_none() && request.buffer.is_cut_at(bytes) {
        *has_truncated = true;
        request.error = Some(cut(from, bytes));
    }
    kept
}

#[cold]
#[inline(never)]
fn cut(Peer(sender): Peer, bytes: usize) -> Error {
    error!(Type, "the {bytes} bytes that rank {sender} sent end within an element of the receive's datatype")
}

#[cold]
#[inline(never)]
fn truncated(request: &Request, Peer(sender): Peer, envelope: &Envelope, bytes: usize) -> Error {
    let room = request.buffer.len();
    let which = match request.owner {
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

impl Sink for Inbox {
    fn peer_failed(&mut self, _: Peer, error: Error) {
        self.peer_failure.get_or_insert(error);
    }

    fn notice(&mut self, notice: Notice) {
        self.news.push(News::Own(notice));
    }

    fn frame(&mut self, from: Peer, bytes: &[u8]) {
        let (kind, rest) = parse(bytes);
        let (envelope, payload) = parse(rest);
        self.accept_other(from, kind, envelope, payload);
        self.flow.note_arrival();
        self.pause_if_congested(from);
    }

    fn offer_done(&mut self, token: u64) {
        self.flow.note_arrival();
        self.finish_bulk(token);
    }

    fn pull_done(&mut self, token: u64) {
        self.flow.note_arrival();
        self.finish_bulk(token);
    }
}
