//! How a test says that this machine cannot run it. `make test` lists these at its end.

use std::fs::File;
use std::io::Write;
use std::path::Path;

/// Records that `group` cannot run here, after which the test returns. In CI it fails instead.
pub fn cannot_run(group: &str, why: &str) {
    assert!(
        std::env::var_os("CI").is_none_or(|ci| ci.is_empty()),
        "{group} cannot run, and in CI it must: {why}"
    );
    let line = format!("not run: {group}: {why}\n");
    // Unlike `eprintln!`, this gets past the test runner's capture.
    std::io::stderr().write_all(line.as_bytes()).unwrap();
    let mut list =
        File::options().create(true).append(true).open(crate::build_folder().join("skipped")).unwrap();
    list.write_all(line.as_bytes()).unwrap();
}

/// Whether all of `needs`, each a command or an absolute path, are here. If not, `group` [`cannot_run`].
pub fn have(group: &str, needs: &[&str]) -> bool {
    let search_path = std::env::var_os("PATH").unwrap_or_default();
    let is_here = |need: &Path| std::env::split_paths(&search_path).any(|folder| folder.join(need).exists());
    let missing = needs.iter().find(|need| !is_here(need.as_ref()));
    missing.inspect(|need| cannot_run(group, &format!("{need} is not installed"))).is_none()
}
