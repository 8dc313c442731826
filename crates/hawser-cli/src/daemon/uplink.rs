//! A daemon's place in the tree: it merges its children's batches with its own, and passes the replies back down.
//!
//! The tree only spares `mpirun` work, and nothing depends on it. What has gone to the parent is kept until `mpirun`
//! has replied. If that takes too long or the connection ends, it goes again over the daemon's own control link, as
//! does everything else until the parent is heard from.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::time::{Duration, Instant};

use hawser_net::wire_up::Secret;

use super::outbox::Parcel;
use super::parent::Parent;
use crate::control::{Launch, ToMpirun};
use crate::control_link::{Connection, ControlLink, Credentials, ListenAddress, Role, Sealed};
use crate::poller::{Poller, is_due};
use crate::report::{Answer, Batch, Question, Replies, Report, Update};

/// How long `mpirun`'s reply may take through the tree.
const REPLY_TIMEOUT: Duration = Duration::from_secs(2);
/// The longest that a report waits here for others to be merged with.
const LONGEST_WAIT: Duration = Duration::from_millis(100);
/// This much output is worth a message of its own.
const FULL_BYTES: usize = 16 << 10;

/// Children are numbered as they connect.
pub type ChildId = u64;

#[derive(Clone, Copy, PartialEq)]
pub enum TreeEvent {
    Parent(Option<usize>),
    Child(ChildId),
}

#[derive(Default)]
pub struct Uplink {
    /// This host's number and the job's secret. Only a remote host has them.
    member: Option<(usize, Secret)>,
    reports_made: u64,
    parent: Option<Parent>,
    /// Until then the first connection to it is waited for.
    parent_due: Option<Instant>,
    /// The parent has let us wait too long, and has not been heard from since.
    is_parent_late: bool,
    /// The job is being ended, and `mpirun` judges each daemon by what it hears from it.
    avoids_parent: bool,
    children: BTreeMap<ChildId, Sealed>,
    newest_child: ChildId,
    /// The child that each host's reports came by.
    ways_down: HashMap<usize, ChildId>,
    replies: BTreeMap<ChildId, Replies>,
    queue: Queue,
    /// How many hosts with ranks report through this one, itself included.
    hosts: usize,
    /// How many of those are complete, by the number of fences that they had passed.
    complete: BTreeMap<u32, usize>,
    /// What the parent has been given, and when the reply is due.
    unconfirmed: VecDeque<(Report, Instant)>,
    unanswered: VecDeque<(Question, Instant)>,
}

#[derive(Default)]
struct Queue {
    batch: Batch,
    output_bytes: usize,
    /// It holds the last of the reports that a fence or the job's end needs from our part of the tree.
    is_complete: bool,
    send_at: Option<Instant>,
}

impl Uplink {
    pub fn join(&mut self, host: usize, secret: Secret) {
        self.member = Some((host, secret));
    }

    pub fn set_parent(&mut self, host: usize, address: &ListenAddress) {
        let credentials = self.member.map(|(_, secret)| Credentials { secret, role: Role::Child, host });
        self.parent = credentials.map(|credentials| Parent::new(credentials, address));
    }

    pub fn start(&mut self, launch: &Launch) {
        self.hosts = launch.hosts_in_branch;
        self.parent_due = launch.has_parent.then(|| Instant::now() + REPLY_TIMEOUT);
    }

    pub fn avoid_parent(&mut self) {
        self.avoids_parent = true;
    }

    pub fn adopt(&mut self, connection: Connection) -> ChildId {
        self.newest_child += 1;
        let child = self.member.map(|(_, secret)| (self.newest_child, Sealed::new(connection.wire, &secret)));
        self.children.extend(child);
        self.newest_child
    }

    pub fn watch<'fd, Label: Copy>(
        &'fd self,
        poller: &mut Poller<'fd, Label>,
        label: impl Fn(TreeEvent) -> Label,
    ) {
        self.parent.iter().for_each(|parent| parent.watch(poller, |part| label(TreeEvent::Parent(part))));
        self.children.iter().for_each(|(id, child)| child.watch(poller, label(TreeEvent::Child(*id))));
        poller.until(self.parent_due.or(self.queue.send_at));
        poller.until(self.reply_due());
    }

    /// Returns the answers that have come.
    pub fn attend_parent(&mut self, route: Option<usize>) -> Vec<Answer> {
        let Some(parent) = &mut self.parent else { return Vec::new() };
        route.into_iter().for_each(|index| parent.dial(index));
        let received = parent.receive();
        self.is_parent_late &= received.is_empty();
        received.into_iter().flat_map(|replies| self.accept(replies)).collect()
    }

    /// Returns the child's questions.
    pub fn attend_child(&mut self, id: ChildId) -> Vec<Question> {
        let Some(Ok(batches)) = self.children.get_mut(&id).map(Sealed::attend::<Batch>) else {
            self.children.remove(&id);
            return Vec::new();
        };
        let mut asked = Vec::new();
        for Batch { reports, questions } in batches {
            self.ways_down.extend(reports.iter().filter_map(|report| Some((report.host?, id))));
            reports.into_iter().for_each(|report| self.enqueue(report));
            asked.extend(questions);
        }
        asked
    }

    /// Takes `mpirun`'s replies, whichever way they came, and returns the answers among them.
    pub fn accept(&mut self, Replies { mut receipts, answers }: Replies) -> Vec<Answer> {
        receipts.sort_unstable();
        let is_received = |report: &Report| {
            report.host.is_some_and(|host| receipts.binary_search(&(host, report.number)).is_ok())
        };
        self.unconfirmed.retain(|(report, _)| !is_received(report));
        self.unanswered.retain(|(question, _)| answers.iter().all(|answer| answer.topic != question.topic));
        for (host, number) in receipts {
            if let Some(child) = self.ways_down.get(&host) {
                self.replies.entry(*child).or_default().receipts.push((host, number));
            }
        }
        answers
    }

    pub fn answer(&mut self, child: ChildId, answer: Answer) {
        self.replies.entry(child).or_default().answers.push(answer);
    }

    fn enqueue(&mut self, report: Report) {
        if let Some(fences) = report.completes {
            // No host is more than one fence ahead of another.
            self.complete.retain(|earlier, _| earlier + 1 >= fences);
            let complete = self.complete.entry(fences).or_default();
            *complete += 1;
            self.queue.is_complete |= *complete >= self.hosts;
        }
        let length =
            |update: &Update| if let Update::Output { bytes, .. } = update { bytes.len() } else { 0 };
        self.queue.output_bytes += report.updates.iter().map(length).sum::<usize>();
        self.queue.send_at.get_or_insert(Instant::now() + LONGEST_WAIT);
        self.queue.batch.reports.push(report);
    }

    fn reply_due(&self) -> Option<Instant> {
        let due =
            [self.unconfirmed.front().map(|(_, due)| *due), self.unanswered.front().map(|(_, due)| *due)];
        due.into_iter().flatten().min()
    }

    /// Adds this host's own news, and sends all that should not wait.
    pub fn flush(&mut self, own: Parcel, fences: u32, questions: Vec<Question>, link: &mut ControlLink) {
        for (id, replies) in std::mem::take(&mut self.replies) {
            if self.children.get_mut(&id).is_some_and(|child| child.send(&replies).is_err()) {
                self.children.remove(&id);
            }
        }
        if !own.updates.is_empty() {
            let (host, completes) = (self.member.map(|(host, _)| host), own.is_complete.then_some(fences));
            self.enqueue(Report { host, number: self.reports_made, completes, updates: own.updates });
            self.reports_made += 1;
        }
        self.queue.batch.questions.extend(questions);

        self.parent.iter_mut().for_each(Parent::meet_deadlines);
        let is_connected = self.parent.as_ref().is_some_and(Parent::is_connected);
        self.parent_due
            .take_if(|due| is_connected || own.is_urgent || self.avoids_parent || is_due(Some(*due)));
        if self.parent_due.is_some() {
            return;
        }
        // A new connection gets a new chance.
        self.is_parent_late = is_connected && (self.is_parent_late || is_due(self.reply_due()));
        let by_parent = is_connected && !(own.is_urgent || self.is_parent_late || self.avoids_parent);
        let is_busy = match by_parent {
            true => !self.unconfirmed.is_empty(),
            false => !self.children.is_empty() && !link.is_delivered(),
        };
        let must_repeat = !by_parent && self.reply_due().is_some();
        if !(own.is_urgent || must_repeat || self.queue.is_ripe(is_busy)) {
            return;
        }
        let mut batch = std::mem::take(&mut self.queue).batch;
        if let Some(parent) = self.parent.as_mut().filter(|_| by_parent) {
            parent.send(&batch);
            let due = Instant::now() + REPLY_TIMEOUT;
            self.unconfirmed.extend(batch.reports.into_iter().map(|report| (report, due)));
            self.unanswered.extend(batch.questions.into_iter().map(|question| (question, due)));
        } else {
            batch.reports.splice(..0, self.unconfirmed.drain(..).map(|(report, _)| report));
            batch.questions.extend(self.unanswered.drain(..).map(|(question, _)| question));
            if !batch.reports.is_empty() || !batch.questions.is_empty() {
                link.send(&ToMpirun::Batch(batch));
            }
        }
    }
}

impl Queue {
    /// A host that is complete waits for the others, at no cost: a fence needs them all. Any other report waits while
    /// the last batch is on its way, so batches grow as `mpirun` gets busy.
    fn is_ripe(&self, is_busy: bool) -> bool {
        self.is_complete
            || !self.batch.questions.is_empty()
            || self.output_bytes >= FULL_BYTES
            || is_due(self.send_at)
            || !is_busy && self.batch.reports.iter().any(|report| report.completes.is_none())
    }
}
