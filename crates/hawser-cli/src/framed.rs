//! Messages over a socket or a pair of pipes, in the frames of [`hawser_boot::wire`]. Only `receive` blocks.
//!
//! Between hosts, the frames have checksums.

use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use hawser_boot::wire::{self, HEADER_BYTES};
use hawser_proto::checksum::{crc, damaged, is_damage};
use rustix::buffer::spare_capacity;
use rustix::io::{Errno, ioctl_fionbio, read, write};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::poller::{Poller, is_due};

const READ_BYTES: usize = 32 << 10;
const SUMS_BYTES: usize = 2 * size_of::<u32>();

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

    /// From the next message on, in both directions. The other end must start at the same point.
    pub fn start_checksums(&mut self) {
        self.decoder.has_checksums = true;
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
        self.unsent.extend(if self.decoder.has_checksums {
            wire::summed_frame(message)
        } else {
            wire::frame(message)
        });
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
        let message = self.decoder.take(self.max_frame_bytes);
        if message.as_ref().is_err_and(is_damage) {
            // Closing then resets a connection. An orderly end would be taken for our death.
            _ = rustix::net::sockopt::set_socket_linger(&self.input, Some(Duration::ZERO));
        }
        message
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
    has_checksums: bool,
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
        let sums_bytes = if self.has_checksums { SUMS_BYTES } else { 0 };
        let Some((sums, frame)) = self.received[self.consumed..].split_at_checked(sums_bytes) else {
            return Ok(None);
        };
        let Some((header, rest)) = frame.split_first_chunk::<HEADER_BYTES>() else { return Ok(None) };
        let mut sums = sums.chunks(size_of::<u32>());
        let mut check = |part: &[u8]| {
            sums.next().is_none_or(|sum| sum == crc(part).to_le_bytes()).then_some(()).ok_or_else(damaged)
        };
        check(header)?;
        let length = wire::body_length(*header);
        if length > max_bytes {
            return Err(io::Error::other(format!("a message of {length} bytes is over the limit")));
        }
        let Some(body) = rest.get(..length) else { return Ok(None) };
        check(body)?;
        self.consumed += sums_bytes + HEADER_BYTES + length;
        wire::decode(body).map(Some)
    }
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Write};
    use std::os::unix::net::UnixStream;

    use super::*;

    #[test]
    fn a_change_to_any_byte_is_found_with_no_further_input() {
        let pair = || {
            let (ours, theirs) = UnixStream::pair().unwrap();
            let mut wire = Framed::new(ours.into(), None, usize::MAX).unwrap();
            wire.start_checksums();
            (wire, theirs)
        };
        let ((mut sender, mut tap), mut sent) = (pair(), Vec::new());
        sender.send(&"a rank's output");
        sender.hang_up();
        tap.read_to_end(&mut sent).unwrap();
        let take = |bytes: &[u8]| {
            let (mut receiver, mut feed) = pair();
            feed.write_all(bytes).unwrap();
            receiver.fill();
            receiver.take::<String>()
        };
        assert_eq!(take(&sent).unwrap().unwrap(), "a rank's output");
        for at in 0..sent.len() {
            let mut changed = sent.clone();
            changed[at] ^= 0x20;
            assert!(take(&changed).is_err_and(|error| is_damage(&error)), "byte {at}");
        }
    }
}
