//! Finds the bytes of an offer that a rail can take: in user memory, in a GPU's pipeline, or packed into a buffer.

use std::ops::Range;

use super::transfer::Offered;
use crate::rail::IoVec;

/// Packing more at once would waste work whenever the rail takes only a part.
const PACK_BYTES: usize = 128 << 10;

/// It keeps what it has last packed, so a chunk that is summed and then written is packed once.
#[derive(Default)]
pub(super) struct Packer {
    bytes: Vec<u8>,
    /// Of which offer, and from where in it. Ids are never reused.
    holds: Option<(u64, usize)>,
}

impl Packer {
    /// The first bytes of `range`, which is not empty. Unless the data is contiguous, they last only until the next call.
    pub fn front(&mut self, offer: u64, offered: &mut Offered, lane: usize, range: Range<usize>) -> IoVec {
        let Offered { data, pipelines, .. } = offered;
        if let Some(base) = data.contiguous() {
            return IoVec { start: base.wrapping_add(range.start), length: range.len() };
        }
        let bytes = pipelines[lane].read(data, range.start..data.len()).unwrap_or_else(|| {
            let skip =
                self.holds.filter(|held| held.0 == offer).and_then(|held| range.start.checked_sub(held.1));
            let skip = skip.filter(|&skip| skip < self.bytes.len()).unwrap_or_else(|| {
                self.bytes.resize(range.len().min(PACK_BYTES), 0);
                data.read_at(range.start, &mut self.bytes);
                self.holds = Some((offer, range.start));
                0
            });
            &self.bytes[skip..]
        });
        IoVec::of(&bytes[..range.len().min(bytes.len())])
    }
}
