//! `HAWSER_REPORT`: which paths carried the job's bytes, and which messages nobody received.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Write;
use std::sync::OnceLock;

use hawser_boot::{BootError, Launcher};
use hawser_net::Usage;

const USAGE_KEY: &str = "usage";

/// The list of unreceived messages, kept to be printed if the process fails. Our own launcher keeps it instead.
static UNRECEIVED: OnceLock<String> = OnceLock::new();

/// What to print of `list` now. Unless it `is_wanted`, it is kept in case the job fails.
pub(crate) fn of_unreceived(list: String, is_wanted: bool) -> String {
    if is_wanted && !list.is_empty() {
        return format!("hawser: {list}");
    }
    if !list.is_empty() && !crate::runtime::launcher().hand_over_failure_note(&list) {
        _ = UNRECEIVED.set(list);
    }
    String::new()
}

/// Prints the list that was kept, for a process that exits with an error.
pub(crate) fn tell_failure_note() {
    UNRECEIVED.get().into_iter().for_each(|list| hawser_sys::process::tell_user(&format!("hawser: {list}")));
}

/// Puts this rank's byte counts in the launcher's store. Every rank does, so that only rank 0 needs the setting.
pub(crate) fn publish(launcher: &Launcher, usage: &[Usage]) -> Result<(), BootError> {
    let lines = usage.iter().map(|Usage { transport, device, bytes, damaged }| {
        format!("{bytes} {damaged} {transport} {device}\n")
    });
    launcher.put(USAGE_KEY, lines.collect::<String>().as_bytes())
}

/// Adds up what all ranks published before the last fence.
pub(crate) fn collect(launcher: &Launcher) -> Result<String, BootError> {
    let mut totals = BTreeMap::<String, (u64, u32, u64)>::new();
    for rank in 0..launcher.size() {
        let usage = match launcher.get(rank, USAGE_KEY) {
            // It has never started MPI.
            Err(BootError::NoSuchKey { .. }) => continue,
            usage => usage?,
        };
        for line in String::from_utf8_lossy(&usage).lines() {
            if let Some((bytes, rest)) = line.split_once(' ')
                && let Some((damaged, path)) = rest.split_once(' ')
                && let (Ok(bytes), Ok(damaged)) = (bytes.parse::<u64>(), damaged.parse::<u64>())
                && bytes + damaged > 0
            {
                let total = totals.entry(path.trim_end().into()).or_default();
                *total = (total.0 + bytes, total.1 + 1, total.2 + damaged);
            }
        }
    }
    let hosts = (0..launcher.size()).map(|rank| launcher.node_of(rank)).collect::<BTreeSet<_>>().len();
    let mut text =
        format!("hawser: {} on {}", counted(launcher.size() as usize, "rank"), counted(hosts, "host"));
    text += if totals.is_empty() { " sent no data between ranks\n" } else { " used these paths:\n" };
    for (path, (bytes, ranks, damaged)) in totals {
        let damage = match damaged {
            0 => String::new(),
            _ => format!("; {} arrived damaged", counted(damaged as usize, "frame")),
        };
        let _ = writeln!(
            text,
            "hawser:   {path}: {bytes} bytes from {}{damage}",
            counted(ranks as usize, "rank")
        );
    }
    Ok(text)
}

pub(crate) fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}
