//! Finding the dead where no launcher of ours does, as under `srun`. Each rank watches the next one that lives.
//!
//! A rank is dead if its doorbell is gone, or if its host refuses connections to it, no witness can reach it and it
//! ignores a ping. Silence proves nothing, so there the hosts go by majority: those that are cut off from one for
//! `HAWSER_PATIENCE` end their own ranks, and a little later the majority goes on without them.

use std::collections::{BTreeMap, BTreeSet};
use std::io::ErrorKind;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use hawser_boot::status::{Question, name_ranks};
use hawser_boot::wire::summed_frame;
use hawser_net::shm::Doorbell;
use hawser_proto::Peer;
use hawser_sys::process::tell_user;

use super::heartbeat::{ignore_a_ping, ping};
use super::monitor::{QUERY_TIMEOUT, Shared};
use crate::runtime::{DOORBELL_KEY, launcher, survival};

const ROUND: Duration = Duration::from_millis(100);
/// A rank of another host costs a connection, and is asked in every so many rounds.
const ROUNDS_PER_CALL: u64 = 2;
/// Between the pings that keep a path open to it, for when a firewall refuses new connections.
const BETWEEN_PINGS: Duration = Duration::from_secs(5);
const CHECKS_FOR_A_PONG: u32 = 4;
/// How much later than one side of a cut the other may come to its verdict, and act on it.
const MARGIN: Duration = Duration::from_secs(15);
/// A round that takes longer was one in which this process was stopped.
const LONGEST_ROUND: Duration = Duration::from_secs(6);
/// How many other hosts must fail to reach a silent one too.
const WITNESSES: usize = 2;
/// Of hosts that are killed at once, so many in a row are found at once. Any beyond them count as silent.
const KNOWN_HOSTS: usize = 4;

#[derive(Clone, Copy, PartialEq)]
enum Sign {
    Alive,
    Gone,
    Silent,
}

#[derive(Default)]
struct Watch {
    /// By rank, for those of this host.
    doorbells: BTreeMap<u32, Option<Vec<u8>>>,
    /// For how long each node has been silent.
    silence: BTreeMap<u32, Duration>,
    /// When the silence was last counted.
    counted_at: Option<Instant>,
    /// How many were known at the last look.
    deaths: usize,
    last_ping: Option<(u32, Instant)>,
}

fn is_near(rank: u32) -> bool {
    launcher().node_of(rank) == launcher().node_of(launcher().rank())
}

/// The other ranks that live, from the next one on.
fn others() -> impl Iterator<Item = u32> {
    let me = launcher().rank();
    (me + 1..launcher().size()).chain(0..me).filter(|rank| !survival::dead_ranks().contains(rank))
}

fn announce(ranks: &mut [u32], fate: &str) {
    ranks.sort_unstable();
    if !survival::is_leaving() {
        tell_user(&format!("hawser: the job goes on without {}, which {fate}\n", name_ranks(ranks)));
    }
    survival::declare_dead(ranks);
}

impl Shared {
    /// Runs until the monitor stops.
    pub(super) fn watch_for_deaths(&self) {
        let mut watch = Watch::default();
        for round in (0u64..).take_while(|_| !self.is_stopping.load(Ordering::Relaxed)) {
            std::thread::sleep(ROUND);
            let is_due = |next: &u32| is_near(*next) || round.is_multiple_of(ROUNDS_PER_CALL);
            let Some(next) = others().next().filter(|next| !launcher().is_starting() && is_due(next)) else {
                continue;
            };
            match self.sign_of(next, &mut watch) {
                Sign::Alive => {
                    watch.silence.clear();
                    let is_fresh = |(rank, at): (u32, Instant)| rank == next && at.elapsed() < BETWEEN_PINGS;
                    if !is_near(next) && !watch.last_ping.is_some_and(is_fresh) {
                        watch.last_ping = ping(next).map(|_| (next, Instant::now()));
                    }
                    let deaths = survival::dead_ranks().len();
                    if std::mem::replace(&mut watch.deaths, deaths) != deaths && !is_near(next) {
                        self.get_to_know_next_hosts();
                    }
                }
                Sign::Gone => self.confirm_deaths(next, &mut watch),
                Sign::Silent => self.count_silence(&mut watch),
            }
        }
    }

    /// A refusal shows a death only at an address that has answered before, since another may lead to the wrong host.
    pub(super) fn get_to_know_next_hosts(&self) {
        let mut nodes = BTreeSet::new();
        let firsts = others().filter(|rank| !is_near(*rank) && nodes.insert(launcher().node_of(*rank)));
        self.call_all(firsts.take(KNOWN_HOSTS), Question::Alive);
    }

    fn sign_of(&self, rank: u32, watch: &mut Watch) -> Sign {
        if is_near(rank) {
            let name = watch.doorbells.entry(rank).or_insert_with(|| launcher().get(rank, DOORBELL_KEY).ok());
            return if name.as_deref().is_none_or(Doorbell::exists) { Sign::Alive } else { Sign::Gone };
        }
        match self.ask::<()>(rank, Question::Alive, QUERY_TIMEOUT) {
            Ok(()) => Sign::Alive,
            Err(error) if error.kind() == ErrorKind::ConnectionRefused => Sign::Gone,
            Err(_) => Sign::Silent,
        }
    }

    /// Those that follow a dead rank have often died with it, and nobody else watches them.
    fn confirm_deaths(&self, first: u32, watch: &mut Watch) {
        let following = others().filter(|rank| *rank != first);
        let mut gone = vec![first];
        gone.extend(following.take_while(|rank| self.sign_of(*rank, watch) == Sign::Gone));
        // A firewall that refuses new connections leaves an open path alone.
        let is_certain = |ranks: &[u32]| {
            let far = Vec::from_iter(ranks.iter().copied().filter(|rank| !is_near(*rank)));
            far.is_empty() || ignore_a_ping(&far, CHECKS_FOR_A_PONG)
        };
        if let Some(count) = [gone.len(), 1].into_iter().find(|count| is_certain(&gone[..*count])) {
            announce(&mut gone[..count], "died, or exited without calling MPI_Finalize");
        }
    }

    /// Asks all of `ranks` at once, which are on other hosts. Returns those whose host's kernel has answered.
    fn call_all(&self, ranks: impl Iterator<Item = u32>, question: Question) -> Vec<u32> {
        let Some(out_of_band) = &self.out_of_band else { return Vec::new() };
        let deadline = Instant::now() + QUERY_TIMEOUT;
        let call = |rank| (rank, out_of_band.begin_connect(Peer(rank), summed_frame(&question), deadline));
        let outcomes =
            Vec::from_iter(ranks.map(call)).into_iter().map(|(rank, outcome)| (rank, outcome().err()));
        let answered = outcomes.filter(|(_, error)| {
            error
                .as_ref()
                .is_none_or(|it| matches!(it.kind(), ErrorKind::ConnectionRefused | ErrorKind::WouldBlock))
        });
        answered.map(|(rank, _)| rank).collect()
    }

    pub(super) fn reaches(&self, rank: u32) -> bool {
        rank < launcher().size() && !self.call_all([rank].into_iter(), Question::Alive).is_empty()
    }

    fn count_silence(&self, watch: &mut Watch) {
        let (me, mut nodes) = (launcher().rank(), BTreeMap::<u32, Vec<u32>>::new());
        others().chain([me]).for_each(|rank| nodes.entry(launcher().node_of(rank)).or_default().push(rank));
        // Two ranks speak for a host, since a stopped one's backlog fills up in the end.
        let spokesmen = nodes.values().flat_map(|ranks| ranks.iter().copied().take(2));
        let heard = self.call_all(spokesmen.filter(|rank| !is_near(*rank)), Question::Alive);
        let heard = BTreeMap::from_iter(heard.into_iter().map(|rank| (launcher().node_of(rank), rank)));
        let silent =
            nodes.keys().filter(|node| !heard.contains_key(node) && **node != launcher().node_of(me));
        // All the time counts, or a side whose connections fail at once would be slower than one that waits for them.
        let since = watch.counted_at.replace(Instant::now());
        let round = since.map_or(Duration::ZERO, |since| since.elapsed().min(LONGEST_ROUND));
        // The first round may have begun before the silence.
        let longer =
            |node: &u32| (*node, watch.silence.get(node).map_or(Duration::ZERO, |time| *time + round));
        watch.silence = silent.map(longer).collect();

        let silent_for =
            |time| Vec::from_iter(watch.silence.iter().filter(|it| *it.1 >= time).map(|it| *it.0));
        // Of two equal halves, the one with the first host goes on.
        let leaves_majority = |silent: &[u32]| {
            let holds_first = nodes.keys().next().is_some_and(|first| silent.contains(first));
            2 * silent.len() + usize::from(holds_first) <= nodes.len()
        };
        if !leaves_majority(&silent_for(self.patience)) {
            let ours = nodes.iter().filter(|(node, _)| !watch.silence.contains_key(node));
            self.drop_out_with(
                ours.flat_map(|(_, ranks)| ranks.clone()).filter(|rank| *rank != me).collect(),
            );
        }
        if leaves_majority(&silent_for(Duration::ZERO)) {
            // A host that others can reach has a majority too, and runs on.
            let is_cut_off = |node: &u32| {
                let question = Question::Reaches(nodes[node][0]);
                let ask = |witness: &u32| self.ask::<bool>(*witness, question, 2 * QUERY_TIMEOUT);
                heard.values().take(WITNESSES).map(ask).all(|answer| answer.is_ok_and(|reaches| !reaches))
            };
            for node in silent_for(self.patience + MARGIN).into_iter().filter(is_cut_off) {
                let fate =
                    format!("stayed out of reach for {} s (HAWSER_PATIENCE)", self.patience.as_secs_f64());
                announce(&mut nodes[&node].clone(), &fate);
            }
        }
    }

    fn drop_out_with(&self, ranks: Vec<u32>) -> ! {
        self.call_all(ranks.iter().copied().filter(|rank| !is_near(*rank)), Question::DropOut);
        for rank in ranks.into_iter().filter(|rank| is_near(*rank)) {
            // It ends without an answer.
            _ = self.ask::<()>(rank, Question::DropOut, ROUND);
        }
        survival::drop_out()
    }
}
