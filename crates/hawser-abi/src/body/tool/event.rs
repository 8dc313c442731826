//! The one event, a change of link, and its source.
//!
//! The progress thread may be the one that meets it, and runs no user code, so a thread of the tool's own
//! delivers it. A callback that is not thread-safe therefore cannot be called, and its events count as dropped.

use std::collections::BTreeMap;
use std::ffi::{c_int, c_void};
use std::ptr::with_exposed_provenance_mut;
use std::sync::atomic::{AtomicI64, Ordering};
use std::sync::{LazyLock, OnceLock};
use std::time::Instant;

use hawser_core::TypeId;
use hawser_core::health::{self, LinkChange};
use hawser_data::Primitive;
use hawser_proto::Result;

use super::{ELEMENT_NAMES, Length, Token, give, index_of, nth, refusal};
use crate::abi::Abi;
use crate::arg::{self, Text};
use crate::body::info::{Info, InfoId};
use crate::handle::Handle;
use crate::registry::Global;

type Address = *mut c_void;

pub(super) const EVENTS: [&str; 1] = ["link_change"];
pub(super) const ELEMENTS: [&str; 1] = ["kind"];
const SOURCES: [&str; 1] = ["network"];

#[derive(Default)]
struct Registration {
    /// By safety level: a function and its data.
    callbacks: BTreeMap<c_int, [usize; 2]>,
    dropped_handler: usize,
    /// The function and data that `MPI_T_event_handle_free` gave while an event was being delivered.
    farewell: Option<[usize; 2]>,
    is_in_use: bool,
}

static REGISTRATIONS: Global<BTreeMap<Token, Registration>> = Global::new(BTreeMap::new());
/// The event that is being delivered, whose handle is [`INSTANCE`].
static CURRENT: Global<Option<LinkChange>> = Global::new(None);
const INSTANCE: Token = 1;
static ORIGIN: LazyLock<Instant> = LazyLock::new(Instant::now);

fn ticks(at: Instant) -> i64 {
    at.saturating_duration_since(*ORIGIN).as_nanos() as i64
}

fn with_registration<A: Abi, T>(handle: Token, work: impl FnOnce(&mut Registration) -> T) -> Result<T> {
    let mut all = REGISTRATIONS.lock();
    all.get_mut(&handle)
        .filter(|found| found.farewell.is_none())
        .map(work)
        .ok_or_else(|| refusal(A::T_ERR_INVALID_HANDLE))
}

/// # Safety
/// `address` is a function of type `F`, or zero.
unsafe fn function<F: Copy>(address: usize) -> Option<F> {
    // SAFETY: the caller's promise.
    (address != 0)
        .then(|| unsafe { std::mem::transmute_copy(&with_exposed_provenance_mut::<c_void>(address)) })
}

fn announce_close(handle: Token, [callback, data]: [usize; 2], safety: c_int) {
    // SAFETY: the user gave it as a free callback.
    unsafe {
        if let Some(callback) = function::<unsafe extern "C" fn(Token, c_int, Address)>(callback) {
            callback(handle, safety, with_exposed_provenance_mut(data));
        }
    }
}

fn deliver<A: Abi>(handle: Token) {
    let safety = A::T_CB_REQUIRE_THREAD_SAFE;
    let chosen = with_registration::<A, _>(handle, |registration| {
        registration.is_in_use = true;
        let safe = registration.callbacks.range(safety..).next().map(|(_, callback)| *callback);
        (safe, registration.callbacks.values().next_back().copied(), registration.dropped_handler)
    });
    // SAFETY: the user gave these functions for these purposes.
    unsafe {
        match chosen {
            Ok((Some([callback, data]), ..)) => {
                let callback = function::<unsafe extern "C" fn(Token, Token, c_int, Address)>(callback);
                callback.expect("a null callback is removed")(
                    INSTANCE,
                    handle,
                    safety,
                    with_exposed_provenance_mut(data),
                );
            }
            Ok((None, Some([_, data]), handler)) => {
                if let Some(handler) =
                    function::<unsafe extern "C" fn(i64, Token, c_int, c_int, Address)>(handler)
                {
                    handler(1, handle, 0, safety, with_exposed_provenance_mut(data));
                }
            }
            _ => {}
        }
    }
    let mut all = REGISTRATIONS.lock();
    let Some(registration) = all.get_mut(&handle) else { return };
    registration.is_in_use = false;
    if let Some(farewell) = registration.farewell {
        all.remove(&handle);
        drop(all);
        announce_close(handle, farewell, safety);
    }
}

fn start_delivering<A: Abi>() -> Result<()> {
    static STARTED: OnceLock<bool> = OnceLock::new();
    let started = STARTED.get_or_init(|| {
        LazyLock::force(&ORIGIN);
        let changes = health::subscribe_to_link_changes();
        let serve = move || {
            for change in changes {
                *CURRENT.lock() = Some(change);
                let handles = Vec::from_iter(REGISTRATIONS.lock().keys().copied());
                handles.into_iter().for_each(deliver::<A>);
                *CURRENT.lock() = None;
            }
        };
        hawser_sys::thread::spawn_without_signals("hawser-events", serve).is_ok()
    });
    if *started { Ok(()) } else { Err(refusal(A::T_ERR_MEMORY)) }
}

/// No hint changes anything here.
fn no_hints() -> InfoId {
    Info::default().publish()
}

pub fn t_source_get_num<A: Abi>() -> Result<usize> {
    Ok(SOURCES.len())
}

pub fn t_source_get_info<A: Abi>(
    index: c_int,
    name: Text,
    name_length: Length,
    description: Text,
    description_length: Length,
) -> Result<(c_int, i64, i64, InfoId)> {
    give(nth::<A, _>(&SOURCES, index)?, name, name_length);
    give("This rank's network paths.", description, description_length);
    Ok((A::T_SOURCE_ORDERED, 1_000_000_000, i64::MAX, no_hints()))
}

pub fn t_source_get_timestamp<A: Abi>(index: c_int) -> Result<i64> {
    nth::<A, _>(&SOURCES, index).and(Ok(ticks(Instant::now())))
}

pub fn t_event_get_num<A: Abi>() -> Result<usize> {
    Ok(EVENTS.len())
}

pub fn t_event_get_index<A: Abi>(name: &[u8]) -> Result<usize> {
    index_of::<A>(EVENTS.into_iter(), name)
}

pub fn t_event_get_info<A: Abi>(
    index: c_int,
    name: Text,
    name_length: Length,
    first_type: Option<&mut Handle<A, TypeId>>,
    first_displacement: Option<&mut isize>,
    elements: Option<&mut c_int>,
    description: Text,
    description_length: Length,
) -> Result<(c_int, Token, InfoId, c_int)> {
    give(nth::<A, _>(&EVENTS, index)?, name, name_length);
    give(
        "Traffic has left a path (kind 0), returned to one (1), or found none (2).",
        description,
        description_length,
    );
    if elements.is_some_and(|room| std::mem::replace(room, ELEMENTS.len() as c_int) > 0) {
        first_type.into_iter().for_each(|place| *place = Handle::new(TypeId::of(Primitive::Int)));
        first_displacement.into_iter().for_each(|place| *place = 0);
    }
    Ok((A::T_VERBOSITY_USER_BASIC, ELEMENT_NAMES, no_hints(), A::T_BIND_NO_OBJECT))
}

pub fn t_event_handle_alloc<A: Abi>(index: c_int, _object: Address, _info: Option<InfoId>) -> Result<Token> {
    /// Only a count.
    static LAST: AtomicI64 = AtomicI64::new(0);
    nth::<A, _>(&EVENTS, index)?;
    start_delivering::<A>()?;
    let handle = LAST.fetch_add(1, Ordering::Relaxed) + 1;
    REGISTRATIONS.lock().insert(handle, Registration::default());
    Ok(handle)
}

pub fn t_event_handle_free<A: Abi>(handle: Token, data: Address, callback: Address) -> Result<()> {
    let farewell = [callback, data].map(Address::expose_provenance);
    let is_in_use = with_registration::<A, _>(handle, |registration| {
        registration.farewell = Some(farewell);
        registration.is_in_use
    })?;
    if !is_in_use && REGISTRATIONS.lock().remove(&handle).is_some() {
        announce_close(handle, farewell, A::T_CB_REQUIRE_NONE);
    }
    Ok(())
}

pub fn t_event_handle_set_info<A: Abi>(handle: Token, _info: Option<InfoId>) -> Result<()> {
    with_registration::<A, _>(handle, |_| ())
}

pub fn t_event_handle_get_info<A: Abi>(handle: Token) -> Result<InfoId> {
    with_registration::<A, _>(handle, |_| no_hints())
}

pub fn t_event_callback_set_info<A: Abi>(handle: Token, _safety: c_int, info: Option<InfoId>) -> Result<()> {
    t_event_handle_set_info::<A>(handle, info)
}

pub fn t_event_callback_get_info<A: Abi>(handle: Token, _safety: c_int) -> Result<InfoId> {
    t_event_handle_get_info::<A>(handle)
}

pub fn t_event_register_callback<A: Abi>(
    handle: Token,
    safety: c_int,
    _info: Option<InfoId>,
    data: Address,
    callback: Address,
) -> Result<()> {
    with_registration::<A, _>(handle, |registration| {
        registration.callbacks.remove(&safety);
        let given = [callback, data].map(Address::expose_provenance);
        registration.callbacks.extend((!callback.is_null()).then_some((safety, given)));
    })
}

pub fn t_event_set_dropped_handler<A: Abi>(handle: Token, handler: Address) -> Result<()> {
    with_registration::<A, _>(handle, |registration| {
        registration.dropped_handler = handler.expose_provenance()
    })
}

fn current<A: Abi>(instance: Token) -> Result<LinkChange> {
    CURRENT.lock().filter(|_| instance == INSTANCE).ok_or_else(|| refusal(A::T_ERR_INVALID_HANDLE))
}

pub fn t_event_read<A: Abi>(instance: Token, element: c_int, buffer: Address) -> Result<()> {
    nth::<A, _>(&ELEMENTS, element).and_then(|_| t_event_copy::<A>(instance, buffer))
}

pub fn t_event_copy<A: Abi>(instance: Token, buffer: Address) -> Result<()> {
    let kind = current::<A>(instance)?.kind;
    // SAFETY: the standard requires room for the event's elements.
    arg::pointer(buffer.cast::<c_int>(), "buffer").map(|place| unsafe { place.write_unaligned(kind) })
}

pub fn t_event_get_timestamp<A: Abi>(instance: Token) -> Result<i64> {
    current::<A>(instance).map(|change| ticks(change.at))
}

pub fn t_event_get_source<A: Abi>(instance: Token) -> Result<c_int> {
    current::<A>(instance).and(Ok(0))
}
