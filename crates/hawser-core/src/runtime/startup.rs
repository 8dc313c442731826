//! Finding the other ranks of the job, and leaving them.

use std::io;
use std::sync::Arc;

use hawser_boot::{BootError, Launcher, Secret, Settings, Sources};
use hawser_net::shm::{Doorbell, Segment, SegmentKey, SharedMemory, SharedMemoryConfig};
use hawser_net::transport::Transports;
use hawser_net::{BusinessCard, Directory, Endpoint, EndpointConfig, Network, ProcessTable};
use hawser_proto::{Peer, Result, error};
use hawser_sys::process::tell_user;
use hawser_sys::random::random_bytes;
use rustix::process::{Resource, Signal};

use super::gpu_detection::GpuDetection;
use super::progress::ProgressThread;
use super::{Mpi, State, launcher, lock, names, spawn, survival};
use crate::health::{EventAggregator, EventLog, Monitor, final_report};
use crate::{Engine, News};

pub(crate) const DOORBELL_KEY: &str = "doorbell";
const SHM_KEY: &str = "shm";
const ADDRESS_KEY: &str = "address";
/// A dial tries several routes at once, and may cross with the peer's.
const DESCRIPTORS_PER_PEER: u64 = 8;
const SPARE_DESCRIPTORS: u64 = 128;

type Failure = Box<dyn std::error::Error>;

struct LauncherDirectory(&'static Launcher, Arc<ProcessTable>);

impl Directory for LauncherDirectory {
    fn address(&self, peer: Peer) -> io::Result<Vec<u8>> {
        let published = self.0.get(peer.0, &address_key(&self.1)).map_err(|failure| match failure {
            BootError::NotStarted(_) => io::Error::from(io::ErrorKind::WouldBlock),
            BootError::NoSuchKey { .. } if self.0.has_daemon() && self.0.expect(peer.0).is_ok() => {
                io::ErrorKind::WouldBlock.into()
            }
            failure => io::Error::other(failure.to_string()),
        })?;
        let (secret, address): (&Secret, _) =
            published.split_first_chunk().ok_or(io::ErrorKind::InvalidData)?;
        self.1.add_secret(peer, *secret);
        Ok(address.into())
    }

    fn same_node(&self, peer: Peer) -> bool {
        self.0.node_of(peer.0) == self.0.node_of(self.0.rank())
    }

    fn is_supervised(&self) -> bool {
        self.0.has_daemon()
    }

    /// Two on its host, where no firewall is in the way, and one on a third host.
    fn witnesses(&self, peer: Peer) -> Vec<Peer> {
        let (me, node) = (self.0.rank(), |rank| self.0.node_of(rank));
        let others = (peer.0 + 1..self.0.size()).chain(0..peer.0).filter(|rank| *rank != me);
        let third = others.clone().find(|rank| ![node(me), node(peer.0)].contains(&node(*rank)));
        others.filter(|rank| node(*rank) == node(peer.0)).take(2).chain(third).map(Peer).collect()
    }
}

/// With no fence between two starts of MPI, an address from the earlier must not be taken for the later's.
fn address_key(processes: &ProcessTable) -> String {
    format!("{ADDRESS_KEY}.{:x}", processes.job())
}

/// This waits for no other rank.
pub(super) fn join_job() -> std::result::Result<State, Failure> {
    let (sources, launcher) = (Sources::of_process()?, launcher());
    let settings = sources.settings()?;
    if !launcher.has_daemon() && launcher.rank() == 0 {
        sources.misspellings().iter().for_each(|line| tell_user(&format!("hawser: {line}\n")));
    }
    // Batch systems send these to every process of a job, as a warning.
    [Signal::USR1, Signal::USR2].into_iter().for_each(hawser_sys::signals::disarm);
    let shm = settings.transports.shm;
    let (me, size) = (launcher.rank(), launcher.size());
    let neighbours = if shm { launcher.local_ranks() } else { std::slice::from_ref(&me) };
    let single_node = launcher.local_ranks().len() == size as usize;

    let doorbell_number = u64::from_ne_bytes(random_bytes()?);
    let doorbell = Doorbell::open(doorbell_number)?;
    launcher.put(DOORBELL_KEY, doorbell.name())?;
    let endpoint = (neighbours.len() < size as usize)
        .then(|| open_endpoint(&sources, &settings, single_node))
        .transpose()?;
    launcher.put(SHM_KEY, &[shm.into()])?;
    let secret = launcher.secret()?;
    let processes = Arc::new(match launcher.job_id() {
        Some(job) => ProcessTable::with_node_secret(secret, job, size),
        None => ProcessTable::new(secret, size),
    });
    let (mut news, address) = (Vec::new(), endpoint.as_ref().map(Endpoint::address));
    if let Some((endpoint, address)) = endpoint.as_ref().zip(address.as_ref()) {
        news.extend(endpoint.notices().into_iter().map(News::Own));
        launcher.put(&address_key(&processes), &[&secret, &address[..]].concat())?;
    }

    // Ranks with and without shared memory have a server each. A rank opens its own before it looks for the other, so
    // of two that disagree, at least one notices.
    let [key, other_key] =
        [shm, !shm].map(|shm| SegmentKey::new(&secret, &format!("{} {shm}", launcher.node_of(me))));
    let mut server = key.open()?;
    let may_disagree = other_key.is_open();
    let place = neighbours.partition_point(|&rank| rank < me);
    let segment = match server.as_mut() {
        None if neighbours.len() > 1 => Segment::join(doorbell, place, neighbours.len(), key),
        server => Segment::create(doorbell, place, neighbours.len(), server),
    };
    let segment = Arc::new(segment.map_err(|failure| {
        format!("cannot set up shared memory: {failure}. HAWSER_TRANSPORTS=rdma,tcp runs without it")
    })?);
    let progress_thread = ProgressThread::start(segment.clone(), server)?;
    // This enters the first fence under PMI and PMIx. Once that is over, every rank has mapped its host's segment.
    launcher.commit()?;
    if may_disagree {
        check_neighbours_agree(launcher, shm)?;
    }
    let network = endpoint
        .map(|endpoint| start_network(endpoint, &settings, &processes, &segment, &progress_thread))
        .transpose()?;
    let is_oversubscribed = launcher.is_oversubscribed();
    let shm = (neighbours.len() > 1).then(|| {
        SharedMemory::new(SharedMemoryConfig {
            segment: segment.clone(),
            peers: neighbours.iter().copied().map(Peer).collect(),
            single_copy: settings.single_copy,
            // In a job that outlives this rank, a late sender could write to whichever process has its number by then.
            invites_writes: !settings.tolerates_faults && !hawser_sys::sanitizer::is_under_valgrind(),
            is_oversubscribed,
            clock: Box::new(super::wait::clock),
        })
    });
    let mut engine =
        Engine::new(Transports::new(Peer(me), size, shm, network), u64::from_ne_bytes(random_bytes()?));
    engine.comms.publish_in(&super::RANKS);
    engine.comms.set_nodes((0..size).map(|rank| launcher.node_of(rank)).collect());
    if settings.tolerates_faults {
        survival::begin(&mut engine, doorbell_number)?;
    }
    let out_of_band = engine.transports().network().and_then(|network| network.out_of_band());
    hawser_sys::thread::keep_spare_stacks();
    let monitor = Monitor::start(processes.job(), out_of_band, &settings)?;
    let log = EventLog::new(settings.event_log.clone(), processes.job());
    let mut events = EventAggregator::new(launcher, settings.patience, log);
    events.pass_on(news, &mut engine);
    let checker = crate::check::start(&settings, &mut engine);
    let profile = crate::profile::start(&settings, processes.job())?;
    Ok(State {
        engine,
        gpu_detection: GpuDetection::new(&settings),
        segment,
        idleness: Default::default(),
        is_oversubscribed,
        busy_polls: 0,
        fatal: None,
        progress_thread: Some(progress_thread),
        monitor: Some(monitor),
        sleepers: Vec::new(),
        background_work: 0,
        allows_threads: true,
        report: settings.report,
        events,
        waits: profile.is_some().then(crate::profile::waits::Waits::new),
        profile,
        checker,
        processes,
        address,
        sessions: 0,
        parent: None,
    })
}

fn open_endpoint(sources: &Sources, settings: &Settings, single_node: bool) -> io::Result<Endpoint> {
    let launcher = launcher();
    // The program keeps all the descriptors that its limit gave it.
    hawser_sys::limits::raise(Resource::Nofile, SPARE_DESCRIPTORS);
    Endpoint::open(EndpointConfig {
        me: Peer(launcher.rank()),
        local_rank: launcher.local_ranks().partition_point(|&rank| rank < launcher.rank()),
        host: launcher.host_name().into(),
        transports: settings.transports,
        remote_peers: launcher.size() as usize - launcher.local_ranks().len(),
        devices: sources.device_choice(),
        fabric: settings.fabric(),
        ports: settings.tcp_ports.clone(),
        single_node,
        checksums: settings.checksums,
        patience: match sources.outlives_hosts() {
            true => survival::network_patience(settings.patience),
            false => settings.patience,
        },
    })
}

fn start_network(
    mut endpoint: Endpoint,
    settings: &Settings,
    processes: &Arc<ProcessTable>,
    segment: &Arc<Segment>,
    progress_thread: &ProgressThread,
) -> io::Result<Network> {
    let directory = LauncherDirectory(launcher(), processes.clone());
    let limit =
        settings.connections.unwrap_or_else(|| endpoint.connection_limit(launcher().local_ranks().len()));
    let peers = limit.get().min(launcher().size() as usize) as u64;
    hawser_sys::limits::raise(Resource::Nofile, DESCRIPTORS_PER_PEER * peers);
    endpoint.share_adapters(segment.clone());
    let most_promoted = endpoint.most_promoted(limit.get());
    let mut network = endpoint.start(processes.clone(), Arc::new(directory))?;
    network.limit_connections(limit);
    most_promoted.into_iter().for_each(|most| network.promote_busiest(most));
    progress_thread.watch(&network);
    Ok(network)
}

impl Mpi {
    fn last_words(&mut self) -> String {
        // What other ranks have to report may still be in their rings. Their connections may have closed.
        while launcher().rank() == 0 && self.state().poll().unwrap_or(false) {}
        let State { events, report, .. } = self.state();
        events.summary() + &final_report::of_unreceived(events.unreceived(), *report)
    }

    /// Opens the network if the job has needed none so far.
    pub(super) fn own_card(&mut self) -> std::result::Result<BusinessCard, Failure> {
        let state = self.state();
        if state.address.is_none() {
            let sources = Sources::of_process()?;
            let mut settings = sources.settings()?;
            // Two jobs share no memory.
            let hawser_boot::Transports { rdma, ud, ofi, .. } = settings.transports;
            settings.transports.tcp |= !(rdma || ud || ofi);
            let (endpoint, progress_thread) = (
                open_endpoint(&sources, &settings, false)?,
                state.progress_thread.as_ref().expect("MPI is running"),
            );
            let address = endpoint.address();
            state.engine.transports().add_network(start_network(
                endpoint,
                &settings,
                &state.processes,
                &state.segment,
                progress_thread,
            )?);
            state.address = Some(address);
        }
        Ok(state.processes.card(state.address.clone().expect("it has just been set")))
    }
}

fn check_neighbours_agree(launcher: &Launcher, shm: bool) -> std::result::Result<(), Failure> {
    let me = launcher.rank();
    if launcher.is_starting() {
        launcher.fence()?;
    }
    let differs = |&&rank: &&u32| launcher.get(rank, SHM_KEY).is_ok_and(|theirs| theirs != [u8::from(shm)]);
    match launcher.local_ranks().iter().find(differs) {
        Some(&rank) => Err(format!(
            "only one of ranks {} and {} has shm in HAWSER_TRANSPORTS; a host's ranks must agree",
            me.min(rank),
            me.max(rank)
        )
        .into()),
        None => Ok(()),
    }
}

/// Stops the engine, once every rank has come this far.
pub(super) fn leave_job(mut mpi: Mpi) -> Result<()> {
    crate::profile::finish(&mut mpi);
    names::unpublish_all();
    mpi.wait_for(|mpi| Ok((!mpi.holds_decisions()).then_some(())))?;
    spawn::note_connected_children(&mpi);
    mpi.p2p.announce_finalize();
    mpi.wait_for(|mpi| Ok((!mpi.p2p.owes_other_jobs()).then_some(())))?;
    let State { events, engine, .. } = mpi.state();
    if events.send_unreceived(engine) {
        mpi.wait_for(|mpi| Ok((!mpi.p2p.has_unsent()).then_some(())))?;
    }
    let has_last_fence = launcher().has_daemon() || !mpi.tolerates_faults();
    if !has_last_fence {
        mpi.part_from_survivors()?;
    } else if let Some(network) = mpi.transports().network() {
        network.request_acks();
        mpi.wait_for(|engine| {
            Ok(engine.transports().network().is_none_or(|network| network.is_drained()).then_some(()))
        })?;
    }
    let (usage, state) = (mpi.transports().usage(), mpi.state());
    let (progress_thread, reports) =
        (state.progress_thread.take().expect("MPI is finalized once"), state.report);
    let monitor = state.monitor.take().expect("MPI is finalized once");
    drop(mpi);

    progress_thread.finish();
    monitor.finish();
    let leave = || -> std::result::Result<(), Failure> {
        let launcher = launcher();
        final_report::publish(launcher, &usage)?;
        // The progress thread answers slower ranks until all are drained.
        if has_last_fence {
            launcher.last_fence()?;
        }
        progress_thread.stop();
        monitor.stop();
        tell_user(&lock()?.last_words());
        if reports && has_last_fence && launcher.rank() == 0 {
            tell_user(&final_report::collect(launcher)?);
        }
        Ok(launcher.finalize()?)
    };
    let outcome = leave().map_err(|failure| error!(Other, "{failure}"));
    *lock()?.0.0 = None;
    outcome
}
