//! Starts one rank: its program, directory, variables, streams and binding.

use std::ffi::OsStr;
use std::io::ErrorKind;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use hawser_boot::wire::{TICKET_VARIABLE, Ticket};
use hawser_sys::spawn;
use rustix::fs::{Access, access};
use rustix::process::Rlimit;

use super::binding::Topology;
use super::rank::Rank;
use super::streams::{Inlet, Outlet};
use super::swap::Swap;
use crate::control::{Launch, Source, Stream};

/// What is the same for every rank of a node.
pub struct Starter {
    pub topology: Topology,
    pub swap: Swap,
    /// The user's limit, from before the daemon raised its own.
    pub open_files: Rlimit,
}

impl Starter {
    /// Starts the `index`th of `launch.ranks`.
    pub fn start(&self, launch: &Launch, index: usize, ticket: &Ticket, inlet: &mut Inlet) -> Result<Rank> {
        let (rank, app_number) = launch.ranks[index];
        let app = &launch.apps[app_number as usize];
        let mut directory = PathBuf::from(&launch.directory);
        directory.extend(&app.directory);
        ensure!(directory.is_dir(), "there is no directory {directory:?} to run in");

        let environment = launch.environment.iter().chain(&app.environment);
        let given_path = environment.clone().rfind(|(name, _)| name == "PATH").map(|(_, path)| path.clone());
        let search_path = given_path.or_else(|| std::env::var_os("PATH")).unwrap_or_default();
        let mut command = Command::new(find_program(&app.program, &search_path, &directory));
        command.arg0(&app.program).args(&app.arguments).current_dir(&directory).env("PWD", &directory);
        command.envs(environment.cloned());
        command.env(TICKET_VARIABLE, ticket.to_string());
        for (name, value) in [
            ("OMPI_COMM_WORLD_RANK", rank as usize),
            ("OMPI_COMM_WORLD_SIZE", launch.nodes.len()),
            ("OMPI_COMM_WORLD_LOCAL_RANK", index),
            ("OMPI_COMM_WORLD_NODE_RANK", index),
            ("OMPI_COMM_WORLD_LOCAL_SIZE", launch.ranks.len()),
            ("OMPI_UNIVERSE_SIZE", launch.universe_size as usize),
        ] {
            command.env(name, value.to_string());
        }
        self.swap.apply(&mut command);

        let open = |stream| {
            Outlet::open(Source { rank, stream }, launch.ranks.len()).context("cannot open its output")
        };
        let (stdout, their_stdout) = open(Stream::Stdout)?;
        let (stderr, their_stderr) = open(Stream::Stderr)?;
        let stdin =
            if rank == 0 { inlet.open().context("cannot open its input")?.into() } else { Stdio::null() };
        // In a group of its own, a script's `kill 0` reaches only its own rank.
        command.stdin(stdin).stdout(their_stdout).stderr(their_stderr).process_group(0);
        spawn::reset_signals(&mut command, &[]);
        spawn::bind_life(&mut command);
        spawn::confine(
            &mut command,
            self.topology.mask(launch.binding, index, launch.ranks.len()),
            self.open_files,
        );

        let child = command.spawn().with_context(|| format!("cannot run {:?}", app.program))?;
        Ok(Rank::new(rank, child.id(), [stdout, stderr]))
    }
}

/// The exit status that a shell gives for a program that it cannot run.
pub fn failure_status(error: &anyhow::Error) -> i32 {
    match error.downcast_ref::<std::io::Error>().map(std::io::Error::kind) {
        Some(ErrorKind::NotFound) => 127,
        Some(_) => 126,
        None => 1,
    }
}

/// Looks on the search path, and then in the working directory as Open MPI does.
pub fn find_program(program: &OsStr, search_path: &OsStr, directory: &Path) -> PathBuf {
    let folders = std::env::split_paths(search_path).filter(|_| !program.as_bytes().contains(&b'/'));
    let mut files = folders.map(|folder| directory.join(folder).join(program));
    files
        .find(|file| file.is_file() && access(file, Access::EXEC_OK).is_ok())
        .unwrap_or_else(|| directory.join(program))
}
