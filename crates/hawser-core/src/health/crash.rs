//! The crash handler. Its report says whether the crash was inside MPI, the last call, and the stack.
//!
//! It runs as a signal handler, where the heap may be corrupt or locked, so it writes into fixed buffers.

use std::ffi::{CStr, CString};
use std::fs::File;
use std::io::{self, Cursor, Read, Write};
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStringExt;
use std::sync::{Mutex, OnceLock};
use std::time::{Duration, Instant};

use hawser_boot::status::Question;
use hawser_sys::crash::{Crash, Trap, start_helper};
use hawser_sys::{loader, process};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::pipe::{PipeFlags, pipe_with};

use super::calls;
use super::monitor::{QUERY_TIMEOUT, Shared};
use crate::runtime::launcher;

/// Addresses below this are a null pointer's, with an offset.
const NULL_BYTES: usize = 4096;
const NEW_LINE: &str = "\n        ";
/// For reading the debug information of a large program.
const LONGEST_LOOKUP: Duration = Duration::from_secs(10);

/// What the handler needs and could not safely find out itself.
struct Context {
    ours: Range<usize>,
    c_library: Range<usize>,
    is_part_of_program: bool,
    helper: Option<CString>,
    /// As `/proc` has it.
    pid: u32,
}

static CONTEXT: OnceLock<Context> = OnceLock::new();
/// Not on the stack, of which little may be left.
static BUFFERS: Mutex<[[u8; 32 << 10]; 2]> = Mutex::new([[0; _]; _]);
/// Whether this rank is the one to print its report, once the monitor has asked rank 0.
static IS_REPORTER: OnceLock<bool> = OnceLock::new();

pub(crate) fn install_handler() -> io::Result<Trap> {
    CONTEXT.get_or_init(|| Context {
        ours: loader::own_extent(),
        c_library: loader::c_library_extent(),
        is_part_of_program: process::is_part_of_program(),
        pid: process::id_in_proc(),
        helper: hawser_boot::tree_of_library()
            .ok()
            .and_then(|tree| CString::new(tree.join("bin/hawser").into_os_string().into_vec()).ok()),
    });
    Trap::set(report)
}

impl Shared {
    pub(crate) fn claim_crash_report(&self) {
        let (me, size, is_reporter) = (launcher().rank(), launcher().size(), self.claim_report());
        if is_reporter {
            // The previous rank's heartbeat will find this one dead. Keep it from printing a second report.
            _ = self.ask::<bool>((me + size - 1) % size, Question::MayReport, QUERY_TIMEOUT);
        }
        _ = IS_REPORTER.set(is_reporter);
    }
}

/// Whether to print the report. Asking rank 0 allocates, so the monitor does it, and may hang. In doubt, this rank
/// prints.
fn is_reporter(crash: &Crash) -> bool {
    crash.ring();
    let deadline = Instant::now() + QUERY_TIMEOUT;
    while IS_REPORTER.get().is_none() && Instant::now() < deadline {
        std::thread::sleep(Duration::from_millis(2));
    }
    IS_REPORTER.get() != Some(&false)
}

fn report(crash: &Crash) {
    let launcher = launcher();
    // Ranks often crash together. The later ones must not end the job before the first has printed its report.
    if !crate::runtime::survival::tolerates_faults()
        && (!launcher.is_first_to_fail()
            || !launcher.has_daemon() && launcher.size() > 1 && !is_reporter(crash))
    {
        return std::thread::sleep(4 * QUERY_TIMEOUT);
    }
    let (Some(context), Ok(mut room)) = (CONTEXT.get(), BUFFERS.try_lock()) else { return };
    let [text, scratch] = &mut *room;
    let mut out = Cursor::new(&mut text[..]);
    // A report that does not fit is cut short.
    _ = context.describe(crash, &mut out, scratch);
    let length = out.position() as usize;
    launcher.report_crash(crash.signal, valid_part(&text[..length]));
}

fn valid_part(bytes: &[u8]) -> &str {
    bytes.utf8_chunks().next().map_or("", |chunk| chunk.valid())
}

impl Context {
    fn describe(&self, crash: &Crash, out: &mut impl Write, scratch: &mut [u8]) -> io::Result<()> {
        self.describe_location(crash, out)?;
        if let Some(address) = crash.address {
            let hint = match address {
                ..NULL_BYTES => ", as through a null pointer",
                _ if is_just_below_stack(address, scratch) => {
                    ", just beyond the stack: it has overflowed. Raise ulimit -s, or put large arrays on the heap"
                }
                _ => "",
            };
            write!(out, "{NEW_LINE}It touched address {address:#x}{hint}.")?;
        }
        match self.look_up(crash.frames, scratch) {
            Some(length @ 1..) => {
                valid_part(&scratch[..length]).lines().try_for_each(|line| write!(out, "{NEW_LINE}{line}"))
            }
            _ => crash.frames.iter().try_for_each(|frame| write!(out, "{NEW_LINE}{frame:#x}")),
        }
    }

    fn describe_location(&self, crash: &Crash, out: &mut impl Write) -> io::Result<()> {
        let call = calls::latest();
        // The C library copies and aborts on behalf of its caller.
        let callers = crash.frames.iter().filter(|frame| !self.c_library.contains(frame));
        let mut is_ours = callers.map(|frame| self.ours.contains(frame));
        let advice = "Most often a buffer is shorter than its count and datatype say, or was freed too soon.";
        match is_ours.next() {
            // Linked statically, our frames cannot be told from the program's.
            _ if self.is_part_of_program && calls::is_inside() => {
                return write!(out, "It crashed during {call}.");
            }
            _ if self.is_part_of_program => {}
            Some(true) if crash.is_on_our_thread => {
                return write!(
                    out,
                    "It crashed inside MPI, in a transfer that went on in the background after {call}. {advice}"
                );
            }
            Some(true) => return write!(out, "It crashed inside {call}. {advice}"),
            None if calls::is_inside() => {
                return write!(out, "It crashed during {call}, with a stack that cannot be read.");
            }
            _ if is_ours.any(|is_ours| is_ours) => {
                return write!(
                    out,
                    "It crashed in the application's code, which MPI had called back. Its last MPI call was {call}."
                );
            }
            _ => {}
        }
        write!(out, "It crashed in the application, outside MPI. Its last MPI call was {call}.")
    }

    /// Another process reads the debug information, which keeps that code out of every rank. Returns how much it wrote.
    fn look_up(&self, frames: &[usize], room: &mut [u8]) -> Option<usize> {
        let (reader, writer) = pipe_with(PipeFlags::empty()).ok()?;
        let mut words = Cursor::new(&mut *room);
        write!(words, "{} {}", writer.as_raw_fd(), self.pid).ok()?;
        frames.iter().try_for_each(|frame| write!(words, " {frame:#x}")).and(words.write_all(&[0])).ok()?;
        start_helper([self.helper.as_ref()?, c"backtrace", CStr::from_bytes_until_nul(room).ok()?]).ok()?;
        drop(writer);
        // The program may collect the exit status itself, so only the output counts.
        let (deadline, mut length) = (Instant::now() + LONGEST_LOOKUP, 0);
        while let Some(left) = deadline.checked_duration_since(Instant::now()) {
            if poll(&mut [PollFd::new(&reader, PollFlags::IN)], Timespec::try_from(left).ok().as_ref())
                == Ok(1)
            {
                match rustix::io::read(&reader, &mut room[length..]) {
                    Ok(count @ 1..) => length += count,
                    _ => break,
                }
            }
        }
        Some(length)
    }
}

/// Whether the first mapping that ends above `address` is the main thread's stack.
fn is_just_below_stack(address: usize, room: &mut [u8]) -> bool {
    let end_of = |line: &str| usize::from_str_radix(line.split(['-', ' ']).nth(1)?, 16).ok();
    let (Ok(mut maps), mut kept) = (File::open("/proc/self/maps"), 0) else { return false };
    while let Ok(count @ 1..) = maps.read(&mut room[kept..]) {
        let filled = kept + count;
        let whole = room[..filled].iter().rposition(|byte| *byte == b'\n').map_or(0, |at| at + 1);
        let mut lines = room[..whole].split(|byte| *byte == b'\n').map(valid_part);
        if let Some(line) = lines.find(|line| end_of(line).is_some_and(|end| end > address)) {
            return line.ends_with("[stack]");
        }
        room.copy_within(whole..filled, 0);
        kept = filled - whole;
    }
    false
}
