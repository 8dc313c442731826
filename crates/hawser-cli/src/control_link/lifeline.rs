//! Connections that carry nothing, so that the other process's death always closes them in good order.
//!
//! A process that dies with unread bytes resets the connection, and so does a firewall. Any path may hold an unread
//! pong or acknowledgement, so all of them can end in a reset. A lifeline cannot, and no firewall sends its `FIN`.

use std::io::ErrorKind;

use super::dialer::{Dialer, describe};
use super::handshake::Credentials;
use crate::framed::Framed;
use crate::poller::{Poller, is_due};

const OURS: usize = 0;
const THEIRS: usize = 1;

/// Each end dials one, since a firewall may allow only one direction.
#[derive(Default)]
pub struct Lifelines {
    route: Option<Dialer>,
    wires: [Option<Framed>; 2],
    /// Counts dials, so that they take the working routes in turn.
    dials: usize,
}

impl Lifelines {
    pub fn adopt(&mut self, wire: Framed) {
        self.wires[THEIRS] = Some(wire);
    }

    pub fn watch<'fd, Label: Copy>(
        &'fd self,
        poller: &mut Poller<'fd, Label>,
        label: impl Fn(bool) -> Label,
    ) {
        self.wires.iter().flatten().for_each(|wire| wire.watch(poller, label(false)));
        if let Some(route) = &self.route {
            route.watch(poller, label(true));
            poller.until(route.deadline(false));
        }
    }

    /// Dials ours when that is due, at the address of one of `routes` that works.
    pub fn meet_deadlines(&mut self, routes: &[Dialer], credentials: &Credentials) {
        let open = Vec::from_iter(routes.iter().filter(|route| route.is_open()));
        let Some(next) = open.get(self.dials % open.len().max(1)) else {
            self.route.take_if(|route| !route.is_open());
            return;
        };
        let route = self.route.get_or_insert_with(|| Dialer::lifeline(next));
        if is_due(route.deadline(false)) {
            self.dials += usize::from(route.follow(next));
            self.advance(credentials);
        }
    }

    pub fn advance(&mut self, credentials: &Credentials) {
        if let Some(connection) = self.route.as_mut().and_then(|route| route.advance(credentials)) {
            self.wires[OURS] = Some(connection.wire);
        }
    }

    /// Returns whether the other end has closed one in good order.
    pub fn read(&mut self) -> bool {
        let mut is_closed = false;
        for (side, slot) in self.wires.iter_mut().enumerate() {
            if let Some(wire) = slot.take_if(|wire| !wire.fill() && !wire.is_open()) {
                is_closed |= wire.why_closed().kind() == ErrorKind::UnexpectedEof;
                self.route
                    .iter_mut()
                    .filter(|_| side == OURS)
                    .for_each(|route| route.close(describe(&wire.why_closed())));
            }
        }
        is_closed
    }
}
