//! The checksum of all that crosses a network: CRC-32, with the processor's instructions for it where it has them.
//!
//! It finds any change within 32 bits in a row, and misses one in four thousand million of the others.

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

/// What the user is told of a connection that is closed over a wrong checksum.
pub const DAMAGED: &str = "it changes bytes";

#[derive(Debug, thiserror::Error)]
#[error("{DAMAGED}")]
struct Damage;

/// The error for a wrong checksum.
pub fn damaged() -> std::io::Error {
    std::io::Error::new(std::io::ErrorKind::InvalidData, Damage)
}

pub fn is_damage(error: &std::io::Error) -> bool {
    error.get_ref().is_some_and(|cause| cause.is::<Damage>())
}

#[inline]
pub fn crc(bytes: &[u8]) -> u32 {
    crc32fast::hash(bytes)
}

/// The sum of long data, which does not lie in a frame. The default is that of no bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct DataSum {
    crc: u32,
    is_taken: u32,
}

impl Default for DataSum {
    fn default() -> Self {
        Self { crc: 0, is_taken: 1 }
    }
}

impl DataSum {
    /// From a sender that has taken none. No data has this sum.
    pub const NONE: Self = Self { crc: 0, is_taken: 0 };

    /// Extends it over the next bytes.
    pub fn add(&mut self, bytes: &[u8]) {
        let mut hasher = crc32fast::Hasher::new_with_initial(self.crc);
        hasher.update(bytes);
        self.crc = hasher.finalize();
    }
}
