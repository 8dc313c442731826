//! Waiting for requests and testing them. Null and inactive requests are passed over (MPI 5.0, section 3.7.5).

use std::ffi::c_int;

use hawser_core::runtime::lock;
use hawser_core::{Completion, Engine, RequestId, Status};
use hawser_proto::{ErrorClass, Result, error};

use crate::abi::Abi;
use crate::body::error_codes::row_of;
use crate::failure::{Failure, Outcome};
use crate::handle::Handle;
use crate::status::{CStatus, Wanted, conclude, report};

type Request<A> = Handle<A, RequestId>;

/// A null request ends just as a send that is long done: at once, with an empty status.
#[inline(always)]
fn id_of<A: Abi>(request: Request<A>) -> Result<RequestId> {
    Ok(request.optional("the request")?.unwrap_or(RequestId::SENT))
}

/// Ends a request if it is done, and then nulls its handle unless it is persistent.
#[inline(always)]
fn finish<A: Abi>(engine: &mut Engine, request: &mut Request<A>) -> Result<Option<Completion>> {
    let completion = engine.finish(id_of(*request)?)?;
    if completion.as_ref().is_some_and(|completion| !completion.persists) {
        request.clear();
    }
    Ok(completion)
}

#[inline(always)]
pub fn wait<A: Abi>(request: &mut Request<A>, status: Wanted<A>) -> Outcome<()> {
    conclude(status, lock()?.wait_for(|engine| finish(engine, request))?)
}

#[inline(always)]
pub fn test<A: Abi>(request: &mut Request<A>, flag: &mut c_int, status: Wanted<A>) -> Outcome<()> {
    let completion = lock()?.test_for(|engine| finish(engine, request))?;
    *flag = completion.is_some().into();
    completion.map_or(Ok(()), |completion| conclude(status, completion))
}

pub fn request_get_status<A: Abi>(
    request: Option<RequestId>,
    flag: &mut c_int,
    status: Wanted<A>,
) -> Result<()> {
    let found = lock()?.test_for(|engine| engine.peek_status(request.unwrap_or(RequestId::SENT)))?;
    *flag = found.map(|found| report(status, found)).is_some().into();
    Ok(())
}

/// `None` while every active request is pending. Then the index of the first that is done, or `Some(None)`
/// if none is active.
#[inline(always)]
fn first_done<A: Abi>(engine: &Engine, requests: &[Request<A>]) -> Result<Option<Option<usize>>> {
    let mut any_active = false;
    for (index, request) in requests.iter().enumerate() {
        if let Some(id) = request.optional("the request")?
            && engine.is_active(id)?
        {
            if engine.is_done(id)? {
                return Ok(Some(Some(index)));
            }
            any_active = true;
        }
    }
    Ok((!any_active).then_some(None))
}

fn finish_any<A: Abi>(
    engine: &mut Engine,
    requests: &mut [Request<A>],
    done: Option<usize>,
    index: &mut c_int,
    status: Wanted<A>,
) -> Outcome<()> {
    *index = done.map_or(A::UNDEFINED, |done| done as c_int);
    match done.map(|done| finish(engine, &mut requests[done])).transpose()?.flatten() {
        Some(completion) => conclude(status, completion),
        None => {
            report(status, Status::EMPTY);
            Ok(())
        }
    }
}

pub fn waitany<A: Abi>(
    _count: usize,
    requests: &mut [Request<A>],
    index: &mut c_int,
    status: Wanted<A>,
) -> Outcome<()> {
    let mut mpi = lock()?;
    let done = mpi.wait_for(|engine| first_done(engine, requests))?;
    finish_any(&mut mpi, requests, done, index, status)
}

pub fn testany<A: Abi>(
    _count: usize,
    requests: &mut [Request<A>],
    index: &mut c_int,
    flag: &mut c_int,
    status: Wanted<A>,
) -> Outcome<()> {
    let mut mpi = lock()?;
    let done = mpi.test_for(|engine| first_done(engine, requests))?;
    (*index, *flag) = (A::UNDEFINED, done.is_some().into());
    done.map_or(Ok(()), |done| finish_any(&mut mpi, requests, done, index, status))
}

/// The statuses of a call that completes several requests. The standard sets their error fields only if one fails.
struct Results<'a, A: Abi> {
    statuses: &'a mut [CStatus<A>],
    filled: usize,
    /// One has failed or is left pending, so every error field counts.
    has_errors: bool,
    failure: Option<Failure>,
}

impl<'a, A: Abi> Results<'a, A> {
    #[inline(always)]
    fn new(statuses: &'a mut [CStatus<A>]) -> Self {
        Self { statuses, filled: 0, has_errors: false, failure: None }
    }

    /// Records the request at `index`, which is still pending if there is no completion.
    #[inline(always)]
    fn push(&mut self, index: usize, completion: Option<Completion>) {
        match completion {
            Some(Completion { status, error: None, .. }) if !self.has_errors => {
                report(self.statuses.get_mut(self.filled), status);
                if let Some(status) = self.statuses.get_mut(self.filled).filter(|_| A::MARKS_SUCCESS) {
                    status.change(|fields| fields.error = A::SUCCESS);
                }
            }
            completion => self.record_with_error(index, completion),
        }
        self.filled += 1;
    }

    #[cold]
    #[inline(never)]
    fn record_with_error(&mut self, index: usize, completion: Option<Completion>) {
        if !std::mem::replace(&mut self.has_errors, true) {
            for earlier in self.statuses.iter_mut().take(self.filled) {
                earlier.change(|fields| fields.error = A::SUCCESS);
            }
        }
        let mut code = row_of::<A>(ErrorClass::Pending).code;
        if let Some(Completion { status, error, comm, .. }) = completion {
            report(self.statuses.get_mut(self.filled), status);
            code = error.as_ref().map_or(A::SUCCESS, |error| row_of::<A>(error.class()).code);
            if let (Some(error), None) = (error, &self.failure) {
                let class = row_of::<A>(error.class()).name;
                self.failure = Some(Failure::on(
                    Some(comm),
                    error!(InStatus, "the request at index {index} failed with {class}: {error}"),
                ));
            }
        }
        if let Some(status) = self.statuses.get_mut(self.filled) {
            status.change(|fields| fields.error = code);
        }
    }

    #[inline(always)]
    fn outcome(self) -> Outcome<()> {
        self.failure.map_or(Ok(()), Err)
    }
}

/// Once any has failed nothing more is waited for, since the rest may depend on the failed one.
#[inline(always)]
pub fn waitall<A: Abi>(
    _count: usize,
    requests: &mut [Request<A>],
    statuses: &mut [CStatus<A>],
) -> Outcome<()> {
    let (mut mpi, mut results) = (lock()?, Results::new(statuses));
    let mut patient = true;
    for index in 0..requests.len() {
        let completion = mpi.wait_for(|engine| {
            let completion = finish(engine, &mut requests[index])?;
            if completion.is_none() && patient {
                let later = requests[index + 1..].iter().filter_map(|request| request.id());
                patient = results.failure.is_none() && !engine.any_failed(later);
            }
            Ok((completion.is_some() || !patient).then_some(completion))
        })?;
        results.push(index, completion);
    }
    results.outcome()
}

pub fn testall<A: Abi>(
    _count: usize,
    requests: &mut [Request<A>],
    flag: &mut c_int,
    statuses: &mut [CStatus<A>],
) -> Outcome<()> {
    let (mut mpi, mut results) = (lock()?, Results::new(statuses));
    let all_done = mpi.test_for(|engine| {
        for &request in &*requests {
            if !engine.is_done(id_of(request)?)? {
                return Ok(None);
            }
        }
        Ok(Some(()))
    })?;
    *flag = all_done.is_some().into();
    if all_done.is_some() {
        for (index, request) in requests.iter_mut().enumerate() {
            results.push(index, finish(&mut mpi, request)?);
        }
    }
    results.outcome()
}

/// Ends every active request that is done, of which `first` is the first.
fn finish_some<A: Abi>(
    engine: &mut Engine,
    requests: &mut [Request<A>],
    first: Option<usize>,
    count: &mut c_int,
    indices: &mut [c_int],
    statuses: &mut [CStatus<A>],
) -> Outcome<()> {
    let (mut results, mut next) = (Results::new(statuses), first);
    *count = A::UNDEFINED;
    while let Some(index) = next {
        indices[results.filled] = index as c_int;
        results.push(index, finish(engine, &mut requests[index])?);
        *count = results.filled as c_int;
        next = first_done(engine, &requests[index + 1..])?.flatten().map(|further| index + 1 + further);
    }
    results.outcome()
}

pub fn waitsome<A: Abi>(
    _count: usize,
    requests: &mut [Request<A>],
    count: &mut c_int,
    indices: &mut [c_int],
    statuses: &mut [CStatus<A>],
) -> Outcome<()> {
    let mut mpi = lock()?;
    // As in `testsome`. The standard promises this fairness of both (MPI 5.0, section 3.7.5).
    mpi.progress();
    let first = mpi.wait_for(|engine| first_done(engine, requests))?;
    finish_some(&mut mpi, requests, first, count, indices, statuses)
}

pub fn testsome<A: Abi>(
    _count: usize,
    requests: &mut [Request<A>],
    count: &mut c_int,
    indices: &mut [c_int],
    statuses: &mut [CStatus<A>],
) -> Outcome<()> {
    let mut mpi = lock()?;
    // Always, so that a request that is forever being restarted cannot starve the others.
    mpi.progress();
    *count = 0;
    first_done(&mpi, requests)?
        .map_or(Ok(()), |first| finish_some(&mut mpi, requests, first, count, indices, statuses))
}

pub fn request_free<A: Abi>(request: &mut Request<A>) -> Result<()> {
    lock()?.free_request(request.get("request")?)?;
    request.clear();
    Ok(())
}

pub fn cancel<A: Abi>(request: &mut Request<A>) -> Result<()> {
    lock()?.cancel(request.get("request")?)
}

pub fn start<A: Abi>(request: &mut Request<A>) -> Result<()> {
    lock()?.start(request.get("request")?)
}

pub fn startall<A: Abi>(_count: usize, requests: &mut [Request<A>]) -> Result<()> {
    let mut mpi = lock()?;
    requests.iter().try_for_each(|request| mpi.start(request.get("a request")?))
}
