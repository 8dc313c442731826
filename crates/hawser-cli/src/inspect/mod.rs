//! `hawser inspect`: what the ranks of a running job are doing. It asks one of them on this host, which asks the rest.

mod shares;
mod slurm;

use std::collections::BTreeMap;
use std::fs;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use hawser_boot::status::{self, Question, SOCKET_PREFIX, Scope, Status, name_ranks};
use hawser_diagnose::printable;
use hawser_sys::process::lineage;
use serde_json::json;

const PATIENCE: Duration = Duration::from_secs(1);
/// How long a survey of the whole job may take, allowing for nodes that do not answer.
const SURVEY_PATIENCE: Duration = Duration::from_secs(30);

/// The ranks sample themselves between two surveys, this far apart.
const SAMPLE_TIME: Duration = Duration::from_secs(1);
const NO_JOB: &str = "no job of yours";

/// A job of this user's with a rank on this host.
struct LocalJob {
    id: u64,
    /// The status of one of its ranks on this host.
    rank: Status,
}

impl LocalJob {
    fn name(&self) -> String {
        format!("{:08x}", self.id >> 32)
    }

    fn program(&self) -> String {
        lineage(self.rank.pid).next().map_or("?".into(), |process| process.name)
    }

    /// Besides its name, users know a job by the batch system's number, its program, or a process such as `mpirun`.
    fn answers_to(&self, word: &str) -> bool {
        let environment = fs::read(format!("/proc/{}/environ", self.rank.pid)).unwrap_or_default();
        let numbers = status::BATCH_JOB_VARIABLES.map(|name| format!("{name}={word}"));
        [self.name(), self.program()].iter().any(|name| name.eq_ignore_ascii_case(word))
            || lineage(self.rank.pid).any(|process| process.id.to_string() == word)
            || environment
                .split(|byte| *byte == 0)
                .any(|variable| numbers.iter().any(|number| number.as_bytes() == variable))
    }
}

/// The user's jobs on this host, and the number of jobs that did not answer.
fn jobs_here() -> Result<(Vec<LocalJob>, usize)> {
    let sockets = fs::read("/proc/net/unix").context("cannot list this host's sockets")?;
    let mut ranks = BTreeMap::<u64, Vec<u32>>::new();
    for line in String::from_utf8_lossy(&sockets).lines() {
        if let Some((job, rank)) = line.split_once(SOCKET_PREFIX).and_then(|(_, name)| name.split_once('-'))
            && let (Ok(job), Ok(rank)) = (u64::from_str_radix(job, 16), rank.parse())
        {
            ranks.entry(job).or_default().push(rank);
        }
    }
    let identify = |(&id, ranks): (&u64, &Vec<u32>)| {
        let question = Question::Status { scope: Scope::Rank, is_thorough: false };
        let mut answers = ranks
            .iter()
            .take(4)
            .map(|&rank| status::ask::<Vec<Status>>(status::call(id, rank, PATIENCE)?, question));
        Some(LocalJob { id, rank: answers.find_map(|answer| answer.ok()?.pop())? })
    };
    let jobs = Vec::from_iter(ranks.iter().filter_map(identify));
    let silent = ranks.len() - jobs.len();
    Ok((jobs, silent))
}

pub fn main(arguments: &[String]) -> Result<ExitCode> {
    let options = ["--json", "--local"];
    let [as_json, is_local] = options.map(|option| arguments.iter().any(|word| word == option));
    let wanted = match Vec::from_iter(arguments.iter().filter(|word| !options.contains(&word.as_str())))[..] {
        [] => None,
        [word] if !word.starts_with('-') => Some(word.as_str()),
        _ => bail!("use hawser inspect [--json] [--local] [JOB]"),
    };
    let (jobs, silent) = jobs_called(wanted)?;
    if let Some(word) = wanted.filter(|_| jobs.is_empty() && !is_local)
        && let Some(answer) = slurm::inspect(word, as_json)?
    {
        return crate::show(answer);
    }
    let job = only(jobs, silent, wanted)?;
    let mut first = survey(&job)?;
    // These are of an earlier command's making.
    first.iter_mut().for_each(|status| status.sample = None);
    std::thread::sleep(SAMPLE_TIME);
    // The job may have ended meanwhile.
    let statuses = survey(&job).unwrap_or(first);
    crate::show(if as_json { in_json(&job, &statuses) } else { in_words(&job, &statuses) })
}

/// For `mpirun`, about the job that `word` names. It does not wait for a sample.
pub fn describe(word: &str) -> Result<String> {
    let (jobs, silent) = jobs_called(Some(word))?;
    let job = only(jobs, silent, Some(word))?;
    survey(&job).map(|statuses| in_words(&job, &statuses))
}

fn jobs_called(wanted: Option<&str>) -> Result<(Vec<LocalJob>, usize)> {
    let (mut jobs, silent) = jobs_here()?;
    jobs.retain(|job| wanted.is_none_or(|word| job.answers_to(word)));
    Ok((jobs, silent))
}

fn only(mut jobs: Vec<LocalJob>, silent: usize, wanted: Option<&str>) -> Result<LocalJob> {
    match &jobs[..] {
        [_] => Ok(jobs.remove(0)),
        [] => bail!(
            "{NO_JOB}{} has a rank on this host; run this on one of the job's hosts{}",
            wanted.map(|word| format!(" called {word:?}")).unwrap_or_default(),
            if silent > 0 { format!(". {silent} here are stopped or another user's") } else { String::new() }
        ),
        _ => {
            let line = |job: &LocalJob| {
                format!("\n        {}: {} ranks of {}", job.name(), job.rank.ranks, printable(&job.program()))
            };
            bail!("name one of your jobs on this host:{}", jobs.iter().map(line).collect::<String>())
        }
    }
}

fn survey(job: &LocalJob) -> Result<Vec<Status>> {
    let question = Question::Status { scope: Scope::Job, is_thorough: true };
    let answers: Vec<Status> = status::call(job.id, job.rank.rank, SURVEY_PATIENCE)
        .and_then(|line| status::ask(line, question))
        .context("the job has not answered")?;
    let mut statuses = Vec::from_iter((0..job.rank.ranks).map(|rank| Status { rank, ..Status::default() }));
    for answer in answers {
        let place = statuses.get_mut(answer.rank as usize).context("the job's answer makes no sense")?;
        *place = answer;
    }
    Ok(statuses)
}

fn in_words(job: &LocalJob, statuses: &[Status]) -> String {
    let mut users = BTreeMap::<&str, Vec<u32>>::new();
    for status in statuses {
        status.paths.iter().for_each(|path| users.entry(path).or_default().push(status.rank));
    }
    let mut lines = vec![format!(
        "Job {}: {} of {}",
        job.name(),
        name_ranks(&Vec::from_iter(0..job.rank.ranks)),
        job.program()
    )];
    lines.extend(status::describe(statuses));
    lines.extend(shares::describe(statuses));
    lines.extend(users.iter().map(|(path, ranks)| format!("path {path}: used by {}", name_ranks(ranks))));
    lines.extend(statuses[0].events.iter().map(|event| format!("event {event}")));
    lines.iter().map(|line| format!("{}\n", printable(line))).collect()
}

fn in_json(job: &LocalJob, statuses: &[Status]) -> String {
    let clean = |texts: &[String]| Vec::from_iter(texts.iter().map(|text| printable(text).to_string()));
    let rounded = |share: f32| (f64::from(share.min(1.0)) * 1000.0).round() / 1000.0;
    let awaited = |&(rank, share): &(u32, f32)| json!({"rank": rank, "share": rounded(share)});
    let rank = |one: &Status| {
        json!({
            "rank": one.rank, "host": printable(&one.host), "pid": one.pid, "activity": one.activity, "call": one.call,
            "seconds": one.seconds, "waits": one.waits, "notes": one.notes, "paths": clean(&one.paths),
            "in_mpi": one.sample.as_ref().map(|sample| rounded(sample.in_mpi)),
            "awaited": Vec::from_iter(one.sample.iter().flat_map(|sample| &sample.awaited).map(awaited)),
        })
    };
    let ranks = Vec::from_iter(statuses.iter().map(rank));
    format!(
        "{:#}\n",
        json!({
            "job": job.name(), "program": printable(&job.program()), "ranks": ranks,
            "events": clean(&statuses[0].events), "waited_for": shares::waited_for(statuses),
        })
    )
}
