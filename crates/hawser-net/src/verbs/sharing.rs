//! How traffic is shared among ports: which one each rank of a host prefers, and which a long transfer is striped over.

use std::cmp::Reverse;

use super::pairing::{PortInfo, PortPair};

/// About what the reads of one queue pair can carry, however fast the link.
const MEGABITS_PER_PATH: u32 = 400_000;

/// The fastest ports come first, and of those the nearest. A host's ranks take turns at those that are equal.
pub(crate) fn set_preferences(ports: &mut [PortInfo], local_rank: usize) {
    let merit = |port: &PortInfo| (Reverse(port.megabits()), port.ethernet, port.distance);
    let mut order = Vec::from_iter(ports);
    order.sort_by_cached_key(|port| (merit(port), port.name.len(), port.name.clone()));
    for equals in order.chunk_by_mut(|one, other| merit(one) == merit(other)) {
        equals.rotate_left(turn(local_rank, equals.len()));
    }
    order.into_iter().zip(0..=u8::MAX).for_each(|(port, place)| port.preference = place);
}

/// The sum of the rank's digits in base `ports`. Its remainder alone would give one port to all ranks of a socket, where
/// ranks are dealt to the sockets in turn.
pub(crate) fn turn(rank: usize, ports: usize) -> usize {
    let rests = std::iter::successors(Some(rank), |rest| (ports > 1 && *rest > 0).then(|| rest / ports));
    rests.map(|rest| rest % ports).sum::<usize>() % ports
}

/// The pairs that are as fast as the first, since an equal share on a slower one would delay the whole. No port
/// gets more paths than it can carry, and a pair that one path cannot fill, such as two bonds, comes more than once.
pub(crate) fn stripes(pairs: &[PortPair], ours: &[PortInfo], theirs: &[PortInfo]) -> Vec<PortPair> {
    let speed = |pair: &PortPair| {
        let [near, far] = pair.ports(ours, theirs);
        (pair.megabits, near.link_megabits.min(far.link_megabits).clamp(1, MEGABITS_PER_PATH))
    };
    let Some(best @ (whole, each)) = pairs.first().map(speed) else { return Vec::new() };
    let equals = pairs.iter().filter(|pair| !pair.is_alternative && speed(pair) == best);
    let mut room = Vec::from_iter(theirs.iter().map(|port| port.megabits() / each));
    let mut has_room = |pair: &PortPair| {
        let paths = &mut room[usize::from(pair.pairing.far.port)];
        paths.checked_sub(1).map(|left| *paths = left).is_some()
    };
    let rounds = (whole / each).min(crate::lane::LANES as u32);
    (0..rounds).flat_map(|_| equals.clone().copied()).filter(|pair| has_room(pair)).collect()
}

#[cfg(test)]
mod tests {
    use super::super::pairing::pairings;
    use super::super::pairing::tests::{infiniband, mlx5};
    use super::*;

    fn port(name: &str, gigabits: u32, mut port: PortInfo) -> PortInfo {
        (port.name, port.link_megabits) = (name.into(), gigabits * 1000);
        port
    }

    /// A slow `mlx5_0`, and fast ports from `mlx5_4` to `mlx5_11`, four on each socket.
    fn gpu_host(socket: usize, local_rank: usize) -> Vec<PortInfo> {
        let fast =
            (4..12).map(|number| port(&format!("mlx5_{number}"), 400, infiniband(1, "fe80", &[0xffff])));
        let mut ports = Vec::from_iter([port("mlx5_0", 25, mlx5(&["10.0.0.1"]))].into_iter().chain(fast));
        for (index, port) in ports.iter_mut().enumerate() {
            port.distance = if usize::from(index > 4) == socket { 10 } else { 21 };
        }
        set_preferences(&mut ports, local_rank);
        ports
    }

    fn striped(ours: &[PortInfo], theirs: &[PortInfo], leads: bool) -> Vec<String> {
        let name = |pair: PortPair| pair.ports(ours, theirs).map(|port| &port.name[5..]).join("-");
        stripes(&pairings(ours, theirs, leads), ours, theirs).into_iter().map(name).collect()
    }

    #[test]
    fn ranks_spread_evenly_over_their_sockets_fast_ports_however_they_are_dealt_to_the_sockets() {
        for socket_of in [|rank| rank / 8, |rank| rank % 2] as [fn(usize) -> usize; 2] {
            let mut users = [0; 9];
            for rank in 0..16 {
                let ports = gpu_host(socket_of(rank), rank);
                let first = ports.iter().position(|port| port.preference == 0).unwrap();
                assert_eq!(ports[first].distance, 10);
                users[first] += 1;
            }
            assert_eq!(users, [0, 2, 2, 2, 2, 2, 2, 2, 2]);
        }
    }

    #[test]
    fn ranks_on_different_sockets_agree_on_an_order_of_all_the_rails() {
        let (one, other) = (gpu_host(1, 1), gpu_host(0, 2));
        let rails = ["9-9", "10-10", "11-11", "8-8", "5-5", "6-6", "7-7", "4-4"];
        assert_eq!(striped(&one, &other, true), rails);
        assert_eq!(striped(&other, &one, false), rails);
    }

    #[test]
    fn a_port_gets_as_many_paths_as_fill_it() {
        let on_one_fabric = |name, gigabits| port(name, gigabits, infiniband(1, "fec0", &[0xffff]));
        let two = [on_one_fabric("mlx5_0", 100), on_one_fabric("mlx5_1", 100)];
        assert_eq!(striped(&two, &[on_one_fabric("mlx5_0", 100)], true), ["0-0"]);
        assert_eq!(striped(&two, &[on_one_fabric("mlx5_0", 200)], true), ["0-0", "1-0"]);
        let xdr = [on_one_fabric("mlx5_0", 800)];
        assert_eq!(striped(&xdr, &xdr, true), ["0-0", "0-0"]);
        let mut bond = [port("mlx5_bond_0", 100, mlx5(&["10.0.0.1"]))];
        bond[0].links = 2;
        assert_eq!(striped(&bond, &bond, true), ["bond_0-bond_0"; 2]);
    }
}
