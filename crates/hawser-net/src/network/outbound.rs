//! Feeds a link's path: frames, answers to rendezvous requests, and RDMA reads.
//!
//! A chunk is made only when the path has taken all earlier frames, so an eager message never waits behind more
//! than one, however long the transfer. Contiguous data goes from user memory to the rail with no copy here.

use std::io;
use std::mem::MaybeUninit;

use hawser_proto::Peer;
use hawser_proto::channel::{Frame, Piece};
use hawser_proto::frame::{Chunk, Grant, Kind, MAX_BULK};
use hawser_sys::verbs::Rights;
use zerocopy::IntoBytes;

use super::link::Source;
use super::transfer::{GrantState, Offered, Reads};
use super::{Network, State};
use crate::lane::Lane;
use crate::rail::{IoVec, Rail, Rdma, RemoteMemory};

/// One flush makes this many writes at most, so that a fast reader cannot keep us from other work.
const WRITES_PER_FLUSH: usize = 4;
pub(super) const IOVECS_PER_WRITE: usize = 64;
/// Packing more at once would waste work whenever the rail takes only a part.
const PACK_BYTES: usize = 128 << 10;
/// A lost packet repeats the rest of its read, so long reads stall on a lossy link.
const READ_BYTES: usize = 64 << 10;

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

    pub(super) fn feed_path(&mut self, peer: Peer) -> io::Result<bool> {
        let state = &mut self.state;
        let link = state.links.entry(peer);
        let Some(path) = &link.path else { return Ok(false) };
        let (rail, incarnation, usage) = (&mut *self.rails[path.rail], path.incarnation, path.usage);
        let mut reads_blocked = false;
        if !(link.granted.is_empty() && link.reading.is_empty()) {
            reads_blocked = !state.start_reads(peer, incarnation, rail.rdma())?;
        }
        let (mut total, mut blocked) = (0, false);
        for _ in 0..WRITES_PER_FLUSH {
            if state.links.entry(peer).channel.all_frames_written() {
                state.answer_request(peer, incarnation, usage, rail);
            }
            if !state.links.entry(peer).channel.has_unwritten() {
                break;
            }
            let (offered, taken) = state.write(peer, rail, &mut self.scratch)?;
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
        if more || reads_blocked {
            state.links.enqueue(peer);
        }
        Ok(total > 0)
    }
}

impl State {
    /// Makes one write. Returns how much the rail was offered and how much it took.
    fn write(
        &mut self,
        peer: Peer,
        rail: &mut dyn Rail,
        scratch: &mut Vec<u8>,
    ) -> io::Result<(usize, usize)> {
        let channel = &mut self.links.entry(peer).channel;
        let mut iovecs = [MaybeUninit::uninit(); IOVECS_PER_WRITE];
        let (mut count, mut offered) = (0, 0);
        for piece in channel.unwritten().take(IOVECS_PER_WRITE) {
            let (iovec, packed) = match piece {
                Piece::Bytes(bytes) => (IoVec::of(bytes), false),
                Piece::Bulk { source, skip, length } => {
                    let Offered { data, pipelines, .. } = self.transfers.offered(source.offer);
                    let start = source.start + skip;
                    if let Some(base) = data.contiguous() {
                        (IoVec { start: base.wrapping_add(start), length }, false)
                    } else if let Some(staged) = pipelines[peer.lane()].read(data, start..data.len()) {
                        (IoVec::of(&staged[..length.min(staged.len())]), true)
                    } else {
                        scratch.resize(PACK_BYTES, 0);
                        let part = &mut scratch[..length.min(PACK_BYTES)];
                        data.read_at(start, part);
                        (IoVec::of(part), true)
                    }
                }
            };
            iovecs[count].write(iovec);
            count += 1;
            offered += iovec.length;
            if packed {
                break;
            }
        }
        // SAFETY: that many were set. Each lies in a retained frame, in `scratch`, or in an offer or its pipeline,
        // which live while a chunk refers to them. None of those has changed since the loop above.
        let taken = unsafe { rail.write(peer, iovecs[..count].assume_init_ref()) }?;
        channel.wrote(taken);
        Ok((offered, taken))
    }

    /// Answers the oldest open request with a grant, or with its next chunk.
    fn answer_request(&mut self, peer: Peer, incarnation: u32, usage: usize, rail: &mut dyn Rail) {
        let link = self.links.entry(peer);
        let Some(wanted) = link.requests.front_mut() else { return };
        let (offer, start) = (wanted.offer, wanted.range.start);
        let Some(offered) = self.transfers.offers.get_mut(&offer) else {
            link.requests.clear();
            return self.give_up(peer, "it ended a transfer that it was still asking for".into());
        };
        if std::mem::take(&mut wanted.may_read)
            && let Some(rdma) = rail.rdma()
            && let Some(base) = offered.data.registrable()
            && let memory = (IoVec { start: base.wrapping_add(start), length: wanted.range.len() })
            // SAFETY: the range was checked against the offer, which is fenced before it is returned.
            && let Some(lent) = unsafe { rdma.register(memory, Rights::PeerReads) }
        {
            let grant =
                Grant { offer, address: base.expose_provenance() as u64, key: lent.key(), incarnation };
            offered.grants[peer.lane()] = GrantState { registration: Some(lent), usage: Some(usage as u32) };
            link.requests.pop_front();
            link.path.iter_mut().for_each(|path| path.grants += 1);
            return self.push_control(peer, Kind::Grant, &grant);
        }
        let length = wanted.range.len().min(MAX_BULK);
        wanted.range.start += length;
        if wanted.range.is_empty() {
            link.requests.pop_front();
        }
        offered.chunks += 1;
        let bytes = self.pool.take(Chunk { offer, start: start as u64 }.as_bytes(), 0);
        link.channel.push(Kind::Chunk, Frame { bytes, bulk: Some((Source { offer, start }, length)) });
    }

    /// Starts reads for as long as the rail has room. Returns whether all have been started.
    fn start_reads(
        &mut self,
        peer: Peer,
        incarnation: u32,
        mut rdma: Option<&mut dyn Rdma>,
    ) -> io::Result<bool> {
        loop {
            let link = self.links.entry(peer);
            if let (Some(&offer), Some(rdma)) = (link.reading.back(), &mut rdma) {
                let pull = self.transfers.pull(peer, offer);
                let reads = pull.reads.as_mut().expect("a pull that is reading is registered");
                while reads.started < pull.bytes {
                    let length = READ_BYTES.min(pull.bytes - reads.started);
                    let into = IoVec {
                        start: std::ptr::with_exposed_provenance_mut(reads.base + reads.started),
                        length,
                    };
                    let address = reads.from.address.wrapping_add(reads.started as u64);
                    // SAFETY: the registration covers the pull from where reading began to its end.
                    if !unsafe {
                        rdma.read(peer, RemoteMemory { address, ..reads.from }, into, reads.target.key())
                    }? {
                        return Ok(false);
                    }
                    reads.started += length;
                }
            }
            let Some(grant) = link.granted.pop_front() else { return Ok(true) };
            let Some(rdma) = rdma.as_mut().filter(|_| grant.incarnation == incarnation) else {
                // The key was for an earlier path.
                self.request_rest(peer, grant.offer, true);
                continue;
            };
            let pull = self.transfers.pull(peer, grant.offer);
            let base = pull.into.registrable().expect("a grant was checked on arrival");
            let rest = IoVec { start: base.wrapping_add(pull.received), length: pull.bytes - pull.received };
            // SAFETY: this is within the pull's buffer, which is fenced before it is returned.
            match unsafe { rdma.register(rest, Rights::DeviceWrites) } {
                Some(target) => {
                    let from = RemoteMemory { address: grant.address, key: grant.key };
                    pull.reads =
                        Some(Reads { target, base: base.expose_provenance(), from, started: pull.received });
                    link.reading.push_back(grant.offer);
                }
                None => self.request_rest(peer, grant.offer, false),
            }
        }
    }
}
