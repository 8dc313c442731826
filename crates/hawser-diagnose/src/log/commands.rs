//! Launchers' command lines, and whether their ranks report the job size that was asked for.

use super::draft::Drafts;
use super::facts::{Observation, Observations, Quote};
use super::window::TextWindow;
use crate::Severity;

const LAUNCHERS: [&str; 6] = ["mpirun", "mpiexec", "orterun", "prterun", "oshrun", "srun"];
const TWO_VALUES: &str = "mca gmca omca pmixmca prtemca genv env";
const NO_VALUE: &str = "allow-run-as-root oversubscribe nooversubscribe use-hwthread-cpus tag-output \
    timestamp-output report-bindings display-map display-allocation debug-daemons verbose v q l genvall \
    prepend-rank pernode bynode nolocal";
/// Options that almost certainly belong to the launcher, and not to the program.
const LAUNCHERS_OWN: &str = "mca gmca pmixmca prtemca bind-to map-by rank-by oversubscribe allow-run-as-root \
    use-hwthread-cpus report-bindings hostfile machinefile genv np npernode ppn";

#[derive(Default)]
pub struct LaunchCommand {
    pub quote: Quote,
    ranks: Option<u64>,
    has_program: bool,
    /// A launcher's option that stands after the program.
    misplaced: Option<String>,
}

fn is_among(option: &str, list: &str) -> bool {
    option.starts_with('-') && list.split(' ').any(|name| name == option.trim_start_matches('-'))
}

impl LaunchCommand {
    /// The command that begins in this line, if the launcher is not merely mentioned there.
    pub fn read(window: &TextWindow, line: usize) -> Option<Self> {
        let (mut text, mut last) = (window.words(line), line);
        for next in window.following(line).take(20) {
            let more = window.words(next);
            let is_banner = more.starts_with("---");
            let looks_like_output = more.starts_with(|c: char| c == '[' || c.is_uppercase());
            let lacks_program = Self::parse(&text).is_some_and(|so_far| !so_far.has_program);
            if text.trim_end().ends_with('\\') {
                text = text.trim_end().replace('\\', " ");
            } else if window.is_cut(last) && !is_banner && (lacks_program || !looks_like_output) {
                // The prefix took any space that began the line.
                let begins_a_path = more.starts_with("./") && !text.ends_with('.');
                text += if window.is_indented(next) || begins_a_path { " " } else { "" };
            } else if !is_banner && (more.starts_with(['-', '\\']) || lacks_program) {
                text.push(' ');
            } else {
                break;
            }
            text += &more;
            last = next;
        }
        Some(Self { quote: Quote::of(window, line), ..Self::parse(&text)? })
    }

    fn parse(text: &str) -> Option<Self> {
        let mut words = text.split_whitespace().map(|word| word.trim_matches('`')).peekable();
        let launcher = words.find_map(|word| {
            let name = word.rsplit(['/', '$', '#']).next()?.split('.').next()?;
            LAUNCHERS.contains(&name).then_some(name)
        })?;
        let mut command = Self::default();
        while let Some(word) = words.next() {
            if word.starts_with([';', '|', '&', '>', '#']) {
                break;
            } else if word == ":" {
                (command.has_program, command.ranks) = (false, None);
            } else if command.has_program {
                // Srun may well start a script or a launcher that takes these.
                // Many programs have a `--host` of their own.
                if launcher != "srun"
                    && (is_among(word, LAUNCHERS_OWN) || ["-host", "-hosts"].contains(&word))
                {
                    command.misplaced.get_or_insert(word.to_owned());
                }
            } else if is_among(word, "n np c ntasks") && !(launcher == "srun" && word == "-c") {
                command.ranks = words.next().and_then(|count| count.parse().ok());
            } else if is_among(word, TWO_VALUES) {
                if !words.next().is_some_and(|name| name.contains('=')) {
                    words.next();
                }
            } else if !word.starts_with('-') {
                command.has_program = !word.starts_with('$') || word.contains('/');
            } else if !is_among(word, NO_VALUE) && !word.contains('=') {
                words.next_if(|value| !value.starts_with('-'));
            }
        }
        Some(command)
    }
}

pub fn judge(
    commands: &[LaunchCommand],
    run_of: impl Fn(u64) -> usize,
    facts: &Observations,
    drafts: &mut Drafts,
) {
    for command in commands {
        if let Some(option) = &command.misplaced {
            let draft = drafts.add("option-after-program", Severity::Warning, &command.quote);
            draft.remark(format!("The option is `{option}`."));
        }
    }
    let ranks_of = |at| {
        let command = commands.iter().rfind(|command| command.quote.at <= at);
        command.filter(|command| run_of(command.quote.at) == run_of(at)).and_then(|command| command.ranks)
    };
    // "Rank 0 of 1" is a fault only if it repeats within one run, in the same wording.
    let alone: Vec<_> = facts.of("alone").collect();
    for run in alone.chunk_by(|one, next| run_of(one.at()) == run_of(next.at())) {
        let repeated =
            |index: usize| run[..index].iter().any(|earlier| std::ptr::eq(earlier.sign, run[index].sign));
        let ranks = ranks_of(run[0].at());
        // A paste may stop after the first line.
        let is_cut_short = ranks > Some(1) && facts.of("greeting").all(|greeting| greeting.value == "0");
        if is_cut_short || ranks != Some(1) && (0..run.len()).any(repeated) {
            for observation in run {
                drafts.add("launcher-library-mismatch", Severity::Fatal, &observation.quote);
            }
        }
    }
    let [greetings, figures] = ["greeting", "lone-figure"].map(|clue| Vec::from_iter(facts.of(clue)));
    let same_run = |one: &&Observation, next: &&Observation| run_of(one.at()) == run_of(next.at());
    for run in greetings.chunk_by(same_run).chain(figures.chunk_by(same_run)) {
        let Some(ranks) = ranks_of(run[0].at()).filter(|_| run.len() > 1) else { continue };
        // The log may be cut short. Threads of one rank also repeat a greeting, but they print the true job size.
        let first = run[0];
        let is_cut_short = ranks > run.len() as u64
            && first.sign.topic == "greeting"
            && run.iter().all(|greeting| greeting.words.trim() == first.words.trim())
            && !first.words.split_whitespace().any(|word| word.parse() == Ok(ranks));
        let is_whole_job = ranks == run.len() as u64;
        if (is_whole_job || is_cut_short) && run.iter().all(|greeting| matches!(&*greeting.value, "0" | "")) {
            for observation in run {
                drafts.add("launcher-library-mismatch", Severity::Fatal, &observation.quote);
            }
        }
    }
}
