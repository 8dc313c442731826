//! The daemon's ends of a rank's standard streams.

use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::buffer::spare_capacity;
use rustix::fs::{Mode, OFlags};
use rustix::io::{Errno, ioctl_fionbio, read, write};
use rustix::pty::{OpenptFlags, openpt, ptsname, unlockpt};
use rustix::termios::{OptionalActions, tcgetattr, tcsetattr};

use super::outbox::Outbox;
use crate::control::{OUTPUT_WINDOW_BYTES, OutputSource, OutputStream};
use crate::control_link::ControlLink;
use crate::report::Update;

const PIECE_BYTES: usize = OUTPUT_WINDOW_BYTES / 2;
const READS_AT_A_TIME: usize = 32;
/// During an outage a node buffers this much of its ranks' standard output, and as much of their standard error.
const OUTAGE_BYTES: usize = 64 << 20;

/// A rank's output. Reading pauses while `mpirun` is behind, which in the end blocks the rank.
pub struct OutputPipe {
    source: OutputSource,
    fd: Option<OwnedFd>,
    unprinted_bytes: usize,
    /// What has been read beyond the window. This is `None` once the stream's end has been sent.
    held: Option<VecDeque<u8>>,
    outage_bytes: usize,
    is_mid_line: bool,
}

impl OutputPipe {
    /// Also returns the end for the rank.
    pub fn open(source: OutputSource, ranks_here: usize) -> io::Result<(OutputPipe, OwnedFd)> {
        // C buffers a pipe in blocks, which delays lines and loses them in a crash. A terminal gets each
        // line at once. A host has a limited number of terminals, so a pipe is the fallback.
        let (ours, theirs) = match source.stream {
            OutputStream::Stdout => terminal().or_else(|_| pipe())?,
            OutputStream::Stderr => pipe()?,
        };
        ioctl_fionbio(&ours, true)?;
        let (held, outage_bytes) = (Some(VecDeque::new()), OUTAGE_BYTES / ranks_here);
        Ok((
            OutputPipe { source, fd: Some(ours), unprinted_bytes: 0, held, outage_bytes, is_mid_line: false },
            theirs,
        ))
    }

    pub fn is_closed(&self) -> bool {
        self.held.is_none()
    }

    /// Whether some process may still hold the other end.
    pub fn has_writers(&self) -> bool {
        self.fd.is_some()
    }

    /// The descriptor to poll, unless flow control has paused reading.
    pub fn wanted(&self, link: &ControlLink) -> Option<BorrowedFd<'_>> {
        let has_room = self.unprinted_bytes < OUTPUT_WINDOW_BYTES
            || link.is_probing() && self.held.as_ref()?.len() < self.outage_bytes;
        self.fd.as_ref().filter(|_| has_room).map(AsFd::as_fd)
    }

    pub fn printed(&mut self, bytes: usize, outbox: &mut Outbox) {
        self.unprinted_bytes -= bytes;
        self.send_held(outbox);
    }

    /// Sends on what is there. With `writers_gone`, an empty stream has ended, whoever else holds it open.
    pub fn forward(&mut self, link: &ControlLink, outbox: &mut Outbox, writers_gone: bool) {
        // A rank that writes as fast as we read must not keep us from the link.
        for _ in 0..if writers_gone { usize::MAX } else { READS_AT_A_TIME } {
            let Some(fd) = self.wanted(link) else { return };
            let mut bytes = Vec::with_capacity(PIECE_BYTES);
            match read(fd, spare_capacity(&mut bytes)) {
                Ok(1..) => self.held.get_or_insert_default().extend(bytes),
                Err(Errno::AGAIN) if !writers_gone => return,
                // A terminal ends with an error.
                Ok(0) | Err(_) => self.fd = None,
            }
            self.send_held(outbox);
        }
    }

    /// Afterwards nothing is held, or the window is full.
    fn send_held(&mut self, outbox: &mut Outbox) {
        let Some(held) = &mut self.held else { return };
        while !held.is_empty() && self.unprinted_bytes < OUTPUT_WINDOW_BYTES {
            let front = held.as_slices().0;
            let bytes = front[..front.len().min(PIECE_BYTES)].to_vec();
            held.drain(..bytes.len());
            self.unprinted_bytes += bytes.len();
            self.is_mid_line = !bytes.ends_with(b"\n");
            outbox.send(Update::Output { source: self.source, bytes });
        }
        if held.is_empty() {
            held.shrink_to(PIECE_BYTES);
            if self.fd.is_none() {
                self.held = None;
                // Other output waits for the end of a stream only if that ends a line.
                let end = Update::Output { source: self.source, bytes: Vec::new() };
                if self.is_mid_line { outbox.send(end) } else { outbox.hold(end) }
            }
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

/// The input of the node's ranks that get any. `mpirun` sends the next piece once all have taken this one.
#[derive(Default)]
pub struct InputPipes {
    piece: Vec<u8>,
    /// Each rank's pipe, with how many bytes of the current piece it has taken.
    pipes: Vec<(OwnedFd, usize)>,
    pipe_numbers: Vec<u64>,
}

impl InputPipes {
    /// Returns the end for the rank.
    pub fn open(&mut self) -> io::Result<OwnedFd> {
        let (theirs, ours) = pipe()?;
        ioctl_fionbio(&ours, true)?;
        self.pipe_numbers.push(rustix::fs::fstat(&ours)?.st_ino);
        self.pipes.push((ours, 0));
        Ok(theirs)
    }

    /// The inode of each pipe that was ever opened.
    pub fn pipe_numbers(&self) -> &[u64] {
        &self.pipe_numbers
    }

    pub fn accept(&mut self, piece: Vec<u8>) {
        self.pipes.retain(|_| !piece.is_empty());
        self.pipes.iter_mut().for_each(|(_, taken)| *taken = 0);
        self.piece = piece;
    }

    /// The descriptors that there is something to write to.
    pub fn pending(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.pipes.iter().filter(|(_, taken)| *taken < self.piece.len()).map(|(fd, _)| fd.as_fd())
    }

    pub fn forward(&mut self, outbox: &mut Outbox) {
        // An error means that the rank has closed its input.
        self.pipes.retain_mut(|(fd, taken)| {
            write(fd, &self.piece[*taken..]).map_or_else(
                |error| error == Errno::AGAIN,
                |written| {
                    *taken += written;
                    true
                },
            )
        });
        if self.pending().next().is_none() {
            outbox.send(Update::InputTaken { wants_more: !self.pipes.is_empty() });
        }
    }
}
