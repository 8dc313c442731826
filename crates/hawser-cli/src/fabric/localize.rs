//! Fault localization: from failed tests between pairs of ports to the ports at fault. No I/O.
//!
//! A port is blamed only if it fails with most of its partners, and one of those works with another port. Other
//! failures are reported with no location, since a guess would send someone to the wrong cable.

use std::collections::{BTreeMap, BTreeSet};

use hawser_diagnose::{Finding, Report, Severity};
use hawser_net::{Mismatch, Reachability};

use super::host::HostReport;
use super::rail_tests::{Outcome, Test, TestEnd};
use super::strings;

/// A finding quotes this many tests at most.
const MOST_EVIDENCE: usize = 8;

fn has_failed(test: &Test) -> bool {
    test.outcome != Outcome::Sound
}

/// The failed tests in groups, each with the port that explains it, if one does.
fn blame(tests: &[Test]) -> Vec<(Option<&TestEnd>, Vec<&Test>)> {
    let mut records: BTreeMap<&TestEnd, (usize, Vec<&Test>)> = BTreeMap::new();
    for test in tests {
        for end in &test.ends {
            let (passed, failed) = records.entry(end).or_default();
            if has_failed(test) { failed.push(test) } else { *passed += 1 }
        }
    }
    // One success may be luck, so a partner counts as healthy only if it fails less often than the suspect.
    let share_failed =
        |end: &TestEnd| records[end].1.len() as f64 / (records[end].0 + records[end].1.len()) as f64;
    let is_at_fault = |end: &TestEnd| {
        let mut partners = records[end].1.iter().flat_map(|test| &test.ends);
        let vouches = |partner: &TestEnd| records[partner].0 > 0 && share_failed(partner) < share_failed(end);
        // Ports that work only with each other are behind one bad link between switches.
        let mut passed_with = tests.iter().filter(|test| !has_failed(test) && test.ends.contains(end));
        share_failed(end) > 0.5
            && partners.any(vouches)
            && passed_with.all(|test| test.ends.iter().any(|other| share_failed(other) <= 0.5))
    };
    let mut suspects = Vec::from_iter(records.keys().copied().filter(|end| is_at_fault(end)));
    suspects.sort_by(|a, b| share_failed(b).total_cmp(&share_failed(a)));
    let (mut blamed, mut groups) = (BTreeSet::new(), Vec::new());
    for end in suspects {
        // Failures that a worse port explains do not count again.
        let (passed, failed) = &records[end];
        let unexplained = failed.iter().filter(|test| test.ends.iter().all(|end| !blamed.contains(end)));
        if unexplained.count() > *passed {
            blamed.insert(end);
            groups.push((Some(end), failed.clone()));
        }
    }
    let mut rest: BTreeMap<_, Vec<&Test>> = BTreeMap::new();
    for test in
        tests.iter().filter(|test| has_failed(test) && test.ends.iter().all(|end| !blamed.contains(end)))
    {
        rest.entry((test.ends[0].outlet.name(), kind(test).id)).or_default().push(test);
    }
    groups.extend(rest.into_values().map(|tests| (None, tests)));
    groups
}

struct FaultKind {
    id: &'static str,
    what: &'static str,
    advice: Vec<String>,
}

fn kind(test: &Test) -> FaultKind {
    let is_rdma = test.ends[0].outlet.is_port();
    let (id, what, advice) = match (test.prospect, &test.outcome) {
        (Reachability::Never(Mismatch::LinkLayer), _) => (
            "mixed-link-layers",
            "joins two of InfiniBand, RoCE and iWARP",
            strings(["Cable and configure the hosts alike, or check which ports HAWSER_DEVICES leaves."]),
        ),
        (Reachability::Never(Mismatch::Partition), _) => (
            "pkey-mismatch",
            "has no partition in common in which one end is a full member",
            strings([
                "Add the port to the others' partition in the subnet manager, or check HAWSER_PARTITION.",
            ]),
        ),
        (Reachability::Never(Mismatch::Subnet), _) => (
            "destination-unreachable",
            "joins different InfiniBand subnets",
            strings(["Check which switch the port is cabled to, and the subnet manager's prefix."]),
        ),
        (Reachability::Never(Mismatch::Gid), _) | (Reachability::Guess, Outcome::Dead(_)) => (
            "roce-gid-mismatch",
            "has no GIDs on one subnet, and none that reach each other",
            strings([
                "Give the port's interface an address on the subnet of the others, or a route to it.",
                "Compare the hosts' GIDs by address and version with hawser devices, and check HAWSER_GID_INDEX.",
            ]),
        ),
        (_, Outcome::OnlySmallPackets) => (
            "mtu-mismatch",
            "carries small packets, but drops those of full size",
            strings(["Raise the MTU of the switch port to that of the hosts, or lower theirs."]),
        ),
        (_, Outcome::Lossy(_)) => (
            if is_rdma { "roce-packet-loss" } else { "link-flap" },
            "loses packets, even under a light load",
            strings([
                "Reseat or replace the cable or optic, and read the switch port's error counters.",
                "If other jobs were loading the link, check its flow control (PFC, ECN), and test again when it is idle.",
            ]),
        ),
        (_, Outcome::Damaging(_)) => (
            "link-corruption",
            "changes bytes in transit",
            strings([
                "A cable's errors would fail the link's own CRC, so suspect the adapter, its offloads and PCIe slot, or a switch.",
                "Until it is mended, leave it out with HAWSER_DEVICES. Programs without checksums may get wrong data over it.",
            ]),
        ),
        _ if is_rdma => (
            "transport-retry-exceeded",
            "is up, but its packets do not arrive, in one direction or both",
            strings([
                "Check the cable, and the switch port's state, VLAN and filters.",
                "If TCP fails too, check the firewall: every connection starts with a handshake over TCP.",
            ]),
        ),
        _ => (
            "tcp-wrong-interface",
            "is up, but carries no TCP connection",
            strings([
                "Check the cable, the switch port and the firewall; HAWSER_TCP_PORTS sets the ports to open.",
                "If it is not meant to join these hosts, leave it out with HAWSER_DEVICES.",
            ]),
        ),
    };
    FaultKind { id, what, advice }
}

pub fn judge(hosts: &[HostReport], tests: &[Test], report: &mut Report) {
    let place = |end: &TestEnd| hosts[end.host].place(end.outlet.name());
    let hosts_of = |test: &Test| test.ends.each_ref().map(|end| end.host);
    let works =
        |test: &&Test| matches!(test.outcome, Outcome::Sound | Outcome::Lossy(_) | Outcome::Damaging(_));
    let joined = BTreeSet::from_iter(
        tests.iter().filter(works).map(|test| (hosts_of(test), test.ends[0].outlet.is_port())),
    );
    let has_rdma = |test: &Test| joined.contains(&(hosts_of(test), true));
    let is_cut_off = |test: &&Test| !has_rdma(test) && !joined.contains(&(hosts_of(test), false));
    let line = |test: &Test| {
        let detail = match (&test.outcome, test.prospect) {
            (_, Reachability::Never(Mismatch::Partition)) => {
                let keys = |end: &TestEnd| {
                    hosts[end.host].port(end.outlet.name()).map(|port| port.partitions.join(" "))
                };
                format!(
                    "partitions {}",
                    test.ends.each_ref().map(|end| keys(end).unwrap_or_default()).join(" against ")
                )
            }
            (Outcome::Dead(detail) | Outcome::Lossy(detail) | Outcome::Damaging(detail), _) => detail.clone(),
            _ => "only small packets arrive".into(),
        };
        format!("{} to {}: {detail}", place(&test.ends[0]), place(&test.ends[1]))
    };
    for (end, failed) in blame(tests) {
        // A lossy port may fail a test outright, but a dead one never shows loss.
        let telling =
            failed.iter().find(|test| !matches!(test.outcome, Outcome::Dead(_))).unwrap_or(&failed[0]);
        let FaultKind { id, what, mut advice } = kind(telling);
        let name = telling.ends[0].outlet.name();
        if end.is_none() && failed.iter().all(|test| test.prospect != Reachability::Sure && has_rdma(test)) {
            report.notes.push(format!("{name} does not join these hosts, and nothing says that it should."));
            continue;
        }
        let summary = match end {
            Some(end) => {
                format!("The link of {} {what}. Other hosts' ports work with each other.", place(end))
            }
            None => {
                advice.insert(0, match hosts.len() {
                    2 => "Run hawser doctor with a third host, which tells the two ends apart.".into(),
                    _ => "Look at what these paths share, such as a switch or a link between switches. --all-pairs tests more of them.".into(),
                });
                format!("The rail of {name} {what}. The tests point to no single port.")
            }
        };
        let mut evidence = Vec::from_iter(failed.iter().take(MOST_EVIDENCE).map(|test| line(test)));
        if failed.len() > MOST_EVIDENCE {
            evidence.push(format!("and {} more", failed.len() - MOST_EVIDENCE));
        }
        let severity = if failed.iter().any(is_cut_off) { Severity::Fatal } else { Severity::Warning };
        report.findings.push(Finding {
            id,
            severity,
            summary,
            evidence,
            advice,
            r#where: end.map(place).unwrap_or_default(),
        });
    }
}

#[cfg(test)]
mod tests {
    use hawser_net::RailEnd;

    use super::*;

    /// Every pair of hosts on two rails, of which the first is sound.
    fn findings(count: usize, second: impl Fn(usize, usize) -> (Reachability, Outcome)) -> Vec<String> {
        let hosts = Vec::from_iter(
            (0..count).map(|host| HostReport { name: format!("n{host}"), ..HostReport::default() }),
        );
        let mut tests = Vec::new();
        for (near, far) in (0..count).flat_map(|far| (0..far).map(move |near| (near, far))) {
            for (port, (prospect, outcome)) in
                [("a:1", (Reachability::Sure, Outcome::Sound)), ("b:1", second(near, far))]
            {
                let ends = [near, far].map(|host| TestEnd { host, outlet: RailEnd::Port(port.into()) });
                tests.push(Test { ends, prospect, outcome });
            }
        }
        let mut report = Report::default();
        judge(&hosts, &tests, &mut report);
        report.findings.iter().map(|finding| format!("{} at {}", finding.id, finding.r#where)).collect()
    }

    fn dead_if(is_dead: bool) -> (Reachability, Outcome) {
        (Reachability::Sure, if is_dead { Outcome::Dead("no answer".into()) } else { Outcome::Sound })
    }

    #[test]
    fn any_set_of_dead_ports_is_named_exactly_while_two_sound_ones_remain() {
        for count in 3..=7 {
            for dead in (0..1u32 << count).filter(|dead| dead.count_ones() + 2 <= count as u32) {
                let is_dead = |host: usize| dead >> host & 1 == 1;
                let expected = (0..count).filter(|host| is_dead(*host));
                let expected =
                    Vec::from_iter(expected.map(|host| format!("transport-retry-exceeded at n{host} b:1")));
                assert_eq!(findings(count, |near, far| dead_if(is_dead(near) || is_dead(far))), expected);
            }
        }
    }

    #[test]
    fn no_port_is_blamed_for_two_hosts_a_dead_switch_one_bad_path_or_a_cut_between_switches() {
        let nowhere = ["transport-retry-exceeded at "];
        assert_eq!(findings(2, |_, _| dead_if(true)), nowhere);
        assert_eq!(findings(4, |_, _| dead_if(true)), nowhere);
        assert_eq!(findings(3, |near, far| dead_if((near, far) == (0, 2))), nowhere);
        for split in [2, 3] {
            assert_eq!(findings(6, |near, far| dead_if(near < split && far >= split)), nowhere);
        }
    }

    #[test]
    fn a_lossy_port_that_once_passes_or_once_fails_outright_is_still_named_for_loss() {
        let second = |near, far| match (near, far) {
            (0, 1) => dead_if(true),
            (0, 2..5) => (Reachability::Sure, Outcome::Lossy(String::new())),
            _ => dead_if(false),
        };
        assert_eq!(findings(6, second), ["roce-packet-loss at n0 b:1"]);
    }

    #[test]
    fn a_port_that_cannot_be_paired_is_named_with_the_reason() {
        let odd = |prospect| {
            findings(3, |_, far| if far == 2 { (prospect, dead_if(true).1) } else { dead_if(false) })
        };
        assert_eq!(odd(Reachability::Never(Mismatch::Partition)), ["pkey-mismatch at n2 b:1"]);
        assert_eq!(odd(Reachability::Guess), ["roce-gid-mismatch at n2 b:1"]);
    }

    #[test]
    fn spare_ports_that_never_led_to_each_other_are_no_finding() {
        assert_eq!(findings(3, |_, _| (Reachability::Guess, dead_if(true).1)), [""; 0]);
    }
}
