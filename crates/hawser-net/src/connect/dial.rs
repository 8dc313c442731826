//! A dial: listing the routes to a peer, and trying them in parallel.
//!
//! TCP in small packets is the last resort. Only the best route that works is
//! confirmed, so the peer never sees the others as paths.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use rustc_hash::FxHashSet;

use super::Shared;
use super::address::Address;
use super::client::{Client, Effort};
use super::handshake::Service;
use super::happy_eyeballs::{Stopwatch, race};
use super::inventory::Inventory;
use super::kinds::RouteSpec;
use crate::executor::sleep;
use crate::rail::{ConnectorEvent, DialResult, NewPath, PeerStatus};
use crate::route::{Dial, Purpose, Route, RouteFailure};
use crate::verbs::{PortPair, mismatch, pairings, stripes};
use crate::{Mismatch, Notice};

/// Eight rails make 56 pairs of ports that are not twins. Later dials try those that this leaves out.
const MAX_ALTERNATIVES: usize = 8;
const LONGEST_WAIT_FOR_START: Duration = Duration::from_millis(500);

impl Shared {
    pub(super) async fn dial(self: &Arc<Self>, mut dial: Dial) -> ConnectorEvent {
        let (peer, ours) = (dial.peer, self.inventory());
        if let Purpose::Connect { strikes, .. } = &mut dial.purpose {
            // Where even probes are slow, a sound path can complete nothing for seconds.
            strikes.forgive(|route| ours.is_congested(route));
        }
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
        let pairs = pairings(&ours.address.rdma, &theirs.rdma, ours.address.host <= theirs.host);
        let mut client = self.client(peer, dial.incarnation, &theirs);
        // The routes are named by their places in this inventory.
        (client.ours, client.is_promotion) =
            (Arc::clone(&ours), matches!(dial.purpose, Purpose::Promote { .. }));
        let specs = client.list_routes(&pairs, dial.prefers_connection);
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
        let routes = Vec::from_iter(specs.iter().map(|spec| spec.route(&ours, &theirs)));
        let mut order =
            Vec::from_iter(dial.order(&theirs.host, &routes).into_iter().map(|index| specs[index]));
        let mut room = 0..MAX_ALTERNATIVES;
        order.retain(|spec| !spec.is_alternative() || room.next().is_some());
        let is_needed = matches!(dial.purpose, Purpose::Connect { .. });
        let is_first =
            matches!(dial.purpose, Purpose::Connect { suspect: None, .. } | Purpose::Promote { .. });
        let effort = match (is_first, is_needed) {
            (true, _) => Effort::First,
            (false, true) => Effort::Recovery,
            (false, false) => Effort::Failback,
        };
        let place = client.is_promotion.then(|| self.places.try_take_for_promotion(peer));
        if matches!(place, Some(None)) {
            order.clear();
        }
        let mut loss = None;
        if let Some(index) = dial.route_on_trial(&routes) {
            match client.attempt(specs[index], Effort::Trial, Stopwatch::default()).await {
                Ok(_) => order.clear(),
                Err(cause) => loss = Some((&specs[index], cause)),
            }
        }
        let race = client.race(&order, effort);
        let outcome = if is_first {
            self.crossings.dial(peer, client.incarnation, race).await
        } else {
            Some(race.await)
        };
        // The link has its path, so like a refusal for want of room, this blames no route and is no outage.
        client.responses().is_full |= outcome.is_none();
        let (errors, mut path) = outcome.unwrap_or_default();
        // That is the fault of no link, and the end that lacks the memory says so itself.
        let tried = order.iter().zip(&errors).filter(|(_, error)| error.kind() == io::ErrorKind::OutOfMemory);
        let lacks_memory = Vec::from_iter(tried.map(|(spec, _)| spec.route(&ours, &theirs)));
        let responses = client.responses().clone();
        let failure = |(spec, cause): (&RouteSpec, io::Error)| RouteFailure {
            route: spec.route(&ours, &theirs),
            cause: match spec {
                RouteSpec::Tcp { to, .. } if responses.black_holes.contains(to) => {
                    RouteFailure::MTU_BLACK_HOLE.into()
                }
                _ => cause.to_string(),
            },
        };
        // No route is to blame for a peer that is full.
        let failures = Vec::from_iter(
            loss.into_iter().chain(order.iter().zip(errors)).map(failure).filter(|_| !responses.is_full),
        );
        if is_needed && path.is_none() {
            let small = responses.black_holes.iter().map(|&to| RouteSpec::Tcp { to, small_packets: true });
            (_, path) = client.race(&Vec::from_iter(small), Effort::First).await;
        }
        let is_expected = |spec: &&RouteSpec| spec.is_expected(&ours, responses.accepted);
        let expected = specs.iter().filter(is_expected).map(|spec| spec.route(&ours, &theirs));
        let expected = expected.filter(|route| !lacks_memory.contains(route)).collect();
        let is_full = client.responses().is_full;
        let peer_status = if is_full { PeerStatus::Full } else { client.peer_status(is_needed).await };
        let stripe_routes = self.stripe_routes(&ours, &theirs, &specs, &pairs);
        if path.as_ref().is_some_and(|path| path.route.is_tcp()) && pairs.is_empty() {
            self.tell_of_mismatch(&ours.address, &theirs);
        }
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

    /// The routes as fast as the first: RDMA ports, or else one route for each interface.
    fn stripe_routes(
        &self,
        ours: &Inventory,
        theirs: &Address,
        specs: &[RouteSpec],
        pairs: &[PortPair],
    ) -> Vec<Route> {
        if specs.iter().any(|spec| matches!(spec, RouteSpec::Rdma(_))) {
            let equals = stripes(pairs, &ours.address.rdma, &theirs.rdma);
            return equals.into_iter().map(|pair| RouteSpec::Rdma(pair).route(ours, theirs)).collect();
        }
        let device = |spec| {
            let RouteSpec::Tcp { to, .. } = spec else { return None };
            let name = &ours.interface_towards(to)?.name;
            Some((name, self.locality.megabits(name))).filter(|(_, megabits)| *megabits > 0)
        };
        let Some((_, best)) = device(specs[0]) else { return Vec::new() };
        let mut seen = FxHashSet::default();
        let is_equal = |spec: &&RouteSpec| {
            device(**spec).is_some_and(|(name, speed)| speed == best && seen.insert(name))
        };
        specs.iter().filter(is_equal).map(|spec| spec.route(ours, theirs)).collect()
    }

    /// For a peer that is reached over TCP since no two ports pair. The user hears of it if both ends have some.
    fn tell_of_mismatch(&self, ours: &Address, theirs: &Address) {
        let pairs = ours.rdma.iter().flat_map(|near| theirs.rdma.iter().map(move |far| (near, far)));
        let mismatches = pairs.filter_map(|(near, far)| Some((near, far, mismatch(near, far)?)));
        // Two ports of one link layer were meant to work, so theirs is the better example.
        let Some((near, far, why)) = mismatches.min_by_key(|(.., why)| *why == Mismatch::LinkLayer) else {
            return;
        };
        let why = match why {
            Mismatch::LinkLayer => "have different link layers",
            Mismatch::Partition => "share no partition",
            Mismatch::Subnet => "are on different subnets",
            Mismatch::Gid => "have no kind of GID in common",
        };
        let (far_host, reason) = (theirs.host.clone(), format!("{} and {} {why}", near.name, far.name));
        self.report(ConnectorEvent::Notice(Notice::Unpaired { far_host, reason }));
    }
}

impl Client {
    /// Returns why each route that was preferred to the path's has failed, and the path.
    async fn race(&self, specs: &[RouteSpec], effort: Effort) -> (Vec<io::Error>, Option<NewPath>) {
        let head_start = |(index, spec): (usize, &RouteSpec)| {
            (*spec, spec.head_start(effort == Effort::First && index == 0))
        };
        let specs = specs.iter().enumerate().map(head_start).collect();
        let (mut errors, winner) = race(specs, |spec, watch| self.attempt(spec, effort, watch)).await;
        // A lesser route may have come just as the peer had room again.
        let Some(unconfirmed) = winner.filter(|_| !self.responses().is_full) else { return (errors, None) };
        let path = self.confirm(unconfirmed).await.map_err(|cause| errors.push(cause)).ok();
        (errors, path)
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
    use std::sync::mpsc;

    use hawser_proto::Peer;

    use super::*;
    use crate::executor::block_on;
    use crate::{Directory, Endpoint, EndpointConfig, Network, ProcessTable};

    struct Published(Vec<u8>);

    impl Directory for Published {
        fn address(&self, _: Peer) -> io::Result<Vec<u8>> {
            Ok(self.0.clone())
        }

        fn same_node(&self, _: Peer) -> bool {
            true
        }
    }

    fn network_without_transports() -> Network {
        let endpoint = Endpoint::open(EndpointConfig {
            me: Peer(0),
            local_rank: 0,
            host: "host".into(),
            transports: Default::default(),
            remote_peers: 0,
            devices: Default::default(),
            fabric: Default::default(),
            ports: hawser_boot::PortRange(0..=0),
            single_node: true,
            checksums: hawser_boot::Checksums::Auto,
            patience: Duration::ZERO,
        })
        .unwrap();
        let directory = Arc::new(Published(endpoint.address()));
        endpoint.start(Arc::new(ProcessTable::new([1; 32], 2)), directory).unwrap()
    }

    #[test]
    fn a_resource_that_blocks_when_it_is_destroyed_holds_up_no_handshake() {
        const DEADLINE: Duration = Duration::from_secs(30);
        struct Blocks(mpsc::Sender<&'static str>, mpsc::Receiver<()>);
        impl Drop for Blocks {
            fn drop(&mut self) {
                self.0.send("destroying").unwrap();
                _ = self.1.recv_timeout(DEADLINE);
                _ = self.0.send("destroyed");
            }
        }
        let network = network_without_transports();
        let shared = network.out_of_band().unwrap().0;
        let ((note, notes), (release, released)) = (mpsc::channel(), mpsc::channel());
        let next = || notes.recv_timeout(2 * DEADLINE).unwrap();
        shared.dispose(vec![Box::new(Blocks(note.clone(), released))]);
        assert_eq!(next(), "destroying");
        shared.executor.spawn(async move { note.send("task").unwrap() });
        assert_eq!(next(), "task");
        drop(release);
        assert_eq!(next(), "destroyed");
    }

    #[test]
    fn having_no_transport_in_common_is_final_only_for_a_peer_that_was_never_reached() {
        let network = network_without_transports();
        let is_final = |purpose| {
            let shared = network.out_of_band().unwrap().0;
            let dial = Dial {
                peer: Peer(1),
                incarnation: 3,
                purpose,
                health: Default::default(),
                prefers_connection: false,
            };
            matches!(block_on(async move { shared.dial(dial).await }), ConnectorEvent::NoTransport { .. })
        };
        let connect = |suspect| Purpose::Connect { suspect, strikes: Default::default() };
        assert!(is_final(connect(None)));
        assert!(!is_final(connect(Some(Route::rdma("a", "a")))));
        assert!(!is_final(Purpose::ListRoutes));
    }
}
