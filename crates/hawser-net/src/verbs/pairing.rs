//! Which two ports can reach each other, and with which keys and addresses. No I/O.
//!
//! The dialler decides for both ends from what the peer published, so they cannot disagree.

use std::cmp::Reverse;
use std::net::{IpAddr, Ipv6Addr};

use hawser_boot::Fabric;
use hawser_sys::interfaces::Interface;
use hawser_sys::verbs::{AddressVector, FULL_MEMBER, PortAttributes};
use serde::{Deserialize, Serialize};

use crate::connect::share_prefix;

/// Every peer keeps what a rank publishes. So beyond the usual number, a GID is listed only for a further address.
const USUAL_GIDS: usize = 4;
const MAX_GIDS: usize = 16;
const MAX_PARTITIONS: usize = 16;

/// What a rank publishes about one port.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct PortInfo {
    /// As in `mlx5_0:1`.
    pub name: String,
    /// Of each of its links, of which a bond has several. Neither is zero.
    pub link_megabits: u32,
    pub links: u8,
    /// From the rank's NUMA node.
    pub distance: u8,
    /// Its place among the rank's ports, from 0 for the one that the rank would rather use.
    pub preference: u8,
    pub ethernet: bool,
    iwarp: bool,
    lid: u16,
    pub mtu_bytes: u16,
    max_reads: u8,
    needs_grh: bool,
    /// Index and key.
    partitions: Vec<(u16, u16)>,
    gids: Vec<Gid>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct Gid {
    index: u8,
    value: Ipv6Addr,
    roce_v2: bool,
    /// The length of the subnet's prefix, if the GID is an address of one of the host's interfaces.
    prefix_bits: Option<u8>,
}

impl Gid {
    fn address(&self) -> IpAddr {
        self.value.to_canonical()
    }

    fn is_link_local(&self) -> bool {
        self.value.is_unicast_link_local()
    }
}

/// How sure it is that packets will arrive, best first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Reach {
    InfiniBand,
    /// Separate InfiniBand fabrics mostly keep the default prefix, so between ports of different names it proves little.
    InfiniBandByDefault,
    SubnetV2,
    SubnetV1,
    /// RoCE v2 between subnets, which works if there is a router.
    Routed,
    /// These work if the ports are on one Ethernet segment, and nothing tells whether they are.
    LinkLocalV2,
    LinkLocalV1,
}

impl Reach {
    pub fn is_sure(self) -> bool {
        matches!(self, Self::InfiniBand | Self::SubnetV2 | Self::SubnetV1)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct End {
    /// The port's index in the list that its rank published.
    pub port: u8,
    pub partition_index: u16,
    pub lid: u16,
    pub gid_index: u8,
    pub gid: Ipv6Addr,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Pairing {
    pub near: End,
    pub far: End,
    pub mtu_bytes: u16,
    pub max_reads: u8,
    /// Packets carry a global route header.
    pub global: bool,
    pub roce_v2: bool,
}

/// A local port and one of the peer's that may reach each other.
#[derive(Clone, Copy, Debug)]
pub(crate) struct PortPair {
    pub reach: Reach,
    pub pairing: Pairing,
    /// Of the slower end.
    pub megabits: u32,
    /// Another of the peer's ports suits the local one better.
    pub is_alternative: bool,
}

impl PortPair {
    pub fn ports<'a>(&self, ours: &'a [PortInfo], theirs: &'a [PortInfo]) -> [&'a PortInfo; 2] {
        [&ours[usize::from(self.pairing.near.port)], &theirs[usize::from(self.pairing.far.port)]]
    }

    /// A guess that fails costs a second, so it goes before a sure pair only if it is over twice as fast.
    fn worth(&self, is_guess: bool) -> Reverse<u64> {
        Reverse(u64::from(self.megabits) * if is_guess { 1 } else { 2 })
    }
}

impl Pairing {
    /// The same pairing, as the peer sees it.
    pub fn reversed(self) -> Self {
        Self { near: self.far, far: self.near, ..self }
    }

    /// From the port of that number, which sends RoCE v2 in `own_class` unless the user has chosen another.
    pub(super) fn vector(&self, port: u8, own_class: u8, fabric: &Fabric) -> AddressVector {
        AddressVector {
            port,
            lid: self.far.lid,
            global: self.global.then(|| (self.near.gid_index, self.far.gid.octets())),
            service_level: fabric.service_level,
            traffic_class: fabric.traffic_class.unwrap_or(if self.roce_v2 { own_class } else { 0 }),
        }
    }
}

impl PortInfo {
    pub fn new(attributes: &PortAttributes, max_reads: u8, interfaces: &[Interface]) -> Self {
        let mut gids = Vec::from_iter(attributes.gids.iter().map(|entry| {
            let value = Ipv6Addr::from(entry.gid);
            let interface = interfaces.iter().find(|interface| interface.address == value.to_canonical());
            let prefix_bits = interface.map(|interface| interface.prefix_bits);
            Gid { index: entry.index, value, roce_v2: entry.roce_v2, prefix_bits }
        }));
        gids.sort_by_key(|gid| (gid.is_link_local(), !gid.roce_v2, gid.address().is_ipv6()));
        let is_routable = |gid: &&Gid| !gid.is_link_local() && gid.roce_v2 == gids[0].roce_v2;
        gids.truncate(gids.iter().filter(is_routable).count().clamp(USUAL_GIDS, MAX_GIDS));
        Self {
            name: String::new(),
            link_megabits: attributes.megabits.max(1),
            links: attributes.links.max(1),
            distance: 0,
            preference: 0,
            ethernet: attributes.ethernet,
            iwarp: attributes.iwarp,
            lid: attributes.lid,
            mtu_bytes: attributes.mtu_bytes,
            max_reads,
            needs_grh: attributes.needs_grh,
            partitions: attributes.partition_keys.iter().copied().take(MAX_PARTITIONS).collect(),
            gids,
        }
    }

    /// The index of the partition of its pair for datagrams, which cannot choose one for each peer. iWARP has none.
    pub fn datagram_partition(&self) -> Option<u16> {
        let full = self.partitions.iter().find(|(_, key)| key & FULL_MEMBER != 0);
        full.or(self.partitions.first()).filter(|_| !self.iwarp).map(|(index, _)| *index)
    }

    pub fn megabits(&self) -> u32 {
        self.link_megabits.saturating_mul(self.links.into())
    }
}

/// Every pair of ports that may work: the fastest first, then the surest, then the nearest to both ranks.
///
/// Among equals the preferences of one end count, and only one end may say that it `leads`. So both choose the same pair.
pub(crate) fn pairings(ours: &[PortInfo], theirs: &[PortInfo], leads: bool) -> Vec<PortPair> {
    let mut found = Vec::new();
    for near in (0..=u8::MAX).zip(ours) {
        let mut pairs = Vec::from_iter((0..=u8::MAX).zip(theirs).filter_map(|far| {
            let ((reach, pairing), megabits) =
                (pair(near, far).ok()?, near.1.megabits().min(far.1.megabits()));
            Some(PortPair { reach, pairing, megabits, is_alternative: true })
        }));
        // Hosts of one cluster are cabled alike, so among equals a port belongs with its twin.
        let best = pairs.iter_mut().min_by_key(|pair| {
            let is_other = pair.ports(ours, theirs)[1].name != near.1.name;
            (pair.worth(!pair.reach.is_sure()), pair.reach, is_other, pair.pairing.far.port != near.0)
        });
        best.into_iter().for_each(|best| best.is_alternative = false);
        found.extend(pairs);
    }
    found.sort_by_key(|pair| {
        let [near, far] = pair.ports(ours, theirs);
        let worth = pair.worth(pair.is_alternative || pair.reach >= Reach::Routed);
        let distance = u16::from(near.distance) + u16::from(far.distance);
        let preference = if leads { near.preference } else { far.preference };
        (worth, pair.is_alternative, pair.reach, near.name != far.name, distance, preference)
    });
    found
}

/// Why two ports cannot be paired.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Mismatch {
    LinkLayer,
    Partition,
    /// On InfiniBand.
    Subnet,
    /// On RoCE.
    Gid,
}

pub(crate) fn mismatch(near: &PortInfo, far: &PortInfo) -> Option<Mismatch> {
    pair((0, near), (0, far)).err()
}

fn pair(
    (near_port, near): (u8, &PortInfo),
    (far_port, far): (u8, &PortInfo),
) -> Result<(Reach, Pairing), Mismatch> {
    if (near.ethernet, near.iwarp) != (far.ethernet, far.iwarp) {
        return Err(Mismatch::LinkLayer);
    }
    let (near_partition, far_partition) = shared_partition(near, far).ok_or(Mismatch::Partition)?;
    let gid_pairs = near.gids.iter().flat_map(|ours| far.gids.iter().map(move |theirs| (ours, theirs)));
    let reach = if near.ethernet { roce_reach } else { infiniband_reach };
    let (reach, near_gid, far_gid) = gid_pairs
        .filter_map(|(ours, theirs)| Some((reach(ours, theirs)?, ours, theirs)))
        .min_by_key(|found| found.0)
        .ok_or(if near.ethernet { Mismatch::Gid } else { Mismatch::Subnet })?;
    let by_default = reach == Reach::InfiniBand && near_gid.is_link_local() && near.name != far.name;
    let reach = if by_default { Reach::InfiniBandByDefault } else { reach };
    let end = |port, info: &PortInfo, partition_index, gid: &Gid| End {
        port,
        partition_index,
        lid: info.lid,
        gid_index: gid.index,
        gid: gid.value,
    };
    let pairing = Pairing {
        near: end(near_port, near, near_partition, near_gid),
        far: end(far_port, far, far_partition, far_gid),
        mtu_bytes: near.mtu_bytes.min(far.mtu_bytes),
        max_reads: near.max_reads.min(far.max_reads),
        global: near.ethernet || near.needs_grh || far.needs_grh,
        roce_v2: near_gid.roce_v2,
    };
    Ok((reach, pairing))
}

/// The indices of the first partition that both ports are in. Two limited members cannot talk.
fn shared_partition(near: &PortInfo, far: &PortInfo) -> Option<(u16, u16)> {
    near.partitions.iter().find_map(|&(near_index, ours)| {
        let talks = |theirs: u16| (ours ^ theirs) & !FULL_MEMBER == 0 && (ours | theirs) & FULL_MEMBER != 0;
        far.partitions.iter().find(|entry| talks(entry.1)).map(|entry| (near_index, entry.0))
    })
}

/// A LID means something only within its subnet.
fn infiniband_reach(ours: &Gid, theirs: &Gid) -> Option<Reach> {
    share_prefix(ours.value.into(), theirs.value.into(), 64).then_some(Reach::InfiniBand)
}

fn roce_reach(ours: &Gid, theirs: &Gid) -> Option<Reach> {
    let kind = |gid: &Gid| (gid.roce_v2, gid.address().is_ipv4(), gid.is_link_local());
    if kind(ours) != kind(theirs) {
        return None;
    }
    let same_subnet =
        ours.prefix_bits.is_some_and(|bits| share_prefix(ours.address(), theirs.address(), bits));
    match (ours.is_link_local(), same_subnet, ours.roce_v2) {
        (true, _, true) => Some(Reach::LinkLocalV2),
        (true, _, false) => Some(Reach::LinkLocalV1),
        (false, true, true) => Some(Reach::SubnetV2),
        (false, true, false) => Some(Reach::SubnetV1),
        (false, false, true) => Some(Reach::Routed),
        (false, false, false) => None,
    }
}

#[cfg(test)]
pub(super) mod tests {
    use hawser_sys::verbs::GidEntry;

    use super::*;

    fn entry(index: usize, gid: &str, roce_v2: bool) -> GidEntry {
        GidEntry { index: index as u8, gid: gid.parse::<Ipv6Addr>().unwrap().octets(), roce_v2 }
    }

    pub fn infiniband(lid: u16, prefix: &str, keys: &[u16]) -> PortInfo {
        let attributes = PortAttributes {
            lid,
            mtu_bytes: 4096,
            partition_keys: (0..).zip(keys.iter().copied()).collect(),
            gids: vec![entry(0, &format!("{prefix}::2:c903:0:{lid:x}"), false)],
            ..Default::default()
        };
        PortInfo::new(&attributes, 16, &[])
    }

    /// A RoCE port with one GID for each address and version, after the link-local ones, as the kernel
    /// lays them out. Every subnet is a /24.
    fn roce(versions: &[bool], addresses: &[&str]) -> PortInfo {
        let mapped = addresses.iter().map(|address| format!("::ffff:{address}"));
        let gids = Vec::from_iter(std::iter::once("fe80::ba59:9fff:fe1a:1".to_string()).chain(mapped));
        let gids = gids.iter().flat_map(|gid| versions.iter().map(move |&v2| (gid, v2)));
        let attributes = PortAttributes {
            ethernet: true,
            mtu_bytes: 1024,
            needs_grh: true,
            partition_keys: vec![(0, 0xffff)],
            gids: gids.enumerate().map(|(index, (gid, v2))| entry(index, gid, v2)).collect(),
            ..Default::default()
        };
        let interface = |address: &&str| Interface {
            name: "eth".into(),
            address: address.parse().unwrap(),
            prefix_bits: 24,
        };
        PortInfo::new(&attributes, 16, &Vec::from_iter(addresses.iter().map(interface)))
    }

    pub fn mlx5(addresses: &[&str]) -> PortInfo {
        roce(&[false, true], addresses)
    }

    fn mlx4(addresses: &[&str]) -> PortInfo {
        roce(&[false], addresses)
    }

    /// The best pair of each local port.
    fn pairings(ours: &[PortInfo], theirs: &[PortInfo]) -> Vec<(Reach, Pairing)> {
        let best = super::pairings(ours, theirs, true).into_iter().filter(|pair| !pair.is_alternative);
        best.map(|pair| (pair.reach, pair.pairing)).collect()
    }

    fn gid_indices(ours: PortInfo, theirs: PortInfo) -> (u8, u8) {
        let pairing = pairings(&[ours], &[theirs])[0].1;
        assert!(pairing.global);
        (pairing.near.gid_index, pairing.far.gid_index)
    }

    fn ports(ours: &[PortInfo], theirs: &[PortInfo]) -> Vec<(u8, u8)> {
        pairings(ours, theirs).iter().map(|(_, pairing)| (pairing.near.port, pairing.far.port)).collect()
    }

    #[test]
    fn infiniband_routes_by_lid_with_the_smaller_mtu_and_read_depth() {
        let old = PortInfo { mtu_bytes: 2048, max_reads: 4, ..infiniband(9, "fe80", &[0xffff]) };
        let pairing = pairings(&[infiniband(3, "fe80", &[0xffff])], &[old])[0].1;
        assert_eq!(
            (pairing.far.lid, pairing.mtu_bytes, pairing.max_reads, pairing.global),
            (9, 2048, 4, false)
        );
        assert_eq!(pairing.reversed().far.lid, 3);
    }

    #[test]
    fn a_virtual_function_at_either_end_brings_the_global_header() {
        let plain = [infiniband(3, "fe80", &[0xffff])];
        let function = [PortInfo { needs_grh: true, ..infiniband(9, "fe80", &[0xffff]) }];
        assert!(pairings(&plain, &function)[0].1.global && pairings(&function, &plain)[0].1.global);
    }

    #[test]
    fn the_partition_is_one_that_both_hold_and_one_holds_fully() {
        let ours = [infiniband(3, "fe80", &[0x7fff, 0x8002, 0x0005])];
        let pairing = pairings(&ours, &[infiniband(9, "fe80", &[0x8005, 0x7fff])])[0].1;
        assert_eq!((pairing.near.partition_index, pairing.far.partition_index), (2, 0));
        assert_eq!(ports(&ours, &[infiniband(9, "fe80", &[0x7fff, 0x0005])]), []);
        let many = [infiniband(3, "fe80", &Vec::from_iter(0x8001..=0x8009))];
        assert_eq!(pairings(&many, &[infiniband(9, "fe80", &[0x8009])])[0].1.near.partition_index, 8);
    }

    #[test]
    fn ports_pair_within_their_own_fabric_and_link_layer() {
        let ours = [mlx5(&["10.0.0.1"]), infiniband(1, "fec1", &[0xffff]), infiniband(2, "fec2", &[0xffff])];
        let theirs =
            [infiniband(3, "fec2", &[0xffff]), mlx5(&["10.0.0.2"]), infiniband(4, "fec3", &[0xffff])];
        assert_eq!(ports(&ours, &theirs), [(2, 0), (0, 1)]);
    }

    #[test]
    fn ports_that_cannot_pair_say_why() {
        let ours = infiniband(1, "fec1", &[0x7fff]);
        let others = [mlx5(&[]), infiniband(2, "fec1", &[0x7fff]), infiniband(2, "fec2", &[0xffff])];
        let reasons = [Mismatch::LinkLayer, Mismatch::Partition, Mismatch::Subnet];
        assert_eq!(others.map(|theirs| mismatch(&ours, &theirs)), reasons.map(Some));
        assert_eq!(mismatch(&mlx4(&[]), &roce(&[true], &[])), Some(Mismatch::Gid));
    }

    #[test]
    fn ports_that_look_alike_pair_with_their_twins() {
        let host = |lid| [infiniband(lid, "fe80", &[0xffff]), infiniband(lid + 1, "fe80", &[0xffff])];
        assert_eq!(ports(&host(1), &host(5)), [(0, 0), (1, 1)]);
    }

    #[test]
    fn twins_are_known_by_name_when_a_port_was_down_or_came_late() {
        let port = |name: &str| PortInfo { name: name.into(), ..infiniband(1, "fe80", &[0xffff]) };
        assert_eq!(ports(&["a", "b"].map(port), &["b", "a"].map(port)), [(0, 1), (1, 0)]);
        assert_eq!(ports(&["a", "b"].map(port), &["b"].map(port)), [(1, 0), (0, 0)]);
        let sure =
            pairings(&["a", "b"].map(port), &["b"].map(port)).into_iter().map(|found| found.0.is_sure());
        assert!(sure.eq([true, false]), "the other port may well be on another fabric");
    }

    #[test]
    fn roce_takes_version_2_on_the_shared_subnet_wherever_it_is_in_the_table() {
        assert_eq!(gid_indices(mlx5(&["10.0.0.1"]), mlx5(&["10.0.0.2"])), (3, 3));
        assert_eq!(gid_indices(mlx5(&["10.9.0.1", "10.0.0.1"]), mlx5(&["10.0.0.2", "10.8.0.2"])), (5, 3));
    }

    #[test]
    fn a_port_with_many_addresses_still_finds_the_shared_subnet() {
        let many = Vec::from_iter((1..=9).map(|subnet| format!("10.{subnet}.0.1")));
        assert_eq!(
            gid_indices(mlx5(&Vec::from_iter(many.iter().map(String::as_str))), mlx5(&["10.9.0.2"])),
            (19, 3)
        );
    }

    #[test]
    fn the_faster_pair_comes_first_unless_it_is_a_guess_and_no_more_than_twice_as_fast() {
        let host = |number, gigabits: u32| {
            let management = PortInfo { link_megabits: 25_000, ..mlx5(&[&format!("10.0.0.{number}")]) };
            let routed = mlx5(&[&format!("10.1.{number}.1")]);
            [management, PortInfo { link_megabits: gigabits * 1000, distance: 32, ..routed }]
        };
        assert_eq!(ports(&host(1, 200), &host(2, 200)), [(1, 1), (0, 0)]);
        assert_eq!(ports(&host(1, 200), &host(2, 40)), [(0, 0), (1, 1)], "the slower end counts");
    }

    #[test]
    fn other_far_ports_follow_the_twins_but_go_before_a_much_slower_network() {
        let host = |number| {
            let fast = |name: &str| PortInfo {
                name: name.into(),
                link_megabits: 200_000,
                ..infiniband(number, "fe80", &[0xffff])
            };
            [PortInfo { link_megabits: 25_000, ..mlx5(&[&format!("10.0.0.{number}")]) }, fast("a"), fast("b")]
        };
        let all = super::pairings(&host(1), &host(2), true).into_iter().map(|pair| pair.pairing);
        assert!(all.map(|pairing| (pairing.near.port, pairing.far.port)).eq([
            (1, 1),
            (2, 2),
            (1, 2),
            (2, 1),
            (0, 0)
        ]));
    }

    #[test]
    fn roce_takes_version_1_when_one_end_has_no_other() {
        assert_eq!(gid_indices(mlx5(&["10.0.0.1"]), mlx4(&["10.0.0.2"])), (2, 1));
    }

    #[test]
    fn roce_without_a_shared_subnet_is_routed_or_else_link_local() {
        assert_eq!(gid_indices(mlx5(&["10.0.1.1"]), mlx5(&["10.0.2.1"])), (3, 3));
        assert_eq!(gid_indices(mlx5(&[]), mlx5(&["10.0.2.1"])), (1, 1));
        assert_eq!(gid_indices(mlx4(&["10.0.1.1"]), mlx4(&["10.0.2.1"])), (0, 0));
    }

    #[test]
    fn iwarp_pairs_only_with_iwarp() {
        let iwarp = |address| PortInfo { iwarp: true, ..mlx5(&[address]) };
        assert_eq!(ports(&[iwarp("10.0.0.1")], &[mlx5(&["10.0.0.2"]), iwarp("10.0.0.3")]), [(0, 1)]);
    }

    #[test]
    fn roce_rails_pair_by_subnet_before_position() {
        let ours = [mlx5(&["10.0.1.1"]), mlx5(&["10.0.2.1"])];
        assert_eq!(ports(&ours, &[mlx5(&["10.0.2.2"]), mlx5(&["10.0.1.2"])]), [(0, 1), (1, 0)]);
        assert_eq!(ports(&ours, &[mlx5(&["10.0.2.2"])]), [(1, 0), (0, 0)]);
    }
}
