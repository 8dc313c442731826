//! Locks on a range of a file, which hold across hosts on file systems that support them.

use std::io;
use std::ops::Range;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::time::Duration;

/// Belongs to the process, so it does not keep threads apart.
pub struct RangeLock<'a> {
    file: BorrowedFd<'a>,
    range: Range<u64>,
}

impl<'a> RangeLock<'a> {
    /// Waits for the lock on a range that is not empty.
    pub fn new(file: BorrowedFd<'a>, range: Range<u64>, exclusive: bool) -> io::Result<Self> {
        loop {
            match set(file, &range, if exclusive { libc::F_WRLCK } else { libc::F_RDLCK }) {
                // No thread waits while it holds a lock, so a deadlock is the kernel mistaking threads for one.
                Err(error) if matches!(error.raw_os_error(), Some(libc::EINTR | libc::EDEADLK)) => {
                    std::thread::sleep(Duration::from_micros(100));
                }
                outcome => return outcome.map(|()| Self { file, range }),
            }
        }
    }
}

impl Drop for RangeLock<'_> {
    fn drop(&mut self) {
        // Closing the file releases a lock that this could not.
        let _ = set(self.file, &self.range, libc::F_UNLCK);
    }
}

fn set(file: BorrowedFd<'_>, range: &Range<u64>, kind: i32) -> io::Result<()> {
    let request = libc::flock {
        l_type: kind as i16,
        l_whence: libc::SEEK_SET as i16,
        l_start: range.start as i64,
        l_len: (range.end - range.start) as i64,
        l_pid: 0,
    };
    // SAFETY: the descriptor is open, and the call only reads the request.
    match unsafe { libc::fcntl(file.as_raw_fd(), libc::F_SETLKW, &request) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}
