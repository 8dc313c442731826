//! The process table: maps the processes of all connected jobs to local peer numbers.
//!
//! The ranks of this job are the first peers. A process of another job gets the next free number when it is first
//! heard of. So a [`Peer`] means nothing outside this process, and messages carry a [`ProcessName`] instead.

use std::sync::{Mutex, MutexGuard};

use hawser_proto::Peer;
use hmac_sha256::HMAC;
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use super::handshake::Secret;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct ProcessName {
    pub job: u64,
    pub rank: u32,
}

/// What a process of another job needs in order to dial this one.
#[derive(Clone, Serialize, Deserialize)]
pub struct BusinessCard {
    pub(super) secret: Secret,
    pub(super) address: Vec<u8>,
}

pub struct ProcessTable {
    pub(super) secret: Secret,
    job: u64,
    size: u32,
    /// The secrets of this job's ranks, as they become known. `None` if all share ours.
    secrets: Option<Mutex<FxHashMap<Peer, Secret>>>,
    others: Mutex<Others>,
}

#[derive(Default)]
struct Others {
    entries: Vec<(ProcessName, Option<BusinessCard>)>,
    indices: FxHashMap<ProcessName, usize>,
}

impl ProcessTable {
    /// For a job of `size` ranks that share `secret`.
    pub fn new(secret: Secret, size: u32) -> Self {
        let digest = HMAC::mac("job", secret);
        let job = u64::from_le_bytes(*digest.first_chunk().expect("a digest has 32 bytes"));
        Self { secret, job, size, secrets: None, others: Mutex::default() }
    }

    /// For a job whose nodes each have a secret. Its `Directory` must call [`Self::add_secret`] with each address.
    pub fn with_node_secret(secret: Secret, job: u64, size: u32) -> Self {
        Self { secret, job, size, secrets: Some(Mutex::default()), others: Mutex::default() }
    }

    pub fn add_secret(&self, rank: Peer, secret: Secret) {
        if let Some(secrets) = &self.secrets {
            secrets.lock().expect("no thread panics with the lock").insert(rank, secret);
        }
    }

    /// What a dial to `peer` must prove, if that is known yet.
    pub(super) fn secret_of(&self, peer: Peer) -> Option<Secret> {
        match (self.card_of(peer), &self.secrets) {
            (Some(card), _) => card.ok().map(|card| card.secret),
            (None, Some(secrets)) => {
                secrets.lock().expect("no thread panics with the lock").get(&peer).copied()
            }
            (None, None) => Some(self.secret),
        }
    }

    pub fn job(&self) -> u64 {
        self.job
    }

    pub fn has_other_jobs(&self) -> bool {
        !self.others().entries.is_empty()
    }

    pub fn name_of(&self, peer: Peer) -> ProcessName {
        match peer.0.checked_sub(self.size) {
            None => ProcessName { job: self.job, rank: peer.0 },
            Some(index) => self.others().entries[index as usize].0,
        }
    }

    pub fn peer_named(&self, name: ProcessName) -> Peer {
        if name.job == self.job {
            return Peer(name.rank);
        }
        let Others { entries, indices } = &mut *self.others();
        let index = indices.entry(name).or_insert_with(|| {
            entries.push((name, None));
            entries.len() - 1
        });
        Peer(self.size + *index as u32)
    }

    /// The card of the rank of this job whose endpoint has `address`.
    pub fn card(&self, address: Vec<u8>) -> BusinessCard {
        BusinessCard { secret: self.secret, address }
    }

    pub fn add_card(&self, name: ProcessName, card: BusinessCard) {
        if let Some(index) = self.peer_named(name).0.checked_sub(self.size) {
            self.others().entries[index as usize].1 = Some(card);
        }
    }

    pub(super) fn own_rank(&self, rank: u32) -> Option<Peer> {
        (rank < self.size).then_some(Peer(rank))
    }

    /// Other processes of the job of `peer`, which is not ours, that can be dialled. Its neighbours come first.
    pub(super) fn same_job_as(&self, peer: Peer, most: usize) -> Vec<Peer> {
        let (of, others) = (self.name_of(peer), self.others());
        let mut known = Vec::from_iter(others.entries.iter().zip(self.size..));
        known.retain(|((name, card), _)| name.job == of.job && *name != of && card.is_some());
        known.sort_by_key(|((name, _), _)| name.rank.abs_diff(of.rank));
        known.into_iter().take(most).map(|(_, number)| Peer(number)).collect()
    }

    /// `None` for a rank of this job. An error for a process that has dialled us before its business card has come.
    pub(super) fn card_of(&self, peer: Peer) -> Option<std::io::Result<BusinessCard>> {
        let card = self.others().entries[peer.0.checked_sub(self.size)? as usize].1.clone();
        Some(card.ok_or_else(|| std::io::Error::other("it has not been introduced")))
    }

    fn others(&self) -> MutexGuard<'_, Others> {
        self.others.lock().expect("no thread panics with the lock")
    }
}
