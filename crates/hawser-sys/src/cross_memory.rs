//! Copies that the kernel does out of another process's memory or into it, where it allows them.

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
    whole(unsafe { libc::process_vm_readv(pid as i32, &local, 1, &remote, 1, 0) }, len)
}

/// The same in the other direction.
///
/// # Safety
/// Process `pid` has asked for `len` bytes at `address`, and waits for them.
pub unsafe fn write(pid: u32, address: u64, from: *const u8, len: usize) -> io::Result<()> {
    let local = libc::iovec { iov_base: from.cast_mut().cast(), iov_len: len };
    let remote = libc::iovec { iov_base: std::ptr::without_provenance_mut(address as usize), iov_len: len };
    // SAFETY: the kernel writes only where the caller allows, and checks both addresses itself.
    whole(unsafe { libc::process_vm_writev(pid as i32, &local, 1, &remote, 1, 0) }, len)
}

fn whole(returned: isize, len: usize) -> io::Result<()> {
    match usize::try_from(returned) {
        Ok(copied) if copied == len => Ok(()),
        Ok(_) => Err(io::ErrorKind::UnexpectedEof.into()),
        Err(_) => Err(io::Error::last_os_error()),
    }
}
