//! Timed traffic to one peer, for `hawser doctor` and `hawser perf`.
//!
//! Messages travel as a job's do, eagerly or by rendezvous. One end drives and the other serves. Every wait has a
//! deadline.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use hawser_data::UserBuf;
use hawser_proto::{Error, Peer};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, transmute};

use crate::{Network, Notice, Offer, PathEvent, Sink, Usage};

/// A wait spins at first, yields from this long after the last event, and sleeps from `SLEEP_AFTER`.
const YIELD_AFTER: Duration = Duration::from_micros(20);
const SLEEP_AFTER: Duration = Duration::from_micros(500);
const LONGEST_SLEEP: Duration = Duration::from_millis(10);
const NO_ANSWER: u64 = u64::MAX;

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct Head {
    bytes: u64,
    /// The length of the answer that is wanted.
    answer: u64,
    /// For a message too long for a frame.
    offer: Offer,
}

#[derive(Default)]
struct Arrivals {
    to_pull: Vec<Head>,
    pulls: usize,
    arrived: u64,
    /// The length of the answer to send once no pull is left.
    answer: Option<usize>,
    changes: Vec<PathEvent>,
    failure: Option<Error>,
}

impl Sink for Arrivals {
    fn frame(&mut self, _: Peer, bytes: &[u8]) {
        let (head, _) = Head::read_from_prefix(bytes).expect("the peer runs the same trial");
        if head.answer != NO_ANSWER {
            self.answer = Some(head.answer as usize);
        }
        if head.bytes as usize > Network::MAX_BODY {
            self.to_pull.push(head);
            self.pulls += 1;
        } else {
            self.arrived += 1;
        }
    }

    fn offer_done(&mut self, _: u64) {}

    fn pull_done(&mut self, _: u64) {
        self.pulls -= 1;
        self.arrived += 1;
    }

    fn peer_failed(&mut self, _: Peer, error: Error) {
        self.failure = Some(error);
    }

    fn notice(&mut self, notice: Notice) {
        if let Notice::Link { change, .. } = notice {
            self.changes.push(change);
        }
    }
}

pub struct LinkTest {
    // First, so that it is gone before the memory that it reads and writes.
    network: Network,
    _memory: Vec<u8>,
    source: UserBuf,
    target: UserBuf,
    peer: Peer,
    arrivals: Arrivals,
    unsent: VecDeque<Head>,
    /// How long one exchange may take.
    patience: Duration,
}

impl LinkTest {
    /// No message may be longer than `most_bytes`.
    pub fn new(network: Network, peer: Peer, most_bytes: usize, patience: Duration) -> Self {
        // Not zeroes, which would all be one page.
        let mut memory = vec![0x5a; 2 * most_bytes];
        // SAFETY: the memory is touched only through this buffer, whose clones end with the network.
        let whole = unsafe { UserBuf::from_raw(memory.as_mut_ptr(), memory.len()) };
        let [source, target] = [0, most_bytes].map(|offset| whole.part(offset, most_bytes));
        let (arrivals, unsent) = Default::default();
        Self { network, _memory: memory, source, target, peer, arrivals, unsent, patience }
    }

    /// Times a message and an answer of the same length. An error gives the cause, and ends the trial.
    pub fn round_trip(&mut self, bytes: usize) -> Result<Duration, String> {
        self.exchange(1, bytes, bytes)
    }

    /// Times `count` messages sent at once, until the peer says that it has them all.
    pub fn burst(&mut self, count: usize, bytes: usize) -> Result<Duration, String> {
        self.exchange(count, bytes, 0)
    }

    /// Answers the peer until `is_over`, or until the network gives up, which the peer then sees too.
    pub fn serve(&mut self, is_over: impl Fn() -> bool) {
        _ = self.run(|_, _| is_over());
    }

    /// The failovers so far.
    pub fn changes(&self) -> &[PathEvent] {
        &self.arrivals.changes
    }

    pub fn usage(&self) -> Vec<Usage> {
        self.network.usage()
    }

    fn exchange(&mut self, count: usize, bytes: usize, answer: usize) -> Result<Duration, String> {
        let (began, before) = (Instant::now(), self.arrivals.arrived);
        let end = began + self.patience;
        (1..count).for_each(|_| self.queue(bytes, NO_ANSWER));
        self.queue(bytes, answer as u64);
        self.run(|arrivals, now| arrivals.arrived > before || now >= end)?;
        if self.arrivals.arrived > before {
            return Ok(began.elapsed());
        }
        Err(match self.changes().last() {
            Some(PathEvent::Unreachable { cause, .. }) => cause.clone(),
            _ => format!("no answer for {} s", self.patience.as_secs()),
        })
    }

    fn queue(&mut self, bytes: usize, answer: u64) {
        let offer = match bytes > Network::MAX_BODY {
            true => self.network.offer(self.peer, self.source.part(0, bytes), 0),
            false => transmute!(0u64),
        };
        self.unsent.push_back(Head { bytes: bytes as u64, answer, offer });
    }

    /// Starts the pulls and sends that are waiting, as far as there is room.
    fn post(&mut self) {
        for Head { offer, bytes, .. } in self.arrivals.to_pull.drain(..) {
            self.network.pull(self.peer, &offer, self.target.clone(), bytes as usize, 0);
        }
        if let Some(bytes) = self.arrivals.answer.take_if(|_| self.arrivals.pulls == 0) {
            self.queue(bytes, NO_ANSWER);
        }
        while let Some(head) = self.unsent.front() {
            let bytes = head.bytes as usize;
            let body = (bytes <= Network::MAX_BODY).then(|| self.source.part(0, bytes));
            if self.network.send(self.peer, head.as_bytes(), body.as_ref()).is_err() {
                break;
            }
            self.unsent.pop_front();
        }
    }

    fn run(&mut self, is_over: impl Fn(&Arrivals, Instant) -> bool) -> Result<(), String> {
        let mut last_event = Instant::now();
        loop {
            self.post();
            let happened = self.network.poll(&mut self.arrivals);
            if let Some(error) = &self.arrivals.failure {
                return Err(error.to_string());
            }
            let now = Instant::now();
            if is_over(&self.arrivals, now) {
                return Ok(());
            } else if happened {
                last_event = now;
            } else if now - last_event > SLEEP_AFTER {
                self.network.sleep(LONGEST_SLEEP);
            } else if now - last_event > YIELD_AFTER {
                std::thread::yield_now();
            }
        }
    }
}
