//! Collectives whose ranks disagree on the amount of data, or have lost a member.
//!
//! A rank that meets an error sends empty messages in place of the rest of its own, which makes the others fail too
//! and not wait. A rank with no data sends and receives nothing, so its mistake shows only in the next collective.

use hawser_data::UserBuf;
use hawser_proto::envelope::{ANY, Envelope};
use hawser_proto::error;
use hawser_proto::plan::{Merge, Span, Step};

use super::tag::{name_of_tag, turns_ahead};
use super::{Coll, Schedule};
use crate::comm::{Comm, Context};
use crate::objects::RequestId;
use crate::p2p::{Op, Owner, Phase};

/// Up to this size, a rank whose collective fails tells every member. Beyond it that would take too many connections.
const MAX_TOLD_OF_FAILURE: usize = 64;

impl Coll<'_> {
    /// The receives of a collective that are still unmatched.
    fn posted_receives(&mut self, id: RequestId) -> Vec<RequestId> {
        let state = &mut self.p2p.state;
        let parts = state.requests.entries().filter(|(_, part)| part.owner == Owner::Collective(id));
        let mut receives = Vec::from_iter(
            parts.filter(|(_, part)| matches!(part.op, Op::Receive(_))).map(|(part, _)| RequestId(part)),
        );
        receives.retain(|&receive| state.is_posted(receive));
        receives
    }

    /// The ranks of a collective that has failed may not agree on its plan, so it waits for no more messages.
    #[cold]
    pub(super) fn abandon(&mut self, id: RequestId) {
        if let Some(fault) = self.fault_of(id) {
            self.p2p.interrupt(|part| part.owner == Owner::Collective(id), &fault);
        }
        for receive in self.posted_receives(id) {
            let request = &mut self.p2p.state.requests[receive.0];
            (request.owner, request.as_receive().target) = (Owner::Abandoned, UserBuf::EMPTY.into());
            self.p2p.state.close_transfer(id, None);
        }
        self.p2p.state.close_transfer(id, None);
    }

    #[cold]
    pub(super) fn give_up_step(&mut self, comm: &Comm, schedule: &Schedule, step: Step) {
        let group = &schedule.group;
        match step {
            Step::Send { to, .. } if self.p2p.state.failure_of(group.at(to)).is_none() => {
                comm.detached.update(|count| count + 1);
                self.p2p.send_for(Owner::Detached, comm, group.at(to), schedule.envelope, UserBuf::EMPTY);
            }
            Step::Receive { from, .. } | Step::BeginMerge(Merge { from, .. }) => {
                let (from, pattern) = (Some(group.at(from)), schedule.pattern(from));
                self.p2p.state.receive_for(Owner::Abandoned, comm, from, pattern, UserBuf::EMPTY.into());
            }
            _ => {}
        }
    }

    /// For a schedule whose last step has ended.
    pub(super) fn conclude(&mut self, id: RequestId, comm: &Comm, schedule: &mut Schedule) {
        let request = &self.p2p.state.requests[id.0];
        if request.error.is_none() {
            return self.check_for_leftovers(id, comm, schedule.envelope);
        }
        if self.fault_of(id).is_some() {
            return self.rule_out_later_calls(comm, schedule);
        }
        comm.has_failed_collective.set(true);
        if !request.is_persistent && schedule.group.size() <= MAX_TOLD_OF_FAILURE {
            // A rank that has chosen another plan may wait for a message that ours lacks.
            for to in (0..schedule.group.size()).filter(|&to| to != schedule.plan.rank()) {
                self.give_up_step(comm, schedule, Step::Send { to, data: Span::EMPTY });
            }
        }
    }

    /// Fails a blocking collective if data of an earlier one has come that this rank did not expect.
    fn check_for_leftovers(&mut self, id: RequestId, comm: &Comm, Envelope { context, tag, .. }: Envelope) {
        let state = &mut self.p2p.state;
        while !state.matcher.is_empty()
            && Context::is_collective(context)
            && let Some((left, _)) = state.matcher.peek_message(&Envelope { context, source: ANY, tag: ANY })
            && turns_ahead(tag, left.tag).is_some_and(|ahead| ahead < 0)
            && let Some((_, _, bytes)) = state.drop_unexpected(context)
        {
            if bytes > 0 && !comm.has_failed_collective.get() {
                let (sender, call) = (left.source, name_of_tag(left.tag).unwrap_or_default().1);
                state.set_error(id, error!(
                    Truncate,
                    "message truncated: rank {sender} of the communicator sent {bytes} bytes in an earlier {call}, where this rank expected none"
                ));
            }
        }
    }

    /// For a request that has waited for a while. If it is a blocking collective, and a rank that owes it a message
    /// has gone on to a later one, it fails. Returns whether it has.
    pub(crate) fn fail_if_passed_over(&mut self, id: RequestId) -> bool {
        let is_waiting = self.p2p.request(id).is_ok_and(|request| {
            matches!(request.op, Op::Collective { .. })
                && request.phase == Phase::Active
                && request.error.is_none()
        });
        let Some(Envelope { context, tag, .. }) = is_waiting.then(|| self.schedule_of(id).envelope) else {
            return false;
        };
        if !Context::is_collective(context) || self.p2p.state.matcher.has_no_messages(context) {
            return false;
        }
        for receive in self.posted_receives(id) {
            let receive = self.p2p.state.requests[receive.0].as_receive();
            let (pattern, expected) = (Envelope { tag: ANY, ..receive.pattern }, receive.target.buffer.len());
            if let Some((next, _)) = self.p2p.state.matcher.peek_message(&pattern)
                && turns_ahead(tag, next.tag).is_some_and(|ahead| ahead > 0)
            {
                *self.open_transfers(id) += 1;
                self.p2p.state.close_transfer(id, Some(error!(
                    Truncate,
                    "message too short: rank {} of the communicator sent nothing in a collective, where this rank expects {expected} bytes",
                    next.source
                )));
                self.settle();
                return true;
            }
        }
        false
    }
}
