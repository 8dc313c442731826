//! A rank's counts, and the record that is made of them.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Instant, SystemTime};

use hawser_records::profile::{Peer, RankProfile, SMALL_BYTES, Site, VERSION};
use hawser_sys::ticks;
use rustc_hash::FxHashMap;

use super::call::{self, Traffic};
use super::output::Output;
use super::sites::Sites;
use crate::Engine;
use crate::runtime::{State, launcher};

/// Beyond these, calls are counted without their places.
const MAX_SITES: usize = 512;
/// A record lists this many of the peers that get the most bytes, and as many of those that are most waited for.
const MAX_PEERS: usize = 64;

/// The moment that a profile counts from, by each clock.
struct Origin {
    ticks: u64,
    instant: Instant,
    time: SystemTime,
    scheduled: [u64; 2],
}

impl Origin {
    fn now() -> Self {
        Self {
            scheduled: scheduled_ns(),
            ticks: ticks::now(),
            instant: Instant::now(),
            time: SystemTime::now(),
        }
    }
}

/// How long the main thread has run, and has waited for a CPU. Zeroes if the kernel does not keep count.
fn scheduled_ns() -> [u64; 2] {
    let text = std::fs::read_to_string("/proc/self/schedstat").unwrap_or_default();
    let mut numbers = text.split(' ').map(|number| number.parse().unwrap_or(0));
    [(); 2].map(|()| numbers.next().unwrap_or(0))
}

pub(crate) struct Recorder {
    pub(super) output: Arc<Output>,
    pub(super) sites: Sites,
    job: u64,
    origin: Origin,
    /// Messages and bytes, by the rank that they went to.
    sent: FxHashMap<u32, (u64, u64)>,
    /// How much of the rank's waiting has been put down to a site.
    waited_ns: u64,
    /// In ticks.
    trace: Vec<(u32, Range<u64>)>,
    trace_length: usize,
}

impl Recorder {
    pub(super) fn new(output: Arc<Output>, job: u64, trace_length: usize) -> Self {
        let (sent, waited_ns, trace) = Default::default();
        Self {
            output,
            sites: Sites::new(MAX_SITES),
            job,
            origin: Origin::now(),
            sent,
            waited_ns,
            trace,
            trace_length,
        }
    }

    pub(super) fn restart_if_unused(&mut self) {
        if self.sites.all.is_empty() {
            self.origin = Origin::now();
        }
    }

    /// `waited_ns` is all the waiting so far.
    #[inline(always)]
    pub(super) fn count(
        &mut self,
        index: u32,
        ticks: Range<u64>,
        waited_ns: u64,
        traffic: Traffic,
        engine: &Engine,
    ) {
        let site = &mut self.sites.all[index as usize];
        site.calls += 1;
        site.ns += ticks.end.saturating_sub(ticks.start);
        site.waiting_ns += waited_ns - std::mem::replace(&mut self.waited_ns, waited_ns);
        traffic.for_each(engine, |bytes, peer| {
            site.bytes = site.bytes.saturating_add(bytes);
            site.messages += 1;
            site.small_messages += u64::from(bytes <= SMALL_BYTES);
            if let Some(peer) = peer {
                let sent = self.sent.entry(peer.0).or_default();
                *sent = (sent.0 + 1, sent.1.saturating_add(bytes));
            }
        });
        if self.trace.len() < self.trace_length {
            self.trace.push((index, ticks));
        }
    }
}

/// Keeps the peers that matter most, and adds up the rest as one.
fn fewest(mut peers: Vec<Peer>) -> Vec<Peer> {
    let mut kept = Vec::new();
    let measures: [fn(&Peer) -> u64; 2] =
        [|peer| peer.bytes.max(peer.pulled_bytes), |peer| peer.waiting_ns + peer.moving_ns];
    for measure in measures {
        peers.sort_by_key(|peer| (peer.rank.is_some(), measure(peer)));
        let named = peers.iter().filter(|peer| peer.rank.is_some()).count();
        kept.extend(peers.drain(peers.len() - named.min(MAX_PEERS)..));
    }
    kept.extend(peers.into_iter().reduce(|all, one| Peer {
        rank: None,
        messages: all.messages + one.messages,
        bytes: all.bytes.saturating_add(one.bytes),
        waiting_ns: all.waiting_ns + one.waiting_ns,
        moving_ns: all.moving_ns + one.moving_ns,
        pulled_bytes: all.pulled_bytes + one.pulled_bytes,
    }));
    kept
}

impl State {
    fn peers(&self, recorder: &Recorder) -> Vec<Peer> {
        let mut peers = BTreeMap::<Option<u32>, Peer>::new();
        for (&rank, &(messages, bytes)) in &recorder.sent {
            peers.insert(Some(rank), Peer { messages, bytes, ..Peer::default() });
        }
        for (&rank, waited) in self.waits.iter().flat_map(|waits| &waits.by_peer) {
            let peer = peers.entry(rank).or_default();
            (peer.waiting_ns, peer.moving_ns) = (waited.late_ns, waited.moving_ns);
        }
        for (from, bytes) in &self.engine.p2p.pulled_bytes {
            peers.entry((from.0 < launcher().size()).then_some(from.0)).or_default().pulled_bytes += bytes;
        }
        fewest(peers.into_iter().map(|(rank, peer)| Peer { rank, ..peer }).collect())
    }

    /// The profile so far.
    pub(super) fn snapshot(&self) -> Option<RankProfile> {
        let (recorder, waits, launcher) = (self.profile.as_ref()?, self.waits.as_ref()?, launcher());
        let (origin, now) = (&recorder.origin, Origin::now());
        let elapsed_ns = (now.instant - origin.instant).as_nanos() as u64;
        let all_ticks = now.ticks.saturating_sub(origin.ticks).max(1);
        let ns = |ticks: u64| (u128::from(ticks) * u128::from(elapsed_ns) / u128::from(all_ticks)) as u64;
        let (mut sites, current) = (recorder.sites.all.clone(), call::current());
        sites.extend(current.map(|(procedure, start)| Site {
            call: procedure.name.into(),
            class: procedure.class,
            calls: 1,
            ns: now.ticks.saturating_sub(start),
            waiting_ns: waits.late_ns - recorder.waited_ns,
            ..Site::default()
        }));
        for site in &mut sites {
            site.ns = ns(site.ns);
            site.waiting_ns = site.waiting_ns.min(site.ns);
        }
        let cpus = Vec::from_iter(hawser_sys::hardware::allowed_cpus());
        let used = self.engine.usage().into_iter().filter(|usage| usage.bytes > 0);
        let span = |(site, ticks): &(u32, Range<u64>)| {
            (*site, ns(ticks.start.saturating_sub(origin.ticks)), ns(ticks.end.saturating_sub(ticks.start)))
        };
        Some(RankProfile {
            hawser: Default::default(),
            version: VERSION,
            job: format!("{:016x}", recorder.job),
            is_spawned: launcher.parent_port().is_some(),
            program: std::env::current_exe().unwrap_or_default().to_string_lossy().into(),
            rank: launcher.rank(),
            ranks: launcher.size(),
            host: launcher.host_name().into(),
            cpus: cpus.chunk_by(|a, b| a + 1 == *b).map(|run| (run[0], run[run.len() - 1])).collect(),
            start_ns: origin.time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_nanos()
                as u64,
            elapsed_ns,
            is_complete: false,
            in_call: current.map(|(procedure, _)| procedure.name.into()),
            cpu_ns: now.scheduled[0].saturating_sub(origin.scheduled[0]),
            run_queue_ns: now.scheduled[1].saturating_sub(origin.scheduled[1]),
            polling_ns: waits.polling_ns,
            objects: recorder.sites.objects.clone(),
            sites,
            peers: self.peers(recorder),
            paths: used
                .map(|one| (format!("{} {}", one.transport, one.device).trim_end().into(), one.bytes))
                .collect(),
            events: self.events.log.iter().flat_map(|log| log.kept.clone()).collect(),
            trace: recorder.trace.iter().map(span).collect(),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_record_keeps_the_busiest_and_the_most_awaited_peers_and_the_sum_of_the_rest() {
        let peer = |rank: u32| Peer {
            rank: Some(rank),
            bytes: rank.into(),
            waiting_ns: (10_000 - rank).into(),
            ..Peer::default()
        };
        let kept = fewest((0..10_000).map(peer).chain([Peer { bytes: 5, ..Peer::default() }]).collect());
        assert_eq!(kept.len(), 2 * MAX_PEERS + 1);
        assert!(kept.contains(&peer(0)) && kept.contains(&peer(9999)) && !kept.contains(&peer(5000)));
        assert_eq!(kept.iter().map(|peer| peer.bytes).sum::<u64>(), (0..10_000).sum::<u64>() + 5);
    }
}
