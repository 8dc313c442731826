//! Views: which bytes of a file a rank sees, and in what representation.
//!
//! The visible bytes, in order, are the view's *stream*. Positions count bytes of that stream.

use std::ops::Range;

use hawser_data::{Datatype, Primitive};
use hawser_proto::{Result, error};

use super::Representation;

pub struct View {
    pub displacement: u64,
    pub etype: Datatype,
    pub filetype: Datatype,
    pub representation: Representation,
    /// The bytes of an etype, and the filetype, as the file holds them.
    unit: usize,
    tile: Datatype,
    /// Each byte of the stream lies after the one before it.
    pub(super) ascends: bool,
    /// The mean length of the pieces that it has in the file.
    pub(super) mean_run: usize,
}

impl Default for View {
    fn default() -> Self {
        let byte = Datatype::from(Primitive::Byte);
        Self::new(0, byte.clone(), byte, Representation::Native, true).expect("plain bytes are a valid view")
    }
}

/// Checks the rules of MPI 5.0, section 14.3. Returns how many pieces the type has, and whether any overlap.
fn survey(datatype: &Datatype, name: &str, writable: bool) -> Result<(usize, bool)> {
    let (mut runs, mut last, mut overlaps, mut mistake) = (0, 0..0, false, None);
    datatype.for_each_run(0, datatype.size(), &mut |start, bytes| {
        if start < last.start {
            mistake.get_or_insert(if start < 0 { "are negative" } else { "decrease" });
        }
        overlaps |= start < last.end;
        runs += usize::from(runs == 0 || start != last.end);
        last = start..last.end.max(start + bytes as isize);
    });
    match mistake
        .or((overlaps && writable).then_some("overlap, which a file open for writing does not allow"))
    {
        Some(mistake) => Err(error!(Io, "the {name} has displacements that {mistake}")),
        None => Ok((runs, overlaps)),
    }
}

impl View {
    pub fn new(
        displacement: u64,
        etype: Datatype,
        filetype: Datatype,
        representation: Representation,
        writable: bool,
    ) -> Result<Self> {
        let (stored_etype, tile) = (representation.stored(&etype)?, representation.stored(&filetype)?);
        survey(&stored_etype, "etype", writable)?;
        let ((runs, overlaps), unit) = (survey(&tile, "filetype", writable)?, stored_etype.size());
        if unit == 0 || tile.size() % unit != 0 {
            return Err(error!(Type, "a filetype of {} bytes is not made of etypes of {unit}", tile.size()));
        }
        let ascends = !overlaps && tile.extent() >= tile.true_extent();
        let mean_run = if tile.dense_at().is_some() { usize::MAX } else { tile.size() / runs.max(1) };
        Ok(Self { displacement, etype, filetype, representation, unit, tile, ascends, mean_run })
    }

    /// The position of etype number `offset`.
    pub fn position_of(&self, offset: i64) -> Result<usize> {
        let position = usize::try_from(offset).map_err(|_| error!(Arg, "offset {offset} is negative"))?;
        let position = position.checked_mul(self.unit).filter(|&position| position <= isize::MAX as usize);
        position.ok_or_else(|| error!(Arg, "offset {offset} lies beyond the largest file"))
    }

    /// The first etype that starts at or after `position`.
    pub fn offset_at(&self, position: usize) -> i64 {
        position.div_ceil(self.unit) as i64
    }

    pub(super) fn is_empty(&self) -> bool {
        self.tile.size() == 0
    }

    /// Fails unless a file can have all of the stream up to `end`. The methods below rely on it.
    pub(super) fn check_reach(&self, end: usize) -> Result<()> {
        let tile = &self.tile;
        if end > 0 && self.is_empty() {
            return Err(error!(Type, "the view's filetype holds no data"));
        }
        let later_tiles = end.saturating_sub(1) / tile.size().max(1);
        if later_tiles > 0 && tile.extent() <= 0 {
            return Err(error!(
                Type,
                "the view's filetype cannot repeat, with an extent of {}",
                tile.extent()
            ));
        }
        let last = later_tiles as i128 * tile.extent() as i128
            + (tile.true_lower_bound() + tile.true_extent()) as i128;
        if end > isize::MAX as usize || self.displacement as i128 + last > i64::MAX.into() {
            return Err(error!(Arg, "the access lies beyond the largest file"));
        }
        Ok(())
    }

    /// Where the byte at `position` lies in the file.
    pub fn byte_offset(&self, position: usize) -> Result<u64> {
        if self.is_empty() {
            return Ok(self.displacement);
        }
        self.check_reach(position + 1).map(|()| self.locate(position))
    }

    pub(super) fn locate(&self, position: usize) -> u64 {
        let mut found = 0;
        self.tile.for_each_run(position, 1, &mut |start, _| found = start);
        self.displacement + found as u64
    }

    /// The file ranges that hold a part of the stream. Adjacent ranges are merged.
    pub(super) fn runs(&self, part: Range<usize>) -> Vec<Range<u64>> {
        let mut runs: Vec<Range<u64>> = Vec::new();
        self.tile.for_each_run(part.start, part.len(), &mut |start, bytes| {
            let start = self.displacement + start as u64;
            match runs.last_mut() {
                Some(last) if last.end == start => last.end += bytes as u64,
                _ => runs.push(start..start + bytes as u64),
            }
        });
        runs
    }

    /// A range of the file that holds a part of the stream, which is not empty.
    pub(super) fn hull(&self, part: Range<usize>) -> Range<u64> {
        if self.ascends { self.locate(part.start)..self.locate(part.end - 1) + 1 } else { 0..i64::MAX as u64 }
    }

    /// The first position in `part` that lies at or beyond the file's byte `limit`, or else the end of `part`.
    pub(super) fn cut(&self, mut part: Range<usize>, limit: u64) -> usize {
        while !part.is_empty() {
            let middle = part.start + part.len() / 2;
            if self.locate(middle) < limit { part.start = middle + 1 } else { part.end = middle }
        }
        part.start
    }

    /// The position at which a file of this size ends.
    pub(super) fn end(&self, size: u64) -> usize {
        let visible = size.saturating_sub(self.displacement) as usize;
        let tiles = if self.tile.extent() > 0 { visible.div_ceil(self.tile.extent() as usize) } else { 1 };
        self.cut(0..tiles.saturating_mul(self.tile.size()), size)
    }
}
