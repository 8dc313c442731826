//! Messages over a socket or a pair of pipes, in the frames of [`hawser_boot::wire`]. Only `receive` blocks.

use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Instant;

use hawser_boot::wire::{self, HEADER_BYTES};
use rustix::buffer::spare_capacity;
use rustix::io::{Errno, ioctl_fionbio, read, write};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::poller::{Poller, is_due};

const READ_BYTES: usize = 32 << 10;

pub struct Framed {
    input: OwnedFd,
    /// Absent when `input` is a socket that goes both ways.
    output: Option<OwnedFd>,
    decoder: Decoder,
    unsent: VecDeque<u8>,
    max_frame_bytes: usize,
    open: bool,
    /// A socket reports its error once, to a read or to a write.
    error: Option<Errno>,
    has_failed_to_write: bool,
}

impl Framed {
    pub fn new(input: OwnedFd, output: Option<OwnedFd>, max_frame_bytes: usize) -> io::Result<Framed> {
        for fd in output.iter().chain([&input]) {
            ioctl_fionbio(fd, true)?;
        }
        let (decoder, unsent) = Default::default();
        Ok(Framed {
            input,
            output,
            decoder,
            unsent,
            max_frame_bytes,
            open: true,
            error: None,
            has_failed_to_write: false,
        })
    }

    pub fn set_limit(&mut self, max_frame_bytes: usize) {
        self.max_frame_bytes = max_frame_bytes;
    }

    fn output(&self) -> BorrowedFd<'_> {
        self.output.as_ref().unwrap_or(&self.input).as_fd()
    }

    /// False once the other end has closed. Messages that came before that can still be taken.
    pub fn is_open(&self) -> bool {
        self.open
    }

    /// Of the kind `UnexpectedEof` if the other end closed in good order.
    pub fn why_closed(&self) -> io::Error {
        self.error.map_or_else(|| io::Error::new(io::ErrorKind::UnexpectedEof, "closed"), io::Error::from)
    }

    pub fn watch<'fd, Label: Copy>(&'fd self, poller: &mut Poller<'fd, Label>, label: Label) {
        if self.open {
            poller.readable(self.input.as_fd(), label);
            if !self.unsent.is_empty() {
                poller.writable(self.output(), label);
            }
        }
    }

    /// Queues `message` for the next [`Framed::flush`].
    pub fn send(&mut self, message: &impl Serialize) {
        self.unsent.extend(wire::frame(message));
    }

    pub fn flush(&mut self) {
        while !self.unsent.is_empty() {
            match write(self.output(), self.unsent.as_slices().0) {
                Ok(written) => drop(self.unsent.drain(..written)),
                Err(Errno::AGAIN) => return,
                // The other end is gone, which reading will report once its last messages are in.
                Err(error) => {
                    self.error.get_or_insert(error);
                    self.has_failed_to_write = true;
                    self.unsent.clear();
                }
            }
        }
    }

    /// Tells the other end of a socket that nothing more will come.
    pub fn hang_up(&mut self) {
        self.flush();
        _ = rustix::net::shutdown(self.output(), rustix::net::Shutdown::Write);
    }

    /// Whether the peer's kernel has acknowledged all that was written. This still works after a reset.
    pub fn is_acknowledged(&self) -> bool {
        !self.has_failed_to_write
            && self.unsent.is_empty()
            && hawser_sys::tcp::unacknowledged_bytes(self.output()).is_ok_and(|bytes| bytes == 0)
    }

    pub fn unsent_bytes(&self) -> usize {
        self.unsent.len()
    }

    /// Reads once, and says whether anything came.
    pub fn fill(&mut self) -> bool {
        let received = self.decoder.compact();
        received.reserve(READ_BYTES);
        match read(&self.input, spare_capacity(received)) {
            Ok(1..) => return true,
            Err(Errno::AGAIN) => {}
            Ok(0) => self.open = false,
            Err(error) => (self.open, self.error) = (false, Some(error)),
        }
        false
    }

    /// Discards input up to and including `marker`, if that has arrived.
    pub fn skip_past(&mut self, marker: &[u8]) -> bool {
        let unread = self.decoder.unread();
        let found = unread.windows(marker.len()).position(|window| window == marker);
        self.decoder.consumed +=
            found.map_or(unread.len().saturating_sub(marker.len()), |at| at + marker.len());
        found.is_some()
    }

    /// The next message, if all of it has been read.
    pub fn take<Message: DeserializeOwned>(&mut self) -> io::Result<Option<Message>> {
        self.decoder.take(self.max_frame_bytes)
    }

    /// Waits for the next message. `None` if the other end closes, or `deadline` passes.
    pub fn receive<Message: DeserializeOwned>(
        &mut self,
        deadline: Option<Instant>,
    ) -> io::Result<Option<Message>> {
        loop {
            self.flush();
            let message = self.take()?;
            if message.is_some() || !self.open || is_due(deadline) {
                return Ok(message);
            }
            let mut poller = Poller::new();
            self.watch(&mut poller, ());
            poller.until(deadline);
            poller.wait()?;
            self.fill();
        }
    }
}

/// Received bytes that have not been decoded yet.
#[derive(Default)]
pub struct Decoder {
    received: Vec<u8>,
    /// How much of `received` has been handed out.
    consumed: usize,
}

impl Decoder {
    fn unread(&self) -> &[u8] {
        &self.received[self.consumed..]
    }

    fn compact(&mut self) -> &mut Vec<u8> {
        self.received.drain(..std::mem::take(&mut self.consumed));
        &mut self.received
    }

    pub fn extend(&mut self, bytes: &[u8]) {
        self.compact().extend(bytes);
    }

    pub fn take<Message: DeserializeOwned>(&mut self, max_bytes: usize) -> io::Result<Option<Message>> {
        let Some((header, rest)) = self.received[self.consumed..].split_first_chunk() else {
            return Ok(None);
        };
        let length = wire::body_length(*header);
        if length > max_bytes {
            return Err(io::Error::other(format!("a message of {length} bytes is over the limit")));
        }
        let Some(body) = rest.get(..length) else { return Ok(None) };
        self.consumed += HEADER_BYTES + length;
        wire::decode(body).map(Some)
    }
}
