//! The suites that run between hosts, which are network namespaces on one bridge.
//!
//! Launchers use one network and MPI another, so that only MPI's bytes are counted or limited. `collectives.c` makes
//! the calls, checks their results and takes the figures.

mod counts;
mod floor;
mod layout;
mod slow_links;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use hawser_tests::{Cluster, NETWORKS};

use self::layout::Layout;
use crate::runtimes::Suite;

/// `collectives.c` reads this interface's counters.
const DATA_NETWORK: &str = NETWORKS[1];
const JOB_DEADLINE_SECONDS: u64 = 900;

const HAWSER_OPTIONS: &str = "--oversubscribe";
const OPEN_MPI_OPTIONS: &str = "--allow-run-as-root --mca pml ob1 --mca btl self,sm,tcp --mca osc ^ucx \
    --mca mpi_yield_when_idle 1 --prtemca oob_tcp_if_include mgmt --prtemca plm_ssh_no_tree_spawn 1";

#[derive(clap::Args)]
#[command(next_help_heading = "Options of counts and slow-links")]
pub struct ClusterOptions {
    /// HOSTSxRANKS, or HOSTSxRANKS:round-robin, on which to count bytes or to time; may be repeated
    #[arg(long = "layout")]
    layouts: Vec<Layout>,
    /// Where to count dials and connections
    #[arg(long, default_value = "8x56")]
    dial_layout: Layout,
    /// The ranks on the host whose memory is counted
    #[arg(long, default_value_t = 256, value_parser = clap::value_parser!(u32).range(1..))]
    memory_ranks: u32,
    /// What each slow link carries either way, in megabits a second
    #[arg(long, default_value_t = 100, value_parser = clap::value_parser!(u32).range(1..))]
    megabits: u32,
}

/// Prints a suite's tables as they come.
pub fn run(suite: Suite, options: &crate::Options) -> Result<()> {
    if !rustix::process::geteuid().is_root() {
        eprintln!("bench: the suite {suite:?} is left out: network namespaces need root");
        return Ok(());
    }
    let out = fs::canonicalize(&options.out)?;
    fs::write(out.join("collectives.c"), include_str!("../../collectives.c"))?;
    let hawser = Mpi::build("Hawser", &options.hawser, HAWSER_OPTIONS, &out)?;
    let peer = options.open_mpi_5.as_ref().map(|tree| Mpi::build("Open MPI 5", tree, OPEN_MPI_OPTIONS, &out));
    match (suite, peer.transpose()?) {
        (Suite::Counts, peer) => counts::run(&hawser, peer.as_ref(), options)?,
        (_, Some(peer)) => slow_links::run([&hawser, &peer], options)?,
        (_, None) => eprintln!("bench: the suite {suite:?} is left out: it needs Open MPI 5 as its peer"),
    }
    Ok(())
}

impl ClusterOptions {
    fn layouts_or<'a>(&'a self, usual: &'a [Layout]) -> &'a [Layout] {
        if self.layouts.is_empty() { usual } else { &self.layouts }
    }
}

/// A call of `collectives.c`, with the bytes of its block or vector.
#[derive(Clone, PartialEq)]
struct Case {
    name: String,
    bytes: usize,
}

impl Case {
    fn new(name: &str, bytes: usize) -> Self {
        Self { name: name.into(), bytes }
    }

    /// Those that `--case` names, or else the usual ones.
    fn chosen(named: &[String], usual: impl IntoIterator<Item = Self>) -> Result<Vec<Self>> {
        let parse = |case: &String| {
            let (name, bytes) = case.split_once(':').unwrap_or((case, "0"));
            let (bytes, grain) = (bytes.parse::<usize>().context(case.clone())?, floor::grain(name));
            ensure!(bytes % grain == 0, "{case}: the bytes must be a multiple of {grain}");
            Ok(Self::new(name, bytes))
        };
        if named.is_empty() { Ok(usual.into_iter().collect()) } else { named.iter().map(parse).collect() }
    }
}

impl std::fmt::Display for Case {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.pad(&format!("{}:{}", self.name, self.bytes))
    }
}

/// An MPI, with `collectives.c` built for it.
struct Mpi {
    name: &'static str,
    launcher: PathBuf,
    options: &'static str,
    program: PathBuf,
}

impl Mpi {
    fn build(name: &'static str, tree: &Path, options: &'static str, out: &Path) -> Result<Self> {
        let (bin, program) =
            (fs::canonicalize(tree)?.join("bin"), out.join(name.replace(' ', "-") + "-collectives"));
        let mut compiler = Command::new(bin.join("mpicc"));
        compiler.env("OMPI_CC", "cc").args(["-O2", "-Wall", "-Werror", "-o"]).arg(&program);
        let status = compiler.arg(out.join("collectives.c")).status().context("cannot run mpicc")?;
        ensure!(status.success(), "collectives.c does not build with {name}");
        Ok(Self { name, launcher: bin.join("mpirun"), options, program })
    }
}

/// The namespaces of one layout.
struct Hosts {
    cluster: Cluster,
    layout: Layout,
}

impl Hosts {
    fn new(layout: Layout) -> Result<Self> {
        let cluster =
            Cluster::new("the suites between hosts", layout.hosts).context("cannot make namespaces")?;
        Ok(Self { cluster, layout })
    }

    /// Runs one job, and returns the figures of each case. `mode` and `calls` are those of `collectives.c`.
    fn measure<const N: usize>(
        &self,
        mpi: &Mpi,
        mode: &str,
        calls: u32,
        cases: &[Case],
    ) -> Result<Vec<[f64; N]>> {
        let (layout, gate) = (self.layout, mpi.program.with_extension("gate"));
        eprintln!("{layout}: {}, {mode}", mpi.name);
        fs::write(&gate, "")?;
        let slots =
            Vec::from_iter((0..layout.hosts).map(|host| format!("{}:{}", Cluster::name(host), layout.ranks)));
        let job = self
            .cluster
            .on(0, &mpi.launcher)
            .args(mpi.options.split_whitespace())
            .args(["-H", &slots.join(","), "-n", &layout.size().to_string(), "--bind-to", "none"])
            .args(["--map-by", if layout.is_round_robin { "node" } else { "slot" }])
            .args(["--mca", "btl_tcp_if_include", DATA_NETWORK, "--mca", "plm_rsh_agent"])
            .args([&self.cluster.agent(), &mpi.program, &gate])
            .args([mode, &calls.to_string()])
            .args(cases.iter().map(Case::to_string));
        let outcome = job.deadline(JOB_DEADLINE_SECONDS).run();
        ensure!(outcome.status == 0, "{} failed on {layout}:\n{}", mpi.name, outcome.transcript);

        let figures = |label: &str| {
            let line = outcome.stdout.lines().find_map(|line| line.strip_prefix(label)?.strip_prefix(' '))?;
            line.split(' ').map(|figure| figure.parse().ok()).collect::<Option<Vec<f64>>>()
        };
        let placement = (0..layout.size()).map(|rank| layout.host_of(rank) as f64).collect();
        ensure!(figures("hosts") == Some(placement), "{} did not place the ranks as {layout}", mpi.name);
        let of_case = |case: &Case| figures(&case.to_string())?.try_into().ok();
        cases.iter().map(of_case).collect::<Option<_>>().context(outcome.transcript.clone())
    }
}

fn verdict(holds: bool) -> &'static str {
    if holds { "holds" } else { "MISSED" }
}
