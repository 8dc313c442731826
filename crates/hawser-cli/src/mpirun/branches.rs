//! The shape of the tree in which a large job's hosts log in to each other, and their daemons report.

use std::slice::Chunks;

/// Divides `hosts` into at most `most` branches, each headed by its first host.
pub fn branches(hosts: &[usize], most: usize) -> Chunks<'_, usize> {
    let count = hosts.len();
    hosts.chunks(if count <= most { 1 } else { count.div_ceil(most.min(count.div_ceil(most))) })
}

/// Each host that is not `mpirun`'s own child, and its parent.
pub fn parents(hosts: &[usize], most: usize) -> Vec<(usize, usize)> {
    let within = |branch: &[usize]| {
        let children = branches(&branch[1..], most).map(|child| (child[0], branch[0]));
        Vec::from_iter(children.chain(parents(&branch[1..], most)))
    };
    branches(hosts, most).flat_map(within).collect()
}

#[test]
fn no_host_has_more_children_than_the_fan_out() {
    for (count, most, of_mpirun) in
        [(32, 32, 32), (63, 32, 2), (999, 32, 32), (5000, 32, 32), (9, 2, 2), (5, 1, 1)]
    {
        let parents = std::collections::BTreeMap::from_iter(parents(&Vec::from_iter(0..count), most));
        assert_eq!(count - parents.len(), of_mpirun);
        assert!((0..count).all(|host| parents.values().filter(|parent| **parent == host).count() <= most));
        assert!(parents.iter().all(|(child, parent)| parent < child));
    }
}
