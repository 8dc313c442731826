//! Merges the ranks' streams so that lines stay whole. No I/O happens here.
//!
//! An unfinished line, such as a prompt, is printed at once. Other streams then wait until that line ends, or until
//! [`Lines::give_way`].

use std::collections::{HashMap, VecDeque};

use crate::control::OutputSource;

#[derive(Default)]
pub struct Lines {
    /// Has an entry for exactly the sources that are in `turns`.
    waiting: HashMap<OutputSource, Waiting>,
    turns: VecDeque<OutputSource>,
    floor: Option<OutputSource>,
}

#[derive(Default)]
struct Waiting {
    bytes: Vec<u8>,
    closed: bool,
}

impl Lines {
    /// Empty `bytes` close the stream.
    pub fn add(&mut self, source: OutputSource, bytes: &[u8]) {
        let waiting = self.waiting.entry(source).or_insert_with(|| {
            self.turns.push_back(source);
            Waiting::default()
        });
        waiting.bytes.extend(bytes);
        waiting.closed |= bytes.is_empty();
    }

    /// Whether something waits for an unfinished line, once [`Lines::take`] has nothing more.
    pub fn is_held_up(&self) -> bool {
        !self.turns.is_empty()
    }

    pub fn give_way(&mut self) {
        self.floor = None;
    }

    /// What to print next.
    pub fn take(&mut self) -> Option<(OutputSource, Vec<u8>)> {
        let turn = self.turns.iter().position(|source| self.floor.is_none_or(|floor| floor == *source))?;
        let source = self.turns.remove(turn)?;
        let Waiting { mut bytes, closed } = self.waiting.remove(&source)?;
        // A progress bar ends each of its states with a carriage return.
        let last_line_end = bytes.iter().rposition(|byte| matches!(byte, b'\n' | b'\r'));
        self.floor = (last_line_end.is_none() && !closed).then_some(source);
        if let Some(end) = last_line_end.filter(|end| !closed && end + 1 < bytes.len()) {
            self.add(source, &bytes.split_off(end + 1));
        }
        Some((source, bytes))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::control::OutputStream;

    fn print(lines: &mut Lines, rank: u32, text: &str) -> String {
        lines.add(OutputSource { rank, stream: OutputStream::Stdout }, text.as_bytes());
        String::from_utf8(std::iter::from_fn(|| lines.take()).flat_map(|(_, bytes)| bytes).collect()).unwrap()
    }

    #[test]
    fn an_unfinished_line_shows_at_once_and_others_wait_for_its_end() {
        let mut lines = Lines::default();
        assert_eq!(print(&mut lines, 0, "a\nname? "), "a\nname? ");
        assert_eq!(print(&mut lines, 1, "b\n"), "");
        assert!(lines.is_held_up());
        assert_eq!(print(&mut lines, 0, "ok\nnext"), "ok\nb\nnext");
    }

    #[test]
    fn closing_a_stream_or_giving_way_frees_the_others() {
        let mut lines = Lines::default();
        print(&mut lines, 0, "a");
        print(&mut lines, 1, "b");
        assert_eq!(print(&mut lines, 0, ""), "b");
        lines.give_way();
        assert_eq!(print(&mut lines, 2, "c\n"), "c\n");
        assert!(!lines.is_held_up());
    }
}
