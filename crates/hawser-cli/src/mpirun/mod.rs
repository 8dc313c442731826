//! `mpirun`: reads the command line, starts a daemon on each host, and runs the job through them.

mod agent;
mod allocation;
mod branches;
mod callback;
mod daemon_handle;
mod dialect;
mod environment;
mod fan_out;
mod flags;
mod flux;
mod gres;
mod hosts;
mod input;
mod job;
mod keyword;
mod kvs;
mod launch_method;
mod lines;
mod map_request;
mod options;
mod output_format;
mod placement;
mod plan;
mod printer;
mod query;
mod restart;
mod slot_server;
pub mod slurm_signals;
mod spawned;
mod step;
mod traffic;
mod verdict;

use std::ffi::OsString;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result};

use self::dialect::Dialect;
pub use self::flags::help;
use self::options::{Command, Variables};

pub fn main(arguments: Vec<OsString>) -> Result<ExitCode> {
    let variables = Variables::from_iter(std::env::vars_os());
    match read(&arguments, &variables)? {
        Command::Help => crate::show(help()),
        Command::Version => crate::show(crate::version_for_tools("mpirun")),
        Command::Run(options) => {
            if let Some(file) = &options.pid_file {
                report_pid(file).with_context(|| format!("--report-pid cannot write {file:?}"))?;
            }
            let is_spawned = options.parent.is_some();
            let plan = plan::LaunchPlan::new(*options, &variables)?;
            let status = hawser_boot::exit_status(restart::run_to_end(plan)?);
            if is_spawned {
                // A parent that ignores SIGCHLD, or collects its children itself, learns our status only so.
                _ = rustix::io::write(rustix::stdio::stdin(), &[status]);
            }
            Ok(status.into())
        }
    }
}

/// Parses twice: hydra's variables apply only in hydra's dialect, which the first pass determines.
fn read(arguments: &[OsString], variables: &Variables) -> Result<Command> {
    let mut command = options::parse(arguments, variables)?;
    if let Command::Run(options) = &command
        && options.parent.is_none()
    {
        let peer = dialect::dialect_of(options, variables);
        let implied =
            if peer == Dialect::Hydra { dialect::options_in(variables, options) } else { Vec::new() };
        if !implied.is_empty() {
            command = options::parse(&[&implied, arguments].concat(), variables)
                .context("with hydra's variables")?;
        }
        if let Command::Run(options) = &mut command {
            options.policy_options.are_hydras = peer == Dialect::Hydra;
            options.may_be_hydras = peer != Dialect::OpenMpi;
        }
    }
    Ok(command)
}

fn report_pid(file: &Path) -> io::Result<()> {
    let line = format!("{}\n", std::process::id());
    match file.to_str() {
        Some("-") => io::stdout().write_all(line.as_bytes()),
        Some("+") => io::stderr().write_all(line.as_bytes()),
        _ => std::fs::write(file, line),
    }
}

/// Each host in `lists` and `files` once, as a job would name it. With none, the allocation's, or this one.
pub fn host_names(lists: &[String], files: &[PathBuf]) -> Result<Vec<String>> {
    let this_host = hawser_sys::process::host_name();
    let allocated =
        allocation::Allocation::find(&|name| std::env::var(name).ok(), None)?.map(|found| found.hosts);
    let site = hosts::Site::new(&this_host, allocated.as_deref());
    let mut mentions = Vec::new();
    for file in files {
        hosts::read_file(file, &mut mentions).with_context(|| format!("host file {file:?}"))?;
    }
    for list in lists {
        mentions.extend(hosts::parse_list(list)?);
    }
    if mentions.is_empty() {
        mentions = allocated.clone().unwrap_or(vec![hosts::Host::named(&this_host)]);
    }
    let named = mentions.iter().map(|host| Ok(hosts::Host::named(&site.name_of(&host.name)?)));
    Ok(hosts::merge(named.collect::<Result<_>>()?).into_iter().map(|host| host.name).collect())
}
