//! A port of `MPI_Open_port`: a listener at which two jobs meet, to exchange their business cards.
//!
//! Its name holds its addresses and a secret, so only a process that has been given the name can connect.

use std::io;
use std::net::{IpAddr, SocketAddr, TcpListener, TcpStream};
use std::time::{Duration, Instant};

use hawser_boot::Settings;
use hawser_sys::interfaces::live_interfaces;
use hmac_sha256::Hash;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::handshake::{self, Transcript};
use super::{address, listen};

/// MPICH's `MPI_MAX_PORT_NAME`, the shortest, less the terminator.
const MAX_NAME_BYTES: usize = 255;
const PREFIX: &str = "hawser";
const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);

pub struct MpiPort {
    listener: TcpListener,
    token: u128,
    name: String,
}

fn transcript(token: u128) -> Transcript {
    Transcript::new(Hash::hash(&token.to_le_bytes()))
}

impl MpiPort {
    pub fn open(loopback_only: bool) -> io::Result<Self> {
        let ports = Settings::from_env().map_err(io::Error::other)?.tcp_ports;
        let (listener, token) = (listen::bind(loopback_only, &ports)?, handshake::nonce()?);
        let bound = listener.local_addr()?;
        let mut name = format!("{PREFIX},{token:032x},{}", bound.port());
        let interfaces = if loopback_only { Vec::new() } else { live_interfaces()? };
        for part in address::to_publish(&interfaces, bound.is_ipv6()).iter().map(|ip| format!(",{ip}")) {
            if name.len() + part.len() <= MAX_NAME_BYTES {
                name += &part;
            }
        }
        Ok(Self { listener, token, name })
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    /// Waits for a client that knows the name, for as long as `still_wanted` succeeds.
    pub fn accept(&self, mut still_wanted: impl FnMut() -> io::Result<()>) -> io::Result<TcpStream> {
        let pause = Timespec { tv_sec: 0, tv_nsec: 20_000_000 };
        loop {
            // An interruption is one more turn of the loop.
            _ = poll(&mut [PollFd::new(&self.listener, PollFlags::IN)], Some(&pause));
            match self.listener.accept() {
                Ok((stream, _)) if self.admits(&stream).is_ok() => return Ok(stream),
                Ok(_) => {}
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => still_wanted()?,
                Err(error) => return Err(error),
            }
        }
    }

    /// Fails for a client that does not know the secret, or that has given up.
    fn admits(&self, stream: &TcpStream) -> io::Result<()> {
        let mut transcript = transcript(self.token);
        handshake::prepare(stream)?;
        transcript.receive::<u128>(stream)?;
        transcript.send(stream, &handshake::nonce()?)?;
        transcript.receive::<()>(stream)?;
        stream.set_read_timeout(None)
    }

    /// Waits until the port called `name` answers, or `limit` has passed.
    pub fn connect(name: &str, limit: Option<Duration>) -> io::Result<TcpStream> {
        let (token, port, ips) =
            parse(name).ok_or_else(|| io::Error::other("it is not the name of a port"))?;
        let start = Instant::now();
        let call = |&ip: &IpAddr| {
            let stream = TcpStream::connect_timeout(&SocketAddr::new(ip, port), CONNECT_TIMEOUT)?;
            let mut transcript = transcript(token);
            handshake::prepare(&stream)?;
            transcript.send(&stream, &handshake::nonce()?)?;
            handshake::await_peer(&stream, || limit.is_some_and(|limit| start.elapsed() >= limit))?;
            transcript.receive::<u128>(&stream)?;
            transcript.send(&stream, &())?;
            stream.set_read_timeout(None).and(Ok(stream))
        };
        let ips = address::to_dial(&live_interfaces()?, &ips);
        ips[1..].iter().fold(call(&ips[0]), |outcome, ip| outcome.or_else(|first| call(ip).or(Err(first))))
    }
}

fn parse(name: &str) -> Option<(u128, u16, Vec<IpAddr>)> {
    let mut parts = name.trim().strip_prefix(PREFIX)?.strip_prefix(',')?.split(',');
    let (token, port) = (u128::from_str_radix(parts.next()?, 16).ok()?, parts.next()?.parse().ok()?);
    Some((token, port, parts.map(|ip| ip.parse().ok()).collect::<Option<_>>()?))
}
