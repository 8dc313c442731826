//! The size and bounds of a type map (standard, sections 5.1.6 to 5.1.8), with every overflow caught.

use crate::primitive::Primitive;

type AddressRange = Option<(isize, isize)>;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Bounds {
    pub size: usize,
    pub elements: usize,
    alignment: usize,
    /// The lowest and highest address of the data itself.
    data: AddressRange,
    /// The same with the padding of inner types.
    padded: AddressRange,
    /// Set by `MPI_Type_create_resized` or a marker. They override the data's bounds in every type built from this
    /// one.
    lower_marker: Option<isize>,
    upper_marker: Option<isize>,
}

fn either<T>(a: Option<T>, b: Option<T>, both: fn(T, T) -> T) -> Option<T> {
    match (a, b) {
        (Some(a), Some(b)) => Some(both(a, b)),
        (a, b) => a.or(b),
    }
}

impl Bounds {
    pub const EMPTY: Self = Self {
        size: 0,
        elements: 0,
        alignment: 1,
        data: None,
        padded: None,
        lower_marker: None,
        upper_marker: None,
    };

    pub fn of(primitive: Primitive) -> Self {
        let fields = primitive.fields();
        let data = fields.last().map(|&(offset, size)| (0, (offset + size) as isize));
        Self {
            size: primitive.size(),
            elements: fields.len(),
            alignment: primitive.alignment(),
            data,
            padded: data,
            lower_marker: (primitive == Primitive::Lb).then_some(0),
            upper_marker: (primitive == Primitive::Ub).then_some(0),
        }
    }

    /// `count` copies, the first at `offset` and each `stride` bytes after the one before.
    pub fn placed(self, offset: isize, count: usize, stride: isize) -> Option<Self> {
        if count == 0 {
            return Some(Self::EMPTY);
        }
        let last = offset.checked_add(stride.checked_mul(isize::try_from(count - 1).ok()?)?)?;
        let (low, high) = (offset.min(last), offset.max(last));
        let span = |span: AddressRange| match span {
            Some((from, to)) => Some(Some((from.checked_add(low)?, to.checked_add(high)?))),
            None => Some(None),
        };
        let marker = |marker: Option<isize>, by| marker.map_or(Some(None), |at| at.checked_add(by).map(Some));
        Some(Self {
            size: self.size.checked_mul(count)?,
            elements: self.elements.checked_mul(count)?,
            alignment: self.alignment,
            data: span(self.data)?,
            padded: span(self.padded)?,
            lower_marker: marker(self.lower_marker, low)?,
            upper_marker: marker(self.upper_marker, high)?,
        })
    }

    pub fn joined(self, other: Self) -> Option<Self> {
        let hull = |a: (isize, isize), b: (isize, isize)| (a.0.min(b.0), a.1.max(b.1));
        Some(Self {
            size: self.size.checked_add(other.size)?,
            elements: self.elements.checked_add(other.elements)?,
            alignment: self.alignment.max(other.alignment),
            data: either(self.data, other.data, hull),
            padded: either(self.padded, other.padded, hull),
            lower_marker: either(self.lower_marker, other.lower_marker, isize::min),
            upper_marker: either(self.upper_marker, other.upper_marker, isize::max),
        })
    }

    pub fn resized(self, lower: isize, extent: isize) -> Option<Self> {
        Some(Self { lower_marker: Some(lower), upper_marker: Some(lower.checked_add(extent)?), ..self })
    }

    /// The same bounds, which in a type built from this one count for no more than those of its other members.
    pub fn without_markers(self) -> Self {
        Self { padded: Some((self.lower(), self.upper())), lower_marker: None, upper_marker: None, ..self }
    }

    /// Checks that the results fit, and may pad the extent to the alignment, as a C compiler would.
    pub fn finished(mut self, pads: bool) -> Option<Self> {
        isize::try_from(self.size).ok()?;
        self.data.map_or(Some(0), |(low, high)| high.checked_sub(low))?;
        let extent = self.upper().checked_sub(self.lower())?;
        if let (true, None, Some((_, high))) = (pads, self.upper_marker, &mut self.padded) {
            let padding = extent.wrapping_neg().rem_euclid(self.alignment as isize);
            extent.checked_add(padding)?;
            *high = high.checked_add(padding)?;
        }
        Some(self)
    }

    pub fn lower(&self) -> isize {
        self.lower_marker.or(self.padded.map(|(low, _)| low)).or(self.upper_marker).unwrap_or(0)
    }

    pub fn upper(&self) -> isize {
        self.upper_marker.or(self.padded.map(|(_, high)| high)).or(self.lower_marker).unwrap_or(0)
    }

    pub fn data(&self) -> (isize, isize) {
        self.data.unwrap_or((0, 0))
    }
}
