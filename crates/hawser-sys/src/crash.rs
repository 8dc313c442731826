//! Catching a crash for long enough to report it.
//!
//! The report is made inside the handler. The crashed thread may hold the lock of `malloc` or of the loader, so nothing
//! on that way allocates or asks the loader. Then the signal takes its course, so the exit status and the core file
//! are what they would have been.

use std::ffi::{CStr, c_int, c_void};
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::OnceLock;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicUsize};
use std::time::Duration;

use rustix::event::{EventfdFlags, eventfd};
use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous};
use rustix::process::Signal;

use crate::process::file_of;
use crate::signals::{action_of, set_ignored};

/// The kernel sends these to the thread at fault, and kills the process at once if that blocks them.
pub(crate) const FAULTS: [Signal; 4] = [Signal::SEGV, Signal::BUS, Signal::ILL, Signal::FPE];
const MAX_FRAMES: usize = 64;
const STACK_BYTES: usize = 256 << 10;
/// How long another thread that crashes waits for the first one's report.
const LONGEST_REPORT: Duration = Duration::from_secs(15);

static REPORTER: OnceLock<fn(&Crash)> = OnceLock::new();
static IS_REPORTING: AtomicBool = AtomicBool::new(false);
static BELL: OnceLock<OwnedFd> = OnceLock::new();
/// The process that wants a report. A forked child makes none.
static WATCHED: AtomicI32 = AtomicI32::new(0);
static CRASHED_THREAD: AtomicI32 = AtomicI32::new(0);
static SIGNAL: AtomicI32 = AtomicI32::new(0);
static HAS_ADDRESS: AtomicBool = AtomicBool::new(false);
static ADDRESS: AtomicUsize = AtomicUsize::new(0);
static FRAMES: [AtomicUsize; MAX_FRAMES] = [const { AtomicUsize::new(0) }; MAX_FRAMES];
static FRAME_COUNT: AtomicUsize = AtomicUsize::new(0);

pub struct Crash<'a> {
    pub signal: i32,
    pub is_on_our_thread: bool,
    /// What a bad access tried to touch.
    pub address: Option<usize>,
    /// An address within each call, the innermost first.
    pub frames: &'a [usize],
}

impl Crash<'_> {
    /// Makes the [`Trap`] readable, to ask another thread for work that is not safe in a signal handler.
    pub fn ring(&self) {
        BELL.get().into_iter().for_each(|bell| _ = rustix::io::write(bell, &1u64.to_ne_bytes()));
    }
}

/// Crashes are reported for as long as this lives.
pub struct Trap(&'static OwnedFd);

impl Trap {
    /// Installs the handler. A program's own handlers stay, since a sanitizer or a garbage collector needs them.
    /// Only GNU Fortran's is replaced, whose report says less than ours.
    pub fn set(reporter: fn(&Crash)) -> io::Result<Trap> {
        REPORTER.get_or_init(|| reporter);
        if BELL.get().is_none() {
            _ = BELL.set(eventfd(0, EventfdFlags::CLOEXEC)?);
            give_spare_stack()?;
            for signal in FAULTS.into_iter().chain([Signal::ABORT]) {
                let mut action = action_of(signal);
                let is_fortrans = || {
                    file_of(action.sa_sigaction)
                        .is_some_and(|file| file.to_string_lossy().contains("libgfortran"))
                };
                if action.sa_sigaction == libc::SIG_DFL || is_fortrans() {
                    action.sa_sigaction = handle as *const () as libc::sighandler_t;
                    // A thread that aborts has stack left, and the spare one that Rust gives it is too small for us.
                    let stack = if signal == Signal::ABORT { 0 } else { libc::SA_ONSTACK };
                    action.sa_flags = libc::SA_SIGINFO | stack | libc::SA_NODEFER;
                    // SAFETY: the handler has the signature for these flags, and our libraries are never unloaded.
                    unsafe { libc::sigaction(signal.as_raw(), &action, std::ptr::null_mut()) };
                }
            }
        }
        WATCHED.store(std::process::id() as i32, SeqCst);
        Ok(Trap(BELL.get().expect("it has just been set")))
    }

    /// Clears the descriptor, once it is readable.
    pub fn silence(&self) {
        _ = rustix::io::read(self.0, &mut [0; 8]);
    }
}

impl AsFd for Trap {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Drop for Trap {
    fn drop(&mut self) {
        WATCHED.store(0, SeqCst);
    }
}

/// Lets the handler run after this thread has overflowed its stack.
fn give_spare_stack() -> io::Result<()> {
    // SAFETY: zeroes are a valid `stack_t`, and the new mapping is never unmapped.
    unsafe {
        let mut stack: libc::stack_t = std::mem::zeroed();
        libc::sigaltstack(std::ptr::null(), &mut stack);
        if stack.ss_flags & libc::SS_DISABLE != 0 {
            let rights = ProtFlags::READ | ProtFlags::WRITE;
            stack.ss_sp = mmap_anonymous(std::ptr::null_mut(), STACK_BYTES, rights, MapFlags::PRIVATE)?;
            (stack.ss_size, stack.ss_flags) = (STACK_BYTES, 0);
            libc::sigaltstack(&stack, std::ptr::null_mut());
        }
    }
    Ok(())
}

unsafe extern "C" {
    fn _Unwind_Backtrace(
        visit: extern "C" fn(*mut c_void, *mut c_void) -> c_int,
        argument: *mut c_void,
    ) -> c_int;
    fn _Unwind_GetIPInfo(context: *mut c_void, was_interrupted: *mut c_int) -> usize;
}

extern "C" fn record_frame(context: *mut c_void, _: *mut c_void) -> c_int {
    let (mut was_interrupted, count) = (0, FRAME_COUNT.load(SeqCst));
    // SAFETY: the unwinder has passed this context.
    let address = unsafe { _Unwind_GetIPInfo(context, &mut was_interrupted) };
    // The handler's own frames come first. Any but the interrupted one has a return address, just past its call.
    if was_interrupted != 0 || count > 0 && address != 0 {
        FRAMES[count].store(address - usize::from(was_interrupted == 0), SeqCst);
        FRAME_COUNT.store(count + 1, SeqCst);
    }
    c_int::from(count + 1 == MAX_FRAMES)
}

fn report() {
    let frames = FRAMES.each_ref().map(|frame| frame.load(SeqCst));
    let crash = Crash {
        signal: SIGNAL.load(SeqCst),
        is_on_our_thread: crate::tasks::is_this_one_ours(),
        address: HAS_ADDRESS.load(SeqCst).then(|| ADDRESS.load(SeqCst)),
        frames: &frames[..FRAME_COUNT.load(SeqCst)],
    };
    REPORTER.get().into_iter().for_each(|reporter| reporter(&crash));
}

/// Starts a program with an empty environment, in a way that allocates nothing.
pub fn start_helper(words: [&CStr; 3]) -> io::Result<()> {
    let ([program, first, second], none) = (words.map(|word| word.as_ptr().cast_mut()), std::ptr::null_mut());
    let (arguments, environment) = ([program, first, second, none], [none]);
    // SAFETY: the strings are terminated, both lists end with a null pointer, and the call writes only the id.
    let error = unsafe {
        libc::posix_spawn(
            &mut 0,
            program,
            std::ptr::null(),
            std::ptr::null(),
            arguments.as_ptr(),
            environment.as_ptr(),
        )
    };
    if error == 0 { Ok(()) } else { Err(io::Error::from_raw_os_error(error)) }
}

extern "C" fn handle(signal: c_int, info: *mut libc::siginfo_t, _: *mut c_void) {
    let (thread, process) = (rustix::thread::gettid().as_raw_pid(), std::process::id() as i32);
    if WATCHED.load(SeqCst) == process {
        let first = CRASHED_THREAD.compare_exchange(0, thread, SeqCst, SeqCst);
        if first.is_ok() {
            SIGNAL.store(signal, SeqCst);
            // SAFETY: the kernel has passed this record. If a wrecked stack makes the unwinder fault, we come here again.
            unsafe {
                HAS_ADDRESS
                    .store((*info).si_code > 0 && [libc::SIGSEGV, libc::SIGBUS].contains(&signal), SeqCst);
                ADDRESS.store((*info).si_addr().addr(), SeqCst);
                _Unwind_Backtrace(record_frame, std::ptr::null_mut());
            }
        }
        if first.is_err_and(|first| first != thread) {
            std::thread::sleep(LONGEST_REPORT);
        } else if !IS_REPORTING.swap(true, SeqCst) {
            report();
        }
    }
    let signal = Some(SIGNAL.load(SeqCst)).filter(|first| *first != 0).unwrap_or(signal);
    set_ignored(signal, false);
    // SAFETY: the set is initialised. Blocked, the signal waits until the handler has returned to where it crashed.
    unsafe {
        libc::pthread_sigmask(
            libc::SIG_BLOCK,
            &crate::signals::signal_set(Signal::from_named_raw(signal).as_slice()),
            std::ptr::null_mut(),
        );
        libc::raise(signal);
    }
}
