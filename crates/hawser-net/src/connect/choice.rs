//! Opens the ports and picks the interfaces that the user allows, the best first.

use std::cmp::Reverse;

use hawser_boot::Device;
use hawser_sys::interfaces::Interface;
use hawser_sys::locality::Locality;

use super::EndpointConfig;
use crate::verbs::{self, VerbsRail};

pub(super) struct Chosen {
    pub rdma: Vec<VerbsRail>,
    pub for_tcp: Vec<Interface>,
    pub notices: Vec<String>,
}

pub(super) fn open(config: &EndpointConfig, interfaces: &[Interface]) -> Chosen {
    let locality = Locality::here();
    let mut ports = if config.rdma { verbs::live_ports(&locality) } else { Vec::new() };
    let mut for_tcp = interfaces.to_vec();
    let port_names = ports.iter().map(|port| Device::Port(&port.name));
    let devices = Vec::from_iter(
        port_names.chain(interfaces.iter().map(|one| Device::Interface(&one.name, one.address))),
    );
    let (allowed, mut notices) = config.devices.apply(&devices);
    let mut allowed = allowed.into_iter();
    ports.retain(|_| allowed.next() == Some(true));
    for_tcp.retain(|_| allowed.next() == Some(true));
    for_tcp.sort_by_cached_key(|one| {
        (Reverse(locality.megabits(&one.name)), locality.distance("net", &one.name))
    });
    // With RDMA turned off, a list of ports is expected to name nothing.
    notices.retain(|_| config.rdma);
    let (rdma, memlock) = verbs::open_rails(ports, interfaces);
    notices.extend(memlock);
    Chosen { rdma, for_tcp, notices }
}
