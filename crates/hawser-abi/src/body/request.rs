//! Waiting for requests and testing them. Null and inactive requests are passed over (MPI 5.0, section 3.7.5).

use std::ffi::c_int;

use hawser_core::runtime::{Mpi, lock};
use hawser_core::{CommId, Completion, Disposal, Engine, RequestId, Status, Subject};
use hawser_proto::{ErrorClass, Result, error};

use crate::abi::Abi;
use crate::body::error_codes::row_of;
use crate::body::generalized;
use crate::failure::{Failure, Outcome};
use crate::handle::Handle;
use crate::status::{CStatus, Wanted, conclude, report};

type Request<A> = Handle<A, RequestId>;

/// A null request ends just as a send that is long done: at once, with an empty status.
#[inline(always)]
fn id_of<A: Abi>(request: Request<A>) -> Result<RequestId> {
    Ok(request.optional("the request")?.unwrap_or(RequestId::COMPLETED))
}

#[inline(always)]
fn subject<A: Abi>(request: Request<A>) -> Subject {
    Subject::Request(request.id().unwrap_or(RequestId::COMPLETED))
}

/// Ends a request if it is done, and then nulls its handle unless it is persistent.
#[inline(always)]
fn finish<A: Abi>(mpi: &mut Mpi, request: &mut Request<A>) -> Result<Option<Completion>> {
    let id = id_of(*request)?;
    let completion = mpi.finish_unless_stalled(id)?;
    match completion.as_ref().map(|completion| completion.disposal) {
        None | Some(Disposal::Inactive) => {}
        Some(Disposal::Freed) => request.clear(),
        Some(Disposal::Kept) => {
            request.clear();
            return Ok(Some(finish_generalized::<A>(mpi, id)));
        }
    }
    Ok(completion)
}

#[cold]
#[inline(never)]
fn finish_generalized<A: Abi>(mpi: &mut Mpi, id: RequestId) -> Completion {
    mpi.unlocked(|| generalized::conclude::<A>(id))
}

#[inline(always)]
pub fn wait<A: Abi>(request: &mut Request<A>, status: Wanted<A>) -> Outcome<()> {
    conclude(status, lock()?.wait_on(subject(*request), |engine| finish(engine, request))?)
}

#[inline(always)]
pub fn test<A: Abi>(request: &mut Request<A>, flag: &mut c_int, status: Wanted<A>) -> Outcome<()> {
    let completion = lock()?.test_for(|engine| finish(engine, request))?;
    *flag = completion.is_some().into();
    completion.map_or(Ok(()), |completion| conclude(status, completion))
}

/// `None` while every active request is pending. Then the index of the first that is done, or `Some(None)`
/// if none is active.
#[inline(always)]
fn first_done<A: Abi>(engine: &Engine, requests: &[Request<A>]) -> Result<Option<Option<usize>>> {
    let mut any_active = false;
    for (index, request) in requests.iter().enumerate() {
        if let Some(id) = request.optional("the request")?
            && engine.requests().is_active(id)?
        {
            if engine.requests().is_done(id)? {
                return Ok(Some(Some(index)));
            }
            any_active = true;
        }
    }
    Ok((!any_active).then_some(None))
}

fn finish_any<A: Abi>(
    mpi: &mut Mpi,
    requests: &mut [Request<A>],
    done: Option<usize>,
    index: &mut c_int,
    status: Wanted<A>,
) -> Outcome<()> {
    *index = done.map_or(A::UNDEFINED, |done| done as c_int);
    match done.map(|done| finish(mpi, &mut requests[done])).transpose()?.flatten() {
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
    let done = mpi.test_for(
        #[inline(always)]
        |engine| first_done(engine, requests),
    )?;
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
            // Put together again only here, so that the common case never passes through memory.
            Some(Completion { status, error, comm, disposal }) => {
                self.record_with_error(index, Some(Completion { status, error, comm, disposal }))
            }
            None => self.record_with_error(index, None),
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
            code = error
                .as_ref()
                .map_or(A::SUCCESS, |error| error.code().unwrap_or(row_of::<A>(error.class()).code));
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
        let request = &mut requests[index];
        match request.known().and_then(|id| mpi.p2p().try_finish(id)) {
            Some(status) => {
                request.clear();
                results.push(
                    index,
                    Some(Completion { status, error: None, comm: CommId::SELF, disposal: Disposal::Freed }),
                );
            }
            None => match request.known().and_then(|id| mpi.p2p().try_finish_persistent(id)) {
                Some(status) => results.push(
                    index,
                    Some(Completion {
                        status,
                        error: None,
                        comm: CommId::SELF,
                        disposal: Disposal::Inactive,
                    }),
                ),
                None => wait_in_turn(&mut mpi, requests, index, &mut patient, &mut results)?,
            },
        }
    }
    results.outcome()
}

#[inline(never)]
fn wait_in_turn<A: Abi>(
    mpi: &mut Mpi,
    requests: &mut [Request<A>],
    index: usize,
    patient: &mut bool,
    results: &mut Results<A>,
) -> Result<()> {
    let completion = mpi.wait_on(subject(requests[index]), |engine| {
        let completion = finish(engine, &mut requests[index])?;
        if completion.is_none() && *patient {
            let later = requests[index + 1..].iter().filter_map(|request| request.id());
            *patient = results.failure.is_none() && !engine.requests().any_failed(later);
        }
        Ok((completion.is_some() || !*patient).then_some(completion))
    })?;
    results.push(index, completion);
    Ok(())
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
            if !engine.requests().is_done(id_of(request)?)? {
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
    mpi: &mut Mpi,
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
        results.push(index, finish(mpi, &mut requests[index])?);
        *count = results.filled as c_int;
        next = first_done(mpi, &requests[index + 1..])?.flatten().map(|further| index + 1 + further);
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

/// What finishing a request that is done would give, leaving it as it is.
fn peek<A: Abi>(request: Option<RequestId>) -> Result<Completion> {
    let id = request.unwrap_or(RequestId::COMPLETED);
    let mut completion = lock()?.requests().peek(id)?;
    if let Some((status, outcome)) = generalized::query::<A>(id) {
        (completion.status, completion.error) = (status, outcome.err());
    }
    Ok(completion)
}

/// After making progress: for each request that is active, its index and whether it is done.
fn survey(requests: &[Option<RequestId>]) -> Result<Vec<(usize, bool)>> {
    let (mut mpi, mut active) = (lock()?, Vec::new());
    mpi.progress();
    for (index, id) in requests.iter().enumerate().filter_map(|(index, id)| Some((index, (*id)?))) {
        if mpi.requests().is_active(id)? {
            active.push((index, mpi.requests().is_done(id)?));
        }
    }
    Ok(active)
}

pub fn request_get_status<A: Abi>(
    request: Option<RequestId>,
    flag: &mut c_int,
    status: Wanted<A>,
) -> Outcome<()> {
    request_get_status_any(1, vec![request], &mut 0, flag, status)
}

pub fn request_get_status_any<A: Abi>(
    _count: usize,
    requests: Vec<Option<RequestId>>,
    index: &mut c_int,
    flag: &mut c_int,
    status: Wanted<A>,
) -> Outcome<()> {
    let active = survey(&requests)?;
    let done = active.iter().find(|(_, is_done)| *is_done).map(|(index, _)| *index);
    (*index, *flag) =
        (done.map_or(A::UNDEFINED, |done| done as c_int), (done.is_some() || active.is_empty()).into());
    if *flag == 0 { Ok(()) } else { conclude(status, peek::<A>(done.and_then(|done| requests[done]))?) }
}

pub fn request_get_status_all<A: Abi>(
    _count: usize,
    requests: Vec<Option<RequestId>>,
    flag: &mut c_int,
    statuses: &mut [CStatus<A>],
) -> Outcome<()> {
    let (all_done, mut results) =
        (survey(&requests)?.iter().all(|(_, is_done)| *is_done), Results::new(statuses));
    *flag = all_done.into();
    for (index, request) in requests.into_iter().enumerate().filter(|_| all_done) {
        results.push(index, Some(peek::<A>(request)?));
    }
    results.outcome()
}

pub fn request_get_status_some<A: Abi>(
    _count: usize,
    requests: Vec<Option<RequestId>>,
    count: &mut c_int,
    indices: &mut [c_int],
    statuses: &mut [CStatus<A>],
) -> Outcome<()> {
    let (active, mut results) = (survey(&requests)?, Results::new(statuses));
    for &(index, _) in active.iter().filter(|(_, is_done)| *is_done) {
        indices[results.filled] = index as c_int;
        results.push(index, Some(peek::<A>(requests[index])?));
    }
    *count = if active.is_empty() { A::UNDEFINED } else { results.filled as c_int };
    results.outcome()
}

pub fn request_free<A: Abi>(request: &mut Request<A>) -> Result<()> {
    let id = request.get("request")?;
    if let Some(outcome) = generalized::free(id) {
        request.clear();
        return outcome;
    }
    lock()?.free_request(id).map(|()| request.clear())
}

pub fn cancel<A: Abi>(request: &mut Request<A>) -> Result<()> {
    let id = request.get("request")?;
    generalized::cancel(id).unwrap_or_else(|| lock()?.p2p().cancel(id))
}

pub fn start<A: Abi>(request: &mut Request<A>) -> Result<()> {
    startall(1, std::slice::from_mut(request))
}

pub fn startall<A: Abi>(_count: usize, requests: &mut [Request<A>]) -> Result<()> {
    let mut mpi = lock()?;
    requests.iter().try_for_each(|request| {
        let id = request.get("the request")?;
        mpi.start_persistent(id)
    })
}
