//! The one table of `HAWSER_*` settings. It feeds the parser, `mpirun`'s check and `hawser info`.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::num::NonZeroUsize;
use std::sync::Mutex;
use std::time::Duration;

use crate::{BootError, DeviceList};

/// A row of the table, for showing to users.
pub struct Setting {
    pub name: &'static str,
    pub default: &'static str,
    pub help: &'static str,
}

/// What the program has set through the tool interface, which comes before the environment.
static WRITTEN: Mutex<BTreeMap<&str, OsString>> = Mutex::new(BTreeMap::new());

fn lookup(name: &str) -> Option<OsString> {
    WRITTEN.lock().unwrap().get(name).cloned().or_else(|| std::env::var_os(name))
}

impl Setting {
    pub fn value(&self) -> OsString {
        lookup(self.name).filter(|value| !value.is_empty()).unwrap_or(self.default.into())
    }

    pub fn set(&self, value: &str) -> Result<(), BootError> {
        Settings::from_lookup(|name| (name == self.name).then(|| value.into()))?;
        WRITTEN.lock().unwrap().insert(self.name, value.into());
        Ok(())
    }
}

macro_rules! settings {
    ($($field:ident: $kind:ty = $name:literal, $default:literal, $help:literal;)*) => {
        #[derive(Clone, Debug, PartialEq)]
        pub struct Settings {
            $(#[doc = $help] pub $field: $kind,)*
        }

        pub const SETTINGS: &[Setting] = &[$(Setting { name: $name, default: $default, help: $help },)*];

        impl Settings {
            /// Reads every setting through `variable`. One that is unset or blank has its default.
            pub fn from_lookup(variable: impl Fn(&str) -> Option<OsString>) -> Result<Settings, BootError> {
                Ok(Settings { $($field: read($name, variable($name), $default)?,)* })
            }
        }
    };
}

settings! {
    report: bool = "HAWSER_REPORT", "0",
        "Print, once per job, the transports and devices used and the bytes that each carried.";
    transports: Transports = "HAWSER_TRANSPORTS", "shm,rdma,tcp",
        "The transports that ranks may use, within one host too: any list of shm, rdma and tcp.";
    devices: DeviceList = "HAWSER_DEVICES", "all",
        "The RDMA ports and TCP interfaces or subnets that ranks may use; after a ^, those that they may not.";
    // Queue pairs for this many take about 8 MiB, and sockets stay within the usual limit on descriptors.
    connections: NonZeroUsize = "HAWSER_CONNECTIONS", "384",
        "How many network connections a rank keeps before it closes idle ones.";
    patience: Duration = "HAWSER_PATIENCE", "120",
        "For how many seconds to keep trying when no path leads to a host, before the job is ended.";
}

impl Settings {
    pub fn from_env() -> Result<Settings, BootError> {
        Settings::from_lookup(lookup)
    }
}

impl Default for Settings {
    fn default() -> Settings {
        Settings::from_lookup(|_| None).expect("every default in the table parses")
    }
}

fn read<T: Value>(name: &'static str, given: Option<OsString>, default: &str) -> Result<T, BootError> {
    let value = given.unwrap_or_default().to_string_lossy().into_owned();
    let text = if value.trim().is_empty() { default } else { value.trim() };
    T::parse(text).map_err(|reason| BootError::BadSetting { name, value, reason })
}

/// A type that a setting can have. The error says what to write instead.
trait Value: Sized {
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

/// The transports that a job may use. At least one is allowed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Transports {
    pub shm: bool,
    pub rdma: bool,
    pub tcp: bool,
}

impl Value for Transports {
    fn parse(text: &str) -> Result<Transports, String> {
        const ADVICE: &str = "list any of shm, rdma and tcp, separated by commas";
        let none = Transports { shm: false, rdma: false, tcp: false };
        let mut allowed = none;
        for word in text.split([',', ';', ' ', '\t']).filter(|word| !word.is_empty()) {
            match word.to_lowercase().as_str() {
                "shm" => allowed.shm = true,
                "rdma" => allowed.rdma = true,
                "tcp" => allowed.tcp = true,
                _ => return Err(format!("there is no transport {word:?}; {ADVICE}")),
            }
        }
        if allowed == none { Err(ADVICE.into()) } else { Ok(allowed) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with(name: &str, value: &str) -> Result<Settings, BootError> {
        Settings::from_lookup(|asked| (asked == name).then(|| value.into()))
    }

    #[test]
    fn unset_or_blank_means_silent_with_every_transport() {
        let settings = with("HAWSER_TRANSPORTS", " ").unwrap();
        assert_eq!(settings, Settings::default());
        assert!(!settings.report);
        assert_eq!(settings.transports, Transports { shm: true, rdma: true, tcp: true });
    }

    #[test]
    fn letter_case_and_spaces_do_not_matter() {
        let transports = with("HAWSER_TRANSPORTS", " TCP , Shm,\r").unwrap().transports;
        assert_eq!(transports, Transports { shm: true, rdma: false, tcp: true });
        assert!(with("HAWSER_REPORT", "Yes ").unwrap().report);
    }

    #[test]
    fn patience_is_a_bounded_number_of_seconds() {
        assert_eq!(Settings::default().patience, Duration::from_secs(120));
        assert_eq!(with("HAWSER_PATIENCE", "2.5 s").unwrap().patience, Duration::from_millis(2500));
        for bad in ["0", "-1", "nan", "inf", "1e9", "2m", "500ms"] {
            assert!(with("HAWSER_PATIENCE", bad).is_err(), "{bad}");
        }
    }

    #[test]
    fn a_bad_value_is_named_with_its_setting() {
        let error = with("HAWSER_TRANSPORTS", "shm,ib").unwrap_err().to_string();
        assert!(error.contains("HAWSER_TRANSPORTS") && error.contains("\"ib\""), "{error}");
        assert!(with("HAWSER_TRANSPORTS", ",").is_err());
        assert!(with("HAWSER_REPORT", "maybe").is_err());
    }
}
