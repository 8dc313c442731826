//! Getting one-sided frames out, and counting the work that is unfinished.

use std::time::{Duration, Instant};

use hawser_data::UserBuf;
use hawser_net::{Network, Offer};
use hawser_proto::Peer;
use hawser_proto::envelope::{Envelope, FrameKind};
use rustc_hash::FxHashMap;
use zerocopy::IntoBytes;

use super::Windows;
use super::tally::Generation;
use super::wire::Verb;
use crate::engine::inbox::{Chore, Inbox};
use crate::engine::links::Route;
use crate::objects::Slab;
use crate::{Engine, RequestId, WinId};

/// Small enough for both ends of a ring to copy at once.
const RING_PIECE_BYTES: usize = 32 << 10;
/// A neighbour inside MPI answers well within this. After it, its service thread is woken.
const FIRST_NUDGE: Duration = Duration::from_micros(20);
const LONGEST_NUDGE: Duration = Duration::from_millis(50);
const POLLS_PER_LOOK: u32 = 8;
/// Tells our tokens from those of requests, at the network.
const TOKEN: u64 = 1 << 63;

/// One piece of unfinished work, from [`Engine::open`] to [`Inbox::close`].
pub(crate) struct Open {
    window: WinId,
    rank: i32,
    peer: Peer,
    request: Option<RequestId>,
    /// In the window's tally, and in the target's.
    generations: [Generation; 2],
}

pub(crate) enum Payload {
    Bytes(Vec<u8>),
    Memory(UserBuf),
}

/// A frame that has yet to leave.
pub(crate) struct Outgoing {
    envelope: Envelope,
    payload: Payload,
    /// Ends when it has.
    open: Option<Open>,
}

/// A transfer that the network makes.
pub(crate) enum Bulk {
    Own(Open),
    /// In this rank's part of a window, for another rank.
    Served(WinId, Generation),
}

/// What the inbox wants done, with the rank that it concerns.
pub(crate) struct Task(WinId, i32, Job);

pub(super) enum Job {
    Send(Verb, Vec<u8>),
    /// Answers a get straight from the window.
    Answer(UserBuf),
    Pull(Offer, UserBuf, Bulk),
}

/// A neighbour that owes us something.
struct Debtor {
    local: u16,
    open: u32,
    silent_since: Option<Instant>,
    patience: Duration,
}

pub(super) struct Traffic {
    bulk: Slab<Bulk>,
    debtors: FxHashMap<Peer, Debtor>,
    polls: u32,
}

impl Default for Traffic {
    fn default() -> Self {
        Self { bulk: Slab::from_iter([]), debtors: FxHashMap::default(), polls: 0 }
    }
}

impl Traffic {
    pub fn heard_from(&mut self, peer: Peer) {
        if let Some(debtor) = self.debtors.get_mut(&peer) {
            (debtor.silent_since, debtor.patience) = (None, FIRST_NUDGE);
        }
    }
}

impl Windows {
    #[inline(always)]
    pub(crate) fn awaits_neighbours(&self) -> bool {
        !self.traffic.debtors.is_empty()
    }

    pub(super) fn lend(&mut self, window: WinId) -> Bulk {
        Bulk::Served(window, self.table[window.0].lent.begin())
    }

    fn token(&mut self, bulk: Bulk) -> u64 {
        TOKEN | u64::from(self.traffic.bulk.insert(bulk))
    }
}

impl Inbox {
    pub(super) fn order(&mut self, window: WinId, rank: i32, job: Job) {
        self.chores.push_back(Chore::OneSided(Box::new(Task(window, rank, job))));
    }

    pub(super) fn close(&mut self, Open { window, rank, peer, request, generations }: Open) {
        let Windows { table, traffic, .. } = &mut self.windows;
        let window = &mut table[window.0];
        window.tally.end(generations[0]);
        let target = window.target(rank);
        target.tally.end(generations[1]);
        target.has_bulk &= target.tally.open > 0;
        if let Some(debtor) = traffic.debtors.get_mut(&peer) {
            debtor.open -= 1;
            if debtor.open == 0 {
                traffic.debtors.remove(&peer);
            }
        }
        if let Some(request) = request {
            self.complete(request);
        }
    }

    /// The network is done with an offer or a pull.
    pub(in crate::engine) fn finish_bulk(&mut self, token: u64) {
        if token & TOKEN == 0 {
            return self.complete(RequestId(token as u32));
        }
        match self.windows.traffic.bulk.take(token as u32).expect("a transfer ends once") {
            Bulk::Own(open) => self.close(open),
            Bulk::Served(window, generation) => self.windows.table[window.0].lent.end(generation),
        }
    }
}

impl Engine {
    fn peer_of(&self, window: WinId, rank: i32) -> Peer {
        self.inbox.windows.table[window.0].group.peers()[rank as usize]
    }

    pub(super) fn open(&mut self, id: WinId, rank: i32, request: Option<RequestId>) -> Open {
        let peer = self.peer_of(id, rank);
        let Windows { table, traffic, .. } = &mut self.inbox.windows;
        let generations = [table[id.0].tally.begin(), table[id.0].target(rank).tally.begin()];
        if let Route::Ring(local) = self.links.route(peer) {
            let new = Debtor { local, open: 0, silent_since: None, patience: FIRST_NUDGE };
            traffic.debtors.entry(peer).or_insert(new).open += 1;
        }
        Open { window: id, rank, peer, request, generations }
    }

    pub(super) fn post(&mut self, id: WinId, rank: i32, verb: Verb, payload: Payload, open: Option<Open>) {
        let envelope = self.inbox.windows.table[id.0].envelope(verb);
        let peer = self.peer_of(id, rank);
        self.send_one_sided(peer, Outgoing { envelope, payload, open });
        if let (true, Route::Ring(local)) = (verb.is_urgent(), self.links.route(peer)) {
            self.links.rings().segment().ring_doorbell(local.into());
        }
    }

    /// The longest payload for a rank that is a multiple of `unit`.
    pub(super) fn piece_bytes(&mut self, id: WinId, rank: i32, unit: usize) -> usize {
        let most = match self.links.route(self.peer_of(id, rank)) {
            Route::Ring(_) => self.links.rings().max_payload().min(RING_PIECE_BYTES),
            Route::Network | Route::Own => Network::MAX_BODY,
        };
        most - most % unit
    }

    /// Sends `data`, which is not empty, in as many frames as it takes.
    pub(super) fn stream(
        &mut self,
        (id, rank): (WinId, i32),
        verb: Verb,
        data: &UserBuf,
        unit: usize,
        mut open: Option<Open>,
    ) {
        let step = self.piece_bytes(id, rank, unit);
        for offset in (0..data.len()).step_by(step) {
            let len = step.min(data.len() - offset);
            let open = open.take_if(|_| offset + len == data.len());
            self.post(id, rank, verb, Payload::Memory(data.part(offset, len)), open);
        }
    }

    /// Whether `bytes` go better by the network's own bulk transfer, which spares copies and uses RDMA.
    pub(super) fn is_bulk(&self, id: WinId, rank: i32, bytes: usize) -> bool {
        bytes > Network::MAX_BODY && self.links.route(self.peer_of(id, rank)) == Route::Network
    }

    pub(super) fn offer(&mut self, id: WinId, rank: i32, data: UserBuf, bulk: Bulk) -> Offer {
        let (peer, token) = (self.peer_of(id, rank), self.inbox.windows.token(bulk));
        self.links.network().offer(peer, data, token)
    }

    pub(in crate::engine) fn do_one_sided(&mut self, Task(id, rank, job): Task) {
        match job {
            Job::Send(verb, bytes) => self.post(id, rank, verb, Payload::Bytes(bytes), None),
            Job::Answer(data) if self.is_bulk(id, rank, data.len()) => {
                let loan = self.inbox.windows.lend(id);
                let offer = self.offer(id, rank, data, loan);
                self.post(id, rank, Verb::AnswerOffered, Payload::Bytes(offer.as_bytes().into()), None);
            }
            Job::Answer(data) => self.stream((id, rank), Verb::Answer, &data, 1, None),
            Job::Pull(offer, into, bulk) => {
                let (peer, token, bytes) =
                    (self.peer_of(id, rank), self.inbox.windows.token(bulk), into.len());
                self.links.network().pull(peer, &offer, into, bytes, token);
            }
        }
    }

    /// False if the transport is full.
    pub(in crate::engine) fn try_one_sided(&mut self, to: Peer, frame: &mut Outgoing) -> bool {
        let sent = match &frame.payload {
            Payload::Bytes(bytes) if to == self.me() => {
                self.inbox.accept_one_sided(to, frame.envelope, bytes);
                true
            }
            Payload::Bytes(bytes) => self.links.try_bytes(to, FrameKind::OneSided, frame.envelope, bytes),
            Payload::Memory(data) => self.links.try_frame(to, FrameKind::OneSided, frame.envelope, data),
        };
        if let Some(open) = frame.open.take_if(|_| sent) {
            self.inbox.close(open);
        }
        sent
    }

    /// Wakes the service threads of neighbours that are slow to answer. It goes by each one's own silence,
    /// because traffic from others must not put that off.
    #[inline(never)]
    pub(in crate::engine) fn nudge_targets(&mut self) {
        let traffic = &mut self.inbox.windows.traffic;
        traffic.polls = traffic.polls.wrapping_add(1);
        if !traffic.polls.is_multiple_of(POLLS_PER_LOOK) {
            return;
        }
        let now = Instant::now();
        for debtor in traffic.debtors.values_mut() {
            if now - *debtor.silent_since.get_or_insert(now) > debtor.patience {
                (debtor.silent_since, debtor.patience) = (Some(now), LONGEST_NUDGE.min(4 * debtor.patience));
                self.links.rings().segment().ring_doorbell(debtor.local.into());
            }
        }
    }
}
