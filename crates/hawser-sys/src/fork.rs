//! Sockets by which others tell that this process lives, and which a forked child must therefore not keep open.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::Once;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};

/// Each entry holds a descriptor in its high bits and its socket's inode in the low ones, which shows whether the
/// number has been reused since. A rank has two such sockets at a time, so the oldest entry is overwritten. There
/// is no lock, because a child could find it taken.
static WITHHELD: [AtomicU64; 16] = [const { AtomicU64::new(0) }; 16];
static COUNT: AtomicUsize = AtomicUsize::new(0);

fn identity(number: i32) -> Option<u64> {
    let mut status = std::mem::MaybeUninit::<libc::stat>::uninit();
    // SAFETY: any number may be asked about, and `status` is read only if the call has filled it in.
    let status = unsafe { (libc::fstat(number, status.as_mut_ptr()) == 0).then(|| status.assume_init()) }?;
    (status.st_mode & libc::S_IFMT == libc::S_IFSOCK)
        .then_some((number as u64) << 32 | u64::from(status.st_ino as u32))
}

/// `handler` may do only what is allowed in a signal's handler.
pub fn in_each_child(handler: extern "C" fn()) {
    // SAFETY: the handler is safe to call, and our libraries are never unloaded.
    unsafe { libc::pthread_atfork(None, None, Some(handler)) };
}

pub fn withhold_from_children(socket: BorrowedFd<'_>) -> io::Result<()> {
    static HOOK: Once = Once::new();
    HOOK.call_once(|| in_each_child(let_go));
    let identity = identity(socket.as_raw_fd()).ok_or(rustix::io::Errno::NOTSOCK)?;
    WITHHELD[COUNT.fetch_add(1, Relaxed) % WITHHELD.len()].store(identity, Relaxed);
    Ok(())
}

extern "C" fn let_go() {
    for entry in WITHHELD.iter().map(|entry| entry.load(Relaxed)) {
        let number = (entry >> 32) as i32;
        if identity(number) == Some(entry) {
            // SAFETY: the number stays taken, by a socket that leads nowhere, so its owner never sees another's file.
            unsafe {
                let blank = libc::socket(libc::AF_UNIX, libc::SOCK_DGRAM | libc::SOCK_CLOEXEC, 0);
                libc::dup3(blank, number, libc::O_CLOEXEC);
                libc::close(blank);
            }
        }
    }
}
