//! Collective reads and writes, with two-phase aggregation where the ranks' pieces are small and interleaved.
//!
//! The file is cut into blocks of whole stripes. In each round every aggregator takes one of the next blocks that
//! anyone needs, trades its bytes with the ranks, and reads or writes them in long runs. Each round starts
//! with an agreement, so a failure anywhere ends the call everywhere.

use std::ops::Range;

use hawser_data::{Constructor, Datatype, Primitive, Scratch, UserBuf};
use hawser_proto::{Result, error};

use super::sieve::{Sieve, length};
use super::transfer::Transfer;
use super::{Hints, LocalFile};
use crate::runtime::{Driver, lend};
use crate::{Collective, CommId, Mode, Pattern, Source};

/// Runs this long are efficient without aggregation.
const LONG_RUN_BYTES: i64 = 256 << 10;
/// Aggregation does not pay if the accesses cover less than 1/`SPARSE` of their span.
const SPARSE: i64 = 16;
const SMALLEST_BLOCK_BYTES: u64 = 64 << 10;

/// One rank's state for a two-phase collective access.
pub(super) struct Team<'a, Thread> {
    pub thread: Thread,
    pub comm: CommId,
    pub rank: usize,
    pub size: usize,
    pub file: &'a LocalFile,
    /// The first rank of each host.
    pub leaders: &'a [usize],
    pub hints: Hints,
    pub aggregators: usize,
    /// Blocks are multiples of it, so that no two aggregators share a stripe.
    pub alignment: u64,
}

/// A start within a block, and a length.
type BlockRun = [u32; 2];

/// What one rank and one aggregator trade in a round.
struct Share {
    with: usize,
    runs: Vec<BlockRun>,
    data: UserBuf,
}

impl<Thread: Driver> Team<'_, Thread> {
    /// Returns the bytes that moved. A rank that cannot take part passes the reason.
    pub fn run(&mut self, transfer: Result<&Transfer>) -> Result<usize> {
        let mut facts = [i64::MIN; 9];
        facts[..3].copy_from_slice(&[
            transfer.is_err().into(),
            self.hints.block_bytes as i64,
            self.aggregators as i64,
        ]);
        let wish =
            transfer.as_ref().ok().and_then(|transfer| self.hints.aggregates[usize::from(transfer.writes)]);
        if let Ok(transfer) = &transfer
            && !transfer.stored.is_empty()
        {
            let (hull, bytes) = (transfer.view.hull(transfer.part()), transfer.stored.len());
            let alone = !transfer.view.ascends || wish == Some(false);
            let (low, high, run) =
                (hull.start as i64, hull.end as i64, transfer.view.mean_run.min(bytes) as i64);
            let veto = if alone { 1 } else { -i64::from(wish == Some(true)) };
            facts[3..].copy_from_slice(&[veto, -low, high, high - low, bytes as i64, -run]);
        }
        let [failed, block, aggregators, veto, low, high, widest, most, run] =
            self.thread.greatest(self.comm, facts)?;
        if failed == 1 {
            return Err(self.thread.share_failure(self.comm, transfer.err()));
        }
        if veto == i64::MIN {
            return Ok(0);
        }
        let (transfer, span, ranks) = (transfer?, high + low, self.size as i64);
        let long_run = LONG_RUN_BYTES.max(self.alignment as i64);
        let interleaved = widest.saturating_mul(ranks) / 3 >= span / 2 || widest < long_run;
        let pays = ranks > 1 && -run < long_run && interleaved && most.saturating_mul(ranks) >= span / SPARSE;
        if veto == 1 || veto == 0 && !pays {
            return self.thread.agree(self.comm, transfer.run_alone(self.file));
        }
        // A short span is still shared among all aggregators.
        let block = (span as u64 / aggregators as u64)
            .next_power_of_two()
            .max(SMALLEST_BLOCK_BYTES)
            .min(block as u64);
        self.aggregate(transfer, (block / self.alignment).max(1) * self.alignment, aggregators as usize)
    }

    fn aggregate(&mut self, transfer: &Transfer, block: u64, aggregators: usize) -> Result<usize> {
        let (view, mut rest) = (&transfer.view, transfer.part());
        let (leaders, size) = (self.leaders, self.size);
        let aggregator = |index: usize| match aggregators <= leaders.len() {
            true => leaders[index * leaders.len() / aggregators],
            false => index * size / aggregators,
        };
        let own_index = (0..aggregators).find(|&index| aggregator(index) == self.rank);
        let (memory, mut outcome) = match own_index.map(|_| Scratch::new(block as usize)).transpose() {
            Ok(memory) => (memory, Ok(())),
            Err(failure) => (None, Err(failure)),
        };
        if !transfer.writes {
            let measured = if self.rank == 0 { self.file.size() } else { Ok(0) };
            let [end] = self.thread.greatest(self.comm, [*measured.as_ref().unwrap_or(&0) as i64])?;
            (rest.end, outcome) = (view.cut(rest.clone(), end as u64), outcome.and(measured.map(drop)));
        }
        let moved = rest.len();
        loop {
            let next = if rest.is_empty() { i64::MIN } else { -((view.locate(rest.start) / block) as i64) };
            let first = match self.thread.greatest(self.comm, [outcome.is_err().into(), next])? {
                [1, _] => return Err(self.thread.share_failure(self.comm, outcome.err())),
                [_, i64::MIN] => return Ok(moved),
                [_, next] => -next as u64,
            };
            // A block always goes to the same aggregator, which suits the locks of a striped file system.
            let mut mine = Vec::new();
            while !rest.is_empty()
                && let number = view.locate(rest.start) / block
                && number < first + aggregators as u64
            {
                let part = rest.start..view.cut(rest.clone(), (number + 1) * block);
                let within = |run: Range<u64>| [(run.start - number * block) as u32, length(&run) as u32];
                mine.push(Share {
                    with: aggregator(number as usize % aggregators),
                    runs: view.runs(part.clone()).into_iter().map(within).collect(),
                    data: transfer.stored.part(part.start - transfer.start, part.len()),
                });
                rest.start = part.end;
            }
            let own_number =
                (first..).find(|number| *number as usize % aggregators == own_index.unwrap_or(0));
            // SAFETY: the round ends before the memory does.
            let buffer =
                memory.as_ref().map_or(UserBuf::EMPTY, |memory| unsafe { memory.lend(block as usize) });
            let offset = own_number.expect("the numbers go on").saturating_mul(block);
            outcome = self.round(transfer.writes, mine, offset, &buffer)?;
        }
    }

    /// `buffer` stands for this rank's block, at `offset` in the file. The inner result is the file's.
    fn round(
        &mut self,
        writes: bool,
        mut mine: Vec<Share>,
        offset: u64,
        buffer: &UserBuf,
    ) -> Result<Result<()>> {
        let mut counts = vec![0u32; self.size];
        mine.iter().for_each(|share| counts[share.with] = share.runs.len() as u32);
        // SAFETY: the call blocks.
        let receive = unsafe { lend(&mut counts) };
        self.thread.run(self.comm, Collective::Alltoall { send: None, receive })?;
        let share = |(with, &count)| Share { with, runs: vec![[0; 2]; count as usize], data: UserBuf::EMPTY };
        let mut theirs =
            Vec::from_iter(counts.iter().enumerate().filter(|(_, count)| **count > 0).map(share));
        let lists = |shares: &mut [Share]| {
            // SAFETY: the trade blocks.
            Vec::from_iter(shares.iter_mut().map(|share| (share.with, unsafe { lend(&mut share.runs) })))
        };
        self.trade(lists(&mut mine), lists(&mut theirs))?;
        for share in &mut theirs {
            share.data = selection(buffer, &share.runs)?;
        }
        let covered = union(&theirs);
        let data =
            |shares: Vec<Share>| Vec::from_iter(shares.into_iter().map(|share| (share.with, share.data)));
        if writes {
            self.trade(data(mine), data(theirs))?;
            let runs =
                Vec::from_iter(covered.iter().map(|run| offset + run.start as u64..offset + run.end as u64));
            return Ok(
                Sieve::default().write(self.file, &runs, false, buffer, |run| (run.start - offset) as usize)
            );
        }
        let outcome = covered.first().zip(covered.last()).map_or(Ok(()), |(first, last)| {
            let span = buffer.part(first.start, last.end - first.start);
            match self.file.read_at(offset + first.start as u64, &span)? {
                read if read < span.len() => {
                    Err(error!(Io, "{:?} shrank while it was being read", self.file.path()))
                }
                _ => Ok(()),
            }
        });
        self.trade(data(theirs), data(mine)).and(Ok(outcome))
    }

    fn trade(&mut self, sends: Vec<(usize, UserBuf)>, receives: Vec<(usize, UserBuf)>) -> Result<()> {
        let comm = self.comm;
        self.thread.drive(|engine| {
            let mut requests = Vec::new();
            for (from, into) in receives {
                requests.push(engine.p2p().start_receive(
                    Pattern { comm, source: Source::Rank(from as i32), tag: Some(0) },
                    into,
                )?);
            }
            for (to, data) in sends {
                requests.push(engine.p2p().start_send(comm, Some(to as i32), 0, data, Mode::Standard)?);
            }
            Ok(requests)
        })
    }
}

/// The runs of a block, as one buffer.
fn selection(block: &UserBuf, runs: &[BlockRun]) -> Result<UserBuf> {
    let (displacements, lengths) =
        runs.iter().map(|&[start, bytes]| (start as isize, bytes as usize)).unzip();
    let datatype =
        Datatype::new(Constructor::Hindexed { lengths, displacements, inner: Primitive::Byte.into() })?;
    assert!(
        (datatype.true_lower_bound() + datatype.true_extent()) as usize <= block.len(),
        "a run leaves its block"
    );
    // SAFETY: it lies within a buffer that was vouched for.
    unsafe { UserBuf::new(block.contiguous().expect("a block is in one piece"), 1, &datatype) }
}

/// The bytes of a block that any rank has named, in order.
fn union(shares: &[Share]) -> Vec<Range<usize>> {
    let mut runs = Vec::from_iter(shares.iter().flat_map(|share| &share.runs).copied());
    runs.sort_by_key(|[start, _]| *start);
    let mut covered: Vec<Range<usize>> = Vec::new();
    for [start, bytes] in runs.into_iter().map(|run| run.map(|value| value as usize)) {
        match covered.last_mut() {
            Some(last) if start <= last.end => last.end = last.end.max(start + bytes),
            _ => covered.push(start..start + bytes),
        }
    }
    covered
}
