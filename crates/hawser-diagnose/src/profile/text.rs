//! The report as text and as JSON.

use std::io::{self, Write};
use std::path::Path;

use serde_json::json;

use super::Analysis;
use super::job::{Rank, Shares};
use super::sites::CallSite;
use super::units::{bytes, counted, percent, seconds};
use crate::printable;
use crate::table::aligned;

const SITES: usize = 10;
pub const NO_CAUSE: &str = "No rank holds up the rest, and no other cause of slowness shows.";
pub const SITE_HEADINGS: [&str; 7] = [">share", ">time", ">waiting", ">calls", ">bytes", "call", "from"];

impl CallSite {
    pub(super) fn cells(&self) -> Vec<String> {
        let waiting = percent(if self.seconds > 0.0 { self.waiting_seconds / self.seconds } else { 0.0 });
        let size = if self.bytes > 0 { bytes(self.bytes as f64) } else { "-".into() };
        let (call, place) = (self.call.clone(), self.place.clone());
        vec![percent(self.share), seconds(self.seconds), waiting, self.calls.to_string(), size, call, place]
    }
}

impl Analysis {
    pub(super) fn title(&self) -> String {
        let (job, first) = (&self.job, self.job.first());
        let program = Path::new(&first.program).file_name().unwrap_or_default();
        let (ranks, hosts) = (counted(job.ranks.len(), "rank"), counted(job.hosts().len(), "host"));
        format!("{ranks} of {} on {hosts}, for {}", program.display(), seconds(job.seconds))
    }

    pub fn write_text(&self, mut out: impl Write) -> io::Result<()> {
        if self.report.findings.is_empty() {
            writeln!(out, "{NO_CAUSE}\n")?;
        }
        self.report.findings.iter().try_for_each(|finding| writeln!(out, "{finding}"))?;
        self.report.notes.iter().try_for_each(|note| writeln!(out, "note: {}\n", printable(note)))?;
        let ranks = &self.job.ranks;
        let row =
            |name: String, shares: Shares| [name].into_iter().chain(shares.parts().map(percent)).collect();
        let by_work = |a: &&Rank, b: &&Rank| a.shares.work.total_cmp(&b.shares.work);
        let ends = [("most", ranks.iter().max_by(by_work)), ("least", ranks.iter().min_by(by_work))];
        let ends = ends.into_iter().filter(|_| ranks.len() > 1).filter_map(|(which, rank)| {
            Some(row(format!("{which} work: rank {}", rank?.profile.rank), rank?.shares))
        });
        let headings = Shares::NAMES.map(|name| format!(">{name}"));
        let headings = Vec::from_iter([""].into_iter().chain(headings.iter().map(String::as_str)));
        let times =
            aligned(&headings, [row("all ranks".into(), Shares::mean(ranks))].into_iter().chain(ends));
        let sites = aligned(&SITE_HEADINGS, self.sites.iter().take(SITES).map(CallSite::cells));
        write!(out, "{}:\n{times}\nCall sites, summed over the ranks:\n{sites}", printable(&self.title()))
    }

    pub fn write_json(&self, mut out: impl Write) -> io::Result<()> {
        let rank = |Rank { profile, shares, .. }: &Rank| {
            let elapsed = profile.elapsed_ns as f64 / 1e9;
            let [work, waiting, moving, files] = shares.parts().map(|share| share * elapsed);
            json!({
                "rank": profile.rank, "host": printable(&profile.host), "is_complete": profile.is_complete,
                "seconds": elapsed, "outside_mpi_seconds": work, "waiting_seconds": waiting,
                "moving_seconds": moving, "file_seconds": files,
            })
        };
        let (first, report) = (self.job.first(), self.report.printable());
        let all = json!({
            "findings": report.findings, "notes": report.notes,
            "job": printable(&first.job), "program": printable(&first.program), "seconds": self.job.seconds,
            "ranks": Vec::from_iter(self.job.ranks.iter().map(rank)), "sites": self.sites,
        });
        serde_json::to_writer_pretty(&mut out, &all)?;
        writeln!(out)
    }
}
