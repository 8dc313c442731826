//! The one table of `HAWSER_*` settings. It feeds the parser, `mpirun`'s check, `MPI_T` and `hawser info`.

mod assignments;
mod devices;
mod peers;
mod sources;
#[cfg(test)]
mod tests;
mod value;

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::num::NonZeroUsize;
use std::sync::Mutex;
use std::time::Duration;

pub use self::assignments::read_assignments;
pub use self::devices::{Device, DeviceChoice, DeviceList};
pub use self::peers::REFUSED_PML;
pub use self::sources::{Origin, Sources, read_text};
use self::value::{Auto, TraceLength, Value};
pub use self::value::{
    Checksums, EventSink, InitialErrhandler, OnDeadlock, OnMistake, PortRange, Transports, is_off,
};
use crate::BootError;

pub struct Setting {
    pub name: &'static str,
    pub default: &'static str,
    pub help: &'static str,
    check: fn(&str) -> Result<(), String>,
}

/// What the program has set through the tool interface, which comes before the environment.
static WRITTEN: Mutex<BTreeMap<OsString, OsString>> = Mutex::new(BTreeMap::new());

fn written() -> BTreeMap<OsString, OsString> {
    WRITTEN.lock().unwrap().clone()
}

impl Setting {
    /// The value that is in effect in this process.
    pub fn value(&self) -> String {
        Sources::of_process().unwrap_or_default().resolve(self).0
    }

    pub fn set(&self, value: &str) -> Result<(), String> {
        (self.check)(value.trim())?;
        WRITTEN.lock().unwrap().insert(self.name.into(), value.into());
        Ok(())
    }

    fn read<T: Value>(&self, sources: &Sources) -> Result<T, BootError> {
        let (value, origin) = sources.resolve(self);
        let place = origin.and_then(|origin| origin.file).map(|file| format!(" in {}", file.display()));
        T::parse(&value).map_err(|reason| BootError::BadSetting {
            name: self.name,
            value,
            place: place.unwrap_or_default(),
            reason,
        })
    }
}

macro_rules! settings {
    ($($field:ident: $kind:ty = $name:literal, $default:literal, $help:literal;)*) => {
        #[derive(Clone, Debug, PartialEq)]
        pub struct Settings {
            $(#[doc = $help] pub $field: $kind,)*
        }

        pub const SETTINGS: &[Setting] = &[$(Setting {
            name: $name,
            default: $default,
            help: $help,
            check: |text| <$kind as Value>::parse(text).map(drop),
        },)*];

        impl Settings {
            fn read(sources: &Sources) -> Result<Settings, BootError> {
                let mut rows = SETTINGS.iter();
                Ok(Settings { $($field: rows.next().expect("each field has a row").read(sources)?,)* })
            }
        }
    };
}

settings! {
    report: bool = "HAWSER_REPORT", "0",
        "Print, once per job, the transports and devices used and the bytes that each carried, and any messages that nobody received.";
    profile: String = "HAWSER_PROFILE", "",
        "The folder in which ranks record where their time goes, for hawser report.";
    profile_trace: TraceLength = "HAWSER_PROFILE_TRACE", "0",
        "How many of each rank's first calls a profile also keeps one by one, for hawser report --trace. At most 1,000,000.";
    check: OnMistake = "HAWSER_CHECK", "0",
        "Look for the program's MPI mistakes. With 1 the first ends the job, and with warn each is printed once and the job goes on.";
    check_handles: bool = "HAWSER_CHECK_HANDLES", "0",
        "Let HAWSER_CHECK also report communicators, datatypes, groups, operations and windows that are not freed, which the standard allows.";
    event_log: EventSink = "HAWSER_EVENT_LOG", "",
        "Where link events also go, as JSON lines: the absolute path of a folder, syslog, or syslog:SOCKET.";
    transports: Transports = "HAWSER_TRANSPORTS", "shm,rdma,tcp",
        "The transports that ranks may use, within one host too: any list of shm, rdma, ud, ofi and tcp. With ud a job of any size starts on RDMA datagrams, and ofi allows any provider of libfabric.";
    devices: DeviceList = "HAWSER_DEVICES", "all",
        "The RDMA ports and TCP interfaces or subnets that ranks may use; after a ^, those that they may not.";
    single_copy: bool = "HAWSER_SINGLE_COPY", "1",
        "Let the ranks of a host copy long messages straight between their buffers, where that is faster.";
    connections: Option<NonZeroUsize> = "HAWSER_CONNECTIONS", "auto",
        "How many network connections a rank keeps before it closes the least recently used. Auto is its share of what the host and its adapters can hold.";
    patience: Duration = "HAWSER_PATIENCE", "1000",
        "For how many seconds to keep trying when no path leads to a host, or a host does not start, before the job is ended. From 1 to 1,000,000. With fault tolerance or restarts the default is 60, after which the host counts as lost.";
    checksums: Checksums = "HAWSER_CHECKSUMS", "auto",
        "Which traffic between ranks carries a checksum: auto, all or off. Auto leaves out RDMA connections and libfabric's hardware providers, whose adapters have a CRC of their own.";
    tolerates_faults: bool = "HAWSER_FAULT_TOLERANCE", "0",
        "Whether the job goes on when ranks or hosts die, for a program that uses MPIX_Comm_shrink and its kin.";
    on_deadlock: OnDeadlock = "HAWSER_DEADLOCK", "end",
        "What to do about a proven deadlock: end the job, only warn, or off.";
    initial_errhandler: InitialErrhandler = "HAWSER_INITIAL_ERRHANDLER", "mpi_errors_are_fatal",
        "The error handler that a program starts with: mpi_errors_are_fatal, mpi_errors_abort or mpi_errors_return.";
    gid_index: Auto<255> = "HAWSER_GID_INDEX", "auto",
        "The entry of each RoCE port's GID table to use, in place of the one that suits each peer.";
    partition: Auto<0xffff> = "HAWSER_PARTITION", "auto",
        "The InfiniBand partition key to use, in place of the first that two ports share.";
    service_level: Auto<15> = "HAWSER_SERVICE_LEVEL", "0",
        "The service level of RDMA traffic.";
    traffic_class: Auto<255> = "HAWSER_TRAFFIC_CLASS", "auto",
        "The traffic class of RoCE and routed InfiniBand traffic: four times the DSCP, plus the ECN bits. Auto is 0, but on RoCE v2 the port's global class or else 106.";
    retry_timeout: Auto<31> = "HAWSER_RETRY_TIMEOUT", "auto",
        "An adapter repeats a packet after 4.096 microseconds times 2 to this power, or never with 0. Auto is 18, about a second, and 14 on Soft-RoCE.";
    retry_count: Auto<7> = "HAWSER_RETRY_COUNT", "7",
        "How often an adapter repeats a packet before it gives the connection up. Soft-RoCE gets 6 at most, since it takes 7 as for ever.";
    gpu: bool = "HAWSER_GPU", "1",
        "Whether buffers may be in the memory of a CUDA or ROCm driver that the program has loaded.";
    gpu_ipc: bool = "HAWSER_GPU_IPC", "1",
        "Whether ranks of one host copy long messages straight between their GPUs.";
    gpu_rdma: bool = "HAWSER_GPU_RDMA", "1",
        "Whether RDMA adapters are asked to register GPU memory.";
    tcp_ports: PortRange = "HAWSER_TCP_PORTS", "any",
        "The range, such as 50000-50999, that ranks, daemons and mpirun listen in. Each of them on a host needs a port.";
    grace: Option<Duration> = "HAWSER_GRACE", "auto",
        "How many seconds ranks have to save their work when a signal or the time limit ends the job. Auto is 3, and no limit after SIGTERM.";
    fails_fast: bool = "HAWSER_FAIL_FAST", "1",
        "Whether a process that exits with an error, and has not called MPI_Init, ends the rest of its job.";
    swap: bool = "HAWSER_SWAP", "1",
        "Whether a program that was built for another MPI is put on Hawser. With 0 it is left alone, and so is all that it starts.";
    agent: String = "HAWSER_AGENT", "auto",
        "The command that mpirun calls, with a host and a command, to reach that host. auto is the batch system's own, or else ssh.";
    fan_out: NonZeroUsize = "HAWSER_FAN_OUT", "32",
        "How many hosts one host logs in to, and takes reports from. Beyond that, the job's hosts form a tree.";
    pmix: String = "HAWSER_PMIX", "libpmix.so.2",
        "The library through which ranks join a job that a PMIx launcher has started.";
    site_file: String = "HAWSER_SITE_FILE", "",
        "The file of the site's defaults, in place of etc/hawser.conf in Hawser's tree or else /etc/hawser.conf.";
}

/// What the user has chosen for RDMA connections.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Fabric {
    pub gid_index: Option<u8>,
    pub partition: Option<u16>,
    pub service_level: u8,
    pub traffic_class: Option<u8>,
    pub retry_timeout: Option<u8>,
    pub retry_count: Option<u8>,
}

impl Settings {
    /// Reads them from this process's environment and files.
    pub fn from_env() -> Result<Settings, BootError> {
        Sources::of_process()?.settings()
    }

    pub fn fabric(&self) -> Fabric {
        Fabric {
            gid_index: self.gid_index.0.map(|index| index as u8),
            partition: self.partition.0,
            service_level: self.service_level.0.unwrap_or(0) as u8,
            traffic_class: self.traffic_class.0.map(|class| class as u8),
            retry_timeout: self.retry_timeout.0.map(|power| power as u8),
            retry_count: self.retry_count.0.map(|count| count as u8),
        }
    }
}

impl Default for Settings {
    fn default() -> Settings {
        Sources::default().settings().expect("every default in the table parses")
    }
}
