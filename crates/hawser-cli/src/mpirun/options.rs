//! `mpirun`'s command line. As in Open MPI, every option takes one dash or two, and what follows a
//! program belongs to that program, up to a lone `:`.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use hawser_boot::wire::PARENT_VARIABLE;

use super::placement::MAX_RANKS;
use crate::control::{App, Binding};

#[derive(Debug, PartialEq)]
pub enum Command {
    Help,
    Version,
    Run(Options),
}

#[derive(Debug, Default, PartialEq)]
pub struct Options {
    pub parts: Vec<Part>,
    /// For every rank.
    pub environment: Vec<(OsString, OsString)>,
    pub binding: Binding,
    pub oversubscribe: bool,
    pub agent: Option<String>,
    pub parent: Option<String>,
    /// That of the parent.
    pub universe_size: u32,
    pub timeout: Option<Duration>,
}

/// One program of a job, with the options that came before it.
#[derive(Debug, Default, PartialEq)]
pub struct Part {
    pub app: App,
    pub ranks: Option<u32>,
    pub host_lists: Vec<String>,
    pub host_files: Vec<PathBuf>,
}

#[derive(Clone, Copy)]
enum Flag {
    Ranks,
    Hosts,
    HostFile,
    Export,
    Directory,
    BindTo,
    Oversubscribe,
    Agent,
    Mca,
    Timeout,
    Spawned,
    Ignored,
    Version,
    Help,
}

/// Each flag with its names, the values that it takes, and its help.
#[rustfmt::skip]
const FLAGS: [(Flag, &[&str], &[&str], &str); 14] = [
    (Flag::Ranks, &["n", "np", "c"], &["N"], "Start N ranks. Without it, one for each slot"),
    (Flag::Hosts, &["H", "host", "hosts"], &["A,B:N"], "Run on these hosts: a slot for each mention, or N"),
    (Flag::HostFile, &["hostfile", "machinefile"], &["FILE"], "Run on the hosts in FILE"),
    (Flag::Export, &["x"], &["NAME[=VALUE]"], "Give this variable to the ranks on every host"),
    (Flag::Directory, &["wdir", "wd"], &["DIR"], "Run in DIR"),
    (Flag::BindTo, &["bind-to"], &["LEVEL"], "none, hwthread, core, socket or numa; else a share of the cores"),
    (Flag::Oversubscribe, &["oversubscribe"], &[], "Say nothing when ranks outnumber CPUs"),
    (Flag::Agent, &["agent"], &["CMD"], "Reach hosts by CMD HOST COMMAND in place of ssh"),
    (Flag::Mca, &["mca", "gmca"], &["KEY", "VALUE"], "Set OMPI_MCA_KEY; plm_rsh_agent is the same as --agent"),
    (Flag::Timeout, &["timeout"], &["SECONDS"], "End the job after this long; MPIEXEC_TIMEOUT does the same"),
    (Flag::Spawned, &["spawned"], &["UNIVERSE"], "Used by MPI_Comm_spawn: connect the job to its parent"),
    (Flag::Ignored, &["allow-run-as-root"], &[], "Accepted; root needs no flag"),
    (Flag::Version, &["V", "version"], &[], "Show the version"),
    (Flag::Help, &["h", "help"], &[], "Show this text"),
];

pub fn help() -> String {
    let mut text = String::from(
        "Start an MPI job on Hawser.\n\n\
         Usage: mpirun [OPTIONS] PROGRAM [ARGUMENTS] [: [OPTIONS] PROGRAM [ARGUMENTS]]...\n\n",
    );
    for (_, names, values, help) in FLAGS {
        let dashed = names.iter().map(|name| format!("{}{name}", if name.len() <= 2 { "-" } else { "--" }));
        let usage = format!("{} {}", dashed.collect::<Vec<_>>().join(", "), values.join(" "));
        text += &format!("  {usage:32}{help}\n");
    }
    text + "\nSee hawser info for the HAWSER_ settings.\n"
}

/// `variable` looks up what `-x NAME` passes on.
pub fn parse(words: &[OsString], variable: &impl Fn(&OsStr) -> Option<OsString>) -> Result<Command> {
    let limit = variable("MPIEXEC_TIMEOUT".as_ref()).filter(|limit| !limit.is_empty());
    let timeout = limit.map_or(Ok(None), |limit| time_limit("MPIEXEC_TIMEOUT", &limit))?;
    let mut options = Options { timeout, ..Options::default() };
    for mut words in words.split(|word| word == ":") {
        let mut part = Part::default();
        while let Some((flag, values)) = take_flag(&mut words)? {
            let text = || values[0].to_string_lossy().into_owned();
            match flag {
                Flag::Help => return Ok(Command::Help),
                Flag::Version => return Ok(Command::Version),
                Flag::Ranks => part.ranks = Some(rank_count(&text())?),
                Flag::Hosts => part.host_lists.push(text()),
                Flag::HostFile => part.host_files.push(values[0].into()),
                Flag::Directory => part.app.directory = Some(values[0].into()),
                // Before the first program it holds for all of them.
                Flag::Export if options.parts.is_empty() => {
                    options.environment.extend(export(values[0], variable)?)
                }
                Flag::Export => part.app.environment.extend(export(values[0], variable)?),
                Flag::BindTo => options.binding = binding(&text())?,
                Flag::Oversubscribe => options.oversubscribe = true,
                Flag::Agent => options.agent = Some(text()),
                Flag::Mca => {
                    if matches!(text().as_str(), "plm_rsh_agent" | "plm_ssh_agent" | "orte_rsh_agent") {
                        options.agent = Some(values[1].to_string_lossy().into());
                    }
                    options.environment.push((format!("OMPI_MCA_{}", text()).into(), values[1].into()));
                }
                Flag::Timeout => options.timeout = time_limit("--timeout", values[0])?,
                Flag::Spawned => {
                    let port = variable(PARENT_VARIABLE.as_ref())
                        .context("only MPI_Comm_spawn may pass --spawned")?;
                    options.universe_size = rank_count(&text())?;
                    options.parent = Some(port.to_string_lossy().into());
                }
                Flag::Ignored => {}
            }
        }
        let (program, arguments) =
            words.split_first().context("no program to run was given; see mpirun --help")?;
        (part.app.program, part.app.arguments) = (program.clone(), arguments.to_vec());
        options.parts.push(part);
    }
    Ok(Command::Run(options))
}

/// Takes an option and its values off the front of `words`, unless the program comes next.
fn take_flag<'a>(words: &mut &'a [OsString]) -> Result<Option<(Flag, Vec<&'a OsStr>)>> {
    let Some(word) = words.first().filter(|word| word.as_bytes().starts_with(b"-")) else { return Ok(None) };
    words.split_off_first();
    if word == "--" {
        return Ok(None);
    }
    let (name, attached) = split_at_equals(word);
    let name = name.to_string_lossy();
    let Some((flag, _, wanted, _)) = FLAGS.iter().find(|row| row.1.contains(&name.trim_start_matches('-')))
    else {
        bail!("mpirun has no option {name:?}; see mpirun --help");
    };
    let mut values = Vec::from_iter(attached);
    ensure!(values.len() <= wanted.len(), "{name} takes no value");
    let rest = words.split_off(..wanted.len() - values.len());
    values.extend(
        rest.with_context(|| format!("{name} needs {}", wanted.join(" ")))?.iter().map(OsString::as_os_str),
    );
    Ok(Some((*flag, values)))
}

fn split_at_equals(word: &OsStr) -> (&OsStr, Option<&OsStr>) {
    let mut halves = word.as_bytes().splitn(2, |byte| *byte == b'=').map(OsStr::from_bytes);
    (halves.next().unwrap_or_default(), halves.next())
}

fn rank_count(text: &str) -> Result<u32> {
    let count = text.trim().parse().ok().filter(|count| (1..=MAX_RANKS).contains(count));
    count.with_context(|| format!("the number of ranks must be from 1 to {MAX_RANKS}, not {text:?}"))
}

/// As in the peers, a number below 1 sets none.
fn time_limit(name: &str, text: &OsStr) -> Result<Option<Duration>> {
    let seconds: i32 = text
        .to_string_lossy()
        .trim()
        .parse()
        .with_context(|| format!("{name} must be a whole number of seconds, not {text:?}"))?;
    Ok((seconds > 0).then(|| Duration::from_secs(seconds as u64)))
}

/// Gives nothing for a variable that is not set, since job scripts name those freely.
fn export(
    word: &OsStr,
    variable: &impl Fn(&OsStr) -> Option<OsString>,
) -> Result<Option<(OsString, OsString)>> {
    let (name, value) = split_at_equals(word);
    ensure!(
        !name.is_empty() && !name.as_bytes().starts_with(b"-"),
        "-x needs NAME or NAME=VALUE, not {word:?}"
    );
    Ok(value.map(Into::into).or_else(|| variable(name)).map(|value| (name.into(), value)))
}

fn binding(text: &str) -> Result<Binding> {
    let lower = text.to_lowercase();
    // Open MPI needs these qualifiers to do what we do anyway.
    Ok(match lower.trim().trim_end_matches(":overload-allowed").trim_end_matches(":if-supported") {
        "none" => Binding::None,
        "hwthread" => Binding::HwThread,
        "core" => Binding::Core,
        "socket" | "package" => Binding::Socket,
        "numa" => Binding::Numa,
        _ => bail!("--bind-to takes none, hwthread, core, socket or numa, not {text:?}"),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parsed(line: &str) -> Result<Options> {
        let words: Vec<OsString> = line.split_whitespace().map(Into::into).collect();
        match parse(&words, &|name| (name == "SET").then(|| "inherited".into()))? {
            Command::Run(options) => Ok(options),
            other => panic!("{other:?}"),
        }
    }

    #[test]
    fn options_take_one_dash_or_two_and_an_attached_value() {
        let plain = parsed("-np 4 --bind-to core --host a app").unwrap();
        assert_eq!((plain.parts[0].ranks, plain.binding), (Some(4), Binding::Core));
        assert_eq!(parsed("--n=4 -bind-to=CORE:overload-allowed -H a -- app").unwrap(), plain);
    }

    #[test]
    fn what_follows_a_program_is_its_own_up_to_a_colon() {
        let options = parsed("-x SET -x UNSET -x A=b=c -n 1 one -n 7 --help : -n 2 -x D= two").unwrap();
        assert_eq!(options.environment, [("SET".into(), "inherited".into()), ("A".into(), "b=c".into())]);
        assert_eq!(options.parts[0].app.arguments, ["-n", "7", "--help"]);
        assert_eq!((options.parts[0].ranks, options.parts[1].ranks), (Some(1), Some(2)));
        assert_eq!(options.parts[1].app.environment, [("D".into(), "".into())]);
    }

    #[test]
    fn mca_parameters_become_variables_and_one_names_the_agent() {
        let options = parsed("-mca btl ^tcp --mca plm_rsh_agent rsh --allow-run-as-root app").unwrap();
        assert_eq!(options.agent.as_deref(), Some("rsh"));
        assert_eq!(options.environment[0], ("OMPI_MCA_btl".into(), "^tcp".into()));
    }

    #[test]
    fn each_mistake_is_named() {
        for (line, complaint) in [
            ("--mca orte_base_help_aggregate 0", "no program"),
            ("-n 2 app :", "no program"),
            ("-n", "-n needs N"),
            ("-n 0 app", "not \"0\""),
            ("-n 99999999999 app", "from 1 to"),
            ("-np app", "not \"app\""),
            ("--frobnicate app", "no option \"--frobnicate\""),
            ("--oversubscribe=no app", "takes no value"),
            ("--bind-to l3 app", "not \"l3\""),
            ("--timeout 2m app", "whole number of seconds"),
            ("-x -n 2 app", "-x needs NAME"),
        ] {
            let error = parsed(line).unwrap_err().to_string();
            assert!(error.contains(complaint), "{line}: {error}");
        }
    }
}
