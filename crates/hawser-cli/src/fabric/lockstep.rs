//! The ranks of a diagnostic job, in lockstep. They agree through the launcher, never over the links under test.
//!
//! Every rank makes the same calls in the same order, whether or not it has anything to add.

use std::io;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use hawser_boot::{Launcher, MAX_VALUE_BYTES};
use hawser_net::{Directory, Endpoint, EndpointConfig, LinkTest, ProcessTable};
use hawser_proto::Peer;
use hawser_sys::random::random_bytes;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::host::endpoint_config;

pub struct Lockstep {
    launcher: Launcher,
    pub config: EndpointConfig,
    /// Counts exchanges, to make keys unique: a key can be put only once.
    step: u32,
}

/// The address of a trial's one peer.
struct OnlyPeer(Vec<u8>);

impl Directory for OnlyPeer {
    fn address(&self, _: Peer) -> io::Result<Vec<u8>> {
        Ok(self.0.clone())
    }

    fn same_node(&self, _: Peer) -> bool {
        false
    }
}

/// An endpoint's address and a secret, or why there is no endpoint.
type EndpointInfo = Result<(Vec<u8>, [u8; 32]), String>;

impl Lockstep {
    pub fn join() -> Result<Lockstep> {
        let launcher = Launcher::connect()?;
        Ok(Lockstep { config: endpoint_config(launcher.host_name(), launcher.rank())?, launcher, step: 0 })
    }

    pub fn leave(self, outcome: Result<()>) -> Result<ExitCode> {
        if let Err(error) = outcome {
            self.launcher.abort(1, &format!("{error:#}"), || true);
        }
        // Others may still be reading what this rank has put.
        self.launcher.fence()?;
        self.launcher.finalize()?;
        Ok(ExitCode::SUCCESS)
    }

    pub fn rank(&self) -> usize {
        self.launcher.rank() as usize
    }

    pub fn leads(&self) -> bool {
        self.rank() == 0
    }

    fn publish<T: Serialize>(&mut self, values: impl IntoIterator<Item = T>) -> Result<()> {
        self.step += 1;
        for (index, value) in values.into_iter().enumerate() {
            let bytes = postcard::to_allocvec(&value)?;
            // The last piece is short, if need be empty.
            let (whole, last) = bytes.split_at(bytes.len() - bytes.len() % MAX_VALUE_BYTES);
            for (piece, bytes) in whole.chunks(MAX_VALUE_BYTES).chain([last]).enumerate() {
                self.launcher.put(&self.key(index, piece), bytes)?;
            }
        }
        Ok(self.launcher.fence()?)
    }

    /// Reads one of the values that `rank` published in the last exchange.
    fn read<T: DeserializeOwned>(&self, rank: usize, index: usize) -> Result<T> {
        let (mut bytes, mut pieces) = (Vec::new(), 0);
        while bytes.len() == pieces * MAX_VALUE_BYTES {
            bytes.extend(self.launcher.get(rank as u32, &self.key(index, pieces))?);
            pieces += 1;
        }
        Ok(postcard::from_bytes(&bytes)?)
    }

    fn key(&self, index: usize, piece: usize) -> String {
        format!("{}.{index}.{piece}", self.step)
    }

    /// Every rank's value for the leader, and nothing for the others.
    pub fn gather<T: Serialize + DeserializeOwned>(&mut self, own: &T) -> Result<Vec<T>> {
        self.publish([own])?;
        let count = if self.leads() { self.launcher.size() as usize } else { 0 };
        (0..count).map(|rank| self.read(rank, 0)).collect()
    }

    /// This rank's entry in the leader's `values`.
    pub fn scatter<T: Serialize + DeserializeOwned>(&mut self, values: Vec<T>) -> Result<T> {
        self.publish(if self.leads() { values } else { Vec::new() })?;
        self.read(0, self.rank())
    }

    /// Joins this rank's endpoint to that of its partner, if it has one. The inner error is a failed trial.
    pub fn meet(
        &mut self,
        partner: Option<(usize, io::Result<Endpoint>)>,
        most_bytes: usize,
        patience: Duration,
    ) -> Result<Option<Result<LinkTest, String>>> {
        let Some((partner, endpoint)) = partner else { return self.publish::<()>([]).map(|()| None) };
        // A new secret, so that a late dial from the last trial finds nobody.
        let secret = random_bytes()?;
        let complain = |error: &io::Error| format!("on {}, {error}", self.config.host);
        let ours: EndpointInfo =
            endpoint.as_ref().map(|endpoint| (endpoint.address(), secret)).map_err(complain);
        self.publish([&ours])?;
        let (endpoint, (address, their_secret)) =
            match (endpoint, ours.and(self.read::<EndpointInfo>(partner, 0)?)) {
                (_, Err(cause)) => return Ok(Some(Err(cause))),
                (endpoint, Ok(theirs)) => (endpoint?, theirs),
            };
        let roster = ProcessTable::new(secret.min(their_secret), self.launcher.size());
        let network = endpoint.start(Arc::new(roster), Arc::new(OnlyPeer(address)))?;
        Ok(Some(Ok(LinkTest::new(network, Peer(partner as u32), most_bytes, patience))))
    }

    /// Answers the partner until every rank has come this far.
    pub fn serve(&self, trial: Option<&mut LinkTest>) -> Result<()> {
        std::thread::scope(|scope| {
            let fence = scope.spawn(|| self.launcher.fence());
            if let Some(trial) = trial {
                trial.serve(|| fence.is_finished());
            }
            Ok(fence.join().expect("a fence does not panic")?)
        })
    }
}
