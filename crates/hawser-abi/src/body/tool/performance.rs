//! Performance variables. A counter counts only while its handle is started; a level is always current.

use std::collections::BTreeMap;
use std::ffi::{c_int, c_void};

use hawser_core::TypeId;
use hawser_core::runtime::{Mpi, lock};
use hawser_data::Primitive;
use hawser_proto::Result;

use super::{Length, Token, give, index_of, nth, refusal};
use crate::abi::Abi;
use crate::arg::{self, Buffer, Text};
use crate::registry::{Global, Registry};

pub(super) struct Variable {
    name: &'static str,
    help: &'static str,
    is_counter: bool,
    read: fn(&mut Mpi) -> u64,
}

fn bytes_by(mpi: &Mpi, transports: &[&str]) -> u64 {
    mpi.usage().iter().filter(|usage| transports.contains(&usage.transport)).map(|usage| usage.bytes).sum()
}

#[rustfmt::skip]
pub(super) static VARIABLES: [Variable; 6] = [
    Variable { name: "shm_bytes_sent", is_counter: true, read: |mpi| bytes_by(mpi, &["shm"]),
        help: "Bytes that this rank has sent through shared memory." },
    Variable { name: "rdma_bytes_sent", is_counter: true, read: |mpi| bytes_by(mpi, &["rdma", "ud", "ofi"]),
        help: "Bytes that this rank has sent over RDMA or libfabric, with framing and replays." },
    Variable { name: "tcp_bytes_sent", is_counter: true, read: |mpi| bytes_by(mpi, &["tcp"]),
        help: "Bytes that this rank has sent over TCP, with framing and replays." },
    Variable { name: "link_changes", is_counter: true, read: Mpi::link_changes,
        help: "How often this rank's traffic has left a path, returned to one, or found none." },
    Variable { name: "pending_requests", is_counter: false, read: |mpi| mpi.requests().pending_requests() as u64,
        help: "Operations of this rank that have started and not ended." },
    Variable { name: "redials", is_counter: true, read: |mpi| mpi.transports().redials(),
        help: "How often this rank has needed a new path to a peer that it had reached before." },
];

impl Variable {
    fn class<A: Abi>(&self) -> c_int {
        if self.is_counter { A::T_PVAR_CLASS_COUNTER } else { A::T_PVAR_CLASS_LEVEL }
    }

    fn now(&self) -> u64 {
        lock().map_or(0, |mut mpi| (self.read)(&mut mpi))
    }
}

struct Watch {
    session: Token,
    variable: &'static Variable,
    counted: u64,
    /// The variable's value when counting last began.
    since: Option<u64>,
}

impl Watch {
    /// Brings `counted` up to date.
    fn count(&mut self) -> &mut u64 {
        if let Some(since) = &mut self.since {
            let now = self.variable.now();
            self.counted += now.saturating_sub(std::mem::replace(since, now));
        }
        &mut self.counted
    }
}

static SESSIONS: Global<Registry<()>> = Global::new(Registry::new());
static WATCHES: Global<BTreeMap<Token, Watch>> = Global::new(BTreeMap::new());
/// The lowest handle. Those below are the ABIs' special ones.
const FIRST_HANDLE: Token = 16;

fn check_session<A: Abi>(session: Token) -> Result<()> {
    let known = u32::try_from(session).is_ok_and(|session| SESSIONS.lock().get(session).is_some());
    if known { Ok(()) } else { Err(refusal(A::T_ERR_INVALID_SESSION)) }
}

fn with_watch<A: Abi, T>(
    session: Token,
    handle: Token,
    work: impl FnOnce(&mut Watch) -> Result<T>,
) -> Result<T> {
    check_session::<A>(session)?;
    let mut watches = WATCHES.lock();
    work(
        watches
            .get_mut(&handle)
            .filter(|watch| watch.session == session)
            .ok_or_else(|| refusal(A::T_ERR_INVALID_HANDLE))?,
    )
}

/// Changes one counter, or all of the session's. Naming a level is `refused`.
fn with_counters<A: Abi>(
    session: Token,
    handle: Token,
    refused: c_int,
    mut change: impl FnMut(&mut Watch),
) -> Result<()> {
    if handle as usize != A::T_PVAR_ALL_HANDLES {
        return with_watch::<A, _>(session, handle, |watch| {
            watch.variable.is_counter.then(|| change(watch)).ok_or_else(|| refusal(refused))
        });
    }
    check_session::<A>(session)?;
    WATCHES
        .lock()
        .values_mut()
        .filter(|watch| watch.session == session && watch.variable.is_counter)
        .for_each(change);
    Ok(())
}

pub fn t_pvar_get_num<A: Abi>() -> Result<usize> {
    Ok(VARIABLES.len())
}

pub fn t_pvar_get_index<A: Abi>(name: &[u8], class: c_int) -> Result<usize> {
    let index = index_of::<A>(VARIABLES.iter().map(|variable| variable.name), name)?;
    if VARIABLES[index].class::<A>() == class { Ok(index) } else { Err(refusal(A::T_ERR_INVALID_NAME)) }
}

/// Verbosity, class, datatype, enumeration and binding; and whether it is read-only, continuous and atomic.
type Description = (c_int, c_int, TypeId, Token, c_int, bool, bool, bool);

pub fn t_pvar_get_info<A: Abi>(
    index: c_int,
    name: Text,
    name_length: Length,
    description: Text,
    description_length: Length,
) -> Result<Description> {
    let variable = nth::<A, _>(&VARIABLES, index)?;
    give(variable.name, name, name_length);
    give(variable.help, description, description_length);
    let (datatype, counts) = (TypeId::of(Primitive::UnsignedLongLong), variable.is_counter);
    Ok((
        A::T_VERBOSITY_USER_BASIC,
        variable.class::<A>(),
        datatype,
        0,
        A::T_BIND_NO_OBJECT,
        !counts,
        !counts,
        counts,
    ))
}

pub fn t_pvar_session_create<A: Abi>() -> Result<u32> {
    Ok(SESSIONS.lock().insert(()))
}

pub fn t_pvar_session_free<A: Abi>(session: &mut Token) -> Result<()> {
    check_session::<A>(*session)?;
    WATCHES.lock().retain(|_, watch| watch.session != *session);
    SESSIONS.lock().remove(std::mem::take(session) as u32);
    Ok(())
}

pub fn t_pvar_handle_alloc<A: Abi>(
    session: Token,
    index: c_int,
    _object: *mut c_void,
) -> Result<(Token, c_int)> {
    check_session::<A>(session)?;
    let (variable, mut watches) = (nth::<A, _>(&VARIABLES, index)?, WATCHES.lock());
    let handle = watches.last_key_value().map_or(FIRST_HANDLE, |(last, _)| last + 1);
    watches.insert(handle, Watch { session, variable, counted: 0, since: None });
    Ok((handle, 1))
}

pub fn t_pvar_handle_free<A: Abi>(session: Token, handle: &mut Token) -> Result<()> {
    with_watch::<A, _>(session, *handle, |_| Ok(()))?;
    WATCHES.lock().remove(&std::mem::take(handle));
    Ok(())
}

pub fn t_pvar_start<A: Abi>(session: Token, handle: Token) -> Result<()> {
    with_counters::<A>(session, handle, A::T_ERR_PVAR_NO_STARTSTOP, |watch| {
        watch.since = watch.since.or_else(|| Some(watch.variable.now()));
    })
}

pub fn t_pvar_stop<A: Abi>(session: Token, handle: Token) -> Result<()> {
    with_counters::<A>(session, handle, A::T_ERR_PVAR_NO_STARTSTOP, |watch| {
        watch.count();
        watch.since = None;
    })
}

pub fn t_pvar_reset<A: Abi>(session: Token, handle: Token) -> Result<()> {
    with_counters::<A>(session, handle, A::T_ERR_PVAR_NO_WRITE, |watch| *watch.count() = 0)
}

fn store(value: u64, buffer: *mut c_void) -> Result<()> {
    // SAFETY: the standard requires room for one value of the variable's type.
    arg::pointer(buffer.cast::<u64>(), "buf").map(|place| unsafe { place.write_unaligned(value) })
}

pub fn t_pvar_read<A: Abi>(session: Token, handle: Token, buffer: *mut c_void) -> Result<()> {
    with_watch::<A, _>(session, handle, |watch| {
        store(if watch.variable.is_counter { *watch.count() } else { watch.variable.now() }, buffer)
    })
}

fn replace<A: Abi>(session: Token, handle: Token, value: u64) -> Result<u64> {
    with_watch::<A, _>(session, handle, |watch| {
        let old = watch.variable.is_counter.then(|| std::mem::replace(watch.count(), value));
        old.ok_or_else(|| refusal(A::T_ERR_PVAR_NO_WRITE))
    })
}

pub fn t_pvar_write<A: Abi>(session: Token, handle: Token, buffer: Buffer) -> Result<()> {
    // SAFETY: the standard requires one value of the variable's type.
    let value = unsafe { arg::pointer(buffer.address().cast::<u64>(), "buf")?.read_unaligned() };
    replace::<A>(session, handle, value).map(drop)
}

pub fn t_pvar_readreset<A: Abi>(session: Token, handle: Token, buffer: *mut c_void) -> Result<()> {
    store(replace::<A>(session, handle, 0)?, buffer)
}
