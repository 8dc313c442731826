//! The dialling end of the handshake, and what its attempts learn about the peer's host.
//!
//! An RDMA route's handshake runs over TCP, to whichever of the peer's addresses answers first, or else over
//! datagrams. No route counts as
//! working until a full-sized packet has crossed it each way, since a switch with too small an MTU lets a bare
//! handshake through.

use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, TcpStream};
use std::os::fd::AsFd;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use hawser_proto::Peer;
use hawser_sys::tcp;
use rustix::event::PollFlags;
use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketFlags, SocketType};

use super::Shared;
use super::address::{self, Address};
use super::handshake::{self, Hello, Refusal, Reply, Secret, Service, Transcript};
use super::happy_eyeballs::Stopwatch;
use super::inventory::Inventory;
use super::set_up::Doubt;
use super::stream::{Carrier, HandshakeStream};
use crate::executor::{no_answer, ready, timeout};
use crate::lane::Lane;
use crate::verbs::QueuePairInfo;

/// Allows for one lost SYN.
pub(super) const CONNECT_TIMEOUT: Duration = Duration::from_millis(1500);
/// How long one address may take before the next is tried beside it.
const STAGGER: Duration = Duration::from_millis(25);
/// Padding that is this far behind the hello has been lost more than once.
const PADDING_IS_LATE: Duration = Duration::from_millis(500);
const PADDING_TIMEOUT: Duration = Duration::from_secs(3);
/// A listener that many ranks dial at once drops those whose hellos are late.
const MAX_HANG_UPS: usize = 8;
/// What every IP network must carry.
const SMALL_SEGMENT_BYTES: u16 = 536;

/// How much a route must prove.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Effort {
    /// Nothing is known to be wrong.
    First,
    Recovery,
    /// A working path is to be given up for it.
    Failback,
    /// That it loses no packets.
    Trial,
}

/// What the attempts of one dial share.
pub(super) struct Client {
    pub shared: Arc<Shared>,
    pub peer: Peer,
    /// The peer's rank in its own job, and that job's secret.
    rank: u32,
    pub secret: Secret,
    pub incarnation: u32,
    pub ours: Arc<Inventory>,
    pub theirs: Address,
    pub is_promotion: bool,
    /// The likeliest first.
    pub ips: Vec<IpAddr>,
    /// Addresses that are excluded from data, and only show whether the peer lives.
    pub spare_ips: Vec<IpAddr>,
    responses: Mutex<Responses>,
}

/// How the peer's addresses have responded to TCP connections.
#[derive(Clone, Default)]
pub(super) struct Responses {
    pub accepted: bool,
    /// The peer has no room for a path, by any route.
    pub is_full: bool,
    /// Any address has refused, which may be a firewall's doing.
    pub refused_by_any: bool,
    /// An address has refused at which a handshake has succeeded before.
    pub refused_by_host: bool,
    /// Addresses that small packets reach, while a full one is overdue.
    pub black_holes: Vec<IpAddr>,
}

impl Shared {
    pub(super) fn ips_of(&self, peer: Peer, ours: &Inventory, theirs: &Address) -> Vec<IpAddr> {
        if self.processes.card_of(peer.rank()).is_none() && self.directory.same_node(peer.rank()) {
            vec![Ipv4Addr::LOCALHOST.into()]
        } else {
            address::to_dial(&ours.interfaces, &theirs.ips)
        }
    }

    /// `incarnation` is 0 for a connection that is not to become a path.
    pub(super) fn client(self: &Arc<Self>, peer: Peer, incarnation: u32, theirs: &Address) -> Client {
        let ours = self.inventory();
        let mut ips = self.ips_of(peer, &ours, theirs);
        ips.sort_by_cached_key(|ip| !self.verified_ips().contains(ip));
        let mut spare_ips = address::to_dial(&ours.interfaces, &theirs.spare_ips);
        spare_ips.retain(|ip| !ip.is_loopback());
        let name = self.processes.name_of(peer.rank());
        Client {
            shared: Arc::clone(self),
            peer,
            rank: name.rank,
            secret: self.processes.secret_of(peer.rank()).unwrap_or(self.processes.secret),
            // Each of two jobs numbers the other's ranks after its own, so both would be odd. The job ids break the
            // tie.
            incarnation: incarnation ^ u32::from(name.job < self.processes.job()),
            ours,
            theirs: theirs.clone(),
            is_promotion: false,
            ips,
            spare_ips,
            responses: Mutex::default(),
        }
    }
}

impl Client {
    pub fn responses(&self) -> MutexGuard<'_, Responses> {
        self.responses.lock().expect("no thread panics with the lock")
    }

    /// The queue pair that the peer has made, if it was asked for one, or its refusal as an error.
    pub fn answer_in(&self, reply: Reply) -> io::Result<Option<QueuePairInfo>> {
        reply.answer.map_err(|refusal| match refusal {
            Refusal::Full => {
                self.responses().is_full = true;
                io::ErrorKind::ResourceBusy.into()
            }
            Refusal::Failed(reason) => io::Error::other(format!("refused: {reason}")),
            Refusal::OutOfMemory => io::ErrorKind::OutOfMemory.into(),
            Refusal::NotYet { .. } => unreachable!("the exchange waits for the next reply"),
        })
    }

    /// A handshake that makes no path.
    pub async fn ask(&self, service: Service) -> io::Result<(HandshakeStream, Reply)> {
        self.ask_with(service, &Stopwatch::default()).await
    }

    /// The `watch` stands still while the peer's kernel has answered and its process has not.
    pub async fn ask_with(
        &self,
        service: Service,
        watch: &Stopwatch,
    ) -> io::Result<(HandshakeStream, Reply)> {
        self.send_hello(self.ips.clone(), service, handshake::nonce()?, watch).await
    }

    /// Exchanges a hello and a reply over the first of `ips` that leads to the peer.
    pub async fn send_hello(
        &self,
        mut ips: Vec<IpAddr>,
        service: Service,
        nonce: u128,
        watch: &Stopwatch,
    ) -> io::Result<(HandshakeStream, Reply)> {
        use io::ErrorKind::{BrokenPipe, ConnectionAborted, ConnectionReset};
        // For these the connection is only a messenger, and what becomes of it says nothing of the route.
        let (is_aside, mut hang_ups) = (matches!(service, Service::Rdma { .. } | Service::Poll { .. }), 0);
        loop {
            watch.run();
            let (carrier, ip) = match service {
                Service::Rdma { .. } => self.find_carrier(&ips).await?,
                _ => {
                    let (stream, ip) =
                        self.connect(&ips, matches!(service, Service::Tcp { small_packets: true })).await?;
                    (Carrier::Tcp(stream), Some(ip))
                }
            };
            watch.extend_grace();
            if is_aside {
                watch.pause();
            }
            let is_padded =
                matches!(service, Service::Tcp { small_packets: false }) && self.shared.pads_handshakes;
            let padding_bytes = match &carrier {
                Carrier::Tcp(stream) if is_padded && !ip.is_some_and(|ip| ip.is_loopback()) => {
                    tcp::send_queue(stream)?.segment_bytes
                }
                _ => 0,
            };
            let outcome = self.exchange(carrier, service, nonce, padding_bytes, watch).await;
            let Some(ip) = ip else { return outcome };
            ips.retain(|other| *other != ip);
            match outcome {
                Err(error)
                    if is_aside
                        && matches!(error.kind(), BrokenPipe | ConnectionAborted | ConnectionReset)
                        && hang_ups < MAX_HANG_UPS =>
                {
                    hang_ups += 1;
                    ips.push(ip);
                }
                Err(_) if !ips.is_empty() => {}
                outcome => return outcome.inspect(|_| _ = self.shared.verified_ips().insert(ip)),
            }
        }
    }

    pub async fn exchange(
        &self,
        carrier: Carrier,
        service: Service,
        nonce: u128,
        padding_bytes: u16,
        watch: &Stopwatch,
    ) -> io::Result<(HandshakeStream, Reply)> {
        let (mut stream, update) =
            (HandshakeStream::new(carrier, Transcript::new(self.secret))?, self.ours.address.update());
        let padded_ip = stream
            .tcp()
            .filter(|_| padding_bytes > 0)
            .map(TcpStream::peer_addr)
            .transpose()?
            .map(|address| address.ip());
        stream
            .send(Hello {
                job: self.shared.processes.job(),
                from: self.shared.me.on_lane(self.peer.lane()).0,
                to: self.rank,
                incarnation: self.incarnation,
                nonce,
                service,
                update_bytes: update.len() as u16,
                padding_bytes,
            })
            .await?;
        stream.send_update(&update).await?;
        stream.send_padding(padding_bytes).await?;
        if let Some((socket, ip)) = stream.tcp().zip(padded_ip)
            && timeout(PADDING_IS_LATE, stream.readable()).await.is_none()
            && (1..=padding_bytes.into()).contains(&tcp::send_queue(socket)?.bytes)
        {
            self.responses().black_holes.push(ip);
        }
        let reply = loop {
            stream.await_peer().await?;
            match stream.receive::<Reply>().await? {
                Reply { answer: Err(Refusal::NotYet { is_in_doubt }), .. } => {
                    watch.clone().set(is_in_doubt).await?
                }
                reply => break reply,
            }
        };
        self.shared.learn(self.peer, stream.receive_update(reply.update_bytes).await?);
        if padding_bytes > 0 {
            self.responses().black_holes.extend(padded_ip);
            let padding = timeout(PADDING_TIMEOUT, stream.receive_padding(padding_bytes))
                .await
                .ok_or_else(no_answer)?;
            self.responses().black_holes.retain(|other| Some(*other) != padded_ip);
            padding?;
        }
        Ok((stream, reply))
    }

    /// Connects to whichever of `ips` accepts first.
    pub async fn connect(&self, ips: &[IpAddr], small_packets: bool) -> io::Result<(TcpStream, IpAddr)> {
        let (mut untried, mut pending, mut last_error) = (ips.iter(), Vec::new(), None);
        loop {
            if let Some(&ip) = untried.next() {
                match begin_connecting(SocketAddr::new(ip, self.theirs.port), small_packets) {
                    Ok(stream) => pending.push((stream, ip)),
                    Err(error) => {
                        last_error = Some(self.note_refusal(ip, error));
                        continue;
                    }
                }
            }
            if pending.is_empty() {
                return Err(last_error.unwrap_or_else(no_answer));
            }
            let limit = if untried.len() > 0 { STAGGER } else { CONNECT_TIMEOUT };
            let watched = Vec::from_iter(pending.iter().map(|(stream, _)| stream.as_fd()));
            match timeout(limit, ready(&watched, PollFlags::OUT)).await {
                Some(index) => {
                    let (stream, ip) = pending.remove(index);
                    let Some(error) = stream.take_error()? else {
                        self.responses().accepted = true;
                        return Ok((stream, ip));
                    };
                    last_error = Some(self.note_refusal(ip, error));
                }
                None if untried.len() == 0 => return Err(no_answer()),
                None => {}
            }
        }
    }

    fn note_refusal(&self, ip: IpAddr, error: io::Error) -> io::Error {
        if error.kind() == io::ErrorKind::ConnectionRefused {
            let (is_known, mut responses) =
                (ip.is_loopback() || self.shared.verified_ips().contains(&ip), self.responses());
            (responses.refused_by_any, responses.refused_by_host) =
                (true, responses.refused_by_host || is_known);
        }
        error
    }
}

impl Doubt for Stopwatch {
    async fn set(&mut self, is_in_doubt: bool) -> io::Result<()> {
        if is_in_doubt {
            self.run()
        } else {
            self.pause()
        }
        Ok(())
    }
}

fn begin_connecting(to: SocketAddr, small_packets: bool) -> io::Result<TcpStream> {
    let family = if to.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let socket = rustix::net::socket_with(family, SocketType::STREAM, flags, None)?;
    let socket = hawser_sys::streams::avoid_standard_numbers(socket)?;
    if small_packets {
        tcp::limit_segments(socket.as_fd(), SMALL_SEGMENT_BYTES)?;
    }
    match rustix::net::connect(&socket, &to) {
        Ok(()) | Err(Errno::INPROGRESS) => Ok(socket.into()),
        Err(error) => Err(error.into()),
    }
}
