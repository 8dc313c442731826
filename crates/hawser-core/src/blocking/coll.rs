//! The collective calls.

use hawser_data::{SLICE_BYTES, Scratch, UserBuf};
use hawser_net::transport::Miss;
use hawser_proto::Result;

use super::{Blocking, Waiter};
use crate::coll::Stalled;
use crate::objects::Reducer;
use crate::{Collective, CommId, OpId, Regular, RequestId, TypeId};

/// Times that a call hands a shared CPU over before it takes a request. Nothing else is served meanwhile.
const MAX_YIELDS: u32 = 6;

impl<W: Waiter> Blocking<W> {
    /// The fast path of [`Self::collective`]. After `None` nothing has been done.
    #[inline(always)]
    pub fn try_collective(&mut self, comm: CommId, call: Regular) -> Option<Result<()>> {
        let linger = self.0.linger();
        let stalled = self.coll().try_run(comm, call, linger)?;
        Some(stalled.map_or(Ok(()), |stalled| self.finish_collective(stalled)))
    }

    #[inline(never)]
    pub fn collective(&mut self, comm: CommId, call: Collective) -> Result<()> {
        if let Some(outcome) = call.regular().and_then(|regular| self.try_collective(comm, regular)) {
            return outcome;
        }
        let linger = self.0.linger();
        self.coll().run(comm, call, linger)?.map_or(Ok(()), |stalled| self.finish_collective(stalled))
    }

    #[inline(never)]
    fn finish_collective(&mut self, mut stalled: Stalled) -> Result<()> {
        for _ in 0..MAX_YIELDS {
            if stalled.miss != Miss::Empty || !self.0.yield_if_oversubscribed() {
                break;
            }
            let linger = self.0.linger();
            let Some(again) = self.coll().resume(stalled.schedule, linger) else { return Ok(()) };
            stalled = again;
        }
        let request = self.coll().launch(stalled.schedule);
        self.wait_for_success(request)
    }

    pub fn start_collective(&mut self, comm: CommId, call: Collective) -> Result<RequestId> {
        self.coll().start_unless_empty(comm, call).inspect(|_| self.finish_copying())
    }

    /// Starts a persistent request.
    #[inline(always)]
    pub fn start_persistent(&mut self, request: RequestId) -> Result<()> {
        if self.p2p().try_restart(request) { Ok(()) } else { self.start_any_persistent(request) }
    }

    #[inline(never)]
    fn start_any_persistent(&mut self, request: RequestId) -> Result<()> {
        let buffered = self.p2p().inactive_buffered(request);
        match buffered {
            Some(send) => self.copy_and_send(&send, Some(request)),
            None => self.start(request).inspect(|()| self.finish_copying()),
        }
    }

    /// A collective must not be left in a long copy of its own data, where no peer knows to wake it.
    #[inline]
    fn finish_copying(&mut self) {
        while self.coll.is_copying() {
            self.unlocked(|| ());
            self.coll().poll();
        }
    }

    /// `inout = input op inout`.
    #[inline(always)]
    pub fn reduce_local(&mut self, input: UserBuf, inout: UserBuf, datatype: TypeId, op: OpId) -> Result<()> {
        if inout.is_empty() {
            return Ok(());
        }
        let reducer = self.ops.reducer(op, &self.types, datatype)?;
        match reducer {
            Reducer::Builtin(kernel)
                if inout.len() <= SLICE_BYTES && input.contiguous().and(inout.contiguous()).is_some() =>
            {
                kernel.apply(&input, &inout, &inout);
                Ok(())
            }
            _ => self.unlocked(|| reduce(&reducer, &input, &inout)),
        }
    }
}

#[inline(never)]
fn reduce(reducer: &Reducer, input: &UserBuf, inout: &UserBuf) -> Result<()> {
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
    let (left, right) = (packed(input)?, packed(inout)?);
    match reducer {
        Reducer::Builtin(kernel) => kernel.apply(&left, &right, &right),
        Reducer::User(reducer) => reducer.apply(&left, &right, &right)?,
    }
    if inout.contiguous().is_none() {
        inout.copy_from(&right);
    }
    Ok(())
}
