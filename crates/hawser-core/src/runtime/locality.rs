//! Splitting a communicator by where its members run.

use hawser_proto::Result;
use zerocopy::IntoBytes;

use super::{Mpi, launcher};
use crate::CommId;
use crate::blocking::NO_COLOR;
use crate::comm::Context;

impl Mpi {
    /// Splits by a label that ranks of one job on one host share. A rank with none gets `None`.
    pub fn split_comm_on_host(
        &mut self,
        comm: CommId,
        label: Option<&[u8]>,
        key: i32,
    ) -> Result<Option<CommId>> {
        let host = [self.state().processes.job(), launcher().node_of(self.me().0).into()];
        let color = |label| (Context::derived(&[host.as_bytes(), label].concat()).0 >> 1) as i64;
        self.split_by(comm, label.map_or(NO_COLOR, color), key)
    }

    pub fn split_comm_by_job(&mut self, comm: CommId, key: i32) -> Result<Option<CommId>> {
        let job = self.state().processes.job();
        self.split_by(comm, (job >> 1) as i64, key)
    }
}
