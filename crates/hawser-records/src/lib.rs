//! What jobs leave on disk, as JSON. Ranks write it, and `hawser` reads it, perhaps many releases later.
//!
//! So a field is never renamed, removed or given another meaning, and a new one has a default. A reader passes over
//! fields that it does not know. A format's `version` rises only if older readers would be misled, and then every
//! earlier version must still be read. `docs/reference/formats.md` describes each field.

#![forbid(unsafe_code)]

pub mod event;
pub mod profile;

use serde::Deserialize;
use serde::de::DeserializeOwned;

/// Why a record cannot be read.
#[derive(Debug, PartialEq)]
pub enum Unreadable {
    /// It has this version, which only a later release knows.
    TooNew(u32),
    Malformed(String),
}

impl std::fmt::Display for Unreadable {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::TooNew(version) => {
                write!(out, "its format has version {version}, which needs a later Hawser")
            }
            Self::Malformed(cause) => out.write_str(cause),
        }
    }
}

impl std::error::Error for Unreadable {}

fn parse<T: DeserializeOwned>(json: &[u8], latest: u32, version: fn(&T) -> u32) -> Result<T, Unreadable> {
    #[derive(Deserialize)]
    struct Versioned {
        version: u32,
    }
    match serde_json::from_slice(json) {
        Ok(record) if version(&record) <= latest => Ok(record),
        Ok(record) => Err(Unreadable::TooNew(version(&record))),
        Err(error) => Err(match serde_json::from_slice(json) {
            Ok(Versioned { version }) if version > latest => Unreadable::TooNew(version),
            _ => Unreadable::Malformed(error.to_string()),
        }),
    }
}
