//! `hawser report`: its command line, its files, and the names of call sites. `hawser_diagnose` judges the profile.

use std::collections::HashMap;
use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{BufWriter, Write};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result, anyhow, bail, ensure};
use hawser_diagnose::printable;
use hawser_diagnose::profile::{Analysis, Job};
use hawser_records::profile::Object;
use lexopt::prelude::*;

use crate::symbols::Symbols;

const HELP: &str = "\
Usage: hawser report [--json] [--html FILE] [--trace FILE] DIR

Says why a job was slow, from the profile that mpirun --profile DIR or HAWSER_PROFILE=DIR has made.

  --json         Print JSON
  --html FILE    Also write a page that needs no network
  --trace FILE   Also write the calls that --profile-trace has kept, for Perfetto

The exit status is 0 with no findings, 1 with findings, and 2 if the command itself failed.
";

pub fn main(arguments: &[OsString]) -> Result<ExitCode> {
    let (mut is_json, [mut folder, mut page, mut trace]) = (false, [const { None::<PathBuf> }; 3]);
    let mut words = lexopt::Parser::from_args(arguments);
    while let Some(word) = words.next()? {
        match word {
            Long("json") => is_json = true,
            Long("html") => page = Some(words.value()?.into()),
            Long("trace") => trace = Some(words.value()?.into()),
            Long("help") | Short('h') => return crate::show(HELP),
            Value(path) if folder.is_none() => folder = Some(path.into()),
            other => bail!("{}; see hawser report --help", other.unexpected()),
        }
    }
    let folder = folder.context("report needs the folder of a profile; see hawser report --help")?;
    let job = Job::read(&folder, trace.is_some()).map_err(|cause| anyhow!(cause))?;
    let mut files = HashMap::new();
    let mut namer = |object: &Object, address| {
        files.entry(object.clone()).or_insert_with(|| symbols_of(object)).as_ref()?.name(address)
    };
    let analysis = Analysis::of(job, &mut namer);
    if let Some(file) = trace {
        ensure!(analysis.has_trace(), "the profile has no trace; run the job with --profile-trace CALLS");
        let written = File::create(&file).map(BufWriter::new).and_then(|mut out| {
            analysis.write_trace(&mut out, &mut namer)?;
            out.flush()
        });
        written.with_context(|| format!("cannot write {}", file.display()))?;
    }
    if let Some(file) = page {
        fs::write(&file, analysis.page()).with_context(|| format!("cannot write {}", file.display()))?;
    }
    let mut text = Vec::new();
    if is_json { analysis.write_json(&mut text) } else { analysis.write_text(&mut text) }?;
    crate::show(text)?;
    Ok(analysis.report().status().into())
}

/// A file that has been rebuilt would give wrong lines.
fn symbols_of(object: &Object) -> Option<Symbols> {
    if fs::metadata(&object.path)
        .is_ok_and(|file| (file.size(), file.mtime()) == (object.bytes, object.modified))
    {
        return Symbols::of(&object.path);
    }
    eprintln!(
        "hawser: {} is gone or has changed since the run, so its call sites are addresses",
        printable(&object.path)
    );
    None
}
