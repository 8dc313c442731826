//! Whether a peer that takes no call still lives.
//!
//! A firewall refuses exactly as the host of a dead process does. So a refusal stands only if nobody says otherwise:
//! not the peer's daemon, which would have ended the job, nor its kernel over another network, nor another rank.

use std::sync::Arc;
use std::time::Duration;

use hawser_proto::Peer;

use super::call::{CONNECT_TIMEOUT, Call};
use super::handshake::Errand;
use super::{Local, ProcessName};
use crate::lane::Lane;
use crate::rail::Presence;
use crate::tasks::{any, within};

/// Asking costs every round of an outage this long, and only words a message.
const GLANCE: Duration = Duration::from_millis(250);
/// Of another job, whose hosts are not known here.
const MAX_FOREIGN_WITNESSES: usize = 3;

impl Call {
    /// What the attempts have shown. Silence is worth a second opinion only if a path `is_needed`.
    pub async fn presence(&self, is_needed: bool) -> Presence {
        let heard = self.heard().clone();
        if heard.accepted {
            Presence::Answers
        } else if heard.refused && !self.is_vouched_for().await {
            Presence::Gone
        } else if heard.rebuffed {
            Presence::Refuses
        } else if is_needed && self.is_open_elsewhere(GLANCE).await {
            Presence::Answers
        } else {
            Presence::Silent
        }
    }

    async fn is_open_elsewhere(&self, limit: Duration) -> bool {
        within(limit, self.connect(&self.spare_ips, false)).await.is_some_and(|outcome| outcome.is_ok())
    }

    async fn is_vouched_for(&self) -> bool {
        let (Local { processes, directory, .. }, peer) = (&*self.local, self.peer.rank());
        let ProcessName { job, rank } = processes.name_of(peer);
        let witnesses = match job == processes.job() {
            true if directory.is_supervised() => return true,
            true => directory.witnesses(peer),
            false => processes.companions_of(peer, MAX_FOREIGN_WITNESSES),
        };
        let says_so = |witness: Option<Peer>| async move {
            match witness {
                Some(witness) => self.local.hear(witness, rank).await,
                None => self.is_open_elsewhere(CONNECT_TIMEOUT).await,
            }
        };
        let questions = Vec::from_iter(witnesses.into_iter().map(Some).chain([None]).map(says_so));
        within(CONNECT_TIMEOUT, any(questions)).await == Some(true)
    }
}

impl Local {
    /// Whether `witness` says that this rank of its job lives.
    async fn hear(self: &Arc<Self>, witness: Peer, rank: u32) -> bool {
        let Ok(address) = self.address_of(witness).await else { return false };
        self.call(witness, 0, &address)
            .ask(Errand::Witness { rank })
            .await
            .is_ok_and(|(_, reply)| reply.answer.is_ok())
    }

    /// Whether that rank of our job accepts a connection from here, which its kernel does even while it is stopped.
    pub(super) async fn can_reach(self: &Arc<Self>, rank: u32) -> bool {
        let Some(peer) = self.processes.own_rank(rank) else { return false };
        let Ok(address) = self.address_of(peer).await else { return false };
        let call = self.call(peer, 0, &address);
        call.connect(&call.ips, false).await.is_ok()
    }
}
