//! Ports as ibstat, ibstatus, ibv_devinfo and their like list them, and PCIe links as lspci does. A port
//! that is down matters only if its host has no other, or the job asked for it; its rate and LID mean nothing.

use std::collections::HashSet;

use super::draft::Drafts;
use super::facts::{Observation, Observations, Quote};
use crate::Severity;

#[derive(Default)]
pub struct Port<'a> {
    /// The index of its host's listing. Logs seldom name hosts, so a repeated port name starts the next host's.
    listing: usize,
    host: &'a str,
    pub device: &'a str,
    model: &'a str,
    number: &'a str,
    state: &'a str,
    state_line: Quote,
    physical: &'a str,
    layer: Option<&'a Observation>,
    rate: Option<&'a Observation>,
    width: Option<&'a Observation>,
    mtu: Option<&'a Observation>,
}

impl Port<'_> {
    pub fn is_active(&self) -> bool {
        self.state == "active"
    }

    pub fn is_ethernet(&self) -> bool {
        self.layer.is_some_and(|layer| layer.value == "ethernet")
    }

    pub fn gigabits(&self) -> Option<f64> {
        self.rate?.value.parse().ok()
    }

    fn name(&self) -> String {
        let port =
            if self.device.is_empty() { String::new() } else { format!("{}:{}", self.device, self.number) };
        format!("{} {port}", self.host).trim().to_owned()
    }

    fn blame(
        &self,
        drafts: &mut Drafts,
        id: &'static str,
        severity: Severity,
        quote: &Quote,
        remark: String,
    ) {
        let draft = drafts.add(id, severity, quote);
        if draft.place.is_empty() {
            draft.remark(remark).place = self.name();
        }
    }
}

/// The name in a `device` clue.
pub fn device_name(clue: &Observation) -> &str {
    match clue.words.trim_end().split_once("CA '") {
        Some((_, name)) => name.trim_end_matches('\''),
        None => clue.value.trim_end_matches("transport:"),
    }
}

pub fn read(facts: &Observations) -> Vec<Port<'_>> {
    let devices: Vec<_> = facts.of("device").filter(|clue| !device_name(clue).is_empty()).collect();
    // Under `srun -l ibstat` the hosts write at once, and only their labels tell them apart.
    let is_parallel = devices.iter().any(|one| {
        devices.iter().any(|other| device_name(one) == device_name(other) && one.writer != other.writer)
    });
    let mut observations: Vec<_> = facts.all().iter().collect();
    if is_parallel {
        observations.sort_by_key(|observation| observation.writer);
    }
    let mut ports: Vec<Port> = Vec::new();
    let (mut prompt, mut device, mut model, mut number, mut listing) = ("", "", "", "1", 0);
    for observation in observations {
        let (topic, value) = (observation.sign.topic, observation.value.as_str());
        match (topic, ports.last_mut().filter(|port| port.device == device)) {
            ("prompt-host", _) => prompt = value,
            ("device", _) if !device_name(observation).is_empty() => {
                (device, number) = (device_name(observation), "1")
            }
            ("device-model", _) => model = value,
            ("port", _) => number = value,
            ("physical-state", Some(port)) => port.physical = value,
            ("link-layer", Some(port)) => port.layer = Some(observation),
            ("rate", Some(port)) if observation.at() - port.state_line.at.min(observation.at()) < 20 => {
                port.rate = port.rate.or(Some(observation));
            }
            ("width", Some(port)) => port.width = Some(observation),
            ("active-mtu", Some(port)) if port.mtu.is_none() => port.mtu = Some(observation),
            ("state" | "brief-port" | "brief-port-down" | "active-mtu", _) => {
                let state = match topic {
                    "state" => value,
                    "brief-port-down" => "down",
                    _ => "active",
                };
                if topic.starts_with("brief") {
                    device = value;
                }
                let host = if observation.host.is_empty() { prompt } else { &observation.host };
                let mut listed = ports.iter().rev().take_while(|port| port.listing == listing);
                let is_new =
                    listed.any(|port| port.host != host || (port.device, port.number) == (device, number));
                listing += usize::from(is_new);
                let (state_line, mtu) =
                    (observation.quote.clone(), (topic == "active-mtu").then_some(observation));
                ports.push(Port {
                    listing,
                    host,
                    device,
                    model,
                    number,
                    state,
                    state_line,
                    mtu,
                    ..Port::default()
                });
            }
            _ => {}
        }
    }
    // Many programs print "state: down" of other things.
    ports.retain(|port| {
        !port.device.is_empty()
            || !port.physical.is_empty()
            || port.layer.is_some()
            || port.mtu.is_some()
            || port.state_line.text.contains("PORT_")
    });
    ports
}

pub fn judge(ports: &[Port], facts: &Observations, drafts: &mut Drafts) {
    let listings: Vec<&[Port]> = ports.chunk_by(|one, next| one.listing == next.listing).collect();
    // A second tool may list a spare port alone.
    let live = listings.iter().filter(|listing| listing.iter().any(Port::is_active));
    let spares: HashSet<_> =
        live.flat_map(|listing| *listing).filter(|port| port.state == "down").map(Port::name).collect();
    let chosen = facts.values("chosen-device");
    for listing in &listings {
        judge_states(listing, &spares, &chosen, drafts);
    }
    let active: Vec<&Port> = ports.iter().filter(|port| port.is_active()).collect();
    judge_rates(&active, drafts);
    judge_pairs(&active, facts, drafts);
    judge_slots(facts, drafts);
}

fn judge_states(listing: &[Port], spares: &HashSet<String>, chosen: &[&str], drafts: &mut Drafts) {
    let has_live = listing.iter().any(|port| port.state != "down");
    let has_infiniband = listing.iter().any(|port| port.is_active() && !port.is_ethernet());
    for port in listing {
        let name = port.name();
        let is_chosen = chosen == [port.device]
            && !listing.iter().any(|other| other.device == port.device && other.is_active());
        match port.state {
            "down" if is_chosen || !has_live && !spares.contains(&name) => {
                let physical = if port.physical.is_empty() { "down" } else { port.physical };
                let why = if is_chosen { "the job asks for it" } else { "no other port is up" };
                port.blame(drafts, "port-down", Severity::Fatal, &port.state_line, format!("The link is {physical}, and {why}."));
            }
            "down" => drafts.note(format!(
                "{name} is down beside a live port. That is no fault unless a job needs it, and its rate and LID are placeholders."
            )),
            "init" | "armed" if !port.is_ethernet() => {
                let severity = if is_chosen || !has_infiniband { Severity::Fatal } else { Severity::Warning };
                let remark = "The cable is good: the link is up.".to_owned();
                port.blame(drafts, "subnet-manager-down", severity, &port.state_line, remark);
            }
            "active" if port.is_ethernet() => {
                drafts.note(format!("{name} is Ethernet (RoCE or iWARP), not InfiniBand, so LID 0 and SM LID 0 are normal."));
            }
            _ => {}
        }
    }
}

fn judge_rates(active: &[&Port], drafts: &mut Drafts) {
    let infiniband = || active.iter().filter(|port| !port.is_ethernet());
    for port in infiniband() {
        let rate = port.gigabits().unwrap_or(f64::INFINITY);
        let peers = infiniband().filter(|peer| peer.model == port.model);
        let best = peers.filter_map(|peer| peer.gigabits()).fold(0.0, f64::max);
        let (line, remark) = if port.width.is_some_and(|width| width.value == "1") {
            (port.width, "The link uses one lane where four are usual.".to_owned())
        } else if rate <= 10.0 && port.device.starts_with("mlx")
            || rate < 40.0 && port.device.starts_with("mlx5")
        {
            (port.rate, format!("{rate} Gb/s is far below what this adapter can do."))
        } else if rate < best && rate * 2.0 != best && !port.model.is_empty() {
            (port.rate, format!("It runs at {rate} Gb/s, and another adapter of its model at {best}."))
        } else {
            if rate * 2.0 == best {
                drafts.note(format!(
                    "{} runs at half the rate of another port, as a split cable does by design.",
                    port.name()
                ));
            }
            continue;
        };
        if let Some(line) = line {
            port.blame(drafts, "link-degraded", Severity::Warning, &line.quote, remark);
        }
    }
}

/// Compares each host's ports with the first host's. Ports of one host may differ, being on different networks.
fn judge_pairs(active: &[&Port], facts: &Observations, drafts: &mut Drafts) {
    let mut hosts = active.chunk_by(|one, next| one.listing == next.listing);
    let Some(first) = hosts.next() else { return };
    for other in hosts {
        let pairs = || first.iter().flat_map(|one| other.iter().map(move |two| (*one, *two)));
        let layers = pairs()
            .filter_map(|(one, two)| Some((one.layer?, two.layer?, one.is_ethernet() == two.is_ethernet())));
        let mtus = pairs()
            .filter(|(one, two)| one.is_ethernet() == two.is_ethernet())
            .filter_map(|(one, two)| Some((one.mtu?, two.mtu?, one.mtu?.value == two.mtu?.value)));
        for (id, readings) in
            [("mixed-link-layers", layers.collect::<Vec<_>>()), ("mtu-mismatch", mtus.collect())]
        {
            if let Some((one, two, _)) =
                readings.first().filter(|_| readings.iter().all(|reading| !reading.2))
            {
                let remark = format!("One host has {}, and another {}.", one.value, two.value);
                drafts.add(id, Severity::Warning, &one.quote).quote(&two.quote).remark(remark);
            }
        }
    }
    let layer = |is_ethernet| first.iter().find(|port| port.is_ethernet() == is_ethernet)?.layer;
    let is_lost =
        drafts.has_any(&["destination-unreachable", "roce-gid-mismatch"]) && !facts.has("chosen-device");
    if let Some((one, two)) = layer(false).zip(layer(true)).filter(|_| is_lost) {
        let draft = drafts.add("mixed-link-layers", Severity::Warning, &one.quote).quote(&two.quote);
        draft.remark("This is inferred: ports of both kinds are live, the job names neither, and it could not connect.");
    }
}

/// The speed and the width in a `pci-able` or `pci-running` clue.
fn speed_and_width(link: &Observation) -> Option<(f64, u32)> {
    let width = link.value.rsplit_once("widthx")?.1.split('(').next()?;
    Some((link.value.split_once("gt/s")?.0.parse().ok()?, width.parse().ok()?))
}

fn judge_slots(facts: &Observations, drafts: &mut Drafts) {
    // An idle GPU slows its link on purpose, and a bridge runs as its device does.
    let (mut is_adapter, mut able) = (true, None);
    for observation in facts.all() {
        match observation.sign.topic {
            "pci-device" | "pci-other" => (is_adapter, able) = (observation.sign.topic == "pci-device", None),
            "pci-able" => able = Some(observation),
            "pci-running" if is_adapter => {
                let able = able.take();
                let compared = able.and_then(speed_and_width).zip(speed_and_width(observation));
                let is_less =
                    compared.is_some_and(|(able, running)| running.0 < able.0 || running.1 < able.1);
                if is_less || observation.value.contains("downgraded") {
                    let draft = drafts.add("link-degraded", Severity::Warning, &observation.quote);
                    draft.quotes.extend(able.map(|able| able.quote.clone()));
                    draft.remark(
                        "It is the PCIe link. That is as designed if the slot can do no more than this.",
                    );
                }
            }
            _ => {}
        }
    }
}
