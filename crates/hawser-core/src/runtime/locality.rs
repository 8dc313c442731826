//! Splitting a communicator by where its members run.

use hawser_proto::{Peer, Result};
use zerocopy::IntoBytes;

use super::{Mpi, launcher};
use crate::CommId;
use crate::comm::Context;

/// Whether `peer` is of this job, and on this host.
fn is_near(peer: Peer) -> bool {
    let launcher = launcher();
    peer.0 < launcher.size() && launcher.node_of(peer.0) == launcher.node_of(launcher.rank())
}

impl Mpi {
    /// Splits by a label that ranks of one job on one host share. A rank with none gets `None`.
    ///
    /// The other members may call this or [`Self::split_comm_by_job`].
    pub fn split_comm_on_host(
        &mut self,
        comm: CommId,
        label: Option<&[u8]>,
        key: i32,
    ) -> Result<Option<CommId>> {
        let host = [self.state().processes.job(), launcher().node_of(self.me().0).into()];
        let color = label.map(|label| Context::derived(&[host.as_bytes(), label].concat()).0);
        self.split_comm_by_place(comm, (color, false), key, is_near)
    }

    pub fn split_comm_by_job(&mut self, comm: CommId, key: i32) -> Result<Option<CommId>> {
        let job = self.state().processes.job();
        self.split_comm_by_place(comm, (Some(job), true), key, is_near)
    }
}
