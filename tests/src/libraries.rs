//! Our MPI libraries and the peers', and what they export.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use crate::{Job, cannot_run, repository};

/// A file of MPICH 5 or Open MPI 5, which `make test` installs.
pub fn reference(file: &str) -> Option<PathBuf> {
    let path = repository().join("build/reference").join(file);
    if !path.exists() {
        cannot_run(
            "comparisons with MPICH 5 and Open MPI 5",
            "they come from PyPI, and pip did not install them",
        );
    }
    path.exists().then_some(path)
}

/// The exported symbols of a library, with their sizes.
pub fn exports(library: &Path) -> BTreeMap<String, u64> {
    let listing = Job::new("nm").args(["-D", "--defined-only", "-P", "-t", "d"]).arg(library).run();
    let symbol = |line: &str| {
        let columns: Vec<_> = line.split_whitespace().collect();
        (columns[0].to_owned(), columns.get(3).map_or(0, |size| size.parse().unwrap()))
    };
    listing.succeeded().lines().map(symbol).collect()
}
