//! The dialling end of the handshake, and what its attempts learn about the peer's host.
//!
//! An RDMA route's handshake runs over TCP, to whichever of the peer's addresses answers first. No route counts as
//! working until a full-sized packet has crossed it each way, since a switch with too small an MTU lets a bare
//! handshake through.

use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, TcpStream};
use std::os::fd::AsFd;
use std::pin::pin;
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
use super::stream::HandshakeStream;
use crate::executor::{no_answer, ready, timeout};
use crate::lane::Lane;
use crate::rail::NewPath;
use crate::verbs::{CONGESTED_PROBE_TIMEOUT, Connection, Pairing, PortPair};

/// Allows for one lost SYN.
pub(super) const CONNECT_TIMEOUT: Duration = Duration::from_millis(1500);
/// How long one address may take before the next is tried beside it.
const STAGGER: Duration = Duration::from_millis(25);
/// Padding that is this far behind the hello has been lost more than once.
const PADDING_IS_LATE: Duration = Duration::from_millis(500);
const PADDING_TIMEOUT: Duration = Duration::from_secs(3);
/// A listener that many ranks dial at once drops those whose hellos are late.
const MAX_HANG_UPS: usize = 8;
/// How often a probe that is overdue makes sure that its completion is not merely unpolled.
const PROBE_SLICE: Duration = Duration::from_millis(50);
/// What every IP network must carry.
const SMALL_SEGMENT_BYTES: u16 = 536;

/// A route, with all that is needed to connect over it.
#[derive(Clone, Copy)]
pub(super) enum RouteSpec {
    Rdma(PortPair),
    Tcp { to: IpAddr, small_packets: bool },
}

/// What the attempts of one dial share.
pub(super) struct Client {
    pub shared: Arc<Shared>,
    pub peer: Peer,
    /// The peer's rank in its own job, and that job's secret.
    rank: u32,
    secret: Secret,
    pub incarnation: u32,
    port: u16,
    /// The likeliest first.
    pub ips: Vec<IpAddr>,
    /// Addresses that are excluded from data, and only show whether the peer lives.
    pub spare_ips: Vec<IpAddr>,
    far_ports: Vec<String>,
    /// Our own address, if it is not the published one.
    update: Vec<u8>,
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

/// A route that works. Only the confirmation is left to send, which makes it a path.
pub(super) struct Unconfirmed {
    stream: HandshakeStream,
    small_packets: bool,
    rdma: Option<(Pairing, Connection)>,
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
            port: theirs.port,
            ips,
            spare_ips,
            far_ports: theirs.rdma.iter().map(|port| port.name.clone()).collect(),
            update: ours.address.update(),
            responses: Mutex::default(),
        }
    }
}

impl Client {
    pub fn responses(&self) -> MutexGuard<'_, Responses> {
        self.responses.lock().expect("no thread panics with the lock")
    }

    /// Runs the handshake over one route, up to the confirmation.
    pub async fn attempt(
        &self,
        spec: RouteSpec,
        probes: usize,
        mut watch: Stopwatch,
    ) -> io::Result<Unconfirmed> {
        if self.responses().is_full {
            return Err(io::ErrorKind::ResourceBusy.into());
        }
        let nonce = handshake::nonce()?;
        let refused = |refusal| match refusal {
            Refusal::Full => {
                self.responses().is_full = true;
                io::ErrorKind::ResourceBusy.into()
            }
            Refusal::Failed(reason) => io::Error::other(format!("refused: {reason}")),
            Refusal::OutOfMemory => io::ErrorKind::OutOfMemory.into(),
            Refusal::NotYet { .. } => unreachable!("the exchange waits for the next reply"),
        };
        match spec {
            RouteSpec::Tcp { to, small_packets } => {
                let service = Service::Tcp { small_packets };
                let (stream, reply) = self.send_hello(vec![to], service, nonce, &watch).await?;
                reply.answer.map_err(refused).and(Ok(Unconfirmed { stream, small_packets, rdma: None }))
            }
            RouteSpec::Rdma(PortPair { pairing, .. }) => {
                watch.extend_grace();
                watch.pause();
                // The queue pair is ready first, because a busy listener does not wait long for the hello.
                let connection = self.shared.begin_connection(pairing.near.port).await?;
                let service = Service::Rdma(pairing, connection.identity);
                let (stream, reply) = self.send_hello(self.ips.clone(), service, nonce, &watch).await?;
                let far = reply.answer.map_err(refused)?.ok_or_else(handshake::not_authenticated)?;
                watch.pause();
                let call = connection.dial(pairing, &self.shared.fabric, far, nonce);
                let connection = self.shared.connect_pair(pairing, call, &mut watch).await?;
                let connection = self.await_probe(connection, probes, &watch).await?;
                Ok(Unconfirmed { stream, small_packets: false, rdma: Some((pairing, connection)) })
            }
        }
    }

    /// A rank that is busy under the engine's lock polls nothing, and that is not the route's fault.
    async fn await_probe(
        &self,
        connection: Connection,
        probes: usize,
        watch: &Stopwatch,
    ) -> io::Result<Connection> {
        let port = connection.port();
        let mut probe = pin!(connection.probe(probes, || watch.stop()));
        loop {
            if port.is_congested() {
                watch.extend_grace_to(CONGESTED_PROBE_TIMEOUT);
            }
            watch.run();
            if let Some(outcome) = timeout(PROBE_SLICE, &mut probe).await {
                return outcome;
            }
            watch.pause();
            self.shared.await_poll().await;
        }
    }

    /// A handshake that makes no path.
    pub async fn ask(&self, service: Service) -> io::Result<(HandshakeStream, Reply)> {
        self.send_hello(self.ips.clone(), service, handshake::nonce()?, &Stopwatch::default()).await
    }

    /// Exchanges a hello and a reply over the first of `ips` that leads to the peer.
    async fn send_hello(
        &self,
        mut ips: Vec<IpAddr>,
        service: Service,
        nonce: u128,
        watch: &Stopwatch,
    ) -> io::Result<(HandshakeStream, Reply)> {
        use io::ErrorKind::{BrokenPipe, ConnectionAborted, ConnectionReset};
        let (is_rdma, mut hang_ups) = (matches!(service, Service::Rdma(..)), 0);
        loop {
            watch.run();
            let (stream, ip) =
                self.connect(&ips, matches!(service, Service::Tcp { small_packets: true })).await?;
            watch.extend_grace();
            ips.retain(|other| *other != ip);
            if is_rdma {
                watch.pause();
            }
            match self.exchange(stream, ip, service, nonce, watch).await {
                // That says nothing of the RDMA route, which would lose to TCP for it.
                Err(error)
                    if is_rdma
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

    async fn exchange(
        &self,
        stream: TcpStream,
        ip: IpAddr,
        service: Service,
        nonce: u128,
        watch: &Stopwatch,
    ) -> io::Result<(HandshakeStream, Reply)> {
        let is_padded = matches!(service, Service::Tcp { small_packets: false })
            && self.shared.pads_handshakes
            && !ip.is_loopback();
        let padding_bytes = if is_padded { tcp::send_queue(&stream)?.segment_bytes } else { 0 };
        let mut stream = HandshakeStream::new(stream, Transcript::new(self.secret))?;
        stream
            .send(Hello {
                job: self.shared.processes.job(),
                from: self.shared.me.on_lane(self.peer.lane()).0,
                to: self.rank,
                incarnation: self.incarnation,
                nonce,
                service,
                update_bytes: self.update.len() as u16,
                padding_bytes,
            })
            .await?;
        stream.send_update(&self.update).await?;
        stream.send_padding(padding_bytes).await?;
        if is_padded
            && timeout(PADDING_IS_LATE, stream.readable()).await.is_none()
            && (1..=padding_bytes.into()).contains(&tcp::send_queue(&stream.socket)?.bytes)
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
        if is_padded {
            self.responses().black_holes.push(ip);
            let padding = timeout(PADDING_TIMEOUT, stream.receive_padding(padding_bytes))
                .await
                .ok_or_else(no_answer)?;
            self.responses().black_holes.retain(|other| *other != ip);
            padding?;
        }
        Ok((stream, reply))
    }

    pub async fn confirm(
        &self,
        Unconfirmed { mut stream, small_packets, rdma }: Unconfirmed,
    ) -> io::Result<NewPath> {
        let Some((Pairing { near, far, .. }, connection)) = rdma else {
            stream.send(()).await?;
            return self.shared.tcp_path(self.peer, self.incarnation, stream.socket, small_packets);
        };
        stream.send(&self.shared.inventory().address.rdma[usize::from(near.port)].name).await?;
        stream.await_receipt().await?;
        let far_port = &self.far_ports[usize::from(far.port)];
        Ok(self.shared.rdma_path(self.peer, self.incarnation, near.port.into(), far_port, connection))
    }

    /// Connects to whichever of `ips` accepts first.
    pub async fn connect(&self, ips: &[IpAddr], small_packets: bool) -> io::Result<(TcpStream, IpAddr)> {
        let (mut untried, mut pending, mut last_error) = (ips.iter(), Vec::new(), None);
        loop {
            if let Some(&ip) = untried.next() {
                match begin_connecting(SocketAddr::new(ip, self.port), small_packets) {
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
