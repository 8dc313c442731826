//! The simulated wires, dials and devices, and the faults that befall them.

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::time::Duration;

use fastrand::Rng;
use hawser_proto::Peer;
use hawser_sys::verbs::Rights;

use super::Fault;
use super::datagrams::Air;
use crate::lane::Lane;
use crate::places::{Place, Places};
use crate::rail::{DialResult, Direction, PathStatus, PeerStatus, RemoteMemory};
use crate::route::{Datagrams, Dial, Purpose, Route, RouteFailure};

/// After this many steps in which nothing moved, time passes faster.
const LULL_STEPS: u32 = 6;

/// One end of a wire. The other has the same index with the lowest bit flipped.
pub(super) struct End {
    pub owner: Peer,
    pub rail: usize,
    pub lane: usize,
    pub incarnation: u32,
    pub adopted: bool,
    /// For datagrams: its owner has heard of it.
    pub has_stream: bool,
    pub closed: bool,
    /// Written here and still on the wire, of which there is room for `capacity`.
    pub outgoing: VecDeque<u8>,
    pub capacity: usize,
    pub blocked: bool,
    pub arrived: VecDeque<u8>,
    pub transfers: VecDeque<Transfer>,
    pub finished: Vec<usize>,
    is_fenced: bool,
    /// Nothing more gets from here to the other end.
    cut: bool,
    /// Its retries never run out, so only a liveness check shows a cut.
    mute: bool,
    /// Until then nothing moves, though nothing is lost.
    congested_until: Duration,
    /// Something has been written since both directions last worked.
    pub unacknowledged: bool,
    pub error: Option<io::ErrorKind>,
}

pub(super) struct Transfer {
    pub direction: Direction,
    pub remote: RemoteMemory,
    pub local: usize,
    /// `None` if the rail copies.
    pub key: Option<u64>,
    pub length: usize,
    pub done: usize,
}

impl Transfer {
    /// Where the rest comes from, and where it goes.
    pub fn source_and_target(&self) -> (*const u8, *mut u8) {
        let (local, remote) = (self.local + self.done, self.remote.address as usize + self.done);
        let (source, target) =
            if self.direction == Direction::Read { (remote, local) } else { (local, remote) };
        (std::ptr::with_exposed_provenance(source), std::ptr::with_exposed_provenance_mut(target))
    }
}

/// Data of a path that has closed, still on its way to the memory of that end. As with a cache of registrations, only
/// a fence stops it.
struct LateWrite {
    end: usize,
    into: usize,
    bytes: Vec<u8>,
}

pub(super) struct Registered {
    pub owner: Peer,
    pub rail: usize,
    pub addresses: std::ops::Range<usize>,
    pub rights: Rights,
}

pub(super) enum Mail {
    Accepted { end: usize, place: Option<Place> },
    Dialled { outcome: Box<DialResult>, end: Option<usize> },
}

pub(super) struct World {
    pub rng: Rng,
    pub now: Duration,
    pub rdma_rails: usize,
    pub faulty: bool,
    pub cuts: usize,
    /// Seeded faults change bytes too, and RDMA has checksums.
    pub corrupts: bool,
    pub changed_bytes: usize,
    pub ends: Vec<End>,
    pub dials: Vec<(Peer, Dial)>,
    pub mailboxes: Vec<Vec<Mail>>,
    pub places: Vec<Places>,
    pub registered: BTreeMap<u64, Registered>,
    pub last_key: u64,
    /// Ends that may still have something to do.
    active: Vec<usize>,
    in_transit: Vec<(Peer, Mail)>,
    late_writes: Vec<LateWrite>,
    /// One step in this many has a fault.
    fault_period: u32,
    /// For each rail, what a test has done to it.
    pub rail_faults: Vec<Option<Fault>>,
    /// For each rail, what a seeded fault has done to it, and until when.
    outages: Vec<(Fault, Duration)>,
    pub stopped_until: Vec<Duration>,
    pub dead: Vec<Peer>,
    pub dials_made: usize,
    pub quiet_steps: u32,
    pub has_reliable_datagrams: bool,
    pub air: Air,
}

impl End {
    pub fn is_cut(&self) -> bool {
        self.cut
    }

    pub fn has_event(&self) -> bool {
        let news = !self.arrived.is_empty() || !self.finished.is_empty() || self.error.is_some();
        self.adopted && !self.closed && (news || self.blocked && self.outgoing.len() < self.capacity)
    }
}

impl World {
    pub fn new(seed: u64, ranks: usize, rdma_rails: usize) -> Self {
        let mut rng = Rng::with_seed(seed);
        Self {
            fault_period: 1 << rng.u32(2..7),
            rng,
            now: Duration::ZERO,
            rdma_rails,
            faulty: false,
            cuts: 0,
            corrupts: false,
            changed_bytes: 0,
            ends: Vec::new(),
            dials: Vec::new(),
            mailboxes: (0..ranks).map(|_| Vec::new()).collect(),
            places: (0..ranks).map(|_| Places::default()).collect(),
            registered: BTreeMap::new(),
            last_key: 0,
            active: Vec::new(),
            in_transit: Vec::new(),
            late_writes: Vec::new(),
            rail_faults: vec![None; rdma_rails + 1],
            outages: vec![(Fault::Silent, Duration::ZERO); rdma_rails + 1],
            stopped_until: vec![Duration::ZERO; ranks],
            dead: Vec::new(),
            dials_made: 0,
            quiet_steps: 0,
            has_reliable_datagrams: false,
            air: Air::default(),
        }
    }

    pub fn add_datagram_rails(&mut self, rails: usize, reliable: bool) {
        self.has_reliable_datagrams = reliable;
        self.rail_faults.resize(self.rdma_rails + 1 + rails, None);
        self.outages.resize(self.rail_faults.len(), (Fault::Silent, Duration::ZERO));
    }

    /// In the order of a dial's preference.
    fn rails_for(&self, dial: &Dial) -> Vec<usize> {
        let mut lists = [self.rdma_rails + 1..self.rail_faults.len(), 0..self.rdma_rails];
        lists.rotate_left((dial.prefers_connection && !self.has_reliable_datagrams).into());
        lists.into_iter().flatten().chain([self.rdma_rails]).collect()
    }

    pub fn route(&self, rail: usize) -> Route {
        let name = format!("sim{rail}");
        if rail < self.rdma_rails {
            Route::rdma(&name, &name)
        } else if rail > self.rdma_rails {
            Route::datagrams(
                if self.has_reliable_datagrams { Datagrams::Ofi } else { Datagrams::Ud },
                &name,
                &name,
            )
        } else {
            Route::Tcp {
                to: std::net::Ipv4Addr::UNSPECIFIED.into(),
                interface: Some(name),
                small_packets: false,
            }
        }
    }

    pub fn one_in(&mut self, chances: u32) -> bool {
        self.rng.u32(..chances) == 0
    }

    pub fn fault_one_in(&mut self, chances: u32) -> bool {
        self.faulty && self.one_in(chances)
    }

    /// Up to `limit`: all of it half the time, and otherwise as often a few bytes as many.
    pub fn some_of(&mut self, limit: usize) -> usize {
        let scale = 2 << self.rng.u32(..20);
        if self.rng.bool() { limit } else { self.rng.usize(1..scale).min(limit) }
    }

    pub fn is_woken(&self, rank: Peer) -> bool {
        let mut ends = self.active.iter().map(|&end| &self.ends[end]);
        !self.mailboxes[rank.index()].is_empty()
            || self.air.has_mail(rank)
            || ends.any(|end| end.owner == rank && end.has_event())
    }

    pub fn connections_of(&self, rank: Peer) -> Vec<Peer> {
        let own = self.active.iter().filter(|&&end| self.ends[end].owner == rank && !self.ends[end].closed);
        own.map(|end| self.ends[end ^ 1].owner).collect()
    }

    pub fn is_running(&self, rank: Peer) -> bool {
        self.now >= self.stopped_until[rank.index()] && !self.dead.contains(&rank)
    }

    fn fault_on(&self, rail: usize) -> Option<Fault> {
        let (fault, until) = self.outages[rail];
        self.rail_faults[rail].or((self.faulty && self.now < until).then_some(fault))
    }

    fn is_slow(&self, rail: usize) -> bool {
        matches!(self.fault_on(rail), Some(Fault::Crawl | Fault::Congested))
    }

    fn drops(&self, rail: usize, from: Peer) -> bool {
        match self.fault_on(rail) {
            Some(Fault::Silent | Fault::Refuses) => true,
            Some(Fault::OneWay { from: mute }) => from == mute,
            Some(Fault::Crawl | Fault::Congested | Fault::Hollow | Fault::Resets | Fault::Corrupts)
            | None => false,
        }
    }

    /// Whether nothing gets from this end to the other just now.
    pub fn is_blocked(&self, index: usize) -> bool {
        let end = &self.ends[index];
        let crawls = self.is_slow(end.rail) && self.now.as_millis() % 300 > 50;
        let is_hollow = matches!(self.fault_on(end.rail), Some(Fault::Hollow | Fault::Resets));
        end.cut || crawls || is_hollow || self.now < end.congested_until || self.drops(end.rail, end.owner)
    }

    fn works_both_ways(&self, index: usize) -> bool {
        !(self.is_blocked(index) || self.is_blocked(index ^ 1) || self.ends[index ^ 1].closed)
    }

    /// An adapter sends its own probes. A kernel knows only about what has been written.
    pub fn check_path(&self, index: usize) -> PathStatus {
        let end = &self.ends[index];
        if end.rail == self.rdma_rails && !end.unacknowledged {
            PathStatus::Idle
        } else if self.works_both_ways(index) {
            PathStatus::Moving
        } else {
            PathStatus::Stuck
        }
    }

    pub fn step(&mut self) {
        self.quiet_steps += 1;
        let longest_micros = if self.quiet_steps > LULL_STEPS { 40_000 } else { 2000 };
        self.now += Duration::from_micros(self.rng.u64(..longest_micros));
        if self.fault_one_in(self.fault_period) {
            self.inject();
        }
        for (from, dial) in std::mem::take(&mut self.dials) {
            let answers = self.now >= self.stopped_until[dial.peer.rank().index()];
            if answers && self.one_in(3) { self.connect(from, dial) } else { self.dials.push((from, dial)) }
        }
        for (rank, mail) in std::mem::take(&mut self.in_transit) {
            if self.one_in(3) {
                self.mailboxes[rank.index()].push(mail)
            } else {
                self.in_transit.push((rank, mail))
            }
        }
        for place in 0..self.active.len() {
            let end = self.active[place];
            if !self.one_in(4) {
                self.carry(end);
                self.transfer(end);
            }
            if self.ends[end].outgoing.is_empty() && self.works_both_ways(end) {
                self.ends[end].unacknowledged = false;
            }
        }
        self.carry_datagrams();
        self.active.retain(|&end| !self.ends[end].closed);
        if self.one_in(100)
            && let Some(LateWrite { end, into, bytes }) = self.late_writes.pop()
            && !self.ends[end].is_fenced
            && !self.dead.contains(&self.ends[end].owner)
        {
            // SAFETY: the owner keeps the memory until it has fenced that end.
            unsafe { bytes.as_ptr().copy_to(std::ptr::with_exposed_provenance_mut(into), bytes.len()) };
        }
    }

    fn inject(&mut self) {
        let rank = Peer(self.rng.u32(..self.mailboxes.len() as u32));
        let until = self.now + Duration::from_millis(self.rng.u64(..1500));
        let fault = [Fault::Silent, Fault::OneWay { from: rank }, Fault::Crawl][self.rng.usize(..3)];
        match self.rng.u8(..32) {
            0 | 1 => self.outages[self.rng.usize(..=self.rail_faults.len() - 1)] = (fault, until),
            2 => self.outages[..self.rdma_rails].fill((fault, until)),
            3 => self.stopped_until[rank.index()] = until,
            4 | 5 => {
                return self
                    .rng
                    .choice(&self.active)
                    .map_or((), |&end| self.ends[end].congested_until = until);
            }
            _ => {}
        }
        let Some(&index) = self.rng.choice(&self.active) else { return };
        self.cuts += 1;
        self.ends[index ^ 1].cut |= self.rng.bool();
        let end = &mut self.ends[index];
        match self.rng.u8(..3) {
            // Completed but lost: only a later write will tell.
            0 => {
                end.outgoing.clear();
                end.cut = true;
            }
            // Failed, though all or part of it is delivered.
            1 => end.error = Some(io::ErrorKind::TimedOut),
            _ => end.cut = true,
        }
    }

    fn connect(&mut self, from: Peer, dial: Dial) {
        self.dials_made += 1;
        let (to, host) = (dial.peer.rank(), format!("host{}", dial.peer.rank().0));
        let rails = self.rails_for(&dial);
        let routes = Vec::from_iter(rails.iter().map(|&rail| self.route(rail)));
        let (mut failures, mut end, refused) = (Vec::new(), None, self.dead.contains(&to));
        let mut is_full = false;
        let mut order = dial.order(&host, &routes);
        match dial.route_on_trial(&routes) {
            Some(index) if matches!(self.fault_on(rails[index]), None | Some(Fault::Congested)) => {
                order.clear()
            }
            Some(index) => {
                failures.push(RouteFailure { route: routes[index].clone(), cause: "it loses packets".into() })
            }
            None => {}
        }
        for rail in order.into_iter().map(|index| rails[index]) {
            if refused || self.drops(rail, from) || self.drops(rail, to) || self.fault_one_in(6) {
                failures.push(RouteFailure { route: self.route(rail), cause: "no answer".into() });
                continue;
            }
            let (places, dialler) = (&self.places[to.index()], from.on_lane(dial.peer.lane()));
            let place = match dial.purpose {
                _ if rail > self.rdma_rails => Some(None),
                Purpose::Promote { .. } => places.try_take_for_promotion(dialler).map(Some),
                _ => places.try_take(dialler).map(Some),
            };
            let Some(place) = place else {
                (failures, is_full) = (Vec::new(), true);
                break;
            };
            let (near, far) = (self.add_end(from, rail, &dial), self.add_end(to, rail, &dial));
            if self.fault_one_in(12) {
                self.close(far);
            } else {
                self.in_transit.push((to, Mail::Accepted { end: far, place }));
            }
            if self.fault_one_in(12) {
                self.close(near);
            } else {
                end = Some(near);
            }
            break;
        }
        let all_have = |fault| rails.iter().all(|&rail| self.fault_on(rail) == Some(fault));
        let peer_status = match () {
            () if is_full => PeerStatus::Full,
            () if refused => PeerStatus::Dead,
            () if all_have(Fault::Refuses) => PeerStatus::Refuses,
            () if all_have(Fault::Silent) => PeerStatus::Silent,
            () => PeerStatus::Alive,
        };
        let (purpose, host, stripe_routes) =
            (dial.purpose, Some(host), routes.iter().filter(|route| route.is_rdma()).cloned().collect());
        let outcome = DialResult {
            peer: dial.peer,
            purpose,
            host,
            expected: routes.clone(),
            routes,
            stripe_routes,
            failures,
            obstacle: None,
            peer_status,
            path: None,
        };
        self.in_transit.push((from, Mail::Dialled { outcome: Box::new(outcome), end }));
    }

    pub fn kill(&mut self, rank: Peer) {
        self.dead.push(rank);
        for end in self.active.clone() {
            if self.ends[end].owner == rank {
                self.close(end);
            }
        }
    }

    fn add_end(&mut self, owner: Peer, rail: usize, dial: &Dial) -> usize {
        self.active.push(self.ends.len());
        self.ends.push(End {
            owner,
            rail,
            lane: dial.peer.lane(),
            incarnation: dial.incarnation,
            adopted: false,
            has_stream: false,
            closed: false,
            outgoing: VecDeque::new(),
            capacity: 1 << self.rng.u32(12..21),
            blocked: false,
            arrived: VecDeque::new(),
            transfers: VecDeque::new(),
            finished: Vec::new(),
            is_fenced: false,
            cut: false,
            mute: self.rng.bool(),
            congested_until: Duration::ZERO,
            unacknowledged: false,
            error: None,
        });
        self.ends.len() - 1
    }

    /// Only TCP tells the other end, and only over a working wire. An adapter has mostly sent its last bytes by now.
    pub fn close(&mut self, index: usize) {
        if let Some(late) = self.ends[index].transfers.pop_front().filter(|late| self.allows(index, late))
            && (late.key.is_some() || late.direction == Direction::Write)
        {
            let (source, into) = late.source_and_target();
            // SAFETY: the range is valid, and nothing else runs while it is borrowed.
            let bytes = unsafe { std::slice::from_raw_parts(source, late.length - late.done) }.to_vec();
            let end = index ^ usize::from(late.direction == Direction::Write);
            self.late_writes.push(LateWrite { end, into: into.expose_provenance(), bytes });
        }
        self.ends[index].transfers.clear();
        let heard = !self.is_blocked(index);
        if self.ends[index].rail < self.rdma_rails && !self.ends[index].outgoing.is_empty() && !self.one_in(8)
        {
            self.carry(index);
        }
        let end = &mut self.ends[index];
        (end.closed, end.outgoing, end.arrived) = (true, VecDeque::new(), VecDeque::new());
        if end.rail == self.rdma_rails && heard {
            self.ends[index ^ 1].error.get_or_insert(io::ErrorKind::UnexpectedEof);
        }
    }

    pub fn fence(&mut self, index: usize) {
        self.ends[index].is_fenced = true;
    }

    /// For a device that is closed.
    pub fn fence_all(&mut self, owner: Peer, rail: usize) {
        self.ends.iter_mut().for_each(|end| end.is_fenced |= (end.owner, end.rail) == (owner, rail));
    }

    /// Whether what `index` sends can arrive. If it cannot, its retries may run out.
    fn gets_through(&mut self, index: usize, needs_answer: bool) -> bool {
        let lost = self.is_blocked(index)
            || self.ends[index ^ 1].closed
            || needs_answer && self.is_blocked(index ^ 1);
        if !lost {
            self.quiet_steps = 0;
        } else if matches!(self.fault_on(self.ends[index].rail), Some(Fault::Resets | Fault::Refuses)) {
            self.ends[index].error.get_or_insert(io::ErrorKind::ConnectionReset);
        } else if !self.ends[index].mute && !self.is_slow(self.ends[index].rail) && self.one_in(16) {
            self.ends[index].error.get_or_insert(io::ErrorKind::TimedOut);
        }
        !lost
    }

    fn carry(&mut self, index: usize) {
        if self.ends[index].outgoing.is_empty() || !self.gets_through(index, false) {
            return;
        }
        let length = self.some_of(self.ends[index].outgoing.len());
        let outgoing = &mut self.ends[index].outgoing;
        let mut bytes = outgoing.make_contiguous()[..length].to_vec();
        outgoing.drain(..length);
        // SAFETY: they are ours.
        unsafe { self.corrupt(index, bytes.as_mut_ptr(), length) };
        self.ends[index ^ 1].arrived.extend(&bytes);
    }

    /// Advances the oldest transfer.
    fn transfer(&mut self, index: usize) {
        let Some(oldest @ &Transfer { length, done, .. }) = self.ends[index].transfers.front() else {
            return;
        };
        let (source, target) = oldest.source_and_target();
        if !self.allows(index, oldest) {
            self.ends[index].transfers.clear();
            self.ends[index].error.get_or_insert(io::ErrorKind::PermissionDenied);
            return;
        }
        if !self.gets_through(index, true) {
            return;
        }
        let bytes = self.some_of(length - done);
        // SAFETY: each range is registered or is the rail's to copy, and so its owner keeps it valid.
        unsafe {
            source.copy_to(target, bytes);
            self.corrupt(index, target, bytes);
        }
        let end = &mut self.ends[index];
        end.transfers[0].done += bytes;
        if done + bytes == length {
            end.transfers.pop_front();
            end.finished.push(length);
        }
    }

    pub fn allows(
        &self,
        end: usize,
        transfer @ &Transfer { direction, remote, length, .. }: &Transfer,
    ) -> bool {
        let far = |rights| self.covers(end ^ 1, remote.key, rights, remote.address as usize, length);
        self.allows_locally(end, transfer)
            && (far(Rights::PeerReadsAndWrites) || direction == Direction::Read && far(Rights::PeerReads))
    }

    pub fn allows_locally(
        &self,
        end: usize,
        &Transfer { direction, local, key, length, .. }: &Transfer,
    ) -> bool {
        let rights = if direction == Direction::Read { Rights::DeviceWrites } else { Rights::PeerReads };
        key.is_none_or(|key| self.covers(end, key, rights, local, length))
    }

    fn covers(&self, end: usize, key: u64, rights: Rights, start: usize, length: usize) -> bool {
        self.registered.get(&key).is_some_and(|memory| {
            // On another device the same key could open other memory.
            assert_eq!(memory.rail, self.ends[end].rail, "a key was used on the wrong rail");
            (memory.owner, memory.rights) == (self.ends[end].owner, rights)
                && memory.addresses.start <= start
                && start + length <= memory.addresses.end
        })
    }
}
