//! Gives reliable connections to the busiest of the peers that are reached by unreliable datagrams.
//!
//! A connection has the adapter cut, acknowledge and repeat packets, and lets long messages be read with no copy. But
//! it costs firmware commands and room in the adapter's cache, so a rank keeps few. The move is a dial like any other.

use std::time::Duration;

use hawser_proto::Peer;

use super::Network;
use crate::route::{Purpose, Route};

/// After each dial in vain, a path must carry twice as much before the next, up to this many doublings.
const MOST_DOUBLINGS: u8 = 10;

/// What a path of datagrams remembers of its promotion.
#[derive(Default)]
pub(super) struct Candidacy {
    attempts: u8,
    /// How often it has been busy since the last.
    times_busy: u16,
    /// The number of the link's use when it was last busy, or first used.
    pub busy_at: u64,
}

impl Network {
    /// For a rank that starts on unreliable datagrams: lets so many of its peers have a connection in their place.
    pub fn promote_busiest(&mut self, most: usize) {
        self.connections.set_most_promoted(most);
    }

    #[cold]
    pub(super) fn consider_promotion(&mut self, peer: Peer, now: Duration) {
        let link = self.state.links.entry(peer);
        let is_ud = link.working_route().is_some_and(Route::is_ud);
        let Some(path) = link.path.as_mut().filter(|_| is_ud && !link.recovery.is_busy()) else { return };
        let candidacy = &mut path.candidacy;
        let since = std::mem::replace(&mut candidacy.busy_at, link.last_use);
        candidacy.times_busy = candidacy.times_busy.saturating_add(1);
        if candidacy.times_busy < 1 << candidacy.attempts || !self.make_room_to_promote(since) {
            return;
        }
        let link = self.state.links.entry(peer);
        let candidacy = &mut link.path.as_mut().expect("it was there above").candidacy;
        (candidacy.attempts, candidacy.times_busy) = ((candidacy.attempts + 1).min(MOST_DOUBLINGS), 0);
        let due = link.host.as_ref().map_or(Vec::new(), |host| self.health.claim_due(host, now));
        self.dial(peer, Purpose::Promote { due });
    }
}
