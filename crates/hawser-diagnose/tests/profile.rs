//! The report on made-up profiles, and on one that the first release with profiles wrote.

use std::fs::{self, File};
use std::io::BufWriter;
use std::path::Path;

use hawser_diagnose::profile::{Analysis, Job};
use hawser_records::profile::{Class, Peer, RankProfile, Site};
use serde_json::Value;

const RUN_NS: u64 = 100_000_000_000;

/// It works for `work` percent of the run, and waits for `partner` for the rest.
fn rank(rank: u32, ranks: u32, work: u64, partner: Option<u32>) -> RankProfile {
    let waiting_ns = RUN_NS / 100 * (100 - work);
    RankProfile {
        version: 1,
        rank,
        ranks,
        host: format!("node{}", rank / 4),
        cpus: vec![(rank % 4, rank % 4)],
        elapsed_ns: RUN_NS,
        cpu_ns: RUN_NS - waiting_ns,
        is_complete: true,
        sites: vec![Site {
            call: "MPI_Recv".into(),
            class: Class::Receive,
            calls: 9,
            ns: waiting_ns,
            ..Site::default()
        }],
        peers: vec![Peer { rank: partner, waiting_ns, bytes: 1000, messages: 1, ..Peer::default() }],
        ..RankProfile::default()
    }
}

/// Each rank waits for the next.
fn ring(work: &[u64]) -> Vec<RankProfile> {
    let ranks = work.len() as u32;
    (0..).zip(work).map(|(me, &work)| rank(me, ranks, work, Some((me + 1) % ranks))).collect()
}

fn analyse(job: Job) -> Analysis {
    Analysis::of(job, &mut |_, address| Some(format!("f{address}")))
}

fn found(profiles: Vec<RankProfile>) -> Vec<String> {
    let analysis = analyse(Job::of(profiles));
    analysis.report().findings.iter().map(|finding| format!("{} {}", finding.id, finding.r#where)).collect()
}

fn text(analysis: &Analysis) -> String {
    let mut text = Vec::new();
    analysis.write_text(&mut text).unwrap();
    String::from_utf8(text).unwrap()
}

#[test]
fn the_source_of_a_chain_of_10_000_ranks_is_found_and_the_report_stays_short() {
    let (folder, mut work) = (tempfile::tempdir().unwrap(), vec![40; 10_000]);
    work[7777] = 100;
    for profile in ring(&work) {
        let file = File::create(folder.path().join(format!("{}.json", profile.rank))).unwrap();
        profile.write(&mut BufWriter::new(file)).unwrap();
    }
    let analysis = analyse(Job::read(folder.path(), false).unwrap());
    let (text, page) = (text(&analysis), analysis.page());
    assert!(text.starts_with("warning: load-imbalance at rank 7777\n") && text.len() < 2000, "{text}");
    assert!(
        text.contains("So 9999 ranks lost 60.0 s each") && text.contains("a chain of 9994 more ranks"),
        "{text}"
    );
    assert!(page.contains("<span class=\"accused\">7777</span>") && page.len() < 60_000, "{}", page.len());
}

#[test]
fn a_rank_is_accused_only_if_it_works_longer_and_is_waited_for() {
    assert_eq!(found(ring(&[50, 90, 50, 50, 50, 95])), ["load-imbalance ranks 1,5"]);
    assert_eq!(found(ring(&[90, 95, 100, 92])), [""; 0]);
    // They take turns at being late.
    assert_eq!(found(ring(&[40, 40, 40, 40])), [""; 0]);
    // A master that only hands out work.
    assert_eq!(found(ring(&[1, 99, 99, 99])), [""; 0]);
    let apart = [(40, Some(1)), (40, Some(0)), (100, None)];
    assert_eq!(
        found((0..).zip(apart).map(|(me, (work, partner))| rank(me, 3, work, partner)).collect()),
        [""; 0]
    );
    assert_eq!(found(vec![rank(0, 2, 10, None), rank(1, 2, 100, None)]), ["load-imbalance rank 1"]);
}

#[test]
fn a_host_is_slow_only_if_all_of_its_ranks_are() {
    assert_eq!(found(ring(&[50, 50, 50, 50, 98, 99, 97, 100])), ["slow-host node1"]);
    assert_eq!(found(ring(&[50, 50, 50, 50, 50, 99, 97, 100])), ["load-imbalance ranks 5-7"]);
}

#[test]
fn a_rank_that_stood_in_line_for_its_cpu_is_not_accused_of_working() {
    let mut profiles = ring(&[50, 50, 100, 50]);
    (profiles[2].cpu_ns, profiles[2].run_queue_ns) = (RUN_NS / 2, RUN_NS / 2);
    assert_eq!(found(profiles), ["shared-cores rank 2"]);
}

#[test]
fn a_path_is_slow_beside_the_others_and_its_sender_is_not_late() {
    let profiles = |slow_ms: u64| {
        let profile = |me: u32| {
            let moving_ns = if me == 2 { slow_ms } else { 5000 } * 1_000_000;
            let mut profile =
                RankProfile { host: format!("node{me}"), ..rank(me, 4, 50, Some((me + 1) % 4)) };
            profile.peers.push(Peer {
                rank: Some((me + 3) % 4),
                moving_ns,
                pulled_bytes: 50 << 30,
                ..Peer::default()
            });
            profile.peers[0].waiting_ns = if me == 1 { slow_ms * 1_000_000 } else { 0 };
            profile
        };
        Vec::from_iter((0..4).map(profile))
    };
    assert_eq!(found(profiles(45_000)), ["slow-path node1 to node2"]);
    assert_eq!(found(profiles(6000)), [""; 0]);
    let mut json = Vec::new();
    analyse(Job::of(profiles(45_000))).write_json(&mut json).unwrap();
    assert_eq!(serde_json::from_slice::<Value>(&json).unwrap()["ranks"][1]["waiting_seconds"], 0.0);
}

#[test]
fn tiny_messages_are_named_though_the_language_takes_longer_to_make_the_calls_than_they_do() {
    let profiles = |work: [u64; 2], messages: u64| {
        let mut profiles = ring(&work);
        for site in profiles.iter_mut().flat_map(|profile| &mut profile.sites) {
            (site.class, site.messages, site.small_messages) = (Class::Send, messages, messages);
        }
        profiles
    };
    assert_eq!(found(profiles([85, 85], RUN_NS / 1000)), ["tiny-messages "]);
    assert_eq!(found(profiles([85, 85], RUN_NS / 20_000)), [""; 0]);
    // One of them makes its calls at half speed, or else has real work between them.
    assert_eq!(found(profiles([45, 90], RUN_NS / 1000)), ["tiny-messages "]);
    assert!(found(profiles([45, 90], RUN_NS / 20_000)).contains(&"load-imbalance rank 1".into()));
}

#[test]
fn names_from_the_job_stay_text() {
    let hostile = "<script>\"'&\x1b[2J\u{202e}";
    let mut profiles = ring(&[10, 100]);
    for profile in &mut profiles {
        (profile.host, profile.program, profile.sites[0].call) =
            (hostile.into(), hostile.into(), hostile.into());
        (profile.is_complete, profile.in_call, profile.trace) =
            (false, Some(hostile.into()), vec![(0, 1, 1)]);
    }
    let (analysis, mut json) = (analyse(Job::of(profiles)), Vec::new());
    analysis.write_json(&mut json).unwrap();
    analysis.write_trace(&mut json, &mut |_, _| None).unwrap();
    let (page, json) = (analysis.page(), String::from_utf8(json).unwrap());
    assert!(page.contains("&lt;script&gt;&quot;") && !page.contains("<script"));
    assert!(!(page + &text(&analysis) + &json).contains(['\x1b', '\u{202e}']) && !json.contains("\\u001b"));
}

/// These files must never be changed.
#[test]
fn version_1_is_still_read() {
    let analysis =
        analyse(Job::read(&Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/profiles"), true).unwrap());
    let text = text(&analysis);
    assert!(
        text.starts_with("warning: load-imbalance at rank 1\n") && text.contains("MPI_Allreduce"),
        "{text}"
    );
    let mut trace = Vec::new();
    analysis.write_trace(&mut trace, &mut |_, _| None).unwrap();
    let trace: Value = serde_json::from_slice(&trace).unwrap();
    assert_eq!(trace["traceEvents"].as_array().unwrap().iter().filter(|event| event["ph"] == "X").count(), 4);
}

#[test]
fn damaged_numbers_and_missing_ranks_never_panic() {
    let stored = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/profiles/version-1");
    let (folder, mut random) = (tempfile::tempdir().unwrap(), fastrand::Rng::with_seed(19));
    let numbers = regex::Regex::new("[0-9]+").unwrap();
    for _ in 0..300 {
        for name in ["0.json", "1.json"] {
            let json = fs::read_to_string(stored.join(name)).unwrap();
            let damage = |number: &regex::Captures| {
                let others = ["0", "1", "4294967295", "18446744073709551615"];
                others.get(random.usize(..40)).map_or(number[0].to_owned(), |other| other.to_string())
            };
            fs::write(folder.path().join(name), &*numbers.replace_all(&json, damage)).unwrap();
        }
        match Job::read(folder.path(), true).map(analyse) {
            Ok(analysis) => {
                assert!(text(&analysis).contains("Call sites") && analysis.page().ends_with("</html>\n"));
                analysis.write_trace(Vec::new(), &mut |_, _| None).unwrap();
            }
            Err(cause) => assert!(cause.contains(folder.path().to_str().unwrap())),
        }
    }
}
