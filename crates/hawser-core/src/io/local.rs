//! One rank's descriptor for a file, with the system's errors turned into MPI's classes.

use std::fs;
use std::io::{self, ErrorKind};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use hawser_data::UserBuf;
use hawser_proto::{Error, ErrorClass, Result, error};

/// Data passes through a buffer of this size, which also packs it.
const STAGE_BYTES: usize = 1 << 20;

#[derive(Clone, Copy, Debug)]
pub struct Access {
    pub read: bool,
    pub write: bool,
    pub create: bool,
    /// Fail if the file to be created exists.
    pub exclusive: bool,
}

#[derive(Debug)]
pub struct LocalFile {
    file: fs::File,
    /// Absolute, because the program may change directory before the file is deleted on close.
    path: PathBuf,
    access: Access,
}

impl LocalFile {
    pub fn open(path: &Path, access: Access) -> Result<Self> {
        let Access { read, write, create, exclusive } = access;
        let open = || {
            let file = fs::File::options()
                .read(read)
                .write(write)
                .create(create)
                .create_new(create && exclusive)
                .open(path)?;
            if file.metadata()?.is_dir() {
                return Err(ErrorKind::IsADirectory.into());
            }
            Ok(Self { file, path: std::path::absolute(path)?, access })
        };
        open().map_err(failed("open", path))
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn size(&self) -> Result<u64> {
        Ok(self.file.metadata().map_err(failed("measure", &self.path))?.len())
    }

    pub fn set_size(&self, size: u64) -> Result<()> {
        self.check_writable()?;
        self.file.set_len(size).map_err(failed("resize", &self.path))
    }

    /// Waits until what this rank wrote is on the device. A file such as `/dev/null` has nothing to wait for.
    pub fn sync(&self) -> Result<()> {
        match self.access.write.then(|| self.file.sync_data()) {
            Some(Err(error)) if error.kind() != ErrorKind::InvalidInput => {
                Err(failed("sync", &self.path)(error))
            }
            _ => Ok(()),
        }
    }

    /// Returns the bytes read, which are fewer than asked only at the end of the file.
    pub fn read_at(&self, offset: u64, into: &UserBuf) -> Result<usize> {
        if !self.access.read {
            return Err(error!(Access, "{:?} was opened with MPI_MODE_WRONLY", self.path));
        }
        let mut stage = vec![0; into.len().min(STAGE_BYTES)];
        let mut done = 0;
        while done < into.len() {
            let piece = &mut stage[..STAGE_BYTES.min(into.len() - done)];
            match self.file.read_at(piece, offset + done as u64) {
                Ok(0) => break,
                Ok(length) => {
                    into.write_at(done, &piece[..length]);
                    done += length;
                }
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Err(error) => return Err(failed("read", &self.path)(error)),
            }
        }
        Ok(done)
    }

    pub fn write_at(&self, offset: u64, from: &UserBuf) -> Result<usize> {
        self.check_writable()?;
        let mut stage = vec![0; from.len().min(STAGE_BYTES)];
        for done in (0..from.len()).step_by(STAGE_BYTES) {
            let piece = &mut stage[..STAGE_BYTES.min(from.len() - done)];
            from.read_at(done, piece);
            self.file.write_all_at(piece, offset + done as u64).map_err(failed("write", &self.path))?;
        }
        Ok(from.len())
    }

    fn check_writable(&self) -> Result<()> {
        if self.access.write {
            Ok(())
        } else {
            Err(error!(ReadOnly, "{:?} was opened with MPI_MODE_RDONLY", self.path))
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
            ErrorKind::StorageFull => ErrorClass::NoSpace,
            ErrorKind::QuotaExceeded => ErrorClass::Quota,
            ErrorKind::ResourceBusy | ErrorKind::ExecutableFileBusy => ErrorClass::FileInUse,
            ErrorKind::InvalidFilename | ErrorKind::IsADirectory | ErrorKind::NotADirectory => {
                ErrorClass::BadFile
            }
            _ => ErrorClass::Io,
        };
        Error::new(class, format_args!("cannot {action} {path:?}: {error}"))
    }
}
