//! Failures on request, with which `hawser selftest` shows that failover works on a site's own adapters.

use std::io;

use hawser_proto::Peer;

use super::Network;
use crate::route::RouteFailure;

const CAUSE: &str = "the self-test has closed the path";

impl Network {
    /// The device that carries the frames to `peer`, and its transport.
    pub fn path_to(&self, peer: Peer) -> Option<(&str, &'static str)> {
        let usage = &self.state.usage[self.state.links.get(peer)?.path.as_ref()?.usage];
        Some((&usage.device, usage.transport))
    }

    /// Acts as if the path to `peer` had reported an error, and its route could not be trusted.
    pub fn fail_path(&mut self, peer: Peer) {
        let Some(route) = self.state.links.get(peer).and_then(|link| link.working_route()).cloned() else {
            return;
        };
        let (now, link) = ((self.clock)(), self.state.links.entry(peer));
        // After a single alarm the same route would be dialled first, and would work.
        if link.is_waiting() {
            link.recovery.raise_alarm(RouteFailure { route, cause: CAUSE.into() }, now);
        }
        self.path_failed(peer, &io::Error::other(CAUSE), now);
        self.wake_sleepers();
    }
}
