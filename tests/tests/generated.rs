//! Random valid programs that check their own results, on hosts that share memory within and use TCP between them.
//!
//! A program is a list of calls of the steps in `tests/programs/generated/`. `TEST_SEEDS=FIRST..END` runs more of them.

use std::ops::Range;

use fastrand::Rng;
use hawser_tests::{Cluster, build_folder, prefix, repository, tool};

/// The ranks on each host. Seeds take them in turn.
const LAYOUTS: [&[u32]; 8] =
    [&[2, 1], &[2, 2], &[1, 3, 1], &[4, 4], &[3, 5, 1], &[1, 1, 10], &[9, 8], &[33, 1, 31]];
const HEADERS: [&str; 4] = ["state", "messages", "collectives", "windows"];
const SLOTS: u32 = 4;

struct Generator {
    rng: Rng,
    ranks: u32,
}

impl Generator {
    /// `{n}` is a number below n, `{a|b}` one of the names, `{count}` a message's length and `{block}` a rank's share.
    const STEPS: [&str; 13] = [
        "remake(1 + {3}, {slot}, {DUP|IDUP|SPLIT|BY_HOST|BY_GROUP|GRID|MERGE})",
        "scatter_messages({slot}, {count}, 1 + {6}, {STANDARD|SYNCHRONOUS|BUFFERED|RESTARTABLE}, \
         {NAMED|ANY_TAG|PERSISTENTLY|PROBED|CLAIMED}, {layout}, {layout})",
        "shift({slot}, {count}, {SENDRECV|REPLACE|IN_TURN}, {layout}, {layout})",
        "partitioned({slot}, {count} / 8, 1 + {5}, 1 + {3})",
        "broadcast({slot}, {form}, {count}, {layout})",
        "gather({slot}, {form}, {block}, {2}, {2}, {2}, {layout}, {layout})",
        "scatter({slot}, {form}, {block}, {2}, {2}, {layout}, {layout})",
        "all_to_all({slot}, {form}, {block}, {2}, {2}, {layout}, {layout})",
        "reduce({slot}, {form}, {count}, {REDUCE|ALLREDUCE|SCAN|EXSCAN|REDUCE_SCATTER}, {SUM|MAX|XOR|COMPOSE}, {2})",
        "barrier({slot}, {BLOCKING|NONBLOCKING})",
        "one_sided({slot}, {count}, {FENCE|POST|LOCK_ALL}, {2}, {layout}, {layout})",
        "dawdle({slot})",
        "complete({WAITALL|WAITANY|TESTSOME|BACKWARDS})",
    ];

    /// Ints, often just around a power of two, where protocols change.
    fn count(&mut self, most: u32) -> u32 {
        let size = 1 << self.rng.u32(..=most.ilog2());
        if self.rng.bool() { size + self.rng.u32(..3) - 1 } else { self.rng.u32(..=size) }
    }

    fn choose(&mut self, what: &str) -> String {
        match (what, what.parse::<u32>()) {
            (_, Ok(end)) => self.rng.u32(..end).to_string(),
            ("slot", _) => self.rng.u32(..SLOTS).to_string(),
            ("count", _) => self.count((1 << 21) / self.ranks.max(8)).to_string(),
            ("block", _) => self.count((1 << 22) / self.ranks.max(4).pow(2)).to_string(),
            ("layout", _) => self.choose("DENSE|SPACED"),
            ("form", _) => self.choose("BLOCKING|NONBLOCKING|PERSISTENT"),
            (names, _) => self.rng.choice(Vec::from_iter(names.split('|'))).unwrap().into(),
        }
    }

    /// Every kind of step comes equally often.
    fn program(&mut self, rounds: usize) -> String {
        let mut steps = Self::STEPS.repeat(rounds);
        self.rng.shuffle(&mut steps);
        let mut text = HEADERS.map(|name| format!("#include \"generated/{name}.h\"\n")).concat();
        text += "\nint main(void) {\n    set_up();\n";
        for step in steps {
            text += "    ";
            for (index, piece) in step.split(['{', '}']).enumerate() {
                text += &if index % 2 == 0 { piece.into() } else { self.choose(piece) };
            }
            text += ";\n";
        }
        text + "    return tear_down();\n}\n"
    }
}

fn seeds() -> Range<u64> {
    let Ok(range) = std::env::var("TEST_SEEDS") else { return 0..2 * LAYOUTS.len() as u64 };
    let (first, end) = range.split_once("..").expect("TEST_SEEDS is FIRST..END");
    first.parse().unwrap()..end.parse().unwrap()
}

#[test]
fn generated_programs_get_their_results_where_shared_memory_meets_a_network() {
    let Some(cluster) = Cluster::new("generated programs", 3) else { return };
    for seed in seeds() {
        let layout = LAYOUTS[seed as usize % LAYOUTS.len()];
        let ranks = layout.iter().sum();
        let program = build_folder().join(format!("generated-{seed}"));
        let source = program.with_extension("c");
        let text = Generator { rng: Rng::with_seed(seed), ranks }.program(if ranks > 20 { 6 } else { 20 });
        std::fs::write(&source, text).unwrap();
        let compiler =
            tool("mpicc").args(["-Wall", "-Werror", "-O1", "-I"]).arg(repository().join("tests/programs"));
        compiler.arg(&source).arg("-o").arg(&program).run().healthy();

        let hosts = layout.iter().enumerate().map(|(host, ranks)| format!("{}:{ranks}", Cluster::name(host)));
        let mapping = if (seed as usize / LAYOUTS.len()).is_multiple_of(2) { "slot" } else { "node" };
        let job = cluster.on(0, prefix().join("bin/mpirun")).env("HAWSER_AGENT", cluster.agent());
        let job = job.args(["-n", &ranks.to_string(), "--map-by", mapping, "--bind-to", "none"]);
        let job = job.args(["-H", &Vec::from_iter(hosts).join(","), "-x", "HAWSER_REPORT=1"]);
        let outcome = job.arg(&program).deadline(300).run();
        assert_eq!(outcome.succeeded(), "passed\n");
        assert!(
            outcome.stderr.contains("shm: ") && outcome.stderr.contains("tcp "),
            "{}",
            outcome.transcript
        );
        [source, program].iter().for_each(|file| std::fs::remove_file(file).unwrap());
    }
}
