//! Signals as data: the launcher blocks them and reads them from a descriptor in its event loop.

use std::fmt;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, FromRawFd, OwnedFd};

use rustix::process::Signal;

pub struct Signals(OwnedFd);

impl Signals {
    /// Blocks `signals` in this thread, and so in every thread that it starts afterwards.
    pub fn catch(signals: &[Signal]) -> io::Result<Signals> {
        let set = signal_set(signals);
        // SAFETY: `set` is initialised, and both calls only read it.
        let fd = unsafe {
            libc::pthread_sigmask(libc::SIG_BLOCK, &set, std::ptr::null_mut());
            libc::signalfd(-1, &set, libc::SFD_CLOEXEC | libc::SFD_NONBLOCK)
        };
        if fd < 0 {
            return Err(io::Error::last_os_error());
        }
        // SAFETY: the descriptor is new, and nobody else owns it.
        Ok(Signals(unsafe { OwnedFd::from_raw_fd(fd) }))
    }

    pub fn take(&self) -> Option<Signal> {
        let mut record = [0; size_of::<libc::signalfd_siginfo>()];
        rustix::io::read(&self.0, &mut record).ok()?;
        Signal::from_named_raw(i32::from_ne_bytes(*record.first_chunk()?))
    }
}

impl AsFd for Signals {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// The signal's number and name. Formatting it allocates nothing, so a signal handler may.
pub fn describe(signal: i32) -> impl fmt::Display {
    fmt::from_fn(move |out| match name_of(signal) {
        Some(name) => write!(out, "signal {signal} ({name})"),
        None => write!(out, "signal {signal}"),
    })
}

fn name_of(signal: i32) -> Option<&'static str> {
    Some(match Signal::from_named_raw(signal) {
        Some(Signal::HUP) => "SIGHUP",
        Some(Signal::INT) => "SIGINT",
        Some(Signal::QUIT) => "SIGQUIT",
        Some(Signal::ILL) => "SIGILL, illegal instruction",
        Some(Signal::TRAP) => "SIGTRAP",
        Some(Signal::ABORT) => "SIGABRT, aborted",
        Some(Signal::BUS) => "SIGBUS, bus error",
        Some(Signal::FPE) => "SIGFPE, arithmetic error",
        Some(Signal::KILL) => "SIGKILL",
        Some(Signal::USR1) => "SIGUSR1",
        Some(Signal::SEGV) => "SIGSEGV, segmentation fault",
        Some(Signal::USR2) => "SIGUSR2",
        Some(Signal::PIPE) => "SIGPIPE, broken pipe",
        Some(Signal::ALARM) => "SIGALRM",
        Some(Signal::TERM) => "SIGTERM",
        Some(Signal::XCPU) => "SIGXCPU, limit on CPU time",
        Some(Signal::XFSZ) => "SIGXFSZ, limit on file size",
        _ => return None,
    })
}

/// Resets `SIGCHLD`. If our parent has left it ignored, the kernel would discard our children's exit statuses.
pub fn keep_exit_statuses() {
    set_ignored(Signal::CHILD.as_raw(), false);
}

/// Puts back what `work` changes of the handlers of fatal signals, as some libraries do when they are loaded.
pub(crate) fn keeping_handlers<T>(work: impl FnOnce() -> T) -> T {
    let signals = [libc::SIGSEGV, libc::SIGBUS, libc::SIGILL, libc::SIGABRT, libc::SIGINT, libc::SIGTERM];
    // SAFETY: an action is plain data, and with no new one the call only reads.
    let before = signals.map(|signal| unsafe {
        let mut action = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &mut action);
        (signal, action)
    });
    let outcome = work();
    for (signal, action) in before {
        // SAFETY: it was in force a moment ago.
        unsafe { libc::sigaction(signal, &action, std::ptr::null_mut()) };
    }
    outcome
}

pub fn is_ignored(signal: Signal) -> bool {
    action_of(signal).sa_sigaction == libc::SIG_IGN
}

pub(crate) fn action_of(signal: Signal) -> libc::sigaction {
    // SAFETY: zeroes are a valid `sigaction`, and with no new action the call only fills in the old one.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal.as_raw(), std::ptr::null(), &mut action);
        action
    }
}

/// Keeps `signal` from ending this process. Unlike ignoring it, this does not pass to the programs that it starts.
pub fn disarm(signal: Signal) {
    extern "C" fn nothing(_: libc::c_int) {}
    if action_of(signal).sa_sigaction == libc::SIG_DFL {
        // SAFETY: the handler does nothing, and our libraries are never unloaded.
        unsafe { libc::signal(signal.as_raw(), nothing as *const () as libc::sighandler_t) };
    }
}

/// Safe to call between `fork` and `exec`.
pub(crate) fn set_ignored(signal: i32, ignored: bool) {
    // SAFETY: neither disposition runs any code.
    unsafe { libc::signal(signal, if ignored { libc::SIG_IGN } else { libc::SIG_DFL }) };
}

/// Safe to call between `fork` and `exec`.
pub(crate) fn unblock_all() {
    // SAFETY: the set is initialised, and the call only reads it.
    unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, &signal_set(&[]), std::ptr::null_mut()) };
}

pub(crate) fn signal_set(signals: &[Signal]) -> libc::sigset_t {
    // SAFETY: zeroes are a valid `sigset_t`, and the calls write only to it.
    unsafe {
        let mut set = std::mem::zeroed();
        libc::sigemptyset(&mut set);
        for signal in signals {
            libc::sigaddset(&mut set, signal.as_raw());
        }
        set
    }
}
