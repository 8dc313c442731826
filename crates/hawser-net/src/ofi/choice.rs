//! Which of libfabric's providers a rank uses, and in which order it prefers that one's devices.

use std::cmp::Reverse;
use std::net::IpAddr;

use hawser_sys::interfaces::Interface;
use hawser_sys::locality::Locality;
use hawser_sys::ofi::{self, Offering};

use crate::EndpointConfig;
use crate::connect::leads_to_other_hosts;
use crate::verbs::turn;

#[derive(Default)]
pub(crate) struct Discovery {
    /// Of one provider, and one for each device, the best first.
    pub offerings: Vec<Offering>,
    /// Why there are none, where some were to be expected.
    pub obstacle: Option<String>,
}

/// libfabric is loaded only if the user names it, or the host has an adapter that needs it.
pub(crate) fn discover(config: &EndpointConfig, locality: &Locality, live: &[Interface]) -> Discovery {
    let is_named = config.transports.ofi;
    if !(is_named || config.transports.rdma && ofi::has_hardware()) {
        return Discovery::default();
    }
    let interface = |ip: IpAddr| live.iter().find(|interface| interface.address == ip);
    let leads_somewhere = |ip: IpAddr| match ip {
        _ if ip.is_loopback() => config.single_node,
        IpAddr::V6(ip) if ip.is_unicast_link_local() => false,
        _ => interface(ip).is_some_and(leads_to_other_hosts),
    };
    let mut offerings = match ofi::offerings() {
        Ok(offerings) => offerings,
        Err(cause) => return Discovery { offerings: Vec::new(), obstacle: Some(cause.to_string()) },
    };
    offerings
        .retain(|offering| (is_named || offering.is_hardware()) && offering.ip.is_none_or(leads_somewhere));
    let Some(provider) = offerings.first().map(|first| first.provider.clone()) else {
        let obstacle = "libfabric has no provider with reliable datagrams and RDMA reads for this host; see fi_info, and FI_PROVIDER";
        return Discovery { offerings, obstacle: Some(obstacle.into()) };
    };
    offerings.retain(|offering| offering.provider == provider);
    offerings.sort_by_key(|offering| offering.ip.is_some_and(|ip| ip.is_ipv6()));
    let mut seen = rustc_hash::FxHashSet::default();
    offerings.retain(|offering| seen.insert(offering.device.clone()));
    let merit = |offering: &Offering| match offering.ip.and_then(interface) {
        Some(Interface { name, address, .. }) => {
            (!address.is_loopback(), Reverse(locality.megabits(name)), locality.distance("net", name))
        }
        None => (
            true,
            Reverse(0),
            locality.distance(if provider == "cxi" { "cxi" } else { "infiniband" }, &offering.device),
        ),
    };
    offerings
        .sort_by_cached_key(|offering| (merit(offering), offering.device.len(), offering.device.clone()));
    // Adapters that are alike share one fabric, so a host's ranks take turns at them. Interfaces need not.
    for equals in offerings.chunk_by_mut(|one, other| one.ip.is_none() && merit(one) == merit(other)) {
        equals.rotate_left(turn(config.local_rank, equals.len()));
    }
    Discovery { offerings, obstacle: None }
}
