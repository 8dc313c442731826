//! `mpirun`'s command line. As in Open MPI, every option takes one dash or two, and what follows a
//! program belongs to that program, up to a lone `:`.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use hawser_boot::Sources;

use super::flags::{self, Flag, UNMISTAKABLE};
use super::output_format::{OutputFormat, Tag};
use super::placement::PolicyOptions;
use crate::control::{App, Edit, Readers};

#[derive(Debug, PartialEq)]
pub enum Command {
    Help,
    Version,
    Run(Box<Options>),
}

#[derive(Debug, Default, PartialEq)]
pub struct Options {
    pub parts: Vec<AppContext>,
    /// For every rank.
    pub environment: Vec<(OsString, OsString)>,
    /// For every rank, applied after `environment`.
    pub edits: Vec<Edit>,
    /// Whether all of our variables go to every host, if the user has said.
    pub exports_all: Option<bool>,
    /// What goes before each program.
    pub wrapper: Vec<OsString>,
    pub policy_options: PolicyOptions,
    /// Hosts beyond those that the job would have.
    pub added: AppContext,
    pub default_host_file: Option<PathBuf>,
    pub most_hosts: Option<u32>,
    /// Sorts the hosts by their number of slots.
    pub host_order: Option<HostOrder>,
    /// Hydra's `-rankmap`: the index of each rank's host. The list repeats as needed.
    pub rank_map: Vec<u32>,
    /// Whether an option that only hydra has was given.
    pub has_hydra_option: bool,
    /// Whether `-H` was given, which hydra lacks.
    pub lists_like_open_mpi: bool,
    /// Whether `-x` was given, which hydra lacks too.
    pub exports_like_open_mpi: bool,
    /// Nothing shows that the command was written for Open MPI.
    pub may_be_hydras: bool,
    /// What has no effect, each with the reason.
    pub ignored: Vec<String>,
    pub shows_map: bool,
    pub shows_hosts: bool,
    pub shows_traffic: bool,
    pub is_dry: bool,
    pub is_quiet: bool,
    pub output_format: OutputFormat,
    pub readers: Readers,
    pub parent: Option<String>,
    /// The user's, or that of the parent.
    pub universe_size: Option<u32>,
    pub timeout: Option<Duration>,
    pub surveys_at_timeout: bool,
    pub pid_file: Option<PathBuf>,
    /// How often the job may be started again after the loss of a host, and with how few ranks.
    pub restarts: u32,
    pub least_ranks: Option<u32>,
    /// As with hydra, a death that the job outlives still decides the exit status.
    pub fails_by_deaths: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum HostOrder {
    Ascending,
    Descending,
}

/// One program of a job, with the options that came before it.
#[derive(Debug, Default, PartialEq)]
pub struct AppContext {
    pub app: App,
    pub ranks: Option<u32>,
    /// The standard's `-soft`: the largest of these that is not over `ranks` is started.
    pub allowed_ranks: Vec<u32>,
    pub host_lists: Vec<String>,
    pub host_files: Vec<PathBuf>,
    /// In place of [`Options::exports_all`].
    pub exports_all: Option<bool>,
}

impl AppContext {
    pub fn names_hosts(&self) -> bool {
        !self.host_lists.is_empty() || !self.host_files.is_empty()
    }
}

pub use crate::script::Variables;

/// The values of one option.
pub struct Values<'a>(pub Vec<&'a OsStr>);

impl Values<'_> {
    /// Empty for an optional one that was left out.
    pub fn text(&self, index: usize) -> String {
        self.0.get(index).map(|value| value.to_string_lossy().into()).unwrap_or_default()
    }
}

pub struct Reader<'a> {
    pub options: Options,
    pub part: AppContext,
    pub answer: Option<Command>,
    variables: &'a Variables,
    /// The current option, as the user wrote it.
    flag: String,
    /// From a file, to be read once the command line has been.
    programs: Option<Vec<OsString>>,
}

/// `variables` are those that `-x NAME` passes on.
pub fn parse(words: &[OsString], variables: &Variables) -> Result<Command> {
    let (options, part, flag) = Default::default();
    let mut reader = Reader { options, part, answer: None, variables, flag, programs: None };
    if let Some(limit) = reader.variable("MPIEXEC_TIMEOUT").filter(|limit| !limit.is_empty()) {
        reader.options.timeout = time_limit(&limit).context("MPIEXEC_TIMEOUT")?;
    }
    reader.read(words, false)?;
    if let Some(words) = reader.programs.take() {
        reader.read(&words, true)?;
        ensure!(reader.programs.is_none(), "a file of programs may not name another");
        let is_complete = !reader.options.parts.is_empty() && reader.part.ranks.is_none();
        ensure!(is_complete || reader.answer.is_some(), "the file of programs ends with no program to run");
    }
    Ok(reader.answer.unwrap_or(Command::Run(Box::new(reader.options))))
}

impl Reader<'_> {
    fn read(&mut self, words: &[OsString], is_file: bool) -> Result<()> {
        for mut words in words.split(|word| word == ":") {
            while let Some((name, flag, values)) = take_flag(&mut words)? {
                self.options.has_hydra_option |= flag.is_hydras();
                self.flag = name.clone();
                (flag.act)(self, &values).context(name)?;
                if self.answer.is_some() {
                    return Ok(());
                }
            }
            match words.split_first() {
                Some((program, arguments)) => self.finish_part(program, arguments)?,
                // In a file, a line may end in a colon, or hold only options for the next.
                None => ensure!(
                    is_file || self.programs.is_some(),
                    "no program to run was given; see mpirun --help"
                ),
            }
        }
        Ok(())
    }

    fn finish_part(&mut self, program: &OsStr, arguments: &[OsString]) -> Result<()> {
        let mut part = std::mem::take(&mut self.part);
        (part.app.program, part.app.arguments) = (program.into(), arguments.into());
        if !part.allowed_ranks.is_empty() {
            let allowed =
                part.allowed_ranks.iter().filter(|count| part.ranks.is_none_or(|most| **count <= most));
            part.ranks = Some(*allowed.max().context("-soft allows no number of ranks up to that of -n")?);
        }
        self.options.parts.push(part);
        Ok(())
    }

    pub fn variable(&self, name: &str) -> Option<OsString> {
        self.variables.get(OsStr::new(name)).cloned()
    }

    /// Notes that the current option has no effect.
    pub fn ignore(&mut self, reason: &str) {
        self.options.ignored.push(format!("{} ({reason})", self.flag));
    }

    /// Notes that this word among the current option's values has no effect.
    pub fn ignore_word(&mut self, word: &str, reason: &str) {
        self.options.ignored.push(format!("{} {} ({reason})", self.flag, word.escape_debug()));
    }

    /// What comes before the first program holds for all, except among those that are spawned together.
    fn is_for_all(&self) -> bool {
        self.options.parts.is_empty() && self.options.parent.is_none()
    }

    pub fn edit(&mut self, edit: Edit) {
        if self.is_for_all() { &mut self.options.edits } else { &mut self.part.app.edits }.push(edit);
    }

    pub fn name_hosts(&mut self, list: String) {
        self.options.lists_like_open_mpi |= self.flag.ends_with('H');
        self.part.host_lists.push(list);
    }

    pub fn reach_by(&mut self, agent: &OsStr) {
        self.set("HAWSER_AGENT", agent);
        self.set("OMPI_MCA_plm", "rsh");
    }

    pub fn set(&mut self, name: &str, value: impl AsRef<OsStr>) {
        self.options.environment.push((name.into(), value.as_ref().into()));
    }

    /// A variable that is not set is passed over, since job scripts name those freely.
    pub fn export(&mut self, word: &OsStr) -> Result<()> {
        let (name, value) = split_at_equals(word);
        ensure!(
            !name.is_empty() && !name.as_bytes().starts_with(b"-"),
            "it needs NAME or NAME=VALUE, not {word:?}"
        );
        let found = match value {
            Some(value) => vec![(name.into(), value.into())],
            None => self.matching(name),
        };
        if self.is_for_all() { &mut self.options.environment } else { &mut self.part.app.environment }
            .extend(found);
        Ok(())
    }

    /// Our variable of that name, or all that `NAME*` covers.
    pub fn matching(&self, pattern: &OsStr) -> Vec<(OsString, OsString)> {
        let found = self.variables.iter().filter(|(name, _)| crate::control::covers(pattern, name));
        found.map(|(name, value)| (name.clone(), value.clone())).collect()
    }

    pub fn map_by(&mut self, how: String) {
        self.options.policy_options.map_by = Some(how);
    }

    pub fn qualify(&mut self, name: &str, values: &Values) {
        let value = values.0.first().map(|value| value.to_string_lossy());
        self.options.policy_options.qualifiers.push(format!("{name}={}", value.unwrap_or_default()));
    }

    /// What the command line sets comes first.
    pub fn read_parameters(&mut self, files: &str) -> Result<()> {
        for file in files.split(',') {
            let assignments = hawser_boot::read_assignments(file.as_ref())?.into_iter();
            self.options
                .environment
                .splice(..0, assignments.map(|(name, value)| (name.into(), value.into())));
        }
        Ok(())
    }

    pub fn read_programs(&mut self, file: &Path) -> Result<()> {
        let text = hawser_boot::read_text(file).with_context(|| format!("cannot read {file:?}"))?;
        let split = |(line, number)| {
            shlex::split(line).with_context(|| format!("line {number} of {file:?} lacks a closing quote"))
        };
        let text = text.replace("\\\n", " ");
        let lines = text.lines().zip(1..).map(split).collect::<Result<Vec<_>>>()?;
        self.programs = Some(lines.join(&":".to_owned()).into_iter().map(Into::into).collect());
        Ok(())
    }
}

impl Options {
    /// Fills in what the command line leaves open, from the MCA parameters that stand for options.
    pub fn take_parameters(&mut self, sources: &Sources) {
        let parameter = |names: &[&str]| {
            names.iter().find_map(|name| sources.variable(&format!("OMPI_MCA_{name}"))).map(String::from)
        };
        let is_on = |name| sources.is_on(&format!("OMPI_MCA_{name}"));
        let policy_options = &mut self.policy_options;
        for (wish, names) in [
            (&mut policy_options.map_by, ["rmaps_base_mapping_policy", "rmaps_default_mapping_policy"]),
            (&mut policy_options.rank_by, ["rmaps_base_ranking_policy", "rmaps_default_ranking_policy"]),
            (&mut policy_options.bind_to, ["hwloc_base_binding_policy", "hwloc_default_binding_policy"]),
        ] {
            *wish = wish.take().or(parameter(&names));
        }
        let switches =
            [("rmaps_base_oversubscribe", "oversubscribe"), ("hwloc_base_use_hwthreads_as_cpus", "hwtcpus")];
        policy_options
            .qualifiers
            .splice(..0, switches.into_iter().filter(|(name, _)| is_on(*name)).map(|(_, word)| word.into()));
        self.shows_map |= is_on("hwloc_base_report_bindings");
        self.output_format.tag =
            self.output_format.tag.take().or(is_on("orte_tag_output").then_some(Tag::OpenMpi));
        let default = parameter(&["orte_default_hostfile", "prte_default_hostfile"]);
        self.default_host_file = default.filter(|file| file != "none").map(Into::into);
        for word in parameter(&["mca_base_env_list"]).iter().flat_map(|list| list.split(';')) {
            let (name, value) = split_at_equals(word.as_ref());
            let value = value.map(Into::into).or_else(|| std::env::var_os(name));
            self.environment.splice(..0, value.map(|value| (name.into(), value)));
        }
    }

    /// A notice, if one of our options has been put where it goes to the program.
    pub fn misplaced(&self) -> Option<String> {
        let is_launcher = |word: &&OsString| {
            Path::new(word).file_name().is_some_and(|name| {
                ["mpirun", "mpiexec"].iter().any(|launcher| name.as_bytes().starts_with(launcher.as_bytes()))
            })
        };
        self.parts.iter().find_map(|AppContext { app, .. }| {
            let words =
                [&app.program].into_iter().chain(&app.arguments).take_while(|word| !is_launcher(word));
            let mut flags = words
                .skip(1)
                .filter_map(|word| split_at_equals(word).0.to_str().filter(|word| word.starts_with('-')));
            let flag = flags.find(|flag| UNMISTAKABLE.contains(&flag.trim_start_matches('-')))?;
            Some(format!(
                "{flag} comes after {:?}, so it goes to that program; put mpirun's options before it",
                app.program
            ))
        })
    }
}

/// Takes an option and its values off the front of `words`, unless the program comes next.
fn take_flag<'a>(words: &mut &'a [OsString]) -> Result<Option<(String, &'static Flag, Values<'a>)>> {
    let Some(word) = words.first().filter(|word| word.as_bytes().starts_with(b"-")) else { return Ok(None) };
    words.split_off_first();
    if word == "--" {
        return Ok(None);
    }
    let (name, attached) = split_at_equals(word);
    let name = name.to_string_lossy().into_owned();
    let flag = flags::find(&name)?;
    let mut values = Vec::from_iter(attached);
    ensure!(values.len() <= flag.values.len(), "{name} takes no value");
    if flag.values.first().is_some_and(|value| value.starts_with('[')) {
        return Ok(Some((name, flag, Values(values))));
    }
    // Hydra also takes `-genv NAME=VALUE`.
    if let (["NAME", "VALUE"], Some((name, Some(value)))) =
        (flag.values, words.first().map(|word| split_at_equals(word)))
        && values.is_empty()
    {
        words.split_off_first();
        values = vec![name, value];
    }
    let rest = words.split_off(..flag.values.len() - values.len());
    values.extend(
        rest.with_context(|| format!("{name} needs {}", flag.values.join(" ")))?
            .iter()
            .map(OsString::as_os_str),
    );
    Ok(Some((name, flag, Values(values))))
}

fn split_at_equals(word: &OsStr) -> (&OsStr, Option<&OsStr>) {
    let mut halves = word.as_bytes().splitn(2, |byte| *byte == b'=').map(OsStr::from_bytes);
    (halves.next().unwrap_or_default(), halves.next())
}

/// As in the peers, a number below 1 sets none.
pub fn time_limit(text: &OsStr) -> Result<Option<Duration>> {
    let seconds = text.to_string_lossy().trim().parse::<i32>().ok();
    let seconds = seconds.with_context(|| format!("a whole number of seconds is needed, not {text:?}"))?;
    Ok((seconds > 0).then(|| Duration::from_secs(seconds as u64)))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parsed(line: &str) -> Result<Options> {
        let words: Vec<OsString> = line.split_whitespace().map(Into::into).collect();
        match parse(&words, &[("SET".into(), "inherited".into())].into())? {
            Command::Run(options) => Ok(*options),
            other => panic!("{other:?}"),
        }
    }

    #[test]
    fn options_take_one_dash_or_two_and_an_attached_value() {
        let plain = parsed("-np 4 --bind-to core --H=a app").unwrap();
        assert_eq!((plain.parts[0].ranks, plain.policy_options.bind_to.as_deref()), (Some(4), Some("core")));
        assert_eq!(parsed("--n=4 -bind-to=core -H a -- app").unwrap(), plain);
    }

    #[test]
    fn what_follows_a_program_is_its_own_up_to_a_colon() {
        let options = parsed("-x SET -x UNSET -x A=b=c -n 1 one -n 7 --help : -n 2 -x D= two").unwrap();
        assert_eq!(options.environment, [("SET".into(), "inherited".into()), ("A".into(), "b=c".into())]);
        assert_eq!(options.parts[0].app.arguments, ["-n", "7", "--help"]);
        assert_eq!((options.parts[0].ranks, options.parts[1].ranks), (Some(1), Some(2)));
        assert_eq!(options.parts[1].app.environment, [("D".into(), "".into())]);
    }

    #[test]
    fn parameters_and_hydras_variables_become_variables() {
        let options = parsed("-mca btl ^tcp -genv A b=c -genv D=e --allow-run-as-root app").unwrap();
        let expected = [("OMPI_MCA_btl", "^tcp"), ("A", "b=c"), ("D", "e")];
        assert_eq!(options.environment, expected.map(|(name, value)| (name.into(), value.into())));
    }

    #[test]
    fn a_file_of_programs_reads_like_a_line_with_colons() {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, "# two\r\n-n 1 one a\r\n\r\n-n 2\ttwo # last").unwrap();
        assert_eq!(
            parsed(&format!("-q --app {}", file.path().display())).unwrap(),
            parsed("-q -n 1 one a : -n 2 two").unwrap()
        );
    }

    #[test]
    fn hydras_file_of_programs_may_have_colons_and_lines_of_options() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let expected = parsed("-genv A b -n 1 one a : -n 2 two").unwrap();
        for text in [
            "-genv A b -n 1 one a :\n-n 2 two\n",
            "-genv A b\n-n 1 one a\n:\n-n 2 two :\n",
            "-genv A b -n 1 \\\r\n one a : -n 2 two",
        ] {
            std::fs::write(&file, text).unwrap();
            assert_eq!(
                parsed(&format!("-configfile {}", file.path().display())).unwrap(),
                expected,
                "{text}"
            );
        }
        std::fs::write(&file, "-n 1 one :\n-n 2\n").unwrap();
        assert!(parsed(&format!("-configfile {}", file.path().display())).is_err());
    }

    #[test]
    fn the_start_of_a_name_or_of_a_keyword_will_do() {
        assert_eq!(
            parsed("--report-bind --hostf f --output tag,time --runtime-o timeout=1:05 -x SE* app").unwrap(),
            parsed("--report-bindings --hostfile f --tag-output --timestamp-output --timeout 65 -x SET app")
                .unwrap()
        );
    }

    #[test]
    fn soft_picks_the_most_ranks_that_are_allowed() {
        for (line, ranks) in
            [("-n 9 -soft 2:10:2,7 app", 8), ("-soft 1:3 app", 3), ("-soft 10:2:-3 -n 9 app", 7)]
        {
            assert_eq!(parsed(line).unwrap().parts[0].ranks, Some(ranks));
        }
    }

    #[test]
    fn only_an_unmistakable_option_after_the_program_gets_a_notice() {
        assert!(
            parsed("app -in x --mca btl tcp")
                .unwrap()
                .misplaced()
                .unwrap()
                .starts_with("--mca comes after \"app\"")
        );
        for line in ["app -n 2 -x --timeout 3 mca", "env /bin/mpiexec -np 2 app"] {
            assert_eq!(parsed(line).unwrap().misplaced(), None);
        }
    }

    #[test]
    fn each_mistake_is_named() {
        for (line, stderr_tail) in [
            ("--mca orte_base_help_aggregate 0", "no program"),
            ("-n 2 app :", "no program"),
            ("-n", "-n needs N"),
            ("-n 0 app", "not \"0\""),
            ("-n 99999999999 app", "from 1 to"),
            ("-np app", "not \"app\""),
            ("--frobnicate app", "no option \"--frobnicate\""),
            ("--oversubscribe=no app", "takes no value"),
            ("--report app", "could be any of --report-bindings, "),
            ("--initial-errhandler ignore app", "mpi_errors_return, not \"ignore\""),
            ("--runtime-options fast app", "\"fast\" is no runtime option"),
            ("-n 1 -soft 2:4 app", "-soft allows no number"),
            ("--stdin some app", "a rank, all or none"),
            ("--timeout 2m app", "whole number of seconds"),
            ("-x -n 2 app", "-x: it needs NAME"),
        ] {
            let error = format!("{:#}", parsed(line).unwrap_err());
            assert!(error.contains(stderr_tail), "{line}: {error}");
        }
    }
}
