//! Simulated devices for the real datagram rail. One loses, doubles and reorders packets, as unreliable datagrams may.
//! The other only reorders them, and has reads that finish in any order and outlive their paths, as libfabric's do.

use std::collections::BTreeMap;
use std::io;

use hawser_proto::Peer;
use hawser_sys::verbs::Rights;

use super::Simulator;
use super::world::{Transfer, World};
use crate::datagram::{Destination, Device, Prepared, Reader, Report, Resolution, Sleep};
use crate::rail::{Direction, IoVec, Registration, RemoteMemory};

/// What has reached one rank's device.
#[derive(Default)]
struct Inbox {
    packets: Vec<Vec<u8>>,
    /// Each with whether it has succeeded.
    reads: Vec<(u64, bool)>,
}

#[derive(Default)]
pub(super) struct Air {
    /// Each with the end that has sent it.
    packets: Vec<(usize, Vec<u8>)>,
    /// Each with its end and its id.
    reads: Vec<(usize, u64, Transfer)>,
    /// By rank and rail.
    inboxes: BTreeMap<(Peer, usize), Inbox>,
}

impl Air {
    pub fn has_mail(&self, rank: Peer) -> bool {
        self.inboxes
            .iter()
            .any(|((owner, _), inbox)| *owner == rank && inbox.packets.len() + inbox.reads.len() > 0)
    }
}

impl World {
    fn inbox(&mut self, end: usize) -> &mut Inbox {
        self.air.inboxes.entry((self.ends[end].owner, self.ends[end].rail)).or_default()
    }

    pub(super) fn carry_datagrams(&mut self) {
        for (end, mut packet) in std::mem::take(&mut self.air.packets) {
            let is_lossy = !self.has_reliable_datagrams;
            // A reliable device keeps trying for as long as its connection lasts. A real dial ends at its listener first.
            let is_early = !self.ends[end ^ 1].has_stream && !self.ends[end ^ 1].closed;
            let waits = !is_lossy
                && (is_early || self.is_blocked(end))
                && !self.ends[end].is_cut()
                && !self.ends[end].closed;
            if waits || self.one_in(8) {
                self.air.packets.push((end, packet));
            } else if !(self.is_blocked(end) || is_lossy && self.fault_one_in(16)) {
                if is_lossy && self.fault_one_in(32) {
                    self.air.packets.push((end, packet.clone()));
                }
                self.quiet_steps = 0;
                // SAFETY: it is ours.
                unsafe { self.corrupt(end, packet.as_mut_ptr(), packet.len()) };
                self.inbox(end ^ 1).packets.push(packet);
            }
        }
        for (end, id, mut read) in std::mem::take(&mut self.air.reads) {
            if self.dead.contains(&self.ends[end].owner) {
                continue;
            }
            assert!(self.allows_locally(end, &read), "memory was given back under a read");
            let is_allowed = self.allows(end, &read) && !self.dead.contains(&self.ends[end ^ 1].owner);
            if is_allowed && !(self.is_blocked(end) || self.is_blocked(end ^ 1) || self.one_in(2)) {
                let ((source, target), bytes) =
                    (read.source_and_target(), self.some_of(read.length - read.done));
                // SAFETY: both ranges are registered, and so their owners keep them valid.
                unsafe {
                    source.copy_to(target, bytes);
                    self.corrupt(end, target, bytes);
                }
                (read.done, self.quiet_steps) = (read.done + bytes, 0);
            }
            if is_allowed && read.done < read.length {
                self.air.reads.push((end, id, read));
            } else {
                self.inbox(end).reads.push((id, is_allowed));
            }
        }
    }
}

/// A destination's index is that of our end of the wire.
pub(super) struct FakeDevice {
    pub sim: Simulator,
    pub me: Peer,
    pub rail: usize,
    pub is_reliable: bool,
}

impl FakeDevice {
    fn inbox<T>(&self, action: impl FnOnce(&mut Inbox) -> T) -> T {
        action(self.sim.world().air.inboxes.entry((self.me, self.rail)).or_default())
    }
}

impl Drop for FakeDevice {
    fn drop(&mut self) {
        self.abort_reads();
    }
}

impl Device for FakeDevice {
    fn is_reliable(&self) -> bool {
        self.is_reliable
    }

    fn resolve(&mut self, _: &[u8], _: Option<Prepared>) -> io::Result<Resolution> {
        Err(io::Error::other("simulated dials have no addresses"))
    }

    fn forget(&mut self, destination: Destination) {
        self.sim.world().close(destination.index as usize);
    }

    fn send(&mut self, to: Destination, packet: &[u8]) -> bool {
        assert!(packet.len() <= to.packet_bytes as usize);
        let mut world = self.sim.world();
        let has_room = !world.one_in(64);
        world.air.packets.extend(has_room.then(|| (to.index as usize, packet.into())));
        has_room
    }

    fn poll(&mut self, report: &mut dyn FnMut(Report<'_>)) -> bool {
        let packets = self.inbox(|inbox| std::mem::take(&mut inbox.packets));
        packets.iter().for_each(|packet| report(Report::Packet(packet)));
        !packets.is_empty()
    }

    fn arm(&mut self) -> Sleep {
        if self.inbox(|inbox| inbox.packets.is_empty()) { Sleep::UntilEvent } else { Sleep::No }
    }

    fn reader(&mut self) -> Option<&mut dyn Reader> {
        self.is_reliable.then_some(self)
    }
}

impl Reader for FakeDevice {
    unsafe fn register(&mut self, memory: IoVec, rights: Rights) -> Option<Box<dyn Registration>> {
        super::fake::register(&self.sim, (self.me, self.rail), memory, rights)
    }

    fn longest_read(&self) -> usize {
        32 << 10
    }

    unsafe fn read(
        &mut self,
        id: u64,
        from: Destination,
        remote: RemoteMemory,
        local: IoVec,
        key: u64,
    ) -> io::Result<bool> {
        let (mut world, IoVec { start, length }) = (self.sim.world(), local);
        let read = Transfer {
            direction: Direction::Read,
            remote,
            local: start.expose_provenance(),
            key: Some(key),
            length,
            done: 0,
        };
        let has_room = !world.one_in(16);
        world.air.reads.extend(has_room.then_some((from.index as usize, id, read)));
        Ok(has_room)
    }

    fn poll_reads(&mut self, ended: &mut dyn FnMut(u64, io::Result<()>)) -> bool {
        let reads = self.inbox(|inbox| std::mem::take(&mut inbox.reads));
        for &(id, has_succeeded) in &reads {
            ended(id, if has_succeeded { Ok(()) } else { Err(io::ErrorKind::PermissionDenied.into()) });
        }
        !reads.is_empty()
    }

    fn abort_reads(&mut self) {
        self.inbox(|inbox| inbox.reads.clear());
        let World { air, ends, .. } = &mut *self.sim.world();
        air.reads.retain(|(end, ..)| (ends[*end].owner, ends[*end].rail) != (self.me, self.rail));
    }
}
