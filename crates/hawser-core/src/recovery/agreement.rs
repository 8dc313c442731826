//! Agreement: all ranks that live decide on one value, whoever dies meanwhile.
//!
//! Votes are merged on their way up a [`Tree`], whose root decides, and the decision goes back down. A call returns
//! as soon as it has the decision, so the rank keeps that for others who may yet need it, as in the early-returning
//! agreement of Herault and others (SC 2015).
//!
//! A rank whose parent dies reports to its new one: with its vote, or with the decision if it has that. So a new
//! root, which waits for all its children, decides afresh only if no rank that lives has a decision. Votes can be
//! merged any number of times. A second wave, up and down, lets all forget the decision once all have it.

use std::collections::{BTreeMap, BTreeSet};

use hawser_data::UserBuf;
use hawser_proto::{Peer, Result, error};
use serde::{Deserialize, Serialize};

use super::Message;
use super::tree::Tree;
use crate::comm::{Comm, Context, Members};
use crate::{CommId, Engine, RequestId, Status};

/// The communicator's context, and the agreement's number on it.
pub(super) type AgreementId = (u64, u64);

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Vote {
    /// The bitwise and of the flags of each group.
    flags: [i32; 2],
    dead: BTreeSet<usize>,
    /// The deaths that every voter has acknowledged.
    acknowledged: BTreeSet<usize>,
    /// The greatest that any has drawn, for a new communicator.
    context: u64,
}

impl Vote {
    fn merge(mut self, other: Vote) -> Vote {
        self.flags = [0, 1].map(|group| self.flags[group] & other.flags[group]);
        self.dead.extend(other.dead);
        self.acknowledged.retain(|rank| other.acknowledged.contains(rank));
        Vote { context: self.context.max(other.context), ..self }
    }
}

#[derive(Serialize, Deserialize)]
pub(super) enum Step {
    Vote(Vote),
    Decision(Vote),
    /// The sender has the decision, and so have all below it.
    Done,
    /// All have.
    Forget,
    /// To a new child, which may have heard that from its old parent, and would then never report.
    Adopted,
}

/// How far a rank has come with the one that it reports to.
#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Voted,
    Decided,
    Done,
}

enum Purpose {
    /// The `int` that gets the flag.
    Flag(UserBuf),
    /// The communicator that gets the members that live.
    Shrink(CommId),
}

/// This rank's own call.
struct Call {
    members: Members,
    rank: usize,
    /// Until it has ended.
    request: Option<(RequestId, Purpose)>,
}

#[derive(Default)]
pub(super) struct Agreement {
    /// Votes may come before it.
    call: Option<Call>,
    votes: Option<Vote>,
    decision: Option<Vote>,
    children: BTreeMap<Peer, Stage>,
    parent: Option<(Peer, Stage)>,
    /// Those that `Step::Adopted` has gone to or come from.
    adoptive: BTreeSet<Peer>,
}

/// Where this rank stands in an agreement's tree.
struct Place {
    dead: BTreeSet<usize>,
    parent: Option<Peer>,
    children: Vec<Peer>,
}

impl Call {
    fn place(&self, deaths: &[Peer]) -> Place {
        let everyone = &self.members.everyone;
        let dead = deaths.iter().filter_map(|peer| everyone.rank_of(*peer)).collect();
        let tree = Tree { size: everyone.size(), dead: &dead };
        let children = tree.children(self.rank).into_iter().map(|rank| everyone.at(rank)).collect();
        Place { parent: tree.parent(self.rank).map(|rank| everyone.at(rank)), children, dead }
    }
}

impl Agreement {
    fn count(&mut self, vote: Vote) {
        self.votes = self.votes.take().into_iter().chain([vote]).reduce(Vote::merge);
    }

    /// Returns what to send, and whether all ranks have the decision.
    fn advance(&mut self, place: &Place, awaits_done: bool) -> (Vec<(Peer, Step)>, bool) {
        let mut steps = Vec::new();
        let is_parent_new = place.parent != self.parent.map(|(peer, _)| peer);
        if self.decision.is_none() && place.children.iter().all(|child| self.children.contains_key(child)) {
            let votes = self.votes.as_mut().expect("this rank has voted");
            votes.dead.extend(&place.dead);
            match place.parent {
                None => self.decision = Some(votes.clone()),
                Some(parent) if is_parent_new => {
                    steps.push((parent, Step::Vote(votes.clone())));
                    self.parent = Some((parent, Stage::Voted));
                }
                Some(_) => {}
            }
        }
        let Some(decision) = &self.decision else { return (steps, false) };
        for (child, stage) in self.children.iter_mut().filter(|(_, stage)| **stage == Stage::Voted) {
            steps.push((*child, Step::Decision(decision.clone())));
            *stage = Stage::Decided;
        }
        if !awaits_done {
            return (steps, true);
        }
        for child in place.children.iter().filter(|child| !self.children.contains_key(child)) {
            steps.extend(self.adoptive.insert(*child).then_some((*child, Step::Adopted)));
        }
        let is_done = place.children.iter().all(|child| self.children.get(child) == Some(&Stage::Done));
        let Some(parent) = place.parent else { return (steps, is_done) };
        if is_parent_new {
            steps.push((parent, Step::Decision(decision.clone())));
            self.parent = Some((parent, Stage::Decided));
        }
        if is_done && self.parent.replace((parent, Stage::Done)) != Some((parent, Stage::Done)) {
            steps.push((parent, Step::Done));
        }
        (steps, false)
    }
}

impl Engine {
    /// Replaces the `int` in `flag` with the bitwise and of all members' flags, or of the other group's on an
    /// intercommunicator. That of a member which has died may be left out. If a member has died and not all have
    /// acknowledged that, the request also ends with an error, at all of them.
    pub fn start_agreement(&mut self, comm: CommId, flag: UserBuf) -> Result<RequestId> {
        let comm = self.comms.get(comm)?.clone();
        let number = comm.agreements.replace(comm.agreements.get() + 1);
        self.vote(&comm, number, Purpose::Flag(flag))
    }

    /// One on the world that takes no turn among the program's.
    pub(crate) fn start_own_agreement(&mut self, number: u64) -> Result<RequestId> {
        let world = self.comms.get(CommId::WORLD)?.clone();
        self.vote(&world, u64::MAX - number, Purpose::Flag(UserBuf::EMPTY))
    }

    /// Starts making a communicator of the members that live, which is usable once the request is done.
    pub fn start_shrink(&mut self, comm: CommId) -> Result<(CommId, RequestId)> {
        let (comm, context) = (self.comms.get(comm)?.clone(), self.comms.draw_context());
        let rest = self.comms.add(comm.members.clone(), context).expect("this process is a member");
        let number = comm.agreements.replace(comm.agreements.get() + 1);
        Ok((rest, self.vote(&comm, number, Purpose::Shrink(rest))?))
    }

    fn vote(&mut self, comm: &Comm, number: u64, purpose: Purpose) -> Result<RequestId> {
        let (members, mut flags) = (comm.members.clone(), [!0; 2]);
        if let Purpose::Flag(flag) = &purpose
            && let Ok(bytes) = flag.to_vec().try_into()
        {
            flags[usize::from(members.local().start > 0)] = i32::from_ne_bytes(bytes);
        }
        let acknowledged = self.p2p.state.deaths_in(comm).take(comm.acknowledged.get());
        let acknowledged = acknowledged.filter_map(|peer| members.everyone.rank_of(peer)).collect();
        let vote = Vote { flags, dead: BTreeSet::new(), acknowledged, context: self.comms.draw_context().0 };
        let (id, request) = ((comm.context.get().0, number), self.p2p().start_external(comm.id, false)?);
        let agreement = self.recovery.agreements.entry(id).or_default();
        agreement.call =
            Some(Call { members, rank: comm.rank_in_union(), request: Some((request, purpose)) });
        agreement.count(vote);
        self.advance_agreement(id);
        self.note(Vec::new());
        Ok(request)
    }

    pub(super) fn accept_step(&mut self, from: Peer, id: AgreementId, step: Step) {
        let agreements = &mut self.recovery.agreements;
        let agreement = match step {
            Step::Vote(_) => Some(agreements.entry(id).or_default()),
            // Nothing is decided without this rank's vote.
            _ => agreements.get_mut(&id).filter(|agreement| agreement.call.is_some()),
        };
        match (step, agreement) {
            (Step::Forget, None) => {}
            (_, None) => self.tell(from, &Message::Agreement(id, Step::Forget)),
            (Step::Forget, Some(_)) => self.forget_agreement(id, Some(from)),
            (Step::Adopted, Some(agreement)) => _ = agreement.adoptive.insert(from),
            (Step::Vote(vote), Some(agreement)) => {
                agreement.count(vote);
                agreement.children.insert(from, Stage::Voted);
            }
            (Step::Decision(decision), Some(agreement)) => {
                agreement.decision.get_or_insert(decision);
                if agreement.parent.is_none_or(|(parent, _)| parent != from) {
                    agreement.children.insert(from, Stage::Decided);
                }
            }
            (Step::Done, Some(agreement)) => _ = agreement.children.insert(from, Stage::Done),
        }
        self.advance_agreement(id);
    }

    pub(super) fn advance_agreements(&mut self) {
        for id in Vec::from_iter(self.recovery.agreements.keys().copied()) {
            self.advance_agreement(id);
        }
    }

    fn advance_agreement(&mut self, id: AgreementId) {
        let (Some(agreement), state) = (self.recovery.agreements.get_mut(&id), &self.p2p.state) else {
            return;
        };
        let Some(place) = agreement.call.as_ref().map(|call| call.place(&state.deaths)) else { return };
        let (steps, is_over) = agreement.advance(&place, state.tolerates_faults);
        let ended = agreement.decision.as_ref().zip(agreement.call.as_mut()).and_then(|(decision, call)| {
            Some((call.request.take()?, call.members.clone(), decision.clone()))
        });
        steps.into_iter().for_each(|(to, step)| self.tell(to, &Message::Agreement(id, step)));
        if let Some(((request, purpose), members, decision)) = ended {
            // They are given up before the poll returns, so the program finds them among the dead.
            self.recovery.reported.extend(decision.dead.iter().map(|rank| members.everyone.at(*rank)));
            let outcome = self.carry_out(purpose, &members, &decision).and(Ok(Status::EMPTY));
            self.p2p.complete_external(request, outcome).expect("the request is pending");
        }
        if is_over {
            self.forget_agreement(id, None);
        }
    }

    /// After a death the word to forget can come from below, so it is passed on in every direction.
    fn forget_agreement(&mut self, id: AgreementId, teller: Option<Peer>) {
        let agreement = self.recovery.agreements.remove(&id).filter(|_| self.tolerates_faults());
        let Some(Agreement { children, parent, mut adoptive, .. }) = agreement else { return };
        adoptive.extend(children.into_keys().chain(parent.map(|(parent, _)| parent)));
        for peer in adoptive.into_iter().filter(|peer| Some(*peer) != teller) {
            self.tell(peer, &Message::Agreement(id, Step::Forget));
        }
    }

    fn carry_out(&mut self, purpose: Purpose, members: &Members, decision: &Vote) -> Result<()> {
        match purpose {
            Purpose::Flag(flag) => {
                let group =
                    members.intercomm_ranges().map_or(0, |groups| usize::from(groups.remote.start > 0));
                flag.write_at(0, &decision.flags[group].to_ne_bytes()[..flag.len()]);
                let first = decision.dead.difference(&decision.acknowledged).next();
                first.map_or(Ok(()), |rank| {
                    Err(error!(
                        ProcFailed,
                        "member {rank} has died, and not every rank has acknowledged that"
                    ))
                })
            }
            Purpose::Shrink(comm) => {
                let rest = members.subset(|ranks| {
                    ranks
                        .filter(|rank| !decision.dead.contains(rank))
                        .map(|rank| members.everyone.at(rank))
                        .collect()
                });
                if rest.group.rank_of(self.me()).is_none() {
                    return Err(error!(ProcFailed, "all of one group of the intercommunicator have died"));
                }
                self.comms.redefine(comm, rest, Context(decision.context));
                Ok(())
            }
        }
    }

    /// Whether another rank may yet need a decision that this one has.
    pub fn holds_decisions(&self) -> bool {
        self.recovery.agreements.values().any(|agreement| agreement.decision.is_some())
    }

    /// The processes of other jobs that an agreement depends on. No launcher tells of their death.
    pub(crate) fn voters_in_other_jobs(&self) -> Vec<Peer> {
        let calls = self.recovery.agreements.values().filter_map(|agreement| agreement.call.as_ref());
        let places = calls.map(|call| call.place(&self.p2p.state.deaths));
        let voters = places.flat_map(|place| place.children.into_iter().chain(place.parent));
        voters.filter(|peer| self.p2p.is_live_in_other_job(*peer)).collect()
    }
}
