//! Telling a dead peer from a firewall, when connections to it are refused.
//!
//! Both refuse in the same way, so the peer counts as dead only if no *witness* says that it lives. A witness is
//! its daemon, which would have ended the job; its kernel, reached over another network; or another rank that can
//! connect to it, as in SWIM's indirect probe.

use std::sync::Arc;
use std::time::Duration;

use hawser_proto::Peer;

use super::client::{CONNECT_TIMEOUT, Client};
use super::handshake::Service;
use super::{ProcessName, Shared};
use crate::executor::{any, timeout};
use crate::lane::Lane;
use crate::rail::PeerStatus;

/// The timeout for trying the spare addresses of a silent host. It is short because every dial of an outage waits
/// for it, and the answer changes only the wording of a message.
const SPARE_ADDRESS_TIMEOUT: Duration = Duration::from_millis(250);
/// How many processes of another job are asked. Which of them share the peer's host is not known here.
const MAX_FOREIGN_WITNESSES: usize = 3;

impl Client {
    /// Judges the peer from the attempts' responses. Spare addresses are tried after silence only if a path
    /// `is_needed`.
    pub async fn peer_status(&self, is_needed: bool) -> PeerStatus {
        let responses = self.responses().clone();
        if responses.accepted {
            PeerStatus::Alive
        } else if responses.refused_by_host && !self.has_witness().await {
            PeerStatus::Dead
        } else if responses.refused_by_any {
            PeerStatus::Refuses
        } else if is_needed && self.is_open_elsewhere(SPARE_ADDRESS_TIMEOUT).await {
            PeerStatus::Alive
        } else {
            PeerStatus::Silent
        }
    }

    async fn is_open_elsewhere(&self, limit: Duration) -> bool {
        timeout(limit, self.connect(&self.spare_ips, false)).await.is_some_and(|outcome| outcome.is_ok())
    }

    async fn has_witness(&self) -> bool {
        let (Shared { processes, directory, .. }, peer) = (&*self.shared, self.peer.rank());
        let ProcessName { job, rank } = processes.name_of(peer);
        let witnesses = match job == processes.job() {
            true if directory.is_supervised() => return true,
            true => directory.witnesses(peer),
            false => processes.same_job_as(peer, MAX_FOREIGN_WITNESSES),
        };
        let says_so = |witness: Option<Peer>| async move {
            match witness {
                Some(witness) => self.shared.ask_witness(witness, rank).await,
                None => self.is_open_elsewhere(CONNECT_TIMEOUT).await,
            }
        };
        let questions = Vec::from_iter(witnesses.into_iter().map(Some).chain([None]).map(says_so));
        timeout(CONNECT_TIMEOUT, any(questions)).await == Some(true)
    }
}

impl Shared {
    /// Whether `witness` can connect to that rank of its job.
    async fn ask_witness(self: &Arc<Self>, witness: Peer, rank: u32) -> bool {
        let Ok(address) = self.address_of(witness).await else { return false };
        self.client(witness, 0, &address)
            .ask(Service::Witness { rank })
            .await
            .is_ok_and(|(_, reply)| reply.answer.is_ok())
    }

    /// Whether that rank of our job accepts a connection from here, which its kernel does even while it is stopped.
    pub(super) async fn can_reach(self: &Arc<Self>, rank: u32) -> bool {
        let Some(peer) = self.processes.own_rank(rank) else { return false };
        let Ok(address) = self.address_of(peer).await else { return false };
        let client = self.client(peer, 0, &address);
        client.connect(&client.ips, false).await.is_ok()
    }
}
