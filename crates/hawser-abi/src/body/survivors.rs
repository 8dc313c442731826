//! The peers' procedures for the survivors of a failure (ULFM).
//!
//! A process that fails ends its job, so whoever calls these has lost nobody, and they have their plain meaning.
//! Libraries such as mpi4py call them wherever they are exported.

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::marker::PhantomData;
use std::ptr::NonNull;

use hawser_core::{CommId, GroupId, OpId, RequestId, TypeId};
use hawser_data::{BuiltinOp, Primitive};
use hawser_proto::Result;

use crate::abi::Abi;
use crate::arg::Buffer;
use crate::body::collective::{Blocking, Called, Manner, Nonblocking, allreduce};
use crate::body::comm::comm_split;
use crate::body::intercomm::comm_test_inter;
use crate::body::name::Object;
use crate::registry::Global;

/// # Safety
/// Each address holds an int until the operation ends, unless `mine` is `MPI_IN_PLACE`.
unsafe fn and<A: Abi, M: Manner>(comm: CommId, mine: *mut c_int, agreed: *mut c_int) -> Result<M::Output> {
    // SAFETY: the caller's promise.
    let [mine, agreed] = [mine, agreed].map(|address| unsafe { Buffer::new::<A>(address.cast(), "flag") });
    let called = Called { manner: PhantomData::<M>, is_strict: false };
    allreduce(mine, agreed, 1, TypeId::of(Primitive::Int), OpId::of(BuiltinOp::Band), comm, called)
}

pub fn comm_agree<A: Abi>(comm: CommId, flag: &mut c_int) -> Result<()> {
    let mut mine = *flag;
    // SAFETY: both outlive the call.
    unsafe { and::<A, Blocking>(comm, &mut mine, flag) }
}

pub fn comm_iagree<A: Abi>(comm: CommId, flag: NonNull<c_int>) -> Result<RequestId> {
    /// An intercommunicator cannot reduce in place, so each value that was ever sent on one has a lasting copy.
    static SENT: Global<BTreeMap<c_int, Box<c_int>>> = Global::new(BTreeMap::new());
    let mut mine = std::ptr::without_provenance_mut(A::IN_PLACE);
    if comm_test_inter(comm)? {
        // SAFETY: the program passes an int.
        let value = unsafe { flag.read() };
        mine = &raw mut **SENT.lock().entry(value).or_insert_with(|| Box::new(value));
    }
    // SAFETY: the program keeps its flag until the request is complete, and a copy is never freed.
    unsafe { and::<A, Nonblocking>(comm, mine, flag.as_ptr()) }
}

/// Unlike a duplicate, it has none of the old communicator's attributes.
pub fn comm_shrink<A: Abi>(comm: CommId) -> Result<Option<CommId>> {
    comm_split::<A>(comm, 0, 0)
}

pub fn comm_is_revoked(comm: CommId) -> Result<bool> {
    comm.check().map(|()| false)
}

pub fn comm_get_failed(comm: CommId) -> Result<GroupId> {
    comm.check().map(|()| GroupId::EMPTY)
}

pub fn comm_ack_failed(comm: CommId, _most: usize) -> Result<usize> {
    comm.check().map(|()| 0)
}

pub fn comm_failure_ack(comm: CommId) -> Result<()> {
    comm.check()
}
