//! `hawser devices`: this host's RDMA ports in one table.

use std::io::Write;
use std::process::ExitCode;

use anyhow::Result;
use hawser_diagnose::printable;
use serde_json::json;

use super::host::{self, HostReport, Use};
use super::sysfs::{Gid, Port};
use super::{Options, strings, table};

pub fn main(options: &Options) -> Result<ExitCode> {
    let name = hawser_sys::process::host_name();
    let copy = host::copy_for(&name, options.root.as_deref())?;
    let host = HostReport::examine(&host::endpoint_config(&name, 0)?, copy.as_ref())?;
    let tcp = host.survey.iter().flat_map(|survey| survey.tcp_addresses());
    let tcp = tcp.map(|(interface, address)| (printable(interface), address));
    let notes = host.survey.iter().flat_map(|survey| survey.notices.clone());
    let driverless =
        host.driverless_adapters.iter().map(|at| format!("the InfiniBand adapter at {at} has no driver"));
    let notes = Vec::from_iter(notes.chain(driverless).map(|note| printable(&note).into_owned()));
    let fabric = Vec::from_iter(host.survey.iter().flat_map(|survey| survey.fabric_endpoints()));
    let has_datagrams =
        |port: &Port| host.survey.as_ref().is_some_and(|survey| survey.has_datagrams(&port.name));
    if options.json {
        let ports = host.ports.iter().map(|(port, usage)| {
            let mut fields = json!(port);
            (fields["used"], fields["verdict"]) = (usage.is_used().into(), verdict(port, usage).into());
            fields["datagrams"] = has_datagrams(port).into();
            fields
        });
        let tcp = tcp.map(|(interface, address)| json!({"interface": interface, "address": address}));
        let all = json!({"ports": Vec::from_iter(ports), "libfabric": fabric, "tcp": Vec::from_iter(tcp), "notes": notes});
        return crate::show(format!("{all:#}\n"));
    }
    let heading =
        strings(["PORT", "STATE", "RATE", "LINK", "MTU", "INTERFACE", "NUMA", "FIRMWARE", "GIDS", "USED"]);
    let mut text = match host.ports.is_empty() {
        true => b"This host has no RDMA device.\n".to_vec(),
        false => table([heading].into_iter().chain(host.ports.iter().flat_map(rows)))?,
    };
    let datagrams = host.used_ports().filter(|port| has_datagrams(port)).map(|port| port.name.clone());
    let lists = [
        ("Datagrams, for large jobs", Vec::from_iter(datagrams)),
        ("libfabric", Vec::from_iter(fabric.iter().map(|it| format!("{} ({})", it.device, it.provider)))),
        ("TCP", Vec::from_iter(tcp.map(|(interface, address)| format!("{interface} {address}")))),
    ];
    for (heading, list) in lists.iter().filter(|(_, list)| !list.is_empty()) {
        writeln!(text, "\n{heading}: {}", printable(&list.join(", ")))?;
    }
    notes.iter().try_for_each(|note| writeln!(text, "\nnote: {note}"))?;
    crate::show(text)
}

/// A row for the port, and one for each further GID.
fn rows((port, usage): &(Port, Use)) -> Vec<Vec<String>> {
    const GID_COLUMN: usize = 8;
    let gid = |Gid { index, address, version }: &Gid| match version {
        Some(version) => format!("{index} {version} {address}"),
        None => format!("{index} {address}"),
    };
    let lid = port.lid.filter(|_| port.is_active()).map(|lid| format!(", LID {lid}")).unwrap_or_default();
    let class = port.traffic_class.map(|class| format!(", class {class}")).unwrap_or_default();
    let cells = [
        Some(port.name.clone()),
        Some(port.state.to_lowercase()),
        // A port without a link still shows a rate, which means nothing.
        port.gigabits.filter(|_| port.state != "DOWN").map(|rate| format!("{rate} Gb/s")),
        Some(port.link_layer.clone() + &lid + &class),
        port.mtu_bytes.map(|bytes| bytes.to_string()),
        port.interface.clone(),
        port.numa_node.map(|node| node.to_string()),
        Some(port.firmware.clone()),
        port.gids.first().map(gid),
        Some(verdict(port, usage)),
    ];
    let first = cells.map(|cell| cell.filter(|text| !text.is_empty()).unwrap_or("-".into()));
    let further = port.gids.iter().skip(1).map(|entry| {
        let mut row = vec![String::new(); first.len()];
        row[GID_COLUMN] = gid(entry);
        row
    });
    [first.to_vec()].into_iter().chain(further).collect()
}

fn verdict(port: &Port, usage: &Use) -> String {
    match usage {
        Use::Used => "yes".into(),
        Use::Standby => "where the faster ports fail or do not lead".into(),
        Use::Through(provider) => format!("yes, through libfabric's {provider}"),
        Use::Possible => "yes, if it opens".into(),
        Use::NotActive if port.state == "INIT" => "no: no subnet manager has set it up".into(),
        Use::NotActive if port.switched_off => "no: it is switched off".into(),
        Use::NotActive => "no: it has no link".into(),
        Use::LeftOut(setting) => format!("no: {setting} leaves it out"),
        Use::DriverGap(gap) | Use::IdleIwarp(gap) => format!("no: {gap}"),
        Use::Unsupported => format!("no: {}", port.why_unsupported()),
        Use::Unopenable => "no: its queues cannot be made; check ulimit -l".into(),
    }
}
