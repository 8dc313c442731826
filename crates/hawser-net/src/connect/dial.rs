//! A dial: listing the routes to a peer, and trying them in parallel.
//!
//! RDMA routes rank before TCP, and TCP in small packets is the last resort. Only the best route that works is
//! confirmed, so the peer never sees the others as paths.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use rustc_hash::FxHashSet;

use super::Shared;
use super::address::{self, Address};
use super::client::{Client, RouteSpec};
use super::handshake::Service;
use super::happy_eyeballs::race;
use super::inventory::Inventory;
use crate::executor::sleep;
use crate::rail::{ConnectorEvent, DialResult, NewPath, PeerStatus};
use crate::route::{Dial, Purpose, Route, RouteFailure};
use crate::verbs::pairings;

/// How long the best route has to itself when nothing is known to be wrong.
const TCP_HEAD_START: Duration = Duration::from_millis(100);
const RDMA_HEAD_START: Duration = Duration::from_millis(400);
const LONGEST_WAIT_FOR_START: Duration = Duration::from_millis(500);
/// A route that has failed must pass more than one probe before a working path is given up for it.
const PROBES_TO_FAIL_BACK: usize = 4;

impl Shared {
    pub(super) async fn dial(self: &Arc<Self>, dial: Dial) -> ConnectorEvent {
        let (peer, ours) = (dial.peer, self.inventory());
        let theirs = match self.current_address(&dial, &ours).await {
            Ok(address) => address,
            Err(obstacle) => {
                return ConnectorEvent::Dialled(Box::new(DialResult::not_attempted(
                    peer,
                    dial.purpose,
                    obstacle,
                )));
            }
        };
        let paired = pairings(&ours.address.rdma, &theirs.rdma).into_iter();
        let mut specs = Vec::from_iter(paired.map(|(reach, pairing)| RouteSpec::Rdma(reach, pairing)));
        if ours.address.tcp && theirs.tcp {
            let ips = self.ips_of(peer, &ours, &theirs).into_iter();
            specs.extend(ips.map(|to| RouteSpec::Tcp { to, small_packets: false }));
        }
        if specs.is_empty() {
            let reason = nothing_in_common(&ours.address, &theirs);
            return match dial.purpose {
                Purpose::Connect { suspect: None, .. } => {
                    ConnectorEvent::NoTransport { peer, host: theirs.host, reason }
                }
                // There has been a path. A port that has just come back may still lack its GIDs or partitions.
                purpose => {
                    ConnectorEvent::Dialled(Box::new(DialResult::not_attempted(peer, purpose, reason)))
                }
            };
        }
        let routes = Vec::from_iter(specs.iter().map(|spec| spec.route(&ours)));
        let order = Vec::from_iter(dial.order(&theirs.host, &routes).into_iter().map(|index| specs[index]));
        let head_start = match (&dial.purpose, order.first()) {
            (Purpose::Connect { suspect: None, .. }, Some(RouteSpec::Rdma(..))) => RDMA_HEAD_START,
            (Purpose::Connect { suspect: None, .. }, Some(RouteSpec::Tcp { .. })) => TCP_HEAD_START,
            _ => Duration::ZERO,
        };
        let (client, is_needed) =
            (self.client(peer, dial.incarnation, &theirs), matches!(dial.purpose, Purpose::Connect { .. }));
        let probes = if is_needed { 1 } else { PROBES_TO_FAIL_BACK };
        let (errors, mut path) = client.race(order.clone(), head_start, probes).await;
        let responses = client.responses().clone();
        let failure = |(spec, cause): (&RouteSpec, io::Error)| RouteFailure {
            route: spec.route(&ours),
            cause: match spec {
                RouteSpec::Tcp { to, .. } if responses.black_holes.contains(to) => {
                    RouteFailure::MTU_BLACK_HOLE.into()
                }
                _ => cause.to_string(),
            },
        };
        // No route is to blame for a peer that is full.
        let failures = Vec::from_iter(order.iter().zip(errors).map(failure).filter(|_| !responses.is_full));
        if is_needed && path.is_none() {
            let small = responses.black_holes.iter().map(|&to| RouteSpec::Tcp { to, small_packets: true });
            (_, path) = client.race(small.collect(), TCP_HEAD_START, probes).await;
        }
        let is_expected = |spec: &&RouteSpec| match **spec {
            // If no TCP connection could carry its handshake, the RDMA route itself is untried.
            RouteSpec::Rdma(reach, _) => reach.is_sure() && responses.accepted,
            RouteSpec::Tcp { to, .. } => {
                ours.interface_towards(to).is_some_and(address::leads_to_other_hosts)
            }
        };
        let expected = specs.iter().filter(is_expected).map(|spec| spec.route(&ours)).collect();
        let is_full = client.responses().is_full;
        let peer_status = if is_full { PeerStatus::Full } else { client.peer_status(is_needed).await };
        let stripe_routes = self.stripe_routes(&ours, &specs);
        ConnectorEvent::Dialled(Box::new(DialResult {
            peer,
            purpose: dial.purpose,
            host: Some(theirs.host),
            routes,
            stripe_routes,
            expected,
            failures,
            obstacle: None,
            peer_status,
            path,
        }))
    }

    /// The peer's address. To list routes after our own address has changed, the two ends first exchange theirs.
    async fn current_address(self: &Arc<Self>, dial: &Dial, ours: &Inventory) -> Result<Address, String> {
        let unknown = |error| format!("asking the launcher for its address: {error}");
        if matches!(dial.purpose, Purpose::ListRoutes) && ours.address.version > 0 {
            let client = self.client(dial.peer, 0, &self.address_of(dial.peer).await.map_err(unknown)?);
            client.ask(Service::AddressUpdate).await.map_err(|error| error.to_string())?;
        }
        // A peer that has yet to start is no outage.
        let mut pause = Duration::from_millis(1);
        loop {
            match self.address_of(dial.peer).await {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => sleep(pause).await,
                outcome => return outcome.map_err(unknown),
            };
            pause = LONGEST_WAIT_FOR_START.min(2 * pause);
        }
    }

    /// The routes as fast as the first, one for each device. An equal share on a slower one would delay the whole.
    fn stripe_routes(&self, ours: &Inventory, specs: &[RouteSpec]) -> Vec<Route> {
        let device = |spec| match spec {
            RouteSpec::Rdma(_, pairing) => {
                let port = &ours.address.rdma[usize::from(pairing.near.port)];
                Some((&port.name, ("rdma", port.megabits)))
            }
            RouteSpec::Tcp { to, .. } => {
                let name = &ours.interface_towards(to)?.name;
                Some((name, ("tcp", self.locality.megabits(name)))).filter(|(_, (_, megabits))| *megabits > 0)
            }
        };
        let Some((_, best)) = device(specs[0]) else { return Vec::new() };
        let mut seen = FxHashSet::default();
        let is_equal = |spec: &&RouteSpec| {
            device(**spec).is_some_and(|(name, speed)| speed == best && seen.insert(name))
        };
        specs.iter().filter(is_equal).map(|spec| spec.route(ours)).collect()
    }
}

impl Client {
    /// Returns why each route that was preferred to the path's has failed, and the path.
    async fn race(
        &self,
        specs: Vec<RouteSpec>,
        head_start: Duration,
        probes: usize,
    ) -> (Vec<io::Error>, Option<NewPath>) {
        let (mut errors, winner) =
            race(specs, head_start, |spec, grace| self.attempt(spec, probes, grace)).await;
        // A lesser route may have come just as the peer had room again.
        let Some(unconfirmed) = winner.filter(|_| !self.responses().is_full) else { return (errors, None) };
        let path = self.confirm(unconfirmed).await.map_err(|cause| errors.push(cause)).ok();
        (errors, path)
    }
}

impl RouteSpec {
    fn route(&self, ours: &Inventory) -> Route {
        match *self {
            Self::Rdma(_, pairing) => ours.rdma_route(pairing.near.port.into()),
            Self::Tcp { to, small_packets } => ours.tcp_route(to, small_packets),
        }
    }
}

fn nothing_in_common(ours: &Address, theirs: &Address) -> String {
    let rdma = match [ours, theirs].into_iter().find(|address| address.rdma.is_empty()) {
        Some(address) => format!("{} has no usable RDMA port or has RDMA turned off", address.host),
        None => format!("no RDMA port of {} shares a fabric with one of {}", ours.host, theirs.host),
    };
    format!("there is no usable transport: TCP is turned off, and {rdma}. Add tcp to HAWSER_TRANSPORTS")
}

#[cfg(test)]
mod tests {
    use hawser_proto::Peer;

    use super::*;
    use crate::executor::block_on;
    use crate::{Directory, Endpoint, EndpointConfig, ProcessTable};

    struct Published(Vec<u8>);

    impl Directory for Published {
        fn address(&self, _: Peer) -> io::Result<Vec<u8>> {
            Ok(self.0.clone())
        }

        fn same_node(&self, _: Peer) -> bool {
            true
        }
    }

    #[test]
    fn having_no_transport_in_common_is_final_only_for_a_peer_that_was_never_reached() {
        let endpoint = Endpoint::open(EndpointConfig {
            me: Peer(0),
            host: "host".into(),
            tcp: false,
            rdma: false,
            devices: Default::default(),
            fabric: Default::default(),
            ports: hawser_boot::PortRange(0..=0),
            single_node: true,
            patience: Duration::ZERO,
        })
        .unwrap();
        let directory = Arc::new(Published(endpoint.address()));
        let network = endpoint.start(Arc::new(ProcessTable::new([1; 32], 2)), directory).unwrap();
        let is_final = |purpose| {
            let shared = network.out_of_band().unwrap().0;
            let dial = Dial { peer: Peer(1), incarnation: 3, purpose, health: Default::default() };
            matches!(block_on(async move { shared.dial(dial).await }), ConnectorEvent::NoTransport { .. })
        };
        let connect = |suspect| Purpose::Connect { suspect, strikes: Default::default() };
        assert!(is_final(connect(None)));
        assert!(!is_final(connect(Some(Route::Rdma { port: "a".into() }))));
        assert!(!is_final(Purpose::ListRoutes));
    }
}
