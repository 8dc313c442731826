//! The blocking point-to-point calls.

use hawser_data::{SLICE_BYTES, UserBuf};
use hawser_net::transport::More;
use hawser_proto::{ErrorClass, Result};

use super::{Blocking, Waiter};
use crate::p2p::{BufferedSend, Packed};
use crate::{Attachment, CommId, Completion, Disposal, Mode, Pattern, RequestId, Status, Subject};

impl<W: Waiter> Blocking<W> {
    /// `to` is `None` for `MPI_PROC_NULL`.
    #[inline(always)]
    pub fn send(&mut self, comm: CommId, to: Option<i32>, tag: i32, data: UserBuf, mode: Mode) -> Result<()> {
        let request = self.p2p().start_send_with(comm, to, tag, data, mode, More::No)?;
        match request {
            RequestId::COMPLETED => Ok(()),
            request => self.wait_for_success(request),
        }
    }

    /// A buffered send is complete when it returns.
    pub fn send_buffered(&mut self, comm: CommId, to: Option<i32>, tag: i32, data: UserBuf) -> Result<()> {
        let send = self.p2p().check_buffered(comm, to, tag, data)?;
        send.map_or(Ok(()), |send| self.copy_and_send(&send, None))
    }

    pub(super) fn copy_and_send(&mut self, send: &BufferedSend, persistent: Option<RequestId>) -> Result<()> {
        self.await_buffer_room(send)?;
        let copy = self.pack(&send.data)?;
        // Another thread may have taken the room meanwhile.
        let buffer = self.await_buffer_room(send)?;
        self.p2p().send_buffered(send, copy, buffer, persistent)
    }

    /// A buffer counts as full only once the receivers have confirmed that its messages still wait.
    fn await_buffer_room(&mut self, send: &BufferedSend) -> Result<Attachment> {
        let mut has_asked = false;
        self.wait_for(|mpi| {
            let chosen = mpi.p2p().buffer_for(send);
            if chosen.as_ref().is_err_and(|failure| failure.class() == ErrorClass::Buffer) {
                if !std::mem::replace(&mut has_asked, true) {
                    mpi.p2p.query_buffered_sends();
                }
                if mpi.p2p.may_free_buffer_room() {
                    return Ok(None);
                }
            }
            chosen.map(Some)
        })
    }

    fn pack(&mut self, data: &UserBuf) -> Result<Packed> {
        if data.len() > SLICE_BYTES { self.unlocked(|| Packed::new(data)) } else { Packed::new(data) }
    }

    /// The message received replaces the one sent.
    pub fn start_send_receive_replace(
        &mut self,
        to: Option<i32>,
        tag: i32,
        data: UserBuf,
        pattern: Pattern,
    ) -> Result<RequestId> {
        let copy = self.pack(&data)?;
        self.p2p().start_send_receive_from(to, tag, copy, pattern, data)
    }

    /// The fast path of [`Self::receive`]. After `None` nothing has been done.
    #[inline(always)]
    pub fn try_receive(&mut self, pattern: Pattern, into: &UserBuf) -> Option<Status> {
        let linger = self.0.linger();
        self.p2p().try_receive(pattern, into, linger)
    }

    #[inline(always)]
    pub fn receive(&mut self, pattern: Pattern, into: UserBuf) -> Result<Completion> {
        match self.try_receive(pattern, &into) {
            Some(status) => {
                Ok(Completion { status, error: None, comm: pattern.comm, disposal: Disposal::Freed })
            }
            None => self.receive_by_request(pattern, into),
        }
    }

    #[inline(never)]
    fn receive_by_request(&mut self, pattern: Pattern, into: UserBuf) -> Result<Completion> {
        let queued = self.p2p().try_receive_queued(pattern, &into);
        if let Some(status) = queued.or_else(|| self.p2p().try_receive_synchronous(pattern, &into)) {
            return Ok(Completion { status, error: None, comm: pattern.comm, disposal: Disposal::Freed });
        }
        let request = self.p2p().start_receive(pattern, into)?;
        self.wait(request)
    }

    pub fn probe(&mut self, pattern: Pattern) -> Result<Status> {
        // The poll comes before the look at the transport, so that no one sender keeps a wildcard to itself.
        if let Some(status) = self.test_for(|mpi| mpi.p2p().peek_message(pattern))? {
            return Ok(status);
        }
        let linger = self.0.linger();
        if let Some(status) = self.p2p().try_peek_arriving(pattern, linger) {
            return Ok(status);
        }
        self.wait_on(Subject::Probe(pattern), |mpi| mpi.p2p().peek_message(pattern))
    }

    /// With `into` as `None`, the message received replaces the one sent.
    pub fn send_receive(
        &mut self,
        to: Option<i32>,
        tag: i32,
        data: UserBuf,
        pattern: Pattern,
        into: Option<UserBuf>,
    ) -> Result<Completion> {
        let Some(into) = into else {
            let request = self.start_send_receive_replace(to, tag, data, pattern)?;
            return self.wait(request);
        };
        if let Some(status) =
            to.and_then(|to| self.p2p().try_send_receive_self(to, tag, &data, pattern, &into))
        {
            return Ok(Completion { status, error: None, comm: pattern.comm, disposal: Disposal::Freed });
        }
        // Nothing may start unless both halves are valid.
        pattern.resolve(&self.comms)?;
        let send = self.p2p().start_send_with(pattern.comm, to, tag, data, Mode::Standard, More::No)?;
        let received = if send == RequestId::COMPLETED {
            self.receive(pattern, into)
        } else {
            self.receive_by_request(pattern, into)
        };
        self.wait_for_success(send).and(received)
    }
}
