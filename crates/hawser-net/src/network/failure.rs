//! Failing one peer, while traffic with the others goes on. A failed peer never comes back.

use hawser_proto::{Error, ErrorClass, Peer};

use super::recovery::Recovery;
use super::{Network, Sink, State};
use crate::lane::{LANES, Lane};

/// The one problem that shows a death, and not just a peer out of reach.
pub(super) const HAS_ENDED: &str = "it has ended: its host answers, but refuses connections to it";

impl Network {
    /// Closes the connections to `peer`, and drops its unacknowledged frames, offers and pulls.
    ///
    /// On return nothing reads or writes their buffers any more, and the [`Sink`] hears no more of the peer,
    /// not even [`Sink::peer_failed`]. Later sends, offers and pulls for it are accepted and dropped.
    #[cold]
    pub fn fail_peer(&mut self, peer: Peer) {
        self.state.links.entry(peer).has_failed = true;
        for lane in (0..LANES).map(|lane| peer.on_lane(lane)) {
            if self.state.links.get(lane).is_some() {
                self.reset_link(lane);
            }
        }
        self.finish_fences(|fencing| fencing.peer.rank() == peer);
        let State { transfers, given_up, .. } = &mut self.state;
        transfers.offers.retain(|_, offered| offered.to != peer);
        transfers.pulls.retain(|(from, _), _| from.rank() != peer);
        transfers.early_grants.retain(|(from, _), _| from.rank() != peer);
        transfers.finished.retain(|(with, _)| *with != peer);
        given_up.retain(|(other, _)| *other != peer);
    }

    pub fn has_failed(&self, peer: Peer) -> bool {
        self.state.links.get(peer.rank()).is_some_and(|link| link.has_failed)
    }

    /// Leaves the link with no path, no work and no timer.
    fn reset_link(&mut self, lane: Peer) {
        let link = self.state.links.entry(lane);
        link.requests.clear();
        link.granted.clear();
        (link.pulls, link.timer, link.recovery) = (0, None, Recovery::default());
        self.close_path(lane);
        self.state.links.entry(lane).channel.discard_unacknowledged();
        self.state.release_frames(lane);
        self.update_standing(lane);
    }

    #[cold]
    pub(super) fn report_failures(&mut self, sink: &mut impl Sink) {
        while let Some((peer, problem)) = self.state.given_up.first().cloned() {
            self.fail_peer(peer);
            // The number of another job's process means nothing to the user.
            let who = match self.connector.is_of_other_job(peer) {
                true => "a process of a connected job".into(),
                false => format!("rank {}", peer.0),
            };
            let host = self.state.links.entry(peer).host.as_ref().map(|host| format!(" on {host}"));
            let class = if problem == HAS_ENDED { ErrorClass::ProcFailed } else { ErrorClass::Other };
            let cause = format!("cannot talk to {who}{}: {problem}", host.unwrap_or_default());
            sink.peer_failed(peer, Error::new(class, cause));
        }
    }
}

impl State {
    /// Has the peer failed at the end of this poll, or of the next. The first `problem` is the one reported.
    #[cold]
    pub(super) fn give_up(&mut self, lane: Peer, problem: String) {
        let host = self.links.entry(lane).host.clone();
        let link = self.links.entry(lane.rank());
        link.host = link.host.take().or(host);
        self.given_up.push((lane.rank(), problem));
    }

    #[inline]
    pub(super) fn is_given_up(&self, lane: Peer) -> bool {
        self.given_up.iter().any(|(peer, _)| *peer == lane.rank())
    }
}
