//! The Fortran modules. Their files suit one compiler only, so the user's own builds them on first use.
//!
//! Each build has a folder in the user's cache, named after the source and the compiler. It appears whole, by
//! a rename, and never changes afterwards, so any number of wrappers can run at once on any number of hosts.

use std::ffi::OsString;
use std::fs::{self, File};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, bail};

/// The modules' object file, which has the compiler's own descriptions of their types.
pub const LIBRARY: &str = "hawser-modules";

/// The folder with the modules of `source`, or `None` if there is no such compiler, which the caller reports.
pub fn folder(source: &Path, compiler: &[OsString]) -> Result<Option<PathBuf>> {
    // Module files depend on the compiler's version, and a module system can change that under the same name.
    let Ok(release) = command(compiler).arg("--version").env("LC_ALL", "C").output() else { return Ok(None) };
    let text = fs::read(source).with_context(|| format!("cannot read {}", source.display()))?;
    let mut identity = DefaultHasher::new();
    (text, compiler, release.stdout).hash(&mut identity);
    let name = format!("modules-{:016x}", identity.finish());

    let cache = cache()?;
    let folder = cache.join(&name);
    if folder.exists() {
        return Ok(Some(folder));
    }
    // This only spares work, so a file system without locks does no harm.
    let _turn = File::create(folder.with_extension("lock")).inspect(|lock| _ = lock.lock());
    if !folder.exists() {
        let draft =
            tempfile::Builder::new().prefix(&name).tempdir_in(&cache).with_context(|| unwritable(&cache))?;
        build(source, compiler, draft.path())?;
        if let Err(error) = fs::rename(draft.path(), &folder)
            && !folder.exists()
        {
            return Err(error).context(unwritable(&cache));
        }
    }
    Ok(Some(folder))
}

fn command(compiler: &[OsString]) -> Command {
    let mut command = Command::new(&compiler[0]);
    command.args(&compiler[1..]).stdin(Stdio::null());
    command
}

fn unwritable(cache: &Path) -> String {
    format!("cannot keep the Fortran modules in {}; name another folder in XDG_CACHE_HOME", cache.display())
}

fn cache() -> Result<PathBuf> {
    let named = std::env::var_os("XDG_CACHE_HOME").map(PathBuf::from).filter(|folder| folder.is_absolute());
    let usual =
        named.or_else(|| Some(std::env::home_dir()?.join(".cache"))).map(|folder| folder.join("hawser"));
    if let Some(usual) = usual.filter(|folder| fs::create_dir_all(folder).is_ok()) {
        return Ok(usual);
    }
    // Package builders run with no home. What lies here gets linked, so it must be the user's own.
    let user = rustix::process::geteuid().as_raw();
    let spare = std::env::temp_dir().join(format!("hawser-cache-{user}"));
    _ = rustix::fs::mkdir(&spare, rustix::fs::Mode::RWXU);
    match fs::symlink_metadata(&spare) {
        Ok(status) if status.is_dir() && status.uid() == user && status.mode() & 0o022 == 0 => Ok(spare),
        _ => bail!(unwritable(&spare)),
    }
}

fn build(source: &Path, compiler: &[OsString], folder: &Path) -> Result<()> {
    // Compilers agree on no option for where modules go, but all write them to the working directory.
    let mut compiler = compiler.to_vec();
    if Path::new(&compiler[0]).components().count() > 1 {
        compiler[0] = std::path::absolute(&compiler[0])?.into();
    }
    let mut compile = command(&compiler);
    compile.args(["-fPIC", "-c", "-o", "modules.o"]).arg(source);
    let mut archive = Command::new("ar");
    archive.args(["rcs", &format!("lib{LIBRARY}.a"), "modules.o"]);
    for mut step in [compile, archive] {
        let program = step.get_program().to_owned();
        let output = step.current_dir(folder).output().with_context(|| format!("cannot run {program:?}"))?;
        if !output.status.success() {
            let complaint: Vec<_> =
                String::from_utf8_lossy(&output.stderr).lines().take(20).map(String::from).collect();
            bail!(
                "{program:?} could not build the modules mpi and mpi_f08 from {}, which needs Fortran 2018's \
                 assumed types; it said:\n{}",
                source.display(),
                complaint.join("\n")
            );
        }
    }
    Ok(())
}
