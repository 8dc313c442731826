//! Offers and pulls within a host. The receiver chooses one of three ways for each:
//!
//! | way | frames | who copies |
//! |---|---|---|
//! | [direct](super::direct) | `Invitation`, `Written`, `Fin` | Either or both, from one buffer straight to the other. |
//! | pipelined | `Cts`, then `Data` | Both at once, through the ring or the inbox. |
//! | GPU IPC | `Cts` with a handle, then `Copied` | The sender, from GPU to GPU. One that cannot sends `Data`. |
//!
//! Frames name offers and pulls by keys with a generation, so one that comes after its transfer was given up
//! finds nothing, and touches no buffer.

use std::collections::VecDeque;
use std::sync::Arc;

use hawser_data::{Pipeline, UserBuf};
use hawser_proto::envelope::{Envelope, FrameKind, parse};
use hawser_sys::gpu::{Export, Imports};
use slotmap::{Key, KeyData, SlotMap, new_key_type};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use super::direct::{Direct, Invitation, Written};
use super::peer_memory::{PeerMemory, Whereabouts};
use super::policy::{Method, Transfer, Trial};
use super::{Frame, Segment, SharedMemory};
use crate::transport::{FusedReduce, Handler, Offer, OfferKind, Post, Urgency};

/// A transfer is cut into about this many frames, so that both ends copy at once.
const FRAMES_PER_TRANSFER: usize = 8;
/// Shorter frames cost more than they gain, unless the transfer would have fewer than four.
const USUAL_FRAME_BYTES: usize = 16 << 10;
const MIN_FRAME_BYTES: usize = 8 << 10;
/// Frames are cut at multiples of this, which keeps the operands of a fused reduction whole.
const FRAME_ALIGNMENT: usize = 4096;
/// A shorter transfer is not worth mapping a GPU's memory for.
const MIN_IPC_BYTES: usize = 4096;

new_key_type! {
    pub(super) struct OfferKey;
    pub(super) struct PullKey;
}

/// The payload of `Cts`, `Fin` and `Copied`.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct Handshake {
    offer: u64,
    pull: u64,
    /// For `Cts`, how many are wanted; for `Fin`, how many the receiver has read itself.
    bytes: u64,
}

pub(super) struct Offered {
    pub to: usize,
    pub data: UserBuf,
    token: u64,
    awaits_fin: bool,
    is_pulled: bool,
}

pub(super) struct Pull {
    pub from: usize,
    pub offer: Offer,
    pub into: UserBuf,
    /// All before this is in place.
    pub received: usize,
    token: u64,
    pub reduce: Option<Box<FusedReduce>>,
    pipeline: Pipeline,
    trial: Option<Trial>,
    pub direct: Direct,
}

/// An offer on its way through a ring.
struct Stream {
    handshake: Handshake,
    sent: usize,
    pipeline: Pipeline,
}

/// What waits for room in one ring. Control frames go first, since the peer's own transfers wait for them.
#[derive(Default)]
struct Outgoing {
    control: VecDeque<(FrameKind, Vec<u8>)>,
    streams: VecDeque<Stream>,
    is_listed: bool,
}

/// What an arriving frame leaves for the end of the poll, when the rings are free to send.
enum Reaction {
    Send(Handshake, Option<Box<Export>>),
    EndOffer(OfferKey),
    Count(Written),
    EndPull { pull: PullKey, wants_fin: bool },
}

pub(super) struct Bulk {
    pub offers: SlotMap<OfferKey, Offered>,
    pub pulls: SlotMap<PullKey, Pull>,
    /// The offers and pulls that are open with each rank.
    open: Box<[u32]>,
    deferred: VecDeque<Reaction>,
    /// By rank, so that a poll never walks the streams behind a full ring.
    outgoing: Vec<Outgoing>,
    /// The ranks that have something there.
    sending_to: Vec<usize>,
    /// The pulls that this rank has more to read of. Only the first has begun.
    pub reads: VecDeque<PullKey>,
    pub invitations: VecDeque<Invitation>,
    /// Any of those queues may have something in it.
    pub has_work: bool,
    /// `None` if ranks may not reach into each other's buffers.
    pub memory: Option<PeerMemory>,
    pub invites_writes: bool,
    imports: Imports,
    bytes_read_by_peers: u64,
    bytes_copied_on_gpu: u64,
}

impl Bulk {
    pub fn new(segment: &Arc<Segment>, single_copy: bool, invites_writes: bool) -> Self {
        Self {
            offers: SlotMap::default(),
            pulls: SlotMap::default(),
            open: vec![0; segment.ranks()].into(),
            deferred: VecDeque::new(),
            outgoing: Vec::new(),
            sending_to: Vec::new(),
            reads: VecDeque::new(),
            has_work: false,
            invitations: VecDeque::new(),
            memory: single_copy.then(|| PeerMemory::new(segment.clone())),
            invites_writes,
            imports: Imports::default(),
            bytes_read_by_peers: 0,
            bytes_copied_on_gpu: 0,
        }
    }

    #[inline(always)]
    pub fn has_offers(&self) -> bool {
        !self.offers.is_empty()
    }

    #[inline(always)]
    pub fn has_work(&self) -> bool {
        self.has_work
    }

    fn is_copying(&self) -> bool {
        !self.reads.is_empty() || !self.invitations.is_empty()
    }

    /// Those that peers have read from this rank, and those that it has copied from GPU to GPU.
    pub fn bytes_past_rings(&self) -> (u64, u64) {
        (self.bytes_read_by_peers, self.bytes_copied_on_gpu)
    }

    /// Returns whether to read on from this rank, which is so unless the frame needs an answer.
    #[inline(never)]
    pub fn accept(&mut self, from: usize, Frame { kind, envelope, payload }: Frame<'_>) -> bool {
        let deferred = match FrameKind::from_byte(kind) {
            FrameKind::Data => {
                let key = KeyData::from_ffi(envelope.context).into();
                let is_last =
                    self.pulls.get_mut(key).is_some_and(|pull| pull.from == from && pull.write(payload));
                if !is_last {
                    return true;
                }
                Reaction::EndPull { pull: key, wants_fin: envelope.tag != 0 }
            }
            FrameKind::Cts => {
                let (handshake, rest) = parse::<Handshake>(payload);
                if let Some(offered) = self.offers.get_mut(handshake.offer_key()) {
                    offered.is_pulled = true;
                }
                Reaction::Send(handshake, (!rest.is_empty()).then(|| Box::new(parse(rest).0)))
            }
            FrameKind::Fin => {
                let handshake = parse::<Handshake>(payload).0;
                self.bytes_read_by_peers += handshake.bytes;
                Reaction::EndOffer(handshake.offer_key())
            }
            FrameKind::Copied => {
                let pull = KeyData::from_ffi(parse::<Handshake>(payload).0.pull).into();
                Reaction::EndPull { pull, wants_fin: false }
            }
            FrameKind::Invitation => {
                let invitation = parse::<Invitation>(payload).0;
                if let Some(offered) = self.offers.get_mut(invitation.offer_key()) {
                    (offered.is_pulled, self.has_work) = (true, true);
                    self.invitations.push_back(invitation);
                }
                return false;
            }
            FrameKind::Written => Reaction::Count(parse(payload).0),
            FrameKind::Reading => return true,
            other => unreachable!("{other:?} is for the engine"),
        };
        self.deferred.push_back(deferred);
        self.has_work = true;
        false
    }

    /// The queues keep their stale keys, which find nothing.
    pub fn fail_peer(&mut self, rank: usize) {
        self.offers.retain(|_, offered| offered.to != rank);
        self.pulls.retain(|_, pull| pull.from != rank);
        if let Some(outgoing) = self.outgoing.get_mut(rank) {
            outgoing.control.clear();
            outgoing.streams.clear();
        }
    }

    fn outgoing(&mut self, to: usize) -> &mut Outgoing {
        self.outgoing.resize_with(self.open.len(), Outgoing::default);
        if !std::mem::replace(&mut self.outgoing[to].is_listed, true) {
            self.sending_to.push(to);
        }
        self.has_work = true;
        &mut self.outgoing[to]
    }
}

impl Handshake {
    fn offer_key(self) -> OfferKey {
        KeyData::from_ffi(self.offer).into()
    }
}

impl Pull {
    /// Takes the next piece, and returns whether it was the last.
    pub fn write(&mut self, piece: &[u8]) -> bool {
        match &self.reduce {
            Some(reduce) => reduce.apply(self.received, piece, &self.into),
            None => self.pipeline.write(&self.into, self.received, piece),
        }
        self.received += piece.len();
        self.received == self.into.len()
    }
}

/// The offering side.
impl SharedMemory {
    pub(crate) fn offer(&mut self, to: usize, data: UserBuf, kind: OfferKind, token: u64) -> Offer {
        let place = if kind == OfferKind::Movable { Whereabouts::HIDDEN } else { self.whereabouts(&data) };
        let offered = Offered { to, data, token, awaits_fin: kind == OfferKind::Confirmed, is_pulled: false };
        self.open_transfer(to);
        let id = self.bulk.offers.insert(offered).data().as_ffi();
        Offer { id, place }
    }

    pub(super) fn whereabouts(&self, buffer: &UserBuf) -> Whereabouts {
        self.bulk.memory.as_ref().map_or(Whereabouts::HIDDEN, |memory| memory.whereabouts(buffer))
    }

    pub(crate) fn replace_offered_data(&mut self, offer: Offer, copy: UserBuf) -> bool {
        assert_eq!(offer.place, Whereabouts::HIDDEN, "only a movable offer hides its address");
        let offered = self.bulk.offers.get_mut(KeyData::from_ffi(offer.id).into());
        offered.filter(|offered| !offered.is_pulled).map(|offered| offered.data = copy).is_some()
    }

    pub(crate) fn withdraw(&mut self, offer: Offer) {
        self.remove_offer(KeyData::from_ffi(offer.id).into());
    }

    fn open_transfer(&mut self, rank: usize) {
        self.bulk.open[rank] += 1;
        self.wakeups.begin(rank, Urgency::Low);
    }

    fn close_transfer(&mut self, rank: usize) {
        self.bulk.open[rank] -= 1;
        self.wakeups.end(rank, Urgency::Low);
    }

    fn remove_offer(&mut self, key: OfferKey) -> Option<u64> {
        let Offered { to, token, .. } = self.bulk.offers.remove(key)?;
        self.close_transfer(to);
        Some(token)
    }

    fn end_offer(&mut self, key: OfferKey, handler: &mut impl Handler) {
        self.remove_offer(key).into_iter().for_each(|token| handler.offer_done(token));
    }

    /// Does what arriving frames have asked for, and one slice of each kind of copy.
    #[inline(never)]
    pub(super) fn advance_bulk(&mut self, handler: &mut impl Handler) -> bool {
        let mut any = !self.bulk.deferred.is_empty() || self.bulk.is_copying();
        while let Some(deferred) = self.bulk.deferred.pop_front() {
            match deferred {
                Reaction::Send(handshake, target) => self.start_sending(handshake, target, handler),
                Reaction::EndOffer(offer) => self.end_offer(offer, handler),
                Reaction::Count(written) => {
                    self.count_written(written).into_iter().for_each(|token| handler.pull_done(token))
                }
                Reaction::EndPull { pull, wants_fin } => {
                    let fin = wants_fin.then_some(0);
                    self.end_pull(pull, Method::Pipelined, fin)
                        .into_iter()
                        .for_each(|token| handler.pull_done(token))
                }
            }
        }
        // A neighbour waits for the write, and only this rank for the read.
        self.write_chunk();
        self.read_chunk().into_iter().for_each(|token| handler.pull_done(token));
        let mut index = 0;
        while let Some(&to) = self.bulk.sending_to.get(index) {
            any |= self.send_queued(to, handler);
            let outgoing = &mut self.bulk.outgoing[to];
            outgoing.is_listed = !outgoing.control.is_empty() || !outgoing.streams.is_empty();
            if outgoing.is_listed {
                index += 1;
            } else {
                self.bulk.sending_to.swap_remove(index);
            }
        }
        self.bulk.has_work = !self.bulk.sending_to.is_empty() || self.bulk.is_copying();
        any
    }

    fn start_sending(
        &mut self,
        handshake: Handshake,
        target: Option<Box<Export>>,
        handler: &mut impl Handler,
    ) {
        let Some(&Offered { to, ref data, .. }) = self.bulk.offers.get(handshake.offer_key()) else { return };
        let (bytes, peer) = (handshake.bytes as usize, self.peers[to]);
        let is_copied =
            target.zip(data.part(0, bytes).contiguous_on_gpu()).is_some_and(|(target, (gpu, from))| {
                // SAFETY: the offered buffer was vouched for, and the receiver has exported this many bytes of its own.
                unsafe { self.bulk.imports.copy(gpu, from.addr(), bytes, peer.0, &target) }
            });
        if !is_copied {
            let stream = Stream { handshake, sent: 0, pipeline: Pipeline::default() };
            return self.bulk.outgoing(to).streams.push_back(stream);
        }
        self.bulk.bytes_copied_on_gpu += handshake.bytes;
        self.send_control(to, FrameKind::Copied, handshake.as_bytes());
        self.end_offer(handshake.offer_key(), handler);
    }

    fn try_send_control(&mut self, to: usize, kind: FrameKind, payload: &[u8]) -> bool {
        self.senders
            .try_send(to, kind, Envelope::default(), payload.len(), |into| into.copy_from_slice(payload))
    }

    /// Control frames need no order among themselves, nor with messages.
    pub(super) fn send_control(&mut self, to: usize, kind: FrameKind, payload: &[u8]) {
        if !self.try_send_control(to, kind, payload) {
            let queue = &mut self.bulk.outgoing(to).control;
            queue.push_back((kind, payload.into()));
            if queue.len() == 1 {
                self.set_backlogged(to, true);
            }
        }
    }

    /// Returns whether anything has left.
    fn send_queued(&mut self, to: usize, handler: &mut impl Handler) -> bool {
        let mut any = false;
        while let Some((kind, payload)) = self.bulk.outgoing[to].control.pop_front() {
            if !self.try_send_control(to, kind, &payload) {
                self.bulk.outgoing[to].control.push_front((kind, payload));
                return any;
            }
            any = true;
            if self.bulk.outgoing[to].control.is_empty() {
                self.set_backlogged(to, false);
            }
        }
        while let Some(mut stream) = self.bulk.outgoing[to].streams.pop_front() {
            let (key, before) = (stream.handshake.offer_key(), stream.sent);
            let Offered { ref data, awaits_fin, .. } = self.bulk.offers[key];
            self.send_data(to, &data.clone(), &mut stream, awaits_fin);
            any |= stream.sent > before;
            if stream.sent < stream.handshake.bytes as usize {
                self.bulk.outgoing[to].streams.push_front(stream);
                break;
            }
            // A GPU may still be reading ahead into the pipeline.
            drop(stream);
            if !awaits_fin {
                self.end_offer(key, handler);
            }
        }
        any
    }

    /// Sends at most a ring's worth, so that data coming the other way is read in between.
    fn send_data(&mut self, to: usize, data: &UserBuf, stream: &mut Stream, wants_fin: bool) {
        let Stream { handshake, sent, pipeline } = stream;
        let (total, stop) = (handshake.bytes as usize, *sent + 4 * self.segment.max_payload());
        let frame_bytes = (total / FRAMES_PER_TRANSFER)
            .max(USUAL_FRAME_BYTES.min(total / 4))
            .next_multiple_of(FRAME_ALIGNMENT)
            .max(MIN_FRAME_BYTES)
            .min(self.frame_bytes());
        let envelope = Envelope { context: handshake.pull, source: 0, tag: wants_fin.into() };
        while *sent < total.min(stop) {
            let rest = match pipeline.read(data, *sent..total) {
                // SAFETY: it is only read, and only by the send below.
                Some(staged) => unsafe { UserBuf::from_slice(staged) },
                None => data.part(*sent, total - *sent),
            };
            let piece = rest.part(0, frame_bytes.min(rest.len()));
            if self.try_send(to, FrameKind::Data, envelope, &piece) == Post::Retry {
                return;
            }
            *sent += piece.len();
        }
    }
}

/// The pulling side.
impl SharedMemory {
    /// Returns whether it is done already.
    pub(crate) fn pull(
        &mut self,
        from: usize,
        offer: Offer,
        into: UserBuf,
        reduce: Option<Box<FusedReduce>>,
        token: u64,
    ) -> bool {
        let bytes = into.len();
        if bytes == 0 {
            self.send_control(
                from,
                FrameKind::Fin,
                Handshake { offer: offer.id, pull: 0, bytes: 0 }.as_bytes(),
            );
            return true;
        }
        assert!(reduce.as_ref().is_none_or(|reduce| FRAME_ALIGNMENT.is_multiple_of(reduce.kernel.unit())));
        let is_plain = into.contiguous().is_some() && reduce.is_none();
        let target =
            if is_plain && self.bulk.invites_writes { self.whereabouts(&into) } else { Whereabouts::HIDDEN };
        let memory = self.bulk.memory.as_ref();
        let transfer = Transfer {
            from,
            bytes,
            is_readable: is_plain
                && memory.is_some()
                && offer.place != Whereabouts::HIDDEN
                && offer.place.arena_offset().is_none(),
            is_source_mapped: memory.and_then(|memory| memory.mapped(from, offer.place, bytes)).is_some(),
            is_target_mapped: target.arena_offset().is_some(),
            is_alone: self.bulk.open[from] == 0,
            is_exchange: self.bulk.has_offers(),
        };
        let (method, trial) =
            self.policy.choose(transfer, || self.segment.presence(from).is_beating(), &self.clock);
        self.open_transfer(from);
        let direct = Direct::new(if self.policy.wants_help(transfer) || method == Method::Written {
            target
        } else {
            Whereabouts::HIDDEN
        });
        let pull = Pull {
            from,
            offer,
            into,
            received: 0,
            token,
            reduce,
            pipeline: Pipeline::default(),
            trial,
            direct,
        };
        let key = self.bulk.pulls.insert(pull);
        match method {
            Method::Pipelined => self.send_cts(key),
            Method::Written => self.leave_to_sender(key),
            Method::Read => return self.start_reading(key),
        }
        false
    }

    pub(super) fn send_cts(&mut self, key: PullKey) {
        let Pull { from, offer, ref into, .. } = self.bulk.pulls[key];
        let handshake = Handshake { offer: offer.id, pull: key.data().as_ffi(), bytes: into.len() as u64 };
        // Data in GPU memory is offered without an address.
        let on_gpu = into
            .contiguous_on_gpu()
            .filter(|_| offer.place == Whereabouts::HIDDEN && into.len() >= MIN_IPC_BYTES);
        match on_gpu.and_then(|(gpu, start)| gpu.export(start.addr(), into.len())) {
            Some(handle) => {
                self.send_control(from, FrameKind::Cts, &[handshake.as_bytes(), handle.as_bytes()].concat())
            }
            None => self.send_control(from, FrameKind::Cts, handshake.as_bytes()),
        }
    }

    /// `fin` is the count of bytes for a `Fin`, if the sender waits for one. Returns the pull's token.
    pub(super) fn end_pull(&mut self, key: PullKey, method: Method, fin: Option<u64>) -> Option<u64> {
        let Pull { from, offer, into, token, pipeline, trial, .. } = self.bulk.pulls.remove(key)?;
        pipeline.finish_writing(&into);
        if let Some(bytes) = fin {
            self.send_control(from, FrameKind::Fin, Handshake { offer: offer.id, pull: 0, bytes }.as_bytes());
        }
        if let Some(trial) = trial {
            self.policy.finish(trial, method, &self.clock);
        }
        self.close_transfer(from);
        Some(token)
    }
}
