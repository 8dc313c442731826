//! `mpirun` takes every option of Open MPI's and hydra's.

use std::fs;
use std::path::PathBuf;

use hawser_tests::{Job, Scratch, have, mpirun, tool};

const GROUP: &str = "the peers' options";
/// They ask for the job to run under a launcher that is already there.
const REFUSED: [&str; 3] = ["dvm", "hnp", "terminate"];

/// Values that suit `option`, if it takes any that 1 does not.
fn values_for(option: &str) -> Option<&'static [&'static str]> {
    Some(match option {
        "H" | "host" | "hosts" | "add-host" => &["localhost"],
        "f" | "hostfile" | "machinefile" | "default-hostfile" | "add-hostfile" => &["hosts"],
        "rf" | "rankfile" => &["ranks"],
        "am" | "tune" => &["parameters"],
        "app" | "configfile" => &["programs"],
        "map-by" | "rank-by" | "bind-to" => &["core"],
        "cpu-set" | "cpu-list" | "stdin" | "rankmap" => &["0"],
        "report-pid" => &["-"],
        "ppr" => &["1:node"],
        "wd" | "wdir" => &["."],
        "launcher" => &["fork"],
        "rmk" => &["user"],
        "order-nodes" => &["ascending"],
        "display" => &["map"],
        "output" => &["tag"],
        "runtime-options" => &["show-progress"],
        "append-env" | "prepend-env" => &["A[:]", "b"],
        "timeout" => &["60"],
        "initial-errhandler" => &["mpi_errors_return"],
        "nolocal" | "skip-launch-node" => &["-launcher", "fork", "-H", "other"],
        _ => return None,
    })
}

/// Each of `options`, with the right number of values, runs a job and says at most one line that was not asked for.
#[track_caller]
fn all_are_taken(mut options: Vec<String>, at_least: usize) {
    options.sort();
    options.dedup();
    assert!(options.len() >= at_least, "only {options:?} were found");
    let scratch = Scratch::default();
    for (name, text) in [
        ("hosts", "localhost"),
        ("ranks", "rank 0=localhost slot=0"),
        ("parameters", ""),
        ("programs", "true"),
    ] {
        scratch.file(name, text);
    }
    let refusal = |option: &String| {
        let run = |words: &[&str]| {
            tool("mpirun").arg(format!("-{option}")).args(words).directory(scratch.path()).run()
        };
        // Alone, an option that takes values names them.
        let complaint = run(&[]).stderr;
        let wanted = complaint.split_once(" needs ").map_or(0, |(_, names)| names.split_whitespace().count());
        let ones = vec!["1"; wanted];
        let outcome =
            run(&[values_for(option).unwrap_or(&ones), &["-n", "1", "--oversubscribe", "true"]].concat());
        let is_right = match REFUSED.contains(&option.as_str()) {
            true => outcome.status == 1 && outcome.stderr.contains("virtual machine"),
            false => outcome.status == 0 && outcome.stderr.matches("ignored").count() <= 1,
        };
        (!is_right).then_some(outcome.transcript)
    };
    assert_eq!(String::from_iter(options.iter().filter_map(refusal)), "");
}

/// The options among the words that start each line of `text`.
fn listed(text: &str) -> Vec<String> {
    let names = text.lines().flat_map(|line| {
        let words = line.split([' ', '|', '/', ',', '"']).filter(|word| !word.is_empty());
        words.take_while(|word| word.starts_with('-')).map(|word| word.trim_start_matches('-'))
    });
    let is_name =
        |name: &&str| name.starts_with(char::is_alphabetic) && name.ends_with(char::is_alphanumeric);
    names.filter(is_name).map(String::from).collect()
}

/// The roots of further peers, such as conda-forge's, with colons between them.
fn other_peers() -> Vec<PathBuf> {
    std::env::var_os("TEST_PEERS").map_or(Vec::new(), |roots| std::env::split_paths(&roots).collect())
}

#[test]
fn every_option_in_open_mpis_help_and_manual_is_taken() {
    if have(GROUP, &["mpirun.openmpi"]) {
        let help = Job::new("mpirun.openmpi").args(["--allow-run-as-root", "--help", "all"]).run().stdout;
        let mut options = listed(&help);
        // Some systems leave manual pages out.
        let manual = Job::new("zcat").arg("/usr/share/man/man1/orterun.1.gz").run().stdout;
        let terms =
            manual.split(".TP\n.B ").skip(1).map(|entry| entry.replace("\\fR", "").replace("\\fP", ""));
        options.extend(terms.flat_map(|entry| listed(entry.lines().next().unwrap_or_default())));
        all_are_taken(options, 100);
    }
    for root in other_peers() {
        // Version 5 has a topic of help for each.
        let Ok(help) = fs::read_to_string(root.join("share/prte/help-prterun.txt")) else { continue };
        let topics = help.lines().filter_map(|line| line.strip_prefix('[')?.split(']').next());
        let is_option = |topic: &&str| {
            !["bogus", "usage", "placement", "multiple"].iter().any(|other| topic.starts_with(other))
        };
        let mut options = Vec::from_iter(topics.filter(is_option).map(String::from));
        let table = help.lines().filter(|line| line.starts_with("| \"-") && !line.contains("- "));
        options.extend(table.flat_map(listed));
        all_are_taken(options, 70);
    }
}

#[test]
fn every_option_in_hydras_help_is_taken() {
    let others =
        other_peers().into_iter().map(|root| root.join("bin/mpiexec.hydra")).filter(|file| file.exists());
    let debians = have(GROUP, &["mpiexec.hydra"]).then(|| PathBuf::from("mpiexec.hydra"));
    for hydra in others.chain(debians) {
        all_are_taken(listed(&Job::new(&hydra).arg("-help").run().stdout), 40);
        let help = Job::new(hydra).args(["-bind-to", "-help"]).run().stdout;
        let kinds = help
            .lines()
            .take_while(|line| !line.starts_with("-membind"))
            .filter_map(|line| line.split_once(" -- "));
        let kinds = kinds.map(|(kind, _)| kind.trim().split(['{', '|']).next().unwrap().replace("<id>", "0"));
        let mut kinds = Vec::from_iter(kinds.filter(|kind| !kind.starts_with("user")));
        kinds.sort();
        kinds.dedup();
        assert!(kinds.len() > 20, "{kinds:?}");
        kinds.iter().for_each(|kind| _ = mpirun(1).args(["-bind-to", kind, "true"]).run().succeeded());
    }
}

#[test]
fn one_line_names_all_that_is_ignored() {
    let line = "--enable-recovery --launch-agent orted --continuous --runtime-options recoverable,show-progress=false";
    let outcome = mpirun(2).args(line.split(' ')).args(["echo", "ran"]).run();
    outcome.failed(0, &["ignored: --enable-recovery (", "--launch-agent", "--continuous", "recoverable"]);
    assert_eq!((outcome.stdout.as_str(), outcome.stderr.lines().count()), ("ran\nran\n", 1));
    let dry = mpirun(1).args(["--map-by", ":DONOTLAUNCH", "--bind-to", "core:REPORT", "false"]);
    dry.run().failed(0, &["rank 0 on ", "is bound to"]);
    mpirun(1).args(["-q", "--xml", "--default-hostfile", "none", "true"]).run().healthy();
}

#[test]
fn hydras_patterns_tag_lines_and_send_them_to_files() {
    const BOTH: [&str; 3] = ["sh", "-c", "echo out; echo err >&2"];
    let scratch = Scratch::default();
    let run = |line: &str| mpirun(2).args(line.split(' ')).args(BOTH).directory(scratch.path()).run();
    let stored = |file| {
        let mut lines =
            Vec::from_iter(fs::read_to_string(scratch.path().join(file)).unwrap().lines().map(String::from));
        lines.sort();
        lines.join(",")
    };
    for _ in 0..2 {
        assert_eq!(
            run("-outfile-pattern logs/out.%r -errfile-pattern err -prepend-pattern %g.%r%%:").healthy(),
            ""
        );
        assert_eq!(
            ["logs/out.0", "logs/out.1", "err"].map(stored),
            ["0.0%:out", "0.1%:out", "0.0%:err,0.1%:err"]
        );
    }
    let outcome = run("-output-from 1 -launcher fork -hosts a,b -prepend-pattern %h:");
    assert_eq!((outcome.succeeded(), &*outcome.stderr), ("b:out\n", "b:err\n"));
    run("-outfile-pattern /dev/null/%r").failed(1, &["cannot write", "/dev/null/0"]);
}

#[test]
fn options_edit_each_ranks_start() {
    let seen = |line: &str, script: &str| {
        let job = mpirun(2)
            .env("A", "a")
            .env("AB", "b")
            .env("CUDA_VISIBLE_DEVICES", "4,5,6,7")
            .args(line.split(' '));
        job.args(["sh", "-c", script]).run().sorted_lines().join(" ")
    };
    assert_eq!(
        seen("--append-env A[:] z --prepend-env A[,] y --set-env AB=c", "echo $A$AB"),
        "y,a:zc y,a:zc"
    );
    assert_eq!(seen("--unset-env A*", "echo x$A$AB"), "x x");
    assert_eq!(seen("-gpus-per-proc 2", "echo $CUDA_VISIBLE_DEVICES"), "4,5 6,7");
    assert_eq!(seen("--index-argv-by-rank", "echo $0"), "sh-0 sh-1");
    assert_eq!(seen("-usize 9", "echo $OMPI_UNIVERSE_SIZE"), "9 9");
    assert_eq!(seen("--runtime-options exec-agent=echo", "true"), "sh -c true sh -c true");
    let too_many = mpirun(2).env("CUDA_VISIBLE_DEVICES", "0").args(["-gpus-per-proc", "1", "true"]);
    too_many.run().failed(1, &["rank 1", "too few GPUs"]);
}
