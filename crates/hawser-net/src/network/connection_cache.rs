//! The connection cache: holds the number of paths to a limit, by closing those that were used least recently.
//!
//! A link needs a *place* to dial, and keeps it for as long as it has a path or seeks one. Without a free place it is
//! queued, and the next poll evicts a path for it. An incoming connection takes one of a few places above the limit,
//! which evicts a path too. When those are taken as well, it is told to come back.
//!
//! Closing a path keeps its channel, so whichever side next has work dials again and carries on. The peer is sent a
//! `Close` frame first, which acknowledges all that it has sent. If that is lost, the peer finds the path stalled and
//! dials the same route again, which the user does not hear of.
//!
//! A path on a connectionless rail needs no place. It costs only memory, and has a far higher limit of its own.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use hawser_proto::Peer;

use super::Network;
use super::link::{Link, Path};
use crate::places::{Place, Places};
use crate::rail::PathStatus;

/// Until the runtime has worked out the host's own.
const DEFAULT_LIMIT: usize = 384;
/// Places whose links have no path yet. Each dial costs the connecting thread descriptors, and time in every turn.
const MAX_DIALS: usize = 384;
/// The same where they begin on datagrams, whose answers must fit this rank's receive slots.
const MAX_DIALS_BY_DATAGRAMS: usize = 32;
const CONNECTIONLESS_LIMIT: usize = 4096;
/// Of those, how many that are in use one review passes over.
const MOST_PASSED_OVER: usize = 8;
/// How long an eviction waits for the peer's answer, and how often those that wait are looked at.
const TICK: Duration = Duration::from_millis(50);
/// How long a `Close` frame gets to leave, and a peer to send the frame that it has dialled for.
const LONGEST_WAIT: Duration = Duration::from_millis(500);

/// Where a link is in the cache. From `Pathless` on, it has a place, unless its path is connectionless.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) enum Standing {
    #[default]
    Absent,
    Queued {
        turn: u64,
    },
    Pathless,
    /// It may have been used since. That is put right only when it comes up for eviction, so a use costs one store.
    Open {
        last_use: u64,
    },
    /// It is to be evicted once it is idle, unless it is used first.
    Draining {
        last_use: u64,
        since: Duration,
    },
    Closing {
        since: Duration,
    },
}

pub(super) struct ConnectionCache {
    limit: usize,
    places: Places,
    /// How many links have a place.
    held: usize,
    /// The links of each standing but `Absent` and `Pathless`.
    queued: BTreeMap<u64, Peer>,
    open: BTreeMap<u64, Peer>,
    /// Those that are `Open` on a connectionless rail.
    connectionless: BTreeMap<u64, Peer>,
    starts_on_datagrams: bool,
    most_promoted: usize,
    draining: BTreeSet<Peer>,
    closing: BTreeSet<Peer>,
    /// Since the last tick.
    has_freed: bool,
    has_admitted: bool,
    /// A standing has changed since the last review.
    pub needs_review: bool,
    pub next_tick: Option<Duration>,
}

impl ConnectionCache {
    pub fn new(places: Places) -> Self {
        let mut cache = Self {
            limit: 0,
            places,
            held: 0,
            queued: BTreeMap::new(),
            open: BTreeMap::new(),
            connectionless: BTreeMap::new(),
            starts_on_datagrams: false,
            most_promoted: 0,
            draining: BTreeSet::new(),
            closing: BTreeSet::new(),
            has_freed: false,
            has_admitted: false,
            needs_review: false,
            next_tick: None,
        };
        cache.set_limit(DEFAULT_LIMIT);
        cache
    }

    pub fn set_limit(&mut self, limit: usize) {
        self.limit = limit;
        // Room for connections that arrive while others are being closed.
        self.places.set_capacity(limit.saturating_add(limit.div_ceil(16).max(4)));
        self.needs_review = self.held > 0;
    }

    pub fn set_most_promoted(&mut self, most: usize) {
        (self.starts_on_datagrams, self.most_promoted) = (true, most);
        self.places.set_most_promoted(most);
    }

    /// Where most dials end in a path that needs no place, a few places serve them all in turn.
    fn limit_beside_datagrams(&self) -> Option<usize> {
        (!self.connectionless.is_empty()).then(|| self.limit - self.limit.div_ceil(4))
    }

    /// Whether one more connection would evict none.
    pub fn has_room(&self) -> bool {
        self.held + self.queued.len() < self.limit_beside_datagrams().unwrap_or(self.limit)
    }

    /// Whether more places are wanted than there will be once the evictions under way have ended.
    fn is_short_of_places(&self) -> bool {
        match self.limit_beside_datagrams() {
            Some(limit) if self.queued.is_empty() => self.open.len() > limit.max(1),
            Some(limit) => self.open.len() > limit,
            None => self.held + self.queued.len() - self.draining.len() - self.closing.len() > self.limit,
        }
    }

    fn move_to(&mut self, link: &mut Link, standing: Standing) {
        match std::mem::replace(&mut link.standing, standing) {
            Standing::Absent | Standing::Pathless => {}
            Standing::Queued { turn } => _ = self.queued.remove(&turn),
            Standing::Open { last_use } => {
                _ = self.open.remove(&last_use).or_else(|| self.connectionless.remove(&last_use))
            }
            Standing::Draining { .. } => _ = self.draining.remove(&link.peer),
            Standing::Closing { .. } => _ = self.closing.remove(&link.peer),
        }
        match standing {
            Standing::Absent | Standing::Pathless => {}
            Standing::Queued { turn } => _ = self.queued.insert(turn, link.peer),
            Standing::Open { last_use } if link.is_connectionless() => {
                _ = self.connectionless.insert(last_use, link.peer)
            }
            Standing::Open { last_use } => _ = self.open.insert(last_use, link.peer),
            Standing::Draining { .. } => _ = self.draining.insert(link.peer),
            Standing::Closing { .. } => _ = self.closing.insert(link.peer),
        }
        self.needs_review = true;
    }

    fn give(&mut self, link: &mut Link, place: Place) {
        link.place = Some(place);
        self.held += 1;
        self.move_to(link, Standing::Pathless);
    }

    /// Gives the link a place if it needs one, even beyond the limit.
    pub fn force_in(&mut self, link: &mut Link) {
        if link.place.is_none() && !link.is_connectionless() {
            self.give(link, self.places.take(link.peer));
        }
    }

    fn try_admit(&mut self, link: &mut Link) -> bool {
        let dials = self.held - self.open.len() - self.draining.len() - self.closing.len();
        let most_dials = if self.starts_on_datagrams { MAX_DIALS_BY_DATAGRAMS } else { MAX_DIALS };
        let has_room = self.held - self.closing.len() < self.limit && dials < most_dials;
        let Some(place) = has_room.then(|| self.places.try_take(link.peer)).flatten() else { return false };
        self.give(link, place);
        self.has_admitted = true;
        true
    }

    /// Whether the link may dial. If not it is queued, and will be flushed when its turn comes.
    pub fn admit_or_queue(&mut self, link: &mut Link) -> bool {
        if link.standing == Standing::Absent && !(self.queued.is_empty() && self.try_admit(link)) {
            let turn = self.queued.last_key_value().map_or(0, |(turn, _)| turn + 1);
            self.move_to(link, Standing::Queued { turn });
        }
        link.place.is_some() || link.is_connectionless()
    }

    /// For a link that has just got a path, or has just lost one.
    pub fn note_path(&mut self, link: &mut Link) {
        self.force_in(link);
        if link.is_connectionless() && link.place.take().is_some() {
            (self.held, self.has_freed) = (self.held - 1, true);
        }
        let has_path = link.path.is_some();
        self.move_to(
            link,
            if has_path { Standing::Open { last_use: link.last_use } } else { Standing::Pathless },
        );
    }
}

impl Link {
    fn is_connectionless(&self) -> bool {
        self.path.as_ref().is_some_and(|path| path.is_connectionless)
    }

    pub(super) fn is_closing(&self) -> bool {
        matches!(self.standing, Standing::Closing { .. })
    }

    /// Whether closing the path would interrupt nothing that this side knows of.
    fn is_idle(&self, now: Duration) -> bool {
        let is_unused = |since| now - since < LONGEST_WAIT;
        let is_needed = self
            .path
            .as_ref()
            .is_some_and(|path| path.grants > 0 || path.unused_since.is_some_and(is_unused));
        !(is_needed || self.is_waiting() || self.recovery.is_busy())
    }
}

impl Network {
    /// Before a flush: follows up whatever has become of a link that is not simply open.
    #[inline]
    pub(super) fn update_standing(&mut self, peer: Peer) {
        if !matches!(self.state.links.entry(peer).standing, Standing::Open { .. }) {
            self.update_unusual_standing(peer);
        }
    }

    #[cold]
    fn update_unusual_standing(&mut self, peer: Peer) {
        let link = self.state.links.entry(peer);
        // A path whose `Close` frame is queued cannot take new work.
        if link.is_closing() && link.is_waiting() {
            self.close_path(peer);
        }
        let (link, cache) = (self.state.links.entry(peer), &mut self.connections);
        let seeks_path = link.recovery.is_busy() || link.is_waiting() && link.recovery.outage.is_some();
        match link.standing {
            Standing::Queued { .. } if !link.is_waiting() => cache.move_to(link, Standing::Absent),
            Standing::Pathless if !seeks_path => {
                (link.place, cache.held, cache.has_freed) = (None, cache.held - 1, true);
                cache.move_to(link, Standing::Absent);
            }
            Standing::Draining { last_use, .. }
                if link.last_use != last_use || link.is_idle((self.clock)()) =>
            {
                cache.note_path(link)
            }
            _ => {}
        }
        self.state.links.forget_if_not_waiting(peer);
    }

    /// Evicts as many paths as are wanted, and lets queued links dial in their place.
    #[cold]
    pub(super) fn review_connections(&mut self, now: Duration) {
        if self.connections.next_tick.take_if(|due| *due <= now).is_some() {
            self.tick(now);
        }
        self.evict_connectionless(now);
        self.state.links.sweep().into_iter().for_each(|peer| self.connector.forget(peer));
        let (links, cache) = (&mut self.state.links, &mut self.connections);
        while cache.is_short_of_places()
            && let Some((&last_use, &peer)) = cache.open.first_key_value()
        {
            let link = links.entry(peer);
            if link.last_use != last_use {
                cache.note_path(link);
                continue;
            }
            if link.is_idle(now) {
                link.channel.announce_close();
                cache.move_to(link, Standing::Closing { since: now });
            } else {
                link.channel.request_ack();
                cache.move_to(link, Standing::Draining { last_use, since: now });
            }
            links.enqueue(peer);
        }
        while let Some((_, &peer)) = cache.queued.first_key_value()
            && cache.try_admit(links.entry(peer))
        {
            links.entry(peer).recovery.begin_outage(now);
            links.enqueue(peer);
        }
        let is_settled = cache.queued.is_empty() && cache.draining.is_empty() && cache.closing.is_empty();
        if is_settled && cache.held <= cache.limit {
            cache.next_tick = None;
        } else if cache.next_tick.is_none() {
            (cache.next_tick, cache.has_freed, cache.has_admitted) = (Some(now + TICK), false, false);
        }
        cache.needs_review = false;
    }

    fn evict_connectionless(&mut self, now: Duration) {
        let mut passed_over = 0;
        while self.connections.connectionless.len() > CONNECTIONLESS_LIMIT && passed_over < MOST_PASSED_OVER {
            let (&last_use, &peer) =
                self.connections.connectionless.first_key_value().expect("there are many");
            let link = self.state.links.entry(peer);
            if link.last_use != last_use {
                self.connections.note_path(link);
            } else if link.is_idle(now) {
                self.close_at_once(peer);
            } else {
                passed_over += 1;
                self.connections.note_path(self.state.links.touch(peer));
            }
        }
    }

    /// For an idle path. A peer that misses the `Close` frame finds the path stalled, and dials the same route.
    fn close_at_once(&mut self, peer: Peer) {
        self.state.links.entry(peer).channel.announce_close();
        _ = self.feed_path(peer);
        self.close_path(peer);
        self.update_standing(peer);
    }

    /// Whether a busy peer may have a connection now. If all are taken, one that has not been used `since` that number is
    /// evicted, and the peer gets its turn when it is next busy.
    pub(super) fn make_room_to_promote(&mut self, since: u64) -> bool {
        let (links, cache) = (&mut self.state.links, &mut self.connections);
        if cache.held < cache.most_promoted {
            return true;
        }
        while let Some((&last_use, &peer)) =
            cache.open.first_key_value().filter(|(last_use, _)| **last_use < since)
        {
            let link = links.entry(peer);
            if link.last_use == last_use {
                if cache.most_promoted > 0 && link.is_idle((self.clock)()) {
                    link.channel.announce_close();
                    cache.move_to(link, Standing::Closing { since: (self.clock)() });
                    links.enqueue(peer);
                }
                break;
            }
            cache.note_path(link);
        }
        false
    }

    /// Ends the evictions whose peers have not answered. Only those under way are looked at.
    fn tick(&mut self, now: Duration) {
        // Busy or stopped peers must not shut the others out, so a few get in beyond the limit.
        let (links, cache) = (&mut self.state.links, &mut self.connections);
        let passes = if cache.starts_on_datagrams { 1 } else { cache.limit.div_ceil(64) };
        if cache.closing.is_empty() {
            cache.places.set_passes(if cache.has_freed { 0 } else { passes });
        }
        if !cache.has_admitted && (cache.closing.is_empty() || cache.has_freed) {
            for peer in Vec::from_iter(cache.queued.values().copied().take(passes)) {
                cache.force_in(links.entry(peer));
                links.entry(peer).recovery.begin_outage(now);
                links.enqueue(peer);
            }
        }
        for peer in Vec::from_iter(cache.draining.iter().chain(&cache.closing).copied()) {
            let standing = self.state.links.entry(peer).standing;
            match standing {
                // It goes to the back, so that another is tried.
                Standing::Draining { since, .. } if now - since >= TICK => {
                    self.connections.note_path(self.state.links.touch(peer))
                }
                Standing::Closing { since }
                    if now - since >= LONGEST_WAIT || now - since >= TICK && !self.is_still_sending(peer) =>
                {
                    self.close_path(peer);
                    // Otherwise this review would still count its place.
                    self.update_standing(peer);
                }
                _ => {}
            }
        }
    }

    fn is_still_sending(&mut self, peer: Peer) -> bool {
        let link = self.state.links.entry(peer);
        let is_stuck = |rail| {
            self.rails[rail]
                .check_path(peer)
                .is_ok_and(|status| matches!(status, PathStatus::Stuck | PathStatus::Congested))
        };
        link.channel.has_unwritten() || link.path.as_ref().map(|path| path.rail).is_some_and(is_stuck)
    }

    /// For a path that is about to be closed. If the peer has asked for that over RDMA, it would not notice, so it is
    /// told. Should this be lost, it only keeps its end for a tick.
    pub(super) fn answer_close(&mut self, peer: Peer) {
        let link = self.state.links.entry(peer);
        let is_asked = |path: &Path| path.is_closed_by_peer && path.route.is_rdma();
        let is_closing = link.is_closing();
        if link.path.as_deref().is_some_and(is_asked) && !is_closing && !link.is_waiting() {
            link.channel.announce_close();
            _ = self.feed_path(peer);
        }
    }
}
