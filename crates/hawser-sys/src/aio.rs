//! Many writes in flight at once, through Linux's AIO calls. With `O_DIRECT` their round trips to a server overlap.

use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::Mutex;

const IN_FLIGHT: usize = 128;
const COMMAND_PWRITE: u16 = 1;

/// The kernel's `struct iocb`, on a little-endian processor.
#[repr(C)]
#[derive(Default)]
struct ControlBlock {
    /// Comes back in the event. Here it is the length, to tell a short write.
    data: u64,
    key_and_flags: u64,
    command: u16,
    priority: i16,
    file: u32,
    address: u64,
    bytes: u64,
    offset: u64,
    reserved: [u64; 2],
}

#[repr(C)]
#[derive(Clone, Copy, Default)]
struct Event {
    data: u64,
    control_block: u64,
    result: i64,
    second_result: i64,
}

/// Zero until first use. It is never destroyed, which takes tens of milliseconds.
static CONTEXT: Mutex<usize> = Mutex::new(0);

/// Writes each piece at its offset, in any order. Returns false if any may be unwritten, as when the kernel has no
/// AIO: ordinary writes will then name the error. Nothing is in flight once it returns.
pub fn write_all<'a>(file: BorrowedFd<'_>, mut pieces: impl Iterator<Item = (u64, &'a [u8])>) -> bool {
    let mut context = CONTEXT.lock().expect("a panic ends the job");
    // SAFETY: the call writes one word, which must be zero.
    if *context == 0 && unsafe { libc::syscall(libc::SYS_io_setup, IN_FLIGHT, &raw mut *context) } != 0 {
        return false;
    }
    let (mut in_flight, mut is_complete, mut events) = (0, true, [Event::default(); IN_FLIGHT]);
    loop {
        while is_complete && in_flight < IN_FLIGHT {
            let Some((offset, piece)) = pieces.next() else { break };
            let (address, bytes) = (piece.as_ptr() as u64, piece.len() as u64);
            let (command, file) = (COMMAND_PWRITE, file.as_raw_fd() as u32);
            let mut block =
                ControlBlock { data: bytes, command, file, address, bytes, offset, ..Default::default() };
            // SAFETY: the kernel copies the block, and the piece stays borrowed until its event has been taken.
            is_complete =
                unsafe { libc::syscall(libc::SYS_io_submit, *context, 1usize, [&raw mut block].as_ptr()) }
                    == 1;
            in_flight += usize::from(is_complete);
        }
        if in_flight == 0 {
            return is_complete;
        }
        let no_timeout = std::ptr::null::<libc::timespec>();
        // SAFETY: the call writes at most `IN_FLIGHT` events.
        let count = unsafe {
            libc::syscall(
                libc::SYS_io_getevents,
                *context,
                1usize,
                IN_FLIGHT,
                events.as_mut_ptr(),
                no_timeout,
            )
        };
        assert!(
            count >= 0 || std::io::Error::last_os_error().raw_os_error() == Some(libc::EINTR),
            "our AIO context is gone"
        );
        let finished = &events[..count.max(0) as usize];
        is_complete &= finished.iter().all(|event| event.result == event.data as i64);
        in_flight -= finished.len();
    }
}

#[cfg(test)]
mod tests {
    use std::io::Read;
    use std::os::fd::AsFd;

    use super::*;

    #[test]
    fn more_pieces_than_fit_in_flight_all_land_and_a_refused_write_is_reported() {
        let (mut file, bytes) =
            (tempfile::tempfile().unwrap(), Vec::from_iter((0..1000).map(|at| at as u8 | 1)));
        let pieces = || (0..).step_by(2).zip(bytes.chunks(1));
        assert!(write_all(file.as_fd(), pieces()));
        let mut written = Vec::new();
        file.read_to_end(&mut written).unwrap();
        assert_eq!(written, Vec::from_iter(bytes.chunks(1)).join(&0));
        assert!(!write_all(std::fs::File::open("/dev/null").unwrap().as_fd(), pieces()));
    }
}
