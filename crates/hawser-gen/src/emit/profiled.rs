//! Which procedures are profiled, and the twin of the entry point that times each.

use crate::kind::Kind;
use crate::procedure::{Direction, Mode, Procedure, Returns, Shape};

/// The variant of `hawser_core::profile::Class`. `None` for a procedure that neither communicates nor waits.
pub(super) fn class(procedure: &Procedure) -> Option<&'static str> {
    let (name, has) =
        (procedure.name.as_str(), |wanted| procedure.parameters.iter().any(|each| each.name == wanted));
    let makes_jointly = procedure.parameters.iter().any(|each| {
        each.direction == Direction::Out
            && matches!(each.kind, Kind::Handle(handle) if ["comm", "win"].contains(&handle.name))
    });
    let is_test = ["Test", "Iprobe", "Improbe", "Request_get_status", "Win_test", "Parrived"];
    let does_io = ["open", "close", "sync", "set_size", "preallocate", "set_view", "delete"];
    Some(match procedure.module {
        _ if !matches!(procedure.returns, Returns::ErrorCode) => return None,
        "p2p" | "request" | "access" | "partitioned"
            if is_test.iter().any(|start| name.starts_with(start)) =>
        {
            "Test"
        }
        "p2p" if has("dest") => "Send",
        "p2p" if has("buf") => "Receive",
        "request" if name.starts_with("Start") => "Send",
        "p2p" | "request" => "Wait",
        "partitioned" => "Send",
        "collective" | "neighbour" => "Collective",
        "access" => "OneSided",
        "file_access" => "File",
        "file" if does_io.contains(&name.trim_start_matches("File_")) => "File",
        _ if makes_jointly || ["Finalize", "Win_free", "Comm_disconnect"].contains(&name) => "Other",
        _ => return None,
    })
}

/// An expression for the `Traffic` of a call that has succeeded.
fn traffic(procedure: &Procedure) -> String {
    let name = procedure.name.to_lowercase();
    let has = |wanted: &str| {
        procedure.parameters.iter().any(|each| each.name == wanted && each.shape == Shape::Scalar)
    };
    let sizes = [("count", "datatype"), ("sendcount", "sendtype"), ("target_count", "target_datatype")];
    // Every rank must give these, while it may leave the send's unset.
    let received = [("recvcount", "recvtype"), ("recvcount", "datatype")];
    let prefers_received =
        procedure.module == "collective" && (name.contains("all") || name.contains("scatter"));
    let mut choices = received.iter().filter(|_| prefers_received).chain(&sizes);
    let size = match choices.find(|(count, datatype)| has(count) && has(datatype)) {
        _ if name.contains("_init") || matches!(procedure.mode, Some(Mode::Persistent)) => {
            return "Traffic::Unknown".into();
        }
        Some((count, datatype)) => format!("{count} as i64, {datatype}.id()"),
        None if has("target_rank") => "1, datatype.id()".into(),
        None if name.ends_with("barrier") => "0, None".into(),
        None if name == "start" => return "Traffic::Started(&mut started::<A>(request, 1))".into(),
        None if name == "startall" => return "Traffic::Started(&mut started::<A>(requests, count))".into(),
        None => return "Traffic::Unknown".into(),
    };
    let target = match () {
        () if has("dest") => "Rank(comm.id(), dest)",
        () if has("target_rank") => "InWindow(win.id(), target_rank)",
        () => "Several",
    };
    format!("Traffic::Items({size}, Target::{target})")
}

/// The body of the function that times `general`, if the procedure is profiled. `names` are its arguments.
pub fn body(procedure: &Procedure, names: &str) -> Option<String> {
    Some(format!(
        "static PROCEDURE: Procedure = Procedure::new({:?}, Class::{});\nlet call = Call::begin(&PROCEDURE);\n\
         let code = general({names});\nif code == 0 {{ call.end({}) }} else {{ call.end(Traffic::Unknown) }}\ncode",
        procedure.whole_name(),
        class(procedure)?,
        traffic(procedure),
    ))
}
