//! A dial: listing the routes to a peer, and racing them.
//!
//! RDMA routes rank before TCP, and TCP in small packets is the last resort. Only the winner is confirmed, so
//! the peer never sees the others as paths.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use rustc_hash::FxHashSet;

use super::Local;
use super::address::{self, Address};
use super::call::{Call, Way};
use super::handshake::Errand;
use super::inventory::Inventory;
use super::race::race;
use crate::rail::{Dialled, NewPath, Outcome};
use crate::route::{Dial, Failure, Purpose, Route};
use crate::tasks::sleep;
use crate::verbs::pairings;

/// How long the best route has to itself when nothing is known to be wrong.
const TCP_HEAD_START: Duration = Duration::from_millis(100);
const RDMA_HEAD_START: Duration = Duration::from_millis(400);
const LONGEST_WAIT_FOR_START: Duration = Duration::from_millis(500);
/// A route that has failed must pass more than one probe before a working path is given up for it.
const PROBES_TO_RETURN: usize = 4;

impl Local {
    pub(super) async fn dial(self: &Arc<Self>, dial: Dial) -> Outcome {
        let (peer, ours) = (dial.peer, self.inventory());
        let theirs = match self.current_address(&dial, &ours).await {
            Ok(address) => address,
            Err(obstacle) => {
                return Outcome::Dialled(Box::new(Dialled::hindered(peer, dial.purpose, obstacle)));
            }
        };
        let paired = pairings(&ours.address.rdma, &theirs.rdma).into_iter();
        let mut ways = Vec::from_iter(paired.map(|(reach, pairing)| Way::Rdma(reach, pairing)));
        if ours.address.tcp && theirs.tcp {
            let ips = self.ips_of(peer, &ours, &theirs).into_iter();
            ways.extend(ips.map(|to| Way::Tcp { to, small_packets: false }));
        }
        if ways.is_empty() {
            let reason = nothing_in_common(&ours.address, &theirs);
            return Outcome::Impossible { peer, host: theirs.host, reason };
        }
        let routes = Vec::from_iter(ways.iter().map(|way| way.route(&ours)));
        let order = Vec::from_iter(dial.order(&theirs.host, &routes).into_iter().map(|index| ways[index]));
        let head_start = match (&dial.purpose, order.first()) {
            (Purpose::Connect { suspect: None, .. }, Some(Way::Rdma(..))) => RDMA_HEAD_START,
            (Purpose::Connect { suspect: None, .. }, Some(Way::Tcp { .. })) => TCP_HEAD_START,
            _ => Duration::ZERO,
        };
        let (call, is_needed) =
            (self.call(peer, dial.incarnation, &theirs), matches!(dial.purpose, Purpose::Connect { .. }));
        let probes = if is_needed { 1 } else { PROBES_TO_RETURN };
        let (losses, mut path) = call.race(order.clone(), head_start, probes).await;
        let heard = call.heard().clone();
        let failure = |(way, cause): (&Way, io::Error)| Failure {
            route: way.route(&ours),
            cause: match way {
                Way::Tcp { to, .. } if heard.narrow.contains(to) => Failure::NARROW.into(),
                _ => cause.to_string(),
            },
        };
        let failures = Vec::from_iter(order.iter().zip(losses).map(failure));
        if is_needed && path.is_none() {
            let small = heard.narrow.iter().map(|&to| Way::Tcp { to, small_packets: true });
            (_, path) = call.race(small.collect(), TCP_HEAD_START, probes).await;
        }
        let is_expected = |way: &&Way| match **way {
            // With no way for its handshake, the rail has not been tried.
            Way::Rdma(reach, _) => reach.is_sure() && heard.accepted,
            Way::Tcp { to, .. } => ours.interface_towards(to).is_some_and(address::leads_to_other_hosts),
        };
        let expected = ways.iter().filter(is_expected).map(|way| way.route(&ours)).collect();
        let (presence, equals) = (call.presence(is_needed).await, self.equals(&ours, &ways));
        Outcome::Dialled(Box::new(Dialled {
            peer,
            purpose: dial.purpose,
            host: Some(theirs.host),
            routes,
            equals,
            expected,
            failures,
            obstacle: None,
            presence,
            path,
        }))
    }

    /// A survey first tells the peer of our new address, and so hears of any that the peer has.
    async fn current_address(self: &Arc<Self>, dial: &Dial, ours: &Inventory) -> Result<Address, String> {
        let unknown = |error| format!("asking the launcher for its address: {error}");
        if matches!(dial.purpose, Purpose::Survey) && ours.address.edition > 0 {
            let call = self.call(dial.peer, 0, &self.address_of(dial.peer).await.map_err(unknown)?);
            call.ask(Errand::News).await.map_err(|error| error.to_string())?;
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
    fn equals(&self, ours: &Inventory, ways: &[Way]) -> Vec<Route> {
        let device = |way| match way {
            Way::Rdma(_, pairing) => {
                let port = &ours.address.rdma[usize::from(pairing.near.port)];
                Some((&port.name, ("rdma", port.megabits)))
            }
            Way::Tcp { to, .. } => {
                let name = &ours.interface_towards(to)?.name;
                Some((name, ("tcp", self.locality.megabits(name)))).filter(|(_, (_, megabits))| *megabits > 0)
            }
        };
        let Some((_, best)) = device(ways[0]) else { return Vec::new() };
        let mut seen = FxHashSet::default();
        let is_equal =
            |way: &&Way| device(**way).is_some_and(|(name, speed)| speed == best && seen.insert(name));
        ways.iter().filter(is_equal).map(|way| way.route(ours)).collect()
    }
}

impl Call {
    /// Returns why each way before the path's has failed.
    async fn race(
        &self,
        ways: Vec<Way>,
        head_start: Duration,
        probes: usize,
    ) -> (Vec<io::Error>, Option<NewPath>) {
        let (mut losses, winner) =
            race(ways, head_start, |way, entrant| self.attempt(way, probes, entrant)).await;
        let Some(proven) = winner else { return (losses, None) };
        let path = self.confirm(proven).await.map_err(|cause| losses.push(cause)).ok();
        (losses, path)
    }
}

impl Way {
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
