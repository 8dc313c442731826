//! The TCP listener of `mpirun` or of a remote daemon. It lasts as long as its process.
//! A stranger costs one descriptor, among a limited number.

use std::collections::VecDeque;
use std::io::{self, ErrorKind};
use std::net::{IpAddr, TcpListener};
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use hawser_boot::PortRange;
use hawser_net::wire_up::{self, Secret};
use hawser_sys::interfaces::live_interfaces;
use serde::{Deserialize, Serialize};

use super::handshake::{Handshake, Introduced, Welcome};
use crate::poller::Poller;

/// Beyond this the oldest is dropped. If that was one of ours, it dials again.
const MAX_CALLERS: usize = 256;
/// Without a descriptor to spare the listener stays readable, and must not be spun on.
const REST: Duration = Duration::from_millis(100);

/// Where a gate is.
#[derive(Clone, Serialize, Deserialize)]
pub struct Whereabouts {
    pub ips: Vec<IpAddr>,
    pub port: u16,
}

pub struct Gate {
    listener: TcpListener,
    pub whereabouts: Whereabouts,
    pub secret: Secret,
    welcome: Welcome,
    callers: VecDeque<Handshake>,
    rests_until: Instant,
}

impl Gate {
    pub fn open(secret: Secret, welcome: Welcome, ports: &PortRange) -> io::Result<Gate> {
        let listener = wire_up::bind(false, ports)?;
        let bound = listener.local_addr()?;
        let ips = wire_up::to_publish(&live_interfaces()?, bound.is_ipv6());
        let whereabouts = Whereabouts { ips, port: bound.port() };
        Ok(Gate {
            listener,
            whereabouts,
            secret,
            welcome,
            callers: VecDeque::new(),
            rests_until: Instant::now(),
        })
    }

    pub fn watch<'fd, Label: Copy>(&'fd self, poller: &mut Poller<'fd, Label>, label: Label) {
        if Instant::now() < self.rests_until {
            poller.until(Some(self.rests_until));
        } else {
            poller.readable(self.listener.as_fd(), label);
        }
        self.callers.iter().for_each(|caller| caller.watch(poller, label));
    }

    /// The callers that have now proved to belong to the job.
    pub fn answer(&mut self) -> Vec<Introduced> {
        // Few enough that a caller has several turns to speak before it is the oldest.
        for _ in 0..MAX_CALLERS / 16 {
            match self.listener.accept() {
                Ok((socket, _)) => self.callers.extend(Handshake::answer(socket, self.secret, self.welcome)),
                Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                Err(_) => {
                    self.callers.pop_front();
                    self.rests_until = Instant::now() + REST;
                    break;
                }
            }
        }
        let mut introduced = Vec::new();
        for mut caller in std::mem::take(&mut self.callers) {
            match caller.advance() {
                Ok(true) => introduced.push(caller.finish()),
                Ok(false) => self.callers.push_back(caller),
                Err(_) => {}
            }
        }
        self.callers.drain(..self.callers.len().saturating_sub(MAX_CALLERS));
        introduced
    }
}
