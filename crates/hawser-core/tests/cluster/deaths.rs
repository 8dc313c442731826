//! Ranks and hosts die at any moment, amid link faults. The survivors agree, get right data or an error, and finish.
//!
//! Each rank goes through rounds: some communication, an agreement on how that went, and a shrink unless it went well.

use hawser_core::{Mode, OpId, Pattern, Reduction, Source, Tidings, TypeId};
use hawser_data::{BuiltinOp, Primitive};
use hawser_net::sim::for_each_seed;

use super::*;

const ROUNDS: u64 = 4;
/// In a flag, where each rank also clears the bit of its number.
const WENT_WELL: i32 = 1 << 30;

/// What a rank has been told, which must be the same at all that live.
#[derive(Debug, PartialEq)]
enum Verdict {
    Agreed { flag: i32, has_failed: bool },
    Shrunk(Vec<Peer>),
}

/// A request of a round's communication. `expected` is what `into` holds if it succeeds.
struct Transfer {
    request: RequestId,
    from: UserBuf,
    into: UserBuf,
    expected: Vec<u8>,
}

enum Doing {
    Nothing,
    Communicating { open: Vec<Transfer>, went_well: bool, revokes: bool },
    Agreeing { request: RequestId, flag: UserBuf, own: i32 },
    Shrinking { request: RequestId, rest: CommId },
}

struct Program {
    rank: usize,
    comm: CommId,
    round: u64,
    doing: Doing,
    verdicts: Vec<Verdict>,
}

fn members(engine: &Engine, comm: CommId) -> Vec<Peer> {
    engine.comms.group(comm).unwrap().peers().collect()
}

fn data_of(Peer(rank): Peer, round: u64, length: usize) -> Vec<u8> {
    vec![1 + rank as u8 + 16 * round as u8; length]
}

impl Program {
    fn is_over(&self) -> bool {
        self.round == ROUNDS && matches!(self.doing, Doing::Nothing)
    }

    fn describe(&self, engine: &Engine) -> String {
        let doing = match &self.doing {
            Doing::Nothing => "nothing".into(),
            Doing::Communicating { open, went_well, .. } => format!("{} transfers, {went_well}", open.len()),
            Doing::Agreeing { .. } => "an agreement".into(),
            Doing::Shrinking { .. } => "a shrink".into(),
        };
        let dead = Vec::from_iter(engine.dead_members(WORLD).unwrap().peers().map(|Peer(rank)| rank));
        format!("rank {} knows of {dead:?} and awaits {doing} in round {}", self.rank, self.round)
    }

    fn communicate(&self, cluster: &mut Cluster, seed: u64) -> Vec<Transfer> {
        let mut common = fastrand::Rng::with_seed(seed * ROUNDS + self.round);
        let (me, comm, all) =
            (Peer(self.rank as u32), self.comm, members(&cluster.engines[self.rank], self.comm));
        let length = [1, 8, 3000, 20_000, 70_000][common.usize(..5)];
        let data = |peer| data_of(peer, self.round, length);
        let (from, into) = (cluster.buffer(data(me)), cluster.buffer(vec![0; length]));
        let engine = &mut cluster.engines[self.rank];
        let transfer = |request: hawser_proto::Result<_>, from: &UserBuf, into: &UserBuf, expected| {
            Transfer { request: request.unwrap(), from: from.clone(), into: into.clone(), expected }
        };
        let none = &UserBuf::EMPTY;
        match common.u8(..3) {
            0 => {
                let (datatype, op) = (TypeId::of(Primitive::Uint8), OpId::of(BuiltinOp::Sum));
                let reduction = Reduction { send: Some(from.clone()), receive: into.clone(), datatype, op };
                let sum =
                    all.iter().fold(0u8, |sum, peer| sum.wrapping_add(data_of(*peer, self.round, 1)[0]));
                let request = engine.coll().start(comm, Collective::Allreduce(reduction));
                vec![transfer(request, &from, &into, vec![sum; length])]
            }
            1 => {
                let root = common.usize(..all.len());
                let call = Collective::Broadcast { data: from.clone(), root: root as i32 };
                vec![transfer(engine.coll().start(comm, call), none, &from, data(all[root]))]
            }
            _ => {
                let own = engine.comms.rank(comm).unwrap();
                let (left, right) = ((own + all.len() - 1) % all.len(), (own + 1) % all.len());
                let source = if common.bool() { Source::Any } else { Source::Rank(left as i32) };
                let receive = engine.p2p().start_receive(Pattern { comm, source, tag: None }, into.clone());
                let send = engine.p2p().start_send(comm, Some(right as i32), 0, from.clone(), Mode::Standard);
                vec![transfer(receive, none, &into, data(all[left])), transfer(send, &from, none, Vec::new())]
            }
        }
    }

    fn advance(&mut self, cluster: &mut Cluster, seed: u64) {
        let engine = &mut cluster.engines[self.rank];
        match &mut self.doing {
            Doing::Nothing if self.round < ROUNDS => {
                let open = self.communicate(cluster, seed);
                // A send to a rank whose wildcard has failed needs the revocation. A collective ends without one.
                let revokes = open.len() > 1 || seed % 4 < 2;
                self.doing = Doing::Communicating { open, went_well: true, revokes };
            }
            Doing::Nothing => {}
            Doing::Communicating { open, went_well, revokes } => {
                open.retain(|Transfer { request, from, into, expected }| {
                    let Some(completion) = engine.p2p().finish(*request).unwrap() else { return true };
                    match completion.error {
                        Some(error) if error.is_fault() => *went_well = false,
                        Some(error) => panic!("{error}"),
                        None => assert!(into.to_vec() == *expected, "a call succeeded with wrong data"),
                    }
                    [from, into].iter().for_each(|buffer| buffer.write_at(0, &vec![POISON; buffer.len()]));
                    false
                });
                if !*went_well && *revokes {
                    engine.revoke(self.comm).unwrap();
                }
                if open.is_empty() {
                    let own = !(1 << self.rank) & !(if *went_well { 0 } else { WENT_WELL });
                    let flag = cluster.buffer(own.to_ne_bytes().into());
                    let request =
                        cluster.engines[self.rank].start_agreement(self.comm, flag.clone()).unwrap();
                    self.doing = Doing::Agreeing { request, flag, own };
                }
            }
            Doing::Agreeing { request, flag, own } => {
                let Some(completion) = engine.p2p().finish(*request).unwrap() else { return };
                let agreed = i32::from_ne_bytes(flag.to_vec().try_into().unwrap());
                flag.write_at(0, &[POISON; 4]);
                assert_eq!(agreed & *own, agreed, "a vote of a rank that lives was left out");
                let has_failed = completion.error.is_some();
                let is_heard = |peer: &Peer| agreed & 1 << peer.0 == 0;
                assert!(has_failed || members(engine, self.comm).iter().all(is_heard), "a silent loss");
                assert!(!has_failed || engine.dead_members(self.comm).unwrap().size() > 0);
                self.verdicts.push(Verdict::Agreed { flag: agreed, has_failed });
                (self.round, self.doing) = (self.round + 1, Doing::Nothing);
                if has_failed || agreed & WENT_WELL == 0 {
                    let (rest, request) = engine.start_shrink(self.comm).unwrap();
                    self.doing = Doing::Shrinking { request, rest };
                }
            }
            Doing::Shrinking { request, rest } => {
                let Some(completion) = engine.p2p().finish(*request).unwrap() else { return };
                assert_eq!(completion.error, None);
                self.verdicts.push(Verdict::Shrunk(members(engine, *rest)));
                let old = std::mem::replace(&mut self.comm, *rest);
                if old != WORLD {
                    engine.free_comm(old).unwrap();
                }
                self.doing = Doing::Nothing;
            }
        }
    }
}

/// The ranks that die together once so many polls have found something: single ones, or whole hosts.
fn plan_deaths(rng: &mut fastrand::Rng, host_of: &[u32]) -> Vec<(usize, Vec<usize>)> {
    let (ranks, mut moment) = (host_of.len(), 0);
    let (survivor, mut deaths) = (rng.usize(..ranks), Vec::new());
    for _ in 0..rng.usize(1..5) {
        // The root of the agreements is the likeliest to matter, and so is a death during the recovery from another.
        let victim = if rng.bool() { deaths.len() % ranks } else { rng.usize(..ranks) };
        let takes_host = rng.u8(..3) == 0;
        let dies = |rank: &usize| *rank == victim || takes_host && host_of[*rank] == host_of[victim];
        let longest = [3, 20, 60 * ranks][rng.usize(..3)];
        moment += rng.usize(..longest);
        deaths.push((moment, Vec::from_iter((0..ranks).filter(dies).filter(|rank| *rank != survivor))));
    }
    deaths
}

/// Returns the simulator, and whether the survivors had to shrink.
fn run(seed: u64) -> (Simulator, bool) {
    let mut rng = fastrand::Rng::with_seed(!seed);
    let hosts = Vec::from_iter(
        (0..rng.usize(2..6))
            .map(|_| if seed % 8 < 2 { rng.u32(1..4) } else { 1 + u32::from(rng.u8(..8) == 0) }),
    );
    let mut cluster = Cluster::of(&hosts, seed, true);
    let (ranks, tidings) =
        (cluster.engines.len(), [Tidings::FromLauncher, Tidings::FromRanks][rng.usize(..2)]);
    for engine in &mut cluster.engines {
        engine.comms.set_nodes(cluster.host_of.clone());
        engine.tolerate_faults(tidings);
    }
    let program = |rank| Program { rank, comm: WORLD, round: 0, doing: Doing::Nothing, verdicts: Vec::new() };
    let (mut living, mut dead) = (Vec::from_iter((0..ranks).map(program)), Vec::new());
    let (mut deaths, mut events, delay) = (plan_deaths(&mut rng, &cluster.host_of), 0, rng.u32(1..30));
    while living.iter().any(|it| !it.is_over() || cluster.engines[it.rank].holds_decisions()) {
        cluster.sim.step();
        let now = cluster.sim.now();
        let states = living.iter().map(|program| program.describe(&cluster.engines[program.rank]));
        assert!(now < DEADLINE, "the survivors of {dead:?} hang: {:#?}", Vec::from_iter(states));
        if now > FAULTS_END {
            cluster.sim.set_faults(false);
        }
        for index in 0..living.len() {
            let (rank, next) = (living[index].rank, living[(index + 1) % living.len()].rank);
            if !cluster.sim.is_running(Peer(rank as u32)) || rng.bool() {
                continue;
            }
            let engine = &mut cluster.engines[rank];
            // Without a launcher, a rank finds only those between itself and the next that lives.
            let distance = |other: usize| (other + ranks - rank - 1) % ranks;
            let is_seen =
                |victim: &&usize| tidings == Tidings::FromLauncher || distance(**victim) < distance(next);
            if !dead.is_empty() && rng.u32(..delay) == 0 {
                engine.declare_dead(dead.iter().filter(is_seen).map(|victim| Peer(*victim as u32)));
            }
            events += usize::from(engine.poll());
            engine.review_faults(|| now);
            for event in engine.take_events().unwrap_or_default() {
                match event {
                    Event::PeerFailed { peer, error, .. } => assert!(dead.contains(&peer.index()), "{error}"),
                    Event::News(_) => {}
                    _ => panic!("rank {rank} would end"),
                }
            }
            living[index].advance(&mut cluster, seed);
        }
        for (_, victims) in deaths.extract_if(.., |(moment, _)| *moment <= events) {
            for victim in living.extract_if(.., |program| victims.contains(&program.rank)) {
                cluster.sim.kill(Peer(victim.rank as u32));
                dead.push(victim.rank);
            }
        }
    }
    for program in &living {
        assert_eq!(program.verdicts, living[0].verdicts, "the survivors disagree");
        assert!(members(&cluster.engines[program.rank], program.comm).contains(&Peer(living[0].rank as u32)));
    }
    (cluster.sim, living[0].comm != WORLD)
}

#[test]
fn survivors_agree_and_finish_whoever_dies_whenever() {
    let shrunk = AtomicU64::new(0);
    for_each_seed(1000, |seed| {
        let (sim, has_shrunk) = run(seed);
        shrunk.fetch_add(has_shrunk.into(), Ordering::Relaxed);
        sim
    });
    assert!(shrunk.into_inner() > 0, "no death came in time to matter");
}
