//! What signals and stack traces mean: whose code crashed, whether it aborted on purpose, or where a live
//! process waits. A frame is judged by its file's name and its symbol, never by its folder.

use std::sync::LazyLock;

use regex::bytes::Regex;

use super::draft::Drafts;
use super::facts::{Observation, Observations};
use super::frames::{StackFrame, StackTrace};
use super::pattern;
use crate::Severity;

/// A signal explains a trace that begins within so many lines after it.
const NEAR: u64 = 200;

macro_rules! names {
    ($($name:ident = $source:literal;)*) => {
        $(static $name: LazyLock<Regex> = LazyLock::new(|| pattern(concat!("(?x)^(?:", $source, ")")));)*
    };
}

names! {
    SYSTEM_FILE = r"lib(c|m|pthread|dl|rt|gcc_s|stdc\+\+|c\+\+|gfortran|gomp|iomp5|cuda|cudart|event\w*|system_\w+|asan|ifcore\w*|intlc|irc)[.-]
        | ld-|linux-vdso|\?";
    SYSTEM_SYMBOL = r"(__gi_)?_*(mem(cpy|move|set|cmp)|str(len|cmp|cpy|ncpy)|intel_\w*mem|libc_|int_(malloc|free)|malloc_|pthread_|gnu_cxx|cxa_|cxxabi)
        | (__gi_)?_*(malloc|c?free|calloc|realloc|g?raise|gsignal|abort|assert_fail\w*|kill)$ | std::terminate";
    LIBRARY_FILE = r"lib(mpi|mpich|mpifort|mpicxx|mpi_\w+|open-\w+|mca_\w+|uc[pstmc](_\w+)?|hcoll|ocoms|fabric|psm\w*|pmi\w*|prrte|ibverbs|rdmacm|mlx\d|mxm|sharp\w*|oshmem|nccl[\w-]*|hwloc|\w+-fi|\w+-rdm\w*)([.-]|$)
        | h?mca_";
    LIBRARY_SYMBOL = r"_*(uc[pstmc]|ompi|opal|orte|prte|h?mca|pmix\d?|pmpi|mpi[dr]\w*|mpii|mpl|ofi|rxm|fi|hcoll|psm[23i]?|mlx\d|ibv|mxm|ocoms|vmc|psmx[23]?|psmi|vrb|rxd|smr|cxip|efa)_";
    LIBRARY_SOURCE = r"(btl|pml|mtl|osc|uc[ptc]|ompi|opal|orte|prte|pmix|mpi[dr]\w*|ch[34]u?|(ib|rc|dc|ud)_(mlx5|verbs)
        | hcoll|bcol|coll_(base|basic|tuned|han|hcoll|ucc|ml)|ofi|rxm|psmx[23]?|ibv)(_|$)";
    DEPENDENCY_FILE = r"lib(xml2|numa|udev|pciaccess|nl|opencl|ze_loader|rocm_smi|nvidia-ml|ltdl|munge|slurm|xpmem|gdrapi|cxi)\w*[.-] | hwloc_";
    STARTING = r"p?mpi_init | ompi_(mpi|rte|mpi_instance)_init | (pmix|orte|opal)_init | mpi[ird]_init | hwloc_topology_load";
    HANDLER = r"ucs_(handle_error|debug_|error_) | for__signal | print_backtrace | error_sighandler | show_stackframe | opal_backtrace
        | _gfortran\w*backtrace | backtrace_handler";
    TRAMPOLINE = r"signalhandlercalled | _*(restore_rt|sigtramp|kernel_rt_sigreturn|kernel_sigtramp|funlockfile|l_unlock) | (__gi_)?_*(killpg|sigaction)";
    BOTTOM = r"_*libc_start_ | start_thread | _*clone3?$ | _start$";
    DELIBERATE = r"ucs_(fatal_error|log_d) | uct_ib_mlx5_completion_with_err | (__gi_)?_*(abort|assert_fail)$ | p?mpi_abort | mpir_assert";
    ASLEEP = r"(__gi_)?_*(libc_)?(epoll_p?wait|p?poll|select|nanosleep|clock_nanosleep|usleep|sched_yield|pthread_cond_|futex|accept|read$)";
    FINALIZE = r"p?mpi_finalize | ompi_(mpi_)?finalize | mpi[di]_finalize";
    ONE_SIDED = r"p?mpi_(win_(flush|lock|unlock|free|fence|wait|complete|start|sync|create|allocate)|fetch_and_op|compare_and_swap|r?get_accumulate|r?accumulate|r?put|r?get)(_all|_local|_local_all)?_?(f|f08_?)?$
        | ompi_osc_\w*(flush|lock|fence|free|complete)";
}

fn is(names: &Regex, name: &str) -> bool {
    names.is_match(name.as_bytes())
}

fn is_system(frame: &StackFrame) -> bool {
    is(&SYSTEM_FILE, &frame.file)
        || frame.file.is_empty() && (frame.symbol.is_empty() || is(&SYSTEM_SYMBOL, &frame.symbol))
}

fn is_library(frame: &StackFrame) -> bool {
    is(&LIBRARY_FILE, &frame.file)
        || is(&LIBRARY_SYMBOL, &frame.symbol)
        || is(&LIBRARY_SOURCE, &frame.source)
        || frame.file.is_empty() && frame.symbol.starts_with("mpi_")
}

fn is_handler(frame: &StackFrame) -> bool {
    is(&HANDLER, &frame.symbol) || frame.file.starts_with("libucs.") && frame.symbol.is_empty()
}

/// The first frame that is neither the signal's handling nor the system's.
fn culprit(trace: &StackTrace) -> Option<&StackFrame> {
    let bottom = trace.frames.iter().position(|frame| is(&BOTTOM, &frame.symbol));
    let frames = &trace.frames[..bottom.unwrap_or(trace.frames.len())];
    let frames = &frames[..=frames.iter().rposition(|frame| !is_system(frame))?];
    // A handler may be anyone's, but the frame through which it returns is the C library's, often unnamed.
    let trampoline = frames.iter().enumerate().position(|(depth, frame)| {
        let is_libc = ["libc.", "libc-", "libpthread"].iter().any(|name| frame.file.starts_with(name));
        is(&TRAMPOLINE, &frame.symbol)
            || depth <= 4 && is_libc && frame.symbol.is_empty() && !trace.is_debugger
    });
    let below = frames[trampoline.map_or(0, |depth| depth + 1)..].iter();
    below.skip_while(|frame| trampoline.is_none() && is_handler(frame)).find(|frame| !is_system(frame))
}

/// Whether the library answers for this frame: it is the library's own, or only the library can have called it.
/// MPI does call the program back, in a reduction for one, but not while it starts.
fn is_for_library(frame: &StackFrame, trace: &StackTrace) -> bool {
    let mut callers = trace.frames.iter().skip_while(|other| !std::ptr::eq(*other, frame)).skip(1);
    let is_helper = |frame: &StackFrame| is_system(frame) || is(&DEPENDENCY_FILE, &frame.file);
    is_library(frame)
        || is_helper(frame) && callers.clone().find(|caller| !is_helper(caller)).is_some_and(is_library)
        || callers.any(|caller| is(&STARTING, &caller.symbol))
}

/// What the kind of signal adds to a crash.
fn describe_signal(facts: &Observations, drafts: &mut Drafts) {
    for id in ["mpi-library-crash", "app-crash", "crash-no-frames"] {
        let Some(draft) = drafts.get(id).filter(|draft| !draft.follows) else { continue };
        if facts.has("illegal-instruction") {
            draft.remark("An illegal instruction most often means that this code was compiled for a newer processor than the node's.");
        } else if facts.has("floating-point-trap") {
            draft.remark(if id == "mpi-library-crash" {
                "The signal is a floating-point trap. If the program turns traps on (-ffpe-trap, -fpe0, feenableexcept), \
                 harmless arithmetic in a library sets them off: turn them on after MPI_Init. Otherwise it divided an integer by zero."
            } else {
                "The signal is arithmetic: an integer divided by zero, or a floating-point trap that the program turned on."
            });
        } else if facts.has("unreadable-mapping") && id == "mpi-library-crash" {
            draft.remark("The address is mapped but may not be touched, as GPU memory is. If the buffer is a GPU's, this MPI was built without support for that.");
        }
    }
}

pub fn judge(traces: &[StackTrace], facts: &Observations, drafts: &mut Drafts) {
    let topics = ["fault", "bus-error", "abort-signal", "interrupt"];
    let signals: Vec<&Observation> =
        facts.all().iter().filter(|each| topics.contains(&each.sign.topic)).collect();
    let mut is_placed = facts.has("placed-crash");
    let (mut finalizing, mut stacks, mut is_in_segment) = (0, 0, false);
    for trace in traces {
        let Some(top) = trace.frames.first() else { continue };
        if facts.of("placed-crash").any(|verdict| (verdict.at()..verdict.at() + NEAR).contains(&top.quote.at))
        {
            continue;
        }
        let signal = signals.iter().rfind(|signal| signal.at() <= top.quote.at);
        let signal = signal.filter(|signal| top.quote.at - signal.at() <= NEAR);
        let topic = signal.map(|signal| signal.sign.topic);
        let has = |names: &Regex| trace.frames.iter().find(|frame| is(names, &frame.symbol));
        let is_deliberate = has(&DELIBERATE).is_some();
        let has_died = is_deliberate
            || is_handler(top)
            || has(&TRAMPOLINE).is_some()
            || !trace.is_debugger && !is(&ASLEEP, &top.symbol) && !top.symbol.contains("progress");
        if topic == Some("interrupt") || topic.is_none() && !has_died {
            stacks += usize::from(trace.frames.iter().any(|frame| frame.symbol.starts_with("main")));
            if let Some(frame) = has(&FINALIZE) {
                finalizing += 1;
                drafts.add("finalize-hang", Severity::Fatal, &frame.quote);
            } else if let Some(frame) = has(&ONE_SIDED) {
                drafts.add("rma-hang", Severity::Fatal, &frame.quote);
            }
            continue;
        }
        // A debugger also lists the threads that were only asleep.
        let Some(frame) = culprit(trace).filter(|_| !is(&ASLEEP, &top.symbol)) else { continue };
        is_placed = true;
        if topic == Some("bus-error") && is_library(frame) {
            is_in_segment = true;
            continue;
        }
        let id = if is_for_library(frame, trace) { "mpi-library-crash" } else { "app-crash" };
        let is_on_purpose = is_deliberate || topic == Some("abort-signal");
        // A trace whose head is missing may be the end of such an abort.
        let follows = is_on_purpose || signal.is_none() && !trace.is_whole();
        let draft = drafts.open(id, Severity::Fatal, follows).quote(&frame.quote);
        if let Some(signal) = signal {
            draft.quote(&signal.quote);
        }
        if is_on_purpose {
            draft.remark("It aborted on purpose, so the reason is in what it printed just before.");
        }
    }
    if let Some(draft) = drafts.get("finalize-hang").filter(|_| stacks > finalizing) {
        draft.remark(format!("{finalizing} of {stacks} stacks are in MPI_Finalize. Read the others first."));
    }
    // A bus error has too many causes to blame /dev/shm with nothing else that points there.
    let may_be_segment = is_in_segment || facts.has("shared-memory");
    for signal in facts.of("bus-error").filter(|_| !may_be_segment && !is_placed) {
        drafts.add("crash-no-frames", Severity::Fatal, &signal.quote).remark(
            "A bus error comes from a mapped file: a full /dev/shm (see `df -h /dev/shm`), a file that shrank, or a \
             program that was rebuilt while it ran.",
        );
    }
    for signal in facts.of("bus-error").filter(|_| may_be_segment) {
        drafts.add("shm-exhausted", Severity::Fatal, &signal.quote).remark(
            "A bus error is what touching a page of a full /dev/shm gives. The log alone cannot exclude a \
             mapped file that shrank, or a program that was replaced while it ran.",
        );
    }
    for signal in facts.of("fault").filter(|_| !is_placed) {
        drafts.add("crash-no-frames", Severity::Fatal, &signal.quote);
    }
    describe_signal(facts, drafts);
    // An abort is a finding only if the log offers nothing that led to it.
    let is_explained = facts.has("abort") || drafts.has_cause();
    for signal in facts.of("abort-signal").filter(|_| !is_explained) {
        drafts
            .open("crash-no-frames", Severity::Fatal, true)
            .quote(&signal.quote)
            .remark("It aborted on purpose, so the reason is in what it printed just before.");
    }
}
