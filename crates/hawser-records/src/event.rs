//! A link event, as one host saw it. An event log has one on each line.

use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use crate::Unreadable;

pub const VERSION: u32 = 1;
/// How every record begins, which is how it is found in a line of syslog's.
pub const START: &str = "{\"hawser\":\"link-event\"";

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Format {
    #[default]
    #[serde(rename = "link-event")]
    LinkEvent,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Change {
    /// Traffic has left `port` for `moved_to`.
    FailedOver,
    /// Traffic is back on `port`.
    FailedBack,
    /// `port` has failed, and no other path works.
    Unreachable,
    /// Data has arrived on `port` with changed bytes.
    Damaged,
    /// One that a later release has added.
    #[default]
    #[serde(other)]
    Other,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct LinkEvent {
    pub hawser: Format,
    pub version: u32,
    /// RFC 3339, in UTC.
    pub time: String,
    pub job: String,
    /// The batch system's name for the job.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub batch_job: String,
    pub event: Change,
    pub host: String,
    /// The RDMA port or the interface of `host`.
    pub port: String,
    pub far_host: String,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub moved_to: String,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub cause: String,
}

impl LinkEvent {
    pub fn parse(json: &[u8]) -> Result<Self, Unreadable> {
        crate::parse(json, VERSION, |event: &Self| event.version)
    }

    pub fn to_json(&self) -> String {
        serde_json::to_string(self).expect("it holds only strings and numbers")
    }

    pub fn at(&self) -> Option<SystemTime> {
        humantime::parse_rfc3339(&self.time).ok()
    }

    pub fn is_fault(&self) -> bool {
        matches!(self.event, Change::FailedOver | Change::Unreachable | Change::Damaged)
    }
}

/// As [`LinkEvent::time`] has it.
pub fn stamp(time: SystemTime) -> String {
    humantime::format_rfc3339_millis(time.max(SystemTime::UNIX_EPOCH)).to_string()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// As the first release that had event logs wrote it. It must never be changed.
    const FIRST: &str = r#"{"hawser":"link-event","version":1,"time":"2027-01-02T09:00:00.250Z","job":"0a1b2c3d","batch_job":"4711","event":"failed_over","host":"node1","port":"mlx5_0:1","far_host":"node2","moved_to":"mlx5_1:1","cause":"port is down"}"#;

    #[test]
    fn version_1_is_read_and_written_as_it_first_was() {
        let event = LinkEvent::parse(FIRST.as_bytes()).unwrap();
        assert_eq!((event.to_json().as_str(), stamp(event.at().unwrap())), (FIRST, event.time.clone()));
        assert!(FIRST.starts_with(START) && event.is_fault());
    }

    #[test]
    fn new_fields_and_events_are_passed_over_but_a_new_version_is_refused() {
        let later = FIRST.replace("failed_over\"", "degraded\",\"lanes\":1");
        assert!(!LinkEvent::parse(later.as_bytes()).unwrap().is_fault());
        assert_eq!(LinkEvent::parse(br#"{"version":2,"host":7}"#), Err(Unreadable::TooNew(2)));
    }
}
