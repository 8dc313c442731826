//! Datatypes: the constructor that the user called, and the bounds and layout compiled from it.

use std::sync::Arc;

use hawser_proto::{Error, Result, error};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::array::{Darray, Subarray};
use crate::bounds::Bounds;
use crate::layout::Layout;
use crate::primitive::Primitive;

/// How deeply constructors may nest. Copying and freeing recurse this far.
pub const MAX_NESTING: usize = 2000;

/// The arguments of one `MPI_Type_` constructor, kept for `MPI_Type_get_contents`.
///
/// Strides and displacements count bytes in the `H` forms and `Struct`, and extents of `inner` otherwise.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Constructor {
    Named(Primitive),
    /// What `MPI_Type_create_f90_` found for these arguments. An integer has no precision.
    Selected {
        primitive: Primitive,
        is_complex: bool,
        precision: Option<i32>,
        range: i32,
    },
    Dup {
        inner: Datatype,
    },
    Contiguous {
        count: usize,
        inner: Datatype,
    },
    Vector {
        count: usize,
        length: usize,
        stride: isize,
        inner: Datatype,
    },
    Hvector {
        count: usize,
        length: usize,
        stride: isize,
        inner: Datatype,
    },
    Indexed {
        lengths: Vec<usize>,
        displacements: Vec<isize>,
        inner: Datatype,
    },
    Hindexed {
        lengths: Vec<usize>,
        displacements: Vec<isize>,
        inner: Datatype,
    },
    IndexedBlock {
        length: usize,
        displacements: Vec<isize>,
        inner: Datatype,
    },
    HindexedBlock {
        length: usize,
        displacements: Vec<isize>,
        inner: Datatype,
    },
    Struct {
        lengths: Vec<usize>,
        displacements: Vec<isize>,
        types: Vec<Datatype>,
    },
    Subarray {
        array: Subarray,
        inner: Datatype,
    },
    Darray {
        array: Darray,
        inner: Datatype,
    },
    Resized {
        lower_bound: isize,
        extent: isize,
        inner: Datatype,
    },
}

impl Constructor {
    /// The types that this one was built from.
    pub fn inner_types(&self) -> &[Datatype] {
        match self {
            Self::Named(_) | Self::Selected { .. } => &[],
            Self::Struct { types, .. } => types,
            Self::Dup { inner }
            | Self::Contiguous { inner, .. }
            | Self::Vector { inner, .. }
            | Self::Hvector { inner, .. }
            | Self::Indexed { inner, .. }
            | Self::Hindexed { inner, .. }
            | Self::IndexedBlock { inner, .. }
            | Self::HindexedBlock { inner, .. }
            | Self::Subarray { inner, .. }
            | Self::Darray { inner, .. }
            | Self::Resized { inner, .. } => std::slice::from_ref(inner),
        }
    }

    pub(crate) fn inner_types_mut(&mut self) -> &mut [Datatype] {
        match self {
            Self::Named(_) | Self::Selected { .. } => &mut [],
            Self::Struct { types, .. } => types,
            Self::Dup { inner }
            | Self::Contiguous { inner, .. }
            | Self::Vector { inner, .. }
            | Self::Hvector { inner, .. }
            | Self::Indexed { inner, .. }
            | Self::Hindexed { inner, .. }
            | Self::IndexedBlock { inner, .. }
            | Self::HindexedBlock { inner, .. }
            | Self::Subarray { inner, .. }
            | Self::Darray { inner, .. }
            | Self::Resized { inner, .. } => std::slice::from_mut(inner),
        }
    }

    /// `None` if a size or an offset overflows.
    fn compile(&self) -> Option<TypeMap> {
        let bytes = |extents: isize, inner: &Datatype| extents.checked_mul(inner.extent());
        let block = |inner: &Datatype, offset, length| inner.map().placed(offset, length, inner.extent());
        match self {
            Self::Named(primitive) | Self::Selected { primitive, .. } => {
                let runs =
                    primitive.fields().into_iter().map(|(offset, size)| Layout::run(offset as isize, size));
                Some(TypeMap { bounds: Bounds::of(*primitive), layout: Layout::joined(runs.collect()) })
            }
            Self::Dup { inner } => Some(inner.map()),
            Self::Contiguous { count, inner } => block(inner, 0, *count),
            Self::Vector { count, length, stride, inner } => {
                block(inner, 0, *length)?.placed(0, *count, bytes(*stride, inner)?)
            }
            Self::Hvector { count, length, stride, inner } => {
                block(inner, 0, *length)?.placed(0, *count, *stride)
            }
            Self::Indexed { lengths, displacements, inner } => TypeMap::joined(
                displacements.iter().zip(lengths).map(|(&at, &n)| block(inner, bytes(at, inner)?, n)),
            ),
            Self::Hindexed { lengths, displacements, inner } => {
                TypeMap::joined(displacements.iter().zip(lengths).map(|(&at, &n)| block(inner, at, n)))
            }
            Self::IndexedBlock { length, displacements, inner } => {
                TypeMap::joined(displacements.iter().map(|&at| block(inner, bytes(at, inner)?, *length)))
            }
            Self::HindexedBlock { length, displacements, inner } => {
                TypeMap::joined(displacements.iter().map(|&at| block(inner, at, *length)))
            }
            Self::Struct { lengths, displacements, types } => {
                let members = displacements.iter().zip(lengths).zip(types);
                TypeMap::joined(members.map(|((&at, &n), inner)| block(inner, at, n)))
            }
            Self::Subarray { array, inner } => array.compile(inner),
            Self::Darray { array, inner } => array.compile(inner),
            Self::Resized { lower_bound, extent, inner } => inner.map().resized(*lower_bound, *extent),
        }
    }
}

/// Bounds and layout, built in step. Each operation gives `None` on overflow.
#[derive(Clone, Debug)]
pub(crate) struct TypeMap {
    bounds: Bounds,
    layout: Layout,
}

impl TypeMap {
    pub(crate) fn placed(self, offset: isize, count: usize, stride: isize) -> Option<Self> {
        let bounds = self.bounds.placed(offset, count, stride)?;
        Some(Self { bounds, layout: self.layout.shifted(offset).repeated(count, stride) })
    }

    pub(crate) fn joined(pieces: impl IntoIterator<Item = Option<Self>>) -> Option<Self> {
        let mut bounds = Bounds::EMPTY;
        let mut layouts = Vec::new();
        for piece in pieces {
            let piece = piece?;
            bounds = bounds.joined(piece.bounds)?;
            layouts.push(piece.layout);
        }
        Some(Self { bounds, layout: Layout::joined(layouts) })
    }

    pub(crate) fn resized(self, lower_bound: isize, extent: isize) -> Option<Self> {
        Some(Self { bounds: self.bounds.resized(lower_bound, extent)?, ..self })
    }
}

/// How a type's extent follows from its members'.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ExtentRule {
    /// It is padded to its alignment, unless it holds a resized type, whose bounds then win.
    Standard,
    /// It is not padded, and if it is resized, its bounds count for no more than any other member's.
    Unpadded,
}

/// An immutable datatype. Clones share it, so pending work keeps a freed type alive.
#[derive(Clone, Debug)]
pub struct Datatype(Arc<Compiled>);

#[derive(Debug)]
struct Compiled {
    map: TypeMap,
    extent: isize,
    dense_at: Option<isize>,
    sole_primitive: Option<Primitive>,
    nesting: usize,
    large_counts: bool,
    rule: ExtentRule,
    constructor: Constructor,
}

impl From<Primitive> for Datatype {
    fn from(primitive: Primitive) -> Self {
        Self::new(Constructor::Named(primitive)).expect("predefined types are small")
    }
}

/// A datatype travels as its constructors, and is compiled again on arrival.
impl Serialize for Datatype {
    fn serialize<S: Serializer>(&self, serializer: S) -> std::result::Result<S::Ok, S::Error> {
        (self.constructor(), self.extent_rule()).serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Datatype {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> std::result::Result<Self, D::Error> {
        let (constructor, rule) = Deserialize::deserialize(deserializer)?;
        Self::with_choices(constructor, false, rule).map_err(serde::de::Error::custom)
    }
}

impl Datatype {
    pub fn new(constructor: Constructor) -> Result<Self> {
        Self::with_choices(constructor, false, ExtentRule::Standard)
    }

    /// `large_counts` records a call to a `_c` constructor, whose contents are reported differently.
    pub fn with_choices(constructor: Constructor, large_counts: bool, rule: ExtentRule) -> Result<Self> {
        let inner_types = constructor.inner_types();
        let nesting = inner_types.iter().map(|inner| inner.0.nesting + 1).max().unwrap_or(0);
        if nesting > MAX_NESTING {
            return Err(error!(Type, "datatypes nest more than {MAX_NESTING} deep"));
        }
        let mut with_data = inner_types.iter().filter(|inner| inner.size() > 0).map(Self::sole_primitive);
        let sole_primitive = match &constructor {
            Constructor::Named(primitive) | Constructor::Selected { primitive, .. } => Some(*primitive),
            _ => with_data.next().flatten().filter(|&first| with_data.all(|other| other == Some(first))),
        };
        match &constructor {
            Constructor::Subarray { array, .. } => array.check()?,
            Constructor::Darray { array, .. } => array.check()?,
            _ => {}
        }
        let TypeMap { bounds, layout } = constructor.compile().ok_or_else(too_large)?;
        let bounds = match (rule, &constructor) {
            (ExtentRule::Standard, _) => bounds.finished(true),
            (_, Constructor::Resized { .. } | Constructor::Subarray { .. } | Constructor::Darray { .. }) => {
                bounds.without_markers().finished(false)
            }
            _ => bounds.finished(false),
        };
        let bounds = bounds.ok_or_else(too_large)?;
        let extent = bounds.upper() - bounds.lower();
        let dense_at = layout.single_run().filter(|_| bounds.size == 0 || extent == bounds.size as isize);
        let map = TypeMap { bounds, layout };
        Ok(Self(Arc::new(Compiled {
            map,
            extent,
            dense_at,
            sole_primitive,
            nesting,
            large_counts,
            rule,
            constructor,
        })))
    }

    pub fn constructor(&self) -> &Constructor {
        &self.0.constructor
    }

    /// Whether both are clones of one datatype.
    pub fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    /// Shows `visit` the offset and length of each piece of packed bytes `skip..skip + len`, in order,
    /// over as many instances as that takes. Two pieces may touch.
    pub fn for_each_run(&self, skip: usize, len: usize, visit: &mut impl FnMut(isize, usize)) {
        match self.dense_at() {
            _ if len == 0 => {}
            Some(start) => visit(start.wrapping_add_unsigned(skip), len),
            None => self.layout().visit_repeated(0, self.extent(), skip, len, visit),
        }
    }

    pub(crate) fn extent_rule(&self) -> ExtentRule {
        self.0.rule
    }

    pub fn has_large_counts(&self) -> bool {
        self.0.large_counts
    }

    /// Packed bytes of one instance.
    #[inline]
    pub fn size(&self) -> usize {
        self.0.map.bounds.size
    }

    pub fn lower_bound(&self) -> isize {
        self.0.map.bounds.lower()
    }

    #[inline]
    pub fn extent(&self) -> isize {
        self.0.extent
    }

    pub fn true_lower_bound(&self) -> isize {
        self.0.map.bounds.data().0
    }

    pub fn true_extent(&self) -> isize {
        let (low, high) = self.0.map.bounds.data();
        high - low
    }

    /// Where the data starts, if any number of instances lie in one piece.
    #[inline]
    pub fn dense_at(&self) -> Option<isize> {
        self.0.dense_at
    }

    /// The one predefined type that all the data has, if there is one.
    #[inline]
    pub fn sole_primitive(&self) -> Option<Primitive> {
        self.0.sole_primitive
    }

    /// Basic elements in `bytes` of packed instances, or `None` if that ends inside an element.
    pub fn elements_in(&self, bytes: usize) -> Option<usize> {
        self.convert(bytes, &|size, elements| (size, elements))
    }

    /// Packed bytes of the first `elements` basic elements, or `None` if there cannot be that many.
    pub fn bytes_of(&self, elements: usize) -> Option<usize> {
        self.convert(elements, &|size, elements| (elements, size))
    }

    /// Turns a prefix measured in one unit into the other; `units` orders (bytes, elements) as (from, to).
    fn convert(&self, amount: usize, units: &dyn Fn(usize, usize) -> (usize, usize)) -> Option<usize> {
        let measure = |datatype: &Self| units(datatype.size(), datatype.0.map.bounds.elements);
        let (from, to) = measure(self);
        if from == 0 {
            return (amount == 0).then_some(0);
        }
        let (mut done, mut rest) = ((amount / from).checked_mul(to)?, amount % from);
        if rest == 0 {
            return Some(done);
        }
        match self.constructor() {
            Constructor::Named(primitive) | Constructor::Selected { primitive, .. } => {
                let (from, to) = units(primitive.fields()[0].1, 1);
                (rest == from).then_some(done + to)
            }
            Constructor::Struct { lengths, types, .. } => {
                for (length, member) in lengths.iter().zip(types) {
                    let (from, to) = measure(member);
                    if rest < length * from {
                        return Some(done + member.convert(rest, units)?);
                    }
                    (done, rest) = (done + length * to, rest - length * from);
                }
                unreachable!("the members add up to the whole")
            }
            other => Some(done + other.inner_types()[0].convert(rest, units)?),
        }
    }

    #[inline]
    pub(crate) fn layout(&self) -> &Layout {
        &self.0.map.layout
    }

    pub(crate) fn map(&self) -> TypeMap {
        self.0.map.clone()
    }
}

fn too_large() -> Error {
    error!(Arg, "the datatype's size or extent does not fit in 63 bits")
}
