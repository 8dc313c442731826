//! How the daemons of other hosts are started: by ssh, or by the batch system, which may forbid ssh.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use hawser_boot::{Settings, Sources};

use super::allocation::System;

#[derive(Clone, Copy, PartialEq)]
pub enum Startup {
    /// Each daemon talks over its agent's input and output, if those turn out to be carried.
    Login,
    /// The agent only starts the daemon, which calls back.
    Call,
    /// `srun` starts them all, and they call back.
    Step,
    /// Hydra's `-launcher fork`: every host is this one.
    Fork,
}

pub struct LaunchMethod {
    pub way: Startup,
    /// The agent's command, up to the host's name.
    pub agent: Vec<String>,
}

/// Whether a list of Open MPI's components, or after a `^` of those to leave out, allows `component`.
pub fn allows(list: Option<&str>, component: &str) -> bool {
    list.is_none_or(|list| list.starts_with('^') != list.contains(component))
}

impl LaunchMethod {
    pub fn choose(system: Option<System>, settings: &Settings, sources: &Sources) -> Result<LaunchMethod> {
        let plm = sources.variable("OMPI_MCA_plm");
        let shuns_qrsh = ["OMPI_MCA_plm_rsh_disable_qrsh", "OMPI_MCA_plm_ssh_disable_qrsh"]
            .map(|name| sources.is_on(name));
        let is_chosen = !settings.agent.eq_ignore_ascii_case("auto");
        // A container often has a batch system's variables but not its commands.
        let own = match system {
            Some(System::Slurm) if allows(plm, "slurm") => find("srun", []),
            _ if is_chosen => None,
            Some(System::Pbs) if allows(plm, "tm") => find("pbs_tmrsh", pbs_folder()).or_else(|| {
                find("pbsdsh", []).filter(|_| variable("PBS_VERSION").is_some_and(|it| it.contains("TORQUE")))
            }),
            Some(System::Lsf) if allows(plm, "lsf") => {
                find("blaunch", variable("LSF_BINDIR").map(Into::into))
            }
            Some(System::Flux) if allows(plm, "flux") => find("flux", []),
            Some(System::GridEngine) if !shuns_qrsh.contains(&true) => find("qrsh", grid_engines_folder()),
            _ => None,
        };
        let mut agent = match own {
            Some(command) => vec![command],
            None => {
                let extra =
                    sources.variable("OMPI_MCA_plm_rsh_args").or(sources.variable("OMPI_MCA_plm_ssh_args"));
                words(if is_chosen { &settings.agent } else { "ssh" }, extra.unwrap_or_default())?
            }
        };
        let (way, needed) = match name_of(&agent) {
            _ if plm == Some("fork") => (Startup::Fork, &[][..]),
            "srun" if system == Some(System::Slurm) => (Startup::Step, &[][..]),
            "qrsh" => (Startup::Call, &["-inherit"][..]),
            "pbsdsh" => (Startup::Call, &["-h"][..]),
            "flux" if system == Some(System::Flux) => (Startup::Call, &["exec", "-r"][..]),
            "pbs_tmrsh" | "blaunch" => (Startup::Call, &[][..]),
            _ => (Startup::Login, &[][..]),
        };
        let missing = Vec::from_iter(needed.iter().filter(|flag| agent.iter().all(|word| word != *flag)));
        agent.extend(missing.into_iter().map(|flag| flag.to_string()));
        Ok(LaunchMethod { way, agent })
    }

    pub fn name(&self) -> &str {
        name_of(&self.agent)
    }

    /// Whether the agent hands its command to a shell.
    pub fn has_shell(&self) -> bool {
        !["pbs_tmrsh", "pbsdsh", "flux"].contains(&self.name())
    }
}

fn name_of(agent: &[String]) -> &str {
    agent[0].rsplit('/').next().unwrap_or_default()
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

/// In `folder`, or else on the search path.
fn find(command: &str, folder: impl IntoIterator<Item = PathBuf>) -> Option<String> {
    let search_path = std::env::var_os("PATH").unwrap_or_default();
    let mut files =
        folder.into_iter().chain(std::env::split_paths(&search_path)).map(|folder| folder.join(command));
    files.find(|file| file.is_file())?.into_os_string().into_string().ok()
}

fn pbs_folder() -> Option<PathBuf> {
    let configured = || {
        let text =
            std::fs::read_to_string(variable("PBS_CONF_FILE").unwrap_or("/etc/pbs.conf".into())).ok()?;
        text.lines().find_map(|line| Some(line.strip_prefix("PBS_EXEC=")?.trim().to_owned()))
    };
    Some(Path::new(&variable("PBS_EXEC").or_else(configured)?).join("bin"))
}

fn grid_engines_folder() -> Option<PathBuf> {
    let by_parts =
        || Some(format!("{}/bin/{}", variable("SGE_ROOT")?, variable("ARC").or(variable("SGE_ARCH"))?));
    variable("SGE_BINARY_PATH").or_else(by_parts).map(Into::into)
}

/// Open MPI's parameter may list several agents, as in `ssh : rsh`.
fn words(agents: &str, extra: &str) -> Result<Vec<String>> {
    let first = agents.split(" : ").next().unwrap_or_default();
    let words = shlex::split(&format!("{first} {extra}")).filter(|words| !words.is_empty());
    words.with_context(|| format!("the agent {agents:?} is not a command"))
}
