use std::ffi::OsString;
use std::fs;

use super::*;
use crate::mpirun::allocation::{Allocation, System};
use crate::mpirun::map_request::request_of;
use crate::mpirun::options::Command;
use crate::topology::show_list;

/// Two sockets of two NUMA nodes of two cores. CPU `n + 8` is the second thread of core `n`.
fn machine(cores: &[u32]) -> Machine {
    let system = tempfile::tempdir().unwrap();
    let write = |file: String, text: String| {
        let file = system.path().join(file);
        fs::create_dir_all(file.parent().unwrap()).unwrap();
        fs::write(file, text + "\n").unwrap();
    };
    let around = |core: u32| format!("{}-{},{}-{}", core & !1, core | 1, (core & !1) + 8, (core | 1) + 8);
    write("node/online".into(), "0-3".into());
    (0..4).for_each(|numa| write(format!("node/node{numa}/cpulist"), around(2 * numa)));
    for (cpu, core) in (0..16).map(|cpu| (cpu, cpu % 8)) {
        write(format!("cpu/cpu{cpu}/topology/physical_package_id"), (core / 4).to_string());
        write(format!("cpu/cpu{cpu}/topology/thread_siblings_list"), format!("{core},{}", core + 8));
        // As on a processor with one cache at level 1.
        write(format!("cpu/cpu{cpu}/cache/index2/level"), "3".into());
        write(format!("cpu/cpu{cpu}/cache/index2/shared_cpu_list"), around(core));
    }
    let allowed = cores.iter().flat_map(|core| [*core, core + 8]);
    Machine {
        topology: Topology::new(&hawser_sys::hardware::Hardware::read(system.path()), allowed),
        cpus: 2 * cores.len() as u32,
    }
}

const ALL: [u32; 8] = [0, 1, 2, 3, 4, 5, 6, 7];

/// Each rank's host and CPUs, with the threads numbered as hwloc would: core by core.
fn placed_on(machine: &Machine, line: &str, task: Option<TaskShape>) -> Result<String> {
    let words: Vec<OsString> = line.split_whitespace().chain(["true"]).map(Into::into).collect();
    let Command::Run(mut options) = crate::mpirun::read(&words, &Default::default())? else {
        panic!("{line}")
    };
    let allocation = task.map(|task| Allocation {
        system: System::Slurm,
        hosts: vec![Host::named("m")],
        task: Some(task),
        grants: Default::default(),
    });
    let map_request = request_of(&mut options, allocation.as_ref(), "m")?;
    let machines =
        Vec::from_iter(map_request.needed_hosts().into_iter().map(|needed| needed.then_some(machine)));
    let show = |assign: &Placement| {
        let mut threads = Vec::from_iter(assign.cpus.iter().map(|cpu| cpu % 8 * 2 + cpu / 8));
        threads.sort();
        format!("{}:{}", map_request.names[assign.host], show_list(&threads))
    };
    Ok(map_request.place(&machines)?.iter().map(show).collect::<Vec<_>>().join(" "))
}

fn placed(line: &str) -> String {
    placed_on(&machine(&ALL), line, None).unwrap_or_else(|error| format!("{error:#}"))
}

fn hosts(line: &str) -> String {
    placed(line).split(' ').map(|assign| &assign[..1]).collect()
}

#[test]
fn ranks_are_where_open_mpi_puts_them() {
    let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/../../conformance/placements");
    let machines = [("whole", machine(&ALL)), ("cpuset", machine(&[1, 2, 3, 6, 7]))];
    let table = fs::read_to_string(format!("{folder}/recorded.txt")).unwrap();
    let rows = Vec::from_iter(table.lines().filter(|row| !row.starts_with('#')));
    assert!(rows.len() > 50);
    let differs = |row: &&str| {
        let [name, line, theirs] = Vec::from_iter(row.split('|').map(str::trim))[..] else { panic!("{row}") };
        let (_, machine) = machines.iter().find(|(known, _)| *known == name).unwrap();
        let ours = placed_on(machine, &line.replace("./", &format!("{folder}/")), None).unwrap();
        // Where a cpuset splits a NUMA node, Open MPI leaves some of its CPUs unused. Hawser uses them.
        let is_quirk =
            name == "cpuset" && (line.contains("--map-by numa") || line.contains("--map-by hwthread"));
        ((ours != theirs) != is_quirk).then(|| format!("{row}\n    but here: {ours}\n"))
    };
    let differences: String = rows.iter().filter_map(differs).collect();
    assert!(differences.is_empty(), "{differences}");
}

#[test]
fn open_mpi_4s_own_rankings_and_flags_work_too() {
    assert_eq!(placed("-n 4 --map-by socket --rank-by core --bind-to core"), "m:0-1 m:2-3 m:8-9 m:10-11");
    assert_eq!(placed("-n 4 --map-by socket --rank-by socket --bind-to core"), "m:0-1 m:8-9 m:2-3 m:10-11");
    assert_eq!(placed("-n 2 --map-by core:PE=2,oversubscribe"), "m:0-3 m:4-7");
    assert_eq!(placed("-n 2 --cpu-set 1,5 --bind-to core"), "m:2-3 m:10-11");
    assert_eq!(placed("-n 2 --cpu-set 1,5"), "m:2-3,10-11 m:2-3,10-11");
    assert_eq!(placed("-n 3 -bynode -bind-to-core -H a:2,b:2"), "a:0-1 b:0-1 a:2-3");
    assert_eq!(placed("-n 2 --map-by PACK:hwt --bind-to L3:overl"), "m:0-3 m:8-11");
    assert_eq!(placed("--ppr 1:socket --hetero-nodes"), "m:0-7 m:8-15");
    assert_eq!(placed("-n 3 --map-by dist:device=mlx5_0"), "m:0-3 m:0-3 m:4-7");
    assert_eq!(placed("-n 3 --map-by dist:mlx5_0,span"), "m:0-3 m:4-7 m:8-11");
    assert_eq!(hosts("-H a:*,b -print-all-exitcodes"), "aaaaaaaab");
}

#[test]
fn with_no_wish_ranks_get_equal_shares_then_threads_and_then_no_binding() {
    assert_eq!(placed("-n 2"), "m:0-7 m:8-15");
    assert_eq!(placed("-n 3 true : -n 3"), "m:0-3 m:0-3 m:4-7 m:8-11 m:8-11 m:12-15");
    assert_eq!(placed("-n 3"), "m:0-3 m:4-9 m:10-15");
    let small = machine(&[0, 1]);
    assert_eq!(placed_on(&small, "-n 4", None).unwrap(), "m:0 m:1 m:2 m:3");
    assert_eq!(placed_on(&small, "-n 5", None).unwrap(), "m: m: m: m: m:");
    assert_eq!(placed_on(&small, "-n 4 --bind-to core", None).unwrap(), "m:0-1 m:2-3 m:0-1 m:2-3");
}

#[test]
fn no_granted_core_is_left_idle() {
    let placed = |line, threads_per_core| {
        placed_on(&machine(&ALL), line, Some(TaskShape { cpus: 4, threads_per_core })).unwrap()
    };
    for line in ["-n 2", "-N 2", "-n 2 --map-by node", "-n 2 --map-by slot"] {
        assert_eq!([placed(line, None), placed(line, Some(1))], ["m:0-7 m:8-15"; 2], "{line}");
    }
    assert_eq!(placed("-n 2 --bind-to core", None), "m:0-3 m:4-7");
    assert_eq!(placed("-n 2 --bind-to core", Some(1)), "m:0-7 m:8-15");
    assert!(placed("-n 8 --bind-to core", None).starts_with("m:0-1 m:2-3 "));
}

#[test]
fn any_jobs_that_fit_a_host_together_can_have_a_core_for_each_rank() {
    let machine = machine(&ALL);
    let cores = |ranks: usize| {
        let hosts = Named { hosts: vec![Host::named("m")], ..Named::default() };
        let map_request =
            MapRequest::new(vec![(Some(ranks as u32), hosts)], Vec::new(), Policy::default(), Vec::new());
        let placements = map_request.unwrap().place(&[Some(&machine)]).unwrap();
        Vec::from_iter(
            placements.iter().map(|assign| assign.cpus.iter().fold(0u8, |set, cpu| set | 1 << (cpu % 8))),
        )
    };
    let jobs = Vec::from_iter((0..=8).map(|ranks| if ranks == 0 { Vec::new() } else { cores(ranks) }));
    // Each bit cuts the eight ranks into one more job. By Hall's theorem, no set of cores may confine more ranks than
    // it has.
    for cuts in 0..128 {
        let ranks = Vec::from_iter(0..8);
        let sizes = ranks.chunk_by(|rank, _| cuts >> rank & 1 == 0).map(<[i32]>::len);
        let masks = Vec::from_iter(sizes.flat_map(|size| &jobs[size]));
        let is_roomy =
            |set: u8| masks.iter().filter(|mask| ***mask & !set == 0).count() <= set.count_ones() as usize;
        assert!((0..=255).all(is_roomy), "{masks:?}");
    }
}

#[test]
fn an_ordered_list_gives_each_rank_the_next_of_its_cpus() {
    for line in [
        "--cpu-set 5,1 --map-by slot:ordered",
        "--cpu-list 5,1 --bind-to cpu-list:ordered",
        "--map-by :ordered:pe-list=5,1",
    ] {
        assert_eq!(placed(&format!("-n 3 {line}")), "m:10-11 m:2-3 m:10-11", "{line}");
    }
}

/// As hydra 4.0.2 reports for a synthetic topology of this shape.
#[test]
fn ranks_are_bound_as_hydra_binds_them() {
    for (line, expected) in [
        ("-bind-to core:2", "m:0-3 m:4-7 m:8-11 m:12-15 m:0-3"),
        ("-bind-to core:3", "m:0-5 m:6-11 m:0-1,12-15 m:2-7 m:8-13"),
        ("-l -bind-to core -map-by socket", "m:0-1 m:8-9 m:2-3 m:10-11 m:4-5"),
        ("-l -bind-to socket -map-by core", "m:0-7 m:0-7 m:0-7 m:0-7 m:8-15"),
        ("-bind-to core:2 -map-by socket", "m:0-3 m:8-11 m:4-7 m:12-15 m:0-3"),
        ("-bind-to hwthread -map-by core:2", "m:0 m:4 m:8 m:12 m:1"),
        ("-l -bind-to socket", "m:0-7 m:8-15 m:0-7 m:8-15 m:0-7"),
        ("-bind-to rr", "m:0 m:2 m:4 m:6 m:8"),
        ("-bind-to user:0+2,1", "m:0,4 m:2 m:0,4 m:2 m:0,4"),
    ] {
        assert_eq!(placed(&format!("-n 5 {line}")), expected, "{line}");
    }
}

#[test]
fn a_rank_file_costs_its_length_however_it_repeats_itself() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let line = format!("-rf {}", file.path().display());
    let many = ["0-1"; 100_000].join(",");
    fs::write(&file, format!("rank 0=a slot={many}:{many}")).unwrap();
    assert_eq!(placed(&line), "a:0-3,8-11");
    fs::write(
        &file,
        String::from_iter((0..50_000).map(|rank| format!("rank {rank}=h{} slot=0-65535\n", rank / 20))),
    )
    .unwrap();
    assert!(placed(&line).contains("there is no CPU 8"));
}

#[test]
fn slots_fill_in_order_and_ranks_beyond_them_are_dealt_evenly() {
    assert_eq!(hosts("-n 3 -H a:2,z:0,b:4"), "aab");
    assert_eq!(hosts(""), "mmmmmmmm");
    assert_eq!(hosts("-n 5 -H a,b"), "aaabb");
    assert_eq!(hosts("-n 1 -H a:2,b:2 true :"), "aabb");
    assert_eq!(hosts("-n 1 -H b true : -n 2 -H a"), "baa");
    assert_eq!(hosts("-n 2 -H m,a:2 --nolocal"), "aa");
    assert_eq!(hosts("--add-host m:1,b:2"), "mbb");
    let files = ["a:3\nb:1", "a slots-=2\nb slots+=1\nc slots=1"].map(|text| {
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, text).and(Ok(file)).unwrap()
    });
    let [first, more] = files.each_ref().map(|file| file.path().display());
    assert_eq!(hosts(&format!("--hostfile {first} --add-hostfile {more}")), "abbc");
    assert_eq!(hosts(&format!("--hostfile {first} --add-host a:-1,b:+2")), "aabbb");
    assert_eq!(hosts("-n 3 -H a,b,c --max-vm-size 2"), "aab");
}

#[test]
fn hydras_options_deal_round_and_round() {
    assert_eq!(hosts("-n 5 -hosts a,b"), "ababa");
    assert_eq!(hosts("-n 7 -hosts a:2,b"), "aabaaba");
    assert_eq!(hosts("-n 6 -ppn 2 -hosts a,b"), "aabbaa");
    assert_eq!(hosts("-ppn 3 -hosts a,b"), "aaabbb");
    assert_eq!(hosts("-n 5 -hosts a,b,a"), "abaab");
    assert_eq!(hosts("-n 3 -hosts a:2,b:2 true : -n 3"), "aabbaa");
    assert_eq!(hosts("-n 3 -hosts a,b:2 -order-nodes descending"), "bba");
    assert_eq!(hosts("-n 7 -hosts a,b,c -rankmap 2,(0,2,2)"), "caabbca");
    assert_eq!(hosts("-n 3 -hosts m,a,b -skip-launch-node"), "aba");
}

#[test]
fn what_cannot_be_placed_is_explained() {
    let folder = tempfile::tempdir().unwrap();
    let with_file = |flag: &str, text: &str| {
        fs::write(folder.path().join("file"), text).unwrap();
        placed(&format!("{flag} {}/file", folder.path().display()))
    };
    assert_eq!(
        with_file("-rf", "\u{feff}RANK 1 = a\tSlot = 1:*\r\n\r\nrank 0=a slot=0:1;1:0 # x\r\n"),
        "a:2-3,8-9 a:8-15"
    );
    for (outcome, words) in [
        (with_file("-n 3 --hostfile", "a max_slots=2"), "max_slots"),
        (with_file("-rf", "rank 0=a slot=0\nrank 2=a slot=1"), "no line for rank 1"),
        (with_file("-rf", "rank 0=a slot=0\n\nrank 1 a"), "line 3 is not like"),
        (with_file("-rf", "rank 0=a slot=2:0"), "rank 0 on a: there is no socket 2"),
        (with_file("-H b -rf", "rank 0=a slot=0"), "not among the job's hosts"),
        (with_file("-rf", "rank 0=-oProxyCommand slot=0"), "not a host name"),
        (with_file("-n 2 -rf", "rank 0=a slot=0"), "lists too few"),
        (placed("-n 1048576"), "never over 4096"),
        (placed("-n 5 --map-by ppr:2:socket"), "too few parts"),
        (placed("-n 9 --nooversubscribe"), "oversubscribing is forbidden"),
        (placed("--map-by racks"), "--map-by \"racks\": it takes"),
        (placed("--map-by socket:PE=0"), "not \"0\""),
        (placed("--bind-to l"), "--bind-to \"l\""),
        (placed("--bind-to user:99"), "may not use CPU 99"),
        (placed("-H a:-2"), "only --add-host"),
        (placed("--cpu-set 8"), "there is no CPU 8"),
    ] {
        assert!(outcome.contains(words), "{words:?} is not in {outcome:?}");
    }
}

#[test]
fn hosts_that_cannot_get_a_rank_are_not_needed() {
    let hosts = vec![Host { slots: Some(2), ..Host::named("a") }, Host::named("b"), Host::named("c")];
    let map_request = MapRequest::new(
        vec![(Some(3), Named { hosts, ..Named::default() })],
        Vec::new(),
        Policy::default(),
        Vec::new(),
    )
    .unwrap();
    assert_eq!(map_request.needed_hosts(), [true, true, false]);
}
