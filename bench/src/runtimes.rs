//! The MPIs that take part, and the best-known way to start each on each transport.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Suite {
    /// Two ranks over shared memory.
    Shm,
    /// Two ranks over TCP on loopback.
    Tcp,
    /// The patterns that applications use, with data that is written and read, on two ranks over shared memory.
    Everyday,
    /// Those of them that need no window, over TCP on loopback.
    EverydayTcp,
    /// Long messages and windows in memory from MPI_Alloc_mem, on two ranks over shared memory.
    AllocMem,
    /// The Rust API beside C, both on Hawser.
    Rust,
    /// Eight ranks on two cores.
    Crowded,
    /// The same with 32.
    #[value(name = "crowded-32")]
    Crowded32,
    /// Two ranks with several threads on two cores. Each thread has a communicator of its own.
    Threads,
    /// Two ranks that write and read a file in the page cache.
    Files,
    /// A job of two ranks that does nothing, from start to finish.
    Start,
    /// The same with 256 ranks, and the memory that each takes.
    BigStart,
    /// Counts between hosts that are network namespaces, and checks every result. It needs root. On 4x16, 7x9 and
    /// 4x8:round-robin: the bytes that leave the busiest host in each collective and constructor, beside the fewest
    /// possible and Open MPI 5's. On 8x56: dials after a first call, and the most connections of a rank. On one host:
    /// the memory of 256 ranks after all-to-alls.
    Counts,
    /// Times five collectives, short and long, beside Open MPI 5, on 4x8 namespaces whose links tbf limits. It needs
    /// root.
    SlowLinks,
    /// Two ranks over one Soft-RoCE rail in the lab. It needs root, and runs only when named.
    Rdma,
    /// Two ranks over one rail of the model fabric's mlx5-ib, beside UCX's rc_verbs, with the adapters' counts for each
    /// operation. It needs root, and runs only when named.
    Model,
    /// Two ranks over libfabric's tcp provider within one network namespace, beside Open MPI 5's and MPICH 5's ways to
    /// use it. It needs root, and runs only when named.
    Ofi,
    /// NetPIPE over shared memory, at every size, and a plot of it. This and the next four run only when named.
    Netpipe,
    /// Every benchmark and size of IMB-MPI1. Its binary is built for MPICH: see --imb-open-mpi.
    Imb,
    /// The same for IMB-NBC.
    ImbNbc,
    /// The same for IMB-RMA.
    ImbRma,
    /// Debian's LAMMPS, hpcc, GROMACS and Quantum ESPRESSO on two ranks, from start to finish, beside the Open MPI that
    /// they are built for.
    Applications,
}

#[derive(Clone, Copy, PartialEq)]
enum Family {
    Hawser,
    /// With the options that choose its messaging layer.
    OpenMpi(&'static str),
    Mpich,
    /// With libfabric under it.
    MpichOfi,
}

/// It comes last, and is no peer.
pub const BASELINE: &str = "baseline";
/// The machine with no MPI. It comes after the peers.
pub const BARE: &str = "bare";
pub const DEBIANS_OPEN_MPI: &str = "Open MPI 4";

const OB1: Family = Family::OpenMpi("--mca pml ob1");
const OB1_NO_CMA: Family = Family::OpenMpi("--mca pml ob1 --mca smsc ^cma");
const OFI_MTL: Family = Family::OpenMpi("--mca pml cm --mca mtl ofi --mca mtl_ofi_provider_include tcp");
const UCX: Family = Family::OpenMpi("--mca pml ucx --mca pml_ucx_tls any --mca pml_ucx_devices any");

pub struct Runtime {
    pub name: &'static str,
    family: Family,
    launcher: PathBuf,
    program: PathBuf,
}

/// Builds the cases for Hawser, which comes first, and for each peer.
pub fn build(
    hawser: &Path,
    baseline: Option<&Path>,
    [open_mpi_5, mpich_5]: [Option<&Path>; 2],
    source: &Path,
    out: &Path,
) -> Result<Vec<Runtime>> {
    let in_tree = |tree: &Path| (tree.join("bin/mpicc"), tree.join("bin/mpirun"));
    let debian = |name: &str| (format!("mpicc.{name}").into(), format!("mpirun.{name}").into());
    let mut wanted =
        vec![("Hawser", Family::Hawser, in_tree(hawser)), (DEBIANS_OPEN_MPI, OB1, debian("openmpi"))];
    if let Some(tree) = open_mpi_5 {
        wanted.extend(
            [("Open MPI 5", OB1), ("5, no CMA", OB1_NO_CMA), ("5 + UCX", UCX), ("5 + OFI", OFI_MTL)]
                .map(|(name, family)| (name, family, in_tree(tree))),
        );
    }
    wanted.push(("MPICH 4", Family::Mpich, debian("mpich")));
    wanted.extend(mpich_5.map(|tree| ("MPICH 5", Family::MpichOfi, in_tree(tree))));
    wanted.extend(baseline.map(|tree| (BASELINE, Family::Hawser, in_tree(tree))));
    let compile = |(index, (name, family, (compiler, launcher))): (usize, (_, _, (PathBuf, _)))| {
        let program = out.join(format!("cases-{index}"));
        let mut command = Command::new(&compiler);
        command
            .envs([("OMPI_CC", "cc"), ("MPICH_CC", "cc")])
            .args(["-O2", "-ftree-vectorize", "-pthread", "-Wall", "-Werror", "-o"])
            .arg(&program)
            .arg(source);
        // Its wrapper records no path to its library.
        if let Some(tree) = mpich_5.filter(|_| family == Family::MpichOfi) {
            command.args(["-Xlinker", "-rpath", "-Xlinker"]).arg(tree.join("lib"));
        }
        let status = command.status().with_context(|| format!("cannot run {}", compiler.display()))?;
        ensure!(status.success(), "the benchmark does not build with {name}");
        Ok(Runtime { name, family, launcher, program })
    };
    wanted.into_iter().enumerate().map(compile).collect()
}

/// The same command, run on the lab's first node.
pub fn in_lab(lab: &Path, command: &Command) -> Result<Command> {
    let words = [command.get_program()].into_iter().chain(command.get_args());
    let line = shlex::bytes::try_join(words.map(OsStrExt::as_bytes))?;
    let mut remote = Command::new(lab);
    remote.args(["exec", "node0"]).arg(OsStr::from_bytes(&line));
    Ok(remote)
}

/// The same command, in a namespace of its own with one interface. Open MPI's libfabric path refuses loopback's.
pub fn with_interface(command: &Command) -> Command {
    const SET_UP: &str = "ip link add data0 type veth && ip address add 10.0.0.1/24 dev data0 && \
                          for name in lo veth0 data0; do ip link set $name up; done && exec \"$@\"";
    let mut isolated = Command::new("unshare");
    isolated.args(["--net", "sh", "-c", SET_UP, "sh"]).arg(command.get_program()).args(command.get_args());
    isolated
}

/// The same command, run on the first host of a model fabric of its own.
pub fn on_model(fabric: &Path, open_mpi_5: Option<&Path>, command: &Command) -> Command {
    let mut modelled = Command::new(fabric);
    modelled.args(["--profile", "mlx5-ib", "--rails", "1"]);
    if let Some(library) =
        open_mpi_5.map(|tree| tree.join("lib/libibverbs.so.1")).filter(|file| file.exists())
    {
        modelled.arg("--cover").arg(library);
    }
    modelled.arg("--").arg(command.get_program()).args(command.get_args());
    modelled
}

impl Runtime {
    /// `None` where this runtime has nothing to add.
    pub fn command(&self, suite: Suite) -> Option<Command> {
        self.command_for(suite, &self.program)
    }

    pub fn is_mpich(&self) -> bool {
        self.family == Family::Mpich
    }

    pub fn is_open_mpi(&self) -> bool {
        matches!(self.family, Family::OpenMpi(_))
    }

    pub fn command_for(&self, suite: Suite, program: &Path) -> Option<Command> {
        let (ranks, suite) = match suite {
            Suite::Everyday | Suite::Files | Suite::AllocMem | Suite::Rust => ("2", Suite::Shm),
            Suite::ImbNbc | Suite::ImbRma => ("2", Suite::Imb),
            Suite::EverydayTcp => ("2", Suite::Tcp),
            Suite::Crowded => ("8", suite),
            Suite::Crowded32 => ("32", Suite::Crowded),
            Suite::BigStart => ("256", suite),
            _ => ("2", suite),
        };
        let options = match (self.family, suite) {
            (Family::Hawser, Suite::Ofi) => "-x HAWSER_TRANSPORTS=ofi -x LD_LIBRARY_PATH",
            (OFI_MTL, Suite::Ofi) => "",
            (Family::MpichOfi, Suite::Ofi) => {
                "-bind-to core -genv MPIR_CVAR_NOLOCAL 1 -genv MPIR_CVAR_CH4_NETMOD ofi"
            }
            (_, Suite::Ofi) | (OFI_MTL | Family::MpichOfi, _) => return None,
            // It only spins, which makes it hundreds of times slower with more ranks than cores.
            (Family::Mpich, Suite::Crowded | Suite::Threads) => return None,
            (Family::OpenMpi(_), Suite::Threads) => "--mca mpi_yield_when_idle 1",
            (OB1_NO_CMA, Suite::Tcp | Suite::Start | Suite::BigStart) => return None,
            // Its ranks spin while they wait for each other.
            (Family::Mpich | UCX, Suite::BigStart) => return None,
            (Family::Hawser, Suite::Rdma) => "-H node0,node1 -x HAWSER_DEVICES=rxe0:1",
            (UCX, Suite::Rdma) => "-H node0,node1 -x UCX_NET_DEVICES=rxe0:1",
            (Family::Hawser, Suite::Model) => "-H node0,node1 --bind-to none",
            (UCX, Suite::Model) => {
                "-H node0,node1 --bind-to none --mca plm_ssh_agent model-agent --mca osc ucx \
                 -x UCX_TLS=rc_verbs,ud_verbs,self"
            }
            // Of the peers, only UCX uses verbs.
            (_, Suite::Rdma | Suite::Model) => return None,
            (Family::Hawser, Suite::Tcp) => "-x HAWSER_TRANSPORTS=tcp",
            (Family::Hawser, Suite::Crowded | Suite::BigStart) => "--oversubscribe",
            (UCX, Suite::Tcp) => "-x UCX_TLS=tcp,self -x UCX_NET_DEVICES=lo",
            (Family::OpenMpi(_), Suite::Tcp) => "--mca btl self,tcp --mca btl_tcp_if_include lo",
            (Family::OpenMpi(_), Suite::Crowded | Suite::BigStart) => {
                "--oversubscribe --mca mpi_yield_when_idle 1"
            }
            (Family::Mpich, Suite::Tcp) => {
                "-bind-to core -genv MPIR_CVAR_NOLOCAL 1 -genv UCX_TLS tcp,self -genv UCX_NET_DEVICES lo"
            }
            (Family::Mpich, _) => "-bind-to core",
            _ => "",
        };
        let mut command = Command::new("timeout");
        command.arg("300");
        if suite == Suite::Crowded {
            command.args(["taskset", "--cpu-list", "0,1"]);
        }
        command.arg(&self.launcher);
        if let Family::OpenMpi(layer) = self.family {
            command.arg("--allow-run-as-root").args(layer.split_whitespace());
        }
        command.args(options.split_whitespace()).args(["-n", ranks]);
        // A binary that was built elsewhere has to be shown the peer's library.
        let library = match (self.family, suite) {
            (Family::Mpich, Suite::Imb) => program.parent().map(Path::to_path_buf),
            (Family::OpenMpi(_), Suite::Netpipe | Suite::Imb) => {
                self.launcher.ancestors().nth(2).map(|tree| tree.join("lib"))
            }
            _ => None,
        };
        command.envs(library.map(|folder| ("LD_LIBRARY_PATH", folder))).arg(program);
        Some(command)
    }
}
