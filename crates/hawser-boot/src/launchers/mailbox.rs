//! A launcher's socket, which several threads share.
//!
//! Whichever waiter finds nobody reading reads one reply for all of them, so a thread that sits in a fence holds
//! up no other.

use std::io;
use std::os::unix::net::UnixStream;
use std::sync::{Condvar, Mutex};

use rustix::net::{SendFlags, send};

pub(super) struct Mailbox<Reply> {
    pub socket: UnixStream,
    read: fn(&UnixStream) -> io::Result<Reply>,
    sending: Mutex<()>,
    inbox: Mutex<Inbox<Reply>>,
    inbox_changed: Condvar,
}

struct Inbox<Reply> {
    replies: Vec<Reply>,
    being_filled: bool,
}

impl<Reply> Mailbox<Reply> {
    pub fn new(socket: UnixStream, read: fn(&UnixStream) -> io::Result<Reply>) -> Self {
        let inbox = Mutex::new(Inbox { replies: Vec::new(), being_filled: false });
        Self { socket, read, sending: Mutex::default(), inbox, inbox_changed: Condvar::new() }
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
        let mut inbox = self.inbox.lock().unwrap();
        loop {
            if let Some(at) = inbox.replies.iter().position(&wanted) {
                return Ok(inbox.replies.remove(at));
            }
            if inbox.being_filled {
                inbox = self.inbox_changed.wait(inbox).unwrap();
                continue;
            }
            inbox.being_filled = true;
            drop(inbox);
            let reply = (self.read)(&self.socket);
            inbox = self.inbox.lock().unwrap();
            inbox.being_filled = false;
            self.inbox_changed.notify_all();
            inbox.replies.push(reply?);
        }
    }
}
