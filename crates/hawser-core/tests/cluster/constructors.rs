//! Making communicators and windows on unequal hosts.

use std::collections::BTreeMap;

use hawser_core::blocking::Origin;
use hawser_core::{Group, Members, Shape};
use hawser_proto::{ErrorClass, Result, error};

use super::program::Mpi;
use super::*;

const HOSTS: [u32; 3] = [5, 1, 4];
const HOST_OF: [usize; 10] = [0, 0, 0, 0, 0, 1, 2, 2, 2, 2];

fn on_every_rank(program: impl Fn(&mut Mpi, usize) -> Result<()> + Sync) {
    Cluster::of(&HOSTS, 1, false).run(program);
}

fn ranks(group: &Group) -> Vec<usize> {
    group.peers().map(Peer::index).collect()
}

fn split_by_place(mpi: &mut Mpi, comm: CommId, place: (Option<u64>, bool)) -> Result<Option<CommId>> {
    let rank = mpi.me().index();
    mpi.split_comm_by_place(comm, place, -(rank as i32), |peer| HOST_OF[peer.index()] == HOST_OF[rank])
}

#[test]
fn a_split_by_place_leaves_the_host_only_if_a_color_does() {
    on_every_rank(|mpi, rank| {
        for spans_hosts in [false, true] {
            // Ranks with no color cannot know which kind of split it is.
            let color = |rank: usize| (rank != 0 && rank != 5).then_some(rank as u64 % 2 * 2);
            let child = split_by_place(mpi, WORLD, (color(rank), spans_hosts && color(rank).is_some()))?;
            let is_alike = |&other: &usize| {
                color(other) == color(rank) && (spans_hosts || HOST_OF[other] == HOST_OF[rank])
            };
            let expected = color(rank).map(|_| Vec::from_iter((0..10).rev().filter(is_alike)));
            assert_eq!(child.map(|child| ranks(mpi.comms.group(child).unwrap())), expected);
            child.map(|child| mpi.collective(child, Collective::Barrier)).transpose()?;
        }
        Ok(())
    });
}

#[test]
fn a_split_of_an_intercommunicator_by_place_needs_both_sides_on_a_host() {
    on_every_rank(|mpi, rank| {
        let side = |parity| Group::from_iter((0..10).filter(|rank| rank % 2 == parity % 2).map(Peer));
        let members = Members::of_intercomm(side(rank as u32), side(rank as u32 + 1), rank % 2 == 0);
        let (both, request) = mpi.coll().start_comm(WORLD, members)?;
        mpi.wait_for_success(request)?;
        let Some(child) = split_by_place(mpi, both.unwrap(), (Some(0), false))? else {
            assert_eq!(rank, 5);
            return Ok(());
        };
        let near = (0..10).rev().filter(|&other| HOST_OF[other] == HOST_OF[rank]);
        let (own, others): (Vec<_>, Vec<_>) = near.partition(|other| other % 2 == rank % 2);
        assert_eq!(
            (ranks(mpi.comms.group(child)?), mpi.comms.remote_group(child)?.map(ranks)),
            (own, Some(others))
        );
        mpi.collective(child, Collective::Barrier)
    });
}

#[test]
fn lists_reach_ranks_that_do_not_know_their_senders() {
    let list = |from: i32, to: i32| {
        ((from * to) % 4 == 1 || to == 2).then(|| vec![from * 10 + to; from as usize * 3000])
    };
    on_every_rank(|mpi, rank| {
        let lists = BTreeMap::from_iter((0..10).filter_map(|to| Some((to, list(rank as i32, to)?))));
        let expected = BTreeMap::from_iter((0..10).filter_map(|from| Some((from, list(from, rank as i32)?))));
        assert!(mpi.exchange_lists(WORLD, lists)? == expected);
        Ok(())
    });
}

#[test]
fn a_window_knows_every_shape_and_maps_its_own_host() {
    let shapes: [fn(usize) -> Shape; 3] = [
        |_| Shape { bytes: 64, unit: 8 },
        |rank| Shape { bytes: 64 + rank / 9 * 5000, unit: 8 },
        |rank| Shape { bytes: 64, unit: if rank == 5 { 1 } else { 8 } },
    ];
    on_every_rank(|mpi, rank| {
        for shape in shapes {
            let window = mpi.create_window(WORLD, Ok(shape(rank)), Origin::Allocated)?;
            for (other, host) in HOST_OF.into_iter().enumerate() {
                let (known, base) = mpi.rma().window_part(window, other as i32)?;
                assert_eq!((known, base.is_some()), (shape(other), host == HOST_OF[rank]));
            }
            mpi.quiesce_window(window)?;
            mpi.free_window(window)?;
        }
        Ok(())
    });
}

#[test]
fn a_window_that_fails_on_one_host_fails_on_all() {
    on_every_rank(|mpi, rank| {
        let shape = |bytes| Ok(Shape { bytes, unit: 1 });
        let bad_size = if rank == 7 { Err(error!(Size, "negative")) } else { shape(8) };
        let too_large = shape(if rank > 5 { isize::MAX as usize / 2 } else { 8 });
        for (shape, origin, class) in [
            (bad_size, Origin::Allocated, ErrorClass::Size),
            (too_large, Origin::Allocated, ErrorClass::NoMem),
            (shape(8), Origin::Shared { apart: false }, ErrorClass::RmaShared),
        ] {
            assert_eq!(mpi.create_window(WORLD, shape, origin).unwrap_err().class(), class);
        }
        Ok(())
    });
}
