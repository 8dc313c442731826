//! Tags and time stamps on the ranks' lines, and the files that keep each rank's output.

use std::collections::{HashMap, HashSet};
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Result, bail};

use super::keyword::complete;
use crate::control::{OutputSource, OutputStream};

#[derive(Clone, Debug, PartialEq)]
pub enum Tag {
    OpenMpi,
    /// Hydra's, for [`OutputFormatter::fill`].
    Pattern(String),
}

#[derive(Clone, Debug, PartialEq)]
enum Files {
    InFolder(PathBuf),
    WithStem(String),
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct OutputFormat {
    pub tag: Option<Tag>,
    pub has_time: bool,
    pub merges: bool,
    /// The files have the output of an earlier start of this job.
    pub appends: bool,
    /// For each stream, hydra's pattern for the files that take it in place of our own.
    pub redirections: [Option<String>; 2],
    /// The only rank whose output is printed.
    pub only_from: Option<u32>,
    files: Option<Files>,
    only_files: bool,
}

impl OutputFormat {
    /// Takes one word of Open MPI 5's `--output`.
    pub fn set(&mut self, word: &str) -> Result<()> {
        let mut word = word;
        while let Some((rest, last)) = word.rsplit_once(':')
            && ["nocopy", "copy", "raw"].contains(&last.to_lowercase().as_str())
        {
            self.only_files |= last.eq_ignore_ascii_case("nocopy");
            word = rest;
        }
        let (name, value) = word.split_once('=').unwrap_or((word, ""));
        let known = [
            "tag",
            "tag-detailed",
            "tag-fullname",
            "rank",
            "timestamp",
            "merge-stderr-to-stdout",
            "directory",
            "filename",
        ];
        match complete(name, &known).unwrap_or_default() {
            "tag" | "tag-detailed" | "tag-fullname" => self.tag = Some(Tag::OpenMpi),
            "rank" => self.tag = Some(Tag::Pattern("[%r] ".into())),
            "timestamp" => self.has_time = true,
            "merge-stderr-to-stdout" => self.merges = true,
            "directory" if !value.is_empty() => self.files = Some(Files::InFolder(value.into())),
            "filename" if !value.is_empty() => self.files = Some(Files::WithStem(value.into())),
            _ => bail!("{word:?} is not tag, timestamp, merge, dir=DIR or file=NAME"),
        }
        Ok(())
    }
}

/// Applies a [`OutputFormat`] to one job's output.
#[derive(Default)]
pub struct OutputFormatter {
    output_format: OutputFormat,
    /// For each rank, a position in `names`.
    hosts: Vec<usize>,
    names: Vec<String>,
    began: Option<Instant>,
    /// For each stream of ours and each file that takes its place, whose line is unfinished there.
    unfinished: HashMap<(OutputStream, Option<PathBuf>), OutputSource>,
    begun: HashSet<PathBuf>,
}

impl OutputFormatter {
    /// Makes the first files now, so that a bad path costs no run.
    pub fn new(
        output_format: OutputFormat,
        hosts: Vec<usize>,
        names: Vec<String>,
    ) -> io::Result<OutputFormatter> {
        let mut formatter = OutputFormatter {
            output_format,
            hosts,
            names,
            began: Some(Instant::now()),
            ..OutputFormatter::default()
        };
        let first = |stream| OutputSource { rank: 0, stream };
        formatter.store(first(OutputStream::Stdout), b"")?;
        for file in [OutputStream::Stdout, OutputStream::Stderr]
            .map(|stream| formatter.redirection(first(stream)))
            .iter()
            .flatten()
        {
            formatter.append(file, b"")?;
        }
        Ok(formatter)
    }

    /// Puts the rank for `%r`, its host's name for `%h` and number for `%p`, 0 for `%g`, and the job's age for `%t`.
    fn fill(&self, pattern: &str, rank: u32, age: Duration) -> String {
        let (host, mut characters, mut text) = (self.hosts[rank as usize], pattern.chars(), String::new());
        while let Some(character) = characters.next() {
            text += &match (character == '%').then(|| characters.next()).flatten() {
                Some('r') => rank.to_string(),
                Some('h') => self.names[host].clone(),
                Some('p') => host.to_string(),
                Some('g') => "0".into(),
                Some('t') => format!("{:.6}", age.as_secs_f64()),
                Some('%') | None => character.into(),
                Some(other) => format!("%{other}"),
            };
        }
        text
    }

    fn prefix(&self, OutputSource { rank, stream }: OutputSource) -> String {
        let time = if self.output_format.has_time {
            chrono::Local::now().format("%c").to_string()
        } else {
            String::new()
        };
        let age = self.began.map(|began| began.elapsed()).unwrap_or_default();
        match &self.output_format.tag {
            Some(Tag::OpenMpi) => format!("{time}[1,{rank}]<{}>:", stream.name()),
            Some(Tag::Pattern(pattern)) => time + &self.fill(pattern, rank, age),
            None => format!("{time}<{}>:", stream.name()),
        }
    }

    fn redirection(&self, source: OutputSource) -> Option<PathBuf> {
        let pattern = self.output_format.redirections[source.stream as usize].as_ref()?;
        Some(self.fill(pattern, source.rank, Duration::ZERO).into())
    }

    /// What to print for these bytes, unless they go to a file.
    pub fn decorate(&mut self, source: OutputSource, bytes: Vec<u8>) -> io::Result<Vec<u8>> {
        if self.output_format.only_files
            || self.output_format.only_from.is_some_and(|rank| rank != source.rank)
        {
            return Ok(Vec::new());
        }
        let file = self.redirection(source);
        let is_plain = self.output_format.tag.is_none() && !self.output_format.has_time;
        let text = if is_plain { bytes } else { self.tag(source, file.clone(), &bytes) };
        match file {
            Some(file) => self.append(&file, &text).and(Ok(Vec::new())),
            None => Ok(text),
        }
    }

    fn tag(&mut self, source: OutputSource, file: Option<PathBuf>, bytes: &[u8]) -> Vec<u8> {
        let (prefix, place) = (self.prefix(source), (source.stream, file));
        let mut unfinished = self.unfinished.remove(&place);
        // A line has one owner, so another's that is unfinished is broken off.
        let mut text = Vec::from_iter(unfinished.take_if(|owner| *owner != source).map(|_| b'\n'));
        for line in bytes.split_inclusive(|byte| *byte == b'\n') {
            text.extend(if unfinished.is_none() { prefix.as_bytes() } else { b"" });
            text.extend(line);
            unfinished = (!line.ends_with(b"\n")).then_some(source);
        }
        self.unfinished.extend(unfinished.map(|owner| (place, owner)));
        text
    }

    /// Keeps a copy, if Open MPI's options ask for one.
    pub fn store(&mut self, source: OutputSource, bytes: &[u8]) -> io::Result<()> {
        let Some(files) = &self.output_format.files else { return Ok(()) };
        let digits = self.hosts.len().to_string().len();
        let (rank, stream) = (format!("{:0digits$}", source.rank), source.stream.name());
        let path = match files {
            Files::InFolder(folder) => folder.join(format!("1/rank.{rank}/{stream}")),
            Files::WithStem(stem) => format!("{stem}.{rank}.{}", &stream[3..]).into(),
        };
        self.append(&path, bytes)
    }

    /// No file stays open, since a job may have more ranks than we have descriptors.
    fn append(&mut self, path: &Path, bytes: &[u8]) -> io::Result<()> {
        let opened = match self.begun.contains(path) {
            true => File::options().append(true).open(path),
            false => path.parent().map_or(Ok(()), fs::create_dir_all).and_then(|()| {
                let appends = self.output_format.appends;
                File::options().create(true).write(true).append(appends).truncate(!appends).open(path)
            }),
        };
        let written =
            opened.inspect(|_| _ = self.begun.insert(path.into())).and_then(|mut file| file.write_all(bytes));
        written.map_err(|error| io::Error::other(format!("cannot write {path:?}: {error}")))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_line_has_its_owners_tag_however_the_pieces_fall() {
        let mut formatter = OutputFormatter::new(
            OutputFormat { tag: Some(Tag::OpenMpi), ..OutputFormat::default() },
            vec![0; 2],
            vec!["a".into()],
        )
        .unwrap();
        let pieces = [(0, "a\nb"), (0, "c"), (1, "x\n\n"), (0, "d\n")];
        let text = pieces.map(|(rank, text)| {
            formatter.decorate(OutputSource { rank, stream: OutputStream::Stdout }, text.into()).unwrap()
        });
        let expected =
            "[1,0]<stdout>:a\n[1,0]<stdout>:bc\n[1,1]<stdout>:x\n[1,1]<stdout>:\n[1,0]<stdout>:d\n";
        assert_eq!(String::from_utf8(text.concat()).unwrap(), expected);
    }
}
