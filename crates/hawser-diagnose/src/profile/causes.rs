//! The findings: each cause of a slow job, and the evidence that it takes. Shares are of the length of the run.

use std::collections::BTreeMap;

use hawser_records::event::{Change, LinkEvent};
use hawser_records::profile::{Class, SMALL_BYTES, Site};

use super::blame::Blame;
use super::job::{Job, Rank, Shares};
use super::units::{bytes, capitalized, counted, median, percent, seconds};
use crate::{Finding, Severity};

/// In a shorter run, one time slice of the scheduler's would pass for a cause.
const SHORTEST_RUN_SECONDS: f64 = 0.1;
/// A cause takes at least this share.
const MUCH: f64 = 0.2;
/// The ranks of a slow host differ by less than this in their work.
const ALIKE: f64 = 0.75;
/// Ranks that share CPUs are crowded if they want this many times what those can give.
const CROWDED: f64 = 1.3;
/// In bytes a second: half of what gigabit Ethernet carries.
const SLOW_ANYWHERE: f64 = 60e6;
/// A path is also slow if most others are this many times faster.
const SLOWER_THAN_MOST: f64 = 4.0;
/// Messages are too many from this number for each rank, with less work than this between them.
const MANY_MESSAGES: f64 = 5000.0;
const LITTLE_WORK_SECONDS: f64 = 50e-6;
/// With less than this between messages, the program does little but make the calls, which in Python takes longer than
/// the messages do.
const MERE_CALLING_SECONDS: f64 = 5e-6;
/// How many of a kind a finding lists.
const LISTED: usize = 5;
/// How many ranks are named at each end of a long chain of waits.
const CHAIN_END: usize = 3;

fn finding(
    id: &'static str,
    place: String,
    summary: String,
    evidence: Vec<String>,
    advice: &[&str],
) -> Finding {
    let advice = advice.iter().map(|&line| line.into()).collect();
    Finding { id, severity: Severity::Warning, summary, evidence, advice, r#where: place }
}

fn list<'a>(names: impl ExactSizeIterator<Item = &'a str>) -> String {
    let more = names.len().saturating_sub(LISTED);
    Vec::from_iter(names.take(LISTED)).join(", ")
        + &if more > 0 { format!(" and {more} more") } else { String::new() }
}

/// The findings, and the ranks that hold the rest up.
pub fn find(job: &Job) -> (Vec<Finding>, Vec<usize>) {
    if job.seconds < SHORTEST_RUN_SECONDS {
        return (Vec::from_iter(failover(job)), Vec::new());
    }
    let mut blame = Blame::of(job);
    let tiny = tiny_messages(job, &blame);
    // Its time has just been counted as the calls' cost, and is no work that could be divided.
    blame.sources.retain(|&source| tiny.is_none() || !merely_calls(job, &job.ranks[source]));
    let (mut findings, uneven) = slow_hosts(job, &blame);
    findings.extend(imbalance(job, &blame, &uneven));
    findings
        .extend([shared_cores(job), slow_path(job), failover(job), tiny, files(job)].into_iter().flatten());
    (findings, blame.sources)
}

/// What `sources` cost the others, as a sentence and as evidence.
fn damage(job: &Job, blame: &Blame, sources: &[usize]) -> (String, Vec<String>) {
    let mut is_meant = vec![false; job.ranks.len()];
    sources.iter().for_each(|&source| is_meant[source] = true);
    let held = blame.held.iter().enumerate().filter_map(|(rank, held)| Some((rank, (*held)?)));
    let held = Vec::from_iter(held.filter(|(_, held)| is_meant[held.source] && held.loss > 0.0));
    let time = |share: f64| seconds(share * job.seconds);
    let describe = |&source: &usize| {
        let (rank, name) = (&job.ranks[source], job.name(&[source]));
        let (work, cpu) = (time(rank.shares.work), time(rank.share(rank.profile.cpu_ns)));
        format!("{name} on {}: {work} outside MPI; its main thread ran for {cpu}", rank.profile.host)
    };
    let mut evidence = Vec::from_iter(sources.iter().take(LISTED).map(describe));
    evidence.push(format!("most ranks: {} outside MPI", time(blame.usual_work)));
    if let Some((farthest, _)) = held.iter().max_by_key(|(_, held)| held.links) {
        let mut names = Vec::from_iter(blame.chain(*farthest).into_iter().map(|rank| job.name(&[rank])));
        let skipped = names.len().saturating_sub(2 * CHAIN_END);
        if skipped > 1 {
            names.splice(CHAIN_END..CHAIN_END + skipped, [format!("a chain of {skipped} more ranks")]);
        }
        evidence.push(format!("{} waits for {}", names[0], names[1..].join(", which waits for ")));
    }
    let busiest = job.ranks[sources[0]].shares.work;
    let mut sentence =
        format!("{} outside MPI, against {} for most ranks.", time(busiest), time(blame.usual_work));
    if !held.is_empty() {
        let loss = held.iter().map(|(_, held)| held.loss).sum::<f64>() / held.len() as f64;
        let (waiters, share) = (counted(held.len(), "rank"), percent(loss));
        let each = if held.len() > 1 { " each" } else { "" };
        sentence +=
            &format!(" So {waiters} lost {}{each} in waiting, which is {share} of the run.", time(loss));
    }
    (sentence, evidence)
}

/// Also returns the sources that no slow host explains.
fn slow_hosts(job: &Job, blame: &Blame) -> (Vec<Finding>, Vec<usize>) {
    let mut is_source = vec![false; job.ranks.len()];
    blame.sources.iter().for_each(|&source| is_source[source] = true);
    let mut hosts = job.hosts();
    // With one rank on it, a slow host cannot be told from uneven work.
    hosts.retain(|_, ranks| {
        let work = ranks.iter().map(|&rank| job.ranks[rank].shares.work);
        let are_alike = work.clone().fold(1.0, f64::min) >= ALIKE * work.fold(0.0, f64::max);
        ranks.len() > 1 && ranks.iter().all(|&rank| is_source[rank]) && are_alike
    });
    let (on_slow_hosts, others): (Vec<usize>, _) =
        blame.sources.iter().partition(|&&source| hosts.contains_key(&*job.ranks[source].profile.host));
    let found = (!hosts.is_empty()).then(|| {
        let (names, (damage, evidence)) = (list(hosts.keys().copied()), damage(job, blame, &on_slow_hosts));
        let summary = format!("Every rank on {names} is slow, and holds up the rest: {damage}");
        let advice = [
            "Check that host's clock speed, temperature and memory, and what else runs there.",
            "The same would show if exactly its ranks had more work. Run the job without it, or with the hosts in another order.",
        ];
        finding("slow-host", names, summary, evidence, &advice)
    });
    (Vec::from_iter(found), others)
}

fn imbalance(job: &Job, blame: &Blame, sources: &[usize]) -> Option<Finding> {
    let (names, (damage, evidence)) =
        (!sources.is_empty()).then(|| (job.name(sources), damage(job, blame, sources)))?;
    let verbs = if sources.len() == 1 {
        "holds up the rest: it spends"
    } else {
        "hold up the rest: they spend up to"
    };
    let summary = format!("The work is uneven. {} {verbs} {damage}", capitalized(&names));
    let mut advice = vec!["Divide the work more evenly, or look for what only these ranks do."];
    let busiest = &job.ranks[sources[0]];
    if busiest.profile.cpu_ns > 0 && busiest.share(busiest.profile.cpu_ns) < busiest.shares.work / 2.0 {
        advice.push(
            "Most of that time was not on a CPU: it slept, or waited for files, a GPU or its other threads.",
        );
    }
    if job.hosts().len() == job.ranks.len() {
        advice.push(
            "With one rank on each host, a slow host looks the same. Put the hosts in another order to tell.",
        );
    }
    Some(finding("load-imbalance", names, summary, evidence, &advice))
}

fn shared_cores(job: &Job) -> Option<Finding> {
    let queued = |rank: &Rank| rank.share(rank.profile.run_queue_ns);
    let mut groups = BTreeMap::<_, Vec<usize>>::new();
    for (index, Rank { profile, .. }) in job.ranks.iter().enumerate() {
        groups.entry((&profile.host, &profile.cpus)).or_default().push(index);
    }
    let (mut starved, mut evidence) = (Vec::new(), Vec::new());
    for ((host, cpus), members) in groups {
        let count: f64 = cpus.iter().map(|(first, last)| f64::from(last.saturating_sub(*first)) + 1.0).sum();
        let sum = |of: &dyn Fn(&Rank) -> f64| members.iter().map(|&rank| of(&job.ranks[rank])).sum::<f64>();
        let wanted = sum(&|rank| rank.share(rank.profile.cpu_ns) + queued(rank));
        let is_crowded = members.len() as f64 > count
            && wanted >= CROWDED * count
            && sum(&queued) >= MUCH * members.len() as f64;
        // A rank that waits in MPI gives its CPU away, so only what it cannot have lost there counts.
        let is_starved = |rank: &Rank| queued(rank) - (1.0 - rank.shares.work) >= MUCH;
        let found = Vec::from_iter(
            members.iter().copied().filter(|&rank| is_crowded || is_starved(&job.ranks[rank])),
        );
        if !found.is_empty() {
            let ranges = cpus.iter().map(|(a, b)| if a == b { a.to_string() } else { format!("{a}-{b}") });
            let rival = if is_crowded { "each other" } else { "other threads or processes" };
            let (names, cpus) = (job.name(&found), Vec::from_iter(ranges).join(","));
            evidence.push(format!("{names} on {host}: CPUs {cpus}, shared with {rival}"));
            starved.extend(found);
        }
    }
    evidence.truncate(LISTED);
    let lost = starved.iter().map(|&rank| queued(&job.ranks[rank])).sum::<f64>() / starved.len() as f64;
    let names = (!starved.is_empty()).then(|| job.name(&starved))?;
    let summary = format!(
        "Cores are shared. {} stood in line for a CPU for {} of the run.",
        capitalized(&names),
        percent(lost)
    );
    let advice = [
        "Run no more ranks, times their threads, than there are cores. `mpirun --report-bindings` shows where each runs.",
        "If that is so already, look for other processes on those hosts.",
    ];
    Some(finding("shared-cores", names, summary, evidence, &advice))
}

fn slow_path(job: &Job) -> Option<Finding> {
    // By sending and receiving host: the bytes, and for each receiver the share that it waited for them to come.
    let mut flows = BTreeMap::<[&str; 2], (f64, BTreeMap<u32, f64>)>::new();
    for rank in &job.ranks {
        for peer in rank.profile.peers.iter().filter(|peer| peer.pulled_bytes > 0 && peer.moving_ns > 0) {
            let Some(sender) = peer.rank.and_then(|sender| job.index_of(sender)) else { continue };
            let hosts = [&*job.ranks[sender].profile.host, &rank.profile.host];
            if hosts[0] != hosts[1] {
                let (bytes, receivers) = flows.entry(hosts).or_default();
                *bytes += peer.pulled_bytes as f64;
                *receivers.entry(rank.profile.rank).or_default() += rank.share(peer.moving_ns);
            }
        }
    }
    // Data also moves while nobody waits, so the true rate is no higher.
    let measured = Vec::from_iter(flows.iter().map(|(hosts, (bytes, receivers))| {
        let share = receivers.values().copied().fold(0.0, f64::max);
        (*hosts, *bytes, share, bytes / (share * job.seconds))
    }));
    // Transfers that were hardly waited for give no rate to compare with.
    let usual =
        median(measured.iter().filter(|(_, _, share, _)| *share >= MUCH / 20.0).map(|(.., rate)| *rate));
    let limit = SLOW_ANYWHERE.max(usual / SLOWER_THAN_MOST);
    let mut slow =
        Vec::from_iter(measured.iter().filter(|(_, _, share, rate)| *share >= MUCH && *rate < limit));
    slow.sort_by(|a, b| b.2.total_cmp(&a.2));
    let &&([from, to], _, share, rate) = slow.first()?;
    let describe = |&&([from, to], size, share, rate): &&([&str; 2], f64, f64, f64)| {
        format!(
            "{from} to {to}: {} in {}, at most {}/s",
            bytes(size),
            seconds(share * job.seconds),
            bytes(rate)
        )
    };
    let mut evidence = Vec::from_iter(slow.iter().take(LISTED).map(describe));
    let sender = job.ranks.iter().find(|rank| rank.profile.host == from && !rank.profile.paths.is_empty());
    evidence.extend(
        sender
            .map(|rank| format!("{from} used {}", list(rank.profile.paths.iter().map(|(path, _)| &**path)))),
    );
    let summary = format!(
        "A path is slow. Long messages from {from} reach {to} at no more than {}/s, and waiting for their data takes {} of the run.",
        bytes(rate),
        percent(share)
    );
    let advice = ["`hawser perf A B` measures that path, and `hawser doctor A B` checks its ports."];
    Some(finding("slow-path", format!("{from} to {to}"), summary, evidence, &advice))
}

/// In words, for a list of events.
pub fn describe_event(event: &LinkEvent) -> String {
    let LinkEvent { host, port, far_host, moved_to, cause, .. } = event;
    match event.event {
        Change::FailedOver => {
            format!("{host} lost {far_host} over {port} ({cause}), and moved to {moved_to}")
        }
        Change::FailedBack => format!("{host} reached {far_host} over {port} again"),
        Change::Unreachable => format!("{host} lost {far_host} over {port} ({cause}), and had no other path"),
        Change::Damaged => format!("{host} received damaged data from {far_host} over {port}"),
        Change::Other => format!("{host} saw a change on {port}, towards {far_host}"),
    }
}

fn failover(job: &Job) -> Option<Finding> {
    let events = job.events();
    let mut counts = BTreeMap::<_, usize>::new();
    let is_failure = |event: &LinkEvent| event.is_fault() && event.event != Change::Damaged;
    let faults = Vec::from_iter(events.iter().filter(|(_, event)| is_failure(event)));
    faults.iter().for_each(|(_, event)| *counts.entry((&event.host, &event.port)).or_default() += 1);
    let ((host, port), _) = counts.iter().max_by_key(|(_, count)| **count)?;
    let summary = format!(
        "A link failed {} into the run. Traffic stalled until it found another path, which may have been slower. The hosts report {} in all.",
        seconds(faults[0].0),
        counted(faults.len(), "fault")
    );
    let evidence =
        events.iter().take(LISTED).map(|(_, event)| format!("{}: {}", event.time, describe_event(event)));
    let advice = [
        "Either end may be at fault. `hawser doctor A B` checks both, and `hawser events` shows whether other jobs met it.",
    ];
    Some(finding("link-failover", format!("{host} {port}"), summary, evidence.collect(), &advice))
}

fn merely_calls(job: &Job, rank: &Rank) -> bool {
    let messages: f64 =
        rank.profile.sites.iter().filter(|site| sends(site)).map(|site| site.small_messages as f64).sum();
    rank.shares.work * job.seconds < MERE_CALLING_SECONDS * messages
}

fn sends(site: &Site) -> bool {
    matches!(site.class, Class::Send | Class::Collective | Class::OneSided)
}

fn tiny_messages(job: &Job, blame: &Blame) -> Option<Finding> {
    let sent = |of: fn(&Site) -> u64| {
        let sites = job.ranks.iter().flat_map(|rank| &rank.profile.sites);
        sites.filter(|site| sends(site)).map(|site| of(site) as f64).sum::<f64>() / job.ranks.len() as f64
    };
    let (small, size) =
        (sent(|site| site.small_messages), sent(|site| site.bytes) / sent(|site| site.messages));
    let work = Shares::mean(&job.ranks).work * job.seconds / small;
    // A call that completes or receives a message does not know its size beforehand.
    let are_all_small = size <= SMALL_BYTES as f64;
    let is_for_small = |site: &Site| match site.class {
        Class::File | Class::Other => false,
        Class::Wait | Class::Test | Class::Receive if are_all_small => true,
        _ => site.messages > 0 && site.small_messages as f64 >= 0.9 * site.messages as f64,
    };
    let own_cost = |(rank, held): (&Rank, &Option<super::blame::Held>)| {
        let share = rank.share_of_sites(|site| if is_for_small(site) { site.ns } else { 0 });
        (share.min(1.0) - held.map_or(0.0, |held| held.loss)).max(0.0)
    };
    let cost = job.ranks.iter().zip(&blame.held).map(own_cost).sum::<f64>() / job.ranks.len() as f64;
    let with_calling = cost + if work <= MERE_CALLING_SECONDS { work * small / job.seconds } else { 0.0 };
    (small >= MANY_MESSAGES && work <= LITTLE_WORK_SECONDS && with_calling >= 1.5 * MUCH).then(|| {
        let summary = format!(
            "There are many tiny messages. A rank sends {small:.0} of at most {SMALL_BYTES} bytes, and making them takes {} of the run.",
            percent(with_calling)
        );
        let evidence = format!("each costs {}, with {} of work between them", seconds(cost * job.seconds / small), seconds(work));
        let advice = ["Send fewer and larger messages: the call sites show where. A faster network would not help much."];
        finding("tiny-messages", String::new(), summary, vec![evidence], &advice)
    })
}

fn files(job: &Job) -> Option<Finding> {
    let busy = Vec::from_iter((0..job.ranks.len()).filter(|&rank| job.ranks[rank].shares.files >= MUCH));
    let share = busy.iter().map(|&rank| job.ranks[rank].shares.files).reduce(f64::max)?;
    let sites =
        busy.iter().flat_map(|&rank| &job.ranks[rank].profile.sites).filter(|site| site.class == Class::File);
    let (size, calls) = sites
        .fold((0.0, 0.0), |(size, calls), site| (size + site.bytes as f64, calls + site.messages as f64));
    let (names, time) = (job.name(&busy), share * job.seconds);
    let summary = format!(
        "The time goes into files. They take {names} up to {}, which is {} of the run.",
        seconds(time),
        percent(share)
    );
    let evidence = format!("{} in {calls:.0} reads and writes, {}/s in all", bytes(size), bytes(size / time));
    let advice = [
        "Use fewer and larger accesses, made by all ranks together (MPI_File_write_all), and sync seldom.",
        "On a parallel file system, check the file's stripes.",
    ];
    Some(finding("file-io", names, summary, vec![evidence], &advice))
}

/// What limits the verdict, and what is worth knowing but is no finding.
pub fn notes(job: &Job, findings: &[Finding]) -> Vec<String> {
    let mut notes = Vec::new();
    if job.ranks.len() < job.first().ranks as usize {
        notes.push(format!(
            "Only {} of the {} ranks have left a profile.",
            job.ranks.len(),
            job.first().ranks
        ));
    }
    let mut unfinished = BTreeMap::<_, Vec<usize>>::new();
    for (index, rank) in job.ranks.iter().enumerate().filter(|(_, rank)| !rank.profile.is_complete) {
        unfinished.entry(rank.profile.in_call.as_deref()).or_default().push(index);
    }
    if !unfinished.is_empty() {
        let place = |(call, ranks): (&Option<&str>, &Vec<usize>)| {
            format!("{} {}", job.name(ranks), call.map_or("outside MPI".into(), |call| format!("in {call}")))
        };
        let places = Vec::from_iter(unfinished.iter().take(LISTED).map(place)).join("; ");
        notes.push(format!("The job did not finish, or still runs. Its profile ends with {places}."));
    }
    let waiting = Shares::mean(&job.ranks).waiting;
    if job.seconds < SHORTEST_RUN_SECONDS {
        notes.push("The run is too short to judge.".into());
    } else if findings.is_empty() && waiting >= MUCH {
        notes.push(format!(
            "Ranks wait for each other for {} of the run, but none is late over the whole of it. They may take turns at being late, or the network's latency may tell.",
            percent(waiting)
        ));
    }
    notes
}
