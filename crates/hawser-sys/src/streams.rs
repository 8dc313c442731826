//! The program's standard streams, and its other `FILE`s.

use std::ffi::{c_int, c_void};
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::time::Duration;

/// A stream's reader may have stopped.
const LONGEST_FLUSH: Duration = Duration::from_secs(2);
/// A thread that holds a stream for longer is waiting for something else.
const TRIES_FOR_A_LOCK: u32 = 50;

unsafe extern "C" {
    static stdout: *mut libc::FILE;
    fn _IO_list_lock();
    fn _IO_list_unlock();
    fn _IO_iter_begin() -> *mut c_void;
    fn _IO_iter_end() -> *mut c_void;
    fn _IO_iter_next(place: *mut c_void) -> *mut c_void;
    fn _IO_iter_file(place: *mut c_void) -> *mut libc::FILE;
    fn __fpending(stream: *mut libc::FILE) -> usize;
    fn ftrylockfile(stream: *mut libc::FILE) -> c_int;
    fn funlockfile(stream: *mut libc::FILE);
    fn fflush_unlocked(stream: *mut libc::FILE) -> c_int;
}

/// Writes out what the program has buffered, for a process that is about to end.
///
/// `fflush(NULL)` would wait for every stream's lock, and a thread that waits for input holds one.
pub fn flush_all() {
    let (done, is_done) = std::sync::mpsc::channel();
    let flush = move || {
        flush_each();
        _ = done.send(());
    };
    match crate::thread::spawn_without_signals("hawser-flush", flush) {
        Ok(_) => _ = is_done.recv_timeout(LONGEST_FLUSH),
        Err(_) => flush_each(),
    }
}

fn flush_each() {
    // SAFETY: standard output is never freed, and the list's lock keeps the other streams open.
    unsafe {
        // Another thread may be stuck with the list's lock.
        flush(stdout);
        _IO_list_lock();
        let mut place = _IO_iter_begin();
        while place != _IO_iter_end() {
            flush(_IO_iter_file(place));
            place = _IO_iter_next(place);
        }
        _IO_list_unlock();
    }
}

/// # Safety
/// `stream` stays open.
unsafe fn flush(stream: *mut libc::FILE) {
    // SAFETY: the caller's promise. A stream whose holder is stuck is written without its lock, as `exit` does.
    unsafe {
        for _ in 0..TRIES_FOR_A_LOCK {
            if __fpending(stream) == 0 {
                return;
            }
            if ftrylockfile(stream) == 0 {
                fflush_unlocked(stream);
                return funlockfile(stream);
            }
            std::thread::sleep(Duration::from_millis(2));
        }
        fflush_unlocked(stream);
    }
}

/// Takes the number of each standard stream that is closed. A socket or a file of ours would otherwise get it, and
/// with it what the program prints. Using the stream still fails, since it is open only the other way.
pub fn reserve_closed() {
    for (number, access) in [(0, libc::O_WRONLY), (1, libc::O_RDONLY), (2, libc::O_RDONLY)] {
        // SAFETY: the name is terminated, and only a descriptor that has just been opened is closed.
        unsafe {
            if libc::fcntl(number, libc::F_GETFD) < 0 {
                let opened = libc::open(c"/dev/null".as_ptr(), access | libc::O_CLOEXEC);
                if opened > 2 {
                    libc::close(opened);
                }
            }
        }
    }
}

/// Gives a lasting descriptor another number, if it has got that of a stream which the program has closed since.
pub fn avoid_standard_numbers(fd: OwnedFd) -> io::Result<OwnedFd> {
    if fd.as_raw_fd() > 2 { Ok(fd) } else { Ok(rustix::io::fcntl_dupfd_cloexec(&fd, 3)?) }
}
