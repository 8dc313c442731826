//! What `--map-by`, `--rank-by` and `--bind-to` ask for, in the words of Open MPI 4 and 5.

use std::path::PathBuf;

use anyhow::{Context, Result, bail};

use super::MAX_RANKS;
use super::pattern::{self, Pattern};
use crate::mpirun::keyword::complete;
use crate::topology::{Level, parse_list};

/// How ranks are mapped to hosts.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum Mapping {
    /// Fill each host's slots before using the next.
    #[default]
    Fill,
    ByNode,
    /// Round-robin over the parts of all hosts.
    Span,
    /// `ppr`: this many ranks for each part, regardless of slots.
    PerPart(u32),
    /// Hydra's round-robin over the hosts. Each takes its slots per round, or this many.
    RoundRobin(Option<u32>),
    /// A rank for each mention of a host.
    Sequence,
    Rankfile,
}

/// How the ranks are numbered once they have their places.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Ranking {
    AsDealt,
    BySlot,
    ByNode,
    /// Part by part, at that level.
    Fill(Level),
    /// Round-robin over the parts of one host.
    Cycle(Level),
    /// Round-robin over the parts of all hosts.
    Span(Level),
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Binding {
    /// An equal share of the host's cores.
    #[default]
    Share,
    None,
    To(Level),
    /// Open MPI's choice for the mapping, and none on a host that has more ranks than CPUs.
    Implied,
    /// The next CPU of the list.
    Ordered,
}

/// What a batch system has given to each task.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct TaskShape {
    pub cpus: u32,
    /// How many of a core's threads count as CPUs, if not all.
    pub threads_per_core: Option<u32>,
}

impl TaskShape {
    /// How many cores that is, or threads, where each has `threads`.
    pub fn units(self, threads: usize) -> usize {
        (self.cpus as usize)
            .div_ceil(self.threads_per_core.map_or(threads, |most| threads.min(most as usize)))
    }
}

/// The placement options as the user wrote them, in flags or MCA parameters.
#[derive(Debug, Default, PartialEq)]
pub struct PolicyOptions {
    pub map_by: Option<String>,
    /// From older flags, in the syntax of what follows `--map-by`'s colon.
    pub qualifiers: Vec<String>,
    pub rank_by: Option<String>,
    pub bind_to: Option<String>,
    pub turns: Option<Option<u32>>,
    /// Read `-bind-to` and `-map-by` as hydra does, and not as Open MPI does.
    pub are_hydras: bool,
}

#[derive(Debug, Default)]
pub struct Policy {
    pub mapping: Mapping,
    /// The parts of a host that its ranks go round. With none, they take its CPUs in order.
    pub parts: Option<Level>,
    pub ranking: Option<Ranking>,
    pub binding: Binding,
    /// CPUs for each rank.
    pub width: Option<u32>,
    pub task: Option<TaskShape>,
    /// Hydra's binding, in place of `binding`.
    pub pattern: Option<Pattern>,
    /// A CPU is a hardware thread, and not a core.
    pub counts_threads: bool,
    pub cpu_list: Option<Vec<u32>>,
    pub file: Option<PathBuf>,
    pub oversubscribe: Option<bool>,
    pub avoids_this_host: bool,
    pub is_ordered: bool,
    /// Open MPI 5 has qualifiers for `--report-bindings` and `--do-not-launch`.
    pub shows_map: bool,
    pub is_dry: bool,
    /// A rank file has the kernel's numbers.
    pub pins_are_physical: bool,
    /// Options that have no effect, each with the reason.
    pub ignored: Vec<String>,
}

const LEVEL_WORDS: [&str; 10] =
    ["node", "board", "socket", "package", "numa", "l3cache", "l2cache", "l1cache", "core", "hwthread"];

/// The level or the one of `others` that `word` is short for, or else `word` in lower case.
fn spelled_out(word: &str, others: &[&'static str]) -> String {
    complete(word, &[others, &LEVEL_WORDS].concat()).map_or(word.to_lowercase(), String::from)
}

fn level(word: &str) -> Option<Level> {
    Some(match word {
        "node" | "board" => Level::Host,
        "socket" | "package" => Level::Socket,
        "numa" => Level::Numa,
        "l3cache" => Level::L3,
        "l2cache" => Level::L2,
        "l1cache" | "core" => Level::Core,
        "hwthread" => Level::Thread,
        _ => return None,
    })
}

const LEVELS: &str = "hwthread, core, l1cache, l2cache, l3cache, numa, socket or package";

pub fn count(text: &str) -> Result<u32> {
    let count = text.trim().parse().ok().filter(|count| (1..=MAX_RANKS).contains(count));
    count.with_context(|| format!("a number from 1 to {MAX_RANKS} is needed, not {text:?}"))
}

impl Policy {
    pub fn new(policy_options: &PolicyOptions) -> Result<Policy> {
        let open_mpis = Policy::like_open_mpi(policy_options);
        let only_counts = |word: &String| word.contains("oversubscribe") || word.starts_with("nolocal");
        let is_plain = policy_options.rank_by.is_none() && policy_options.qualifiers.iter().all(only_counts);
        match open_mpis.is_err() || policy_options.are_hydras && is_plain {
            true => Policy::like_hydra(policy_options).map_or(open_mpis, Ok),
            false => open_mpis,
        }
    }

    fn dealing_as(policy_options: &PolicyOptions) -> Policy {
        Policy {
            mapping: policy_options.turns.map_or(Mapping::Fill, Mapping::RoundRobin),
            ..Policy::default()
        }
    }

    /// The policy as hydra reads the options. `None` if it has no such values.
    fn like_hydra(policy_options: &PolicyOptions) -> Option<Policy> {
        let mut policy = Policy::dealing_as(policy_options);
        policy_options.qualifiers.iter().try_for_each(|word| policy.qualify(word)).ok()?;
        let (bind_to, map_by) = (policy_options.bind_to.as_deref(), policy_options.map_by.as_deref());
        match bind_to.into_iter().chain(map_by).find(|word| pattern::is_beyond_us(word)) {
            Some(word) => policy.ignored.push(format!("binding by {word:?} (ranks get equal shares)")),
            None => policy.pattern = Some(Pattern::new(bind_to.or(map_by)?, map_by)?),
        }
        Some(policy)
    }

    fn like_open_mpi(policy_options: &PolicyOptions) -> Result<Policy> {
        let mut policy = Policy::dealing_as(policy_options);
        if let Some(text) = &policy_options.map_by {
            policy.map_by(text).with_context(|| format!("--map-by {text:?}"))?;
        }
        policy_options.qualifiers.iter().try_for_each(|word| policy.qualify(word))?;
        if let Some(text) = &policy_options.bind_to {
            policy.bind_to(text).with_context(|| format!("--bind-to {text:?}"))?;
        }
        if policy.is_ordered && policy.binding != Binding::None {
            policy.binding = Binding::Ordered;
        }
        let is_mapped = policy_options.map_by.as_ref().is_some_and(|text| !text.starts_with(':'));
        if let Binding::To(level) = policy.binding
            && !is_mapped
            && level < Level::Core
        {
            policy.parts = Some(level);
        }
        // A core has no room for a rank that is wider.
        policy.parts.take_if(|level| *level >= Level::Core && policy.width > Some(1));
        if let Some(text) = &policy_options.rank_by {
            policy.rank_by(text).with_context(|| format!("--rank-by {text:?}"))?;
        }
        Ok(policy)
    }

    /// Open MPI's implied binding packs ranks together, which would idle cores that a batch system has granted.
    pub fn within_allocation(&mut self, task: Option<TaskShape>) {
        self.task = task;
        if self.binding == Binding::Implied && self.parts.is_none() {
            self.binding = Binding::Share;
        }
    }

    pub fn unit(&self) -> Level {
        if self.counts_threads { Level::Thread } else { Level::Core }
    }

    pub fn ranking(&self) -> Ranking {
        self.ranking.unwrap_or(match (&self.mapping, self.parts) {
            (Mapping::ByNode, _) => Ranking::ByNode,
            (Mapping::RoundRobin(_) | Mapping::Sequence | Mapping::Rankfile, _) => Ranking::AsDealt,
            (Mapping::Span, Some(level)) => Ranking::Span(level),
            (_, Some(level)) => Ranking::Fill(level),
            (_, None) => Ranking::BySlot,
        })
    }

    fn map_by(&mut self, text: &str) -> Result<()> {
        let mut words = text.trim().split(':');
        let first = words.next().unwrap_or_default();
        let part = |word: &str| {
            level(&spelled_out(word, &[]))
                .with_context(|| format!("it takes slot, node, {LEVELS}, ppr:N:PART, seq or rankfile"))
        };
        let known = ["slot", "sequential", "rankfile", "distance", "ppr"];
        (self.mapping, self.parts) = match spelled_out(first, &known).as_str() {
            "" => return words.try_for_each(|word| self.qualify(word)),
            "slot" => (Mapping::Fill, None),
            "node" => (Mapping::ByNode, None),
            "sequential" => (Mapping::Sequence, None),
            "rankfile" => (Mapping::Rankfile, None),
            "distance" => {
                self.ignored.push("the device in --map-by dist (NUMA nodes are taken in order)".into());
                let is_device = |word: &str| {
                    word.to_lowercase().starts_with("device=")
                        || !word.contains('=') && word.ends_with(|last: char| last.is_ascii_digit())
                };
                let rest =
                    Vec::from_iter(words.flat_map(|word| word.split(',')).filter(|word| !is_device(word)));
                let spans = rest.iter().any(|word| word.eq_ignore_ascii_case("span"));
                return self.map_by(&format!("{}:{}", if spans { "numa" } else { "slot" }, rest.join(":")));
            }
            "ppr" => {
                let each = count(words.next().unwrap_or_default())?;
                let level = part(words.next().unwrap_or_default())?;
                (Mapping::PerPart(each), Some(level).filter(|level| *level != Level::Host))
            }
            word if word.starts_with("pe-list=") => self.qualify(first).and(Ok((Mapping::Fill, None)))?,
            word => (Mapping::Fill, Some(part(word)?)),
        };
        self.counts_threads = self.parts == Some(Level::Thread);
        self.binding = Binding::Implied;
        words.try_for_each(|word| self.qualify(word))
    }

    fn qualify(&mut self, word: &str) -> Result<()> {
        let (name, value) = word.split_once('=').unwrap_or((word, ""));
        let known = [
            "pe-list",
            "file",
            "pe",
            "span",
            "ordered",
            "hwtcpus",
            "corecpus",
            "oversubscribe",
            "nooversubscribe",
            "nolocal",
            "inherit",
            "noinherit",
            "donotlaunch",
            "donotresolve",
            "display",
            "displaydevel",
        ];
        match complete(name, &known).unwrap_or(name) {
            "pe-list" => {
                self.cpu_list =
                    Some(parse_list(value).with_context(|| format!("{value:?} is not a list of CPUs"))?);
                self.binding = Binding::To(Level::Host);
            }
            "file" => self.file = Some(value.into()),
            // Open MPI 4 also puts commas between qualifiers.
            _ if word.contains(',') => return word.split(',').try_for_each(|word| self.qualify(word)),
            "pe" => (self.width, self.binding) = (Some(count(value)?), Binding::To(Level::Core)),
            "span" if self.mapping == Mapping::Fill => self.mapping = Mapping::Span,
            "ordered" => self.is_ordered = true,
            "hwtcpus" => self.counts_threads = true,
            "corecpus" => self.counts_threads = false,
            "oversubscribe" => self.oversubscribe = Some(true),
            "nooversubscribe" => self.oversubscribe = Some(false),
            "nolocal" => self.avoids_this_host = true,
            "donotlaunch" => (self.shows_map, self.is_dry) = (true, true),
            "display" | "displaydevel" => self.shows_map = true,
            "inherit" => {
                self.ignored.push("inherit in --map-by (spawned jobs fill the free slots, unbound)".into())
            }
            "" | "span" | "noinherit" | "donotresolve" => {}
            _ => bail!(
                "{word:?} is not PE=N, pe-list=CPUS, file=FILE, span, ordered, hwtcpus, nolocal or oversubscribe"
            ),
        }
        Ok(())
    }

    fn bind_to(&mut self, text: &str) -> Result<()> {
        let text = text.trim().to_lowercase();
        let mut words = text.split([':', ',']);
        match spelled_out(words.next().unwrap_or_default(), &["none", "slot", "cpu-list"]).as_str() {
            "slot" => self.binding = Binding::To(self.unit()),
            "none" => self.binding = Binding::None,
            "" | "cpu-list" => {}
            word => {
                self.binding = Binding::To(level(word).with_context(|| format!("it takes none, {LEVELS}"))?)
            }
        }
        let known = ["ordered", "overload-allowed", "no-overload", "if-supported", "report"];
        words.try_for_each(|word| match complete(word, &known).unwrap_or(word) {
            "ordered" => self.qualify(word),
            // Open MPI needs these to do what we do anyway.
            "overload-allowed" | "no-overload" | "if-supported" => Ok(()),
            "report" => self.qualify("display"),
            _ if word.starts_with("limit=") => {
                self.ignored.push(format!("{word:?} in --bind-to (Hawser has no such qualifier)"));
                Ok(())
            }
            _ => bail!("{word:?} is not overload-allowed, if-supported or ordered"),
        })
    }

    fn rank_by(&mut self, text: &str) -> Result<()> {
        let text = text.trim().to_lowercase();
        let (first, manner) = text.split_once(':').unwrap_or((&text, ""));
        let first = &*spelled_out(first, &["slot", "fill", "span"]);
        let mapped = self.parts.unwrap_or(Level::Host);
        self.ranking = Some(match (first, level(first), manner) {
            ("slot", ..) => Ranking::BySlot,
            ("node", ..) => Ranking::ByNode,
            ("fill", _, "") => Ranking::Fill(mapped),
            ("span", _, "") => Ranking::Span(mapped),
            (_, Some(level), "") => Ranking::Cycle(level),
            (_, Some(level), "fill") => Ranking::Fill(level),
            (_, Some(level), "span") => Ranking::Span(level),
            _ => bail!("it takes slot, node, fill, span, {LEVELS}"),
        });
        Ok(())
    }
}
