//! The changes to a rank's start that only its own host can work out.

use std::ffi::{OsStr, OsString};
use std::os::unix::process::CommandExt;
use std::process::Command;

use anyhow::{Result, ensure};

use super::swap::variable;
use crate::control::{App, Edit, covers};

const VISIBLE_GPUS: &str = "CUDA_VISIBLE_DEVICES";

/// `rank` is the `index`th of its host.
pub fn apply(command: &mut Command, app: &App, rank: u32, index: usize) -> Result<()> {
    for edit in &app.edits {
        match edit {
            Edit::Unset(pattern) => {
                let given = Vec::from_iter(command.get_envs().map(|(name, _)| name.to_owned()));
                let names = std::env::vars_os().map(|(name, _)| name).chain(given);
                names.filter(|name| covers(pattern, name)).for_each(|name| _ = command.env_remove(name));
            }
            Edit::Default(name, value) => {
                _ = command.env(name, std::env::var_os(name).as_ref().unwrap_or(value))
            }
            Edit::Extend { name, separator, value, at_front } => {
                let before = variable(command, &name.to_string_lossy()).filter(|before| !before.is_empty());
                let mut parts = Vec::from_iter(before);
                parts.insert(if *at_front { 0 } else { parts.len() }, value.clone());
                command.env(name, parts.join(separator));
            }
            Edit::Gpus(each) => {
                let own = gpus(variable(command, VISIBLE_GPUS).as_deref(), *each as usize, index)?;
                command.env(VISIBLE_GPUS, own);
            }
            Edit::IndexName => {
                _ = command
                    .arg0([&app.program, OsStr::new(&format!("-{rank}"))].into_iter().collect::<OsString>())
            }
        }
    }
    Ok(())
}

fn gpus(visible: Option<&OsStr>, each: usize, index: usize) -> Result<String> {
    const MOST: usize = 1024;
    let all = match visible {
        Some(list) => Vec::from_iter(list.to_string_lossy().split_terminator(',').map(String::from)),
        None => (0..MOST).map(|number| number.to_string()).collect(),
    };
    ensure!(
        (index + 1) * each <= all.len(),
        "-gpus-per-proc finds too few GPUs: the job has {} here",
        all.len()
    );
    Ok(all[index * each..][..each].join(","))
}
