//! Counts the messages that `mpirun` takes from the daemons, for `--display-traffic`.

use std::fmt;

use crate::control::ToMpirun;

#[derive(Clone, Copy, Default)]
struct Counts {
    messages: usize,
    bytes: usize,
    reports: usize,
    /// The reports that came in another host's message.
    merged: usize,
    questions: usize,
}

#[derive(Default)]
pub struct Traffic {
    all: Counts,
    /// Up to the first fence.
    start_up: Option<Counts>,
}

impl Traffic {
    pub fn count(&mut self, sender: usize, message: &ToMpirun) {
        self.all.messages += 1;
        self.all.bytes += hawser_boot::wire::frame(message).len();
        if let ToMpirun::Batch(batch) = message {
            self.all.reports += batch.reports.len();
            self.all.merged +=
                batch.reports.iter().filter(|one| one.host.is_some_and(|host| host != sender)).count();
            self.all.questions += batch.questions.len();
        }
    }

    pub fn pass_fence(&mut self) {
        self.start_up.get_or_insert(self.all);
    }
}

impl fmt::Display for Traffic {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "what mpirun took from its daemons:")?;
        for (name, counts) in [("start-up", self.start_up.unwrap_or(self.all)), ("whole job", self.all)] {
            let Counts { messages, bytes, reports, merged, questions } = counts;
            write!(
                out,
                "\n        {name}: {messages} messages of {bytes} bytes, with {reports} reports \
                 ({merged} through other hosts) and {questions} questions"
            )?;
        }
        Ok(())
    }
}
