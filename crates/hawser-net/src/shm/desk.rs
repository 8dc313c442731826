//! Where a node's ranks get their segment. Whichever comes first opens the desk, so that none waits for another.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use hmac_sha256::HMAC;

use super::Doorbell;

/// A desk's name and its passwords. Only the job's ranks can work them out.
#[derive(Clone, Copy)]
pub struct Venue {
    name: u64,
    asking: [u8; 32],
    answering: [u8; 32],
}

impl Venue {
    /// `label` tells apart the job's desks that might be on one machine.
    pub fn new(secret: &[u8], label: &str) -> Self {
        let derive = |purpose| HMAC::mac(format!("{purpose} {label}"), secret);
        let name = u64::from_ne_bytes(*derive("desk").first_chunk().expect("a digest has 32 bytes"));
        Self { name, asking: derive("asking"), answering: derive("answering") }
    }

    /// `None` if another rank has.
    pub fn open(self) -> io::Result<Option<Desk>> {
        match Doorbell::open(self.name) {
            Err(failure) if failure.kind() == io::ErrorKind::AddrInUse => Ok(None),
            socket => Ok(Some(Desk { venue: self, socket: socket?, file: None })),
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

pub struct Desk {
    venue: Venue,
    socket: Doorbell,
    pub(super) file: Option<OwnedFd>,
}

impl Desk {
    /// Hands the segment to a rank that has asked for it, if one has.
    pub fn serve(&self) -> io::Result<()> {
        match self.socket.hear(&self.venue.asking).zip(self.file.as_ref()) {
            Some((asker, file)) => self.socket.deliver(&asker, file.as_fd(), &self.venue.answering),
            None => Ok(()),
        }
    }
}

impl AsFd for Desk {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
