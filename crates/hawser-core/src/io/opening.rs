//! Getting a descriptor that behaves as POSIX says, whatever the file system.
//!
//! An NFS client serves stale pages and sizes from its cache, and widens a write to its whole page, over bytes that
//! another host has written. So there the cache is bypassed, which NFS allows at any offset and length.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::fd::AsFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;
use std::time::{Duration, SystemTime};

use hawser_sys::file_system::FileSystem;
use hawser_sys::lustre::{self, Striping};
use rustix::fs::{Advice, Dir, OFlags, Timespec, Timestamps, UTIME_NOW, fadvise, fcntl_setfl, futimens};

/// The longest tick of a Linux server's clock for time stamps.
const SERVER_TICK: Duration = Duration::from_millis(10);
/// Many ranks may look for a missing file at once, so a large folder is not listed whole.
const MOST_LISTED: usize = 1024;

#[derive(Clone, Copy, Debug, Default)]
pub struct OpenFlags {
    pub read: bool,
    pub write: bool,
    pub create: bool,
    /// Fail if the file to be created exists.
    pub exclusive: bool,
    /// For a file that is created, before the umask.
    pub permissions: u32,
    /// For a file that is created on Lustre. Anywhere else, the unit only aligns collective accesses.
    pub striping: Striping,
    /// The hint `romio_ds_write`. Only `Some(true)` lets writes [sieve](super::sieve), and `Some(false)` also keeps
    /// them from [mapping](super::mapped) the file.
    pub sieves: Option<bool>,
}

pub(super) struct Descriptor {
    pub file: File,
    pub file_system: FileSystem,
    /// Sieving and mapping read from a file that the program only writes, if its permissions allow that.
    pub is_readable: bool,
}

/// Only the rank that `is_first` creates the file. `path` is absolute.
pub(super) fn open(path: &Path, access: OpenFlags, is_first: bool) -> io::Result<Descriptor> {
    let existing = OpenFlags { create: false, ..access };
    let (creates, is_striped) = (is_first && access.create, access.striping != Striping::default());
    let flags = if creates && is_striped { lustre::DELAY_STRIPES } else { 0 };
    let again = OpenFlags { exclusive: creates && access.exclusive, ..access };
    let folder_before = creates.then(|| changed_folder(path)).flatten();
    let mut opened = match open_once(path, if creates { access } else { existing }, flags) {
        // The NFS client may have cached the name as missing. Only `O_CREAT` is sure to ask the server.
        Err(error) if may_be_stale(&error, path) => open_once(path, again, flags),
        outcome => outcome,
    }?;
    if opened.file_system == FileSystem::Nfs && !has_name(&opened.file, path) {
        opened = open_once(path, again, flags)?;
    }
    if let Some((_, before)) = folder_before.filter(|_| opened.file_system == FileSystem::Nfs) {
        show_creation(&opened.file, path, before);
    }
    // A file that exists keeps its stripes, and one that has none gets the default ones when it is next opened.
    if flags != 0
        && opened.file_system == FileSystem::Lustre
        && lustre::set_striping(opened.file.as_fd(), access.striping).is_err()
    {
        opened = open_once(path, existing, 0).unwrap_or(opened);
    }
    if opened.file_system == FileSystem::Nfs && opened.file.metadata()?.is_file() {
        fcntl_setfl(&opened.file, OFlags::DIRECT)?;
    }
    Ok(opened)
}

fn open_once(path: &Path, access: OpenFlags, flags: i32) -> io::Result<Descriptor> {
    let OpenFlags { write, create, exclusive, permissions, .. } = access;
    let open = |is_readable| -> io::Result<Descriptor> {
        let mut options = File::options();
        options.read(is_readable).write(write).create(create).create_new(create && exclusive);
        let file = options.mode(permissions).custom_flags(flags).open(path)?;
        Ok(Descriptor { file_system: FileSystem::of(file.as_fd()), file, is_readable })
    };
    match open(true) {
        Err(error) if error.kind() == ErrorKind::PermissionDenied && !access.read => open(false),
        outcome => outcome,
    }
}

/// The file's folder, and when it last changed. Opening it has an NFS client ask.
fn changed_folder(path: &Path) -> Option<(File, SystemTime)> {
    let folder = File::open(path.parent()?).ok()?;
    let changed = folder.metadata().ok()?.modified().ok()?;
    Some((folder, changed))
}

/// NFS 3's clients notice a new name only by its folder's time stamp, which two changes within one tick share.
fn show_creation(file: &File, path: &Path, folder_before: SystemTime) {
    let is_new = file
        .metadata()
        .is_ok_and(|file| file.len() == 0 && file.modified().is_ok_and(|at| at >= folder_before));
    if let Some((folder, _)) =
        is_new.then(|| changed_folder(path)).flatten().filter(|(_, at)| *at == folder_before)
    {
        std::thread::sleep(SERVER_TICK);
        let now = Timespec { tv_sec: 0, tv_nsec: UTIME_NOW };
        // Touching the folder needs only the write permission that creating the file did.
        _ = futimens(folder, &Timestamps { last_access: now, last_modification: now });
    }
}

/// An NFS client may go by what the name meant before another host deleted or replaced the file. Opening the folder
/// has it check.
fn has_name(file: &File, path: &Path) -> bool {
    drop(path.parent().map(File::open));
    file.metadata().is_ok_and(|own| path.metadata().is_ok_and(|named| named.ino() == own.ino()))
}

/// An NFS client remembers for a minute that a name is missing. If that may be behind `error`, this opens each
/// folder on the way, which has the client check whether the folder has changed. The last one that it finds is listed
/// anew too, since its time stamp may hide a change.
pub(super) fn may_be_stale(error: &io::Error, path: &Path) -> bool {
    let folders = || path.ancestors().skip(1);
    let may_be =
        error.kind() == ErrorKind::NotFound && folders().find_map(FileSystem::at) == Some(FileSystem::Nfs);
    if may_be {
        let found = Vec::from_iter(folders()).into_iter().rev().filter_map(|folder| File::open(folder).ok());
        if let Some(folder) = found.reduce(|_, inner| inner) {
            _ = fadvise(&folder, 0, None, Advice::DontNeed);
            Dir::new(folder).into_iter().flatten().take(MOST_LISTED).for_each(drop);
        }
    }
    may_be
}
