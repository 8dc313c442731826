//! Files: their handles, access modes, hints, views and pointers.

use std::ffi::{OsStr, c_int};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::str::FromStr;
use std::sync::Arc;

use hawser_core::io::{self, File, Hints, OpenFlags, Striping, View, Whence};
use hawser_core::runtime::lock;
use hawser_core::{CommId, GroupId, TypeId};
use hawser_data::Datatype;
use hawser_proto::{ErrorClass, Result, error};

use crate::abi::Abi;
use crate::arg::{self, Lazy, Text};
use crate::body::comm::comm_group;
use crate::body::errhandler::{self, Owner};
use crate::body::info::{Info, InfoId};
use crate::body::{datatype, representation};
use crate::handle::{Handle, freed};
use crate::registry::{Global, Registry};

/// ROMIO's hints for reads and for writes, which many programs and libraries set.
const ROMIO_SWITCHES: [&str; 2] = ["romio_cb_read", "romio_cb_write"];
const SETTINGS: [(&str, Option<bool>); 5] = [
    ("enable", Some(true)),
    ("disable", Some(false)),
    ("automatic", None),
    ("true", None),
    ("false", Some(false)),
];

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct FileId(pub u32);

#[derive(Clone)]
pub struct OpenFile {
    pub file: Arc<File>,
    mode: c_int,
    name: Arc<[u8]>,
}

static FILES: Global<Registry<OpenFile>> = Global::new(Registry::new());

pub fn find(id: FileId) -> Result<OpenFile> {
    FILES.lock().get(id.0).cloned().ok_or_else(freed::<FileId>)
}

/// The file system needs no naming, but programs written for ROMIO do name it, in either case.
fn path(name: &[u8]) -> &Path {
    const PREFIXES: &str = "ufs nfs lustre gpfs xfs panfs daos ime pvfs pvfs2 quobyte testfs zoidfs pfs piofs hfs sfs bgl bglockless";
    let is_prefix =
        |word: &[u8]| PREFIXES.split(' ').any(|known| known.as_bytes().eq_ignore_ascii_case(word));
    let colon = name.iter().position(|byte| *byte == b':').filter(|&colon| is_prefix(&name[..colon]));
    Path::new(OsStr::from_bytes(&name[colon.map_or(0, |colon| colon + 1)..]))
}

fn text<'a>(info: &'a Info, key: &str) -> Option<&'a str> {
    str::from_utf8(info.get(key.as_bytes())?).ok().map(str::trim)
}

/// A hint is advice, so a value that makes no sense is passed over.
fn number<T: FromStr>(info: &Info, key: &str) -> Option<T> {
    text(info, key)?.parse().ok()
}

fn setting(info: &Info, key: &str) -> Option<Option<bool>> {
    let value = text(info, key)?;
    SETTINGS.into_iter().find(|(name, _)| name.eq_ignore_ascii_case(value)).map(|(_, meaning)| meaning)
}

fn accept_hints(file: &File, info: &Info) {
    let number = |key| number::<usize>(info, key).filter(|&number| number > 0);
    let setting = |key| setting(info, key);
    let old = file.hints();
    let switch = |index: usize| setting(ROMIO_SWITCHES[index]).or(setting("collective_buffering"));
    file.set_hints(Hints {
        block_bytes: number("cb_buffer_size").unwrap_or(old.block_bytes).min(Hints::MAX_BLOCK_BYTES),
        aggregators: number("cb_nodes").or(old.aggregators),
        aggregates: [0, 1].map(|index| switch(index).unwrap_or(old.aggregates[index])),
    });
}

fn access<A: Abi>(mode: c_int, info: &Info) -> Result<OpenFlags> {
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
        let permissions = text(info, "file_perm").and_then(|octal| u32::from_str_radix(octal, 8).ok());
        return Ok(OpenFlags {
            read: !has(A::MODE_WRONLY),
            write: !has(A::MODE_RDONLY),
            create: has(A::MODE_CREATE),
            exclusive: has(A::MODE_EXCL),
            permissions: permissions.unwrap_or(0o666) & 0o777,
            striping: Striping {
                count: number(info, "striping_factor").filter(|&count| count > 0 || count == -1),
                unit_bytes: number(info, "striping_unit").filter(|&bytes| bytes > 0),
                first_server: number(info, "romio_lustre_start_iodevice").or(number(info, "start_iodevice")),
            },
            sieves: setting(info, "romio_ds_write").flatten(),
        });
    };
    Err(error!(Amode, "amode {mode:#x} {mistake}"))
}

fn natural(value: i64, name: &str) -> Result<i64> {
    arg::natural::<u64>(value, name, ErrorClass::Arg).and(Ok(value))
}

pub fn file_open<A: Abi>(comm: CommId, name: &[u8], mode: c_int, info: Option<InfoId>) -> Result<FileId> {
    let info = Info::of(info)?;
    let access = access::<A>(mode, &info).map(|access| (mode.into(), access));
    let file =
        File::open(comm, path(name), access, mode & A::MODE_APPEND != 0, mode & A::MODE_SEQUENTIAL != 0)?;
    accept_hints(&file, &info);
    let private = file.comm;
    let id = FileId(FILES.lock().insert(OpenFile { file: Arc::new(file), mode, name: name.into() }));
    errhandler::inherit(Owner::File(None), Owner::File(Some(id)));
    errhandler::redirect(private, Some(Owner::File(Some(id))));
    Ok(id)
}

pub fn file_close<A: Abi>(handle: &mut Handle<A, FileId>) -> Result<()> {
    let id = handle.get("fh")?;
    let OpenFile { file, mode, .. } = find(id)?;
    // On failure the handle stays, so that the file's own handler hears of it and the program can try again.
    file.close(mode & A::MODE_DELETE_ON_CLOSE != 0)?;
    FILES.lock().remove(id.0);
    errhandler::forget(Owner::File(Some(id)));
    errhandler::redirect(file.comm, None);
    handle.clear();
    file.release()
}

pub fn file_delete(name: &[u8], info: Option<InfoId>) -> Result<()> {
    Info::of(info)?;
    io::delete(path(name))
}

pub fn file_get_size(id: FileId) -> Result<u64> {
    hawser_core::runtime::note_polling();
    find(id)?.file.local.size()
}

pub fn file_set_size(id: FileId, size: i64) -> Result<()> {
    find(id)?.file.set_size(natural(size, "size"))
}

pub fn file_preallocate(id: FileId, size: i64) -> Result<()> {
    find(id)?.file.preallocate(natural(size, "size"))
}

pub fn file_sync(id: FileId) -> Result<()> {
    find(id)?.file.sync()
}

pub fn file_get_amode(id: FileId) -> Result<c_int> {
    Ok(find(id)?.mode)
}

pub fn file_get_group(id: FileId) -> Result<GroupId> {
    comm_group(find(id)?.file.comm)
}

pub fn file_set_info(id: FileId, info: Option<InfoId>) -> Result<()> {
    accept_hints(&find(id)?.file, &Info::of(info)?);
    Ok(())
}

/// The standard has a file report only the hints in use.
pub fn file_get_info(id: FileId) -> Result<InfoId> {
    let (OpenFile { file, name, .. }, mut info) = (find(id)?, Info::default());
    let hints @ Hints { block_bytes, aggregates, .. } = file.hints();
    info.set_memory_kinds();
    info.set("filename", &*name);
    info.set("cb_buffer_size", block_bytes.to_string());
    info.set("cb_nodes", file.aggregators(hints).to_string());
    info.set("collective_buffering", (aggregates != [Some(false); 2]).to_string());
    info.set("romio_ds_write", file.local.sieving_hint());
    if file.stripe_count > 0 {
        info.set("striping_factor", file.stripe_count.to_string());
    }
    if file.alignment > 1 {
        info.set("striping_unit", file.alignment.to_string());
    }
    for (key, value) in ROMIO_SWITCHES.into_iter().zip(aggregates) {
        SETTINGS.iter().find(|(_, meaning)| *meaning == value).inspect(|(name, _)| info.set(key, *name));
    }
    Ok(info.publish())
}

pub fn file_set_atomicity(id: FileId, atomic: bool) -> Result<()> {
    find(id)?.file.set_atomic(atomic)
}

pub fn file_get_atomicity(id: FileId) -> Result<bool> {
    Ok(find(id)?.file.is_atomic())
}

pub fn file_set_view<A: Abi>(
    id: FileId,
    displacement: i64,
    etype: Lazy<TypeId>,
    filetype: Lazy<TypeId>,
    datarep: &[u8],
    info: Option<InfoId>,
) -> Result<()> {
    let (file, info) = (find(id)?.file, Info::of(info)?);
    let committed = |id: Lazy<TypeId>| -> Result<Datatype> { lock()?.types.committed(id()?).cloned() };
    file.set_view(|current| {
        let displacement = match current {
            Some(current) if displacement == A::DISPLACEMENT_CURRENT => current,
            _ => natural(displacement, "disp")? as u64,
        };
        let (representation, writable) = (representation::named(datarep)?, file.local.is_writable());
        View::new(displacement, committed(etype)?, committed(filetype)?, representation, writable)
    })?;
    accept_hints(&file, &info);
    Ok(())
}

pub fn file_get_view<A: Abi>(id: FileId, datarep: Text) -> Result<(u64, TypeId, TypeId)> {
    let view = find(id)?.file.view();
    datarep.write(view.representation.name(), A::MAX_DATAREP_STRING as usize)?;
    let mut mpi = lock()?;
    let mut publish = |datatype: &Datatype| {
        let id = mpi.types.add(datatype.clone());
        mpi.types.commit(id).and(Ok(id))
    };
    Ok((view.displacement, publish(&view.etype)?, publish(&view.filetype)?))
}

pub fn file_get_type_extent(id: FileId, datatype: TypeId) -> Result<isize> {
    Ok(find(id)?.file.view().representation.stored(&datatype::find(datatype)?)?.extent())
}

pub fn file_get_byte_offset(id: FileId, offset: i64) -> Result<u64> {
    let view = find(id)?.file.view();
    view.byte_offset(view.position_of(offset)?)
}

fn whence<A: Abi>(whence: c_int) -> Result<Whence> {
    let origins = [(A::SEEK_SET, Whence::Start), (A::SEEK_CUR, Whence::Current), (A::SEEK_END, Whence::End)];
    arg::choice(whence, origins, "whence", "an MPI_SEEK_ constant")
}

pub fn file_seek<A: Abi>(id: FileId, offset: i64, origin: c_int) -> Result<()> {
    find(id)?.file.seek(offset, whence::<A>(origin)?)
}

pub fn file_seek_shared<A: Abi>(id: FileId, offset: i64, origin: c_int) -> Result<()> {
    find(id)?.file.seek_shared(offset, whence::<A>(origin))
}

pub fn file_get_position(id: FileId) -> Result<i64> {
    find(id)?.file.position()
}

pub fn file_get_position_shared(id: FileId) -> Result<i64> {
    hawser_core::runtime::note_polling();
    find(id)?.file.shared_position()
}
