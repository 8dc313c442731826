//! Counting unfinished work so that a wait covers only what came before it, however much follows.

use std::collections::VecDeque;

/// The work that began between two waits.
#[derive(Clone, Copy)]
pub(super) struct Batch(u64);

#[derive(Default)]
pub(super) struct Outstanding {
    pub open: u32,
    /// What is open of each batch that somebody waits for, from `oldest` on. The first is never 0.
    sealed: VecDeque<u32>,
    oldest: u64,
    unsealed: u32,
}

impl Outstanding {
    fn newest(&self) -> Batch {
        Batch(self.oldest + self.sealed.len() as u64)
    }

    pub fn begin(&mut self) -> Batch {
        (self.open, self.unsealed) = (self.open + 1, self.unsealed + 1);
        self.newest()
    }

    pub fn end(&mut self, Batch(batch): Batch) {
        self.open -= 1;
        *self.sealed.get_mut((batch - self.oldest) as usize).unwrap_or(&mut self.unsealed) -= 1;
        while self.sealed.pop_front_if(|open| *open == 0).is_some() {
            self.oldest += 1;
        }
    }

    /// Stands for all that is open now. `None` if nothing is.
    #[inline(always)]
    pub fn seal(&mut self) -> Option<Batch> {
        let batch = (self.open > 0).then(|| self.newest())?;
        self.sealed.push_back(std::mem::take(&mut self.unsealed));
        Some(batch)
    }

    pub fn has_ended(&self, Batch(batch): Batch) -> bool {
        batch < self.oldest
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wait_ends_exactly_when_the_work_before_it_has() {
        let (mut rng, mut outstanding) = (fastrand::Rng::with_seed(1), Outstanding::default());
        let (mut open, mut waits) = (Vec::new(), Vec::new());
        for time in 0..3000 {
            match rng.u8(..7) {
                0 => waits.extend(outstanding.seal().map(|batch| (time, batch))),
                1..4 => open.push((time, outstanding.begin())),
                _ if !open.is_empty() => outstanding.end(open.swap_remove(rng.usize(..open.len())).1),
                _ => {}
            }
            for &(since, batch) in &waits {
                assert_eq!(outstanding.has_ended(batch), open.iter().all(|&(begun, _)| begun > since));
            }
        }
        assert!(waits.len() > 100);
    }
}
