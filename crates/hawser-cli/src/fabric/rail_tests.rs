//! The ranks' part of `hawser doctor`: examine each host, then send traffic over each rail by itself.
//!
//! In a round, a host is in one test at most, so what its counters gain belongs to that test.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use anyhow::Result;
use hawser_boot::Checksums;
use hawser_net::{Endpoint, EndpointConfig, LinkTest, RailEnd, Reachability};
use serde::{Deserialize, Serialize};

use super::host::{self, HostReport};
use super::job::say_progress;
use super::lockstep::Lockstep;
use super::sysfs::Root;

/// Several packets of the largest size, yet too few at once to overrun anything that is sound.
const MESSAGE_BYTES: usize = 16 << 10;
/// Long enough to be read from the peer's memory.
const READ_BYTES: usize = 64 << 10;
const MOST_TRIPS: u32 = 2000;
const TRAFFIC_TIME: Duration = Duration::from_millis(1500);
const PATIENCE: Duration = Duration::from_secs(5);
/// Between the two readings of the error counters.
const SHORTEST_WATCH: Duration = Duration::from_secs(1);
/// Fewer signs of loss than this may be chance, or another job's.
const FEWEST_LOSSES: u64 = 5;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct TestEnd {
    pub host: usize,
    pub outlet: RailEnd,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Test {
    /// The first is the initiator.
    pub ends: [TestEnd; 2],
    pub prospect: Reachability,
    pub outcome: Outcome,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Outcome {
    Sound,
    /// With the cause.
    Dead(String),
    OnlySmallPackets,
    /// With the signs.
    Lossy(String),
    /// With the count.
    Damaging(String),
}

#[derive(Serialize, Deserialize)]
pub struct Examination {
    pub hosts: Vec<HostReport>,
    pub tests: Vec<Test>,
}

/// One rank's part in one test.
#[derive(Clone, Serialize, Deserialize)]
struct TestRole {
    test: usize,
    partner: usize,
    outlet: RailEnd,
    drives: bool,
}

/// What the two ends of a test measured. Only the initiator counts round trips.
#[derive(Clone, Default, Serialize, Deserialize)]
struct Reading {
    connected: bool,
    trips: u32,
    stalls: u32,
    failure: Option<String>,
    sequence_errors: Option<u64>,
    damaged: u64,
}

/// A round trip that takes this long has waited for a packet to be sent again.
pub fn stall_time(is_rdma: bool) -> Duration {
    Duration::from_millis(if is_rdma { 60 } else { 200 })
}

/// Whether that many signs of loss in that many round trips are a fault.
pub fn is_lossy(signs: u64, trips: u64) -> bool {
    signs >= FEWEST_LOSSES && signs * 200 >= trips
}

/// The leader gets the result.
pub fn run(lockstep: &mut Lockstep, root: Option<&str>, all_pairs: bool) -> Result<Option<Examination>> {
    let copy = host::copy_for(&lockstep.config.host, root)?;
    let own = HostReport::examine(&lockstep.config, copy.as_ref())?;
    let root = copy.unwrap_or(Root::own());
    let read_counters = || Vec::from_iter(own.used_ports().map(|port| (&port.name, root.errors(port))));
    let (before, began) = (read_counters(), Instant::now());
    let mut hosts = lockstep.gather(&own)?;
    let mut tests = plan(&hosts, all_pairs);

    let mut pass = |tests: &mut [Test], label, small_packets, is_due: &dyn Fn(&Test) -> bool| -> Result<()> {
        let due = Vec::from_iter(tests.iter_mut().filter(|test| is_due(test)));
        let readings = run_pass(lockstep, hosts.len(), &due, label, small_packets)?;
        for (test, reading) in due.into_iter().zip(readings) {
            test.outcome = match (small_packets, judge(&reading, test.ends[0].outlet.is_port())) {
                (true, Outcome::Sound) => Outcome::OnlySmallPackets,
                (_, outcome) => outcome,
            };
        }
        Ok(())
    };
    let is_possible = |test: &Test| !matches!(test.prospect, Reachability::Never(_));
    let is_dead = |test: &Test| is_possible(test) && matches!(test.outcome, Outcome::Dead(_));
    pass(&mut tests, "testing the rails", false, &is_possible)?;
    pass(&mut tests, "trying small packets", true, &|test| is_dead(test) && test.ends[0].outlet.is_port())?;
    // The rail may only have come back meanwhile.
    let is_doubtful = |test: &Test| test.outcome == Outcome::OnlySmallPackets;
    let doubtful = Vec::from_iter((0..tests.len()).filter(|index| is_doubtful(&tests[*index])));
    pass(&mut tests, "trying full packets again", false, &is_doubtful)?;
    for index in doubtful {
        if is_dead(&tests[index]) {
            tests[index].outcome = Outcome::OnlySmallPackets;
        }
    }

    if !before.is_empty() {
        std::thread::sleep(SHORTEST_WATCH.saturating_sub(began.elapsed()));
    }
    let risen = before.into_iter().zip(read_counters()).map(|((port, before), (_, after))| {
        let both = before
            .into_iter()
            .filter_map(|(name, first)| after.get(&name).map(|second| (name, first, *second)));
        (port.clone(), Vec::from_iter(both.filter(|(_, first, second)| second > first)))
    });
    hosts.iter_mut().zip(lockstep.gather(&risen.collect())?).for_each(|(host, risen)| host.risen = risen);
    Ok(lockstep.leads().then_some(Examination { hosts, tests }))
}

/// Each host with its neighbours in the list, which mostly share its switch, and with two hosts far from it.
fn pairs(hosts: usize, all_pairs: bool) -> BTreeSet<(usize, usize)> {
    let distances = if all_pairs { Vec::from_iter(1..=hosts / 2) } else { vec![1, (hosts / 3).max(2)] };
    let pairs =
        distances.into_iter().flat_map(|distance| (0..hosts).map(move |one| (one, (one + distance) % hosts)));
    pairs.filter(|(one, other)| one != other).map(|(one, other)| (one.min(other), one.max(other))).collect()
}

fn plan(hosts: &[HostReport], all_pairs: bool) -> Vec<Test> {
    let mut tests = Vec::new();
    for (near, far) in pairs(hosts.len(), all_pairs) {
        let (Some(ours), Some(theirs)) = (&hosts[near].survey, &hosts[far].survey) else { continue };
        let rails = ours.rails_to(theirs);
        // The port's own test covers that cable, and a fault must not be named twice.
        let is_covered = |outlet: &RailEnd| {
            let ports = rails
                .iter()
                .filter(|rail| rail.1 == Reachability::Sure)
                .filter_map(|rail| hosts[near].port(rail.0[0].name()));
            !outlet.is_port()
                && ports.filter_map(|port| port.interface.as_deref()).any(|name| name == outlet.name())
        };
        for ([ours, theirs], prospect) in rails.iter().filter(|rail| !is_covered(&rail.0[0])).cloned() {
            let ends = [TestEnd { host: near, outlet: ours }, TestEnd { host: far, outlet: theirs }];
            let outcome = Outcome::Dead("the ports cannot be paired".into());
            tests.push(Test { ends, prospect, outcome });
        }
    }
    tests
}

/// For each host, its part in each round.
fn schedule(hosts: usize, tests: &[&mut Test]) -> Vec<Vec<Option<TestRole>>> {
    let mut parts: Vec<Vec<Option<TestRole>>> = vec![Vec::new(); hosts];
    let mut rounds = 0;
    for (test, Test { ends, .. }) in tests.iter().map(|test| &**test).enumerate() {
        let is_free = |round: &usize| ends.iter().all(|end| parts[end.host][*round].is_none());
        let round = (0..rounds).find(is_free).unwrap_or(rounds);
        if round == rounds {
            rounds += 1;
            parts.iter_mut().for_each(|parts| parts.push(None));
        }
        for (side, TestEnd { host, outlet }) in ends.iter().cloned().enumerate() {
            parts[host][round] =
                Some(TestRole { test, partner: ends[1 - side].host, outlet, drives: side == 0 });
        }
    }
    parts
}

/// The leader gives the tests, and gets a reading for each.
fn run_pass(
    lockstep: &mut Lockstep,
    hosts: usize,
    tests: &[&mut Test],
    label: &str,
    small_packets: bool,
) -> Result<Vec<Reading>> {
    let (parts, root) = (lockstep.scatter(schedule(hosts, tests))?, Root::own());
    let mut own = Vec::new();
    for (round, part) in parts.iter().enumerate() {
        if lockstep.leads() {
            say_progress(format!("{label}, round {} of {}", round + 1, parts.len()))?;
        }
        let open = |part: &TestRole| {
            let config = EndpointConfig { checksums: Checksums::All, ..lockstep.config.clone() };
            let mut endpoint = Endpoint::open_on(config, &part.outlet)?;
            if small_packets {
                endpoint.shrink_packets();
            }
            Ok(endpoint)
        };
        let count = || root.sequence_errors(part.as_ref()?.outlet.name());
        let (before, partner) = (count(), part.as_ref().map(|part| (part.partner, open(part))));
        let (mut trial, mut reading) = (lockstep.meet(partner, READ_BYTES, PATIENCE)?, Reading::default());
        if let Some((part, trial)) = part.as_ref().filter(|part| part.drives).zip(trial.as_mut()) {
            let trial = trial.as_mut().map_err(|cause| cause.clone());
            reading.failure = trial.and_then(|trial| drive(trial, part.outlet.is_port(), &mut reading)).err();
        }
        lockstep.serve(trial.as_mut().and_then(|trial| trial.as_mut().ok()))?;
        reading.sequence_errors = count().zip(before).map(|(after, before)| after.saturating_sub(before));
        reading.damaged = trial.iter().flatten().flat_map(LinkTest::usage).map(|usage| usage.damaged).sum();
        own.extend(part.as_ref().map(|part| (part.test, part.drives, reading)));
    }
    let mut all = lockstep.gather(&own)?.concat();
    all.sort_by_key(|(test, drives, _)| (*test, !drives));
    let merge = |both: &[(usize, bool, Reading)]| {
        let sequence_errors = both.iter().map(|end| end.2.sequence_errors).sum();
        Reading { sequence_errors, damaged: both.iter().map(|end| end.2.damaged).sum(), ..both[0].2.clone() }
    };
    Ok(all.chunks(2).map(merge).collect())
}

fn drive(trial: &mut LinkTest, is_rdma: bool, reading: &mut Reading) -> Result<(), String> {
    trial.round_trip(0)?;
    reading.connected = true;
    let began = Instant::now();
    // A lossy rail is slow, so keep going until there are enough round trips to judge it.
    let goes_on = |reading: &Reading| {
        let limit = if reading.stalls > 0 { 3 * TRAFFIC_TIME } else { TRAFFIC_TIME };
        reading.trips < MOST_TRIPS && began.elapsed() < limit
    };
    while goes_on(reading) {
        reading.stalls += u32::from(trial.round_trip(MESSAGE_BYTES)? >= stall_time(is_rdma));
        reading.trips += 1;
    }
    trial.round_trip(READ_BYTES).map(drop)
}

fn judge(reading: &Reading, is_rdma: bool) -> Outcome {
    let &Reading { connected, trips, stalls, sequence_errors, damaged, .. } = reading;
    // Unlike loss, this is never chance or load.
    if damaged > 0 {
        return Outcome::Damaging(format!(
            "{damaged} of the frames of {trips} round trips had a wrong checksum"
        ));
    }
    // A busy host stalls too, so time is the measure only where the driver counts nothing.
    if is_lossy(sequence_errors.unwrap_or(stalls.into()), trips.into()) && trips > 0 {
        let gaps =
            sequence_errors.map(|gaps| format!("the ports counted {gaps} gaps in their packets, and "));
        let time = stall_time(is_rdma).as_millis();
        return Outcome::Lossy(format!(
            "{}{stalls} of {trips} round trips took over {time} ms",
            gaps.unwrap_or_default()
        ));
    }
    match &reading.failure {
        None => Outcome::Sound,
        // Connecting over RDMA takes a full packet already.
        Some(_) if connected && trips == 0 && !is_rdma => Outcome::OnlySmallPackets,
        Some(cause) => Outcome::Dead(cause.clone()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_host_meets_several_others_in_few_rounds_however_many_there_are() {
        for hosts in [2, 3, 4, 5, 6, 7, 64, 1001] {
            let test = |(near, far)| {
                let ends = [near, far].map(|host| TestEnd { host, outlet: RailEnd::AnyTcp });
                Test { ends, prospect: Reachability::Sure, outcome: Outcome::Sound }
            };
            let mut tests = Vec::from_iter(pairs(hosts, false).into_iter().map(test));
            let parts = schedule(hosts, &Vec::from_iter(&mut tests));
            for (host, own) in parts.iter().enumerate() {
                assert!(
                    own.len() <= 7 && own.iter().flatten().count() >= 3.min(hosts - 1),
                    "{host} of {hosts}"
                );
                for (round, part) in
                    own.iter().enumerate().filter_map(|(round, part)| Some((round, part.as_ref()?)))
                {
                    let theirs = parts[part.partner][round].as_ref().unwrap();
                    assert_eq!((theirs.partner, theirs.test, theirs.drives), (host, part.test, !part.drives));
                }
            }
            assert_eq!(pairs(hosts, true).len(), hosts * (hosts - 1) / 2);
        }
    }

    #[test]
    fn loss_is_judged_by_the_counters_if_there_are_any_and_by_stalls_if_not() {
        let is_lossy = |stalls, sequence_errors| {
            let reading =
                Reading { connected: true, trips: 500, stalls, sequence_errors, ..Reading::default() };
            matches!(judge(&reading, true), Outcome::Lossy(_))
        };
        assert!(is_lossy(0, Some(40)) && is_lossy(20, None));
        assert!(!is_lossy(20, Some(0)), "the host was only busy");
        assert!(!is_lossy(1, None) && !is_lossy(0, Some(1)));
    }
}
