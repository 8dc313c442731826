//! Short sends that are *lent*: over RDMA the receiver reads them from the program's buffer, which saves two copies.
//!
//! Programs count on such a send returning before its receive is posted. So once one has kept its rank waiting, it is
//! recalled, and ends from a copy.

use std::time::Duration;

use super::send::Packed;
use super::{PointToPoint, Subject};

const BETWEEN_CHECKS: Duration = Duration::from_micros(500);
/// A check looks through all sends that are under way, which must not take most of the time.
const BETWEEN_CHECKS_PER_SEND: Duration = Duration::from_nanos(200);

impl PointToPoint {
    /// Takes back the awaited sends that have been lent for `patience`. Returns whether any has ended.
    #[inline(never)]
    pub(super) fn take_back_lent_sends(
        &mut self,
        subject: Subject,
        patience: Duration,
        now: Duration,
    ) -> bool {
        if now < self.state.flow.next_lending_check {
            return false;
        }
        let sends = self.state.rendezvous.iter_mut();
        let lent = Vec::from_iter(
            sends.filter_map(|(key, send)| Some((key, *send.lent_since.as_mut()?.get_or_insert(now)))),
        );
        self.state.flow.may_have_lent = !lent.is_empty();
        self.state.flow.next_lending_check =
            now + BETWEEN_CHECKS + BETWEEN_CHECKS_PER_SEND * self.state.rendezvous.len() as u32;
        let mut has_any_ended = false;
        for (key, _) in lent.into_iter().filter(|&(_, since)| now - since >= patience) {
            let (id, offer) = (self.state.rendezvous[key].request, self.state.rendezvous[key].offer);
            let peer = self.state.requests[id.0].as_send().peer;
            if !self.is_awaited(id, subject)
                || !offer.is_some_and(|offer| self.transports.recall(peer, offer))
            {
                continue;
            }
            // Without room for a copy it is like any send that flow control holds back.
            (self.state.rendezvous[key].lent_since, self.state.rendezvous[key].is_throttled) = (None, true);
            self.state.flow.note_send_began(true);
            if self.state.flow.can_copy(self.transports.is_congested(peer))
                && let Ok(copy) = Packed::new(&self.state.requests[id.0].as_send().data)
            {
                self.end_from_copy(key, copy);
                has_any_ended = true;
            }
        }
        has_any_ended
    }
}
