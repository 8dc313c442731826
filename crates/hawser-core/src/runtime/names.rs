//! The name service of `MPI_Publish_name`: one locked file for each name, in the user's cache directory.
//!
//! So any of the user's jobs finds a name with no server running, on any host that shares the home directory. The
//! lock ends with its process, however that ends, and an unlocked file counts as unpublished.

use std::collections::BTreeMap;
use std::fs::{self, DirBuilder, File};
use std::io::{self, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard};

use hawser_proto::{Result, error};

use super::lock;
use crate::comm::Context;

static PUBLISHED: Mutex<BTreeMap<PathBuf, File>> = Mutex::new(BTreeMap::new());

fn published() -> MutexGuard<'static, BTreeMap<PathBuf, File>> {
    PUBLISHED.lock().expect("a panic ends the job")
}

/// Where this job would publish `service`. Other jobs' files differ in their extensions.
fn path_of(service: &[u8]) -> Result<PathBuf> {
    let job = lock()?.state().processes.job();
    let cache = std::env::var_os("XDG_CACHE_HOME").map(PathBuf::from).filter(|path| path.is_absolute());
    let cache = cache.or_else(|| Some(std::env::home_dir()?.join(".cache")));
    let cache =
        cache.ok_or_else(|| error!(Service, "names are kept in the home folder, and HOME is not set"))?;
    Ok(cache.join(format!("hawser/names/{:016x}.{job:016x}", Context::derived(service).0)))
}

fn folder_of(path: &Path) -> &Path {
    path.parent().expect("a name's file is in a folder")
}

pub fn publish_name(service: &[u8], port: &[u8]) -> Result<()> {
    let path = path_of(service)?;
    let write = || -> io::Result<File> {
        DirBuilder::new().recursive(true).mode(0o700).create(folder_of(&path))?;
        let draft = folder_of(&path)
            .join(format!("draft-{:x}", u64::from_ne_bytes(hawser_sys::random::random_bytes()?)));
        let mut file = File::create_new(&draft)?;
        // On a file system with no locks, a name merely outlives a crash.
        _ = file.try_lock();
        file.write_all(port)?;
        file.sync_data()?;
        fs::rename(&draft, &path).and(Ok(file))
    };
    let file = write().map_err(|failure| error!(Service, "cannot write {path:?}: {failure}"))?;
    published().insert(path, file);
    Ok(())
}

pub fn unpublish_name(service: &[u8]) -> Result<()> {
    let path = path_of(service)?;
    if published().remove(&path).is_none() {
        return Err(error!(Service, "this process has not published \"{}\"", service.escape_ascii()));
    }
    _ = fs::remove_file(path);
    Ok(())
}

pub(super) fn unpublish_all() {
    std::mem::take(&mut *published()).into_keys().for_each(|path| _ = fs::remove_file(path));
}

/// This job's own entry comes first, and then the newest.
pub fn lookup_name(service: &[u8]) -> Result<Vec<u8>> {
    let own = path_of(service)?;
    let live = |path: PathBuf| {
        let file = File::open(&path).ok()?;
        if !published().contains_key(&path) && file.try_lock_shared().is_ok() {
            _ = fs::remove_file(&path);
            return None;
        }
        Some((path == own, file.metadata().ok()?.modified().ok()?, fs::read(&path).ok()?))
    };
    let paths = fs::read_dir(folder_of(&own)).into_iter().flatten().flatten().map(|entry| entry.path());
    let found = paths.filter(|path| path.file_stem() == own.file_stem()).filter_map(live).max();
    found
        .map(|(.., port)| port)
        .ok_or_else(|| error!(Name, "no running process has published \"{}\"", service.escape_ascii()))
}
