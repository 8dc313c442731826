//! Groups agree with plain lists, and the regular ones hold none.

use fastrand::Rng;

use super::*;

fn list(group: &Group) -> Vec<u32> {
    group.peers().map(|peer| peer.0).collect()
}

/// Fails unless `group` is `model` by every way of asking.
fn check(group: &Group, model: &[u32]) {
    assert_eq!((list(group), group.get(model.len())), (model.to_vec(), None));
    for peer in (0..PEERS + 2).chain([u32::MAX]) {
        assert_eq!(group.rank_of(Peer(peer)), model.iter().position(|&each| each == peer), "{group:?}");
    }
}

const PEERS: u32 = 144;
const GRID: [usize; 6] = [2, 3, 2, 2, 3, 2];

/// A block of [`GRID`], with its axes in any order and direction.
fn random_block(rng: &mut Rng) -> Vec<u32> {
    let mut axes =
        Vec::from_iter((0..GRID.len()).map(|axis| (GRID[axis], GRID[..axis].iter().product::<usize>())));
    axes.reverse();
    let is_disordered = rng.bool();
    if is_disordered {
        rng.shuffle(&mut axes);
    }
    axes.into_iter().fold(vec![0], |starts, (length, stride)| {
        let mut places =
            Vec::from_iter(if rng.u8(..3) == 0 { rng.usize(..length)..length } else { 0..length });
        if is_disordered && rng.bool() {
            places.reverse();
        }
        starts
            .iter()
            .flat_map(|start| places.iter().map(move |place| start + (place * stride) as u32))
            .collect()
    })
}

fn random_range(rng: &mut Rng, size: usize) -> [i32; 3] {
    let (first, last) = (rng.i32(0..size as i32), rng.i32(0..size as i32));
    [first, last, rng.i32(1..4) * if first <= last { 1 } else { -1 }]
}

fn ranks_in(&[first, last, stride]: &[i32; 3]) -> impl Iterator<Item = i32> + use<> {
    (0..=(last - first) / stride).map(move |step| first + step * stride)
}

fn random_list(rng: &mut Rng) -> Vec<u32> {
    match rng.u8(..5) {
        0 => (0..PEERS).collect(),
        1 => ranks_in(&random_range(rng, PEERS as usize)).map(|peer| peer as u32).collect(),
        2 => rng.choose_multiple(0..PEERS, rng.clone().usize(1..60)),
        _ => random_block(rng),
    }
}

#[test]
fn every_operation_agrees_with_lists() {
    for seed in 0..1500 {
        let rng = &mut Rng::with_seed(seed);
        let (one, other) = (random_list(rng), random_list(rng));
        let [group, second] = [&one, &other].map(|list| Group::from_iter(list.iter().copied().map(Peer)));
        let part = |of: &[u32], by: &[u32], shared| {
            Vec::from_iter(of.iter().copied().filter(|peer| by.contains(peer) == shared))
        };
        check(&group, &one);
        check(&group.intersection(&second), &part(&one, &other, true));
        check(&group.difference(&second), &part(&one, &other, false));
        check(&group.union(&second), &[one.clone(), part(&other, &one, false)].concat());
        let outside = one.iter().position(|peer| !other.contains(peer));
        assert_eq!(group.first_outside(&second), outside);
        let expected = match outside {
            _ if one == other => Comparison::Identical,
            None if one.len() == other.len() => Comparison::Similar,
            _ => Comparison::Unequal,
        };
        assert_eq!(group.compare(&second), expected);
        let count = rng.usize(..=one.len());
        check(&group.prefix(count), &one[..count]);

        let ranges = Vec::from_iter((0..rng.usize(..4)).map(|_| random_range(rng, one.len())));
        let ranks = Vec::from_iter(ranges.iter().flat_map(ranks_in));
        let chosen = Vec::from_iter(ranks.iter().map(|&rank| one[rank as usize]));
        let included = [group.include(ranks.clone()), group.include_ranges(&ranges)];
        let excluded = [group.exclude(ranks.clone()), group.exclude_ranges(&ranges)];
        if FxHashSet::from_iter(&ranks).len() < ranks.len() {
            assert!(included.iter().chain(&excluded).all(Result::is_err), "{ranges:?}");
            continue;
        }
        included.into_iter().for_each(|group| check(&group.unwrap(), &chosen));
        excluded.into_iter().for_each(|group| check(&group.unwrap(), &part(&one, &chosen, false)));
    }
}

#[test]
fn slices_of_any_number_of_axes_agree_with_lists() {
    let world = Group::world(1 << 10);
    for kept in 0..1usize << 10 {
        let axes = Vec::from_iter((0..10).filter(|axis| kept >> axis & 1 == 1).map(|axis| (2, 1 << axis)));
        let first = 0x2b5 & !kept;
        let model = Vec::from_iter((0..1 << 10).filter(|&rank| rank as usize & !kept == first));
        assert_eq!(list(&world.slice(first, &axes)), model);
    }
}

#[test]
fn ranges_that_leave_the_group_are_refused() {
    for range in [[0, 10, 1], [-1, 3, 1], [9, -1, -5], [i32::MIN, i32::MAX, 1], [0, 3, 0], [3, 0, 1]] {
        assert!(Group::world(10).include_ranges(&[range]).is_err(), "{range:?}");
    }
    assert_eq!(list(&Group::world(10).include_ranges(&[[1, 11, 4]]).unwrap()), [1, 5, 9]);
}

#[test]
fn a_list_that_is_regular_is_not_kept() {
    let block = (0..8000).filter(|peer| peer % 20 < 5 && peer / 20 % 20 >= 7 && peer / 400 < 9);
    let transposed = (0..8000).map(|rank| rank % 80 * 100 + rank / 80);
    let without_three = (0..8000).filter(|peer| ![0, 77, 4000].contains(peer));
    for peers in [Vec::from_iter(block), transposed.collect(), without_three.collect()] {
        let group = Group::from_iter(peers.iter().copied().map(Peer));
        assert!(group.lattices().is_some_and(|lattices| lattices.len() <= 3), "{group:?}");
        assert_eq!(list(&group), peers);
    }
}

/// A list of these would take gigabytes, and a walk through one minutes.
#[test]
fn groups_of_a_billion_are_made_and_compared_without_a_walk() {
    const SIDE: usize = 1000;
    let (world, last) = (Group::world(SIDE.pow(3) as u32), SIDE.pow(3) as i32 - 1);
    let plane = world.slice(7 * SIDE, &[(SIDE, 1), (SIDE, SIDE * SIDE)]);
    let column = plane.slice(3, &[(SIDE, SIDE)]);
    assert_eq!((column.at(2), plane.rank_of(column.at(2))), (Peer(2_007_003), Some(2003)));
    assert!(column.is_plainly_in(&plane) && plane.is_plainly_in(&world));
    let reversed = world.include_ranges(&[[last, 0, -1]]).unwrap();
    assert_eq!(reversed.compare(&world), Comparison::Similar);
    let (low, high) = (world.prefix(500_000_000), world.exclude_ranges(&[[0, 499_999_999, 1]]).unwrap());
    assert_eq!(low.union(&high).compare(&world), Comparison::Identical);
    assert_eq!((low.intersection(&high).size(), low.compare(&high)), (0, Comparison::Unequal));
    let workers = world.exclude([5]).unwrap();
    assert_eq!(
        (workers.rank_of(Peer(last as u32)), workers.first_outside(&world)),
        (Some(last as usize - 1), None)
    );
}
