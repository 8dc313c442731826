//! The slots that spawned jobs take. The first `mpirun` keeps the book, and each that `MPI_Comm_spawn` starts, at
//! whatever depth, calls it. A claim lasts as long as its connection, so a job that ends frees its slots.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use super::hosts::Host;
use super::placement::MAX_RANKS_PER_HOST;
use crate::framed::Framed;
use crate::invitation::Invitation;

/// What a caller gives at the gate, where a daemon gives its host's number.
pub const CALLER: usize = usize::MAX;
const PATIENCE: Duration = Duration::from_secs(10);

#[derive(Serialize, Deserialize)]
enum Request {
    /// The answer is a [`Dealt`], or the reason why there is no room.
    Deal(usize),
    /// The hosts of a job that has named its own, one for each rank.
    Took(Vec<String>),
}

/// Hosts, each with its number of ranks.
pub type Dealt = Vec<(Host, u32)>;

struct Book {
    hosts: Vec<Host>,
    /// For each host, its slots, the ranks of the first job, and those of spawned jobs.
    slots: Vec<u32>,
    own: Vec<u32>,
    spawned: Vec<u32>,
}

impl Book {
    /// Free slots first. Beyond those, each free slot takes a second rank, and so on: a job that has only just
    /// disconnected still holds its slots, and the next then gets the same.
    fn deal(&self, count: usize) -> Result<Vec<u32>, String> {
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

    fn exchange(&mut self, held: &mut Vec<u32>, new: Vec<u32>) {
        self.spawned.iter_mut().zip(&new).for_each(|(spawned, ranks)| *spawned += ranks);
        self.spawned
            .iter_mut()
            .zip(std::mem::replace(held, new))
            .for_each(|(spawned, ranks)| *spawned -= ranks);
    }
}

pub struct Ledger(Arc<Mutex<Book>>);

impl Ledger {
    /// `seats` has the host of each rank of the first job.
    pub fn new(hosts: Vec<Host>, slots: Vec<u32>, seats: impl Iterator<Item = usize>) -> Ledger {
        let (mut own, spawned) = (vec![0; hosts.len()], vec![0; hosts.len()]);
        seats.for_each(|host| own[host] += 1);
        Ledger(Arc::new(Mutex::new(Book { hosts, slots, own, spawned })))
    }

    /// A caller that gets no thread keeps to its own host.
    pub fn serve(&self, mut wire: Framed) {
        let book = self.0.clone();
        _ = std::thread::Builder::new().spawn(move || {
            let (lock, mut held) = (|| book.lock().expect("a panic ends the job"), Vec::new());
            while let Ok(Some(request)) = wire.receive(None) {
                let mut book = lock();
                let counts = match request {
                    Request::Took(names) => book.count(&names),
                    Request::Deal(count) => {
                        let counts = book.deal(count);
                        let pair = |counts: Vec<u32>| {
                            book.hosts.iter().cloned().zip(counts).filter(|(_, ranks)| *ranks > 0)
                        };
                        wire.send(&counts.clone().map(|counts| Dealt::from_iter(pair(counts))));
                        counts.unwrap_or_default()
                    }
                };
                book.exchange(&mut held, counts);
            }
            lock().exchange(&mut held, Vec::new());
        });
    }
}

/// A spawned job's hold on its slots.
pub struct Claim(Framed);

impl Claim {
    pub fn open(ledger: &Invitation) -> Result<Claim> {
        Ok(Claim(ledger.call(CALLER, PATIENCE)?.wire))
    }

    /// With none, the ledger does not answer.
    pub fn deal(&mut self, count: usize) -> Result<Option<Dealt>> {
        self.0.send(&Request::Deal(count));
        let answer = self.0.receive::<Result<Dealt, String>>(Some(Instant::now() + PATIENCE));
        answer
            .ok()
            .flatten()
            .transpose()
            .map_err(anyhow::Error::msg)
            .context("the parent job's hosts are full")
    }

    pub fn note(&mut self, names: Vec<String>) {
        self.0.send(&Request::Took(names));
        self.0.flush();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn free_slots_fill_first_and_then_again_in_the_same_measure() {
        let hosts = vec![Host::named("a"), Host::named("b"), Host { max_slots: Some(3), ..Host::named("c") }];
        let mut book = Book { hosts, slots: vec![2, 2, 3], own: vec![2, 1, 0], spawned: vec![0; 3] };
        assert_eq!([1, 4, 6].map(|count| book.deal(count).unwrap()), [[0, 1, 0], [0, 1, 3], [0, 3, 3]]);
        let mut held = Vec::new();
        book.exchange(&mut held, vec![0, 1, 1]);
        assert_eq!(book.deal(2).unwrap(), [0, 0, 2]);
        book.exchange(&mut held, Vec::new());
        assert_eq!(book.deal(2).unwrap(), [0, 1, 1]);
        book.own = book.slots.clone();
        assert_eq!(book.deal(3).unwrap(), [2, 1, 0]);
        assert!(book.deal(10_000).unwrap_err().contains("max_slots"));
    }
}
