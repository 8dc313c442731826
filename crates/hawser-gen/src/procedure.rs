//! Reads the table of procedures, and expands each row into its large-count and nonblocking forms.

use crate::kind::Kind;
use crate::{Abi, rows};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Direction {
    In,
    Out,
    InOut,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Shape {
    Scalar,
    /// As long as the named parameter says.
    Array(&'static str),
    /// Of a length that only the body can work out.
    OpenArray,
}

#[derive(Clone, Copy)]
pub struct Parameter {
    pub name: &'static str,
    pub kind: Kind,
    pub direction: Direction,
    pub shape: Shape,
    pub nullable: bool,
    pub lazy: bool,
    pub optional: bool,
    pub raw: bool,
}

#[derive(Clone, Copy)]
pub enum Returns {
    ErrorCode,
    Double,
    Value(Kind),
}

/// Which twin of a collective a procedure is.
#[derive(Clone, Copy, Debug)]
pub enum Mode {
    Blocking,
    Nonblocking,
    Persistent,
}

/// One exported function, with its `PMPI_` twin.
#[derive(Clone)]
pub struct Procedure {
    /// `MPI`, unless it is an extension.
    pub prefix: &'static str,
    /// The name after the prefix.
    pub name: String,
    pub module: &'static str,
    pub body: String,
    pub parameters: Vec<Parameter>,
    pub returns: Returns,
    /// Whether this is the large-count form.
    pub large: bool,
    pub mode: Option<Mode>,
    flags: Vec<&'static str>,
}

/// `table/procedures/syntax.txt` describes these.
const TABLES: &[&str] = &[
    include_str!("../table/procedures/collectives.txt"),
    include_str!("../table/procedures/communicators.txt"),
    include_str!("../table/procedures/datatypes.txt"),
    include_str!("../table/procedures/environment.txt"),
    include_str!("../table/procedures/files.txt"),
    include_str!("../table/procedures/objects.txt"),
    include_str!("../table/procedures/point_to_point.txt"),
    include_str!("../table/procedures/processes.txt"),
    include_str!("../table/procedures/tools.txt"),
    include_str!("../table/procedures/windows.txt"),
];

const FLAGS: &[&str] = &[
    "large",
    "nonblocking",
    "persistent",
    "generic",
    "form",
    "anytime",
    "hot",
    "fast",
    "tool",
    "removed",
    "c_only",
    "alias",
    "standard",
    "openmpi",
    "mpich",
];

impl Procedure {
    pub fn is(&self, flag: &str) -> bool {
        assert!(FLAGS.contains(&flag), "no flag is called {flag}");
        self.flags.contains(&flag)
    }

    pub fn whole_name(&self) -> String {
        format!("{}_{}", self.prefix, self.name)
    }

    /// The prefixes under which it is exported: its own, and that for profiling tools.
    pub fn prefixes(&self, abi: Abi) -> Vec<String> {
        let own = self.is_public(abi).then(|| self.prefix.to_owned());
        own.into_iter().chain(self.prefix.starts_with("MPI").then(|| format!("P{}", self.prefix))).collect()
    }

    /// What Hawser would need to have for this extension to work.
    pub fn absent_feature(&self) -> Option<&'static str> {
        self.module.strip_prefix("no ")
    }

    /// The name of the entry point in the archive that all ABIs share. Stack traces show it, so it begins as the
    /// procedure's does.
    pub fn symbol(&self, abi: Abi) -> String {
        format!("{}_{}.{}", if self.is("alias") { "MPI" } else { self.prefix }, self.name, abi.name())
    }

    /// Open MPI's ABI is that of MPI 3.1, and programs that probe for large counts hold it to that. Its
    /// libraries have those forms only under the `PMPI_` names, which the Fortran bindings call.
    pub fn is_public(&self, abi: Abi) -> bool {
        abi != Abi::OpenMpi || !self.name.ends_with("_c")
    }

    fn forms(self) -> Vec<Procedure> {
        let mut forms = vec![self.clone()];
        if self.is("nonblocking") {
            forms[0].mode = Some(Mode::Blocking);
            let mut twin = self.clone();
            twin.name = format!("I{}", self.name.to_lowercase());
            twin.mode = Some(Mode::Nonblocking);
            twin.parameters.push(parameter("out request"));
            forms.push(twin);
        }
        if self.is("persistent") {
            let mut twin = self.clone();
            twin.name = format!("{}_init", self.name);
            twin.mode = Some(Mode::Persistent);
            twin.parameters.extend(["nullable info", "out request"].map(parameter));
            forms.push(twin);
        }
        if self.is("large") {
            let large = |form: Procedure| Procedure { name: format!("{}_c", form.name), large: true, ..form };
            forms.extend(forms.clone().into_iter().map(large));
        }
        forms
    }
}

/// Every procedure of the standard. Each ABI has them all.
pub fn procedures() -> Vec<Procedure> {
    read(TABLES)
}

/// What an ABI has beyond those. An `alias` shares the entry point of the standard's procedure of its name.
pub fn extensions(abi: Abi) -> Vec<Procedure> {
    let mut all = read(&[include_str!("../table/procedures/extensions.txt")]);
    all.retain(|procedure| procedure.is(abi.name()));
    if abi == Abi::OpenMpi {
        // Open MPI 4 had persistent collectives before the standard did.
        let persistent = procedures()
            .into_iter()
            .filter(|each| matches!(each.mode, Some(Mode::Persistent)) && !each.large);
        all.extend(persistent.map(|each| Procedure { prefix: "MPIX", flags: vec!["alias"], ..each }));
    }
    all
}

fn read(tables: &[&'static str]) -> Vec<Procedure> {
    let mut module = "";
    let mut all = Vec::new();
    for text in rows(tables) {
        if text.starts_with('[') {
            module = text.trim_matches(['[', ']']);
        } else {
            all.extend(row(module, text).forms());
        }
    }
    all
}

fn row(module: &'static str, text: &'static str) -> Procedure {
    let [name, list, words] = text.split(['(', ')']).collect::<Vec<_>>()[..] else {
        panic!("a row is Name(parameters) flags: {text}");
    };
    let (prefix, name) = name
        .split_once('_')
        .filter(|(prefix, _)| ["MPIX", "QMPI", "OMPI", "Hawser"].contains(prefix))
        .unwrap_or(("MPI", name));
    let mut procedure = Procedure {
        prefix,
        name: name.to_owned(),
        module,
        body: name.to_lowercase(),
        parameters: list.split_terminator(',').map(parameter).collect(),
        returns: Returns::ErrorCode,
        large: false,
        mode: None,
        flags: Vec::new(),
    };
    for word in words.split_whitespace() {
        if let Some(body) = word.strip_prefix('=') {
            procedure.body = body.to_owned();
        } else if let Some(result) = word.strip_prefix("->") {
            procedure.returns =
                if result == "double" { Returns::Double } else { Returns::Value(kind(result)) };
        } else {
            assert!(FLAGS.contains(&word), "unknown flag {word}: {text}");
            procedure.flags.push(word);
        }
    }
    procedure
}

fn parameter(text: &'static str) -> Parameter {
    let (head, described) =
        text.split_once(':').map_or((text, None), |(head, rest)| (head, Some(rest.trim())));
    let mut modifiers: Vec<_> = head.split_whitespace().collect();
    let name = modifiers.pop().unwrap_or_else(|| panic!("a parameter has no name: {text}"));
    let described = described.unwrap_or(name);
    let (kind_name, shape) = match described.split_once('[') {
        None => (described, Shape::Scalar),
        Some((kind_name, "]")) => (kind_name, Shape::OpenArray),
        Some((kind_name, length)) => (kind_name, Shape::Array(length.trim_end_matches(']'))),
    };
    let mut parameter = Parameter {
        name,
        kind: kind(kind_name),
        direction: Direction::In,
        shape,
        nullable: false,
        lazy: false,
        optional: false,
        raw: false,
    };
    for modifier in modifiers {
        match modifier {
            "out" => parameter.direction = Direction::Out,
            "inout" => parameter.direction = Direction::InOut,
            "nullable" => parameter.nullable = true,
            "lazy" => parameter.lazy = true,
            "optional" => parameter.optional = true,
            "raw" => parameter.raw = true,
            _ => panic!("unknown modifier {modifier}: {text}"),
        }
    }
    parameter
}

fn kind(name: &str) -> Kind {
    Kind::named(name).unwrap_or_else(|| panic!("no kind of parameter is called {name}"))
}
