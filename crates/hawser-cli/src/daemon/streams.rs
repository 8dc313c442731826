//! The daemon's ends of a rank's standard streams.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::buffer::spare_capacity;
use rustix::fs::{Mode, OFlags};
use rustix::io::{Errno, ioctl_fionbio, read, write};
use rustix::pty::{OpenptFlags, openpt, ptsname, unlockpt};
use rustix::termios::{OptionalActions, tcgetattr, tcsetattr};

use crate::control::{OUTPUT_WINDOW_BYTES, Source, Stream, Up};
use crate::framed::Framed;

/// A rank's output. Reading pauses while `mpirun` is behind, which in the end blocks the rank.
pub struct Outlet {
    source: Source,
    fd: Option<OwnedFd>,
    unprinted_bytes: usize,
}

impl Outlet {
    /// Also returns the end for the rank.
    pub fn open(source: Source) -> io::Result<(Outlet, OwnedFd)> {
        // C buffers a pipe in blocks, which delays lines and loses them in a crash. A terminal gets each
        // line at once. Hosts have only so many.
        let (ours, theirs) = match source.stream {
            Stream::Stdout => terminal().or_else(|_| pipe())?,
            Stream::Stderr => pipe()?,
        };
        ioctl_fionbio(&ours, true)?;
        Ok((Outlet { source, fd: Some(ours), unprinted_bytes: 0 }, theirs))
    }

    pub fn is_closed(&self) -> bool {
        self.fd.is_none()
    }

    /// The descriptor, while more output is wanted.
    pub fn wanted(&self) -> Option<BorrowedFd<'_>> {
        self.fd.as_ref().filter(|_| self.unprinted_bytes < OUTPUT_WINDOW_BYTES).map(AsFd::as_fd)
    }

    pub fn printed(&mut self, bytes: usize) {
        self.unprinted_bytes -= bytes;
    }

    /// Sends on what is there. With `writers_gone`, an empty stream has ended, whoever else holds it open.
    pub fn forward(&mut self, link: &mut Framed, writers_gone: bool) {
        while let Some(fd) = self.wanted() {
            let mut bytes = Vec::with_capacity(OUTPUT_WINDOW_BYTES / 2);
            match read(fd, spare_capacity(&mut bytes)) {
                Ok(1..) => self.unprinted_bytes += bytes.len(),
                Err(Errno::AGAIN) if !writers_gone => return,
                // A terminal ends with an error.
                Ok(0) | Err(_) => self.fd = None,
            }
            link.send(&Up::Output { source: self.source, bytes });
        }
    }
}

fn pipe() -> io::Result<(OwnedFd, OwnedFd)> {
    io::pipe().map(|(reader, writer)| (reader.into(), writer.into()))
}

/// A pseudo-terminal that passes every byte unchanged.
fn terminal() -> io::Result<(OwnedFd, OwnedFd)> {
    let ours = openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC)?;
    unlockpt(&ours)?;
    let flags = OFlags::WRONLY | OFlags::NOCTTY | OFlags::CLOEXEC;
    let theirs = rustix::fs::open(ptsname(&ours, Vec::new())?, flags, Mode::empty())?;
    let mut modes = tcgetattr(&theirs)?;
    modes.make_raw();
    tcsetattr(&theirs, OptionalActions::Now, &modes)?;
    Ok((ours, theirs))
}

/// Rank 0's input. `mpirun` sends one piece at a time.
#[derive(Default)]
pub struct Inlet {
    fd: Option<OwnedFd>,
    unwritten: Vec<u8>,
}

impl Inlet {
    /// Returns the end for the rank.
    pub fn open(&mut self) -> io::Result<OwnedFd> {
        let (theirs, ours) = pipe()?;
        ioctl_fionbio(&ours, true)?;
        self.fd = Some(ours);
        Ok(theirs)
    }

    pub fn accept(&mut self, piece: Vec<u8>) {
        if piece.is_empty() {
            self.fd = None;
        }
        self.unwritten = piece;
    }

    /// The descriptor, while there is something to write to it.
    pub fn pending(&self) -> Option<BorrowedFd<'_>> {
        self.fd.as_ref().filter(|_| !self.unwritten.is_empty()).map(AsFd::as_fd)
    }

    pub fn forward(&mut self, link: &mut Framed) {
        let Some(fd) = self.pending() else { return };
        match write(fd, &self.unwritten) {
            Ok(written) => drop(self.unwritten.drain(..written)),
            Err(Errno::AGAIN) => {}
            // The rank has closed its input, so we ask for no more.
            Err(_) => self.fd = None,
        }
        if self.unwritten.is_empty() {
            link.send(&Up::InputTaken);
        }
    }
}
