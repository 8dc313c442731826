//! Files: their handles, access modes and each rank's position. The reading and writing is the engine's.

use std::ffi::{OsStr, c_int};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;

use hawser_core::io::{self, Access, File};
use hawser_core::{CommId, GroupId, Status, TypeId};
use hawser_proto::{ErrorClass, Result, error};

use crate::abi::Abi;
use crate::arg::{self, Buffer};
use crate::body::comm::comm_group;
use crate::body::datatype::user_data;
use crate::body::errhandler::{self, Owner};
use crate::body::info::{Info, InfoId};
use crate::handle::{Handle, freed};
use crate::registry::{Global, Registry};
use crate::status::{Wanted, report};

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct FileId(pub u32);

pub struct OpenFile {
    file: File,
    mode: c_int,
    /// Held for the whole of a read or write that moves it.
    position: Global<i64>,
}

static FILES: Global<Registry<Arc<OpenFile>>> = Global::new(Registry::new());

pub fn find(id: FileId) -> Result<Arc<OpenFile>> {
    FILES.lock().get(id.0).cloned().ok_or_else(freed::<FileId>)
}

/// The file system needs no naming, but programs written for ROMIO do name it.
fn path(name: &[u8]) -> &Path {
    let prefixes: [&[u8]; 4] = [b"ufs:", b"nfs:", b"lustre:", b"gpfs:"];
    Path::new(OsStr::from_bytes(
        prefixes.iter().find_map(|prefix| name.strip_prefix(*prefix)).unwrap_or(name),
    ))
}

fn access<A: Abi>(mode: c_int) -> Result<Access> {
    let has = |flags: c_int| mode & flags != 0;
    let directions = A::MODE_RDONLY | A::MODE_WRONLY | A::MODE_RDWR;
    let creation = A::MODE_CREATE | A::MODE_EXCL;
    let others = A::MODE_APPEND | A::MODE_DELETE_ON_CLOSE | A::MODE_SEQUENTIAL | A::MODE_UNIQUE_OPEN;
    let mistake = if has(!(directions | creation | others)) {
        "has bits that are no MPI_MODE_ constant"
    } else if (mode & directions).count_ones() != 1 {
        "must have exactly one of MPI_MODE_RDONLY, MPI_MODE_WRONLY and MPI_MODE_RDWR"
    } else if has(A::MODE_RDONLY) && has(creation) {
        "would create a file that is read-only"
    } else if has(A::MODE_RDWR) && has(A::MODE_SEQUENTIAL) {
        "has both MPI_MODE_RDWR and MPI_MODE_SEQUENTIAL"
    } else {
        return Ok(Access {
            read: !has(A::MODE_WRONLY),
            write: !has(A::MODE_RDONLY),
            create: has(A::MODE_CREATE),
            exclusive: has(A::MODE_EXCL),
        });
    };
    Err(error!(Amode, "amode {mode:#x} {mistake}"))
}

fn natural(value: i64, name: &str) -> Result<u64> {
    arg::natural(value, name, ErrorClass::Arg)
}

pub fn file_open<A: Abi>(comm: CommId, name: &[u8], mode: c_int, info: Option<InfoId>) -> Result<FileId> {
    Info::of(info)?;
    let file = File::open(comm, path(name), access::<A>(mode)?)?;
    let position = if mode & A::MODE_APPEND != 0 { file.size_when_opened as i64 } else { 0 };
    let id = FileId(FILES.lock().insert(Arc::new(OpenFile { file, mode, position: Global::new(position) })));
    errhandler::inherit(Owner::File(None), Owner::File(Some(id)));
    Ok(id)
}

pub fn file_close<A: Abi>(handle: &mut Handle<A, FileId>) -> Result<()> {
    let id = handle.get("fh")?;
    let open = find(id)?;
    // On failure the handle stays, so that the file's own handler hears of it and the program can try again.
    open.file.close(open.mode & A::MODE_DELETE_ON_CLOSE != 0)?;
    FILES.lock().remove(id.0);
    errhandler::forget(Owner::File(Some(id)));
    handle.clear();
    Ok(())
}

pub fn file_delete(name: &[u8], info: Option<InfoId>) -> Result<()> {
    Info::of(info)?;
    io::delete(path(name))
}

pub fn file_get_size(id: FileId) -> Result<u64> {
    find(id)?.file.local.size()
}

pub fn file_set_size(id: FileId, size: i64) -> Result<()> {
    find(id)?.file.set_size(natural(size, "size")?)
}

pub fn file_sync(id: FileId) -> Result<()> {
    find(id)?.file.local.sync()
}

pub fn file_get_amode(id: FileId) -> Result<c_int> {
    Ok(find(id)?.mode)
}

pub fn file_get_group(id: FileId) -> Result<GroupId> {
    comm_group(find(id)?.file.comm)
}

/// Hawser uses no hint for files, and the standard has a file report only those in use.
pub fn file_set_info(id: FileId, info: Option<InfoId>) -> Result<()> {
    find(id).and(Info::of(info)).map(drop)
}

pub fn file_get_info(id: FileId) -> Result<InfoId> {
    find(id).map(|_| Info::default().publish())
}

pub fn file_seek<A: Abi>(id: FileId, offset: i64, whence: c_int) -> Result<()> {
    let open = find(id)?;
    let mut position = open.position.lock();
    let end = if whence == A::SEEK_END { open.file.local.size()? as i64 } else { 0 };
    let origins = [(A::SEEK_SET, 0), (A::SEEK_CUR, *position), (A::SEEK_END, end)];
    let target = arg::choice(whence, origins, "whence", "an MPI_SEEK_ constant")?.saturating_add(offset);
    natural(target, "the new position")?;
    *position = target;
    Ok(())
}

pub fn file_get_position(id: FileId) -> Result<i64> {
    Ok(*find(id)?.position.lock())
}

type Transfer = fn(&io::LocalFile, u64, &hawser_data::UserBuf) -> Result<usize>;

/// At `offset`, or else at the rank's position, which then moves past the data.
fn transfer<A: Abi>(
    how: Transfer,
    id: FileId,
    offset: Option<i64>,
    buffer: Buffer,
    count: usize,
    datatype: TypeId,
    status: Wanted<A>,
) -> Result<()> {
    let (open, data) = (find(id)?, user_data(buffer, count, datatype)?);
    let bytes = match offset {
        Some(offset) => how(&open.file.local, natural(offset, "offset")?, &data)?,
        None => {
            let mut position = open.position.lock();
            let bytes = how(&open.file.local, *position as u64, &data)?;
            *position += bytes as i64;
            bytes
        }
    };
    report(status, Status { bytes, ..Status::EMPTY });
    Ok(())
}

pub fn file_read_at<A: Abi>(
    id: FileId,
    offset: i64,
    buffer: Buffer,
    count: usize,
    datatype: TypeId,
    status: Wanted<A>,
) -> Result<()> {
    transfer(io::LocalFile::read_at, id, Some(offset), buffer, count, datatype, status)
}

pub fn file_write_at<A: Abi>(
    id: FileId,
    offset: i64,
    buffer: Buffer,
    count: usize,
    datatype: TypeId,
    status: Wanted<A>,
) -> Result<()> {
    transfer(io::LocalFile::write_at, id, Some(offset), buffer, count, datatype, status)
}

pub fn file_read<A: Abi>(
    id: FileId,
    buffer: Buffer,
    count: usize,
    datatype: TypeId,
    status: Wanted<A>,
) -> Result<()> {
    transfer(io::LocalFile::read_at, id, None, buffer, count, datatype, status)
}

pub fn file_write<A: Abi>(
    id: FileId,
    buffer: Buffer,
    count: usize,
    datatype: TypeId,
    status: Wanted<A>,
) -> Result<()> {
    transfer(io::LocalFile::write_at, id, None, buffer, count, datatype, status)
}
