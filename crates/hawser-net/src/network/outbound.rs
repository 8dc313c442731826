//! Feeds a link's path: frames, answers to rendezvous requests, and RDMA transfers.
//!
//! A chunk is made only when the path has taken all earlier frames, so an eager message never waits behind more
//! than one, however long the transfer. Contiguous data goes from user memory to the rail with no copy here.

use std::io;
use std::mem::MaybeUninit;

use hawser_proto::Peer;
use hawser_proto::channel::{Frame, Piece};
use hawser_proto::checksum::DataSum;
use hawser_proto::frame::{Chunk, Grant, Kind, MAX_BULK, MAX_PATCH, Patch};
use hawser_sys::verbs::Rights;
use zerocopy::IntoBytes;

use super::link::{Answer, Source};
use super::packing::Packer;
use super::repair::{add_memory, sum_of};
use super::transfer::GrantState;
use super::{Network, State};
use crate::lane::Lane;
use crate::rail::{IoVec, Rail, RemoteMemory};

/// One flush makes this many writes at most, so that a fast reader cannot keep us from other work.
const WRITES_PER_FLUSH: usize = 4;
pub(super) const IOVECS_PER_WRITE: usize = 64;
/// A chunk that is summed is still in the core's cache when the kernel copies it, and the other way round.
const SUMMED_CHUNK_BYTES: usize = 256 << 10;

impl Network {
    /// Flushes each queued link once, and returns whether any wrote something.
    pub(super) fn flush_queued(&mut self) -> bool {
        let mut wrote = false;
        for _ in 0..self.state.links.queue_length() {
            if let Some(peer) = self.state.links.dequeue() {
                wrote |= self.flush(peer);
            }
        }
        wrote
    }

    /// Writes as much as the path takes, or dials if there is none. Returns whether anything happened.
    pub(super) fn flush(&mut self, peer: Peer) -> bool {
        self.update_standing(peer);
        let wrote = self.feed_path(peer).unwrap_or_else(|cause| {
            self.path_failed(peer, &cause, (self.clock)());
            true
        });
        self.schedule_check(peer);
        self.state.links.remember_if_waiting(peer);
        wrote
    }

    /// [`Self::flush_and_wake`], for a link that has been given one more frame or one-sided access since its last flush.
    /// Mostly that is all there is to write, and it goes straight to the rail.
    #[inline(always)]
    pub(super) fn flush_newest(&mut self, peer: Peer) {
        match self.feed_newest(peer) {
            Ok(true) => {
                self.schedule_check(peer);
                self.state.links.remember_if_waiting(peer);
            }
            Ok(false) => _ = self.flush(peer),
            Err(cause) => self.fail_path_and_flush(peer, cause),
        }
        self.wake_sleepers();
    }

    #[cold]
    fn fail_path_and_flush(&mut self, peer: Peer, cause: io::Error) {
        self.path_failed(peer, &cause, (self.clock)());
        self.flush(peer);
    }

    /// Returns whether nothing is left for a flush.
    #[inline(always)]
    fn feed_newest(&mut self, peer: Peer) -> io::Result<bool> {
        let State { links, pool, usage, .. } = &mut self.state;
        let link = links.entry(peer);
        let is_flowing = link.is_flowing();
        let Some(path) = link.path.as_mut().filter(|_| is_flowing) else { return Ok(false) };
        let rail = &mut self.rails[path.rail];
        if let Some(frame) = link.channel.lone_unwritten_frame() {
            // SAFETY: the frame is no replay, so it is kept until this path has delivered it, or is closed.
            let taken = unsafe { rail.write_retained(peer, &[IoVec::of(frame)], &pool.arena) }?;
            link.channel.wrote(taken);
            usage[path.usage].bytes += taken as u64;
        }
        let has_started = path.rdma.has_started_all()
            || path.rdma.start(peer, rail.rdma().expect("only an RDMA path has transfers"))?;
        Ok(has_started && !link.channel.has_unwritten())
    }

    pub(super) fn feed_path(&mut self, peer: Peer) -> io::Result<bool> {
        let state = &mut self.state;
        let link = state.links.entry(peer);
        let Some(path) = &link.path else { return Ok(false) };
        let (rail, usage) = (&mut *self.rails[path.rail], path.usage);
        let has_rdma = !(link.granted.is_empty() && path.rdma.is_empty());
        let rdma_blocked = has_rdma && !state.start_rdma(peer, rail.rdma())?;
        let (mut total, mut blocked) = (0, false);
        for _ in 0..WRITES_PER_FLUSH {
            if state.links.entry(peer).channel.all_frames_written() {
                state.answer_request(peer, rail, &mut self.packer);
            }
            if !state.links.entry(peer).channel.has_unwritten() {
                break;
            }
            let (offered, taken) = state.write(peer, rail, &mut self.packer)?;
            state.usage[usage].bytes += taken as u64;
            total += taken;
            blocked = taken < offered;
            if blocked {
                break;
            }
        }
        state.release_frames(peer);
        let link = state.links.entry(peer);
        let more = link.channel.has_unwritten() || !link.requests.is_empty();
        link.path.as_mut().expect("writing keeps the path").blocked = blocked || !more;
        if more || rdma_blocked {
            state.links.enqueue(peer);
        }
        Ok(total > 0)
    }
}

impl State {
    /// Makes one write. Returns how much the rail was offered and how much it took.
    fn write(&mut self, peer: Peer, rail: &mut dyn Rail, packer: &mut Packer) -> io::Result<(usize, usize)> {
        let channel = &mut self.links.entry(peer).channel;
        let is_replaying = channel.is_replaying();
        let mut iovecs = [const { MaybeUninit::uninit() }; IOVECS_PER_WRITE];
        let (mut count, mut offered) = (0, 0);
        for piece in channel.unwritten().take(IOVECS_PER_WRITE) {
            let (iovec, packed) = match piece {
                Piece::Bytes(bytes) => (IoVec::of(bytes), false),
                Piece::Bulk { source, skip, length } => {
                    let (offered, start) = (self.transfers.offered(source.offer), source.start + skip);
                    let iovec = packer.front(source.offer, offered, peer.lane(), start..start + length);
                    (iovec, offered.data.contiguous().is_none())
                }
            };
            iovecs[count].write(iovec);
            count += 1;
            offered += iovec.length;
            if packed {
                break;
            }
        }
        // SAFETY: that many were set. Each lies in a retained frame, in the packer, or in an offer or its pipeline,
        // which live while a chunk refers to them. None of those has changed since the loop above. A frame that is no
        // replay is kept until this path has delivered it, or is closed.
        let taken = unsafe {
            let iovecs = iovecs[..count].assume_init_ref();
            if is_replaying {
                rail.write(peer, iovecs)
            } else {
                rail.write_retained(peer, iovecs, &self.pool.arena)
            }
        }?;
        channel.wrote(taken);
        Ok((offered, taken))
    }

    /// Answers the oldest open request with a grant, or with its next chunk or patch.
    fn answer_request(&mut self, peer: Peer, rail: &mut dyn Rail, packer: &mut Packer) {
        let link = self.links.entry(peer);
        let Some(wanted) = link.requests.front_mut() else { return };
        let (offer, start) = (wanted.offer, wanted.range.start);
        let Some(offered) = self.transfers.offers.get_mut(&offer) else {
            link.requests.clear();
            return self.give_up(peer, "it ended a transfer that it was still asking for".into());
        };
        if wanted.answer == Answer::Patches {
            let data = offered.data.part(start, wanted.range.len().min(MAX_PATCH));
            wanted.range.start += data.len();
            link.requests.pop_front_if(|wanted| wanted.range.is_empty());
            let bytes = self.pool.take(Patch { offer, start: start as u64 }.as_bytes(), Some(&data));
            return link.channel.push(Kind::Patch, Frame { bytes, bulk: None });
        }
        let is_summed = link.channel.is_sealing();
        if std::mem::replace(&mut wanted.answer, Answer::Chunks) == Answer::Grant
            && let Some(rdma) = rail.rdma()
            && let Some(path) = &mut link.path
            && (offered.data.gpu().is_some() || wanted.range.len() >= rdma.zero_copy_bytes())
            && let Some(base) = offered.data.registrable()
            && let memory = (IoVec { start: base.wrapping_add(start), length: wanted.range.len() })
            // SAFETY: the range was checked against the offer, which keeps the registration.
            && let Some(lent) = unsafe { rdma.register(memory, Rights::PeerReads) }
        {
            let RemoteMemory { address, key } = lent.remote(base);
            let sum =
                if is_summed { sum_of(&offered.data.part(start, memory.length)) } else { DataSum::NONE };
            let grant =
                Grant { offer, address, key, incarnation: path.incarnation, lane: peer.lane() as u32, sum };
            offered.grants[peer.lane()] = GrantState::new(lent, path, true);
            path.grants += 1;
            link.requests.pop_front();
            return self.push_control(peer, Kind::Grant, &grant);
        }
        let (length, sum) = if is_summed {
            let range = start..wanted.range.end.min(start + SUMMED_CHUNK_BYTES);
            let (front, mut sum) = (packer.front(offer, offered, peer.lane(), range), DataSum::default());
            // SAFETY: it has just been found.
            unsafe { add_memory(&mut sum, front) };
            (front.length, sum)
        } else {
            (wanted.range.len().min(MAX_BULK), DataSum::NONE)
        };
        wanted.range.start += length;
        if wanted.range.is_empty() {
            link.requests.pop_front();
        }
        offered.chunks += 1;
        let bytes = self.pool.take(Chunk { offer, start: start as u64, sum }.as_bytes(), None);
        link.channel.push(Kind::Chunk, Frame { bytes, bulk: Some((Source { offer, start }, length)) });
    }
}
