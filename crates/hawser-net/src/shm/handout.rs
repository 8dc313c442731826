//! Handing a host's segment to its ranks. Whichever comes first makes it and serves it, so that none waits for another.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use hmac_sha256::HMAC;

use super::Doorbell;

/// The name of a segment's server, and its passwords. Only the job's ranks can work them out.
#[derive(Clone, Copy)]
pub struct SegmentKey {
    name: u64,
    asking: [u8; 32],
    answering: [u8; 32],
}

impl SegmentKey {
    /// `label` tells apart the job's segments that might be on one machine.
    pub fn new(secret: &[u8], label: &str) -> Self {
        let derive = |purpose| HMAC::mac(format!("{purpose} {label}"), secret);
        let name = u64::from_ne_bytes(*derive("name").first_chunk().expect("a digest has 32 bytes"));
        Self { name, asking: derive("asking"), answering: derive("answering") }
    }

    /// Becomes the server, unless another rank has.
    pub fn open(self) -> io::Result<Option<SegmentServer>> {
        match Doorbell::open(self.name) {
            Err(failure) if failure.kind() == io::ErrorKind::AddrInUse => Ok(None),
            socket => Ok(Some(SegmentServer { key: self, socket: socket?, file: None })),
        }
    }

    pub fn is_open(self) -> bool {
        Doorbell::exists(Doorbell::name_of(self.name).as_bytes())
    }

    pub(super) fn ask(self, from: &Doorbell) -> io::Result<OwnedFd> {
        from.say(Doorbell::name_of(self.name).as_bytes(), &self.asking)?;
        from.await_delivery(&self.answering)
    }
}

pub struct SegmentServer {
    key: SegmentKey,
    socket: Doorbell,
    pub(super) file: Option<OwnedFd>,
}

impl SegmentServer {
    /// Hands the segment to a rank that has asked for it, if one has.
    pub fn serve(&self) -> io::Result<()> {
        match self.socket.hear(&self.key.asking).zip(self.file.as_ref()) {
            Some((asker, file)) => self.socket.deliver(&asker, file.as_fd(), &self.key.answering),
            None => Ok(()),
        }
    }
}

impl AsFd for SegmentServer {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
