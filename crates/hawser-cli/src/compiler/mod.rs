//! `mpicc`, `mpicxx` and `mpifort`: the user's compiler, with the flags for one of the three ABIs added.
//!
//! They answer the questions that build systems put to the peers' wrappers, and obey the peers' variables.

mod flags;
pub mod mixed_link;
mod modules;
mod mpich_handles;
mod provenance;
pub mod target;

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, ExitCode};

use anyhow::{Context, Result, bail, ensure};
use hawser_boot::Sources;

use self::flags::Flags;
use self::target::Target;
use crate::tree::Tree;

/// For `-help` and the manual page. `--help` is the compiler's.
pub const HELP: &str = "\
Runs cc, c++ or gfortran with the flags for Hawser added. Options that are not listed here go to the compiler.

Usage: mpicc | mpicxx | mpifort [OPTIONS] FILE...

  --abi=NAME          Build for the standard ABI, or for that of openmpi or mpich
  -cc=, -cxx=, -fc=   Name another compiler
  -show, --showme     Print the command, and do not run it
  --showme:PART       Print a part: compile, link, command, incdirs, libdirs, libs or version
  -echo               Print the command, and run it
  -profile=NAME       Link the library NAME ahead of MPI, or what the file NAME.conf names
  -nativelinking      Link without MPI

HAWSER_ABI, HAWSER_CC, HAWSER_CXX and HAWSER_FC, in the environment or the site's file, do the same as those options.
So do OMPI_CC, MPICH_CC and their like. With no choice, the ABI is that of the mpicc that hawser env shadowed, or else
the standard one.
";

#[derive(PartialEq)]
pub struct Language {
    name: &'static str,
    compiler: &'static str,
    /// Each names another compiler. The first that is set wins.
    variables: &'static [&'static str],
    /// The same, as MPICH's option.
    options: &'static [&'static str],
    flags_variable: &'static str,
    profile_variable: &'static str,
}

pub const C: Language = Language {
    name: "C",
    compiler: "cc",
    variables: &["HAWSER_CC", "OMPI_MPICC", "OMPI_CC", "MPICH_CC"],
    options: &["-cc="],
    flags_variable: "OMPI_CFLAGS",
    profile_variable: "MPICC_PROFILE",
};
pub const CXX: Language = Language {
    name: "C++",
    compiler: "c++",
    variables: &["HAWSER_CXX", "OMPI_MPICXX", "OMPI_CXX", "MPICH_CXX"],
    options: &["-cxx=", "-CC="],
    flags_variable: "OMPI_CXXFLAGS",
    profile_variable: "MPICXX_PROFILE",
};
pub const FORTRAN: Language = Language {
    name: "Fortran",
    compiler: "gfortran",
    variables: &["HAWSER_FC", "OMPI_MPIFC", "OMPI_FC", "MPICH_FC", "MPICH_F90", "MPICH_F77"],
    options: &["-fc=", "-f90=", "-f77="],
    flags_variable: "OMPI_FCFLAGS",
    profile_variable: "MPIFORT_PROFILE",
};

const STOP_BEFORE_LINKING: [&str; 6] = ["-c", "-S", "-E", "-M", "-MM", "-fsyntax-only"];

pub fn main(language: &Language, mut arguments: Vec<OsString>) -> Result<ExitCode> {
    let sources = Sources::new(std::env::vars_os(), Some(Tree::locate()?.root()))?;
    let standard = take_flag(&mut arguments, &["-mpi-abi", "-mpi_abi"]).then(|| "standard".to_owned());
    let target =
        Target::of_wrapper(take_option(&mut arguments, &["--abi="]).or(standard).as_deref(), &sources)?;
    let compiler = compiler(language, take_option(&mut arguments, language.options), &sources)?;
    let profile = take_option(&mut arguments, &["-profile="]).or_else(|| variable(language.profile_variable));
    let echoes = take_flag(&mut arguments, &["-echo"]);
    let is_native = take_flag(&mut arguments, &["-nativelinking"]);
    drop_needless(&mut arguments);
    let question = arguments.extract_if(.., |word| question(word).is_some()).last();
    let question = question.as_deref().and_then(self::question);
    match question {
        Some("help") => return crate::show(HELP),
        // Meson reads the first three numbers as the version.
        Some("version") => {
            return crate::show(format!("Hawser {} (Language: {})\n", crate::VERSION, language.name));
        }
        // MPICH's wrapper names itself before the compiler does, and Open MPI's does not.
        None if arguments == ["-v"] && target.abi == target::Abi::Mpich => {
            _ = crate::show(format!("Hawser version {}\n", crate::VERSION))?
        }
        _ => {}
    }

    let is_input = |word: &OsString| word == "-" || !word.as_bytes().starts_with(b"-");
    // A library would count as an input, and turn `mpicc -v` into a link.
    let needs_flags = question.is_some() || arguments.iter().any(is_input);
    let mut flags = Flags::default();
    if needs_flags {
        flags = Flags::new(language, target, &compiler, &arguments)?;
        profile.map(|name| flags.add_profile(&name)).transpose()?;
    }
    let stops = arguments.iter().any(|word| STOP_BEFORE_LINKING.iter().any(|flag| word == flag));
    let links = needs_flags && !stops && !is_native;
    let command = |links: bool| {
        let (search, link) = if links { (flags.search(), flags.link()) } else { Default::default() };
        // Our folders come first, so that another MPI's header or library among the user's is not taken.
        [compiler.clone(), flags.compile(), search, arguments.clone(), link].concat()
    };
    let answer = match question {
        None => {
            if links {
                ensure!(
                    !arguments.contains(&"-static".into()),
                    "Hawser has no static library; link without -static"
                );
                let inputs = [&arguments[..], &flags.before_libraries, &flags.after_libraries].concat();
                mixed_link::check(target.abi, &compiler, &inputs)?;
            }
            if echoes {
                eprint!("{}", String::from_utf8_lossy(&line(&command(links))?));
            }
            let error = Command::new(&compiler[0]).args(&command(links)[1..]).exec();
            bail!(
                "cannot run the compiler {:?}: {error}; install it, or name another in {}",
                compiler[0],
                language.variables[0]
            )
        }
        Some("" | "link-info") => command(links),
        Some("compile-info") => command(false),
        Some("command") => compiler.clone(),
        Some("compile") => flags.compile(),
        Some("link") if is_native => Vec::new(),
        Some("link") => [flags.search(), flags.link_check(), flags.link()].concat(),
        Some("incdirs") => flags.include_folders.iter().map(Into::into).collect(),
        Some("libdirs" | "libdirs_static") => flags.library_folders.iter().map(Into::into).collect(),
        Some("libs" | "libs_static") => flags.libraries.iter().map(Into::into).collect(),
        Some(other) => {
            bail!(
                "there is no --showme:{other}; ask for command, compile, link, incdirs, libdirs, libs, version or help"
            )
        }
    };
    crate::show(line(&answer)?)
}

/// Other packages' flags name the MPI that they were built on, which would take our place.
fn is_peers_library(word: &OsString) -> bool {
    ["-lmpi", "-lmpich", "-lpmpi"].iter().any(|library| word == library)
}

fn drop_needless(arguments: &mut Vec<OsString>) {
    // `--openmpi:linkall` has nothing to add, and a peer's library would displace ours.
    arguments.retain(|word| !is_peers_library(word) && word != "--openmpi:linkall");
    if take_flag(arguments, &["-static-mpi"]) {
        eprintln!("hawser: -static-mpi is ignored, as Hawser has no static library");
    }
    if let Some(name) = take_option(arguments, &["-config="]) {
        eprintln!("hawser: -config={name} is ignored; name a compiler with -cc=, -cxx= or -fc=");
    }
}

fn line(words: &[OsString]) -> Result<Vec<u8>> {
    let mut line = words.iter().map(|word| quoted(word)).collect::<Result<Vec<_>>>()?.join(&b' ');
    line.push(b'\n');
    Ok(line)
}

/// Build systems split what they are shown at spaces, so only a word that needs quotes has them.
fn quoted(word: &OsStr) -> Result<Vec<u8>> {
    let is_plain =
        word.as_bytes().iter().all(|byte| byte.is_ascii_alphanumeric() || b"+,-./:=@_".contains(byte));
    Ok(if is_plain && !word.is_empty() {
        word.as_bytes().into()
    } else {
        shlex::bytes::try_quote(word.as_bytes())?.into()
    })
}

/// What follows `--showme:`, with MPICH's spellings. The whole command is the empty question.
fn question(word: &OsStr) -> Option<&str> {
    let word = word.to_str()?.strip_prefix('-')?;
    match word.strip_prefix('-').unwrap_or(word) {
        "show" | "showme" => Some(""),
        "compile-info" | "compile_info" => Some("compile-info"),
        "link-info" | "link_info" => Some("link-info"),
        "show-compile-info" => Some("compile"),
        "show-link-info" => Some("link"),
        _ if word == "help" => Some("help"),
        other => other.strip_prefix("showme:"),
    }
}

/// Removes every option that starts with one of `prefixes`, and gives the value of the last.
fn take_option(arguments: &mut Vec<OsString>, prefixes: &[&str]) -> Option<String> {
    let value = |word: &OsString| {
        prefixes.iter().find_map(|prefix| Some(word.to_str()?.strip_prefix(prefix)?.to_owned()))
    };
    arguments.extract_if(.., |word| value(word).is_some()).last().as_ref().and_then(value)
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.trim().is_empty())
}

/// Removes each of `names`, and says whether one was there.
fn take_flag(arguments: &mut Vec<OsString>, names: &[&str]) -> bool {
    arguments.extract_if(.., |word| names.iter().any(|name| word == name)).count() > 0
}

fn words_of(source: &str, text: &str) -> Result<Vec<OsString>> {
    let words = shlex::split(text).with_context(|| format!("{source} has an unclosed quote"))?;
    Ok(words.into_iter().map(Into::into).collect())
}

fn compiler(language: &Language, option: Option<String>, sources: &Sources) -> Result<Vec<OsString>> {
    let ours = language.variables[0];
    let chosen = option
        .map(|value| (language.options[0], value))
        .or_else(|| language.variables.iter().find_map(|&name| Some((name, variable(name)?))))
        .or_else(|| Some((ours, sources.variable(ours)?.to_owned())));
    let Some((source, command)) = chosen else { return Ok(vec![language.compiler.into()]) };
    let words = words_of(source, &command)?;
    let Some(program) = words.first() else { bail!("{source} names no compiler") };
    // A wrapper as the compiler would recurse for ever.
    if Path::new(program).file_name().and_then(OsStr::to_str).and_then(crate::wrapper).is_some() {
        bail!("{source} is {command:?}, which is an MPI wrapper; name the compiler itself");
    }
    Ok(words)
}
