//! Flow control: holding back a rank that runs ahead of its receiver.
//!
//! While a receiver's unexpected queue is full, short sends to it are *throttled*: they go by rendezvous, and so end
//! only with their receives. Programs count on short sends returning early, though. So a rank whose send is throttled
//! [searches for a deadlock](hawser_proto::knot), and if it is in one it gets an *overdraft*: bytes that it may send
//! regardless. Where the search can only suspect a deadlock, it gets small ones, ever more slowly.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use hawser_net::transport::UNEXPECTED_OVERHEAD_BYTES;
use hawser_proto::Peer;
use hawser_proto::envelope::{Envelope, FrameKind};
use hawser_proto::knot::{Search, Step, Wait, outranks};

use super::send::{Packed, SendKey};
use super::{Deferred, Mode, Op, Owner, P2p, PointToPoint, State, Subject};
use crate::objects::RequestId;

/// The unexpected queue is full above this, until it is below half of it.
const QUEUE_BYTES: usize = 12 << 20;
/// The request of a copied send, and its RTS at the receiver.
const COPY_OVERHEAD_BYTES: usize = 512;
/// Sends that are too long for a frame but return early on other MPIs are copied, up to this much.
const USUAL_COPIED_BYTES: usize = 4 << 20;
/// Later overdrafts are a quarter of what has been buffered, so that few searches are needed.
const LEAST_OVERDRAFT_BYTES: usize = 4 << 20;
/// A rank that has buffered this much takes part in no search, and the deadlock is reported.
const MAX_BUFFERED_BYTES: usize = 1 << 30;
/// What a suspicion is worth, shared among the ranks in question.
const TRICKLE_BYTES: usize = 1 << 20;
/// How long it must have lasted: this, and as much again for each `SLOWING_BYTES` that have been buffered.
const TRICKLE_AFTER: Duration = Duration::from_millis(400);
const SLOWING_BYTES: u64 = 32 << 20;
/// Under `HAWSER_CHECK` a suspicion must not get ahead of the proof, which is what finds the mistake.
const TRICKLE_AFTER_IF_CHECKED: Duration = Duration::from_secs(5);
/// Lets a few short sends through to a receiver whose queue others have filled.
const RESERVE_BYTES: usize = 4 << 10;
const BETWEEN_SEARCHES: Duration = Duration::from_millis(2);
/// A search looks through all requests, which must not take most of the time. This is several times what one takes.
const BETWEEN_SEARCHES_PER_REQUEST: Duration = Duration::from_nanos(200);
/// A stalled search starts again after this, and then after twice as long: its ranks may wait for others by now.
const FIRST_PATIENCE: Duration = Duration::from_secs(1);
/// How long a send stays lent while its rank is kept busy by others.
const LENDING_PATIENCE_IF_BUSY: Duration = Duration::from_millis(100);

#[derive(Default)]
pub(super) struct Flow {
    unexpected_bytes: usize,
    is_congested: bool,
    /// What the copies of standard sends cost.
    copied_bytes: usize,
    overdraft_bytes: usize,
    /// What has been used of the reserve since a throttled send was last received.
    reserve_used_bytes: usize,
    throttled_sends: usize,
    /// Counts the frames of searches, which are no sign that a rank has moved on.
    search_frames: u32,
    /// The ranks that want to know when this one waits, with the numbers of their searches.
    queries: BTreeMap<Peer, u64>,
    /// All that have asked since the queue was last short. They share what a suspicion is worth.
    askers: BTreeSet<Peer>,
    searches: u64,
    search: Option<Searching>,
    next_search: Duration,
    stalls: u32,
    /// When a suspected deadlock earns an overdraft, and how much.
    trickle: Option<(Duration, usize)>,
    /// The overdraft that another rank's search has granted.
    granted_bytes: usize,
    overdrafts: u64,
    /// Under `HAWSER_CHECK`, the unbuffered sends that this rank has proved to be in a deadlock.
    deadlocked_sends: Option<Vec<RequestId>>,
    pub may_have_lent: bool,
    pub next_lending_check: Duration,
}

struct Searching {
    search: Search,
    own_mark: u64,
    /// When it began or last had an answer, and whether one has come since that was noted.
    heard_at: Duration,
    has_heard: bool,
}

impl Flow {
    pub fn is_congested(&self) -> bool {
        self.is_congested
    }

    pub fn is_queue_long(&self) -> bool {
        self.unexpected_bytes > QUEUE_BYTES / 8
    }

    pub fn note_send_began(&mut self, is_throttled: bool) {
        self.throttled_sends += usize::from(is_throttled);
    }

    pub fn note_send_ended(&mut self, is_throttled: bool) {
        if is_throttled {
            (self.throttled_sends, self.reserve_used_bytes, self.trickle) =
                (self.throttled_sends - 1, 0, None);
        }
    }

    /// Whether time alone will let a throttled send end.
    pub fn expects_overdraft(&self) -> bool {
        self.trickle.is_some()
    }

    pub fn has_overdraft(&self) -> bool {
        self.overdraft_bytes > 0
    }

    /// Whether a message may go to a receiver whose queue is full.
    pub fn can_overdraw(&self, len: usize) -> bool {
        self.overdraft_bytes > 0 || self.reserve_used_bytes + len + UNEXPECTED_OVERHEAD_BYTES <= RESERVE_BYTES
    }

    pub fn overdraw(&mut self, len: usize) {
        if self.overdraft_bytes == 0 {
            self.reserve_used_bytes += len + UNEXPECTED_OVERHEAD_BYTES;
        }
        self.overdraft_bytes = self.overdraft_bytes.saturating_sub(len + UNEXPECTED_OVERHEAD_BYTES);
    }

    /// Whether a send may return before its receive by leaving a copy.
    pub fn can_copy(&self, is_receiver_congested: bool) -> bool {
        !is_receiver_congested && self.copied_bytes < USUAL_COPIED_BYTES || self.overdraft_bytes > 0
    }

    pub fn charge_copy(&mut self, len: usize) {
        self.copied_bytes += len + COPY_OVERHEAD_BYTES;
        self.overdraft_bytes = self.overdraft_bytes.saturating_sub(len + COPY_OVERHEAD_BYTES);
    }

    pub fn release_copy(&mut self, len: usize) {
        self.copied_bytes -= len + COPY_OVERHEAD_BYTES;
    }

    pub fn accept(&mut self, from: Peer, kind: FrameKind, number: u64, payload: &[u8]) {
        self.search_frames = self.search_frames.wrapping_add(1);
        match (kind, &mut self.search) {
            (FrameKind::WaitQuery, _) => _ = (self.askers.insert(from), self.queries.insert(from, number)),
            (FrameKind::Overdraft, _) => self.granted_bytes = number as usize,
            (_, Some(Searching { search, has_heard, .. })) if number == self.searches => {
                search.hear(from, Wait::decode(payload).expect("an answer is whole"));
                *has_heard = true;
            }
            _ => {}
        }
    }

    fn drop_stalled_search(&mut self, now: Duration) {
        if let Some(search) = self.search.as_mut().filter(|search| search.has_heard) {
            (search.heard_at, search.has_heard) = (now, false);
        }
        let patience = FIRST_PATIENCE.saturating_mul(1 << self.stalls.min(20));
        if self.search.take_if(|old| now.saturating_sub(old.heard_at) > patience).is_some() {
            self.stalls += 1;
        }
    }

    fn buffered_bytes(&self) -> usize {
        self.unexpected_bytes + self.copied_bytes
    }
}

impl State {
    /// `heap_bytes` is the data that lies outside the message's entry.
    pub(super) fn charge_unexpected(&mut self, heap_bytes: usize) {
        self.flow.unexpected_bytes += UNEXPECTED_OVERHEAD_BYTES + heap_bytes;
        if self.flow.unexpected_bytes > QUEUE_BYTES && !std::mem::replace(&mut self.flow.is_congested, true) {
            self.deferred.push_back(Deferred::ShowCongestion);
        }
    }

    pub(super) fn release_unexpected(&mut self, heap_bytes: usize) {
        self.flow.unexpected_bytes -= UNEXPECTED_OVERHEAD_BYTES + heap_bytes;
        if self.flow.is_congested && self.flow.unexpected_bytes < QUEUE_BYTES / 2 {
            self.flow.is_congested = false;
            self.flow.askers.clear();
            self.deferred.push_back(Deferred::ShowCongestion);
        }
    }
}

impl PointToPoint {
    pub(crate) fn watch_for_deadlocked_sends(&mut self) {
        self.state.flow.deadlocked_sends = Some(Vec::new());
    }

    pub(crate) fn take_deadlocked_sends(&mut self) -> Vec<RequestId> {
        self.state.flow.deadlocked_sends.as_mut().map(std::mem::take).unwrap_or_default()
    }

    fn note_deadlocked_sends(&mut self, subject: Subject) {
        let Some(mut sends) = self.state.flow.deadlocked_sends.take() else { return };
        let awaited = self.throttled_sends().filter(|&send| self.awaits_send(send, subject));
        sends.extend(awaited.map(|send| self.state.rendezvous[send].request));
        sends.retain(|id| {
            let op = self.state.requests.get(id.0).map(|request| &request.op);
            !matches!(op, Some(Op::Send(send)) if send.mode != Mode::Unbuffered)
        });
        self.state.flow.deadlocked_sends = Some(sends);
    }

    /// For a program that polls something other than messages, such as a window or a file. Any rank could be the one
    /// that it waits for, and it may not be waiting at all.
    #[inline(always)]
    pub fn note_polling(&mut self) {
        if !self.state.flow.queries.is_empty() {
            self.answer_that_it_may_wait();
        }
    }

    #[cold]
    fn answer_that_it_may_wait(&mut self) {
        let buffered = self.state.flow.buffered_bytes();
        let wait = Wait {
            mark: self.mark(),
            buffered: buffered as u64,
            askers: self.state.flow.askers.len() as u64,
            is_throttled: false,
            is_sure: false,
            on: None,
        };
        for (asker, number) in std::mem::take(&mut self.state.flow.queries) {
            if buffered <= MAX_BUFFERED_BYTES {
                self.answer(asker, number, &wait, false);
            }
        }
    }

    /// Changes whenever this rank takes anything in.
    fn mark(&self) -> u64 {
        let flow = &self.state.flow;
        (flow.unexpected_bytes as u64) << 32
            | u64::from(self.transports.arrivals().wrapping_sub(flow.search_frames))
    }

    fn answer(&mut self, asker: Peer, number: u64, wait: &Wait, is_sure: bool) {
        // Numbers mean nothing to another job. A wait that cannot be told in full cannot be judged.
        let is_stranger = |peer| self.transports.is_of_other_job(peer);
        let on = match &wait.on {
            None => is_stranger(asker).then(Vec::new),
            Some(peers) => Some(
                peers.iter().copied().filter(|&peer| !is_stranger(asker) && !is_stranger(peer)).collect(),
            ),
        };
        let is_sure = is_sure && (on == wait.on || wait.on.as_deref() == Some(&[asker]));
        self.send_numbered(asker, FrameKind::WaitReply, number, &Wait { on, is_sure, ..*wait }.encode());
    }

    fn send_numbered(&mut self, to: Peer, kind: FrameKind, context: u64, payload: &[u8]) {
        self.send_control(to, kind, Envelope { context, ..Envelope::default() }, payload);
    }

    /// Those whose ends somebody may still wait for.
    fn throttled_sends(&self) -> impl Iterator<Item = SendKey> {
        let requests = &self.state.requests;
        let is_wanted = move |owner| match owner {
            Owner::Parent(parent) => requests[parent.0].owner != Owner::Detached,
            owner => owner != Owner::Detached,
        };
        let throttled = self.state.rendezvous.iter().filter(|(_, send)| send.is_throttled);
        throttled.filter(move |(_, send)| is_wanted(requests[send.request.0].owner)).map(|(key, _)| key)
    }

    fn awaits_send(&self, key: SendKey, subject: Subject) -> bool {
        self.is_awaited(self.state.rendezvous[key].request, subject)
    }

    /// Lets throttled sends end from copies, the awaited ones first, and later sends go eagerly.
    fn grant_overdraft(&mut self, subject: Subject, bytes: usize) {
        let flow = &mut self.state.flow;
        (flow.overdraft_bytes, flow.search, flow.stalls, flow.trickle) = (bytes, None, 0, None);
        flow.overdrafts += 1;
        let mut sends = Vec::from_iter(self.throttled_sends());
        sends.sort_by_key(|&send| !self.awaits_send(send, subject));
        let mut copied = 0;
        for key in sends {
            // This holds the lock. The sends that are left get their turn from a later search.
            if copied >= LEAST_OVERDRAFT_BYTES {
                return;
            }
            let send = self.state.requests[self.state.rendezvous[key].request.0].as_send();
            // With no memory for a copy, the send simply waits for its receive.
            let Some(Ok(copy)) = (self.state.flow.overdraft_bytes > 0).then(|| Packed::new(&send.data))
            else {
                return;
            };
            copied += copy.data.len();
            self.end_from_copy(key, copy);
        }
    }

    /// For a throttled send. It goes on waiting if the receiver is reading it already.
    pub(super) fn end_from_copy(&mut self, key: SendKey, copy: Packed) {
        let (id, offer) = (self.state.rendezvous[key].request, self.state.rendezvous[key].offer);
        let peer = self.state.requests[id.0].as_send().peer;
        if offer.is_none_or(|offer| self.transports.replace_offered_data(peer, offer, copy.data.clone())) {
            let successor = self.state.continue_from_copy(id, copy);
            let rendezvous = &mut self.state.rendezvous[key];
            (rendezvous.request, rendezvous.is_throttled) = (successor, false);
            self.state.flow.throttled_sends -= 1;
        }
    }
}

impl P2p<'_> {
    /// For a thread of the program that has waited for a while with nothing happening. Returns whether that
    /// wait may be over. `is_sure` is false if the program may get on meanwhile.
    #[inline]
    pub fn search_for_deadlock(&mut self, subject: Subject, is_sure: bool, now: Duration) -> bool {
        if self.state.flow.may_have_lent && self.take_back_lent_sends(subject, Duration::ZERO, now) {
            return true;
        }
        let Flow { throttled_sends, ref queries, overdrafts, .. } = self.state.flow;
        if throttled_sends > 0 || !queries.is_empty() {
            self.take_part_in_searches(subject, is_sure, now);
        }
        self.state.flow.overdrafts != overdrafts
    }

    /// For a thread whose polls keep finding something, as when it serves one-sided calls. Its rank is not at rest, so
    /// it can prove no deadlock, but it can come to suspect one.
    pub(crate) fn suspect_deadlock(&mut self, now: Duration) {
        if self.state.flow.may_have_lent {
            self.take_back_lent_sends(Subject::Unknown, LENDING_PATIENCE_IF_BUSY, now);
        }
        let flow = &mut self.state.flow;
        if flow.throttled_sends == 0 || flow.buffered_bytes() > MAX_BUFFERED_BYTES {
            return;
        }
        if let Some((_, bytes)) = flow.trickle.take_if(|(due, _)| *due <= now) {
            return self.grant_overdraft(Subject::Unknown, bytes);
        }
        flow.drop_stalled_search(now);
        if flow.search.is_none() && flow.next_search <= now {
            self.begin_search(Subject::Unknown, now);
        }
        self.continue_search(Subject::Unknown, false, now);
    }

    #[inline(never)]
    fn take_part_in_searches(&mut self, subject: Subject, is_sure: bool, now: Duration) {
        if let Some((_, bytes)) = self.state.flow.trickle.take_if(|(due, _)| *due <= now) {
            return self.grant_overdraft(subject, bytes);
        }
        if self.has_unsent() || self.state.flow.buffered_bytes() > MAX_BUFFERED_BYTES {
            return;
        }
        if !self.transports.is_idle() {
            return self.transports.request_acks();
        }
        let (mark, flow) = (self.mark(), &mut self.own.state.flow);
        if let bytes @ 1.. = std::mem::take(&mut flow.granted_bytes) {
            return self.grant_overdraft(subject, bytes);
        }
        if flow.search.take_if(|old| old.own_mark != mark).is_some() {
            flow.stalls = 0;
        }
        flow.drop_stalled_search(now);
        if flow.search.is_none() && flow.throttled_sends > 0 && flow.next_search <= now {
            self.begin_search(subject, now);
        }
        self.answer_queries(subject, is_sure);
        self.continue_search(subject, is_sure, now);
    }

    fn describe_wait(&mut self, subject: Subject) -> Wait {
        let is_throttled = self.throttled_sends().any(|send| self.awaits_send(send, subject));
        let buffered = self.state.flow.buffered_bytes() as u64;
        let askers = self.state.flow.askers.len() as u64;
        Wait {
            mark: self.mark(),
            buffered,
            askers,
            is_throttled,
            is_sure: true,
            on: self.awaited_peers(subject),
        }
    }

    fn begin_search(&mut self, subject: Subject, now: Duration) {
        let wait = self.describe_wait(subject);
        let PointToPoint { transports, state: State { flow, requests, .. }, .. } = &mut *self.own;
        flow.next_search =
            now + BETWEEN_SEARCHES.max(BETWEEN_SEARCHES_PER_REQUEST * requests.capacity() as u32);
        if wait.is_throttled {
            let (own_mark, search) = (wait.mark, Search::new(transports.me(), transports.world_size(), wait));
            flow.searches += 1;
            flow.search = Some(Searching { search, own_mark, heard_at: now, has_heard: false });
        }
    }

    fn answer_queries(&mut self, subject: Subject, is_sure: bool) {
        let (transports, flow) = (&self.own.transports, &mut self.own.state.flow);
        let is_due = |&asker: &Peer, _: &mut u64| {
            flow.search.is_none() || transports.is_of_other_job(asker) || !outranks(transports.me(), asker)
        };
        let due = Vec::from_iter(flow.queries.extract_if(.., is_due));
        if !due.is_empty() {
            let wait = self.describe_wait(subject);
            due.into_iter().for_each(|(asker, number)| self.answer(asker, number, &wait, is_sure));
        }
    }

    fn continue_search(&mut self, subject: Subject, is_sure: bool, now: Duration) {
        while let Flow {
            search: Some(Searching { search, own_mark, .. }),
            trickle,
            searches,
            deadlocked_sends,
            ..
        } = &mut self.own.state.flow
        {
            if let Some((ranks, buffered)) = search.suspicion() {
                let patience =
                    if deadlocked_sends.is_some() { TRICKLE_AFTER_IF_CHECKED } else { TRICKLE_AFTER };
                let due = now + patience.mul_f64(1.0 + buffered as f64 / SLOWING_BYTES as f64);
                trickle.get_or_insert((due, TRICKLE_BYTES / ranks.div_ceil(4)));
            }
            let own_mark = *own_mark;
            match (search.step(), *searches) {
                (Step::Ask(peer), number) => self.send_numbered(peer, FrameKind::WaitQuery, number, &[]),
                (Step::AwaitAnswers, _) => return,
                (Step::NoKnot, _) => self.state.flow.search = None,
                (Step::Knot { .. }, _) if own_mark != self.mark() => self.state.flow.search = None,
                (Step::Knot { throttled, buffered }, _) => {
                    let bytes = LEAST_OVERDRAFT_BYTES.max(buffered as usize / 4);
                    throttled
                        .into_iter()
                        .for_each(|peer| self.send_numbered(peer, FrameKind::Overdraft, bytes as u64, &[]));
                    // A search takes its own rank's wait for granted.
                    if is_sure {
                        self.note_deadlocked_sends(subject);
                    }
                    self.grant_overdraft(subject, bytes);
                }
            }
        }
    }
}
