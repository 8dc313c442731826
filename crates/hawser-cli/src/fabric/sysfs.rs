//! What the kernel says of a host's RDMA ports. Every read goes through one root, and a file that is missing
//! or refuses to be read is only an unknown: drivers differ in which they have.

use std::collections::BTreeMap;
use std::fs;
use std::net::{IpAddr, Ipv6Addr};
use std::path::{Path, PathBuf};
use std::str::FromStr;

use hawser_diagnose::printable;
use rustix::fs::{Access, access};
use serde::{Deserialize, Serialize};

/// The PCI classes of InfiniBand adapters.
const INFINIBAND_CLASSES: [&str; 2] = ["0x0207", "0x0c06"];
/// What RoCE's headers may take of an Ethernet frame.
const ROCE_HEADER_BYTES: u32 = 96;
/// Below a port's folder: damage on the wire, and packets of a foreign partition.
const PORT_ERRORS: [&str; 8] = [
    "symbol_error",
    "link_downed",
    "link_error_recovery",
    "port_rcv_errors",
    "local_link_integrity_errors",
    "excessive_buffer_overrun_errors",
    "port_rcv_constraint_errors",
    "port_xmit_constraint_errors",
];
const INTERFACE_ERRORS: [&str; 2] = ["carrier_changes", "statistics/rx_crc_errors"];
/// Gaps in the packets that a port has received, by mlx5's names and Soft-RoCE's. Unlike time-outs, a busy host
/// causes none.
const SEQUENCE_ERRORS: [&str; 3] = ["out_of_sequence", "implied_nak_seq_err", "out_of_seq_request"];

pub struct Root(pub PathBuf);

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Port {
    /// As in `mlx5_0:1`.
    pub name: String,
    /// As in `ACTIVE`, `INIT` or `DOWN`.
    pub state: String,
    /// As in `LinkUp`, `Polling` or `Disabled`.
    pub physical_state: String,
    /// Someone has turned it off, as opposed to its having lost its link.
    pub switched_off: bool,
    /// `InfiniBand`, `RoCE` or `iWARP`; or one that Hawser cannot use: `EFA`, `usNIC` or `unknown`.
    pub link_layer: String,
    pub gigabits: Option<f64>,
    /// As in `4X EDR`.
    pub lanes: String,
    pub mtu_bytes: Option<u16>,
    /// Of a RoCE port that has been opened.
    pub traffic_class: Option<u8>,
    pub lid: Option<u16>,
    pub gids: Vec<Gid>,
    pub partitions: Vec<String>,
    pub interface: Option<String>,
    pub numa_node: Option<u32>,
    pub firmware: String,
    pub board: String,
    /// The kernel does the adapter's work, so the rate is only a label.
    pub software: bool,
    pub pcie: Option<Pcie>,
    /// The first missing piece between the kernel driver and a process, such as a device file or a provider.
    pub driver_gap: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Gid {
    pub index: u32,
    pub address: IpAddr,
    /// `v1` or `v2`, on RoCE.
    pub version: Option<String>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Pcie {
    pub now: PcieLink,
    /// What both the adapter and its slot can do.
    pub best: PcieLink,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct PcieLink {
    pub lanes: u32,
    pub gigatransfers: f64,
}

impl PcieLink {
    pub fn gigabits(self) -> f64 {
        let coding = if self.gigatransfers < 8.0 { 8.0 / 10.0 } else { 128.0 / 130.0 };
        f64::from(self.lanes) * self.gigatransfers * coding
    }
}

impl Port {
    pub fn is_active(&self) -> bool {
        self.state == "ACTIVE"
    }

    pub fn is_infiniband(&self) -> bool {
        self.link_layer == "InfiniBand"
    }

    pub fn is_supported(&self) -> bool {
        ["InfiniBand", "RoCE", "iWARP"].contains(&self.link_layer.as_str())
    }

    pub fn why_unsupported(&self) -> String {
        match self.link_layer.as_str() {
            "unknown" => "its link layer is not InfiniBand, RoCE or iWARP".into(),
            kind => format!(
                "{kind} adapters have no reliable connections, and no provider of libfabric drives this one"
            ),
        }
    }

    pub fn is_iwarp(&self) -> bool {
        self.link_layer == "iWARP"
    }
}

fn text(path: PathBuf) -> String {
    printable(fs::read_to_string(path).unwrap_or_default().trim()).into_owned()
}

/// The first word, as in `8.0 GT/s PCIe`.
fn number<T: FromStr>(path: PathBuf) -> Option<T> {
    text(path).split(' ').next()?.parse().ok()
}

fn hexadecimal(path: PathBuf) -> Option<u32> {
    u32::from_str_radix(text(path).strip_prefix("0x")?, 16).ok()
}

/// Without the number of `4: ACTIVE`.
fn label(path: PathBuf) -> String {
    text(path).rsplit(": ").next().unwrap_or_default().into()
}

/// Shorter names first, so that numbers are in order.
fn names_in(folder: PathBuf) -> Vec<String> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let mut names =
        Vec::from_iter(entries.map(|entry| printable(&entry.file_name().to_string_lossy()).into_owned()));
    names.sort_by(|a, b| (a.len(), a).cmp(&(b.len(), b)));
    names
}

impl Root {
    pub fn own() -> Root {
        Root("/".into())
    }

    fn class(&self, path: &str) -> PathBuf {
        self.0.join("sys/class").join(path)
    }

    fn folder_of(&self, port: &str) -> PathBuf {
        self.class("infiniband").join(port.replacen(':', "/ports/", 1))
    }

    pub fn ports(&self) -> Vec<Port> {
        let of_device = |device: String| {
            let numbers = names_in(self.class("infiniband").join(&device).join("ports"));
            numbers.into_iter().filter_map(move |number| Some(self.port(&device, number.parse().ok()?)))
        };
        names_in(self.class("infiniband")).into_iter().flat_map(of_device).collect()
    }

    fn port(&self, device_name: &str, port_number: u32) -> Port {
        let name = format!("{device_name}:{port_number}");
        let (device, port) = (self.class("infiniband").join(device_name), self.folder_of(&name));
        let link_layer =
            match (label(device.join("node_type")).as_str(), text(port.join("link_layer")).as_str()) {
                ("RNIC", _) => "iWARP",
                ("usNIC" | "usNIC UDP", _) => "usNIC",
                _ if fs::read_link(device.join("device/driver"))
                    .is_ok_and(|driver| driver.ends_with("efa")) =>
                {
                    "EFA"
                }
                (_, "Ethernet") => "RoCE",
                (_, "InfiniBand") => "InfiniBand",
                _ => "unknown",
            };
        let is_roce = link_layer == "RoCE";
        let gids = gids(&port, is_roce);
        let interface = self.interface_of(&device, &port, port_number, &gids);
        let net = |file| Some(self.class("net").join(interface.as_ref()?).join(file));
        let frame_bytes = net("mtu").and_then(number::<u32>).filter(|_| is_roce);
        let fits =
            |bytes: &u16| frame_bytes.is_some_and(|frame| u32::from(*bytes) + ROCE_HEADER_BYTES <= frame);
        let physical_state = label(port.join("phys_state"));
        let keys = names_in(port.join("pkeys"))
            .into_iter()
            .filter_map(|index| hexadecimal(port.join("pkeys").join(index)));
        Port {
            name,
            state: label(port.join("state")),
            // On Ethernet, a port that lacks a carrier reads as disabled too.
            switched_off: match link_layer {
                "InfiniBand" => physical_state == "Disabled",
                _ => net("flags").and_then(hexadecimal).is_some_and(|flags| flags & 1 == 0),
            },
            physical_state,
            link_layer: link_layer.into(),
            gigabits: number(port.join("rate")),
            lanes: text(port.join("rate")).split(['(', ')']).nth(1).unwrap_or_default().into(),
            mtu_bytes: [4096, 2048, 1024, 512, 256].into_iter().find(fits),
            traffic_class: None,
            lid: hexadecimal(port.join("lid"))
                .and_then(|lid| lid.try_into().ok())
                .filter(|lid| *lid != 0 && link_layer == "InfiniBand"),
            gids,
            partitions: keys.filter(|key| key & 0x7fff != 0).map(|key| format!("{key:#06x}")).collect(),
            numa_node: number(device.join("device/numa_node")),
            firmware: text(device.join("fw_ver")),
            board: text(device.join("board_id")),
            software: device.join("parent").exists(),
            pcie: pcie(&device.join("device")),
            driver_gap: self.driver_gap(device_name),
            interface,
        }
    }

    /// A RoCE GID names its interface, which may be a bond or a VLAN. Otherwise the adapter's are matched by port.
    fn interface_of(&self, device: &Path, port: &Path, port_number: u32, gids: &[Gid]) -> Option<String> {
        let named = gids.iter().map(|gid| text(port.join(format!("gid_attrs/ndevs/{}", gid.index))));
        let own = names_in(device.join("device/net"));
        let is_of_port = |name: &&String| {
            let net = self.class("net").join(name);
            // Old IPoIB drivers count ports in `dev_id`, and leave `dev_port` at zero.
            let place = number::<u32>(net.join("dev_port")).max(hexadecimal(net.join("dev_id")));
            own.len() == 1 && names_in(device.join("ports")).len() == 1
                || place.unwrap_or(0) + 1 == port_number
        };
        let others = own.iter().filter(is_of_port).cloned().chain([text(device.join("parent"))]);
        named.chain(others).find(|name| !name.is_empty())
    }

    fn driver_gap(&self, device: &str) -> Option<String> {
        let class = self.class("infiniband_verbs");
        let Some(entry) =
            names_in(class.clone()).into_iter().find(|entry| text(class.join(entry).join("ibdev")) == device)
        else {
            return Some("the kernel offers it to no process: load the module ib_uverbs".into());
        };
        match access(self.0.join("dev/infiniband").join(&entry), Access::READ_OK | Access::WRITE_OK) {
            Ok(()) => None,
            Err(rustix::io::Errno::NOENT) => {
                Some(format!("/dev/infiniband/{entry} is missing: in a container, pass that device in"))
            }
            Err(_) => {
                Some(format!("this user may not open /dev/infiniband/{entry}: its mode should be 0666"))
            }
        }
    }

    /// The PCI addresses of InfiniBand adapters for which no driver has made a device.
    pub fn driverless_adapters(&self) -> Vec<String> {
        let bus = self.0.join("sys/bus/pci/devices");
        let lacks_driver = |address: &String| {
            let (device, class) = (bus.join(address), text(bus.join(address).join("class")));
            // A virtual function may be meant for a guest.
            INFINIBAND_CLASSES.iter().any(|known| class.starts_with(known))
                && !device.join("infiniband").exists()
                && !device.join("physfn").exists()
        };
        names_in(bus.clone()).into_iter().filter(lacks_driver).collect()
    }

    /// The counters that only a fault moves.
    pub fn errors(&self, port: &Port) -> BTreeMap<String, u64> {
        let own =
            PORT_ERRORS.iter().map(|name| (*name, self.folder_of(&port.name).join("counters").join(name)));
        let of_interface = port.interface.iter().flat_map(|interface| {
            INTERFACE_ERRORS.map(|name| (name, self.class("net").join(interface).join(name)))
        });
        own.chain(of_interface).filter_map(|(name, path)| Some((name.into(), number(path)?))).collect()
    }

    /// `None` if the driver does not count them.
    pub fn sequence_errors(&self, port: &str) -> Option<u64> {
        let counters = self.folder_of(port).join("hw_counters");
        SEQUENCE_ERRORS.iter().filter_map(|name| number::<u64>(counters.join(name))).reduce(u64::wrapping_add)
    }

    /// `None` for an interface that is no hardware, whatever speed it claims.
    pub fn interface_gigabits(&self, interface: &str) -> Option<f64> {
        let net = self.class("net").join(interface);
        let megabits =
            number::<f64>(net.join("speed")).filter(|speed| *speed > 0.0 && net.join("device").exists());
        Some(megabits? / 1000.0)
    }
}

fn gids(port: &Path, is_roce: bool) -> Vec<Gid> {
    let gid = |index: String| {
        let value: Ipv6Addr = text(port.join("gids").join(&index)).parse().ok()?;
        // Kernels that lack this file have only version 1.
        let is_second = text(port.join("gid_attrs/types").join(&index)) == "RoCE v2";
        let version = is_roce.then(|| if is_second { "v2" } else { "v1" }.into());
        // mlx4 fills unused entries with a bare prefix.
        let is_used = value.octets()[8..] != [0; 8];
        is_used.then_some(Gid { index: index.parse().ok()?, address: value.to_canonical(), version })
    };
    names_in(port.join("gids")).into_iter().filter_map(gid).collect()
}

fn pcie(device: &Path) -> Option<Pcie> {
    let link = |folder: &Path, which: &str| {
        // A virtual function has no link of its own, and reads as 0 or 255 lanes.
        let lanes =
            number(folder.join(format!("{which}_link_width"))).filter(|lanes| (1..=32).contains(lanes))?;
        Some(PcieLink { lanes, gigatransfers: number(folder.join(format!("{which}_link_speed")))? })
    };
    let (now, own) = (link(device, "current")?, link(device, "max")?);
    // A guest cannot see the slot, so the link may be all that the slot can do.
    let slot = link(&device.join(".."), "max").unwrap_or(now);
    let best = PcieLink {
        lanes: own.lanes.min(slot.lanes),
        gigatransfers: own.gigatransfers.min(slot.gigatransfers),
    };
    Some(Pcie { now, best })
}
