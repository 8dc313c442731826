//! `hawser events`: its command line and its inputs. `hawser_diagnose` counts them.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{BufReader, stdin};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::SystemTime;

use anyhow::{Context, Result, bail};
use hawser_boot::{EventSink, Settings};
use hawser_diagnose::events::Tally;
use hawser_diagnose::printable;
use lexopt::prelude::*;

const HELP: &str = "\
Usage: hawser events [--json | --prometheus] [--since AGE] [PATH...]

Ranks ports and hosts by their link faults across jobs. A PATH is a folder of event logs, one such log, a file of
syslog's, or - for standard input. Without one it reads the folder that HAWSER_EVENT_LOG names.

  --json         Print JSON
  --prometheus   Print Prometheus's text format
  --since AGE    Leave out what is older, such as 12h or 30d
";

pub fn main(arguments: &[OsString]) -> Result<ExitCode> {
    let (mut tally, mut paths) = (Tally::default(), Vec::new());
    let mut form: fn(&Tally) -> String = Tally::text;
    let mut words = lexopt::Parser::from_args(arguments);
    while let Some(word) = words.next()? {
        match word {
            Long("json") => form = Tally::json,
            Long("prometheus") => form = Tally::prometheus,
            Long("since") => {
                let age = words.value()?.parse_with(humantime::parse_duration).context("--since")?;
                tally.since = SystemTime::now().checked_sub(age);
            }
            Long("help") | Short('h') => return crate::show(HELP),
            Value(path) => paths.push(PathBuf::from(path)),
            other => bail!("{}; see hawser events --help", other.unexpected()),
        }
    }
    if paths.is_empty() {
        let EventSink::Folder(folder) = Settings::from_env()?.event_log else {
            bail!("events needs a folder or a file, since HAWSER_EVENT_LOG names no folder");
        };
        paths.push(folder);
    }
    for path in paths {
        read(&mut tally, &path).with_context(|| format!("cannot read {}", path.display()))?;
    }
    tally.warning().iter().for_each(|warning| eprintln!("hawser: {warning}"));
    crate::show(form(&tally))
}

fn read(tally: &mut Tally, path: &Path) -> std::io::Result<()> {
    if path == "-" {
        return tally.read("standard input", stdin().lock());
    }
    if !path.is_dir() {
        return tally.read(&path.to_string_lossy(), BufReader::new(File::open(path)?));
    }
    // Every user writes here. One file that is unreadable, or is a pipe or a link, must not hide the rest.
    for entry in fs::read_dir(path)? {
        let (is_file, file) = entry.and_then(|entry| Ok((entry.file_type()?.is_file(), entry.path())))?;
        if is_file
            && file.extension().is_some_and(|extension| extension == "jsonl")
            && let Err(error) = read(tally, &file)
        {
            eprintln!("hawser: cannot read {}: {error}", printable(&file.to_string_lossy()));
        }
    }
    Ok(())
}
