//! Adds detail to findings from the rest of the log: which peer a timeout names, the limits, and UCX's available
//! transports.

use super::draft::Drafts;
use super::facts::{Observation, Observations};
use super::ports::Port;
use crate::Severity;

/// The largest limit on locked memory, in KiB, that a distribution sets by default. RDMA needs far more.
const LOW_MEMLOCK: u64 = 65536;

pub fn judge(ports: &[Port], facts: &Observations, drafts: &mut Drafts) {
    judge_timeout(facts, drafts);
    judge_transports(ports, facts, drafts);
    judge_memlock(facts, drafts);
    for kill in facts.of("out-of-memory") {
        drafts.add("rank-killed", Severity::Fatal, &kill.quote).remark("The log says that memory ran out.");
    }
    let has_failed = drafts.has_any(&["transport-retry-exceeded", "roce-gid-mismatch", "mtu-mismatch"]);
    if let Some(both) = facts.first("both-link-layers").filter(|_| has_failed) {
        drafts
            .add("mixed-link-layers", Severity::Warning, &both.quote)
            .remark("NCCL took ports of both kinds, and then failed.");
    }
    if let Some(draft) = drafts.get("openib-init-warning").filter(|_| facts.has("ucx-connected")) {
        draft.remark("UCX is connecting the ranks, so it is harmless here. These lines do not show which device UCX chose.");
    }
    if facts.has("absent-key") {
        drafts.note("The key -NONEXIST-KEY is missing on purpose: MPICH asks for it to make a barrier. That error is harmless.");
    }
    if facts.has("gid-warning-switch") && drafts.has_any(&["openib-no-cpcs"]) {
        drafts.note("btl_openib_warn_default_gid_prefix only switches a warning. The GID's index is btl_openib_gid_index.");
    }
}

fn judge_timeout(facts: &Observations, drafts: &mut Drafts) {
    let Some(draft) = drafts.get("transport-retry-exceeded") else { return };
    let lids = facts.values("remote-lid");
    let mut peers: Vec<String> =
        lids.iter().filter(|&&lid| lid != "0").map(|lid| format!("LID {lid}")).collect();
    peers.extend(facts.values("remote-address").into_iter().map(str::to_owned));
    draft.quotes.extend(facts.of("request-number").take(2).map(|request| request.quote.clone()));
    draft.remark(match &peers[..] {
        [] if lids.is_empty() => "The log does not name the peer, and cannot tell these causes apart.".to_owned(),
        [] => "The failed request has remote LID 0, so the log does not name the peer and cannot tell the cause.".to_owned(),
        [peer] => format!(
            "Every failure names {peer}. Look first at that node, its cable and the route, and check whether a rank there died earlier."
        ),
        _ => format!(
            "The failures name {} peers ({}), which points at the reporting host, congestion or a link between switches.",
            peers.len(),
            peers[..peers.len().min(4)].join(", ")
        ),
    });
    if facts.has("dc-queue") {
        draft.remark("The transport was DC. `UCX_TLS=^dc` is an experiment, not a cure.");
    }
    if facts.has("test-table") {
        draft.remark("Outliers of microseconds in perftest cannot explain it: UCX waits 1 s, seven times.");
    }
    if facts.first("abort").is_some_and(|abort| abort.at() < draft.first_line()) {
        draft.remark("A rank had already aborted, so this is probably only an echo of that.");
    }
    let is_first_packet = facts.values("request-number") == ["0"];
    if is_first_packet {
        draft.remark("It was the connection's first packet, which points at addressing and not at load.");
    }
    if let Some(source) = facts.first("link-local-source").filter(|_| !facts.has("on-infiniband")) {
        let draft = drafts.add("roce-gid-mismatch", Severity::Warning, &source.quote);
        draft.remark("The connection that timed out used a link-local GID, which crosses no router.");
    } else if let Some(failure) = facts.first("roce-failure") {
        if is_first_packet {
            let draft = drafts.add("roce-gid-mismatch", Severity::Warning, &failure.quote);
            draft.remark("This is inferred: the very first packet on RoCE got no answer.");
        } else if peers.len() > 1 {
            let draft = drafts.add("roce-packet-loss", Severity::Warning, &failure.quote);
            draft.remark("This is inferred: connections to several peers worked, and then timed out.");
        }
    }
}

fn judge_transports(ports: &[Port], facts: &Observations, drafts: &mut Drafts) {
    // TCP alone is as it should be, unless something shows that the host has an RDMA port.
    let with_port = facts.first("ucx-tcp").filter(|_| ports.iter().any(Port::is_active));
    if let Some(tcp) = facts.first("ucx-over-ipoib").or(with_port).filter(|_| !facts.has("ucx-rdma")) {
        let draft = drafts.add("tcp-fallback", Severity::Warning, &tcp.quote);
        draft.remark("The host has an RDMA port, but no RDMA transport (rc, dc or ud) is listed.");
    }
}

fn judge_memlock(facts: &Observations, drafts: &mut Drafts) {
    // /proc/PID/limits gives the soft and the hard limit side by side, which the flat text cannot tell apart.
    let soft = |limit: &Observation| {
        Some(limit.words.split_whitespace().find_map(|word| word.parse::<u64>().ok())? / 1024)
    };
    let in_bytes = facts.of("locked-bytes").map(|limit| (limit, soft(limit)));
    for (limit, kilobytes) in
        facts.of("locked-kilobytes").map(|limit| (limit, limit.value.parse().ok())).chain(in_bytes)
    {
        // Bug reports include `ulimit -a` whatever the failure, so a low limit alone proves little.
        let is_relevant = !drafts.has_cause() || drafts.has_any(&["memlock-limit", "create-qp-failed"]);
        match kilobytes {
            Some(kilobytes @ ..=LOW_MEMLOCK) if is_relevant => {
                let remark = format!("The limit is {kilobytes} KiB. RDMA wants it unlimited.");
                drafts.add("memlock-limit", Severity::Warning, &limit.quote).remark(remark);
            }
            Some(kilobytes @ ..=LOW_MEMLOCK) => {
                drafts.note(format!("Locked memory is limited to {kilobytes} KiB. That is too little for RDMA, but not what failed here."));
            }
            _ => {
                if let Some(draft) = drafts.get("memlock-limit") {
                    draft.remark(
                        "A high limit is shown too. Make sure that it was read inside the job, not at login.",
                    );
                }
            }
        }
    }
}
