//! What a process needs in order to connect back to `mpirun`: its addresses and the job's secret.
//!
//! It is never put on a command line, which every user of a host can read.

use std::net::{Ipv4Addr, SocketAddr};
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use hawser_net::wire_up::{self, Secret};
use hawser_sys::interfaces::live_interfaces;
use hawser_sys::process::host_name;
use serde::{Deserialize, Serialize};

use crate::control_link::{Connection, ControlListener, Credentials, Dialer, ListenAddress, Role};
use crate::poller::{Poller, is_due};

#[derive(Serialize, Deserialize)]
pub struct ContactInfo {
    secret: Secret,
    mpirun: ListenAddress,
    mpirun_host: String,
    /// For the daemons of a Slurm step, the number and the name of each host.
    pub hosts: Vec<(usize, String)>,
}

/// This may be on a command line. It tells the daemon that what it has read is `mpirun`'s, and not what
/// another user has put in a folder of the same name.
pub fn fingerprint(bytes: &[u8]) -> String {
    data_encoding::HEXLOWER.encode(&hmac_sha256::Hash::hash(bytes))
}

impl ContactInfo {
    pub fn new(listener: &ControlListener, hosts: Vec<(usize, String)>) -> ContactInfo {
        ContactInfo {
            secret: listener.secret,
            mpirun: listener.address.clone(),
            mpirun_host: host_name(),
            hosts,
        }
    }

    /// The form that a daemon reads: our protocol version, and then the contact information.
    pub fn to_bytes(&self) -> Vec<u8> {
        [hawser_boot::wire::frame(&crate::control::protocol_version()), hawser_boot::wire::frame(self)]
            .concat()
    }

    /// Tries all of `mpirun`'s addresses at once, as the daemon of `host`.
    pub fn call(&self, host: usize, patience: Duration) -> Result<Connection> {
        let (here, port) = (host_name(), self.mpirun.port);
        let mut ips = wire_up::to_dial(&live_interfaces()?, &self.mpirun.ips);
        ips.splice(..0, (self.mpirun_host == here).then_some(Ipv4Addr::LOCALHOST.into()));
        let mut routes = Vec::from_iter(ips.into_iter().map(|ip| Dialer::new(SocketAddr::new(ip, port))));
        let (credentials, end) =
            (Credentials { secret: self.secret, role: Role::Daemon, host }, Some(Instant::now() + patience));
        while !is_due(end) {
            let mut poller = Poller::new();
            poller.until(end);
            for (index, route) in routes.iter().enumerate() {
                route.watch(&mut poller, index);
                poller.until(route.deadline(true));
            }
            let ready = poller.wait()?;
            for (index, route) in routes.iter_mut().enumerate() {
                if (ready.contains(&index) || is_due(route.deadline(true)))
                    && let Some(connection) = route.advance(&credentials)
                {
                    return Ok(connection);
                }
            }
        }
        let tried = routes.iter().map(Dialer::describe_failure).collect::<Vec<_>>().join("; ");
        bail!(
            "{here} cannot reach mpirun at port {port} ({tried}). HAWSER_TCP_PORTS names ports that a firewall allows"
        )
    }
}
