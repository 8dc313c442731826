//! The log reader, on the cases under `tests/cases/`. In `NAME.expect`, `must ID` has to be reported and
//! `not ID` must not be; at most two other ids may be, and none if there is no `must`. The labels are
//! model-labelled. The `source` line says whether the log was rebuilt from a public report, provoked from
//! a real library, or written from the formats of its messages.

mod conclusions;
mod forms;
mod streaming;

use std::collections::BTreeSet;
use std::fs;
use std::path::PathBuf;

use hawser_diagnose::{LogReader, Report, kinds};

fn folder() -> PathBuf {
    PathBuf::from(env!("CARGO_MANIFEST_DIR")).join("tests/cases")
}

fn log(name: &str) -> String {
    fs::read_to_string(folder().join(name).with_extension("log")).unwrap()
}

fn names() -> BTreeSet<String> {
    let paths = fs::read_dir(folder()).unwrap().map(|entry| entry.unwrap().path());
    paths.map(|path| path.file_stem().unwrap().to_str().unwrap().to_owned()).collect()
}

fn expected(name: &str, keyword: &str) -> Vec<String> {
    let text = fs::read_to_string(folder().join(name).with_extension("expect")).unwrap();
    text.lines().filter_map(|line| line.strip_prefix(keyword)).map(str::to_owned).collect()
}

fn explain(log: impl AsRef<[u8]>) -> Report {
    let mut reader = LogReader::default();
    reader.read("log", log.as_ref()).unwrap();
    reader.finish()
}

fn ids(report: &Report) -> BTreeSet<&'static str> {
    report.findings.iter().map(|finding| finding.id).collect()
}

#[test]
fn every_case_gives_its_findings() {
    let mut wrong = Vec::new();
    for name in names() {
        let found = ids(&explain(log(&name)));
        let (must, not) = (expected(&name, "must "), expected(&name, "not "));
        let is_right = must.iter().all(|id| found.contains(id.as_str()))
            && not.iter().all(|id| kinds().any(|kind| kind == id) && !found.contains(id.as_str()))
            && found.len() <= if must.is_empty() { 0 } else { must.len() + 2 };
        wrong.extend((!is_right).then_some((name, found)));
    }
    assert!(wrong.is_empty(), "{wrong:?}");
}

#[test]
fn each_of_the_88_kinds_has_a_case() {
    let covered: BTreeSet<String> = names().iter().flat_map(|name| expected(name, "must ")).collect();
    assert_eq!(covered, kinds().map(str::to_owned).collect());
    assert_eq!(covered.len(), 88);
}

#[test]
fn evidence_quotes_the_line_that_it_numbers() {
    for name in names() {
        let log = log(&name);
        for finding in explain(&log).findings {
            let (place, quote) = finding.evidence[0].split_once(": ").unwrap();
            let number: usize = place.strip_prefix("line ").unwrap().parse().unwrap();
            assert!(quote.starts_with(log.lines().nth(number - 1).unwrap().trim()), "{name}: {quote}");
        }
    }
}

#[test]
fn several_inputs_are_one_story_and_evidence_names_each() {
    let log = log("gid-tables-differ").replace("node01: ", "");
    let (first, second) = log.split_once("node02: ").unwrap();
    let mut reader = LogReader::default();
    reader.read("a.txt", first.as_bytes()).unwrap();
    reader.read("b.txt", second.replace("node02: ", "").as_bytes()).unwrap();
    let evidence = &reader.finish().findings[0].evidence;
    assert!(
        evidence[0].starts_with("a.txt:2: GID[") && evidence[1].starts_with("b.txt:2: GID["),
        "{evidence:?}"
    );
}
