//! Permits, which keep `MPI_Win_lock_all` and exclusive locks apart.
//!
//! Taking every rank's lock would cost a message for each, and taking them as they are needed can deadlock. So a
//! window's rank 0, its *coordinator*, hands out permits of one kind at a time: shared ones, which stand for all the
//! locks, or exclusive ones, with which a rank may ask for exclusive locks. A rank keeps its permit until it is
//! recalled, so a program that uses one kind asks once.

use std::collections::BTreeSet;
use std::time::Duration;

use hawser_proto::Result;

use super::lock_queue::{FIRST_INSISTENCE, LockQueue};
use super::traffic::Followup;
use super::wire::Opcode;
use super::{LockKind, Rma, Windows};
use crate::objects::WinId;

pub(super) const COORDINATOR: i32 = 0;

/// At rank 0.
#[derive(Default)]
pub(super) struct Coordinator {
    kind: Option<LockKind>,
    holders: BTreeSet<i32>,
    is_recalling: bool,
    queue: LockQueue,
}

#[derive(Default)]
pub(super) struct Permit {
    /// What has been asked for.
    kind: Option<LockKind>,
    is_granted: bool,
    is_recalled: bool,
    /// The epochs that rest on it.
    users: usize,
    /// How many of them have begun since the recall.
    latecomers: u32,
}

impl Windows {
    pub(super) fn accept_permit_frame(&mut self, id: WinId, rank: i32, opcode: Opcode, waited: Duration) {
        let window = &mut self.table[id.0];
        let (coordinator, permit) = (&mut window.coordinator, &mut window.permit);
        match opcode {
            Opcode::AskShared => coordinator.queue.join(rank, LockKind::Shared),
            Opcode::AskExclusive => coordinator.queue.join(rank, LockKind::Exclusive),
            Opcode::Return => _ = coordinator.holders.remove(&rank),
            Opcode::InsistOnPermit
                if coordinator
                    .kind
                    .is_some_and(|kind| coordinator.queue.may_overtake(rank, kind, waited)) =>
            {
                self.admit(id)
            }
            Opcode::InsistOnPermit => {}
            Opcode::Admitted => return (permit.is_granted, permit.is_recalled) = (true, false),
            _ => {
                // A recall may have crossed with the return of its permit.
                permit.is_recalled = permit.is_granted;
                return self.return_if_recalled(id);
            }
        }
        self.coordinate(id);
    }

    fn coordinate(&mut self, id: WinId) {
        let coordinator = &mut self.table[id.0].coordinator;
        let Some((_, wanted)) = coordinator.queue.first() else { return };
        if coordinator.holders.is_empty() || coordinator.kind == Some(wanted) {
            (coordinator.kind, coordinator.is_recalling) = (Some(wanted), false);
            self.admit(id);
        }
        let coordinator = &mut self.table[id.0].coordinator;
        if coordinator.queue.first().is_some() && !std::mem::replace(&mut coordinator.is_recalling, true) {
            coordinator.holders.clone().into_iter().for_each(|holder| self.tell(id, holder, Opcode::Recall));
        }
    }

    /// Grants a permit to all who wait for the kind that is in use.
    fn admit(&mut self, id: WinId) {
        let coordinator = &mut self.table[id.0].coordinator;
        let admitted = coordinator.kind.map_or(Vec::new(), |kind| coordinator.queue.serve_all(kind, || true));
        coordinator.holders.extend(&admitted);
        let is_recalling = coordinator.is_recalling;
        for rank in admitted {
            self.tell(id, rank, Opcode::Admitted);
            if is_recalling {
                self.tell(id, rank, Opcode::Recall);
            }
        }
    }

    fn return_if_recalled(&mut self, id: WinId) {
        let permit = &mut self.table[id.0].permit;
        if permit.is_recalled && permit.users == 0 {
            *permit = Permit::default();
            self.tell(id, COORDINATOR, Opcode::Return);
        }
    }

    fn tell(&mut self, id: WinId, rank: i32, opcode: Opcode) {
        self.defer(id, rank, Followup::Send(opcode, Vec::new()));
    }
}

impl Rma<'_> {
    /// Counts one more user of a permit of `kind`, and asks for one if need be. False while the other kind is in use.
    /// A permit that has been recalled takes a new user only once that has `waited` for a while, so that it does return.
    pub fn claim_permit(&mut self, id: WinId, kind: LockKind, waited: Duration) -> Result<bool> {
        let permit = &mut self.windows.get(id)?.permit;
        if permit.kind == Some(kind) {
            if permit.is_recalled && waited < FIRST_INSISTENCE * (permit.latecomers + 1) {
                return Ok(false);
            }
            (permit.users, permit.latecomers) =
                (permit.users + 1, permit.latecomers + u32::from(permit.is_recalled));
        } else if permit.users > 0 {
            return Ok(false);
        } else {
            if std::mem::replace(permit, Permit { kind: Some(kind), users: 1, ..Permit::default() })
                .is_granted
            {
                self.windows.tell(id, COORDINATOR, Opcode::Return);
            }
            self.windows.tell(
                id,
                COORDINATOR,
                if kind == LockKind::Shared { Opcode::AskShared } else { Opcode::AskExclusive },
            );
        }
        Ok(true)
    }

    pub fn has_permit(&mut self, id: WinId) -> Result<bool> {
        let window = self.windows.get(id)?;
        window.unless_hopeless(window.permit.is_granted)
    }

    pub fn is_permit_recalled(&mut self, id: WinId) -> Result<bool> {
        Ok(self.windows.get(id)?.permit.is_recalled)
    }

    /// Claims a permit only if this rank has one of that kind already.
    pub fn try_claim_permit(&mut self, id: WinId, kind: LockKind) -> Result<bool> {
        let permit = &mut self.windows.get(id)?.permit;
        let is_at_hand = permit.is_granted && permit.kind == Some(kind);
        permit.users += usize::from(is_at_hand);
        Ok(is_at_hand)
    }

    /// Call it once the epoch's accesses are complete.
    pub fn leave_permit(&mut self, id: WinId) -> Result<()> {
        self.windows.get(id)?.permit.users -= 1;
        self.windows.return_if_recalled(id);
        Ok(())
    }
}
