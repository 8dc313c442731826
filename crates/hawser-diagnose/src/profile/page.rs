//! The report as one page, with no script and nothing to fetch. Its size does not grow with the job: neighbouring
//! ranks share a bar or a cell, but a rank that holds up the rest keeps a bar of its own.

use std::collections::BTreeSet;
use std::fmt::{self, Write};

use super::Analysis;
use super::causes::describe_event;
use super::job::{Rank, Shares};
use super::sites::CallSite;
use super::text::{NO_CAUSE, SITE_HEADINGS};
use super::units::{bytes, percent, seconds};
use crate::{Finding, printable};

const STYLE: &str = include_str!("page.css");
/// Bars, and cells along each side of the map.
const GROUPS: usize = 32;
const OWN_BARS: usize = 8;
const SITES: usize = 20;
const EVENTS: usize = 50;
const TICKS: usize = 200;
/// The map's shades span this many powers of ten.
const DECADES: f64 = 4.0;

/// Every string that is not this file's own passes through here.
fn text(text: &str) -> String {
    html_escape::encode_quoted_attribute(&printable(text)).into_owned()
}

fn span(ranks: &[Rank]) -> String {
    match ranks {
        [first, .., last] => format!("{}–{}", first.profile.rank, last.profile.rank),
        _ => ranks[0].profile.rank.to_string(),
    }
}

fn hosts(ranks: &[Rank]) -> String {
    let hosts = Vec::from_iter(BTreeSet::from_iter(ranks.iter().map(|rank| &rank.profile.host)));
    if let [host] = hosts[..] { text(host) } else { format!("{} hosts", hosts.len()) }
}

impl Analysis {
    pub fn page(&self) -> String {
        let mut page = String::new();
        self.write_page(&mut page).expect("a string takes any text");
        page
    }

    fn write_page(&self, out: &mut String) -> fmt::Result {
        let title = text(&self.title());
        write!(
            out,
            "<!DOCTYPE html>\n<html lang=\"en\"><head><meta charset=\"utf-8\">\
             <meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; style-src 'unsafe-inline'\">\
             <meta name=\"viewport\" content=\"width=device-width, initial-scale=1\">\
             <title>Hawser: {title}</title><style>{STYLE}</style></head>\n<body><h1>{title}</h1>\n"
        )?;
        self.write_verdict(out)?;
        out.push_str("<div class=\"charts\">");
        self.write_bars(out)?;
        self.write_map(out)?;
        out.push_str("</div>");
        self.write_events(out)?;
        self.write_sites(out)?;
        writeln!(out, "</body></html>")
    }

    fn write_verdict(&self, out: &mut String) -> fmt::Result {
        out.push_str("<section id=\"verdict\">");
        if self.report.findings.is_empty() {
            write!(out, "<article class=\"healthy\"><p class=\"summary\">{NO_CAUSE}</p></article>")?;
        }
        for Finding { id, summary, evidence, advice, r#where: place, .. } in &self.report.findings {
            let at = if place.is_empty() { "" } else { " at " };
            write!(
                out,
                "<article><h3>{id}{at}{}</h3><p class=\"summary\">{}</p><ul>",
                text(place),
                text(summary)
            )?;
            evidence.iter().try_for_each(|line| write!(out, "<li>{}</li>", text(line)))?;
            out.push_str("</ul><p>");
            // Advice puts commands between backticks.
            for (piece, tag) in advice.join(" ").split('`').zip(["span", "code"].iter().cycle()) {
                write!(out, "<{tag}>{}</{tag}>", text(piece))?;
            }
            out.push_str("</p></article>");
        }
        self.report.notes.iter().try_for_each(|note| write!(out, "<p class=\"note\">{}</p>", text(note)))?;
        writeln!(out, "</section>")
    }

    fn group_size(&self) -> usize {
        self.job.ranks.len().div_ceil(GROUPS)
    }

    fn write_bars(&self, out: &mut String) -> fmt::Result {
        let (ranks, accused) = (&self.job.ranks, &self.accused[..self.accused.len().min(OWN_BARS)]);
        out.push_str("<section id=\"time\"><h2>Time by rank</h2><p class=\"key\">");
        for (part, name) in Shares::NAMES.iter().enumerate() {
            write!(out, "<span><i class=\"part{part}\"></i>{name}</span>")?;
        }
        out.push_str("</p><div class=\"bars\">");
        let evenly = (0..ranks.len()).step_by(self.group_size()).chain([ranks.len()]);
        let cuts = Vec::from_iter(BTreeSet::from_iter(
            evenly.chain(accused.iter().flat_map(|&rank| [rank, rank + 1])),
        ));
        for cut in cuts.windows(2) {
            let group = &ranks[cut[0]..cut[1]];
            let class =
                if group.len() == 1 && self.accused.contains(&cut[0]) { " class=\"accused\"" } else { "" };
            write!(out, "<span{class}>{}</span><div class=\"bar\">", span(group))?;
            for (part, (share, name)) in
                Shares::mean(group).parts().into_iter().zip(Shares::NAMES).enumerate()
            {
                let (width, share) = (100.0 * share, percent(share));
                write!(
                    out,
                    "<i class=\"part{part}\" style=\"width:{width:.2}%\" title=\"{name}: {share}\"></i>"
                )?;
            }
            write!(out, "</div><span class=\"host\">{}</span>", hosts(group))?;
        }
        let grouped = if self.group_size() > 1 { " A bar of several ranks is their mean." } else { "" };
        writeln!(
            out,
            "</div><p class=\"note\">Each bar is the whole run, {}.{grouped}</p></section>",
            seconds(self.job.seconds)
        )
    }

    fn write_map(&self, out: &mut String) -> fmt::Result {
        let (size, ranks) = (self.group_size(), &self.job.ranks);
        let names = Vec::from_iter(ranks.chunks(size).map(span));
        let (mut cells, mut unlisted) = (vec![vec![0.0; names.len()]; names.len()], 0.0);
        for (sender, rank) in ranks.iter().enumerate() {
            for peer in &rank.profile.peers {
                match peer.rank.and_then(|rank| self.job.index_of(rank)) {
                    Some(receiver) => cells[sender / size][receiver / size] += peer.bytes as f64,
                    None => unlisted += peer.bytes as f64,
                }
            }
        }
        out.push_str("<section id=\"map\"><h2>Who sends to whom</h2>");
        let most = cells.iter().flatten().copied().fold(0.0, f64::max);
        if most == 0.0 {
            return writeln!(
                out,
                "<p class=\"note\">No rank sent data but in collectives, which the map leaves out.</p></section>"
            );
        }
        let least = cells.iter().flatten().copied().filter(|&cell| cell > 0.0).fold(most, f64::min);
        let least = least.max(most / 10f64.powf(DECADES));
        let scale = if least < most {
            format!("{}<i class=\"scale\"></i>", bytes(least))
        } else {
            "<i class=\"part0\"></i>".into()
        };
        write!(
            out,
            "<p class=\"key\"><span>{scale}{}</span><span>senders down, receivers across</span></p>",
            bytes(most)
        )?;
        write!(out, "<div class=\"map\" style=\"--side:{}\"><span></span>", names.len())?;
        let label = |group: usize| match group.is_multiple_of(names.len().div_ceil(8)) {
            true => ranks[group * size].profile.rank.to_string(),
            false => String::new(),
        };
        (0..names.len()).try_for_each(|group| write!(out, "<span class=\"top\">{}</span>", label(group)))?;
        for (sender, row) in cells.iter().enumerate() {
            write!(out, "<span>{}</span>", label(sender))?;
            for (receiver, &cell) in row.iter().enumerate() {
                if cell == 0.0 {
                    out.push_str("<i></i>");
                    continue;
                }
                let shade =
                    if least < most { ((cell / least).ln() / (most / least).ln()).max(0.0) } else { 1.0 };
                let title = format!("{} to {}: {}", names[sender], names[receiver], bytes(cell));
                write!(
                    out,
                    "<i class=\"part0\" style=\"opacity:{:.2}\" title=\"{title}\"></i>",
                    0.2 + 0.8 * shade
                )?;
            }
        }
        let rest = if unlisted > 0.0 {
            format!(" Another {} went to minor peers.", bytes(unlisted))
        } else {
            String::new()
        };
        writeln!(
            out,
            "</div><p class=\"note\">Sends and one-sided calls, without collectives.{rest}</p></section>"
        )
    }

    fn write_events(&self, out: &mut String) -> fmt::Result {
        let events = self.job.events();
        out.push_str("<section id=\"events\"><h2>Link events</h2>");
        if events.is_empty() {
            return writeln!(out, "<p class=\"note\">No link failed.</p></section>");
        }
        let class = |is_fault| if is_fault { "fault" } else { "back" };
        let tick = |at: f64| ((at / self.job.seconds).min(1.0) * TICKS as f64) as usize;
        out.push_str("<div class=\"timeline\">");
        for (tick, is_fault) in
            BTreeSet::from_iter(events.iter().map(|(at, event)| (tick(*at), event.is_fault())))
        {
            write!(
                out,
                "<i class=\"{}\" style=\"left:{}%\"></i>",
                class(is_fault),
                100.0 * tick as f64 / TICKS as f64
            )?;
        }
        write!(
            out,
            "</div><p class=\"axis\"><span>0</span><span>{}</span></p><table>",
            seconds(self.job.seconds)
        )?;
        for (at, event) in events.iter().take(EVENTS) {
            let (class, words, time) =
                (class(event.is_fault()), text(&describe_event(event)), text(&event.time));
            write!(
                out,
                "<tr><td class=\"number\">{}</td><td><i class=\"{class}\"></i>{words} <span class=\"note\">{time}</span></td></tr>",
                seconds(*at)
            )?;
        }
        let more = events.len().saturating_sub(EVENTS);
        let more = if more > 0 { format!("<p class=\"note\">And {more} more.</p>") } else { String::new() };
        writeln!(out, "</table>{more}</section>")
    }

    fn write_sites(&self, out: &mut String) -> fmt::Result {
        let class = |heading: &str| if heading.starts_with('>') { "number" } else { "name" };
        out.push_str("<section id=\"sites\"><h2>Call sites, summed over the ranks</h2><table><tr>");
        for heading in SITE_HEADINGS {
            write!(out, "<th class=\"{}\">{}</th>", class(heading), heading.trim_start_matches('>'))?;
        }
        for cells in self.sites.iter().take(SITES).map(CallSite::cells) {
            out.push_str("</tr><tr>");
            for (cell, heading) in cells.iter().zip(SITE_HEADINGS) {
                write!(out, "<td class=\"{}\">{}</td>", class(heading), text(cell))?;
            }
        }
        writeln!(out, "</tr></table></section>")
    }
}
