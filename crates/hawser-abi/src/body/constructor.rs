//! The datatype constructors.

use std::ffi::c_int;

use hawser_core::TypeId;
use hawser_core::runtime::lock;
use hawser_data::{Constructor, Darray, Datatype, Distribution, ExtentRule, Order, Subarray};
use hawser_proto::{ErrorClass, Result};

use crate::abi::Abi;
use crate::arg::{self, Form};
use crate::body::attribute;
use crate::body::datatype::find;
use crate::failure::Outcome;

fn create<A: Abi>(constructor: Constructor, form: Form) -> Result<TypeId> {
    // MPICH 4 and 5 pad only a struct whose members differ in type.
    let is_mixed = constructor.inner_types().windows(2).any(|pair| !pair[0].is(&pair[1]));
    let rule = if A::FOLLOWS_MPICH && !is_mixed { ExtentRule::Unpadded } else { ExtentRule::Standard };
    let datatype = Datatype::with_choices(constructor, form == Form::Large, rule)?;
    Ok(lock()?.types.add(datatype))
}

pub fn type_contiguous<A: Abi>(count: usize, old: TypeId, form: Form) -> Result<TypeId> {
    create::<A>(Constructor::Contiguous { count, inner: find(old)? }, form)
}

pub fn type_vector<A: Abi>(
    count: usize,
    length: usize,
    stride: isize,
    old: TypeId,
    form: Form,
) -> Result<TypeId> {
    create::<A>(Constructor::Vector { count, length, stride, inner: find(old)? }, form)
}

pub fn type_create_hvector<A: Abi>(
    count: usize,
    length: usize,
    stride: isize,
    old: TypeId,
    form: Form,
) -> Result<TypeId> {
    create::<A>(Constructor::Hvector { count, length, stride, inner: find(old)? }, form)
}

pub fn type_indexed<A: Abi>(
    _count: usize,
    lengths: Vec<usize>,
    displacements: Vec<isize>,
    old: TypeId,
    form: Form,
) -> Result<TypeId> {
    create::<A>(Constructor::Indexed { lengths, displacements, inner: find(old)? }, form)
}

pub fn type_create_hindexed<A: Abi>(
    _count: usize,
    lengths: Vec<usize>,
    displacements: Vec<isize>,
    old: TypeId,
    form: Form,
) -> Result<TypeId> {
    create::<A>(Constructor::Hindexed { lengths, displacements, inner: find(old)? }, form)
}

pub fn type_create_indexed_block<A: Abi>(
    _count: usize,
    length: usize,
    displacements: Vec<isize>,
    old: TypeId,
    form: Form,
) -> Result<TypeId> {
    create::<A>(Constructor::IndexedBlock { length, displacements, inner: find(old)? }, form)
}

pub fn type_create_hindexed_block<A: Abi>(
    _count: usize,
    length: usize,
    displacements: Vec<isize>,
    old: TypeId,
    form: Form,
) -> Result<TypeId> {
    create::<A>(Constructor::HindexedBlock { length, displacements, inner: find(old)? }, form)
}

pub fn type_create_struct<A: Abi>(
    _count: usize,
    lengths: Vec<usize>,
    displacements: Vec<isize>,
    types: Vec<TypeId>,
    form: Form,
) -> Result<TypeId> {
    let types = types.into_iter().map(find).collect::<Result<_>>()?;
    create::<A>(Constructor::Struct { lengths, displacements, types }, form)
}

pub fn type_create_resized<A: Abi>(
    old: TypeId,
    lower_bound: isize,
    extent: isize,
    form: Form,
) -> Result<TypeId> {
    create::<A>(Constructor::Resized { lower_bound, extent, inner: find(old)? }, form)
}

pub fn orders<A: Abi>() -> [(c_int, Order); 2] {
    [(A::ORDER_C, Order::C), (A::ORDER_FORTRAN, Order::Fortran)]
}

pub fn distributions<A: Abi>() -> [(c_int, Distribution); 3] {
    [
        (A::DISTRIBUTE_NONE, Distribution::None),
        (A::DISTRIBUTE_BLOCK, Distribution::Block),
        (A::DISTRIBUTE_CYCLIC, Distribution::Cyclic),
    ]
}

fn order<A: Abi>(code: c_int) -> Result<Order> {
    arg::choice(code, orders::<A>(), "order", "MPI_ORDER_C or MPI_ORDER_FORTRAN")
}

pub fn type_create_subarray<A: Abi>(
    _dimensions: usize,
    sizes: Vec<usize>,
    subsizes: Vec<usize>,
    starts: Vec<usize>,
    layout: c_int,
    old: TypeId,
    form: Form,
) -> Result<TypeId> {
    let array = Subarray { sizes, subsizes, starts, order: order::<A>(layout)? };
    create::<A>(Constructor::Subarray { array, inner: find(old)? }, form)
}

pub fn type_create_darray<A: Abi>(
    size: usize,
    rank: usize,
    _dimensions: usize,
    sizes: Vec<usize>,
    kinds: Vec<c_int>,
    arguments: Vec<c_int>,
    processes: Vec<usize>,
    layout: c_int,
    old: TypeId,
    form: Form,
) -> Result<TypeId> {
    let distribution =
        |&kind| arg::choice(kind, distributions::<A>(), "a distribution", "an MPI_DISTRIBUTE_ constant");
    let distributions: Vec<_> = kinds.iter().map(distribution).collect::<Result<_>>()?;
    let block_size = |(&argument, &distribution): (&c_int, &Distribution)| {
        if argument == A::DISTRIBUTE_DFLT_DARG || (distribution == Distribution::None && argument < 0) {
            return Ok(None);
        }
        arg::natural(argument.into(), "a distribution argument", ErrorClass::Arg).map(Some)
    };
    let block_sizes = arguments.iter().zip(&distributions).map(block_size).collect::<Result<_>>()?;
    let array =
        Darray { size, rank, sizes, distributions, block_sizes, processes, order: order::<A>(layout)? };
    create::<A>(Constructor::Darray { array, inner: find(old)? }, form)
}

pub fn type_dup<A: Abi>(old: TypeId) -> Outcome<TypeId> {
    let new = create::<A>(Constructor::Dup { inner: find(old)? }, Form::Small)?;
    if lock()?.types.committed(old).is_ok() {
        lock()?.types.commit(new)?;
    }
    if let Err(failure) = attribute::copy_all::<A, _>(old, new) {
        lock()?.types.free(new)?;
        return Err(failure);
    }
    Ok(new)
}
