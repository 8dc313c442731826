//! Refuses to link code that was built for two ABIs. The linker would not notice, as their names are the same.

use std::cell::LazyCell;
use std::collections::{BTreeSet, VecDeque};
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode, Stdio};

use anyhow::{Context, Result, bail};

use super::provenance;
use super::target::Abi;
use crate::binary::Binary;

/// The exit status that `linker/link_check.c` takes for a refusal.
const IS_MIXED: u8 = 3;
const LONG_LIBRARY: &[u8] = b"--library=";

/// What a command line gives the linker.
#[derive(Default)]
struct Inputs {
    files: Vec<PathBuf>,
    /// The names after `-l`, each with whether `-Bstatic` applies to it.
    libraries: Vec<(OsString, bool)>,
    folders: Vec<PathBuf>,
}

impl Inputs {
    fn new(arguments: &[OsString]) -> Inputs {
        let (mut inputs, mut is_static) = (Inputs::default(), false);
        let words = Vec::from_iter(arguments.iter().flat_map(|word| expanded(word.as_bytes())));
        let mut words = words.iter().map(Vec::as_slice);
        while let Some(word) = words.next() {
            let mut value = |attached: &[u8]| {
                OsStr::from_bytes(if attached.is_empty() {
                    words.next().unwrap_or_default()
                } else {
                    attached
                })
                .to_owned()
            };
            match word {
                b"-o" | b"-soname" | b"-h" | b"-MT" | b"-MQ" | b"-MF" | b"-plugin" => _ = words.next(),
                b"-Bstatic" | b"-Bdynamic" => is_static = word == b"-Bstatic",
                // GNU ld rewrites its own `-l` to this.
                _ if word.starts_with(LONG_LIBRARY) => {
                    inputs.libraries.push((value(&word[LONG_LIBRARY.len()..]), is_static))
                }
                [b'-', b'l', rest @ ..] => inputs.libraries.push((value(rest), is_static)),
                [b'-', b'L', rest @ ..] => inputs.folders.push(value(rest).into()),
                [b'-', ..] => {}
                file => inputs.files.push(OsStr::from_bytes(file).into()),
            }
        }
        inputs
    }
}

/// The words within `-Wl,` or a response file.
fn expanded(word: &[u8]) -> Vec<Vec<u8>> {
    let split = |word: &[u8]| match word.strip_prefix(b"-Wl,") {
        Some(list) => list.split(|&byte| byte == b',').map(Vec::from).collect(),
        None => vec![word.to_vec()],
    };
    let file =
        word.strip_prefix(b"@").map(|name| Path::new(OsStr::from_bytes(name))).filter(|file| file.is_file());
    match file.and_then(|file| shlex::bytes::split(&std::fs::read(file).ok()?)) {
        Some(words) => words.iter().flat_map(|word| split(word)).collect(),
        None => split(word),
    }
}

fn folders_in(variable: &str) -> Vec<PathBuf> {
    std::env::var_os(variable).map(|list| std::env::split_paths(&list).collect()).unwrap_or_default()
}

/// Where the compiler has the linker look after the command's own folders.
fn system_folders(compiler: &[OsString]) -> Vec<PathBuf> {
    let mut command = Command::new(&compiler[0]);
    command.args(&compiler[1..]).arg("-print-search-dirs").env("LC_ALL", "C").stdin(Stdio::null());
    let listing = command.output().map(|output| output.stdout).unwrap_or_default();
    let listing = String::from_utf8_lossy(&listing);
    let listed =
        listing.lines().filter_map(|line| line.strip_prefix("libraries: =")).flat_map(std::env::split_paths);
    folders_in("LIBRARY_PATH").into_iter().chain(listed).chain(["/usr/local/lib".into()]).collect()
}

/// `hawser check-link ABI ARGUMENT...`, which our linker plugin runs with the linker's arguments.
pub fn check_for_linker(arguments: &[OsString]) -> Result<ExitCode> {
    let abi = Abi::ALL.into_iter().find(|abi| arguments.first().is_some_and(|name| name == abi.name()));
    // GCC names itself to the programs that it runs.
    let compiler = std::env::var_os("COLLECT_GCC").unwrap_or("cc".into());
    let Err(refusal) = check(abi.context("check-link needs an ABI")?, &[compiler], &arguments[1..]) else {
        return Ok(ExitCode::SUCCESS);
    };
    eprintln!("hawser: {refusal}. A build system must then be configured anew");
    Ok(IS_MIXED.into())
}

pub fn check(abi: Abi, compiler: &[OsString], arguments: &[OsString]) -> Result<()> {
    let inputs = Inputs::new(arguments);
    let system = LazyCell::new(|| system_folders(compiler));
    let find = |first: &[PathBuf], names: &[PathBuf]| {
        let within =
            |folder: &PathBuf| names.iter().map(|name| folder.join(name)).find(|file| file.is_file());
        first.iter().chain(&inputs.folders).find_map(within).or_else(|| system.iter().find_map(within))
    };
    let libraries =
        inputs.libraries.iter().filter_map(|(name, is_static)| match name.as_bytes().strip_prefix(b":") {
            Some(whole) => find(&[], &[OsStr::from_bytes(whole).into()]),
            None => find(
                &[],
                &["so", "a"].map(|ending| format!("lib{}.{ending}", name.display()).into())
                    [usize::from(*is_static)..],
            ),
        });
    // The files to check, each with the input on the command line that needs it.
    let mut queue =
        VecDeque::from_iter(inputs.files.iter().cloned().chain(libraries).map(|file| (file.clone(), file)));
    let mut seen = BTreeSet::new();
    while let Some((file, input)) = queue.pop_front() {
        if let Some(theirs) = provenance::abi_of(&file, compiler).filter(|theirs| *theirs != abi) {
            let through =
                if file == input { String::new() } else { format!(", which {} needs,", input.display()) };
            bail!(
                "{}{through} was built for {}, and this link is for {}, but a program can have only one; \
                 compile and link all of it with HAWSER_ABI={name} set, or with --abi={name}",
                file.display(),
                theirs.description(),
                abi.description(),
                name = theirs.name(),
            )
        }
        let Some(Binary { needs, mut folders, .. }) = Binary::open(&file) else { continue };
        folders.extend(folders_in("LD_LIBRARY_PATH"));
        let needs = needs.into_iter().filter(|name| seen.insert(name.clone()));
        queue.extend(needs.filter_map(|name| Some((find(&folders, &[name.into()])?, input.clone()))));
    }
    Ok(())
}
