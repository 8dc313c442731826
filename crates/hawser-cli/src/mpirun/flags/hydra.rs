//! The options that only hydra has, as MPICH and Intel MPI ship it. Any of them brings [hydra's
//! dialect](crate::mpirun::dialect).

use anyhow::{Context, Result, bail};

use super::open_mpi::{NO_LOG, NO_SERVER};
use crate::control::Edit;
use crate::mpirun::options::{Command, HostOrder, Reader};
use crate::mpirun::output_format::Tag;
use crate::mpirun::placement::{count, rankmap};

flags! {
    "hosts" "hostlist" "machine" "machines" "machinelist" ("A,B:N") "Hydra's: deal ranks round these hosts" |r, v| r.part.host_lists.push(v.text(0));
    "f" ("FILE") "Hydra's: the same, from FILE" |r, v| r.part.host_files.push(v.0[0].into());
    "ppn" "perhost" "grr" ("N") "Hydra's: N ranks at a time" |r, v| r.options.policy_options.turns = Some(Some(count(&v.text(0))?));
    "genv" ("NAME" "VALUE") "Hydra's: set a variable; -env does so for one program" |r, v| r.set(&v.text(0), v.0[1]);

    "env" ("NAME" "VALUE") "" |r, v| r.part.app.environment.push((v.0[0].into(), v.0[1].into()));
    "genvlist" ("NAMES") "" |r, v| {
        let listed = listed(r, &v.text(0));
        r.options.environment.splice(..0, listed);
        r.options.exports_all = Some(false)
    };
    "envlist" ("NAMES") "" |r, v| {
        let listed = listed(r, &v.text(0));
        r.part.app.environment.splice(..0, listed);
        r.part.exports_all = Some(false)
    };
    "genvall" () "" |r, _| r.options.exports_all = Some(true);
    "genvnone" () "" |r, _| r.options.exports_all = Some(false);
    "envall" () "" |r, _| r.part.exports_all = Some(true);
    "envnone" () "" |r, _| r.part.exports_all = Some(false);
    "configfile" ("FILE") "" |r, v| r.read_programs(v.0[0].as_ref())?;

    "rr" () "" |r, _| r.options.policy_options.turns = Some(Some(1));
    "rankmap" ("LIST") "" |r, v| r.options.rank_map = rankmap::parse(&v.text(0))?;
    "order-nodes" ("ORDER") "" |r, v| r.options.host_order = Some(order(&v.text(0))?);
    "skip-launch-node" () "" |r, v| r.qualify("nolocal", v);
    "binding" ("HOW") "" |r, v| r.options.policy_options.bind_to = Some(v.text(0));
    "print-rank-map" () "" |r, _| r.options.shows_map = true;
    "usize" ("SIZE") "" |r, v| match v.text(0).to_lowercase().as_str() {
        "system" => r.options.universe_size = None,
        "infinite" | "0" => r.ignore_word(&v.text(0), "the universe is the job's slots"),
        size => r.options.universe_size = Some(count(size)?),
    };
    "gpus-per-proc" "g" ("N") "" |r, v| if !v.text(0).eq_ignore_ascii_case("auto") {
        r.options.edits.push(Edit::Gpus(v.text(0).parse().ok().context("it takes a number or AUTO")?))
    };

    "l" "prepend-rank" () "" |r, _| r.options.output_format.tag = Some(Tag::Pattern("[%r] ".into()));
    "prepend-pattern" ("PATTERN") "" |r, v| r.options.output_format.tag = Some(Tag::Pattern(v.text(0)));
    "outfile-pattern" "outfile" ("PATTERN") "" |r, v| r.options.output_format.redirections[0] = Some(v.text(0));
    "errfile-pattern" "errfile" ("PATTERN") "" |r, v| r.options.output_format.redirections[1] = Some(v.text(0));
    "output-from" ("RANK") "" |r, v| r.options.output_format.only_from = Some(v.text(0).parse().ok().context("it takes a rank")?);
    "info" () "" |r, _| r.answer = Some(Command::Version);

    "iface" ("NAME") "" |r, v| r.set("OMPI_MCA_btl_tcp_if_include", v.0[0]);
    "launcher" "bootstrap" ("NAME") "" |r, v| launcher(r, &v.text(0))?;
    "launcher-exec" "bootstrap-exec" ("CMD") "" |r, v| r.reach_by(v.0[0]);
    "rmk" ("NAME") "" |r, v| r.set("OMPI_MCA_ras", batch_system(&v.text(0))?);
    "disable-auto-cleanup" () "" |r, _| { r.set("HAWSER_FAULT_TOLERANCE", "1"); r.options.fails_by_deaths = true };

    // These ask for what Hawser does anyway.
    "enable-auto-cleanup" "disable-x" "enable-hostname-propagation" () "" |_, _| ();
    "membind" ("HOW") "" |r, v| if !["none", "firsttouch"].contains(&v.text(0).as_str()) {
        r.ignore("put numactl before the program")
    };

    "enable-x" () "" |r, _| r.ignore("use --agent 'ssh -X'");
    "-profile" "print-all-exitcodes" () "" |r, _| r.ignore(NO_LOG);
    "nameserver" ("HOST:PORT") "" |r, _| r.ignore(NO_SERVER);
    "topolib" "demux" ("NAME") "" |r, _| r.ignore("it tunes hydra");
    "pmi-port" () "" |r, _| r.ignore("it tunes hydra");
    "localhost" ("NAME") "" |r, _| r.ignore("hosts find each other's addresses");
    "disable-hostname-propagation" () "" |r, _| r.ignore("hosts find each other's addresses");
    "hybrid-hosts" () "" |r, _| r.ignore("Hawser must be at the same path on every host");
    "gpu-subdevs-per-proc" ("N") "" |r, _| r.ignore("Intel's GPUs are not supported");
}

fn listed(reader: &Reader, names: &str) -> Vec<(std::ffi::OsString, std::ffi::OsString)> {
    names.split(',').flat_map(|name| reader.matching(name.trim().as_ref())).collect()
}

fn order(text: &str) -> Result<HostOrder> {
    Ok(match text.to_lowercase().as_str() {
        "ascending" | "up" => HostOrder::Ascending,
        "descending" | "down" => HostOrder::Descending,
        _ => bail!("it takes ascending or descending, not {text:?}"),
    })
}

/// Open MPI's name for it.
fn batch_system(name: &str) -> Result<&str> {
    Ok(match name {
        "pbs" => "tm",
        "sge" => "gridengine",
        "ll" => "loadleveler",
        "user" | "slurm" | "lsf" | "cobalt" => name,
        _ => bail!("it takes user, slurm, pbs, lsf, sge, ll or cobalt, not {name:?}"),
    })
}

fn launcher(reader: &mut Reader, name: &str) -> Result<()> {
    match name {
        "ssh" | "rsh" => {
            // That of -launcher-exec counts, whichever comes first.
            reader.options.environment.insert(0, ("HAWSER_AGENT".into(), name.into()));
            reader.set("OMPI_MCA_plm", "rsh");
        }
        "fork" => reader.set("OMPI_MCA_plm", name),
        // Within its allocation, each is the default.
        "slurm" | "pbs" | "lsf" | "sge" => {}
        "ll" | "manual" | "persist" => reader.ignore_word(name, "hosts are reached as usual"),
        _ => bail!("it takes ssh, rsh, fork, slurm, pbs, lsf or sge, not {name:?}"),
    }
    Ok(())
}
