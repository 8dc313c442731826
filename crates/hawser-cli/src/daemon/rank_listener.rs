//! The Unix socket on which ranks join their daemon. A client is untrusted until it shows a ticket or descends from a
//! rank, and bad input costs only its own connection.

use std::collections::VecDeque;
use std::ffi::CString;
use std::io::{self, ErrorKind};
use std::os::fd::AsFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener};

use hawser_boot::MAX_VALUE_BYTES;
use hawser_boot::wire::{DAEMON_PREFIX, Request, Ticket};
use hawser_sys::process::{Peer, peer_of};
use hawser_sys::random::random_bytes;

use crate::framed::Framed;
use crate::poller::Poller;

const MAX_REQUEST_BYTES: usize = 2 * MAX_VALUE_BYTES;
/// How many silent clients may wait, beyond one for each rank. After that the oldest is dropped.
const SPARE_CLIENTS: usize = 64;

pub struct Client {
    pub pid: u32,
    pub socket: Framed,
}

pub struct RankListener {
    listener: UnixListener,
    name: String,
    secret: u128,
    silent: VecDeque<Client>,
}

impl RankListener {
    /// Also gives this process the socket's name.
    pub fn open() -> io::Result<RankListener> {
        loop {
            // A process's name holds 15 bytes.
            let name = format!("{DAEMON_PREFIX}{:07x}", u32::from_ne_bytes(random_bytes()?) >> 4);
            let listener = match UnixListener::bind_addr(&SocketAddr::from_abstract_name(&name)?) {
                Err(error) if error.kind() == ErrorKind::AddrInUse => continue,
                bound => bound?,
            };
            listener.set_nonblocking(true)?;
            rustix::thread::set_name(&CString::new(name.as_str())?)?;
            let secret = u128::from_ne_bytes(random_bytes()?);
            return Ok(RankListener { listener, name, secret, silent: VecDeque::new() });
        }
    }

    pub fn ticket(&self, rank: u32) -> Ticket {
        Ticket { socket: self.name.clone(), rank, secret: self.secret }
    }

    pub fn watch<'fd, Label: Copy>(&'fd self, poller: &mut Poller<'fd, Label>, label: Label) {
        poller.readable(self.listener.as_fd(), label);
        self.silent.iter().for_each(|client| client.socket.watch(poller, label));
    }

    /// The clients that have now made their first request.
    pub fn answer(&mut self, ranks: usize) -> Vec<(Client, Request)> {
        for (socket, _) in (0..SPARE_CLIENTS).map_while(|_| self.listener.accept().ok()) {
            if let Ok(Peer { pid: Some(pid), is_our_users: true }) = peer_of(&socket)
                && let Ok(socket) = Framed::new(socket.into(), None, MAX_REQUEST_BYTES)
            {
                self.silent.push_back(Client { pid, socket });
            }
        }
        let mut spoken = Vec::new();
        for mut client in std::mem::take(&mut self.silent) {
            client.socket.fill();
            match client.socket.take() {
                Ok(Some(request)) => spoken.push((client, request)),
                Ok(None) if client.socket.is_open() => self.silent.push_back(client),
                Ok(None) | Err(_) => {}
            }
        }
        self.silent.drain(..self.silent.len().saturating_sub(ranks + SPARE_CLIENTS));
        spoken
    }
}
