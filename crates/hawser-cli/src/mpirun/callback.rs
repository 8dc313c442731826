//! Starting a daemon that calls back, through an agent that need carry neither its input nor its output.
//!
//! The contact information goes to the agent's input, and in case that is lost, into files that only the user can read.

use std::io::Write;
use std::net::Shutdown;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;

use anyhow::{Context, Result};
use data_encoding::HEXLOWER;
use rustix::process::Rlimit;
use tempfile::TempPath;

use super::agent::Agent;
use super::daemon_handle::DaemonHandle;
use super::plan::LaunchPlan;
use crate::contact_info::{ContactInfo, fingerprint};
use crate::control_link::ControlListener;
use crate::tunnel::AgentCommand;

/// Dropping it removes the files.
pub struct CallbackLauncher {
    contact_info: Vec<u8>,
    files: Vec<TempPath>,
}

impl CallbackLauncher {
    /// A site may share either the home directories or those that jobs run in.
    pub fn new(listener: &ControlListener, plan: &LaunchPlan) -> CallbackLauncher {
        let contact_info = ContactInfo::new(listener, Vec::new()).to_bytes();
        let write = |folder| {
            let mut file =
                tempfile::Builder::new().prefix(".hawser-").rand_bytes(16).tempfile_in(folder).ok()?;
            // Some file systems give every file the same mode.
            file.as_file().metadata().ok().filter(|found| found.mode() & 0o077 == 0)?;
            file.write_all(&contact_info).ok()?;
            // Closing it is what sends it to an NFS server.
            Some(file.into_temp_path())
        };
        let folders = std::env::home_dir().into_iter().chain([plan.directory.clone()]);
        CallbackLauncher { files: folders.filter_map(write).collect(), contact_info }
    }

    pub fn start(&self, plan: &LaunchPlan, host: usize, open_files: Rlimit) -> Result<DaemonHandle> {
        let mut words = plan.login(host)?;
        words.extend(["call".into(), host.to_string().into(), fingerprint(&self.contact_info).into()]);
        words.extend(self.files.iter().map(|file| HEXLOWER.encode(file.as_os_str().as_bytes()).into()));
        let command = AgentCommand { words, is_agent: true }.command(open_files);
        let (agent, mut talk) = Agent::start(command, plan.launch_method.name().into())
            .with_context(|| plan.cannot_start(host))?;
        // The socket's buffer takes it all, whether or not the agent reads.
        _ = talk.write_all(&self.contact_info).and(talk.shutdown(Shutdown::Write));
        DaemonHandle::awaiting_call((agent, talk))
    }
}
