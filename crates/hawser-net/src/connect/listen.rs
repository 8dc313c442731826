//! The listening socket, and the connections that are not yet authenticated.
//!
//! Until it has sent a valid hello, a connection costs one descriptor and blocks nothing. Both their number and
//! their time are limited.

use std::collections::VecDeque;
use std::io::{self, Read};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream};
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use hawser_boot::PortRange;
use rustix::event::PollFlags;
use rustix::net::{AddressFamily, SocketFlags, SocketType, sockopt};

use super::Shared;
use super::handshake::{self, BLOCK_BYTES, Hello, Transcript};
use super::stream::{Carrier, HandshakeStream};
use crate::executor::{ready, sleep, timeout};

/// Beyond this the oldest is dropped. If that was a rank, it dials again.
const MAX_UNAUTHENTICATED: usize = 64;
const ACCEPTS_PER_TURN: usize = 16;
/// Every rank of a large job may dial at once. The kernel lowers this to its own limit.
const BACKLOG: i32 = 1 << 16;

/// A port from `ports`, unless it is on the loopback interface, where no firewall is in the way.
pub fn bind(loopback_only: bool, ports: &PortRange) -> io::Result<TcpListener> {
    if loopback_only {
        return listen_at((Ipv4Addr::LOCALHOST, 0).into());
    }
    // A host's ranks all start at once, so each begins at a port of its own.
    let (all, mut last_error) = (ports.0.clone(), io::ErrorKind::AddrInUse.into());
    for port in all.clone().cycle().skip(std::process::id() as usize % all.len()).take(all.len()) {
        let both_families = listen_at((Ipv6Addr::UNSPECIFIED, port).into());
        match both_families.or_else(|_| listen_at((Ipv4Addr::UNSPECIFIED, port).into())) {
            Ok(listener) => return Ok(listener),
            Err(error) if port == 0 => return Err(error),
            Err(error) => last_error = error,
        }
    }
    let (low, high) = all.into_inner();
    Err(io::Error::other(format!(
        "no port from {low} to {high} can be had ({last_error}); widen HAWSER_TCP_PORTS"
    )))
}

fn listen_at(address: SocketAddr) -> io::Result<TcpListener> {
    let family = if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let socket = rustix::net::socket_with(family, SocketType::STREAM, flags, None)?;
    if address.is_ipv6() {
        sockopt::set_ipv6_v6only(&socket, false)?;
    }
    // The last job's connections linger for a minute.
    sockopt::set_socket_reuseaddr(&socket, address.port() != 0)?;
    rustix::net::bind(&socket, &address)?;
    rustix::net::listen(&socket, BACKLOG)?;
    hawser_sys::fork::withhold_from_children(socket.as_fd())?;
    Ok(socket.into())
}

fn accept(listener: &TcpListener) -> io::Result<TcpStream> {
    let stream = TcpStream::from(hawser_sys::streams::avoid_standard_numbers(listener.accept()?.0.into())?);
    stream.set_nonblocking(true).and(Ok(stream))
}

struct Unauthenticated {
    stream: TcpStream,
    block: [u8; BLOCK_BYTES],
    filled: usize,
    arrived: Instant,
}

impl Unauthenticated {
    /// Reads what has come, and returns whether more is worth waiting for.
    fn listen(&mut self) -> bool {
        match self.stream.read(&mut self.block[self.filled..]) {
            Ok(0) => return false,
            Ok(bytes) => self.filled += bytes,
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            Err(_) => return false,
        }
        self.filled < BLOCK_BYTES && self.arrived.elapsed() < handshake::TIMEOUT
    }
}

/// Answers dials for as long as tasks run.
pub(super) async fn serve(listener: TcpListener, shared: Arc<Shared>) {
    let mut pending = VecDeque::<Unauthenticated>::new();
    loop {
        let streams = pending.iter().map(|incoming| incoming.stream.as_fd());
        let watched = Vec::from_iter(streams.chain([listener.as_fd()]));
        if pending.is_empty() {
            ready(&watched, PollFlags::IN).await;
        } else {
            timeout(Duration::from_secs(1), ready(&watched, PollFlags::IN)).await;
        }
        let mut pause = Duration::ZERO;
        for _ in 0..ACCEPTS_PER_TURN {
            match accept(&listener) {
                Ok(stream) => pending.push_back(Unauthenticated {
                    stream,
                    block: [0; BLOCK_BYTES],
                    filled: 0,
                    arrived: Instant::now(),
                }),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => break,
                // Out of descriptors, most likely. The listener stays readable, so do not spin on it.
                Err(_) => pause = Duration::from_millis(10),
            }
        }
        for mut incoming in std::mem::take(&mut pending) {
            if incoming.listen() {
                pending.push_back(incoming);
            } else if incoming.filled == BLOCK_BYTES {
                admit(incoming, &shared);
            }
        }
        pending.drain(..pending.len().saturating_sub(MAX_UNAUTHENTICATED));
        sleep(pause).await;
    }
}

fn admit(incoming: Unauthenticated, shared: &Arc<Shared>) {
    let mut transcript = Transcript::new(shared.processes.secret);
    if let Some(hello) = transcript.open::<Hello>(&incoming.block).filter(|hello| hello.to == shared.me.0) {
        let own = Arc::clone(shared);
        if let Ok(stream) = HandshakeStream::new(Carrier::Tcp(incoming.stream), transcript) {
            shared.executor.spawn(async move { _ = own.answer(stream, hello).await });
        }
    }
}
