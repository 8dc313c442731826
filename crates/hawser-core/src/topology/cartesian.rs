//! Cartesian topologies. Ranks are in row-major order.

use hawser_proto::{Result, error};

use crate::Group;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Axis {
    pub length: u32,
    pub periodic: bool,
}

impl Axis {
    /// `None` beyond the end of an axis that does not wrap.
    fn place(self, coordinate: i64) -> Option<u32> {
        let wrapped = coordinate.rem_euclid(self.length.into());
        (self.periodic || wrapped == coordinate).then_some(wrapped as u32)
    }
}

/// A grid whose size is that of a communicator. With no axes it is a single point.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Cartesian {
    axes: Vec<Axis>,
}

impl Cartesian {
    /// A grid that `available` ranks can fill.
    pub fn new(lengths: &[i32], periodic: &[bool], available: u32) -> Result<Self> {
        if lengths.iter().any(|&length| length < 1) {
            return Err(error!(Dims, "the dimensions {lengths:?} are not all positive"));
        }
        if lengths.iter().fold(1u64, |size, &length| size.saturating_mul(length as u64)) > available.into() {
            return Err(error!(Arg, "a grid of {lengths:?} has more points than the {available} ranks"));
        }
        let axes =
            lengths.iter().zip(periodic).map(|(&length, &periodic)| Axis { length: length as u32, periodic });
        Ok(Self { axes: axes.collect() })
    }

    pub fn axes(&self) -> &[Axis] {
        &self.axes
    }

    pub fn size(&self) -> u32 {
        self.axes.iter().map(|axis| axis.length).product()
    }

    pub fn coordinates(&self, rank: i32) -> Result<Vec<i32>> {
        let mut stride = self.size() as i32;
        if !(0..stride).contains(&rank) {
            return Err(error!(Rank, "rank {rank} is not in a grid of {stride} ranks"));
        }
        let coordinate = |axis: &Axis| {
            stride /= axis.length as i32;
            rank / stride % axis.length as i32
        };
        Ok(self.axes.iter().map(coordinate).collect())
    }

    pub fn rank(&self, coordinates: &[i32]) -> Result<i32> {
        self.axes.iter().zip(coordinates).enumerate().try_fold(0, |rank, (index, (axis, &coordinate))| {
            let place = axis.place(coordinate.into()).ok_or_else(|| {
                error!(Arg, "coordinate {coordinate} is outside dimension {index}, which has length {} and is not periodic", axis.length)
            })?;
            Ok(rank * axis.length as i32 + place as i32)
        })
    }

    /// The rank that lies `distance` along an axis, if there is one.
    pub fn neighbour(&self, rank: i32, direction: i32, distance: i64) -> Result<Option<i32>> {
        let Some(axis) = usize::try_from(direction).ok().and_then(|index| self.axes.get(index)) else {
            return Err(error!(
                Dims,
                "direction is {direction}, but the grid has {} dimensions",
                self.axes.len()
            ));
        };
        let mut coordinates = self.coordinates(rank)?;
        let coordinate = &mut coordinates[direction as usize];
        let Some(place) = axis.place(i64::from(*coordinate) + distance) else { return Ok(None) };
        *coordinate = place as i32;
        self.rank(&coordinates).map(Some)
    }

    /// The grid of the axes that are kept, and the members of the copy of it that has `rank`. `all` are this grid's.
    pub fn slice(&self, all: &Group, rank: i32, keep: &[bool]) -> Result<(Self, Group)> {
        let mut origin = self.coordinates(rank)?;
        let (mut axes, mut steps, mut stride) = (Vec::new(), Vec::new(), 1);
        for (index, &axis) in self.axes.iter().enumerate().rev() {
            if keep[index] {
                axes.insert(0, axis);
                steps.push((axis.length as usize, stride));
                origin[index] = 0;
            }
            stride *= axis.length as usize;
        }
        Ok((Self { axes }, all.slice(self.rank(&origin)? as usize, &steps)))
    }
}

/// How `MPI_Dims_create` chooses. The peers differ, and a program's digits depend on its decomposition.
#[derive(Clone, Copy)]
pub enum Balance {
    /// Open MPI's: each prime, largest first, goes to the shortest dimension.
    Greedy,
    /// MPICH's: the least difference between longest and shortest, and then the longest short ones.
    Evenest,
}

/// Replaces each zero so that the product is `ranks`, in descending order.
pub fn fill_dimensions(ranks: i32, lengths: &mut [i32], balance: Balance) -> Result<()> {
    if ranks < 1 || lengths.iter().any(|&length| length < 0) {
        return Err(error!(Dims, "{ranks} ranks and dimensions {lengths:?} cannot make a grid"));
    }
    let fixed = lengths.iter().fold(1i64, |product, &length| product.saturating_mul(length.max(1).into()));
    let mut open = vec![1; lengths.iter().filter(|&&length| length == 0).count()];
    if i64::from(ranks) % fixed != 0 || (open.is_empty() && fixed != i64::from(ranks)) {
        return Err(error!(Dims, "{ranks} ranks do not fill dimensions {lengths:?}"));
    }
    let primes = prime_factors(ranks / fixed as i32);
    for &prime in primes.iter().rev() {
        *open.iter_mut().min().expect("ranks that are left over have a dimension") *= prime;
    }
    open.sort_unstable();
    // With a dimension for each prime, there is nothing to improve.
    if matches!(balance, Balance::Evenest) && (2..primes.len()).contains(&open.len()) {
        let mut divisors = vec![1];
        for &prime in &primes {
            divisors.extend(Vec::from_iter(divisors.iter().map(|divisor| divisor * prime)));
            divisors.sort_unstable();
            divisors.dedup();
        }
        even_out(ranks / fixed as i32, &divisors, &mut Vec::new(), &mut open);
    }
    for (length, chosen) in lengths.iter_mut().filter(|length| **length == 0).zip(open.into_iter().rev()) {
        *length = chosen;
    }
    Ok(())
}

/// Tries each way to go on from the ascending lengths in `chosen` with factors of `rest`, and keeps the best.
fn even_out(rest: i32, divisors: &[i32], chosen: &mut Vec<i32>, best: &mut [i32]) {
    let spread = |lengths: &[i32]| lengths[lengths.len() - 1] - lengths[0];
    let left = (best.len() - chosen.len()) as u32;
    if left == 1 {
        chosen.push(rest);
        if (spread(chosen), &*best) < (spread(best), &chosen[..]) {
            best.copy_from_slice(chosen);
        }
        chosen.pop();
        return;
    }
    let fitting = divisors.partition_point(|&length| i64::from(length).saturating_pow(left) <= rest.into());
    for (index, &length) in
        divisors[..fitting].iter().enumerate().rev().filter(|(_, length)| rest % *length == 0)
    {
        let longest = i64::from(*chosen.first().unwrap_or(&length)) + i64::from(spread(best));
        if longest.saturating_pow(left - 1) >= (rest / length).into() {
            chosen.push(length);
            even_out(rest / length, &divisors[index..], chosen, best);
            chosen.pop();
        }
    }
}

/// Ascending, with repeats.
fn prime_factors(mut rest: i32) -> Vec<i32> {
    let mut primes = Vec::new();
    for candidate in 2..=rest.isqrt() {
        while rest % candidate == 0 {
            primes.push(candidate);
            rest /= candidate;
        }
    }
    primes.extend((rest > 1).then_some(rest));
    primes
}

#[cfg(test)]
mod tests {
    use super::*;

    fn filled<const N: usize>(ranks: i32, mut lengths: [i32; N]) -> Option<[i32; N]> {
        fill_dimensions(ranks, &mut lengths, Balance::Greedy).ok().map(|()| lengths)
    }

    #[test]
    fn dimensions_are_those_that_open_mpi_gives() {
        assert_eq!(filled(72, [0, 0]), Some([12, 6]));
        assert_eq!(filled(360, [0; 3]), Some([10, 6, 6]));
        assert_eq!(filled(7, [0, 0]), Some([7, 1]));
        assert_eq!(filled(6, [0, 3, 0]), Some([2, 3, 1]));
        assert_eq!(filled(1 << 30, [0; 3]), Some([1024; 3]));
        assert_eq!(filled(i32::MAX, [0; 2]), Some([i32::MAX, 1]));
        assert_eq!(filled(2_095_133_040, [0; 40]).map(|lengths| lengths[0]), Some(19));
        assert_eq!(filled(1, []), Some([]));
    }

    #[test]
    fn the_evenest_dimensions_are_those_that_mpich_gives() {
        for expected in [&[9, 8][..], &[118, 76, 75], &[101, 14, 9, 8, 7], &[14, 13, 9, 9, 8]] {
            let mut lengths = vec![0; expected.len()];
            fill_dimensions(expected.iter().product(), &mut lengths, Balance::Evenest).unwrap();
            assert_eq!(lengths, expected);
        }
    }

    #[test]
    fn dimensions_that_cannot_multiply_to_the_ranks_are_refused() {
        assert_eq!(filled(7, [0, 3, 0]), None);
        assert_eq!(filled(6, [3, 1]), None);
        assert_eq!(filled(6, [12, 0]), None);
        assert_eq!(filled(6, [-1, 0]), None);
        assert_eq!(filled(0, [0]), None);
    }

    #[test]
    fn only_periodic_axes_wrap() {
        let grid = Cartesian::new(&[2, 3], &[false, true], 7).unwrap();
        assert_eq!(grid.coordinates(5).unwrap(), [1, 2]);
        assert_eq!(grid.rank(&[1, -1]).unwrap(), 5);
        assert!(grid.rank(&[2, 0]).is_err());
        assert_eq!(grid.neighbour(5, 1, 1).unwrap(), Some(3));
        assert_eq!(grid.neighbour(5, 0, 1).unwrap(), None);
    }
}
