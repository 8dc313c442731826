//! How many hosts a job has, and which ranks are on each.

use std::fmt;
use std::str::FromStr;

/// Each has an address of its own in one /24.
const MAX_HOSTS: usize = 240;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Layout {
    pub hosts: usize,
    /// On each host.
    pub ranks: usize,
    /// If not, they are placed in blocks.
    pub is_round_robin: bool,
}

impl Layout {
    pub const fn blocks(hosts: usize, ranks: usize) -> Self {
        Self { hosts, ranks, is_round_robin: false }
    }

    pub const fn round_robin(hosts: usize, ranks: usize) -> Self {
        Self { hosts, ranks, is_round_robin: true }
    }

    pub fn size(self) -> usize {
        self.hosts * self.ranks
    }

    pub fn host_of(self, rank: usize) -> usize {
        if self.is_round_robin { rank % self.hosts } else { rank / self.ranks }
    }
}

impl FromStr for Layout {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let shape = text.strip_suffix(":round-robin");
        let numbers = shape.unwrap_or(text).split_once('x');
        match numbers.map(|(hosts, ranks)| (hosts.parse(), ranks.parse())) {
            Some((Ok(hosts @ 2..=MAX_HOSTS), Ok(ranks @ 1..))) => {
                Ok(Self { hosts, ranks, is_round_robin: shape.is_some() })
            }
            _ => Err(format!("a layout is like 4x16 or 4x8:round-robin, with 2 to {MAX_HOSTS} hosts")),
        }
    }
}

impl fmt::Display for Layout {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let placement = if self.is_round_robin { ", round-robin" } else { "" };
        write!(formatter, "{} x {}{placement}", self.hosts, self.ranks)
    }
}
