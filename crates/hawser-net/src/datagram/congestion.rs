//! A stream's congestion window, in packets: slow start, additive increase and multiplicative decrease, as in TCP Reno.
//!
//! A lossless fabric drops datagrams too, when a receiver runs out of buffers. So this is also what keeps thousands
//! of senders from overrunning one rank.

use super::packet::WINDOW;

const FIRST: u8 = 4;
const LEAST: u8 = 2;

pub(super) struct Congestion {
    window: u8,
    slow_start_until: u8,
    /// Arrivals towards the next increase.
    credit: u8,
}

impl Congestion {
    /// A reliable device controls congestion itself.
    pub fn new(is_reliable: bool) -> Self {
        Self {
            window: if is_reliable { WINDOW as u8 } else { FIRST },
            slow_start_until: WINDOW as u8,
            credit: 0,
        }
    }

    pub fn window(&self) -> usize {
        self.window.into()
    }

    /// A window that is not being filled has proved nothing, and does not grow.
    pub fn arrived(&mut self, packets: usize, were_in_flight: usize) {
        if 2 * were_in_flight < self.window() {
            return;
        }
        for _ in 0..packets {
            self.credit += 1;
            if self.window < self.slow_start_until || self.credit >= self.window {
                (self.window, self.credit) = ((self.window + 1).min(WINDOW as u8), 0);
            }
        }
    }

    pub fn lost(&mut self) {
        self.window = LEAST.max(self.window / 2);
        (self.slow_start_until, self.credit) = (self.window.max(FIRST), 0);
    }

    /// The peer may only have been away, so the window soon grows back.
    pub fn timed_out(&mut self) {
        if self.window > LEAST {
            self.slow_start_until = FIRST.max(self.window / 4 * 3);
        }
        self.window = LEAST;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rounds(congestion: &mut Congestion, count: usize) -> Vec<usize> {
        let round = |_| {
            congestion.arrived(congestion.window(), congestion.window());
            congestion.window()
        };
        (0..count).map(round).collect()
    }

    #[test]
    fn the_window_doubles_while_it_is_filled_and_after_a_loss_grows_by_one_from_half() {
        let mut congestion = Congestion::new(false);
        (0..100).for_each(|_| congestion.arrived(1, 1));
        assert_eq!(rounds(&mut congestion, 5), [8, 16, 32, 64, 64]);
        congestion.lost();
        assert_eq!(rounds(&mut congestion, 3), [33, 34, 35]);
    }
}
