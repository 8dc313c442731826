//! Requests whose buffer is a copy of a Fortran array section.
//!
//! The Fortran library makes the copies (`fortran/sections.c`), but a request may be started and completed from
//! any language. So it is the C entry points that tell it when to fill a copy, write it back and free it.

use std::collections::BTreeMap;
use std::ffi::{c_int, c_void};
use std::ptr::with_exposed_provenance_mut;
use std::sync::atomic::{AtomicBool, Ordering};

use hawser_core::RequestId;
use hawser_core::runtime::lock;
use hawser_proto::{Result, error};

use crate::abi::Abi;
use crate::arg;
use crate::body::errhandler::{Owner, raise};
use crate::handle::Handle;
use crate::registry::Global;

/// `fortran/sections.c` has the same numbers.
#[derive(Clone, Copy)]
#[repr(C)]
enum Event {
    Starting = 0,
    Complete = 1,
    Gone = 2,
}

/// What a call does with the requests that it is given.
#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    Starting,
    Completing,
    Freeing,
}

type Notify = unsafe extern "C" fn(*mut c_void, Event);

struct Staged {
    notify: Notify,
    copy: usize,
    is_written: bool,
}

static STAGED: Global<BTreeMap<RequestId, Vec<Staged>>> = Global::new(BTreeMap::new());
/// Written under that lock. Whoever was given a request has seen what its maker wrote, so it needs no ordering.
static IS_IN_USE: AtomicBool = AtomicBool::new(false);

#[inline(always)]
pub fn is_in_use() -> bool {
    IS_IN_USE.load(Ordering::Relaxed)
}

fn change<T>(change: impl FnOnce(&mut BTreeMap<RequestId, Vec<Staged>>) -> T) -> T {
    let mut staged = STAGED.lock();
    let result = change(&mut staged);
    IS_IN_USE.store(!staged.is_empty(), Ordering::Relaxed);
    result
}

fn tell(copies: &[Staged], events: &[Event]) {
    for (staged, &event) in copies.iter().flat_map(|staged| events.iter().map(move |event| (staged, event))) {
        // SAFETY: the Fortran library gave this function for this copy, which lives until it is told `Gone`.
        unsafe { (staged.notify)(with_exposed_provenance_mut(staged.copy), event) }
    }
}

pub fn watch_request(id: RequestId, notify: *mut c_void, copy: *mut c_void, is_written: bool) -> Result<()> {
    // SAFETY: only the Fortran library calls this, with a function of that shape.
    let notify =
        unsafe { std::mem::transmute::<*mut c_void, Notify>(arg::pointer(notify, "notify")?.as_ptr()) };
    let staged = Staged { notify, copy: copy.expose_provenance(), is_written };
    if id == RequestId::COMPLETED {
        tell(&[staged], &[Event::Complete, Event::Gone]);
    } else {
        change(|all| all.entry(id).or_default().push(staged));
    }
    Ok(())
}

fn is_done(id: RequestId) -> bool {
    lock().and_then(|mpi| mpi.requests().is_done(id)).unwrap_or(false)
}

/// Makes `call` if one of its requests has copies. Those leave the table first, because afterwards an id may be
/// another thread's; so `call` can be the entry point that asks.
///
/// # Safety
/// `requests` is null, or holds `count` handles.
#[cold]
#[inline(never)]
pub unsafe fn around<A: Abi>(
    requests: *const Handle<A, RequestId>,
    count: c_int,
    purpose: Purpose,
    call: &dyn Fn() -> c_int,
) -> Option<c_int> {
    // SAFETY: the caller's promise, as every index is below `count`.
    let id_at = |index| unsafe { requests.add(index).read() }.id();
    let count = usize::try_from(count).ok().filter(|_| !requests.is_null())?;
    let held: Vec<_> = change(|all| {
        (0..count).filter_map(|index| Some((index, all.remove_entry(&id_at(index)?)?))).collect()
    });
    let (_, (first, copies)) = held.first()?;
    if purpose == Purpose::Freeing && !is_done(*first) {
        // Nothing will say when MPI has finished with the copies, so those that it only reads stay for good.
        if !copies.iter().any(|staged| staged.is_written) {
            return Some(call());
        }
        change(|all| all.extend(held.into_iter().map(|(_, entry)| entry)));
        let cause =
            error!(Request, "the request is pending, and its data has yet to be copied to an array section");
        return Some(raise::<A>("MPI_Request_free", Owner::Comm(None), cause.into()));
    }
    if purpose == Purpose::Starting {
        held.iter().for_each(|(_, (_, copies))| tell(copies, &[Event::Starting]));
    }
    let code = call();
    for (index, (id, copies)) in held {
        if id_at(index).is_none() {
            tell(&copies, &[Event::Complete, Event::Gone]);
            continue;
        }
        if purpose == Purpose::Completing && is_done(id) {
            tell(&copies, &[Event::Complete]);
        }
        change(|all| all.insert(id, copies));
    }
    Some(code)
}
