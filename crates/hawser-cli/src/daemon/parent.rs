//! A daemon's connection to its parent in the tree, over whichever of the parent's addresses answers first.

use std::net::SocketAddr;

use hawser_net::wire_up;
use hawser_sys::interfaces::live_interfaces;

use crate::control_link::{Credentials, Dialer, ListenAddress, Sealed};
use crate::poller::{Poller, is_due};
use crate::report::{Batch, Replies};

pub struct Parent {
    credentials: Credentials,
    addresses: Vec<SocketAddr>,
    /// One for each address. They rest while there is a connection.
    routes: Vec<Dialer>,
    /// With the index of its route.
    wire: Option<(Sealed, usize)>,
}

impl Parent {
    pub fn new(credentials: Credentials, address: &ListenAddress) -> Parent {
        let ips = wire_up::to_dial(&live_interfaces().unwrap_or_default(), &address.ips);
        let addresses = Vec::from_iter(ips.into_iter().map(|ip| SocketAddr::new(ip, address.port)));
        Parent {
            credentials,
            routes: addresses.iter().copied().map(Dialer::new).collect(),
            addresses,
            wire: None,
        }
    }

    pub fn is_connected(&self) -> bool {
        self.wire.is_some()
    }

    /// The label is given a route's index, or `None` for the connection.
    pub fn watch<'fd, Label: Copy>(
        &'fd self,
        poller: &mut Poller<'fd, Label>,
        label: impl Fn(Option<usize>) -> Label,
    ) {
        self.wire.iter().for_each(|(wire, _)| wire.watch(poller, label(None)));
        for (index, route) in self.routes.iter().enumerate().filter(|_| self.wire.is_none()) {
            route.watch(poller, label(Some(index)));
            poller.until(route.deadline(false));
        }
    }

    pub fn meet_deadlines(&mut self) {
        for index in 0..self.routes.len() {
            if is_due(self.routes[index].deadline(false)) {
                self.dial(index);
            }
        }
    }

    pub fn dial(&mut self, index: usize) {
        if self.wire.is_none()
            && let Some(connection) = self.routes[index].advance(&self.credentials)
        {
            self.wire = Some((Sealed::new(connection.wire, &self.credentials.secret), index));
            for other in (0..self.routes.len()).filter(|other| *other != index) {
                self.routes[other] = Dialer::new(self.addresses[other]);
            }
        }
    }

    pub fn send(&mut self, batch: &Batch) {
        if let Some(Err(error)) = self.wire.as_mut().map(|(wire, _)| wire.send(batch)) {
            self.close(&error);
        }
    }

    pub fn receive(&mut self) -> Vec<Replies> {
        let received = self.wire.as_mut().map_or(Ok(Vec::new()), |(wire, _)| wire.attend());
        received.inspect_err(|error| self.close(error)).unwrap_or_default()
    }

    fn close(&mut self, error: &std::io::Error) {
        self.wire.take().into_iter().for_each(|(_, index)| self.routes[index].close(error.to_string()));
    }
}
