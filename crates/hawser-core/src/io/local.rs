//! One rank's descriptor for a file, with the system's errors turned into MPI's classes.

use std::fs;
use std::io::{self, ErrorKind, Seek, SeekFrom};
use std::mem::{ManuallyDrop, MaybeUninit};
use std::ops::Range;
use std::os::fd::AsFd;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, MutexGuard};

use hawser_data::UserBuf;
use hawser_proto::{Error, ErrorClass, Result, error};
use hawser_sys::aio;
use hawser_sys::file_system::{FileSystem, flush_as_if_closed};
use hawser_sys::range_lock::RangeLock;
use rustix::fs::{FallocateFlags, fallocate};
use rustix::io::{Errno, pread, retry_on_intr};
use rustix::process::{Resource, getrlimit};

use super::locked;
use super::mapped::MappedSpan;
use super::opening::{self, Descriptor, OpenFlags};

const ZEROES_BYTES: usize = 1 << 20;
/// Going through a shorter gap is cheaper than another system call.
const GAP_BYTES: u64 = 16 << 10;
/// A longer gap could hold a block, which a mapping would allocate.
const MAPPED_GAP_BYTES: u64 = 4 << 10;
/// On NFS each call is a round trip to the server.
const NFS_GAP_BYTES: u64 = 128 << 10;

/// Mutexes picked by inode. A file lock excludes other processes, but not this one's other threads.
static TURNS: [Mutex<()>; 61] = [const { Mutex::new(()) }; 61];

#[derive(Debug)]
pub struct LocalFile {
    file: ManuallyDrop<fs::File>,
    /// Absolute, because the program may change directory before the file is deleted on close.
    path: PathBuf,
    access: OpenFlags,
    file_system: FileSystem,
    is_regular: bool,
    is_readable: bool,
    inode: u64,
    preferred_bytes: u64,
    /// Its locks hold against every host.
    pub(super) shares_locks: bool,
    /// Writes sieve through shorter gaps. It is zero where they may not sieve.
    pub(super) write_gap_bytes: u64,
    /// Under the hint, a shorter write takes a lock, since it may fit in the gap of another's sieve. That holds for a
    /// local file too, which NFS clients may be sieving.
    pub(super) short_write_bytes: u64,
    /// Writes map the file across shorter gaps. It is zero where they may not.
    pub(super) map_gap_bytes: u64,
    /// Relaxed: it only spares a call that would fail.
    lacks_locks: AtomicBool,
}

/// Dropped in this order.
pub(super) struct Lock<'a> {
    _range: RangeLock<'a>,
    _turn: MutexGuard<'static, ()>,
}

impl LocalFile {
    /// Only the rank that `is_first` creates the file.
    pub fn open(path: &Path, access: OpenFlags, is_first: bool) -> Result<Self> {
        let open = || {
            let path = if path.as_os_str().is_empty() { path.into() } else { std::path::absolute(path)? };
            let Descriptor { file, file_system, is_readable } = opening::open(&path, access, is_first)?;
            let metadata = file.metadata()?;
            if metadata.is_dir() {
                return Err(ErrorKind::IsADirectory.into());
            }
            let shares_locks = file_system.shares_locks(metadata.dev())
                || access.sieves == Some(true) && file_system == FileSystem::Other;
            let (is_local, writes) = (file_system == FileSystem::Local, metadata.is_file() && access.write);
            // Elsewhere a mapped page goes back to the server whole.
            let maps = writes && is_local && is_readable && access.sieves != Some(false);
            let may_be_sieved = writes && shares_locks && access.sieves == Some(true);
            let gap_bytes = if file_system == FileSystem::Nfs { NFS_GAP_BYTES } else { GAP_BYTES };
            Ok(Self {
                file: ManuallyDrop::new(file),
                path,
                access,
                file_system,
                is_regular: metadata.is_file(),
                is_readable,
                inode: metadata.ino(),
                preferred_bytes: metadata.blksize(),
                shares_locks,
                write_gap_bytes: if may_be_sieved && !is_local { gap_bytes } else { 0 },
                short_write_bytes: match (may_be_sieved, is_local) {
                    (false, _) => 0,
                    (true, true) => NFS_GAP_BYTES,
                    (true, false) => gap_bytes,
                },
                map_gap_bytes: if maps { MAPPED_GAP_BYTES } else { 0 },
                lacks_locks: false.into(),
            })
        };
        open().map_err(failed("open", path))
    }

    /// The number of stripes on Lustre, or else zero, and the unit to which large accesses are best aligned.
    pub(super) fn stripes(&self) -> (u16, u64) {
        let is_lustre = self.file_system == FileSystem::Lustre;
        match is_lustre.then(|| hawser_sys::lustre::striping(self.file.as_fd())).flatten() {
            Some((count, unit)) => (count, unit.into()),
            None => (0, self.access.striping.unit_bytes.unwrap_or(self.preferred_bytes)),
        }
    }

    /// The value that the hint `romio_ds_write` has in effect.
    pub fn sieving_hint(&self) -> &'static str {
        match (self.write_gap_bytes, self.map_gap_bytes) {
            (0, 0) => "disable",
            (0, _) => "automatic",
            _ => "enable",
        }
    }

    pub(super) fn map(&self, span: &Range<u64>) -> Option<MappedSpan> {
        MappedSpan::new(self.file.as_fd(), span)
    }

    pub(super) fn read_gap_bytes(&self) -> u64 {
        if self.file_system == FileSystem::Nfs { NFS_GAP_BYTES } else { GAP_BYTES }
    }

    /// Whether the descriptor can be read, even if the program opened the file write-only.
    pub(super) fn is_readable(&self) -> bool {
        self.is_readable
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn is_writable(&self) -> bool {
        self.access.write
    }

    pub fn size(&self) -> Result<u64> {
        match self.file_system {
            // Only this asks the server on every kernel. No access uses the descriptor's position.
            FileSystem::Nfs => (&*self.file).seek(SeekFrom::End(0)),
            _ => self.file.metadata().map(|metadata| metadata.len()),
        }
        .map_err(failed("measure", &self.path))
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
        match retry_on_intr(|| fallocate(&*self.file, FallocateFlags::empty(), 0, size)) {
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

    /// Makes this rank's writes visible to whoever opens the file next, with no wait for the device.
    pub(super) fn flush(&self) -> Result<()> {
        if !self.access.write || self.file_system == FileSystem::Local {
            return Ok(());
        }
        let _turn = self.take_turn();
        flush_as_if_closed(self.file.as_fd()).map_err(failed("close", &self.path))
    }

    /// Fills a buffer that is in one piece. Returns the bytes read, which are fewer only at the end of the file.
    pub(super) fn read_at(&self, offset: u64, into: &UserBuf) -> Result<usize> {
        let start = into.contiguous().expect("the buffer is in one piece").cast::<MaybeUninit<u8>>();
        let mut done = 0;
        while done < into.len() {
            // SAFETY: the rest of a buffer that was vouched for. Only the kernel uses the slice.
            let rest = unsafe { std::slice::from_raw_parts_mut(start.add(done), into.len() - done) };
            match retry_on_intr(|| {
                pread(&*self.file, &mut *rest, offset + done as u64).map(|(read, _)| read.len())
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

    /// Writes each run from its offset in `source`, which is in one piece.
    pub(super) fn write_runs(&self, runs: &[Range<u64>], offsets: &[usize], source: &UserBuf) -> Result<()> {
        let start = source.contiguous().expect("the buffer is in one piece");
        // SAFETY: a buffer that was vouched for. Only the kernel uses the slice.
        let bytes = unsafe { std::slice::from_raw_parts(start, source.len()) };
        let mut pieces = runs
            .iter()
            .zip(offsets)
            .map(|(run, &at)| (run.start, &bytes[at..][..(run.end - run.start) as usize]));
        if self.file_system == FileSystem::Nfs
            && runs.len() > 1
            && aio::write_all(self.file.as_fd(), pieces.clone())
        {
            return Ok(());
        }
        pieces
            .try_for_each(|(offset, piece)| self.file.write_all_at(piece, offset))
            .map_err(failed("write", &self.path))
    }

    fn take_turn(&self) -> MutexGuard<'static, ()> {
        locked(&TURNS[self.inode as usize % TURNS.len()])
    }

    /// Keeps other ranks and threads from writing to `range`, and if `writes` from reading it.
    pub(super) fn lock_for_atomic_access(&self, range: Range<u64>, writes: bool) -> Result<Lock<'_>> {
        let _turn = self.take_turn();
        let lock = RangeLock::new(self.file.as_fd(), range, writes).map(|_range| Lock { _range, _turn });
        lock.map_err(failed("take the lock that atomic mode needs on", &self.path))
    }

    /// `None` if the file system has no locks, or the program has locked the whole file, so that nobody sieves.
    pub(super) fn lock_if_possible(&self, range: Range<u64>, exclusive: bool) -> Result<Option<Lock<'_>>> {
        if self.lacks_locks.load(Ordering::Relaxed) {
            return Ok(None);
        }
        let _turn = self.take_turn();
        match RangeLock::unless_foreign(self.file.as_fd(), range, exclusive) {
            Err(error)
                if matches!(
                    Errno::from_io_error(&error),
                    Some(Errno::NOLCK | Errno::NOSYS | Errno::OPNOTSUPP | Errno::INVAL)
                ) =>
            {
                self.lacks_locks.store(true, Ordering::Relaxed);
                Ok(None)
            }
            outcome => Ok(outcome.map_err(failed("lock", &self.path))?.map(|_range| Lock { _range, _turn })),
        }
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

    /// Checks `ulimit -f` in advance, because the kernel would enforce it with a fatal signal.
    pub(super) fn check_limit(&self, end: u64) -> Result<()> {
        match getrlimit(Resource::Fsize).current.filter(|&limit| self.is_regular && end > limit) {
            Some(limit) => {
                Err(error!(Quota, "{:?} would reach {end} bytes, but ulimit -f allows {limit}", self.path))
            }
            None => Ok(()),
        }
    }
}

impl Drop for LocalFile {
    fn drop(&mut self) {
        // Before Linux 3.15, closing any descriptor ends all of this process's locks on the file.
        let _turn = self.take_turn();
        // SAFETY: it is not used again.
        unsafe { ManuallyDrop::drop(&mut self.file) };
    }
}

pub fn delete(path: &Path) -> Result<()> {
    let is_stale =
        |error: &io::Error| std::path::absolute(path).is_ok_and(|path| opening::may_be_stale(error, &path));
    let outcome = fs::remove_file(path);
    let outcome = if outcome.as_ref().is_err_and(is_stale) { fs::remove_file(path) } else { outcome };
    outcome.map_err(failed("delete", path))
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
