//! The task that follows the host's devices: what comes up is added, and a device that is removed is closed.
//!
//! It sleeps on the events of the open adapters and of the kernel's interfaces, so a quiet host's firmware is never
//! asked anything. Its one regular job is to list the names of the ports: no event that every container gets
//! tells of a new adapter, and not every driver announces a removal.

use std::io;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use hawser_sys::interfaces::{Interface, InterfaceEvents, live_interfaces};
use hawser_sys::verbs::{self, Device};
use rustix::event::PollFlags;

use super::inventory::Inventory;
use super::{EndpointConfig, Shared, rail_of};
use crate::executor::{ready, sleep, timeout};
use crate::rail::ConnectorEvent;

const LIST_EVERY: Duration = Duration::from_secs(2);
/// Events come in bursts, and one look serves them all.
const SETTLE: Duration = Duration::from_millis(200);
/// A port's GIDs come a little after its addresses, and a device's file after its name.
const SECOND_LOOK: Duration = Duration::from_millis(1500);

/// The host's interfaces and the names of its ports, as they were last seen.
pub(super) struct DeviceWatch {
    pub interfaces: Vec<Interface>,
    port_names: Vec<String>,
    /// `None` where a sandbox refuses them. The interfaces are then listed every time.
    events: Option<InterfaceEvents>,
}

fn port_names(config: &EndpointConfig) -> Vec<String> {
    if config.uses_ports() { verbs::port_names() } else { Vec::new() }
}

impl DeviceWatch {
    pub fn start(config: &EndpointConfig) -> io::Result<Self> {
        let events = (!config.single_node).then(InterfaceEvents::subscribe).and_then(Result::ok);
        Ok(Self { events, interfaces: live_interfaces()?, port_names: port_names(config) })
    }

    /// Returns whether anything has changed. With `is_forced` it does not rely on events.
    fn update(&mut self, config: &EndpointConfig, is_forced: bool) -> bool {
        let may_differ = self.events.as_ref().is_none_or(InterfaceEvents::take) || is_forced;
        let listed = may_differ.then(live_interfaces).and_then(Result::ok);
        let differs =
            listed.is_some_and(|listed| std::mem::replace(&mut self.interfaces, listed) != self.interfaces);
        std::mem::replace(&mut self.port_names, port_names(config)) != self.port_names || differs
    }

    /// Runs for as long as tasks do.
    pub async fn follow(mut self, shared: Arc<Shared>, config: EndpointConfig) {
        let mut second_look = None;
        loop {
            let devices = Vec::from_iter(shared.inventory().adapters.devices().cloned());
            let sources = devices.iter().map(AsFd::as_fd).chain(self.events.as_ref().map(AsFd::as_fd));
            let watched = Vec::from_iter(sources);
            if timeout(LIST_EVERY, ready(&watched, PollFlags::IN)).await.is_some() {
                sleep(SETTLE).await;
            }
            let (removed, mut announced): (Vec<_>, _) =
                devices.into_iter().partition(|device| device.is_removed());
            announced.retain(|device| device.take_port_change());
            let is_second = second_look.take_if(|due| *due <= Instant::now()).is_some();
            let has_changed = self.update(&config, is_second) || !removed.is_empty();
            removed.into_iter().for_each(|device| shared.close_device(&device));
            if has_changed {
                second_look = Some(Instant::now() + SECOND_LOOK);
            }
            if has_changed || is_second || !announced.is_empty() {
                let mut next = Inventory::clone(&shared.inventory());
                next.adapters.refresh(&config, &announced, has_changed || is_second);
                shared.add_live(next, &config, &self.interfaces);
            }
        }
    }
}

impl Shared {
    /// The kernel may wait for this before it finishes the removal.
    fn close_device(&self, device: &Arc<Device>) {
        let (mut next, mut events) = (Inventory::clone(&self.inventory()), Vec::new());
        next.adapters.close(device);
        for index in 0..next.ports.len() {
            if let Some(port) = next.ports[index].take_if(|port| Arc::ptr_eq(&port.candidate.device, device))
            {
                events.push(ConnectorEvent::Rail { index: rail_of(index), rail: None });
                events.extend(next.close_ud_socket(&port.candidate.name));
            }
        }
        self.publish(next, events);
    }

    fn add_live(self: &Arc<Self>, mut next: Inventory, config: &EndpointConfig, live: &[Interface]) {
        let found = next.add_live(config, &self.locality, live);
        let mut events = Vec::from_iter(found.rail);
        if next.address != self.inventory().address {
            next.address.version += 1;
            events.push(ConnectorEvent::NewRoutes(None));
        }
        self.publish(next, events);
        found.sockets.into_iter().for_each(|index| self.serve_socket(index));
    }
}
