//! Compiled datatypes against a model that lists the address of every byte.

use hawser_data::{
    BuiltinOp, Constructor, Darray, Datatype, Distribution, Kernel, MAX_NESTING, Order, Primitive, Subarray,
    UserBuf,
};
use hawser_proto::ErrorClass;

fn derive(constructor: Constructor) -> Datatype {
    Datatype::new(constructor).unwrap()
}

/// A random type, with the offset of each of its packed bytes.
fn random_type(rng: &mut fastrand::Rng, depth: u32) -> (Datatype, Vec<isize>) {
    if depth == 0 {
        return match rng.u8(..4) {
            0 => (Primitive::ShortInt.into(), vec![0, 1, 4, 5, 6, 7]),
            1 => (Primitive::Byte.into(), vec![0]),
            2 => (Primitive::Int.into(), (0..4).collect()),
            _ => (Primitive::Double.into(), (0..8).collect()),
        };
    }
    let (inner, bytes) = random_type(rng, depth - 1);
    let extent = inner.extent();
    let block = |bytes: &[isize], at: isize, length: usize, extent: isize| -> Vec<isize> {
        (0..length as isize).flat_map(|i| bytes.iter().map(move |byte| byte + at + i * extent)).collect()
    };
    let (count, length, stride) = (rng.usize(..5), rng.usize(..4), rng.isize(-4..6));
    let lengths: Vec<usize> = (0..count).map(|_| rng.usize(..4)).collect();
    let displacements: Vec<isize> = (0..count).map(|_| rng.isize(-6..9)).collect();
    let (constructor, bytes) = match rng.u8(..5) {
        0 => (Constructor::Contiguous { count, inner }, block(&bytes, 0, count, extent)),
        1 => (
            Constructor::Vector { count, length, stride, inner },
            block(&block(&bytes, 0, length, extent), 0, count, stride * extent),
        ),
        2 => {
            let all = (0..count)
                .flat_map(|i| block(&bytes, displacements[i] * extent, lengths[i], extent))
                .collect();
            (Constructor::Indexed { lengths, displacements, inner }, all)
        }
        3 => {
            let members: Vec<_> = (0..count).map(|_| random_type(rng, depth - 1)).collect();
            let all = (0..count)
                .flat_map(|i| block(&members[i].1, displacements[i], lengths[i], members[i].0.extent()))
                .collect();
            (
                Constructor::Struct {
                    lengths,
                    displacements,
                    types: members.into_iter().map(|m| m.0).collect(),
                },
                all,
            )
        }
        _ => (Constructor::Resized { lower_bound: stride, extent: rng.isize(-8..40), inner }, bytes),
    };
    (derive(constructor), bytes)
}

#[test]
fn any_range_of_any_type_packs_and_unpacks_the_bytes_of_its_type_map() {
    for seed in 0..4000 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let (datatype, one) = random_type(&mut rng, seed as u32 % 4);
        assert_eq!(datatype.size(), one.len(), "seed {seed}");
        let (Some(&low), Some(&high)) = (one.iter().min(), one.iter().max()) else { continue };
        assert_eq!(
            (datatype.true_lower_bound(), datatype.true_extent()),
            (low, high + 1 - low),
            "seed {seed}"
        );

        let count = rng.isize(1..4);
        let origin = low.abs() + count * datatype.extent().abs();
        let extent = datatype.extent();
        let all: Vec<usize> =
            (0..count).flat_map(|i| one.iter().map(move |at| (origin + at + i * extent) as usize)).collect();
        let mut memory: Vec<u8> = (0..=*all.iter().max().unwrap()).map(|_| rng.u8(..)).collect();
        let mut expected = memory.clone();
        // SAFETY: `memory` covers every offset, and is not borrowed until the buffer's last use.
        let buffer =
            unsafe { UserBuf::new(memory.as_mut_ptr().wrapping_offset(origin), count as usize, &datatype) }
                .unwrap();
        let start = rng.usize(..all.len());
        let range = &all[start..rng.usize(start..=all.len())];

        let packed: Vec<u8> = range.iter().map(|&at| expected[at]).collect();
        assert_eq!(buffer.part(start, range.len()).to_vec(), packed, "seed {seed}");
        let mut lines = vec![0; range.len() + 64];
        let aligned = lines.as_ptr().align_offset(64);
        buffer.read_past_cache(start, &mut lines[aligned..][..range.len()]);
        assert_eq!(lines[aligned..][..range.len()], packed, "seed {seed}");
        let incoming: Vec<u8> = packed.iter().map(|byte| !byte).collect();
        buffer.write_at(start, &incoming);
        range.iter().zip(incoming).for_each(|(&at, byte)| expected[at] = byte);
        assert_eq!(memory, expected, "seed {seed}");
    }
}

fn double_then_char() -> Datatype {
    let types = vec![Primitive::Double.into(), Primitive::Char.into()];
    derive(Constructor::Struct { lengths: vec![1, 1], displacements: vec![0, 8], types })
}

#[test]
fn a_struct_is_padded_to_its_alignment_unless_a_member_has_explicit_bounds() {
    assert_eq!(double_then_char().extent(), 16);
    assert_eq!(Datatype::from(Primitive::LongDoubleInt).extent(), 32);
    let resized = derive(Constructor::Resized { lower_bound: -3, extent: 9, inner: Primitive::Int.into() });
    let two = derive(Constructor::Contiguous { count: 2, inner: resized });
    assert_eq!((two.lower_bound(), two.extent(), two.true_extent()), (-3, 18, 13));
}

#[test]
fn elements_are_counted_through_partial_instances() {
    let datatype = double_then_char();
    let counts = [0, 8, 9, 17, 12].map(|bytes| datatype.elements_in(bytes));
    assert_eq!(counts, [Some(0), Some(1), Some(2), Some(3), None]);
    assert_eq!(datatype.bytes_of(3), Some(17));
    assert_eq!(Datatype::from(Primitive::DoubleInt).elements_in(20), Some(3));
}

/// The indices that a type over bytes selects.
fn selected(datatype: &Datatype) -> Vec<u8> {
    let mut memory: Vec<u8> = (0..=255).collect();
    // SAFETY: the arrays in these tests have fewer than 256 elements.
    unsafe { UserBuf::new(memory.as_mut_ptr(), 1, datatype) }.unwrap().to_vec()
}

#[test]
fn a_subarray_selects_its_box_in_either_order() {
    let subarray = |order| {
        let array = Subarray { sizes: vec![4, 5], subsizes: vec![2, 2], starts: vec![1, 2], order };
        derive(Constructor::Subarray { array, inner: Primitive::Byte.into() })
    };
    assert_eq!(selected(&subarray(Order::C)), [7, 8, 12, 13]);
    assert_eq!(selected(&subarray(Order::Fortran)), [9, 10, 13, 14]);
    assert_eq!(subarray(Order::C).extent(), 20);
}

#[test]
fn a_distributed_array_gives_each_element_to_its_owner() {
    for (rows, columns, rank) in
        (1..9).flat_map(|r| (1..12).flat_map(move |c| (0..6).map(move |rank| (r, c, rank))))
    {
        let array = Darray {
            size: 6,
            rank,
            sizes: vec![rows, columns],
            distributions: vec![Distribution::Block, Distribution::Cyclic],
            block_sizes: vec![None, Some(2)],
            processes: vec![3, 2],
            order: Order::C,
        };
        let owner = |i: usize| i / columns / rows.div_ceil(3) * 2 + i % columns / 2 % 2;
        let owned: Vec<u8> = (0..rows * columns).filter(|&i| owner(i) == rank).map(|i| i as u8).collect();
        assert_eq!(selected(&derive(Constructor::Darray { array, inner: Primitive::Byte.into() })), owned);
    }
}

#[test]
fn overflow_and_endless_nesting_are_refused() {
    let huge =
        Datatype::new(Constructor::Contiguous { count: usize::MAX / 4, inner: Primitive::Double.into() });
    assert_eq!(huge.unwrap_err().class(), ErrorClass::Arg);
    let deepest = (0..MAX_NESTING).fold(Primitive::Int.into(), |inner, _| derive(Constructor::Dup { inner }));
    assert_eq!(Datatype::new(Constructor::Dup { inner: deepest }).unwrap_err().class(), ErrorClass::Type);
}

fn reduced(op: BuiltinOp, primitive: Primitive, mut left: Vec<u8>, mut right: Vec<u8>) -> Vec<u8> {
    // SAFETY: both vectors outlive the buffers and are not borrowed meanwhile.
    let [a, b] =
        [&mut left, &mut right].map(|bytes| unsafe { UserBuf::from_raw(bytes.as_mut_ptr(), bytes.len()) });
    Kernel::select(op, &primitive.into()).unwrap().apply(&a, &b, &b);
    right
}

#[test]
fn reductions_cover_whole_blocks_and_the_tail_in_place() {
    let doubles =
        |scale: f64| (0..37).flat_map(|i| (f64::from(i) * scale).to_ne_bytes()).collect::<Vec<u8>>();
    assert_eq!(reduced(BuiltinOp::Sum, Primitive::Double, doubles(1.0), doubles(2.0)), doubles(3.0));
    assert_eq!(reduced(BuiltinOp::Max, Primitive::Double, doubles(5.0), doubles(2.0)), doubles(5.0));
    assert_eq!(reduced(BuiltinOp::Lxor, Primitive::Uint8, vec![2, 0, 4], vec![1, 0, 0]), [0, 0, 1]);
}

#[test]
fn a_tie_in_maxloc_goes_to_the_lower_index() {
    let pair = |value: f64, index: i32| [&value.to_ne_bytes()[..], &index.to_ne_bytes()].concat();
    let (left, right) = ([pair(1.0, 3), pair(1.0, 0)].concat(), [pair(1.0, 5), pair(2.0, 9)].concat());
    assert_eq!(
        reduced(BuiltinOp::MaxLoc, Primitive::DoubleInt, left, right),
        [pair(1.0, 3), pair(2.0, 9)].concat()
    );
}

#[test]
fn an_undefined_reduction_names_the_operation_and_the_type() {
    let error = Kernel::select(BuiltinOp::Band, &Primitive::Double.into()).unwrap_err();
    assert_eq!(error.to_string(), "MPI_BAND is not defined for MPI_DOUBLE");
}
