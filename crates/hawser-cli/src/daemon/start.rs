//! Starts one rank: its program, directory, variables, streams and binding.

use std::ffi::OsStr;
use std::io::ErrorKind;
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use hawser_boot::wire::{OWN_PMI_VARIABLE, TICKET_VARIABLE, Ticket};
use hawser_sys::spawn;
use rustix::fs::{Access, access};
use rustix::process::Rlimit;
use rustix::thread::CpuSet;

use super::pmi::PmiServer;
use super::rank::Rank;
use super::streams::{InputPipes, OutputPipe};
use super::swap::Swap;
use crate::control::{Launch, OutputSource, OutputStream, RankSpec};

/// What is the same for every rank of a node.
pub struct RankSpawner {
    pub swap: Swap,
    /// The user's limit, from before the daemon raised its own.
    pub open_files: Rlimit,
    /// Whether `srun` has started the daemon.
    pub is_in_step: bool,
}

impl RankSpawner {
    /// Starts the `index`th of `launch.ranks`.
    pub fn start(
        &self,
        launch: &Launch,
        index: usize,
        ticket: &Ticket,
        input: &mut InputPipes,
    ) -> Result<Rank> {
        let RankSpec { rank, app: app_number, ref cpus } = launch.ranks[index];
        let app = &launch.apps[app_number as usize];
        let mut directory = PathBuf::from(&launch.directory);
        directory.extend(&app.directory);
        ensure!(directory.is_dir(), "there is no directory {directory:?} to run in");

        let environment = launch.environment.iter().chain(&app.environment);
        let given_path = environment.clone().rfind(|(name, _)| name == "PATH").map(|(_, path)| path.clone());
        let search_path = given_path.or_else(|| std::env::var_os("PATH")).unwrap_or_default();
        let search_path = [app.search_path.as_deref(), Some(&search_path)]
            .into_iter()
            .flatten()
            .collect::<Vec<_>>()
            .join(":".as_ref());
        let mut command = Command::new(find_program(&app.program, &search_path, &directory));
        command.arg0(&app.program).args(&app.arguments).current_dir(&directory).env("PWD", &directory);
        std::env::vars_os()
            .filter(|(name, _)| self.is_in_step && crate::step_variables::is_restored(name))
            .for_each(|(name, _)| _ = command.env_remove(name));
        command.envs(environment.clone().cloned());
        super::edits::apply(&mut command, app, rank, index)?;
        // These belong to whatever started mpirun, and would make the rank join that job.
        let names = std::env::vars_os().chain(environment.cloned()).map(|(name, _)| name);
        names
            .filter(|name| [&b"PMI_"[..], b"PMIX_"].iter().any(|prefix| name.as_bytes().starts_with(prefix)))
            .for_each(|name| _ = command.env_remove(name));
        command.env(TICKET_VARIABLE, ticket.to_string());
        let (pmi, their_pmi) = PmiServer::open(rank, app_number).context("cannot open its PMI socket")?;
        let (pmi_fd, size) = (their_pmi.as_raw_fd(), launch.nodes.ranks());
        command.env(OWN_PMI_VARIABLE, format!("{pmi_fd} {rank} {size}"));
        for (name, value) in [
            ("PMI_FD", pmi_fd as usize),
            ("PMI_RANK", rank as usize),
            ("PMI_SIZE", size as usize),
            ("MPI_LOCALRANKID", index),
            ("MPI_LOCALNRANKS", launch.ranks.len()),
            ("OMPI_MCA_orte_app_num", app_number as usize),
            ("OMPI_NUM_APP_CTX", launch.apps.len()),
            ("OMPI_COMM_WORLD_RANK", rank as usize),
            ("OMPI_COMM_WORLD_SIZE", size as usize),
            ("OMPI_COMM_WORLD_LOCAL_RANK", index),
            ("OMPI_COMM_WORLD_NODE_RANK", index),
            ("OMPI_COMM_WORLD_LOCAL_SIZE", launch.ranks.len()),
            ("OMPI_UNIVERSE_SIZE", launch.universe_size as usize),
        ] {
            command.env(name, value.to_string());
        }
        self.swap.apply(&mut command);

        let open = |stream| {
            OutputPipe::open(OutputSource { rank, stream }, launch.ranks.len())
                .context("cannot open its output")
        };
        let (stdout, their_stdout) = open(OutputStream::Stdout)?;
        let (stderr, their_stderr) = open(OutputStream::Stderr)?;
        let their_stderr = if launch.merges_output { their_stdout.try_clone()? } else { their_stderr };
        let stdin = if launch.readers.include(rank) {
            input.open().context("cannot open its input")?.into()
        } else {
            Stdio::null()
        };
        // In a group of its own, a script's `kill 0` reaches only its own rank.
        command.stdin(stdin).stdout(their_stdout).stderr(their_stderr).process_group(0);
        spawn::reset_signals(&mut command, &[]);
        spawn::bind_life(&mut command);
        let mut mask = CpuSet::new();
        cpus.iter().for_each(|cpu| mask.set(*cpu as usize));
        spawn::confine(&mut command, (!cpus.is_empty()).then_some(mask), self.open_files);

        let child = command.spawn().with_context(|| format!("cannot run {:?}", app.program))?;
        Ok(Rank::new(rank, child.id(), [stdout, stderr], pmi))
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
