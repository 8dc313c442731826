//! Moving a channel to another path: the one operation behind first connection, failover and fail-back.
//!
//! The side that waits and has no working path dials. Each dial has an incarnation above any that its
//! side has seen, odd or even by rank, and both ends keep the highest, so crossed dials settle on one path
//! with no further word. A link that waits always has a dial or a timer pending.
//!
//! The side that suspected a route tells the user, and only once a dial has confirmed the suspicion. The
//! side that settled for a lesser route goes back to the better one. A route that no traffic was on, as one
//! that is dead from the start, is told of when it fails for the second time.

use std::io;
use std::time::Duration;

use hawser_proto::Peer;

use super::link::{Link, Path};
use super::liveness::ERROR_SCORE;
use super::{Network, State, Usage};
use crate::lane::Lane;
use crate::rail::{Dialled, NewPath, Outcome, Presence, device_removed};
use crate::route::{Dial, Failure, Purpose, Route, Strikes};
use crate::{Notice, PathEvent};

/// Long enough for a peer's new path to turn up after it closed the old one.
const SHORTEST_PAUSE: Duration = Duration::from_millis(30);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);
/// No dial fails this slowly. A longer gap means that one of the two ranks was stopped, which costs no patience.
const LONGEST_ROUND: Duration = Duration::from_secs(5);
/// A shorter outage of every route is not worth a message of its own.
const TELL_AFTER: Duration = Duration::from_secs(2);
/// Gives the launcher, which knows how a rank ended, the first word.
const MOURNING: Duration = Duration::from_secs(5);
/// Between two attempts to tell a peer of our new address.
const SURVEY_PAUSE: Duration = Duration::from_secs(5);
/// After this many new paths that carried nothing, connecting no longer counts as success.
const MOST_FRUITLESS_ALARMS: u32 = 4;
/// Crossed dials can close this many paths in a row. More is the doing of the route.
const MOST_FRUITLESS_CLOSINGS: u32 = 3;

/// What a link knows about its routes.
#[derive(Default)]
pub(super) struct Recovery {
    /// A dial for any path is under way.
    pub dialling: bool,
    /// A dial for a better path is under way. It must never hold up the other kind.
    pub improving: bool,
    pub stall_score: u32,
    /// The routes that rank above the path's, if it was this side that passed them over.
    pub better: Vec<Route>,
    /// The routes that are as good as the best, once a dial has listed them.
    pub equals: Option<Vec<Route>>,
    /// Any progress ends it.
    pub outage: Option<Box<Outage>>,
    /// The highest incarnation seen or tried.
    incarnation: u32,
    /// The route behind an alarm that no working path has followed yet.
    suspect: Option<Box<Failure>>,
    /// When to list the routes anew.
    survey_at: Option<Duration>,
    told_stranded: bool,
}

#[derive(Default)]
pub(super) struct Outage {
    lasted: Duration,
    /// For this much of it, the peer's host has said that the peer is gone.
    refused_for: Duration,
    counted_until: Duration,
    next_dial: Duration,
    alarms: u32,
    closings: u32,
    strikes: Strikes,
}

impl Recovery {
    pub fn raise_alarm(&mut self, failure: Failure, now: Duration) {
        let outage = self.outage(now);
        outage.alarms += 1;
        outage.strikes.add(&failure.route);
        self.suspect.get_or_insert(Box::new(failure));
    }

    pub fn seeks_better(&self) -> bool {
        !self.better.is_empty() || self.survey_at.is_some()
    }

    pub fn is_busy(&self) -> bool {
        self.dialling || self.improving
    }

    pub fn fruitless_alarms(&self) -> u32 {
        self.outage.as_ref().map_or(0, |outage| outage.alarms)
    }

    fn outage(&mut self, now: Duration) -> &mut Outage {
        self.outage.get_or_insert_with(|| Box::new(Outage { counted_until: now, ..Outage::default() }))
    }
}

impl Network {
    /// For a link with no working path.
    #[cold]
    pub(super) fn dial_if_due(&mut self, peer: Peer, now: Duration) {
        let link = self.state.links.touch(peer);
        if link.recovery.dialling || !link.is_waiting() {
            return;
        }
        if link.path.is_none() && link.recovery.outage.is_none() && !self.crowd.admits(now) {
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

    pub(super) fn return_if_due(&mut self, peer: Peer, now: Duration) {
        let link = self.state.links.touch(peer);
        if link.recovery.is_busy() || link.working_route().is_none() {
            return;
        }
        if link.recovery.survey_at.take_if(|due| *due <= now).is_some() {
            return self.dial(peer, Purpose::Survey);
        }
        let (recovery, Some(host)) = (&link.recovery, &link.host) else { return };
        let due = recovery.better.iter().filter(|route| self.health.claim(host, route, now));
        let to = Vec::from_iter(due.cloned());
        if !to.is_empty() {
            self.dial(peer, Purpose::Return { to });
        }
    }

    pub(super) fn dial(&mut self, peer: Peer, purpose: Purpose) {
        let link = self.state.links.touch(peer);
        if link.path.is_none() && !matches!(purpose, Purpose::Connect { .. }) {
            self.crowd.count((self.clock)());
        }
        let recovery = &mut link.recovery;
        match purpose {
            Purpose::Connect { .. } => recovery.dialling = true,
            Purpose::Escape { .. } | Purpose::Return { .. } | Purpose::Survey => recovery.improving = true,
        }
        recovery.incarnation = (recovery.incarnation / 2 + 1) * 2 + u32::from(self.state.me < peer.rank());
        let (incarnation, health) = (recovery.incarnation, self.health.clone());
        self.connector.dial(Dial { peer, incarnation, purpose, health });
    }

    pub(super) fn take_outcomes(&mut self) {
        let now = (self.clock)();
        for outcome in self.connector.take_outcomes() {
            match outcome {
                // Dropping the outcome closes its connection.
                Outcome::Accepted(NewPath { peer, .. }) | Outcome::Impossible { peer, .. }
                    if self.has_failed(peer) => {}
                Outcome::Dialled(dialled) if self.has_failed(dialled.peer) => {}
                Outcome::Accepted(path) => {
                    let peer = path.peer;
                    self.crowd.count(now);
                    self.move_to(path, now);
                    self.settle(peer, now);
                }
                Outcome::Dialled(dialled) => self.dial_ended(*dialled, now),
                Outcome::Rail { index, rail } => self.replace_rail(index, rail),
                Outcome::NewRoutes(only) => {
                    let concerns = |peer: Peer| peer.lane() == 0 && only.is_none_or(|only| only == peer);
                    for peer in self.state.links.peers_where(|link| concerns(link.peer) && !link.has_failed) {
                        self.state.links.touch(peer).recovery.survey_at = Some(now);
                        self.keep_watch(peer);
                    }
                }
                Outcome::Impossible { peer, host, reason } => {
                    self.state.links.touch(peer).host = Some(host);
                    self.state.give_up(peer, reason);
                }
            }
        }
    }

    fn dial_ended(&mut self, dialled: Dialled, now: Duration) {
        let Dialled { peer, purpose, host, routes, equals, expected, failures, obstacle, presence, path } =
            dialled;
        let is_gone = presence == Presence::Gone;
        if !routes.is_empty() {
            self.state.links.touch(peer.rank()).recovery.equals =
                Some(if is_gone { Vec::new() } else { equals });
        }
        let link = self.state.links.touch(peer);
        let (in_use, connected) = (link.working_route().cloned(), path.is_some());
        let is_overtaken = path.as_ref().is_some_and(|path| link.has_overtaken(path));
        link.host = host.or(link.host.take());
        let (recovery, needed) = (&mut link.recovery, matches!(purpose, Purpose::Connect { .. }));
        *(if needed { &mut recovery.dialling } else { &mut recovery.improving }) = false;
        // A route is to blame only while another one shows that the peer is there.
        let mut dead = Vec::new();
        if let Some(host) = link.host.as_ref().filter(|_| connected || !(needed || is_gone)) {
            for failure in &failures {
                if !needed && expected.contains(&failure.route) && self.health.is_down(host, &failure.route) {
                    dead.push(failure);
                }
                self.health.lost(host, &failure.route, now);
            }
        }
        if is_gone {
            recovery.better.clear();
        }
        // That says more than the silence which raised the alarm.
        if let Some(suspect) = &mut recovery.suspect
            && failures
                .iter()
                .any(|failure| failure.route == suspect.route && failure.cause == Failure::NARROW)
        {
            suspect.cause = Failure::NARROW.into();
        }
        if let Some(path) = path {
            recovery.suspect.take_if(|suspect| suspect.route == path.route);
            // Other lanes are placed by the pulls that need them. A path that has been overtaken says nothing
            // of what is better than the one in use.
            if peer.lane() == 0 && !is_overtaken {
                recovery.better = routes.into_iter().take_while(|route| *route != path.route).collect();
            }
            if let Purpose::Escape { from, .. } = purpose {
                let cause = "it keeps stalling".into();
                recovery.suspect.get_or_insert(Box::new(Failure { route: from, cause }));
            }
            self.move_to(path, now);
        } else if matches!(purpose, Purpose::Survey) {
            match in_use.filter(|_| obstacle.is_none()) {
                Some(in_use) => {
                    recovery.better = routes.into_iter().take_while(|route| *route != in_use).collect()
                }
                None => recovery.survey_at = Some(now + SURVEY_PAUSE),
            }
        }
        // A dial that only looked elsewhere has shown nothing about the path.
        if needed || connected {
            self.settle(peer, now);
        }
        dead.into_iter().for_each(|failure| self.tell_of_dead_route(peer.rank(), failure));
        if needed && !(is_gone && self.write_off(peer)) {
            self.count_outage(peer, &failures, obstacle, presence, now);
        }
        self.state.links.enqueue(peer);
    }

    fn tell_of_dead_route(&mut self, rank: Peer, Failure { route, cause }: &Failure) {
        let link = self.state.links.touch(rank);
        if let (Some(host), Some(in_use)) = (&link.host, link.working_route())
            && in_use != route
            && self.health.tell(host, route)
        {
            let change = PathEvent::FailedOver {
                from: route.to_string(),
                cause: cause.clone(),
                to: in_use.to_string(),
            };
            self.state.tell(rank, change);
        }
    }

    /// After a dial for any path: sets the time of the next, or gives up.
    fn count_outage(
        &mut self,
        peer: Peer,
        failures: &[Failure],
        obstacle: Option<String>,
        presence: Presence,
        now: Duration,
    ) {
        let link = self.state.links.touch(peer);
        if !link.is_waiting() {
            link.recovery.outage = None;
            return;
        }
        let (route, recovery) = (link.working_route().cloned(), &mut link.recovery);
        let (connected, is_gone, host_is_silent) =
            (route.is_some(), presence == Presence::Gone, presence == Presence::Silent);
        let Some(outage) = &mut recovery.outage else { return };
        let round = LONGEST_ROUND.min(now - std::mem::replace(&mut outage.counted_until, now));
        outage.lasted += round;
        outage.refused_for = if is_gone { outage.refused_for + round } else { Duration::ZERO };
        if connected && outage.alarms < MOST_FRUITLESS_ALARMS {
            return;
        }
        outage.next_dial = now + (outage.lasted / 4).clamp(SHORTEST_PAUSE, LONGEST_PAUSE);
        // The last dial begins after the patience has run out, and no route that opens is left untried.
        let is_hopeless = outage.lasted - round >= self.patience
            && route.is_none_or(|route| outage.strikes.against(&route) > 0);
        if is_gone {
            if outage.refused_for >= MOURNING {
                let problem = "it has ended: its host answers, but refuses connections to it";
                self.state.give_up(peer, problem.into());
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
            if !self.write_off(peer) {
                self.state.give_up(peer, problem);
            }
        } else if !connected
            && outage.lasted < self.patience
            && outage.lasted >= if presence == Presence::Refuses { MOURNING } else { TELL_AFTER }
            && let Some(Failure { route, cause }) = recovery.suspect.as_deref().or(failures.first())
            && !std::mem::replace(&mut recovery.told_stranded, true)
        {
            let change =
                PathEvent::Unreachable { from: route.to_string(), cause: cause.clone(), host_is_silent };
            self.state.tell(peer, change);
        }
    }

    /// If the link has a working path and no dial may yet clear its suspect, draws the conclusions.
    pub(super) fn settle(&mut self, peer: Peer, now: Duration) {
        let link = self.state.links.touch(peer);
        let Some(route) = link.working_route().filter(|_| !link.recovery.dialling).cloned() else { return };
        let (recovery, Some(host)) = (&mut link.recovery, &link.host) else { return };
        let was_left = self.health.works(host, &route, now);
        if let Some(place) = recovery.better.iter().position(|better| *better == route) {
            recovery.better.truncate(place);
        }
        let was_stranded = std::mem::take(&mut recovery.told_stranded);
        let change = match recovery.suspect.take().filter(|suspect| suspect.route != route) {
            Some(failure) => {
                self.health.lost(host, &failure.route, now);
                recovery.stall_score = 0;
                self.health.tell(host, &failure.route);
                PathEvent::FailedOver {
                    from: failure.route.to_string(),
                    cause: failure.cause,
                    to: route.to_string(),
                }
            }
            None if was_left || was_stranded => PathEvent::FailedBack { to: route.to_string() },
            None => return,
        };
        self.state.tell(peer, change);
    }

    #[cold]
    pub(super) fn path_failed(&mut self, peer: Peer, cause: &io::Error) {
        let Some(route) = self.leave_path(peer) else { return };
        let (link, now) = (self.state.links.touch(peer), (self.clock)());
        link.timer = None;
        if !link.is_waiting() {
            return;
        }
        // A peer that closes a path has moved to a better one, or has finished: the route is not to blame.
        use io::ErrorKind::{BrokenPipe, ConnectionReset, UnexpectedEof};
        let is_closed = matches!(cause.kind(), BrokenPipe | ConnectionReset | UnexpectedEof);
        let outage = link.recovery.outage(now);
        if is_closed {
            (outage.next_dial, outage.closings) = (now + SHORTEST_PAUSE, outage.closings + 1);
        }
        if !is_closed || outage.closings > MOST_FRUITLESS_CLOSINGS {
            link.recovery.stall_score += ERROR_SCORE;
            link.recovery.raise_alarm(Failure { route, cause: cause.to_string() }, now);
        }
        self.dial_if_due(peer, now);
    }

    fn move_to(&mut self, new: NewPath, now: Duration) {
        let link = self.state.links.touch(new.peer);
        link.recovery.incarnation = link.recovery.incarnation.max(new.incarnation);
        if link.has_overtaken(&new) {
            // The route has just carried a handshake, so there is no cause to wait before trying it.
            return link.host.iter().for_each(|host| self.health.release(host, &new.route, now));
        }
        let NewPath { peer, incarnation, rail, route, device, connection } = new;
        self.leave_path(peer);
        let rail_now = self.rails.get_mut(rail).ok_or_else(device_removed);
        let adopted = rail_now.and_then(|rail| rail.adopt(peer, connection));
        let usage = self.state.counter(route.transport(), device);
        let link = self.state.links.touch(peer);
        match adopted {
            Ok(()) => link.path = Some(Path::new(rail, incarnation, route, usage)),
            Err(cause) => link.recovery.raise_alarm(Failure { route, cause: cause.to_string() }, now),
        }
        link.timer = None;
        link.channel.restart();
        self.state.links.enqueue(peer);
    }

    /// Closes the link's path and fences the reads on it. Returns its route.
    pub(super) fn leave_path(&mut self, peer: Peer) -> Option<Route> {
        let link = self.state.links.touch(peer);
        let path = link.path.take()?;
        self.rails[path.rail].close(peer);
        link.channel.restart();
        // The reads may be what broke the path, so the rest comes as chunks.
        for offer in std::mem::take(&mut link.reading) {
            self.state.request_rest(peer, offer, false);
        }
        self.state.release_frames(peer);
        self.state.links.touch(peer).shrink();
        Some(path.route)
    }
}

impl State {
    fn tell(&mut self, peer: Peer, change: PathEvent) {
        if let Some(far_host) = self.links.touch(peer).host.clone() {
            self.notices.push(Notice::Link { far_host, change });
        }
    }

    fn counter(&mut self, transport: &'static str, device: String) -> usize {
        let known =
            self.usage.iter().position(|usage| usage.transport == transport && usage.device == device);
        known.unwrap_or_else(|| {
            self.usage.push(Usage { transport, device, bytes: 0 });
            self.usage.len() - 1
        })
    }
}

impl Link {
    fn has_overtaken(&self, new: &NewPath) -> bool {
        self.path.as_ref().is_some_and(|path| path.incarnation >= new.incarnation)
    }

    pub(super) fn working_route(&self) -> Option<&Route> {
        self.path.as_ref().filter(|path| !path.silent).map(|path| &path.route)
    }
}
