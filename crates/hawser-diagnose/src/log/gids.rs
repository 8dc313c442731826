//! GID tables, from show_gids and ibv_devinfo. Hosts are compared by what each index means, since their
//! addresses always differ.

use super::draft::Drafts;
use super::facts::{Observation, Observations, Quote};
use super::ports::device_name;
use crate::Severity;

struct Entry<'a> {
    /// Which host's table it is in.
    table: usize,
    host: &'a str,
    writer: u32,
    /// The device, with its port if that is known.
    port: String,
    index: u32,
    is_link_local: bool,
    version: Option<char>,
    quote: &'a Quote,
}

impl<'a> Entry<'a> {
    fn read(observation: &'a Observation, port: String) -> Option<Self> {
        let (port, index, is_link_local) = if observation.sign.topic == "gid" {
            let (index, address) = observation.value.split_once("]:")?;
            (port, index.parse().ok()?, address.starts_with("fe80"))
        } else {
            let mut words = observation.words.split_whitespace();
            let port = format!("{}:{}", words.next()?, words.next()?);
            (port, words.next()?.parse().ok()?, observation.value.starts_with("fe80"))
        };
        let version = observation.value.rsplit_once('v').and_then(|(_, version)| version.chars().next());
        Some(Self {
            table: 0,
            host: &observation.host,
            writer: observation.writer,
            port,
            index,
            is_link_local,
            version,
            quote: &observation.quote,
        })
    }

    fn is_routable(&self) -> bool {
        !self.is_link_local && self.version != Some('1')
    }

    fn meaning(&self) -> String {
        let version = self.version.map_or(String::new(), |version| format!(" for RoCE v{version}"));
        format!("{} address{version}", if self.is_link_local { "a link-local" } else { "a routed" })
    }
}

fn read(facts: &Observations) -> Vec<Entry<'_>> {
    let mut entries: Vec<Entry> = Vec::new();
    let (mut device, mut number) = ("", "1");
    for observation in facts.all() {
        match observation.sign.topic {
            "device" => device = device_name(observation),
            "port" => number = &observation.value,
            "gid" | "gid-row" => entries.extend(Entry::read(observation, format!("{device}:{number}"))),
            _ => {}
        }
    }
    // Under `srun -l show_gids` the hosts write at once, and only their labels tell them apart.
    let is_parallel =
        entries.windows(2).any(|pair| pair[0].index == pair[1].index && pair[0].writer != pair[1].writer);
    entries.sort_by_key(|entry| (entry.host, is_parallel.then_some(entry.writer)));
    for next in 1..entries.len() {
        let (entry, table) = (&entries[next], entries[next - 1].table);
        let mut listed = entries[..next].iter().rev().take_while(|earlier| earlier.table == table);
        let is_new = listed.any(|earlier| {
            earlier.host != entry.host || earlier.port == entry.port && earlier.index == entry.index
        });
        entries[next].table = table + usize::from(is_new);
    }
    entries
}

pub fn judge(facts: &Observations, drafts: &mut Drafts) {
    let entries = read(facts);
    let ports: Vec<&[Entry]> =
        entries.chunk_by(|one, next| (one.table, &one.port) == (next.table, &next.port)).collect();
    let routed = |port: &[Entry]| {
        port.iter().filter(|entry| entry.is_routable()).map(|entry| entry.index).collect::<Vec<_>>()
    };
    let is_sole = |port: &[Entry]| {
        let table = port[0].table;
        ports.partition_point(|other| other[0].table <= table)
            - ports.partition_point(|other| other[0].table < table)
            == 1
    };
    for (position, port) in ports.iter().enumerate() {
        let mut earlier = ports[..position].iter().filter(|other| other[0].table != port[0].table);
        let Some(twin) =
            earlier.find(|other| other[0].port == port[0].port || is_sole(other) && is_sole(port))
        else {
            if let Some(entry) = port.iter().find(|entry| entry.is_routable() && entry.version.is_some()) {
                let name = entry.port.trim_start_matches(':');
                drafts.note(format!(
                    "The routed RoCE v2 address of port {name} is at GID index {}.",
                    entry.index
                ));
            }
            continue;
        };
        let clash = port.iter().find_map(|entry| {
            let other = twin.iter().find(|other| other.index == entry.index)?;
            let versions_differ = other.version.zip(entry.version).is_some_and(|(one, two)| one != two);
            (other.is_link_local != entry.is_link_local || versions_differ).then_some((other, entry))
        });
        let (ours, theirs) = (routed(port), routed(twin));
        if let Some((one, two)) = clash {
            let remark = format!(
                "Index {} is {} on one host, and {} on another.",
                one.index,
                one.meaning(),
                two.meaning()
            );
            drafts.add("roce-gid-mismatch", Severity::Warning, one.quote).quote(two.quote).remark(remark);
        } else if ours != theirs && !ours.iter().any(|index| theirs.contains(index)) {
            let remark =
                format!("The routed v2 address is at index {theirs:?} on one host, and {ours:?} on another.");
            let (one, two) = (&twin[twin.len() - 1], &port[port.len() - 1]);
            drafts.add("roce-gid-mismatch", Severity::Warning, one.quote).quote(two.quote).remark(remark);
        }
    }
    if !drafts.has_any(&["transport-retry-exceeded", "roce-gid-mismatch"]) {
        return;
    }
    for chosen in facts.of("chosen-gid") {
        let mut named =
            entries.iter().filter(|entry| entry.version.is_some() && chosen.value.parse() == Ok(entry.index));
        if let Some(entry) = named.clone().next().filter(|_| named.all(|entry| !entry.is_routable())) {
            let remark = format!(
                "The job chose index {}, which is {} and crosses no router.",
                entry.index,
                entry.meaning()
            );
            drafts
                .add("roce-gid-mismatch", Severity::Warning, &chosen.quote)
                .quote(entry.quote)
                .remark(remark);
        }
    }
}
