//! What becomes of a link that changes bytes: each damaged frame is counted, the first is told, and after a few the link
//! is left.
//!
//! Only the receiver knows of damage, so it is the one that moves. It does so only upon damage. If it also moved
//! whenever the peer came back, two ends that shun different links would hand the channel back and forth.

use std::time::Duration;

use hawser_proto::Peer;

use super::link::Path;
use super::{Network, State};
use crate::route::{Purpose, Route};
use crate::{Notice, PathEvent};

/// Of those that wait for the name of their host. The rest are only counted.
const MOST_UNJUDGED: usize = 64;

/// The way by which something has arrived. It outlasts the path.
pub(super) struct Origin {
    route: Route,
    usage: usize,
}

impl Path {
    pub(super) fn origin(&self) -> Origin {
        Origin { route: self.route.clone(), usage: self.usage }
    }
}

impl State {
    #[cold]
    pub(super) fn note_damage(&mut self, peer: Peer, Origin { route, usage }: Origin) {
        self.usage[usage].damaged += 1;
        if self.damage.len() < MOST_UNJUDGED {
            self.damage.push((peer, route));
        }
    }
}

impl Network {
    /// It comes before broken paths are closed, so that the dials which replace them know what to avoid.
    #[cold]
    pub(super) fn judge_damage(&mut self, now: Duration) {
        for (peer, route) in std::mem::take(&mut self.state.damage) {
            let link = self.state.links.entry(peer);
            link.host = link.host.take().or_else(|| self.connector.host_of(peer));
            let Some(host) = link.host.clone() else {
                self.state.damage.push((peer, route));
                continue;
            };
            if self.health.note_damage(&host, &route, now) {
                let change = PathEvent::Damaged { over: route.to_string() };
                self.state.notices.push(Notice::Link { far_host: host.clone(), change, age: Duration::ZERO });
            }
            let Some(path) = link.path.as_ref().filter(|path| path.route == route) else { continue };
            let will_dial = link.recovery.is_busy() || path.is_broken && link.is_waiting();
            if !will_dial && self.health.is_shunned(&host, &route) {
                let due = self.health.claim_due(&host, now);
                self.dial(peer, Purpose::LeaveDamaging { from: route, due });
            }
        }
    }
}
