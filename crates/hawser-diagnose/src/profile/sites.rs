//! The call sites of all ranks, added up.

use std::collections::HashMap;
use std::path::Path;

use hawser_records::profile::{Object, RankProfile, Site};
use serde::Serialize;

use super::job::Job;
use crate::printable;

/// Only these are looked up and shown.
const MOST: usize = 100;

/// Gives the function and the line at an address of a file, if it can.
pub type Namer<'a> = dyn FnMut(&Object, u64) -> Option<String> + 'a;

/// The same for every rank that makes that call from that place.
pub type SiteKey<'a> = (&'a str, Option<(&'a Object, u64)>);

pub fn key<'a>(profile: &'a RankProfile, site: &'a Site) -> SiteKey<'a> {
    (&site.call, site.at.and_then(|(object, address)| Some((profile.objects.get(object as usize)?, address))))
}

/// As a line of a stack trace has it. It is empty for calls that have no place.
pub fn place((_, at): SiteKey, namer: &mut Namer) -> String {
    let Some((object, address)) = at else { return String::new() };
    let name = namer(object, address).unwrap_or_else(|| format!("{address:#x}"));
    let file = Path::new(&object.path).file_name().unwrap_or_default();
    printable(&format!("{name} in {}", file.display())).into()
}

/// Seconds are sums over the ranks.
#[derive(Default, Serialize)]
pub struct CallSite {
    pub call: String,
    pub place: String,
    pub calls: u64,
    pub bytes: u64,
    pub seconds: f64,
    pub waiting_seconds: f64,
    /// Of the time of all ranks.
    pub share: f64,
}

impl CallSite {
    fn add(&mut self, more: &Self) {
        self.calls = self.calls.saturating_add(more.calls);
        self.bytes = self.bytes.saturating_add(more.bytes);
        self.seconds += more.seconds;
        self.waiting_seconds += more.waiting_seconds;
        self.share += more.share;
    }
}

pub fn busiest(job: &Job, namer: &mut Namer) -> Vec<CallSite> {
    let mut sums = HashMap::<SiteKey, CallSite>::new();
    for rank in &job.ranks {
        for site in &rank.profile.sites {
            sums.entry(key(&rank.profile, site)).or_default().add(&CallSite {
                calls: site.calls,
                bytes: site.bytes,
                seconds: site.ns as f64 / 1e9,
                waiting_seconds: site.waiting_ns as f64 / 1e9,
                share: rank.share(site.ns) / job.ranks.len() as f64,
                ..CallSite::default()
            });
        }
    }
    let mut sums = Vec::from_iter(sums);
    sums.sort_by(|(a_key, a), (b_key, b)| b.seconds.total_cmp(&a.seconds).then(a_key.cmp(b_key)));
    // A compiler makes several calls of one line when it unrolls a loop or inlines a function.
    let mut named = Vec::<CallSite>::new();
    for (key, sum) in sums.into_iter().take(MOST) {
        let (call, place) = (printable(key.0).into_owned(), place(key, namer));
        match named.iter_mut().find(|same| same.call == call && same.place == place) {
            Some(same) => same.add(&sum),
            None => named.push(CallSite { call, place, ..sum }),
        }
    }
    named.sort_by(|a, b| b.seconds.total_cmp(&a.seconds));
    named
}
