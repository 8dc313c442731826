//! The control link: a reliable message stream between `mpirun` and one daemon, which outlives any one connection.
//!
//! The [`MessageStream`] is written to one *path* and read from all. The first path is the *login*: the standard
//! streams of ssh or of another agent. Both ends also dial each other over TCP at the start, and keep those connections
//! idle as *spares*. A healthy link has no timer and no heartbeat.
//!
//! - A late acknowledgement is no fault, since the peer may be stopped. It starts a *probe*, which pings every path.
//!   The stream fails over only to a path that answers while its own does not.
//! - The peer is dead if its kernel closes a spare or a [lifeline] with a `FIN`, and no path answers. A reset or a
//!   refusal proves nothing, since firewalls send those too. That is an *outage*, like silence on every route.
//! - A path that brings a wrong checksum is closed, so the stream moves and sends again what that has carried.
//! - Where no spare can connect, as behind a firewall, the link ends with the login. Silence there may be a
//!   stopped peer as well as an outage, so it counts only at an end that has asked for that.

mod dialer;
mod handshake;
mod lifeline;
mod listener;
mod sealed;
mod stream;

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use hawser_net::wire_up;
use hawser_proto::checksum::is_damage;
use hawser_sys::interfaces::live_interfaces;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

pub use self::dialer::Dialer;
use self::dialer::describe;
pub use self::handshake::{Connection, Credentials, ExpectedPeer, Role};
use self::lifeline::Lifelines;
pub use self::listener::{ControlListener, ListenAddress};
pub use self::sealed::Sealed;
use self::stream::MessageStream;
use crate::framed::Framed;
use crate::poller::{Poller, is_due};

/// How long an acknowledgement may take before a probe starts.
const ACK_TIMEOUT: Duration = Duration::from_millis(500);
/// After a spare answers, the path in use has this long to answer too. A stopped process resumes on all paths at once.
const HEAD_START: Duration = Duration::from_millis(250);
/// A failover is reported only if it lasts this long. ssh may just have been short of CPU time.
const SETTLING: Duration = Duration::from_secs(1);
/// After a sign of the peer's death, it has this long to answer a ping.
const DEATH_TIMEOUT: Duration = Duration::from_secs(1);
/// How long a new spare is waited for once the login has closed with none left.
const NEW_SPARE: Duration = Duration::from_millis(1500);
/// An outage is timed in steps of this length, so that time in which we were stopped does not count.
const OUTAGE_STEP: Duration = Duration::from_millis(500);
/// A longer outage is reported.
const NOTABLE_OUTAGE: Duration = Duration::from_secs(10);
/// The same for a login that is the only path, on which a busy host cannot be told from one that is cut off.
pub const SILENT_LOGIN: Duration = Duration::from_secs(35);
/// The most that is queued on a path at once, and so the most that is stuck in a dead one.
const BATCH_BYTES: usize = 64 << 10;

/// Paths are numbered as they open.
type PathId = u64;
const LOGIN: PathId = 0;

/// What a path carries.
#[derive(Serialize, Deserialize)]
enum Packet {
    Frame(#[serde(with = "serde_bytes")] Vec<u8>),
    /// With `in_use`, the sender's stream is on this path, and the receiver's follows it there.
    Ping {
        in_use: bool,
    },
    Pong,
}

struct Path {
    wire: Framed,
    name: String,
    /// Present if we dialled it.
    route: Option<usize>,
    /// Whether a ping is unanswered. More would only pile up before a stopped process.
    has_ping_pending: bool,
}

/// Which of a control link's descriptors is ready.
#[derive(Clone, Copy, PartialEq)]
pub enum LinkEvent {
    Path(PathId),
    Dial(usize),
    Lifeline { is_dial: bool },
}

#[derive(Debug, PartialEq)]
pub enum Loss {
    Gone,
    Unreachable(Outage),
}

#[derive(Debug, PartialEq)]
pub struct Outage {
    pub length: Duration,
    /// The last try on some route was refused, and not just unanswered.
    pub is_refused: bool,
    /// What became of each.
    pub routes: Vec<String>,
}

/// The stream has moved to another path.
pub struct Failover {
    pub from: String,
    pub cause: &'static str,
    pub to: String,
}

#[derive(Default)]
pub struct ControlLink {
    stream: MessageStream,
    paths: BTreeMap<PathId, Path>,
    newest: PathId,
    /// The path that carries the stream. It may have closed since.
    in_use: PathId,
    in_use_name: String,
    login_name: String,
    /// Our credentials and `HAWSER_PATIENCE`, once the peer's addresses are known.
    dialling: Option<(Credentials, Duration)>,
    /// `HAWSER_PATIENCE`, if silence is to count while no spare has ever connected.
    login_patience: Option<Duration>,
    routes: Vec<Dialer>,
    lifelines: Lifelines,
    is_probing: bool,
    probe_at: Option<Instant>,
    /// The first spare to answer the current probe, and when to fail over to it.
    fail_over_at: Option<(PathId, Instant)>,
    gone_at: Option<Instant>,
    /// The peer's kernel has shown a sign of its death, and it has not answered since.
    seems_dead: bool,
    /// Whether the link outlives its login: a spare has connected, and the login has not since been the only path that
    /// works.
    relies_on_spares: bool,
    /// How long the other end has been unreachable, and when that was counted.
    outage: Option<(Duration, Instant)>,
    has_reported_outage: bool,
    loss: Option<Loss>,
    /// The path that the stream was on before it moved, and when to report that.
    previous_path: Option<(PathId, String, Instant)>,
    /// The names of the paths that have changed bytes, and how many of those have been reported.
    damaging: Vec<String>,
    damaging_reported: usize,
}

impl ControlLink {
    pub fn new(mut login: Framed, name: String) -> ControlLink {
        login.start_checksums();
        let paths =
            [(LOGIN, Path { wire: login, name: name.clone(), route: None, has_ping_pending: false })].into();
        let mut session =
            ControlLink { paths, in_use_name: name.clone(), login_name: name, ..ControlLink::default() };
        // The greeting may have been read together with what follows it.
        session.read(LOGIN);
        session
    }

    /// From now on the control link outlives its login.
    pub fn add_routes(&mut self, credentials: Credentials, theirs: &ListenAddress, patience: Duration) {
        let ips = wire_up::to_dial(&live_interfaces().unwrap_or_default(), &theirs.ips);
        self.routes = ips.into_iter().map(|ip| Dialer::new(SocketAddr::new(ip, theirs.port))).collect();
        self.dialling = Some((credentials, patience));
    }

    pub fn limit_silence_of_login(&mut self, patience: Duration) {
        self.login_patience = Some(patience);
    }

    /// Whether no spare has ever connected. Then only a message that goes unanswered shows a fault.
    pub fn has_only_login(&self) -> bool {
        self.newest == LOGIN
    }

    /// Takes a connection that the other end has made.
    pub fn adopt(&mut self, connection: Connection) {
        match connection.is_lifeline {
            true => self.lifelines.adopt(connection.wire),
            false => self.add_path(connection, None),
        }
    }

    /// Queues `message` for the next [`ControlLink::flush`].
    pub fn send(&mut self, message: &impl Serialize) {
        self.stream.send(message);
    }

    /// The next message. Those that came before a loss can still be taken.
    pub fn take<Message: DeserializeOwned>(&mut self) -> io::Result<Option<Message>> {
        self.stream.take()
    }

    pub fn is_delivered(&self) -> bool {
        self.stream.is_delivered()
    }

    /// Whether the other end is not answering just now, for whatever reason.
    pub fn is_probing(&self) -> bool {
        self.is_probing
    }

    pub fn is_on_login(&self) -> bool {
        self.in_use == LOGIN
    }

    pub fn has_login(&self) -> bool {
        self.paths.contains_key(&LOGIN)
    }

    /// Set once, when the control link is over.
    pub fn loss(&self) -> Option<&Loss> {
        self.loss.as_ref()
    }

    /// Whether the other end is known to have died. Otherwise it may only be cut off: a login can close at our end alone.
    pub fn has_died(&self) -> bool {
        self.seems_dead && self.loss == Some(Loss::Gone)
    }

    /// Each move, once it has settled or if it is `now_or_never`.
    pub fn take_failover(&mut self, now_or_never: bool) -> Option<Failover> {
        let (id, from, _) =
            self.previous_path.take_if(|(_, _, report_at)| now_or_never || is_due(Some(*report_at)))?;
        let cause = if id == LOGIN && !self.has_login() { "has closed" } else { "does not answer" };
        // A new connection over the same interface is no news.
        (from != self.in_use_name).then(|| Failover { from, cause, to: self.in_use_name.clone() })
    }

    /// The name of each path that has changed bytes on their way here, once.
    pub fn take_damage(&mut self) -> Option<String> {
        self.damaging.get(self.damaging_reported).cloned().inspect(|_| self.damaging_reported += 1)
    }

    /// True once an outage has become notable, and false once the other end answers again.
    pub fn take_outage_news(&mut self) -> Option<bool> {
        let notable = if self.has_only_login() { SILENT_LOGIN } else { NOTABLE_OUTAGE };
        let is_news = match self.has_reported_outage {
            false => self.outage.is_some_and(|(length, _)| length >= notable),
            true => !self.is_probing,
        };
        self.has_reported_outage ^= is_news;
        is_news.then_some(self.has_reported_outage)
    }

    pub fn watch<'fd, Label: Copy>(
        &'fd self,
        poller: &mut Poller<'fd, Label>,
        label: impl Fn(LinkEvent) -> Label,
    ) {
        if self.loss.is_some() {
            return;
        }
        for (&id, path) in &self.paths {
            path.wire.watch(poller, label(LinkEvent::Path(id)));
        }
        for (index, route) in self.routes.iter().enumerate() {
            route.watch(poller, label(LinkEvent::Dial(index)));
            poller.until(route.deadline(self.is_probing));
        }
        self.lifelines.watch(poller, |is_dial| label(LinkEvent::Lifeline { is_dial }));
        poller.until(self.probe_at);
        poller.until(self.fail_over_at.map(|(_, at)| at));
        poller.until(self.gone_at);
        poller.until(self.outage.map(|(_, counted)| counted + OUTAGE_STEP));
        poller.until(self.previous_path.as_ref().map(|(_, _, report_at)| *report_at));
    }

    pub fn attend(&mut self, part: LinkEvent) {
        match part {
            LinkEvent::Path(id) => self.read(id),
            LinkEvent::Dial(index) => self.advance_route(index),
            LinkEvent::Lifeline { is_dial: true } => {
                self.dialling.iter().for_each(|(credentials, _)| self.lifelines.advance(credentials))
            }
            LinkEvent::Lifeline { is_dial: false } => {
                if self.lifelines.read() {
                    self.suspect_death();
                }
            }
        }
    }

    /// Call it after [`ControlLink::attend`], so that a process that was stopped reads before it judges.
    pub fn meet_deadlines(&mut self) {
        if self.loss.is_some() {
            return;
        }
        if is_due(self.probe_at) {
            self.start_probing();
        }
        if let Some((id, _)) = self.fail_over_at.filter(|(_, at)| is_due(Some(*at))) {
            self.fail_over_to(id);
        }
        for index in 0..self.routes.len() {
            if is_due(self.routes[index].deadline(self.is_probing)) {
                self.advance_route(index);
            }
        }
        self.dialling
            .iter()
            .for_each(|(credentials, _)| self.lifelines.meet_deadlines(&self.routes, credentials));
        if is_due(self.gone_at) && self.routes.iter().any(Dialer::reaches_listener) {
            // A dying process's listener can outlast its connections, so keep waiting: only a pong proves that it
            // lives.
            self.gone_at = Some(Instant::now() + DEATH_TIMEOUT);
        }
        if is_due(self.gone_at) {
            self.loss = Some(Loss::Gone);
        } else {
            self.count_outage();
        }
    }

    pub fn flush(&mut self) {
        if let Some(path) = self.paths.get_mut(&self.in_use) {
            let mut more = true;
            while more {
                while more && path.wire.unsent_bytes() < BATCH_BYTES {
                    more =
                        self.stream.next_frame().map(|frame| path.wire.send(&Packet::Frame(frame))).is_some();
                }
                path.wire.flush();
                more &= path.wire.unsent_bytes() == 0;
            }
        }
        self.paths.values_mut().for_each(|path| path.wire.flush());
        // With no spare there are no keepalives, so only pings show whether the host is reachable.
        if (!self.stream.is_delivered() || self.has_lost_its_spares()) && !self.is_probing {
            self.probe_at.get_or_insert(Instant::now() + ACK_TIMEOUT);
        }
    }

    fn add_path(&mut self, Connection { wire, name, .. }: Connection, route: Option<usize>) {
        if !std::mem::replace(&mut self.relies_on_spares, true) {
            // The link can now outlive its login.
            self.gone_at = None;
        }
        self.newest += 1;
        self.paths.insert(self.newest, Path { wire, name, route, has_ping_pending: false });
        if self.is_probing {
            self.ping_all();
        }
        self.read(self.newest);
    }

    fn advance_route(&mut self, index: usize) {
        let Some((credentials, _)) = &self.dialling else { return };
        if let Some(connection) = self.routes[index].advance(credentials) {
            self.add_path(connection, Some(index));
        }
    }

    fn read(&mut self, id: PathId) {
        let Some(path) = self.paths.get_mut(&id) else { return };
        path.wire.fill();
        if let Err(error) = self.take_packets(id) {
            self.close(id, &error);
        }
    }

    fn take_packets(&mut self, id: PathId) -> io::Result<()> {
        loop {
            let path = self.paths.get_mut(&id).expect("no packet closes a path");
            match path.wire.take()? {
                None if path.wire.is_open() => return Ok(()),
                None => return Err(path.wire.why_closed()),
                Some(Packet::Frame(frame)) => {
                    let progress =
                        self.stream.accept(&frame).map_err(|why| io::Error::other(why.to_string()))?;
                    if progress && id == self.in_use && self.gone_at.is_none() {
                        self.stop_probing();
                    }
                }
                Some(Packet::Ping { in_use }) => {
                    path.wire.send(&Packet::Pong);
                    if in_use && id != self.in_use {
                        self.switch_to(id);
                    }
                }
                Some(Packet::Pong) => {
                    (path.has_ping_pending, self.seems_dead, self.gone_at, self.outage) =
                        (false, false, None, None);
                    self.answered(id);
                }
            }
        }
    }

    fn answered(&mut self, id: PathId) {
        self.relies_on_spares &= !self.has_lost_its_spares();
        if id == self.in_use {
            self.stop_probing();
        } else if id == LOGIN || !self.paths.contains_key(&self.in_use) {
            // Only the login is encrypted, so the stream goes back to it when it can.
            self.fail_over_to(id);
        } else if self.is_probing {
            self.fail_over_at.get_or_insert((id, Instant::now() + HEAD_START));
        }
    }

    fn close(&mut self, id: PathId, error: &io::Error) {
        let path = self.paths.remove(&id).expect("only an open path is read");
        if is_damage(error) && !self.damaging.contains(&path.name) {
            self.damaging.push(path.name.clone());
        }
        if let Some(index) = path.route {
            self.routes[index].close(describe(error));
        }
        self.fail_over_at.take_if(|(to, _)| *to == id);
        // A process that dies with unread bytes resets the connection. A firewall does so only in answer to a
        // packet, and then the far kernel has not acknowledged our ping.
        let has_died_unread = matches!(error.kind(), ErrorKind::ConnectionReset | ErrorKind::BrokenPipe)
            && path.has_ping_pending
            && path.wire.is_acknowledged();
        if id != LOGIN && (error.kind() == ErrorKind::UnexpectedEof || has_died_unread) {
            // No live process closes a spare.
            self.suspect_death();
        } else if id == self.in_use || self.is_probing {
            self.start_probing();
        }
        if id == LOGIN && !self.relies_on_spares {
            let wait = if self.dialling.is_some() { NEW_SPARE } else { Duration::ZERO };
            self.gone_at = Some(Instant::now() + wait);
        } else if self.paths.is_empty() {
            self.gone_at = self.gone_at.map(|_| Instant::now());
        }
    }

    fn suspect_death(&mut self) {
        self.seems_dead = true;
        self.gone_at.get_or_insert(Instant::now() + DEATH_TIMEOUT);
        self.start_probing();
    }

    fn start_probing(&mut self) {
        (self.is_probing, self.probe_at) = (true, None);
        self.ping_all();
    }

    fn stop_probing(&mut self) {
        (self.is_probing, self.probe_at, self.fail_over_at) = (false, None, None);
    }

    fn ping_all(&mut self) {
        for (&id, path) in self.paths.iter_mut().filter(|(_, path)| !path.has_ping_pending) {
            path.wire.send(&Packet::Ping { in_use: id == self.in_use });
            path.has_ping_pending = true;
        }
    }

    /// Moves the stream, and has the other end follow.
    fn fail_over_to(&mut self, id: PathId) {
        self.switch_to(id);
        let path = self.paths.get_mut(&id).expect("the stream moves only to an open path");
        path.wire.send(&Packet::Ping { in_use: true });
        path.has_ping_pending = true;
    }

    fn switch_to(&mut self, id: PathId) {
        let from = std::mem::replace(&mut self.in_use, id);
        let from_name = std::mem::replace(&mut self.in_use_name, self.paths[&id].name.clone());
        self.previous_path.get_or_insert((from, from_name, Instant::now() + SETTLING));
        self.previous_path.take_if(|_| id == LOGIN);
        self.stream.restart();
        self.stop_probing();
        // The answer to this ping will tell that the login works again.
        if let Some(login) = self.paths.get_mut(&LOGIN).filter(|login| id != LOGIN && !login.has_ping_pending)
        {
            login.wire.send(&Packet::Ping { in_use: false });
            login.has_ping_pending = true;
        }
    }

    fn has_lost_its_spares(&self) -> bool {
        self.newest != LOGIN && self.paths.keys().all(|id| *id == LOGIN)
    }

    fn count_outage(&mut self) {
        let patience = match self.has_only_login() {
            true => self.login_patience.map(|patience| SILENT_LOGIN + patience),
            false => self.dialling.map(|(_, patience)| patience).filter(|_| self.has_lost_its_spares()),
        };
        let is_silent = self.is_probing && !self.routes.iter().any(Dialer::reaches_listener);
        let Some(patience) = patience.filter(|_| is_silent) else {
            self.outage = None;
            return;
        };
        let (length, counted) = self.outage.get_or_insert((Duration::ZERO, Instant::now()));
        let step = std::mem::replace(counted, Instant::now()).elapsed().min(2 * OUTAGE_STEP);
        *length += step;
        if *length >= patience {
            let fate = if self.has_login() { "no answer" } else { "closed" };
            let login = format!("{}: {fate}", self.login_name);
            let routes =
                [login].into_iter().chain(self.routes.iter().map(Dialer::describe_failure)).collect();
            let is_refused = self.routes.iter().any(Dialer::is_refused);
            self.loss = Some(Loss::Unreachable(Outage { length: patience, is_refused, routes }));
        }
    }
}
