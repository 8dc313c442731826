//! Which ABI to build for: the user's or the site's choice, or else that of the `mpicc` that `hawser env` shadowed.

use std::fmt;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result};
use hawser_boot::Sources;
pub use hawser_gen::Abi;

/// What `hawser env` found. It counts for less than `HAWSER_ABI`, wherever that is set.
pub const DEFAULT_VARIABLE: &str = "HAWSER_DEFAULT_ABI";

/// Written as `openmpi`, or `openmpi-5.0.10`.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Target {
    pub abi: Abi,
    /// The peer's release. The headers of some libraries insist on the one that they were built with.
    release: Option<[u16; 3]>,
}

impl fmt::Display for Target {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(self.abi.name())?;
        self.release.map_or(Ok(()), |[major, minor, patch]| write!(out, "-{major}.{minor}.{patch}"))
    }
}

impl Target {
    fn parse(source: &str, text: &str) -> Result<Target> {
        let parsed = || {
            let (name, release) =
                text.trim().split_once('-').map_or((text.trim(), None), |(name, rest)| (name, Some(rest)));
            let abi = Abi::ALL.into_iter().find(|abi| abi.name().eq_ignore_ascii_case(name))?;
            let Some(release) = release else { return Some(Target { abi, release: None }) };
            let numbers: Vec<u16> =
                release.split('.').map(|number| number.parse().ok()).collect::<Option<_>>()?;
            (abi != Abi::Standard).then_some(Target { abi, release: Some(numbers.try_into().ok()?) })
        };
        parsed().with_context(|| {
            format!("{source} is {text:?}, which is not standard, openmpi or mpich, or a release such as mpich-4.0.2")
        })
    }

    /// What `--abi`, the environment or the site's file has chosen.
    pub fn chosen(option: Option<&str>, sources: &Sources) -> Result<Option<Target>> {
        let named = option
            .map(|text| ("--abi", text))
            .or(sources.variable("HAWSER_ABI").map(|text| ("HAWSER_ABI", text)));
        named.map(|(source, text)| Target::parse(source, text)).transpose()
    }

    pub fn of_wrapper(option: Option<&str>, sources: &Sources) -> Result<Target> {
        let default = sources.variable(DEFAULT_VARIABLE).map(|text| Target::parse(DEFAULT_VARIABLE, text));
        Ok(default.transpose()?.unwrap_or_default().unless(Target::chosen(option, sources)?))
    }

    /// `chosen`, if there is one. It inherits our release if it names the same ABI and no release.
    pub fn unless(self, chosen: Option<Target>) -> Target {
        chosen.filter(|chosen| chosen.abi != self.abi || chosen.release.is_some()).unwrap_or(self)
    }

    /// The macros by which the peer's `mpi.h` gives its release.
    pub fn macros(self) -> Vec<(&'static str, u64)> {
        let Some([major, minor, patch]) = self.release.map(|release| release.map(u64::from)) else {
            return Vec::new();
        };
        match self.abi {
            Abi::Mpich => {
                vec![("MPICH_NUMVERSION", major * 10_000_000 + minor * 100_000 + patch * 1000 + 300)]
            }
            _ => OPEN_MPI_RELEASE.into_iter().zip([major, minor, patch]).collect(),
        }
    }

    /// The ABI of the first `mpicc` on `PATH` that is not ours. With none, or an unknown one, the standard ABI.
    pub fn shadowed() -> Target {
        let ours = std::env::current_exe().ok();
        let path = std::env::var_os("PATH").unwrap_or_default();
        let mut wrappers = std::env::split_paths(&path).map(|folder| folder.join("mpicc"));
        let wrapper = wrappers.find(|file| file.is_file() && file.canonicalize().ok() != ours);
        wrapper.and_then(|wrapper| Target::of_peer(&wrapper)).unwrap_or_default()
    }

    /// Every peer's wrapper answers `-show`, and does so without its compiler.
    fn of_peer(wrapper: &Path) -> Option<Target> {
        let shown = Command::new(wrapper).arg("-show").stdin(Stdio::null()).output().ok()?.stdout;
        let words = shlex::split(&String::from_utf8_lossy(&shown))?;
        if words.iter().any(|word| word == "-lmpi_abi") {
            return None;
        }
        let folders = words.iter().filter_map(|word| word.strip_prefix("-I")).map(PathBuf::from);
        let mut folders = folders.chain([wrapper.with_file_name("../include")]);
        let header = folders.find_map(|folder| fs::read(folder.join("mpi.h")).ok())?;
        let header = String::from_utf8_lossy(&header);
        let number = |name: &str| {
            header.lines().find_map(|line| match line.split_whitespace().collect::<Vec<_>>()[..] {
                ["#define", defined, value, ..] if defined == name => value.parse::<u32>().ok(),
                _ => None,
            })
        };
        if let [Some(major), Some(minor), Some(patch)] = OPEN_MPI_RELEASE.map(number) {
            return Some(Target {
                abi: Abi::OpenMpi,
                release: Some([major, minor, patch].map(|part| part as u16)),
            });
        }
        let version = number("MPICH_NUMVERSION")?;
        let release = [version / 10_000_000, version / 100_000 % 100, version / 1000 % 100];
        Some(Target { abi: Abi::Mpich, release: Some(release.map(|part| part as u16)) })
    }
}

const OPEN_MPI_RELEASE: [&str; 3] = ["OMPI_MAJOR_VERSION", "OMPI_MINOR_VERSION", "OMPI_RELEASE_VERSION"];
