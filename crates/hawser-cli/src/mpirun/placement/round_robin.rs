//! Hydra's mapping: round-robin over the hosts. Each program starts where the one before it stopped.

use std::collections::HashMap;

use super::HostCapacity;

#[derive(Default)]
pub struct RoundRobin {
    /// Each host with its number of ranks.
    round: Vec<(usize, u32)>,
    /// How many ranks into the round the next one is.
    position: usize,
}

impl RoundRobin {
    /// The host of each of `ranks` ranks, or of one round's, as far as there is room. `mentions` make the round, if
    /// any.
    pub fn map_to_hosts(
        &mut self,
        offers: &[HostCapacity],
        mentions: &[(usize, u32)],
        ranks: Option<u32>,
        may_overflow: bool,
        used: &mut [u32],
    ) -> Vec<usize> {
        let limit = |offer: &HostCapacity| (offer.host, if may_overflow { offer.most } else { offer.room });
        let limits = HashMap::<usize, u32>::from_iter(offers.iter().map(limit));
        let round = match mentions {
            [] => offers.iter().map(|offer| (offer.host, offer.turn)).collect(),
            _ => mentions.to_vec(),
        };
        let within = |(host, turn): (usize, u32)| Some((host, turn.min(*limits.get(&host)?)));
        let round = Vec::from_iter(round.into_iter().filter_map(within));
        if round != self.round {
            *self = RoundRobin { round, position: 0 };
        }
        let length: usize = self.round.iter().map(|(_, turn)| *turn as usize).sum();
        let wanted = ranks.map_or(length.saturating_sub(self.position), |ranks| ranks as usize);
        let hosts = self.round.iter().flat_map(|(host, turn)| std::iter::repeat_n(*host, *turn as usize));
        let (mut dealt, mut misses) = (Vec::new(), 0);
        for host in hosts.cycle().skip(self.position) {
            if dealt.len() == wanted.min(super::MAX_RANKS as usize + 1) || misses == length {
                break;
            }
            self.position = (self.position + 1) % length;
            if used[host] < limits[&host] {
                (used[host], misses) = (used[host] + 1, 0);
                dealt.push(host);
            } else {
                misses += 1;
            }
        }
        dealt
    }
}
