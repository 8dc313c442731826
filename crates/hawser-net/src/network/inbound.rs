//! Turns a rail's events into deliveries, and into work for the next flush.
//!
//! Bytes that do not decode as frames, or have a wrong checksum, fail the path, and the channel retransmits on a new one. A well-formed frame
//! that names no transfer, or a range outside it, would be retransmitted for ever, so it fails the peer.

use std::io;
use std::time::Duration;

use hawser_proto::Peer;
use hawser_proto::channel::Admit;
use hawser_proto::checksum::DataSum;
use hawser_proto::frame::{Chunk, Done, Grant, Header, Item, Kind, Request, Violation};
use zerocopy::FromBytes;

use super::link::{Answer, IncomingChunk, Link, OpenRequest, Path};
use super::repair::add_memory;
use super::{Clock, Sink, State};
use crate::lane::Lane;
use crate::rail::{Events, IoVec};

pub(super) struct Inbound<'a, S> {
    pub state: &'a mut State,
    pub sink: &'a mut S,
    pub clock: &'a Clock,
    pub now: Option<Duration>,
    /// The one that is being polled.
    pub rail: usize,
}

impl<S: Sink> Inbound<'_, S> {
    /// Most traffic is whole messages, which need nothing but their link. Returns the bytes from the first frame on that
    /// is something else.
    #[inline]
    fn deliver_messages<'b>(&mut self, peer: Peer, mut bytes: &'b [u8]) -> Result<&'b [u8], Violation> {
        if !self.state.given_up.is_empty() {
            return Ok(bytes);
        }
        let (link, uses) = self.state.links.entry_and_uses(peer);
        let Some(path) = link.path.as_deref_mut().filter(|path| !path.is_broken) else { return Ok(&[]) };
        while let Some((header, message)) = path.decoder.next_whole_message(&mut bytes) {
            (link.last_use, path.unused_since) = (uses.next(), None);
            if link.channel.admit(&header)? == Admit::Deliver {
                header.check(message)?;
                link.channel.accept(&header);
                self.sink.frame(peer.rank(), message);
            }
        }
        Ok(bytes)
    }

    #[inline(never)]
    fn decode(&mut self, peer: Peer, mut bytes: &[u8]) -> Result<(), Violation> {
        let Some(path) = self.state.live_path(peer) else { return Ok(()) };
        let mut decoder = std::mem::take(&mut path.decoder);
        while let Some(item) = decoder.next(&mut bytes)? {
            match item {
                Item::Frame(..) if self.state.is_given_up(peer) => break,
                Item::Frame(header, inline) => self.frame(peer, header, inline)?,
                Item::Bulk(bulk) => self.state.copy_bulk(peer, bulk),
            }
        }
        if let Some(path) = self.state.live_path(peer) {
            path.decoder = decoder;
        }
        Ok(())
    }

    fn frame(&mut self, peer: Peer, header: Header, inline: &[u8]) -> Result<(), Violation> {
        let state = &mut *self.state;
        let is_bare = matches!(header.kind, Kind::Ack | Kind::Close);
        let Link { channel, path, .. } =
            if is_bare { state.links.entry(peer) } else { state.links.touch(peer) };
        if let Some(path) = path {
            path.unused_since.take_if(|_| !is_bare);
            path.is_closed_by_peer |= header.kind == Kind::Close;
        }
        if channel.admit(&header)? == Admit::Drop {
            if header.kind == Kind::Close {
                self.failed(peer, io::ErrorKind::UnexpectedEof.into());
            }
            return Ok(());
        }
        header.check(inline)?;
        if header.kind != Kind::Chunk {
            channel.accept(&header);
        }
        let understood = match header.kind {
            Kind::Ack | Kind::Close => unreachable!("a bare acknowledgement is never delivered"),
            Kind::Message => {
                self.sink.frame(peer.rank(), inline);
                Some(())
            }
            Kind::Request => state.requested(peer, fields(inline)),
            Kind::Grant => state.granted(peer, fields(inline)),
            Kind::Chunk => state.chunk_begins(peer, header, fields(inline)),
            Kind::EarlyGrant => state.granted_early(peer, fields(inline)),
            Kind::Recall => {
                state.transfers.recalls.push((peer, fields(inline)));
                Some(())
            }
            Kind::Recalled => state.recalled(peer, fields(inline)),
            Kind::AskKey => {
                state.regions.asked.push((peer, fields(inline)));
                Some(())
            }
            Kind::Key => state.accept_key(peer, fields(inline)),
            Kind::Done => state.peer_is_done(peer, fields(inline)),
            Kind::Resend => state.asked_to_resend(peer, fields(inline)),
            Kind::Patch => state.patched(peer, inline),
        };
        if understood.is_none() {
            state.give_up(peer, format!("it sent a {:?} frame that fits no transfer", header.kind));
        }
        Ok(())
    }
}

fn fields<T: FromBytes>(inline: &[u8]) -> T {
    T::read_from_bytes(inline).expect("the decoder has checked the length")
}

impl<S: Sink> Events for Inbound<'_, S> {
    fn now(&mut self) -> Duration {
        *self.now.get_or_insert_with(self.clock)
    }

    fn received(&mut self, peer: Peer, bytes: &[u8]) {
        let outcome = match self.deliver_messages(peer, bytes) {
            Ok([]) => Ok(()),
            rest => rest.and_then(|rest| self.decode(peer, rest)),
        };
        if let Err(violation) = outcome {
            if violation == Violation::Damaged {
                self.damaged(peer);
            }
            self.failed(peer, io::Error::other(violation.to_string()));
        }
        self.state.release_frames(peer);
        self.state.links.enqueue_unless_settled(peer);
    }

    fn bulk_target(&mut self, peer: Peer) -> Option<IoVec> {
        let arriving = self.state.live_path(peer)?.arriving.as_ref()?;
        let (offer, left) = (arriving.offer, arriving.left.clone());
        let base = self.state.transfers.pull(peer, offer).into.contiguous()?;
        Some(IoVec { start: base.wrapping_add(left.start), length: left.len() })
    }

    fn placed(&mut self, peer: Peer, bytes: usize) {
        let target = self.bulk_target(peer).expect("a landing has a target");
        let path = self.state.live_path(peer).expect("a landing has a path");
        path.decoder.skip_bulk(bytes);
        if let Some(sum) = path.arriving.as_mut().and_then(|arriving| arriving.sum.as_mut()) {
            // SAFETY: the rail has just filled that much of it.
            unsafe { add_memory(sum, IoVec { length: bytes, ..target }) };
        }
        self.state.bulk_arrived(peer, bytes);
        self.state.links.enqueue(peer);
    }

    fn transferred(&mut self, peer: Peer, bytes: usize) {
        if self.state.live_path(peer).is_some() {
            self.state.advance_rdma(peer, bytes);
            self.state.links.enqueue_unless_settled(peer);
        }
    }

    fn failed(&mut self, peer: Peer, cause: io::Error) {
        if let Some(path) = self.state.live_path(peer) {
            path.is_broken = true;
            self.state.failed.push((peer, cause));
        }
    }

    fn damaged(&mut self, peer: Peer) {
        if let Some(origin) = self.state.live_path(peer).map(|path| path.origin()) {
            self.state.note_damage(peer, origin);
        }
    }

    fn fenced(&mut self, peer: Peer) {
        self.state.end_fences(|fencing| (fencing.peer, fencing.rail) == (peer, self.rail));
    }

    fn is_busy(&mut self, peer: Peer) {
        self.state.busy.push(peer);
    }

    fn dispose(&mut self, resource: Box<dyn Send>) {
        self.state.to_dispose.push(resource);
    }

    fn met_limit(&mut self, notice: String) {
        self.state.notices.push(crate::Notice::Limit(notice));
    }
}

impl State {
    /// `None` too for a path that has failed during this poll.
    fn live_path(&mut self, peer: Peer) -> Option<&mut Path> {
        self.links.entry(peer).path.as_deref_mut().filter(|path| !path.is_broken)
    }

    /// This and the other handlers of rendezvous frames return `None` if the frame violates the protocol.
    fn requested(&mut self, peer: Peer, request: Request) -> Option<()> {
        let offered =
            self.transfers.offers.get_mut(&request.offer).filter(|offered| offered.to == peer.rank())?;
        let range = request.start as usize..request.end as usize;
        if range.is_empty() || range.end > offered.data.len() {
            return None;
        }
        // The peer has stopped reading, or has no use for an early grant.
        self.end_grant(peer, request.offer);
        let answer = if request.may_read != 0 { Answer::Grant } else { Answer::Chunks };
        let wanted = OpenRequest { offer: request.offer, range, answer };
        self.links.entry(peer).requests.push_back(wanted);
        Some(())
    }

    fn end_grant(&mut self, peer: Peer, offer: u64) {
        let grant = &mut self.transfers.offered(offer).grants[peer.lane()];
        let was_counted = grant.registration.take().is_some() && grant.is_requested;
        // The grant may have been for an earlier path.
        if let Some(path) = self.links.entry(peer).path.as_mut().filter(|_| was_counted) {
            path.grants = path.grants.saturating_sub(1);
        }
    }

    fn granted(&mut self, peer: Peer, grant: Grant) -> Option<()> {
        let pull = self.transfers.pulls.get_mut(&(peer, grant.offer)).filter(|pull| !pull.granted)?;
        pull.into.registrable()?;
        pull.granted = true;
        self.links.entry(peer).granted.push_back(grant);
        Some(())
    }

    fn chunk_begins(&mut self, peer: Peer, header: Header, chunk: Chunk) -> Option<()> {
        let pull = self.transfers.pulls.get(&(peer, chunk.offer))?;
        let left = pull.received..pull.received + header.lengths.bulk();
        if chunk.start != left.start as u64 || left.end > pull.bytes || pull.granted {
            return None;
        }
        // A chunk that was made for a path without checksums, and is replayed on one with them, has no sum. It fails
        // the check, and so is sent again with no blame.
        let sum = header.is_sealed().then(DataSum::default);
        self.live_path(peer)?.arriving =
            Some(IncomingChunk { header, offer: chunk.offer, left, claimed: chunk.sum, sum });
        Some(())
    }

    fn copy_bulk(&mut self, peer: Peer, bulk: &[u8]) {
        // The data of a duplicate chunk is dropped.
        let Some(arriving) = self.live_path(peer).and_then(|path| path.arriving.as_mut()) else { return };
        arriving.sum.iter_mut().for_each(|sum| sum.add(bulk));
        let (offer, start) = (arriving.offer, arriving.left.start);
        let pull = self.transfers.pull(peer, offer);
        pull.pipeline.write(&pull.into, start, bulk);
        self.bulk_arrived(peer, bulk.len());
    }

    fn bulk_arrived(&mut self, peer: Peer, bytes: usize) {
        let link = self.links.entry(peer);
        let slot = &mut link.path.as_mut().expect("bulk arrives on a path").arriving;
        let whole = slot.take_if(|arriving| {
            arriving.left.start += bytes;
            arriving.left.is_empty()
        });
        let Some(IncomingChunk { header, offer, left, claimed, sum }) = whole else { return };
        link.channel.accept(&header);
        link.recovery.outage = None;
        let start = std::mem::replace(&mut self.transfers.pull(peer, offer).received, left.end);
        if sum.is_some_and(|sum| sum != claimed) {
            self.begin_repair(peer, offer, start..left.end, claimed);
        }
        self.finish_pull_if_whole(peer, offer);
    }

    fn peer_is_done(&mut self, peer: Peer, done: Done) -> Option<()> {
        let offered =
            self.transfers.offers.get_mut(&done.offer).filter(|offered| offered.to == peer.rank())?;
        offered.shares_left = Some(offered.shares_left.unwrap_or(done.shares).checked_sub(1)?);
        if let Some((_, usage)) = offered.grants[peer.lane()].path {
            self.usage[usage as usize].bytes += done.bytes_read.min(offered.data.len() as u64);
        }
        self.end_grant(peer, done.offer);
        self.transfers.finish_offer_if_idle(done.offer);
        Some(())
    }
}
