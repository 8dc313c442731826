//! Event aggregation: the user hears of each link fault once per pair of hosts, however many ranks noticed it.
//!
//! A notice goes from its rank to the node leader and on to rank 0, which prints it. Each of them drops duplicates.
//! Notices travel on the ranks' own channels, so they fail over like everything else and need no launcher. The
//! heartbeat's pings and the lists of unreceived messages travel the same way.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::time::{Duration, Instant, SystemTime};

use hawser_boot::Launcher;
use hawser_net::{Notice, PathEvent};
use hawser_proto::Peer;
use hawser_records::event::stamp;
use rustc_hash::{FxHashMap, FxHashSet};
use serde::{Deserialize, Serialize};

use super::EventLog;
use crate::{Engine, News};

/// Ranks notice one event within this time of each other, if they are talking at all.
const SAME_EVENT_WITHIN: Duration = Duration::from_secs(5);
/// A link that flaps for a week must not fill memory, or the summary.
const MAX_SUMMARY_LINES: usize = 1000;
/// In a job across two fabrics, half of all pairs of hosts have none in common.
const MAX_UNPAIRED_LINES: usize = 10;

/// How many unreceived messages are listed.
const MAX_UNRECEIVED_LINES: usize = 20;

/// What one rank passes to another.
#[derive(Serialize, Deserialize)]
enum Message {
    Notice { host: String, notice: Notice, seen: SystemTime },
    Unreceived { rank: u32, count: usize, first: Vec<String> },
    Ping { from: u32 },
    Pong,
    Keepalive,
}

impl Message {
    fn encode(&self) -> Vec<u8> {
        postcard::to_allocvec(self).expect("a notice can be encoded")
    }
}

/// What is known of the links between two hosts.
#[derive(Default)]
struct HostPair {
    /// Devices that traffic has left, and when that was seen. By name: hosts of one cluster are cabled alike.
    down: FxHashMap<String, SystemTime>,
    unreachable: bool,
    /// Devices that have changed bytes.
    damaging: FxHashSet<String>,
    last: Option<Told>,
}

/// An event that was passed on.
struct Told {
    at: Duration,
    reporter: String,
    began: SystemTime,
    change: PathEvent,
}

impl HostPair {
    /// Updates the state, and returns what the user is to hear of a change that was `seen` some time after it `began`.
    fn news(
        &mut self,
        now: Duration,
        host: &str,
        change: &PathEvent,
        [began, seen]: [SystemTime; 2],
    ) -> Option<PathEvent> {
        if self.is_new(now, host, change, [began, seen]) {
            return Some(change.clone());
        }
        // A rank that is slow to leave a link may find an earlier one healed. Its failover is known, but not the return.
        let PathEvent::FailedOver { to, .. } = change else { return None };
        self.down.get(to).filter(|&&left| left < seen)?;
        let change = PathEvent::FailedBack { to: to.clone() };
        self.is_new(now, host, &change, [seen; 2]).then_some(change)
    }

    /// Whether `change` is a new event and not another rank's view of a known one. Only recent events are compared, so
    /// hosts whose clocks differ lose no later ones.
    fn is_new(
        &mut self,
        now: Duration,
        host: &str,
        change: &PathEvent,
        [began, seen]: [SystemTime; 2],
    ) -> bool {
        let recent = self.last.as_ref().filter(|told| now - told.at < SAME_EVENT_WITHIN);
        let is_duplicate = recent.is_some_and(|told| match (&told.change, change) {
            // The other end may have other names for the same two links.
            (PathEvent::FailedOver { from: a, to, .. }, PathEvent::FailedOver { from: b, .. }) => {
                a == b || (told.reporter != host && to != b)
            }
            (PathEvent::FailedBack { to: a }, PathEvent::FailedBack { to: b }) => {
                a == b || told.reporter != host
            }
            (PathEvent::FailedOver { from: a, .. }, PathEvent::Unreachable { from: b, .. }) => a == b,
            _ => false,
        });
        // After a short cut, one rank can be back on the link before another has noticed its stall.
        let is_over = |device: &String| {
            recent.is_some_and(|told| {
                began < told.began && matches!(&told.change, PathEvent::FailedBack { to } if to == device)
            })
        };
        let changed = match change {
            PathEvent::FailedOver { from, .. } if is_over(from) => false,
            PathEvent::Damaged { over } => return self.damaging.insert(over.clone()),
            PathEvent::FailedOver { from, to, .. } => {
                let fresh = !self.down.contains_key(from);
                self.down.entry(from.clone()).or_insert(seen);
                let changed = std::mem::take(&mut self.unreachable) || fresh;
                if changed && !is_duplicate {
                    self.down.remove(to);
                }
                changed
            }
            PathEvent::FailedBack { to } => {
                std::mem::take(&mut self.unreachable) | self.down.remove(to).is_some()
            }
            PathEvent::Unreachable { .. } if is_duplicate => false,
            PathEvent::Unreachable { .. } => !std::mem::replace(&mut self.unreachable, true),
        };
        if changed && !is_duplicate {
            self.last = Some(Told { at: now, reporter: host.into(), began, change: change.clone() });
        }
        changed && !is_duplicate
    }
}

pub(crate) struct EventAggregator {
    host: String,
    /// Where notices go next: the node leader, or from there rank 0. `None` at rank 0.
    upstream: Option<Peer>,
    patience: Duration,
    start: Instant,
    pairs: FxHashMap<[String; 2], HostPair>,
    /// At a host's first rank: the log, and what this host alone has seen of each other one.
    pub log: Option<EventLog>,
    own_view: FxHashMap<String, HostPair>,
    limits: FxHashSet<String>,
    unpaired: FxHashSet<[String; 2]>,
    events: Vec<String>,
    event_count: usize,
    unreceived: BTreeMap<u32, Vec<String>>,
    unreceived_count: usize,
    pongs: u64,
    /// How many path events this rank has raised itself.
    pub(super) link_changes: u64,
}

impl EventAggregator {
    pub fn new(launcher: &Launcher, patience: Duration, log: EventLog) -> Self {
        let (me, first) = (launcher.rank(), launcher.local_ranks()[0]);
        let upstream = (me != 0).then_some(Peer(if me == first { 0 } else { first }));
        Self { log: (me == first).then_some(log), ..Self::with(launcher.host_name(), upstream, patience) }
    }

    fn with(host: &str, upstream: Option<Peer>, patience: Duration) -> Self {
        Self {
            host: host.into(),
            upstream,
            patience,
            start: Instant::now(),
            pairs: FxHashMap::default(),
            log: None,
            own_view: FxHashMap::default(),
            limits: FxHashSet::default(),
            unpaired: FxHashSet::default(),
            events: Vec::new(),
            event_count: 0,
            unreceived: BTreeMap::new(),
            unreceived_count: 0,
            pongs: 0,
            link_changes: 0,
        }
    }

    /// Handles this rank's own notices, and the messages that other ranks have sent it.
    #[cold]
    pub fn pass_on(&mut self, news: Vec<News>, engine: &mut Engine) {
        self.link_changes += super::link_changes::publish(&news);
        for item in news {
            let (host, notice, seen) = match item {
                News::Own(notice) => (self.host.clone(), notice, SystemTime::now()),
                News::Relayed(bytes) => {
                    match postcard::from_bytes(&bytes).expect("the peer's notice is well formed") {
                        Message::Notice { host, notice, seen } => (host, notice, seen),
                        Message::Unreceived { rank, count, first } => {
                            self.note_unreceived(rank, count, first);
                            continue;
                        }
                        Message::Ping { from } => {
                            engine.p2p.relay(Peer(from), Message::Pong.encode());
                            continue;
                        }
                        Message::Keepalive => continue,
                        Message::Pong => {
                            self.pongs += 1;
                            continue;
                        }
                    }
                }
            };
            let Some(line) = self.record(self.start.elapsed(), &host, &notice, seen) else { continue };
            match self.upstream {
                Some(peer) => engine.p2p.relay(peer, Message::Notice { host, notice, seen }.encode()),
                None => hawser_sys::process::tell_user(&line),
            }
        }
    }

    /// Asks a rank for a sign of life, and returns [`Self::pongs`].
    pub fn ping(&self, rank: Peer, engine: &mut Engine) -> u64 {
        engine.p2p.relay(rank, Message::Ping { from: engine.me().0 }.encode());
        self.pongs
    }

    /// Sends `peer` an empty message, so that the network notices if it has died. It may be of another job.
    pub fn send_keepalive(&self, peer: Peer, engine: &mut Engine) {
        engine.p2p.relay(peer, Message::Keepalive.encode());
    }

    pub fn pongs(&self) -> u64 {
        self.pongs
    }

    /// Tells rank 0 of the messages that this rank has not received. Returns whether that took a message.
    pub fn send_unreceived(&mut self, engine: &mut Engine) -> bool {
        let ((count, first), Peer(rank)) = (super::waits::Describer(engine).take_unreceived(), engine.me());
        match count {
            0 => {}
            _ if rank == 0 => self.note_unreceived(rank, count, first),
            _ => engine.p2p.relay(Peer(0), Message::Unreceived { rank, count, first }.encode()),
        }
        count > 0 && rank > 0
    }

    fn note_unreceived(&mut self, rank: u32, count: usize, first: Vec<String>) {
        self.unreceived_count += count;
        self.unreceived.insert(rank, first);
    }

    pub fn recent(&self, most: usize) -> &[String] {
        &self.events[self.events.len().saturating_sub(most)..]
    }

    /// Records a notice. Returns the message for the user, unless it is a duplicate.
    fn record(&mut self, now: Duration, host: &str, notice: &Notice, seen: SystemTime) -> Option<String> {
        let (far_host, change, times) = match notice {
            Notice::Limit(text) => {
                return self.limits.insert(text.clone()).then(|| format!("hawser: on {host}, {text}\n"));
            }
            Notice::Unpaired { far_host, reason } => return self.record_unpaired(host, far_host, reason),
            Notice::Link { far_host, change, age } => (far_host, change, [seen - *age, seen]),
        };
        if let Some(log) = self.log.as_mut().filter(|_| host == self.host)
            && let Some(change) =
                self.own_view.entry(far_host.clone()).or_default().news(now, host, change, times)
        {
            log.add(host, far_host, &change);
        }
        let key = [host.min(far_host), host.max(far_host)].map(String::from);
        let (event, outlook) = match &self.pairs.entry(key).or_default().news(now, host, change, times)? {
            PathEvent::Damaged { over } => (
                format!("{host} received damaged data from {far_host} over {over}."),
                format!(
                    " A checksum caught it, and it is sent again. A link that keeps doing so is left if another works. \
                     To check it: hawser doctor {host} {far_host}."
                ),
            ),
            PathEvent::FailedOver { from, cause, to } => (
                format!("{host} cannot reach {far_host} over {from} ({cause}); traffic moved to {to}."),
                " Nothing was lost. The link is retried in the background.".into(),
            ),
            PathEvent::FailedBack { to } => {
                (format!("{host} reaches {far_host} over {to} again; traffic moved back."), String::new())
            }
            PathEvent::Unreachable { from, cause, host_is_silent } => (
                format!("{host} cannot reach {far_host} over {from} ({cause}), nor over any other path.")
                    + if *host_is_silent {
                        " That host does not answer at all, and may be down."
                    } else {
                        ""
                    },
                format!(
                    " Nothing was lost. Trying them all for {} s (HAWSER_PATIENCE).",
                    self.patience.as_secs_f64()
                ),
            ),
        };
        self.event_count += 1;
        let time = stamp(SystemTime::now());
        if self.upstream.is_none() && self.events.len() < MAX_SUMMARY_LINES {
            self.events.push(format!("{time}, at {:.1} s: {event}", now.as_secs_f64()));
        }
        Some(format!("hawser: {event}{outlook} [{time}]\n"))
    }

    fn record_unpaired(&mut self, host: &str, far_host: &str, reason: &str) -> Option<String> {
        let pair = [host.min(far_host), host.max(far_host)].map(String::from);
        (self.unpaired.len() < MAX_UNPAIRED_LINES && self.unpaired.insert(pair)).then(|| {
            let last =
                if self.unpaired.len() == MAX_UNPAIRED_LINES { " Further pairs are not listed." } else { "" };
            format!(
                "hawser: {host} and {far_host} use TCP, since none of their RDMA ports can talk: {reason}. \
                 To check them: hawser doctor {host} {far_host}.{last}\n"
            )
        })
    }

    /// Empty for a healthy job, and at every rank but 0.
    pub fn summary(&self) -> String {
        let mut text = String::new();
        if !self.events.is_empty() {
            let events = super::final_report::counted(self.event_count, "link event");
            let _ = writeln!(text, "hawser: the job outlived {events}, and no message was lost or changed:");
            self.events.iter().for_each(|event| _ = writeln!(text, "hawser:   {event}"));
            if self.event_count > self.events.len() {
                let _ = writeln!(text, "hawser:   and {} more", self.event_count - self.events.len());
            }
        }
        text
    }

    /// Empty if every message was received, and at every rank but 0.
    pub fn unreceived(&self) -> String {
        let mut text = String::new();
        if self.unreceived_count > 0 {
            let messages = super::final_report::counted(self.unreceived_count, "message");
            let _ = writeln!(text, "the program left {messages} unreceived at MPI_Finalize:");
            let lines = self
                .unreceived
                .iter()
                .flat_map(|(rank, first)| first.iter().map(move |message| (rank, message)));
            let listed = lines
                .take(MAX_UNRECEIVED_LINES)
                .map(|(rank, message)| writeln!(text, "        at rank {rank}, {message}"))
                .count();
            if listed < self.unreceived_count {
                let _ = writeln!(text, "        and {} more", self.unreceived_count - listed);
            }
        }
        text
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn moved(from: &str, to: &str) -> PathEvent {
        PathEvent::FailedOver { from: from.into(), cause: "silence".into(), to: to.into() }
    }

    fn returned(to: &str) -> PathEvent {
        PathEvent::FailedBack { to: to.into() }
    }

    /// Plays (second, near host, far host, change), and returns the indexes of those that were told. Each fault takes
    /// half a second to notice.
    fn told(script: &[(u64, &str, &str, PathEvent)]) -> (Vec<usize>, String) {
        let mut events = EventAggregator::with("a", None, Duration::from_secs(120));
        let told = (0..script.len()).filter(|&index| {
            let (second, near, far, change) = script[index].clone();
            let age =
                Duration::from_millis(if matches!(change, PathEvent::FailedOver { .. }) { 500 } else { 0 });
            let (now, notice) =
                (Duration::from_secs(second), Notice::Link { far_host: far.into(), change, age });
            events.record(now, near, &notice, SystemTime::UNIX_EPOCH + now).is_some()
        });
        (told.collect(), events.summary())
    }

    #[test]
    fn an_event_is_told_once_per_pair_of_hosts_however_late_a_rank_notices() {
        let (told, summary) = told(&[
            (1, "a", "b", moved("x", "y")),
            (1, "a", "b", moved("x", "y")),
            (2, "b", "a", moved("p", "q")),
            (2, "a", "c", moved("x", "y")),
            (60, "b", "a", moved("x", "y")),
            (70, "b", "a", returned("x")),
            (71, "a", "b", returned("x")),
            (72, "a", "b", moved("x", "y")),
        ]);
        assert_eq!(told, [0, 3, 5, 7]);
        assert!(summary.starts_with("hawser: the job outlived 4 link events"), "{summary}");
        assert!(summary.contains("Z, at 2.0 s: a cannot reach c over x (silence); traffic moved to y.\n"));
    }

    #[test]
    fn a_short_cut_is_told_once_though_a_rank_at_either_end_notices_it_after_another_has_returned() {
        for (near, far) in [("a", "b"), ("b", "a")] {
            let (told, _) = told(&[
                (1, "a", "b", moved("x", "y")),
                (2, "a", "b", returned("x")),
                (2, near, far, moved("x", "y")),
                (2, near, far, returned("x")),
                (3, near, far, moved("x", "y")),
            ]);
            assert_eq!(told, [0, 1, 4]);
        }
    }

    #[test]
    fn hosts_whose_ports_cannot_talk_are_named_once_and_only_a_few_of_them() {
        let mut events = EventAggregator::with("a", None, Duration::ZERO);
        let mut told = |near: &str, far: &str| {
            events.record(
                Duration::ZERO,
                near,
                &Notice::Unpaired { far_host: far.into(), reason: "x".into() },
                SystemTime::now(),
            )
        };
        assert!(told("a", "b").is_some() && told("b", "a").is_none());
        let rest = Vec::from_iter((0..100).filter_map(|far| told("a", &far.to_string())));
        assert!(rest.len() == 9 && rest[8].contains("not listed"), "{rest:?}");
    }

    #[test]
    fn a_second_failure_right_after_the_first_is_news_from_either_end() {
        let script = [
            (1, "a", "b", moved("x", "y")),
            (2, "b", "a", moved("y", "tcp")),
            (2, "a", "b", moved("y", "tcp")),
        ];
        assert_eq!(told(&script).0, [0, 1]);
    }

    #[test]
    fn a_late_failover_to_a_link_that_has_healed_is_told_as_the_return() {
        let (told, summary) = told(&[
            (1, "a", "b", moved("x", "y")),
            (2, "b", "a", moved("y", "tcp")),
            (2, "a", "b", moved("x", "y")),
            (3, "a", "b", moved("y", "x")),
            (4, "b", "a", returned("x")),
        ]);
        assert_eq!(told, [0, 1, 3]);
        assert!(summary.ends_with("a reaches b over x again; traffic moved back.\n"), "{summary}");
    }

    #[test]
    fn losing_every_path_and_getting_one_back_are_each_told_once() {
        let unreachable =
            PathEvent::Unreachable { from: "x".into(), cause: "silence".into(), host_is_silent: true };
        let script = [
            (1, "a", "b", unreachable.clone()),
            (9, "b", "a", unreachable),
            (20, "b", "a", returned("x")),
            (20, "a", "b", returned("x")),
        ];
        assert_eq!(told(&script).0, [0, 2]);
        assert_eq!(told(&[]).1, "");
    }
}
