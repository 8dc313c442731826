//! One read or write, and how a rank does it alone.

use std::ops::Range;
use std::sync::Arc;

use hawser_data::{Scratch, UserBuf};
use hawser_proto::Result;

use super::sieve::{Run, Sieve, length};
use super::{Data, LocalFile, View};

/// Scattered data goes in pieces of this size.
const STAGE_BYTES: usize = 4 << 20;
/// A piece has at most about this many runs, so that their list takes bounded memory.
const RUNS_PER_STAGE: usize = 64 << 10;

pub(super) struct Transfer {
    pub view: Arc<View>,
    pub writes: bool,
    /// For atomic mode.
    pub locks_range: bool,
    /// Its position in the view's stream.
    pub start: usize,
    /// The bytes as the file holds them.
    pub stored: UserBuf,
    /// If those are a converted copy: its memory, and the original.
    converted: Option<(Scratch, Data)>,
}

impl Transfer {
    /// The transfer has no position until [`Self::placed`] gives it one.
    pub fn new(view: Arc<View>, writes: bool, locks_range: bool, data: Data) -> Result<Self> {
        let representation = &view.representation;
        let (stored, converted) = if view.is_empty() && !writes {
            (UserBuf::EMPTY, None)
        } else if representation.converts() {
            let bytes = representation.stored(&data.datatype)?.size().saturating_mul(data.count);
            let memory = Scratch::new(bytes)?;
            // SAFETY: the transfer keeps the memory.
            let stored = unsafe { memory.lend(bytes) };
            if writes {
                representation.convert(&data, &stored, true)?;
            }
            (stored, Some((memory, data)))
        } else {
            (data.buffer, None)
        };
        Ok(Self { view, writes, locks_range, start: 0, stored, converted })
    }

    pub fn placed(self, start: usize) -> Result<Self> {
        if !self.stored.is_empty() {
            self.view.check_reach(start.saturating_add(self.stored.len()))?;
        }
        Ok(Self { start, ..self })
    }

    pub fn part(&self) -> Range<usize> {
        self.start..self.start + self.stored.len()
    }

    /// Converts what was read, if need be, and turns the count of file bytes into one of memory bytes.
    pub fn finish(&self, moved: usize) -> Result<usize> {
        match &self.converted {
            Some((_, data)) if self.writes => Ok(data.buffer.len()),
            Some((_, data)) => self.view.representation.convert(data, &self.stored.part(0, moved), false),
            None => Ok(moved),
        }
    }

    /// Returns the bytes that moved, which are fewer than all only for a read at the end of the file.
    pub fn run_alone(&self, file: &LocalFile) -> Result<usize> {
        let needs_lock = self.locks_range && !self.stored.is_empty();
        let lock = needs_lock.then(|| file.lock_for_atomic_access(self.view.hull(self.part()), self.writes));
        let (_lock, mut sieve) = (lock.transpose()?, Sieve::default());
        let (total, scattered) = (self.stored.len(), self.stored.contiguous().is_none());
        let step = self.view.mean_run.saturating_mul(RUNS_PER_STAGE).max(1);
        let step = if scattered { step.min(STAGE_BYTES) } else { step };
        let stage = scattered.then(|| Scratch::new(step.min(total))).transpose()?;
        for done in (0..total).step_by(step) {
            let piece = self.stored.part(done, step.min(total - done));
            // SAFETY: the stage outlives the loop.
            let packed = stage.as_ref().map_or(piece.clone(), |stage| unsafe { stage.lend(piece.len()) });
            let runs = self.view.runs(self.start + done..self.start + done + piece.len());
            if self.writes {
                if scattered {
                    packed.copy_from(&piece);
                }
                let mut next = 0;
                let place = |run: &Run| {
                    next += length(run);
                    next - length(run)
                };
                sieve.write(file, &runs, self.locks_range, &packed, place)?;
                continue;
            }
            let read = sieve.read(file, &runs, &packed)?;
            if scattered {
                piece.copy_from(&packed.part(0, read));
            }
            if read < piece.len() {
                return Ok(done + read);
            }
        }
        Ok(total)
    }
}
