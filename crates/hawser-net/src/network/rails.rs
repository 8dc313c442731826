//! The rails by number. Ports come and go while a job runs, and a number always means the same port.

use std::ops::{Index, IndexMut};
use std::time::Duration;

use super::Network;
use crate::rail::{Rail, device_removed};

pub(super) struct Rails(Vec<Option<Box<dyn Rail>>>);

impl Rails {
    pub fn new(rails: Vec<Box<dyn Rail>>) -> Self {
        Self(rails.into_iter().map(Some).collect())
    }

    pub fn get_mut(&mut self, index: usize) -> Option<&mut Box<dyn Rail>> {
        self.0.get_mut(index)?.as_mut()
    }

    #[inline]
    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut Box<dyn Rail>> {
        self.0.iter_mut().flatten()
    }

    #[inline]
    pub fn numbered(&mut self) -> impl Iterator<Item = (usize, &mut Box<dyn Rail>)> {
        self.0.iter_mut().enumerate().filter_map(|(index, rail)| Some((index, rail.as_mut()?)))
    }
}

impl Index<usize> for Rails {
    type Output = Box<dyn Rail>;

    fn index(&self, index: usize) -> &Self::Output {
        self.0[index].as_ref().expect("a rail outlives its paths")
    }
}

impl IndexMut<usize> for Rails {
    #[inline]
    fn index_mut(&mut self, index: usize) -> &mut Self::Output {
        self.get_mut(index).expect("a rail outlives its paths")
    }
}

impl Network {
    /// Moves every link off the rail that has this number, and gives the number to `new`.
    pub(super) fn replace_rail(&mut self, index: usize, new: Option<Box<dyn Rail>>, now: Duration) {
        for peer in
            self.state.links.peers_where(|link| link.path.as_ref().is_some_and(|path| path.rail == index))
        {
            self.path_failed(peer, &device_removed(), now);
        }
        self.finish_fences(|fencing| fencing.rail == index);
        // The device cannot go while it has registrations.
        self.state.regions.forget_rail(index);
        let grants = self.state.transfers.offers.values_mut().flat_map(|offered| &mut offered.grants);
        for grant in grants.filter(|grant| grant.path.is_some_and(|(rail, _)| usize::from(rail) == index)) {
            grant.registration = None;
        }
        let (rails, wait_set) = (&mut self.rails.0, self.wait_set.as_ref());
        rails.resize_with(rails.len().max(index + 1), || None);
        if let Some((wait_set, fd)) = wait_set.zip(rails[index].as_ref().and_then(|old| old.wait_fd())) {
            wait_set.unwatch(fd);
        }
        if let Some(old) = rails[index].take() {
            self.connector.dispose(vec![Box::new(old)]);
        }
        // A rail that cannot wake us is left out. Its probes then never complete, so dials skip it.
        rails[index] = new.filter(|new| {
            wait_set.zip(new.wait_fd()).is_none_or(|(wait_set, fd)| wait_set.watch(fd).is_ok())
        });
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicU64, Ordering};
    use std::sync::{Arc, Mutex};

    use hawser_proto::frame::{Header, Kind, Lengths, Seq, Sums};
    use hawser_proto::{Error, Peer};
    use zerocopy::IntoBytes;

    use super::*;
    use crate::places::Places;
    use crate::rail::{Connector, ConnectorEvent, DialResult, NewPath};
    use crate::route::{Dial, Purpose, Route};
    use crate::sim::{Script, Simulator};
    use crate::{Notice, Sink};

    const PEER: Peer = Peer(1);

    /// A connector whose events the test supplies.
    #[derive(Clone, Default)]
    struct Manual {
        dials: Arc<Mutex<Vec<Dial>>>,
        events: Arc<Mutex<Vec<ConnectorEvent>>>,
        disposed: Arc<Mutex<Vec<Box<dyn Send>>>>,
    }

    impl Connector for Manual {
        fn dial(&mut self, dial: Dial) {
            self.dials.lock().unwrap().push(dial);
        }

        fn has_events(&self) -> bool {
            !self.events.lock().unwrap().is_empty()
        }

        fn take_events(&mut self) -> Vec<ConnectorEvent> {
            std::mem::take(&mut self.events.lock().unwrap())
        }

        fn dispose(&mut self, resources: Vec<Box<dyn Send>>) {
            self.disposed.lock().unwrap().extend(resources);
        }
    }

    impl Sink for Manual {
        fn frame(&mut self, _: Peer, _: &[u8]) {}
        fn offer_done(&mut self, _: u64) {}
        fn pull_done(&mut self, _: u64) {}
        fn notice(&mut self, _: Notice) {}

        fn peer_failed(&mut self, _: Peer, error: Error) {
            panic!("{error}");
        }
    }

    /// Unlike the simulator's, its clock moves within a poll.
    fn network(rail: &Script, connector: &Manual) -> Network {
        let ticks = AtomicU64::new(0);
        let clock = Box::new(move || Duration::from_nanos(ticks.fetch_add(1, Ordering::Relaxed)));
        let (rails, connector) = (vec![Box::new(rail.clone()) as _], Box::new(connector.clone()));
        Network::new(Peer(0), rails, connector, Simulator::PATIENCE, clock, None)
    }

    #[test]
    fn a_device_that_is_removed_under_a_path_and_a_crossed_dial_costs_one_more_dial() {
        let (rail, mut connector) = (Script::default(), Manual::default());
        let mut network = network(&rail, &connector);
        network.send(PEER, &[1], None).unwrap();
        let own = connector.dials.lock().unwrap().pop().unwrap();
        let (route, device) = (Route::rdma("a", "a"), "a".into());
        let theirs = NewPath { peer: PEER, incarnation: 2, rail: 0, connection: Box::new(()), route, device };
        connector
            .events
            .lock()
            .unwrap()
            .push(ConnectorEvent::Accepted(theirs, Some(Places::default().take(PEER))));
        network.poll(&mut connector);
        let ack = Header {
            kind: Kind::Ack,
            ack_now: false,
            lengths: Lengths::new(0, 0),
            seq: Seq(0),
            ack: Seq(1),
            sums: Sums::NONE,
        };
        rail.say(PEER, ack.as_bytes().into());
        network.poll(&mut connector);
        network.send(PEER, &[2], None).unwrap();

        let failed = DialResult::not_attempted(PEER, own.purpose, device_removed().to_string());
        let removal = ConnectorEvent::Rail { index: 0, rail: None };
        connector.events.lock().unwrap().extend([removal, ConnectorEvent::Dialled(Box::new(failed))]);
        network.poll(&mut connector);
        assert!(network.arm().is_some(), "nothing will dial again");
    }

    #[test]
    fn a_failback_that_loses_to_a_crossed_dial_is_tried_again_at_once() {
        let (rail, mut connector) = (Script::default(), Manual::default());
        let mut network = network(&rail, &connector);
        let rdma = Route::rdma("a", "a");
        let tcp = Route::Tcp { to: [10, 0, 0, 1].into(), interface: None, small_packets: false };
        network.state.links.entry(PEER).host = Some("far".into());
        network.health.mark_down("far", &rdma, Duration::ZERO);
        network.send(PEER, &[1], None).unwrap();
        let own = connector.dials.lock().unwrap().pop().unwrap();
        let path = |incarnation, route: &Route| {
            let (route, device) = (route.clone(), "a".into());
            NewPath { peer: PEER, incarnation, rail: 0, connection: Box::new(()), route, device }
        };
        let theirs =
            ConnectorEvent::Accepted(path(own.incarnation - 1, &rdma), Some(Places::default().take(PEER)));
        let ours = DialResult {
            routes: vec![rdma.clone(), tcp.clone()],
            obstacle: None,
            path: Some(path(own.incarnation, &tcp)),
            ..DialResult::not_attempted(PEER, own.purpose, String::new())
        };
        connector.events.lock().unwrap().extend([theirs, ConnectorEvent::Dialled(Box::new(ours))]);
        network.poll(&mut connector);
        network.fail_back_if_due(PEER, Duration::from_millis(1));
        let retry = connector.dials.lock().unwrap().pop().map(|dial| dial.purpose);
        assert!(matches!(&retry, Some(Purpose::Failback { to }) if *to == [rdma]), "{retry:?}");
    }

    #[test]
    fn a_removed_device_is_not_closed_on_the_thread_that_polls() {
        let (rail, mut connector) = (Script::default(), Manual::default());
        let mut network = network(&rail, &connector);
        connector.events.lock().unwrap().push(ConnectorEvent::Rail { index: 0, rail: None });
        network.poll(&mut connector);
        assert_eq!(connector.disposed.lock().unwrap().len(), 1);
    }
}
