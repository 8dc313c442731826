//! Agreeing on an outcome, within the collective calls on windows and files.

use hawser_data::{BuiltinOp, Primitive};
use hawser_proto::{Error, Result};

use super::{Blocking, Waiter, lend};
use crate::{Collective, CommId, Engine, OpId, Reduction, RequestId, TypeId};

/// Room for a failure's description, on its way to the other ranks.
const CAUSE_BYTES: usize = 512;

pub(crate) trait Driver {
    /// Starts some requests, and waits for all of them.
    fn drive(&mut self, start: impl FnOnce(&mut Engine) -> Result<Vec<RequestId>>) -> Result<()>;

    fn run(&mut self, comm: CommId, call: Collective) -> Result<()> {
        self.drive(|engine| Ok(vec![engine.coll().start(comm, call)?]))
    }

    /// The greatest of each of the values.
    fn greatest<const N: usize>(&mut self, comm: CommId, mut values: [i64; N]) -> Result<[i64; N]> {
        let (datatype, op) = (TypeId::of(Primitive::Int64), OpId::of(BuiltinOp::Max));
        // SAFETY: the call blocks.
        let receive = unsafe { lend(&mut values) };
        self.run(comm, Collective::Allreduce(Reduction { send: None, receive, datatype, op }))?;
        Ok(values)
    }

    /// Fails on every rank if `outcome` is a failure on any. A rank with none of its own gets the lowest
    /// rank's. No rank returns before all have called.
    fn agree<T>(&mut self, comm: CommId, outcome: Result<T>) -> Result<T> {
        if self.greatest(comm, [outcome.is_err().into()])? == [0] {
            return outcome;
        }
        Err(self.share_failure(comm, outcome.err()))
    }

    /// For when all ranks know that some have failed.
    fn share_failure(&mut self, comm: CommId, own: Option<Error>) -> Error {
        let mut share = || {
            let mut rank = 0;
            self.drive(|engine| engine.comms.rank(comm).map(|own| rank = own as i64).and(Ok(Vec::new())))?;
            let [lowest] = self.greatest(comm, [if own.is_some() { -rank } else { i64::MIN }])?;
            let write =
                |own: &Error| [&[own.class() as u8], format!("on rank {rank}, {own}").as_bytes()].concat();
            let mut text = own.as_ref().map_or(Vec::new(), write);
            text.resize(CAUSE_BYTES, 0);
            // SAFETY: the call blocks.
            self.run(comm, Collective::Broadcast { data: unsafe { lend(&mut text) }, root: -lowest as i32 })?;
            let class = zerocopy::TryFromBytes::try_read_from_bytes(&text[..1]).expect("the class is known");
            Ok(Error::new(class, String::from_utf8_lossy(&text[1..]).trim_end_matches('\0')))
        };
        let (Ok(shared) | Err(shared)) = share();
        own.unwrap_or(shared)
    }
}

impl<W: Waiter> Driver for Blocking<W> {
    fn drive(&mut self, start: impl FnOnce(&mut Engine) -> Result<Vec<RequestId>>) -> Result<()> {
        let requests = start(self)?;
        // All are waited for, also after a failure, because their buffers are the caller's.
        let outcomes = Vec::from_iter(requests.into_iter().map(|request| self.wait_for_success(request)));
        outcomes.into_iter().collect()
    }
}
