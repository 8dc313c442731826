//! The RDMA devices that this rank has opened, and what each last said of its ports.
//!
//! Opening a device and asking about a port cost firmware commands, in a queue that all of a host's ranks share. So
//! a device that the user leaves out is not opened, and a port is asked about again only after an event.

use std::sync::Arc;

use hawser_boot::{Device as Named, DeviceChoice};
use hawser_sys::interfaces::Interface;
use hawser_sys::locality::Locality;
use hawser_sys::verbs::{self, Device, PortAttributes};

use super::EndpointConfig;
use crate::verbs::Candidate;

#[derive(Clone)]
struct Adapter {
    device: Arc<Device>,
    ports: Vec<PortAttributes>,
}

#[derive(Clone, Default)]
pub(super) struct Adapters(Vec<Adapter>);

/// Whether each port, and then each interface, may be used; and a notice for each list that names none of them.
pub(super) fn choose<'a>(
    choice: &DeviceChoice,
    ports: impl Iterator<Item = &'a String>,
    live: &'a [Interface],
) -> (Vec<bool>, Vec<String>) {
    let interfaces = live.iter().map(|one| Named::Interface(&one.name, one.address));
    choice.apply(&Vec::from_iter(ports.map(|name| Named::Port(name)).chain(interfaces)))
}

/// The host's ports that the user would allow if all were up.
pub(super) fn allowed_ports(choice: &DeviceChoice, live: &[Interface]) -> Vec<String> {
    let names = verbs::port_names();
    let (allowed, _) = choose(choice, names.iter(), live);
    names.into_iter().zip(allowed).filter_map(|(name, is_allowed)| is_allowed.then_some(name)).collect()
}

impl Adapters {
    pub fn devices(&self) -> impl Iterator<Item = &Arc<Device>> {
        self.0.iter().map(|adapter| &adapter.device)
    }

    /// Opens the devices that are new and may be needed, and returns the live ports in the order of their names.
    pub fn live_ports(
        &mut self,
        config: &EndpointConfig,
        locality: &Locality,
        live: &[Interface],
    ) -> Vec<Candidate> {
        let allowed = allowed_ports(&config.devices, live);
        self.open(config, |device| {
            allowed.iter().any(|port| port.rsplit_once(':').is_some_and(|name| name.0 == device))
        });
        let ports = self.candidates(locality);
        if choose(&config.devices, ports.iter().map(|port| &port.name), live).1.is_empty() {
            return ports;
        }
        // A list names nothing that is up, and so does not count.
        self.open(config, |_| true);
        self.candidates(locality)
    }

    fn open(&mut self, config: &EndpointConfig, is_wanted: impl Fn(&str) -> bool) {
        let is_new = |name: &str| is_wanted(name) && self.devices().all(|open| open.name() != name);
        for device in verbs::open_devices_named(is_new) {
            let ports = device.active_ports(config.fabric.partition).collect();
            self.0.push(Adapter { device, ports });
        }
    }

    fn candidates(&self, locality: &Locality) -> Vec<Candidate> {
        let mut all = Vec::from_iter(self.0.iter().flat_map(|Adapter { device, ports }| {
            ports.iter().map(move |port| Candidate::new(device, port.clone(), locality))
        }));
        all.sort_by_cached_key(|port| (port.attributes.ethernet, port.name.len(), port.name.clone()));
        all
    }

    /// Asks again about the ports of the `announced` devices. If the host's addresses have changed, then also about
    /// those that may be Ethernet, whose GIDs follow them.
    pub fn refresh(
        &mut self,
        config: &EndpointConfig,
        announced: &[Arc<Device>],
        addresses_have_changed: bool,
    ) {
        for Adapter { device, ports } in &mut self.0 {
            if announced.iter().any(|other| Arc::ptr_eq(device, other))
                || addresses_have_changed && (ports.is_empty() || ports.iter().any(|port| port.ethernet))
            {
                *ports = device.active_ports(config.fabric.partition).collect();
            }
        }
    }

    pub fn close(&mut self, device: &Arc<Device>) {
        self.0.retain(|adapter| !Arc::ptr_eq(&adapter.device, device));
    }
}
