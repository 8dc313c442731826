//! The dialling end of the handshake, and what its attempts learn about the peer's host.
//!
//! An RDMA route's handshake runs over whichever of the peer's addresses answers first. No route counts before a
//! packet of full size has crossed it each way: a switch with too small an MTU lets a bare handshake through.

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

use super::Local;
use super::address::{self, Address};
use super::handshake::{self, Errand, Hello, Reply, Secret, Transcript};
use super::inventory::Inventory;
use super::line::Line;
use super::race::Entrant;
use crate::lane::Lane;
use crate::rail::NewPath;
use crate::tasks::{no_answer, ready, within};
use crate::verbs::{Connection, Pairing, Reach};

/// Allows for one lost SYN.
pub(super) const CONNECT_TIMEOUT: Duration = Duration::from_millis(1500);
/// How long one address may take before the next is tried beside it.
const STAGGER: Duration = Duration::from_millis(25);
/// A full packet that is this far behind a small one has been lost more than once.
const PADDING_IS_LATE: Duration = Duration::from_millis(500);
const PADDING_TIMEOUT: Duration = Duration::from_secs(3);
/// What every IP network must carry.
const SMALL_SEGMENT_BYTES: u16 = 536;

#[derive(Clone, Copy)]
pub(super) enum Way {
    Rdma(Reach, Pairing),
    Tcp { to: IpAddr, small_packets: bool },
}

/// What the attempts of one dial share.
pub(super) struct Call {
    pub local: Arc<Local>,
    pub peer: Peer,
    /// In its own job, whose secret this is.
    rank: u32,
    secret: Secret,
    incarnation: u32,
    port: u16,
    /// The likeliest first.
    pub ips: Vec<IpAddr>,
    /// Those that may carry no data.
    pub spare_ips: Vec<IpAddr>,
    /// Our own address, if it is not the published one.
    news: Vec<u8>,
    heard: Mutex<Heard>,
}

#[derive(Clone, Default)]
pub(super) struct Heard {
    pub accepted: bool,
    /// By any address, which may be a firewall's.
    pub rebuffed: bool,
    /// By an address that is known to lead to that host.
    pub refused: bool,
    /// Addresses that small packets reach, while a full one is overdue.
    pub narrow: Vec<IpAddr>,
}

/// A handshake that lacks only its confirmation.
pub(super) struct Proven {
    line: Line,
    small_packets: bool,
    rdma: Option<(Pairing, Connection)>,
}

impl Local {
    pub(super) fn ips_of(&self, peer: Peer, ours: &Inventory, theirs: &Address) -> Vec<IpAddr> {
        if self.processes.card_of(peer.rank()).is_none() && self.directory.same_node(peer.rank()) {
            vec![Ipv4Addr::LOCALHOST.into()]
        } else {
            address::to_dial(&ours.interfaces, &theirs.ips)
        }
    }

    /// A call that is not for a path has the incarnation 0.
    pub(super) fn call(self: &Arc<Self>, peer: Peer, incarnation: u32, theirs: &Address) -> Call {
        let ours = self.inventory();
        let mut ips = self.ips_of(peer, &ours, theirs);
        ips.sort_by_cached_key(|ip| !self.answering().contains(ip));
        let mut spare_ips = address::to_dial(&ours.interfaces, &theirs.spare_ips);
        spare_ips.retain(|ip| !ip.is_loopback());
        let (name, card) = (self.processes.name_of(peer.rank()), self.processes.card_of(peer.rank()));
        Call {
            local: Arc::clone(self),
            peer,
            rank: name.rank,
            secret: card.and_then(Result::ok).map_or(self.processes.secret, |card| card.secret),
            // Each of two jobs numbers the other's ranks after its own, so there the names decide who is odd.
            incarnation: incarnation ^ u32::from(name.job < self.processes.job()),
            port: theirs.port,
            ips,
            spare_ips,
            news: ours.address.news(),
            heard: Mutex::default(),
        }
    }
}

impl Call {
    pub fn heard(&self) -> MutexGuard<'_, Heard> {
        self.heard.lock().expect("no thread panics with the lock")
    }

    pub async fn attempt(&self, way: Way, probes: usize, entrant: Entrant) -> io::Result<Proven> {
        let (nonce, refused) = (handshake::nonce()?, |reason| io::Error::other(format!("refused: {reason}")));
        match way {
            Way::Tcp { to, small_packets } => {
                let errand = Errand::Tcp { small_packets };
                let (line, reply) = self.greet(vec![to], errand, nonce, &entrant).await?;
                reply.answer.map_err(refused).and(Ok(Proven { line, small_packets, rdma: None }))
            }
            Way::Rdma(_, pairing) => {
                entrant.ask_for_time();
                // The queue pair is ready first, because a busy listener does not wait long for the hello.
                let connection = self.local.begin_connection(pairing.near.port.into())?;
                let errand = Errand::Rdma(pairing, connection.identity);
                let (line, reply) = self.greet(self.ips.clone(), errand, nonce, &entrant).await?;
                let far = reply.answer.map_err(refused)?.ok_or_else(handshake::stranger)?;
                let connection = connection.dial(pairing, &self.local.fabric, far, nonce).await?;
                let connection = connection.probe(probes).await?;
                Ok(Proven { line, small_packets: false, rdma: Some((pairing, connection)) })
            }
        }
    }

    /// For an errand that makes no path.
    pub async fn ask(&self, errand: Errand) -> io::Result<(Line, Reply)> {
        self.greet(self.ips.clone(), errand, handshake::nonce()?, &Entrant::default()).await
    }

    /// Exchanges a hello and a reply over the first of `ips` that leads to the peer.
    async fn greet(
        &self,
        mut ips: Vec<IpAddr>,
        errand: Errand,
        nonce: u128,
        entrant: &Entrant,
    ) -> io::Result<(Line, Reply)> {
        loop {
            let (stream, ip) =
                self.connect(&ips, matches!(errand, Errand::Tcp { small_packets: true })).await?;
            entrant.ask_for_time();
            ips.retain(|other| *other != ip);
            match self.exchange(stream, ip, errand, nonce).await {
                Err(_) if !ips.is_empty() => {}
                outcome => return outcome.inspect(|_| _ = self.local.answering().insert(ip)),
            }
        }
    }

    async fn exchange(
        &self,
        stream: TcpStream,
        ip: IpAddr,
        errand: Errand,
        nonce: u128,
    ) -> io::Result<(Line, Reply)> {
        let is_padded =
            matches!(errand, Errand::Tcp { small_packets: false }) && self.local.pads && !ip.is_loopback();
        let padding_bytes = if is_padded { tcp::backlog(&stream)?.segment_bytes } else { 0 };
        let mut line = Line::new(stream, Transcript::new(self.secret))?;
        line.send(Hello {
            job: self.local.processes.job(),
            from: self.local.me.on_lane(self.peer.lane()).0,
            to: self.rank,
            incarnation: self.incarnation,
            nonce,
            errand,
            news_bytes: self.news.len() as u16,
            padding_bytes,
        })
        .await?;
        line.send_news(&self.news).await?;
        line.send_padding(padding_bytes).await?;
        if is_padded
            && within(PADDING_IS_LATE, line.readable()).await.is_none()
            && (1..=padding_bytes.into()).contains(&tcp::backlog(&line.stream)?.bytes)
        {
            self.heard().narrow.push(ip);
        }
        line.await_peer().await?;
        let reply: Reply = line.receive().await?;
        self.local.learn(self.peer, line.receive_news(reply.news_bytes).await?);
        if is_padded {
            self.heard().narrow.push(ip);
            let padding =
                within(PADDING_TIMEOUT, line.receive_padding(padding_bytes)).await.ok_or_else(no_answer)?;
            self.heard().narrow.retain(|other| *other != ip);
            padding?;
        }
        Ok((line, reply))
    }

    pub async fn confirm(&self, Proven { mut line, small_packets, rdma }: Proven) -> io::Result<NewPath> {
        line.send(()).await?;
        match rdma {
            Some((pairing, connection)) => {
                line.await_receipt().await?;
                Ok(self.local.rdma_path(self.peer, self.incarnation, pairing.near.port.into(), connection))
            }
            None => self.local.tcp_path(self.peer, self.incarnation, line.stream, small_packets),
        }
    }

    /// Connects to whichever of `ips` accepts first.
    pub async fn connect(&self, ips: &[IpAddr], small_packets: bool) -> io::Result<(TcpStream, IpAddr)> {
        let (mut untried, mut pending, mut last_error) = (ips.iter(), Vec::new(), None);
        loop {
            if let Some(&ip) = untried.next() {
                match begin_connecting(SocketAddr::new(ip, self.port), small_packets) {
                    Ok(stream) => pending.push((stream, ip)),
                    Err(error) => {
                        last_error = Some(self.noted(ip, error));
                        continue;
                    }
                }
            }
            if pending.is_empty() {
                return Err(last_error.unwrap_or_else(no_answer));
            }
            let limit = if untried.len() > 0 { STAGGER } else { CONNECT_TIMEOUT };
            let watched = Vec::from_iter(pending.iter().map(|(stream, _)| stream.as_fd()));
            match within(limit, ready(&watched, PollFlags::OUT)).await {
                Some(index) => {
                    let (stream, ip) = pending.remove(index);
                    let Some(error) = stream.take_error()? else {
                        self.heard().accepted = true;
                        return Ok((stream, ip));
                    };
                    last_error = Some(self.noted(ip, error));
                }
                None if untried.len() == 0 => return Err(no_answer()),
                None => {}
            }
        }
    }

    fn noted(&self, ip: IpAddr, error: io::Error) -> io::Error {
        if error.kind() == io::ErrorKind::ConnectionRefused {
            let (is_known, mut heard) =
                (ip.is_loopback() || self.local.answering().contains(&ip), self.heard());
            (heard.rebuffed, heard.refused) = (true, heard.refused || is_known);
        }
        error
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
