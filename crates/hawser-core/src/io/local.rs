//! One rank's descriptor for a file, with the system's errors turned into MPI's classes.

use std::fs;
use std::io::{self, ErrorKind};
use std::mem::MaybeUninit;
use std::ops::Range;
use std::os::fd::AsFd;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use hawser_data::UserBuf;
use hawser_proto::{Error, ErrorClass, Result, error};
use hawser_sys::range_lock::RangeLock;
use rustix::fs::{FallocateFlags, fallocate};
use rustix::io::{Errno, pread, retry_on_intr};
use rustix::process::{Resource, getrlimit};

const ZEROES_BYTES: usize = 1 << 20;

#[derive(Clone, Copy, Debug)]
pub struct Access {
    pub read: bool,
    pub write: bool,
    pub create: bool,
    /// Fail if the file to be created exists.
    pub exclusive: bool,
    /// For a file that is created, before the umask.
    pub permissions: u32,
}

#[derive(Debug)]
pub struct LocalFile {
    file: fs::File,
    /// Absolute, because the program may change directory before the file is deleted on close.
    path: PathBuf,
    access: Access,
    is_regular: bool,
    /// Keeps this process's threads apart, which a lock on the file does not.
    turn: Mutex<()>,
}

impl LocalFile {
    pub fn open(path: &Path, access: Access) -> Result<Self> {
        let Access { read, write, create, exclusive, permissions } = access;
        let open = || {
            let file = fs::File::options()
                .read(read)
                .write(write)
                .create(create)
                .create_new(create && exclusive)
                .mode(permissions)
                .open(path)?;
            let metadata = file.metadata()?;
            if metadata.is_dir() {
                return Err(ErrorKind::IsADirectory.into());
            }
            let (path, is_regular) = (std::path::absolute(path)?, metadata.is_file());
            Ok(Self { file, path, access, is_regular, turn: Mutex::new(()) })
        };
        open().map_err(failed("open", path))
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn is_writable(&self) -> bool {
        self.access.write
    }

    pub fn size(&self) -> Result<u64> {
        Ok(self.file.metadata().map_err(failed("measure", &self.path))?.len())
    }

    pub(super) fn set_size(&self, size: u64) -> Result<()> {
        self.check_access(true)?;
        if size > self.size()? {
            self.check_limit(size)?;
        }
        self.file.set_len(size).map_err(failed("resize", &self.path))
    }

    /// Where the file system cannot reserve space, zeroes are added; holes inside the file then stay.
    pub(super) fn preallocate(&self, size: u64) -> Result<()> {
        self.check_access(true).and(self.check_limit(size))?;
        match retry_on_intr(|| fallocate(&self.file, FallocateFlags::empty(), 0, size)) {
            _ if size == 0 => Ok(()),
            Err(Errno::OPNOTSUPP | Errno::NOSYS) => {
                let zeroes = vec![0; ZEROES_BYTES];
                (self.size()?..size).step_by(ZEROES_BYTES).try_for_each(|offset| {
                    self.file.write_all_at(&zeroes[..ZEROES_BYTES.min((size - offset) as usize)], offset)
                })
            }
            outcome => outcome.map_err(io::Error::from),
        }
        .map_err(failed("reserve space for", &self.path))
    }

    /// Waits until what this rank wrote is on the device. A file such as `/dev/null` has nothing to wait for.
    pub(super) fn sync(&self) -> Result<()> {
        match self.access.write.then(|| self.file.sync_data()) {
            Some(Err(error)) if error.kind() != ErrorKind::InvalidInput => {
                Err(failed("sync", &self.path)(error))
            }
            _ => Ok(()),
        }
    }

    /// Fills a buffer that is in one piece. Returns the bytes read, which are fewer only at the end of the file.
    pub(super) fn read_at(&self, offset: u64, into: &UserBuf) -> Result<usize> {
        let start = into.contiguous().expect("the buffer is in one piece").cast::<MaybeUninit<u8>>();
        let mut done = 0;
        while done < into.len() {
            // SAFETY: the rest of a buffer that was vouched for. Only the kernel uses the slice.
            let rest = unsafe { std::slice::from_raw_parts_mut(start.add(done), into.len() - done) };
            match retry_on_intr(|| {
                pread(&self.file, &mut *rest, offset + done as u64).map(|(read, _)| read.len())
            }) {
                Ok(0) => break,
                Ok(length) => done += length,
                Err(error) => return Err(failed("read", &self.path)(error.into())),
            }
        }
        Ok(done)
    }

    /// Writes all of a buffer that is in one piece and not empty. Call [`Self::check_limit`] first.
    pub(super) fn write_at(&self, offset: u64, from: &UserBuf) -> Result<()> {
        let start = from.contiguous().expect("the buffer is in one piece");
        // SAFETY: a buffer that was vouched for. Only the kernel uses the slice.
        let bytes = unsafe { std::slice::from_raw_parts(start, from.len()) };
        self.file.write_all_at(bytes, offset).map_err(failed("write", &self.path))
    }

    /// Runs `work` while no other rank or thread writes to `range`, or if `writes` reads from it.
    pub(super) fn exclusively<T>(
        &self,
        range: Range<u64>,
        writes: bool,
        work: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        let _turn = self.turn.lock().expect("a panic ends the job");
        let _lock = RangeLock::new(self.file.as_fd(), range, writes)
            .map_err(failed("take the lock that atomic mode needs on", &self.path))?;
        work()
    }

    pub(super) fn check_access(&self, writes: bool) -> Result<()> {
        match writes {
            true if !self.access.write => {
                Err(error!(ReadOnly, "{:?} was opened with MPI_MODE_RDONLY", self.path))
            }
            false if !self.access.read => {
                Err(error!(Access, "{:?} was opened with MPI_MODE_WRONLY", self.path))
            }
            _ => Ok(()),
        }
    }

    /// The kernel's way of refusing a write beyond this limit is a fatal signal.
    pub(super) fn check_limit(&self, end: u64) -> Result<()> {
        match getrlimit(Resource::Fsize).current.filter(|&limit| self.is_regular && end > limit) {
            Some(limit) => {
                Err(error!(Quota, "{:?} would reach {end} bytes, but ulimit -f allows {limit}", self.path))
            }
            None => Ok(()),
        }
    }
}

pub fn delete(path: &Path) -> Result<()> {
    fs::remove_file(path).map_err(failed("delete", path))
}

fn failed(action: &str, path: &Path) -> impl FnOnce(io::Error) -> Error {
    move |error| {
        let class = match error.kind() {
            ErrorKind::NotFound => ErrorClass::NoSuchFile,
            ErrorKind::AlreadyExists => ErrorClass::FileExists,
            ErrorKind::PermissionDenied => ErrorClass::Access,
            ErrorKind::ReadOnlyFilesystem => ErrorClass::ReadOnly,
            ErrorKind::StorageFull | ErrorKind::FileTooLarge => ErrorClass::NoSpace,
            ErrorKind::QuotaExceeded => ErrorClass::Quota,
            ErrorKind::ResourceBusy | ErrorKind::ExecutableFileBusy => ErrorClass::FileInUse,
            ErrorKind::InvalidFilename | ErrorKind::IsADirectory | ErrorKind::NotADirectory => {
                ErrorClass::BadFile
            }
            _ if Errno::from_io_error(&error) == Some(Errno::LOOP) => ErrorClass::BadFile,
            _ => ErrorClass::Io,
        };
        Error::new(class, format_args!("cannot {action} {path:?}: {error}"))
    }
}
