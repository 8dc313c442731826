//! Reads stack traces as Open MPI, UCX, MVAPICH, gdb, pstack, Julia and the Fortran runtimes print them, and sorts
//! the frames of interleaved traces back into their own. What a trace means is for `crashes`.

use std::ops::Range;
use std::sync::LazyLock;

use regex::bytes::{Captures, Match, Regex};

use super::facts::Quote;
use super::pattern;
use super::window::TextWindow;

pub const TRACES: usize = 1000;
const FRAMES: usize = 100;
/// The most that is read of one frame.
const LONGEST: usize = 800;
/// A trace takes no more frames after so many lines of something else.
const GAP: u64 = 60;

/// How a frame's line begins: the process and the frame's number, where it gives them.
static START: LazyLock<Regex> = LazyLock::new(|| {
    pattern(
        r"(?x) ^(?: .{0,80}? \[([\w.-]+:\w+)\]\ ? (?: \[\ *(\d{1,3})\] | \[print_backtrace\]\ +(\d{1,3}): )
        | \[\ +(\d)\] | \#(\d{1,3})(?:\s|$) | (\d{1,3}) (?: \s*$ | \s+ (?: \S*[/(] | 0x | \S*\ ?\[0x ) ) | \.?/ )",
    )
});

/// The forms of the flat text after a frame's number, with the groups `file`, `symbol` and `source`.
/// These follow a `#`.
static DEBUGGER_FORMS: LazyLock<[Regex; 3]> = LazyLock::new(|| {
    forms([
        // The library backward-cpp.
        r"object (?:[^,\#]*/)? (?<file> [^,/\#]* ) ,at0x[0-9a-f]+,in (?<symbol> [\w:]* )",
        // gdb and pstack.
        r"(?:0x[0-9a-f]+in)? (?<symbol> \?+ | [a-z_][\w:<>~@.,&]* )
          \( (?: [^\#]*?\) from (?:[^\#]*/)? (?<file> [\w+.-]+?\.so )
          | [^\#]*?\) at (?:[\w.+/-]*/)? (?<source> \w+ ) \.(?:c|h|inl):\d )?",
        // gfortran, eu-stack, and gdb's mark of a signal.
        r"(?: 0x[0-9a-f]+in | 0x[0-9a-f]{16} | < ) (?<symbol> \?+ | [a-z_]\w* )",
    ])
});

static HANDLER_FORMS: LazyLock<[Regex; 3]> = LazyLock::new(|| {
    forms([
        // UCX with debugging information.
        r"0x[0-9a-f]{16} (?<symbol> [\w:<>~]+ ) \(\)
          (?: (?:[\w.+/-]*/)? (?<source> \w+ ) \.(?:c|h|inl):\d )?",
        // macOS.
        r"\] \d+ (?<file> [a-z_?][\w.?-]*? ) 0x[0-9a-f]{16} (?<symbol> \w+ )",
        // glibc's backtrace_symbols.
        r"[\]:]? (?:[^()\[\]\#]*/)? (?<file> [^()\[\]/\#]* ) (?: \( (?<symbol> [^()+]* ) [^()]* \) )? \[0x",
    ])
});

fn forms(sources: [&str; 3]) -> [Regex; 3] {
    sources.map(|source| pattern(&format!("(?x)^{source}")))
}

/// Like `captures`, but tests for a match first, which is much cheaper when there is none.
fn groups<'a>(pattern: &Regex, text: &'a [u8]) -> Option<Captures<'a>> {
    pattern.is_match(text).then(|| pattern.captures(text))?
}

/// A row of Intel Fortran's table: image, address and routine.
static ROW: LazyLock<Regex> = LazyLock::new(|| pattern(r"^(\S+) +[0-9A-F]{16}(?: +(\S+)|\s*$)"));

/// A frame of Julia's: a routine, and its library or its line.
static PLACE: LazyLock<Regex> =
    LazyLock::new(|| pattern(r"^([\w.#!]+) at (?:\S*/)?(?:([^\s/]+) \(unknown line\)|\S+:\d+)"));

/// A frame of gfortran's with no name, at an address where Linux loads programs and no libraries.
static UNNAMED_IN_PROGRAM: LazyLock<Regex> =
    LazyLock::new(|| pattern(r"^#\d{1,3}0x(?:5[56][0-9a-f]{10}|[0-9a-f]{6,7})in\?\?\?"));

static HEADING: LazyLock<Regex> = LazyLock::new(|| {
    pattern(r"^(?:Image +PC |=+ Backtrace:|in expression starting at |signal \(\d+[.\d]*\): )")
});

pub struct StackFrame {
    /// The library or program without its folder, in lower case. Either name may be empty.
    pub file: String,
    pub symbol: String,
    /// The C source file without its folder and ending, where the trace names that instead of the library.
    pub source: String,
    pub quote: Quote,
}

#[derive(Default)]
pub struct StackTrace {
    pub frames: Vec<StackFrame>,
    /// Whether it is in a debugger's form, and so may be of a process that still runs.
    pub is_debugger: bool,
    process: Vec<u8>,
    writer: u32,
    /// The numbers of its frames so far.
    numbers: Range<usize>,
    last_line: u64,
}

impl StackTrace {
    pub fn is_whole(&self) -> bool {
        self.numbers.start == 0
    }

    /// Some tools print the outermost frame first.
    fn is_above(&self, number: usize) -> bool {
        self.is_debugger && number + 1 == self.numbers.start
    }

    /// Frames without numbers are taken only under a heading.
    fn takes(&self, number: Option<usize>) -> bool {
        number.map_or(self.numbers.is_empty(), |number| number >= self.numbers.end || self.is_above(number))
    }
}

pub fn read(window: &TextWindow, traces: &mut Vec<StackTrace>) {
    for line in window.fresh.clone() {
        if traces.len() > TRACES {
            return;
        }
        let (body, at, writer) = (window.body(line), window.lines[line].at, window.lines[line].writer);
        let text = |group: Option<Match>| {
            group.map_or(String::new(), |group| String::from_utf8_lossy(group.as_bytes()).to_lowercase())
        };
        let mut source = String::new();
        let (process, number, file, symbol) = if let Some(start) = groups(&START, body) {
            let number = start.iter().skip(2).flatten().next();
            let flat = window.flat_from(line, number.map_or(0, |number| number.end()));
            let forms = if body.starts_with(b"#") { &DEBUGGER_FORMS } else { &HANDLER_FORMS };
            let flat = &flat[..flat.len().min(LONGEST)];
            let Some(names) = forms.iter().find_map(|form| groups(form, flat)) else { continue };
            source = text(names.name("source"));
            let process = start.get(1).map_or(&[][..], |process| process.as_bytes());
            (
                process,
                text(number).parse::<usize>().ok(),
                text(names.name("file")),
                text(names.name("symbol")),
            )
        } else if let Some(row) = groups(&ROW, body) {
            (&[][..], None, text(row.get(1)), text(row.get(2)).replace("unknown", ""))
        } else if let Some(place) = groups(&PLACE, body) {
            (&[][..], None, text(place.get(2)), text(place.get(1)))
        } else {
            if HEADING.is_match(body) {
                traces.push(StackTrace { writer, last_line: at, ..StackTrace::default() });
            }
            continue;
        };
        // The frame goes to the trace that it fits best: by writer, then by number, then the latest.
        let recent = traces.iter().enumerate().rev().take(64);
        let open = recent.filter(|(_, trace)| {
            trace.process == process && at - trace.last_line <= GAP && trace.takes(number)
        });
        let best = open
            .max_by_key(|(index, trace)| (trace.writer == writer, Some(trace.numbers.end) == number, *index));
        let index = match best {
            Some((index, _)) => index,
            None if number.is_none() => continue,
            None => {
                traces.push(StackTrace { process: process.to_vec(), writer, ..StackTrace::default() });
                traces.len() - 1
            }
        };
        let trace = &mut traces[index];
        let mut depth = trace.frames.len();
        match number {
            Some(number) if trace.numbers.is_empty() => trace.numbers = number..number + 1,
            Some(number) if trace.is_above(number) => (trace.numbers.start, depth) = (number, 0),
            Some(number) => trace.numbers.end = number + 1,
            None => {}
        }
        (trace.is_debugger, trace.last_line) = (body.starts_with(b"#"), at);
        if trace.frames.len() < FRAMES {
            // Gfortran's handler takes three frames. Below one with no name, the crash may be in any library.
            let is_next =
                number == Some(3) || trace.frames.last().is_some_and(|above| !above.symbol.is_empty());
            let file = if is_next && UNNAMED_IN_PROGRAM.is_match(window.flat_from(line, 0)) {
                "program".into()
            } else {
                file
            };
            let symbol = symbol.trim_start_matches('?').to_owned();
            trace.frames.insert(depth, StackFrame { file, symbol, source, quote: Quote::of(window, line) });
        }
    }
}
