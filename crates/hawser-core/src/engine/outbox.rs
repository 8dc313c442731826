//! Getting sends out: eagerly, by announcement, or from a backlog when the transport is full.
//!
//! Frames to one peer leave in the order in which they were made, so once one waits, all later ones do.
//! Chunks belong to messages that have matched already, and need no place in that order.

use std::collections::VecDeque;
use std::ops::RangeInclusive;

use hawser_data::{Pipeline, Scratch, UserBuf};
use hawser_net::Offer;
use hawser_net::shm::Rings;
use hawser_proto::envelope::{Announcement, CARRIED_BYTES, Envelope, Fetch, FrameKind};
use hawser_proto::{Peer, Result};
use rustc_hash::FxHashMap;
use zerocopy::{FromZeros, IntoBytes};

use super::gpu::invitation;
use super::inbox::{Data, Message};
use super::joint::Parts;
use super::links::{Control, Route};
use super::race;
use super::request::{Held, Owner, Request, Work};
use super::window::Outgoing;
use crate::{Attachment, Engine, Mode, RequestId};

/// A stream is cut into about this many chunks, so that both ends copy at once.
const CHUNKS_PER_STREAM: usize = 8;
/// Shorter chunks cost more in frames than they gain, unless the stream would have fewer than four.
const USUAL_CHUNK_BYTES: usize = 16 << 10;
const MIN_CHUNK_BYTES: usize = 8 << 10;
const MAX_CHUNK_BYTES: usize = 32 << 10;
/// Chunks need the sender's core. When both ends share one or the sender computes, the receiver reads the data
/// itself; otherwise timings decide. The upper end bounds the time under the lock.
const SINGLE_COPY_BYTES: RangeInclusive<usize> = 16 << 10..=16 << 20;
/// Above this, finding out whether the sender is there costs under 2 % of the transfer.
const ASKS_AFTER_SENDER_BYTES: usize = 64 << 10;

enum Waiting {
    /// Eager or announced, as the receiver's pool allows when its turn comes.
    Send(RequestId),
    Cancelled,
    Control(Box<Control>),
    /// A frame that is too long for a [`Control`].
    Bytes(Box<(FrameKind, Envelope, Box<[u8]>)>),
    OneSided(Box<Outgoing>),
}

#[derive(Default)]
struct Backlog {
    items: VecDeque<Waiting>,
    /// The number of the first.
    first: usize,
}

/// A matched message on its way through a ring.
struct Stream {
    fetch: Fetch,
    sent: usize,
    pipeline: Pipeline,
}

#[derive(Default)]
pub(super) struct Outbox {
    backlogs: FxHashMap<Peer, Backlog>,
    /// A queue for each rank of this node, so that a poll never walks the streams behind a full ring.
    streams: Vec<VecDeque<Stream>>,
    /// The ranks whose queues are not empty.
    streaming: Vec<usize>,
}

impl Outbox {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.backlogs.is_empty() && self.streaming.is_empty()
    }

    #[inline(always)]
    pub fn is_without_backlogs(&self) -> bool {
        self.backlogs.is_empty()
    }

    pub fn backlogged(&self) -> impl Iterator<Item = Peer> {
        self.backlogs.keys().copied()
    }

    #[inline(always)]
    pub fn has_backlog(&self, peer: Peer) -> bool {
        !self.backlogs.is_empty() && self.backlogs.contains_key(&peer)
    }
}

/// The buffer is valid for as long as the memory beside it is kept.
pub(super) fn copy_of(data: &UserBuf) -> Result<(Box<Scratch>, UserBuf)> {
    let memory = Box::new(Scratch::new(data.len())?);
    // SAFETY: each caller gives the memory to a request that lasts as long as the transfer from the buffer.
    let copy = unsafe { memory.lend(data.len()) };
    copy.copy_from(data);
    Ok((memory, copy))
}

impl Engine {
    pub(super) fn start_stream(&mut self, fetch: Fetch) {
        let Outbox { streams, streaming, .. } = &mut self.outbox;
        let to =
            self.inbox.requests[fetch.send as u32].awaits.expect("a streamed send waits for its receiver");
        streams.resize_with(self.links.local_peers.len(), VecDeque::new);
        let queue = &mut streams[usize::from(to)];
        if queue.is_empty() {
            streaming.push(to.into());
        }
        queue.push_back(Stream { fetch, sent: 0, pipeline: Pipeline::default() });
    }

    pub(super) fn begin_send(&mut self, id: RequestId) -> Result<()> {
        let request = &self.inbox.requests[id.0];
        let (to, len) = (request.peer, request.buffer.len());
        let mut send = id;
        if request.work == Work::Send(Mode::Buffered) {
            let buffer = self.inbox.buffers.choose(request.comm, len)?;
            send = self.continue_from_copy(id, Some(buffer))?;
        }
        self.send_in_order(to, Waiting::Send(send));
        Ok(())
    }

    pub(super) fn send_control(&mut self, to: Peer, frame: Control) {
        if self.outbox.has_backlog(to) || !self.links.try_control(to, &frame) {
            self.queue(to, Waiting::Control(Box::new(frame)));
        }
    }

    /// Makes a few kilobytes at most turn up as news at another rank.
    pub fn relay(&mut self, to: Peer, notice: Vec<u8>) {
        self.send_bytes(to, FrameKind::Notice, Envelope::default(), notice.into());
    }

    pub(super) fn send_bytes(&mut self, to: Peer, kind: FrameKind, envelope: Envelope, payload: Box<[u8]>) {
        self.send_in_order(to, Waiting::Bytes(Box::new((kind, envelope, payload))));
    }

    pub(super) fn send_one_sided(&mut self, to: Peer, mut frame: Outgoing) {
        if self.outbox.has_backlog(to) || !self.try_one_sided(to, &mut frame) {
            self.queue(to, Waiting::OneSided(Box::new(frame)));
        }
    }

    fn send_in_order(&mut self, to: Peer, item: Waiting) {
        let left = if self.outbox.has_backlog(to) { Some(item) } else { self.transmit(to, item) };
        if let Some(item) = left {
            self.queue(to, item);
        }
    }

    fn queue(&mut self, to: Peer, item: Waiting) {
        if !self.outbox.has_backlog(to) {
            self.show_backlog(to, true);
        }
        let Backlog { items, first } = self.outbox.backlogs.entry(to).or_default();
        if let Waiting::Send(id) = item {
            self.inbox.requests[id.0].remaining = *first + items.len();
        }
        items.push_back(item);
    }

    fn show_backlog(&mut self, to: Peer, backlogged: bool) {
        if let Route::Ring(local) = self.links.route(to) {
            self.links.rings().set_backlogged(local.into(), backlogged);
        }
    }

    /// Returns what is left to send if the transport is full.
    fn transmit(&mut self, to: Peer, item: Waiting) -> Option<Waiting> {
        let id = match item {
            Waiting::Send(id) => id,
            Waiting::Cancelled => return None,
            Waiting::Bytes(ref frame) => {
                return (!self.links.try_bytes(to, frame.0, frame.1, &frame.2)).then_some(item);
            }
            Waiting::OneSided(mut frame) => {
                return (!self.try_one_sided(to, &mut frame)).then_some(Waiting::OneSided(frame));
            }
            Waiting::Control(ref frame) => return (!self.links.try_control(to, frame)).then_some(item),
        };
        let route = self.links.route(to);
        let Request { work, owner, envelope, ref buffer, .. } = self.inbox.requests[id.0];
        let (len, is_standard) = (buffer.len(), work != Work::Send(Mode::Synchronous));
        let is_eager = is_standard && len <= self.links.eager_limit(route);
        let is_welcome = self.links.is_welcome(to, route);
        if is_eager && (is_welcome || self.inbox.flow.can_overdraw(len)) {
            if route == Route::Own {
                let packed = buffer.to_vec();
                self.inbox.accept_eager(to, &envelope, &packed);
            } else if !self.links.try_frame(to, FrameKind::Eager, envelope, buffer) {
                return Some(item);
            }
            if !is_welcome {
                self.inbox.flow.overdraw(len);
            }
            self.inbox.complete(id);
            return None;
        }
        // A collective may always wait, so it is not worth a copy.
        let is_short = is_eager
            || is_standard && len <= self.links.short_limit(route) && !matches!(owner, Owner::Collective(_));
        let send = match () {
            () if !is_short || owner == Owner::Nobody => id,
            // With no memory for a copy, the send simply waits for its receive.
            () if self.inbox.flow.can_copy(is_welcome) => self.continue_from_copy(id, None).unwrap_or(id),
            () => self.hold(id),
        };
        let frame = self.announce(send, route)?;
        (!self.links.try_control(to, &frame)).then(|| Waiting::Control(Box::new(frame)))
    }

    /// Completes a send, and returns the request that carries on with a copy of its data.
    fn continue_from_copy(&mut self, id: RequestId, buffered: Option<Attachment>) -> Result<RequestId> {
        let Request { comm, peer, envelope, ref buffer, .. } = self.inbox.requests[id.0];
        let ((memory, copy), len) = (copy_of(buffer)?, buffer.len());
        let send = self
            .inbox
            .add(|| Request::new(Work::Send(Mode::Standard), Owner::User, comm, peer, envelope, copy));
        self.inbox.let_go(send);
        let charge = buffered.map(|to| self.inbox.buffers.charge(to, send, len));
        if charge.is_none() {
            self.inbox.flow.charge_copy(len);
        }
        self.inbox.requests[send.0].held = Some(Held::Copy { _memory: memory, charge });
        self.inbox.complete(id);
        Ok(send)
    }

    /// Returns the request to announce. That is never the program's own, whose id may be free before the match.
    fn hold(&mut self, id: RequestId) -> RequestId {
        let Request { work, owner, comm, peer, envelope, ref buffer, .. } = self.inbox.requests[id.0];
        let mut send = id;
        if owner == Owner::User {
            let part = Request::new(work, Owner::Whole(id), comm, peer, envelope, buffer.clone());
            send = self.inbox.add(|| part);
            let (whole, parts) =
                (&mut self.inbox.requests[id.0], Parts { send: Some(send), receive: None, _memory: None });
            (whole.remaining, whole.held) = (1, Some(Held::Parts(Box::new(parts))));
        }
        self.inbox.requests[send.0].held = Some(Held::Back(Offer::new_zeroed()));
        self.inbox.flow.note_held();
        send
    }

    /// The frame that announces a send, unless the send is to this rank itself.
    fn announce(&mut self, id: RequestId, route: Route) -> Option<Control> {
        let Request { peer, envelope, ref buffer, ref mut held, .. } = self.inbox.requests[id.0];
        let (send, bytes) = (u64::from(id.0), buffer.len());
        let frame = |rest: &[u8]| {
            let announcement = Announcement { send, bytes: bytes as u64 };
            Control::new(FrameKind::Announce, envelope, &[announcement.as_bytes(), rest])
        };
        let frame = match route {
            Route::Own => {
                let data = Data::Announced { send, offer: Offer::new_zeroed() };
                self.inbox.accept_message(&envelope, Message { from: peer, bytes, data });
                return None;
            }
            _ if bytes <= CARRIED_BYTES => {
                let carried = &mut [0; CARRIED_BYTES][..bytes];
                buffer.read_at(0, carried);
                frame(carried)
            }
            Route::Ring(_) => {
                // A held send may move to a copy.
                let start = buffer.contiguous().filter(|_| !matches!(held, Some(Held::Back(_))));
                frame(start.map_or(0, |start| start.expose_provenance() as u64).as_bytes())
            }
            Route::Network => {
                let offer = self.links.network().offer(peer, buffer.clone(), send);
                if let Some(Held::Back(kept)) = held {
                    *kept = offer;
                }
                frame(offer.as_bytes())
            }
        };
        if let Route::Ring(local) = route {
            self.inbox.await_neighbour(id, local);
        }
        Some(frame)
    }

    /// Asks for the data of an announced message that `receive` has matched.
    pub(super) fn fetch(&mut self, receive: RequestId, send: u64, offer: &Offer) {
        let Request { peer, remaining: bytes, ref buffer, ref held, .. } = self.inbox.requests[receive.0];
        match self.links.route(peer) {
            Route::Ring(local) => {
                let address: u64 = zerocopy::transmute!(*offer);
                let rings = self.links.rings();
                let is_lone = self.inbox.awaited[usize::from(local)] == 0;
                let is_sender_away = |rings: &Rings| {
                    bytes > ASKS_AFTER_SENDER_BYTES && is_lone && !rings.is_beating(local.into())
                };
                let sends_too = self.inbox.awaiting_sends > 0;
                let races = is_lone && !sends_too && bytes <= race::MAX_BYTES;
                let is_taken = SINGLE_COPY_BYTES.contains(&bytes)
                    && address != 0
                    && buffer.contiguous().is_some()
                    && !matches!(held, Some(Held::Fold(_)))
                    && (self.crowded
                        || sends_too && rings.prefers_single_copy(local.into())
                        || races && self.inbox.race.start(receive, local, bytes)
                        || is_sender_away(rings))
                    && rings.read_from(local.into(), address, &buffer.part(0, bytes));
                let fetch = Fetch { send, receive: receive.0.into(), bytes: bytes as u64 };
                let kind = if is_taken { FrameKind::Taken } else { FrameKind::Fetch };
                // Data in GPU memory is announced without an address.
                match (address == 0).then(|| invitation(&fetch, buffer)).flatten() {
                    Some(payload) => self.send_bytes(peer, kind, Envelope::default(), payload),
                    None => {
                        self.send_control(peer, Control::new(kind, Envelope::default(), &[fetch.as_bytes()]))
                    }
                }
                if is_taken || bytes == 0 {
                    self.inbox.race.finish(receive, true);
                    self.inbox.complete(receive);
                } else {
                    self.inbox.await_neighbour(receive, local);
                }
            }
            Route::Network => self.links.network().pull(peer, offer, buffer.clone(), bytes, receive.0.into()),
            Route::Own => {
                buffer.copy_from(&self.inbox.requests[send as u32].buffer.part(0, bytes));
                self.inbox.complete(RequestId(send as u32));
                self.inbox.complete(receive);
            }
        }
    }

    /// Sends what has been waiting for room, and says whether anything left.
    #[inline(never)]
    pub(super) fn flush(&mut self) -> bool {
        let mut any = false;
        if !self.outbox.backlogs.is_empty() {
            let mut backlogs = std::mem::take(&mut self.outbox.backlogs);
            backlogs.retain(|&to, backlog| {
                while let Some(item) = backlog.items.pop_front() {
                    if let Some(left) = self.transmit(to, item) {
                        backlog.items.push_front(left);
                        return true;
                    }
                    (backlog.first, any) = (backlog.first + 1, true);
                }
                self.show_backlog(to, false);
                false
            });
            self.outbox.backlogs = backlogs;
        }
        let mut streaming = std::mem::take(&mut self.outbox.streaming);
        streaming.retain(|&to| {
            while let Some(mut stream) = self.outbox.streams[to].pop_front() {
                any |= self.push_chunks(to, &mut stream);
                if stream.sent < stream.fetch.bytes as usize {
                    self.outbox.streams[to].push_front(stream);
                    return true;
                }
                self.inbox.complete(RequestId(stream.fetch.send as u32));
                any = true;
            }
            false
        });
        self.outbox.streaming = streaming;
        any
    }

    /// Sends at most a ring's worth, so that data coming the other way is read in between.
    fn push_chunks(&mut self, to: usize, Stream { fetch, sent, pipeline }: &mut Stream) -> bool {
        let request = &self.inbox.requests[fetch.send as u32];
        let (rings, total, before) = (self.links.rings(), fetch.bytes as usize, *sent);
        let chunk = (total / CHUNKS_PER_STREAM)
            .max(USUAL_CHUNK_BYTES.min(total / 4))
            .next_multiple_of(4096)
            .clamp(MIN_CHUNK_BYTES, MAX_CHUNK_BYTES)
            .min(rings.max_payload());
        let envelope = Envelope { context: fetch.receive, source: 0, tag: 0 };
        let most = 4 * rings.max_payload();
        while *sent < total && *sent - before < most {
            let staged = pipeline.read(&request.buffer, *sent..total);
            let len = chunk.min(staged.map_or(total - *sent, <[u8]>::len));
            let has_left = match staged {
                Some(staged) => {
                    self.links.try_bytes(request.peer, FrameKind::Chunk, envelope, &staged[..len])
                }
                None => self.links.rings().try_send(
                    to,
                    FrameKind::Chunk,
                    envelope,
                    &request.buffer,
                    *sent..*sent + len,
                ),
            };
            if !has_left {
                break;
            }
            *sent += len;
        }
        *sent > before
    }

    pub(super) fn cancel_send(&mut self, id: RequestId) {
        let Request { peer, envelope, remaining: number, ref held, .. } = self.inbox.requests[id.0];
        let send = u64::from(id.0);
        if let Some(Held::Parts(_)) = held {
            self.cancel_parts(id);
        } else if let Some(Backlog { items, first }) = self.outbox.backlogs.get_mut(&peer)
            && let Some(item) = items.get_mut(number.wrapping_sub(*first))
            && matches!(item, Waiting::Send(waiting) if *waiting == id)
        {
            *item = Waiting::Cancelled;
            self.inbox.complete_cancelled(id);
        } else if peer != self.me() {
            // Its receiver may drop it now, so it must not end as if it had been sent.
            self.inbox.requests[id.0].held.take_if(|held| matches!(held, Held::Back(_)));
            self.send_control(peer, Control::new(FrameKind::Cancel, envelope, &[send.as_bytes()]));
        } else if self.inbox.drop_announcement(peer, &envelope, id).is_some() {
            self.inbox.complete_cancelled(id);
        }
    }

    pub(super) fn finish_cancelled_send(&mut self, id: RequestId, offer: &Offer) {
        if self.links.route(self.inbox.requests[id.0].peer) == Route::Network {
            self.links.network().withdraw(offer);
        }
        self.inbox.complete_cancelled(id);
    }
}
