//! One read or write, and how a rank does it alone.
//!
//! A write touches exactly its own bytes. Nothing is ever read, changed and written back, so writes to
//! different bytes need no lock.

use std::ops::Range;
use std::sync::Arc;

use hawser_data::{Scratch, UserBuf};
use hawser_proto::Result;

use super::{Data, LocalFile, View};

/// Scattered data goes in pieces of this size, and a read that skips gaps covers at most as much.
const STAGE_BYTES: usize = 4 << 20;
/// The same where the file's runs are short, so that listing them takes bounded memory.
const RUNS_PER_STAGE: usize = 64 << 10;
/// Reading through a gap this short is cheaper than another system call.
const SHORT_GAP_BYTES: u64 = 16 << 10;

pub(super) struct Transfer {
    pub view: Arc<View>,
    pub writes: bool,
    pub atomic: bool,
    /// Its position in the view's stream.
    pub start: usize,
    /// The bytes as the file holds them.
    pub stored: UserBuf,
    /// If those are a converted copy: its memory, and the original.
    converted: Option<(Scratch, Data)>,
}

impl Transfer {
    /// It has yet to be placed.
    pub fn new(view: Arc<View>, writes: bool, atomic: bool, data: Data) -> Result<Self> {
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
        Ok(Self { view, writes, atomic, start: 0, stored, converted })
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

    /// Turns the bytes that moved in the file into those that did in memory.
    pub fn finish(&self, moved: usize) -> Result<usize> {
        match &self.converted {
            Some((_, data)) if self.writes => Ok(data.buffer.len()),
            Some((_, data)) => self.view.representation.convert(data, &self.stored.part(0, moved), false),
            None => Ok(moved),
        }
    }

    /// Returns the bytes that moved, which are fewer than all only for a read at the end of the file.
    pub fn run_alone(&self, file: &LocalFile) -> Result<usize> {
        if self.atomic && !self.stored.is_empty() {
            file.exclusively(self.view.hull(self.part()), self.writes, || self.run_in_stages(file))
        } else {
            self.run_in_stages(file)
        }
    }

    fn run_in_stages(&self, file: &LocalFile) -> Result<usize> {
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
                write_runs(file, &runs, &packed)?;
                continue;
            }
            let read = read_runs(file, &runs, &packed)?;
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

pub(super) fn length(run: &Range<u64>) -> usize {
    (run.end - run.start) as usize
}

fn write_runs(file: &LocalFile, runs: &[Range<u64>], packed: &UserBuf) -> Result<()> {
    file.check_limit(runs.iter().map(|run| run.end).max().unwrap_or(0))?;
    let mut done = 0;
    for run in runs {
        file.write_at(run.start, &packed.part(done, length(run)))?;
        done += length(run);
    }
    Ok(())
}

/// Runs that lie close together are read as one, and picked out.
fn read_runs(file: &LocalFile, mut runs: &[Range<u64>], packed: &UserBuf) -> Result<usize> {
    let mut done = 0;
    while let Some(first) = runs.first() {
        let follows = |pair: &&[Range<u64>]| {
            (pair[0].end..pair[0].end + SHORT_GAP_BYTES).contains(&pair[1].start)
                && pair[1].end - first.start <= STAGE_BYTES as u64
        };
        let close;
        (close, runs) = runs.split_at(1 + runs.windows(2).take_while(follows).count());
        let (mut read, wanted) = (0, close.iter().map(length).sum());
        if let [_, .., last] = close {
            let sieve = Scratch::new(length(&(first.start..last.end)))?;
            // SAFETY: used only in this block.
            let span = unsafe { sieve.lend(sieve.capacity()) };
            let filled = file.read_at(first.start, &span)?;
            for run in close {
                let at = ((run.start - first.start) as usize).min(filled);
                let bytes = length(run).min(filled - at);
                packed.part(done + read, bytes).copy_from(&span.part(at, bytes));
                read += bytes;
            }
        } else {
            read = file.read_at(first.start, &packed.part(done, wanted))?;
        }
        done += read;
        if read < wanted {
            break;
        }
    }
    Ok(done)
}
