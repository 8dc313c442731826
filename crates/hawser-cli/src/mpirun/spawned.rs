//! Where a job that `MPI_Comm_spawn` starts is to run, unless it names its hosts: in the slots that its parent leaves
//! free.

use anyhow::Result;

use super::allocation::Allocation;
use super::hosts::{Host, Named, without_user};
use super::options::Options;
use super::placement::rankfile::Entry;
use super::placement::{MapRequest, Mapping, Policy};
use super::slot_server::{Assignment, SlotLease};
use crate::contact_info::ContactInfo;

/// What the parent's root has told us in [`hawser_boot::wire::SLOTS_VARIABLE`].
#[derive(Default)]
pub struct Parent {
    /// The name that its job has for this host.
    pub host: Option<String>,
    pub slot_server: Option<ContactInfo>,
    /// Where our `mpirun` did not start it, how many of the allocation's slots it has taken.
    busy: Option<u32>,
    pub lease: Option<SlotLease>,
}

impl Parent {
    /// The text is a count, or a host's name, a space and the way to the slot server.
    pub fn new(text: &str) -> Parent {
        let (host, slot_server) = text.split_once(' ').unzip();
        let slot_server = slot_server.and_then(|text| serde_json::from_str(text).ok());
        let lease = slot_server.as_ref().and_then(|slot_server| SlotLease::open(slot_server).ok());
        Parent { host: host.map(Into::into), slot_server, busy: text.parse().ok(), lease }
    }

    /// The hosts to run on. With none, the job stays on this host.
    pub fn free_slots(
        &mut self,
        options: &Options,
        allocation: Option<&Allocation>,
        this_host: &str,
    ) -> Result<Option<MapRequest>> {
        let mut policy = Policy::new(&options.policy_options)?;
        let programs = Vec::from_iter(options.parts.iter().map(|part| (part.ranks, Named::default())));
        if let Some(lease) = &mut self.lease {
            let count = options.parts.iter().filter_map(|part| part.ranks).map(|ranks| ranks as usize).sum();
            let Some(dealt) = lease.reserve(count)? else { return Ok(None) };
            policy.mapping = Mapping::Sequence;
            let (hosts, listed) = as_sequence(dealt, this_host);
            return MapRequest::new(programs, hosts, policy, listed).map(Some);
        }
        let Some((busy, allocation)) = self.busy.zip(allocation) else { return Ok(None) };
        let hosts = allocation.left_by(busy, &|name| std::env::var(name).ok());
        let has_room = hosts.iter().any(|host| host.slots != Some(0));
        has_room.then(|| MapRequest::new(programs, hosts, policy, Vec::new())).transpose()
    }
}

fn as_sequence(dealt: Assignment, this_host: &str) -> (Vec<Host>, Vec<Entry>) {
    let ranks =
        dealt.iter().enumerate().flat_map(|(index, (_, ranks))| std::iter::repeat_n(index, *ranks as usize));
    let listed = ranks.map(|index| Entry { host: format!("+n{index}"), pin: None }).collect();
    let name = |host: Host| if without_user(&host.name) == this_host { Host::named(this_host) } else { host };
    (dealt.into_iter().map(|(host, _)| name(host)).collect(), listed)
}
