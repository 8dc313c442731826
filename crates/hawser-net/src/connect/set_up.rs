//! The verbs calls that make a connection, and whether a wait for them says anything about its route.
//!
//! They are firmware commands. In a first all-to-all a host issues tens of thousands, so a connection may wait for
//! many seconds on a sound fabric. That must not count against its route. So a rank makes one call at a time, behind
//! the host's [`Turnstile`](crate::turnstile::Turnstile), and a dial's clock stands still meanwhile.
//!
//! On Ethernet, connecting a queue pair also resolves the peer's address, which blocks on a dead link. That wait
//! is *in doubt*, and counts, whenever the port is connecting nothing else either.

use std::collections::BTreeMap;
use std::future::poll_fn;
use std::io;
use std::net::Ipv6Addr;
use std::pin::pin;
use std::sync::{Arc, Mutex, MutexGuard};
use std::task::{Poll, Waker};
use std::time::{Duration, Instant};

use rustc_hash::{FxHashMap, FxHashSet};

use super::Shared;
use crate::executor::{sleep, timeout};
use crate::shm::Segment;
use crate::verbs::{Connection, Pairing};

/// A wait is in doubt after this, plus a few times what a connection has lately taken.
const SHORTEST_PATIENCE: Duration = Duration::from_millis(100);
const LONGEST_PATIENCE: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct SetUps {
    /// `None` for a process that is alone on its host.
    segment: Option<Arc<Segment>>,
    /// The tasks that want to make a call. It is the first one's turn.
    queue: Mutex<BTreeMap<u64, Option<Waker>>>,
    /// By port.
    paces: Mutex<FxHashMap<u8, Pace>>,
}

/// How connecting has lately gone on one Ethernet port.
#[derive(Default)]
struct Pace {
    last_success: Option<Instant>,
    each_takes: Duration,
    /// The addresses whose last connection failed.
    unresolved: FxHashSet<Ipv6Addr>,
}

impl Pace {
    fn is_in_doubt(&self, to: Ipv6Addr, began: Instant, now: Instant) -> bool {
        let patience = LONGEST_PATIENCE.min(SHORTEST_PATIENCE + 4 * self.each_takes);
        self.unresolved.contains(&to) || now - began.max(self.last_success.unwrap_or(began)) >= patience
    }
}

/// A place in [`SetUps::queue`].
struct Queued<'a>(&'a SetUps, u64);

impl Drop for Queued<'_> {
    fn drop(&mut self) {
        let mut queue = self.0.queue();
        queue.remove(&self.1);
        queue.values_mut().next().and_then(Option::take).into_iter().for_each(Waker::wake);
    }
}

impl SetUps {
    pub fn new(segment: Option<Arc<Segment>>) -> Self {
        Self { segment, ..Self::default() }
    }

    fn queue(&self) -> MutexGuard<'_, BTreeMap<u64, Option<Waker>>> {
        self.queue.lock().expect("no thread panics with the lock")
    }

    fn with_pace<T>(&self, port: u8, action: impl FnOnce(&mut Pace) -> T) -> T {
        action(self.paces.lock().expect("no thread panics with the lock").entry(port).or_default())
    }

    /// Runs `call`, which must wait for nothing but the adapter.
    async fn in_turn<T>(&self, adapter: &str, call: impl Future<Output = T>) -> T {
        let number = self.queue().last_key_value().map_or(0, |(last, _)| last + 1);
        self.queue().insert(number, None);
        let _queued = Queued(self, number);
        poll_fn(|context| {
            let mut queue = self.queue();
            queue.insert(number, Some(context.waker().clone()));
            if queue.keys().next() == Some(&number) { Poll::Ready(()) } else { Poll::Pending }
        })
        .await;
        // The call blocks this thread, so the handshakes and probes of others get a turn between any two.
        sleep(Duration::ZERO).await;
        let _pass = match &self.segment {
            Some(segment) => Some(segment.turnstile(adapter).enter().await),
            None => None,
        };
        call.await
    }

    /// Waits for a `call` that may block on a dead link, and tells `doubt` each time that begins or ends.
    async fn on_ethernet<T>(
        &self,
        (port, to): (u8, Ipv6Addr),
        call: impl Future<Output = io::Result<T>>,
        doubt: &mut impl Doubt,
    ) -> io::Result<T> {
        let (began, mut call, mut was_in_doubt) = (Instant::now(), pin!(call), false);
        let outcome = loop {
            if let Some(outcome) = timeout(SHORTEST_PATIENCE, &mut call).await {
                break outcome;
            }
            let is_in_doubt = self.with_pace(port, |pace| pace.is_in_doubt(to, began, Instant::now()));
            if std::mem::replace(&mut was_in_doubt, is_in_doubt) != is_in_doubt {
                doubt.set(is_in_doubt).await?;
            }
        };
        self.with_pace(port, |pace| match outcome {
            Ok(_) => {
                (pace.last_success, pace.each_takes) = (Some(Instant::now()), began.elapsed());
                pace.unresolved.remove(&to)
            }
            Err(_) => pace.unresolved.insert(to),
        });
        outcome
    }
}

/// What is told whether a wait for a connection is in doubt: the dial's clock, or the dialler.
pub(super) trait Doubt {
    fn set(&mut self, is_in_doubt: bool) -> impl Future<Output = io::Result<()>> + Send;
}

impl Shared {
    /// Makes a queue pair, and opens its port first if need be.
    pub(super) async fn begin_connection(&self, port: u8) -> io::Result<Connection> {
        let candidate = Arc::clone(&self.inventory().port(port.into())?.candidate);
        candidate.device.check_port(candidate.attributes.number)?;
        let create = async {
            let (open, began) = (self.open_port(port.into())?, Instant::now());
            let connection = open.begin_connection()?;
            // That was one command, and connecting takes three.
            self.set_ups.with_pace(port, |pace| pace.each_takes = 3 * began.elapsed());
            Ok(connection)
        };
        self.set_ups.in_turn(candidate.device.name(), create).await
    }

    /// Runs `call`, which connects a queue pair.
    pub(super) async fn connect_pair(
        &self,
        Pairing { near, far, .. }: Pairing,
        call: impl Future<Output = io::Result<Connection>>,
        doubt: &mut impl Doubt,
    ) -> io::Result<Connection> {
        let candidate = Arc::clone(&self.inventory().port(near.port.into())?.candidate);
        if candidate.attributes.ethernet {
            self.set_ups.on_ethernet((near.port, far.gid), call, doubt).await
        } else {
            self.set_ups.in_turn(candidate.device.name(), call).await
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wait_is_in_doubt_only_while_its_port_connects_nothing_or_its_address_has_failed() {
        let (to, began) = (Ipv6Addr::LOCALHOST, Instant::now());
        let after = |milliseconds| began + Duration::from_millis(milliseconds);
        let mut pace = Pace::default();
        assert!(!pace.is_in_doubt(to, began, after(50)) && pace.is_in_doubt(to, began, after(150)));
        pace.each_takes = Duration::from_millis(100);
        assert!(!pace.is_in_doubt(to, began, after(400)), "the firmware is slow");
        pace.last_success = Some(after(60_000));
        assert!(!pace.is_in_doubt(to, began, after(60_400)), "the queue is long, and moves");
        pace.unresolved.insert(to);
        assert!(pace.is_in_doubt(to, began, after(60_400)));
    }
}
