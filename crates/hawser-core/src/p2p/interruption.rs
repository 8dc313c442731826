//! Ending transfers with peers that live, and wildcard receives after a death.
//!
//! A send that is interrupted ends only once its receiver has dropped the RTS or has pulled the data. Were its buffer
//! given back sooner, a receive could succeed with what the program wrote there next.
//!
//! A wildcard receive may have been waiting for a rank that has died. Until the program acknowledges the death it is
//! *stalled*: it can still match, but a wait for it returns.

use std::rc::Rc;

use hawser_proto::{Error, Peer, error};

use super::{Completion, Disposal, Op, Owner, Phase, PointToPoint, Request, State, Status};
use crate::comm::{Comm, Communicator};
use crate::objects::RequestId;

impl State {
    /// In the order in which this rank has heard of them.
    pub fn deaths_in(&self, comm: &Communicator) -> impl Iterator<Item = Peer> {
        self.deaths.iter().copied().filter(|peer| comm.members.everyone.rank_of(*peer).is_some())
    }

    /// The first that a wildcard on `comm` must report.
    pub(super) fn unacknowledged_death(&self, comm: &Communicator) -> Option<Error> {
        let mut unacknowledged = self.deaths_in(comm).skip(comm.acknowledged.get());
        self.failure_of(unacknowledged.find(|peer| comm.members.remote.rank_of(*peer).is_some())?)
    }

    /// For a receive that a failure stands in the way of. Returns whether it stays posted.
    pub(super) fn try_stall(&mut self, id: RequestId) -> bool {
        let request = &mut self.requests[id.0];
        let stalls = self.tolerates_faults
            && request.owner == Owner::User
            && request.peer().is_none()
            && !request.comm.is_revoked.get();
        if stalls {
            (request.phase, self.has_errors) = (Phase::Stalled, true);
        }
        stalls
    }

    /// For a communicator on which the program has acknowledged deaths.
    pub fn resume_wildcards(&mut self, comm: &Comm) {
        if self.unacknowledged_death(comm).is_none() {
            let stalled =
                self.find(|request| request.phase == Phase::Stalled && Rc::ptr_eq(&request.comm, comm));
            stalled.into_iter().for_each(|id| self.requests[id.0].phase = Phase::Active);
        }
    }

    pub fn find(&self, is_meant: impl Fn(&Request) -> bool) -> Vec<RequestId> {
        self.requests
            .entries()
            .filter(|(_, request)| is_meant(request))
            .map(|(id, _)| RequestId(id))
            .collect()
    }

    /// What a wait for a stalled receive comes to. The request stays as it is.
    #[cold]
    pub(super) fn report_stall(&self, id: RequestId) -> Completion {
        let comm = &self.requests[id.0].comm;
        let death = self.unacknowledged_death(comm).expect("the receive is stalled");
        let error = error!(ProcFailedPending, "{death}, and a receive from any source may be waiting for it");
        Completion { status: Status::EMPTY, error: Some(error), comm: comm.id, disposal: Disposal::Inactive }
    }

    /// For a caller that cannot leave a receive pending.
    #[cold]
    pub(super) fn fail_stalled(&mut self, id: RequestId) {
        let death = self.unacknowledged_death(&self.requests[id.0].comm).expect("the receive is stalled");
        self.unpost(id);
        self.complete_with_error(id, death);
    }
}

impl PointToPoint {
    /// Has the transfers that `is_meant` end in `error`. A receive that has matched runs its course.
    pub(crate) fn interrupt(&mut self, is_meant: impl Fn(&Request) -> bool, error: &Error) {
        self.run_deferred();
        let is_open =
            |request: &Request| matches!(request.phase, Phase::Active | Phase::Stalled) && is_meant(request);
        for id in self.state.find(is_open) {
            // Ending one may have ended the request that it is a part of.
            match self.state.requests.get(id.0).filter(|request| is_open(request)).map(|request| &request.op)
            {
                Some(Op::Send(_)) => {
                    self.state.set_error(id, error.clone());
                    self.cancel_send(id);
                }
                Some(Op::Receive(_)) => {
                    let was_posted = self.state.unpost(id);
                    if was_posted {
                        self.state.complete_with_error(id, error.clone());
                    }
                }
                Some(Op::Partitioned(_)) => self.state.fail_partitioned(id, error.clone()),
                _ => {}
            }
        }
        self.run_deferred();
    }
}
