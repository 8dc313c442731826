//! The suite's lists: a line is a folder to descend into, or `program ranks key=value...`.

use std::fmt;
use std::fs;
use std::path::Path;

use anyhow::{Context, Result};

/// What the suite's `configure` would put in its lists. Any other `@name@` comments its line out, as it does
/// for C++, checkpoints, timings, and tests that need more than 2 GB a rank.
const CHOICES: [(&str, &str); 15] = [
    ("partdir", "part"),
    ("rmadir", "rma"),
    ("spawndir", "spawn"),
    ("iodir", "io"),
    ("f77dir", "f77"),
    ("f90dir", "f90"),
    ("f08dir", "f08"),
    ("errordir", "errors"),
    ("threadsdir", "threads"),
    ("comm_overlap", ""),
    ("namepub_tests", ""),
    ("F77SPAWNARGTEST", ""),
    ("F03SPAWNARGTEST", ""),
    ("ALLOCMEMF", "allocmemf 1"),
    ("ALLOCMEMFC", "allocmemf90 1"),
];

/// The tests of fault tolerance. MPICH has shut the folder off and marked most of it `xfail`, but here all of it counts.
const FAULTS: &str = "ft";

pub struct Line {
    pub folder: String,
    pub program: String,
    pub ranks: String,
    options: Vec<String>,
}

impl Line {
    pub fn path(&self) -> String {
        format!("{}/{}", self.folder, self.program)
    }

    pub fn values<'a>(&'a self, key: &'a str) -> impl Iterator<Item = &'a str> {
        self.options.iter().filter_map(move |option| option.strip_prefix(key)?.strip_prefix('='))
    }

    pub fn option<'a>(&'a self, key: &'a str) -> Option<&'a str> {
        self.values(key).next()
    }

    pub fn is_excused(&self) -> bool {
        self.option("xfail").is_some() && self.folder != FAULTS
    }

    pub fn is_heavy(&self) -> bool {
        self.option("mem").or(self.option("timeLimit")).is_some()
    }
}

impl fmt::Display for Line {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{} {} {}", self.path(), self.ranks, self.options.join(" "))
    }
}

pub fn read(suite: &Path) -> Result<Vec<Line>> {
    let (mut lines, mut folders) = (Vec::new(), vec![String::new(), FAULTS.into()]);
    while let Some(folder) = folders.pop() {
        let list = suite.join(&folder).join("testlist");
        let text = fs::read_to_string(list.with_extension("in")).or_else(|_| fs::read_to_string(&list));
        let text = text.with_context(|| format!("cannot read {list:?}; conformance/fetch gets the suite"))?;
        let text = CHOICES.iter().fold(text, |text, (name, value)| text.replace(&format!("@{name}@"), value));
        for line in text.lines().filter_map(|line| line.split(['#', '@']).next()) {
            let mut words = line.split_whitespace().map(String::from);
            let Some(name) = words.next() else { continue };
            let below = Path::new(&folder).join(&name);
            if suite.join(&below).is_dir() {
                folders.push(below.display().to_string());
            } else {
                let ranks = words.next().unwrap_or("2".into());
                lines.push(Line { folder: folder.clone(), program: name, ranks, options: words.collect() });
            }
        }
    }
    Ok(lines)
}
