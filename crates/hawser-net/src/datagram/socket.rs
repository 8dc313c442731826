//! The streams of one device.
//!
//! Two threads use a socket, under its lock: the connecting thread for handshakes, and whichever holds the engine for
//! paths. One of them *drives* it, by polling the device and running the timers. That is a task of the connecting thread
//! until the socket gets a rail, so a socket that only stands by costs a rank's polls nothing.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::{Mutex, MutexGuard};
use std::task::Waker;
use std::time::Duration;

use hawser_proto::Peer;
use hawser_proto::checksum::damaged;
use rustc_hash::FxHashMap;

use super::packet::{self, Kind};
use super::receiver::Owed;
use super::stream::Stream;
use super::{Destination, Device, Report, Sleep};
use crate::connect::wire_up::Secret;
use crate::rail::{Events, IoVec, PathStatus, device_removed};
use crate::wait_set::EventFd;

/// Timers are looked at no more often. An acknowledgement waits for one or two of these.
const TICK: Duration = Duration::from_micros(500);
/// What is added to every timeout, so that a rank with many peers does not drown them, or itself, in repeats.
const SLACK_PER_STREAM: Duration = Duration::from_micros(200);
const LONGEST_SLACK: Duration = Duration::from_secs(2);
/// It may take this long for the progress thread to notice that the program has left MPI.
const USUAL_LATENESS: Duration = Duration::from_millis(50);
/// How long it is believed that the host is overloaded, and that it is not.
const LOAD_HOLDS: (Duration, Duration) = (Duration::from_secs(10), Duration::from_millis(200));
/// On an overloaded host, whose peers will be too, a silent stream gets so many checks more.
const EXCUSED_CHECKS: u16 = 1200;
/// When so many packets have waited at once, others may have found no slot.
const BACKLOG: usize = 128;
/// A poll that gives fewer has emptied the device.
const FULL_POLL: usize = 24;
/// What all streams may keep for retransmission and reordering. Beyond that, each has one packet in flight.
const KEPT_BYTES: usize = 4 << 20;
/// Streams that have been opened and not yet answered. Beyond that, an opening is dropped if it will be sent again.
const MOST_ARRIVALS: usize = 1024;
/// How long the last words of a handshake are sent again.
const LINGER: Duration = Duration::from_secs(2);

pub(super) enum Owner {
    Task(Option<Waker>),
    Path(Peer),
    /// Until its last packets have arrived, or that time.
    Nobody(Option<Duration>),
}

pub(super) struct Entry {
    pub stream: Stream,
    pub owner: Owner,
    pub failure: Option<(io::ErrorKind, Box<str>)>,
    /// Its place in [`Table::heard_by_far_port`].
    far_port: Option<usize>,
    /// At the last check: its arrivals, the packets that it had heard, and those of its far port.
    at_check: (u32, u32, u32),
    is_pinged: bool,
    /// Checks that have found it silent while the host was overloaded.
    excused: u16,
    /// Whether it is in [`Lists::due`], and in [`Lists::timed`].
    is_due: bool,
    is_timed: bool,
    /// What it has carried both ways, with a share for each packet. Its rail resets it.
    pub heat: usize,
}

/// The streams that need attention.
#[derive(Default)]
struct Lists {
    /// At the next poll.
    due: Vec<u64>,
    timed: Vec<u64>,
    has_untimed_news: bool,
    kept_bytes: usize,
}

impl Entry {
    pub fn error(&self) -> Option<io::Error> {
        self.failure.as_ref().map(|(kind, cause)| io::Error::new(*kind, &**cause))
    }

    /// Runs `change`, and then keeps the socket's books.
    #[inline]
    fn update<T>(&mut self, id: u64, lists: &mut Lists, change: impl FnOnce(&mut Self) -> T) -> T {
        let before = self.stream.bytes_kept();
        let outcome = change(self);
        lists.kept_bytes = lists.kept_bytes + self.stream.bytes_kept() - before;
        let has_news = match self.owner {
            Owner::Path(_) => self.stream.receiver.is_readable() || self.failure.is_some(),
            Owner::Task(_) | Owner::Nobody(_) => false,
        };
        if (has_news || self.stream.has_output()) && !std::mem::replace(&mut self.is_due, true) {
            lists.due.push(id);
        }
        if self.stream.needs_timer() || matches!(self.owner, Owner::Nobody(_)) {
            lists.has_untimed_news = true;
            if !std::mem::replace(&mut self.is_timed, true) {
                lists.timed.push(id);
            }
        }
        outcome
    }

    fn fail(&mut self, cause: &io::Error) {
        self.failure.get_or_insert_with(|| (cause.kind(), cause.to_string().into()));
        self.wake();
    }

    fn wake(&mut self) {
        if let Owner::Task(waker) = &mut self.owner {
            waker.take().into_iter().for_each(Waker::wake);
        }
    }
}

pub(crate) struct Table {
    /// `None` once it has been removed or closed.
    pub(super) device: Option<Box<dyn Device>>,
    is_reliable: bool,
    /// No stream is accepted before there is one.
    secret: Option<Secret>,
    streams: FxHashMap<u64, Entry>,
    lists: Lists,
    /// As its driver last gave it.
    now: Duration,
    last_tick: Duration,
    next_timer: Option<Duration>,
    /// How late the timers have lately been run. A host that is short of CPU has peers that are too.
    lateness: Duration,
    /// Whether the host is overloaded, and when to ask again. `None` where nobody is to ask.
    load: Option<(bool, Duration)>,
    /// The packets of the full polls in a row.
    backlog: usize,
    has_had_backlog: bool,
    last_backlog: Option<Duration>,
    /// Each with its dialler's address.
    pub(super) arrivals: Vec<(u64, Vec<u8>)>,
    pub(super) acceptor: Option<Waker>,
    far_ports: FxHashMap<u64, usize>,
    /// How many packets have come from each. It wraps.
    heard_by_far_port: Vec<u32>,
    scratch: Vec<u8>,
    pub(super) has_rail: bool,
    /// Wakes the thread that drives it.
    pub(super) driver: Option<EventFd>,
}

pub(crate) struct Socket {
    table: Mutex<Table>,
    /// The device's own, which outlasts it here.
    pub(super) wait_fd: Option<OwnedFd>,
}

impl Socket {
    pub fn new(device: Box<dyn Device>) -> io::Result<Self> {
        let wait_fd = device.wait_fd().map(|fd| fd.try_clone_to_owned()).transpose()?;
        let table = Table {
            is_reliable: device.is_reliable(),
            device: Some(device),
            secret: None,
            streams: FxHashMap::default(),
            lists: Lists::default(),
            now: Duration::ZERO,
            last_tick: Duration::ZERO,
            next_timer: None,
            lateness: Duration::ZERO,
            load: None,
            backlog: 0,
            has_had_backlog: false,
            last_backlog: None,
            arrivals: Vec::new(),
            acceptor: None,
            far_ports: FxHashMap::default(),
            heard_by_far_port: Vec::new(),
            scratch: Vec::new(),
            has_rail: false,
            driver: None,
        };
        Ok(Self { table: Mutex::new(table), wait_fd })
    }

    #[inline]
    pub fn lock(&self) -> MutexGuard<'_, Table> {
        self.table.lock().expect("no thread panics with the lock")
    }

    /// Closes the device, which may block, and fails every stream.
    pub fn shut_down(&self) {
        let mut table = self.lock();
        let device = table.device.take();
        table.fail_where(|_| true, &device_removed());
        table.acceptor.take().into_iter().for_each(Waker::wake);
        table.wake_driver();
        drop(table);
        drop(device);
    }
}

impl Table {
    pub fn listen(&mut self, secret: Secret) {
        self.secret = Some(secret);
    }

    pub(super) fn wake_driver(&self) {
        self.driver.iter().for_each(EventFd::signal);
    }

    /// Begins a stream with no opening. Both ends must do so.
    pub fn insert(&mut self, id: u64, to: Option<Destination>) {
        self.streams.insert(id, Self::entry(id, to, self.is_reliable));
    }

    fn entry(id: u64, to: Option<Destination>, is_reliable: bool) -> Entry {
        Entry {
            stream: Stream::new(id, to, is_reliable),
            owner: Owner::Task(None),
            failure: None,
            far_port: None,
            at_check: (0, 0, 0),
            is_pinged: false,
            excused: 0,
            is_due: false,
            is_timed: false,
            heat: 0,
        }
    }

    pub(super) fn has(&self, id: u64) -> bool {
        self.streams.contains_key(&id)
    }

    /// Fails once the device is gone. The stream must exist, which it does until its owner lets go of it.
    #[inline]
    pub(super) fn with<T>(
        &mut self,
        id: u64,
        change: impl FnOnce(&mut Entry, &mut dyn Device) -> T,
    ) -> io::Result<T> {
        let device = self.device.as_deref_mut().ok_or_else(device_removed)?;
        let entry = self.streams.get_mut(&id).expect("a stream outlives its owner");
        Ok(entry.update(id, &mut self.lists, |entry| change(entry, device)))
    }

    /// Streams with the same `key` lead to one port, so each shows that the others' route works.
    pub(super) fn set_far_port(&mut self, id: u64, key: u64) {
        let index = *self.far_ports.entry(key).or_insert(self.heard_by_far_port.len());
        self.heard_by_far_port.resize(self.far_ports.len(), 0);
        let heard = self.heard_by_far_port[index];
        _ = self.with(id, |entry, _| (entry.far_port, entry.at_check.2) = (Some(index), heard));
    }

    /// # Safety
    /// As for [`Rail::write`](crate::rail::Rail::write).
    #[inline]
    pub(super) unsafe fn write(&mut self, id: u64, iovecs: &[IoVec]) -> io::Result<usize> {
        let (mut scratch, has_room) = (std::mem::take(&mut self.scratch), self.lists.kept_bytes < KEPT_BYTES);
        let taken = self.with(id, |entry, device| {
            entry.error().map_or(Ok(()), Err)?;
            let most = if has_room { usize::MAX } else { entry.stream.sender.has_all_arrived().into() };
            // SAFETY: as the caller promises.
            let taken = unsafe { entry.stream.write(device, iovecs, most, &mut scratch) };
            entry.heat = entry.heat.saturating_add(heat_of(taken));
            Ok(taken)
        });
        self.scratch = scratch;
        taken?
    }

    /// Forgets the stream, and tells the peer so, once.
    pub(super) fn remove(&mut self, id: u64) {
        let Some(mut entry) = self.streams.remove(&id) else { return };
        self.lists.kept_bytes -= entry.stream.bytes_kept();
        if let Some((device, to)) = self.device.as_deref_mut().zip(entry.stream.to) {
            if entry.failure.as_ref().is_none_or(|(kind, _)| *kind == damaged().kind()) {
                entry.stream.signal(device, Kind::Reset);
            }
            if entry.stream.sender.arrivals == 0 {
                device.doubt(to);
            }
            device.forget(to);
        }
    }

    pub fn heed_load(&mut self) {
        self.load = Some((false, Duration::ZERO));
    }

    fn is_overloaded(&mut self) -> bool {
        let Some((is_overloaded, until)) = &mut self.load else { return false };
        if self.now >= *until {
            *is_overloaded = hawser_sys::limits::is_overloaded();
            *until = self.now + if *is_overloaded { LOAD_HOLDS.0 } else { LOAD_HOLDS.1 };
        }
        *is_overloaded
    }

    /// The liveness check. The peer's software has to answer it, so silence may also mean that the peer is stopped.
    pub(super) fn check(&mut self, id: u64) -> io::Result<PathStatus> {
        let far_heard = self.streams[&id].far_port.map_or(0, |index| self.heard_by_far_port[index]);
        let is_overloaded = self.is_overloaded();
        self.with(id, |entry, device| {
            entry.error().map_or(Ok(()), Err)?;
            let Stream { sender, heard, .. } = &entry.stream;
            let before = std::mem::replace(&mut entry.at_check, (sender.arrivals, *heard, far_heard));
            // Short packets may get through where full ones do not.
            if sender.arrivals != before.0
                || *heard != before.1 && sender.has_all_arrived() && entry.is_pinged
            {
                (entry.is_pinged, entry.excused) = (false, 0);
                return Ok(PathStatus::Moving);
            }
            let was_asked = std::mem::replace(&mut entry.is_pinged, true) || sender.needs_timer();
            let is_excused = is_overloaded && entry.excused < EXCUSED_CHECKS;
            entry.excused += u16::from(is_excused);
            if !sender.needs_timer() && (!is_excused || entry.excused % 16 == 1) {
                entry.stream.signal(device, Kind::Ping);
            }
            device.check_port()?;
            Ok(match was_asked && !is_excused {
                false => PathStatus::Moving,
                true if far_heard.wrapping_sub(before.2) > entry.at_check.1.wrapping_sub(before.1) => {
                    PathStatus::Congested
                }
                true => PathStatus::Stuck,
            })
        })?
    }

    fn fail_where(&mut self, is_hit: impl Fn(&Stream) -> bool, cause: &io::Error) {
        for (&id, entry) in self.streams.iter_mut().filter(|(_, entry)| is_hit(&entry.stream)) {
            entry.update(id, &mut self.lists, |entry| entry.fail(cause));
        }
    }

    /// `events` is `None` for a socket that has no rail, and so no path.
    pub fn poll(&mut self, mut events: Option<&mut (dyn Events + '_)>) -> bool {
        let Some(mut device) = self.device.take() else { return false };
        let mut packets = 0;
        let mut happened = device.poll(&mut |report| match report {
            Report::Packet(packet) => {
                packets += 1;
                self.receive(packet, events.as_deref_mut())
            }
            Report::Undeliverable(index, cause) => {
                self.fail_where(|stream| stream.to.is_some_and(|to| to.index == index), &cause)
            }
        });
        self.backlog = if packets < FULL_POLL { 0 } else { self.backlog + packets };
        self.has_had_backlog |= self.backlog >= BACKLOG;
        if !self.lists.due.is_empty() {
            happened |= self.serve_due(&mut *device, events);
        }
        self.device = Some(device);
        happened
    }

    #[inline]
    fn receive(&mut self, packet: &[u8], events: Option<&mut (dyn Events + '_)>) {
        let Some((header, payload)) = packet::parse(packet) else { return self.refuse(packet, events) };
        let (id, has_room) = (header.stream, self.lists.kept_bytes < KEPT_BYTES);
        let Some(entry) = self.streams.get_mut(&id) else { return self.accept(header, payload) };
        if let Some(index) = entry.far_port {
            self.heard_by_far_port[index] = self.heard_by_far_port[index].wrapping_add(1);
        }
        entry.update(id, &mut self.lists, |entry| {
            entry.heat = entry.heat.saturating_add(heat_of(payload.len()));
            let reader =
                if let Owner::Path(peer) = entry.owner { events.map(|events| (peer, events)) } else { None };
            if entry.stream.receive(header, payload, reader.is_some(), has_room)
                && let Some((peer, events)) = reader
            {
                events.received(peer, payload);
            } else if header.kind == Kind::Reset {
                entry.fail(&io::Error::new(io::ErrorKind::UnexpectedEof, "the peer closed the stream"));
            } else {
                entry.wake();
            }
        });
    }

    /// A damaged packet counts as lost. A reliable device's is never sent again, so its stream fails: at once, or by
    /// stalling if it is the stream's number that has changed.
    #[cold]
    fn refuse(&mut self, packet: &[u8], events: Option<&mut (dyn Events + '_)>) {
        let Some(id) = packet::damaged_stream(packet) else { return };
        let Some(entry) = self.streams.get_mut(&id) else { return };
        if let (Owner::Path(peer), Some(events)) = (&entry.owner, events) {
            events.damaged(*peer);
        }
        if self.is_reliable {
            entry.update(id, &mut self.lists, |entry| entry.fail(&damaged()));
        }
    }

    #[cold]
    fn accept(&mut self, header: packet::Header, opening: &[u8]) {
        let has_room = self.arrivals.len() < MOST_ARRIVALS || self.is_reliable;
        let secret = self.secret.as_ref().filter(|_| header.kind == Kind::Open && has_room);
        let Some(address) = secret.and_then(|secret| packet::unseal(secret, header.stream, opening)) else {
            return;
        };
        let mut entry = Self::entry(header.stream, None, self.is_reliable);
        entry.stream.receiver.take_directly(0);
        entry.stream.receiver.owe(Owed::Now);
        self.streams.insert(header.stream, entry);
        self.arrivals.push((header.stream, address.into()));
        self.acceptor.take().into_iter().for_each(Waker::wake);
    }

    /// Returns whether anything was reported.
    fn serve_due(&mut self, device: &mut dyn Device, mut events: Option<&mut (dyn Events + '_)>) -> bool {
        let mut happened = false;
        for id in std::mem::take(&mut self.lists.due) {
            let Some(entry) = self.streams.get_mut(&id) else { continue };
            entry.is_due = false;
            entry.update(id, &mut self.lists, |entry| {
                if let (Owner::Path(peer), Some(events)) = (&entry.owner, events.as_deref_mut()) {
                    while entry.stream.receiver.read(usize::MAX, |bytes| events.received(*peer, bytes)) {
                        happened = true;
                    }
                    happened |= entry.error().map(|cause| events.failed(*peer, cause)).is_some();
                }
                entry.stream.flush(device);
            });
        }
        happened
    }

    /// Whether it may have dropped packets for want of slots, at that time or after.
    pub fn was_swamped_since(&self, time: Duration) -> bool {
        self.has_had_backlog || self.last_backlog.is_some_and(|last| last >= time)
    }

    fn tick_due(&self) -> Option<Duration> {
        let soonest = self.last_tick + TICK;
        if self.lists.has_untimed_news { Some(soonest) } else { self.next_timer.map(|due| due.max(soonest)) }
    }

    /// Runs the timers that are due. Only the streams that have one are looked at.
    pub fn tick(&mut self, now: Duration) {
        self.now = now;
        if std::mem::take(&mut self.has_had_backlog) {
            self.last_backlog = Some(now);
        }
        // The acknowledgements that the timers wait for may be in the backlog.
        if self.tick_due().is_none_or(|due| now < due || self.backlog > 0 && now < due + USUAL_LATENESS) {
            return;
        }
        let late = self.next_timer.take().map_or(Duration::ZERO, |due| now.saturating_sub(due));
        let fading = self.lateness.saturating_sub((now - self.last_tick) / 2);
        (self.last_tick, self.lateness) =
            (now, fading.max(late.saturating_sub(USUAL_LATENESS)).min(LONGEST_SLACK));
        // The more streams wait, the likelier it is that they wait for each other's packets.
        let slack = LONGEST_SLACK.min(2 * self.lateness + SLACK_PER_STREAM * self.lists.timed.len() as u32);
        for id in std::mem::take(&mut self.lists.timed) {
            let (Some(entry), Some(device)) = (self.streams.get_mut(&id), self.device.as_deref_mut()) else {
                continue;
            };
            entry.is_timed = false;
            let mut due = entry.update(id, &mut self.lists, |entry| {
                let due = entry.stream.tick(now, slack);
                entry.stream.flush(device);
                due
            });
            if let Owner::Nobody(until) = &mut entry.owner {
                let until = *until.get_or_insert(now + LINGER);
                if entry.stream.sender.has_all_arrived() || entry.failure.is_some() || now >= until {
                    self.remove(id);
                    continue;
                }
                due = due.or(Some(until));
            }
            self.next_timer = self.next_timer.into_iter().chain(due).min();
        }
        self.lists.has_untimed_news = false;
    }

    /// Prepares for a sleep, and returns the longest one allowed.
    pub fn arm(&mut self, now: Duration) -> Option<Duration> {
        let of_device = match self.device.as_mut()?.arm() {
            Sleep::No => Some(Duration::ZERO),
            Sleep::UntilEvent => None,
            Sleep::AtMost(time) => Some(time),
        };
        let of_timers = self.tick_due().map(|due| due.saturating_sub(now));
        // What the device had no room for is tried again. Not every device tells when it has.
        let of_due = (!self.lists.due.is_empty()).then_some(TICK);
        [of_device, of_timers, of_due].into_iter().flatten().min()
    }
}

/// A packet costs about as much as copying a page does.
#[inline]
fn heat_of(bytes: usize) -> usize {
    if bytes == 0 { 0 } else { bytes.max(4096) }
}
