//! Collectives on the library's own values.

use std::collections::BTreeMap;

use hawser_data::{BuiltinOp, Primitive, UserBuf};
use hawser_proto::Result;
use zerocopy::{FromBytes, IntoBytes};

use super::{Blocking, Waiter};
use crate::{Collective, CommId, Mode, OpId, Pattern, Reduction, Source, Subject, TypeId};

/// # Safety
/// The transfer that gets the buffer ends before `values` is used again.
pub(crate) unsafe fn lend<T: FromBytes + IntoBytes>(values: &mut [T]) -> UserBuf {
    let bytes = values.as_mut_bytes();
    // SAFETY: the caller's promise, and any bytes are a `T`.
    unsafe { UserBuf::from_raw(bytes.as_mut_ptr(), bytes.len()) }
}

fn zeroed<T: FromBytes>(count: usize) -> Vec<T> {
    std::iter::repeat_with(T::new_zeroed).take(count).collect()
}

impl<W: Waiter> Blocking<W> {
    /// Runs among both groups if there are two, as if they were one.
    fn collective_of_everyone(&mut self, comm: CommId, call: Collective) -> Result<()> {
        if self.comms.remote_group(comm)?.is_none() {
            return self.collective(comm, call);
        }
        let request = self.coll().start_in_union(comm, call)?;
        self.wait_for_success(request)
    }

    /// Whether it holds at any member, of either group if there are two.
    pub(super) fn holds_anywhere(&mut self, comm: CommId, holds: bool) -> Result<bool> {
        let (mut flag, datatype, op) =
            ([i32::from(holds)], TypeId::of(Primitive::Int32), OpId::of(BuiltinOp::Max));
        // SAFETY: the call blocks.
        let reduction = Reduction { send: None, receive: unsafe { lend(&mut flag) }, datatype, op };
        self.collective_of_everyone(comm, Collective::Allreduce(reduction))?;
        Ok(flag != [0])
    }

    /// A value from each member, of both groups if there are two.
    pub(crate) fn gather_from_everyone<T: FromBytes + IntoBytes>(
        &mut self,
        comm: CommId,
        mine: T,
    ) -> Result<Vec<T>> {
        let known = self.comms.get(comm)?;
        let mut all = zeroed(known.members.everyone.size());
        all[known.rank_in_union()] = mine;
        // SAFETY: the call blocks.
        let call = Collective::Allgather { send: None, receive: unsafe { lend(&mut all) } };
        self.collective_of_everyone(comm, call).and(Ok(all))
    }

    /// Only the root's `bytes` count.
    pub fn broadcast_bytes(&mut self, comm: CommId, root: i32, mut bytes: Vec<u8>) -> Result<Vec<u8>> {
        let mut length = [bytes.len()];
        // SAFETY: the call blocks.
        self.collective(comm, Collective::Broadcast { data: unsafe { lend(&mut length) }, root })?;
        bytes.resize(length[0], 0);
        // SAFETY: the call blocks.
        self.collective(comm, Collective::Broadcast { data: unsafe { lend(&mut bytes) }, root })?;
        Ok(bytes)
    }

    /// The root gets each rank's bytes, and the others get none.
    pub(crate) fn gather_bytes(
        &mut self,
        comm: CommId,
        root: i32,
        mut bytes: Vec<u8>,
    ) -> Result<Vec<Vec<u8>>> {
        let count = if self.comms.rank(comm)? == root as usize { self.comms.size(comm)? } else { 0 };
        let (mut length, mut lengths) = ([bytes.len()], vec![0usize; count]);
        // SAFETY: the call blocks.
        let (send, receive) = unsafe { (Some(lend(&mut length)), lend(&mut lengths)) };
        self.collective(comm, Collective::Gather { send, receive, root })?;
        let mut all = Vec::from_iter(lengths.into_iter().map(zeroed));
        // SAFETY: the call blocks.
        let (send, receive) =
            unsafe { (Some(lend(&mut bytes)), all.iter_mut().map(|each| lend(each)).collect()) };
        self.collective(comm, Collective::Gatherv { send, receive, root }).and(Ok(all))
    }

    /// Sends each list to its rank, and returns those for this rank by their senders. A rank learns how many to
    /// expect from a reduce-scatter, so ranks with nothing for each other exchange nothing.
    pub fn exchange_lists<T: FromBytes + IntoBytes>(
        &mut self,
        comm: CommId,
        mut lists: BTreeMap<i32, Vec<T>>,
    ) -> Result<BTreeMap<i32, Vec<T>>> {
        let size = self.comms.only_group(comm)?.size();
        let mut senders = vec![0i32; size];
        lists.keys().for_each(|&rank| senders[rank as usize] = 1);
        let (datatype, op) = (TypeId::of(Primitive::Int32), OpId::of(BuiltinOp::Sum));
        // SAFETY: the call blocks.
        let reduction = Reduction { send: None, receive: unsafe { lend(&mut senders) }, datatype, op };
        self.collective(comm, Collective::ReduceScatter { reduction, counts: vec![1; size] })?;

        // On a communicator of their own, a wildcard matches none of the program's messages.
        let private = self.duplicate_for_library(comm)?;
        let sends = Vec::from_iter(lists.iter_mut().map(|(&rank, list)| {
            // SAFETY: waited for below, whatever fails.
            self.p2p().start_send(private, Some(rank), 0, unsafe { lend(list) }, Mode::Standard)
        }));
        let received = (0..senders[0]).map(|_| self.receive_list(private)).collect();
        let sent = Vec::from_iter(sends.into_iter().map(|send| self.wait_for_success(send?)));
        sent.into_iter().fold(self.free_comm(private), Result::and).and(received)
    }

    fn receive_list<T: FromBytes + IntoBytes>(&mut self, comm: CommId) -> Result<(i32, Vec<T>)> {
        let pattern = Pattern { comm, source: Source::Any, tag: None };
        let (message, status) =
            self.wait_on(Subject::Probe(pattern), |mpi| mpi.p2p().claim_message(pattern))?;
        let Source::Rank(sender) = status.source else { unreachable!("a message has a sender") };
        let mut list = zeroed(status.bytes / size_of::<T>());
        // SAFETY: waited for at once.
        let request = self.p2p().start_matched_receive(message, unsafe { lend(&mut list) })?;
        self.wait_for_success(request).and(Ok((sender, list)))
    }

    /// Gives `bytes` to the rank of `comm` that `partner` names, with a tag, and returns that rank's.
    pub(crate) fn swap_bytes(
        &mut self,
        comm: CommId,
        partner: (i32, i32),
        mut bytes: Vec<u8>,
    ) -> Result<Vec<u8>> {
        let (mut length, mut their_length) = ([bytes.len()], [0]);
        // SAFETY: waited for at once.
        let request = unsafe {
            self.coll().start_leader_exchange(comm, partner, lend(&mut length), lend(&mut their_length))
        }?;
        self.wait_for_success(request)?;
        let mut theirs = vec![0; their_length[0]];
        // SAFETY: waited for at once.
        let request =
            unsafe { self.coll().start_leader_exchange(comm, partner, lend(&mut bytes), lend(&mut theirs)) }?;
        self.wait_for_success(request).and(Ok(theirs))
    }
}
