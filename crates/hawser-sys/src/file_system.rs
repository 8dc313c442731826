//! What kind of file system a file is on, and what its locks are worth.

use std::ffi::CString;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, BorrowedFd, IntoRawFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FileSystem {
    /// Only this host's kernel writes to it.
    Local,
    Nfs,
    Lustre,
    Gpfs,
    Other,
}

/// ext2 to ext4, XFS, Btrfs, ZFS, F2FS, bcachefs, tmpfs, ramfs and overlayfs.
const LOCAL_MAGICS: [u32; 9] = [
    0xef53,
    0x5846_5342,
    0x9123_683e,
    0x2fc1_2fc1,
    0xf2f5_2010,
    0xca45_1a4e,
    0x0102_1994,
    0x8584_58f6,
    0x794c_7630,
];

impl FileSystem {
    pub fn of(file: BorrowedFd<'_>) -> Self {
        // SAFETY: the call only fills in the record.
        Self::told_by(|facts| unsafe { libc::fstatfs(file.as_raw_fd(), facts) })
    }

    /// `None` if there is nothing by that name.
    pub fn at(path: &Path) -> Option<Self> {
        let (name, mut exists) = (CString::new(path.as_os_str().as_bytes()).ok()?, false);
        let kind = Self::told_by(|facts| {
            // SAFETY: the name is terminated, and the call only fills in the record.
            let outcome = unsafe { libc::statfs(name.as_ptr(), facts) };
            exists = outcome == 0;
            outcome
        });
        exists.then_some(kind)
    }

    fn told_by(ask: impl FnOnce(*mut libc::statfs) -> libc::c_int) -> Self {
        let mut facts = MaybeUninit::zeroed();
        ask(facts.as_mut_ptr());
        // SAFETY: the record is plain integers, which a failure leaves zero.
        match unsafe { facts.assume_init() }.f_type as u32 {
            0x6969 => Self::Nfs,
            0x0bd0_0bd0 => Self::Lustre,
            0x4750_4653 => Self::Gpfs,
            magic if LOCAL_MAGICS.contains(&magic) => Self::Local,
            _ => Self::Other,
        }
    }

    /// Whether a lock on a file of this `device` is known to hold against every host. Some mounts grant any lock
    /// without asking the server.
    pub fn shares_locks(self, device: u64) -> bool {
        match self {
            Self::Local | Self::Gpfs => true,
            Self::Other => false,
            Self::Nfs | Self::Lustre => {
                let mounts = std::fs::read("/proc/self/mountinfo").unwrap_or_default();
                self.is_mounted_with_shared_locks(device, &String::from_utf8_lossy(&mounts))
            }
        }
    }

    fn is_mounted_with_shared_locks(self, device: u64, mounts: &str) -> bool {
        let number = format!("{}:{}", rustix::fs::major(device), rustix::fs::minor(device));
        let mount = mounts.lines().find(|line| line.split(' ').nth(2) == Some(&number));
        let Some((_, options)) = mount.and_then(|line| line.rsplit_once(' ')) else { return false };
        let has = |wanted| options.split(',').any(|option| option == wanted);
        match self {
            Self::Lustre => has("flock"),
            _ => !["nolock", "local_lock=all", "local_lock=posix"].into_iter().any(has),
        }
    }
}

/// Does all that closing `file` would, and reports its errors, but leaves it open. A network file system sends its
/// cached writes to the server then; a local one does nothing.
pub fn flush_as_if_closed(file: BorrowedFd<'_>) -> io::Result<()> {
    // SAFETY: the copy is ours, and is gone whatever the outcome.
    match unsafe { libc::close(file.try_clone_to_owned()?.into_raw_fd()) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_some_mounts_share_their_locks() {
        for (kind, options, is_shared) in [
            (FileSystem::Nfs, "rw,vers=4.2,local_lock=none", true),
            (FileSystem::Nfs, "rw,vers=3,local_lock=flock", true),
            (FileSystem::Nfs, "rw,vers=3,nolock,local_lock=all", false),
            (FileSystem::Nfs, "rw,vers=3,local_lock=posix", false),
            (FileSystem::Lustre, "rw,checksum,flock,lazystatfs", true),
            (FileSystem::Lustre, "rw,localflock", false),
            (FileSystem::Lustre, "rw,noflock", false),
        ] {
            let mounts = format!(
                "20 1 8:1 / / rw - ext4 /dev/sda1 rw\n31 20 0:45 / /data rw shared:7 - x s:/ {options}\n"
            );
            let shares = |minor| kind.is_mounted_with_shared_locks(rustix::fs::makedev(0, minor), &mounts);
            assert_eq!((shares(45), shares(46)), (is_shared, false), "{options}");
        }
    }
}
