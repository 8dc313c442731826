//! What the kernel knows about the sending half of a TCP connection.

use std::io;
use std::net::TcpStream;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::time::Duration;

use zerocopy::FromZeros;

pub struct SendQueue {
    /// Written, and not yet acknowledged by the far kernel.
    pub bytes: usize,
    /// The peer's receive window is closed, and its kernel answers the window probes. Known since Linux 5.4.
    pub is_window_closed: bool,
    /// What a full packet carries.
    pub segment_bytes: u16,
    pub round_trip: Duration,
    pub since_last_ack: Duration,
}

/// The start of the kernel's `struct tcp_info`, which C libraries declare only in part.
#[derive(FromZeros)]
#[repr(C)]
struct Info {
    _state: [u8; 3],
    probes: u8,
    _timers: [u32; 3],
    snd_mss: u32,
    _rcv_mss: u32,
    unacked: u32,
    _counts: [u32; 7],
    last_ack_recv: u32,
    _limits: [u32; 2],
    rtt: u32,
    _statistics: [u32; 39],
    snd_wnd: u32,
}

/// Bytes written and not yet acknowledged. It also works on a connection that has been reset.
pub fn unacknowledged_bytes(socket: std::os::fd::BorrowedFd<'_>) -> io::Result<usize> {
    let mut bytes: libc::c_int = 0;
    // SAFETY: the call writes one `int`.
    match unsafe { libc::ioctl(socket.as_raw_fd(), libc::TIOCOUTQ, &mut bytes) } {
        0 => Ok(bytes as usize),
        _ => Err(io::Error::last_os_error()),
    }
}

pub fn send_queue(stream: &TcpStream) -> io::Result<SendQueue> {
    let (mut info, mut length) = (Info::new_zeroed(), size_of::<Info>() as libc::socklen_t);
    let (fd, mut bytes) = (stream.as_raw_fd(), 0 as libc::c_int);
    // SAFETY: the first call writes at most `length` bytes of plain integers, and the second one `int`.
    if unsafe {
        libc::getsockopt(fd, libc::IPPROTO_TCP, libc::TCP_INFO, (&raw mut info).cast(), &mut length) != 0
            || libc::ioctl(fd, libc::TIOCOUTQ, &mut bytes) != 0
    } {
        return Err(io::Error::last_os_error());
    }
    let has_no_room = length as usize == size_of::<Info>() && info.snd_wnd < info.snd_mss;
    Ok(SendQueue {
        bytes: bytes as usize,
        // A kernel answers at most two such probes a second, so one may go unanswered.
        is_window_closed: has_no_room && info.unacked == 0 && info.probes < 2,
        segment_bytes: info.snd_mss.try_into().unwrap_or(u16::MAX),
        round_trip: Duration::from_micros(info.rtt.into()),
        since_last_ack: Duration::from_millis(info.last_ack_recv.into()),
    })
}

/// For a socket that has yet to connect. The far end is told, and keeps to it too.
pub fn limit_segments(socket: BorrowedFd<'_>, bytes: u16) -> io::Result<()> {
    let (bytes, length) = (libc::c_int::from(bytes), size_of::<libc::c_int>() as libc::socklen_t);
    // SAFETY: the call reads one `int`.
    match unsafe {
        libc::setsockopt(
            socket.as_raw_fd(),
            libc::IPPROTO_TCP,
            libc::TCP_MAXSEG,
            (&raw const bytes).cast(),
            length,
        )
    } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::net::{Ipv4Addr, TcpListener};
    use std::time::Instant;

    use super::*;

    #[test]
    fn a_reader_that_does_not_read_holds_the_writer_back() {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
        let mut stream = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        let fresh = send_queue(&stream).unwrap();
        assert_eq!((fresh.bytes, fresh.is_window_closed), (0, false));
        stream.set_nonblocking(true).unwrap();
        let start = Instant::now();
        while stream.write(&[0; 1 << 16]).is_ok() || !send_queue(&stream).unwrap().is_window_closed {
            assert!(start.elapsed() < Duration::from_secs(30), "the window never closed");
        }
        assert!(send_queue(&stream).unwrap().bytes > 0);
    }
}
