//! Limits on a process: the soft ones, which it may raise by itself, and that on memory.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use rustix::thread::{CapabilitySet, capabilities};

/// Raises a soft limit by `more`, as far as the hard one allows. Returns the limits as they were.
pub fn raise(resource: Resource, more: u64) -> Rlimit {
    let limit = getrlimit(resource);
    let wanted = limit.current.and_then(|current| current.checked_add(more));
    // No limit is `None`.
    let current = wanted.into_iter().chain(limit.maximum).min();
    // What then fails for want of the resource says so itself.
    _ = setrlimit(resource, Rlimit { current, ..limit });
    limit
}

/// How much memory this process may pin. `None` if there is no limit, or if the kernel exempts it.
pub fn memlock_bytes() -> Option<u64> {
    /// The inode of the first user namespace. The capability counts in no other.
    const INITIAL_NAMESPACE: u64 = 0xefff_fffd;
    let is_exempt = || {
        capabilities(None).is_ok_and(|sets| sets.effective.contains(CapabilitySet::IPC_LOCK))
            && fs::metadata("/proc/self/ns/user").is_ok_and(|namespace| namespace.ino() == INITIAL_NAMESPACE)
    };
    getrlimit(Resource::Memlock).current.filter(|_| !is_exempt())
}

/// The host's memory, or as much of it as this process's control groups allow.
pub fn memory_bytes() -> u64 {
    let (info, groups) =
        (rustix::system::sysinfo(), fs::read_to_string("/proc/self/cgroup").unwrap_or_default());
    let installed = info.totalram * u64::from(info.mem_unit);
    installed.min(cgroup_memory_bytes(Path::new("/sys/fs/cgroup"), &groups).unwrap_or(u64::MAX))
}

/// The lowest limit of a group or of any above it. A line of `groups` is `ID:CONTROLLERS:PATH`, and version 2 names no
/// controllers.
fn cgroup_memory_bytes(root: &Path, groups: &str) -> Option<u64> {
    let limit_of = |line: &str| {
        let (controllers, group) = line.split_once(':')?.1.split_once(":/")?;
        let (root, file) = match controllers {
            "" => (root.into(), "memory.max"),
            "memory" => (root.join("memory"), "memory.limit_in_bytes"),
            _ => return None,
        };
        let read =
            |group: &Path| fs::read_to_string(root.join(group).join(file)).ok()?.trim().parse::<u64>().ok();
        Path::new(group).ancestors().filter_map(read).min()
    };
    groups.lines().filter_map(limit_of).min()
}

/// Whether so many threads want each CPU that one which is ready may not run for a good part of a second.
pub fn is_overloaded() -> bool {
    const THREADS_PER_CPU: i64 = 16;
    let load = std::fs::read_to_string("/proc/loadavg").unwrap_or_default();
    let runnable = load.split([' ', '/']).nth(3).and_then(|count| count.parse::<i64>().ok()).unwrap_or(0);
    // SAFETY: the call has no preconditions.
    runnable > THREADS_PER_CPU
        && runnable > THREADS_PER_CPU * unsafe { libc::sysconf(libc::_SC_NPROCESSORS_ONLN) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_lowest_memory_limit_above_a_group_counts_in_either_version() {
        let root = tempfile::tempdir().unwrap();
        for (file, text) in [
            ("job/memory.max", "5000\n"),
            ("job/step/memory.max", "9000\n"),
            ("job/step/task/memory.max", "max\n"),
            ("memory/job/memory.limit_in_bytes", "700\n"),
        ] {
            let path = root.path().join(file);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        let groups = ["0::/job/step/task\n", "5:cpu:/job\n4:memory:/job/step\n0::/\n", "0::/other\n"];
        assert_eq!(
            groups.map(|groups| cgroup_memory_bytes(root.path(), groups)),
            [Some(5000), Some(700), None]
        );
    }
}
