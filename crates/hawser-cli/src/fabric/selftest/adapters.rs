//! What each RDMA port grants and what its slow calls cost, and one line for all ports that are alike.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, anyhow};
use hawser_sys::verbs::{self, Device, PortAttributes};
use serde::{Deserialize, Serialize};

use crate::fabric::host::HostReport;
use crate::fabric::lockstep::Lockstep;
use crate::fabric::sysfs::Port;

/// What ports of one kind have in common.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Grants {
    pub board: String,
    pub firmware: String,
    pub link_layer: String,
    pub megabits: u32,
    pub mtu_bytes: u16,
    pub inline_bytes: usize,
    pub queue_pairs: u32,
    pub queue_depth: u32,
    pub completions: u32,
    pub shared_receive_queues: u32,
    pub regions: u32,
    pub reads_in_flight: u32,
    /// Whether the kernel allows the cache for host memory.
    pub caches_registrations: bool,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Costs {
    pub queue_pairs_per_second: f64,
    /// `None` if so much may not be locked.
    pub register_64_kib_us: Option<f64>,
    pub register_4_mib_us: Option<f64>,
}

/// Ports that are alike, with the worst of their costs.
#[derive(Serialize)]
pub struct Adapter {
    /// The first of them, as in `node0 mlx5_0:1`.
    pub example: String,
    pub ports: usize,
    #[serde(flatten)]
    pub grants: Grants,
    #[serde(flatten)]
    pub costs: Costs,
}

/// A port's place, and what it showed or why it could not.
pub type Reading = (String, Result<(Grants, Costs), String>);

/// The ranks' part. The leader gets every port's reading.
pub fn measure(lockstep: &mut Lockstep) -> Result<Option<Vec<Reading>>> {
    let (host, devices) = (HostReport::examine(&lockstep.config, None)?, verbs::open_devices());
    let read = |port: &Port| {
        let is_named = |device: &Device, number| format!("{}:{number}", device.name()) == port.name;
        let mut all = devices.iter().flat_map(|device| {
            device.active_ports(lockstep.config.fabric.partition).map(move |one| (device, one))
        });
        let found = all.find(|(device, attributes)| is_named(device, attributes.number));
        let (device, attributes) = found.ok_or(io::Error::other("it is no longer up"))?;
        read_port(port, device, &attributes)
    };
    let reading = |port: &Port| (host.place(&port.name), read(port).map_err(|error| error.to_string()));
    let all: Vec<Vec<Reading>> = lockstep.gather(&host.used_ports().map(reading).collect())?;
    Ok(lockstep.leads().then(|| all.concat()))
}

fn read_port(port: &Port, device: &Arc<Device>, attributes: &PortAttributes) -> io::Result<(Grants, Costs)> {
    let limits = device.limits();
    let grants = Grants {
        board: port.board.clone(),
        firmware: port.firmware.clone(),
        link_layer: port.link_layer.clone(),
        megabits: attributes.megabits,
        mtu_bytes: attributes.mtu_bytes,
        inline_bytes: device.most_inline_bytes()?,
        queue_pairs: limits.queue_pairs,
        queue_depth: limits.queue_depth,
        completions: limits.completions,
        shared_receive_queues: limits.shared_receive_queues,
        regions: limits.regions,
        reads_in_flight: limits.reads_in_flight,
        caches_registrations: hawser_net::caches_host_memory(device),
    };
    let microseconds = |time: Duration| time.as_nanos() as f64 / 1e3;
    let costs = Costs {
        queue_pairs_per_second: (1e6 / microseconds(device.time_queue_pair(attributes)?)).round(),
        register_64_kib_us: device.time_registration(64 << 10).ok().map(microseconds),
        register_4_mib_us: device.time_registration(4 << 20).ok().map(microseconds),
    };
    Ok((grants, costs))
}

pub fn summarize(readings: Vec<Reading>) -> Result<Vec<Adapter>> {
    let mut kinds = BTreeMap::new();
    for (place, reading) in readings {
        let (grants, costs) =
            reading.map_err(|cause| anyhow!("{place} cannot make a queue pair: {cause}"))?;
        let kind = kinds.entry(grants.clone());
        let Adapter { ports, costs: worst, .. } =
            kind.or_insert_with(|| Adapter { example: place, ports: 0, grants, costs: costs.clone() });
        let slower = |one: Option<f64>, other: Option<f64>| Some(one?.max(other?));
        *ports += 1;
        *worst = Costs {
            queue_pairs_per_second: worst.queue_pairs_per_second.min(costs.queue_pairs_per_second),
            register_64_kib_us: slower(worst.register_64_kib_us, costs.register_64_kib_us),
            register_4_mib_us: slower(worst.register_4_mib_us, costs.register_4_mib_us),
        };
    }
    Ok(kinds.into_values().collect())
}
