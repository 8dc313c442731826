//! The types that settings have, and how each is written.

use std::num::NonZeroUsize;
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::DeviceList;

/// The error says what to write instead.
pub(super) trait Value: Sized {
    fn parse(text: &str) -> Result<Self, String>;
}

impl Value for bool {
    fn parse(text: &str) -> Result<bool, String> {
        match text.to_lowercase().as_str() {
            "1" | "y" | "yes" | "on" | "true" => Ok(true),
            "0" | "n" | "no" | "off" | "false" => Ok(false),
            _ => Err("use 1 or 0".into()),
        }
    }
}

/// Whether `text` turns a switch off.
pub fn is_off(text: &str) -> bool {
    bool::parse(text.trim()) == Ok(false)
}

impl Value for String {
    fn parse(text: &str) -> Result<String, String> {
        Ok(text.into())
    }
}

impl Value for DeviceList {
    fn parse(text: &str) -> Result<DeviceList, String> {
        Ok(DeviceList::parse(text))
    }
}

impl Value for NonZeroUsize {
    fn parse(text: &str) -> Result<NonZeroUsize, String> {
        text.parse().map_err(|_| "give a whole number above 0".into())
    }
}

impl Value for Option<NonZeroUsize> {
    fn parse(text: &str) -> Result<Option<NonZeroUsize>, String> {
        match text.eq_ignore_ascii_case("auto") {
            true => Ok(None),
            false => NonZeroUsize::parse(text).map(Some).map_err(|advice| advice + ", or auto"),
        }
    }
}

/// A number up to `MAX`, or `auto`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Auto<const MAX: u16>(pub Option<u16>);

impl<const MAX: u16> Value for Auto<MAX> {
    fn parse(text: &str) -> Result<Self, String> {
        let text = text.to_lowercase();
        match text.strip_prefix("0x").map_or(text.parse(), |digits| u16::from_str_radix(digits, 16)) {
            Ok(number) if number <= MAX => Ok(Auto(Some(number))),
            _ if text == "auto" => Ok(Auto(None)),
            _ => Err(format!("give a number from 0 to {MAX}, or auto")),
        }
    }
}

impl Value for Duration {
    fn parse(text: &str) -> Result<Duration, String> {
        /// Over eleven days, and far from overflowing a deadline.
        const MAX_SECONDS: f64 = 1e6;
        match text.trim_end_matches(['s', 'S', ' ']).parse() {
            Ok(seconds @ 1.0..=MAX_SECONDS) => Ok(Duration::from_secs_f64(seconds)),
            _ => Err(format!("give a number of seconds from 1 to {MAX_SECONDS}")),
        }
    }
}

impl Value for Option<Duration> {
    fn parse(text: &str) -> Result<Option<Duration>, String> {
        match text.eq_ignore_ascii_case("auto") {
            true => Ok(None),
            false => Duration::parse(text).map(Some).map_err(|advice| advice + ", or auto"),
        }
    }
}

/// Which network paths carry our checksums.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Checksums {
    /// Those whose adapters keep no CRC of their own from end to end.
    Auto,
    All,
    Off,
}

impl Value for Checksums {
    fn parse(text: &str) -> Result<Checksums, String> {
        match (text.to_lowercase().as_str(), bool::parse(text)) {
            ("auto", _) => Ok(Checksums::Auto),
            ("all", _) | (_, Ok(true)) => Ok(Checksums::All),
            (_, Ok(false)) => Ok(Checksums::Off),
            _ => Err("use auto, all or off".into()),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum OnDeadlock {
    End,
    Warn,
    Off,
}

impl Value for OnDeadlock {
    fn parse(text: &str) -> Result<OnDeadlock, String> {
        match (text.to_lowercase().as_str(), bool::parse(text)) {
            ("end" | "abort", _) | (_, Ok(true)) => Ok(OnDeadlock::End),
            ("warn", _) => Ok(OnDeadlock::Warn),
            (_, Ok(false)) => Ok(OnDeadlock::Off),
            _ => Err("use end, warn or off".into()),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum OnMistake {
    End,
    Warn,
    Off,
}

impl Value for OnMistake {
    fn parse(text: &str) -> Result<OnMistake, String> {
        Ok(match OnDeadlock::parse(text).map_err(|_| "use 1, warn or 0")? {
            OnDeadlock::End => OnMistake::End,
            OnDeadlock::Warn => OnMistake::Warn,
            OnDeadlock::Off => OnMistake::Off,
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum InitialErrhandler {
    Fatal,
    Abort,
    Return,
}

impl InitialErrhandler {
    pub fn name(self) -> &'static str {
        match self {
            Self::Fatal => "mpi_errors_are_fatal",
            Self::Abort => "mpi_errors_abort",
            Self::Return => "mpi_errors_return",
        }
    }

    /// Open MPI takes the last word alone too.
    pub fn named(text: &str) -> Option<Self> {
        let text = text.to_lowercase();
        let is_meant =
            |handler: &Self| handler.name() == text || handler.name().rsplit('_').next() == Some(&text);
        [Self::Fatal, Self::Abort, Self::Return].into_iter().find(is_meant)
    }
}

impl Value for InitialErrhandler {
    fn parse(text: &str) -> Result<Self, String> {
        Self::named(text)
            .ok_or_else(|| "use mpi_errors_are_fatal, mpi_errors_abort or mpi_errors_return".into())
    }
}

/// A number of calls.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct TraceLength(pub usize);

impl Value for TraceLength {
    fn parse(text: &str) -> Result<TraceLength, String> {
        match text.parse() {
            Ok(calls @ ..=1_000_000) => Ok(TraceLength(calls)),
            _ => Err("give a number of calls from 0 to 1000000".into()),
        }
    }
}

/// Where link events are logged.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum EventSink {
    #[default]
    None,
    Folder(PathBuf),
    /// With its socket.
    Syslog(PathBuf),
}

impl Value for EventSink {
    fn parse(text: &str) -> Result<EventSink, String> {
        match text.strip_prefix("syslog:") {
            _ if text.is_empty() || is_off(text) => Ok(EventSink::None),
            _ if text == "syslog" => Ok(EventSink::Syslog("/dev/log".into())),
            _ if text.starts_with('/') => Ok(EventSink::Folder(text.into())),
            Some(socket) if socket.starts_with('/') => Ok(EventSink::Syslog(socket.into())),
            _ => Err("give the absolute path of a folder, syslog, or syslog:/PATH/OF/SOCKET".into()),
        }
    }
}

impl std::fmt::Display for EventSink {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::None => out.write_str("nowhere"),
            Self::Folder(path) | Self::Syslog(path) => write!(out, "{path:?}"),
        }
    }
}

/// The TCP ports to listen on. Port 0 leaves the choice to the kernel.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PortRange(pub RangeInclusive<u16>);

impl Value for PortRange {
    fn parse(text: &str) -> Result<PortRange, String> {
        let (low, high) = text.split_once(['-', ':']).unwrap_or((text, text));
        match (low.trim().parse(), high.trim().parse()) {
            (Ok(low @ 1..), Ok(high)) if low <= high => Ok(PortRange(low..=high)),
            _ if text.eq_ignore_ascii_case("any") => Ok(PortRange(0..=0)),
            _ => Err("give a range of ports, such as 50000-50999, or any".into()),
        }
    }
}

/// The transports that a job may use. At least one is allowed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Transports {
    pub shm: bool,
    /// Whatever suits the adapters and the job: reliable connections, datagrams, or libfabric.
    pub rdma: bool,
    /// Unreliable datagrams, however small the job.
    pub ud: bool,
    /// libfabric, with any provider.
    pub ofi: bool,
    pub tcp: bool,
}

impl Value for Transports {
    fn parse(text: &str) -> Result<Transports, String> {
        const ADVICE: &str = "list any of shm, rdma, ud, ofi and tcp, separated by commas";
        let none = Transports::default();
        let mut allowed = none;
        for word in words(text) {
            match word.to_lowercase().as_str() {
                "shm" => allowed.shm = true,
                "rdma" => allowed.rdma = true,
                "ud" => allowed.ud = true,
                "ofi" => allowed.ofi = true,
                "tcp" => allowed.tcp = true,
                _ => return Err(format!("there is no transport {word:?}; {ADVICE}")),
            }
        }
        if allowed == none { Err(ADVICE.into()) } else { Ok(allowed) }
    }
}

pub(super) fn words(list: &str) -> impl Iterator<Item = &str> {
    list.split([',', ';', ' ', '\t']).filter(|word| !word.is_empty())
}
