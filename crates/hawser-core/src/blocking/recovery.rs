//! The calls of fault tolerance that wait.

use hawser_proto::Result;

use super::{Blocking, Waiter, lend};
use crate::CommId;

impl<W: Waiter> Blocking<W> {
    /// See [`crate::Engine::start_agreement`]. `flag` is agreed on even if this fails for a death.
    pub fn agree_on_flag(&mut self, comm: CommId, flag: &mut i32) -> Result<()> {
        // SAFETY: waited for at once.
        let request = self.start_agreement(comm, unsafe { lend(std::slice::from_mut(flag)) })?;
        self.wait_for_success(request)
    }

    /// A communicator of the members that live. All of them get the same one.
    pub fn shrink_comm(&mut self, comm: CommId) -> Result<CommId> {
        let (rest, request) = self.start_shrink(comm)?;
        self.wait_for_success(request)
            .map(|()| rest)
            .or_else(|failure| self.free_comm(rest).and(Err(failure)))
    }

    /// It looks for news first, because a program may spin on the answer.
    pub fn is_revoked(&mut self, comm: CommId) -> Result<bool> {
        self.progress();
        self.catch_up_on_revocations();
        Ok(self.comms.get(comm)?.is_revoked.get())
    }

    /// Returns once every rank of the job has made the call of that `number`, or has died.
    pub(crate) fn meet_survivors(&mut self, number: u64) -> Result<()> {
        let request = self.start_own_agreement(number)?;
        self.wait(request).map(drop)
    }
}
