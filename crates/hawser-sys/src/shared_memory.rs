//! Memory that processes share through a descriptor: it has no name, so nothing can be left behind.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::ptr::{NonNull, null_mut};

use rustix::fs::{self, MemfdFlags, Mode, OFlags};
use rustix::io::Errno;
use rustix::mm::{self, MapFlags, ProtFlags};
use rustix::process::{Resource, getrlimit};

/// Zeroed memory whose pages cost nothing until they are touched.
pub fn create(len: usize) -> io::Result<OwnedFd> {
    // The limit on files counts here too, and the kernel's way of saying so is a fatal signal.
    if let Some(limit) = getrlimit(Resource::Fsize).current.filter(|&limit| limit < len as u64) {
        return Err(io::Error::other(format!("it needs {len} bytes, but ulimit -f allows {limit}")));
    }
    let file = match fs::memfd_create("hawser", MemfdFlags::CLOEXEC) {
        // Before Linux 3.17.
        Err(Errno::NOSYS | Errno::PERM) => unlinked_file()?,
        other => other?,
    };
    fs::ftruncate(&file, len as u64)?;
    Ok(file)
}

/// The same, if its pages are as sure to be had as private ones. In `/dev/shm`, or under strict overcommit, the
/// first touch of one could be fatal.
pub fn create_like_private(len: usize) -> Option<OwnedFd> {
    let is_strict = std::fs::read("/proc/sys/vm/overcommit_memory").is_ok_and(|mode| mode.starts_with(b"2"));
    (!is_strict && getrlimit(Resource::Fsize).current.is_none_or(|limit| limit >= len as u64))
        .then_some(())?;
    fs::memfd_create("hawser", MemfdFlags::CLOEXEC)
        .ok()
        .filter(|file| fs::ftruncate(file, len as u64).is_ok())
}

pub fn length(file: impl AsFd) -> io::Result<u64> {
    Ok(fs::fstat(file)?.st_size as u64)
}

fn unlinked_file() -> io::Result<OwnedFd> {
    let path = format!("/dev/shm/hawser-{}", std::process::id());
    let file = fs::open(
        &path,
        OFlags::CREATE | OFlags::EXCL | OFlags::RDWR | OFlags::CLOEXEC,
        Mode::RUSR | Mode::WUSR,
    )?;
    fs::unlink(&path)?;
    Ok(file)
}

#[derive(Debug)]
pub struct Mapping {
    base: NonNull<u8>,
    len: usize,
}

// SAFETY: it only hands out a raw pointer.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapping {
    /// Maps a file that must be exactly `len` bytes long.
    pub fn new(file: impl AsFd, len: usize) -> io::Result<Self> {
        if length(&file)? != len as u64 {
            return Err(io::Error::other("the shared segment was made by another version of Hawser"));
        }
        Self::part(file, 0, len)
    }

    /// `offset` is a multiple of the page size.
    pub fn part(file: impl AsFd, offset: u64, len: usize) -> io::Result<Self> {
        // SAFETY: the kernel picks a free address, so no existing memory is replaced.
        let base = unsafe {
            mm::mmap(null_mut(), len, ProtFlags::READ | ProtFlags::WRITE, MapFlags::SHARED, file, offset)?
        };
        // A core dump would otherwise fault in every ring of the node. Failure only makes dumps larger.
        // SAFETY: the range was just mapped, and this advice changes no contents.
        let _ = unsafe { mm::madvise(base, len, mm::Advice::LinuxDontDump) };
        Ok(Self { base: NonNull::new(base.cast()).expect("mmap succeeded"), len })
    }

    pub fn bytes(&self) -> usize {
        self.len
    }

    /// Aligned to a page.
    pub fn base(&self) -> NonNull<u8> {
        self.base
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: mapped in `new`; users of the pointer keep this value alive.
        let _ = unsafe { mm::munmap(self.base.as_ptr().cast(), self.len) };
    }
}
