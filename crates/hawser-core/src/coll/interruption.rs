//! Collectives that a death or a revocation ends.
//!
//! Such a collective just stops: it sends nothing more, so no other rank takes a placeholder for data, or passes a
//! barrier by it. Those ranks hear of the fault themselves, and are interrupted in their turn.

use std::rc::Rc;

use hawser_proto::{Error, Peer, error};

use super::{Coll, Schedule};
use crate::comm::{Comm, Communicator, Group};
use crate::objects::RequestId;
use crate::p2p::{Op, Phase, Request};

impl Schedule {
    /// Whether it is one of the collectives that all members of `comm` call in one order.
    fn takes_turn_on(&self, comm: &Communicator) -> bool {
        [comm.context.get().collective(), comm.context.get().persistent()].contains(&self.envelope.context)
    }
}

fn is_running(request: &Request) -> bool {
    matches!(request.op, Op::Collective { .. }) && request.phase == Phase::Active && request.error.is_none()
}

impl Coll<'_> {
    /// The death or revocation that a collective has failed by.
    #[cold]
    pub(super) fn fault_of(&self, id: RequestId) -> Option<Error> {
        self.p2p.state.requests[id.0].error.clone().filter(Error::is_fault)
    }

    /// Why a schedule may not start.
    #[cold]
    pub(super) fn obstacle(&self, schedule: &Schedule) -> Option<Error> {
        let comm = self.comms.find(schedule.comm)?;
        let is_out_of_step = comm.is_broken.get() && schedule.takes_turn_on(comm);
        comm.revocation()
            .or_else(|| is_out_of_step.then(|| error!(ProcFailed, "a member of the communicator has died")))
    }

    #[cold]
    pub(super) fn rule_out_later_calls(&mut self, comm: &Comm, schedule: &mut Schedule) {
        schedule.key = None;
        if schedule.takes_turn_on(comm) {
            comm.is_broken.set(true);
            self.own.cache.forget(comm.context.get().0);
        }
    }

    fn interrupt(&mut self, id: RequestId, error: Error) {
        *self.open_transfers(id) += 1;
        self.p2p.state.close_transfer(id, Some(error));
    }

    /// For a communicator that has been revoked.
    pub(crate) fn interrupt_all_on(&mut self, comm: &Comm, error: &Error) {
        self.settle();
        for id in self.p2p.state.find(|request| is_running(request) && Rc::ptr_eq(&request.comm, comm)) {
            self.interrupt(id, error.clone());
        }
        self.settle();
    }

    /// Ends the collectives that any of the `dead` should take part in. Returns whether there were any.
    pub(crate) fn interrupt_those_with(&mut self, dead: &[Peer]) -> bool {
        self.settle();
        let mut any = false;
        for id in self.p2p.state.find(is_running) {
            let callers = self.callers_of(id);
            let death = dead.iter().find(|peer| callers.rank_of(**peer).is_some());
            if let Some(error) = death.and_then(|peer| self.p2p.state.failure_of(*peer)) {
                self.interrupt(id, error);
                any = true;
            }
        }
        self.settle();
        any
    }

    fn callers_of(&self, id: RequestId) -> &Group {
        let (schedule, comm) = (self.schedule_of(id), &self.p2p.state.requests[id.0].comm);
        // Only the members of the new communicator call `MPI_Comm_create_group`.
        let new = schedule.new_comm.filter(|_| !schedule.takes_turn_on(comm));
        &new.and_then(|new| self.comms.find(new)).unwrap_or(comm).members.everyone
    }
}
