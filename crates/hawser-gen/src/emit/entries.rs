//! The `extern "C"` entry points. Each checks and converts its arguments, calls the body that all ABIs
//! share, stores the results, and gives a failure to the error handler.
//!
//! The text is compiled inside a module of hawser-abi that names the ABI `A`.

use crate::Abi;
use crate::kind::{HandleKind, Kind};
use crate::procedure::{Direction, Mode, Parameter, Procedure, Returns, Shape, extensions, procedures};

pub fn entries(abi: Abi) -> String {
    let own = extensions(abi).into_iter().filter(|procedure| !procedure.is("alias"));
    let text = |procedure: Procedure| match procedure.absent_feature() {
        Some(feature) => refusal(&procedure, feature, abi),
        None => entry(&procedure, abi),
    };
    procedures().into_iter().chain(own).map(text).collect()
}

fn signature(procedure: &Procedure) -> String {
    Vec::from_iter(procedure.parameters.iter().map(|each| declaration(each, procedure.large))).join(", ")
}

/// The head of a function with the procedure's parameters, which has `symbol` in the archive.
fn head(procedure: &Procedure, symbol: &str, function: &str, result: &str) -> String {
    format!(
        "#[unsafe(export_name = {symbol:?})]\npub unsafe extern \"C\" fn {function}({}) -> {result}",
        signature(procedure)
    )
}

fn names(procedure: &Procedure) -> String {
    Vec::from_iter(procedure.parameters.iter().map(|parameter| parameter.name)).join(", ")
}

/// The entry point of an extension that Hawser lacks. It leaves null handles, for programs that ignore its code.
fn refusal(procedure: &Procedure, feature: &str, abi: Abi) -> String {
    let made = procedure.parameters.iter().filter(|parameter| {
        parameter.direction == Direction::Out && matches!(parameter.kind, Kind::Handle(_))
    });
    let clear: String = made.map(|each| format!("{}.as_mut().map(Handle::clear);\n", each.name)).collect();
    let (result, end) = match procedure.returns {
        Returns::ErrorCode => ("c_int", ""),
        _ => ("*mut c_void", ";\nstd::ptr::null_mut()"),
    };
    format!(
        "#[allow(unused_variables)]\n{} {{\n{clear}\
         raise::<A>({:?}, {}, crate::body::extension::absent({feature:?}).into()){end}\n}}\n\n",
        head(procedure, &procedure.symbol(abi), &procedure.whole_name(), result),
        procedure.whole_name(),
        owner(procedure),
    )
}

/// What a call that starts, completes or frees requests does first, for the sake of Fortran's array sections.
fn staging(procedure: &Procedure) -> Option<String> {
    let purpose = match procedure.name.as_str() {
        _ if procedure.module != "request" => return None,
        "Cancel" => return None,
        "Start" | "Startall" => "Starting",
        "Request_free" => "Freeing",
        _ => "Completing",
    };
    let is_request =
        |each: &&Parameter| matches!(each.kind, Kind::Handle(handle) if handle.name == "request");
    let Parameter { name, shape, direction, .. } = procedure.parameters.iter().find(is_request)?;
    let requests = match (shape, direction) {
        (Shape::Array(length), _) => format!("{name}, {length}"),
        (_, Direction::In) => format!("&{name}, 1"),
        _ => format!("{name}, 1"),
    };
    Some(format!(
        "if staging::is_in_use() && let Some(code) = staging::around::<A>({requests}, Purpose::{purpose}, \
         &move || general({})) {{ return code; }}\n",
        names(procedure),
    ))
}

/// The source of an entry point, built up one parameter at a time.
#[derive(Default)]
struct EntryPoint {
    /// Whether to inline the conversion of handles. Cold entry points call a function, which compiles faster.
    hot: bool,
    /// The parameter before this one, if that counts a message's items.
    count: Option<&'static str>,
    scalar_checks: String,
    /// These come second, because they use lengths that have been checked.
    array_checks: String,
    arguments: Vec<String>,
    results: Vec<String>,
    stores: String,
}

/// The result's type, and the statements that do all of a procedure's work.
fn general_body(procedure: &Procedure) -> (String, String) {
    let mut call = EntryPoint { hot: procedure.is("hot"), ..EntryPoint::default() };
    for parameter in &procedure.parameters {
        call.add(parameter, procedure.large);
        let is_count = matches!(parameter.kind, Kind::Integer { check: "count", .. })
            && parameter.shape == Shape::Scalar;
        call.count = (is_count && !parameter.lazy && procedure.module == "p2p").then_some(parameter.name);
    }
    if procedure.is("form") {
        call.arguments.push(format!("Form::{}", if procedure.large { "Large" } else { "Small" }));
    }
    if matches!(procedure.mode, Some(Mode::Persistent)) {
        // Its hints are checked and then ignored, so that one body serves every twin.
        call.scalar_checks += &format!("let _ = {};\n", call.arguments.pop().expect("the info"));
    }
    call.arguments.extend(procedure.mode.map(|mode| {
        format!("collective::Called {{ manner: std::marker::PhantomData::<collective::{mode:?}>, is_strict: A::FOLLOWS_MPICH }}")
    }));

    let EntryPoint { scalar_checks, array_checks, arguments, results, stores, .. } = call;
    let generic = if procedure.is("generic") || procedure.is("tool") { "::<A>" } else { "" };
    let body =
        format!("crate::body::{}::{}{generic}({})", procedure.module, procedure.body, arguments.join(", "));
    let (whole_name, staging) = (procedure.whole_name(), staging(procedure));
    let (result, code) = match procedure.returns {
        Returns::Double => ("f64".to_owned(), body),
        Returns::Value(kind) => (
            rust_type(kind, false),
            format!("crate::body::{}::{}({})", procedure.module, procedure.body, names(procedure)),
        ),
        Returns::ErrorCode => {
            let started = match () {
                () if procedure.is("anytime") || procedure.is("hot") => "",
                () if procedure.is("tool") => "crate::body::tool::require_initialized::<A>()?;\n",
                () => "require_running()?;\n",
            };
            let failed = match given_handler(procedure) {
                _ if procedure.is("tool") => "crate::body::tool::code_of::<A>(failure)".to_owned(),
                Some((nobody, handler)) => format!(
                    "crate::body::errhandler::raise_to::<A>({whole_name:?}, Owner::{nobody}(None), {handler}, failure)"
                ),
                None => format!("raise::<A>({whole_name:?}, {}, failure)", owner(procedure)),
            };
            // A call that works with or without MPI, such as MPI_Initialized, is not worth naming as the last.
            let (enter, leave) =
                match procedure.is("anytime") && procedure.name != "Finalize" || procedure.is("tool") {
                    true => (String::new(), ""),
                    false => (format!("calls::enter(c{whole_name:?});\n"), "calls::leave();\n"),
                };
            let code = format!(
                "{enter}let outcome = (|| -> Outcome<()> {{\n{started}{scalar_checks}{array_checks}let ({}) = {body}?;\n\
                 {stores}Ok(())\n}})();\n\
                 {leave}match outcome {{\nOk(()) => 0,\nErr(failure) => {failed},\n}}",
                results.join(", "),
            );
            ("c_int".to_owned(), code)
        }
    };
    (result, staging.unwrap_or_default() + &code)
}

fn entry(procedure: &Procedure, abi: Abi) -> String {
    let ((result, code), whole_name) = (general_body(procedure), procedure.whole_name());
    let if_unstaged =
        if staging(procedure).is_some() { "if staging::is_in_use() { None } else " } else { "" };
    let (symbol, names) = (procedure.symbol(abi), names(procedure));
    let exported = head(procedure, &symbol, &whole_name, &result);
    let inner = |function| head(procedure, &format!("{symbol}.{function}"), function, &result);
    let Some(checked) = super::checked::body(procedure, &names) else {
        return format!("{exported} {{\n{code}\n}}\n\n");
    };
    let function = |name, body: &str| format!("#[inline(never)]\n{} {{\n{body}\n}}\n", inner(name));
    let timed = super::profiled::body(procedure, &names).map(|body| function("profiled", &body));
    let unbuffered =
        super::checked::unbuffered(procedure).map(|twin| function("unbuffered", &general_body(&twin).1));
    let profiled = if timed.is_some() { "profiled" } else { "general" };
    let observers =
        function("checked", &checked) + &timed.unwrap_or_default() + &unbuffered.unwrap_or_default();
    // The entry point, or a fast one's fallback, jumps to one of the twins. A module names them for the procedure.
    let twins = |general: &str, chooser: &str| {
        format!(
            "mod {whole_name} {{\nuse super::*;\n{}{observers}\
             #[unsafe(naked)]\n{chooser} {{ choose!({profiled}, checked, general) }}\n}}\n\n",
            function("general", general),
        )
    };
    if !procedure.is("fast") || matches!(procedure.mode, Some(Mode::Nonblocking | Mode::Persistent)) {
        return twins(&code, &exported);
    }
    let name = procedure.name.to_lowercase();
    let attempt = |asks_gpu: bool| {
        format!(
            "({if_unstaged}{{ crate::fast_path::{}::<A, {asks_gpu}>({names}) }})",
            name.trim_end_matches("_c")
        )
    };
    let finish = format!(
        "calls::leave();\nmatch outcome {{\nOk(()) => 0,\nErr(failure) => raise::<A>({whole_name:?}, {}, failure.into()),\n}}",
        owner(procedure),
    );
    let general = format!(
        "if (hawser_sys::gpu::is_loaded() || profile::is_on()) && let Some(outcome) = {} {{\nreturn {{ {finish} }};\n}}\n{code}",
        attempt(true),
    );
    format!(
        "{exported} {{\ncalls::enter(c{whole_name:?});\n\
         let Some(outcome) = {} else {{ std::hint::cold_path(); return {whole_name}::fallback({names}) }};\n{finish}\n}}\n\n{}",
        attempt(false),
        twins(&general, &inner("fallback")),
    )
}

/// For a procedure that is given the handler of the object that it makes: that object's kind, and the parameter.
fn given_handler(procedure: &Procedure) -> Option<(&'static str, &'static str)> {
    let find = |kind: &str, direction| {
        procedure.parameters.iter().find(|parameter| {
            parameter.direction == direction
                && matches!(parameter.kind, Kind::Handle(handle) if handle.name == kind)
        })
    };
    let made = find("comm", Direction::Out)
        .and(Some("Comm"))
        .or(find("session", Direction::Out).and(Some("Session")));
    made.zip(find("errhandler", Direction::In).map(|handler| handler.name))
}

/// The object whose error handler hears of a failure (MPI 5.0, sections 9.3 and 14.7).
fn owner(procedure: &Procedure) -> String {
    let given = |kind: &str| {
        let parameter = procedure.parameters.iter().find(|parameter| {
            parameter.direction != Direction::Out
                && parameter.shape == Shape::Scalar
                && matches!(parameter.kind, Kind::Handle(handle) if handle.name == kind)
        })?;
        let name = parameter.name;
        Some(if parameter.direction == Direction::In {
            format!("{name}.owner()")
        } else {
            format!("{name}.as_ref().and_then(|handle| handle.owner())")
        })
    };
    if let Some(session) = given("session") {
        return format!("Owner::Session({session})");
    }
    if let Some(window) = given("win") {
        return format!("Owner::Win({window})");
    }
    match (given("file"), given("comm")) {
        (Some(file), _) => format!("Owner::File({file})"),
        (None, _) if procedure.module == "file" || procedure.body == "register_datarep" => {
            "Owner::File(None)".to_owned()
        }
        (None, comm) => format!("Owner::Comm({})", comm.as_deref().unwrap_or("None")),
    }
}

impl EntryPoint {
    fn add(&mut self, parameter: &Parameter, large: bool) {
        use Direction::{In, InOut, Out};
        let Parameter { name, kind, direction, shape, .. } = *parameter;
        let label = format!("{name:?}");
        let checked = match (kind, direction, shape) {
            (Kind::Unused { .. }, ..) => return,
            (Kind::Buffer, ..) => format!("Buffer::new::<A>({name}, {label})"),
            (Kind::Callback { .. } | Kind::Raw { .. }, ..) | (Kind::Pointer, In, _) => name.to_owned(),
            (Kind::String, In, _) if parameter.lazy => format!("&|| arg::string({name}, {label})"),
            (Kind::String, In, _) => format!("arg::string({name}, {label})?"),
            (Kind::String, ..) => format!("Text::new({name}, {label})"),
            (Kind::Status, Out, Shape::Scalar) => format!("CStatus::wanted({name})"),
            (Kind::Status, Out, Shape::Array(length)) => format!("CStatus::wanted_array({name}, {length}_)"),
            (Kind::Status, In, _) => format!("arg::pointer({name}, {label})?.as_ref()"),

            (_, InOut, _) | (_, Out, Shape::OpenArray) if parameter.optional => format!("{name}.as_mut()"),

            (Kind::Handle(_), In, Shape::Scalar) if self.count.is_some() => {
                format!("{name}.for_items({}_, {label})?", self.count.unwrap_or_default())
            }
            (_, In, Shape::Scalar) if parameter.raw => name.to_owned(),
            (_, In, Shape::Scalar) if parameter.lazy => format!("&|| {}", self.read(parameter, name, &label)),
            (_, In, Shape::Scalar) => format!("{}?", self.read(parameter, name, &label)),
            (_, In, _) => {
                let element = format!("array.cast::<{}>().add(index).read()", rust_type(kind, large));
                let array = format!(
                    "Array::new({name}.cast(), {label}, |array, index| {})",
                    self.read(parameter, &element, "\"it\"")
                );
                if let Shape::Array(length) = shape { format!("{array}.read({length}_)?") } else { array }
            }
            (_, _, Shape::Array(length)) => format!("arg::slice({name}, {length}_, {label})?"),
            (_, _, Shape::OpenArray) => format!("arg::pointer({name}, {label})?"),

            (Kind::Integer { .. }, InOut, _) => {
                let value = self.read(parameter, &format!("arg::pointer({name}, {label})?.read()"), &label);
                self.stores += &format!("{name}.write(arg::narrow::<A, _>(*{name}_));\n");
                format!("&mut {value}?")
            }
            (_, Out, _) if !parameter.lazy => {
                let value = match kind {
                    Kind::Handle(_) if self.hot => format!("Handle::new({name}_)"),
                    Kind::Handle(_) => format!("Handle::make({name}_)"),
                    Kind::Pointer => format!("{name}_"),
                    _ => format!("arg::narrow::<A, _>({name}_)"),
                };
                self.results.push(format!("{name}_"));
                if parameter.optional {
                    self.stores += &format!("if !{name}.is_null() {{ {name}.write({value}); }}\n");
                } else {
                    self.scalar_checks += &format!("arg::pointer({name}, {label})?;\n");
                    if matches!(kind, Kind::Handle(HandleKind { name: "comm", .. })) {
                        // Programs take a null communicator as the sign of a failure.
                        self.array_checks += &format!("{name}.write(Handle::new(None));\n");
                    }
                    self.stores += &format!("{name}.write({value});\n");
                }
                return;
            }
            _ => format!("arg::pointer({name}, {label})?.as_mut()"),
        };
        let checks = if shape == Shape::Scalar { &mut self.scalar_checks } else { &mut self.array_checks };
        *checks += &format!("let {name}_ = {checked};\n");
        self.arguments.push(format!("{name}_"));
    }

    /// An expression for the checked form of the C value `value`, as a `Result`.
    fn read(&self, parameter: &Parameter, value: &str, label: &str) -> String {
        match parameter.kind {
            Kind::Integer { check, .. } => format!("arg::{check}({value} as i64, {label})"),
            Kind::Handle(_) => {
                let method = match (self.hot, parameter.nullable) {
                    (true, false) => "get",
                    (true, true) => "optional",
                    (false, false) => "fetch",
                    (false, true) => "fetch_optional",
                };
                format!("{value}.{method}({label})")
            }
            _ => format!("Ok({value})"),
        }
    }
}

fn declaration(parameter: &Parameter, large: bool) -> String {
    let rust = rust_type(parameter.kind, large);
    let by_value = match parameter.kind {
        Kind::Buffer | Kind::Callback { .. } | Kind::Raw { .. } | Kind::Unused { .. } => true,
        Kind::String | Kind::Status => false,
        _ => parameter.direction == Direction::In && parameter.shape == Shape::Scalar,
    };
    let unused = if matches!(parameter.kind, Kind::Unused { .. }) { "_" } else { "" };
    format!("{unused}{}: {}{rust}", parameter.name, if by_value { "" } else { "*mut " })
}

fn rust_type(kind: Kind, large: bool) -> String {
    let name = match kind {
        Kind::Integer { c, .. } => match c[usize::from(large)] {
            "int" | "MPI_Fint" | "MPI_T_cb_safety" | "MPI_T_source_order" | "MPI_F08_status" => "c_int",
            "MPI_Aint" => "isize",
            _ => "i64",
        },
        Kind::Handle(HandleKind { id, name, .. }) => {
            return format!("Handle<A, {}>", id.unwrap_or_else(|| panic!("no id stands for a {name}")));
        }
        Kind::Buffer | Kind::Pointer | Kind::Callback { .. } => "*mut c_void",
        Kind::String => "c_char",
        Kind::Status => "CStatus<A>",
        Kind::Range => "[c_int; 3]",
        Kind::Raw { rust, .. } | Kind::Unused { rust, .. } => rust,
    };
    name.to_owned()
}
