//! Starting other jobs and connecting to them.

use std::ffi::{CStr, OsStr, OsString, c_char, c_int};
use std::os::fd::BorrowedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::time::Duration;

use hawser_core::CommId;
use hawser_core::runtime::{self, Program, lock};
use hawser_proto::{ErrorClass, Result, error};

use crate::abi::Abi;
use crate::arg::{self, Array, Lazy, Text};
use crate::body::comm::{adopt_one, comm_free};
use crate::body::error_codes::row_of;
use crate::body::info::{Info, InfoId};
use crate::body::intercomm::comm_remote_size;
use crate::body::name;
use crate::failure::Outcome;
use crate::handle::Handle;

type Words = *mut *mut c_char;

pub fn open_port<A: Abi>(_info: Option<InfoId>, name: Text) -> Result<()> {
    name.write(runtime::open_port()?.as_bytes(), A::MAX_PORT_NAME as usize).map(drop)
}

pub fn close_port(name: &[u8]) -> Result<()> {
    runtime::close_port(&String::from_utf8_lossy(name))
}

pub fn comm_accept(
    port: Lazy<&[u8]>,
    _info: Lazy<Option<InfoId>>,
    root: c_int,
    comm: CommId,
) -> Result<CommId> {
    let joined = lock()?.accept(comm, root, || Ok(String::from_utf8_lossy(port()?).into()))?;
    Ok(adopt_one(comm, joined))
}

pub fn comm_connect(
    port: Lazy<&[u8]>,
    info: Lazy<Option<InfoId>>,
    root: c_int,
    comm: CommId,
) -> Result<CommId> {
    let limit = || {
        let hints = Info::of(info()?)?;
        let Some(text) = hints.get(b"timeout").map(String::from_utf8_lossy) else { return Ok(None) };
        let limit = text.trim().parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
        limit
            .map(Some)
            .ok_or_else(|| error!(InfoValue, "timeout is {text:?}, which is not a number of seconds"))
    };
    let joined = lock()?.connect(comm, root, || Ok((String::from_utf8_lossy(port()?).into(), limit()?)))?;
    Ok(adopt_one(comm, joined))
}

pub fn comm_join(fd: c_int) -> Result<CommId> {
    arg::length(fd.into(), "fd")?;
    // SAFETY: the standard requires an open socket that nothing else uses during the call.
    let joined = lock()?.join(unsafe { BorrowedFd::borrow_raw(fd) })?;
    Ok(adopt_one(CommId::SELF, joined))
}

pub fn comm_disconnect<A: Abi>(handle: &mut Handle<A, CommId>) -> Outcome<()> {
    let comm = handle.get("comm")?;
    if !matches!(comm, CommId::WORLD | CommId::SELF) {
        lock()?.disconnect(comm)?;
    }
    comm_free(handle)
}

pub fn comm_get_parent() -> Result<Option<CommId>> {
    Ok(*lock()?.parent())
}

/// Called once MPI has started.
pub fn furnish_parent<A: Abi>() -> Result<()> {
    comm_get_parent()?
        .map_or(Ok(()), |parent| name::set_name::<A>(adopt_one(CommId::WORLD, parent), b"MPI_COMM_PARENT"))
}

pub fn publish_name(service: &[u8], _info: Option<InfoId>, port: &[u8]) -> Result<()> {
    runtime::publish_name(service, port)
}

pub fn unpublish_name(service: &[u8], _info: Option<InfoId>, _port: &[u8]) -> Result<()> {
    runtime::unpublish_name(service)
}

pub fn lookup_name<A: Abi>(service: &[u8], _info: Option<InfoId>, port: Text) -> Result<()> {
    port.write(&runtime::lookup_name(service)?, A::MAX_PORT_NAME as usize).map(drop)
}

/// # Safety
/// `words` is null, or C strings up to a null pointer.
unsafe fn arguments(words: Words) -> Vec<OsString> {
    let word = |index| {
        // SAFETY: the caller's promise, as nothing is read past the first null.
        unsafe {
            words.as_ref().and_then(|_| words.add(index).read().as_ref()).map(|word| CStr::from_ptr(word))
        }
    };
    (0..).map_while(word).map(|word| OsStr::from_bytes(word.to_bytes()).into()).collect()
}

fn program(command: &[u8], arguments: Vec<OsString>, ranks: c_int, info: Option<InfoId>) -> Result<Program> {
    let hints = Info::of(info)?;
    let hint = |key: &str| hints.get(key.as_bytes()).map(|value| OsString::from(OsStr::from_bytes(value)));
    let command = Path::new(OsStr::from_bytes(command));
    let folders = hint("path").map_or(Vec::new(), |path| std::env::split_paths(&path).collect());
    let on_path = folders.iter().map(|folder| folder.join(command)).find(|file| file.is_file());
    // Looked for from here, as the program would expect, even if the new job runs elsewhere.
    let found =
        on_path.or_else(|| (command.components().count() > 1 && command.is_file()).then(|| command.into()));
    let settings = hints.get(b"env").unwrap_or_default().split(|&byte| byte == b'\n');
    Ok(Program {
        command: found.and_then(|file| std::path::absolute(file).ok()).unwrap_or(command.into()).into(),
        arguments,
        ranks: arg::length(ranks.into(), "maxprocs")?,
        hosts: hint("host").or(hint("hosts")).or(hint("add-host")),
        host_file: hint("hostfile").or(hint("add-hostfile")),
        directory: hint("wdir"),
        initial_handler: hint("mpi_initial_errhandler"),
        environment: settings
            .map(<[u8]>::trim_ascii)
            .filter(|line| !line.is_empty())
            .map(|line| OsStr::from_bytes(line).into())
            .collect(),
    })
}

/// All of the processes start, or none.
fn spawn<A: Abi>(
    programs: &dyn Fn() -> Result<Vec<Program>>,
    root: c_int,
    comm: CommId,
    codes: *mut c_int,
) -> Result<CommId> {
    let asked_for = std::cell::Cell::new(0);
    let children = lock()?.spawn(comm, root, || {
        let programs = Vec::from_iter(programs()?.into_iter().filter(|program| program.ranks > 0));
        asked_for.set(programs.iter().map(|program| program.ranks).sum());
        Ok(programs)
    });
    let (code, count) = match children {
        Ok(children) => (A::SUCCESS, comm_remote_size(children)?),
        Err(_) => (row_of::<A>(ErrorClass::Spawn).code, asked_for.get()),
    };
    if !codes.is_null() {
        // SAFETY: unless it is MPI_ERRCODES_IGNORE, the standard requires room for a code for each process.
        unsafe { arg::slice(codes, count, "array_of_errcodes") }?.fill(code);
    }
    Ok(adopt_one(comm, children?))
}

pub fn comm_spawn<A: Abi>(
    command: Lazy<&[u8]>,
    words: Words,
    ranks: c_int,
    info: Lazy<Option<InfoId>>,
    root: c_int,
    comm: CommId,
    codes: *mut c_int,
) -> Result<CommId> {
    // SAFETY: this is called only at the root, where the standard requires such a list.
    spawn::<A>(
        &|| Ok(vec![program(command()?, unsafe { arguments(words) }, ranks, info()?)?]),
        root,
        comm,
        codes,
    )
}

pub fn comm_spawn_multiple<A: Abi>(
    count: c_int,
    commands: Words,
    lists: *mut Words,
    ranks: Array<c_int>,
    infos: Array<Option<InfoId>>,
    root: c_int,
    comm: CommId,
    codes: *mut c_int,
) -> Result<CommId> {
    let nth = |index| {
        // SAFETY: this is called only at the root, where the standard requires `count` strings, and as many
        // lists or MPI_ARGVS_NULL.
        let (command, words) = unsafe {
            let command = arg::pointer(commands, "array_of_commands")?.add(index).read();
            let words = if lists.is_null() { Vec::new() } else { arguments(lists.add(index).read()) };
            (arg::string(command, "a command")?, words)
        };
        program(command, words, ranks.get(index)?, infos.get(index)?)
    };
    spawn::<A>(&|| (0..arg::length(count.into(), "count")?).map(nth).collect(), root, comm, codes)
}
