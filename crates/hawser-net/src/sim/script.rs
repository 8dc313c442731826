//! A [`Network`] whose peers are played by the test, byte by byte. Dials succeed and no path fails.

use std::any::Any;
use std::collections::{BTreeSet, VecDeque};
use std::io;
use std::os::fd::BorrowedFd;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use hawser_proto::Peer;

use super::Simulator;
use crate::Network;
use crate::rail::{Connector, ConnectorEvent, DialResult, Events, IoVec, NewPath, PathStatus, Rail};
use crate::route::{Dial, Route};

#[derive(Default)]
struct Stage {
    now: Duration,
    is_connectionless: bool,
    dials: Vec<Dial>,
    paths: BTreeSet<Peer>,
    written: VecDeque<(Peer, Vec<u8>)>,
    said: VecDeque<(Peer, Vec<u8>)>,
}

#[derive(Clone, Default)]
pub struct Script(Arc<Mutex<Stage>>);

impl Script {
    /// Its paths count as those of datagrams.
    pub fn connectionless() -> Self {
        Self(Arc::new(Mutex::new(Stage { is_connectionless: true, ..Stage::default() })))
    }

    /// The network of rank 0. Call it once.
    pub fn network(&self) -> Network {
        let clock = self.clone();
        let clock = Box::new(move || clock.stage().now);
        Network::new(
            Peer(0),
            vec![Box::new(self.clone())],
            Box::new(self.clone()),
            Simulator::PATIENCE,
            clock,
            None,
        )
    }

    pub fn advance(&self, time: Duration) {
        self.stage().now += time;
    }

    /// Takes the oldest write that the network has made.
    pub fn hear(&self) -> Option<(Peer, Vec<u8>)> {
        self.stage().written.pop_front()
    }

    /// The bytes arrive at the next poll, if the path is still open then.
    pub fn say(&self, from: Peer, bytes: Vec<u8>) {
        self.stage().said.push_back((from, bytes));
    }

    pub fn open_paths(&self) -> usize {
        self.stage().paths.len()
    }

    fn stage(&self) -> MutexGuard<'_, Stage> {
        self.0.lock().unwrap_or_else(|poisoned| poisoned.into_inner())
    }
}

impl Rail for Script {
    fn adopt(&mut self, peer: Peer, _: Box<dyn Any + Send>) -> io::Result<()> {
        assert!(self.stage().paths.insert(peer), "a rail has one path to a peer");
        Ok(())
    }

    fn close(&mut self, peer: Peer) {
        assert!(self.stage().paths.remove(&peer), "only open paths are closed");
    }

    unsafe fn write(&mut self, peer: Peer, iovecs: &[IoVec]) -> io::Result<usize> {
        // SAFETY: the caller vouches for the buffers, and nothing else runs while they are borrowed.
        let bytes = Vec::from_iter(
            iovecs.iter().map(|iovec| unsafe { std::slice::from_raw_parts(iovec.start, iovec.length) }),
        )
        .concat();
        let length = bytes.len();
        self.stage().written.push_back((peer, bytes));
        Ok(length)
    }

    fn poll(&mut self, events: &mut dyn Events) -> bool {
        let said = std::mem::take(&mut self.stage().said);
        for (peer, bytes) in said.iter().filter(|(peer, _)| self.stage().paths.contains(peer)) {
            events.received(*peer, bytes);
        }
        !said.is_empty()
    }

    fn check_path(&mut self, _: Peer) -> io::Result<PathStatus> {
        Ok(PathStatus::Moving)
    }

    fn stall_timeout(&self) -> Duration {
        crate::tcp::STALL_TIMEOUT
    }

    fn arm(&mut self, _: Duration) -> Option<Duration> {
        (!self.stage().said.is_empty()).then_some(Duration::ZERO)
    }

    fn is_connectionless(&self) -> bool {
        self.stage().is_connectionless
    }

    fn wait_fd(&self) -> Option<BorrowedFd<'_>> {
        None
    }
}

impl Connector for Script {
    fn dial(&mut self, dial: Dial) {
        self.stage().dials.push(dial);
    }

    fn has_events(&self) -> bool {
        !self.stage().dials.is_empty()
    }

    fn take_events(&mut self) -> Vec<ConnectorEvent> {
        let succeed = |Dial { peer, incarnation, purpose, .. }| {
            let (route, device) = (Route::rdma("script", "script"), "script".into());
            let (routes, host) = (vec![route.clone()], Some(format!("node{}", peer.0 / 100)));
            let path = Some(NewPath { peer, incarnation, rail: 0, connection: Box::new(()), route, device });
            let nothing = DialResult::not_attempted(peer, purpose, String::new());
            ConnectorEvent::Dialled(Box::new(DialResult {
                host,
                stripe_routes: routes.clone(),
                routes,
                obstacle: None,
                path,
                ..nothing
            }))
        };
        std::mem::take(&mut self.stage().dials).into_iter().map(succeed).collect()
    }
}
