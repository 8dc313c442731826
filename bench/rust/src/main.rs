//! Some of the cases of `cases.c` on the Rust API, for two ranks, with the same arguments, method and output.

use std::fs::File;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use hawser_mpi::op::Sum;
use hawser_mpi::{Comm, scope};
use rustix::mm::{MapFlags, ProtFlags, mmap};

const BATCH: Duration = Duration::from_millis(25);
const BOUNCES: u32 = 2000;
const NEAR: Duration = Duration::from_nanos(150);
const FACES: usize = 6;
const WINDOW: usize = 64;

struct Case<'a> {
    world: &'a Comm<'a>,
    pattern: &'a str,
    /// The doubles of one message.
    count: usize,
    out: Vec<f64>,
    into: Vec<f64>,
    stamp: f64,
}

impl Case<'_> {
    /// Returns the operations in the round.
    fn round(&mut self) -> Result<usize> {
        let (world, count, rank) = (self.world, self.count, self.world.rank());
        let (out, into, other) = (&mut self.out, &mut self.into, 1 - rank);
        match self.pattern {
            "latency" => {
                if rank == 0 {
                    world.send(&out[..count], other, 0)?;
                }
                world.receive(&mut into[..count], other, 0)?;
                if rank == 1 {
                    world.send(&out[..count], other, 0)?;
                }
                Ok(2)
            }
            "stream" if rank == 0 => {
                scope(|scope| {
                    out.chunks(count).try_for_each(|data| world.start_send(scope, data, other, 0).map(drop))
                })?;
                world.receive::<u8>(&mut [], other, 1)?;
                Ok(WINDOW)
            }
            "stream" => {
                scope(|scope| {
                    into.chunks_mut(count)
                        .try_for_each(|into| world.start_receive(scope, into, other, 0).map(drop))
                })?;
                world.send::<u8>(&[], other, 1)?;
                Ok(WINDOW)
            }
            "allreduce" => Ok(world.all_reduce(&out[..count], &mut into[..count], Sum).and(Ok(1))?),
            "halo" => {
                self.stamp += 1.0;
                let (out, into) = (&mut out[..FACES * count], &mut into[..FACES * count]);
                out.fill(self.stamp);
                scope(|scope| {
                    for (into, tag) in into.chunks_mut(count).zip(0..) {
                        world.start_receive(scope, into, other, tag)?;
                    }
                    out.chunks(count)
                        .zip(0..)
                        .try_for_each(|(data, tag)| world.start_send(scope, data, other, tag).map(drop))
                })?;
                ensure!(into.iter().step_by(8).all(|&value| value == self.stamp), "wrong data in a halo");
                Ok(1)
            }
            pattern => bail!("no such pattern: {pattern}"),
        }
    }

    /// Rank 0's seconds, and the operations.
    fn timed(&mut self, rounds: usize) -> Result<(f64, usize)> {
        self.world.barrier()?;
        let start = Instant::now();
        let operations = (0..rounds).map(|_| self.round()).sum::<Result<_>>()?;
        self.world.barrier()?;
        let mut seconds = [start.elapsed().as_secs_f64()];
        self.world.broadcast(&mut seconds, 0)?;
        Ok((seconds[0], operations))
    }
}

/// Bounces `line` between the two ranks.
fn distance(line: &AtomicU64, turn: &mut u64) -> &'static str {
    let mut bounce = |times| {
        for _ in 0..times {
            while line.load(Ordering::Acquire) != *turn {
                std::hint::black_box(());
            }
            line.store(*turn + 1, Ordering::Release);
            *turn += 2;
        }
    };
    bounce(10);
    let start = Instant::now();
    bounce(BOUNCES);
    if start.elapsed() < 2 * BOUNCES * NEAR { "near" } else { "far" }
}

fn main() -> Result<()> {
    let arguments = Vec::from_iter(std::env::args());
    let [_, page, batches, cases @ ..] = &arguments[..] else { bail!("usage: PAGE BATCHES [CASE...]") };
    let page = File::options().read(true).write(true).open(page)?;
    // SAFETY: the file has a word of zeroes, which both ranks use only as an atomic, and the mapping is never undone.
    let line = unsafe {
        AtomicU64::from_ptr(
            mmap(std::ptr::null_mut(), 8, ProtFlags::READ | ProtFlags::WRITE, MapFlags::SHARED, page, 0)?
                .cast(),
        )
    };
    hawser_mpi::run(|world| {
        ensure!(world.size() == 2, "it needs two ranks");
        let mut turn = world.rank() as u64;
        for name in cases {
            let (pattern, bytes) = name.split_once(':').context("a case is PATTERN:BYTES")?;
            let count = bytes.parse::<usize>()?.div_ceil(8).max(1);
            let (out, into) = (vec![1.0; WINDOW * count], vec![0.0; WINDOW * count]);
            let (mut case, mut rounds) = (Case { world, pattern, count, out, into, stamp: 1.0 }, 1);
            case.timed(1)?;
            let seconds = loop {
                match case.timed(rounds)?.0 {
                    seconds if seconds < BATCH.as_secs_f64() / 3.0 => rounds *= 2,
                    seconds => break seconds,
                }
            };
            rounds = 1 + (rounds as f64 * BATCH.as_secs_f64() / seconds) as usize;
            for _ in 0..batches.parse::<u32>()? {
                let (before, (seconds, operations)) = (distance(line, &mut turn), case.timed(rounds)?);
                if before == distance(line, &mut turn) && world.rank() == 0 {
                    println!("{name} {before} {:.4}", seconds / operations as f64 * 1e6);
                }
            }
            ensure!(world.rank() == 0 || case.into[count - 1] >= 1.0, "no data has come in {name}");
        }
        Ok(())
    })
}
