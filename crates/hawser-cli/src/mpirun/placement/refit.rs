//! Fitting a job onto the hosts that remain.

use std::collections::BTreeSet;

use anyhow::{Result, bail};

use super::{Machine, MapRequest, Placement};

impl MapRequest {
    /// Whether the user has given the host of each rank.
    pub fn lists_ranks(&self) -> bool {
        !self.listed.is_empty()
    }

    /// Takes the `lost` hosts away, and returns how many ranks the job then has: as many as in `placements`, if
    /// it has been placed, or as many as have slots if that is at `least` enough.
    pub fn refit(
        &mut self,
        lost: &BTreeSet<usize>,
        placements: &[Placement],
        machines: &[Option<&Machine>],
        least: Option<u32>,
    ) -> Result<u32> {
        for (app, program) in (0..).zip(&mut self.programs) {
            program.hosts.retain(|(host, _)| !lost.contains(host));
            program.mentions.retain(|(host, _)| !lost.contains(host));
            let placed = placements.iter().filter(|seat| seat.app == app).count() as u32;
            program.ranks = if placed > 0 { Some(placed) } else { program.ranks };
        }
        let wanted: u32 = self.programs.iter().filter_map(|program| program.ranks).sum();
        let allowed = self.policy.oversubscribe;
        let may_share = allowed == Some(true) && least.is_none();
        self.policy.oversubscribe = Some(may_share);
        let fits = self.count_ranks(machines).is_some();
        self.policy.oversubscribe = allowed;
        if fits {
            return Ok(wanted);
        }
        if self.programs.len() > 1 {
            bail!("the hosts that remain have too few slots for {wanted} ranks");
        }
        self.programs[0].ranks = None;
        let room = self.count_ranks(machines).unwrap_or(0).min(wanted);
        self.programs[0].ranks = Some(room);
        let shortage = format!("the hosts that remain have slots for {room} of its {wanted} ranks");
        match least {
            Some(least) if room >= least => Ok(room),
            Some(least) => bail!("{shortage}, and --min-ranks is {least}"),
            None => bail!("{shortage}; name a spare host, or allow fewer with --min-ranks"),
        }
    }

    fn count_ranks(&self, machines: &[Option<&Machine>]) -> Option<u32> {
        let dealt = self.map_to_hosts(&self.binders(machines).ok()?).ok()?;
        Some(dealt.iter().map(Vec::len).sum::<usize>() as u32)
    }
}
