//! Failures on request, with which `hawser selftest` shows that failover works on a site's own adapters.

use std::io;
use std::sync::Arc;

use hawser_proto::Peer;

use super::Network;

const CAUSE: &str = "the self-test has closed the path";

impl Network {
    /// The device that carries the frames to `peer`, and its transport.
    pub fn path_to(&self, peer: Peer) -> Option<(&str, &'static str)> {
        let usage = &self.state.usage[self.state.links.get(peer)?.path.as_ref()?.usage];
        Some((&usage.device, usage.transport))
    }

    /// Acts as if the path to `peer` had reported an error, and its device were down until [`Self::end_failures`].
    pub fn fail_path(&mut self, peer: Peer) {
        let Some(route) = self.state.links.get(peer).and_then(|link| link.working_route()).cloned() else {
            return;
        };
        Arc::make_mut(&mut self.health.barred).push(route);
        self.path_failed(peer, &io::Error::other(CAUSE), (self.clock)());
        self.wake_sleepers();
    }

    pub fn end_failures(&mut self) {
        self.health.barred = Arc::default();
    }
}
