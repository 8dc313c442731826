//! PMIx, as `srun --mpi=pmix` and Open MPI's `mpirun` offer it.

use std::ffi::CString;
use std::io;

use hawser_sys::pmix::Pmix;

use super::external::{JobInfo, PmiClient, described_nodes, id_of, name_of};
use super::node_share;
use crate::NodeMap;

/// A fetch from a rank that has not started holds up the fetches behind it for this long.
const EARLY_FETCH_SECONDS: i32 = 1;

/// Slurm describes the whole map in one value. Open MPI tells it only node by node, so one rank asks for its host.
fn node_map(pmix: &Pmix, job: &str) -> io::Result<NodeMap> {
    let size = pmix.number(None, c"pmix.job.size")?;
    let list = pmix.text(c"pmix.lpeers").unwrap_or_default();
    let mut here: Vec<u32> = list.split(',').filter_map(|rank| rank.parse().ok()).collect();
    here.sort_unstable();
    let has_our_node = |map: &NodeMap| {
        let nodes = map.nodes();
        let ours = nodes.get(pmix.rank() as usize);
        (0..size).filter(|rank| nodes.get(*rank as usize) == ours).eq(here.iter().copied())
    };
    match described_nodes(pmix.text(c"pmix.anlmap"), size).filter(has_our_node) {
        Some(map) => Ok(map),
        None if here.len() == size as usize => Ok(NodeMap::new(&vec![0; here.len()])),
        None if here.contains(&pmix.rank()) => {
            node_share::share(&name_of(("nodes", id_of(job), &here)), here.len(), || ask_by_node(pmix, size))
        }
        None => ask_by_node(pmix, size),
    }
}

fn ask_by_node(pmix: &Pmix, size: u32) -> io::Result<NodeMap> {
    let mut nodes = vec![None; size as usize];
    for (ranks, node) in pmix.nodes()?.into_iter().zip(0..) {
        ranks.into_iter().for_each(|rank| _ = nodes.get_mut(rank as usize).map(|info| *info = Some(node)));
    }
    let nodes: Option<Vec<u32>> = nodes.into_iter().collect();
    Ok(NodeMap::new(&nodes.ok_or_else(|| io::Error::other("it places some ranks on no node"))?))
}

impl PmiClient for Pmix {
    fn job_info(&self) -> io::Result<JobInfo> {
        let job = std::env::var("PMIX_NAMESPACE").unwrap_or_default();
        Ok(JobInfo {
            nodes: node_map(self, &job)?,
            job,
            rank: self.rank(),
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
