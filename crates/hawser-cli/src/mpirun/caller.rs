//! Starting a daemon that calls back, through an agent that need carry neither its input nor its output.
//!
//! The invitation goes to the agent's input, and in case that is lost, into files that only the user can read.

use std::io::Write;
use std::net::Shutdown;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;

use anyhow::{Context, Result};
use data_encoding::HEXLOWER;
use rustix::process::Rlimit;
use tempfile::TempPath;

use super::agent::Agent;
use super::link::Link;
use super::plan::Plan;
use crate::invitation::{Invitation, fingerprint};
use crate::session::Gate;
use crate::tunnel::Order;

/// Dropping it removes the files.
pub struct Caller {
    invitation: Vec<u8>,
    files: Vec<TempPath>,
}

impl Caller {
    /// A site may share either the home directories or those that jobs run in.
    pub fn new(gate: &Gate, plan: &Plan) -> Caller {
        let invitation = Invitation::new(gate, Vec::new()).to_bytes();
        let write = |folder| {
            let mut file =
                tempfile::Builder::new().prefix(".hawser-").rand_bytes(16).tempfile_in(folder).ok()?;
            // Some file systems give every file the same mode.
            file.as_file().metadata().ok().filter(|found| found.mode() & 0o077 == 0)?;
            file.write_all(&invitation).ok()?;
            // Closing it is what sends it to an NFS server.
            Some(file.into_temp_path())
        };
        let folders = std::env::home_dir().into_iter().chain([plan.directory.clone()]);
        Caller { files: folders.filter_map(write).collect(), invitation }
    }

    pub fn start(&self, plan: &Plan, host: usize, open_files: Rlimit) -> Result<Link> {
        let mut words = plan.login(host)?;
        words.extend(["call".into(), host.to_string().into(), fingerprint(&self.invitation).into()]);
        words.extend(self.files.iter().map(|file| HEXLOWER.encode(file.as_os_str().as_bytes()).into()));
        let command = Order { words, is_agent: true }.command(open_files);
        let (agent, mut talk) =
            Agent::start(command, plan.access.name().into()).with_context(|| plan.cannot_start(host))?;
        // The socket's buffer takes it all, whether or not the agent reads.
        _ = talk.write_all(&self.invitation).and(talk.shutdown(Shutdown::Write));
        Link::awaiting_call((agent, talk))
    }
}
