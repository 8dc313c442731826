//! Revoking a communicator. Each rank that hears of it tells its neighbours, and others in place of any that die.

use std::rc::Rc;

use hawser_proto::{Peer, Result};
use rustc_hash::FxHashSet;

use super::Message;
use super::tree::neighbours;
use crate::comm::{Comm, Context};
use crate::{CommId, Engine, Group};

pub(super) struct Revocation {
    everyone: Group,
    rank: usize,
    told: FxHashSet<Peer>,
    /// Those of them that cannot pass it on.
    strangers: FxHashSet<Peer>,
}

impl Engine {
    /// Makes all communication on `comm` fail, at every member, but for agreeing and shrinking. It waits for nobody.
    pub fn revoke(&mut self, comm: CommId) -> Result<()> {
        let comm = self.comms.get(comm)?.clone();
        if !comm.is_revoked.get() {
            let (everyone, context) = (comm.members.everyone.clone(), comm.context.get().0);
            let [told, strangers] = Default::default();
            let revocation = Revocation { everyone, rank: comm.rank_in_union(), told, strangers };
            self.recovery.revocations.insert(context, revocation);
            self.spread_revocation(context);
            self.revoke_here(&comm);
        }
        Ok(())
    }

    pub(super) fn revoke_here(&mut self, comm: &Comm) {
        self.comms.mark_revoked(comm.id);
        self.p2p.state.has_faults = true;
        let error = comm.revocation().expect("it has just been revoked");
        self.coll().interrupt_all_on(comm, &error);
        self.p2p.interrupt(|request| Rc::ptr_eq(&request.comm, comm), &error);
        self.coll().poll();
        self.drop_messages_of(comm.context.get());
    }

    /// They would count against the unexpected queue for good.
    pub(crate) fn drop_messages_of(&mut self, context: Context) {
        (context.point_to_point()..=context.leaders())
            .for_each(|traffic| self.p2p.state.drop_eager_messages(traffic));
        self.p2p.run_deferred();
    }

    fn spread_revocation(&mut self, context: u64) {
        let Some(Revocation { everyone, rank, strangers, .. }) = self.recovery.revocations.get(&context)
        else {
            return;
        };
        let listens = |rank| !self.is_gone(everyone.at(rank)) && !strangers.contains(&everyone.at(rank));
        let ranks = neighbours(*rank, everyone.size(), listens);
        for peer in Vec::from_iter(ranks.into_iter().map(|rank| everyone.at(rank))) {
            if self.recovery.revocations.get_mut(&context).is_some_and(|it| it.told.insert(peer)) {
                self.tell(peer, &Message::Revoked { context });
            }
        }
    }

    pub(super) fn spread_revocations_past(&mut self, dead: &[Peer]) {
        let revocations = self.recovery.revocations.iter();
        let cut =
            revocations.filter(|(_, revocation)| dead.iter().any(|peer| revocation.told.contains(peer)));
        for context in Vec::from_iter(cut.map(|(context, _)| *context)) {
            self.spread_revocation(context);
        }
    }

    pub(super) fn pass_over(&mut self, stranger: Peer, context: u64) {
        if let Some(revocation) = self.recovery.revocations.get_mut(&context) {
            revocation.strangers.insert(stranger);
            self.spread_revocation(context);
        }
    }

    pub(super) fn accept_revocation(&mut self, from: Peer, context: u64) {
        if self.recovery.revocations.contains_key(&context) {
            return;
        }
        match self.comms.with_context(Context(context)).map(|comm| comm.id) {
            Some(comm) => self.revoke(comm).expect("it has just been found"),
            None => {
                self.recovery.revoked_early.insert(context);
                self.p2p.state.has_faults = true;
                self.tell(from, &Message::Stranger { context });
            }
        }
    }

    /// Revokes the communicators that were made only after the news had come. Returns whether there were any.
    pub(crate) fn catch_up_on_revocations(&mut self) -> bool {
        let early = &mut self.recovery.revoked_early;
        let due = self.comms.all().filter(|comm| !early.is_empty() && early.remove(&comm.context.get().0));
        let due = Vec::from_iter(due.map(|comm| comm.id));
        due.iter().for_each(|comm| self.revoke(*comm).expect("it has just been found"));
        !due.is_empty()
    }
}
