//! Moving a channel to another path: the one operation behind first connection, failover and failback.
//!
//! The side that has work and no working path dials. Both sides may do so at once. So each dial has an incarnation
//! above any that its side has seen, odd on one side and even on the other, and both ends keep the path with the
//! highest. Crossed dials thus agree on one path with no further message.
//!
//! Invariant: a link that waits for something has a dial or a timer pending, or is queued in the connection cache.
//!
//! The side that suspected a route reports the failover, once a dial has confirmed the suspicion. The side that
//! chose a lesser route retries the better one. A route that carried no traffic, such as one that is dead from the
//! start, is reported when it has failed twice, or at once if that leaves TCP in place of RDMA.

use std::hash::BuildHasher;
use std::io;
use std::time::Duration;

use hawser_proto::Peer;
use hawser_proto::checksum::DAMAGED;
use hawser_proto::frame::Seq;
use rustc_hash::FxBuildHasher;

use super::link::{Link, Path};
use super::liveness::ERROR_SCORE;
use super::{Network, State, Usage};
use crate::lane::Lane;
use crate::rail::{ConnectorEvent, DialResult, NewPath, PeerStatus, device_removed};
use crate::route::{Dial, Purpose, Route, RouteFailure, Strikes};
use crate::{Notice, PathEvent};

/// The least pause between dials. A peer that has closed a path usually has a new one on its way within this.
const SHORTEST_PAUSE: Duration = Duration::from_millis(30);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);
/// After a peer has had no room for a path. It doubles each time, up to about half a second.
const FIRST_PAUSE_IF_FULL: Duration = Duration::from_millis(2);
/// The most that one dial adds to an outage. If it took longer, one of the two processes was stopped.
const LONGEST_ROUND: Duration = Duration::from_secs(5);
/// A shorter outage of every route is not worth a message of its own.
const REPORT_AFTER: Duration = Duration::from_secs(2);
/// How long a dead peer goes unreported, so that the launcher, which knows how it ended, can report it first.
const DEAD_PEER_GRACE: Duration = Duration::from_secs(5);
/// Between two attempts to tell a peer of our new address.
const LIST_ROUTES_PAUSE: Duration = Duration::from_secs(5);
/// After this many new paths that carried nothing, connecting no longer counts as success.
const MAX_ALARMS_WITHOUT_PROGRESS: u32 = 4;
/// Crossed dials can make the peer close this many paths in a row. Any more are blamed on the route.
const MAX_CLOSES_WITHOUT_PROGRESS: u32 = 3;

/// What a link knows about its routes.
#[derive(Default)]
pub(super) struct Recovery {
    /// A dial with `Purpose::Connect` is under way.
    pub dialling: bool,
    /// A dial with any other purpose is under way. It never delays one that is needed.
    pub improving: bool,
    /// Rises with each check that finds the path stuck, and falls with each other one.
    pub stall_score: u32,
    /// The routes to fail back to: those that are better than the path's, if this side chose that.
    pub better: Vec<Route>,
    /// The routes to stripe over, once a dial has listed them.
    pub stripe_routes: Option<Vec<Route>>,
    /// Set from the first dial or alarm until the link next makes progress.
    pub outage: Option<Box<Outage>>,
    /// The highest incarnation seen or tried.
    pub incarnation: u32,
    /// The route that raised an alarm, until the link has a working path again.
    suspect: Option<Box<RouteFailure>>,
    /// When the stall began that may raise an alarm, or has.
    stuck_since: Option<Duration>,
    /// When to list the routes again, after an address has changed.
    list_routes_at: Option<Duration>,
    reported_unreachable: bool,
}

/// A time in which a link has had work and has made no progress.
#[derive(Default)]
pub(super) struct Outage {
    lasted: Duration,
    /// For how long the dials have found the peer dead.
    refused_for: Duration,
    counted_until: Duration,
    next_dial: Duration,
    alarms: u32,
    closings: u32,
    /// How often the peer has had no room.
    refusals: u32,
    strikes: Strikes,
}

impl Recovery {
    pub fn raise_alarm(&mut self, failure: RouteFailure, now: Duration) {
        let outage = self.outage(now);
        outage.alarms += 1;
        outage.strikes.add(&failure.route);
        self.suspect.get_or_insert(Box::new(failure));
    }

    pub fn note_stuck(&mut self, since: Duration) {
        self.stuck_since.get_or_insert(since);
    }

    pub fn note_moving(&mut self) {
        self.stall_score = self.stall_score.saturating_sub(1);
        self.stuck_since.take_if(|_| self.suspect.is_none());
    }

    pub fn seeks_better(&self) -> bool {
        !self.better.is_empty() || self.list_routes_at.is_some()
    }

    pub fn is_busy(&self) -> bool {
        self.dialling || self.improving
    }

    /// Whether it knows nothing that a link without a path would miss, but for the incarnation.
    pub fn is_at_rest(&self) -> bool {
        !self.is_busy() && self.outage.is_none() && self.suspect.is_none() && !self.reported_unreachable
    }

    pub fn alarms_without_progress(&self) -> u32 {
        self.outage.as_ref().map_or(0, |outage| outage.alarms)
    }

    /// For a link that is about to dial.
    pub fn begin_outage(&mut self, now: Duration) {
        self.outage(now);
    }

    fn outage(&mut self, now: Duration) -> &mut Outage {
        self.outage.get_or_insert_with(|| Box::new(Outage { counted_until: now, ..Outage::default() }))
    }
}

impl Network {
    /// For a link with no working path.
    #[cold]
    pub(super) fn dial_if_due(&mut self, peer: Peer, now: Duration) {
        let link = self.state.links.entry(peer);
        if link.recovery.dialling || !link.is_waiting() || !self.connections.admit_or_queue(link) {
            return;
        }
        let due = link.recovery.outage(now).next_dial;
        if due <= now {
            let suspect = link.recovery.suspect.as_ref().map(|suspect| suspect.route.clone());
            let strikes = link.recovery.outage(now).strikes.clone();
            self.dial(peer, Purpose::Connect { suspect, strikes });
        } else if link.path.is_none() {
            self.state.set_timer(peer, due);
        }
    }

    /// Tries the better routes whose back-off is over.
    pub(super) fn fail_back_if_due(&mut self, peer: Peer, now: Duration) {
        let link = self.state.links.entry(peer);
        if link.recovery.is_busy() || link.working_route().is_none() {
            return;
        }
        if link.recovery.list_routes_at.take_if(|due| *due <= now).is_some() {
            return self.dial(peer, Purpose::ListRoutes);
        }
        let (recovery, Some(host)) = (&link.recovery, &link.host) else { return };
        let due = recovery.better.iter().filter(|route| self.health.claim(host, route, now));
        let to = Vec::from_iter(due.cloned());
        if !to.is_empty() {
            self.dial(peer, Purpose::Failback { to });
        }
    }

    pub(super) fn dial(&mut self, peer: Peer, purpose: Purpose) {
        let link = self.state.links.entry(peer);
        self.connections.force_in(link);
        let prefers_connection = match &purpose {
            Purpose::Connect { suspect, .. } => suspect.as_ref().is_some_and(Route::is_rdma),
            Purpose::Promote { .. } => true,
            _ => link.working_route().is_some_and(Route::is_rdma),
        } || peer.lane() > 0;
        let recovery = &mut link.recovery;
        match purpose {
            Purpose::Connect { .. } => {
                recovery.dialling = true;
                self.state.redials += u64::from(link.channel.position() != [Seq(0); 2]);
            }
            _ => recovery.improving = true,
        }
        recovery.incarnation = (recovery.incarnation / 2 + 1) * 2 + u32::from(self.state.me < peer.rank());
        let (incarnation, health) = (recovery.incarnation, self.health.clone());
        self.connector.dial(Dial { peer, incarnation, purpose, health, prefers_connection });
    }

    pub(super) fn take_events(&mut self) {
        let now = (self.clock)();
        for event in self.connector.take_events() {
            match event {
                // Dropping the outcome closes its connection.
                ConnectorEvent::Accepted(NewPath { peer, .. }, _)
                | ConnectorEvent::NoTransport { peer, .. }
                    if self.has_failed(peer) => {}
                ConnectorEvent::Dialled(dialled) if self.has_failed(dialled.peer) => {}
                // The handshake's place is kept until the link has its own.
                ConnectorEvent::Accepted(path, _place) => {
                    let peer = path.peer;
                    if !self.state.links.entry(peer).outranks(&path) {
                        self.note_route_left_by_peer(peer, &path.route, now);
                    }
                    self.adopt_path(path, Some(now), now);
                    self.resolve_alarm(peer, now);
                }
                ConnectorEvent::Dialled(dialled) => self.dial_ended(*dialled, now),
                ConnectorEvent::Notice(notice) => self.state.notices.push(notice),
                ConnectorEvent::Rail { index, rail } => self.replace_rail(index, rail, now),
                ConnectorEvent::NewRoutes(only) => {
                    let concerns = |peer: Peer| peer.lane() == 0 && only.is_none_or(|only| only == peer);
                    for peer in self.state.links.peers_where(|link| concerns(link.peer) && !link.has_failed) {
                        self.state.links.entry(peer).recovery.list_routes_at = Some(now);
                        self.schedule_check(peer);
                    }
                }
                ConnectorEvent::NoTransport { peer, host, reason } => {
                    self.state.links.entry(peer).host = Some(host);
                    self.state.give_up(peer, reason);
                }
            }
        }
    }

    /// Records what a dial has learnt about the routes, and takes its path.
    fn dial_ended(&mut self, dialled: DialResult, now: Duration) {
        let DialResult {
            peer,
            purpose,
            host,
            routes,
            stripe_routes,
            expected,
            failures,
            obstacle,
            peer_status,
            path,
        } = dialled;
        let is_dead = peer_status == PeerStatus::Dead;
        if !routes.is_empty() {
            self.state.links.entry(peer.rank()).recovery.stripe_routes =
                Some(if is_dead { Vec::new() } else { stripe_routes });
        }
        let link = self.state.links.entry(peer);
        let (in_use, connected) = (link.working_route().cloned(), path.is_some());
        let is_outranked = path.as_ref().is_some_and(|path| link.outranks(path));
        link.host = host.or(link.host.take());
        let (recovery, needed) = (&mut link.recovery, matches!(purpose, Purpose::Connect { .. }));
        *(if needed { &mut recovery.dialling } else { &mut recovery.improving }) = false;
        // A route is marked as down only if the peer is known to be up, or a dead peer would mark them all.
        let mut dead = Vec::new();
        if let Some(host) = link.host.as_ref().filter(|_| connected || !(needed || is_dead)) {
            for failure in &failures {
                if !needed && expected.contains(&failure.route) && self.health.is_down(host, &failure.route) {
                    dead.push(failure.clone());
                }
                self.health.mark_down(host, &failure.route, now);
            }
            let is_main_path = peer.lane() == 0 && !is_outranked;
            if is_main_path
                && recovery.suspect.is_none()
                && path.as_ref().is_some_and(|path| path.route.is_tcp())
            {
                dead.extend(self.health.reason_for_tcp(host, &routes, &failures));
            }
        }
        if is_dead {
            recovery.better.clear();
        }
        // An MTU black hole explains more than the stall that raised the alarm.
        if let Some(suspect) = &mut recovery.suspect
            && failures.iter().any(|failure| {
                failure.route == suspect.route && failure.cause == RouteFailure::MTU_BLACK_HOLE
            })
        {
            suspect.cause = RouteFailure::MTU_BLACK_HOLE.into();
        }
        if let Some(path) = path {
            recovery.suspect.take_if(|suspect| suspect.route == path.route);
            // Only lane 0 fails back: striping picks the routes of the others. A path that loses to the one in use
            // says nothing about which routes are better than that.
            if peer.lane() == 0 && !is_outranked {
                recovery.better = routes.into_iter().take_while(|route| *route != path.route).collect();
                // Only being busy earns it a connection again.
                recovery.better.retain(|better| !(better.is_rdma() && path.route.is_ud()));
            }
            let left = match purpose {
                Purpose::LeaveSlow { from, .. } => Some((from, "it keeps stalling")),
                Purpose::LeaveDamaging { from, .. } => Some((from, DAMAGED)),
                _ => None,
            };
            if let Some((route, cause)) = left {
                recovery.suspect.get_or_insert(Box::new(RouteFailure { route, cause: cause.into() }));
            }
            self.adopt_path(path, None, now);
        } else if matches!(purpose, Purpose::ListRoutes) {
            match in_use.filter(|_| obstacle.is_none()) {
                Some(in_use) => {
                    recovery.better = routes.into_iter().take_while(|route| *route != in_use).collect()
                }
                None => recovery.list_routes_at = Some(now + LIST_ROUTES_PAUSE),
            }
        }
        // A failed dial for a better route has shown nothing about the path in use.
        if needed || connected {
            self.resolve_alarm(peer, now);
        }
        dead.iter().for_each(|failure| self.report_dead_route(peer.rank(), failure));
        if needed && peer_status == PeerStatus::Full {
            self.come_back_later(peer, now);
        } else if needed && !(is_dead && self.drop_if_disconnected(peer)) {
            self.count_outage(peer, &failures, obstacle, peer_status, now);
        }
        self.state.links.enqueue(peer);
    }

    fn report_dead_route(&mut self, rank: Peer, RouteFailure { route, cause }: &RouteFailure) {
        let link = self.state.links.entry(rank);
        if let (Some(host), Some(in_use)) = (&link.host, link.working_route())
            && in_use != route
            && self.health.mark_reported(host, route)
        {
            let change = PathEvent::FailedOver {
                from: route.to_string(),
                cause: cause.clone(),
                to: in_use.to_string(),
            };
            // It was dead when the dial began.
            self.state.report(rank, change, LONGEST_ROUND);
        }
    }

    /// For a peer that has no room. It has answered, so this is no outage. It has no path to us either, so if ours
    /// raised an alarm, the peer had closed it, and no route is to blame.
    fn come_back_later(&mut self, peer: Peer, now: Duration) {
        if self.state.links.entry(peer).working_route().is_some() {
            return;
        }
        self.close_path(peer);
        let (me, link) = (self.state.me, self.state.links.entry(peer));
        let refusals = link.recovery.outage.take().map_or(0, |outage| outage.refusals);
        (link.timer, link.recovery.suspect, link.recovery.stall_score) = (None, None, 0);
        if link.is_waiting() {
            let outage = link.recovery.outage(now);
            let longest = FIRST_PAUSE_IF_FULL * (1 << refusals.min(8));
            // Without jitter, those who were refused together would come back together, and few would get in.
            let jitter = FxBuildHasher.hash_one((now, me)) % 768;
            outage.next_dial = now + longest - longest / 1024 * jitter as u32;
            outage.refusals = refusals + 1;
        }
    }

    /// After a needed dial: adds its time to the outage, and then schedules the next dial or gives the peer up.
    fn count_outage(
        &mut self,
        peer: Peer,
        failures: &[RouteFailure],
        obstacle: Option<String>,
        peer_status: PeerStatus,
        now: Duration,
    ) {
        let link = self.state.links.entry(peer);
        if !link.is_waiting() {
            link.recovery.outage = None;
            return;
        }
        let (route, recovery) = (link.working_route().cloned(), &mut link.recovery);
        let (connected, is_dead, host_is_silent) =
            (route.is_some(), peer_status == PeerStatus::Dead, peer_status == PeerStatus::Silent);
        let Some(outage) = &mut recovery.outage else { return };
        let round = LONGEST_ROUND.min(now - std::mem::replace(&mut outage.counted_until, now));
        outage.lasted += round;
        outage.refused_for = if is_dead { outage.refused_for + round } else { Duration::ZERO };
        if connected && outage.alarms < MAX_ALARMS_WITHOUT_PROGRESS {
            return;
        }
        outage.next_dial = now + (outage.lasted / 4).clamp(SHORTEST_PAUSE, LONGEST_PAUSE);
        // Give up only after a dial that began when the patience had run out, and not while a new path is untried.
        let is_hopeless = outage.lasted - round >= self.patience
            && route.is_none_or(|route| outage.strikes.against(&route) > 0);
        if is_dead {
            if outage.refused_for >= DEAD_PEER_GRACE {
                self.state.give_up(peer, super::failure::HAS_ENDED.into());
            }
        } else if is_hopeless {
            let tried = failures.iter().map(|failure| format!("{}: {}", failure.route, failure.cause));
            let idle = connected.then(|| "connections open, but carry nothing".into());
            let advice = match link.host.as_ref().filter(|_| host_is_silent && !connected) {
                Some(host) => format!("{host} does not answer at all, and may be down. Check that host, and"),
                None => "Check".into(),
            };
            let problem = format!(
                "no path has worked for {:.0} s ({}). {advice} the links and firewalls between the two hosts, \
                 or wait longer with HAWSER_PATIENCE",
                outage.lasted.as_secs_f64(),
                Vec::from_iter(tried.chain(obstacle).chain(idle)).join("; ")
            );
            if !self.drop_if_disconnected(peer) {
                self.state.give_up(peer, problem);
            }
        } else if !connected
            && outage.lasted < self.patience
            && outage.lasted
                >= if peer_status == PeerStatus::Refuses { DEAD_PEER_GRACE } else { REPORT_AFTER }
            && let Some(RouteFailure { route, cause }) = recovery.suspect.as_deref().or(failures.first())
            && !std::mem::replace(&mut recovery.reported_unreachable, true)
        {
            let change =
                PathEvent::Unreachable { from: route.to_string(), cause: cause.clone(), host_is_silent };
            self.state.report(peer, change, Duration::ZERO);
        }
    }

    /// Once the link has a working path and no dial is pending: marks that route as up and any other suspect as
    /// down, and reports the failover or failback.
    pub(super) fn resolve_alarm(&mut self, peer: Peer, now: Duration) {
        let link = self.state.links.entry(peer);
        let Some(route) = link.working_route().filter(|_| !link.recovery.dialling).cloned() else { return };
        let (recovery, Some(host)) = (&mut link.recovery, &link.host) else { return };
        let was_left = self.health.mark_up(host, &route, now);
        if let Some(place) = recovery.better.iter().position(|better| *better == route) {
            recovery.better.truncate(place);
        }
        let was_unreachable = std::mem::take(&mut recovery.reported_unreachable);
        let stuck_for = recovery.stuck_since.take().map_or(Duration::ZERO, |since| now - since);
        match recovery.suspect.take().filter(|suspect| suspect.route != route) {
            Some(failure) => {
                self.health.mark_down(host, &failure.route, now);
                recovery.stall_score = 0;
                self.health.mark_reported(host, &failure.route);
                let (from, cause, to) = (failure.route.to_string(), failure.cause, route.to_string());
                self.state.report(peer, PathEvent::FailedOver { from, cause, to }, stuck_for);
            }
            None if was_left || was_unreachable => {
                self.state.report(peer, PathEvent::FailedBack { to: route.to_string() }, Duration::ZERO)
            }
            None => {}
        }
    }

    /// Closes a path that has reported an error, and dials if the link has work.
    #[cold]
    pub(super) fn path_failed(&mut self, peer: Peer, cause: &io::Error, now: Duration) {
        // Puts and gets leave with the path, and come back as frames only after this.
        let had_rdma = self.state.links.entry(peer).path.as_ref().is_some_and(|path| !path.rdma.is_empty());
        let Some(route) = self.close_path(peer) else { return };
        let link = self.state.links.entry(peer);
        link.timer = None;
        if !had_rdma && !link.is_waiting() {
            return;
        }
        // A peer that closes a path has moved to a better one, or has finished: the route is not to blame.
        use io::ErrorKind::{BrokenPipe, ConnectionReset, UnexpectedEof};
        let is_closed = matches!(cause.kind(), BrokenPipe | ConnectionReset | UnexpectedEof);
        let outage = link.recovery.outage(now);
        if is_closed {
            (outage.next_dial, outage.closings) = (now + SHORTEST_PAUSE, outage.closings + 1);
        }
        if !is_closed || outage.closings > MAX_CLOSES_WITHOUT_PROGRESS {
            link.recovery.stall_score += ERROR_SCORE;
            link.recovery.raise_alarm(RouteFailure { route, cause: cause.to_string() }, now);
        }
        self.dial_if_due(peer, now);
    }

    /// Replaces the link's path, unless that has the higher incarnation. `unused_since` is for one that the peer made.
    fn adopt_path(&mut self, new: NewPath, unused_since: Option<Duration>, now: Duration) {
        let link = self.state.links.entry(new.peer);
        link.recovery.incarnation = link.recovery.incarnation.max(new.incarnation);
        // The route has just carried a handshake. If its path loses to a crossed dial, now or when that ends, it
        // need not wait out its back-off.
        link.host.iter().for_each(|host| self.health.end_hold(host, &new.route, now));
        if link.outranks(&new) {
            return;
        }
        let NewPath { peer, incarnation, rail, route, device, connection } = new;
        self.close_path(peer);
        let rail_now = self.rails.get_mut(rail).ok_or_else(device_removed);
        let adopted =
            rail_now.and_then(|rail| rail.adopt(peer, connection).map(|()| rail.is_connectionless()));
        let usage = self.state.counter(route.transport(), device);
        let link = self.state.links.touch(peer);
        match adopted {
            Ok(is_connectionless) => {
                link.channel.set_sealing(self.connector.wants_checksums(&route));
                let mut path = Path::new(rail, incarnation, route, usage, unused_since);
                (path.is_connectionless, path.candidacy.busy_at) = (is_connectionless, link.last_use);
                path.acknowledged_at_check = link.channel.acknowledged();
                link.path = Some(Box::new(path));
            }
            Err(cause) => link.recovery.raise_alarm(RouteFailure { route, cause: cause.to_string() }, now),
        }
        link.timer = None;
        link.channel.restart();
        self.connections.note_path(link);
        self.state.links.enqueue(peer);
        self.renew_keys(peer);
    }

    /// Closes the link's path and fences its RDMA transfers. Returns its route.
    pub(super) fn close_path(&mut self, peer: Peer) -> Option<Route> {
        let link = self.state.links.entry(peer);
        let path = link.path.take()?;
        link.channel.restart();
        self.connections.note_path(link);
        let route = path.route.clone();
        self.close_on_rail(peer, *path);
        self.state.release_frames(peer);
        self.state.links.entry(peer).shrink();
        // The flush gives up the link's place, unless it seeks another path.
        self.state.links.enqueue(peer);
        Some(route)
    }
}

impl State {
    fn report(&mut self, peer: Peer, change: PathEvent, age: Duration) {
        if let Some(far_host) = self.links.entry(peer).host.clone() {
            self.notices.push(Notice::Link { far_host, change, age });
        }
    }

    /// The index of the device's entry in `usage`.
    fn counter(&mut self, transport: &'static str, device: String) -> usize {
        let known =
            self.usage.iter().position(|usage| usage.transport == transport && usage.device == device);
        known.unwrap_or_else(|| {
            self.usage.push(Usage { transport, device, bytes: 0, damaged: 0 });
            self.usage.len() - 1
        })
    }
}

impl Link {
    fn outranks(&self, new: &NewPath) -> bool {
        self.path.as_ref().is_some_and(|path| path.incarnation >= new.incarnation)
    }

    pub(super) fn working_route(&self) -> Option<&Route> {
        self.path.as_ref().filter(|path| !path.is_stalled).map(|path| &path.route)
    }
}
