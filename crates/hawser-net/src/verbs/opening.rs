//! Finding the host's live ports, and opening rails on them within the limit on locked memory.

use std::sync::Arc;

use hawser_boot::Fabric;
use hawser_sys::interfaces::Interface;
use hawser_sys::locality::Locality;
use hawser_sys::verbs::{self, Device, PortAttributes};
use rustix::process::Resource;

use super::pairing::FULL_MEMBER;
use super::slots::SLOT_BYTES;
use super::{PortInfo, READS_PER_PATH, VerbsRail};

pub(crate) const MAX_PORTS: usize = 4;
/// Receive slots over all ports, and the fewest with which one port is of any use.
const RECEIVE_SLOTS: usize = 256;
const MIN_RECEIVE_SLOTS: usize = 8;
/// The `memlock` that one receive slot needs. Most of the limit is left to queue pairs and to the user's buffers.
const LIMIT_PER_SLOT: usize = 4 * SLOT_BYTES;
/// The usual default of `memlock`. From here up, the pools are large enough that the user is not warned.
pub const AMPLE_MEMLOCK: u64 = 8 << 20;

/// A port that is up, and has no rail yet.
pub(crate) struct Candidate {
    pub(super) device: Arc<Device>,
    pub(super) attributes: PortAttributes,
    /// As in `mlx5_0:1`.
    pub name: String,
    distance: u8,
}

impl Candidate {
    /// Forgets the GIDs and partitions that the user has not chosen. Returns a notice for each choice that it lacks.
    pub fn keep_to(&mut self, fabric: &Fabric) -> Vec<String> {
        fn keep<T>(entries: &mut Vec<T>, is_chosen: impl Fn(&T) -> bool) -> bool {
            entries.iter().any(&is_chosen).then(|| entries.retain(is_chosen)).is_some()
        }
        let PortAttributes { gids, partition_keys, ethernet, iwarp, .. } = &mut self.attributes;
        let no_gid = fabric.gid_index.filter(|index| !*iwarp && !keep(gids, |gid| gid.index == *index));
        let no_key = fabric.partition.filter(|key| {
            !*ethernet && !keep(partition_keys, |(_, own)| own | FULL_MEMBER == key | FULL_MEMBER)
        });
        let lacks = [
            no_gid.map(|index| format!("GID at index {index}")),
            no_key.map(|key| format!("partition {key:#x}")),
        ];
        Vec::from_iter(
            lacks.iter().flatten().map(|what| format!("{} has no {what}, so Hawser chooses one", self.name)),
        )
    }

    pub fn info(&self, interfaces: &[Interface]) -> PortInfo {
        let mut info =
            PortInfo::new(&self.attributes, self.device.max_reads().min(READS_PER_PATH as u8), interfaces);
        (info.name, info.distance) = (self.name.clone(), self.distance);
        info
    }
}

pub(crate) fn live_ports(locality: &Locality) -> Vec<Candidate> {
    let ports_of = |device: &Arc<Device>| {
        let (name, distance) = (device.name(), locality.distance("infiniband", device.name()));
        Vec::from_iter(device.active_ports().map(|attributes| Candidate {
            device: Arc::clone(device),
            name: format!("{name}:{}", attributes.number),
            attributes,
            distance,
        }))
    };
    verbs::open_devices().iter().flat_map(ports_of).collect()
}

/// A rail for each of the nearest ports that can be opened, and a notice if `memlock` stood in the way.
/// Whatever else is wrong with a port, it is passed over in silence.
pub(crate) fn open_rails(
    mut ports: Vec<Candidate>,
    already_open: usize,
) -> (Vec<(Candidate, VerbsRail)>, Option<String>) {
    ports.sort_by_key(|port| (port.attributes.ethernet, port.distance, port.name.clone()));
    ports.truncate(MAX_PORTS - already_open);
    // Peers pair ports by their indices in this list, so it must not depend on where a rank runs.
    ports.sort_by_key(|port| (port.attributes.ethernet, port.name.clone()));
    if !ports.is_empty() {
        hawser_sys::limits::raise(Resource::Memlock, u64::MAX);
    }
    let limit = hawser_sys::limits::memlock_bytes();
    let lockable = limit.map_or(usize::MAX, |bytes| bytes as usize / LIMIT_PER_SLOT);
    let share = (RECEIVE_SLOTS.min(lockable) / (already_open + ports.len()).max(1)).max(MIN_RECEIVE_SLOTS);
    let sizes =
        std::iter::successors(Some(share), |slots| (slots / 2 >= MIN_RECEIVE_SLOTS).then_some(slots / 2));
    let open = |port: Candidate| {
        sizes.clone().find_map(|size| VerbsRail::open(&port, size).ok()).map(|rail| (port, rail))
    };
    let any_live = !ports.is_empty();
    let rails = Vec::from_iter(ports.into_iter().filter_map(open));
    let notice = limit.filter(|&bytes| bytes < AMPLE_MEMLOCK && any_live).map(|bytes| {
        let cost = if rails.is_empty() {
            "too low for RDMA, so TCP is used"
        } else {
            "low, so RDMA uses small pools and may copy long messages"
        };
        format!(
            "the memlock limit of {} KiB (ulimit -l) is {cost}. For full speed, set it to unlimited.",
            bytes >> 10
        )
    });
    (rails, notice)
}
