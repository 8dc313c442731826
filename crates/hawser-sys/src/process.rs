//! This process, its host and its relatives.

use std::ffi::{CStr, OsStr, c_int, c_void};
use std::fs;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileTypeExt;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::atomic::{AtomicU8, Ordering};

use rustix::io::{Errno, FdFlags};
use rustix::process::Signal;

use crate::directory::numbered_entries;
use crate::proc_stat::Stat;

pub fn host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

/// Exits without running exit handlers, which could call back into MPI.
pub fn exit_at_once(status: u8) -> ! {
    // SAFETY: `_exit` has no preconditions.
    unsafe { libc::_exit(status.into()) }
}

/// Exits with `status` after `seconds`, whatever this process is stuck on by then. It takes over `SIGALRM`.
pub fn exit_within(seconds: u32, status: u8) {
    static STATUS: AtomicU8 = AtomicU8::new(0);
    extern "C" fn on_alarm(_: c_int) {
        exit_at_once(STATUS.load(Ordering::SeqCst))
    }
    STATUS.store(status, Ordering::SeqCst);
    // SAFETY: the handler only exits, and the set is initialised.
    unsafe {
        libc::signal(libc::SIGALRM, on_alarm as *const () as libc::sighandler_t);
        libc::pthread_sigmask(
            libc::SIG_UNBLOCK,
            &crate::signals::signal_set(&[Signal::ALARM]),
            std::ptr::null_mut(),
        );
        libc::alarm(seconds);
    }
}

/// Has `handler` called with the exit status when the process exits. Our libraries are never unloaded.
pub fn at_exit(handler: fn(i32)) {
    unsafe extern "C" {
        fn on_exit(function: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
    }
    extern "C" fn call(status: c_int, handler: *mut c_void) {
        // SAFETY: it is the function that was registered below.
        unsafe { std::mem::transmute::<*mut c_void, fn(i32)>(handler)(status) }
    }
    // SAFETY: `call` takes the argument for what it is.
    unsafe { on_exit(call, handler as *mut c_void) };
}

/// Tells the preloaded guard, if it is there, that what this process starts from now on is no rank of the job.
pub fn tell_guard_of_joining() {
    // SAFETY: the name is terminated, and the guard's function has this signature.
    unsafe {
        let found = libc::dlsym(libc::RTLD_DEFAULT, c"hawser_guard_rank_has_joined".as_ptr());
        if let Some(tell) = std::mem::transmute::<*mut c_void, Option<extern "C" fn()>>(found) {
            tell();
        }
    }
}

/// The file that this code was loaded from.
pub fn own_library() -> std::io::Result<PathBuf> {
    file_of(own_library as *const () as usize)
        .ok_or_else(|| std::io::Error::other("the loader does not know this library"))
}

/// Whether this code is linked into the program itself, as it is for the Rust API.
pub fn is_part_of_program() -> bool {
    // SAFETY: it only reads the auxiliary vector.
    file_of(unsafe { libc::getauxval(libc::AT_ENTRY) } as usize) == own_library().ok()
}

/// The program or library that `address` is in.
pub fn file_of(address: usize) -> Option<PathBuf> {
    let mut found = std::mem::MaybeUninit::<libc::Dl_info>::uninit();
    // SAFETY: on success `found` is filled in, with a name that lasts while the library is loaded.
    unsafe {
        (libc::dladdr(std::ptr::without_provenance(address), found.as_mut_ptr()) != 0)
            .then(|| OsStr::from_bytes(CStr::from_ptr(found.assume_init().dli_fname).to_bytes()).into())
    }
}

/// Whether the process handles `signal`, or blocks it in order to wait for it.
pub fn expects_signal(pid: u32, signal: Signal) -> bool {
    let status = fs::read(format!("/proc/{pid}/status")).unwrap_or_default();
    String::from_utf8_lossy(&status)
        .lines()
        .filter_map(|line| line.strip_prefix("SigCgt:").or(line.strip_prefix("SigBlk:")))
        .any(|mask| {
            u64::from_str_radix(mask.trim(), 16).is_ok_and(|mask| mask >> (signal.as_raw() - 1) & 1 == 1)
        })
}

/// Takes over a descriptor that this process was started with, and keeps it from the programs that it starts.
pub fn inherit_socket(number: i32) -> std::io::Result<UnixStream> {
    let is_socket = fs::metadata(format!("/proc/self/fd/{number}"))?.file_type().is_socket();
    // SAFETY: it is open, as has just been seen, and is borrowed only for these two calls.
    let inherited = is_socket.then(|| unsafe { BorrowedFd::borrow_raw(number) }).ok_or(Errno::NOTSOCK)?;
    rustix::io::fcntl_setfd(inherited, FdFlags::CLOEXEC)?;
    Ok(inherited.try_clone_to_owned()?.into())
}

/// The process at the other end of a socket.
pub struct Peer {
    /// Absent when it is outside our PID namespace.
    pub pid: Option<u32>,
    pub is_our_users: bool,
}

/// Not through rustix, whose type cannot hold the id 0 that the kernel gives for a process that we cannot see.
pub fn peer_of(socket: &UnixStream) -> std::io::Result<Peer> {
    let mut peer = libc::ucred { pid: 0, uid: 0, gid: 0 };
    let mut bytes = size_of_val(&peer) as libc::socklen_t;
    // SAFETY: the call writes at most `bytes` bytes to `peer`.
    let status = unsafe {
        libc::getsockopt(
            socket.as_raw_fd(),
            libc::SOL_SOCKET,
            libc::SO_PEERCRED,
            (&raw mut peer).cast(),
            &mut bytes,
        )
    };
    if status != 0 {
        return Err(std::io::Error::last_os_error());
    }
    let is_our_users = peer.uid == rustix::process::geteuid().as_raw();
    Ok(Peer { pid: (peer.pid != 0).then_some(peer.pid as u32), is_our_users })
}

/// Our id as `/proc` has it, which in a container may be that of an outer PID namespace.
pub fn id_in_proc() -> u32 {
    let listed = fs::read_link("/proc/self").ok().and_then(|link| link.to_str()?.parse().ok());
    listed.unwrap_or_else(std::process::id)
}

/// The process `pid`, its parent, and so on upwards.
pub fn lineage(pid: u32) -> impl Iterator<Item = Stat> {
    std::iter::successors(Stat::read(pid), |process| Stat::read(process.parent))
}

/// The children of this process, their children, and so on. A process that forks meanwhile can be missed.
pub fn descendants() -> Vec<u32> {
    let me = std::process::id();
    // Kernels built without the `children` files make us read every process on the host.
    let everyone: Option<Vec<Stat>> = fs::metadata(format!("/proc/{me}/task/{me}/children"))
        .is_err()
        .then(|| numbered_entries("/proc").filter_map(Stat::read).collect());
    let children = |pid: u32| -> Vec<u32> {
        match &everyone {
            Some(everyone) => {
                everyone.iter().filter(|other| other.parent == pid).map(|child| child.id).collect()
            }
            None => self::children(pid),
        }
    };
    let mut found = children(me);
    let mut visited = 0;
    while let Some(&pid) = found.get(visited) {
        found.extend(children(pid));
        visited += 1;
    }
    found
}

/// Empty on a kernel that was built without the `children` files.
pub fn children(pid: u32) -> Vec<u32> {
    let lists = numbered_entries(&format!("/proc/{pid}/task"))
        .filter_map(|thread| fs::read_to_string(format!("/proc/{pid}/task/{thread}/children")).ok());
    lists.collect::<String>().split_whitespace().filter_map(|child| child.parse().ok()).collect()
}

/// Writes to standard error. Unlike `eprint!`, it does not panic if the application has closed that.
pub fn tell_user(text: &str) {
    let _ = std::io::Write::write_all(&mut std::io::stderr(), text.as_bytes());
}
