//! Where settings come from: the environment, then the user's MCA parameter files, then the site's file.
//!
//! The first of these that speaks of a setting decides it, whether in our words or in a peer's.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fmt;
use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use super::assignments::read_assignments;
use super::{DeviceChoice, REFUSED_PML, SETTINGS, Setting, Settings};
use crate::BootError;

const PREFIXES: [&str; 3] = ["HAWSER_", "OMPI_MCA_", "UCX_"];
const MAX_FILE_BYTES: u64 = 64 << 20;
/// `HAWSER_` variables that are not settings, and so are no misspellings.
const OTHER_VARIABLES: [&str; 7] = [
    crate::wire::RESTART_VARIABLE,
    crate::wire::TICKET_VARIABLE,
    "HAWSER_ABI",
    "HAWSER_DEFAULT_ABI",
    "HAWSER_CC",
    "HAWSER_CXX",
    "HAWSER_FC",
];

#[derive(Default)]
pub struct Sources {
    /// Each with its source's place in `files`, counted from 1, or 0 for the environment.
    variables: BTreeMap<String, (String, usize)>,
    files: Vec<PathBuf>,
}

/// Where a setting's value is from.
pub struct Origin<'a> {
    /// The setting's own, or a peer's.
    pub variable: &'static str,
    pub file: Option<&'a Path>,
}

impl fmt::Display for Origin<'_> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.file {
            Some(file) => write!(out, "{} in {}", self.variable, file.display()),
            None => write!(out, "{} in the environment", self.variable),
        }
    }
}

impl Sources {
    /// Reads them from this process's environment and files.
    pub fn of_process() -> Result<Sources, BootError> {
        Sources::new(std::env::vars_os().chain(super::written()), crate::tree_of_library().ok().as_deref())
    }

    /// Of two variables with one name, the later counts.
    pub fn new(
        environment: impl IntoIterator<Item = (OsString, OsString)>,
        tree: Option<&Path>,
    ) -> Result<Sources, BootError> {
        let (mut sources, mut home) = (Sources::default(), None);
        let text = |word: OsString| word.to_string_lossy().into_owned();
        let environment = environment.into_iter().inspect(|(name, value)| {
            if name == "HOME" {
                home = Some(Path::new(value).join(".openmpi/mca-params.conf"));
            }
        });
        sources.add(environment.map(|(name, value)| (text(name), text(value))).collect(), 0);
        let listed =
            ["OMPI_MCA_mca_base_param_files", "OMPI_MCA_mca_param_files"].map(|name| sources.variable(name));
        let users: Vec<PathBuf> = match listed.into_iter().flatten().next() {
            Some(list) => list.split([',', ':']).map(PathBuf::from).collect(),
            None => Vec::from_iter(home),
        };
        let sites =
            tree.map(|tree| tree.join("etc/hawser.conf")).into_iter().chain(["/etc/hawser.conf".into()]);
        let site = sources.variable("HAWSER_SITE_FILE").map(PathBuf::from);
        let site = site.or_else(|| sites.into_iter().find(|file| file.exists()));
        for file in users.into_iter().filter(|file| file.is_file()).chain(site) {
            sources.add(read_assignments(&file)?, sources.files.len() + 1);
            sources.files.push(file);
        }
        Ok(sources)
    }

    fn add(&mut self, assignments: Vec<(String, String)>, source: usize) {
        // Open MPI 5 has a second prefix for its launcher's parameters.
        let rename = |(name, value): (String, String)| (name.replacen("PRTE_MCA_", "OMPI_MCA_", 1), value);
        for (name, value) in BTreeMap::from_iter(assignments.into_iter().map(rename)) {
            // Remove the prefix that we added to stop Open MPI, leaving the user's own value.
            let value = value.trim().trim_start_matches(REFUSED_PML);
            if PREFIXES.iter().any(|prefix| name.starts_with(prefix)) && !value.is_empty() {
                self.variables.entry(name).or_insert((value.into(), source));
            }
        }
    }

    pub fn variable(&self, name: &str) -> Option<&str> {
        self.variables.get(name).map(|(value, _)| value.as_str())
    }

    /// The files that were read.
    pub fn files(&self) -> &[PathBuf] {
        &self.files
    }

    /// With no origin, it is the default. A peer's value that makes no sense here is passed over.
    pub fn resolve(&self, setting: &Setting) -> (String, Option<Origin<'_>>) {
        let own = self.variable(setting.name).map(|value| (setting.name, value.to_owned()));
        let theirs =
            self.meanings(setting.name).into_iter().filter(|(_, value)| (setting.check)(value).is_ok());
        let source = |variable: &str| self.variables[variable].1;
        let Some((variable, value)) =
            own.into_iter().chain(theirs).min_by_key(|(variable, _)| source(variable))
        else {
            return (self.default_of(setting).into(), None);
        };
        let file = source(variable).checked_sub(1).map(|index| self.files[index].as_path());
        (value, Some(Origin { variable, file }))
    }

    fn default_of(&self, setting: &Setting) -> &'static str {
        // A job that can go on without a host gains nothing by waiting long for it.
        if setting.name == "HAWSER_PATIENCE" && self.outlives_hosts() { "60" } else { setting.default }
    }

    /// Whether the job has fault tolerance, or may be started again.
    pub fn outlives_hosts(&self) -> bool {
        let setting = SETTINGS.iter().find(|setting| setting.name == "HAWSER_FAULT_TOLERANCE");
        self.variable(crate::wire::RESTART_VARIABLE).is_some()
            || setting.is_some_and(|setting| setting.read(self).unwrap_or(false))
    }

    pub fn device_choice(&self) -> DeviceChoice {
        const OURS: &str = "HAWSER_DEVICES";
        let setting = SETTINGS.iter().find(|setting| setting.name == OURS).expect("it is in the table");
        match self.resolve(setting) {
            (list, Some(Origin { variable: OURS, .. })) => DeviceChoice::new(vec![(OURS, list)]),
            _ => DeviceChoice::new(self.device_lists()),
        }
    }

    pub fn settings(&self) -> Result<Settings, BootError> {
        Settings::read(self)
    }

    /// A line for each variable that looks like a setting and is none.
    pub fn misspellings(&self) -> Vec<String> {
        let known = || SETTINGS.iter().map(|setting| setting.name).chain(OTHER_VARIABLES);
        let ours = self.variables.keys().filter(|name| name.starts_with(PREFIXES[0]));
        let complain = |name: &String| {
            let distance = |known: &&str| strsim::osa_distance(&name.to_uppercase(), known);
            let hint =
                match known().min_by_key(distance).filter(|nearest| distance(nearest) <= name.len() / 5) {
                    Some(nearest) => format!("did you mean {nearest}?"),
                    None => "hawser info lists them".into(),
                };
            format!("{} is not a setting, and is ignored; {hint}", name.escape_debug())
        };
        ours.filter(|name| !known().any(|known| known == *name)).map(complain).collect()
    }
}

/// A file that a user has written, in UTF-8 or with a byte-order mark, with each line end as `\n`.
pub fn read_text(file: &Path) -> io::Result<String> {
    let mut bytes = Vec::new();
    File::open(file)?.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes)?;
    if bytes.len() as u64 > MAX_FILE_BYTES {
        return Err(io::Error::other(format!("it is over the limit of {} MiB", MAX_FILE_BYTES >> 20)));
    }
    Ok(encoding_rs::UTF_8.decode(&bytes).0.replace("\r\n", "\n").replace('\r', "\n"))
}
