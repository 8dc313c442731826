//! Direct copies, from the sender's buffer straight to the receiver's.
//!
//! The receiver reads chunks from the front. It may invite the sender to write chunks from the back meanwhile, which
//! puts two cores to work. Each end [claims](Claims) a chunk before it copies it, so the receiver never waits for a
//! sender that is elsewhere. If the receiver's buffer lies in its arena, it may instead leave all to the sender, which
//! packs its data straight into place. After any failure the transfer starts again, through the ring.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use hawser_data::SLICE_BYTES;
use hawser_proto::envelope::FrameKind;
use slotmap::{Key, KeyData};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use super::SharedMemory;
use super::bulk::{OfferKey, Offered, Pull, PullKey};
use super::peer_memory::Whereabouts;
use super::policy::Method;

/// Short enough that both ends finish together, and long enough that the system call does not count.
const SHARED_CHUNK_BYTES: usize = 256 << 10;
const PAGE_BYTES: usize = 4096;
const INDEX_BITS: u32 = 10;
const MAX_CHUNKS: usize = (1 << INDEX_BITS) - 1;

/// The chunks that nobody has claimed, of the one transfer that a rank is reading with help: its ticket, the first
/// chunk, and the one after the last. It orders no data: frames do.
#[repr(transparent)]
pub(super) struct Claims(AtomicU64);

impl Claims {
    fn unpack(word: u64) -> (u64, Range<usize>) {
        (word >> (2 * INDEX_BITS), (word >> INDEX_BITS) as usize & MAX_CHUNKS..word as usize & MAX_CHUNKS)
    }

    fn pack(ticket: u64, free: Range<usize>) -> u64 {
        (ticket << INDEX_BITS | free.start as u64) << INDEX_BITS | free.end as u64
    }

    /// For the receiver, which takes the first chunk with it. Returns the ticket, which is never 0.
    fn open(&self, chunks: usize) -> u64 {
        let ticket = Self::unpack(self.0.load(Relaxed)).0 % ((1 << (u64::BITS - 2 * INDEX_BITS)) - 1) + 1;
        self.0.store(Self::pack(ticket, 1..chunks), Relaxed);
        ticket
    }

    /// Has `take` remove chunks from those that are free, and returns its result.
    fn claim(&self, ticket: u64, take: impl Fn(&mut Range<usize>) -> Option<usize>) -> Option<usize> {
        let after = |word| {
            let (current, mut free) = Self::unpack(word);
            take(&mut free).filter(|_| current == ticket).map(|_| Self::pack(ticket, free))
        };
        take(&mut Self::unpack(self.0.fetch_update(Relaxed, Relaxed, after).ok()?).1)
    }
}

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub(super) struct Invitation {
    offer: u64,
    pull: u64,
    target: Whereabouts,
    /// Without a ticket, the sender counts it down as it writes.
    bytes: usize,
    /// Of the receiver's [`Claims`]. With 0, all is the sender's.
    ticket: u64,
}

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub(super) struct Written {
    pull: u64,
    bytes: usize,
    has_failed: u64,
}

impl Invitation {
    pub fn offer_key(self) -> OfferKey {
        KeyData::from_ffi(self.offer).into()
    }
}

/// What the receiver keeps of a direct copy.
pub(super) struct Direct {
    /// Where the sender is to write, if it is.
    target: Whereabouts,
    ticket: u64,
    /// The bytes that either end has copied, or has failed to.
    settled: usize,
    has_failed: bool,
}

impl Direct {
    pub fn new(target: Whereabouts) -> Self {
        Self { target, ticket: 0, settled: 0, has_failed: false }
    }
}

/// The length of the chunks of a transfer that both ends copy.
fn chunk_bytes(bytes: usize) -> usize {
    bytes.div_ceil(2).min(SHARED_CHUNK_BYTES).max(bytes.div_ceil(MAX_CHUNKS)).next_multiple_of(PAGE_BYTES)
}

/// The receiver's side.
impl SharedMemory {
    /// Returns whether it is done already.
    pub(super) fn start_reading(&mut self, key: PullKey) -> bool {
        let (Pull { from, into, .. }, is_first) = (&self.bulk.pulls[key], self.bulk.reads.is_empty());
        if into.len() > SLICE_BYTES || !is_first {
            // Shows the sender that the rest needs our polls, in case the program now leaves to compute.
            self.send_control(*from, FrameKind::Reading, &[]);
        }
        self.bulk.reads.push_back(key);
        let mut is_done = false;
        while is_first
            && self.bulk.reads.front().is_some_and(|&key| self.bulk.pulls[key].received < SLICE_BYTES)
        {
            is_done = self.read_chunk().is_some();
        }
        self.bulk.has_work |= !self.bulk.reads.is_empty();
        is_done
    }

    pub(super) fn leave_to_sender(&mut self, key: PullKey) {
        let Pull { from, offer, ref into, direct: Direct { target, ticket, .. }, .. } = self.bulk.pulls[key];
        let invitation =
            Invitation { offer: offer.id, pull: key.data().as_ffi(), target, bytes: into.len(), ticket };
        self.send_control(from, FrameKind::Invitation, invitation.as_bytes());
    }

    /// Reads the next chunk of the oldest pull. Returns its token if that has ended it.
    pub(super) fn read_chunk(&mut self) -> Option<u64> {
        let key = self.bulk.reads.pop_front()?;
        let pull = self.bulk.pulls.get_mut(key)?;
        let (from, bytes, is_helped) =
            (pull.from, pull.into.len(), pull.direct.target != Whereabouts::HIDDEN);
        let chunk = if is_helped { chunk_bytes(bytes) } else { SLICE_BYTES };
        if is_helped && pull.received == 0 {
            pull.direct.ticket = self.segment.own_presence().claims.open(bytes.div_ceil(chunk));
            self.leave_to_sender(key);
        }
        let (pull, memory) =
            (&mut self.bulk.pulls[key], self.bulk.memory.as_mut().expect("it chose to read"));
        let (start, len) = (pull.received, chunk.min(bytes - pull.received));
        let source = pull.offer.place.plus(start);
        if let Some(mapped) = memory.mapped(from, source, len) {
            // SAFETY: the sender leaves its buffer alone until the offer ends.
            pull.write(unsafe { std::slice::from_raw_parts(mapped, len) });
        } else if !pull.direct.has_failed {
            let began = (self.clock)();
            pull.direct.has_failed = memory.read(from, source, &pull.into.part(start, len)).is_none();
            match pull.direct.has_failed {
                true => self.policy.rule_out_reading(from),
                false => self.policy.note_read(from, len, (self.clock)() - began),
            }
        }
        (pull.received, pull.direct.settled) = (start + len, pull.direct.settled + len);
        let claim = || self.segment.own_presence().claims.claim(pull.direct.ticket, Range::next).is_some();
        if pull.received < bytes && (!is_helped || claim()) {
            self.bulk.reads.push_front(key);
        }
        self.end_if_settled(key)
    }

    /// Returns the pull's token if that has ended it.
    pub(super) fn count_written(&mut self, Written { pull, bytes, has_failed }: Written) -> Option<u64> {
        let key = KeyData::from_ffi(pull).into();
        let pull = self.bulk.pulls.get_mut(key)?;
        pull.direct.settled += bytes;
        if has_failed != 0 {
            pull.direct.has_failed = true;
            self.policy.rule_out_writing(pull.from);
        }
        self.end_if_settled(key)
    }

    fn end_if_settled(&mut self, key: PullKey) -> Option<u64> {
        let pull = Some(&mut self.bulk.pulls[key]).filter(|pull| pull.direct.settled == pull.into.len())?;
        if pull.direct.has_failed {
            pull.received = 0;
            self.send_cts(key);
            return None;
        }
        let bytes = pull.into.len() as u64;
        self.end_pull(key, Method::Read, Some(bytes))
    }
}

/// The sender's side.
impl SharedMemory {
    /// Writes a chunk for the oldest invitation that still has one.
    pub(super) fn write_chunk(&mut self) {
        while let Some(mut invitation) = self.bulk.invitations.pop_front() {
            let Invitation { pull, target, bytes, ticket, .. } = invitation;
            let Some(&Offered { to, ref data, .. }) = self.bulk.offers.get(invitation.offer_key()) else {
                continue;
            };
            let range = if ticket == 0 {
                invitation.bytes = (bytes - 1) / SLICE_BYTES * SLICE_BYTES;
                invitation.bytes..bytes
            } else {
                let Some(index) = self.segment.presence(to).claims.claim(ticket, Range::next_back) else {
                    continue;
                };
                index * chunk_bytes(bytes)..bytes.min((index + 1) * chunk_bytes(bytes))
            };
            let (target, data) = (target.plus(range.start), data.part(range.start, range.len()));
            // SAFETY: the chunk is ours, and the receiver keeps its buffer until it has heard of it.
            let outcome =
                self.bulk.memory.as_mut().and_then(|memory| unsafe { memory.write(to, target, &data) });
            let written = Written { pull, bytes: range.len(), has_failed: outcome.is_none().into() };
            self.send_control(to, FrameKind::Written, written.as_bytes());
            if invitation.bytes > 0 {
                self.bulk.invitations.push_front(invitation);
            }
            return;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_chunk_is_claimed_once_and_an_old_ticket_claims_nothing() {
        let claims = Claims(AtomicU64::new(u64::MAX));
        let (old, ticket) = (claims.open(9), claims.open(MAX_CHUNKS));
        assert!(old != 0 && claims.claim(old, Range::next_back).is_none());
        let all = |take: fn(&mut Range<usize>) -> Option<usize>| {
            Vec::from_iter(std::iter::from_fn(|| claims.claim(ticket, take)))
        };
        let (front, back) = std::thread::scope(|scope| {
            let back = scope.spawn(|| all(Range::next_back));
            (all(Range::next), back.join().unwrap())
        });
        assert!(front.into_iter().chain(back.into_iter().rev()).eq(1..MAX_CHUNKS));
    }

    #[test]
    fn no_transfer_has_more_chunks_than_can_be_claimed() {
        for bytes in (14..44).flat_map(|log| [(1 << log) - 1, 1 << log, (1 << log) + 1]) {
            assert!((2..=MAX_CHUNKS).contains(&usize::div_ceil(bytes, chunk_bytes(bytes))), "{bytes}");
        }
    }
}
