//! The calls that wait for other ranks.

use hawser_data::{Scratch, UserBuf};
use hawser_proto::{Result, error};
use zerocopy::{FromZeros, IntoBytes};

use super::{Mpi, launcher};
use crate::objects::Reducer;
use crate::{Collective, CommId, Completion, Group, Mode, OpId, Pattern, RequestId, TypeId};

/// Looks at one ring before a receive takes the ordinary way, on which everything else moves too.
const DIRECT_LOOKS: u32 = 128;

impl Mpi {
    #[inline(always)]
    pub fn wait(&mut self, request: RequestId) -> Result<Completion> {
        self.wait_for(|engine| engine.finish(request))
    }

    #[inline(never)]
    fn wait_for_success(&mut self, request: RequestId) -> Result<()> {
        self.wait(request)?.error.map_or(Ok(()), Err)
    }

    /// `to` is `None` for `MPI_PROC_NULL`.
    #[inline(always)]
    pub fn send(&mut self, comm: CommId, to: Option<i32>, tag: i32, data: UserBuf, mode: Mode) -> Result<()> {
        match self.start_send(comm, to, tag, data, mode)? {
            RequestId::SENT => Ok(()),
            request => self.wait_for_success(request),
        }
    }

    #[inline(always)]
    pub fn receive(&mut self, pattern: Pattern, into: UserBuf) -> Result<Completion> {
        let looks = self.looks();
        if let Some((Some(from), envelope)) = self.resolve(pattern)?
            && let Some(status) = self.receive_directly(from, &envelope, &into, looks)
        {
            return Ok(Completion { status, error: None, comm: pattern.comm, persists: false });
        }
        self.receive_by_request(pattern, into)
    }

    /// Spinning is only worth it with the CPU and the lock to ourselves.
    #[inline(always)]
    fn looks(&mut self) -> u32 {
        if self.0.is_biased() && !self.state().crowded { DIRECT_LOOKS } else { 1 }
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
        // Nothing may start unless both halves are valid.
        self.resolve(pattern)?;
        let memory;
        let (data, into) = match into {
            Some(into) => (data, into),
            None => {
                memory = Scratch::new(data.len())?;
                // SAFETY: the send ends before this function does.
                let copy = unsafe { memory.lend(data.len()) };
                copy.copy_from(&data);
                (copy, data)
            }
        };
        let send = self.start_send(pattern.comm, to, tag, data, Mode::Standard)?;
        let received = if send == RequestId::SENT {
            self.receive(pattern, into)
        } else {
            self.receive_by_request(pattern, into)
        };
        self.wait_for_success(send).and(received)
    }

    #[inline]
    pub fn collective(&mut self, comm: CommId, call: Collective) -> Result<()> {
        let looks = self.looks();
        let request = self.start_collective_and_look(comm, call, looks)?;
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

    /// See [`crate::Engine::start_comm`]. `None` if this process is not in the group.
    pub fn create_comm(&mut self, parent: CommId, group: Group, tag: Option<i32>) -> Result<Option<CommId>> {
        let (comm, request) = self.start_comm(parent, group, tag)?;
        self.wait_for_success(request).and(Ok(comm))
    }

    pub fn duplicate_comm(&mut self, comm: CommId) -> Result<CommId> {
        let (copy, request) = self.start_duplicate(comm)?;
        self.wait_for_success(request).and(Ok(copy))
    }

    /// `color` is `None` for `MPI_UNDEFINED`.
    pub fn split_comm(&mut self, comm: CommId, color: Option<i32>, key: i32) -> Result<Option<CommId>> {
        if let Some(color @ ..0) = color {
            return Err(error!(Arg, "invalid color {color}: it must not be negative"));
        }
        let all = self.comm_group(comm)?.clone();
        let mut choices = vec![<[i32; 2]>::new_zeroed(); all.size()];
        choices[self.comm_rank(comm)?] = [color.unwrap_or(-1), key];
        let bytes = choices.as_mut_bytes();
        // SAFETY: the collective ends before `choices` is looked at again.
        let receive = unsafe { UserBuf::from_raw(bytes.as_mut_ptr(), bytes.len()) };
        self.collective(comm, Collective::Allgather { send: None, receive })?;
        let mut members: Vec<_> =
            choices.iter().zip(all.peers()).filter(|([other, _], _)| Some(*other) == color).collect();
        members.sort_by_key(|([_, key], _)| *key);
        self.create_comm(comm, members.into_iter().map(|(_, &peer)| peer).collect(), None)
    }

    /// Splits into the ranks that can share memory. A rank that does not take part gets `None`.
    pub fn split_comm_by_node(&mut self, comm: CommId, takes_part: bool, key: i32) -> Result<Option<CommId>> {
        let node = launcher().node_of(self.me().0) as i32;
        self.split_comm(comm, takes_part.then_some(node), key)
    }
}
