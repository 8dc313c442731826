//! Each ABI's constants, error classes and predefined handles, as Rust.

use crate::Abi;
use crate::constant::{Constant, Predefined, constants, error_classes, fault_classes, predefined};
use crate::kind::{HANDLES, HandleKind};

/// The constants that every ABI has, which are the ones that a body can use.
fn shared_constants() -> impl Iterator<Item = Constant> {
    constants().into_iter().filter(|constant| Abi::ALL.iter().all(|&abi| constant.value(abi).is_some()))
}

fn rust_type(constant: &Constant) -> &'static str {
    match constant.c.as_deref() {
        Some("MPI_Offset") => "i64",
        _ if constant.is_address() => "usize",
        _ => "c_int",
    }
}

fn implemented_kinds() -> impl Iterator<Item = &'static HandleKind> {
    HANDLES.iter().filter(|kind| kind.id.is_some())
}

/// The trait `Facts`, which [`facts`] implements.
pub fn facts_trait() -> String {
    let mut text = String::from("pub trait Facts {\nconst ERROR_CLASSES: &[ClassRow];\n");
    text.extend(
        shared_constants().map(|constant| format!("const {}: {};\n", constant.name, rust_type(&constant))),
    );
    text.extend(
        implemented_kinds()
            .map(|kind| format!("const {}_HANDLES: &[Predefined];\n", kind.name.to_uppercase())),
    );
    text + "}\n"
}

/// `impl Facts for A`, and the objects that the ABI exports.
pub fn facts(abi: Abi) -> String {
    let mut text = String::from("impl Facts for A {\n");
    for constant in shared_constants() {
        let (rust, value) = (rust_type(&constant), constant.value(abi).expect("it is shared"));
        text += &format!("const {}: {rust} = {value}_i64 as {rust};\n", constant.name);
    }

    text += "const ERROR_CLASSES: &[ClassRow] = &[\n";
    let standard = error_classes().into_iter().map(|class| ("MPI", class));
    for (prefix, class) in standard.chain(fault_classes().into_iter().map(|class| ("MPIX", class))) {
        let Some(code) = class.constant.value(abi) else { continue };
        let name = class.constant.name;
        let variant: String =
            name.split('_').skip(1).map(|word| word[..1].to_owned() + &word[1..].to_lowercase()).collect();
        text += &format!(
            "ClassRow {{ class: ErrorClass::{variant}, code: {code}, name: \"{prefix}_{name}\", text: {:?} }},\n",
            class.text
        );
    }
    text += "];\n";

    let mut predefined = predefined();
    for kind in implemented_kinds() {
        text += &format!("const {}_HANDLES: &[Predefined] = &[\n", kind.name.to_uppercase());
        text.extend(
            predefined.iter().filter(|handle| handle.kind == kind).filter_map(|handle| row(handle, abi)),
        );
        text += "];\n";
    }
    text += "}\n";

    if abi == Abi::OpenMpi {
        predefined.dedup_by_key(|handle| handle.openmpi_object);
        for handle in predefined {
            let Some(object) = handle.openmpi_object else { continue };
            let bytes = handle.kind.openmpi_bytes;
            text += &format!(
                "#[unsafe(no_mangle)]\npub static mut {object}: Object<{bytes}> = Object([0; {bytes}]);\n"
            );
        }
    }
    text
}

fn row(handle: &Predefined, abi: Abi) -> Option<String> {
    let (value, int) = match abi {
        Abi::Standard | Abi::Mpich => {
            (format!("{:#x}_usize as *const u8", handle.int(abi)?), handle.int(abi)?)
        }
        Abi::OpenMpi => {
            (format!("(&raw const {}).cast()", handle.openmpi_object?), handle.openmpi_fortran.unwrap_or(-1))
        }
    };
    let name = handle
        .name
        .map_or_else(|| handle.openmpi_object.unwrap_or_default().to_owned(), |name| format!("MPI_{name}"));
    let id = match (handle.kind.name, handle.meaning) {
        (_, None) => "None".to_owned(),
        ("datatype", Some(meaning)) => format!("Some(TypeId::of(Primitive::{meaning}).0)"),
        ("op", Some(meaning)) => format!("Some(OpId::of(BuiltinOp::{meaning}).0)"),
        (_, Some(meaning)) => format!("Some({}::{meaning}.0)", handle.kind.id?),
    };
    Some(format!("Predefined {{ value: {value}, int: {int}, name: {name:?}, id: {id} }},\n"))
}
