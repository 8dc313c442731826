//! Comparing the ranks' arguments to a collective.
//!
//! The collectives of a communicator take turns. For each, a rank tells the next one in a ring what it calls, so all
//! agree if every pair does. With lists of counts it also tells each receiver of its block. A blocking call waits for
//! those notes, and for a barrier, so that no rank acts on a call that differs.

use std::hash::{BuildHasher, Hash};

use hawser_data::{BuiltinOp, Signature};
use hawser_proto::Peer;
use rustc_hash::{FxBuildHasher, FxHashMap};
use serde::{Deserialize, Serialize};

use super::arguments::{Arguments, Data, Flow, Manner, Side};
use super::notes::Note;
use super::report::{Kind, Mistake, Site};
use super::requests::Transfer;
use super::{Check, with};
use crate::runtime::Mpi;
use crate::{Collective, CommId, Engine, Group, Subject};

#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(super) struct Meeting {
    context: u64,
    turn: u64,
    /// It is about the block that one rank has for another, and not about the call.
    is_block: bool,
}

/// What two ranks must agree on.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(super) struct Share {
    root: Option<i32>,
    /// The index of a predefined one. The program's own have no common name, and all come after those.
    op: Option<u32>,
    signature: Option<Signature>,
    /// A digest of the lengths of all blocks.
    lengths: Option<u64>,
}

/// The shares whose counterparts have yet to come, by the rank that sends one of each pair.
pub(super) type Meetings = FxHashMap<(Peer, Meeting), (Site, Share)>;

#[derive(Default)]
pub(super) struct Description {
    pub transfer: Transfer,
    share: Share,
    /// What this rank sends to, and expects from, single ranks.
    given: Vec<(usize, Signature)>,
    wanted: Vec<(usize, Signature)>,
}

fn name_op(op: u32) -> String {
    let builtin = BuiltinOp::ALL.get(op as usize).map(|op| format!("MPI_{op:?}").to_uppercase());
    builtin.unwrap_or("an operation of the program's".into())
}

fn difference(first: &(Site, Share), second: &(Site, Share), is_block: bool) -> Option<Mistake> {
    let mut both = [first, second];
    both.sort_by_key(|(site, _)| site.rank);
    let [(one_site, one), (other_site, other)] = both;
    let mistake = |what, deed: &dyn Fn(&Share) -> String| {
        Mistake::new(Kind::CollectiveMismatch, what).with(one_site, deed(one)).with(other_site, deed(other))
    };
    let has = |share: &Share| share.signature.map(|signature| format!("has {signature}")).unwrap_or_default();
    Some(if one_site.call.trim_end_matches("_c") != other_site.call.trim_end_matches("_c") {
        mistake("the ranks of a communicator call different collectives", &|_| "is its next one".into())
            .fatal()
    } else if one.root != other.root {
        let root = |share: &Share| format!("has root {}", share.root.unwrap_or_default());
        mistake("the ranks give a collective different roots", &root).fatal()
    } else if one.op != other.op {
        let op = |share: &Share| format!("has {}", share.op.map(name_op).unwrap_or_default());
        mistake("the ranks give a collective different operations", &op)
    } else if one.signature.zip(other.signature).is_some_and(|(one, other)| !one.fits(&other)) {
        match is_block {
            true => {
                mistake("a collective's block is sent with other counts or types than it is received", &has)
            }
            false => mistake("the ranks give a collective different counts or types", &has),
        }
    } else if one.lengths != other.lengths {
        mistake("the ranks give a collective different lists of counts", &|_| "has its own".into())
    } else {
        return None;
    })
}

/// The buffers of one side, and the signature of each rank's block, or just one if all are alike.
fn read_side(engine: &Engine, side: &Side, blocks: Option<usize>) -> Option<(Vec<Data>, Vec<Signature>)> {
    Some(match blocks.filter(|_| side.address.is_some()) {
        None => Default::default(),
        Some(blocks) if side.counts.is_some() => {
            let all = (0..blocks).map(|rank| side.block(engine, rank)).collect::<Option<Vec<_>>>()?;
            let signatures = all.iter().map(Data::signature).collect();
            (all, signatures)
        }
        Some(blocks) => {
            let all = side.items(engine, side.count.checked_mul(blocks as i64)?)?;
            let signature = all.datatype.signature(all.buffer.len() / blocks);
            (vec![all], vec![signature])
        }
    })
}

fn digest_of_lengths(lengths: impl Hash) -> Option<u64> {
    Some(FxBuildHasher.hash_one(lengths))
}

fn describe_reduce_scatter(
    engine: &Engine,
    arguments: &Arguments,
    rank: usize,
    size: usize,
) -> Option<Description> {
    let Arguments { send, receive, .. } = arguments;
    let counts = (0..size).map(|rank| receive.count_of(rank)).collect::<Option<Vec<_>>>()?;
    let total = counts.iter().try_fold(0i64, |sum, &count| sum.checked_add(count).filter(|_| count >= 0))?;
    let mut description = Description::default();
    let input = if send.address.is_some() { send } else { receive }.items(engine, total)?;
    description.share.signature = Some(input.signature());
    description.share.lengths = digest_of_lengths(&counts);
    description.transfer.reads.extend(send.address.and(Some(input)));
    description.transfer.writes.push(receive.items(engine, counts[rank])?);
    Some(description)
}

fn describe_data(
    engine: &Engine,
    arguments: &Arguments,
    flow: Flow,
    rank: usize,
    size: usize,
) -> Option<Description> {
    let root = arguments.root.unwrap_or(0) as usize;
    let (one, all, at_root) = (Some(1), Some(size), |blocks| (rank == root).then_some(blocks));
    let (sent_blocks, received_blocks) = match flow {
        Flow::Bare => return Some(Description::default()),
        Flow::ReduceScatter => return describe_reduce_scatter(engine, arguments, rank, size),
        Flow::Broadcast => (at_root(1), (rank != root).then_some(1)),
        Flow::Gather => (one, at_root(size)),
        Flow::Scatter => (at_root(size), one),
        Flow::Allgather => (one, all),
        Flow::Alltoall => (all, all),
        Flow::Reduce => (one, at_root(1)),
        Flow::Allreduce => (one, one),
        Flow::Exscan => (one, (rank > 0).then_some(1)),
    };
    let (reads, sent) = read_side(engine, &arguments.send, sent_blocks)?;
    let (writes, received) = read_side(engine, &arguments.receive, received_blocks)?;
    let mut description =
        Description { transfer: Transfer { reads, writes, ..Transfer::default() }, ..Default::default() };
    let Description { share, given, wanted, .. } = &mut description;
    let numbered = |signatures: &[Signature]| Vec::from_iter(signatures.iter().copied().enumerate());
    let first_for =
        |rank: usize, signatures: &[Signature]| Vec::from_iter(signatures.first().map(|&one| (rank, one)));
    match flow {
        _ if arguments.send.counts.is_none() && arguments.receive.counts.is_none() => {
            share.signature = sent.first().or(received.first()).copied();
            (*given, *wanted) = (first_for(rank, &sent), first_for(rank, &received));
        }
        Flow::Gather => (*given, *wanted) = (first_for(root, &sent), numbered(&received)),
        Flow::Scatter => (*given, *wanted) = (numbered(&sent), first_for(root, &received)),
        Flow::Allgather => {
            share.lengths = digest_of_lengths(Vec::from_iter(received.iter().map(|block| block.bytes)));
            let (own, previous) = (*sent.first().or(received.get(rank))?, (rank + size - 1) % size);
            *given = vec![((rank + 1) % size, own)];
            *wanted = vec![(previous, *received.get(previous)?)];
        }
        _ => {
            (*given, *wanted) =
                (numbered(if sent.is_empty() { &received } else { &sent }), numbered(&received))
        }
    }
    // A block that stays in place has only one side.
    let has_own = |blocks: &[(usize, Signature)]| blocks.iter().any(|(other, _)| *other == rank);
    if !has_own(given) || !has_own(wanted) {
        [given, wanted].into_iter().for_each(|blocks| blocks.retain(|(other, _)| *other != rank));
    }
    Some(description)
}

/// `None` for arguments that the call will refuse.
pub(super) fn describe(engine: &Engine, arguments: &Arguments, flow: Flow) -> Option<Description> {
    let comm = engine.comms.find(arguments.comm?)?;
    let size = comm.members.group.size();
    if comm.members.intercomm_ranges().is_some() {
        return Some(Description::default());
    }
    let is_reduction = matches!(flow, Flow::Reduce | Flow::Allreduce | Flow::Exscan | Flow::ReduceScatter);
    if arguments.root.is_some_and(|root| root as usize >= size)
        || is_reduction && engine.ops.commutes(arguments.op?).is_err()
    {
        return None;
    }
    let mut description = describe_data(engine, arguments, flow, comm.rank, size)?;
    description.share.root = arguments.root;
    description.share.op = arguments.op.map(|op| op.0.min(BuiltinOp::ALL.len() as u32));
    Some(description)
}

impl Check<'_> {
    /// Takes one of a pair of shares. `sender` is the rank that sends its share to the other.
    pub fn meet(&mut self, sender: Peer, meeting: Meeting, site: Site, share: Share) {
        match self.own.meetings.remove(&(sender, meeting)) {
            None => _ = self.own.meetings.insert((sender, meeting), (site, share)),
            Some(first) => difference(&first, &(site, share), meeting.is_block)
                .into_iter()
                .for_each(|it| self.report(it)),
        }
    }

    /// `None` if the checkers of its ranks do not talk: some are of another job, or it is revoked.
    fn take_turn(&mut self, comm: CommId) -> Option<(Meeting, Group, usize)> {
        let comm = self.engine.comms.find_unrevoked(comm)?;
        let (everyone, turn) = (&comm.members.everyone, comm.checked_turns.get());
        if turn == 0 && everyone.peers().any(|peer| self.engine.p2p.transports.is_of_other_job(peer)) {
            return None;
        }
        comm.checked_turns.set(turn + 1);
        Some((
            Meeting { context: comm.context.get().0, turn, is_block: false },
            everyone.clone(),
            comm.rank_in_union(),
        ))
    }

    fn exchange(
        &mut self,
        site: &Site,
        meeting: Meeting,
        given: Vec<(Peer, Share)>,
        wanted: &[(Peer, Share)],
    ) {
        for (to, share) in given {
            let site = self.introduce(to, site);
            self.send_note(to, &Note::Collective { site, meeting, share });
        }
        wanted.iter().for_each(|&(from, share)| self.meet(from, meeting, site.clone(), share));
        self.read_notes();
    }
}

/// Returns once the shares of `senders` have been compared with this rank's.
fn await_shares(mpi: &mut Mpi, comm: CommId, meeting: Meeting, senders: &[(Peer, Share)]) {
    for &(sender, _) in senders {
        _ = mpi.wait_on(Subject::Peer(sender), |mpi| {
            let is_hopeless = mpi.comms.find_unrevoked(comm).is_none();
            let is_due = with(mpi, |check| {
                check.read_notes();
                check.own.meetings.contains_key(&(sender, meeting))
            });
            Ok((is_hopeless || is_due != Some(true)).then_some(()))
        });
    }
}

/// Compares this rank's call with the others'.
pub(super) fn compare(mpi: &mut Mpi, site: &Site, comm: CommId, description: &Description, manner: Manner) {
    let Some((call, everyone, rank)) = with(mpi, |check| check.take_turn(comm)).flatten() else { return };
    let (size, share, is_blocking) = (everyone.size(), description.share, manner == Manner::Blocking);
    let [next, previous] = [rank + 1, rank + size - 1].map(|rank| (everyone.at(rank % size), share));
    with(mpi, |check| {
        if is_blocking {
            check.begin_era((call.context, everyone.at(0).0, call.turn));
        }
        check.exchange(site, call, vec![next], &[previous]);
    });
    if is_blocking {
        await_shares(mpi, comm, call, &[previous]);
        // The program's own call will meet the same failure.
        _ = mpi.collective(comm, Collective::Barrier);
    }
    let [given, wanted] = [&description.given, &description.wanted].map(|blocks| {
        let share_of = |signature| Share { signature: Some(signature), ..share };
        Vec::from_iter(blocks.iter().map(|&(rank, signature)| (everyone.at(rank), share_of(signature))))
    });
    let block = Meeting { is_block: true, ..call };
    with(mpi, |check| check.exchange(site, block, given, &wanted));
    if is_blocking {
        await_shares(mpi, comm, block, &wanted);
    }
}
