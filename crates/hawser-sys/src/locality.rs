//! How near a device is to the CPU that this thread runs on or to a GPU, and how fast an interface is, from sysfs.

use std::fs;
use std::path::{Path, PathBuf};

/// What firmware gives for a node's distance to itself.
const LOCAL: u8 = 10;
/// Between two PCI devices that share no switch. Those that share one are as far apart as the bridges between them.
const SAME_ROOT_COMPLEX: u8 = 100;
const SAME_NODE: u8 = 101;
const OTHER_NODE: u8 = 102;

pub struct Locality {
    root: PathBuf,
    /// From our NUMA node, by node number.
    distances: Vec<(u32, u8)>,
}

fn number<T: std::str::FromStr>(path: &Path) -> Option<T> {
    fs::read_to_string(path).ok()?.trim().parse().ok()
}

/// The numbers of the `node<N>` entries of a folder, ascending.
pub(crate) fn nodes_in(folder: &Path) -> Vec<u32> {
    let names = crate::directory::entries(folder);
    let mut nodes = Vec::from_iter(names.filter_map(|name| name.strip_prefix("node")?.parse().ok()));
    nodes.sort_unstable();
    nodes
}

impl Locality {
    pub fn here() -> Self {
        // SAFETY: the call has no preconditions. Rustix's reads the vDSO, which valgrind unmaps.
        let cpu = unsafe { libc::sched_getcpu() };
        Self::of(Path::new("/sys"), cpu.max(0) as usize)
    }

    fn of(root: &Path, cpu: usize) -> Self {
        let system = root.join("devices/system");
        let home = nodes_in(&system.join(format!("cpu/cpu{cpu}"))).first().copied().unwrap_or(0);
        let row = fs::read_to_string(system.join(format!("node/node{home}/distance"))).unwrap_or_default();
        let row = row.split_whitespace().map(|distance| distance.parse().unwrap_or(LOCAL));
        Self { root: root.into(), distances: nodes_in(&system.join("node")).into_iter().zip(row).collect() }
    }

    /// `class` is `infiniband` or `net`. A device that belongs to no node counts as near.
    pub fn distance(&self, class: &str, device: &str) -> u8 {
        let node = number::<u32>(&self.root.join(format!("class/{class}/{device}/device/numa_node")));
        self.distances.iter().find(|(other, _)| Some(*other) == node).map_or(LOCAL, |&(_, distance)| distance)
    }

    /// From the PCI device at `address`, as in `0000:1b:00.0`, to an RDMA device. `None` if either is not on the bus.
    pub fn pci_distance(&self, address: &str, device: &str) -> Option<u8> {
        let place = |link: String| {
            let path = fs::canonicalize(self.root.join(link)).ok()?;
            let names = path.iter().map(|name| name.to_string_lossy().into_owned());
            let from_root =
                Vec::from_iter(names.skip_while(|name| !(name.starts_with("pci") && name.contains(':'))));
            (!from_root.is_empty()).then(|| (from_root, number::<u32>(&path.join("numa_node"))))
        };
        let (one, node) = place(format!("bus/pci/devices/{address}"))?;
        let (other, other_node) = place(format!("class/infiniband/{device}/device"))?;
        Some(match one.iter().zip(&other).take_while(|(one, other)| one == other).count() {
            0 if node == other_node => SAME_NODE,
            0 => OTHER_NODE,
            1 => SAME_ROOT_COMPLEX,
            shared => (one.len() + other.len() - 2 * shared) as u8,
        })
    }

    /// Zero if the driver does not say.
    pub fn megabits(&self, interface: &str) -> u32 {
        number(&self.root.join(format!("class/net/{interface}/speed"))).unwrap_or(0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_adapter_on_a_gpus_switch_is_nearest_and_one_on_the_other_socket_is_farthest() {
        let root = tempfile::tempdir().unwrap();
        let plug = |link: &str, path: &str, node: &str| {
            let [link, path] = [link, &format!("devices/{path}")].map(|path| root.path().join(path));
            [link.parent().unwrap(), &path]
                .into_iter()
                .for_each(|folder| fs::create_dir_all(folder).unwrap());
            fs::write(path.join("numa_node"), node).unwrap();
            std::os::unix::fs::symlink(path, link).unwrap();
        };
        plug("bus/pci/devices/gpu", "pci0000:15/port0/switch/down0/gpu", "0");
        let adapters = [
            ("a", "pci0000:15/port0/switch/down1/card", "0"),
            ("b", "pci0000:15/port1/card", "0"),
            ("c", "pci0000:37/port0/switch/down0/card", "0"),
            ("d", "pci0000:97/port0/card", "1"),
            ("e", "virtual/card", "-1"),
        ];
        let distances = adapters.map(|(name, path, node)| {
            plug(&format!("class/infiniband/{name}/device"), path, node);
            Locality::of(root.path(), 0).pci_distance("gpu", name)
        });
        assert_eq!(distances, [Some(4), Some(SAME_ROOT_COMPLEX), Some(SAME_NODE), Some(OTHER_NODE), None]);
    }

    #[test]
    fn distances_follow_the_cpus_node_also_when_node_numbers_have_gaps() {
        let root = tempfile::tempdir().unwrap();
        for (path, text) in [
            ("devices/system/cpu/cpu5/node8/x", ""),
            ("devices/system/node/node0/distance", "10 40\n"),
            ("devices/system/node/node8/distance", "40 10\n"),
            ("class/infiniband/mlx5_0/device/numa_node", "0\n"),
            ("class/infiniband/mlx5_1/device/numa_node", "8\n"),
            ("class/infiniband/mlx5_2/device/numa_node", "-1\n"),
            ("class/net/ib0/speed", "100000\n"),
            ("class/net/eth0/speed", "-1\n"),
        ] {
            let path = root.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        let locality = Locality::of(root.path(), 5);
        assert_eq!(
            ["mlx5_0", "mlx5_1", "mlx5_2"].map(|name| locality.distance("infiniband", name)),
            [40, 10, 10]
        );
        assert_eq!(["ib0", "eth0"].map(|name| locality.megabits(name)), [100_000, 0]);
    }
}
