//! The calls that wait for other ranks.

use hawser_data::{Scratch, UserBuf};
use hawser_proto::{ErrorClass, Result};

use super::Mpi;
use crate::objects::Reducer;
use crate::{Collective, CommId, Completion, Fate, Mode, OpId, Pattern, RequestId, Subject, TypeId};

impl Mpi {
    #[inline(always)]
    pub fn wait(&mut self, request: RequestId) -> Result<Completion> {
        self.wait_on(Subject::Request(request), |engine| engine.finish(request))
    }

    #[inline(never)]
    pub fn wait_for_success(&mut self, request: RequestId) -> Result<()> {
        self.wait(request)?.error.map_or(Ok(()), Err)
    }

    /// `to` is `None` for `MPI_PROC_NULL`.
    #[inline(always)]
    pub fn send(&mut self, comm: CommId, to: Option<i32>, tag: i32, data: UserBuf, mode: Mode) -> Result<()> {
        match self.start_any_send(comm, to, tag, data, mode, false)? {
            RequestId::SENT => Ok(()),
            request => self.wait_for_success(request),
        }
    }

    /// Starts what may be a buffered send. A buffer counts as full only once the receivers have confirmed it.
    #[inline(always)]
    pub fn with_buffer_room<T>(&mut self, mut start: impl FnMut(&mut Self) -> Result<T>) -> Result<T> {
        let mut has_asked = false;
        self.wait_for(|mpi| match start(mpi) {
            Err(failure) if failure.class() == ErrorClass::Buffer => {
                if !std::mem::replace(&mut has_asked, true) {
                    mpi.doubt_buffered_sends();
                }
                if mpi.doubts_buffered_sends() { Ok(None) } else { Err(failure) }
            }
            outcome => outcome.map(Some),
        })
    }

    #[inline(always)]
    pub fn receive(&mut self, pattern: Pattern, into: UserBuf) -> Result<Completion> {
        // Only a request checks where a short message ends in a scattered datatype.
        let (looks, least) = (self.looks(), if into.contiguous().is_some() { 0 } else { into.len() });
        if let Some((Some(from), envelope)) = self.resolve(pattern)?
            && let Some(status) = self.receive_directly(from, &envelope, &into, least, looks)
        {
            return Ok(Completion { status, error: None, comm: pattern.comm, fate: Fate::Gone });
        }
        self.receive_by_request(pattern, into)
    }

    /// Spinning is only worth it with the lock to ourselves.
    #[inline(always)]
    fn looks(&self) -> u32 {
        if self.0.is_biased() { self.looks } else { 1 }
    }

    #[inline(never)]
    fn receive_by_request(&mut self, pattern: Pattern, into: UserBuf) -> Result<Completion> {
        let request = self.start_receive(pattern, into)?;
        self.wait(request)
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
            let request = self.start_send_receive(to, tag, data, pattern, None)?;
            return self.wait(request);
        };
        // Nothing may start unless both halves are valid.
        self.resolve(pattern)?;
        let send = self.start_any_send(pattern.comm, to, tag, data, Mode::Standard, false)?;
        let received = if send == RequestId::SENT {
            self.receive(pattern, into)
        } else {
            self.receive_by_request(pattern, into)
        };
        self.wait_for_success(send).and(received)
    }

    #[inline(always)]
    pub fn collective(&mut self, comm: CommId, call: Collective) -> Result<()> {
        if self.pass_if_empty(comm, &call).is_some() { Ok(()) } else { self.planned_collective(comm, call) }
    }

    fn planned_collective(&mut self, comm: CommId, call: Collective) -> Result<()> {
        let looks = self.looks();
        let request = self.start_collective_and_look(comm, call, Some(looks))?;
        self.wait_for_success(request)
    }

    /// `inout = input op inout`.
    pub fn reduce_local(&mut self, input: UserBuf, inout: UserBuf, datatype: TypeId, op: OpId) -> Result<()> {
        if inout.is_empty() {
            return Ok(());
        }
        let reducer = self.reducer(op, datatype)?;
        let mut copies = Vec::new();
        let mut packed = |buffer: &UserBuf| {
            if buffer.contiguous().is_some() {
                return Ok(buffer.clone());
            }
            copies.push(Scratch::new(buffer.len())?);
            // SAFETY: the copies live to the end of this function.
            let copy = unsafe { copies[copies.len() - 1].lend(buffer.len()) };
            copy.copy_from(buffer);
            Ok(copy)
        };
        let (left, right) = (packed(&input)?, packed(&inout)?);
        match reducer {
            Reducer::Builtin(kernel) => kernel.apply(&left, &right, &right),
            Reducer::User(reducer) => self.0.unlocked(|| reducer.apply(&left, &right, &right))?,
        }
        if inout.contiguous().is_none() {
            inout.copy_from(&right);
        }
        Ok(())
    }
}
