//! Where a job that `MPI_Comm_spawn` starts is to run, unless it names its hosts: in the slots that its parent leaves free.

use anyhow::Result;

use super::allocation::Allocation;
use super::hosts::{Host, Named, without_user};
use super::ledger::{Claim, Dealt};
use super::options::Options;
use super::placement::rankfile::Entry;
use super::placement::{Dealing, Demand, Policy};
use crate::invitation::Invitation;

/// What the parent's root has told us in [`hawser_boot::wire::SLOTS_VARIABLE`].
#[derive(Default)]
pub struct Parent {
    /// The name that its job has for this host.
    pub host: Option<String>,
    pub ledger: Option<Invitation>,
    /// Where our `mpirun` did not start it, how many of the allocation's slots it has taken.
    busy: Option<u32>,
    pub claim: Option<Claim>,
}

impl Parent {
    /// The text is a count, or a host's name, a space and the way to the ledger.
    pub fn new(text: &str) -> Parent {
        let (host, ledger) = text.split_once(' ').unzip();
        let ledger = ledger.and_then(|text| serde_json::from_str(text).ok());
        let claim = ledger.as_ref().and_then(|ledger| Claim::open(ledger).ok());
        Parent { host: host.map(Into::into), ledger, busy: text.parse().ok(), claim }
    }

    /// With none, the job stays on this host.
    pub fn free_slots(
        &mut self,
        options: &Options,
        allocation: Option<&Allocation>,
        this_host: &str,
    ) -> Result<Option<Demand>> {
        let mut policy = Policy::new(&options.wishes)?;
        let programs = Vec::from_iter(options.parts.iter().map(|part| (part.ranks, Named::default())));
        if let Some(claim) = &mut self.claim {
            let count = options.parts.iter().filter_map(|part| part.ranks).map(|ranks| ranks as usize).sum();
            let Some(dealt) = claim.deal(count)? else { return Ok(None) };
            policy.dealing = Dealing::Sequence;
            let (hosts, listed) = as_sequence(dealt, this_host);
            return Demand::new(programs, hosts, policy, listed).map(Some);
        }
        let Some((busy, allocation)) = self.busy.zip(allocation) else { return Ok(None) };
        let hosts = allocation.left_by(busy, &|name| std::env::var(name).ok());
        let has_room = hosts.iter().any(|host| host.slots != Some(0));
        has_room.then(|| Demand::new(programs, hosts, policy, Vec::new())).transpose()
    }
}

fn as_sequence(dealt: Dealt, this_host: &str) -> (Vec<Host>, Vec<Entry>) {
    let ranks =
        dealt.iter().enumerate().flat_map(|(index, (_, ranks))| std::iter::repeat_n(index, *ranks as usize));
    let listed = ranks.map(|index| Entry { host: format!("+n{index}"), pin: None }).collect();
    let name = |host: Host| if without_user(&host.name) == this_host { Host::named(this_host) } else { host };
    (dealt.into_iter().map(|(host, _)| name(host)).collect(), listed)
}
