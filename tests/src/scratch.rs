//! A folder that lasts as long as one test.

use std::fs;
use std::path::{Path, PathBuf};

use crate::Job;

pub struct Scratch(tempfile::TempDir);

impl Default for Scratch {
    fn default() -> Scratch {
        Scratch(tempfile::tempdir_in(crate::build_folder()).unwrap())
    }
}

impl Scratch {
    pub fn path(&self) -> &Path {
        self.0.path()
    }

    pub fn file(&self, name: &str, contents: impl AsRef<[u8]>) -> PathBuf {
        let file = self.path().join(name);
        fs::write(&file, contents).unwrap();
        file
    }

    /// An executable bash script.
    pub fn script(&self, name: &str, body: &str) -> PathBuf {
        let (text, script) =
            (self.file("script.txt", format!("#!/bin/bash\n{body}\n")), self.path().join(name));
        // Were we to write it, a child that another thread forks could hold it open, and it could not be run.
        Job::new("install").arg(text).arg(&script).run().healthy();
        script
    }

    /// Stands in for ssh: it runs the command on this machine, in a bare login that knows its host as `$HOST`.
    pub fn agent(&self) -> PathBuf {
        let login = r#"exec env -i HOST="$1" PATH=/usr/bin:/bin TEST_JOB_MARK="$TEST_JOB_MARK" sh -c "$2""#;
        self.script("agent", &format!("echo \"Welcome to $1\"; echo 'No mail.' >&2; cd /\n{login}"))
    }
}
