//! Flow control: holding back a rank that runs ahead of its receiver.
//!
//! Every unexpected message draws on one pool per receiver. While that is full, short sends are *held*: they are
//! announced, and end only with their receives. Programs count on short sends returning early, though. So a rank
//! whose send is held [searches for a knot](hawser_proto::knot), and if it is in one it gets an overdraft: bytes
//! that it may send regardless. Where the search can only suspect a knot, it gets small ones, ever more slowly.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use hawser_proto::Peer;
use hawser_proto::envelope::{CARRIED_BYTES, Envelope, FrameKind};
use hawser_proto::knot::{Search, Step, Wait, outranks};
use rustc_hash::FxHashSet;

use super::inbox::{Chore, Inbox};
use super::links::{Control, Route};
use super::request::{Held, Owner};
use crate::{Engine, RequestId, Subject};

const POOL_BYTES: usize = 12 << 20;
/// An unexpected message's entries in the queue and its indexes, and the allocator's share.
const PARKED_BYTES: usize = 176;
/// The requests of a copied send, and its announcement at the receiver.
const COPY_OVERHEAD_BYTES: usize = 512;
/// Sends that are too long for a frame but return early on the peers are copied, up to this much.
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
/// Lets a few short sends through to a receiver whose pool others have filled.
const RESERVE_BYTES: usize = 4 << 10;
const BETWEEN_SEARCHES: Duration = Duration::from_millis(2);
/// A stalled search starts again after this, and then after twice as long: its ranks may wait for others by now.
const FIRST_PATIENCE: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct Flow {
    pooled_bytes: usize,
    is_congested: bool,
    /// The ranks across the network that have been told so.
    paused: FxHashSet<Peer>,
    /// What the copies of standard sends cost.
    copied_bytes: usize,
    overdraft_bytes: usize,
    /// What has been used of the reserve since a held send was last received.
    reserve_used_bytes: usize,
    /// False if no send is held.
    may_hold: bool,
    /// Counts what has come over the network, less the frames of searches on any transport.
    arrivals: u32,
    /// The ranks that want to know when this one waits, with the numbers of their searches.
    inquiries: BTreeMap<Peer, u64>,
    searches: u64,
    search: Option<Searching>,
    next_search: Option<Instant>,
    stalls: u32,
    /// When a suspicion that the held sends are in a knot earns an overdraft, and how much.
    trickle: Option<(Instant, usize)>,
    /// The overdraft that another rank's search has granted.
    relief_bytes: usize,
    reliefs: u64,
}

struct Searching {
    search: Search,
    own_mark: u64,
    /// When it began or last had an answer, and whether one has come since that was noted.
    heard_at: Instant,
    has_heard: bool,
}

impl Flow {
    pub fn is_congested(&self) -> bool {
        self.is_congested
    }

    pub fn note_arrival(&mut self) {
        self.arrivals = self.arrivals.wrapping_add(1);
    }

    pub fn note_held(&mut self) {
        self.may_hold = true;
    }

    pub fn note_held_send_ended(&mut self) {
        (self.reserve_used_bytes, self.trickle) = (0, None);
    }

    /// Whether time alone will let a held send end.
    pub fn expects_overdraft(&self) -> bool {
        self.trickle.is_some()
    }

    /// Whether a message may go to a receiver whose pool is full.
    pub fn can_overdraw(&self, len: usize) -> bool {
        self.overdraft_bytes > 0 || self.reserve_used_bytes + len + PARKED_BYTES <= RESERVE_BYTES
    }

    pub fn overdraw(&mut self, len: usize) {
        if self.overdraft_bytes == 0 {
            self.reserve_used_bytes += len + PARKED_BYTES;
        }
        self.overdraft_bytes = self.overdraft_bytes.saturating_sub(len + PARKED_BYTES);
    }

    /// Whether a send may return before its receive by leaving a copy.
    pub fn can_copy(&self, is_welcome: bool) -> bool {
        is_welcome && self.copied_bytes < USUAL_COPIED_BYTES || self.overdraft_bytes > 0
    }

    pub fn charge_copy(&mut self, len: usize) {
        self.copied_bytes += len + COPY_OVERHEAD_BYTES;
        self.overdraft_bytes = self.overdraft_bytes.saturating_sub(len + COPY_OVERHEAD_BYTES);
    }

    pub fn discharge_copy(&mut self, len: usize) {
        self.copied_bytes -= len + COPY_OVERHEAD_BYTES;
    }

    pub fn accept(&mut self, from: Peer, kind: FrameKind, number: u64, payload: &[u8]) {
        self.arrivals = self.arrivals.wrapping_sub(1);
        match (kind, &mut self.search) {
            (FrameKind::Inquiry, _) => _ = self.inquiries.insert(from, number),
            (FrameKind::Relief, _) => self.relief_bytes = number as usize,
            (_, Some(Searching { search, has_heard, .. })) if number == self.searches => {
                search.hear(from, Wait::decode(payload).expect("an answer is whole"));
                *has_heard = true;
            }
            _ => {}
        }
    }

    fn buffered_bytes(&self) -> usize {
        self.pooled_bytes + self.copied_bytes
    }
}

impl Inbox {
    /// `heap_bytes` is the data that lies outside the message's entry.
    pub(super) fn charge_pool(&mut self, heap_bytes: usize) {
        self.flow.pooled_bytes += PARKED_BYTES + heap_bytes;
        if self.flow.pooled_bytes > POOL_BYTES && !std::mem::replace(&mut self.flow.is_congested, true) {
            self.chores.push_back(Chore::ShowCongestion);
        }
    }

    pub(super) fn discharge_pool(&mut self, heap_bytes: usize) {
        self.flow.pooled_bytes -= PARKED_BYTES + heap_bytes;
        if self.flow.is_congested && self.flow.pooled_bytes < POOL_BYTES / 2 {
            self.flow.is_congested = false;
            self.chores.push_back(Chore::ShowCongestion);
            let resume = Control::new(FrameKind::Resume, Envelope::default(), &[]);
            self.chores.extend(self.flow.paused.drain().map(|peer| Chore::Send(peer, resume)));
        }
    }

    /// Neighbours see a full pool for themselves. Others are told when they send.
    pub(super) fn pause_if_congested(&mut self, sender: Peer) {
        if self.flow.is_congested && self.flow.paused.insert(sender) {
            let pause = Control::new(FrameKind::Pause, Envelope::default(), &[]);
            self.chores.push_back(Chore::Send(sender, pause));
        }
    }
}

impl Engine {
    /// For a thread of the program that has waited for a while with nothing happening. Returns whether that
    /// wait may be over. `is_sure` is false if the program may get on meanwhile.
    #[inline]
    pub fn look_for_knots(&mut self, subject: Subject, is_sure: bool, now: Instant) -> bool {
        let Flow { may_hold, ref inquiries, reliefs, .. } = self.inbox.flow;
        if may_hold || !inquiries.is_empty() {
            self.take_part_in_searches(subject, is_sure, now);
            self.do_chores();
        }
        self.inbox.flow.reliefs != reliefs
    }

    #[inline(never)]
    fn take_part_in_searches(&mut self, subject: Subject, is_sure: bool, now: Instant) {
        if let Some((_, bytes)) = self.inbox.flow.trickle.take_if(|(due, _)| *due <= now) {
            return self.relieve(subject, bytes);
        }
        if !self.outbox.is_empty() || self.inbox.flow.buffered_bytes() > MAX_BUFFERED_BYTES {
            return;
        }
        if let Some(network) = self.network().filter(|network| !network.is_idle()) {
            return network.request_acks();
        }
        let (mark, flow) = (self.mark(), &mut self.inbox.flow);
        if let bytes @ 1.. = std::mem::take(&mut flow.relief_bytes) {
            return self.relieve(subject, bytes);
        }
        if let Some(search) = flow.search.as_mut().filter(|search| search.has_heard) {
            (search.heard_at, search.has_heard) = (now, false);
        }
        let patience = FIRST_PATIENCE.saturating_mul(1 << flow.stalls.min(20));
        if flow.search.take_if(|old| old.own_mark != mark).is_some() {
            flow.stalls = 0;
        } else if flow.search.take_if(|old| now.saturating_duration_since(old.heard_at) > patience).is_some()
        {
            flow.stalls += 1;
        }
        if flow.search.is_none() && flow.may_hold && flow.next_search.is_none_or(|next| next <= now) {
            self.begin_search(subject, now);
        }
        self.answer_inquiries(subject, is_sure);
        self.continue_search(subject, now);
    }

    fn mark(&self) -> u64 {
        let flow = &self.inbox.flow;
        let taken = self.links.rings.iter().flat_map(|rings| rings.frames_taken());
        (flow.pooled_bytes as u64) << 32 | u64::from(taken.fold(flow.arrivals, u32::wrapping_add))
    }

    fn describe_wait(&mut self, subject: Subject) -> Wait {
        let is_held = self.held_sends().any(|send| self.is_awaited(send, subject));
        let buffered = self.inbox.flow.buffered_bytes() as u64;
        Wait { mark: self.mark(), buffered, is_held, is_sure: true, on: self.awaited_peers(subject) }
    }

    /// Those whose ends somebody may still wait for.
    fn held_sends(&self) -> impl Iterator<Item = RequestId> {
        let requests = &self.inbox.requests;
        let is_let_go =
            |owner| matches!(owner, Owner::Whole(whole) if requests[whole.0].owner == Owner::Nobody);
        let held = requests
            .entries()
            .filter(move |(_, send)| matches!(send.held, Some(Held::Back(_))) && !is_let_go(send.owner));
        held.map(|(id, _)| RequestId(id))
    }

    fn begin_search(&mut self, subject: Subject, now: Instant) {
        let (wait, may_hold) = (self.describe_wait(subject), self.held_sends().next().is_some());
        let flow = &mut self.inbox.flow;
        // Looking through very many requests takes long, and must not take most of the time.
        (flow.may_hold, flow.next_search) = (may_hold, Some(now + BETWEEN_SEARCHES.max(4 * now.elapsed())));
        if wait.is_held {
            let own_mark = wait.mark;
            let search = Search::new(self.links.me, self.links.routes.len() as u32, wait);
            (flow.searches, flow.search) =
                (flow.searches + 1, Some(Searching { search, own_mark, heard_at: now, has_heard: false }));
        }
    }

    fn answer_inquiries(&mut self, subject: Subject, is_sure: bool) {
        let (links, flow) = (&self.links, &mut self.inbox.flow);
        let is_due = |&asker: &Peer, _: &mut u64| {
            flow.search.is_none() || links.is_of_other_job(asker) || !outranks(links.me, asker)
        };
        let due = Vec::from_iter(flow.inquiries.extract_if(.., is_due));
        if due.is_empty() {
            return;
        }
        let wait = self.describe_wait(subject);
        for (asker, context) in due {
            // Numbers mean nothing to another job. A wait that cannot be told in full cannot be judged.
            let is_told =
                |peer: &Peer| !self.links.is_of_other_job(asker) && !self.links.is_of_other_job(*peer);
            let on = match &wait.on {
                None => self.links.is_of_other_job(asker).then(Vec::new),
                Some(peers) => Some(peers.iter().copied().filter(is_told).collect()),
            };
            let is_sure = is_sure && (on == wait.on || wait.on.as_deref() == Some(&[asker]));
            let answer = Wait { on, is_sure, ..wait }.encode();
            self.send_bytes(
                asker,
                FrameKind::Waiting,
                Envelope { context, ..Envelope::default() },
                answer.into(),
            );
        }
    }

    fn continue_search(&mut self, subject: Subject, now: Instant) {
        let signal = |kind, context| Control::new(kind, Envelope { context, ..Envelope::default() }, &[]);
        while let Some(Searching { search, .. }) = &mut self.inbox.flow.search {
            if let Some((ranks, buffered)) = search.suspicion() {
                let due = now + TRICKLE_AFTER.mul_f64(1.0 + buffered as f64 / SLOWING_BYTES as f64);
                self.inbox.flow.trickle.get_or_insert((due, TRICKLE_BYTES / ranks.div_ceil(4)));
            }
            match search.step() {
                Step::Ask(peer) => {
                    self.send_control(peer, signal(FrameKind::Inquiry, self.inbox.flow.searches))
                }
                Step::AwaitAnswers => return,
                Step::NoKnot => self.inbox.flow.search = None,
                Step::Knot { held, buffered } => {
                    let bytes = LEAST_OVERDRAFT_BYTES.max(buffered as usize / 4);
                    for peer in held {
                        self.send_control(peer, signal(FrameKind::Relief, bytes as u64));
                    }
                    self.relieve(subject, bytes);
                }
            }
        }
    }

    /// Lets held sends end from copies, the awaited ones first, and later sends go eagerly.
    fn relieve(&mut self, subject: Subject, bytes: usize) {
        let flow = &mut self.inbox.flow;
        (flow.overdraft_bytes, flow.search, flow.stalls, flow.reliefs) = (bytes, None, 0, flow.reliefs + 1);
        flow.trickle = None;
        let mut sends = Vec::from_iter(self.held_sends());
        sends.sort_by_key(|&send| !self.is_awaited(send, subject));
        for id in sends {
            let send = &self.inbox.requests[id.0];
            let (&Some(Held::Back(offer)), true) = (&send.held, self.inbox.flow.overdraft_bytes > 0) else {
                return;
            };
            // With no memory for a copy, the send simply waits for its receive.
            let Ok((memory, copy)) = super::outbox::copy_of(&send.buffer) else { return };
            let is_offered = self.links.route(send.peer) == Route::Network && copy.len() > CARRIED_BYTES;
            if is_offered && !self.links.network().replace_offered_data(&offer, copy.clone()) {
                continue;
            }
            self.inbox.flow.charge_copy(copy.len());
            let send = &mut self.inbox.requests[id.0];
            (send.buffer, send.held) = (copy, Some(Held::Copy { _memory: memory, charge: None }));
            match self.inbox.let_go(id) {
                Owner::Collective(collective) => self.inbox.close_transfer(collective, None),
                Owner::Whole(whole) => self.inbox.close_part(whole, None, None),
                Owner::User | Owner::Nobody => unreachable!("a held send is a part"),
            }
        }
    }
}
