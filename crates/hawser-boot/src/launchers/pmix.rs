//! PMIx, as `srun --mpi=pmix` and Open MPI's `mpirun` offer it.

use std::ffi::CString;
use std::io;

use hawser_sys::pmix::Pmix;

use super::external::{JobInfo, PmiClient};
use crate::NodeMap;

/// A fetch from a rank that has not started holds up the fetches behind it for this long.
const EARLY_FETCH_SECONDS: i32 = 1;

impl PmiClient for Pmix {
    fn job_info(&self) -> io::Result<JobInfo> {
        let mut nodes = vec![None; self.number(None, c"pmix.job.size")? as usize];
        for (ranks, node) in self.nodes()?.into_iter().zip(0..) {
            ranks
                .into_iter()
                .for_each(|rank| _ = nodes.get_mut(rank as usize).map(|info| *info = Some(node)));
        }
        let nodes: Option<Vec<u32>> = nodes.into_iter().collect();
        Ok(JobInfo {
            job: std::env::var("PMIX_NAMESPACE").unwrap_or_default(),
            rank: self.rank(),
            nodes: NodeMap::new(&nodes.ok_or_else(|| io::Error::other("it places some ranks on no node"))?),
            universe_size: self.number(None, c"pmix.univ.size").ok(),
            app_number: self.number(Some(self.rank()), c"pmix.appnum").ok(),
        })
    }

    fn publish_and_fence(&self, key: &str, bytes: &[u8]) -> io::Result<()> {
        self.exchange(&CString::new(key)?, bytes)
    }

    fn fetch(&self, rank: u32, key: &str) -> io::Result<Vec<u8>> {
        self.bytes(rank, &CString::new(key)?, None)
    }

    /// PMIx calls this a direct modex.
    fn fetch_early(&self, rank: u32, key: &str) -> Option<Vec<u8>> {
        self.bytes(rank, &CString::new(key).ok()?, Some(EARLY_FETCH_SECONDS)).ok()
    }

    fn abort(&self, status: i32) -> io::Result<()> {
        self.abort(status)
    }

    fn finalize(&self) -> io::Result<()> {
        self.finalize()
    }
}
