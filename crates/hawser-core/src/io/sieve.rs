//! Reading and writing many short runs of a file with few system calls.
//!
//! Runs that lie close together form a *span*. A read takes the whole span and picks the runs out, which is called
//! data sieving. A write [maps](super::mapped) the span of a local file, and elsewhere writes run by run.
//!
//! A write that sieves reads the span, changes it and puts it back, which undoes what others write into the gaps
//! meanwhile. So only a hint turns that on. The span is then locked, as is every write that could fit in a gap.

use std::ops::Range;

use hawser_data::{Scratch, UserBuf, copy_bytes};
use hawser_proto::Result;

use super::LocalFile;

/// The most that a span covers. A longer one would not stay in the processor's cache.
const SPAN_BYTES: u64 = 1 << 20;
/// The same for a mapped span. The kernel's cost per page falls as it grows.
const MAPPED_SPAN_BYTES: u64 = 16 << 20;
/// Fewer runs are cheaper to write one by one.
const FEWEST_MAPPED_RUNS: usize = 8;
/// A run that is this many times as long as the longest gap is worth a call of its own.
const LONG_RUN_GAPS: u64 = 4;

pub(super) type Run = Range<u64>;

pub(super) fn length(run: &Run) -> usize {
    (run.end - run.start) as usize
}

/// Cuts `runs` where a gap is not shorter than `gap_bytes`, around long runs, and where a span is full.
fn groups(mut runs: &[Run], gap_bytes: u64, span_bytes: u64) -> impl Iterator<Item = &[Run]> + Clone {
    std::iter::from_fn(move || {
        let (first, is_short) = (runs.first()?, |run: &Run| run.end - run.start < LONG_RUN_GAPS * gap_bytes);
        let follows = |pair: &&[Run]| {
            (pair[0].end..pair[0].end + gap_bytes).contains(&pair[1].start)
                && is_short(&pair[1])
                && pair[1].end - first.start <= span_bytes
        };
        let others = if is_short(first) { runs.windows(2).take_while(follows).count() } else { 0 };
        runs.split_off(..1 + others)
    })
}

fn hull(runs: &[Run]) -> Run {
    let both = |hull: Run, run: Run| hull.start.min(run.start)..hull.end.max(run.end);
    runs.iter().cloned().reduce(both).unwrap_or_default()
}

/// Memory for one span at a time.
#[derive(Default)]
pub(super) struct Sieve(Option<Scratch>);

impl Sieve {
    /// Returns the span, which is valid until the next call, and how much of it the file has filled.
    fn load(&mut self, file: &LocalFile, span: &Run) -> Result<(UserBuf, usize)> {
        let memory = match self.0.take().filter(|memory| memory.capacity() >= length(span)) {
            Some(memory) => memory,
            None => Scratch::new(length(span).next_power_of_two())?,
        };
        // SAFETY: the memory is kept until the next call, and no caller keeps the buffer longer.
        let buffer = unsafe { self.0.insert(memory).lend(length(span)) };
        file.read_at(span.start, &buffer).map(|filled| (buffer, filled))
    }

    /// Fills `packed`, which is in one piece. Returns the bytes read, which are fewer only at the end of the file.
    pub fn read(&mut self, file: &LocalFile, runs: &[Run], packed: &UserBuf) -> Result<usize> {
        let mut done = 0;
        for group in groups(runs, file.read_gap_bytes(), SPAN_BYTES) {
            let expected = done + group.iter().map(length).sum::<usize>();
            if let [first, .., last] = group {
                let (span, filled) = self.load(file, &(first.start..last.end))?;
                for run in group {
                    let at = ((run.start - first.start) as usize).min(filled);
                    let bytes = length(run).min(filled - at);
                    copy(&span, at, packed, done, bytes);
                    done += bytes;
                }
            } else {
                done += file.read_at(group[0].start, &packed.part(done, expected - done))?;
            }
            if done < expected {
                break;
            }
        }
        Ok(done)
    }

    /// `source` is contiguous. `place` is called once for each run, in order, and gives the run's offset in `source`.
    /// With `is_locked`, the caller has the runs' range to itself already.
    pub fn write(
        &mut self,
        file: &LocalFile,
        runs: &[Run],
        is_locked: bool,
        source: &UserBuf,
        mut place: impl FnMut(&Run) -> usize,
    ) -> Result<()> {
        let (range, gap_bytes) = (hull(runs), file.write_gap_bytes);
        file.check_limit(range.end)?;
        let sieves = gap_bytes > 0
            && file.is_readable()
            && groups(runs, gap_bytes, SPAN_BYTES).any(|group| group.len() > 1);
        let needs_lock = !is_locked
            && file.short_write_bytes > 0
            && (sieves || runs.iter().any(|run| run.end - run.start < file.short_write_bytes));
        // Writes that only keep sieves out can share the lock.
        let try_lock = || file.lock_if_possible(range.clone(), sieves || !file.is_readable());
        let lock = needs_lock.then(try_lock).transpose()?;
        if let Some(None) = lock {
            let places = Vec::from_iter(runs.iter().map(place));
            let write = || file.write_runs(runs, &places, source);
            // If the program has given up its lock meanwhile, another rank's sieve may have undone these writes.
            return write().and_then(|()| try_lock()?.map_or(Ok(()), |_lock| write()));
        }
        if !sieves {
            return write_runs_only(file, runs, source, place);
        }
        for group in groups(runs, gap_bytes, SPAN_BYTES) {
            let [first, .., last] = group else {
                file.write_at(group[0].start, &source.part(place(&group[0]), length(&group[0])))?;
                continue;
            };
            let (span, filled) = self.load(file, &(first.start..last.end))?;
            let start = span.contiguous().expect("a span is in one piece");
            // SAFETY: it is the rest of the span, which lies beyond the end of the file.
            unsafe { start.add(filled).write_bytes(0, span.len() - filled) };
            group.iter().for_each(|run| {
                copy(source, place(run), &span, (run.start - first.start) as usize, length(run))
            });
            file.write_at(first.start, &span)?;
        }
        Ok(())
    }
}

/// Leaves the gaps alone.
fn write_runs_only(
    file: &LocalFile,
    runs: &[Run],
    source: &UserBuf,
    mut place: impl FnMut(&Run) -> usize,
) -> Result<()> {
    if file.map_gap_bytes == 0 {
        return file.write_runs(runs, &Vec::from_iter(runs.iter().map(place)), source);
    }
    for group in groups(runs, file.map_gap_bytes, MAPPED_SPAN_BYTES) {
        let (span, places) = (hull(group), Vec::from_iter(group.iter().map(&mut place)));
        let runs = group
            .iter()
            .zip(&places)
            .map(|(run, &place)| ((run.start - span.start) as usize, place, length(run)));
        let mapped = (group.len() >= FEWEST_MAPPED_RUNS).then(|| file.map(&span)).flatten();
        if !mapped.is_some_and(|mapped| mapped.store(source, runs)) {
            let mut runs = group.iter().zip(places);
            runs.try_for_each(|(run, place)| file.write_at(run.start, &source.part(place, length(run))))?;
        }
    }
    Ok(())
}

/// Copies between two distinct contiguous buffers.
#[inline(always)]
fn copy(from: &UserBuf, start: usize, to: &UserBuf, place: usize, bytes: usize) {
    let (Some(source), Some(target)) = (from.contiguous(), to.contiguous()) else {
        unreachable!("both are packed")
    };
    assert!(start + bytes <= from.len() && place + bytes <= to.len(), "a run leaves its buffer");
    // SAFETY: both ranges lie within buffers that were vouched for, and one of those is a span's own memory.
    unsafe { copy_bytes(source.add(start), target.add(place), bytes) };
}
