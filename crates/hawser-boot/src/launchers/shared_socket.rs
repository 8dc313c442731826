//! A launcher's socket, shared by several threads.
//!
//! One waiting thread at a time reads a reply and queues it for whoever wants it. So a thread that waits in a fence
//! blocks no other.

use std::io;
use std::os::unix::net::UnixStream;
use std::sync::{Condvar, Mutex};

use rustix::net::{SendFlags, send};

pub(super) struct SharedSocket<Reply> {
    pub socket: UnixStream,
    read: fn(&UnixStream) -> io::Result<Reply>,
    sending: Mutex<()>,
    received: Mutex<Replies<Reply>>,
    has_changed: Condvar,
}

struct Replies<Reply> {
    replies: Vec<Reply>,
    being_filled: bool,
}

impl<Reply> SharedSocket<Reply> {
    pub fn new(socket: UnixStream, read: fn(&UnixStream) -> io::Result<Reply>) -> Self {
        let received = Mutex::new(Replies { replies: Vec::new(), being_filled: false });
        Self { socket, read, sending: Mutex::default(), received, has_changed: Condvar::new() }
    }

    pub fn send(&self, bytes: &[u8]) -> io::Result<()> {
        self.send_parts(&[bytes])
    }

    pub fn send_parts(&self, parts: &[&[u8]]) -> io::Result<()> {
        let _whole_message = self.sending.lock().unwrap();
        for mut bytes in parts.iter().copied() {
            while !bytes.is_empty() {
                // SIGPIPE belongs to the application.
                bytes =
                    &bytes[rustix::io::retry_on_intr(|| send(&self.socket, bytes, SendFlags::NOSIGNAL))?..];
            }
        }
        Ok(())
    }

    /// Waits for the first reply that is `wanted`.
    pub fn wait_for(&self, wanted: impl Fn(&Reply) -> bool) -> io::Result<Reply> {
        let mut received = self.received.lock().unwrap();
        loop {
            if let Some(at) = received.replies.iter().position(&wanted) {
                return Ok(received.replies.remove(at));
            }
            if received.being_filled {
                received = self.has_changed.wait(received).unwrap();
                continue;
            }
            received.being_filled = true;
            drop(received);
            let reply = (self.read)(&self.socket);
            received = self.received.lock().unwrap();
            received.being_filled = false;
            self.has_changed.notify_all();
            received.replies.push(reply?);
        }
    }
}
