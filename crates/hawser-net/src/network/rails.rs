//! The rails by number. Ports come and go while a job runs, and a number always means the same port.

use std::ops::{Index, IndexMut};

use super::Network;
use crate::rail::{Rail, device_removed};

pub(super) struct Rails(Vec<Option<Box<dyn Rail>>>);

impl Rails {
    pub fn new(rails: Vec<Box<dyn Rail>>) -> Self {
        Self(rails.into_iter().map(Some).collect())
    }

    pub fn get_mut(&mut self, index: usize) -> Option<&mut Box<dyn Rail>> {
        self.0.get_mut(index)?.as_mut()
    }

    #[inline]
    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut Box<dyn Rail>> {
        self.0.iter_mut().flatten()
    }
}

impl Index<usize> for Rails {
    type Output = Box<dyn Rail>;

    fn index(&self, index: usize) -> &Self::Output {
        self.0[index].as_ref().expect("a rail outlives its paths")
    }
}

impl IndexMut<usize> for Rails {
    #[inline]
    fn index_mut(&mut self, index: usize) -> &mut Self::Output {
        self.get_mut(index).expect("a rail outlives its paths")
    }
}

impl Network {
    /// Moves every link off the rail that has this number, and gives the number to `new`.
    pub(super) fn replace_rail(&mut self, index: usize, new: Option<Box<dyn Rail>>) {
        for peer in
            self.state.links.peers_where(|link| link.path.as_ref().is_some_and(|path| path.rail == index))
        {
            self.path_failed(peer, &device_removed());
        }
        let (rails, wait_set) = (&mut self.rails.0, self.wait_set.as_ref());
        rails.resize_with(rails.len().max(index + 1), || None);
        if let Some((wait_set, fd)) = wait_set.zip(rails[index].as_ref().and_then(|old| old.wait_fd())) {
            wait_set.unwatch(fd);
        }
        // A rail that cannot wake us is left out. Its probes then never complete, so dials skip it.
        rails[index] = new.filter(|new| {
            wait_set.zip(new.wait_fd()).is_none_or(|(wait_set, fd)| wait_set.watch(fd).is_ok())
        });
    }
}
