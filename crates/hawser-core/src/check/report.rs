//! Mistakes, and telling the user of them.

use std::fmt::Display;
use std::process::{Command, Stdio};
use std::sync::Arc;

use hawser_boot::OnMistake;
use hawser_sys::process::tell_user;
use rustc_hash::FxHashSet;
use serde::{Deserialize, Serialize};

use crate::runtime::{abort, launcher};

pub(super) const NEW_LINE: &str = "\n        ";

/// A file, and the address that the linker gave an instruction in it.
pub(super) type Place = (String, u64);

/// A place from which a rank calls a procedure.
#[derive(Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(super) struct Caller {
    pub rank: u32,
    /// Among that rank's.
    pub number: u32,
    pub call: String,
    pub place: Option<Place>,
}

pub(super) type Site = Arc<Caller>;

/// Another process reads the debug information, which keeps that code out of every rank.
pub(super) fn ask_helper(words: &[&str]) -> Option<String> {
    let helper = hawser_boot::tree_of_library().ok()?.join("bin/hawser");
    let mut command = Command::new(helper);
    command.args(words).env_clear().stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::null());
    let mut child = command.spawn().ok()?;
    let answer = std::io::read_to_string(child.stdout.take()?);
    // The program may collect the exit status itself, so only the output counts.
    _ = child.wait();
    answer.ok().filter(|answer| !answer.is_empty())
}

/// The function and the line, as far as they can be found.
pub(super) fn name_place((file, address): &Place) -> String {
    ask_helper(&["source-line", file, &address.to_string()])
        .unwrap_or_else(|| format!("{address:#x} in {file}"))
}

impl Caller {
    /// The call and its source line.
    pub fn name(&self) -> String {
        let from = self.place.as_ref().map(|place| format!(" from {}", name_place(place)));
        format!("{}{}", self.call, from.unwrap_or_default())
    }

    pub fn line(&self, deed: &str) -> String {
        format!("{NEW_LINE}rank {}: {} {deed}", self.rank, self.name())
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Kind {
    TypeMismatch,
    CollectiveMismatch,
    BufferMismatch,
    BufferOverlap,
    BufferChanged,
    OneSidedEpoch,
    OneSidedConflict,
    LeakedRequest,
    LeakedHandle,
    UnreceivedMessage,
    BufferedSend,
}

impl Kind {
    /// What `hawser explain` and the manual call it.
    fn id(self) -> &'static str {
        match self {
            Self::TypeMismatch => "type-mismatch",
            Self::CollectiveMismatch => "collective-mismatch",
            Self::BufferMismatch => "buffer-mismatch",
            Self::BufferOverlap => "buffer-overlap",
            Self::BufferChanged => "buffer-changed",
            Self::OneSidedEpoch => "one-sided-epoch",
            Self::OneSidedConflict => "one-sided-conflict",
            Self::LeakedRequest => "leaked-request",
            Self::LeakedHandle => "leaked-handle",
            Self::UnreceivedMessage => "unreceived-message",
            Self::BufferedSend => "buffered-send",
        }
    }
}

pub(super) struct Mistake {
    kind: Kind,
    what: &'static str,
    calls: Vec<(Site, String)>,
    /// The job could only hang or go astray after it.
    is_fatal: bool,
}

impl Mistake {
    pub fn new(kind: Kind, what: &'static str) -> Self {
        Self { kind, what, calls: Vec::new(), is_fatal: false }
    }

    /// Adds a call that has a part in it, and what that call does.
    pub fn with(mut self, site: &Site, deed: impl Display) -> Self {
        self.calls.push((site.clone(), deed.to_string()));
        self
    }

    pub fn fatal(self) -> Self {
        Self { is_fatal: true, ..self }
    }

    pub fn text(&self) -> String {
        let calls: String = self.calls.iter().map(|(site, deed)| site.line(deed)).collect();
        format!("check found {}: {}.{calls}", self.kind.id(), self.what)
    }
}

pub(super) struct Reporter {
    policy: OnMistake,
    told: FxHashSet<(Kind, Vec<Site>)>,
}

impl Reporter {
    pub fn new(policy: OnMistake) -> Self {
        Self { policy, told: FxHashSet::default() }
    }

    pub fn tell(&mut self, mistake: Mistake) {
        if mistake.is_fatal {
            abort(1, &mistake.text());
        }
        if self.policy == OnMistake::End {
            abort(1, &format!("{}{NEW_LINE}With HAWSER_CHECK=warn the job would go on.", mistake.text()));
        }
        if self.told.insert((mistake.kind, mistake.calls.iter().map(|(site, _)| site.clone()).collect())) {
            let (rank, host) = (launcher().rank(), launcher().host_name());
            tell_user(&format!("hawser: rank {rank} on {host}: {}\n", mistake.text()));
        }
    }
}
