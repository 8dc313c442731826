//! What the entry points use for `HAWSER_CHECK`: they show `hawser_core::check` a call's arguments and results.

use std::ffi::{CStr, c_int, c_void};
use std::ptr::null_mut;

use hawser_core::check::{self, Arguments, List, Results};
use hawser_core::health::calls;
use hawser_core::profile::Call;
use hawser_core::{MessageId, RequestId, Source, Status, TypeId};

use crate::abi::Abi;
use crate::body::staging;
use crate::handle::{Handle, Kind};
use crate::status::CStatus;

pub fn address<A: Abi>(buffer: *mut c_void) -> Option<*mut c_void> {
    (buffer.addr() != A::IN_PLACE).then_some(buffer)
}

pub fn integers<T: Copy + TryInto<i64>>(start: *mut T) -> Option<List<i64>> {
    Some(List {
        start: start.cast(),
        // SAFETY: a list is read only where the standard has the program fill it.
        element: |start, index| unsafe { start.cast::<T>().add(index).read() }.try_into().unwrap_or(-1),
    })
}

pub fn datatypes<A: Abi>(start: *mut Handle<A, TypeId>) -> Option<List<Option<TypeId>>> {
    Some(List {
        start: start.cast(),
        // SAFETY: as above.
        element: |start, index| unsafe { id(start.cast::<Handle<A, _>>().add(index)) },
    })
}

/// # Safety
/// `handle` is null or points to one.
#[inline(never)]
pub unsafe fn id<A: Abi, K: Kind>(handle: *const Handle<A, K>) -> Option<K> {
    // SAFETY: the caller's promise.
    unsafe { handle.as_ref() }?.id()
}

/// # Safety
/// `requests` is null, or holds `count` handles.
#[inline(never)]
pub unsafe fn ids<A: Abi>(requests: *const Handle<A, RequestId>, count: c_int) -> Vec<Option<RequestId>> {
    let count = if requests.is_null() { 0 } else { count.max(0) as usize };
    // SAFETY: the caller's promise, as every index is below `count`.
    (0..count).map(|index| unsafe { id(requests.add(index)) }).collect()
}

/// Where a call puts the handle of a new object, and how to get its id from there.
pub struct Made(&'static str, *const c_void, unsafe fn(*const c_void) -> Option<u32>);

pub fn made<A: Abi, K: Kind>(noun: &'static str, handle: *mut Handle<A, K>) -> Made {
    Made(noun, handle.cast(), |handle| {
        // SAFETY: it is asked only after the call has stored a handle.
        let id = unsafe { id(handle.cast::<Handle<A, K>>()) }?;
        id.predefined_row::<A>().is_none().then(|| id.raw())
    })
}

/// Where a call puts its results, by the standard's names. Each is null if the procedure has no such parameter.
pub struct Outputs<A: Abi> {
    pub flag: *mut c_int,
    pub indx: *mut c_int,
    pub outcount: *mut c_int,
    pub indices: *mut c_int,
    /// `None` if it has neither one status nor an array of them.
    pub statuses: Option<*mut CStatus<A>>,
    pub request: *mut Handle<A, RequestId>,
    pub message: *mut Handle<A, MessageId>,
    pub made: Option<Made>,
}

fn read_status<A: Abi>(status: &CStatus<A>) -> Status {
    let fields = status.fields();
    let source = if fields.source < 0 { Source::Null } else { Source::Rank(fields.source) };
    Status { source, tag: Some(fields.tag), bytes: fields.bytes, cancelled: fields.cancelled != 0 }
}

impl<A: Abi> Outputs<A> {
    #[inline(never)]
    pub fn new() -> Self {
        let [flag, indx, outcount, indices] = [null_mut(); 4];
        let (request, message) = (null_mut(), null_mut());
        Self { flag, indx, outcount, indices, statuses: None, request, message, made: None }
    }

    /// # Safety
    /// The call has succeeded, and was given `requests` of them.
    unsafe fn read(&self, requests: Option<usize>) -> Results {
        // SAFETY: it has stored each result that is not null, and a status for each of these indices.
        unsafe {
            let flag = self.flag.as_ref().is_none_or(|&flag| flag != 0);
            let ended: Vec<usize> = match (self.indx.as_ref(), self.outcount.as_ref()) {
                _ if !flag => Vec::new(),
                (Some(&index), _) => usize::try_from(index).into_iter().collect(),
                (_, Some(&count)) => {
                    (0..count.max(0) as usize).map(|at| *self.indices.add(at) as usize).collect()
                }
                (None, None) => (0..requests.unwrap_or(1)).collect(),
            };
            let status_at = |at| Some(read_status(&*self.statuses?.add(at)));
            Results {
                flag,
                statuses: ended
                    .into_iter()
                    .enumerate()
                    .filter_map(|(at, index)| Some((index, status_at(at)?)))
                    .collect(),
                request: id(self.request),
                message: id(self.message),
                made: self.made.as_ref().and_then(|&Made(noun, handle, id)| Some((noun, id(handle)?))),
            }
        }
    }
}

/// Makes `general`, which takes the place for its statuses, and has the checker look before and after.
///
/// # Safety
/// As for [`check::before`], and `outputs` are what the standard requires of the program.
#[inline(never)]
pub unsafe fn around<A: Abi>(
    call: &Call,
    name: &'static CStr,
    arguments: &mut Arguments,
    outputs: &mut Outputs<A>,
    general: &dyn Fn(*mut CStatus<A>) -> c_int,
) -> c_int {
    calls::enter(name);
    arguments.is_staged = staging::is_in_use();
    let requests = arguments.role.takes_requests().then_some(arguments.requests.len());
    let mut own = Vec::new();
    // SAFETY: the caller's promise.
    if outputs.statuses.is_some_and(|given| unsafe { CStatus::wanted(given) }.is_none()) {
        // `MPI_Waitany` writes a status even for no requests.
        // SAFETY: a status is made of integers.
        own.resize_with(requests.unwrap_or(1).max(1), || unsafe { std::mem::zeroed::<CStatus<A>>() });
        outputs.statuses = Some(own.as_mut_ptr());
    }
    // SAFETY: the caller's promise.
    let ticket = unsafe { check::before(call, arguments) };
    let code = general(outputs.statuses.unwrap_or(null_mut()));
    if let Some(ticket) = ticket {
        // SAFETY: the call has succeeded.
        check::after(ticket, arguments, (code == 0).then(|| unsafe { outputs.read(requests) }).as_ref());
    }
    calls::leave();
    code
}
