//! How to copy long data within a host.
//!
//! There are two choices, and either side of each can win by a factor of two, depending on the processor, the
//! hypervisor and the program. So each is made by [`Timings`], which tries the loser now and then.
//!
//! - **Read or pipelined.** The kernel copies once, and finds in the cache whatever the sender has not rewritten, but
//!   pins every page. The ring takes two copies. Memory that the other rank can map needs neither, and is not timed.
//! - **Into the ring through the cache or past it.** Between cores that share a cache, ordinary stores win. Between
//!   dies or sockets each line must first be taken back from the reader, and non-temporal stores win.

use std::ops::RangeInclusive;
use std::time::Duration;

use hawser_data::UserBuf;
use rustc_hash::FxHashMap;

use crate::transport::Clock;

/// Shorter payloads are bound by latency, and too short to time.
const MIN_TIMED_BYTES: usize = 4096;
/// Below this a system call costs too much. Above it, a chunk of a copy that both ends share would exceed a slice.
const READ_BYTES: RangeInclusive<usize> = 16 << 10..=1000 << 20;
/// Below this, the sender's help saves less than asking for it costs.
const MIN_HELPED_BYTES: usize = 32 << 10;
/// Above this, finding out whether the sender is there costs under 2 % of the transfer.
const CHECKS_SENDER_ABOVE_BYTES: usize = 64 << 10;
/// What the ring costs a core in an exchange, in copies into it. The copy out waits for the other core's lines.
const FILLS_PER_EXCHANGE: f32 = 3.0;

/// How a choice between a usual way and an alternative is kept up to date.
struct Schedule {
    /// It is prime, so that the trials fall on every part of a repeating pattern in turn.
    cycle: u32,
    /// The turns of a cycle that go the losing way.
    trials: RangeInclusive<u32>,
    /// The alternative must be this many times cheaper.
    margin: f32,
    /// Interruptions only ever add time, so a cost falls at once but rises by this factor at most.
    max_rise: f32,
}

/// A transfer with nothing else going on, timed from the match to the last byte. Two trials warm the caches for a third.
/// A read also takes the lines of the sender's buffer, which it pays for at its next write, hence the margin.
const ALONE: Schedule = Schedule { cycle: 251, trials: 5..=7, margin: 1.2, max_rise: 1.0625 };
/// A transfer while this rank sends too. The whole would include the peer's choices, so only our own copies are timed.
const EXCHANGE: Schedule = Schedule { cycle: 31, trials: 0..=0, margin: 1.0, max_rise: 1.25 };
/// Stores past the cache also make the reader fetch from memory, hence the margin.
const FILL: Schedule = Schedule { cycle: 127, trials: 63..=63, margin: 2.0, max_rise: 1.25 };

#[derive(Clone, Copy, Default)]
struct Timings {
    turn: u32,
    /// Nanoseconds a byte, the usual way and the alternative.
    costs: [Option<f32>; 2],
    /// The way of the last lone transfer.
    was_alternative: bool,
}

impl Timings {
    fn prefers_alternative(&self, schedule: &Schedule) -> bool {
        matches!(self.costs, [Some(usual), Some(alternative)] if schedule.margin * alternative < usual)
    }

    /// Whether the next turn goes the alternative way.
    fn next(&mut self, schedule: &Schedule) -> bool {
        self.turn = (self.turn + 1) % schedule.cycle;
        self.current(schedule)
    }

    fn current(&self, schedule: &Schedule) -> bool {
        self.prefers_alternative(schedule) != schedule.trials.contains(&self.turn)
    }

    fn learn(&mut self, schedule: &Schedule, is_alternative: bool, bytes: usize, time: Duration) {
        let (known, cost) =
            (&mut self.costs[usize::from(is_alternative)], time.as_nanos().max(1) as f32 / bytes as f32);
        *known = Some(known.map_or(cost, |known| cost.min(known * schedule.max_rise)));
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Method {
    Pipelined,
    /// By the receiver, perhaps with help.
    Read,
    /// By the sender alone.
    Written,
}

/// A pull that is about to start.
#[derive(Clone, Copy)]
pub(super) struct Transfer {
    pub from: usize,
    pub bytes: usize,
    /// The kernel could copy it: both buffers are in one piece of host memory, and nothing is reduced on the way.
    pub is_readable: bool,
    pub is_source_mapped: bool,
    /// The sender can map the receiver's buffer, and may write to it.
    pub is_target_mapped: bool,
    /// No other transfer is open with that rank.
    pub is_alone: bool,
    /// This rank has data of its own on offer.
    pub is_exchange: bool,
}

/// A transfer that is being timed.
pub(super) struct Trial {
    from: usize,
    bytes: usize,
    began: Duration,
}

#[derive(Clone, Copy, Default)]
struct PeerTimings {
    fill: Timings,
    exchange: Timings,
    is_unreadable: bool,
    is_unable_to_write: bool,
}

pub(super) struct CopyPolicy {
    peers: Box<[PeerTimings]>,
    /// By rank and by the magnitude of the length.
    alone: FxHashMap<(usize, u32), Timings>,
    /// The rank whose ring was filled last, and so whose timings know what a copy costs just now.
    last_filled: usize,
    is_oversubscribed: bool,
}

impl CopyPolicy {
    pub fn new(ranks: usize, is_oversubscribed: bool) -> Self {
        let peers = vec![PeerTimings::default(); ranks].into();
        Self { peers, alone: FxHashMap::default(), last_filled: 0, is_oversubscribed }
    }

    /// Hand a trial to [`Self::finish`] when its transfer ends.
    pub fn choose(
        &mut self,
        Transfer { from, bytes, is_readable, is_source_mapped, is_target_mapped, is_alone, is_exchange }: Transfer,
        is_sender_polling: impl FnOnce() -> bool,
        clock: &Clock,
    ) -> (Method, Option<Trial>) {
        let PeerTimings { is_unreadable, is_unable_to_write, .. } = self.peers[from];
        let is_readable = is_readable && READ_BYTES.contains(&bytes) && !is_unreadable;
        // Any other way needs the sender's core.
        if is_source_mapped || is_readable && self.is_oversubscribed {
            return (Method::Read, None);
        }
        if is_target_mapped && !is_unable_to_write && (is_exchange || !is_readable) {
            return (Method::Written, None);
        }
        if !is_readable {
            return (Method::Pipelined, None);
        }
        let trial = (is_alone && !is_exchange).then(|| Trial { from, bytes, began: clock() });
        let is_cheaper = match trial {
            Some(_) => self.alone(from, bytes).next(&ALONE),
            None if is_exchange => self.next_in_exchange(from),
            // The rest of a stream follows its first, and so leaves the time of that alone.
            None => self.alone(from, bytes).current(&ALONE),
        };
        let reads = is_cheaper || is_alone && bytes > CHECKS_SENDER_ABOVE_BYTES && !is_sender_polling();
        (if reads { Method::Read } else { Method::Pipelined }, trial)
    }

    /// Whether the sender of a transfer that is read should write part of it. In an exchange it has its own to read.
    pub fn wants_help(&self, Transfer { from, bytes, is_exchange, .. }: Transfer) -> bool {
        (MIN_HELPED_BYTES..=*READ_BYTES.end()).contains(&bytes)
            && !(is_exchange || self.is_oversubscribed || self.peers[from].is_unable_to_write)
    }

    fn alone(&mut self, from: usize, bytes: usize) -> &mut Timings {
        self.alone.entry((from, (bytes - 1).ilog2())).or_default()
    }

    fn next_in_exchange(&mut self, from: usize) -> bool {
        let fill = self.peers[self.last_filled].fill;
        let exchange = &mut self.peers[from].exchange;
        exchange.costs[0] =
            fill.costs[usize::from(fill.prefers_alternative(&FILL))].map(|cost| FILLS_PER_EXCHANGE * cost);
        let reads = exchange.next(&EXCHANGE) || exchange.costs[0].is_some() && exchange.costs[1].is_none();
        if !reads && exchange.turn <= 1 {
            // The next fill is timed.
            self.peers[self.last_filled].fill.turn = FILL.cycle - 1;
        }
        reads
    }

    pub fn finish(&mut self, Trial { from, bytes, began }: Trial, method: Method, clock: &Clock) {
        let (timings, reads) = (self.alone(from, bytes), method == Method::Read);
        // After a change of way the caches are cold, which must not send the choice straight back.
        let is_warm = std::mem::replace(&mut timings.was_alternative, reads) == reads;
        let schedule = if is_warm { ALONE } else { Schedule { max_rise: 1.0, ..ALONE } };
        let (time, preferred) = (clock() - began, timings.prefers_alternative(&ALONE));
        timings.learn(&schedule, reads, bytes, time);
        if timings.prefers_alternative(&ALONE) != preferred {
            // Left where it has just lost, its cost would win again after one slow transfer of the other way.
            timings.learn(&Schedule { max_rise: f32::INFINITY, ..ALONE }, reads, bytes, time);
        }
    }

    pub fn note_read(&mut self, from: usize, bytes: usize, time: Duration) {
        self.peers[from].exchange.learn(&EXCHANGE, true, bytes, time);
    }

    pub fn rule_out_writing(&mut self, from: usize) {
        self.peers[from].is_unable_to_write = true;
    }

    pub fn rule_out_reading(&mut self, from: usize) {
        self.peers[from].is_unreadable = true;
    }

    /// Copies `data` to `into`, which is a frame's payload for rank `to`.
    #[inline(always)]
    pub fn fill(&mut self, to: usize, data: &UserBuf, into: &mut [u8], clock: &Clock) {
        if into.len() < MIN_TIMED_BYTES {
            data.read_at(0, into)
        } else {
            self.fill_timed(to, data.clone(), into, clock)
        }
    }

    /// `into` starts a cache line.
    #[inline(never)]
    fn fill_timed(&mut self, to: usize, data: UserBuf, into: &mut [u8], clock: &Clock) {
        // The driver's time would say nothing about the cache.
        if data.gpu().is_some() {
            return data.read_at(0, into);
        }
        self.last_filled = to;
        let fill = &mut self.peers[to].fill;
        let bypasses = fill.next(&FILL);
        let began = (fill.turn == 0 || FILL.trials.contains(&fill.turn)).then(clock);
        if bypasses {
            data.read_past_cache(0, into)
        } else {
            data.read_at(0, into)
        }
        if let Some(began) = began {
            fill.learn(&FILL, bypasses, into.len(), clock() - began);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;
    use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

    use super::*;

    const BYTES: usize = 50_000;
    const LONE: Transfer = Transfer {
        from: 1,
        bytes: BYTES,
        is_readable: true,
        is_source_mapped: false,
        is_target_mapped: false,
        is_alone: true,
        is_exchange: false,
    };

    struct Host {
        policy: CopyPolicy,
        nanos: Arc<AtomicU64>,
        clock: Clock,
    }

    impl Host {
        fn new() -> Self {
            let nanos = Arc::new(AtomicU64::new(0));
            let shown = nanos.clone();
            let clock = Box::new(move || Duration::from_nanos(shown.load(Relaxed)));
            Self { policy: CopyPolicy::new(2, false), nanos, clock }
        }

        /// The single copies among `count` lone transfers. One that follows the pipeline takes twice as long.
        fn reads(&mut self, count: u32, pipelined_nanos: u64, read_nanos: u64) -> usize {
            let mut is_warm = false;
            let take = |_: &u32| {
                let (method, trial) = self.policy.choose(LONE, || true, &self.clock);
                let reads = method == Method::Read;
                self.nanos.fetch_add(
                    if reads { read_nanos << u8::from(!is_warm) } else { pipelined_nanos },
                    Relaxed,
                );
                self.policy.finish(trial.unwrap(), method, &self.clock);
                is_warm = reads;
                reads
            };
            (0..count).filter(take).count()
        }
    }

    #[test]
    fn a_lone_transfer_goes_the_way_that_is_cheaper_once_warm() {
        let mut host = Host::new();
        assert_eq!(host.reads(ALONE.cycle, 3000, 7000), 3);
        assert!(host.reads(ALONE.cycle, 6000, 3500) > 240);
        assert_eq!(host.reads(ALONE.cycle, 6000, 3500), ALONE.cycle as usize - 3);
        assert!(host.reads(ALONE.cycle, 6000, 15_000) < 15);
    }

    #[test]
    fn one_interrupted_transfer_changes_nothing() {
        let mut host = Host::new();
        host.reads(ALONE.cycle, 5000, 6000);
        assert_eq!(host.reads(1, 25_000_000, 6000) + host.reads(2, 5000, 6000), 0);
    }

    #[test]
    fn in_an_exchange_the_cheaper_way_takes_all_transfers_but_one_in_a_cycle() {
        let reads_at = |read_nanos, fill_nanos| {
            let Host { mut policy, clock, .. } = Host::new();
            policy.note_read(1, BYTES, Duration::from_nanos(read_nanos));
            policy.peers[0].fill.learn(&FILL, false, BYTES, Duration::from_nanos(fill_nanos));
            let mut next = || policy.choose(Transfer { is_exchange: true, ..LONE }, || true, &clock).0;
            (0..EXCHANGE.cycle).filter(|_| next() == Method::Read).count() as u32
        };
        assert_eq!(
            [reads_at(5500, 2500), reads_at(10_000, 2500), reads_at(5500, 1500)],
            [EXCHANGE.cycle - 1, 1, 1]
        );
    }

    #[test]
    fn a_sender_that_computes_is_read_from() {
        let Host { mut policy, clock, .. } = Host::new();
        let mut method =
            |is_polling| policy.choose(Transfer { bytes: 1 << 20, ..LONE }, || is_polling, &clock).0;
        assert_eq!([method(true), method(false)], [Method::Pipelined, Method::Read]);
    }

    #[test]
    fn stores_bypass_the_cache_only_while_that_wins_clearly() {
        let mut fill = Timings::default();
        let mut after = |cycles, through, past| {
            for _ in 0..cycles {
                fill.learn(&FILL, false, BYTES, Duration::from_nanos(through));
                fill.learn(&FILL, true, BYTES, Duration::from_nanos(past));
            }
            fill.prefers_alternative(&FILL)
        };
        assert!(!after(3, 3000, 3500));
        assert!(!after(1, 25_000_000, 3500));
        assert!(after(4, 10_000, 3500));
        assert!(!after(1, 3000, 3500));
    }
}
