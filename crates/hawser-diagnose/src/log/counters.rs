//! Error counters, from perfquery, ibqueryerrors, sysfs and ethtool. They add up from boot, so one reading
//! counts only if it is large, and two of the same port count if they rise.

use std::collections::HashMap;

use super::draft::Drafts;
use super::facts::{Observation, Observations};
use crate::Severity;

/// Each counter's clue, its kind, and the count from which a single reading is a finding.
const COUNTERS: [(&str, &str, u64); 8] = [
    ("link-downs", "link-flap", 5),
    ("link-recoveries", "link-flap", 5),
    ("symbol-errors", "link-flap", 100),
    ("receive-errors", "link-flap", 100),
    ("out-of-sequence", "roce-packet-loss", 1000),
    ("sequence-errors", "roce-packet-loss", 1000),
    ("acknowledgement-timeouts", "roce-packet-loss", 1000),
    ("discards", "roce-packet-loss", 1000),
];

pub fn judge(facts: &Observations, drafts: &mut Drafts) {
    let mut port = "";
    let mut readings: HashMap<_, (u64, &Observation)> = HashMap::new();
    for observation in facts.all() {
        if observation.sign.topic == "counter-port" {
            port = &observation.value;
        }
        let Some(&(clue, id, large)) = COUNTERS.iter().find(|counter| counter.0 == observation.sign.topic)
        else {
            continue;
        };
        let count = observation.value.parse().unwrap_or(u64::MAX);
        // One clue may stand for several counters, such as one for each priority.
        let name = observation.words.split([':', '=']).next().filter(|_| clue == "discards");
        match readings.insert((clue, name, port, &observation.host), (count, observation)) {
            Some((earlier, line)) if count > earlier => {
                let remark = "A count rose between two readings, so it is happening now.";
                drafts.add(id, Severity::Warning, &line.quote).quote(&observation.quote).remark(remark);
            }
            _ if count >= large => _ = drafts.add(id, Severity::Warning, &observation.quote),
            _ if count > 0 => drafts
                .note("The error counts are small. They matter only if a second reading shows them rising."),
            _ => {}
        }
    }
    if facts.has("transmit-waits") && !drafts.has_any(&["link-flap"]) {
        drafts.note("PortXmitWait counts congestion, not errors. By itself it is no fault.");
    }
    for violations in facts.of("partition-violations") {
        let draft = drafts.add("pkey-mismatch", Severity::Warning, &violations.quote);
        draft.remark("The port has dropped packets that came with the wrong partition key.");
    }
    // The top bit marks a full member.
    let keys: Vec<_> =
        facts.of("pkey").filter_map(|key| Some((u16::from_str_radix(&key.value, 16).ok()?, key))).collect();
    for (key, observation) in &keys {
        let differs = (key ^ keys[0].0) & 0x7fff != 0;
        if differs || keys.iter().all(|(key, _)| key & 0x8000 == 0) {
            let why = if differs { "names different partitions" } else { "is a limited membership" };
            let draft =
                drafts.add("pkey-mismatch", Severity::Warning, &observation.quote).quote(&keys[0].1.quote);
            draft.remark(format!("Index 0, which jobs use by default, {why}."));
        }
    }
}
