//! A rank's view of the simulated world: its rails, its connector and its registrations.

use std::any::Any;
use std::collections::BTreeMap;
use std::io;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::Duration;

use hawser_proto::Peer;
use hawser_sys::verbs::Rights;

use super::Simulator;
use super::world::{End, Mail, Registered, Transfer};
use crate::datagram::{Destination, Socket};
use crate::lane::Lane;
use crate::places::Places;
use crate::rail::{
    Connector, ConnectorEvent, DialResult, Direction, Events, Fence, IoVec, LEAST_READ_BYTES, NewPath,
    PathStatus, Rail, Rdma, Registration, RemoteMemory,
};
use crate::route::{Dial, Route};

const TRANSFERS_PER_PATH: usize = 3;
const TRANSFER_BYTES: usize = 64 << 10;

/// Dropping it closes its end of the wire.
struct FakeConnection {
    sim: Simulator,
    end: usize,
}

impl Drop for FakeConnection {
    fn drop(&mut self) {
        self.sim.world().close(self.end);
    }
}

pub(super) struct FakeRail {
    sim: Simulator,
    me: Peer,
    index: usize,
    paths: BTreeMap<Peer, FakeConnection>,
}

impl FakeRail {
    pub fn new(sim: Simulator, me: Peer, index: usize) -> Self {
        Self { sim, me, index, paths: BTreeMap::new() }
    }

    /// Hands over `bytes` in arbitrary pieces, some of them straight into the user's buffer.
    fn deliver(&self, peer: Peer, mut bytes: &[u8], events: &mut dyn Events) {
        while !bytes.is_empty() {
            let mut length = self.sim.world().some_of(bytes.len());
            let direct = self.sim.world().one_in(2);
            if let Some(target) = events.bulk_target(peer).filter(|_| direct) {
                length = length.min(target.length);
                // SAFETY: the target is writable until the next event.
                unsafe { target.start.copy_from(bytes.as_ptr(), length) };
                events.placed(peer, length);
            } else {
                events.received(peer, &bytes[..length]);
            }
            bytes = &bytes[length..];
        }
    }
}

impl Drop for FakeRail {
    fn drop(&mut self) {
        self.sim.world().fence_all(self.me, self.index);
    }
}

impl Rail for FakeRail {
    fn adopt(&mut self, peer: Peer, connection: Box<dyn Any + Send>) -> io::Result<()> {
        let connection: FakeConnection =
            *connection.downcast().expect("a fake rail is given fake connections");
        self.sim.world().ends[connection.end].adopted = true;
        assert!(self.paths.insert(peer, connection).is_none(), "a rail has one path to a peer");
        Ok(())
    }

    fn close(&mut self, peer: Peer) {
        self.paths.remove(&peer).expect("only open paths are closed");
    }

    unsafe fn write(&mut self, peer: Peer, iovecs: &[IoVec]) -> io::Result<usize> {
        let end = &mut self.sim.world().ends[self.paths[&peer].end];
        if let Some(kind) = end.error {
            return Err(kind.into());
        }
        end.unacknowledged = true;
        let before = end.outgoing.len();
        for iovec in iovecs {
            let length = iovec.length.min(end.capacity - end.outgoing.len());
            // SAFETY: the caller vouches for the buffer, and nothing else runs while it is borrowed.
            end.outgoing.extend(unsafe { std::slice::from_raw_parts(iovec.start, length) });
            end.blocked = length < iovec.length;
        }
        Ok(end.outgoing.len() - before)
    }

    fn poll(&mut self, events: &mut dyn Events) -> bool {
        let mut happened = false;
        for (&peer, path) in &self.paths {
            let (bytes, transferred, error) = {
                let End { arrived, finished, error, .. } = &mut self.sim.world().ends[path.end];
                (Vec::from(std::mem::take(arrived)), std::mem::take(finished), *error)
            };
            happened |= !bytes.is_empty() || !transferred.is_empty() || error.is_some();
            self.deliver(peer, &bytes, events);
            transferred.into_iter().for_each(|bytes| events.transferred(peer, bytes));
            if let Some(kind) = error {
                events.failed(peer, kind.into());
            }
        }
        happened
    }

    fn check_path(&mut self, peer: Peer) -> io::Result<PathStatus> {
        Ok(self.sim.world().check_path(self.paths[&peer].end))
    }

    fn stall_timeout(&self) -> Duration {
        let is_rdma = self.index < self.sim.world().rdma_rails;
        if is_rdma { crate::verbs::STALL_TIMEOUT } else { crate::tcp::STALL_TIMEOUT }
    }

    fn arm(&mut self, _: Duration) -> Option<Duration> {
        let world = self.sim.world();
        self.paths.values().any(|path| world.ends[path.end].has_event()).then_some(Duration::ZERO)
    }

    fn wait_fd(&self) -> Option<BorrowedFd<'_>> {
        None
    }

    fn rdma(&mut self) -> Option<&mut dyn Rdma> {
        let can_read = self.index < self.sim.world().rdma_rails;
        can_read.then_some(self)
    }
}

impl Rdma for FakeRail {
    fn zero_copy_bytes(&self) -> usize {
        LEAST_READ_BYTES
    }

    fn confirms_writes(&self) -> bool {
        true
    }

    unsafe fn register(&mut self, memory: IoVec, rights: Rights) -> Option<Box<dyn Registration>> {
        register(&self.sim, (self.me, self.index), memory, rights)
    }

    unsafe fn start(
        &mut self,
        peer: Peer,
        direction: Direction,
        remote: RemoteMemory,
        local: IoVec,
        key: Option<u64>,
    ) -> io::Result<usize> {
        let transfers = &mut self.sim.world().ends[self.paths[&peer].end].transfers;
        let (address, mut started) = (local.start.expose_provenance(), 0);
        while started < local.length && transfers.len() < TRANSFERS_PER_PATH {
            let (remote, length) = (remote.plus(started), TRANSFER_BYTES.min(local.length - started));
            transfers.push_back(Transfer {
                direction,
                remote,
                local: address + started,
                key,
                length,
                done: 0,
            });
            started += length;
        }
        Ok(started)
    }

    fn close_and_fence(&mut self, peer: Peer) -> Fence {
        let end = self.paths[&peer].end;
        self.close(peer);
        self.sim.world().fence(end);
        Fence::Finished
    }
}

pub(super) fn register(
    sim: &Simulator,
    (owner, rail): (Peer, usize),
    memory: IoVec,
    rights: Rights,
) -> Option<Box<dyn Registration>> {
    let mut world = sim.world();
    if world.fault_one_in(8) {
        return None;
    }
    // It has bits that a key of 32 would lose.
    world.last_key += 1 << 32 | 1;
    let (key, start) = (world.last_key, memory.start.expose_provenance());
    world.registered.insert(key, Registered { owner, rail, addresses: start..start + memory.length, rights });
    Some(Box::new(FakeRegistration { sim: sim.clone(), key }))
}

struct FakeRegistration {
    sim: Simulator,
    key: u64,
}

impl Registration for FakeRegistration {
    fn local_key(&self) -> u64 {
        self.key
    }

    fn remote(&self, byte: *mut u8) -> RemoteMemory {
        RemoteMemory { address: byte.expose_provenance() as u64, key: self.key }
    }
}

impl Drop for FakeRegistration {
    fn drop(&mut self) {
        self.sim.world().registered.remove(&self.key);
    }
}

pub(super) struct FakeConnector {
    pub sim: Simulator,
    pub me: Peer,
    /// Those of the rails after TCP.
    pub sockets: Vec<Arc<Socket>>,
}

impl FakeConnector {
    fn path(&self, end: usize) -> NewPath {
        let mut world = self.sim.world();
        world.ends[end].has_stream = true;
        let End { rail, lane, incarnation, .. } = world.ends[end];
        let (peer, route) = (world.ends[end ^ 1].owner.on_lane(lane), world.route(rail));
        let socket = rail.checked_sub(world.rdma_rails + 1).map(|index| &self.sockets[index]);
        drop(world);
        let to = Destination { index: end as u32, detail: 0, packet_bytes: 4096 << (end / 2 % 3) };
        let connection: Box<dyn Any + Send> = match socket {
            Some(socket) => Box::new(socket.begin(end as u64 / 2, to)),
            None => Box::new(FakeConnection { sim: self.sim.clone(), end }),
        };
        NewPath { peer, incarnation, rail, connection, route, device: format!("sim{rail}") }
    }
}

impl Connector for FakeConnector {
    fn wants_checksums(&self, route: &Route) -> bool {
        !route.is_rdma() || self.sim.world().corrupts
    }

    fn host_of(&self, peer: Peer) -> Option<String> {
        Some(format!("host{}", peer.rank().0))
    }

    fn places(&self) -> Places {
        self.sim.world().places[self.me.index()].clone()
    }

    fn dial(&mut self, dial: Dial) {
        self.sim.world().dials.push((self.me, dial));
    }

    fn has_events(&self) -> bool {
        !self.sim.world().mailboxes[self.me.index()].is_empty()
    }

    fn take_events(&mut self) -> Vec<ConnectorEvent> {
        let mail = std::mem::take(&mut self.sim.world().mailboxes[self.me.index()]);
        let outcome = |mail| match mail {
            Mail::Accepted { end, place } => ConnectorEvent::Accepted(self.path(end), place),
            Mail::Dialled { outcome, end } => ConnectorEvent::Dialled(Box::new(DialResult {
                path: end.map(|end| self.path(end)),
                ..*outcome
            })),
        };
        mail.into_iter().map(outcome).collect()
    }
}
