//! Small exchanges within the collective calls on windows and files, from the program's threads or our own.

use std::time::{Duration, Instant};

use hawser_data::{BuiltinOp, Primitive};
use hawser_proto::{Error, Result};

use super::exchange::lend;
use super::{Mpi, STATE, State, abort, lock, not_running};
use crate::{Collective, CommId, Engine, OpId, Reduction, RequestId, Status, TypeId};

/// Room for a failure's description, on its way to the other ranks.
const CAUSE_BYTES: usize = 512;
/// How long the application may have to wait for the lock.
const LONGEST_VISIT: Duration = Duration::from_micros(300);
const SHORTEST_PAUSE: Duration = Duration::from_micros(20);
const LONGEST_PAUSE: Duration = Duration::from_millis(2);

pub(crate) trait Driver {
    /// Starts some requests, and waits for all of them.
    fn drive(&mut self, start: impl FnOnce(&mut Engine) -> Result<Vec<RequestId>>) -> Result<()>;

    fn run(&mut self, comm: CommId, call: Collective) -> Result<()> {
        self.drive(|engine| Ok(vec![engine.start_collective(comm, call)?]))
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
            self.drive(|engine| engine.comm_rank(comm).map(|own| rank = own as i64).and(Ok(Vec::new())))?;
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

impl Driver for Mpi {
    fn drive(&mut self, start: impl FnOnce(&mut Engine) -> Result<Vec<RequestId>>) -> Result<()> {
        let requests = start(self)?;
        // All are waited for, also after a failure, because their buffers are the caller's.
        let outcomes = Vec::from_iter(requests.into_iter().map(|request| self.wait_for_success(request)));
        outcomes.into_iter().collect()
    }
}

/// A thread that has the engine locked only while it exchanges something.
#[derive(Clone, Copy)]
pub(crate) enum Thread {
    Application,
    /// One of ours. It leaves the application its cheap way into the lock, and runs no user code.
    Worker,
}

impl Driver for Thread {
    fn drive(&mut self, start: impl FnOnce(&mut Engine) -> Result<Vec<RequestId>>) -> Result<()> {
        if let Self::Application = self {
            return lock()?.drive(start);
        }
        let mut requests = visit(|state| start(&mut state.engine))?;
        let (mut failure, mut pause) = (None, SHORTEST_PAUSE);
        loop {
            visit(|state| {
                let began = Instant::now();
                while state.poll_in_background().unwrap_or_else(|failure| abort(1, &failure.to_string())) {
                    pause = SHORTEST_PAUSE;
                    if began.elapsed() > LONGEST_VISIT {
                        break;
                    }
                }
                while let Some(&request) = requests.last()
                    && let Some(completion) = state.engine.finish(request)?
                {
                    failure = failure.take().or(completion.error);
                    requests.pop();
                }
                Ok(())
            })?;
            if requests.is_empty() {
                return failure.map_or(Ok(()), Err);
            }
            std::thread::sleep(pause);
            pause = LONGEST_PAUSE.min(2 * pause);
        }
    }
}

fn visit<T>(work: impl FnOnce(&mut State) -> Result<T>) -> Result<T> {
    let mut state = STATE.visit();
    let state = state.as_mut().ok_or_else(not_running)?;
    let outcome = work(state);
    // This may have completed what the application sleeps on.
    state.presence().wake();
    outcome
}

/// Ends a request from a worker.
pub(crate) fn complete_for_worker(request: RequestId, outcome: Result<Status>) {
    // It fails only after MPI_Finalize, when nobody is left to tell.
    let _ = visit(|state| state.engine.complete_external(request, outcome));
}
