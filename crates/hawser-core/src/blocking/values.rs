//! Collectives on the library's own values.

use hawser_data::UserBuf;
use hawser_proto::Result;
use zerocopy::{FromBytes, IntoBytes};

use super::{Blocking, Waiter};
use crate::{Collective, CommId};

/// # Safety
/// The transfer that gets the buffer ends before `values` is used again.
pub(crate) unsafe fn lend<T: FromBytes + IntoBytes>(values: &mut [T]) -> UserBuf {
    let bytes = values.as_mut_bytes();
    // SAFETY: the caller's promise, and any bytes are a `T`.
    unsafe { UserBuf::from_raw(bytes.as_mut_ptr(), bytes.len()) }
}

/// # Safety
/// As for [`lend`].
unsafe fn lend_each<T: FromBytes + IntoBytes>(lists: &mut [Vec<T>]) -> Vec<UserBuf> {
    // SAFETY: the caller's promise.
    lists.iter_mut().map(|list| unsafe { lend(list) }).collect()
}

fn zeroed<T: FromBytes>(count: usize) -> Vec<T> {
    std::iter::repeat_with(T::new_zeroed).take(count).collect()
}

impl<W: Waiter> Blocking<W> {
    /// A value from each member, of both groups if there are two.
    pub(crate) fn gather_from_everyone<T: FromBytes + IntoBytes>(
        &mut self,
        comm: CommId,
        mine: T,
    ) -> Result<Vec<T>> {
        let known = self.comms.get(comm)?;
        let mut all = zeroed(known.members.everyone.size());
        all[known.rank_in_union()] = mine;
        // SAFETY: waited for at once.
        let call = Collective::Allgather { send: None, receive: unsafe { lend(&mut all) } };
        let request = self.coll().start_in_union(comm, call)?;
        self.wait_for_success(request).and(Ok(all))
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

    /// Sends each rank its list, and returns the list from each.
    pub fn exchange_lists<T: FromBytes + IntoBytes>(
        &mut self,
        comm: CommId,
        mut lists: Vec<Vec<T>>,
    ) -> Result<Vec<Vec<T>>> {
        let mut lengths = Vec::from_iter(lists.iter().map(Vec::len));
        // SAFETY: the call blocks.
        self.collective(comm, Collective::Alltoall { send: None, receive: unsafe { lend(&mut lengths) } })?;
        let mut theirs = Vec::from_iter(lengths.into_iter().map(zeroed));
        // SAFETY: the call blocks.
        let (send, receive) = unsafe { (Some(lend_each(&mut lists)), lend_each(&mut theirs)) };
        self.collective(comm, Collective::Alltoallv { send, receive }).and(Ok(theirs))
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
