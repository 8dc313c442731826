//! All that one host can tell by itself: its limits and versions, its ports, and which of them a job would use.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use hawser_boot::{Device, Sources};
use hawser_net::{EndpointConfig, HostInfo};
use hawser_proto::Peer;
use hawser_sys::interfaces::live_interfaces;
use hawser_sys::verbs;
use rustix::process::{Resource, getrlimit};
use serde::{Deserialize, Serialize};

use super::sysfs::{Port, Root};
use crate::tree::Tree;

/// Whether a job would use a port, or why not.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Use {
    Used,
    /// Only where the host's faster ports fail, or do not lead.
    Standby,
    /// By this provider of libfabric.
    Through(String),
    /// Usable as far as a copy of sysfs (`--root`) can show.
    Possible,
    NotActive,
    /// An unusable iWARP port, with what it lacks. Many Ethernet cards offer iWARP by default, so this is no fault.
    IdleIwarp(String),
    /// Excluded by this setting.
    LeftOut(String),
    DriverGap(String),
    /// It is up, but verbs cannot drive its kind of adapter, and libfabric does not.
    Unsupported,
    /// Its queues and pools could not be made.
    Unopenable,
}

impl Use {
    pub fn is_used(&self) -> bool {
        matches!(self, Use::Used | Use::Standby | Use::Possible)
    }

    /// The port is up and allowed, whether or not it could be opened.
    pub fn is_wanted(&self) -> bool {
        self.is_used() || matches!(self, Use::DriverGap(_) | Use::Unopenable)
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct HostReport {
    pub name: String,
    pub version: String,
    pub kernel: String,
    /// Hard limits, since a rank raises the soft ones. `None` is no limit.
    pub memlock: Option<u64>,
    pub open_files: Option<u64>,
    pub wants_rdma: bool,
    pub ports: Vec<(Port, Use)>,
    pub driverless_adapters: Vec<String>,
    /// `None` for a copy of sysfs.
    pub survey: Option<HostInfo>,
    /// By port, the error counters that rose while the host was watched, with both readings.
    pub risen: BTreeMap<String, Vec<(String, u64, u64)>>,
}

/// The network configuration that a rank of a real job would have.
pub fn endpoint_config(host: &str, rank: u32) -> Result<EndpointConfig> {
    let sources = Sources::new(std::env::vars_os(), Some(Tree::locate()?.root()))?;
    let settings = sources.settings()?;
    Ok(EndpointConfig {
        me: Peer(rank),
        local_rank: 0,
        host: host.into(),
        transports: settings.transports,
        remote_peers: 1,
        devices: sources.device_choice(),
        fabric: settings.fabric(),
        ports: settings.tcp_ports.clone(),
        single_node: false,
        checksums: settings.checksums,
        patience: settings.patience,
    })
}

/// The root that `--root` gives this host, if any.
pub fn copy_for(host: &str, pattern: Option<&str>) -> Result<Option<Root>> {
    let Some(root) = pattern.map(|pattern| PathBuf::from(pattern.replace("{host}", host))) else {
        return Ok(None);
    };
    ensure!(root.join("sys").is_dir(), "--root {root:?} has no folder sys");
    Ok(Some(Root(root)))
}

impl HostReport {
    pub fn examine(config: &EndpointConfig, copy: Option<&Root>) -> Result<HostReport> {
        let own = Root::own();
        let root = copy.unwrap_or(&own);
        let mut ports = uses_by_sysfs(config, root.ports())?;
        let survey = copy.is_none().then(|| HostInfo::take(config)).transpose()?;
        if let Some(survey) = &survey {
            for (port, usage) in ports.iter_mut().filter(|(_, usage)| usage.is_used()) {
                let Some(usable) = survey.port(&port.name) else {
                    *usage = why_unopened(port);
                    continue;
                };
                port.mtu_bytes = Some(usable.mtu_bytes);
                port.traffic_class = Some(usable.traffic_class).filter(|_| port.link_layer == "RoCE");
                *usage = if usable.is_standby { Use::Standby } else { Use::Used };
            }
            for (port, usage) in ports.iter_mut().filter(|(_, usage)| *usage == Use::Unsupported) {
                // A rank opens only the two nearest of a host's adapters.
                if let Some(endpoint) =
                    survey.fabric_endpoints().find(|it| port.link_layer.eq_ignore_ascii_case(it.provider))
                {
                    *usage = Use::Through(endpoint.provider.into());
                }
            }
        }
        Ok(HostReport {
            name: config.host.clone(),
            version: crate::VERSION.into(),
            kernel: rustix::system::uname().release().to_string_lossy().into(),
            memlock: hawser_sys::limits::memlock_bytes().and(getrlimit(Resource::Memlock).maximum),
            open_files: getrlimit(Resource::Nofile).maximum,
            wants_rdma: config.uses_ports(),
            ports,
            driverless_adapters: root.driverless_adapters(),
            survey,
            risen: BTreeMap::new(),
        })
    }

    pub fn used_ports(&self) -> impl Iterator<Item = &Port> {
        self.ports.iter().filter(|(_, usage)| usage.is_used()).map(|(port, _)| port)
    }

    pub fn port(&self, name: &str) -> Option<&Port> {
        self.ports.iter().map(|(port, _)| port).find(|port| port.name == name)
    }

    /// How findings name a port or an interface.
    pub fn place(&self, device: &str) -> String {
        format!("{} {device}", self.name)
    }
}

fn uses_by_sysfs(config: &EndpointConfig, ports: Vec<Port>) -> Result<Vec<(Port, Use)>> {
    let interfaces = live_interfaces()?;
    let is_live = |port: &&Port| port.is_active();
    // A list is obeyed only if it names something live, so each port is judged as if it were up beside those.
    let is_allowed = |port: &Port| {
        let names =
            [port].into_iter().chain(ports.iter().filter(is_live)).map(|port| Device::Port(&port.name));
        let all = names.chain(interfaces.iter().map(|one| Device::Interface(&one.name, one.address)));
        config.devices.apply(&Vec::from_iter(all)).0[0]
    };
    let judge = |port: &Port| match &port.driver_gap {
        _ if !config.uses_ports() => Use::LeftOut("HAWSER_TRANSPORTS".into()),
        _ if !is_allowed(port) => Use::LeftOut(config.devices.lists_of_ports().join(" or ")),
        _ if !port.is_active() => Use::NotActive,
        _ if !port.is_supported() => Use::Unsupported,
        Some(gap) => unusable(port, gap),
        None => Use::Possible,
    };
    Ok(ports.iter().map(|port| (port.clone(), judge(port))).collect())
}

fn unusable(port: &Port, gap: &str) -> Use {
    if port.is_iwarp() { Use::IdleIwarp(gap.into()) } else { Use::DriverGap(gap.into()) }
}

fn why_unopened(port: &Port) -> Use {
    let name = port.name.split(':').next().unwrap_or_default();
    let device = verbs::open_devices().into_iter().find(|open| open.name() == name);
    if !verbs::has_library() {
        unusable(port, "libibverbs.so.1 cannot be loaded: install rdma-core (on Debian, libibverbs1)")
    } else if device.is_none() {
        let gap = "libibverbs cannot open it, or it has no shared receive queues: install its provider (on Debian, ibverbs-providers)";
        unusable(port, gap)
    } else if port.is_iwarp() && !verbs::has_connection_manager() {
        unusable(port, "iWARP needs librdmacm.so.1: install rdma-core (on Debian, librdmacm1)")
    } else if device.is_some_and(|device| device.is_iwarp() && device.addresses().is_empty()) {
        unusable(port, "iWARP needs an IP address on its interface, and /dev/infiniband/rdma_cm")
    } else {
        Use::Unopenable
    }
}
