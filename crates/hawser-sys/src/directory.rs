//! Listing a directory without `malloc`, which the standard library's `read_dir` calls through `opendir`.

use std::path::Path;

use rustix::fs::{Dir, Mode, OFlags, open};

/// The names in `folder` that do not start with a dot. None if it cannot be read.
pub(crate) fn entries(folder: &Path) -> impl Iterator<Item = String> + use<> {
    let listing = open(folder, OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty()).and_then(Dir::new);
    let names = listing.into_iter().flatten().flatten();
    names.map(|entry| entry.file_name().to_string_lossy().into_owned()).filter(|name| !name.starts_with('.'))
}

/// The entries whose names are numbers, as those of processes and threads are in `/proc`.
pub(crate) fn numbered_entries(folder: &str) -> impl Iterator<Item = u32> + use<> {
    entries(Path::new(folder)).filter_map(|name| name.parse().ok())
}
