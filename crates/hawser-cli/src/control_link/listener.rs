//! The TCP listener of `mpirun` or of a remote daemon. It lasts as long as its process.
//!
//! The number of unfinished handshakes is bounded, so strangers cannot use up its descriptors.

use std::collections::VecDeque;
use std::io::{self, ErrorKind};
use std::net::{IpAddr, TcpListener};
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use hawser_boot::PortRange;
use hawser_net::wire_up::{self, Secret};
use hawser_sys::interfaces::live_interfaces;
use serde::{Deserialize, Serialize};

use super::handshake::{Connection, ExpectedPeer, Handshake};
use crate::poller::Poller;

/// Beyond this the oldest is dropped. If that was one of ours, it dials again.
const MAX_HANDSHAKES: usize = 256;
/// Out of descriptors, `accept` fails while the socket stays readable. Back off for this long.
const ACCEPT_BACKOFF: Duration = Duration::from_millis(100);

/// The addresses and the port of a listener.
#[derive(Clone, Serialize, Deserialize)]
pub struct ListenAddress {
    pub ips: Vec<IpAddr>,
    pub port: u16,
}

pub struct ControlListener {
    listener: TcpListener,
    pub address: ListenAddress,
    pub secret: Secret,
    expected: ExpectedPeer,
    handshakes: VecDeque<Handshake>,
    paused_until: Instant,
}

impl ControlListener {
    pub fn open(secret: Secret, expected: ExpectedPeer, ports: &PortRange) -> io::Result<ControlListener> {
        let listener = wire_up::bind(false, ports)?;
        let bound = listener.local_addr()?;
        let ips = wire_up::to_publish(&live_interfaces()?, bound.is_ipv6());
        let address = ListenAddress { ips, port: bound.port() };
        Ok(ControlListener {
            listener,
            address,
            secret,
            expected,
            handshakes: VecDeque::new(),
            paused_until: Instant::now(),
        })
    }

    pub fn watch<'fd, Label: Copy>(&'fd self, poller: &mut Poller<'fd, Label>, label: Label) {
        if Instant::now() < self.paused_until {
            poller.until(Some(self.paused_until));
        } else {
            poller.readable(self.listener.as_fd(), label);
        }
        self.handshakes.iter().for_each(|handshake| handshake.watch(poller, label));
    }

    /// Accepts and advances handshakes, and returns the connections that are now authenticated.
    pub fn answer(&mut self) -> Vec<Connection> {
        // Accept only a few at a time, so that a real peer can finish its handshake before it is evicted.
        for _ in 0..MAX_HANDSHAKES / 16 {
            match self.listener.accept() {
                Ok((socket, _)) => {
                    self.handshakes.extend(Handshake::answer(socket, self.secret, self.expected))
                }
                Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                Err(_) => {
                    self.handshakes.pop_front();
                    self.paused_until = Instant::now() + ACCEPT_BACKOFF;
                    break;
                }
            }
        }
        let mut connection = Vec::new();
        for mut handshake in std::mem::take(&mut self.handshakes) {
            match handshake.advance() {
                Ok(true) => connection.push(handshake.finish()),
                Ok(false) => self.handshakes.push_back(handshake),
                Err(_) => {}
            }
        }
        self.handshakes.drain(..self.handshakes.len().saturating_sub(MAX_HANDSHAKES));
        connection
    }
}
