//! Regular lists of numbers, in constant memory: a strided range, a strided range of those, and so on.

/// Enough for any slice or block of a grid of four dimensions.
const MAX_AXES: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Axis {
    length: i64,
    stride: i64,
}

impl Axis {
    const UNUSED: Self = Self { length: 1, stride: 0 };

    /// From its first point to its last.
    fn reach(self) -> i64 {
        (self.length - 1) * self.stride
    }
}

/// A point's place on each axis.
type Coordinates = [i64; MAX_AXES];

/// The points `first + Σ coordinate * stride`, in the order in which the first axis runs fastest.
///
/// Each axis steps further than all those with shorter strides reach together. So the points are distinct, and
/// division finds their coordinates.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Lattice {
    first: i64,
    /// The unused ones come last.
    axes: [Axis; MAX_AXES],
}

impl Lattice {
    pub fn point(first: i64) -> Self {
        Self { first, axes: [Axis::UNUSED; MAX_AXES] }
    }

    /// Neither `length` nor `stride` is zero.
    pub fn range(first: i64, length: usize, stride: i64) -> Self {
        Self::point(first).repeated(length, stride).expect("the points of a range are distinct")
    }

    /// `count` copies, each `stride` beyond the last. `None` if they are no lattice.
    pub fn repeated(mut self, count: usize, stride: i64) -> Option<Self> {
        if count == 1 {
            return Some(self);
        }
        let used = self.axes().count();
        match self.axes[..used].last_mut() {
            Some(last) if last.length * last.stride == stride => last.length *= count as i64,
            _ => *self.axes.get_mut(used)? = Axis { length: count as i64, stride },
        }
        let mut reach = 0;
        for axis in self.by_stride().map(|index| self.axes[index]) {
            if axis.stride.abs() <= reach {
                return None;
            }
            reach += axis.reach().abs();
        }
        Some(self)
    }

    /// The lattice that `points` starts with, grown one axis at a time. There is at least one point.
    pub fn leading<T: Copy>(points: &[T], number: impl Fn(T) -> i64) -> Self {
        let mut lattice = Self::point(number(points[0]));
        while let Some(&next) = points.get(lattice.len()) {
            let (length, stride) = (lattice.len(), number(next) - lattice.first);
            let steps = points.iter().zip(&points[length..]);
            let regular = steps.take_while(|&(&from, &to)| number(to) - number(from) == stride).count();
            match lattice.repeated(1 + regular / length, stride) {
                Some(larger) if larger != lattice => lattice = larger,
                _ => break,
            }
        }
        lattice
    }

    /// This followed by `next`, if both are parts of one range.
    pub fn joined(&self, next: &Self) -> Option<Self> {
        let (length, stride) = (self.len() + next.len(), next.first - self.at(self.len() - 1));
        let fits = |part: &Self| part.axes().count() <= 1 && part.axes().all(|axis| axis.stride == stride);
        Self::point(self.first).repeated(length, stride).filter(|_| fits(self) && fits(next))
    }

    fn axes(&self) -> impl Iterator<Item = &Axis> {
        self.axes.iter().take_while(|axis| axis.length > 1)
    }

    /// The indices of the axes in use, shortest stride first.
    fn by_stride(&self) -> impl DoubleEndedIterator<Item = usize> {
        let mut order: [usize; MAX_AXES] = std::array::from_fn(|index| index);
        order.sort_unstable_by_key(|&index| self.axes[index].stride.abs());
        order.into_iter().filter(|&index| self.axes[index].length > 1)
    }

    pub fn len(&self) -> usize {
        self.axes.iter().map(|axis| axis.length as usize).product()
    }

    /// The first point, length and stride of the range that it starts with.
    pub fn first_range(&self) -> (i64, usize, i64) {
        (self.first, self.axes[0].length as usize, self.axes[0].stride)
    }

    /// The least point and the greatest.
    pub fn bounds(&self) -> (i64, i64) {
        let towards = |end: fn(i64, i64) -> i64| self.axes().map(|axis| end(axis.reach(), 0)).sum::<i64>();
        (self.first + towards(i64::min), self.first + towards(i64::max))
    }

    #[inline]
    pub fn at(&self, index: usize) -> i64 {
        let (mut point, mut rest) = (self.first, index as u32);
        for axis in &self.axes {
            let length = axis.length as u32;
            if rest < length {
                return point + i64::from(rest) * axis.stride;
            }
            point += i64::from(rest % length) * axis.stride;
            rest /= length;
        }
        unreachable!("a lattice of {} has no point {index}", self.len())
    }

    fn coordinates(&self, point: i64) -> Option<Coordinates> {
        let (mut found, mut rest) = ([0; MAX_AXES], point - self.bounds().0);
        for index in self.by_stride().rev() {
            let Axis { length, stride } = self.axes[index];
            let steps = Some(rest.div_euclid(stride.abs())).filter(|steps| (0..length).contains(steps))?;
            found[index] = if stride > 0 { steps } else { length - 1 - steps };
            rest -= steps * stride.abs();
        }
        (rest == 0).then_some(found)
    }

    pub fn index_of(&self, point: i64) -> Option<usize> {
        let places = self.coordinates(point)?.into_iter().zip(self.axes);
        Some(places.rev().fold(0, |index, (place, axis)| index * axis.length + place) as usize)
    }

    /// Whether each of its axes is a straight line through the points of `outer`. If so, `outer` has all its points.
    pub fn runs_through(&self, outer: &Self) -> bool {
        let Some(origin) = outer.coordinates(self.first) else { return false };
        let (mut least, mut most) = (origin, origin);
        for axis in self.axes() {
            let Some(next) = outer.coordinates(self.first + axis.stride) else { return false };
            for index in 0..MAX_AXES {
                let reach = (axis.length - 1) * (next[index] - origin[index]);
                least[index] += reach.min(0);
                most[index] += reach.max(0);
            }
        }
        (0..MAX_AXES).all(|index| least[index] >= 0 && most[index] < outer.axes[index].length)
    }

    /// Its points at `indices`, if it is plain that they are a lattice.
    pub fn select(&self, indices: &Self) -> Option<Self> {
        let mut own_indices = Self { first: 0, ..*self };
        let mut stride = 1;
        for axis in own_indices.axes.iter_mut().filter(|axis| axis.length > 1) {
            axis.stride = stride;
            stride *= axis.length;
        }
        let first = indices.runs_through(&own_indices).then(|| self.at(indices.first as usize))?;
        indices.axes().try_fold(Self::point(first), |chosen, axis| {
            chosen.repeated(axis.length as usize, self.at((indices.first + axis.stride) as usize) - first)
        })
    }

    /// The same points in rising order.
    pub fn sorted(&self) -> Self {
        self.by_stride().map(|index| self.axes[index]).fold(Self::point(self.bounds().0), |sorted, axis| {
            sorted.repeated(axis.length as usize, axis.stride.abs()).expect("the strides are the same")
        })
    }
}
