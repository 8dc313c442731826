//! What the hosts' own readings show, each by itself and beside the others'. No I/O.

use std::collections::{BTreeMap, BTreeSet};

use hawser_diagnose::{Finding, Report, Severity};
use hawser_net::{AMPLE_MEMLOCK, Reachability};

use super::host::{HostReport, Use};
use super::rail_tests::{Outcome, Test};
use super::sysfs::{PcieLink, Port};

/// The usual soft limit. A hard one below it leaves a job too few connections.
const FEWEST_OPEN_FILES: u64 = 1024;
/// More findings than this that differ only in their place become one.
const MOST_REPEATS: usize = 4;
const MOST_NAMES: usize = 16;

pub fn warning(id: &'static str, place: String, summary: &str, evidence: String, advice: &str) -> Finding {
    let (summary, evidence, advice) = (summary.into(), vec![evidence], vec![advice.into()]);
    Finding { id, severity: Severity::Warning, summary, evidence, advice, r#where: place }
}

pub fn judge(hosts: &[HostReport], tests: &[Test], report: &mut Report) {
    let mut found = Vec::new();
    for host in hosts {
        let before = found.len();
        found.extend(memlock(host));
        let is_short_of_memory = found.len() > before;
        found.extend(unused_ports(host, hosts, is_short_of_memory));
        if found.len() == before && host.wants_rdma && host.used_ports().count() == 0 {
            found.extend(lone_tcp(host, hosts));
        }
        found.extend(open_files(host));
        found.extend(
            host.used_ports().flat_map(|port| [narrow_link(host, port), counters(host, port)]).flatten(),
        );
    }
    rails(hosts, tests).iter().for_each(|rail| found.extend(odd_ports(rail)));
    found.extend(versions(hosts, &mut report.notes));
    report.findings.extend(merge(found));
    report.notes.extend(notes(hosts));
}

pub fn names<'a>(names: impl IntoIterator<Item = &'a str>) -> String {
    let names = Vec::from_iter(names);
    match names.split_at_checked(MOST_NAMES) {
        Some((first, rest @ [_, ..])) => format!("{} and {} more", first.join(", "), rest.len()),
        _ => names.join(", "),
    }
}

fn merge(findings: Vec<Finding>) -> Vec<Finding> {
    let mut groups: BTreeMap<_, Vec<Finding>> = BTreeMap::new();
    for finding in findings {
        groups
            .entry((finding.id, finding.summary.clone(), finding.evidence.clone()))
            .or_default()
            .push(finding);
    }
    let merge = |group: Vec<Finding>| {
        if group.len() <= MOST_REPEATS {
            return group;
        }
        let mut all = Finding { r#where: String::new(), ..group[0].clone() };
        all.evidence.push(format!("at {}", names(group.iter().map(|finding| finding.r#where.as_str()))));
        vec![all]
    };
    groups.into_values().flat_map(merge).collect()
}

fn memlock(host: &HostReport) -> Option<Finding> {
    let matters = host.ports.iter().any(|(_, usage)| usage.is_used() || *usage == Use::Unopenable);
    let bytes = host.memlock.filter(|bytes| *bytes < AMPLE_MEMLOCK && matters)?;
    let summary = match host.used_ports().count() {
        0 => "A job may lock too little memory for RDMA, so it would use TCP.",
        _ => {
            "A job may lock so little memory that RDMA copies long messages, and has small pools and few connections."
        }
    };
    Some(warning(
        "memlock-limit",
        host.name.clone(),
        summary,
        format!("ulimit -H -l in a job: {} KiB", bytes >> 10),
        "Make it unlimited for whatever starts the ranks: limits.conf for logins, LimitMEMLOCK=infinity for \
         slurmd or another systemd service, --ulimit memlock=-1 for a container.",
    ))
}

fn open_files(host: &HostReport) -> Option<Finding> {
    let limit = host.open_files.filter(|limit| *limit < FEWEST_OPEN_FILES)?;
    Some(warning(
        "open-files-limit",
        host.name.clone(),
        "A job may open too few files for many ranks or connections.",
        format!("ulimit -H -n in a job: {limit}"),
        "Raise nofile in limits.conf, or LimitNOFILE for the service that starts the ranks.",
    ))
}

/// Whether most other hosts use their port of this name. If so, it is not a spare, and must be up.
fn is_rail(port: &Port, hosts: &[HostReport]) -> bool {
    let users = hosts.iter().filter(|host| host.used_ports().any(|other| other.name == port.name));
    2 * users.count() > hosts.len() - 1
}

fn unused_ports(host: &HostReport, hosts: &[HostReport], is_short_of_memory: bool) -> Vec<Finding> {
    let mut has_reason = host.ports.iter().any(|(port, _)| port.state != "DOWN" && !port.is_iwarp());
    let mut found = Vec::new();
    for (port, usage) in &host.ports {
        let state = format!("state {}, physical state {}", port.state, port.physical_state);
        let (id, summary, evidence, advice) = match usage {
            Use::DriverGap(gap) => (
                "verbs-driver-missing",
                "The port is up, but no process can use it.",
                gap.clone(),
                "Close that gap, and run hawser devices to see whether another follows.",
            ),
            Use::Unsupported if host.used_ports().count() == 0 => (
                "tcp-fallback",
                "Hawser cannot use this adapter, so jobs use TCP.",
                port.why_unsupported(),
                "For EFA, install libfabric with its efa provider. If TCP is fast enough, HAWSER_TRANSPORTS=shm,tcp ends the notices.",
            ),
            Use::Unopenable if !is_short_of_memory => (
                "create-qp-failed",
                "The device opens, but its queues cannot be made.",
                state,
                "Look in dmesg for the driver's reason; the host may be short of memory.",
            ),
            Use::NotActive if port.state == "INIT" => (
                "subnet-manager-down",
                "The port has a link, but no subnet manager has set it up.",
                state,
                "Start opensm on one host of that fabric, or the switch's own subnet manager.",
            ),
            // If all of a host's ports are down, report only one, unless other hosts use several.
            Use::NotActive
                if is_rail(port, hosts) && (!port.switched_off || host.used_ports().count() == 0) =>
            {
                (
                    "port-down",
                    "The port is down, though the other hosts use theirs.",
                    state,
                    "Check its cable and the switch port, and that its interface is up.",
                )
            }
            Use::NotActive
                if !has_reason
                    && !port.is_iwarp()
                    && host.ports.iter().all(|(port, _)| !is_rail(port, hosts)) =>
            {
                has_reason = true;
                (
                    "port-down",
                    "No RDMA port of this host is up, so jobs use TCP.",
                    state,
                    "Cable or enable it, or set HAWSER_TRANSPORTS=shm,tcp if TCP is what you want.",
                )
            }
            _ => continue,
        };
        found.push(warning(id, host.place(&port.name), summary, evidence, advice));
    }
    found.extend(host.driverless_adapters.iter().filter(|_| host.wants_rdma && host.ports.is_empty()).map(
        |address| {
            warning(
                "verbs-driver-missing",
                host.name.clone(),
                "An InfiniBand adapter has no driver.",
                format!("PCI device {address} has no entry in /sys/class/infiniband"),
                "Load its module, such as mlx5_ib or mlx4_ib, and look in dmesg if that fails.",
            )
        },
    ));
    found
}

fn lone_tcp(host: &HostReport, hosts: &[HostReport]) -> Option<Finding> {
    // A note says why an iWARP port is idle.
    let has_iwarp = host.ports.iter().any(|(port, _)| port.is_iwarp());
    let other = hosts.iter().find(|other| other.used_ports().any(|port| !(has_iwarp && port.is_iwarp())))?;
    Some(warning(
        "tcp-fallback",
        host.name.clone(),
        "This host has no RDMA port that a job would use, so the others reach it over TCP.",
        format!("{} uses {}", other.name, names(other.used_ports().map(|port| port.name.as_str()))),
        "Run hawser devices on it, and check that lspci shows its adapter.",
    ))
}

fn narrow_link(host: &HostReport, port: &Port) -> Option<Finding> {
    let show = |link: PcieLink| format!("x{} at {} GT/s", link.lanes, link.gigatransfers);
    let rate = port.gigabits.unwrap_or(0.0);
    let (summary, evidence, advice) = match port.pcie {
        Some(pcie) if pcie.now.gigabits() < pcie.best.gigabits() => (
            "The adapter's PCIe link is slower than both of its ends can be.",
            format!("it runs {}, and could run {}", show(pcie.now), show(pcie.best)),
            "Reseat the card, and check the slot's settings in the firmware.",
        ),
        Some(pcie) if pcie.now.gigabits() < 0.9 * rate => (
            "The adapter's PCIe link is slower than its port.",
            format!("{} carries {:.0} Gb/s, and the port {rate} Gb/s", show(pcie.now), pcie.now.gigabits()),
            "Move the card to a wider or newer slot, if the host has one.",
        ),
        _ if port.is_infiniband() && port.lanes.starts_with("1X") => (
            "The link has come up on a single lane.",
            format!("rate {rate} Gb/s ({})", port.lanes),
            "Reseat or replace the cable.",
        ),
        _ => return None,
    };
    Some(warning("link-degraded", host.place(&port.name), summary, evidence, advice))
}

fn counters(host: &HostReport, port: &Port) -> Option<Finding> {
    let risen = host.risen.get(&port.name).filter(|risen| !risen.is_empty())?;
    let evidence = Vec::from_iter(
        risen.iter().map(|(name, first, second)| format!("{name} rose from {first} to {second}")),
    );
    let (id, summary, advice) = match risen.iter().all(|counter| counter.0.contains("constraint")) {
        true => (
            "pkey-mismatch",
            "The port is dropping packets of a partition that it is not in.",
            "Compare the hosts' partitions with hawser devices --json.",
        ),
        false => (
            "link-flap",
            "The port's error counters are rising.",
            "Reseat or replace the cable or optic, or try another switch port.",
        ),
    };
    Some(Finding { evidence, ..warning(id, host.place(&port.name), summary, String::new(), advice) })
}

/// The sets of ports that carry traffic to each other. In copies of sysfs, those that share a name.
fn rails<'a>(hosts: &'a [HostReport], tests: &[Test]) -> Vec<Vec<(&'a HostReport, &'a Port)>> {
    let mut rails: Vec<BTreeSet<(usize, &str)>> = Vec::new();
    let is_joined = |test: &&Test| test.prospect == Reachability::Sure || test.outcome == Outcome::Sound;
    for test in tests.iter().filter(is_joined) {
        let ends = test.ends.each_ref().map(|end| (end.host, end.outlet.name()));
        let mut touched =
            Vec::from_iter(rails.extract_if(.., |rail| ends.iter().any(|end| rail.contains(end))));
        touched.sort_by_key(BTreeSet::len);
        let mut joined = touched.pop().unwrap_or_default();
        joined.extend(touched.into_iter().flatten().chain(ends));
        rails.push(joined);
    }
    let mut by_name: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for host in hosts.iter().filter(|host| host.survey.is_none()) {
        host.used_ports()
            .for_each(|port| by_name.entry((&port.name, &port.link_layer)).or_default().push((host, port)));
    }
    let ports = |rail: BTreeSet<(usize, &str)>| {
        Vec::from_iter(
            rail.into_iter().filter_map(|(host, name)| Some((&hosts[host], hosts[host].port(name)?))),
        )
    };
    rails.into_iter().map(ports).chain(by_name.into_values()).collect()
}

/// The commonest value, and of equally common ones the greatest.
fn usual<T: Ord>(values: impl IntoIterator<Item = T>) -> Option<T> {
    let mut counts = BTreeMap::new();
    values.into_iter().for_each(|value| *counts.entry(value).or_insert(0) += 1);
    counts.into_iter().max_by_key(|(_, count)| *count).map(|(value, _)| value)
}

fn odd_ports(rail: &[(&HostReport, &Port)]) -> Vec<Finding> {
    let megabits = |port: &Port| port.gigabits.filter(|_| !port.software).map(|rate| (rate * 1000.0) as u32);
    let usual_mtu = usual(rail.iter().filter_map(|(_, port)| port.mtu_bytes));
    // Another model may be slower by design.
    let boards = BTreeSet::from_iter(rail.iter().map(|(_, port)| &port.board));
    let usual_rates = BTreeMap::from_iter(boards.into_iter().map(|board| {
        (
            board,
            usual(
                rail.iter().filter(|(_, port)| port.board == *board).filter_map(|(_, port)| megabits(port)),
            ),
        )
    }));
    let mut found = Vec::new();
    for (host, port) in rail {
        if let Some((own, usual)) = port.mtu_bytes.zip(usual_mtu).filter(|(own, usual)| own != usual) {
            found.push(warning(
                "mtu-mismatch",
                host.place(&port.name),
                "The port's MTU differs from that of its peers. Hawser takes the smaller; other software may hang.",
                format!("its RDMA MTU is {own}, and theirs is {usual}"),
                "Set one MTU on every interface and switch port of the rail. For 4096, RoCE needs 4200 on the interface.",
            ));
        }
        if let Some((own, usual)) =
            megabits(port).zip(usual_rates[&port.board]).filter(|(own, usual)| own < usual)
            && narrow_link(host, port).is_none()
        {
            let [own, usual] = [own, usual].map(|megabits| f64::from(megabits) / 1000.0);
            found.push(warning(
                "link-degraded",
                host.place(&port.name),
                "The link is slower than those of the same adapters on other hosts.",
                format!("it runs at {own} Gb/s ({}), and they at {usual} Gb/s", port.lanes),
                "Unless it is on a split cable, reseat or replace the cable, and check the switch port's speed.",
            ));
        }
    }
    found
}

/// Only Hawser's own version must agree. The others are worth knowing when one host misbehaves.
fn versions(hosts: &[HostReport], notes: &mut Vec<String>) -> Vec<Finding> {
    let mut versions: BTreeMap<String, BTreeMap<&str, BTreeSet<&str>>> = BTreeMap::new();
    for host in hosts {
        let firmware =
            host.used_ports().map(|port| (format!("firmware of {} adapters", port.board), &port.firmware));
        for (what, version) in firmware.chain([("kernel".into(), &host.kernel)]) {
            versions.entry(what).or_default().entry(version).or_default().insert(&host.name);
        }
    }
    for (what, holders) in versions.into_iter().filter(|(_, holders)| holders.len() > 1) {
        let each = holders.into_iter().map(|(version, hosts)| format!("{version} on {}", names(hosts)));
        notes.push(format!("The {what} differs: {}.", Vec::from_iter(each).join("; ")));
    }
    let odd = hosts.iter().filter(|host| host.version != crate::VERSION);
    Vec::from_iter(odd.map(|host| {
        warning(
            "launcher-library-mismatch",
            host.name.clone(),
            "This host has another version of Hawser at the same path.",
            format!("it has {}, and this command is {}", host.version, crate::VERSION),
            "Install one version on every host.",
        )
    }))
}

fn notes(hosts: &[HostReport]) -> Vec<String> {
    let mut notes: BTreeMap<String, Vec<&str>> = BTreeMap::new();
    let any_rdma = hosts.iter().any(|host| host.used_ports().count() > 0);
    for host in hosts {
        let mut note = |text: String| notes.entry(text).or_default().push(&host.name);
        if !any_rdma && host.ports.is_empty() {
            note("there is no RDMA device, so jobs use TCP".into());
        }
        let fastest = host.used_ports().filter_map(|port| port.gigabits).reduce(f64::max);
        for (port, usage) in &host.ports {
            match usage {
                Use::LeftOut(setting) if port.is_active() && fastest.is_some() && port.gigabits > fastest => {
                    note(format!("{setting} leaves out {}, which is faster than any port in use", port.name));
                }
                Use::IdleIwarp(gap) => note(format!("{} is not used: {gap}", port.name)),
                Use::NotActive if port.switched_off && is_rail(port, hosts) => {
                    note(format!("{} is switched off, though the other hosts use theirs", port.name));
                }
                _ => {}
            }
        }
        let Some(survey) = &host.survey else { continue };
        survey.notices.iter().filter(|notice| !notice.contains("memlock")).cloned().for_each(&mut note);
        if let [only] = Vec::from_iter(host.used_ports())[..]
            && survey.tcp_addresses().all(|(interface, _)| only.interface.as_deref() == Some(interface))
        {
            note(format!(
                "no TCP path avoids {}, so a job has nowhere to go while that link is down",
                only.name
            ));
        }
    }
    notes.into_iter().map(|(text, hosts)| format!("On {}, {text}.", names(hosts))).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn host(name: &str) -> HostReport {
        let port = Port { name: "mlx5_0:1".into(), state: "ACTIVE".into(), ..Port::default() };
        HostReport {
            name: name.into(),
            version: crate::VERSION.into(),
            ports: vec![(port, Use::Used)],
            ..HostReport::default()
        }
    }

    fn findings(hosts: &[HostReport]) -> Vec<String> {
        let mut report = Report::default();
        judge(hosts, &[], &mut report);
        report.findings.iter().map(|finding| format!("{} at {}", finding.id, finding.r#where)).collect()
    }

    #[test]
    fn low_limits_and_another_version_are_found_and_ample_limits_are_not() {
        let usual = HostReport { memlock: Some(256 << 20), open_files: Some(4096), ..host("a") };
        let odd =
            HostReport { memlock: Some(8 << 20), open_files: Some(256), version: "0".into(), ..host("b") };
        assert_eq!(
            findings(&[usual, odd]),
            ["launcher-library-mismatch at b", "memlock-limit at b", "open-files-limit at b"]
        );
    }

    #[test]
    fn a_fault_of_many_hosts_is_one_finding() {
        let hosts = Vec::from_iter(
            (0..100).map(|number| HostReport { memlock: Some(0), ..host(&format!("n{number}")) }),
        );
        assert_eq!(findings(&hosts), ["memlock-limit at "]);
    }

    #[test]
    fn rising_counters_name_their_port_and_their_kind() {
        for (counter, id) in [("symbol_error", "link-flap"), ("port_rcv_constraint_errors", "pkey-mismatch")]
        {
            let risen = [("mlx5_0:1".into(), vec![(counter.into(), 7, 9)])].into();
            assert_eq!(
                findings(&[host("a"), HostReport { risen, ..host("b") }]),
                [format!("{id} at b mlx5_0:1")]
            );
        }
    }
}
