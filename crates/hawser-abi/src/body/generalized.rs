//! Generalized requests (MPI 5.0, section 13.2): the engine holds the request, and this its callbacks.

use std::collections::BTreeMap;
use std::ffi::{c_int, c_void};
use std::ptr::with_exposed_provenance_mut;

use hawser_core::runtime::lock;
use hawser_core::{CommId, Completion, Disposal, RequestId, Source, Status};
use hawser_proto::{Result, error};

use crate::abi::Abi;
use crate::arg;
use crate::registry::Global;
use crate::status::{CStatus, report};

type Address = *mut c_void;

/// The user's pointers are kept as addresses, because any thread may come to use them.
#[derive(Clone, Copy)]
struct Generalized {
    query: usize,
    free: usize,
    cancel: usize,
    extra_state: usize,
    is_complete: bool,
    is_freed: bool,
}

static REQUESTS: Global<BTreeMap<RequestId, Generalized>> = Global::new(BTreeMap::new());

/// Calls a callback that takes the extra state and then `argument`. One that takes less ignores it.
fn call(function: usize, extra_state: usize, argument: usize, name: &str) -> Result<()> {
    let [function, extra_state, argument] =
        [function, extra_state, argument].map(with_exposed_provenance_mut::<c_void>);
    // SAFETY: the user gave this function for this purpose. Both targets pass an int as they pass a pointer.
    let code = unsafe {
        std::mem::transmute::<Address, unsafe extern "C" fn(Address, Address) -> c_int>(function)(
            extra_state,
            argument,
        )
    };
    match code {
        0 => Ok(()),
        _ => Err(error!(Other, "a generalized request's {name} returned error code {code}").with_code(code)),
    }
}

fn find(id: RequestId) -> Option<Generalized> {
    REQUESTS.lock().get(&id).copied()
}

/// Our table goes first: once the engine lets go of the id, another thread may be given it.
fn release(id: RequestId) -> Result<()> {
    let request = REQUESTS.lock().remove(&id).ok_or_else(|| error!(Request, "the request has been freed"))?;
    lock()?.free_request(id)?;
    call(request.free, request.extra_state, 0, "free_fn")
}

pub fn grequest_start(
    query: Address,
    free: Address,
    cancel: Address,
    extra_state: Address,
) -> Result<RequestId> {
    arg::pointer(query, "query_fn")
        .and(arg::pointer(free, "free_fn"))
        .and(arg::pointer(cancel, "cancel_fn"))?;
    let [query, free, cancel, extra_state] =
        [query, free, cancel, extra_state].map(Address::expose_provenance);
    let id = lock()?.p2p().start_external(CommId::SELF, true)?;
    REQUESTS
        .lock()
        .insert(id, Generalized { query, free, cancel, extra_state, is_complete: false, is_freed: false });
    Ok(id)
}

pub fn grequest_complete(id: RequestId) -> Result<()> {
    let is_freed = REQUESTS.lock().get_mut(&id).map(|request| {
        request.is_complete = true;
        request.is_freed
    });
    let is_freed = is_freed.ok_or_else(|| error!(Request, "the request is not a generalized one"))?;
    lock()?.p2p().complete_external(id, Ok(Status::EMPTY))?;
    if is_freed { release(id) } else { Ok(()) }
}

/// `None` for a request of another kind.
pub fn free(id: RequestId) -> Option<Result<()>> {
    let is_complete = REQUESTS.lock().get_mut(&id).map(|request| {
        request.is_freed = true;
        request.is_complete
    })?;
    Some(if is_complete { release(id) } else { Ok(()) })
}

/// `None` for a request of another kind.
pub fn cancel(id: RequestId) -> Option<Result<()>> {
    find(id).map(|request| call(request.cancel, request.extra_state, request.is_complete.into(), "cancel_fn"))
}

/// Asks a complete request for its status. `None` for a request of another kind.
pub fn query<A: Abi>(id: RequestId) -> Option<(Status, Result<()>)> {
    let request = find(id)?;
    // SAFETY: a status is all ints.
    let mut status: CStatus<A> = unsafe { std::mem::zeroed() };
    report(Some(&mut status), Status::EMPTY);
    let outcome = call(request.query, request.extra_state, (&raw mut status).expose_provenance(), "query_fn");
    let fields = status.fields();
    let (source, tag) = (Source::Rank(fields.source), Some(fields.tag));
    Some((Status { source, tag, bytes: fields.bytes, cancelled: fields.cancelled != 0 }, outcome))
}

/// Ends a request that a wait or a test has found complete. The engine must be unlocked.
pub fn conclude<A: Abi>(id: RequestId) -> Completion {
    let (status, queried) = query::<A>(id).unwrap_or((Status::EMPTY, Ok(())));
    Completion {
        status,
        error: queried.and(release(id)).err(),
        comm: CommId::SELF,
        disposal: Disposal::Freed,
    }
}
