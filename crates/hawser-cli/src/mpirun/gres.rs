//! The GPUs that a Slurm job has on each host.
//!
//! Before 23.11, a step that asks for none inherits the job's request. For `--gpus-per-task` our one task would get one
//! task's GPUs, and `--gpus` cannot be met on some of the hosts. So the step has to ask for what each host has.

use std::collections::HashMap;

use super::hosts;
use super::query::output_of;

/// By host, in the form of `--gres`. Empty unless the job's request would not suit a step.
pub fn by_host() -> HashMap<String, String> {
    let variable = |name| std::env::var(name).unwrap_or_default();
    let is_uneven = ["SLURM_GPUS_PER_TASK", "SLURM_GPUS", "SLURM_GPUS_PER_SOCKET", "SLURM_NTASKS_PER_GPU"]
        .into_iter()
        .any(|name| !variable(name).is_empty());
    if !is_uneven && !variable("SLURM_TRES_PER_TASK").contains("gres") {
        return HashMap::new();
    }
    let job = output_of("scontrol", &["--details", "show", "job", &variable("SLURM_JOB_ID")]);
    parse(&String::from_utf8_lossy(&job.unwrap_or_default()))
}

/// The options by which a step on `hosts` hosts asks for `gres` on each.
pub fn options(gres: &str, hosts: usize) -> Vec<String> {
    // Where the job's hosts differ, Slurm 22.05 refuses --gres to a step of one host, and misdeals --gpus among
    // several.
    let (gpus, rest): (Vec<&str>, Vec<&str>) =
        gres.split(',').partition(|item| hosts == 1 && item.starts_with("gpu:"));
    let gpus = Vec::from_iter(gpus.iter().map(|item| item.trim_start_matches("gpu:")));
    let lists = [("gpus", gpus), ("gres", rest)].into_iter().filter(|(_, items)| !items.is_empty());
    lists
        .map(|(flag, items)| format!("--{flag}={}", items.join(",")))
        .chain(["--gpu-bind=none".into()])
        .collect()
}

/// From lines like `Nodes=n[0-1] CPU_IDs=4-7 Mem=0 GRES=gpu:a100:2(IDX:0,3)`.
fn parse(text: &str) -> HashMap<String, String> {
    let line = |line: &str| {
        let nodes = line.trim().strip_prefix("Nodes=")?.split(' ').next()?;
        let gres = line.split(' ').find_map(|word| word.strip_prefix("GRES="))?;
        let gres = String::from_iter(gres.split(['(', ')']).step_by(2));
        Some((hosts::parse_list(nodes).ok()?, if gres.is_empty() { "none".into() } else { gres }))
    };
    let lines = text.lines().filter_map(line);
    lines.flat_map(|(hosts, gres)| hosts.into_iter().map(move |host| (host.name, gres.clone()))).collect()
}

#[test]
fn each_host_has_its_own_count() {
    let found = parse(
        "JOB_GRES=gpu:5\n  Nodes=n[0-1] CPU_IDs=4 GRES=gpu:a:2(IDX:0,3),gpu:b:1(IDX:1)\n  Nodes=n2 Mem=0 GRES=\n",
    );
    assert_eq!(["n0", "n1", "n2"].map(|host| &found[host]), ["gpu:a:2,gpu:b:1", "gpu:a:2,gpu:b:1", "none"]);
}
