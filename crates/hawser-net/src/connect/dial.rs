//! The dialling end of the handshake: choosing routes to a peer, and trying them in turn.
//!
//! Routes that have failed least come first, and among equals RDMA comes before TCP. Every route's
//! handshake runs over TCP; an address that cannot carry it takes the blame, not the RDMA port.

use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, TcpStream};
use std::time::Duration;

use hawser_proto::Peer;

use super::address::{self, Address};
use super::handshake::{self, Hello, Reply, Transcript};
use super::{Local, tcp_route};
use crate::rail::{Failure, NewPath, Outcome, failures_of};
use crate::verbs::{Pairing, pairings};

/// Allows for one lost SYN, and is multiplied as an address fails again.
const CONNECT_TIMEOUT: Duration = Duration::from_millis(1500);

#[derive(Clone, Copy)]
enum Route {
    Rdma(Pairing),
    Tcp(IpAddr),
}

enum Fault {
    Address(io::Error),
    Route(io::Error),
}

struct Dial<'a> {
    local: &'a Local,
    peer: Peer,
    incarnation: u32,
    port: u16,
    history: &'a [Failure],
    /// Addresses that have not failed in this dial.
    ips: Vec<IpAddr>,
    failures: Vec<Failure>,
}

/// A dial that failed before it had a route to try.
pub(super) fn failed(peer: Peer, step: &str, cause: &io::Error) -> Outcome {
    let failures = vec![Failure { route: step.into(), cause: cause.to_string(), count: 1 }];
    Outcome::Dialled { peer, host: None, failures, path: None }
}

impl Local {
    pub(super) fn dial(&self, peer: Peer, incarnation: u32, history: &[Failure]) -> Outcome {
        let theirs = match self.directory.address(peer).and_then(|bytes| Address::decode(&bytes)) {
            Ok(address) => address,
            Err(error) => return failed(peer, "asking the launcher for its address", &error),
        };
        let mut ips = if self.directory.same_node(peer) {
            vec![Ipv4Addr::LOCALHOST.into()]
        } else {
            address::to_dial(&self.interfaces, &theirs.ips)
        };
        let unreachable = self.unreachable().clone();
        ips.sort_by_key(|ip| (failures_of(history, &tcp_route(*ip)), unreachable.contains(ip)));
        let mut routes =
            Vec::from_iter(pairings(&self.address.rdma, &theirs.rdma).into_iter().map(Route::Rdma));
        if self.address.tcp && theirs.tcp {
            routes.extend(ips.iter().copied().map(Route::Tcp));
        }
        if routes.is_empty() {
            let reason = self.nothing_in_common(&theirs);
            return Outcome::Impossible { peer, host: theirs.host, reason };
        }
        routes.sort_by_key(|&route| failures_of(history, &self.name_of(route)));
        let mut dial =
            Dial { local: self, peer, incarnation, port: theirs.port, history, ips, failures: Vec::new() };
        let path = routes.into_iter().find_map(|route| dial.try_route(route));
        Outcome::Dialled { peer, host: Some(theirs.host), failures: dial.failures, path }
    }

    fn name_of(&self, route: Route) -> String {
        match route {
            Route::Rdma(pairing) => self.rdma_route(pairing.near.port.into()),
            Route::Tcp(ip) => tcp_route(ip),
        }
    }

    fn nothing_in_common(&self, theirs: &Address) -> String {
        let rdma = match [&self.address, theirs].into_iter().find(|address| address.rdma.is_empty()) {
            Some(address) => format!("{} has no usable RDMA port or has RDMA turned off", address.host),
            None => {
                format!("no RDMA port of {} shares a fabric with one of {}", self.address.host, theirs.host)
            }
        };
        format!("there is no usable transport: TCP is turned off, and {rdma}. Add tcp to HAWSER_TRANSPORTS")
    }
}

impl Dial<'_> {
    fn try_route(&mut self, route: Route) -> Option<NewPath> {
        loop {
            let ip = match route {
                Route::Rdma(_) => *self.ips.first()?,
                Route::Tcp(ip) => self.ips.contains(&ip).then_some(ip)?,
            };
            match self.shake_hands(ip, route) {
                Ok(path) => return Some(path),
                Err(Fault::Address(cause)) => {
                    self.ips.retain(|other| *other != ip);
                    self.note(Route::Tcp(ip), &cause);
                }
                Err(Fault::Route(cause)) => {
                    self.note(route, &cause);
                    return None;
                }
            }
        }
    }

    fn note(&mut self, route: Route, cause: &io::Error) {
        self.failures.push(Failure { route: self.local.name_of(route), cause: cause.to_string(), count: 1 });
    }

    fn connect(&self, ip: IpAddr) -> io::Result<TcpStream> {
        let timeout = CONNECT_TIMEOUT * (1 + failures_of(self.history, &tcp_route(ip))).min(4);
        let stream =
            TcpStream::connect_timeout(&SocketAddr::new(ip, self.port), timeout).inspect_err(|_| {
                self.local.unreachable().insert(ip);
            })?;
        self.local.unreachable().remove(&ip);
        handshake::prepare(&stream)?;
        Ok(stream)
    }

    fn shake_hands(&self, ip: IpAddr, route: Route) -> Result<NewPath, Fault> {
        let Self { local, peer, incarnation, .. } = *self;
        let nonce = handshake::nonce().map_err(Fault::Address)?;
        let mut rdma = match route {
            Route::Rdma(pairing) => {
                let port = &local.ports[usize::from(pairing.near.port)];
                Some((pairing, port.begin_connection().map_err(Fault::Route)?))
            }
            Route::Tcp(_) => None,
        };
        let proposal = rdma.as_ref().map(|(pairing, connection)| (*pairing, connection.identity));
        let hello = Hello { from: local.me.0, to: peer.0, incarnation, nonce, rdma: proposal };
        let mut transcript = Transcript::new(local.secret);
        // The hello is ready first, because a busy listener does not wait long for it.
        let stream = self.connect(ip).map_err(Fault::Address)?;
        transcript.send(&stream, &hello).map_err(Fault::Address)?;
        let reply: Reply = transcript.receive(&stream).map_err(Fault::Address)?;
        let far =
            reply.answer.map_err(|reason| Fault::Route(io::Error::other(format!("refused: {reason}"))))?;
        if let (Some((pairing, connection)), Some(far)) = (&mut rdma, far) {
            connection.connect(pairing, far, nonce as u32).map_err(Fault::Route)?;
        }
        transcript.send(&stream, &()).map_err(Fault::Address)?;
        match rdma {
            Some((pairing, connection)) => {
                Ok(local.rdma_path(peer, incarnation, pairing.near.port.into(), connection))
            }
            None => local.tcp_path(peer, incarnation, stream).map_err(Fault::Address),
        }
    }
}
