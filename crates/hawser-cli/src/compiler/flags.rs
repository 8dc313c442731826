//! What a wrapper adds to the compiler's command.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

use super::target::{Abi, Target};
use super::{FORTRAN, Language, is_peers_library, modules, variable, words_of};
use crate::tree::Tree;

#[derive(Default)]
pub struct Flags {
    pub include_folders: Vec<PathBuf>,
    pub library_folders: Vec<PathBuf>,
    pub libraries: Vec<String>,
    run_time_folder: PathBuf,
    linker_plugin: PathBuf,
    for_compiler: Vec<OsString>,
    /// The user's, from the peers' variables and profiles.
    pub before_libraries: Vec<OsString>,
    pub after_libraries: Vec<OsString>,
}

impl Flags {
    pub fn new(
        language: &Language,
        target: Target,
        compiler: &[OsString],
        arguments: &[OsString],
    ) -> Result<Flags> {
        let tree = Tree::locate()?;
        let name = target.abi.name();
        let (include, lib, c, fortran) = match target.abi {
            Abi::Standard => (tree.include(), tree.lib(), "mpi_abi".to_owned(), "hawser-fortran".to_owned()),
            _ => (
                tree.include().join("hawser").join(name),
                tree.lib().join("hawser"),
                format!("hawser-{name}"),
                format!("hawser-{name}-fortran"),
            ),
        };
        // In Open MPI these replace the wrapper's own flags. Ours are needed whatever they say.
        let users = |name: &str| -> Result<Vec<OsString>> {
            let words = variable(name).map(|value| words_of(name, &value)).transpose()?.unwrap_or_default();
            Ok(words.into_iter().filter(|word| !is_peers_library(word)).collect())
        };
        let mut flags = Flags {
            include_folders: vec![include],
            library_folders: vec![lib.clone()],
            libraries: vec![c],
            run_time_folder: lib,
            linker_plugin: tree.lib().join(format!("hawser/link-check-{name}")),
            for_compiler: [users("OMPI_CPPFLAGS")?, users(language.flags_variable)?].concat(),
            before_libraries: users("OMPI_LDFLAGS")?,
            after_libraries: users("OMPI_LIBS")?,
        };
        if *language == FORTRAN {
            flags.libraries.insert(0, fortran);
            if let Some(folder) = modules::folder(&tree.module_source(name), compiler)? {
                flags.include_folders.push(folder.clone());
                flags.library_folders.push(folder);
                flags.libraries.push(modules::LIBRARY.to_owned());
            }
            return Ok(flags);
        }
        for (name, value) in target.macros() {
            let start = format!("-D{name}=");
            if !arguments.iter().any(|word| word.as_bytes().starts_with(start.as_bytes())) {
                flags.for_compiler.push(format!("{start}{value}").into());
            }
        }
        Ok(flags)
    }

    /// MPICH's `-profile=NAME`: the shell variables of `NAME.conf`, or else the library of that name.
    pub fn add_profile(&mut self, name: &str) -> Result<()> {
        let folders = [Tree::locate()?.root().join("etc"), ".".into()];
        let Some(file) =
            folders.map(|folder| folder.join(format!("{name}.conf"))).into_iter().find(|file| file.is_file())
        else {
            self.before_libraries.push(format!("-l{name}").into());
            return Ok(());
        };
        let script = r#". "$0" >&2; printf '%s\0' "$PROFILE_INCPATHS" "$PROFILE_PRELIB" "$PROFILE_POSTLIB""#;
        let output = Command::new("sh").args(["-c", script]).arg(&file).stdin(Stdio::null()).output();
        let output = output.context("cannot run sh")?;
        let complaint = String::from_utf8_lossy(&output.stderr);
        ensure!(output.status.success(), "cannot read the profile {}: {}", file.display(), complaint.trim());
        let lists = [&mut self.for_compiler, &mut self.before_libraries, &mut self.after_libraries];
        for (list, value) in lists.into_iter().zip(String::from_utf8_lossy(&output.stdout).split('\0')) {
            list.extend(value.split_whitespace().map(OsString::from));
        }
        Ok(())
    }

    pub fn compile(&self) -> Vec<OsString> {
        self.include_folders
            .iter()
            .map(|folder| joined("-I", folder))
            .chain(self.for_compiler.clone())
            .collect()
    }

    pub fn search(&self) -> Vec<OsString> {
        self.library_folders.iter().map(|folder| joined("-L", folder)).collect()
    }

    /// Has a link that no wrapper runs checked for mixed ABIs.
    pub fn link_check(&self) -> Vec<OsString> {
        for_linker("-plugin", &self.linker_plugin)
    }

    pub fn link(&self) -> Vec<OsString> {
        let mut words = for_linker("-rpath", &self.run_time_folder);
        words.push("-Wl,--enable-new-dtags".into());
        let libraries = self.libraries.iter().map(|library| format!("-l{library}").into()).collect();
        [words, self.before_libraries.clone(), libraries, self.after_libraries.clone()].concat()
    }
}

/// `-Wl,` would split a path at its commas, but it is what every compiler and build system knows.
fn for_linker(option: &str, path: &Path) -> Vec<OsString> {
    if path.as_os_str().as_bytes().contains(&b',') {
        vec!["-Xlinker".into(), option.into(), "-Xlinker".into(), path.into()]
    } else {
        vec![joined(&format!("-Wl,{option},"), path)]
    }
}

fn joined(flag: &str, path: &Path) -> OsString {
    [OsStr::new(flag), path.as_os_str()].into_iter().collect()
}
