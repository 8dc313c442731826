//! The values of those of Open MPI's options that take more than a number or a name.

use std::ffi::OsStr;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use hawser_boot::InitialErrhandler;

use super::open_mpi::{NO_DEBUGGER, NO_LOG, NO_RECOVERY};
use crate::control::{Edit, Readers};
use crate::mpirun::keyword::complete;
use crate::mpirun::options::{Reader, Values};
use crate::mpirun::placement::MAX_RANKS;

const INITIAL_HANDLER: &str = "HAWSER_INITIAL_ERRHANDLER";

pub fn readers(text: &str) -> Result<Readers> {
    Ok(match (text.trim().to_lowercase().as_str(), text.trim().parse()) {
        ("all", _) => Readers::All,
        ("none", _) => Readers::None,
        (_, Ok(rank)) => Readers::One(rank),
        _ => bail!("it takes a rank, all or none, not {text:?}"),
    })
}

/// With no value, it is on.
pub fn switch(text: &str) -> Result<bool> {
    match (complete(text, &["true", "yes", "on", "false", "no", "off"]), text.trim().parse::<i64>()) {
        (Some(word), _) => Ok(["true", "yes", "on"].contains(&word)),
        (_, Ok(number)) => Ok(number != 0),
        _ if text.is_empty() => Ok(true),
        _ => bail!("it takes true or false, not {text:?}"),
    }
}

pub fn restarts(reader: &mut Reader, text: &str) -> Result<()> {
    let count = text.trim().parse().ok();
    reader.options.restarts = count.with_context(|| format!("a whole number is needed, not {text:?}"))?;
    reader.set(hawser_boot::wire::RESTART_VARIABLE, "0");
    Ok(())
}

pub fn fault_tolerance(reader: &mut Reader, how: &str) -> Result<()> {
    let is_named = ["ulfm", "mpi"].contains(&how.to_lowercase().as_str());
    let is_on = is_named || switch(how).ok().with_context(|| format!("it takes ulfm or no, not {how:?}"))?;
    reader.set("HAWSER_FAULT_TOLERANCE", if is_on { "1" } else { "0" });
    Ok(())
}

/// The standard's name for it.
fn error_handler(text: &str) -> Result<&'static str> {
    InitialErrhandler::named(text.trim()).map(InitialErrhandler::name).with_context(|| {
        format!("it takes mpi_errors_are_fatal, mpi_errors_abort or mpi_errors_return, not {text:?}")
    })
}

pub fn initial_handler(reader: &mut Reader, values: &Values) -> Result<()> {
    reader.export(OsStr::new(&format!("{INITIAL_HANDLER}={}", error_handler(&values.text(0))?)))
}

/// The standard's list of `N`, `FIRST:LAST` and `FIRST:LAST:STRIDE`.
pub fn soft(text: &str) -> Result<Vec<u32>> {
    let range = |item: &str| {
        let numbers = item.split(':').map(|number| number.trim().parse::<i32>().ok().map(i64::from));
        let (first, last, stride) = match numbers.collect::<Option<Vec<_>>>()?[..] {
            [only] => (only, only, 1),
            [first, last] => (first, last, 1),
            [first, last, stride] if stride != 0 => (first, last, stride),
            _ => return None,
        };
        Some((0..=(last - first) / stride).map(move |step| first + step * stride))
    };
    let ranges = text.split(',').map(range).collect::<Option<Vec<_>>>();
    let counts = ranges.into_iter().flatten().flatten().take(2 * MAX_RANKS as usize);
    let counts = Vec::from_iter(
        counts.filter(|count| (1..=MAX_RANKS.into()).contains(count)).map(|count| count as u32),
    );
    Some(counts)
        .filter(|counts| !counts.is_empty())
        .with_context(|| format!("it takes counts like 2:10:2,7, not {text:?}"))
}

/// `NAME[:]` and a value, with the separator in the brackets.
pub fn extension(values: &Values, at_front: bool) -> Result<Edit> {
    let word = values.text(0);
    let parts = word.strip_suffix(']').and_then(|rest| rest.split_once('['));
    let (name, separator) = parts
        .filter(|(name, _)| !name.is_empty() && !name.contains('='))
        .with_context(|| format!("it needs a name and a separator, as in PATH[:], not {word:?}"))?;
    Ok(Edit::Extend { name: name.into(), separator: separator.into(), value: values.0[1].into(), at_front })
}

pub fn output(reader: &mut Reader, list: &str) -> Result<()> {
    for word in list.split(',') {
        match complete(word, &["xml", "raw", "copy"]) {
            Some("xml") => reader.ignore_word(word, "output stays plain text"),
            // An unfinished line shows at once anyway.
            Some(_) if word.len() > 2 => {}
            _ => reader.options.output_format.set(word)?,
        }
    }
    Ok(())
}

pub fn display(reader: &mut Reader, list: &str) -> Result<()> {
    for word in list.split(',') {
        let name = word.split(['=', ':']).next().unwrap_or_default();
        if let Some((_, qualifier)) = word.split_once(':') {
            reader.ignore_word(qualifier, "output stays plain text");
        }
        match complete(name, &["allocation", "bindings", "map", "map-devel", "topo", "cpus"]) {
            Some("allocation") => reader.options.shows_hosts = true,
            Some("topo" | "cpus") => reader.ignore_word(word, "lstopo shows a host's topology"),
            Some(_) => reader.options.shows_map = true,
            None => bail!("it takes allocation, bindings, map, topo or cpus, not {word:?}"),
        }
    }
    Ok(())
}

/// `[[[DAYS:]HOURS:]MINUTES:]SECONDS`
fn duration(text: &str) -> Result<Option<Duration>> {
    let mut units = [1, 60, 3600, 86_400].into_iter();
    let seconds = |part: &str| Some(u64::from(part.trim().parse::<u32>().ok()?) * units.next()?);
    let seconds = text.rsplit(':').map(seconds).sum::<Option<u64>>();
    let seconds = seconds.with_context(|| format!("a time like 90 or 1:30:00 is needed, not {text:?}"))?;
    Ok((seconds > 0).then(|| Duration::from_secs(seconds)))
}

const RUNTIME_OPTIONS: [&str; 23] = [
    "error-nonzero-status",
    "abort-nonzero-status",
    "donotlaunch",
    "donotspawn",
    "show-progress",
    "notifyerrors",
    "recoverable",
    "autorestart",
    "continuous",
    "max-restarts",
    "exec-agent",
    "default-exec-agent",
    "output-proctable",
    "stop-on-exec",
    "stop-in-init",
    "stop-in-app",
    "timeout",
    "spawn-timeout",
    "report-state-on-timeout",
    "get-stack-traces",
    "report-child-jobs-separately",
    "aggregate-help-messages",
    "fwd-environment",
];

pub fn runtime_options(reader: &mut Reader, list: &str) -> Result<()> {
    for word in list.split(',') {
        let (name, value) = word.split_once('=').unwrap_or((word, ""));
        let name =
            complete(name, &RUNTIME_OPTIONS).with_context(|| format!("{name:?} is no runtime option"))?;
        let options = &mut reader.options;
        match name {
            "error-nonzero-status" | "abort-nonzero-status" => {
                reader.set("OMPI_MCA_orte_abort_on_non_zero_status", if switch(value)? { "1" } else { "0" })
            }
            "donotlaunch" | "donotspawn" => (options.shows_map, options.is_dry) = (true, true),
            "exec-agent" => {
                let words =
                    shlex::split(value).with_context(|| format!("{value:?} lacks a closing quote"))?;
                options.wrapper = words.into_iter().map(Into::into).collect();
            }
            "default-exec-agent" => options.wrapper.clear(),
            "timeout" => options.timeout = duration(value)?,
            "report-state-on-timeout" | "get-stack-traces" => options.surveys_at_timeout |= switch(value)?,
            "fwd-environment" => options.exports_all = Some(switch(value)?),
            "aggregate-help-messages" if switch(value)? => {}
            "aggregate-help-messages" => reader.ignore_word(word, "each message is printed once"),
            // The rest are off.
            _ if switch(value).is_ok_and(|is_on| !is_on) => {}
            "show-progress" => reader.ignore_word(word, NO_LOG),
            "spawn-timeout" => reader.ignore_word(word, "--timeout covers the start too"),
            "output-proctable" | "stop-on-exec" | "stop-in-init" | "stop-in-app" => {
                reader.ignore_word(word, NO_DEBUGGER)
            }
            _ => reader.ignore_word(word, NO_RECOVERY),
        }
    }
    Ok(())
}
