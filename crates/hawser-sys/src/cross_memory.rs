//! Copies that the kernel does, where it allows them: out of another process's memory, or within our own.

use std::io;

use rustix::process::{PTracer, getppid, set_ptracer};

/// Under Yama only a process's ancestors may read it. This adds its parent's other descendants, which
/// are the job's other ranks on this host.
pub fn admit_siblings() {
    if let Some(parent) = getppid().filter(|parent| !parent.is_init()) {
        // It fails where there is no Yama, and then is not needed.
        let _ = set_ptracer(PTracer::ProcessID(parent));
    }
}

/// Copies all `len` bytes at `address` in process `pid`, or fails after any number of them.
///
/// # Safety
/// `into` may be written for `len` bytes.
pub unsafe fn read(pid: u32, address: u64, into: *mut u8, len: usize) -> io::Result<()> {
    let local = libc::iovec { iov_base: into.cast(), iov_len: len };
    let remote = libc::iovec { iov_base: std::ptr::without_provenance_mut(address as usize), iov_len: len };
    // SAFETY: the kernel writes only to `into`, and checks the other address itself.
    match usize::try_from(unsafe { libc::process_vm_readv(pid as i32, &local, 1, &remote, 1, 0) }) {
        Ok(copied) if copied == len => Ok(()),
        Ok(_) => Err(io::ErrorKind::UnexpectedEof.into()),
        Err(_) => Err(io::Error::last_os_error()),
    }
}

pub struct Piece {
    pub from: *const u8,
    pub into: *mut u8,
    pub len: usize,
}

/// Copies within this process. Where a plain store would raise a signal, this fails, after any number of bytes.
///
/// # Safety
/// Every piece's `into` may be written for its length, if it can be.
pub unsafe fn copy_checked(pieces: impl Iterator<Item = Piece>) -> io::Result<()> {
    let (mut pieces, pid) = (pieces.peekable(), rustix::process::getpid().as_raw_pid());
    let (mut targets, mut sources) = (Vec::new(), Vec::<libc::iovec>::new());
    while pieces.peek().is_some() {
        let mut bytes = 0;
        for Piece { from, into, len } in pieces.by_ref().take(libc::UIO_MAXIOV as usize) {
            targets.push(libc::iovec { iov_base: into.cast(), iov_len: len });
            // The kernel pins each source on its own, so they are joined where they touch.
            match sources.last_mut().filter(|last| last.iov_base.addr() + last.iov_len == from.addr()) {
                Some(last) => last.iov_len += len,
                None => sources.push(libc::iovec { iov_base: from.cast_mut().cast(), iov_len: len }),
            }
            bytes += len;
        }
        // SAFETY: the caller's promise, and the kernel checks every address.
        let copied = unsafe {
            libc::process_vm_readv(
                pid,
                targets.as_ptr(),
                targets.len() as _,
                sources.as_ptr(),
                sources.len() as _,
                0,
            )
        };
        if usize::try_from(copied).map_err(|_| io::Error::last_os_error())? < bytes {
            return Err(io::ErrorKind::WriteZero.into());
        }
        targets.clear();
        sources.clear();
    }
    Ok(())
}
