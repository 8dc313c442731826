//! Using the engine from a thread that holds it only now and then, such as a file's worker.

use std::time::{Duration, Instant};

use hawser_proto::Result;

use super::{STATE, State, abort, lock, not_running};
use crate::blocking::Driver;
use crate::{Engine, RequestId, Status};

/// How long the application may have to wait for the lock.
const LONGEST_VISIT: Duration = Duration::from_micros(300);
const SHORTEST_PAUSE: Duration = Duration::from_micros(20);
const LONGEST_PAUSE: Duration = Duration::from_millis(2);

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
                    && let Some(completion) = state.engine.p2p.finish(request)?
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
    let _ = visit(|state| state.engine.p2p.complete_external(request, outcome));
}
