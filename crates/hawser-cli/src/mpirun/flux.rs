//! The hosts of the Flux instance that `flux batch` or `flux alloc` has started.

use serde_json::Value;

use super::hosts::{self, Host};
use super::query::output_of;
use crate::topology::parse_ranges;

/// A task of a Flux job has only that job's share of the instance, so there `mpirun` keeps to its host.
pub fn is_around(variable: &impl Fn(&str) -> Option<String>) -> bool {
    variable("FLUX_URI").is_some() && variable("FLUX_JOB_ID").is_none()
}

/// Each broker's rank and host, with a slot for each core. Only the instance's owner may ask.
pub fn brokers() -> Option<Vec<(u32, Host)>> {
    parse(&output_of("flux", &["kvs", "get", "resource.R"])?)
}

/// The list of nodes is in the order of their ranks.
fn parse(resources: &[u8]) -> Option<Vec<(u32, Host)>> {
    let resources: Value = serde_json::from_slice(resources).ok()?;
    let numbers =
        |set: &Value| Some(parse_ranges(set.as_str()?.trim_matches(['[', ']']))?.into_iter().flatten());
    let (mut ranks, mut names) = (Vec::new(), Vec::new());
    for group in resources["execution"]["R_lite"].as_array()? {
        let cores = numbers(&group["children"]["core"]).map_or(0, Iterator::count) as u32;
        ranks.extend(numbers(&group["rank"])?.map(|rank| (rank, cores)));
    }
    ranks.sort_unstable();
    for list in resources["execution"]["nodelist"].as_array()? {
        names.extend(hosts::parse_list(list.as_str()?).ok()?);
    }
    let pair = |((rank, cores), host)| (rank, Host { slots: Some(cores), ..host });
    (ranks.len() == names.len()).then(|| ranks.into_iter().zip(names).map(pair).collect())
}
