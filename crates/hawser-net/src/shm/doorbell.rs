//! A rank's datagram socket: it receives the node's segment once, and wake-ups after that.
//!
//! Anyone on the host can write to it. A descriptor counts only when it comes with a secret of the job's, and
//! all that any other datagram can do is cause a poll.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::io::retry_on_intr;
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags, SocketType,
};

pub(super) const NAME_BYTES: usize = 23;
/// Enough to quieten the socket after honest use, without letting a flood hold the thread.
const MAX_CLEARED: usize = 256;

pub struct Doorbell {
    socket: OwnedFd,
    name: String,
}

impl Doorbell {
    /// `unique` is random. The address is abstract, so it goes away with the process.
    pub fn open(unique: u64) -> io::Result<Self> {
        let name = Self::name_of(unique);
        let socket = net::socket_with(AddressFamily::UNIX, SocketType::DGRAM, SocketFlags::CLOEXEC, None)?;
        net::bind(&socket, &SocketAddrUnix::new_abstract_name(name.as_bytes())?)?;
        hawser_sys::fork::withhold_from_children(socket.as_fd())?;
        Ok(Self { socket, name })
    }

    pub fn name_of(unique: u64) -> String {
        format!("hawser-{unique:016x}")
    }

    /// Whether the process that opened the doorbell of that name is still there.
    pub fn exists(name: &[u8]) -> bool {
        let socket = net::socket_with(AddressFamily::UNIX, SocketType::DGRAM, SocketFlags::CLOEXEC, None);
        socket.and_then(|socket| net::connect(socket, &SocketAddrUnix::new_abstract_name(name)?))
            != Err(rustix::io::Errno::CONNREFUSED)
    }

    pub fn name(&self) -> &[u8] {
        self.name.as_bytes()
    }

    pub fn clear(&self) {
        for _ in 0..MAX_CLEARED {
            if net::recv(&self.socket, &mut [0], RecvFlags::DONTWAIT).is_err() {
                break;
            }
        }
    }

    pub(super) fn ring(&self, name: &[u8]) {
        // A full queue has rung already, and a dead rank is the launcher's to report.
        let _ = SocketAddrUnix::new_abstract_name(name)
            .and_then(|to| net::sendto(&self.socket, &[0], SendFlags::DONTWAIT, &to));
    }

    /// Waits for room at the other end.
    pub(super) fn say(&self, name: &[u8], words: &[u8]) -> io::Result<()> {
        let to = SocketAddrUnix::new_abstract_name(name)?;
        Ok(retry_on_intr(|| net::sendto(&self.socket, words, SendFlags::empty(), &to)).map(drop)?)
    }

    /// Takes one datagram, and gives its sender's name if it holds `words`.
    pub(super) fn hear(&self, words: &[u8; 32]) -> Option<Vec<u8>> {
        let mut heard = [0; 32];
        let (_, _, sender) = net::recvfrom(&self.socket, &mut heard, RecvFlags::DONTWAIT).ok()?;
        Some(SocketAddrUnix::try_from(sender.filter(|_| heard == *words)?).ok()?.abstract_name()?.into())
    }

    pub fn deliver(&self, name: &[u8], file: BorrowedFd<'_>, secret: &[u8]) -> io::Result<()> {
        let (to, files) = (SocketAddrUnix::new_abstract_name(name)?, [file]);
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        control.push(SendAncillaryMessage::ScmRights(&files));
        retry_on_intr(|| {
            net::sendmsg_addr(&self.socket, &to, &[IoSlice::new(secret)], &mut control, SendFlags::empty())
        })?;
        Ok(())
    }

    pub fn await_delivery(&self, secret: &[u8]) -> io::Result<OwnedFd> {
        let mut bytes = vec![0; secret.len()];
        loop {
            let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
            let mut control = RecvAncillaryBuffer::new(&mut space);
            let got = retry_on_intr(|| {
                net::recvmsg(
                    &self.socket,
                    &mut [IoSliceMut::new(&mut bytes)],
                    &mut control,
                    RecvFlags::CMSG_CLOEXEC,
                )
            })?;
            if got.bytes == secret.len() && bytes == secret {
                let file = control.drain().find_map(|message| match message {
                    RecvAncillaryMessage::ScmRights(mut files) => files.next(),
                    _ => None,
                });
                return file.ok_or_else(|| io::Error::other("no file descriptor is free (see ulimit -n)"));
            }
        }
    }
}

impl AsFd for Doorbell {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
