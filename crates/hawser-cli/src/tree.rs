//! The layout of an installed tree. It is found from the running binary, so the tree can be moved.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

pub struct Tree(PathBuf);

impl Tree {
    pub fn locate() -> Result<Tree> {
        ensure!(!crate::setup::carries_tree(), "run hawser setup DIR first, and then use DIR/bin/hawser");
        let binary = std::env::current_exe().context("cannot find this program's own path")?;
        let root =
            binary.ancestors().nth(2).context("this program is not in the bin folder of a Hawser tree")?;
        Ok(Tree(root.into()))
    }

    pub fn root(&self) -> &Path {
        &self.0
    }

    pub fn include(&self) -> PathBuf {
        self.0.join("include")
    }

    pub fn lib(&self) -> PathBuf {
        self.0.join("lib")
    }

    /// What `mpifort` builds the modules of `abi` from.
    pub fn module_source(&self, abi: &str) -> PathBuf {
        self.0.join("share/hawser").join(abi).join("modules.F90")
    }

    /// The MPI program of `hawser selftest`.
    pub fn selftest(&self) -> PathBuf {
        self.lib().join("hawser/selftest")
    }

    /// A link to this binary, so that the command for a remote shell is one word.
    pub fn daemon(&self) -> PathBuf {
        self.lib().join("hawser/hawserd")
    }
}
