//! The words of a shell script that may name the program which it starts.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

pub type Variables = BTreeMap<OsString, OsString>;

/// A wrapper such as `env` or `valgrind` has its program among this many words.
pub const WORDS_SEARCHED: usize = 32;
const BYTES_READ: u64 = 32 << 10;
/// Each costs a search of the path.
const MOST_WORDS: usize = 128;

/// The files that `word` may start, if it names a script or is one, as after `sh -c`.
pub fn started_by(
    word: &OsString,
    find: impl Fn(&OsString) -> PathBuf,
    variables: &Variables,
) -> Vec<PathBuf> {
    let script = find(word);
    // As in `$(dirname $0)/app`.
    let beside = |word: &OsString| Some(script.with_file_name(Path::new(word).file_name()?));
    let locate = |word| Some(find(word)).filter(|file| file.exists()).or_else(|| beside(word));
    BTreeSet::from_iter(&words_of(word, &script, variables)).into_iter().filter_map(locate).collect()
}

/// The words of the script that `word` is, or that it names as `file`.
pub fn words_of(word: &OsStr, file: &Path, variables: &Variables) -> Vec<OsString> {
    match word.to_str().filter(|text| text.contains(char::is_whitespace) && !file.exists()) {
        Some(text) => words_in(text, variables),
        None => words_in_file(file, variables),
    }
}

/// None, unless `file` is a shell script.
fn words_in_file(file: &Path, variables: &Variables) -> Vec<OsString> {
    let mut bytes = Vec::new();
    // Opening a named pipe would wait for a writer.
    if file.is_file() {
        _ = File::open(file).and_then(|file| file.take(BYTES_READ).read_to_end(&mut bytes));
    }
    let text = String::from_utf8_lossy(&bytes);
    let names_shell = text.lines().next().is_some_and(|line| line.starts_with("#!") && line.contains("sh"));
    if names_shell || file.extension().is_some_and(|ending| ending == "sh") {
        words_in(&text, variables)
    } else {
        Vec::new()
    }
}

/// From the end, where a wrapper has its program. A path may begin with one of our `variables`.
fn words_in(text: &str, variables: &Variables) -> Vec<OsString> {
    let lines = text.lines().rev().filter(|line| !line.trim_start().starts_with('#'));
    let words = lines.flat_map(|line| line.split([' ', '\t', ';', '&', '|', '(', ')', '`', '=', '<', '>']));
    let spell_out = |word: &str| {
        let word = word.replace(['"', '\'', '{', '}'], "");
        let (first, rest) = word.split_at(word.find('/').unwrap_or(word.len()));
        let name = if first == "~" { Some("HOME") } else { first.strip_prefix('$') };
        let mut spelled =
            name.and_then(|name| variables.get(OsStr::new(name))).map_or(first.into(), Clone::clone);
        spelled.push(rest);
        spelled
    };
    words.filter(|word| !word.is_empty() && !word.starts_with('-')).take(MOST_WORDS).map(spell_out).collect()
}
