//! Which procedures `HAWSER_CHECK` looks at, and the twin of the entry point that shows it their arguments.

use crate::kind::Kind;
use crate::procedure::{Direction, Mode, Parameter, Procedure, Shape};

/// The objects whose handles are followed, and what a message calls them.
const OBJECTS: [(&str, &str); 6] = [
    ("comm", "communicator"),
    ("datatype", "datatype"),
    ("file", "file"),
    ("group", "group"),
    ("op", "operation"),
    ("win", "window"),
];

fn has(procedure: &Procedure, name: &str) -> bool {
    procedure.parameters.iter().any(|each| each.name == name)
}

fn handle_kind(parameter: &Parameter) -> Option<&'static str> {
    if let Kind::Handle(handle) = parameter.kind { Some(handle.name) } else { None }
}

fn has_handle(procedure: &Procedure, direction: Direction, kinds: &[&str]) -> bool {
    let mut directed = procedure.parameters.iter().filter(|each| each.direction == direction);
    directed.any(|each| handle_kind(each).is_some_and(|kind| kinds.contains(&kind)))
}

/// The noun for a handle that the program has to free, or that this call frees.
fn object(procedure: &Procedure, parameter: &Parameter) -> Option<&'static str> {
    let is_concerned = match parameter.direction {
        _ if parameter.shape != Shape::Scalar => false,
        // These give predefined objects.
        Direction::Out => procedure.module != "selection" && procedure.name != "Comm_get_parent",
        Direction::InOut => procedure.name != "Type_commit",
        Direction::In => false,
    };
    let kind = handle_kind(parameter).filter(|_| is_concerned)?;
    OBJECTS.iter().find(|(known, _)| *known == kind).map(|(_, noun)| *noun)
}

fn flow(body: &str) -> &'static str {
    match body {
        "bcast" => "Broadcast",
        "gather" | "gatherv" => "Gather",
        "scatter" | "scatterv" => "Scatter",
        "allgather" | "allgatherv" => "Allgather",
        "alltoall" | "alltoallv" | "alltoallw" => "Alltoall",
        "reduce" => "Reduce",
        "allreduce" | "scan" => "Allreduce",
        "exscan" => "Exscan",
        "reduce_scatter" | "reduce_scatter_block" => "ReduceScatter",
        _ => "Bare",
    }
}

/// The variant of `hawser_core::check::Role`. `None` for a procedure that is not looked at.
fn role(procedure: &Procedure) -> Option<String> {
    let synchronise = |kind| Some(format!("Synchronise(Synchronisation::{kind})"));
    let makes_jointly = has_handle(procedure, Direction::In, &["comm"])
        && has_handle(procedure, Direction::Out, &["comm", "win", "file"])
        && procedure.name != "Comm_create_group"
        && !["process", "survivors"].contains(&procedure.module);
    let is_seen = super::profiled::class(procedure).is_some()
        || procedure.parameters.iter().any(|each| object(procedure, each).is_some());
    let role = match (procedure.module, procedure.body.as_str()) {
        _ if !is_seen || !matches!(procedure.returns, crate::procedure::Returns::ErrorCode) => return None,
        ("p2p", "mprobe" | "improbe") => "Claim",
        ("p2p", "probe" | "iprobe") => "Other",
        ("p2p", _) => "Message",
        ("request", "start" | "startall") => "Start",
        ("request", "request_free") => "Free",
        ("request", "cancel") => "Cancel",
        ("request", body) if body.starts_with("wait") => "Wait",
        ("request", body) if body.starts_with("test") => "Test",
        ("request", _) => "Peek",
        ("collective" | "neighbour", body) => return Some(format!("Collective(Flow::{})", flow(body))),
        (_, "put" | "rput") => "Put",
        (_, "get" | "rget") => "Get",
        ("access", _) if has(procedure, "target_rank") => "Accumulate",
        (_, "win_fence") => return synchronise("Fence"),
        (_, "win_lock" | "win_lock_all") => return synchronise("Lock"),
        (_, "win_unlock" | "win_unlock_all") => return synchronise("Unlock"),
        (_, "win_flush" | "win_flush_all") => return synchronise("Flush"),
        (_, "win_flush_local" | "win_flush_local_all") => return synchronise("FlushLocal"),
        (_, "win_start") => return synchronise("Start"),
        (_, "win_complete") => return synchronise("Complete"),
        (_, "win_wait" | "win_test") => return synchronise("EndExposure"),
        (_, "win_free") => return synchronise("Free"),
        (_, "finalize") => "Finalize",
        _ if makes_jointly => "Collective(Flow::Bare)",
        _ => "Other",
    };
    Some(role.into())
}

/// The fields of `Arguments` that a buffer, a count or a datatype belongs to.
fn sides(procedure: &Procedure, name: &str) -> &'static [&'static str] {
    let starts = |prefixes: &[&str]| prefixes.iter().any(|prefix| name.starts_with(prefix));
    match procedure.module {
        "access" if name == "datatype" => &["send", "receive", "target"],
        "access" if name == "compare_addr" => &[],
        _ if starts(&["target_"]) => &["target"],
        _ if starts(&["origin_"]) && ["get", "rget"].contains(&procedure.body.as_str()) => &["receive"],
        _ if starts(&["send", "sdispls", "origin_"]) => &["send"],
        _ if starts(&["recv", "rdispls", "result_"]) => &["receive"],
        _ if name == "displs" && has(procedure, "sendcounts") => &["send"],
        _ if name == "displs" => &["receive"],
        "p2p" if !has(procedure, "dest") => &["receive"],
        "p2p" if !has(procedure, "source") => &["send"],
        _ => &["send", "receive"],
    }
}

/// For a parameter that describes a buffer: its field of `Side`, and the value.
fn part_of_side(Parameter { name, kind, shape, .. }: &Parameter) -> Option<(&'static str, String)> {
    Some(match (kind, shape) {
        (Kind::Buffer, _) => ("address", format!("checked::address::<A>({name})")),
        (Kind::Integer { check: "count", .. }, Shape::Scalar) => ("count", format!("{name} as i64")),
        (Kind::Integer { check: "count", .. }, _) => ("counts", format!("checked::integers({name})")),
        (Kind::Integer { .. }, Shape::OpenArray) => ("displacements", format!("checked::integers({name})")),
        (Kind::Handle(handle), Shape::Scalar) if handle.name == "datatype" => {
            ("datatype", format!("{name}.owner()"))
        }
        (Kind::Handle(handle), _) if handle.name == "datatype" => {
            ("datatypes", format!("checked::datatypes({name})"))
        }
        _ => return None,
    })
}

/// The statements that put a parameter where the checker looks for it.
fn show(procedure: &Procedure, parameter: &Parameter) -> String {
    use Direction::{In, InOut, Out};
    let Parameter { name, direction, shape, .. } = *parameter;
    let moves_data = ["p2p", "collective", "access"].contains(&procedure.module);
    if let Some((field, value)) = part_of_side(parameter).filter(|_| moves_data) {
        return sides(procedure, name)
            .iter()
            .map(|side| format!("given.{side}.{field} = {value};\n"))
            .collect();
    }
    let own = match (handle_kind(parameter), direction, name) {
        // Of two communicators, the second is significant only at a leader.
        (Some("comm"), In, _) if !parameter.lazy => format!("given.comm = {name}.owner();"),
        (Some("win"), In, _) => format!("given.window = {name}.owner();"),
        (Some("win"), InOut, _) => format!("given.window = checked::id({name});"),
        (Some("op"), In, _) => format!("given.op = {name}.owner();"),
        (Some("message"), InOut, _) => format!("given.message = checked::id({name});"),
        (Some("message"), Out, _) => format!("outputs.message = {name};"),
        (Some("request"), Out, _) => format!("outputs.request = {name};"),
        (Some("request"), ..) if procedure.module == "request" => match (shape, direction) {
            (Shape::Array(length), _) => format!("given.requests = checked::ids({name}, {length});"),
            (_, In) => format!("given.requests = checked::ids(&{name}, 1);"),
            _ => format!("given.requests = checked::ids({name}, 1);"),
        },
        (_, In, "root") if moves_data => "given.root = Some(root);".into(),
        _ if !moves_data && procedure.module != "request" => String::new(),
        (_, _, "dest" | "rank" | "target_rank") => format!("given.rank = Some({name});"),
        (_, _, "source") => "given.source = arg::source::<A>(source.into(), \"\").ok();".into(),
        (_, _, "tag" | "sendtag") if has(procedure, "dest") => format!("given.send_tag = {name};"),
        (_, _, "tag" | "recvtag") => {
            format!("given.receive_tag = Some({name}).filter(|&tag| tag != A::ANY_TAG);")
        }
        (_, _, "target_disp") => "given.displacement = target_disp;".into(),
        (_, _, "lock_type") => "given.is_exclusive = lock_type == A::LOCK_EXCLUSIVE;".into(),
        (_, _, "assert") => "given.denies_accesses = assert & A::MODE_NOPRECEDE != 0;".into(),
        (_, _, "flag" | "indx" | "outcount" | "indices") => format!("outputs.{name} = {name};"),
        (_, _, "status" | "statuses") => format!("outputs.statuses = Some({name});"),
        _ => String::new(),
    };
    let lifetime = match (object(procedure, parameter), direction) {
        (Some(noun), Out) => format!("outputs.made = Some(checked::made({noun:?}, {name}));"),
        (Some(noun), _) => format!("given.freed = checked::id({name}).map(|id| ({noun:?}, id.0));"),
        (None, _) => String::new(),
    };
    format!("{own}{lifetime}\n")
}

/// For a standard send: the same procedure with the body that a checked job uses.
pub fn unbuffered(procedure: &Procedure) -> Option<Procedure> {
    ["send", "isend", "send_init"].contains(&procedure.body.as_str()).then(|| {
        let mut twin = procedure.clone();
        twin.body = format!("unbuffered_{}", procedure.body);
        twin
    })
}

/// The body of the function that checks a call, if the procedure is looked at. `names` are its arguments.
pub fn body(procedure: &Procedure, names: &str) -> Option<String> {
    let role = role(procedure)?;
    let manner = match procedure.mode {
        Some(mode) => mode,
        None if !has_handle(procedure, Direction::Out, &["request"]) => Mode::Blocking,
        None if procedure.name.contains("_init") => Mode::Persistent,
        None => Mode::Nonblocking,
    };
    let mut shown: String = procedure.parameters.iter().map(|each| show(procedure, each)).collect();
    if procedure.module == "access" && has(procedure, "datatype") {
        shown += "(given.send.count, given.receive.count, given.target.count) = (1, 1, 1);\n";
    }
    if procedure.body.ends_with("_replace") {
        shown += "given.replaces = true;\n";
    }
    // The checker needs the statuses that the program ignores.
    let status =
        ["status", "statuses"].into_iter().find(|name| shown.contains(&format!("statuses = Some({name})")));
    let callee = if unbuffered(procedure).is_some() { "unbuffered" } else { "general" };
    Some(format!(
        "static PROCEDURE: Procedure = Procedure::new({name:?}, Class::Other);\nlet call = Call::begin(&PROCEDURE);\n\
         let (given, outputs) = (&mut Arguments::new(Role::{role}, Manner::{manner:?}), &mut Outputs::<A>::new());\n\
         {shown}checked::around(&call, c{name:?}, given, outputs, &|{}| {callee}({names}))",
        status.unwrap_or("_"),
        name = procedure.whole_name(),
    ))
}
