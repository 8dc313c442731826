//! The options of Open MPI 4 and 5, with those that hydra shares, the standard's and our own.

use anyhow::{Context, anyhow};
use hawser_boot::wire::PARENT_VARIABLE;

use super::lists;
use crate::control::Edit;
use crate::mpirun::options::{Command, time_limit};
use crate::mpirun::output_format::Tag;
use crate::mpirun::placement::count;

pub(super) const NO_RECOVERY: &str = "see --with-ft and --restarts";
pub(super) const NO_DEBUGGER: &str = "put the debugger before the program";
pub(super) const NO_LOG: &str = "the launcher keeps no such log";
pub(super) const NO_SERVER: &str = "names are published without a server";
const SAME_PATH: &str = "each host runs the Hawser that is at this one's path";
const NO_MACHINE: &str = "Hawser has no virtual machine that outlasts a job; name the hosts with -H";
const NO_TOOLS: &str = "no tool can attach to mpirun";

flags! {
    "n" "np" "c" ("N") "Start N ranks. Without it, one for each slot" |r, v| r.part.ranks = Some(count(&v.text(0))?);
    "H" "host" ("A,B:N") "Run on these hosts: a slot for each mention, or N" |r, v| r.name_hosts(v.text(0));
    "hostfile" "machinefile" ("FILE") "Run on the hosts in FILE" |r, v| r.part.host_files.push(v.0[0].into());
    "x" ("NAME[=VALUE]") "Give this variable to the ranks on every host" |r, v| { r.export(v.0[0])?; r.options.exports_like_open_mpi = true };
    "wdir" "wd" ("DIR") "Run in DIR" |r, v| r.part.app.directory = Some(v.0[0].into());
    "path" ("DIRS") "Look for the program there first" |r, v| r.part.app.search_path = Some(v.0[0].into());
    "app" ("FILE") "Read a program and its options from each line" |r, v| r.read_programs(v.0[0].as_ref())?;

    "map-by" "mapby" ("HOW") "slot, node, a level, or ppr:N:LEVEL; then :PE=N or :span" |r, v| r.options.policy_options.map_by = Some(v.text(0));
    "rank-by" "rankby" ("HOW") "Number ranks by slot, node, fill, span or a level" |r, v| r.options.policy_options.rank_by = Some(v.text(0));
    "bind-to" "bindto" ("LEVEL") "none, hwthread, core, l3cache, numa or socket" |r, v| r.options.policy_options.bind_to = Some(v.text(0));
    "N" "npernode" ("N") "Start N ranks on each host" |r, v| r.map_by(format!("ppr:{}:node", count(&v.text(0))?));
    "rf" "rankfile" ("FILE") "Place each rank as FILE says" |r, v| { r.map_by("rankfile".into()); r.qualify("file", v) };
    "cpu-set" "cpu-list" ("CPUS") "Use only these cores of each host" |r, v| r.qualify("pe-list", v);
    "use-hwthread-cpus" () "Count hardware threads as CPUs" |r, v| r.qualify("hwtcpus", v);
    "oversubscribe" () "Say nothing when ranks outnumber CPUs" |r, v| r.qualify("oversubscribe", v);
    "report-bindings" "display-map" "display-devel-map" "display-diffable-map" () "Show each rank's host and CPUs" |r, _| r.options.shows_map = true;
    "do-not-launch" () "Show them, and start no rank" |r, _| (r.options.shows_map, r.options.is_dry) = (true, true);

    "tag-output" () "Start each line with [1,RANK]<STREAM>:" |r, _| r.options.output_format.tag = Some(Tag::OpenMpi);
    "timestamp-output" () "Start each line with the time" |r, _| r.options.output_format.has_time = true;
    "output-filename" ("DIR") "Also write DIR/1/rank.N/stdout and stderr" |r, v| r.options.output_format.set(&format!("dir={}", v.text(0)))?;
    "merge-stderr-to-stdout" () "Give ranks one stream for both" |r, _| r.options.output_format.merges = true;
    "stdin" ("WHO") "Send the input to this rank, all or none; else rank 0" |r, v| r.options.readers = lists::readers(&v.text(0))?;

    "mca" "gmca" "omca" "gomca" "prtemca" ("KEY" "VALUE") "Set OMPI_MCA_KEY" |r, v| r.set(&format!("OMPI_MCA_{}", v.text(0)), v.0[1]);
    "tune" "am" "amca" ("FILES") "Read parameters from these files" |r, v| r.read_parameters(&v.text(0))?;
    "agent" ("CMD") "Reach hosts by CMD HOST COMMAND, not ssh or the batch system" |r, v| r.reach_by(v.0[0]);
    "initial-errhandler" ("NAME") "mpi_errors_are_fatal, mpi_errors_abort or mpi_errors_return" |r, v| lists::initial_handler(r, v)?;
    "timeout" ("SECONDS") "End the job after this long; so does MPIEXEC_TIMEOUT" |r, v| r.options.timeout = time_limit(v.0[0])?;
    "report-state-on-timeout" "get-stack-traces" () "First show what each rank is doing" |r, _| r.options.surveys_at_timeout = true;
    "restarts" ("N") "Start the job again, up to N times, when a host is lost" |r, v| lists::restarts(r, &v.text(0))?;
    "min-ranks" ("M") "Let a restart have fewer ranks, down to M" |r, v| r.options.least_ranks = Some(count(&v.text(0))?);
    "with-ft" ("HOW") "With ulfm, the job goes on when ranks or hosts die" |r, v| lists::fault_tolerance(r, &v.text(0))?;
    "report-pid" ("WHERE") "Write mpirun's process id to a file, - (stdout) or + (stderr)" |r, v| r.options.pid_file = Some(v.0[0].into());
    "check" () "Look for the program's MPI mistakes, and end the job at the first" |r, _| r.set("HAWSER_CHECK", "1");
    "profile" ("DIR") "Record where the time goes, for hawser report DIR; needs two dashes" |r, v| r.set("HAWSER_PROFILE", std::path::absolute(v.0[0])?);
    "profile-trace" ("CALLS") "Also keep that many calls of each rank one by one" |r, v| r.set("HAWSER_PROFILE_TRACE", v.0[0]);
    "v" "verbose" () "Show the paths that the job used" |r, _| r.set("HAWSER_REPORT", "1");
    "q" "quiet" () "Leave out notices" |r, _| r.options.is_quiet = true;
    "V" "version" () "Show the version" |r, _| r.answer = Some(Command::Version);
    "h" "help" () "Show this text" |r, _| r.answer = Some(Command::Help);

    "ppr" ("N:LEVEL") "" |r, v| r.map_by(format!("ppr:{}", v.text(0)));
    "pernode" () "" |r, _| r.map_by("ppr:1:node".into());
    "npersocket" ("N") "" |r, v| r.map_by(format!("ppr:{}:socket", count(&v.text(0))?));
    "bynode" () "" |r, _| r.map_by("node".into());
    "byslot" () "" |r, _| r.map_by("slot".into());
    // Hydra has no such spelling, so these mean the same for every program.
    "bycore" () "" |r, _| r.map_by("core:".into());
    "bysocket" () "" |r, _| r.map_by("socket:".into());
    "bind-to-core" () "" |r, _| r.options.policy_options.bind_to = Some("core".into());
    "bind-to-socket" () "" |r, _| r.options.policy_options.bind_to = Some("package".into());
    "bind-to-none" () "" |r, _| r.options.policy_options.bind_to = Some("none".into());
    "cpus-per-proc" "cpus-per-rank" ("N") "" |r, v| r.qualify("pe", v);
    "nooversubscribe" () "" |r, v| r.qualify("nooversubscribe", v);
    "nolocal" () "" |r, v| r.qualify("nolocal", v);
    "default-hostfile" ("FILE") "" |r, v| r.set("OMPI_MCA_orte_default_hostfile", v.0[0]);
    "add-host" ("A,B:N") "" |r, v| r.options.added.host_lists.push(v.text(0));
    "add-hostfile" ("FILE") "" |r, v| r.options.added.host_files.push(v.0[0].into());
    "max-vm-size" ("N") "" |r, v| r.options.most_hosts = Some(count(&v.text(0))?);
    "soft" ("COUNTS") "" |r, v| r.part.allowed_ranks = lists::soft(&v.text(0))?;

    "set-env" ("NAME=VALUE") "" |r, v| r.export(v.0[0])?;
    "unset-env" ("NAME") "" |r, v| r.edit(Edit::Unset(v.0[0].into()));
    "append-env" ("NAME[:]" "VALUE") "" |r, v| r.edit(lists::extension(v, false)?);
    "prepend-env" ("NAME[:]" "VALUE") "" |r, v| r.edit(lists::extension(v, true)?);
    "fwd-environment" ("[BOOL]") "" |r, v| r.options.exports_all = Some(lists::switch(&v.text(0))?);
    "index-argv-by-rank" () "" |r, _| r.edit(Edit::IndexName);
    "memory-alloc-kinds" "mpi_memory_alloc_kinds" ("KINDS") "" |r, v| r.set("OMPI_MCA_mpi_memory_alloc_kinds", v.0[0]);
    "gpu-support" ("BOOL") "" |r, v| r.set("HAWSER_GPU", if lists::switch(&v.text(0))? { "1" } else { "0" });
    "initial_errhandler" "mpi_initial_errhandler" "mpi-initial-errhandler" ("NAME") "" |r, v| lists::initial_handler(r, v)?;
    "runtime-options" "rtos" ("LIST") "" |r, v| lists::runtime_options(r, &v.text(0))?;

    "output" ("LIST") "" |r, v| lists::output(r, &v.text(0))?;
    "output-directory" ("DIR") "" |r, v| r.options.output_format.set(&format!("dir={}", v.text(0)))?;
    "display" ("LIST") "" |r, v| lists::display(r, &v.text(0))?;
    "display-allocation" "display-devel-allocation" () "" |r, _| r.options.shows_hosts = true;
    "display-traffic" () "" |r, _| r.options.shows_traffic = true;
    "display-comm" "display-comm-finalize" () "" |r, _| r.set("HAWSER_REPORT", "1");

    // These ask for what Hawser does anyway.
    "allow-run-as-root" "hetero-nodes" "uniform-nodes" "novm" "do-not-resolve" "disable-recovery" () "" |_, _| ();
    "noprefix" "no-app-prefix" "no-ready-msg" () "" |_, _| ();
    "personality" ("LIST") "" |r, v| if v.text(0) != "ompi" { r.ignore("Hawser runs only MPI") };

    "enable-recovery" "continuous" () "" |r, _| r.ignore(NO_RECOVERY);
    "max-restarts" ("N") "" |r, _| r.ignore(NO_RECOVERY);
    "debug" "tv" "stop-on-exec" "stop-in-init" () "" |r, _| r.ignore(NO_DEBUGGER);
    "stop-in-app" "output-proctable" ("[WORD]") "" |r, _| r.ignore(NO_DEBUGGER);
    "debugger" ("LIST") "" |r, _| r.ignore(NO_DEBUGGER);
    "d" "debug-devel" "debug-daemons" "debug-daemons-file" "leave-session-attached" "show-progress" () "" |r, _| r.ignore(NO_LOG);
    "display-topo" ("[HOSTS]") "" |r, _| r.ignore("lstopo shows a host's topology");
    "prefix" "app-prefix" "pmix-prefix" "app-pmix-prefix" "launch-agent" ("WORD") "" |r, _| r.ignore(SAME_PATH);
    "report-uri" "report-events" "keepalive" "singleton" ("WORD") "" |r, _| r.ignore(NO_TOOLS);
    "system-server" "set-sid" "test-suicide" () "" |r, _| r.ignore(NO_TOOLS);
    "ompi-server" ("URI") "" |r, _| r.ignore(NO_SERVER);
    "pmixmca" "gpmixmca" ("KEY" "VALUE") "" |r, _| r.ignore("mpirun does not use PMIx");
    "enable-instant-on-support" "fwd-mpirun-port" "use-regexp" () "" |r, _| r.ignore("it tunes Open MPI's launcher");
    "no-aggregate-help" () "" |r, _| r.ignore("each message is printed once");
    "tmpdir" ("DIR") "" |r, _| r.ignore("a job has no session directory");
    "set-cwd-to-session-dir" () "" |r, _| r.ignore("ranks run in the working directory");
    "s" "preload-binary" () "" |r, _| r.ignore("each host runs its own copy of the program");
    "preload-files" ("FILES") "" |r, _| r.ignore("no file is copied");
    "xml" "p" "parseable" "parsable" () "" |r, _| r.ignore("output stays plain text");
    "xml-file" "xterm" ("WORD") "" |r, _| r.ignore("output goes to mpirun's own");
    "stream-buffering" ("MODE") "" |r, _| r.ignore("put stdbuf before the program");
    "forward-signals" ("LIST") "" |r, _| r.ignore("USR1, USR2, ALRM, TSTP and CONT are always passed on");
    "spawn-timeout" ("SECONDS") "" |r, _| r.ignore("--timeout covers the start too");
    "report-child-jobs-separately" () "" |r, _| r.ignore("a spawned job that fails while connected fails its parent");
    "pset" ("NAME") "" |r, _| r.ignore("the process sets are mpi://WORLD and mpi://SELF");
    "cf" "cartofile" "arch" ("WORD") "" |r, _| r.ignore("each host is asked for its hardware");
    "file" ("FILE") "" |r, _| r.ignore("--app reads programs from a file");

    "dvm" "terminate" ("[URI]") "" |_, _| Err(anyhow!(NO_MACHINE))?;
    "hnp" ("URI") "" |_, _| Err(anyhow!(NO_MACHINE))?;

    "spawned" ("UNIVERSE") "" |r, v| {
        let port = r.variable(PARENT_VARIABLE).context("only MPI_Comm_spawn may pass it")?;
        (r.options.parent, r.options.universe_size) = (Some(port.to_string_lossy().into()), Some(count(&v.text(0))?))
    };
}
