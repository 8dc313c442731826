//! `hawser perf`: latency and bandwidth between two hosts, with every rail and failover on, as in a job.

use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use hawser_diagnose::{Finding, Report, Severity};
use hawser_net::{Endpoint, LinkTest, PathEvent, RailEnd};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::checks::warning;
use super::host::HostReport;
use super::job::{self, LONGEST_SILENCE, RankTask, say_progress};
use super::lockstep::Lockstep;
use super::rail_tests::{is_lossy, stall_time};
use super::sysfs::Root;
use super::{Options, plot, strings, table};

const SIZES: [usize; 8] = [8, 64, 512, 4 << 10, 32 << 10, 256 << 10, 1 << 20, 4 << 20];
const DEFAULT_SECONDS: f64 = 8.0;
const MOST_SAMPLES: usize = 1_000_000;
const LONGEST_BURST: usize = 64;
const PATIENCE: Duration = Duration::from_secs(15);
/// Thresholds as fractions of the link's rate. Headers cost a healthy link a little, and losing one lane of two costs
/// half.
const FULL_SHARE: f64 = 0.8;
const POOR_SHARE: f64 = 0.6;

/// Times are one way: half a round trip.
#[derive(Serialize, Deserialize)]
pub struct Row {
    pub bytes: usize,
    samples: usize,
    min_us: f64,
    pub median_us: f64,
    /// `None` with too few samples to tell it from the maximum.
    pub p99_us: Option<f64>,
    p999_us: Option<f64>,
    max_us: f64,
    pub gigabits: f64,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Measurement {
    pub rows: Vec<Row>,
    /// The first host's devices that carried a fair share of the bytes.
    path: Vec<String>,
    /// What carried the most, as `HAWSER_REPORT` names it.
    carrier: String,
    /// Of those rails together, each at its slower end. `None` if one is not hardware.
    pub link_gigabits: Option<f64>,
    /// Both hosts have RDMA ports that are up and allowed.
    could_be_rdma: bool,
    /// The round trips of the smallest size that took as long as a lost packet does.
    stalls: usize,
    mishaps: Vec<String>,
    failure: Option<String>,
}

impl Measurement {
    fn transport(&self) -> &'static str {
        match self.carrier.as_str() {
            "rdma" => "RDMA",
            "ud" => "RDMA datagrams",
            "ofi" => "libfabric",
            _ => "TCP",
        }
    }

    fn is_rdma(&self) -> bool {
        self.transport() != "TCP"
    }

    pub fn title(&self, near: &str, far: &str) -> String {
        format!("{near} to {far}, by {} over {}", self.transport(), self.path.join(" and "))
    }
}

impl Row {
    fn new(bytes: usize, mut trips: Vec<Duration>, gigabits: f64) -> Row {
        trips.sort_unstable();
        let one_way = |index: usize| trips[index].as_nanos() as f64 / 2000.0;
        let samples = trips.len();
        let exceeded_once_in =
            |count: usize| (samples >= count).then(|| one_way(samples - 1 - samples / count));
        let (p99_us, p999_us) = (exceeded_once_in(100), exceeded_once_in(1000));
        let [min_us, median_us, max_us] = [0, samples / 2, samples - 1].map(one_way);
        Row { bytes, samples, min_us, median_us, p99_us, p999_us, max_us, gigabits }
    }
}

/// The ranks' part. The leader gets the result.
pub fn measure(lockstep: &mut Lockstep, seconds: f64) -> Result<Option<Measurement>> {
    let own = HostReport::examine(&lockstep.config, None)?;
    let interfaces = own.survey.iter().flat_map(|survey| survey.tcp_addresses());
    let interfaces = interfaces.map(|(name, _)| (name.to_string(), Root::own().interface_gigabits(name)));
    let ports = own.used_ports().map(|port| (port.name.clone(), port.gigabits.filter(|_| !port.software)));
    let rates = Vec::from_iter(ports.chain(interfaces));
    let hosts = lockstep.gather(&(own, rates))?;
    let partner = (1 - lockstep.rank(), Endpoint::open(lockstep.config.clone()));
    let trial = lockstep.meet(Some(partner), SIZES[SIZES.len() - 1], PATIENCE)?.expect("it has a partner");
    let mut trial = trial.map_err(anyhow::Error::msg)?;
    let [(near, near_rates), (far, far_rates)] = &hosts[..] else {
        return lockstep.serve(Some(&mut trial)).map(|()| None);
    };

    let mut all = Measurement::default();
    let (time, mut smallest) = (Duration::from_secs_f64(seconds / (2 * SIZES.len()) as f64), Vec::new());
    for bytes in SIZES {
        say_progress(format!("timing messages of {}", show_size(bytes)))?;
        match time_size(&mut trial, bytes, time) {
            Ok((trips, gigabits)) => {
                if smallest.is_empty() {
                    smallest.clone_from(&trips);
                }
                all.rows.push(Row::new(bytes, trips, gigabits));
            }
            Err(cause) => {
                all.failure = Some(cause);
                break;
            }
        }
    }
    let mut usage = trial.usage();
    let most = usage.iter().map(|usage| usage.bytes).max().unwrap_or(0);
    usage.retain(|usage| usage.bytes >= most / 20);
    all.carrier = usage
        .iter()
        .max_by_key(|usage| (usage.transport != "tcp", usage.bytes))
        .map_or("", |usage| usage.transport)
        .into();
    all.stalls = smallest.iter().filter(|trip| **trip >= stall_time(all.is_rdma())).count();
    all.path = usage.into_iter().map(|usage| usage.device).collect();
    let rails = near.survey.as_ref().zip(far.survey.as_ref()).map(|(ours, theirs)| ours.rails_to(theirs));
    let rate_at =
        |rates: &[(String, Option<f64>)], end: &RailEnd| rates.iter().find(|rate| rate.0 == end.name())?.1;
    let rate_of = |device: &String| {
        let (ends, _) = rails.iter().flatten().find(|(ends, _)| ends[0].name() == device)?;
        Some(rate_at(near_rates, &ends[0])?.min(rate_at(far_rates, &ends[1])?))
    };
    all.link_gigabits = all.path.iter().map(rate_of).sum();
    all.could_be_rdma = [near, far].iter().all(|host| host.ports.iter().any(|(_, usage)| usage.is_wanted()));
    all.mishaps = Vec::from_iter(trial.changes().iter().filter_map(|change| match change {
        PathEvent::FailedOver { from, cause, to } => {
            Some(format!("{from} failed ({cause}), and traffic moved to {to}"))
        }
        PathEvent::Unreachable { from, cause, .. } => {
            Some(format!("{from} failed ({cause}), and no other path worked"))
        }
        PathEvent::Damaged { over } => Some(format!("{over} changed bytes, which were sent again")),
        PathEvent::FailedBack { .. } => None,
    }));
    lockstep.serve(Some(&mut trial))?;
    Ok(Some(all))
}

/// Round trips for `time`, and then the rate of bursts for as long.
fn time_size(trial: &mut LinkTest, bytes: usize, time: Duration) -> Result<(Vec<Duration>, f64), String> {
    // The first connects, and pins the buffers.
    trial.round_trip(bytes)?;
    let (mut trips, began) = (Vec::new(), Instant::now());
    while trips.is_empty() || trips.len() < MOST_SAMPLES && began.elapsed() < time {
        trips.push(trial.round_trip(bytes)?);
    }
    // On a slow link a long burst would overrun the time.
    let count =
        (2 * trips.len()).min(LONGEST_BURST).min((PATIENCE / 4).div_duration_f64(trips[0]) as usize).max(1);
    let (mut sent, mut spent) = (0, Duration::ZERO);
    while sent == 0 || spent < time {
        spent += trial.burst(count, bytes)?;
        sent += count * bytes;
    }
    Ok((trips, sent as f64 * 8.0 / spent.as_nanos() as f64))
}

pub fn main(options: &Options) -> Result<ExitCode> {
    let hosts = crate::mpirun::host_names(&options.hosts, &[])?;
    ensure!(
        !options.hosts.is_empty() && hosts.len() == 2,
        "perf takes two different hosts, as in: hawser perf node0 node1"
    );
    let seconds = options.seconds.unwrap_or(DEFAULT_SECONDS);
    let patience = LONGEST_SILENCE + Duration::from_secs_f64(seconds);
    let all: Measurement = job::run(options, &hosts, &RankTask::Perf { seconds }, patience)?;
    let report = judge(&all, &format!("hawser doctor {} {}", hosts[0], hosts[1]));
    let (transport, title) = (all.transport(), all.title(&hosts[0], &hosts[1]));
    let title = hawser_diagnose::printable(&title);
    let mut text = Vec::new();
    if options.json {
        report.write_json(&mut text)?;
        let mut fields: Value = serde_json::from_slice(&text)?;
        let path = Vec::from_iter(all.path.iter().map(|device| hawser_diagnose::printable(device)));
        fields["path"] =
            json!({"hosts": hosts, "transport": transport, "devices": path, "gigabits": all.link_gigabits});
        fields["sizes"] = json!(all.rows);
        text = format!("{fields:#}\n").into();
    } else {
        if !all.rows.is_empty() {
            text = [
                format!("{title}. Times are one way, in microseconds.\n\n").into(),
                show_rows(&all.rows)?,
                b"\n".into(),
            ]
            .concat();
        }
        report.write_text(&mut text)?;
    }
    crate::show(text)?;
    if let Some(file) = options.svg.as_ref().filter(|_| !all.rows.is_empty()) {
        let plot = plot::draw(&title, &all.rows, all.link_gigabits);
        svg::save(file, &plot).with_context(|| format!("cannot write {file:?}"))?;
    }
    Ok(report.status().into())
}

pub fn show_size(bytes: usize) -> String {
    match bytes {
        ..1024 => format!("{bytes} B"),
        1024..1_048_576 => format!("{} KiB", bytes >> 10),
        _ => format!("{} MiB", bytes >> 20),
    }
}

fn show_rows(rows: &[Row]) -> Result<Vec<u8>> {
    let row = |row: &Row| {
        let times = [Some(row.min_us), Some(row.median_us), row.p99_us, row.p999_us, Some(row.max_us)];
        let times = times.map(|time| time.map_or("-".into(), |time| format!("{time:.2}")));
        let rate = format!("{:.3}", row.gigabits);
        [show_size(row.bytes), row.samples.to_string()].into_iter().chain(times).chain([rate]).collect()
    };
    let heading = strings(["SIZE", "SAMPLES", "MIN", "MEDIAN", "99%", "99.9%", "MAX", "Gb/s"]);
    table([heading].into_iter().chain(rows.iter().map(row)))
}

pub fn judge(all: &Measurement, doctor: &str) -> Report {
    let (mut findings, mut notes) = (Vec::new(), Vec::new());
    let advice = format!("Run {doctor}, with a third host if there is one, to find the port at fault.");
    let mut find =
        |id, summary, evidence| findings.push(warning(id, String::new(), summary, evidence, &advice));
    if let Some(cause) = &all.failure {
        find("destination-unreachable", "No path between the hosts carried the messages.", cause.clone());
        let fatal = |finding| Finding { severity: Severity::Fatal, ..finding };
        return Report { findings: findings.into_iter().map(fatal).collect(), notes };
    }
    if !all.mishaps.is_empty() {
        find("link-flap", "A path failed during the measurement.", all.mishaps.join("; "));
    }
    if all.could_be_rdma && !all.is_rdma() {
        find(
            "tcp-fallback",
            "Both hosts have RDMA ports, but a job would use TCP.",
            format!("traffic took {}", all.path.join(", ")),
        );
    }
    let small = &all.rows[0];
    if is_lossy(all.stalls as u64, small.samples as u64) {
        let time = stall_time(all.is_rdma()).as_millis();
        let evidence = format!(
            "{} of {} round trips of {} took over {time} ms",
            all.stalls,
            small.samples,
            show_size(small.bytes)
        );
        find(
            "roce-packet-loss",
            "Many messages wait as if a packet had been lost, unless a host is very busy.",
            evidence,
        );
    } else if let Some(tail) = small.p99_us {
        let mut note = format!(
            "A small message takes {:.2} us, and 99 in 100 take at most {tail:.2} us.",
            small.median_us
        );
        if small.max_us > 10.0 * tail {
            note += &format!(
                " The slowest of {}, at {:.0} us, is a rare pause, most likely of a host, and no fault.",
                small.samples, small.max_us
            );
        }
        notes.push(note);
    }
    let best = all.rows.iter().map(|row| row.gigabits).fold(0.0, f64::max);
    let Some(link) = all.link_gigabits else {
        notes.push(format!("Bandwidth peaks at {best:.2} Gb/s. The path is not hardware of a known rate, so there is none to hold that against."));
        return Report { findings, notes };
    };
    let figures =
        format!("Bandwidth peaks at {best:.2} Gb/s, {:.0}% of the link's {link} Gb/s", 100.0 * best / link);
    match best / link {
        FULL_SHARE.. => notes.push(format!("{figures}: the link runs at its full rate.")),
        _ if !all.is_rdma() => notes.push(format!(
            "{figures}. One TCP stream is often held back by a CPU, so this does not accuse the link."
        )),
        POOR_SHARE.. => notes
            .push(format!("{figures}: somewhat low. PCIe, a small MTU or other traffic may take the rest.")),
        _ => find(
            "link-degraded",
            "The path is far slower than its links: a slow hop, a narrow PCIe slot or other traffic.",
            figures,
        ),
    }
    Report { findings, notes }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A million round trips of 2 us on a link of 200 Gb/s, of which `slow` take 100 ms.
    fn measurement(gigabits: f64, slow: usize) -> Measurement {
        let mut trips = vec![Duration::from_micros(2); MOST_SAMPLES];
        trips[..slow].fill(Duration::from_millis(100));
        let rows = vec![Row::new(8, trips, gigabits)];
        Measurement {
            rows,
            carrier: "rdma".into(),
            link_gigabits: Some(200.0),
            stalls: slow,
            ..Measurement::default()
        }
    }

    fn ids(all: &Measurement) -> Vec<&'static str> {
        judge(all, "").findings.iter().map(|finding| finding.id).collect()
    }

    #[test]
    fn one_outlier_in_a_million_is_no_fault_but_one_in_fifty_is() {
        let report = judge(&measurement(195.0, 1), "");
        assert!(report.findings.is_empty() && report.notes[0].contains("no fault"), "{report:?}");
        assert!(
            report.notes[1].contains("98% of the link's 200 Gb/s: the link runs at its full rate"),
            "{report:?}"
        );
        assert_eq!(ids(&measurement(195.0, 20_000)), ["roce-packet-loss"]);
    }

    #[test]
    fn half_the_rate_accuses_an_rdma_link_and_tcp_between_rdma_hosts_is_a_finding_of_its_own() {
        assert_eq!(ids(&measurement(97.0, 0)), ["link-degraded"]);
        let tcp = Measurement { carrier: "tcp".into(), ..measurement(30.0, 0) };
        assert_eq!(ids(&tcp), [""; 0]);
        assert_eq!(ids(&Measurement { could_be_rdma: true, ..tcp }), ["tcp-fallback"]);
    }

    #[test]
    fn percentiles_are_one_way_and_are_withheld_for_too_few_samples() {
        let row = Row::new(8, (1..=200).rev().map(|trip| Duration::from_micros(2 * trip)).collect(), 0.0);
        assert_eq!(
            (row.min_us, row.median_us, row.p99_us, row.p999_us, row.max_us),
            (1.0, 101.0, Some(198.0), None, 200.0)
        );
    }

    #[test]
    fn a_title_stays_text_in_the_plot() {
        let plot = plot::draw("<script>&", &measurement(1.0, 0).rows, Some(200.0)).to_string();
        assert!(
            plot.contains("&lt;script&gt;&amp;") && !plot.contains("<script") && !plot.contains("NaN"),
            "{plot}"
        );
    }
}
