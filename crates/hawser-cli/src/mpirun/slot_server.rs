//! Hands out free slots to spawned jobs.
//!
//! The first `mpirun` is the server. Each `mpirun` that `MPI_Comm_spawn` starts, at any depth, is a client. A lease
//! lasts as long as its connection, so a job that ends frees its slots.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use super::hosts::Host;
use super::placement::MAX_RANKS_PER_HOST;
use crate::contact_info::ContactInfo;
use crate::framed::Framed;

/// The host number by which a spawned job's `mpirun` identifies itself to our listener.
pub const CALLER: usize = usize::MAX;
const PATIENCE: Duration = Duration::from_secs(10);

#[derive(Serialize, Deserialize)]
enum SlotRequest {
    /// The answer is a [`Assignment`], or the reason why there is no room.
    Reserve(usize),
    /// The hosts of a job that has named its own, one for each rank.
    Took(Vec<String>),
}

/// Hosts, each with its number of ranks.
pub type Assignment = Vec<(Host, u32)>;

struct SlotTable {
    hosts: Vec<Host>,
    /// For each host, its slots, the ranks of the first job, and those of spawned jobs.
    slots: Vec<u32>,
    own: Vec<u32>,
    spawned: Vec<u32>,
}

impl SlotTable {
    /// Free slots first. Beyond those, each free slot takes a second rank, and so on: a job that has only just
    /// disconnected still holds its slots, and the next then gets the same.
    fn reserve(&self, count: usize) -> Result<Vec<u32>, String> {
        let (mut dealt, mut left) = (vec![0; self.hosts.len()], count as u32);
        let free =
            Vec::from_iter(self.slots.iter().zip(&self.own).map(|(slots, own)| slots.saturating_sub(*own)));
        for weights in [&free, &self.slots] {
            let room = |host: usize, dealt: u32| {
                let most = self.hosts[host].max_slots.unwrap_or(u32::MAX).min(MAX_RANKS_PER_HOST);
                most.saturating_sub(self.own[host] + self.spawned[host] + dealt)
            };
            let (mut open, mut round) =
                (Vec::from_iter((0..dealt.len()).filter(|host| weights[*host] > 0)), 1);
            while left > 0 && !open.is_empty() {
                open.retain(|&host| {
                    let allowed =
                        weights[host].saturating_mul(round).saturating_sub(self.spawned[host] + dealt[host]);
                    let taken = allowed.min(room(host, dealt[host])).min(left);
                    (dealt[host], left) = (dealt[host] + taken, left - taken);
                    room(host, dealt[host]) > 0
                });
                round += 1;
            }
        }
        match left {
            0 => Ok(dealt),
            _ => Err(format!("{left} ranks find no room: a host takes at most its max_slots")),
        }
    }

    fn count(&self, names: &[String]) -> Vec<u32> {
        let positions =
            HashMap::<&str, usize>::from_iter(self.hosts.iter().map(|host| &host.name[..]).zip(0..));
        let mut counts = vec![0; self.hosts.len()];
        names.iter().filter_map(|name| positions.get(&name[..])).for_each(|host| counts[*host] += 1);
        counts
    }

    fn kvs(&mut self, held: &mut Vec<u32>, new: Vec<u32>) {
        self.spawned.iter_mut().zip(&new).for_each(|(spawned, ranks)| *spawned += ranks);
        self.spawned
            .iter_mut()
            .zip(std::mem::replace(held, new))
            .for_each(|(spawned, ranks)| *spawned -= ranks);
    }
}

pub struct SlotServer(Arc<Mutex<SlotTable>>);

impl SlotServer {
    /// `placements` has the host of each rank of the first job.
    pub fn new(hosts: Vec<Host>, slots: Vec<u32>, placements: impl Iterator<Item = usize>) -> SlotServer {
        let (mut own, spawned) = (vec![0; hosts.len()], vec![0; hosts.len()]);
        placements.for_each(|host| own[host] += 1);
        SlotServer(Arc::new(Mutex::new(SlotTable { hosts, slots, own, spawned })))
    }

    /// For a rank of the first job that has died, so that a replacement can have its slot.
    pub fn free_one(&self, host: usize) {
        self.0.lock().expect("a panic ends the job").own[host] -= 1;
    }

    /// For a host that is lost.
    pub fn withdraw(&self, host: usize) {
        self.0.lock().expect("a panic ends the job").slots[host] = 0;
    }

    /// Serves one client on a thread. If none can be started, the client stays on its own host.
    pub fn serve(&self, mut wire: Framed) {
        let table = self.0.clone();
        _ = std::thread::Builder::new().spawn(move || {
            let (lock, mut held) = (|| table.lock().expect("a panic ends the job"), Vec::new());
            while let Ok(Some(request)) = wire.receive(None) {
                let mut table = lock();
                let counts = match request {
                    SlotRequest::Took(names) => table.count(&names),
                    SlotRequest::Reserve(count) => {
                        let counts = table.reserve(count);
                        let pair = |counts: Vec<u32>| {
                            table.hosts.iter().cloned().zip(counts).filter(|(_, ranks)| *ranks > 0)
                        };
                        wire.send(&counts.clone().map(|counts| Assignment::from_iter(pair(counts))));
                        counts.unwrap_or_default()
                    }
                };
                table.kvs(&mut held, counts);
            }
            lock().kvs(&mut held, Vec::new());
        });
    }
}

/// A spawned job's slots, which are freed when this connection closes.
pub struct SlotLease(Framed);

impl SlotLease {
    pub fn open(slot_server: &ContactInfo) -> Result<SlotLease> {
        Ok(SlotLease(slot_server.call(CALLER, PATIENCE)?.wire))
    }

    /// Asks for `count` slots. `None` if the slot server does not answer.
    pub fn reserve(&mut self, count: usize) -> Result<Option<Assignment>> {
        self.0.send(&SlotRequest::Reserve(count));
        let answer = self.0.receive::<Result<Assignment, String>>(Some(Instant::now() + PATIENCE));
        answer
            .ok()
            .flatten()
            .transpose()
            .map_err(anyhow::Error::msg)
            .context("the parent job's hosts are full")
    }

    pub fn note(&mut self, names: Vec<String>) {
        self.0.send(&SlotRequest::Took(names));
        self.0.flush();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn free_slots_fill_first_and_then_again_in_the_same_measure() {
        let hosts = vec![Host::named("a"), Host::named("b"), Host { max_slots: Some(3), ..Host::named("c") }];
        let mut table = SlotTable { hosts, slots: vec![2, 2, 3], own: vec![2, 1, 0], spawned: vec![0; 3] };
        assert_eq!([1, 4, 6].map(|count| table.reserve(count).unwrap()), [[0, 1, 0], [0, 1, 3], [0, 3, 3]]);
        let mut held = Vec::new();
        table.kvs(&mut held, vec![0, 1, 1]);
        assert_eq!(table.reserve(2).unwrap(), [0, 0, 2]);
        table.kvs(&mut held, Vec::new());
        assert_eq!(table.reserve(2).unwrap(), [0, 1, 1]);
        table.own = table.slots.clone();
        assert_eq!(table.reserve(3).unwrap(), [2, 1, 0]);
        assert!(table.reserve(10_000).unwrap_err().contains("max_slots"));
    }
}
