//! Small exchanges within the collective calls on windows and files.

use hawser_data::{BuiltinOp, Primitive, UserBuf};
use hawser_proto::{Error, Result};
use zerocopy::{FromBytes, IntoBytes};

use super::Mpi;
use crate::{Collective, CommId, OpId, Reduction, TypeId};

/// Room for a failure's description, on its way to the other ranks.
const CAUSE_BYTES: usize = 512;

/// # Safety
/// `values` is left alone for as long as a transfer uses the result.
pub(crate) unsafe fn lend<T: FromBytes + IntoBytes>(values: &mut [T]) -> UserBuf {
    let bytes = values.as_mut_bytes();
    // SAFETY: the caller's promise; any bytes are a valid `T`.
    unsafe { UserBuf::from_raw(bytes.as_mut_ptr(), bytes.len()) }
}

impl Mpi {
    /// Every rank's value, in rank order.
    pub(crate) fn gather_all<T: FromBytes + IntoBytes + Copy>(
        &mut self,
        comm: CommId,
        mine: T,
    ) -> Result<Vec<T>> {
        let mut all = vec![mine; self.comm_size(comm)?];
        // SAFETY: the collective ends before the values are looked at again, here and below.
        self.collective(comm, Collective::Allgather { send: None, receive: unsafe { lend(&mut all) } })?;
        Ok(all)
    }

    /// The greatest of each of the values.
    pub(crate) fn greatest<const N: usize>(
        &mut self,
        comm: CommId,
        mut values: [i64; N],
    ) -> Result<[i64; N]> {
        let (datatype, op) = (TypeId::of(Primitive::Int64), OpId::of(BuiltinOp::Max));
        // SAFETY: as above.
        let receive = unsafe { lend(&mut values) };
        self.collective(comm, Collective::Allreduce(Reduction { send: None, receive, datatype, op }))?;
        Ok(values)
    }

    /// Fails on every rank if `outcome` is a failure on any. A rank with none of its own gets the lowest
    /// rank's. No rank returns before all have called.
    pub fn agree<T>(&mut self, comm: CommId, outcome: Result<T>) -> Result<T> {
        let rank = self.comm_rank(comm)? as i64;
        let [lowest] = self.greatest(comm, [if outcome.is_err() { -rank } else { i64::MIN }])?;
        if lowest == i64::MIN {
            return outcome;
        }
        let mut text = outcome.as_ref().err().map_or(Vec::new(), |failure| write_failure(failure, rank));
        text.resize(CAUSE_BYTES, 0);
        // SAFETY: as above.
        self.collective(
            comm,
            Collective::Broadcast { data: unsafe { lend(&mut text) }, root: -lowest as i32 },
        )?;
        outcome.and_then(|_| Err(read_failure(&text)))
    }
}

fn write_failure(failure: &Error, rank: i64) -> Vec<u8> {
    [&[failure.class() as u8], format!("on rank {rank}, {failure}").as_bytes()].concat()
}

fn read_failure(text: &[u8]) -> Error {
    let class = zerocopy::TryFromBytes::try_read_from_bytes(&text[..1]).expect("the class is known");
    Error::new(class, String::from_utf8_lossy(&text[1..]).trim_end_matches('\0'))
}
