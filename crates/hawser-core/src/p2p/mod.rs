//! Point-to-point messages, and the requests of every kind of operation.
//!
//! A short message goes *eagerly*: whole, in one frame. A long or synchronous one goes by *rendezvous*: a ready-to-send
//! frame (RTS) is matched in its place, and the receiver then pulls the data. A message that finds no posted receive
//! joins the *unexpected queue*.
//!
//! | file | holds |
//! |---|---|
//! | `calls` | The MPI calls: checking arguments, and the fast paths that need no request. |
//! | `send`, `backlog` | Choosing a protocol, and keeping order while a transport is full. |
//! | `receive` | What happens to a frame that has arrived. |
//! | `request`, `compound` | Requests, and those that end with their parts. |
//! | `flow`, `waits` | Throttling a sender that runs ahead, unless that would deadlock. |
//! | `lending` | Short sends that the receiver reads by RDMA. |
//! | `bsend`, `partitioned` | Buffered and partitioned sends. |
//! | `failure` | Peers that have failed or finalized. |
//! | `interruption` | Transfers that a revocation ends, and wildcards that a death stalls. |
//!
//! Collectives and one-sided communication are built on this, and it knows neither.

mod backlog;
mod bsend;
mod calls;
mod compound;
mod failure;
mod flow;
mod interruption;
mod lending;
mod partitioned;
mod receive;
mod request;
mod send;
mod waits;

use std::collections::VecDeque;
use std::ops::{Deref, DerefMut};

use hawser_net::Notice;
use hawser_net::transport::{Offer, Transports};
use hawser_proto::envelope::{Envelope, FrameKind};
use hawser_proto::matching::{Matcher, Place};
use hawser_proto::{Error, Peer};
use rustc_hash::{FxHashMap, FxHashSet};
use slotmap::SlotMap;

use self::backlog::Backlogs;
pub(crate) use self::backlog::{Frame, Payload};
pub use self::bsend::Attachment;
pub(crate) use self::bsend::BufferedSend;
use self::bsend::Buffers;
pub(crate) use self::calls::checked_tag;
pub use self::calls::{MAX_TAG, Mode, Pattern, Source};
use self::flow::Flow;
use self::receive::{Arrivals, Unexpected};
pub use self::request::{Completion, Disposal, Status};
pub(crate) use self::request::{Op, Owner, Phase, Receive, Request, Target};
pub(crate) use self::send::Packed;
use self::send::{Rendezvous, SendKey};
pub use self::waits::Subject;
use crate::comm::{Comm, Communicators};
use crate::objects::{RequestId, Table};

/// Tells a note of `HAWSER_CHECK` from other notices.
const NOTE_CONTEXT: u64 = 1;

/// The layer that one-sided frames and transfers belong to. It names its work by tokens of its own.
pub(crate) trait Client {
    fn frame(&mut self, from: Peer, envelope: Envelope, payload: &[u8]);
    /// Whether a frame waits for its answer.
    fn has_deferred(&self) -> bool;
    /// A queued frame has left, or an offer or a pull has ended.
    fn done(&mut self, token: u32);
    /// A direct access must be repeated in frames.
    fn interrupted(&mut self, token: u32);
}

/// Something to tell the user.
pub enum News {
    /// From this rank's network.
    Own(Notice),
    /// What another rank passed to [`PointToPoint::relay`].
    Relayed(Vec<u8>),
}

/// Something for the runtime to pass on or act on.
pub enum Event {
    News(News),
    /// Its requests have failed, and so will later ones. `is_heard` says whether the program was waiting for any.
    PeerFailed {
        peer: Peer,
        error: Error,
        is_heard: bool,
    },
    /// A request that the program had freed has failed, which can only end the job (MPI 5.0, section 3.7.3).
    Unheard(Error),
    /// The other processes take this one for dead, so it must end.
    Expelled,
    /// A piece of a message that the engine handles itself.
    Recovery {
        from: Peer,
        piece: Vec<u8>,
        is_last: bool,
    },
}

/// Work that needs the transports, and came up while they were busy with a poll.
enum Deferred {
    Pull {
        receive: RequestId,
        offer: Offer,
    },
    Reply {
        to: Peer,
        kind: FrameKind,
        envelope: Envelope,
        send: u64,
    },
    /// The receiver has matched or dropped an RTS.
    EndRendezvous {
        send: SendKey,
        is_cancelled: bool,
    },
    /// The partitioned send has room for more parts.
    SendRuns(RequestId),
    /// Something has come in this partitioned context.
    ReceiveRuns(u64),
    ShowCongestion,
    Finalized(Peer),
    Fail(Peer, Error),
}

/// What the collectives must hear of one of their requests.
pub(crate) enum Wakeup {
    /// It has no transfer open.
    Idle(RequestId),
    /// It has had its first error. This counts as an open transfer.
    Failed(RequestId),
}

/// All that an arriving frame can change.
pub(crate) struct State {
    pub requests: Table<Request>,
    pub matcher: Matcher<RequestId, Unexpected>,
    /// What the last probe has asked for in vain.
    probed: Option<Envelope>,
    pub wakeups: VecDeque<Wakeup>,
    deferred: VecDeque<Deferred>,
    events: Vec<Event>,
    /// Pieces of the notes of `HAWSER_CHECK`, each with whether it is the last.
    pub notes: VecDeque<(Peer, Vec<u8>, bool)>,
    /// The sends whose RTS is out.
    rendezvous: SlotMap<SendKey, Rendezvous>,
    /// Where each unmatched RTS lies in the unexpected queue, by its sender and id.
    unexpected_rts: FxHashMap<(Peer, u32), Place>,
    flow: Flow,
    buffers: Buffers,
    /// The partitioned receives that expect more, by context.
    partitioned: FxHashMap<u64, RequestId>,
    failed: FxHashMap<Peer, Error>,
    /// Those of them that the job outlives, in the order in which this rank has heard of them.
    pub deaths: Vec<Peer>,
    pub tolerates_faults: bool,
    /// Set for good by the first failed peer or revocation. Until then nobody need look for either.
    pub has_faults: bool,
    /// Peers from this number on are of other jobs.
    world_size: u32,
    /// Set for good by the first error of a request. Until then nobody need look for failed ones.
    has_errors: bool,
}

pub struct PointToPoint {
    pub(crate) transports: Transports,
    pub(crate) state: State,
    backlogs: Backlogs,
    /// The messages that matched probes have taken out of the queue. The first place is `MPI_MESSAGE_NO_PROC`.
    claimed: Table<Option<(Comm, Envelope, Unexpected)>>,
    /// What a program that polls may be waiting for.
    last_probe: Option<Pattern>,
    /// The processes of other jobs that have finalized.
    finalized: FxHashSet<Peer>,
    /// The size of all the long messages from each peer. It is kept only for a profile.
    pub(crate) pulled_bytes: FxHashMap<Peer, u64>,
}

impl PointToPoint {
    /// `own` is `MPI_COMM_SELF`.
    pub(crate) fn new(transports: Transports, own: &Comm) -> Self {
        let completed = Request { phase: Phase::Done, ..Request::new(own, Owner::User, Op::Null) };
        let state = State {
            requests: Table::from_iter([completed]),
            matcher: Matcher::default(),
            probed: None,
            wakeups: VecDeque::new(),
            deferred: VecDeque::new(),
            events: Vec::new(),
            notes: VecDeque::new(),
            rendezvous: SlotMap::default(),
            unexpected_rts: FxHashMap::default(),
            flow: Flow::default(),
            buffers: Buffers::default(),
            partitioned: FxHashMap::default(),
            failed: FxHashMap::default(),
            deaths: Vec::new(),
            tolerates_faults: false,
            has_faults: false,
            world_size: transports.world_size(),
            has_errors: false,
        };
        Self {
            transports,
            state,
            backlogs: Backlogs::default(),
            claimed: Table::from_iter([None]),
            last_probe: None,
            finalized: FxHashSet::default(),
            pulled_bytes: FxHashMap::default(),
        }
    }

    pub(crate) fn last_probe(&self) -> Option<Pattern> {
        self.last_probe
    }

    /// Takes in what has arrived, and sends what has waited. Returns whether anything happened.
    #[inline(always)]
    pub(crate) fn poll(&mut self, client: &mut impl Client) -> bool {
        let mut any = self.transports.poll(&mut Arrivals { state: &mut self.state, client });
        self.run_deferred();
        if !self.backlogs.is_empty() {
            any |= self.drain_backlogs(client);
        }
        any | self.poll_loopback(client)
    }

    /// Delivers what this rank has sent itself.
    #[inline(always)]
    pub(crate) fn poll_loopback(&mut self, client: &mut impl Client) -> bool {
        let any = self.transports.poll_loopback(&mut Arrivals { state: &mut self.state, client });
        self.run_deferred();
        any
    }

    #[inline(always)]
    pub(crate) fn run_deferred(&mut self) {
        if !self.state.deferred.is_empty() {
            self.run_each_deferred();
        }
    }

    #[cold]
    #[inline(never)]
    fn run_each_deferred(&mut self) {
        while let Some(deferred) = self.state.deferred.pop_front() {
            match deferred {
                Deferred::Pull { receive, offer } => self.pull(receive, offer),
                Deferred::Reply { to, kind, envelope, send } => {
                    self.send_control(to, kind, envelope, &send.to_ne_bytes())
                }
                Deferred::EndRendezvous { send, is_cancelled } => self.end_rendezvous(send, is_cancelled),
                Deferred::SendRuns(send) => self.send_deferred_runs(send),
                Deferred::ReceiveRuns(context) => self.state.receive_runs(context),
                Deferred::ShowCongestion => self.transports.set_congested(self.state.flow.is_congested()),
                Deferred::Finalized(peer) => self.note_finalized(peer),
                Deferred::Fail(peer, error) => self.give_up_on(peer, error),
            }
        }
    }

    #[inline(always)]
    pub(crate) fn take_events(&mut self) -> Option<Vec<Event>> {
        (!self.state.events.is_empty()).then(|| std::mem::take(&mut self.state.events))
    }

    /// Makes a few kilobytes at most turn up as news at another rank.
    pub fn relay(&mut self, to: Peer, notice: Vec<u8>) {
        self.send_control(to, FrameKind::Notice, Envelope::default(), &notice);
    }

    /// Sends a message of any length, which turns up as [`Event::Recovery`].
    pub(crate) fn send_for_recovery(&mut self, to: Peer, message: &[u8]) {
        self.send_in_pieces(to, FrameKind::Recovery, 0, message);
        // Others wait for it to pass the message on, whatever its program is doing.
        self.transports.wake(to);
    }

    /// Sends a message of any length, which turns up in [`State::notes`].
    pub(crate) fn send_note(&mut self, to: Peer, note: Vec<u8>) {
        if to == self.transports.me() {
            self.state.notes.push_back((to, note, true));
        } else {
            self.send_in_pieces(to, FrameKind::Notice, NOTE_CONTEXT, &note);
        }
    }

    fn send_in_pieces(&mut self, to: Peer, kind: FrameKind, context: u64, message: &[u8]) {
        let mut pieces = message.chunks(self.transports.limits(to).frame_bytes).peekable();
        while let Some(piece) = pieces.next() {
            self.send_control(
                to,
                kind,
                Envelope { context, source: 0, tag: pieces.peek().is_some().into() },
                piece,
            );
        }
    }

    /// Whether anything waits for a poll of this rank to leave.
    pub(crate) fn has_unsent(&self) -> bool {
        !self.backlogs.is_empty() || self.transports.has_unsent()
    }

    /// Whether nothing is under way that could end a wait without another rank's next call.
    pub(crate) fn is_at_rest(&self) -> bool {
        let is_external =
            |request: &Request| request.phase == Phase::Active && matches!(request.op, Op::External { .. });
        self.backlogs.is_empty()
            && self.transports.is_idle()
            && !self.state.flow.expects_overdraft()
            && !self.state.requests.iter().any(is_external)
    }
}

/// The point-to-point calls. Whatever one of them defers is done when this is dropped.
pub struct P2p<'a> {
    pub(crate) own: &'a mut PointToPoint,
    pub(crate) comms: &'a Communicators,
}

impl P2p<'_> {
    /// For a fast path that defers nothing unless it gives `Some`. Its caller then need not save its
    /// arguments for the general path across a call.
    #[inline(always)]
    pub fn attempt<T>(mut self, fast_path: impl FnOnce(&mut Self) -> Option<T>) -> Option<T> {
        let outcome = fast_path(&mut self);
        if outcome.is_none() {
            debug_assert!(self.own.state.deferred.is_empty());
            std::mem::forget(self);
        }
        outcome
    }
}

impl Drop for P2p<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        self.own.run_deferred();
    }
}

impl Deref for P2p<'_> {
    type Target = PointToPoint;

    #[inline(always)]
    fn deref(&self) -> &PointToPoint {
        self.own
    }
}

impl DerefMut for P2p<'_> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut PointToPoint {
        self.own
    }
}
