//! The sending half of a stream: keeps packets until they have arrived, and decides which to send again.
//!
//! A packet is lost once three that were sent after it have arrived, much as in RACK (RFC 8985). The last ones of a
//! burst have no such successors, so there is a timer too.

use std::collections::VecDeque;
use std::time::Duration;

use super::congestion::Congestion;
use super::packet::WINDOW;

const REORDERING: u32 = 3;
/// It covers a delayed acknowledgement, and a peer that has lost its CPU for a time slice.
const SHORTEST_TIMEOUT: Duration = Duration::from_millis(5);
/// Well under a stall, so that a route has several tries before it is suspected.
const LONGEST_TIMEOUT: Duration = Duration::from_millis(160);
/// From there it grows slowly to this, so that the repeats of thousands cannot keep one slow rank from catching up.
const LONGEST_BACK_OFF: Duration = Duration::from_secs(2);
/// A first answer needs the peer's connecting thread.
const FIRST_TIMEOUT: Duration = Duration::from_millis(20);

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    /// The device had no room for it, or it is lost.
    Unsent,
    InFlight,
    Arrived,
}

struct Outgoing {
    /// Empty once it cannot be needed again.
    packet: Vec<u8>,
    state: State,
    /// The number of its latest transmission among all.
    order: u32,
}

pub(super) struct Sender {
    is_reliable: bool,
    /// From the first that the reader has not taken.
    queue: VecDeque<Outgoing>,
    oldest: u32,
    in_flight: u8,
    unsent: u8,
    pub retained_bytes: usize,
    transmissions: u32,
    /// The window has already shrunk for any loss of a transmission up to this one.
    recovering_until: u32,
    congestion: Congestion,
    /// When the timer started. It does at the first tick after a send or an arrival.
    waiting_since: Option<Duration>,
    timeout: Duration,
    has_timed_out: bool,
    arrivals_at_tick: u32,
    /// These two wrap.
    pub arrivals: u32,
    pub losses: u32,
}

fn is_after(order: u32, other: u32) -> bool {
    order.wrapping_sub(other) as i32 > 0
}

impl Sender {
    pub fn new(is_reliable: bool) -> Self {
        Self {
            is_reliable,
            queue: VecDeque::new(),
            oldest: 0,
            in_flight: 0,
            unsent: 0,
            retained_bytes: 0,
            transmissions: 0,
            recovering_until: 0,
            congestion: Congestion::new(is_reliable),
            waiting_since: None,
            timeout: FIRST_TIMEOUT,
            has_timed_out: false,
            arrivals_at_tick: 0,
            arrivals: 0,
            losses: 0,
        }
    }

    pub fn next_number(&self) -> u32 {
        self.oldest.wrapping_add(self.queue.len() as u32)
    }

    /// How many new packets may be sent now.
    #[inline]
    pub fn room(&self) -> usize {
        let room = self.congestion.window().saturating_sub(self.in_flight.into());
        if self.unsent > 0 { 0 } else { room.min(WINDOW as usize - self.queue.len()) }
    }

    pub fn has_all_arrived(&self) -> bool {
        self.in_flight + self.unsent == 0
    }

    pub fn can_resend(&self) -> bool {
        self.unsent > 0 && usize::from(self.in_flight) < self.congestion.window()
    }

    pub fn needs_timer(&self) -> bool {
        !self.is_reliable && !self.has_all_arrived()
    }

    /// Adds the next packet. It is taken out of `packet` if it may be needed again.
    #[inline]
    pub fn push(&mut self, packet: &mut Vec<u8>, is_sent: bool) {
        let packet = if is_sent && self.is_reliable { Vec::new() } else { std::mem::take(packet) };
        self.retained_bytes += packet.len();
        *(if is_sent { &mut self.in_flight } else { &mut self.unsent }) += 1;
        self.transmissions = self.transmissions.wrapping_add(1);
        let state = if is_sent { State::InFlight } else { State::Unsent };
        self.queue.push_back(Outgoing { packet, state, order: self.transmissions });
    }

    /// Offers `send` the packets that are due, the oldest first, until it refuses one.
    pub fn resend(&mut self, mut send: impl FnMut(&mut [u8]) -> bool) {
        let room = self.congestion.window().saturating_sub(self.in_flight.into());
        for outgoing in self.queue.iter_mut().filter(|outgoing| outgoing.state == State::Unsent).take(room) {
            if !send(&mut outgoing.packet) {
                break;
            }
            self.transmissions = self.transmissions.wrapping_add(1);
            (outgoing.state, outgoing.order) = (State::InFlight, self.transmissions);
            (self.unsent, self.in_flight) = (self.unsent - 1, self.in_flight + 1);
        }
    }

    /// Takes in what a header says of our packets. Old news, and news of packets never sent, changes nothing.
    #[inline]
    pub fn acknowledge(&mut self, taken: u32, held: u64) {
        let taken = taken.wrapping_sub(self.oldest) as usize;
        if taken <= self.queue.len() && (taken > 0 || held != 0) {
            self.note_arrivals(taken, held);
        }
    }

    fn note_arrivals(&mut self, taken: usize, held: u64) {
        let (were_in_flight, mut count, mut latest) = (self.in_flight, 0, None);
        let known = taken + (u64::BITS - held.leading_zeros()) as usize;
        for (index, outgoing) in self.queue.iter_mut().enumerate().take(known) {
            if outgoing.state != State::Arrived && (index < taken || held >> (index - taken) & 1 != 0) {
                *(if outgoing.state == State::Unsent { &mut self.unsent } else { &mut self.in_flight }) -= 1;
                self.retained_bytes -= std::mem::take(&mut outgoing.packet).len();
                outgoing.state = State::Arrived;
                latest = latest.filter(|latest| is_after(*latest, outgoing.order)).or(Some(outgoing.order));
                count += 1;
            }
        }
        self.queue.drain(..taken);
        self.oldest = self.oldest.wrapping_add(taken as u32);
        self.arrivals = self.arrivals.wrapping_add(count);
        self.congestion.arrived(count as usize, were_in_flight.into());
        if let Some(latest) = latest.filter(|_| self.needs_timer()) {
            self.find_losses(latest.wrapping_sub(REORDERING - 1));
        }
    }

    /// What is in flight from before that transmission is lost.
    fn find_losses(&mut self, before: u32) {
        let is_lost =
            |outgoing: &&mut Outgoing| outgoing.state == State::InFlight && is_after(before, outgoing.order);
        for outgoing in self.queue.iter_mut().filter(is_lost) {
            outgoing.state = State::Unsent;
            (self.unsent, self.in_flight) = (self.unsent + 1, self.in_flight - 1);
            if is_after(outgoing.order, self.recovering_until) {
                self.losses = self.losses.wrapping_add(1);
                self.recovering_until = self.transmissions;
                self.congestion.lost();
            }
        }
    }

    /// Runs the timer, and returns when it is next due. The timeout follows the gaps between arrivals, and gets `slack` more.
    pub fn tick(&mut self, now: Duration, slack: Duration) -> Option<Duration> {
        if std::mem::replace(&mut self.arrivals_at_tick, self.arrivals) != self.arrivals
            && let Some(since) = self.waiting_since.take()
            && !std::mem::take(&mut self.has_timed_out)
        {
            let gap = now.saturating_sub(since);
            self.timeout = (self.timeout / 2).max(4 * gap).clamp(SHORTEST_TIMEOUT, LONGEST_TIMEOUT);
        }
        if !self.needs_timer() {
            self.waiting_since = None;
            self.queue.shrink_to(4);
            return None;
        }
        if now >= *self.waiting_since.get_or_insert(now) + self.timeout + slack {
            self.time_out(now);
        }
        self.waiting_since.map(|since| since + self.timeout + slack)
    }

    /// All that is in flight counts as lost. The window lets only the oldest go again, until an answer says more.
    fn time_out(&mut self, now: Duration) {
        for outgoing in self.queue.iter_mut().filter(|outgoing| outgoing.state == State::InFlight) {
            outgoing.state = State::Unsent;
        }
        self.unsent += std::mem::take(&mut self.in_flight);
        self.congestion.timed_out();
        (self.waiting_since, self.has_timed_out) = (Some(now), true);
        self.timeout =
            LONGEST_TIMEOUT.min(2 * self.timeout).max(LONGEST_BACK_OFF.min(self.timeout + self.timeout / 4));
    }
}
