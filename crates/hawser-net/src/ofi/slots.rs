//! Buffers for packets, each with the context of its operation. They come in blocks, as they are needed.

use std::io;
use std::rc::Rc;

use hawser_sys::ofi::{Access, Context, Endpoint, Region, Terms};

use super::PACKET_BYTES;
use crate::pages::Pages;

const BLOCK_SLOTS: usize = 32;

struct Block {
    region: Option<Region>,
    pages: Pages,
    contexts: [Box<Context>; BLOCK_SLOTS],
}

pub(super) struct Slots {
    /// With a slot's index, it makes the id of that slot's operations.
    mark: u64,
    blocks: Vec<Block>,
    free: Vec<usize>,
}

impl Slots {
    pub fn new(mark: u64) -> Self {
        Self { mark, blocks: Vec::new(), free: Vec::new() }
    }

    pub fn in_use(&self) -> usize {
        self.blocks.len() * BLOCK_SLOTS - self.free.len()
    }

    pub fn take(&mut self, endpoint: &Rc<Endpoint>, terms: &Terms) -> io::Result<usize> {
        if self.free.is_empty() {
            let (first, pages) = (self.in_use(), Pages::new(BLOCK_SLOTS * PACKET_BYTES)?);
            let whole = std::ptr::slice_from_raw_parts_mut(pages.start, pages.length);
            // SAFETY: the pages outlive the region, which is declared before them.
            let register = || unsafe { Region::new(endpoint, whole, None, Access::Messages) };
            let region = terms.needs_local_regions.then(register).transpose()?;
            let contexts = std::array::from_fn(|index| Context::new(self.mark | (first + index) as u64));
            self.blocks.push(Block { region, pages, contexts });
            self.free.extend((first..first + BLOCK_SLOTS).rev());
        }
        Ok(self.free.pop().expect("some have been added"))
    }

    pub fn give_back(&mut self, slot: usize) {
        self.free.push(slot);
    }

    /// The first `length` bytes of the slot.
    pub fn get(&self, slot: usize, length: usize) -> (*mut [u8], Option<&Region>, &Context) {
        let (block, index) = (&self.blocks[slot / BLOCK_SLOTS], slot % BLOCK_SLOTS);
        let start = block.pages.start.wrapping_add(index * PACKET_BYTES);
        (std::ptr::slice_from_raw_parts_mut(start, length), block.region.as_ref(), &block.contexts[index])
    }

    /// Drops the regions that would keep the endpoint open.
    pub fn unbind(&mut self) {
        self.blocks.iter_mut().for_each(|block| _ = block.region.take_if(|region| region.is_bound()));
    }
}
