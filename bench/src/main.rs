//! Runs the benchmark on Hawser and its peers in turns, and prints the ratios.

mod cluster;
mod plot;
mod runtimes;
mod table;
mod third_party;

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use clap::Parser;
use runtimes::{BARE, BASELINE, Runtime, Suite};
use table::{MIN_SAMPLES, Samples};

const TWO_RANK_CASES: [&str; 10] = [
    "latency:8",
    "latency:1024",
    "latency:65536",
    "stream:8",
    "stream:4194304",
    "allreduce:8",
    "allreduce:1048576",
    "vector:131072",
    "match:8",
    "fetch:8",
];
/// The last five use windows.
const EVERYDAY_CASES: [&str; 26] = [
    "halo:512",
    "halo:32768",
    "halo:262144",
    "persistent-halo:512",
    "sendrecv:8",
    "sendrecv:20480",
    "probe:64",
    "ssend:8",
    "face:65536",
    "structs:56000",
    "scattered:64000",
    "bcast:64",
    "bcast:262144",
    "allgatherv:4096",
    "alltoallv:64",
    "alltoallv:131072",
    "allreduce-in-place:512",
    "allreduce-in-place:32768",
    "iallreduce:8",
    "split:8",
    "overlap:1048576",
    "put-fence:8",
    "put-fence:65536",
    "get-flush:8",
    "get-flush:65536",
    "accumulate:8192",
];
const FILE_CASES: [&str; 5] = [
    "write:4096",
    "write-slabs:4194304",
    "write-blocks:4194304",
    "read-slabs:4194304",
    "read-blocks:4194304",
];
const ALLOC_MEM_CASES: [&str; 8] = [
    "latency:65536",
    "stream:4194304",
    "allreduce:1048576",
    "halo:262144",
    "face:65536",
    "bcast:262144",
    "put-fence:8",
    "get-flush:65536",
];
const THREAD_CASES: [&str; 5] = ["threads:8", "threads:4096", "listener:8", "parallel:8", "parallel:4096"];
const RUST_CASES: [&str; 5] = ["latency:8", "latency:65536", "stream:8", "allreduce:8", "halo:512"];
const CROWDED_CASES: [&str; 2] = ["allreduce:8", "alltoall:1024"];
const MODEL_CASES: [&str; 6] =
    ["latency:8", "latency:4096", "latency:32768", "latency:1048576", "put:8", "get:8"];
const START_CASE: &str = "start to finish";
/// Few batches a turn and many turns, so that every runtime meets the machine in each of its moods.
const BATCHES_PER_TURN: &str = "4";
/// A job takes long to start in the lab, so there it is fewer turns and more batches.
const BATCHES_PER_LAB_TURN: &str = "12";
/// The model takes page faults on its first lap of a completion queue, which on an adapter is pinned. That lasts for
/// about four batches, and must not set the median.
const BATCHES_PER_MODEL_TURN: &str = "16";
/// With many ranks, Hawser's first five batches or so are slower. Every runtime gets the same number.
const BATCHES_PER_CROWDED_TURN: &str = "16";
const MAX_TRIES_PER_TURN: usize = 4;
const LAB_COUNTERS: &str = "/sys/class/infiniband/rxe0/ports/1/hw_counters";

#[derive(Parser)]
#[command(about)]
struct Options {
    /// Hawser's installed tree
    #[arg(long)]
    hawser: PathBuf,
    /// Another build of Hawser, to time beside the peers
    #[arg(long)]
    baseline: Option<PathBuf>,
    /// A tree with Open MPI 5 and UCX
    #[arg(long)]
    open_mpi_5: Option<PathBuf>,
    /// A tree with MPICH 5 and libfabric
    #[arg(long)]
    mpich_5: Option<PathBuf>,
    /// The folder of the libfabric that Hawser is to load
    #[arg(long)]
    libfabric: Option<PathBuf>,
    /// A folder with IMB-MPI1, IMB-NBC and IMB-RMA, beside a libmpi.so.12 that is MPICH's
    #[arg(long)]
    imb: Option<PathBuf>,
    /// A folder with the same programs built for Open MPI, which then takes part too, and whose builds Hawser runs
    #[arg(long)]
    imb_open_mpi: Option<PathBuf>,
    /// The program hawser-bench-rust
    #[arg(long)]
    rust: Option<PathBuf>,
    /// Where to build the programs
    #[arg(long)]
    out: PathBuf,
    /// The command that controls a lab which is up, and whose nodes see the other paths
    #[arg(long, default_value = "lab/rdma-lab")]
    lab: PathBuf,
    /// Turns that each runtime gets: 6 by default, 5 in slow-links and other people's programs, and 3 in the slowest suites
    #[arg(long, value_parser = clap::value_parser!(u32).range(1..))]
    turns: Option<u32>,
    /// Measure this PATTERN:BYTES instead of the usual cases; may be repeated
    #[arg(long = "case")]
    cases: Vec<String>,
    #[arg(default_values = ["shm", "everyday", "tcp", "everyday-tcp", "alloc-mem", "rust", "crowded", "crowded-32", "threads", "files", "start", "big-start", "slow-links", "counts"])]
    suites: Vec<Suite>,
    #[command(flatten)]
    cluster: cluster::ClusterOptions,
}

fn main() -> Result<()> {
    let options = Options::parse();
    for suite in &options.suites {
        let has_batches = !matches!(
            suite,
            Suite::Start
                | Suite::BigStart
                | Suite::SlowLinks
                | Suite::Netpipe
                | Suite::Imb
                | Suite::ImbNbc
                | Suite::ImbRma
                | Suite::Applications
        );
        ensure!(
            has_batches || options.turns.is_none_or(|turns| turns as usize >= MIN_SAMPLES),
            "{suite:?} takes one sample a turn, and a median needs {MIN_SAMPLES}"
        );
    }
    fs::create_dir_all(&options.out)?;
    let source = options.out.join("cases.c");
    fs::write(&source, include_str!("../cases.c"))?;
    fs::write(options.out.join("everyday.c"), include_str!("../everyday.c"))?;
    fs::write(options.out.join("bare.c"), include_str!("../bare.c"))?;
    let runtimes = runtimes::build(
        &options.hawser,
        options.baseline.as_deref(),
        [options.open_mpi_5.as_deref(), options.mpich_5.as_deref()],
        &source,
        &options.out,
    )?;
    for &suite in &options.suites {
        print!("{}", run(suite, &runtimes, &options)?);
    }
    Ok(())
}

fn run(suite: Suite, runtimes: &[Runtime], options: &Options) -> Result<String> {
    let (title, usual) = match suite {
        Suite::Shm => ("Shared memory", &TWO_RANK_CASES[..]),
        Suite::Tcp => ("TCP on loopback", &TWO_RANK_CASES[..7]),
        Suite::Everyday => ("Everyday patterns on shared memory", &EVERYDAY_CASES[..]),
        Suite::EverydayTcp => ("Everyday patterns over TCP", &EVERYDAY_CASES[..EVERYDAY_CASES.len() - 5]),
        Suite::AllocMem => ("Memory from MPI_Alloc_mem", &ALLOC_MEM_CASES[..]),
        Suite::Rust => ("The Rust API", &RUST_CASES[..]),
        Suite::Crowded => ("8 ranks on 2 cores", &CROWDED_CASES[..]),
        Suite::Crowded32 => ("32 ranks on 2 cores", &CROWDED_CASES[..]),
        Suite::Threads => ("Threads", &THREAD_CASES[..]),
        Suite::Files => ("Files", &FILE_CASES[..]),
        Suite::Start => ("An empty job", &[START_CASE][..]),
        Suite::BigStart => ("An empty job of 256 ranks", &[START_CASE, "memory"][..]),
        Suite::Rdma => ("Soft-RoCE", &["latency:8", "stream:8", "stream:1048576"][..]),
        Suite::Ofi => ("libfabric's tcp provider", &["latency:8", "stream:1048576"][..]),
        Suite::Model => ("The model fabric", &MODEL_CASES[..]),
        Suite::Counts | Suite::SlowLinks => return cluster::run(suite, options).and(Ok(String::new())),
        Suite::Netpipe | Suite::Imb | Suite::ImbNbc | Suite::ImbRma | Suite::Applications => {
            return run_third_party(suite, runtimes, options);
        }
    };
    let times_start = matches!(suite, Suite::Start | Suite::BigStart);
    let custom = !options.cases.is_empty() && !times_start;
    let cases = if custom { options.cases.clone() } else { usual.iter().map(|&case| case.into()).collect() };
    let (names, mut commands): (Vec<_>, Vec<_>) = contestants(suite, runtimes, options)?.into_iter().unzip();
    ensure!(names.len() > 1, "{title} needs Open MPI 5 with UCX as its peer");
    let page = options.out.join("page");
    for (command, &name) in commands.iter_mut().zip(&names) {
        let cases = cases.iter().filter(|&case| case != START_CASE);
        if suite == Suite::Rdma {
            *command = runtimes::in_lab(
                &options.lab,
                command.args([LAB_COUNTERS, BATCHES_PER_LAB_TURN]).args(cases),
            )?;
        } else if suite == Suite::Model {
            let fabric = options.lab.with_file_name("model-fabric");
            let job =
                command.arg(format!("model:{}", page.display())).arg(BATCHES_PER_MODEL_TURN).args(cases);
            *command = runtimes::on_model(&fabric, options.open_mpi_5.as_deref(), job);
        } else {
            let kind = match suite {
                Suite::Tcp | Suite::EverydayTcp if name == BARE => "bare-tcp:",
                _ if name == BARE => "bare:",
                Suite::AllocMem => "alloc:",
                _ => "",
            };
            let is_crowded = matches!(suite, Suite::Crowded | Suite::Crowded32);
            let batches = if is_crowded { BATCHES_PER_CROWDED_TURN } else { BATCHES_PER_TURN };
            command.arg(format!("{kind}{}", page.display())).arg(batches).args(cases);
        }
        if suite == Suite::Ofi {
            *command = runtimes::with_interface(command);
            command.envs([("FI_PROVIDER", "tcp"), ("FI_TCP_IFACE", "data0")]);
            command.envs(options.libfabric.iter().map(|folder| ("LD_LIBRARY_PATH", folder)));
        }
        command.stdin(Stdio::null());
    }
    let mut samples = Samples::default();
    let turns = options.turns.unwrap_or(if matches!(suite, Suite::Rdma | Suite::BigStart) { 3 } else { 6 });
    for turn in 1..=turns {
        eprintln!("{title}: turn {turn} of {turns}");
        for (runtime, command) in commands.iter_mut().enumerate() {
            fs::write(&page, [0; 8])?;
            let start = Instant::now();
            let output = command.output().with_context(|| format!("cannot start {}", names[runtime]))?;
            ensure!(
                output.status.success(),
                "{} failed:\n{}",
                names[runtime],
                String::from_utf8_lossy(&output.stderr)
            );
            if times_start {
                samples.add("any", START_CASE, runtime, start.elapsed().as_secs_f64() * 1e6);
            }
            for line in String::from_utf8_lossy(&output.stdout).lines() {
                if let [case, label, time] = line.split(' ').collect::<Vec<_>>()[..] {
                    samples.add(label, case, runtime, time.parse()?);
                }
            }
        }
    }
    Ok(samples.tables(title, &cases, &names))
}

/// The columns of a suite's table, each with the start of its command.
fn contestants(
    suite: Suite,
    runtimes: &[Runtime],
    options: &Options,
) -> Result<Vec<(&'static str, Command)>> {
    use Suite::{AllocMem, Crowded, Crowded32, Everyday, EverydayTcp, Files, Rust, Shm, Tcp};
    let hawser = |suite| runtimes[0].command(suite).context("Hawser takes part in every suite");
    if suite == Rust {
        let program = options.rust.as_deref().context("this suite needs --rust")?;
        return Ok(vec![
            ("Rust", runtimes[0].command_for(Rust, program).context("it has shared memory")?),
            ("C", hawser(Rust)?),
        ]);
    }
    let mut all =
        Vec::from_iter(runtimes.iter().filter_map(|runtime| Some((runtime.name, runtime.command(suite)?))));
    if matches!(suite, Shm | Tcp | Everyday | EverydayTcp | AllocMem | Crowded | Crowded32 | Files) {
        let peers_end = all.iter().take_while(|(name, _)| *name != BASELINE).count();
        all.insert(
            peers_end,
            (BARE, hawser(if matches!(suite, Crowded | Crowded32) { suite } else { Shm })?),
        );
    }
    Ok(all)
}

/// Whether the CPUs are near or far just now. `None` while that changes.
fn distance(hawser: &Runtime, options: &Options) -> Result<Option<String>> {
    let page = options.out.join("page");
    fs::write(&page, [0; 8])?;
    let output = hawser
        .command(Suite::Shm)
        .context("it has shared memory")?
        .arg(page)
        .args(["1", "latency:8"])
        .output()?;
    Ok(String::from_utf8_lossy(&output.stdout).split(' ').nth(1).map(String::from))
}

fn run_third_party(suite: Suite, runtimes: &[Runtime], options: &Options) -> Result<String> {
    let (mut samples, mut cases) = (Samples::default(), Vec::new());
    let imb = [options.imb.as_deref(), options.imb_open_mpi.as_deref()];
    let runtimes =
        Vec::from_iter(runtimes.iter().filter(|runtime| third_party::runs_on(suite, runtime, imb)));
    let mut names = Vec::from_iter(runtimes.iter().map(|runtime| runtime.name));
    // An application outlasts the machine's moods.
    let label =
        || if suite == Suite::Applications { Ok(Some("any".into())) } else { distance(runtimes[0], options) };
    let turns = options.turns.unwrap_or(5) as usize;
    let (mut runs, mut failed) = (BTreeMap::<String, Vec<usize>>::new(), Vec::new());
    // A run during which the CPUs moved is lost, so turns go on until all have enough under the commonest label.
    for turn in 1..=MAX_TRIES_PER_TURN * turns {
        let enough = runs.values().max_by_key(|runs| runs.iter().sum::<usize>()).cloned();
        let is_due = |&index: &usize| {
            !failed.contains(&index) && enough.as_ref().is_none_or(|runs| runs[index] < turns)
        };
        for index in Vec::from_iter((0..runtimes.len()).filter(is_due)) {
            eprintln!("{suite:?}: turn {turn}, {}", names[index]);
            let before = label()?;
            let times = match third_party::run(suite, runtimes[index], &options.out, imb) {
                Err(error) if index > 0 && names[index] != BASELINE => {
                    eprintln!("{} is left out: {:.1000}", names[index], error.to_string());
                    failed.push(index);
                    continue;
                }
                outcome => outcome?,
            };
            if let Some(label) = label()?.filter(|label| before.as_ref() == Some(label)) {
                times.iter().for_each(|(case, time)| samples.add(&label, case, index, *time));
                runs.entry(label).or_insert_with(|| vec![0; runtimes.len()])[index] += 1;
            }
            cases = times.into_iter().map(|(case, _)| case).collect();
        }
    }
    failed.sort();
    let mut title = format!("{suite:?}");
    for index in failed.into_iter().rev() {
        title += &format!(", without {} (it failed)", names.remove(index));
        samples.remove_runtime(index);
    }
    if suite == Suite::Netpipe {
        let row = |case: &String| {
            let times =
                |label| (0..names.len()).map(|runtime| samples.median(label, case, runtime)).collect();
            let times = ["far", "near"].into_iter().find_map(times);
            Some((case.split_once(':')?.1.parse().ok()?, times?))
        };
        let rows = Vec::from_iter(cases.iter().filter_map(row));
        svg::save(options.out.join("netpipe.svg"), &plot::by_size("NetPIPE, shared memory", &names, &rows))?;
    }
    Ok(samples.tables(&title, &cases, &names))
}
