//! What travels on a network path, and the decoder that cuts a path's bytes back into frames.
//!
//! A frame is a [`Header`], then `inline` bytes that are handled only once they are all there, then `bulk` bytes
//! that stream into user memory. An eager message is one [`Kind::Message`]. A rendezvous uses an
//! [`Kind::EarlyGrant`], or [`Request`] and then [`Chunk`] or [`Grant`]; and [`Done`]. One-sided accesses need a [`Key`].
//!
//! A *sealed* frame has two checksums. The header has its own, so that a damaged length is never waited for. Long data
//! has a third in its [`Chunk`] or [`Grant`], and is mended with [`Resend`] and [`Patch`].
//!
//! Every length is checked before it is used. Integers are in the host's order: the handshake admits only peers
//! that share it.

use std::fmt;

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, TryFromBytes};

use crate::checksum::{DAMAGED, DataSum, crc};

pub const HEADER_BYTES: usize = size_of::<Header>();
/// The longest head of a message from the layer above.
pub const MAX_HEAD: usize = 96;
/// The eager limit. Up to about here, copying a message costs less than the round trip of a rendezvous over TCP.
pub const MAX_BODY: usize = 64 << 10;
pub const MAX_INLINE: usize = MAX_HEAD + MAX_BODY;
/// The longest chunk. Other frames wait behind at most this much, and a failover retransmits whole chunks.
pub const MAX_BULK: usize = 1 << 20;
/// The most data in a [`Patch`]: few enough packets to have a good chance on a link that damages many.
pub const MAX_PATCH: usize = 16 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq, TryFromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(u8)]
pub enum Kind {
    /// Only the header's acknowledgement. It has no number.
    Ack = 1,
    /// Bytes for the layer above.
    Message,
    Request,
    Grant,
    Chunk,
    Done,
    /// An `Ack` after which its sender closes the path, to make room for another.
    Close,
    /// A `Grant` of a whole offer that goes ahead of it, so that pulling needs nothing more of the sender.
    EarlyGrant,
    /// Takes back the early grants of the offer whose number follows, unless it is being pulled.
    Recall,
    /// The answer, if they were still unused.
    Recalled,
    /// Asks for the key of the region whose number follows.
    AskKey,
    Key,
    Resend,
    Patch,
}

/// A frame's position in one direction of a channel.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, FromBytes, IntoBytes, Immutable, KnownLayout,
)]
#[repr(transparent)]
pub struct Seq(pub u64);

impl Seq {
    pub fn plus(self, frames: usize) -> Self {
        Self(self.0 + frames as u64)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, TryFromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Header {
    pub kind: Kind,
    /// The sender wants an acknowledgement now, even if there is no frame to piggyback it on.
    pub ack_now: bool,
    pub lengths: Lengths,
    pub seq: Seq,
    /// Every frame before this one has been accepted.
    pub ack: Seq,
    pub sums: Sums,
}

/// Those of a frame's inline bytes and of its bulk, in 24 bits each.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Lengths([[u8; 3]; 2]);

impl Lengths {
    #[inline(always)]
    pub fn new(inline: usize, bulk: usize) -> Self {
        Self([inline, bulk].map(|length| [length as u8, (length >> 8) as u8, (length >> 16) as u8]))
    }

    #[inline(always)]
    fn both(self) -> [usize; 2] {
        self.0.map(|[low, middle, high]| u32::from_le_bytes([low, middle, high, 0]) as usize)
    }

    #[inline(always)]
    pub fn bulk(self) -> usize {
        self.both()[1]
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Sums {
    inline: u32,
    /// Of all of the header before this.
    header: u32,
}

impl Sums {
    /// Marks a frame that is not sealed, so the two ends need not agree on a setting. A flag or zeroes would not do,
    /// since damage could make those.
    pub const NONE: Self = Self { inline: 0x9e37_79b9, header: 0x7f4a_7c15 };
}

const SUMS_AT: usize = std::mem::offset_of!(Header, sums);
const HEADER_SUM_AT: usize = SUMS_AT + std::mem::offset_of!(Sums, header);

/// Fills in the checksums of a header that is followed by its inline bytes.
pub fn seal(frame: &mut [u8]) {
    let (header, inline) = frame.split_at_mut(HEADER_BYTES);
    header[SUMS_AT..HEADER_SUM_AT].copy_from_slice(crc(inline).as_bytes());
    let (covered, sum) = header.split_at_mut(HEADER_SUM_AT);
    sum.copy_from_slice(crc(covered).as_bytes());
}

/// Clear to send: the receiver asks for bytes `start..end` of an offer.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Request {
    pub offer: u64,
    pub start: u64,
    pub end: u64,
    /// Non-zero if a [`Grant`] would do instead of chunks.
    pub may_read: u64,
}

/// The key with which the receiver may RDMA READ the requested range. It is valid only on that incarnation of the
/// path.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Grant {
    pub offer: u64,
    /// Where byte 0 of the offer lies in the sender's memory, as its rail counts addresses.
    pub address: u64,
    pub key: u64,
    pub incarnation: u32,
    /// Early grants all travel on the first lane, whichever they are for.
    pub lane: u32,
    /// Of the requested range. An early grant has none.
    pub sum: DataSum,
}

/// Lets the receiver read and write a region by RDMA, on that incarnation of the path.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Key {
    pub region: u64,
    pub address: u64,
    pub key: u64,
    pub incarnation: u32,
    /// Non-zero if it was asked for. Otherwise it may arrive before the receiver knows of the region.
    pub is_answer: u32,
}

/// The frame's bulk is the offer's bytes from `start` on.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Chunk {
    pub offer: u64,
    pub start: u64,
    pub sum: DataSum,
}

/// Bytes `start..end` of an offer have arrived with a wrong sum. The answer is patches, in order.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Resend {
    pub offer: u64,
    pub start: u64,
    pub end: u64,
}

/// The rest of the inline bytes are the offer's from `start` on.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Patch {
    pub offer: u64,
    pub start: u64,
}

/// The end of a rendezvous: the receiver has all that it wants of an offer.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Done {
    pub offer: u64,
    /// How much of it was read directly, which only the receiver can count.
    pub bytes_read: u64,
    /// On how many lanes the receiver has pulled a share of it. Each of them sends one of these.
    pub shares: u64,
}

/// Why a path's bytes cannot be trusted any further.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Violation {
    /// A checksum is wrong.
    Damaged,
    Malformed,
    Skipped {
        expected: Seq,
        got: Seq,
    },
    AcknowledgedUnsent(Seq),
}

impl fmt::Display for Violation {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Damaged => out.write_str(DAMAGED),
            Self::Malformed => out.write_str("a malformed frame arrived"),
            Self::Skipped { expected, got } => write!(out, "frame {} arrived before {}", got.0, expected.0),
            Self::AcknowledgedUnsent(ack) => write!(out, "{} frames were acknowledged but not sent", ack.0),
        }
    }
}

impl Header {
    #[inline(always)]
    fn parse(bytes: &[u8]) -> Result<Self, Violation> {
        if bytes[SUMS_AT..HEADER_BYTES] != *Sums::NONE.as_bytes()
            && bytes[HEADER_SUM_AT..HEADER_BYTES] != *crc(&bytes[..HEADER_SUM_AT]).as_bytes()
        {
            return Err(Violation::Damaged);
        }
        let header = Self::try_read_from_bytes(&bytes[..HEADER_BYTES]).map_err(|_| Violation::Malformed)?;
        let [inline, bulk] = header.lengths.both();
        let fits = match header.kind {
            Kind::Ack | Kind::Close => (inline, bulk) == (0, 0),
            Kind::Message => inline <= MAX_INLINE && bulk == 0,
            Kind::Request => (inline, bulk) == (size_of::<Request>(), 0),
            Kind::Grant | Kind::EarlyGrant => (inline, bulk) == (size_of::<Grant>(), 0),
            Kind::Chunk => inline == size_of::<Chunk>() && (1..=MAX_BULK).contains(&bulk),
            Kind::Recall | Kind::Recalled | Kind::AskKey => (inline, bulk) == (size_of::<u64>(), 0),
            Kind::Key => (inline, bulk) == (size_of::<Key>(), 0),
            Kind::Done => (inline, bulk) == (size_of::<Done>(), 0),
            Kind::Resend => (inline, bulk) == (size_of::<Resend>(), 0),
            Kind::Patch => (1..=MAX_PATCH).contains(&inline.saturating_sub(size_of::<Patch>())) && bulk == 0,
        };
        if fits { Ok(header) } else { Err(Violation::Malformed) }
    }

    #[inline]
    pub fn is_sealed(&self) -> bool {
        self.sums != Sums::NONE
    }

    /// Call it before acting on the inline bytes. The decoder checks only headers, so that damage to a duplicate, which
    /// is dropped anyway, costs no path.
    #[inline]
    pub fn check(&self, inline: &[u8]) -> Result<(), Violation> {
        if self.is_sealed() && self.sums.inline != crc(inline) { Err(Violation::Damaged) } else { Ok(()) }
    }

    fn length_without_bulk(&self) -> usize {
        HEADER_BYTES + self.lengths.both()[0]
    }
}

#[derive(Debug, PartialEq, Eq)]
pub enum Item<'a> {
    /// A header and its inline bytes, whose length suits the kind.
    Frame(Header, &'a [u8]),
    /// Some of the bulk of the last frame.
    Bulk(&'a [u8]),
}

/// One direction of one path. It copies only frames that arrive in pieces.
#[derive(Default)]
pub struct Decoder {
    partial: Vec<u8>,
    /// `partial` holds a frame that has been handed out.
    spent: bool,
    bulk_left: usize,
}

impl Decoder {
    /// Takes a [`Kind::Message`] from the front of `input`, if it lies there whole. Anything else is left for
    /// [`Self::next`].
    #[inline]
    pub fn next_whole_message<'i>(&self, input: &mut &'i [u8]) -> Option<(Header, &'i [u8])> {
        let is_at_header = self.partial.is_empty() && self.bulk_left == 0 && input.len() >= HEADER_BYTES;
        let header =
            is_at_header.then(|| Header::parse(input))?.ok().filter(|it| it.kind == Kind::Message)?;
        Some((header, &input.split_off(..header.length_without_bulk())?[HEADER_BYTES..]))
    }

    /// Takes the next item from the front of `input`. `None` means that all input is used up.
    #[inline]
    pub fn next<'a, 'i: 'a>(&'a mut self, input: &mut &'i [u8]) -> Result<Option<Item<'a>>, Violation> {
        if std::mem::take(&mut self.spent) {
            self.partial.clear();
            // Thousands of idle paths must not each keep room for the longest frame.
            self.partial.shrink_to(256);
        }
        if input.is_empty() {
            return Ok(None);
        }
        if self.bulk_left > 0 {
            let bulk = take(input, self.bulk_left);
            self.bulk_left -= bulk.len();
            return Ok(Some(Item::Bulk(bulk)));
        }
        if self.partial.is_empty() && input.len() >= HEADER_BYTES {
            let header = Header::parse(input)?;
            if input.len() >= header.length_without_bulk() {
                self.bulk_left = header.lengths.bulk();
                let frame = take(input, header.length_without_bulk());
                return Ok(Some(Item::Frame(header, &frame[HEADER_BYTES..])));
            }
        }
        if !self.collect(input, HEADER_BYTES) {
            return Ok(None);
        }
        let header = Header::parse(&self.partial)?;
        if !self.collect(input, header.length_without_bulk()) {
            return Ok(None);
        }
        self.bulk_left = header.lengths.bulk();
        self.spent = true;
        Ok(Some(Item::Frame(header, &self.partial[HEADER_BYTES..])))
    }

    /// Notes that the next `bytes` of bulk went straight to their place.
    pub fn skip_bulk(&mut self, bytes: usize) {
        self.bulk_left -= bytes;
    }

    fn collect(&mut self, input: &mut &[u8], length: usize) -> bool {
        let missing = length.saturating_sub(self.partial.len());
        self.partial.reserve(missing);
        self.partial.extend_from_slice(take(input, missing));
        self.partial.len() >= length
    }
}

fn take<'i>(input: &mut &'i [u8], at_most: usize) -> &'i [u8] {
    let (front, rest) = input.split_at(at_most.min(input.len()));
    *input = rest;
    front
}

#[cfg(test)]
mod tests {
    use super::*;

    fn frame(kind: Kind, inline: &[u8], bulk: &[u8]) -> Vec<u8> {
        let (seq, ack, sums) = (Seq(3), Seq(4), Sums::NONE);
        let header =
            Header { kind, ack_now: false, lengths: Lengths::new(inline.len(), bulk.len()), seq, ack, sums };
        [header.as_bytes(), inline, bulk].concat()
    }

    /// Decodes `stream` in pieces of `step` bytes and writes it out again.
    fn reencode(stream: &[u8], step: usize) -> Result<Vec<u8>, Violation> {
        let (mut decoder, mut out) = (Decoder::default(), Vec::new());
        for mut piece in stream.chunks(step) {
            while let Some(item) = decoder.next(&mut piece)? {
                match item {
                    Item::Frame(header, inline) => {
                        header.check(inline)?;
                        out.extend([header.as_bytes(), inline].concat())
                    }
                    Item::Bulk(bulk) => out.extend(bulk),
                }
            }
        }
        Ok(out)
    }

    fn sample() -> Vec<u8> {
        let frames = [
            frame(Kind::Message, b"hello", &[]),
            frame(Kind::Ack, &[], &[]),
            frame(Kind::Chunk, &[7; 24], &[9; 50]),
            frame(Kind::Message, &[], &[]),
        ];
        frames.concat()
    }

    #[test]
    fn frames_come_out_whole_however_the_stream_is_cut() {
        let stream = sample();
        for step in 1..=stream.len() {
            assert_eq!(reencode(&stream, step), Ok(stream.clone()), "pieces of {step}");
        }
    }

    #[test]
    fn lengths_that_do_not_suit_the_kind_are_refused() {
        for stream in [
            frame(Kind::Ack, &[0], &[]),
            frame(Kind::Message, &[0; MAX_INLINE + 1], &[]),
            frame(Kind::Message, &[], &[0]),
            frame(Kind::Request, &[0; 31], &[]),
            frame(Kind::Grant, &[0; 25], &[]),
            frame(Kind::Chunk, &[0; 24], &[]),
            frame(Kind::Chunk, &[0; 24], &vec![0; MAX_BULK + 1]),
            frame(Kind::Done, &[], &[]),
            frame(Kind::EarlyGrant, &[0; 24], &[]),
            frame(Kind::Recall, &[], &[]),
            frame(Kind::Key, &[0; 8], &[]),
            frame(Kind::Resend, &[0; 16], &[]),
            frame(Kind::Patch, &[0; 16], &[]),
            frame(Kind::Patch, &[0; 17 + MAX_PATCH], &[]),
            [&[0; SUMS_AT], Sums::NONE.as_bytes()].concat(),
        ] {
            assert_eq!(reencode(&stream, usize::MAX), Err(Violation::Malformed));
            assert_eq!(reencode(&stream, 5), Err(Violation::Malformed));
        }
    }

    /// Nothing follows the frame, so a decoder that trusted a longer length would wait, and report nothing.
    #[test]
    fn any_change_to_any_byte_of_a_sealed_frame_is_found_with_no_further_input() {
        let mut sealed = frame(Kind::Message, b"hello", &[]);
        seal(&mut sealed);
        assert_eq!(reencode(&sealed, 7), Ok(sealed.clone()));
        for (at, flips) in (0..sealed.len()).flat_map(|at| (1..=u8::MAX).map(move |flips| (at, flips))) {
            let mut changed = sealed.clone();
            changed[at] ^= flips;
            assert_eq!([7, 100].map(|step| reencode(&changed, step).err()), [Some(Violation::Damaged); 2]);
        }
        sealed[SUMS_AT..HEADER_BYTES].fill(0);
        assert_eq!(reencode(&sealed, 100), Err(Violation::Damaged));
    }

    #[test]
    fn a_damaged_stream_is_refused_or_decoded_as_it_stands() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..20_000 {
            let mut stream = sample();
            for _ in 0..rng.usize(1..4) {
                let at = rng.usize(..stream.len());
                stream[at] = rng.u8(..);
            }
            if let Ok(decoded) = reencode(&stream, rng.usize(1..200)) {
                assert!(stream.starts_with(&decoded));
            }
        }
    }
}
