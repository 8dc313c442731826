//! The seam between the kinds of rail and the rest of connecting. Each kind lists its routes, and makes a path of one,
//! in its own way.
//!
//! | kind | handshake over | what becomes the path | limit |
//! |---|---|---|---|
//! | Datagrams, of libfabric or unreliable | the stream itself | that stream | none of the device's |
//! | Reliable connection | TCP, or else datagrams | a queue pair, once probes have crossed it | a place |
//! | TCP | the connection itself | that connection | a place |

use std::io;
use std::net::IpAddr;
use std::os::fd::AsFd;
use std::pin::pin;
use std::time::Duration;

use hawser_proto::Peer;

use super::Shared;
use super::address::{self, Address};
use super::client::{Client, Effort};
use super::handshake::{self, Hello, Service};
use super::happy_eyeballs::Stopwatch;
use super::inventory::Inventory;
use super::over_datagrams::port_key;
use super::sockets::{SocketPair, ofi_pairs, ud_pairs};
use super::stream::{Carrier, HandshakeStream};
use crate::executor::{no_answer, timeout, unless};
use crate::rail::NewPath;
use crate::route::Route;
use crate::verbs::{CONGESTED_PROBE_TIMEOUT, Connection, PROBES_TO_FIND_LOSS, PortPair};

/// A route that has failed must pass more than one probe before a working path is given up for it.
const PROBES_TO_FAIL_BACK: usize = 4;
/// How often a probe that is overdue makes sure that its completion is not merely unpolled.
const PROBE_SLICE: Duration = Duration::from_millis(50);

/// A route, with all that is needed to connect over it.
#[derive(Clone, Copy)]
pub(super) enum RouteSpec {
    Datagrams(SocketPair),
    Rdma(PortPair),
    Tcp { to: IpAddr, small_packets: bool },
}

/// A route that works. Only the confirmation is left to send, which makes it a path.
pub(super) struct Unconfirmed {
    spec: RouteSpec,
    stream: HandshakeStream,
    connection: Option<Connection>,
}

impl RouteSpec {
    pub fn route(&self, ours: &Inventory, theirs: &Address) -> Route {
        match *self {
            Self::Datagrams(pair) => pair.route(&ours.address, theirs),
            Self::Rdma(pair) => {
                let [near, far] = pair.ports(&ours.address.rdma, &theirs.rdma);
                Route::rdma(&near.name, &far.name)
            }
            Self::Tcp { to, small_packets } => ours.tcp_route(to, small_packets),
        }
    }

    /// Whether another of the peer's ports suits the local one better.
    pub fn is_alternative(&self) -> bool {
        matches!(
            self,
            Self::Datagrams(SocketPair { is_alternative: true, .. })
                | Self::Rdma(PortPair { is_alternative: true, .. })
        )
    }

    /// How long it has to itself: as the best route, when nothing is known to be wrong, or else just for a probe, so that
    /// a dial makes few queue pairs in vain.
    pub fn head_start(&self, is_best: bool) -> Duration {
        Duration::from_millis(match (self, is_best) {
            // Its peer's process has to answer, and not only an adapter.
            (Self::Datagrams(_), true) => 1200,
            (Self::Datagrams(_), false) => 25,
            (Self::Rdma(_), true) => 400,
            (Self::Rdma(_), false) => 50,
            (Self::Tcp { .. }, true) => 100,
            (Self::Tcp { .. }, false) => 0,
        })
    }

    /// Whether its failure is worth reporting. If the peer has not `answered` at all, a port's route is untried.
    pub fn is_expected(&self, ours: &Inventory, answered: bool) -> bool {
        match *self {
            Self::Datagrams(pair) => pair.is_sure && !pair.is_alternative && answered,
            Self::Rdma(pair) => pair.reach.is_sure() && !pair.is_alternative && answered,
            Self::Tcp { to, .. } => ours.interface_towards(to).is_some_and(address::leads_to_other_hosts),
        }
    }
}

impl Client {
    /// libfabric comes first, then verbs in either order, and then TCP.
    pub fn list_routes(&self, ports: &[PortPair], prefers_connection: bool) -> Vec<RouteSpec> {
        let (ours, theirs) = (&self.ours.address, &self.theirs);
        let for_data = |pairs: Vec<SocketPair>| {
            let carries_data = |pair: &SocketPair| pair.ends(ours, theirs).iter().all(|end| end.carries_data);
            Vec::from_iter(pairs.into_iter().filter(carries_data).map(RouteSpec::Datagrams))
        };
        let connections =
            ports.iter().filter(|_| ours.connects && theirs.connects).copied().map(RouteSpec::Rdma);
        let mut verbs = [for_data(ud_pairs(ours, theirs, ports)), connections.collect()];
        verbs.rotate_left(prefers_connection.into());
        let mut specs = for_data(ofi_pairs(ours, &self.ours.interfaces, theirs));
        specs.extend(verbs.into_iter().flatten());
        if ours.tcp && theirs.tcp {
            let ips = self.shared.ips_of(self.peer, &self.ours, theirs).into_iter();
            specs.extend(ips.map(|to| RouteSpec::Tcp { to, small_packets: false }));
        }
        specs
    }

    /// Runs the handshake over one route, up to the confirmation.
    pub async fn attempt(
        &self,
        spec: RouteSpec,
        effort: Effort,
        watch: Stopwatch,
    ) -> io::Result<Unconfirmed> {
        if self.responses().is_full {
            return Err(io::ErrorKind::ResourceBusy.into());
        }
        let (stream, reply) = match spec {
            RouteSpec::Datagrams(pair) => match self.greet_over(pair, effort, &watch).await {
                // A listener gives up on a dialler that was stopped, which says nothing of the route.
                Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => {
                    self.greet_over(pair, effort, &watch).await?
                }
                outcome => outcome?,
            },
            RouteSpec::Rdma(pair) => return self.connect_pair(pair, effort, watch).await,
            RouteSpec::Tcp { to, small_packets } => {
                self.send_hello(vec![to], Service::Tcp { small_packets }, handshake::nonce()?, &watch).await?
            }
        };
        self.answer_in(reply).and(Ok(Unconfirmed { spec, stream, connection: None }))
    }

    async fn connect_pair(
        &self,
        ports: PortPair,
        effort: Effort,
        mut watch: Stopwatch,
    ) -> io::Result<Unconfirmed> {
        let (pairing, nonce) = (ports.pairing, handshake::nonce()?);
        watch.extend_grace();
        watch.pause();
        // The queue pair is ready first, because a busy listener does not wait long for the hello.
        let connection = self.shared.begin_connection(pairing.near.port).await?;
        let service = Service::Rdma { pairing, pair: connection.identity, is_promotion: self.is_promotion };
        let (stream, reply) = self.send_hello(self.ips.clone(), service, nonce, &watch).await?;
        let far = self.answer_in(reply)?.ok_or_else(handshake::not_authenticated)?;
        watch.pause();
        let call = connection.dial(pairing, &self.shared.fabric, far, nonce);
        let connection = self.shared.connect_pair(pairing, call, &mut watch).await?;
        let probes = match effort {
            Effort::First | Effort::Recovery => 1,
            Effort::Failback => PROBES_TO_FAIL_BACK,
            Effort::Trial => PROBES_TO_FIND_LOSS,
        };
        let connection = Some(self.await_probe(connection, probes, &watch).await?);
        Ok(Unconfirmed { spec: RouteSpec::Rdma(ports), stream, connection })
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

    pub async fn confirm(
        &self,
        Unconfirmed { spec, mut stream, connection }: Unconfirmed,
    ) -> io::Result<NewPath> {
        let (ours, Self { shared, peer, incarnation, theirs, .. }) = (&self.ours.address, self);
        match spec {
            RouteSpec::Datagrams(pair) => {
                let [near, far] = pair.ends(ours, theirs);
                stream.send((&near.name, port_key(&ours.host, &near.name))).await?;
                shared.datagram_path(*peer, *incarnation, stream, &far.name)
            }
            RouteSpec::Rdma(pair) => {
                let [near, far] = pair.ports(&ours.rdma, &theirs.rdma);
                stream.send(&near.name).await?;
                stream.await_receipt().await?;
                let connection = connection.expect("the attempt has made one");
                Ok(shared.rdma_path(
                    *peer,
                    *incarnation,
                    pair.pairing.near.port.into(),
                    &far.name,
                    connection,
                ))
            }
            RouteSpec::Tcp { small_packets, .. } => {
                stream.send(()).await?;
                shared.tcp_path(*peer, *incarnation, stream.into_tcp()?, small_packets)
            }
        }
    }
}

impl Shared {
    /// The listener's part before its reply. For a reliable connection it returns that, and the index of its port.
    pub(super) async fn prepare_path(
        &self,
        hello: &Hello,
        dialler: &mut HandshakeStream,
    ) -> io::Result<Option<(usize, Connection)>> {
        let ours = self.inventory();
        let is_allowed = match (hello.service, &dialler.carrier) {
            (Service::Datagrams, Carrier::Datagrams { socket, .. }) => {
                ours.address.sockets[*socket].carries_data
            }
            (Service::Datagrams, Carrier::Tcp(_)) => false,
            (Service::Rdma { .. }, _) => ours.address.connects,
            (Service::Tcp { .. }, _) => ours.address.tcp,
            _ => true,
        };
        if !is_allowed {
            return Err(io::Error::other("that transport is turned off there"));
        }
        let Service::Rdma { pairing, pair: far, .. } = hello.service else { return Ok(None) };
        // A peer that hangs up has chosen another route.
        let (pairing, hang_up) = (pairing.reversed(), dialler.readable_apart()?);
        let connect = async {
            let call = self.begin_connection(pairing.near.port).await?.answer(
                pairing,
                &self.fabric,
                far,
                hello.nonce,
            );
            Ok(Some((pairing.near.port.into(), self.connect_pair(pairing, call, dialler).await?)))
        };
        unless(hang_up, connect).await.ok_or_else(no_answer)?
    }

    /// Its part after the reply. `None` if the hello was not for a path.
    pub(super) async fn await_confirmation(
        &self,
        dialler: Peer,
        hello: &Hello,
        mut stream: HandshakeStream,
        prepared: Option<(usize, Connection)>,
    ) -> io::Result<Option<NewPath>> {
        Ok(Some(match (hello.service, prepared) {
            (_, Some((port, connection))) => {
                let connection = connection.accept(stream.tcp().map(AsFd::as_fd)).await?;
                // The dialler may be far back in the queue for its own adapter.
                stream.await_peer().await?;
                let far_port: String = stream.receive().await?;
                self.rdma_path(dialler, hello.incarnation, port, &far_port, connection)
            }
            (Service::Datagrams, _) => {
                stream.await_peer().await?;
                let (far_port, key): (String, u64) = stream.receive().await?;
                if let Carrier::Datagrams { conversation, .. } = &stream.carrier {
                    conversation.set_far_port(key);
                }
                self.datagram_path(dialler, hello.incarnation, stream, &far_port)?
            }
            (Service::Tcp { small_packets }, _) => {
                stream.receive::<()>().await?;
                self.tcp_path(dialler, hello.incarnation, stream.into_tcp()?, small_packets)?
            }
            _ => return Ok(None),
        }))
    }
}
