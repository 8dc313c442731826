//! Fault tolerance: deaths, revocation and agreement, as the User Level Failure Mitigation proposal has them.
//!
//! It takes every death that it is told of as certain, and reads nothing more from that process. Whoever tells it must
//! be sure: the launcher, the watch over the next rank, or the network. In the end every rank hears of every death.
//!
//! | file | holds |
//! |---|---|
//! | `deaths` | Taking a death in, passing it on, and what the program may ask about it. |
//! | `revocation` | Ending all communication on a communicator, at every member. |
//! | `agreement` | Deciding on one value whoever dies meanwhile, for `MPIX_Comm_agree` and `MPIX_Comm_shrink`. |
//! | `tree` | Whom each of those talks to. |
//!
//! Its messages are frames that take no part in matching. Any thread that polls handles them.

mod agreement;
mod deaths;
mod revocation;
mod tree;

use std::collections::BTreeMap;
use std::time::Duration;

use hawser_proto::Peer;
use rustc_hash::{FxHashMap, FxHashSet};
use serde::{Deserialize, Serialize};

use self::agreement::{Agreement, AgreementId, Step};
use self::revocation::Revocation;
use crate::Engine;

/// Between two rounds of [`Engine::review_faults`].
const REVIEW_GAP: Duration = Duration::from_millis(5);

/// A context names a communicator, and ranks are among both of its groups.
#[derive(Serialize, Deserialize)]
enum Message {
    Died {
        context: u64,
        ranks: Vec<usize>,
    },
    Revoked {
        context: u64,
    },
    /// The answer of a rank that has freed the communicator or has yet to make it, and so cannot pass that on.
    Stranger {
        context: u64,
    },
    Agreement(AgreementId, Step),
}

/// How the ranks of a job hear of a death.
#[derive(Clone, Copy, PartialEq)]
pub enum Tidings {
    /// The launcher tells each of them.
    FromLauncher,
    /// One of them finds out, and they tell each other.
    FromRanks,
}

#[derive(Default)]
pub(crate) struct Recovery {
    tidings: Option<Tidings>,
    /// What has come of each peer's next message.
    unfinished: FxHashMap<Peer, Vec<u8>>,
    /// Peers that a message has called dead, and that are yet to be given up.
    reported: Vec<Peer>,
    /// How many of the deaths have been acted on.
    handled: usize,
    /// For each death, when a review first saw it.
    noticed_at: Vec<Duration>,
    next_review: Duration,
    /// By context. One outlasts its communicator, since a death may make it pass the news on again.
    revocations: BTreeMap<u64, Revocation>,
    /// The revoked contexts that no communicator of this rank has had.
    revoked_early: FxHashSet<u64>,
    agreements: BTreeMap<AgreementId, Agreement>,
}

impl Engine {
    /// From now on a death fails only the calls that depend on it. All processes that meet must choose alike.
    pub fn tolerate_faults(&mut self, tidings: Tidings) {
        (self.recovery.tidings, self.p2p.state.tolerates_faults) = (Some(tidings), true);
    }

    pub fn tolerates_faults(&self) -> bool {
        self.p2p.state.tolerates_faults
    }

    /// Ends the waits that no message will. A rank calls it now and then while it waits or polls.
    /// Returns whether it has done anything.
    #[inline]
    pub fn review_faults(&mut self, now: impl FnOnce() -> Duration) -> bool {
        self.p2p.state.has_faults && self.review_if_due(now())
    }

    #[cold]
    fn review_if_due(&mut self, now: Duration) -> bool {
        if now < self.recovery.next_review {
            return false;
        }
        self.recovery.next_review = now + REVIEW_GAP;
        self.catch_up_on_revocations() | self.interrupt_overdue(now)
    }

    fn tell(&mut self, to: Peer, message: &Message) {
        self.p2p.send_for_recovery(to, &postcard::to_allocvec(message).expect("a message can be encoded"));
    }

    fn is_gone(&self, peer: Peer) -> bool {
        self.p2p.state.failure_of(peer).is_some() || self.p2p.has_finalized(peer)
    }

    pub(crate) fn accept_recovery(&mut self, from: Peer, piece: Vec<u8>, is_last: bool) {
        let mut bytes = self.recovery.unfinished.remove(&from).unwrap_or_default();
        // An agreement is sound only if nothing that a rank has sent counts once its death is known.
        if self.p2p.state.failure_of(from).is_some() {
            return;
        }
        bytes.extend(piece);
        if !is_last {
            self.recovery.unfinished.insert(from, bytes);
            return;
        }
        match postcard::from_bytes(&bytes).expect("the peer's message is well formed") {
            Message::Died { context, ranks } => self.accept_deaths(context, &ranks),
            Message::Revoked { context } => self.accept_revocation(from, context),
            Message::Stranger { context } => self.pass_over(from, context),
            Message::Agreement(id, step) => self.accept_step(from, id, step),
        }
    }
}
