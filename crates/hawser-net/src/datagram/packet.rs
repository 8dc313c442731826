//! What a socket sends. Integers are in the host's order: the seal admits only peers that share it.
//!
//! A stream is known at both ends by one random number. So a packet from outside the job names no stream, and is
//! dropped unanswered. Only an [`Kind::Open`] can make one, and that must be sealed with the listener's secret.
//!
//! A header has a checksum. A payload needs none here: frames have their own, and handshakes a seal.

use hawser_proto::checksum::crc;
use hmac_sha256::HMAC;
use zerocopy::{Immutable, IntoBytes, KnownLayout, TryFromBytes};

use crate::connect::wire_up::Secret;

pub(crate) const HEADER_BYTES: usize = size_of::<Header>() + size_of::<u32>();
/// How many packets a stream may be ahead of what its reader has taken: one for each bit of [`Header::held`].
pub(super) const WINDOW: u32 = u64::BITS;
const SEAL_BYTES: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq, TryFromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(u8)]
pub(super) enum Kind {
    /// A dialler's first packet: a seal, and the address to answer to.
    Open = 1,
    Data,
    /// The same, from a sender that cannot go on until it is acknowledged.
    UrgentData,
    /// This and the rest have no number and no payload.
    Ack,
    /// Asks for an `Ack`.
    Ping,
    /// Its sender has forgotten the stream.
    Reset,
}

#[derive(Clone, Copy, TryFromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C, packed)]
pub(super) struct Header {
    pub stream: u64,
    /// It wraps.
    pub number: u32,
    /// The reader has taken every packet before this one.
    pub taken: u32,
    /// Bit `n` says that packet `taken + n` has arrived.
    pub held: u64,
    pub kind: Kind,
}

impl Header {
    #[inline]
    pub fn with_checksum(self) -> [u8; HEADER_BYTES] {
        let mut bytes = [0; HEADER_BYTES];
        bytes[..size_of::<Self>()].copy_from_slice(self.as_bytes());
        set_checksum(&mut bytes);
        bytes
    }
}

#[inline]
pub(super) fn set_checksum(header: &mut [u8; HEADER_BYTES]) {
    let (covered, sum) = header.split_at_mut(size_of::<Header>());
    sum.copy_from_slice(crc(covered).as_bytes());
}

#[inline]
fn is_intact(header: &[u8; HEADER_BYTES]) -> bool {
    let (covered, sum) = header.split_at(size_of::<Header>());
    sum == crc(covered).as_bytes()
}

/// The stream that a packet names, if its checksum is wrong.
pub(super) fn damaged_stream(packet: &[u8]) -> Option<u64> {
    let header = packet.first_chunk().filter(|header| !is_intact(header))?;
    header.first_chunk().copied().map(u64::from_ne_bytes)
}

pub(super) fn parse(packet: &[u8]) -> Option<(Header, &[u8])> {
    let (header, payload) = packet.split_first_chunk().filter(|(header, _)| is_intact(header))?;
    let (header, _) = Header::try_read_from_prefix(header).ok()?;
    let is_numbered = matches!(header.kind, Kind::Open | Kind::Data | Kind::UrgentData);
    (is_numbered != payload.is_empty()).then_some((header, payload))
}

fn seal(secret: &Secret, stream: u64, address: &[u8]) -> HMAC {
    let mut mac = HMAC::new(secret);
    mac.update(b"open a stream");
    mac.update(stream.to_be_bytes());
    mac.update(address);
    mac
}

pub(super) fn opening(secret: &Secret, stream: u64, own_address: &[u8]) -> Vec<u8> {
    [&seal(secret, stream, own_address).finalize(), own_address].concat()
}

/// The dialler's address, if it holds the secret.
pub(super) fn unseal<'a>(secret: &Secret, stream: u64, opening: &'a [u8]) -> Option<&'a [u8]> {
    let (given, address) = opening.split_first_chunk::<SEAL_BYTES>()?;
    seal(secret, stream, address).finalize_verify(given).then_some(address)
}
