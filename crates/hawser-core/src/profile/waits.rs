//! Whom a rank waits for, and for how long.
//!
//! Only idle time is charged: polls that have found nothing. If a message has matched and its data is still to come,
//! the time is *moving*. Otherwise the partners are *late*, and share the time equally. A sender cannot see whether
//! its message has matched, so its time counts as late, and the report corrects that from the receiver's side.

use std::time::{Duration, Instant};

use hawser_proto::Peer;
use rustc_hash::FxHashMap;

use crate::p2p::Op;
use crate::runtime::State;
use crate::{Engine, Source, Subject};

/// Searching the requests takes at most one part in this many of a wait.
const SEARCH_SHARE: u32 = 20;
const MAX_PARTNERS: usize = 64;
/// A program that takes longer than this between two tests does more than wait.
const LONGEST_TEST_GAP: Duration = Duration::from_micros(3);

#[derive(Clone, Copy, Default)]
pub(crate) struct Waited {
    pub late_ns: u64,
    pub moving_ns: u64,
}

pub(crate) struct Waits {
    /// `None` stands for a wildcard, or a wait with no one partner in this job.
    pub by_peer: FxHashMap<Option<u32>, Waited>,
    pub late_ns: u64,
    /// The time that was charged in loops of tests.
    pub polling_ns: u64,
    /// So that threads which wait at once are charged once.
    charged_until: Instant,
    /// What the last search found, and the start of the idle stretch that it was made in.
    partners: Vec<Option<u32>>,
    is_moving: bool,
    stretch: Instant,
    next_search: Instant,
}

impl Waits {
    pub fn new() -> Box<Self> {
        let now = Instant::now();
        Box::new(Self {
            by_peer: FxHashMap::default(),
            late_ns: 0,
            polling_ns: 0,
            charged_until: now,
            partners: vec![None],
            is_moving: false,
            stretch: now,
            next_search: now,
        })
    }

    fn search(&mut self, engine: &Engine, subject: Subject, since: Instant) {
        let rank = |peer: Option<Peer>| {
            peer.filter(|&peer| !engine.p2p.transports.is_of_other_job(peer)).map(|peer| peer.0)
        };
        // What is found goes behind what was, so that nothing is allocated.
        let mut found = std::mem::take(&mut self.partners);
        let (stale, mut is_moving) = (found.len(), false);
        for request in engine.p2p.awaited_requests(subject) {
            let has_matched = matches!(request.op, Op::Receive(_)) && request.status.bytes > 0;
            if has_matched && !is_moving {
                is_moving = true;
                found.truncate(stale);
            }
            let is_transfer = matches!(request.op, Op::Send(_) | Op::Receive(_) | Op::Partitioned(_));
            if is_transfer && has_matched == is_moving && found.len() < stale + MAX_PARTNERS {
                found.push(rank(request.peer()));
            }
        }
        let probe = match subject {
            Subject::Probe(pattern) => Some(pattern),
            Subject::Unknown if found.len() == stale => engine.p2p.last_probe(),
            _ => None,
        };
        if let Some(pattern) = probe
            && let (Source::Rank(source), Some(comm)) = (pattern.source, engine.comms.find(pattern.comm))
        {
            found.push(rank(comm.members.remote.get(source as usize)));
        }
        if let Subject::Lock(window, member) | Subject::Post(window, member) = subject {
            found.push(rank(engine.windows.member(window, member)));
        }
        // After a sleep, another thread may have completed what this one waited for all that time.
        if found.len() > stale || self.stretch != since {
            found.drain(..stale);
            found.extend(found.is_empty().then_some(None));
            self.is_moving = is_moving;
        }
        (self.partners, self.stretch) = (found, since);
    }

    /// Charges the time that has passed since the last call, in an idle stretch that began at `since`.
    fn charge(&mut self, engine: &Engine, subject: Subject, since: Instant) -> u64 {
        let now = Instant::now();
        if now >= self.next_search {
            self.search(engine, subject, since);
            // A search that has lost its CPU must not put the next one off for long.
            self.next_search = now + SEARCH_SHARE * now.elapsed().min(Duration::from_millis(1));
        }
        let idle = now - std::mem::replace(&mut self.charged_until, now).max(since);
        let each = idle.as_nanos() as u64 / self.partners.len() as u64;
        for &partner in &self.partners {
            let waited = self.by_peer.entry(partner).or_default();
            *if self.is_moving { &mut waited.moving_ns } else { &mut waited.late_ns } += each;
        }
        self.late_ns += if self.is_moving { 0 } else { idle.as_nanos() as u64 };
        idle.as_nanos() as u64
    }
}

impl State {
    /// For a thread that has been idle in a wait `since` then.
    #[cold]
    pub(crate) fn note_wait(&mut self, subject: Subject, since: Option<Instant>) {
        if let (Some(waits), Some(since)) = (&mut self.waits, since) {
            waits.charge(&self.engine, subject, since);
        }
    }

    /// The same for a thread whose tests have failed. It was `away` from MPI for that long before the last.
    #[cold]
    pub(crate) fn note_tests(&mut self, since: Option<Instant>, away: Option<Duration>) {
        let (Some(waits), Some(since)) = (&mut self.waits, since) else { return };
        if away.is_some_and(|away| away < LONGEST_TEST_GAP) {
            waits.polling_ns += waits.charge(&self.engine, Subject::Unknown, since);
        } else {
            waits.charged_until = Instant::now();
        }
    }
}
