//! The routes to a host, which of them are down, and the order in which a dial prefers them.
//!
//! A route that has failed is *held down*: it is retried with exponential back-off. What one link learns about a
//! route applies to every rank of that host. There is no I/O here, and callers pass in the time.

use std::fmt;
use std::hash::BuildHasher;
use std::net::IpAddr;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use hawser_proto::Peer;
use rustc_hash::{FxBuildHasher, FxHashMap};
use serde::{Deserialize, Serialize};

/// A route that fails sooner than this after its return is flapping.
const STEADY_AFTER: Duration = Duration::from_secs(60);
const SHORTEST_HOLD: Duration = Duration::from_millis(1500);
/// With the time that a dial takes, this keeps every return within 15 s of the recovery.
const LONGEST_HOLD: Duration = Duration::from_secs(10);
/// For ports of different names that have never reached each other. On isolated rails, most pairs never will.
const LONGEST_HOLD_OF_GUESS: Duration = Duration::from_secs(300);

/// A link that damages so many frames, each within `SHUNNED_FOR` of the last, is left for that long. A dial cannot
/// tell whether it has healed, since it passes most handshakes all along.
const DAMAGE_LIMIT: u32 = 3;
const SHUNNED_FOR: Duration = Duration::from_secs(600);

/// The kinds of rail that have no connections.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Datagrams {
    Ud,
    Ofi,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Route {
    Datagrams {
        kind: Datagrams,
        port: String,
        far_port: Option<Box<str>>,
    },
    /// A reliable connection.
    Rdma {
        port: String,
        /// The peer's port, unless it has the same name.
        far_port: Option<Box<str>>,
    },
    /// The interface is the one on that address's subnet.
    Tcp {
        to: IpAddr,
        interface: Option<String>,
        /// Segments are kept small: the last resort on a route that drops full-sized packets.
        small_packets: bool,
    },
}

impl Route {
    pub fn rdma(port: &str, far_port: &str) -> Self {
        Self::Rdma { port: port.into(), far_port: (port != far_port).then(|| far_port.into()) }
    }

    pub fn datagrams(kind: Datagrams, port: &str, far_port: &str) -> Self {
        Self::Datagrams { kind, port: port.into(), far_port: (port != far_port).then(|| far_port.into()) }
    }

    pub fn is_tcp(&self) -> bool {
        matches!(self, Self::Tcp { .. })
    }

    pub fn is_ud(&self) -> bool {
        matches!(self, Self::Datagrams { kind: Datagrams::Ud, .. })
    }

    /// The local one, unless this is TCP.
    fn port(&self) -> Option<&str> {
        match self {
            Self::Rdma { port, .. } | Self::Datagrams { port, .. } => Some(port),
            Self::Tcp { .. } => None,
        }
    }

    /// Whether both leave through one port, or are TCP to one address.
    fn shares_link(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Tcp { to, .. }, Self::Tcp { to: other, .. }) => to == other,
            _ => self.port() == other.port(),
        }
    }

    pub fn is_rdma(&self) -> bool {
        matches!(self, Self::Rdma { .. })
    }

    pub fn transport(&self) -> &'static str {
        match self {
            Self::Rdma { .. } => "rdma",
            Self::Datagrams { kind: Datagrams::Ud, .. } => "ud",
            Self::Datagrams { kind: Datagrams::Ofi, .. } => "ofi",
            Self::Tcp { .. } => "tcp",
        }
    }
}

impl fmt::Display for Route {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Rdma { port, far_port: None } => out.write_str(port),
            Self::Rdma { port, far_port: Some(far_port) } => write!(out, "{port} (to {far_port})"),
            Self::Datagrams { kind, port, far_port } => {
                let kind = if *kind == Datagrams::Ud { "datagrams" } else { "libfabric" };
                match far_port {
                    Some(far_port) => write!(out, "{port} ({kind} to {far_port})"),
                    None => write!(out, "{port} ({kind})"),
                }
            }
            Self::Tcp { to, interface, small_packets } => {
                let tcp = if *small_packets { "TCP in small packets" } else { "TCP" };
                match interface {
                    Some(interface) => write!(out, "{interface} ({tcp})"),
                    None => write!(out, "{tcp} to {to}"),
                }
            }
        }
    }
}

#[derive(Clone, Debug)]
pub(crate) struct RouteFailure {
    pub route: Route,
    pub cause: String,
}

impl RouteFailure {
    pub const MTU_BLACK_HOLE: &str = "it drops full-sized packets; compare the MTUs along it";
}

/// Counts, for each route, the paths of the present outage that connected and then carried nothing.
#[derive(Clone, Debug, Default)]
pub(crate) struct Strikes(Vec<(Route, u32)>);

impl Strikes {
    pub fn add(&mut self, route: &Route) {
        match self.0.iter_mut().find(|(known, _)| known == route) {
            Some((_, count)) => *count += 1,
            None => self.0.push((route.clone(), 1)),
        }
    }

    pub fn forgive(&mut self, is_excused: impl Fn(&Route) -> bool) {
        self.0.retain(|(route, _)| !is_excused(route));
    }

    /// Not counting the first, which may have been a false alarm.
    pub fn against(&self, route: &Route) -> u32 {
        self.0.iter().find(|(known, _)| known == route).map_or(0, |(_, count)| count - 1)
    }
}

#[derive(Clone, Debug)]
pub(crate) enum Purpose {
    /// The link has no working path, and any route will do. The suspected route goes first, so that a false alarm
    /// changes nothing. Routes with more strikes go last, or one that passes only handshakes would always win.
    Connect { suspect: Option<Route>, strikes: Strikes },
    /// The path works but keeps stalling. Any other route will do that is up, or is down and `due` for a retry.
    /// Of those that are down, the one that has flapped least goes first.
    LeaveSlow { from: Route, due: Vec<Route> },
    /// The same, for a path that keeps changing bytes.
    LeaveDamaging { from: Route, due: Vec<Route> },
    /// The path works, but these routes are better. With none, the dial only lists the routes.
    Failback { to: Vec<Route> },
    /// The path is of datagrams, and is busy. Any reliable connection will do whose route is up, or is `due` for a retry.
    Promote { due: Vec<Route> },
    /// The path works, but either end's address has changed. The dial lists the routes again and makes no path.
    ListRoutes,
}

pub(crate) struct Dial {
    pub peer: Peer,
    pub incarnation: u32,
    pub purpose: Purpose,
    pub health: RouteHealth,
    /// Reliable connections go before unreliable datagrams, since the link has one or is to get one.
    pub prefers_connection: bool,
}

impl Dial {
    /// An RDMA route that keeps stalling may only be congested, as any other would be. So it is probed first, on a fresh
    /// queue pair, and if that loses no packets the dial makes no path.
    pub fn route_on_trial(&self, routes: &[Route]) -> Option<usize> {
        let Purpose::LeaveSlow { from, .. } = &self.purpose else { return None };
        routes.iter().position(|route| route == from && !from.is_tcp())
    }

    /// The indices of the `routes` to try, in order of preference. `routes` has the fastest first.
    pub fn order(&self, host: &str, routes: &[Route]) -> Vec<usize> {
        let down = |index: usize| self.health.is_down(host, &routes[index]);
        let mut order = Vec::from_iter(0..routes.len());
        match &self.purpose {
            Purpose::Connect { suspect, strikes } => order.sort_by_cached_key(|&index| {
                (strikes.against(&routes[index]), down(index), suspect.as_ref() != Some(&routes[index]))
            }),
            Purpose::LeaveSlow { from, due } | Purpose::LeaveDamaging { from, due } => {
                order.retain(|&index| {
                    routes[index] != *from && (!down(index) || due.contains(&routes[index]))
                });
                let flaps = |index: usize| self.health.with(host, &routes[index], |record| record.flaps);
                order.sort_by_cached_key(|&index| down(index).then(|| flaps(index)));
            }
            Purpose::Failback { to } => order.retain(|&index| to.contains(&routes[index])),
            Purpose::Promote { due } => order
                .retain(|&index| routes[index].is_rdma() && (!down(index) || due.contains(&routes[index]))),
            Purpose::ListRoutes => order.clear(),
        }
        order
    }
}

struct Record {
    route: Route,
    /// `None` while the route is down.
    up_since: Option<Duration>,
    /// How often the back-off has doubled: once for each flap, and once for each failed retry.
    doublings: u32,
    flaps: u32,
    held_until: Duration,
    /// The user has been told that it is down.
    is_reported: bool,
    /// It joins ports of different names, has never been up, and nobody waits to hear of its return.
    is_guess: bool,
}

impl Record {
    /// The jitter keeps a host's ranks from all trying at the same moment.
    fn hold(&mut self, now: Duration) {
        let longest = if self.is_guess { LONGEST_HOLD_OF_GUESS } else { LONGEST_HOLD };
        let longest = longest.min(SHORTEST_HOLD * (1 << self.doublings.min(8)));
        self.held_until = now + longest - longest / 1024 * (FxBuildHasher.hash_one(now) % 256) as u32;
    }
}

/// Stands for all routes that share its link. Otherwise traffic could move from a port's datagrams, which have our
/// checksums, to its connections, which may not.
struct DamageRecord {
    route: Route,
    count: u32,
    latest: Duration,
}

/// The routes that have ever failed, by host. Clones share the records.
#[derive(Clone, Default)]
pub(crate) struct RouteHealth {
    records: Arc<Mutex<FxHashMap<String, Vec<Record>>>>,
    damage: Arc<Mutex<FxHashMap<String, Vec<DamageRecord>>>>,
    /// For `hawser selftest`: the local devices of these count as down, and are not retried.
    pub barred: Arc<Vec<Route>>,
}

impl RouteHealth {
    pub fn is_down(&self, host: &str, route: &Route) -> bool {
        self.is_barred(route)
            || self.is_shunned(host, route)
            || self.with(host, route, |record| record.up_since.is_none()).unwrap_or(false)
    }

    fn is_barred(&self, route: &Route) -> bool {
        self.barred.iter().any(|barred| barred.shares_link(route))
    }

    /// Counts a damaged frame. Returns whether it is the first on that link.
    pub fn note_damage(&self, host: &str, route: &Route, now: Duration) -> bool {
        self.forgive_old_damage(host, route, now);
        let known = self.with_damage(host, route, |record| {
            (record.count, record.latest) = (record.count.saturating_add(1), now)
        });
        if known.is_none() {
            let record = DamageRecord { route: route.clone(), count: 1, latest: now };
            self.damage_table().entry(host.into()).or_default().push(record);
        }
        known.is_none()
    }

    /// Whether the route's link keeps changing bytes. It then counts as down, however well it connects.
    pub fn is_shunned(&self, host: &str, route: &Route) -> bool {
        self.with_damage(host, route, |record| record.count >= DAMAGE_LIMIT).unwrap_or(false)
    }

    fn forgive_old_damage(&self, host: &str, route: &Route, now: Duration) {
        self.with_damage(host, route, |record| {
            if now >= record.latest + SHUNNED_FOR {
                record.count = 0;
            }
        });
    }

    fn with_damage<T>(
        &self,
        host: &str,
        route: &Route,
        action: impl FnOnce(&mut DamageRecord) -> T,
    ) -> Option<T> {
        self.damage_table()
            .get_mut(host)?
            .iter_mut()
            .find(|record| record.route.shares_link(route))
            .map(action)
    }

    fn damage_table(&self) -> MutexGuard<'_, FxHashMap<String, Vec<DamageRecord>>> {
        self.damage.lock().expect("no thread panics with the lock")
    }

    /// Marks the route as down. However many links report one failure, it counts once.
    pub fn mark_down(&self, host: &str, route: &Route, now: Duration) {
        let known = self.with(host, route, |record| {
            if let Some(since) = record.up_since.take() {
                record.flaps = if now - since < STEADY_AFTER { record.flaps + 1 } else { 0 };
                record.doublings = record.flaps;
                record.hold(now);
            }
        });
        if known.is_none() {
            let mut record = Record {
                route: route.clone(),
                up_since: None,
                doublings: 0,
                flaps: 0,
                held_until: now,
                is_reported: false,
                is_guess: matches!(
                    route,
                    Route::Rdma { far_port: Some(_), .. }
                        | Route::Datagrams { kind: Datagrams::Ud, far_port: Some(_), .. }
                ),
            };
            record.hold(now);
            self.table().entry(host.into()).or_default().push(record);
        }
    }

    /// Notes that the route's failure is reported to the user. False if it has been already.
    pub fn mark_reported(&self, host: &str, route: &Route) -> bool {
        let update = |record: &mut Record| {
            record.is_guess = false;
            !std::mem::replace(&mut record.is_reported, true)
        };
        self.with(host, route, update).unwrap_or(false)
    }

    /// Marks the route as up. Returns whether its failure was reported, so that its return must be too.
    pub fn mark_up(&self, host: &str, route: &Route, now: Duration) -> bool {
        let update = |record: &mut Record| {
            record.up_since.get_or_insert(now);
            record.is_guess = false;
            std::mem::take(&mut record.is_reported)
        };
        !self.is_shunned(host, route) && self.with(host, route, update).unwrap_or(false)
    }

    /// The one failure that the user is told of when TCP is taken in place of RDMA. All ranks name the same route,
    /// whichever they tried first, so that it is told once.
    pub fn reason_for_tcp(
        &self,
        host: &str,
        routes: &[Route],
        failures: &[RouteFailure],
    ) -> Option<RouteFailure> {
        let down = routes.iter().filter(|route| !route.is_tcp() && self.is_down(host, route));
        let route = down.min_by_key(|route| (route.to_string().len(), route.to_string()))?;
        let failure = failures.iter().find(|failure| failure.route == *route).cloned();
        failure.or_else(|| Some(RouteFailure { route: route.clone(), cause: "it failed earlier".into() }))
    }

    /// Makes the route due for a retry at once.
    pub fn end_hold(&self, host: &str, route: &Route, now: Duration) {
        self.with(host, route, |record| record.held_until = now);
    }

    /// Whether to try the route now. For one that is down this starts the next back-off, so that only one link
    /// retries it. The others follow if it works.
    pub fn claim(&self, host: &str, route: &Route, now: Duration) -> bool {
        let claim = |record: &mut Record| {
            let due = record.up_since.is_none() && now >= record.held_until;
            if due {
                record.doublings += 1;
                record.hold(now);
            }
            due || record.up_since.is_some()
        };
        self.forgive_old_damage(host, route, now);
        !self.is_barred(route)
            && !self.is_shunned(host, route)
            && self.with(host, route, claim).unwrap_or(true)
    }

    /// The routes that are down and due for a retry, each claimed as by [`Self::claim`].
    pub fn claim_due(&self, host: &str, now: Duration) -> Vec<Route> {
        let mut routes =
            Vec::from_iter(self.table().get(host).into_iter().flatten().map(|record| record.route.clone()));
        routes.retain(|route| self.is_down(host, route) && self.claim(host, route, now));
        routes
    }

    fn with<T>(&self, host: &str, route: &Route, action: impl FnOnce(&mut Record) -> T) -> Option<T> {
        self.table().get_mut(host)?.iter_mut().find(|record| record.route == *route).map(action)
    }

    fn table(&self) -> MutexGuard<'_, FxHashMap<String, Vec<Record>>> {
        self.records.lock().expect("no thread panics with the lock")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn routes() -> [Route; 3] {
        ["a", "b", "c"].map(|port| Route::rdma(port, port))
    }

    /// Fails the route at `now`, and returns how long it is held down.
    fn hold(health: &RouteHealth, now: &mut Duration) -> f64 {
        let (route, start) = (&routes()[0], *now);
        (0..3).for_each(|_| health.mark_down("far", route, *now));
        while !health.claim("far", route, *now) {
            *now += Duration::from_millis(10);
        }
        assert!(!health.claim("far", route, *now), "two links tried at once");
        health.mark_up("far", route, *now);
        (*now - start).as_secs_f64()
    }

    #[test]
    fn each_flap_doubles_the_hold_up_to_a_limit_and_a_steady_minute_forgives_them() {
        let (health, mut now) = (RouteHealth::default(), Duration::ZERO);
        for longest in [1.5, 3.0, 6.0, 10.0, 10.0] {
            let held = hold(&health, &mut now);
            assert!(held >= 0.75 * longest && held <= longest + 0.01, "{held} for {longest}");
        }
        now += STEADY_AFTER;
        assert!(hold(&health, &mut now) < 1.6);
    }

    #[test]
    fn a_far_port_that_never_answered_says_nothing_of_the_others_and_is_seldom_retried() {
        let (health, twin, guess) = (RouteHealth::default(), Route::rdma("a", "a"), Route::rdma("a", "b"));
        health.mark_down("far", &guess, Duration::ZERO);
        assert!(!health.is_down("far", &twin));
        health.mark_down("far", &twin, Duration::ZERO);
        let tries_in_an_hour = |route| {
            (0..3600).filter(|second| health.claim("far", route, Duration::from_secs(*second))).count()
        };
        assert!(tries_in_an_hour(&twin) >= 360 && tries_in_an_hour(&guess) <= 25);
    }

    #[test]
    fn a_route_that_is_down_comes_last_for_that_host_but_is_still_tried() {
        let (health, routes) = (RouteHealth::default(), routes());
        health.mark_down("far", &routes[0], Duration::ZERO);
        let order = |host, purpose| {
            Dial { peer: Peer(1), incarnation: 2, purpose, health: health.clone(), prefers_connection: false }
                .order(host, &routes)
        };
        let connect = |suspect, struck: &[usize]| {
            let mut strikes = Strikes::default();
            struck.iter().for_each(|&index| strikes.add(&routes[index]));
            Purpose::Connect { suspect, strikes }
        };
        assert_eq!(order("other", connect(None, &[])), [0, 1, 2]);
        assert_eq!(order("far", connect(None, &[])), [1, 2, 0]);
        assert_eq!(order("far", connect(Some(routes[2].clone()), &[2])), [2, 1, 0]);
        assert_eq!(order("far", connect(Some(routes[2].clone()), &[1, 1, 2, 2])), [0, 2, 1]);
        let escape = |now| Purpose::LeaveSlow { from: routes[1].clone(), due: health.claim_due("far", now) };
        assert_eq!(order("far", escape(Duration::ZERO)), [2]);
        assert_eq!(order("far", escape(LONGEST_HOLD)), [2, 0]);
    }
}
