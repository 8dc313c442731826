//! How a daemon gets in touch with `mpirun`: over its input and output, or else by calling back.
//!
//! One `srun` starts all daemons, so its streams cannot be their logins, and `pbs_tmrsh` carries none.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{IsTerminal, Read, stdin, stdout};
use std::os::fd::AsFd;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use data_encoding::HEXLOWER;
use hawser_boot::wire;
use rustix::fs::{FileType, Mode, OFlags, fstat, open};

use crate::contact_info::{ContactInfo, fingerprint};
use crate::control;
use crate::framed::Framed;
use crate::poller::Poller;

const LARGEST_FILE: u64 = 1 << 20;
const LONGEST_TRY: Duration = Duration::from_secs(30);
/// How long to wait for `mpirun` to answer the greeting.
const LONGEST_SILENCE: Duration = Duration::from_secs(20);

/// The connection, and a name for it. The arguments are none, `call` in a step, or `call HOST FINGERPRINT FILE...`.
pub fn reach_mpirun(arguments: &[OsString]) -> Result<(Framed, String)> {
    let connection = match arguments {
        [] => return Ok((log_in()?, "the login".into())),
        [_] => {
            let contact_info = read(stdin())?.context("srun has passed on no word from mpirun")?;
            let node = std::env::var("SLURMD_NODENAME").context("Slurm has not set SLURMD_NODENAME")?;
            let host = contact_info.hosts.iter().find(|(_, name)| *name == node);
            contact_info
                .call(host.with_context(|| format!("{node} is not one of the job's hosts"))?.0, LONGEST_TRY)?
        }
        [_, _] => bail!("only mpirun may start this"),
        [_, host, expected, files @ ..] => {
            let host =
                host.to_str().and_then(|host| host.parse().ok()).context("only mpirun may start this")?;
            find_contact_info(expected, files)?.call(host, LONGEST_TRY)?
        }
    };
    Ok((connection.wire, connection.name))
}

/// Whether our input has something, or has ended, within `limit`.
fn has_input(limit: Duration) -> Result<bool> {
    let (input, mut poller) = (stdin(), Poller::new());
    poller.readable(input.as_fd(), ());
    poller.until(Some(Instant::now() + limit));
    Ok(!poller.wait()?.is_empty())
}

/// Whether our output goes to a file or to `/dev/null`, and so not to `mpirun`.
pub(super) fn is_mute() -> bool {
    let kind = fstat(stdout()).map(|status| FileType::from_raw_mode(status.st_mode));
    matches!(kind, Ok(FileType::RegularFile | FileType::CharacterDevice)) && !stdout().is_terminal()
}

fn log_in() -> Result<Framed> {
    // mpirun writes only after our greeting, so readable input can only be its end: the agent carries no streams.
    if has_input(Duration::ZERO)? || is_mute() {
        std::process::exit(control::UNHEARD.into());
    }
    let mut login = super::greet_on_stdio()?;
    match login.receive(Some(Instant::now() + LONGEST_SILENCE))? {
        Some(()) => Ok(login),
        None => std::process::exit(control::UNHEARD.into()),
    }
}

/// The files' names are in hexadecimal, which passes through an agent with or without a shell.
fn find_contact_info(expected: &OsStr, files: &[OsString]) -> Result<ContactInfo> {
    let decode =
        |word: &OsStr| Some(PathBuf::from(OsString::from_vec(HEXLOWER.decode(word.as_bytes()).ok()?)));
    let files = Vec::from_iter(files.iter().filter_map(|word| decode(word)));
    // Opening a named pipe would wait for a writer.
    let open = |file| open(file, OFlags::RDONLY | OFlags::NONBLOCK | OFlags::CLOEXEC, Mode::empty()).ok();
    for file in files.iter().filter_map(open) {
        let mut bytes = Vec::new();
        _ = File::from(file).take(LARGEST_FILE).read_to_end(&mut bytes);
        if *expected == *fingerprint(&bytes)
            && let Some(contact_info) = read(&bytes[..])?
        {
            return Ok(contact_info);
        }
    }
    let passed = if has_input(LONGEST_SILENCE)? { read(stdin())? } else { None };
    passed.with_context(|| {
        format!(
            "the agent carries no input, and {} cannot read any of {files:?}; \
             run mpirun in a directory that all hosts share",
            hawser_sys::process::host_name()
        )
    })
}

fn read(mut source: impl Read) -> Result<Option<ContactInfo>> {
    let Ok(theirs) = wire::read::<String>(&mut source) else { return Ok(None) };
    let (here, ours) = (hawser_sys::process::host_name(), control::protocol_version());
    ensure!(
        ours == theirs,
        "{here} has Hawser {ours} and mpirun's host has {theirs}; install the same on both"
    );
    Ok(wire::read(source).ok())
}
