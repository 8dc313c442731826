//! What the kernel's files say of RDMA devices, and libibverbs does not.
//!
//! Reading a port's state or rate costs firmware commands on most adapters. Listing names does not.

use std::fs;
use std::path::{Path, PathBuf};

use crate::directory::entries;

/// DSCP 26 with ECN, which is what sites make lossless for RoCE v2, and what UCX sends.
const USUAL_ROCE_CLASS: u8 = 106;

fn text(path: PathBuf) -> String {
    fs::read_to_string(path).unwrap_or_default().trim().into()
}

/// Every port, up or not, as in `mlx5_0:1`.
pub fn port_names() -> Vec<String> {
    let of_device = |device: String| {
        entries(&DeviceFiles::of(&device).0.join("ports")).map(move |number| format!("{device}:{number}"))
    };
    entries(Path::new("/sys/class/infiniband")).flat_map(of_device).collect()
}

/// Whether that port is up, and not iWARP, which many Ethernet cards offer unasked. It needs no library.
pub fn is_meant_for_rdma(port: &str) -> bool {
    let Some((device, number)) = port.split_once(':') else { return false };
    let DeviceFiles(folder) = DeviceFiles::of(device);
    !text(folder.join("node_type")).ends_with("RNIC")
        && text(folder.join(format!("ports/{number}/state"))).ends_with(": ACTIVE")
}

pub(super) struct DeviceFiles(PathBuf);

impl DeviceFiles {
    pub fn of(device: &str) -> Self {
        Self(Path::new("/sys/class/infiniband").join(device))
    }

    fn of_port(&self, port: u8, file: &str) -> String {
        text(self.0.join(format!("ports/{port}/{file}")))
    }

    /// Soft-RoCE names the interface that it runs on.
    pub fn is_software(&self) -> bool {
        self.0.join("parent").exists()
    }

    /// The file reads like `2.5 Gb/sec (1X SDR)`.
    pub fn megabits(&self, port: u8) -> Option<u32> {
        Some((self.of_port(port, "rate").split_once(' ')?.0.parse::<f32>().ok()? * 1000.0) as u32)
    }

    /// Kernels that lack this file have only RoCE v1.
    pub fn is_roce_v2(&self, port: u8, gid_index: u8) -> bool {
        self.of_port(port, &format!("gid_attrs/types/{gid_index}")) == "RoCE v2"
    }

    /// NVIDIA's drivers let a site set one class for all of a port's traffic.
    pub fn roce_traffic_class(&self, port: u8) -> u8 {
        let rules = text(self.0.join(format!("tc/{port}/traffic_class")));
        let global = rules.lines().find_map(|rule| rule.strip_prefix("Global tclass=")?.parse().ok());
        global.unwrap_or(USUAL_ROCE_CLASS)
    }

    /// How many links of an LACP bond carry the port's traffic.
    pub fn bonded_links(&self, port: u8, gid_index: u8) -> Option<u8> {
        let (interface, class) =
            (self.of_port(port, &format!("gid_attrs/ndevs/{gid_index}")), self.0.parent()?);
        let bonding = class.with_file_name("net").join(interface).join("bonding");
        text(bonding.join("ad_num_ports")).parse().ok().filter(|links| *links > 0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_roce_port_has_its_sites_class_or_the_usual_one_and_a_bond_its_links() {
        let root = tempfile::tempdir().unwrap();
        for (path, text) in [
            ("infiniband/bonded/tc/1/traffic_class", "Global tclass=160\ndst_ip=10.0.0.0/8,tclass=8\n"),
            ("infiniband/bonded/ports/1/gid_attrs/ndevs/0", "bond0\n"),
            ("infiniband/plain/tc/1/traffic_class", "dst_ip=10.0.0.0/8,tclass=8\n"),
            ("infiniband/plain/ports/1/gid_attrs/ndevs/0", "eth2\n"),
            ("net/bond0/bonding/ad_num_ports", "2\n"),
        ] {
            let path = root.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        let read = |name| {
            let files = DeviceFiles(root.path().join("infiniband").join(name));
            (files.roce_traffic_class(1), files.bonded_links(1, 0))
        };
        assert_eq!(["bonded", "plain"].map(read), [(160, Some(2)), (106, None)]);
    }
}
