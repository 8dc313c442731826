//! Sessions (MPI 5.0, section 11.3). They share one engine, with each other and with the world model.

use std::ffi::{c_int, c_void};

use hawser_core::runtime;
use hawser_core::{Attachment, CommId, GroupId};
use hawser_proto::{Result, error};

use crate::abi::Abi;
use crate::arg::Text;
use crate::body::comm::{comm_group, comm_size};
use crate::body::errhandler::{self, ErrhandlerId, Owner};
use crate::body::info::{Info, InfoId};
use crate::body::{buffer, environment};
use crate::handle::{Handle, freed};
use crate::registry::{Global, Registry};

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct SessionId(pub u32);

static SESSIONS: Global<Registry<()>> = Global::new(Registry::new());

const PROCESS_SETS: [(&str, CommId); 2] = [("mpi://WORLD", CommId::WORLD), ("mpi://SELF", CommId::SELF)];

impl SessionId {
    pub fn check(self) -> Result<Self> {
        SESSIONS.lock().get(self.0).map(|()| self).ok_or_else(freed::<Self>)
    }
}

/// The communicator that has the members of a process set.
pub fn process_set(name: &[u8]) -> Result<CommId> {
    let found = PROCESS_SETS.iter().find(|(known, _)| known.as_bytes().eq_ignore_ascii_case(name));
    found
        .map(|(_, comm)| *comm)
        .ok_or_else(|| error!(Arg, "there is no process set \"{}\"", name.escape_ascii()))
}

pub fn session_init<A: Abi>(info: Option<InfoId>, handler: Option<ErrhandlerId>) -> Result<SessionId> {
    errhandler::check(Owner::Session(None), handler)?;
    Info::of(info)?.get(b"thread_level").map_or(Ok(()), check_thread_level)?;
    environment::start::<A>(runtime::open_session)?;
    let session = SessionId(SESSIONS.lock().insert(()));
    session_set_errhandler(session, handler.unwrap_or(ErrhandlerId::FATAL)).and(Ok(session))
}

fn check_thread_level(level: &[u8]) -> Result<()> {
    let levels = ["MPI_THREAD_SINGLE", "MPI_THREAD_FUNNELED", "MPI_THREAD_SERIALIZED", "MPI_THREAD_MULTIPLE"];
    if levels.iter().any(|known| known.as_bytes().eq_ignore_ascii_case(level.trim_ascii())) {
        return Ok(());
    }
    Err(error!(
        InfoValue,
        "thread_level is \"{}\", which is none of {}",
        level.escape_ascii(),
        levels.join(", ")
    ))
}

pub fn session_finalize<A: Abi>(handle: &mut Handle<A, SessionId>) -> Result<()> {
    let session = handle.get("session")?.check()?;
    if !runtime::is_forked_child() {
        buffer::detach(Attachment::Session(session.0))?;
        runtime::close_session()?;
    }
    errhandler::forget(Owner::Session(Some(session)));
    SESSIONS.lock().remove(session.0);
    handle.clear();
    Ok(())
}

pub fn session_get_num_psets(session: SessionId, _info: Option<InfoId>) -> Result<usize> {
    session.check().and(Ok(PROCESS_SETS.len()))
}

pub fn session_get_nth_pset(
    session: SessionId,
    _info: Option<InfoId>,
    n: c_int,
    capacity: &mut usize,
    out: Text,
) -> Result<()> {
    session.check()?;
    let found = usize::try_from(n).ok().and_then(|n| PROCESS_SETS.get(n));
    let (name, _) =
        found.ok_or_else(|| error!(Arg, "n is {n}, but there are {} process sets", PROCESS_SETS.len()))?;
    out.write(name.as_bytes(), std::mem::replace(capacity, name.len() + 1)).map(drop)
}

/// Hawser is always thread-safe.
pub fn session_get_info(session: SessionId) -> Result<InfoId> {
    session.check()?;
    let mut info = Info::default();
    info.set("thread_level", "MPI_THREAD_MULTIPLE");
    info.set_memory_kinds();
    Ok(info.publish())
}

/// No hint changes a session once it has started.
pub fn session_set_info(session: SessionId, info: Option<InfoId>) -> Result<()> {
    session.check().and(Info::of(info).map(drop))
}

pub fn session_get_pset_info(session: SessionId, name: &[u8]) -> Result<InfoId> {
    session.check()?;
    let mut info = Info::default();
    info.set("mpi_size", comm_size(process_set(name)?)?.to_string());
    Ok(info.publish())
}

pub fn group_from_session_pset(session: SessionId, name: &[u8]) -> Result<GroupId> {
    session.check()?;
    comm_group(process_set(name)?)
}

fn owner(session: SessionId) -> Result<Owner> {
    Ok(Owner::Session(Some(session.check()?)))
}

pub fn session_create_errhandler(function: *mut c_void) -> Result<ErrhandlerId> {
    errhandler::create::<SessionId>(function)
}

pub fn session_set_errhandler(session: SessionId, handler: ErrhandlerId) -> Result<()> {
    errhandler::set::<SessionId>(owner(session)?, handler)
}

pub fn session_get_errhandler(session: SessionId) -> Result<ErrhandlerId> {
    owner(session).map(errhandler::get)
}

pub fn session_call_errhandler<A: Abi>(session: SessionId, code: c_int) -> Result<()> {
    owner(session).map(|owner| errhandler::call::<A>("MPI_Session_call_errhandler", owner, code))
}
