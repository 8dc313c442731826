//! Decoding a datatype into the arguments that built it (MPI 5.0, section 5.1.13).

use std::ffi::c_int;

use hawser_core::TypeId;
use hawser_core::runtime::lock;
use hawser_data::{Constructor, Datatype};
use hawser_proto::{Result, error};

use crate::abi::Abi;
use crate::body::constructor::{distributions, orders};
use crate::body::datatype::find;
use crate::handle::Handle;

/// A constructor's arguments, sorted into the arrays that C receives.
#[derive(Default)]
struct Contents {
    /// The large-count constructors report every count and displacement among the large counts.
    large: bool,
    combiner: c_int,
    integers: Vec<c_int>,
    addresses: Vec<isize>,
    large_counts: Vec<i64>,
}

impl Contents {
    fn of<A: Abi>(datatype: &Datatype) -> Self {
        let mut contents = Self { large: datatype.has_large_counts(), ..Self::default() };
        let it = &mut contents;
        let combiner = match datatype.constructor() {
            Constructor::Named(_) => A::COMBINER_NAMED,
            Constructor::Selected { is_complex, precision, range, .. } => {
                it.integers.extend(precision.iter().chain([range]));
                match (precision, is_complex) {
                    (None, _) => A::COMBINER_F90_INTEGER,
                    (_, false) => A::COMBINER_F90_REAL,
                    (_, true) => A::COMBINER_F90_COMPLEX,
                }
            }
            Constructor::Dup { .. } => A::COMBINER_DUP,
            Constructor::Contiguous { count, .. } => {
                it.counts(&[*count]);
                A::COMBINER_CONTIGUOUS
            }
            Constructor::Vector { count, length, stride, .. } => {
                it.counts(&[*count, *length]).strides(&[*stride]);
                A::COMBINER_VECTOR
            }
            Constructor::Hvector { count, length, stride, .. } => {
                it.counts(&[*count, *length]).bytes(&[*stride]);
                A::COMBINER_HVECTOR
            }
            Constructor::Indexed { lengths, displacements, .. } => {
                it.counts(&[lengths.len()]).counts(lengths).strides(displacements);
                A::COMBINER_INDEXED
            }
            Constructor::Hindexed { lengths, displacements, .. } => {
                it.counts(&[lengths.len()]).counts(lengths).bytes(displacements);
                A::COMBINER_HINDEXED
            }
            Constructor::IndexedBlock { length, displacements, .. } => {
                it.counts(&[displacements.len(), *length]).strides(displacements);
                A::COMBINER_INDEXED_BLOCK
            }
            Constructor::HindexedBlock { length, displacements, .. } => {
                it.counts(&[displacements.len(), *length]).bytes(displacements);
                A::COMBINER_HINDEXED_BLOCK
            }
            Constructor::Struct { lengths, displacements, .. } => {
                it.counts(&[lengths.len()]).counts(lengths).bytes(displacements);
                A::COMBINER_STRUCT
            }
            Constructor::Subarray { array, .. } => {
                it.ints(&[array.sizes.len()])
                    .counts(&array.sizes)
                    .counts(&array.subsizes)
                    .counts(&array.starts);
                it.constant(array.order, &orders::<A>());
                A::COMBINER_SUBARRAY
            }
            Constructor::Darray { array, .. } => {
                it.ints(&[array.size, array.rank, array.sizes.len()]).counts(&array.sizes);
                for &distribution in &array.distributions {
                    it.constant(distribution, &distributions::<A>());
                }
                let block = |size: &Option<usize>| size.map_or(A::DISTRIBUTE_DFLT_DARG, |size| size as c_int);
                it.integers.extend(array.block_sizes.iter().map(block));
                it.ints(&array.processes).constant(array.order, &orders::<A>());
                A::COMBINER_DARRAY
            }
            Constructor::Resized { lower_bound, extent, .. } => {
                it.bytes(&[*lower_bound, *extent]);
                A::COMBINER_RESIZED
            }
        };
        Self { combiner, ..contents }
    }

    // Each value came in as the C type that it goes back to, so the casts lose nothing.

    fn ints(&mut self, values: &[usize]) -> &mut Self {
        self.integers.extend(values.iter().map(|&value| value as c_int));
        self
    }

    fn constant<T: PartialEq>(&mut self, meaning: T, codes: &[(c_int, T)]) {
        self.integers.extend(codes.iter().filter(|(_, known)| *known == meaning).map(|(code, _)| code));
    }

    fn counts(&mut self, values: &[usize]) -> &mut Self {
        self.strides(&values.iter().map(|&value| value as isize).collect::<Vec<_>>())
    }

    fn strides(&mut self, values: &[isize]) -> &mut Self {
        if self.large {
            return self.bytes(values);
        }
        self.integers.extend(values.iter().map(|&value| value as c_int));
        self
    }

    fn bytes(&mut self, values: &[isize]) -> &mut Self {
        if self.large {
            self.large_counts.extend(values.iter().map(|&value| value as i64));
        } else {
            self.addresses.extend(values);
        }
        self
    }
}

fn require_small(id: TypeId) -> Result<()> {
    if find(id)?.has_large_counts() {
        return Err(error!(Type, "the datatype has large counts, so it needs the _c form of this procedure"));
    }
    Ok(())
}

pub fn type_get_envelope_c<A: Abi>(id: TypeId) -> Result<(usize, usize, usize, usize, c_int)> {
    let datatype = find(id)?;
    let Contents { combiner, integers, addresses, large_counts, .. } = Contents::of::<A>(&datatype);
    Ok((
        integers.len(),
        addresses.len(),
        large_counts.len(),
        datatype.constructor().inner_types().len(),
        combiner,
    ))
}

pub fn type_get_envelope<A: Abi>(id: TypeId) -> Result<(usize, usize, usize, c_int)> {
    require_small(id)?;
    type_get_envelope_c::<A>(id)
        .map(|(integers, addresses, _, types, combiner)| (integers, addresses, types, combiner))
}

/// The first `needed` elements of the array that the argument `name` measures.
fn room<'a, T>(array: &'a mut [T], needed: usize, name: &str) -> Result<&'a mut [T]> {
    let given = array.len();
    array.get_mut(..needed).ok_or_else(|| error!(Arg, "{name} is {given}, but the datatype needs {needed}"))
}

pub fn type_get_contents_c<A: Abi>(
    id: TypeId,
    _: usize,
    _: usize,
    _: usize,
    _: usize,
    integers: &mut [c_int],
    addresses: &mut [isize],
    large_counts: &mut [i64],
    types: &mut [Handle<A, TypeId>],
) -> Result<()> {
    let datatype = find(id)?;
    if let Constructor::Named(primitive) = datatype.constructor() {
        return Err(error!(Type, "{} is predefined, so it has no contents", primitive.name()));
    }
    let contents = Contents::of::<A>(&datatype);
    room(integers, contents.integers.len(), "max_integers")?.copy_from_slice(&contents.integers);
    room(addresses, contents.addresses.len(), "max_addresses")?.copy_from_slice(&contents.addresses);
    room(large_counts, contents.large_counts.len(), "max_large_counts")?
        .copy_from_slice(&contents.large_counts);
    let inner_types = datatype.constructor().inner_types();
    for (handle, inner) in room(types, inner_types.len(), "max_datatypes")?.iter_mut().zip(inner_types) {
        let mut mpi = lock()?;
        let id = mpi.types.add(inner.clone());
        // The standard leaves this open, and programs do use these types without committing them.
        mpi.types.commit(id)?;
        *handle = Handle::new(id);
    }
    Ok(())
}

pub fn type_get_contents<A: Abi>(
    id: TypeId,
    max_integers: usize,
    max_addresses: usize,
    max_types: usize,
    integers: &mut [c_int],
    addresses: &mut [isize],
    types: &mut [Handle<A, TypeId>],
) -> Result<()> {
    require_small(id)?;
    type_get_contents_c(id, max_integers, max_addresses, 0, max_types, integers, addresses, &mut [], types)
}
