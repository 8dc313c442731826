//! The gate, which keeps `MPI_Win_lock_all` and exclusive locks apart.
//!
//! Taking every rank's lock would cost a message for each, and taking them as they are needed can deadlock. So a
//! window's rank 0 hands out passes of one kind at a time: shared ones, which stand for all the locks, or exclusive
//! ones, with which a rank may ask for exclusive locks. A rank keeps its pass until it is recalled, so a program
//! that uses one kind asks once.

use std::collections::BTreeSet;
use std::time::Duration;

use hawser_proto::Result;

use super::LockKind;
use super::queue::{FIRST_INSISTENCE, Queue};
use super::traffic::Job;
use super::wire::Verb;
use crate::engine::inbox::Inbox;
use crate::{Engine, WinId};

pub(super) const KEEPER: i32 = 0;

/// At the keeper.
#[derive(Default)]
pub(super) struct Gate {
    kind: Option<LockKind>,
    holders: BTreeSet<i32>,
    is_recalling: bool,
    queue: Queue,
}

#[derive(Default)]
pub(super) struct Pass {
    /// What has been asked for.
    kind: Option<LockKind>,
    is_granted: bool,
    is_recalled: bool,
    /// The epochs that rest on it.
    users: usize,
    /// How many of them have begun since the recall.
    latecomers: u32,
}

impl Inbox {
    pub(super) fn accept_at_gate(&mut self, id: WinId, rank: i32, verb: Verb, waited: Duration) {
        let window = &mut self.windows.table[id.0];
        let (gate, pass) = (&mut window.gate, &mut window.pass);
        match verb {
            Verb::AskShared => gate.queue.join(rank, LockKind::Shared),
            Verb::AskExclusive => gate.queue.join(rank, LockKind::Exclusive),
            Verb::Return => _ = gate.holders.remove(&rank),
            Verb::InsistAtGate if gate.kind.is_some_and(|kind| gate.queue.may_pass(rank, kind, waited)) => {
                self.admit(id)
            }
            Verb::InsistAtGate => {}
            Verb::Admitted => return (pass.is_granted, pass.is_recalled) = (true, false),
            _ => {
                // A recall may have crossed with the return of its pass.
                pass.is_recalled = pass.is_granted;
                return self.return_if_recalled(id);
            }
        }
        self.keep_gate(id);
    }

    fn keep_gate(&mut self, id: WinId) {
        let gate = &mut self.windows.table[id.0].gate;
        let Some((_, wanted)) = gate.queue.first() else { return };
        if gate.holders.is_empty() || gate.kind == Some(wanted) {
            (gate.kind, gate.is_recalling) = (Some(wanted), false);
            self.admit(id);
        }
        let gate = &mut self.windows.table[id.0].gate;
        if gate.queue.first().is_some() && !std::mem::replace(&mut gate.is_recalling, true) {
            gate.holders.clone().into_iter().for_each(|holder| self.tell(id, holder, Verb::Recall));
        }
    }

    /// Lets in all who wait for the kind that is out.
    fn admit(&mut self, id: WinId) {
        let gate = &mut self.windows.table[id.0].gate;
        let admitted = gate.kind.map_or(Vec::new(), |kind| gate.queue.serve_all(kind, || true));
        gate.holders.extend(&admitted);
        let is_recalling = gate.is_recalling;
        for rank in admitted {
            self.tell(id, rank, Verb::Admitted);
            if is_recalling {
                self.tell(id, rank, Verb::Recall);
            }
        }
    }

    fn return_if_recalled(&mut self, id: WinId) {
        let pass = &mut self.windows.table[id.0].pass;
        if pass.is_recalled && pass.users == 0 {
            *pass = Pass::default();
            self.tell(id, KEEPER, Verb::Return);
        }
    }

    fn tell(&mut self, id: WinId, rank: i32, verb: Verb) {
        self.order(id, rank, Job::Send(verb, Vec::new()));
    }
}

impl Engine {
    /// Counts one more user of a pass of `kind`, and asks for one if need be. False while the other kind is in use.
    /// To keep a recalled pass for longer, a caller must have `waited` as if it insisted.
    pub fn claim_pass(
        &mut self,
        id: WinId,
        kind: LockKind,
        waited: impl FnOnce() -> Duration,
    ) -> Result<bool> {
        let pass = &mut self.inbox.windows.get(id)?.pass;
        if pass.kind == Some(kind) {
            if pass.is_recalled && waited() < FIRST_INSISTENCE * (pass.latecomers + 1) {
                return Ok(false);
            }
            (pass.users, pass.latecomers) = (pass.users + 1, pass.latecomers + u32::from(pass.is_recalled));
        } else if pass.users > 0 {
            return Ok(false);
        } else {
            if std::mem::replace(pass, Pass { kind: Some(kind), users: 1, ..Pass::default() }).is_granted {
                self.inbox.tell(id, KEEPER, Verb::Return);
            }
            self.inbox.tell(
                id,
                KEEPER,
                if kind == LockKind::Shared { Verb::AskShared } else { Verb::AskExclusive },
            );
            self.do_chores();
        }
        Ok(true)
    }

    pub fn has_pass(&mut self, id: WinId) -> Result<bool> {
        Ok(self.inbox.windows.get(id)?.pass.is_granted)
    }

    pub fn is_pass_recalled(&mut self, id: WinId) -> Result<bool> {
        Ok(self.inbox.windows.get(id)?.pass.is_recalled)
    }

    /// Claims a pass only if it is at hand.
    pub fn try_claim_pass(&mut self, id: WinId, kind: LockKind) -> Result<bool> {
        let pass = &mut self.inbox.windows.get(id)?.pass;
        let is_at_hand = pass.is_granted && pass.kind == Some(kind);
        pass.users += usize::from(is_at_hand);
        Ok(is_at_hand)
    }

    /// Call it once the epoch's accesses are complete.
    pub fn leave_pass(&mut self, id: WinId) -> Result<()> {
        self.inbox.windows.get(id)?.pass.users -= 1;
        self.inbox.return_if_recalled(id);
        self.do_chores();
        Ok(())
    }
}
