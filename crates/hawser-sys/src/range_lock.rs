//! Locks on a range of a file, which hold across hosts on file systems that support them.
//!
//! Each lock is taken at a large fixed offset from the range that it stands for, beyond the end of any file. So it
//! never conflicts with the program's own byte-range locks. A conflicting lock of the program's must then cover the
//! whole file, which tells it from one of ours.

use std::io;
use std::ops::Range;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::time::Duration;

const SHIFT: u64 = 1 << 62;
const SHORTEST_PAUSE: Duration = Duration::from_micros(20);
const LONGEST_PAUSE: Duration = Duration::from_millis(2);

/// It does not keep apart the threads that share a descriptor.
pub struct RangeLock<'a> {
    file: BorrowedFd<'a>,
    range: Range<u64>,
    command: i32,
}

impl<'a> RangeLock<'a> {
    /// Waits for the lock on a range that is not empty, whoever is in the way. It needs no recent kernel.
    pub fn new(file: BorrowedFd<'a>, range: Range<u64>, exclusive: bool) -> io::Result<Self> {
        let mut command = libc::F_OFD_SETLKW;
        loop {
            match ask(file, command, &range, kind(exclusive)) {
                Ok(_) => return Ok(Self { file, range, command }),
                Err(error) => match error.raw_os_error() {
                    // Before Linux 3.15.
                    Some(libc::EINVAL) if command == libc::F_OFD_SETLKW => command = libc::F_SETLKW,
                    // No thread waits while it holds a lock, so a deadlock is the kernel mistaking threads for one.
                    Some(libc::EINTR | libc::EDEADLK) => std::thread::sleep(SHORTEST_PAUSE),
                    _ => return Err(error),
                },
            }
        }
    }

    /// The same, but `None` if the lock in the way is not Hawser's: its holder may be waiting for this rank. This
    /// lock belongs to the open file, so it outlasts the closing of another descriptor.
    pub fn unless_foreign(
        file: BorrowedFd<'a>,
        range: Range<u64>,
        exclusive: bool,
    ) -> io::Result<Option<Self>> {
        let (command, mut pause) = (libc::F_OFD_SETLK, SHORTEST_PAUSE);
        while let Err(error) = ask(file, command, &range, kind(exclusive)) {
            if !matches!(error.raw_os_error(), Some(libc::EAGAIN | libc::EACCES | libc::EINTR)) {
                return Err(error);
            }
            let holder = ask(file, libc::F_OFD_GETLK, &range, kind(exclusive))?;
            if i32::from(holder.l_type) != libc::F_UNLCK && (holder.l_start as u64) < SHIFT {
                return Ok(None);
            }
            std::thread::sleep(pause);
            pause = LONGEST_PAUSE.min(2 * pause);
        }
        Ok(Some(Self { file, range, command }))
    }
}

impl Drop for RangeLock<'_> {
    fn drop(&mut self) {
        // Closing the file releases a lock that this could not.
        let _ = ask(self.file, self.command, &self.range, libc::F_UNLCK);
    }
}

fn kind(exclusive: bool) -> i32 {
    if exclusive { libc::F_WRLCK } else { libc::F_RDLCK }
}

fn ask(file: BorrowedFd<'_>, command: i32, range: &Range<u64>, kind: i32) -> io::Result<libc::flock> {
    let (start, end) = (range.start.min(SHIFT - 2), range.end.min(SHIFT - 1));
    let mut request = libc::flock {
        l_type: kind as i16,
        l_whence: libc::SEEK_SET as i16,
        l_start: (SHIFT + start) as i64,
        l_len: (end - start) as i64,
        l_pid: 0,
    };
    // SAFETY: the descriptor is open, and the call touches only the request.
    match unsafe { libc::fcntl(file.as_raw_fd(), command, &mut request) } {
        0 => Ok(request),
        _ => Err(io::Error::last_os_error()),
    }
}
