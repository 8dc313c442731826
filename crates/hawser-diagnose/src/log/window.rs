//! A stretch of the log in two forms: its lines, and their flat text. The flat text has no prefixes, spaces
//! or line ends, and keeps each labelled writer's lines together, so a phrase reads the same however it was
//! wrapped or interleaved. Consecutive windows overlap, and each line is fresh in exactly one.

use std::ops::Range;

use super::prefix::{Prefix, prefix};

const SIZE: usize = 1 << 19;
/// How much text stands on each side of the fresh lines. A whole perftest table fits.
const MARGIN: usize = 1 << 13;
/// Lines narrower than this are not taken to have been wrapped.
const NARROWEST: usize = 40;
/// The same for lines that end in a number, where a wrong join does more harm.
const NARROWEST_FOR_NUMBERS: usize = 60;

/// Each byte's flat form, or 0 if it has none.
const FLAT: [u8; 256] = {
    let mut table = [0; 256];
    let mut byte = b'!';
    while byte <= b'~' {
        if !matches!(byte, b'\'' | b'"' | b'`' | b'*') {
            table[byte as usize] = byte.to_ascii_lowercase();
        }
        byte += 1;
    }
    table
};

/// Writes the flat form of `text` at the start of `out`, which is no shorter, and returns its length.
pub fn flatten(text: &[u8], out: &mut [u8]) -> usize {
    let mut length = 0;
    for &byte in text {
        let flat = FLAT[usize::from(byte)];
        out[length] = flat;
        length += usize::from(flat != 0);
    }
    length
}

pub struct Line {
    /// The line's number, counted through all inputs.
    pub at: u64,
    /// A hash of the line's rank or host label. An unlabelled line takes that of the line before it.
    pub writer: u32,
    text: Range<usize>,
    prefix: Prefix,
    flat: Range<usize>,
}

#[derive(Default)]
pub struct TextWindow {
    pub lines: Vec<Line>,
    pub fresh: Range<usize>,
    pub flat: Vec<u8>,
    text: Vec<u8>,
    /// The lines' indices, in the order of the flat text.
    order: Vec<usize>,
    widest: usize,
}

impl TextWindow {
    /// Adds a piece, less its control characters and the bytes that are not UTF-8.
    pub fn push(&mut self, piece: &[u8], at: u64, continues: bool) {
        let start = self.text.len();
        if piece.iter().fold(true, |is_plain, &byte| is_plain & matches!(byte, b' '..=b'~' | b'\t')) {
            self.text.extend_from_slice(piece);
        } else {
            for character in piece.utf8_chunks().flat_map(|chunk| chunk.valid().chars()) {
                match character {
                    '\u{a0}' => self.text.push(b' '),
                    _ if character.is_control() && character != '\t' => {}
                    _ => self.text.extend_from_slice(character.encode_utf8(&mut [0; 4]).as_bytes()),
                }
            }
        }
        let piece = &self.text[start..];
        if piece.is_empty() {
            return;
        }
        let prefix = if continues { Prefix::default() } else { prefix(piece) };
        let writer = prefix.writer.or(self.lines.last().map(|line| line.writer)).unwrap_or(0);
        self.lines.push(Line { at, writer, text: start..self.text.len(), prefix, flat: 0..0 });
    }

    pub fn is_full(&self) -> bool {
        self.text.len() >= SIZE
    }

    /// Builds the flat text. Unless the input has ended, the last lines wait for the next window.
    pub fn seal(&mut self, ended: bool) {
        self.fresh.end = if ended { self.lines.len() } else { self.line_from(self.text.len() - MARGIN) };
        self.widest = self.lines.iter().map(|line| line.text.len()).max().unwrap_or(0);
        self.order.clear();
        self.order.extend(0..self.lines.len());
        self.order.sort_by_key(|&index| self.lines[index].writer);
        self.flat.resize(self.text.len() + self.lines.len(), 0);
        let (mut length, mut was_cut) = (0usize, false);
        for &index in &self.order {
            // Two numbers stay apart, unless they are the halves of one that was cut at the margin.
            let is_number = self.body(index).first().is_some_and(u8::is_ascii_digit);
            if is_number && !was_cut && self.flat[..length].last().is_some_and(u8::is_ascii_digit) {
                self.flat[length] = b'\n';
                length += 1;
            }
            was_cut = self.is_cut(index) && self.widest >= NARROWEST_FOR_NUMBERS;
            let line = &mut self.lines[index];
            let body = &self.text[line.text.start + line.prefix.length..line.text.end];
            line.flat = length..length + flatten(body, &mut self.flat[length..]);
            length = line.flat.end;
        }
        self.flat.truncate(length);
    }

    /// Drops all but the lines that have yet to be fresh, and a margin before them.
    pub fn advance(&mut self) {
        let first = self.line_from(self.lines[self.fresh.end].text.start - MARGIN);
        let dropped = self.lines[first].text.start;
        self.lines.drain(..first);
        self.text.drain(..dropped);
        for line in &mut self.lines {
            line.text = line.text.start - dropped..line.text.end - dropped;
        }
        self.fresh.start = self.fresh.end - first;
    }

    fn line_from(&self, offset: usize) -> usize {
        self.lines.partition_point(|line| line.text.start < offset)
    }

    /// The line that holds this byte of the flat text.
    pub fn line_of(&self, flat: usize) -> usize {
        let place = self.order.partition_point(|&index| self.lines[index].flat.end <= flat);
        self.order[place.min(self.order.len() - 1)]
    }

    /// Whether the line may have been wrapped at a fixed column: no other line is wider.
    pub fn is_cut(&self, index: usize) -> bool {
        self.widest >= NARROWEST && self.lines[index].text.len() == self.widest
    }

    /// Whether the line begins with a space.
    pub fn is_indented(&self, index: usize) -> bool {
        self.text[self.lines[index].text.start].is_ascii_whitespace()
    }

    /// The line without its prefix.
    pub fn body(&self, index: usize) -> &[u8] {
        let line = &self.lines[index];
        &self.text[line.text.start + line.prefix.length..line.text.end]
    }

    /// The line without its prefix, as a string.
    pub fn words(&self, index: usize) -> String {
        String::from_utf8_lossy(self.body(index)).into_owned()
    }

    /// The flat text from so many bytes into this line's body on.
    pub fn flat_from(&self, index: usize, bytes: usize) -> &[u8] {
        let skipped = self.body(index)[..bytes].iter().filter(|&&byte| FLAT[usize::from(byte)] != 0);
        &self.flat[self.lines[index].flat.start + skipped.count()..]
    }

    /// The line as it is quoted in a finding.
    pub fn quote(&self, index: usize) -> String {
        String::from_utf8_lossy(self.text[self.lines[index].text.clone()].trim_ascii()).into_owned()
    }

    /// The host that the line is labelled with, if any.
    pub fn host(&self, index: usize) -> String {
        let line = &self.lines[index];
        String::from_utf8_lossy(&self.text[line.text.clone()][line.prefix.host.clone()]).into_owned()
    }

    /// The lines after this one that the same writer wrote.
    pub fn following(&self, index: usize) -> impl Iterator<Item = usize> {
        let near = index + 1..self.lines.len().min(index + 200);
        near.filter(move |&next| self.lines[next].writer == self.lines[index].writer)
    }
}
