//! `hawser env`: the variables that put a shell on Hawser, so that any launcher's ranks use it.

use std::process::ExitCode;

use anyhow::{Context, Result, bail, ensure};
use hawser_boot::Sources;

use crate::compiler::target::{Abi, DEFAULT_VARIABLE, Target};
use crate::daemon::swap::{GUARD, LIBRARY_FOLDERS, refused_pml, suits_loader};
use crate::tree::Tree;
use crate::{VERSION, show};

pub fn main(words: &[String]) -> Result<ExitCode> {
    let (mut format, mut option) = ("--sh", None);
    let mut words = words.iter().map(String::as_str);
    while let Some(word) = words.next() {
        match word {
            "--sh" | "--csh" | "--module" | "--print-abi" => format = word,
            "--abi" => option = Some(words.next().context("--abi needs standard, openmpi or mpich")?),
            _ if word.starts_with("--abi=") => option = word.strip_prefix("--abi="),
            _ => bail!("hawser env takes --sh, --csh, --module, --print-abi or --abi=NAME, not {word:?}"),
        }
    }
    let tree = Tree::locate()?;
    let sources = Sources::new(std::env::vars_os(), Some(tree.root()))?;
    let chosen = Target::chosen(option, &sources)?;
    let target = || Target::shadowed().unless(chosen);
    if format == "--print-abi" {
        return show(format!("{}\n", target()));
    }
    let root = tree
        .root()
        .to_str()
        .filter(|root| suits_loader(root.as_ref()) && !root.contains(['{', '}', '\\', '!', '\n']));
    let root = root.with_context(|| {
        format!("the loader or a shell cannot take the path {:?}; move the tree", tree.root())
    })?;
    let inside = |name: &str| format!("{root}/lib/hawser/{name}");
    // Each with whether ours come first. Profilers that the user preloads must stay ahead of the guard.
    let mut lists = [
        ("PATH", vec![format!("{root}/bin")], true),
        ("PKG_CONFIG_PATH", vec![format!("{root}/lib/pkgconfig")], true),
        ("LD_LIBRARY_PATH", LIBRARY_FOLDERS.map(inside).into(), true),
        ("LD_PRELOAD", vec![inside(GUARD)], false),
    ];
    let mut values = vec![("MPI_HOME", root.to_owned())];
    values.extend(option.map(|text| ("HAWSER_ABI", text.trim().to_owned())));
    let packages = inside("pkgconfig");
    if format == "--module" {
        let mut text = module_head(root);
        text.extend(values.iter().map(|(name, value)| format!("setenv {name} {{{value}}}\n")));
        // Asked at each load, as the user may have loaded any MPI before it.
        let choice = option.map(|text| format!(" --abi={}", text.trim())).unwrap_or_default();
        text += &format!(
            "set abi [exec {{{root}/bin/hawser}} env --print-abi{choice}]\nsetenv {DEFAULT_VARIABLE} $abi\n"
        );
        for (name, ours, first) in lists {
            text +=
                &format!("{}-path {name} {{{}}}\n", if first { "prepend" } else { "append" }, ours.join(":"));
        }
        text += &format!(
            "if {{$abi ne {{standard}}}} {{ prepend-path PKG_CONFIG_PATH [file join {{{packages}}} [lindex [split $abi -] 0]] }}\n"
        );
        return show(text + &format!("setenv OMPI_MCA_pml {}\n", refused_pml(None)));
    }
    let template: fn(&str, &str) -> String = match format {
        "--csh" => |name, value| format!("setenv {name} {value};\n"),
        _ => |name, value| format!("export {name}={value}\n"),
    };
    let target = target();
    values.push((DEFAULT_VARIABLE, target.to_string()));
    values.push(("OMPI_MCA_pml", refused_pml(std::env::var_os("OMPI_MCA_pml"))));
    if target.abi != Abi::Standard {
        lists[1].1.insert(0, format!("{packages}/{}", target.abi.name()));
    }
    for (name, ours, first) in lists {
        let before = std::env::var_os(name).unwrap_or_default();
        ensure!(before.to_str().is_some(), "{name} is not text in UTF-8");
        let before = before.to_string_lossy();
        let is_ours = |item: &str| item.starts_with(&packages) || ours.iter().any(|own| own == item);
        let mut all = Vec::from_iter(before.split(':').filter(|item| !before.is_empty() && !is_ours(item)));
        let at = if first { 0 } else { all.len() };
        all.splice(at..at, ours.iter().map(String::as_str));
        values.push((name, all.join(":")));
    }
    let line = |(name, value): &(&str, String)| Ok(template(name, &shlex::try_quote(value)?));
    show(values.iter().map(line).collect::<Result<String>>()?)
}

/// It conflicts with no other MPI's module, because the modules of libraries require theirs.
fn module_head(root: &str) -> String {
    format!(
        "#%Module1.0\n\
         module-whatis {{Hawser {VERSION}, an MPI runtime}}\n\
         proc ModulesHelp {{}} {{\n    \
             puts stderr {{Hawser {VERSION}, in {root}, runs programs that were built for Open MPI or MPICH as they are.}}\n    \
             puts stderr {{Load it after that MPI's module: its mpicc then keeps that ABI. See man hawser.}}\n\
         }}\n\
         conflict hawser\n"
    )
}
