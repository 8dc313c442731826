//! `mpirun` as the root of the daemons' tree: it takes each host's reports once and in order, whichever way they
//! come, and answers questions.

use std::collections::BTreeMap;
use std::time::Instant;

use hawser_boot::crash_message;
use rustix::process::Signal;

use super::{GRACE, Job};
use crate::control::ToDaemon;
use crate::mpirun::verdict;
use crate::report::{Arrivals, Batch, Question, Replies, Report, Update};

#[derive(Default)]
pub struct Inbox {
    next: u64,
    /// Reports that have overtaken an earlier one, by number.
    early: BTreeMap<u64, Vec<Update>>,
    /// Questions about values that the host has been asked to publish, each with the host that sent it.
    questions: Vec<(usize, Question)>,
}

impl Inbox {
    /// Returns the updates whose turn has come.
    fn accept(&mut self, Report { number, updates, .. }: Report) -> Vec<Update> {
        self.early.extend((number >= self.next).then_some((number, updates)));
        let next = || self.early.remove(&self.next).inspect(|_| self.next += 1);
        std::iter::from_fn(next).flatten().collect()
    }
}

impl Job {
    pub(super) fn take_batch(&mut self, sender: usize, Batch { reports, questions }: Batch) {
        let mut replies = Replies::default();
        for report in reports {
            let host = report.host.unwrap_or(sender);
            replies.receipts.extend((host != sender).then_some((host, report.number)));
            let Some(node) = self.nodes.get_mut(host).filter(|_| !self.losses.hosts.contains(&host)) else {
                continue;
            };
            node.deadline = self.ending.map(|silence| Instant::now() + silence).or(node.deadline);
            node.inbox.accept(report).into_iter().for_each(|update| self.update(host, update));
        }
        for question in questions {
            match self.host_of(question.rank) {
                // Until the next fence, a daemon keeps what its ranks have put.
                Some(host) if !self.kvs.has(host, &question) && self.nodes[host].link.is_some() => {
                    self.nodes[host].inbox.questions.push((sender, question));
                    if self.nodes[host].inbox.questions.len() == 1 {
                        self.send(host, &ToDaemon::Publish);
                    }
                }
                host => replies.answers.push(self.kvs.answer(host, question)),
            }
        }
        if !replies.receipts.is_empty() || !replies.answers.is_empty() {
            self.send(sender, &ToDaemon::Replies(replies));
        }
    }

    fn host_of(&self, rank: u32) -> Option<usize> {
        self.placements.get(rank as usize).map(|seat| seat.host)
    }

    fn update(&mut self, host: usize, update: Update) {
        match update {
            Update::Output { source, bytes } => {
                self.unprinted_bytes += bytes.len();
                self.printer.print(source, bytes);
            }
            Update::InputTaken { wants_more } => self.input.taken(host, wants_more),
            Update::Put { rank, key, value } => self.kvs.put(self.host_of(rank), rank, key, value),
            Update::Started(processes) => self.note_processes(processes),
            Update::Published => self.answer_questions_about(host),
            Update::Arrived(arrivals) => self.arrive(host, arrivals),
            Update::Withdrawn { fences } => self.kvs.withdraw(host, fences),
            Update::Expect { rank } => {
                self.kvs.expect(rank);
                self.check_fence();
            }
            Update::Name { asker, service, port } => {
                self.kvs.names.extend(port.map(|port| (service.clone(), port)));
                self.send(host, &ToDaemon::Name { asker, port: self.kvs.names.get(&service).cloned() });
            }
            Update::Unswapped => {
                self.has_unswapped = true;
                if self.placements.len() == 1 {
                    self.tell_of_unswapped();
                }
            }
            Update::Abort { rank, status, cause } => {
                self.blame(rank, status, &cause);
                self.end(Some(Signal::TERM), GRACE);
            }
            Update::Crashed { rank, signal, report } if self.may_survive() => {
                self.tell_of_death(rank, 128 + signal, &crash_message(signal, &report).to_string())
            }
            // The job ends once the rank has, so that it can finish its core file.
            Update::Crashed { rank, signal, report } => {
                self.blame(rank, 128 + signal, &crash_message(signal, &report).to_string())
            }
            Update::Ended { rank, exit, phase } => self.judge(rank, exit, phase),
            Update::NoDirectory(instead) => {
                let (name, directory) = (&self.plan.map_request.names[host], &self.plan.directory);
                self.printer
                    .say(format!("{name} has no directory {directory:?}, so its ranks run in {instead:?}"));
            }
            Update::FailureNote(text) => self.failure_notes.push(text),
            Update::Terminated(rank) => self.hear_of_term(host, rank),
            Update::Lingering(names) => self.printer.say(format!(
                "the ranks have ended, but their output on {} has not; waiting for {names}",
                self.plan.map_request.names[host]
            )),
            Update::Killed(names) => self.killed.push((host, names)),
            Update::StepSignalled(signal) => self.pass_on_signal(host, signal),
        }
    }

    pub(super) fn answer_questions_about(&mut self, host: usize) {
        for (sender, question) in std::mem::take(&mut self.nodes[host].inbox.questions) {
            let answers = vec![self.kvs.answer(Some(host), question)];
            self.send(sender, &ToDaemon::Replies(Replies { receipts: Vec::new(), answers }));
        }
    }

    fn arrive(&mut self, host: usize, arrivals: Arrivals) {
        if let Some((ours, theirs)) = self.kvs.arrive(host, arrivals) {
            let cause = format!(
                "its MPI cannot be swapped, while rank {ours} runs on Hawser, and the two cannot form one job; \
                 link both to a shared MPI library, or set HAWSER_SWAP=0"
            );
            self.blame(theirs, 1, &cause);
            return self.end(Some(Signal::TERM), GRACE);
        }
        self.check_fence();
    }

    /// Prints the notice that the job runs on another MPI, once a barrier has shown that it is one job.
    fn tell_of_unswapped(&mut self) {
        if self.has_unswapped && std::mem::take(&mut self.may_tell_of_unswapped) {
            self.printer.say(verdict::UNSWAPPED.into());
        }
    }

    pub(super) fn check_fence(&mut self) {
        if self.kvs.open_fence(self.placements.len()) {
            self.traffic.iter_mut().for_each(|traffic| traffic.pass_fence());
            self.tell_of_unswapped();
            self.broadcast(&ToDaemon::Fenced);
        }
        if let Some(rank) = self.kvs.missing() {
            self.blame(rank, 1, "exited without calling MPI_Init, while other ranks wait for it there");
            self.end(Some(Signal::TERM), GRACE);
        }
    }
}

#[test]
fn reports_come_out_once_and_in_order() {
    let (mut inbox, update) = (Inbox::default(), |rank| Update::Expect { rank });
    let report =
        |rank| Report { host: None, number: u64::from(rank), completes: None, updates: vec![update(rank)] };
    let taken = [1, 0, 1, 3, 3, 0, 2].into_iter().flat_map(|rank| inbox.accept(report(rank)));
    assert!(taken.eq((0..4).map(update)));
}
