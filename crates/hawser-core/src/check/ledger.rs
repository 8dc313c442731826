//! Which ranges of memory are in use, how, and by which calls.

use std::collections::BTreeMap;
use std::hash::Hasher;
use std::ops::Range;

use hawser_data::UserBuf;
use rustc_hash::FxHasher;
use serde::{Deserialize, Serialize};

use super::arguments::Data;

/// Of a datatype with gaps, only the pieces that hold this much data are entered.
const SCATTERED_BYTES: usize = 16 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) enum Use {
    Read,
    Write,
    AtomicRead,
    AtomicWrite,
}

impl Use {
    const ALL: [Self; 4] = [Self::Read, Self::Write, Self::AtomicRead, Self::AtomicWrite];

    fn clashes_with(self, other: Self) -> bool {
        let both = |kinds: [Self; 2]| kinds.contains(&self) && kinds.contains(&other);
        !both([Self::Read, Self::AtomicRead]) && !both([Self::AtomicRead, Self::AtomicWrite])
    }

    pub fn verb(self) -> &'static str {
        match self {
            Self::Read | Self::AtomicRead => "reads",
            Self::Write => "writes",
            Self::AtomicWrite => "updates",
        }
    }
}

/// The use, the logarithm of the length, the start and a serial number. Among ranges of about one length, those that
/// reach an address start just before it.
pub(super) type Entry = (Use, u32, usize, u64);

pub(super) struct Ledger<T> {
    entries: BTreeMap<Entry, (usize, T)>,
    /// For each use, a bit for each logarithm that an entry may have.
    lengths: [u64; 4],
    entered: u64,
}

impl<T> Default for Ledger<T> {
    fn default() -> Self {
        Self { entries: BTreeMap::new(), lengths: [0; 4], entered: 0 }
    }
}

impl<T> Ledger<T> {
    /// The entries that overlap `range`, and cannot be used at the same time.
    pub fn clashes(&self, usage: Use, range: Range<usize>) -> impl Iterator<Item = (Use, &T)> {
        let rivals = Use::ALL.into_iter().filter(move |other| other.clashes_with(usage));
        let kinds = rivals.flat_map(|other| {
            let some = |bits: u64| (bits != 0).then_some(bits);
            let left = std::iter::successors(some(self.lengths[other as usize]), move |bits| {
                some(bits & (bits - 1))
            });
            left.map(move |bits| (other, bits.trailing_zeros()))
        });
        kinds.flat_map(move |(other, log)| {
            let earliest = range.start.saturating_sub(usize::MAX >> (usize::BITS - 1 - log));
            let near = self.entries.range((other, log, earliest, 0)..(other, log, range.end, 0));
            near.filter(move |(_, (end, _))| *end > range.start).map(move |(_, (_, user))| (other, user))
        })
    }

    /// Who has made an entry for exactly this.
    pub fn user_of(&self, usage: Use, range: &Range<usize>) -> Option<&T> {
        let (log, start) = (range.len().ilog2(), range.start);
        let (_, (end, user)) =
            self.entries.range((usage, log, start, 0)..(usage, log, start + 1, 0)).next()?;
        (*end == range.end).then_some(user)
    }

    /// `range` is not empty.
    pub fn enter(&mut self, usage: Use, range: Range<usize>, user: T) -> Entry {
        self.entered += 1;
        let entry = (usage, range.len().ilog2(), range.start, self.entered);
        self.lengths[usage as usize] |= 1 << entry.1;
        self.entries.insert(entry, (range.end, user));
        entry
    }

    pub fn remove(&mut self, entries: &[Entry]) {
        entries.iter().for_each(|entry| _ = self.entries.remove(entry));
        if self.entries.is_empty() {
            self.lengths = [0; 4];
        }
    }
}

/// Where the data lies. None of the ranges is empty.
pub(super) fn ranges(data: &Data) -> Vec<Range<usize>> {
    let most = if data.datatype.dense_at().is_some() { usize::MAX } else { SCATTERED_BYTES };
    let mut ranges = Vec::<Range<usize>>::new();
    data.datatype.for_each_run(0, data.buffer.len().min(most), &mut |offset, len| {
        let start = data.address.addr().wrapping_add_signed(offset);
        match ranges.last_mut() {
            Some(last) if last.end == start => last.end = start.saturating_add(len),
            _ => ranges.push(start..start.saturating_add(len)),
        }
    });
    ranges.retain(|range| !range.is_empty());
    ranges
}

/// Of what the buffer holds now, unless that is on a GPU. A longer one counts only with its start.
pub(super) fn digest(buffer: &UserBuf) -> Option<u64> {
    const PIECE_BYTES: usize = 2048;
    const MAX_BYTES: usize = 16 << 20;
    let (mut hasher, mut piece) = (FxHasher::default(), [0; PIECE_BYTES]);
    buffer.gpu().is_none().then(|| {
        for offset in (0..buffer.len().min(MAX_BYTES)).step_by(PIECE_BYTES) {
            let piece = &mut piece[..PIECE_BYTES.min(buffer.len() - offset)];
            buffer.read_at(offset, piece);
            hasher.write(piece);
        }
        hasher.finish()
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_finds_what_a_search_through_every_entry_finds() {
        let mut rng = fastrand::Rng::with_seed(1);
        let (mut ledger, mut all) = (Ledger::default(), Vec::<(Entry, Range<usize>, u32)>::new());
        for number in 0..3000 {
            let (start, longest) = (rng.usize(..5000), 1 << rng.u32(..10));
            let (usage, range) = (Use::ALL[rng.usize(..4)], start..start + rng.usize(1..=longest));
            let mut found = Vec::from_iter(ledger.clashes(usage, range.clone()).map(|(_, &number)| number));
            found.sort_unstable();
            let overlapping = all.iter().filter(|(_, old, _)| old.start < range.end && range.start < old.end);
            let expected = overlapping.filter(|(entry, ..)| entry.0.clashes_with(usage)).map(|each| each.2);
            assert_eq!(found, Vec::from_iter(expected));
            all.push((ledger.enter(usage, range.clone(), number), range, number));
            if all.len() > 100 {
                ledger.remove(&[all.remove(rng.usize(..100)).0]);
            }
        }
    }
}
