//! Subarrays and distributed arrays (standard, sections 5.1.3 and 5.1.4).

use hawser_proto::{Result, error};

use crate::datatype::{Datatype, MAX_NESTING, TypeMap};

#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub enum Order {
    C,
    Fortran,
}

/// The vectors have one entry per dimension.
#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
pub struct Subarray {
    pub sizes: Vec<usize>,
    pub subsizes: Vec<usize>,
    pub starts: Vec<usize>,
    pub order: Order,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub enum Distribution {
    None,
    Block,
    Cyclic,
}

/// The vectors have one entry per dimension.
#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
pub struct Darray {
    pub size: usize,
    pub rank: usize,
    pub sizes: Vec<usize>,
    pub distributions: Vec<Distribution>,
    /// `None` is `MPI_DISTRIBUTE_DFLT_DARG`.
    pub block_sizes: Vec<Option<usize>>,
    pub processes: Vec<usize>,
    pub order: Order,
}

fn check_dimensions(dimensions: usize) -> Result<()> {
    if !(1..=MAX_NESTING).contains(&dimensions) {
        return Err(error!(Arg, "an array has 1 to {MAX_NESTING} dimensions, not {dimensions}"));
    }
    Ok(())
}

/// Applies `select(dimension, map so far, its extent)` from the fastest dimension outwards.
fn build(
    sizes: &[usize],
    order: Order,
    inner: &Datatype,
    select: impl Fn(usize, TypeMap, isize) -> Option<TypeMap>,
) -> Option<TypeMap> {
    let (mut map, mut step) = (inner.map(), inner.extent());
    for i in 0..sizes.len() {
        let dimension = if order == Order::C { sizes.len() - 1 - i } else { i };
        map = select(dimension, map, step)?;
        step = scaled(step, sizes[dimension])?;
    }
    map.resized(0, step)
}

fn scaled(step: isize, count: usize) -> Option<isize> {
    step.checked_mul(count.try_into().ok()?)
}

impl Subarray {
    pub(crate) fn check(&self) -> Result<()> {
        check_dimensions(self.sizes.len())?;
        for (dimension, &size) in self.sizes.iter().enumerate() {
            let (subsize, start) = (self.subsizes[dimension], self.starts[dimension]);
            if subsize > size || start > size - subsize {
                return Err(error!(
                    Arg,
                    "{subsize} elements from {start} leave dimension {dimension}, of size {size}"
                ));
            }
        }
        Ok(())
    }

    pub(crate) fn compile(&self, inner: &Datatype) -> Option<TypeMap> {
        build(&self.sizes, self.order, inner, |dimension, map, step| {
            map.placed(scaled(step, self.starts[dimension])?, self.subsizes[dimension], step)
        })
    }
}

impl Darray {
    pub(crate) fn check(&self) -> Result<()> {
        let Self { size, rank, processes, .. } = self;
        check_dimensions(self.sizes.len())?;
        if rank >= size {
            return Err(error!(Arg, "rank {rank} is not one of {size} processes"));
        }
        if processes.iter().try_fold(1usize, |product, &count| product.checked_mul(count)) != Some(*size) {
            return Err(error!(Arg, "the process grid {processes:?} does not hold {size} processes"));
        }
        for (dimension, &length) in self.sizes.iter().enumerate() {
            let block = self.block_size(dimension);
            let covered = block.saturating_mul(processes[dimension]);
            if block == 0 || (self.distributions[dimension] == Distribution::Block && covered < length) {
                return Err(error!(
                    Arg,
                    "blocks of {block} do not cover dimension {dimension}, of size {length}"
                ));
            }
        }
        Ok(())
    }

    /// Every distribution is a cyclic one with some block size.
    fn block_size(&self, dimension: usize) -> usize {
        let length = self.sizes[dimension].max(1);
        match (self.distributions[dimension], self.block_sizes[dimension]) {
            (Distribution::None, _) => length,
            (_, Some(block)) => block.min(length),
            (Distribution::Block, None) => length.div_ceil(self.processes[dimension]),
            (Distribution::Cyclic, None) => 1,
        }
    }

    pub(crate) fn compile(&self, inner: &Datatype) -> Option<TypeMap> {
        build(&self.sizes, self.order, inner, |dimension, map, step| {
            // The process grid is row-major whatever the array's order.
            let faster: usize = self.processes[dimension + 1..].iter().product();
            let processes = self.processes[dimension];
            let (length, block) = (self.sizes[dimension], self.block_size(dimension));
            let first = block.checked_mul(self.rank / faster % processes)?.min(length);
            let period = block.checked_mul(processes)?;
            let whole = (length - first + period - block) / period;
            let last = first.checked_add(whole.checked_mul(period)?)?.min(length);
            TypeMap::joined([
                map.clone().placed(0, block, step)?.placed(
                    scaled(step, first)?,
                    whole,
                    scaled(step, period)?,
                ),
                map.placed(scaled(step, last)?, length - last, step),
            ])
        })
    }
}
