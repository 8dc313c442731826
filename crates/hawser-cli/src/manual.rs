//! Manual pages and shell completions, made from the texts of `--help`. `make` asks for them with `hawser manual FILE`.

use std::process::ExitCode;

use anyhow::{Result, bail};
use hawser_boot::{SETTINGS, Setting};

use crate::fabric::SELFTEST_HELP;
use crate::{HELP, VERSION, compiler, mpirun, show};

pub fn main(file: &str) -> Result<ExitCode> {
    show(match file {
        "hawser.1" => page("hawser", "set up and diagnose Hawser", HELP, &settings()),
        "hawser-selftest.1" => {
            page("hawser-selftest", "check that MPI jobs work on a cluster", SELFTEST_HELP, "")
        }
        "mpirun.1" => page("mpirun", "start an MPI job", &mpirun::help(), ""),
        "mpicc.1" => page("mpicc", "compile an MPI program", compiler::HELP, ""),
        "settings.md" => settings_table(),
        "hawser" => bash(file, HELP),
        "mpirun" | "mpiexec" => bash(file, &mpirun::help()),
        "_hawser" => zsh("hawser", HELP),
        "_mpirun" => zsh("mpirun mpiexec", &mpirun::help()),
        _ => bail!("there is no manual page or completion called {file:?}"),
    })
}

/// An indented line of a help text: a term, and its meaning after two or more spaces.
fn entry(line: &str) -> Option<(&str, &str)> {
    line.strip_prefix("  ")?.split_once("  ").map(|(term, meaning)| (term, meaning.trim()))
}

/// The commands and options among the terms, each with its meaning.
fn words(help: &str) -> impl Iterator<Item = (&str, &str)> {
    let is_name = |word: &&str| word.starts_with(|first: char| first == '-' || first.is_ascii_lowercase());
    help.lines().filter_map(entry).flat_map(move |(term, meaning)| {
        term.split([' ', ',']).filter(is_name).map(move |word| (word, meaning))
    })
}

fn roff(text: &str) -> String {
    format!("\\&{}\n", text.replace('\\', "\\e").replace('-', "\\-").replace('\'', "\\(aq"))
}

fn item(term: &str, meaning: &str) -> String {
    format!(".TP\n\\fB{}\\fR{}", roff(term), roff(meaning))
}

fn page(name: &str, summary: &str, help: &str, more: &str) -> String {
    let usage = help.lines().find_map(|line| line.strip_prefix("Usage: ")).expect("a help text has a usage");
    let mut text = format!(".TH {} 1 \"\" \"Hawser {VERSION}\"\n.nh\n.ad l\n", name.to_uppercase());
    text += &format!(".SH NAME\n{name} \\- {summary}\n.SH SYNOPSIS\n{}.SH DESCRIPTION\n", roff(usage));
    for line in help.lines().filter(|line| !line.is_empty() && !line.ends_with(usage)) {
        text += &entry(line)
            .map_or_else(|| format!(".PP\n{}", roff(line)), |(term, meaning)| item(term, meaning));
    }
    let others = ["hawser", "hawser-selftest", "mpicc", "mpirun"].into_iter().filter(|other| *other != name);
    text + more
        + ".SH SEE ALSO\n"
        + &Vec::from_iter(others.map(|other| format!("{other}(1)"))).join(", ")
        + "\n"
}

fn settings() -> String {
    let items =
        SETTINGS.iter().map(|setting| item(&format!("{}={}", setting.name, setting.default), setting.help));
    format!(".SH ENVIRONMENT\nEach setting is shown with its default.\n{}", items.collect::<String>())
}

fn settings_table() -> String {
    let rows = SETTINGS.iter().map(|Setting { name, default, help, .. }| {
        format!(
            "| `{name}` | {} | {help} |\n",
            if default.is_empty() { String::new() } else { format!("`{default}`") }
        )
    });
    format!("| variable | default | meaning |\n|---|---|---|\n{}\n", rows.collect::<String>())
}

/// What is none of our words is completed as a file.
fn bash(command: &str, help: &str) -> String {
    let words = Vec::from_iter(words(help).map(|(word, _)| word)).join(" ");
    let is_ours = if command == "hawser" { "$COMP_CWORD = 1" } else { "$2 = -*" };
    format!(
        "_hawser_{command}() {{\n    [[ {is_ours} ]] && mapfile -t COMPREPLY < <(compgen -W '{words}' -- \"$2\")\n}}\n\
         complete -o default -F _hawser_{command} {command}\n"
    )
}

fn zsh(commands: &str, help: &str) -> String {
    let line = |(word, meaning): (&str, &str)| format!("    '{word}:{}'\n", meaning.replace('\'', "'\\''"));
    let is_ours = if commands == "hawser" { "$CURRENT = 2" } else { "$PREFIX = -*" };
    format!(
        "#compdef {commands}\nlocal -a ours=(\n{})\nif [[ {is_ours} ]]; then _describe word ours; else _files; fi\n",
        words(help).map(line).collect::<String>()
    )
}
