//! Moving a channel to another path: the one operation behind first connection and recovery.
//!
//! The side that has work and no path dials. Each dial has an incarnation above any that its side has
//! seen, odd or even by rank, and both ends keep the highest, so crossed dials settle on one path with
//! no further word. A link with work always has a dial or a timer pending.

use std::io;
use std::time::Duration;

use hawser_proto::Peer;
use hawser_proto::frame::Decoder;

use super::link::{Link, Path};
use super::{Network, State, Usage};
use crate::rail::{Failure, NewPath, Outcome};

/// How often a link with unacknowledged frames asks about them.
const NUDGE_EVERY: Duration = Duration::from_millis(200);
/// Long enough for the winner of crossed dials to turn up after the loser was closed.
const SHORTEST_PAUSE: Duration = Duration::from_millis(10);
const LONGEST_PAUSE: Duration = Duration::from_secs(2);

impl Network {
    /// Sees to it that a link with work will be looked at again.
    #[inline]
    pub(super) fn keep_watch(&mut self, peer: Peer) {
        let link = self.state.links.touch(peer);
        if link.timer.is_some() || !link.has_work() {
            return;
        }
        if link.path.is_some() {
            self.state.set_timer(peer, (self.clock)() + NUDGE_EVERY);
        } else if !link.dialling {
            link.dialling = true;
            link.incarnation = (link.incarnation / 2 + 1) * 2 + u32::from(self.state.me < peer);
            self.connector.dial(peer, link.incarnation, link.failures.clone());
        }
    }

    pub(super) fn run_timers(&mut self, now: Duration) {
        let links = &mut self.state.links;
        for peer in links.peers_where(|link| link.timer.is_some_and(|due| due <= now)) {
            let link = links.touch(peer);
            link.timer = None;
            if link.path.is_some() {
                link.channel.nudge();
            }
            if !link.has_work() {
                link.trouble_since = None;
            }
            links.enqueue(peer);
        }
        self.state.next_timer = links.iter().filter_map(|link| link.timer).min();
    }

    pub(super) fn take_outcomes(&mut self) {
        for outcome in self.connector.take_outcomes() {
            match outcome {
                Outcome::Accepted(path) => self.move_to(path),
                Outcome::Dialled { peer, host, failures, path } => {
                    let link = self.state.links.touch(peer);
                    (link.dialling, link.host) = (false, host.or(link.host.take()));
                    failures.into_iter().for_each(|failure| link.note(failure));
                    if let Some(path) = path {
                        self.move_to(path);
                    }
                    self.pause_if_stranded(peer);
                }
                Outcome::Impossible { peer, host, reason } => {
                    self.state.links.touch(peer).host = Some(host);
                    self.state.give_up(peer, reason);
                }
            }
        }
    }

    #[cold]
    pub(super) fn path_failed(&mut self, peer: Peer, cause: &io::Error) {
        let Some(route) = self.leave_path(peer) else { return };
        // A peer that closes a path has moved to a better one, or has finished: the route is not to blame.
        use io::ErrorKind::{BrokenPipe, ConnectionReset, UnexpectedEof};
        let closed = matches!(cause.kind(), BrokenPipe | ConnectionReset | UnexpectedEof);
        let failure = Failure { route, cause: cause.to_string(), count: u32::from(!closed) };
        self.state.links.touch(peer).note(failure);
        self.pause_if_stranded(peer);
    }

    fn move_to(&mut self, new: NewPath) {
        let NewPath { peer, incarnation, rail, route, .. } = new;
        let link = self.state.links.touch(peer);
        link.incarnation = link.incarnation.max(incarnation);
        if link.path.as_ref().is_some_and(|path| path.incarnation >= incarnation) {
            return;
        }
        self.leave_path(peer);
        if let Err(cause) = self.rails[rail].adopt(peer, new.connection) {
            self.state.links.touch(peer).note(Failure { route, cause: cause.to_string(), count: 1 });
            return self.pause_if_stranded(peer);
        }
        let usage = self.state.counter(new.transport, new.device);
        let link = self.state.links.touch(peer);
        let decoder = Decoder::default();
        link.path = Some(Path {
            rail,
            incarnation,
            route,
            usage,
            decoder,
            arriving: None,
            condemned: false,
            blocked: false,
        });
        link.timer = None;
        link.channel.restart();
        self.state.links.enqueue(peer);
    }

    /// Closes the link's path and fences the reads on it. Returns its route.
    fn leave_path(&mut self, peer: Peer) -> Option<String> {
        let link = self.state.links.touch(peer);
        let path = link.path.take()?;
        self.rails[path.rail].close(peer);
        link.channel.restart();
        // The reads may be what broke the path, so the rest comes as chunks.
        for offer in std::mem::take(&mut link.reading) {
            self.state.request_rest(peer, offer, false);
        }
        self.state.release_frames(peer);
        Some(path.route)
    }

    /// If the link has no path, sets the time of its next dial, or gives up.
    fn pause_if_stranded(&mut self, peer: Peer) {
        let now = (self.clock)();
        let link = self.state.links.touch(peer);
        if link.path.is_some() {
            return;
        }
        let troubled_for =
            if link.has_work() { now - *link.trouble_since.get_or_insert(now) } else { Duration::ZERO };
        if troubled_for < Self::PATIENCE {
            return self.state.set_timer(peer, now + (troubled_for / 4).clamp(SHORTEST_PAUSE, LONGEST_PAUSE));
        }
        let tried: Vec<_> =
            link.failures.iter().map(|tried| format!("{}: {}", tried.route, tried.cause)).collect();
        let problem = format!(
            "no path has worked for {} s ({}). Check the links and firewalls between the two hosts",
            troubled_for.as_secs(),
            tried.join("; ")
        );
        self.state.give_up(peer, problem);
    }
}

impl State {
    fn set_timer(&mut self, peer: Peer, due: Duration) {
        self.links.touch(peer).timer = Some(due);
        self.next_timer = Some(self.next_timer.map_or(due, |next| next.min(due)));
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
    fn note(&mut self, failure: Failure) {
        match self.failures.iter_mut().find(|known| known.route == failure.route) {
            Some(known) => *known = Failure { count: known.count + failure.count, ..failure },
            None => self.failures.push(failure),
        }
    }
}
