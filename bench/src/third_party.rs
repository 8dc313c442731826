//! Programs that we did not write: NetPIPE, the Intel MPI Benchmarks, and four applications.

use std::fs;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Instant;

use anyhow::{Context, Result, ensure};

use crate::runtimes::{DEBIANS_OPEN_MPI, Runtime, Suite};

/// A case, and its time in microseconds.
pub type Times = Vec<(String, f64)>;

const LONGEST_LOG2: u32 = 22;

/// The folders of IMB's programs, built for MPICH and for Open MPI.
pub type ImbFolders<'a> = [Option<&'a Path>; 2];

/// Whether the suite's programs are built for this runtime.
pub fn runs_on(suite: Suite, runtime: &Runtime, [_, for_open_mpi]: ImbFolders) -> bool {
    runtime.command(suite).is_some()
        && match suite {
            Suite::Netpipe => true,
            Suite::Applications => {
                runtime.name == DEBIANS_OPEN_MPI || !(runtime.is_open_mpi() || runtime.is_mpich())
            }
            _ => !runtime.is_open_mpi() || for_open_mpi.is_some(),
        }
}

/// One run in `folder`.
pub fn run(
    suite: Suite,
    runtime: &Runtime,
    folder: &Path,
    [for_mpich, for_open_mpi]: ImbFolders,
) -> Result<Times> {
    let start = |program: &Path, arguments: &str| -> Result<String> {
        let mut command = runtime.command_for(suite, program).context("every runtime has shared memory")?;
        output_of(command.args(arguments.split_whitespace()).current_dir(folder))
    };
    let imb = |name| {
        let folder =
            for_open_mpi.filter(|_| !runtime.is_mpich()).or(for_mpich).context("this suite needs --imb")?;
        Ok(read_imb(&start(&folder.join(name), &format!("-msglog 0:{LONGEST_LOG2} -time 0.05"))?))
    };
    match suite {
        Suite::Netpipe => {
            let program = if runtime.is_mpich() { "NPmpich2" } else { "NPopenmpi" };
            start(program.as_ref(), &format!("-p 0 -n 500 -u {} -o np.out", 1 << LONGEST_LOG2))?;
            Ok(read_netpipe(&fs::read_to_string(folder.join("np.out"))?))
        }
        Suite::Imb => imb("IMB-MPI1"),
        Suite::ImbNbc => imb("IMB-NBC"),
        Suite::ImbRma => imb("IMB-RMA"),
        _ => {
            prepare_applications(folder, &start)?;
            let timed = |(name, program, arguments): (&str, &str, &str)| {
                let began = Instant::now();
                start(program.as_ref(), arguments)?;
                Ok((name.to_string(), began.elapsed().as_secs_f64() * 1e6))
            };
            [
                ("LAMMPS", "lmp", "-in melt.in -log none"),
                ("hpcc", "hpcc", ""),
                ("GROMACS", "gmx_mpi_d", "-nobackup mdrun -ntomp 1"),
                ("Quantum ESPRESSO", "pw.x", "-nk 1 -in silicon.in"),
            ]
            .into_iter()
            .map(timed)
            .collect()
        }
    }
}

fn output_of(command: &mut Command) -> Result<String> {
    let output =
        command.env("OMP_NUM_THREADS", "1").env("OPENBLAS_NUM_THREADS", "1").stdin(Stdio::null()).output()?;
    ensure!(output.status.success(), "{command:?} failed:\n{}", String::from_utf8_lossy(&output.stderr));
    Ok(String::from_utf8_lossy(&output.stdout).into())
}

/// Each input takes long enough that Open MPI's start-up is under 2 % of the run.
fn prepare_applications(folder: &Path, start: &impl Fn(&Path, &str) -> Result<String>) -> Result<()> {
    fs::write(folder.join("melt.in"), "include /usr/share/lammps/examples/melt/in.melt\nrun 10000\n")?;
    fs::write(
        folder.join("silicon.in"),
        "&control pseudo_dir='/usr/share/espresso/pseudo', disk_io='none'\n/\n\
         &system ibrav=2, celldm(1)=10.2, nat=2, ntyp=1, ecutwfc=70\n/\n&electrons conv_thr=1e-10\n/\n\
         ATOMIC_SPECIES\nSi 28.086 Si.pz-vbc.UPF\nATOMIC_POSITIONS alat\nSi 0 0 0\nSi .25 .25 .25\n\
         K_POINTS automatic\n10 10 10 1 1 1\n",
    )?;
    let example = fs::read_to_string("/usr/share/doc/hpcc/examples/_hpccinf.txt")?;
    fs::write(
        folder.join("hpccinf.txt"),
        example.replace("2            Ps", "1            Ps").replace("1000         Ns", "3000         Ns"),
    )?;
    let includes = ["forcefield", "spce"].map(|file| format!("#include \"oplsaa.ff/{file}.itp\"\n")).concat();
    fs::write(folder.join("topol.top"), includes + "[ system ]\nwater\n[ molecules ]\nSOL 216\n")?;
    let settings =
        "nsteps=30000 dt=0.002 coulombtype=PME rcoulomb=0.5 rvdw=0.5 verlet-buffer-tolerance=-1 rlist=0.55 ";
    fs::write(folder.join("grompp.mdp"), settings.replace(' ', "\n"))?;
    start("gmx_mpi_d".as_ref(), "-nobackup grompp -c /usr/share/gromacs/top/spc216.gro").map(drop)
}

fn numbers(line: &str) -> Option<Vec<f64>> {
    line.split_whitespace().map(|word| word.parse().ok()).collect()
}

/// Its column of times has too few digits, so this goes by its megabits, which are 2²⁰ bits.
fn read_netpipe(text: &str) -> Times {
    let row = |line| match numbers(line)?[..] {
        [bytes, megabits, _] => {
            Some((format!("NetPIPE:{bytes}"), bytes * 8e6 / (megabits * f64::from(1 << 20))))
        }
        _ => None,
    };
    text.lines().filter_map(row).collect()
}

fn read_imb(text: &str) -> Times {
    let (mut times, mut name, mut mode, mut columns) = (Vec::new(), "", "", Vec::new());
    for line in text.lines().map(str::trim) {
        if let Some(title) = line.strip_prefix("# Benchmarking ") {
            (name, mode) = (title, "");
        } else if line.ends_with("MODE: AGGREGATE") {
            mode = ", aggregate";
        } else if line.contains("MODE:") {
            mode = "";
        } else if line.contains("#repetitions") {
            columns = line.split_whitespace().collect();
        } else if let Some(row) = numbers(line).filter(|row| !row.is_empty() && row.len() == columns.len()) {
            let column =
                |names: &[&str]| Some(row[columns.iter().position(|column| names.contains(column))?]);
            let case = format!("{name}{mode}:{}", column(&["#bytes"]).unwrap_or(0.0));
            // It prints two decimals.
            times.extend(
                column(&["t[usec]", "t_max[usec]", "t_pure[usec]"]).map(|time| (case, time.max(0.01))),
            );
        }
    }
    times
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_row_gives_its_slowest_ranks_time() {
        let text = "# Benchmarking A \n #bytes #repetitions t[usec] Mbytes/sec\n 8 1000 0.25 32\n\n\
                    # Benchmarking B\n #repetitions t_min[usec] t_max[usec] t_avg[usec]\n 1000 1 3 2\n";
        assert_eq!(read_imb(text), [("A:8".into(), 0.25), ("B:0".into(), 3.0)]);
        let modes = "# Benchmarking C\n# MODE: NON-AGGREGATE \n#bytes #repetitions t_pure[usec]\n4 9 0.00\n\
                     # MODE: AGGREGATE \n#bytes #repetitions t[usec]\n4 9 2\n";
        assert_eq!(read_imb(modes), [("C:4".into(), 0.01), ("C, aggregate:4".into(), 2.0)]);
        assert_eq!(read_netpipe(" 131072 1000.0 0.001\n"), [("NetPIPE:131072".into(), 1000.0)]);
    }
}
