//! The ranks' first calls in the Trace Event Format, which Perfetto opens. Each rank is a process.

use std::collections::HashMap;
use std::io::{self, Write};

use serde_json::{Value, json};

use super::causes::describe_event;
use super::sites::{key, place};
use super::{Analysis, Namer};
use crate::printable;

impl Analysis {
    pub fn has_trace(&self) -> bool {
        self.job.ranks.iter().any(|rank| !rank.profile.trace.is_empty())
    }

    pub fn write_trace(&self, mut out: impl Write, namer: &mut Namer) -> io::Result<()> {
        let (start_ns, mut places, mut separator) =
            (self.job.start_ns(), HashMap::new(), "{\"traceEvents\":[");
        let mut write = |event: Value| writeln!(out, "{}{event}", std::mem::replace(&mut separator, ","));
        for profile in self.job.ranks.iter().map(|rank| &rank.profile) {
            // Process 0 would be the kernel's idle task.
            let id = u64::from(profile.rank) + 1;
            let name = printable(&format!("rank {} on {}", profile.rank, profile.host)).into_owned();
            write(json!({"ph": "M", "name": "process_name", "pid": id, "tid": id, "args": {"name": name}}))?;
            for &(site, at_ns, length_ns) in &profile.trace {
                let Some(site) = profile.sites.get(site as usize).map(|site| key(profile, site)) else {
                    continue;
                };
                let from = places.entry(site).or_insert_with(|| place(site, namer));
                let (at, length) = ((profile.start_ns - start_ns) as f64 + at_ns as f64, length_ns as f64);
                write(json!({
                    "ph": "X", "name": printable(site.0), "pid": id, "tid": id, "ts": at / 1e3, "dur": length / 1e3,
                    "args": {"from": from},
                }))?;
            }
        }
        for (seconds, event) in self.job.events() {
            write(
                json!({"ph": "i", "s": "g", "name": printable(&describe_event(event)), "ts": seconds * 1e6}),
            )?;
        }
        writeln!(out, "]}}")
    }
}
