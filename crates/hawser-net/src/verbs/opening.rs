//! A live port, and opening a rail on it within the limit on locked memory.

use std::io;
use std::sync::Arc;

use hawser_boot::Fabric;
use hawser_sys::interfaces::Interface;
use hawser_sys::locality::Locality;
use hawser_sys::verbs::{Device, FULL_MEMBER, PortAttributes};
use rustix::process::Resource;

use super::registration::with_room;
use super::slots::SLOT_BYTES;
use super::{PortInfo, READS_PER_PATH, VerbsRail};

/// With more ports than this, each still gets the pools that it would get among so many.
const MAX_SHARERS: usize = 4;
/// Receive slots over all ports, and the fewest with which one port is of any use.
const RECEIVE_SLOTS: usize = 256;
const MIN_RECEIVE_SLOTS: usize = 8;
/// The `memlock` that one receive slot needs. Most of the limit is left to queue pairs and to the user's buffers.
const LIMIT_PER_SLOT: usize = 4 * SLOT_BYTES;

/// A port that is up.
pub(crate) struct Candidate {
    pub device: Arc<Device>,
    pub attributes: PortAttributes,
    /// As in `mlx5_0:1`.
    pub name: String,
    distance: u8,
}

impl Candidate {
    pub fn new(device: &Arc<Device>, attributes: PortAttributes, locality: &Locality) -> Self {
        let (name, distance) = (device.name(), locality.distance("infiniband", device.name()));
        Self {
            device: Arc::clone(device),
            name: format!("{name}:{}", attributes.number),
            attributes,
            distance,
        }
    }

    /// Forgets the GIDs and partitions that the user has not chosen. Returns a notice for each choice that it lacks.
    pub fn keep_to(&mut self, fabric: &Fabric) -> Vec<String> {
        fn keep<T>(entries: &mut Vec<T>, is_chosen: impl Fn(&T) -> bool) -> bool {
            entries.iter().any(&is_chosen).then(|| entries.retain(is_chosen)).is_some()
        }
        let PortAttributes { gids, partition_keys, ethernet, iwarp, .. } = &mut self.attributes;
        // A site sets one GID index for all of its hosts, and means it for RoCE.
        let no_gid =
            fabric.gid_index.filter(|index| *ethernet && !*iwarp && !keep(gids, |gid| gid.index == *index));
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

/// `sharers` is the number of ports that the rank may come to use.
pub(crate) fn open_rail(port: &Candidate, sharers: usize) -> io::Result<VerbsRail> {
    hawser_sys::limits::raise(Resource::Memlock, u64::MAX);
    let limit = hawser_sys::limits::memlock_bytes();
    let lockable = limit.map_or(usize::MAX, |bytes| bytes as usize / LIMIT_PER_SLOT);
    let mut slots = (RECEIVE_SLOTS / sharers.min(MAX_SHARERS)).min(lockable / sharers).max(MIN_RECEIVE_SLOTS);
    loop {
        match with_room(slots * SLOT_BYTES, || VerbsRail::open(port, slots)) {
            Err(_) if slots / 2 >= MIN_RECEIVE_SLOTS => slots /= 2,
            outcome => return outcome,
        }
    }
}
